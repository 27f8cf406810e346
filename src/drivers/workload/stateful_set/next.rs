//! The next step of an attempt on a StatefulSet, and the last one.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use super::{
    StatefulSetPlan,
    observation::{StatefulSetObservation, partition, revision},
};
use crate::{
    domain::{
        types::wait::{Reason, Wait},
        upgrade::{attempt::Progress, progress::TargetState},
    },
    drivers::{Action, AttemptContext},
    k8s::{
        resources::pods::{self, fingerprint, restarts},
        write::Write,
    },
};

pub fn next(view: &StatefulSetObservation, goal: &AttemptContext<'_>) -> (Action, Progress) {
    let total = view.replicas().unsigned_abs();
    let saved = match goal.plan::<StatefulSetPlan>(view.set.metadata.uid.as_deref(), &view.title) {
        Ok(saved) => saved,
        Err(why) => return (Action::TargetGone(Wait::new(Reason::Invalid, why)), Progress { done: 0, total }),
    };
    let opened = goal.has_started || view.annotations.records_start_of(goal);
    let has = |back| view.containers.has_planned_images(&saved.images, back);
    let in_our_hands = has(goal.is_rollback) || (!opened && (!goal.is_rollback || has(false)));
    let step = if !in_our_hands {
        view.containers.reverted(&saved.images, goal.is_rollback)
    } else if !opened {
        Action::start(open(view, goal, &saved))
    } else if view.hold.is_some() {
        // The watch may lag behind the write that lifted the hold, so this counts only after a fresh read.
        Action::Report(TargetState::ChangedExternally(Wait::new(
            Reason::InProgress,
            format!("{} is held after a failure", view.title),
        )))
    } else {
        let is_there = |pod: &Pod| {
            view.is_updated(pod)
                || (goal.is_rollback && revision(pod).is_some_and(|hash| saved.revisions.contains(hash)))
        };
        let done = view.pods.values().filter(|pod| is_there(pod) && pods::is_ready(pod)).count();
        let done = u32::try_from(done).unwrap_or(total).min(total);
        return (replace_pods(view, goal, &saved, is_there), Progress { done, total });
    };
    (step, Progress { done: 0, total })
}

/// One patch lifts any hold, keeps the controller from replacing pods, changes the image and leaves the undo in the cluster.
fn open(view: &StatefulSetObservation, goal: &AttemptContext<'_>, saved: &StatefulSetPlan) -> Write {
    let body = json!({
        "metadata": {"annotations": view.annotations.start_patch(&view.containers.main.name, goal, saved.clone())},
        "spec": {
            "updateStrategy": {"type": "OnDelete", "rollingUpdate": null},
            "template": view.containers.template_patch(&saved.images, goal.is_rollback),
        },
    });
    Write::patch(view.set.as_ref(), body, format!("{}, under OnDelete", saved.images.describe(goal.is_rollback)))
}

fn replace_pods(
    view: &StatefulSetObservation,
    goal: &AttemptContext<'_>,
    saved: &StatefulSetPlan,
    is_there: impl Fn(&Pod) -> bool,
) -> Action {
    let working = |why: &str| {
        Action::Report(TargetState::Working(Wait::new(Reason::InProgress, format!("{}: {why}", view.title))))
    };
    if view.update_revision().is_none() {
        return Action::Report(TargetState::Stale(format!(
            "{}: {}",
            view.title,
            view.not_ready_reason().unwrap_or_default()
        )));
    }
    if let Some(why) = view.swapped_image(Some((&saved.images, goal.is_rollback))) {
        return Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, why)));
    }
    let outdated = || view.pods.iter().rev().filter(|(_, pod)| !is_there(pod));

    // A broken pod uses up the budget that its eviction needs, and the controller never replaces it by itself.
    let is_old =
        |pod: &Pod| !is_there(pod) || (!goal.is_rollback && pod.uid().is_some_and(|uid| saved.unready.contains(&uid)));
    let broken =
        view.pods.iter().rev().find(|(_, pod)| is_old(pod) && !pods::is_ready(pod) && !pods::is_terminating(pod));
    if let Some((_, pod)) = broken.filter(|_| goal.is_rollback || goal.is_repair) {
        return Action::write(Write::delete(
            pod.as_ref(),
            format!("delete pod {}, which is not ready", pod.name_any()),
        ));
    }
    if let Some(fault) = view.pods.values().filter(|pod| view.is_updated(pod)).find_map(|pod| pods::lasting_fault(pod))
    {
        return Action::Report(TargetState::Faulty(Wait::new(Reason::PodFaulty, format!("{}: {fault}", view.title))));
    }
    let Some((ordinal, pod)) = outdated().next() else {
        return if view.ordinals.is_empty() {
            working(&view.not_ready_reason().unwrap_or_default())
        } else {
            Action::done(view.available_instances())
        };
    };
    if let Some(why) = view.not_ready_reason().filter(|_| crate::util::fail_point::guard_is_on("one_pod_at_a_time")) {
        return working(&why);
    }
    if view.controller_replaces(*ordinal, &view.strategy) {
        working(&format!("its controller is about to replace pod {}", pod.name_any()))
    } else if partition(&view.strategy).is_some() {
        // Below a partition an evicted pod would only come back as it was.
        Action::reverted(view.strategy_manager(), "a RollingUpdate partition", &view.title)
    } else if let Some(wait) = view.budgets.current_blocker(pod) {
        Action::Report(TargetState::Working(wait))
    } else {
        let write = Write::evict(pod, format!("evict pod {}", pod.name_any()));
        // With no readiness probe, a container that crashes shows as ready in between.
        let shaky: Vec<_> =
            view.pods.values().filter(|pod| !goal.is_rollback && view.is_updated(pod) && restarts(pod) > 0).collect();
        let Some(first) = shaky.first() else { return Action::write(write) };
        let why = format!("{}: pod {} has restarted, and must stay ready for faultyFor", view.title, first.name_any());
        Action::WriteWhenStable {
            write: Box::new(write),
            fingerprint: shaky.iter().map(|pod| fingerprint(pod)).collect(),
            wait: Wait::new(Reason::InProgress, why),
        }
    }
}
