//! Where a StatefulSet stands before an attempt, and the plan for moving it.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::json;

use super::{
    Saved, hold,
    observation::{View, revision},
};
use crate::{
    domain::{
        reconcile::target_status::{Position, Survey},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::Move,
    },
    drivers::common::{container::ImagePlan, image},
    k8s::{resources::pods, write::Write},
};

/// The labels that tell one pod of a set from another.
const OWN_LABELS: [&str; 3] =
    ["statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index", "controller-revision-hash"];

/// The pods that a move to `to` would replace, each with its ordinal.
fn behind<'a>(view: &'a View, to: &Version) -> Vec<(i64, &'a Pod)> {
    let is_set = view.slot.image_to_leave(to).is_none();
    // Admission webhooks rewrite images in pods, so the revision counts first.
    let runs_it = |pod: &Pod| {
        view.slot.matches(pod.spec.as_ref()) && view.image_of(pod).is_some_and(|it| view.slot.is_wanted(it, to))
    };
    let all = view.pods.iter().map(|(ordinal, pod)| (*ordinal, pod.as_ref()));
    all.filter(|(_, pod)| !(is_set && (view.is_updated(pod) || runs_it(pod)))).collect()
}

/// One for each group of pods that admission has no label or annotation to tell apart by.
pub fn evictions(view: &View, to: &Version) -> Vec<Write> {
    let mut groups = BTreeMap::new();
    for (_, pod) in behind(view, to).into_iter().filter(|(_, pod)| pods::is_ready(pod)) {
        let labels: Vec<_> = pod.labels().iter().filter(|(key, _)| !OWN_LABELS.contains(&key.as_str())).collect();
        groups.insert((labels, pod.annotations()), pod);
    }
    groups.into_values().map(|pod| Write::evict(pod, format!("evict pod {}", pod.name_any()))).collect()
}

pub fn survey(view: &View, to: &Version, last_move: Option<&Move>) -> Result<Survey, Wait> {
    let uid = view.set.uid().ok_or_else(|| Wait::new(Reason::Invalid, format!("{} has no UID", view.title)))?;
    let (slot, main, behind) = (&view.slot, &view.slot.main, behind(view, to));
    let failed = view.marks.failed.get(&main.name);
    let known: Vec<_> =
        [Some(to), last_move.map(|it| &it.to), failed.map(|it| &it.version)].into_iter().flatten().collect();
    let version = |image: &str| slot.version(image, &known);
    let to_leave = slot.image_to_leave(to);
    let (set_there, set_to) = (to_leave.is_none(), version(to_leave.unwrap_or(&main.image)));

    let is_current = |plan: &&ImagePlan| plan.main.container == main.name && slot.has(plan, false);
    let unfinished = view.marks.unfinished.as_ref().filter(|mark| is_current(&&mark.saved.images));
    let recorded = last_move.and_then(|last| ImagePlan::deserialize(&*last.saved).ok());
    let earlier = unfinished.map(|mark| &mark.saved.images).or(recorded.as_ref()).filter(is_current);
    let returns = unfinished.is_some_and(|mark| slot.is_wanted(&mark.saved.images.main.previous_image, to));
    let leaves_failure = failed.is_some_and(|mark| mark.version == set_to && mark.from == *to);
    let previous_image = match unfinished {
        Some(mark) if !returns => mark.saved.images.main.previous_image.as_str(),
        _ if set_there => behind.first().and_then(|(_, pod)| view.image_of(pod)).unwrap_or(&main.image),
        _ => &main.image,
    };
    let created = view.pods.values().filter(|pod| view.is_updated(pod)).filter_map(|pod| pod.creation_timestamp());
    let since = unfinished.map(|mark| mark.started_at).or_else(|| created.map(|time| time.0).min());
    let position = if !set_there {
        Position::Elsewhere
    } else if view.hold.is_some() {
        Position::Partway { since }
    } else if behind.is_empty() {
        Position::Arrived
    } else if behind.iter().all(|(ordinal, _)| view.controller_replaces(*ordinal, &view.strategy)) {
        Position::Moving { since }
    } else {
        Position::Partway { since }
    };

    // The patch that ends an attempt leaves the status stale for a moment, and the template as it was.
    let has_ended = unfinished.is_none() && earlier.is_some();
    let last_revision = view.set.status.as_ref().and_then(|status| status.update_revision.as_ref());
    let is_updated = |pod| view.is_updated(pod) || (has_ended && revision(pod) == last_revision);
    // An image that admission has left with no tag shows no version.
    let image_of = |pod| match (view.image_of(pod).filter(|_| !is_updated(pod))?, earlier) {
        (found, Some(plan)) if image::tag(found).is_none() => Some(plan.main.previous_image.as_str()),
        (found, _) => Some(found),
    };
    let oldest = view.pods.values().find_map(|pod| image_of(pod));
    let unrest = if view.update_revision().is_some() { Reason::Unhealthy } else { Reason::StaleStatus };
    let failed_pod = |pod: &Pod| unfinished.is_some() && view.is_updated(pod);
    let revisions: BTreeSet<_> =
        behind.iter().filter(|(_, pod)| !failed_pod(pod)).filter_map(|(_, pod)| revision(pod).cloned()).collect();
    let budget_mistake = behind.iter().find_map(|(_, pod)| view.budgets.never_allow(pod, view.replicas()));
    let unhealthy = view.unrest().map(|why| Wait::new(unrest, format!("{}: {why}", view.title))).or_else(|| {
        let refusal =
            behind.iter().filter(|_| budget_mistake.is_none()).find_map(|(_, pod)| view.budgets.refuse_now(pod))?;
        Some(Wait::new(Reason::Unhealthy, refusal.message))
    });
    let swapped = if set_there { view.swapped_image(None) } else { None };
    let unhealthy = unhealthy.or(swapped.map(|why| Wait::new(Reason::Unhealthy, why)));
    let from = if previous_image == main.image { set_to.clone() } else { version(previous_image) };
    let versions = view.pods.values().map(|pod| version(image_of(pod).unwrap_or(&main.image)));
    let saved = |images| {
        json!(Saved {
            images,
            strategy: view.displaced_strategy().unwrap_or(&view.strategy).clone(),
            revisions: revisions.iter().cloned().collect(),
            unready: view.pods.values().filter(|pod| !pods::is_ready(pod)).filter_map(|pod| pod.uid()).collect(),
        })
    };
    Ok(Survey {
        uid,
        running: version(oldest.unwrap_or(&main.image)),
        versions: versions.chain(slot.other_versions(&known)).collect(),
        parts: Some(view.parts()),
        set_to,
        set_by: main.manager.clone(),
        returns: returns || leaves_failure,
        blockers: budget_mistake.into_iter().chain(other_container(view)).chain(slot.blockers(to, earlier)).collect(),
        unhealthy,
        failed: failed.cloned(),
        held: hold::held(view),
        saved: saved(slot.plan(to, previous_image, earlier)),
        undo: slot.undo(to, earlier).map(saved),
        ..Survey::plain(position, &from)
    })
}

/// Replacing pods for this container would also spread another container's failed image.
fn other_container(view: &View) -> Option<Wait> {
    let other = &view.marks.unfinished.as_ref()?.saved.images.main.container;
    (*other != view.slot.main.name).then(|| {
        let message =
            format!("{} has an unfinished upgrade of container {other}; finish that or go back first", view.title);
        Wait::new(Reason::Unhealthy, message)
    })
}
