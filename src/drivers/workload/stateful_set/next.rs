//! The next step of an attempt on a StatefulSet, and the last one.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use super::{
    Saved,
    observation::{View, partition, revision},
};
use crate::{
    domain::{
        types::wait::{Reason, Wait},
        upgrade::{attempt::Progress, progress::Standing},
    },
    drivers::{Goal, Step},
    k8s::{
        resources::pods::{self, life, restarts},
        write::Write,
    },
};

pub fn next(view: &View, goal: &Goal<'_>) -> (Step, Progress) {
    let total = view.replicas().unsigned_abs();
    let saved = match goal.plan::<Saved>(view.set.metadata.uid.as_deref(), &view.title) {
        Ok(saved) => saved,
        Err(why) => return (Step::Gone(Wait::new(Reason::Invalid, why)), Progress { done: 0, total }),
    };
    let opened = goal.landed || view.marks.shows(goal);
    let has = |back| view.slot.has(&saved.images, back);
    let in_our_hands = has(goal.back) || (!opened && (!goal.back || has(false)));
    let step = if !in_our_hands {
        view.slot.reverted(&saved.images, goal.back)
    } else if !opened {
        Step::open(open(view, goal, &saved))
    } else if view.hold.is_some() {
        // The watch may lag behind the write that lifted the hold, so this counts only after a fresh read.
        Step::Stand(Standing::Lost(Wait::new(Reason::InProgress, format!("{} is held after a failure", view.title))))
    } else {
        let is_there = |pod: &Pod| {
            view.is_updated(pod) || (goal.back && revision(pod).is_some_and(|hash| saved.revisions.contains(hash)))
        };
        let done = view.pods.values().filter(|pod| is_there(pod) && pods::is_ready(pod)).count();
        let done = u32::try_from(done).unwrap_or(total).min(total);
        return (replace_pods(view, goal, &saved, is_there), Progress { done, total });
    };
    (step, Progress { done: 0, total })
}

/// One patch lifts any hold, keeps the controller from replacing pods, changes the image and leaves the undo in the cluster.
fn open(view: &View, goal: &Goal<'_>, saved: &Saved) -> Write {
    let body = json!({
        "metadata": {"annotations": view.marks.opening(&view.slot.main.name, goal, saved.clone())},
        "spec": {
            "updateStrategy": {"type": "OnDelete", "rollingUpdate": null},
            "template": view.slot.template(&saved.images, goal.back),
        },
    });
    Write::patch(view.set.as_ref(), body, format!("{}, under OnDelete", saved.images.describe(goal.back)))
}

fn replace_pods(view: &View, goal: &Goal<'_>, saved: &Saved, is_there: impl Fn(&Pod) -> bool) -> Step {
    let working =
        |why: &str| Step::Stand(Standing::Working(Wait::new(Reason::InProgress, format!("{}: {why}", view.title))));
    if view.update_revision().is_none() {
        return Step::Stand(Standing::Stale(format!("{}: {}", view.title, view.unrest().unwrap_or_default())));
    }
    if let Some(why) = view.swapped_image(Some((&saved.images, goal.back))) {
        return Step::Stand(Standing::Lost(Wait::new(Reason::Reverted, why)));
    }
    let outdated = || view.pods.iter().rev().filter(|(_, pod)| !is_there(pod));

    // A broken pod uses up the budget that its eviction needs, and the controller never replaces it by itself.
    let is_old =
        |pod: &Pod| !is_there(pod) || (!goal.back && pod.uid().is_some_and(|uid| saved.unready.contains(&uid)));
    let broken =
        view.pods.iter().rev().find(|(_, pod)| is_old(pod) && !pods::is_ready(pod) && !pods::is_terminating(pod));
    if let Some((_, pod)) = broken.filter(|_| goal.back || goal.repair) {
        return Step::write(Write::delete(pod.as_ref(), format!("delete pod {}, which is not ready", pod.name_any())));
    }
    if let Some(fault) = view.pods.values().filter(|pod| view.is_updated(pod)).find_map(|pod| pods::lasting_fault(pod))
    {
        return Step::Stand(Standing::Faulty(Wait::new(Reason::PodFaulty, format!("{}: {fault}", view.title))));
    }
    let Some((ordinal, pod)) = outdated().next() else {
        return if view.ordinals.is_empty() {
            working(&view.unrest().unwrap_or_default())
        } else {
            Step::done(view.available_parts())
        };
    };
    if let Some(why) = view.unrest().filter(|_| crate::util::fail_point::guard_is_on("one_pod_at_a_time")) {
        return working(&why);
    }
    if view.controller_replaces(*ordinal, &view.strategy) {
        working(&format!("its controller is about to replace pod {}", pod.name_any()))
    } else if partition(&view.strategy).is_some() {
        // Below a partition an evicted pod would only come back as it was.
        Step::reverted(view.strategy_manager(), "a RollingUpdate partition", &view.title)
    } else if let Some(wait) = view.budgets.refuse_now(pod) {
        Step::Stand(Standing::Working(wait))
    } else {
        let write = Write::evict(pod, format!("evict pod {}", pod.name_any()));
        // With no readiness probe, a container that crashes shows as ready in between.
        let shaky: Vec<_> =
            view.pods.values().filter(|pod| !goal.back && view.is_updated(pod) && restarts(pod) > 0).collect();
        let Some(first) = shaky.first() else { return Step::write(write) };
        let why = format!("{}: pod {} has restarted, and must stay ready for faultyFor", view.title, first.name_any());
        Step::Wary {
            write: Box::new(write),
            proof: shaky.iter().map(|pod| life(pod)).collect(),
            wait: Wait::new(Reason::InProgress, why),
        }
    }
}
