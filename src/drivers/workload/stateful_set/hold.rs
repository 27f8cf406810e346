//! The end of an attempt on a StatefulSet: holding its old pods after a failure, or putting its strategy back.

use k8s_openapi::api::apps::v1::StatefulSetUpdateStrategy;
use serde_json::{Value, json};

use super::{
    StatefulSetPlan,
    observation::{HOLDING_PARTITION, StatefulSetObservation, partition, revision},
};
use crate::{
    domain::reconcile::target_status::HeldChange,
    drivers::{
        AttemptContext,
        common::{
            annotations::{Hold, UPGRADE_ANNOTATION},
            owners,
        },
    },
    k8s::{resources::pods, write::Write},
};

pub fn tidy(view: &StatefulSetObservation, goal: &AttemptContext<'_>, failed: bool) -> Option<Write> {
    let saved = goal.plan::<StatefulSetPlan>(view.set.metadata.uid.as_deref(), &view.title).ok()?;
    if failed && let Some(write) = hold(view, goal, saved) {
        return Some(write);
    }
    if let Some(write) = view.containers.record_admission(view.set.as_ref()) {
        return Some(write);
    }
    let mut marks = view.annotations.clone();
    marks.set_failed(&view.containers.main.name, goal, failed);
    let mut restored = None;
    if view.hold.is_none() && marks.upgrade.as_ref().is_some_and(|mark| mark.is_owned_by(goal)) {
        let displaced = view.original_strategy();
        if !displaced.is_some_and(|strategy| view.would_replace_pods(strategy)) {
            restored = displaced;
            marks.upgrade = None;
        }
    }
    if marks == view.annotations {
        let (body, description) = owners::release_fields_patch(&view.set.metadata)?;
        return Some(Write::patch(view.set.as_ref(), body, description));
    }
    let mut body = json!({"metadata": {"annotations": marks.merge_patch()}});
    let description = match restored {
        Some(strategy) => {
            body["spec"] = json!({"updateStrategy": restoring(strategy, &view.strategy)});
            "put the update strategy back".to_owned()
        }
        None if failed => format!("mark version {} as failed", goal.to),
        None => "remove fleetup's marks".to_owned(),
    };
    Some(Write::patch(view.set.as_ref(), body, description))
}

/// The patch for `strategy`, which also has to remove a partition that it lacks.
fn restoring(strategy: &StatefulSetUpdateStrategy, present: &StatefulSetUpdateStrategy) -> Value {
    let mut patch = json!(strategy);
    if present.rolling_update.is_some() {
        match &strategy.rolling_update {
            Some(rolling) => patch["rollingUpdate"]["partition"] = json!(rolling.partition),
            None => patch["rollingUpdate"] = Value::Null,
        }
    }
    patch
}

/// The write that marks the failure and makes lost pods come back on the old image, if there is an old pod to keep.
fn hold(view: &StatefulSetObservation, goal: &AttemptContext<'_>, saved: StatefulSetPlan) -> Option<Write> {
    let slot = &view.containers;
    let is_on_delete = partition(&view.strategy).is_none();
    let has_failed_before = view.annotations.failed.get(&slot.main.name).is_some_and(|mark| mark.version == *goal.to);
    // Someone has set a partition of their own, or has put the strategy back since the failure.
    if !is_on_delete && (has_failed_before || !view.would_replace_pods(&view.strategy)) {
        return None;
    }
    let mut marks = view.annotations.for_hold(&slot.main.name, goal, saved)?;
    let mark = marks.upgrade.as_mut()?;
    if !slot.has_planned_images(&mark.saved.images, false) || !slot.has_version(&slot.main.image, goal.to) {
        return None;
    }
    let running = view.pods.values().filter(|pod| !pods::is_terminating(pod));
    let old: Vec<_> =
        running.filter(|pod| !view.is_updated(pod) && view.image_of(pod) != Some(&slot.main.image)).collect();
    if old.is_empty() || mark.saved.images.main.previous_image == slot.main.image {
        return None;
    }
    // Below a partition a lost pod comes back on currentRevision, which does not advance under OnDelete.
    let current = view.update_revision().and(view.set.status.as_ref()).and_then(|it| it.current_revision.as_ref());
    let strategy = "/spec/updateStrategy".to_owned();
    let (mut fields, description) = if current.is_some() && old.iter().all(|pod| revision(pod) == current) {
        mark.hold = Some(Hold::Partition);
        let value = json!({"type": "RollingUpdate", "rollingUpdate": {"partition": HOLDING_PARTITION}});
        (vec![(strategy, value)], "hold its old pods with a partition")
    } else {
        mark.hold = Some(Hold::OldTemplate { strategy: None });
        let fields =
            [vec![(strategy, json!({"type": "OnDelete"}))], slot.previous_image_fields(&mark.saved.images)].concat();
        (fields, "hold its old pods with OnDelete and the old template")
    };
    fields.extend(marks.json_patch_fields(&view.set.metadata));
    Some(Write::set_fields(view.set.as_ref(), fields, description.to_owned()))
}

/// What of ours is still in place.
pub fn held(view: &StatefulSetObservation) -> Option<HeldChange> {
    let mark = view
        .annotations
        .upgrade
        .as_ref()
        .filter(|mark| mark.saved.images.main.container == view.containers.main.name)?;
    let title = &view.title;
    if let Some(hold) = &view.hold {
        let how = if *hold == Hold::Partition { "by a partition" } else { "on OnDelete with its old template" };
        let message = format!(
            "{title} is held {how}; a pod that is deleted comes back on {}",
            mark.saved.images.main.previous_image
        );
        return Some(HeldChange { message, releasable: false });
    }
    let Some(strategy) = view.original_strategy() else {
        return Some(HeldChange {
            message: format!("{title} still has the annotation {UPGRADE_ANNOTATION}"),
            releasable: true,
        });
    };
    let reason = format!("its own strategy would move its other pods to {}", view.containers.main.image);
    let message = if partition(&view.strategy).is_some() {
        format!("{title} is left with a partition, because {reason}")
    } else {
        format!("{title} is left on OnDelete, because {reason}; a pod that is deleted comes back on that image")
    };
    Some(HeldChange { message, releasable: !view.would_replace_pods(strategy) })
}
