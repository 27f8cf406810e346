//! Where a StatefulSet stands before an attempt, and the plan for moving it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::json;

use super::{
    Saved, hold,
    view::{View, revision},
};
use crate::{
    domain::{
        survey::{Position, Survey},
        upgrade::Move,
        version::Version,
        wait::{Reason, Wait},
    },
    drivers::image,
    k8s::pods,
};

pub fn survey(view: &View, to: &Version, last_move: Option<&Move>) -> Result<Survey, Wait> {
    let uid = view.set.uid().ok_or_else(|| Wait::new(Reason::Invalid, format!("{} has no UID", view.title)))?;
    let wanted = |found: &str| view.slot.is_wanted(found, to);
    let set_there = wanted(&view.slot.image);
    // Admission webhooks rewrite images in pods, so the revision counts first.
    let is_behind = |pod: &Pod| !(set_there && (view.is_updated(pod) || view.slot.image_of(pod).is_some_and(wanted)));
    let behind: Vec<_> = view.pods.iter().filter(|(_, pod)| is_behind(pod)).collect();

    let mark = view.marks.unfinished.as_ref();
    let unfinished = mark.filter(|mark| mark.saved.container == view.slot.name && mark.saved.image == view.slot.image);
    let returns = unfinished.is_some_and(|mark| wanted(&mark.saved.previous_image));
    let failed = view.marks.failed.get(&view.slot.name);
    let leaves_failure =
        failed.is_some_and(|mark| mark.version == image::version(&view.slot.image) && mark.from == *to);
    let previous_image = match unfinished {
        Some(mark) if !returns => mark.saved.previous_image.as_str(),
        _ if set_there => behind.first().and_then(|(_, pod)| view.slot.image_of(pod)).unwrap_or(&view.slot.image),
        _ => &view.slot.image,
    };
    let recorded = last_move.and_then(|last| Saved::deserialize(&*last.saved).ok());
    let earlier =
        unfinished.map(|mark| &mark.saved).or(recorded.as_ref()).filter(|saved| saved.image == view.slot.image);
    let image = view.slot.image_for(to, earlier.map(|saved| saved.previous_image.as_str()));
    let created = view.pods.values().filter(|pod| view.is_updated(pod)).filter_map(|pod| pod.creation_timestamp());
    let since = unfinished.map(|mark| mark.started_at).or_else(|| created.map(|time| time.0).min());
    let position = if !set_there {
        Position::Elsewhere
    } else if view.hold.is_some() {
        Position::Partway { since }
    } else if behind.is_empty() {
        Position::Arrived
    } else if behind.iter().all(|(ordinal, _)| view.controller_replaces(**ordinal, &view.strategy)) {
        Position::Moving { since }
    } else {
        Position::Partway { since }
    };

    let image_of = |pod| view.slot.image_of(pod).filter(|_| !view.is_updated(pod));
    let oldest = view.pods.values().find_map(|pod| image_of(pod));
    let unrest = if view.update_revision().is_some() { Reason::Unhealthy } else { Reason::StaleStatus };
    let failed_pod = |pod: &Pod| unfinished.is_some() && view.is_updated(pod);
    let revisions: BTreeSet<_> =
        behind.iter().filter(|(_, pod)| !failed_pod(pod)).filter_map(|(_, pod)| revision(pod).cloned()).collect();
    Ok(Survey {
        uid,
        running: image::version(oldest.unwrap_or(&view.slot.image)),
        versions: view.pods.values().map(|pod| image::version(image_of(pod).unwrap_or(&view.slot.image))).collect(),
        parts: Some(view.parts()),
        set_to: image::version(&view.slot.image),
        set_by: view.image_manager(),
        returns: returns || leaves_failure,
        blockers: behind
            .iter()
            .find_map(|(_, pod)| view.budgets.never_allow(pod, view.replicas()))
            .into_iter()
            .chain(other_container(view))
            .collect(),
        unhealthy: view.unrest().map(|why| Wait::new(unrest, format!("{}: {why}", view.title))),
        failed: failed.cloned(),
        held: hold::held(view),
        saved: json!(Saved {
            container: view.slot.name.clone(),
            previous_image: previous_image.to_owned(),
            image,
            strategy: view.displaced_strategy().unwrap_or(&view.strategy).clone(),
            revisions: revisions.into_iter().collect(),
            unready: view.pods.values().filter(|pod| !pods::is_ready(pod)).filter_map(|pod| pod.uid()).collect(),
        }),
        ..Survey::plain(position, &image::version(previous_image))
    })
}

/// Replacing pods for this container would also spread another container's failed image.
fn other_container(view: &View) -> Option<Wait> {
    let other = &view.marks.unfinished.as_ref()?.saved.container;
    (*other != view.slot.name).then(|| {
        let message =
            format!("{} has an unfinished upgrade of container {other}; finish that or go back first", view.title);
        Wait::new(Reason::Unhealthy, message)
    })
}
