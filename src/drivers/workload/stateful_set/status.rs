//! Where a StatefulSet stands before an attempt, and the plan for moving it.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::json;

use super::{
    StatefulSetPlan, hold,
    observation::{StatefulSetObservation, revision},
};
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::VersionChange,
    },
    drivers::common::{container::ImagePlan, image},
    k8s::{resources::pods, write::Write},
};

/// The labels that tell one pod of a set from another.
const OWN_LABELS: [&str; 3] =
    ["statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index", "controller-revision-hash"];

/// The pods that a move to `to` would replace, each with its ordinal.
fn behind<'a>(view: &'a StatefulSetObservation, to: &Version) -> Vec<(i64, &'a Pod)> {
    let is_set = view.containers.first_outdated_image(to).is_none();
    // Admission webhooks rewrite images in pods, so the revision counts first.
    let runs_it = |pod: &Pod| {
        view.containers.matches_template(pod.spec.as_ref())
            && view.image_of(pod).is_some_and(|it| view.containers.is_wanted(it, to))
    };
    let all = view.pods.iter().map(|(ordinal, pod)| (*ordinal, pod.as_ref()));
    all.filter(|(_, pod)| !(is_set && (view.is_updated(pod) || runs_it(pod)))).collect()
}

/// One for each group of pods that admission has no label or annotation to tell apart by.
pub fn evictions(view: &StatefulSetObservation, to: &Version) -> Vec<Write> {
    let mut groups = BTreeMap::new();
    for (_, pod) in behind(view, to).into_iter().filter(|(_, pod)| pods::is_ready(pod)) {
        let labels: Vec<_> = pod.labels().iter().filter(|(key, _)| !OWN_LABELS.contains(&key.as_str())).collect();
        groups.insert((labels, pod.annotations()), pod);
    }
    groups.into_values().map(|pod| Write::evict(pod, format!("evict pod {}", pod.name_any()))).collect()
}

pub fn survey(
    view: &StatefulSetObservation,
    to: &Version,
    last_move: Option<&VersionChange>,
) -> Result<TargetStatus, Wait> {
    let uid = view.set.uid().ok_or_else(|| Wait::new(Reason::Invalid, format!("{} has no UID", view.title)))?;
    let (slot, main, behind) = (&view.containers, &view.containers.main, behind(view, to));
    let failed = view.annotations.failed.get(&main.name);
    let known: Vec<_> =
        [Some(to), last_move.map(|it| &it.to), failed.map(|it| &it.version)].into_iter().flatten().collect();
    let version = |image: &str| slot.version(image, &known);
    let to_leave = slot.first_outdated_image(to);
    let (set_there, set_to) = (to_leave.is_none(), version(to_leave.unwrap_or(&main.image)));

    let is_current = |plan: &&ImagePlan| plan.main.container == main.name && slot.has_planned_images(plan, false);
    let unfinished = view.annotations.upgrade.as_ref().filter(|mark| is_current(&&mark.saved.images));
    let recorded = last_move.and_then(|last| ImagePlan::deserialize(&*last.saved_plan).ok());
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
        VersionPosition::OtherVersion
    } else if view.hold.is_some() {
        VersionPosition::Partway { since }
    } else if behind.is_empty() {
        VersionPosition::Arrived
    } else if behind.iter().all(|(ordinal, _)| view.controller_replaces(*ordinal, &view.strategy)) {
        VersionPosition::Moving { since }
    } else {
        VersionPosition::Partway { since }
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
    let budget_mistake = behind.iter().find_map(|(_, pod)| view.budgets.permanent_blocker(pod, view.replicas()));
    let unhealthy =
        view.not_ready_reason().map(|why| Wait::new(unrest, format!("{}: {why}", view.title))).or_else(|| {
            let refusal = behind
                .iter()
                .filter(|_| budget_mistake.is_none())
                .find_map(|(_, pod)| view.budgets.current_blocker(pod))?;
            Some(Wait::new(Reason::Unhealthy, refusal.message))
        });
    let swapped = if set_there { view.swapped_image(None) } else { None };
    let unhealthy = unhealthy.or(swapped.map(|why| Wait::new(Reason::Unhealthy, why)));
    let from = if previous_image == main.image { set_to.clone() } else { version(previous_image) };
    let versions = view.pods.values().map(|pod| version(image_of(pod).unwrap_or(&main.image)));
    let saved = |images| {
        json!(StatefulSetPlan {
            images,
            strategy: view.original_strategy().unwrap_or(&view.strategy).clone(),
            revisions: revisions.iter().cloned().collect(),
            unready: view.pods.values().filter(|pod| !pods::is_ready(pod)).filter_map(|pod| pod.uid()).collect(),
        })
    };
    Ok(TargetStatus {
        uid,
        running: version(oldest.unwrap_or(&main.image)),
        versions: versions.chain(slot.other_versions(&known)).collect(),
        instances: Some(view.instances()),
        set_to,
        set_by: main.manager.clone(),
        is_previous_version: returns || leaves_failure,
        blockers: budget_mistake.into_iter().chain(other_container(view)).chain(slot.blockers(to, earlier)).collect(),
        unhealthy,
        failure_annotation: failed.cloned(),
        held: hold::held(view),
        saved_plan: saved(slot.plan(to, previous_image, earlier)),
        rollback_plan: slot.rollback_plan(to, earlier).map(saved),
        ..TargetStatus::healthy(position, &from)
    })
}

/// Replacing pods for this container would also spread another container's failed image.
fn other_container(view: &StatefulSetObservation) -> Option<Wait> {
    let other = &view.annotations.upgrade.as_ref()?.saved.images.main.container;
    (*other != view.containers.main.name).then(|| {
        let message =
            format!("{} has an unfinished upgrade of container {other}; finish that or go back first", view.title);
        Wait::new(Reason::Unhealthy, message)
    })
}
