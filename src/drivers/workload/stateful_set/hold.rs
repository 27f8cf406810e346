//! The end of an attempt on a StatefulSet: holding its old pods after a failure, or putting its strategy back.

use k8s_openapi::api::apps::v1::StatefulSetUpdateStrategy;
use serde_json::{Value, json};

use super::{
    Saved,
    observation::{HOLDING_PARTITION, View, partition, revision},
};
use crate::{
    domain::reconcile::target_status::Held,
    drivers::{
        Goal,
        common::{
            annotations::{Hold, UNFINISHED},
            owners,
        },
    },
    k8s::{resources::pods, write::Write},
};

pub fn tidy(view: &View, goal: &Goal<'_>, failed: bool) -> Option<Write> {
    let saved = goal.plan::<Saved>(view.set.metadata.uid.as_deref(), &view.title).ok()?;
    if failed && let Some(write) = hold(view, goal, saved) {
        return Some(write);
    }
    if let Some(write) = view.slot.record_admission(view.set.as_ref()) {
        return Some(write);
    }
    let mut marks = view.marks.clone();
    marks.set_failed(&view.slot.main.name, goal, failed);
    let mut restored = None;
    if view.hold.is_none() && marks.unfinished.as_ref().is_some_and(|mark| mark.falls_to(goal)) {
        let displaced = view.displaced_strategy();
        if !displaced.is_some_and(|strategy| view.would_move(strategy)) {
            restored = displaced;
            marks.unfinished = None;
        }
    }
    if marks == view.marks {
        let (body, description) = owners::give_up_fields(&view.set.metadata)?;
        return Some(Write::patch(view.set.as_ref(), body, description));
    }
    let mut body = json!({"metadata": {"annotations": marks.annotations()}});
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
fn hold(view: &View, goal: &Goal<'_>, saved: Saved) -> Option<Write> {
    let slot = &view.slot;
    let is_on_delete = partition(&view.strategy).is_none();
    let has_failed_before = view.marks.failed.get(&slot.main.name).is_some_and(|mark| mark.version == *goal.to);
    // Someone has set a partition of their own, or has put the strategy back since the failure.
    if !is_on_delete && (has_failed_before || !view.would_move(&view.strategy)) {
        return None;
    }
    let mut marks = view.marks.for_hold(&slot.main.name, goal, saved)?;
    let mark = marks.unfinished.as_mut()?;
    if !slot.has(&mark.saved.images, false) || !slot.has_version(&slot.main.image, goal.to) {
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
        let fields = [vec![(strategy, json!({"type": "OnDelete"}))], slot.previous_fields(&mark.saved.images)].concat();
        (fields, "hold its old pods with OnDelete and the old template")
    };
    fields.extend(marks.fields(&view.set.metadata));
    Some(Write::set_fields(view.set.as_ref(), fields, description.to_owned()))
}

/// What of ours is still in place.
pub fn held(view: &View) -> Option<Held> {
    let mark = view.marks.unfinished.as_ref().filter(|mark| mark.saved.images.main.container == view.slot.main.name)?;
    let title = &view.title;
    if let Some(hold) = &view.hold {
        let how = if *hold == Hold::Partition { "by a partition" } else { "on OnDelete with its old template" };
        let message = format!(
            "{title} is held {how}; a pod that is deleted comes back on {}",
            mark.saved.images.main.previous_image
        );
        return Some(Held { message, releasable: false });
    }
    let Some(strategy) = view.displaced_strategy() else {
        return Some(Held { message: format!("{title} still has the annotation {UNFINISHED}"), releasable: true });
    };
    let reason = format!("its own strategy would move its other pods to {}", view.slot.main.image);
    let message = if partition(&view.strategy).is_some() {
        format!("{title} is left with a partition, because {reason}")
    } else {
        format!("{title} is left on OnDelete, because {reason}; a pod that is deleted comes back on that image")
    };
    Some(Held { message, releasable: !view.would_move(strategy) })
}
