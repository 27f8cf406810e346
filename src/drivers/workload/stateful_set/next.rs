//! The next action of an attempt on a StatefulSet: set the images under `OnDelete`, then evict one pod at a time.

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
    drivers::{
        Action, AttemptContext,
        common::{container::PlanDirection, workload_pods},
    },
    k8s::{resources::pods, write::Write},
    util::fail_point,
};

impl StatefulSetObservation {
    pub fn next_action(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let total = self.replicas().unsigned_abs();
        let no_progress = Progress { done: 0, total };
        let plan = match context.parse_saved_plan::<StatefulSetPlan>(self.set.metadata.uid.as_deref(), &self.title) {
            Ok(plan) => plan,
            Err(error) => return (Action::gone(error), no_progress),
        };
        let direction = PlanDirection::of(context);
        let has_started = context.has_started || self.annotations.records_start_of(context);
        let has_images = |direction| self.containers.has_planned_images(&plan.images, direction);
        // A rollback must not overwrite an image that someone else has set.
        let may_start = !has_started && (!context.is_rollback || has_images(PlanDirection::Forward));
        if !has_images(direction) && !may_start {
            return (self.containers.report_reverted(&plan.images, direction), no_progress);
        }
        if !has_started {
            return (Action::start(self.start_write(context, &plan)), no_progress);
        }
        if self.hold.is_some() {
            // The watch may lag behind the write that lifted the hold. The Upgrader accepts this state only after a
            // fresh read.
            let wait = Wait::new(Reason::InProgress, format!("{} is held after a failure", self.title));
            return (Action::Report(TargetState::ChangedExternally(wait)), no_progress);
        }
        // A rollback keeps the pods that the upgrade never replaced.
        let is_done = |pod: &Pod| {
            self.is_updated(pod)
                || (context.is_rollback && revision(pod).is_some_and(|hash| plan.revisions.contains(hash)))
        };
        let progress = workload_pods::progress(self.pods.values().filter(|pod| is_done(pod)), total);
        (self.replace_pods(context, &plan, is_done), progress)
    }

    /// One patch lifts any hold, stops the controller from replacing pods, sets the images, and stores the plan in the
    /// upgrade annotation.
    fn start_write(&self, context: &AttemptContext<'_>, plan: &StatefulSetPlan) -> Write {
        let direction = PlanDirection::of(context);
        let annotations = self.annotations.start_patch(&self.containers.main.name, context, plan.clone());
        let body = json!({
            "metadata": {"annotations": annotations},
            "spec": {
                "updateStrategy": {"type": "OnDelete", "rollingUpdate": null},
                "template": self.containers.template_patch(&plan.images, direction),
            },
        });
        Write::patch(self.set.as_ref(), body, format!("{}, under OnDelete", plan.images.describe(direction)))
    }

    /// Replaces the pods from the highest ordinal down. `is_done` is true for a pod that needs no replacing.
    fn replace_pods(
        &self,
        context: &AttemptContext<'_>,
        plan: &StatefulSetPlan,
        is_done: impl Fn(&Pod) -> bool,
    ) -> Action {
        let with_title = |message: &str| format!("{}: {message}", self.title);
        if self.update_revision().is_none() {
            return Action::Report(TargetState::Stale(with_title(&self.not_ready_reason().unwrap_or_default())));
        }
        if let Some(swapped) = self.swapped_image(Some((&plan.images, PlanDirection::of(context)))) {
            return Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, swapped)));
        }

        // A broken pod uses up the budget that its own eviction needs, and the controller never replaces it.
        // So a rollback or a repair deletes the pod.
        let was_unready = |pod: &Pod| !context.is_rollback && pod.uid().is_some_and(|uid| plan.unready.contains(&uid));
        let is_broken =
            |pod: &Pod| (!is_done(pod) || was_unready(pod)) && !pods::is_ready(pod) && !pods::is_terminating(pod);
        if (context.is_rollback || context.is_repair)
            && let Some(pod) = self.pods.values().rev().find(|pod| is_broken(pod))
        {
            let description = format!("delete pod {}, which is not ready", pod.name_any());
            return Action::write(Write::delete(pod.as_ref(), description));
        }
        if let Some(fault) = self.updated_pods().find_map(|pod| pods::lasting_fault(pod)) {
            return Action::faulty(Reason::PodFaulty, with_title(&fault));
        }

        let Some((ordinal, pod)) = self.pods.iter().rev().find(|(_, pod)| !is_done(pod)) else {
            if self.ordinals.is_empty() {
                return Action::working(with_title(&self.not_ready_reason().unwrap_or_default()));
            }
            return Action::done(self.available_instances());
        };
        if let Some(reason) = self.not_ready_reason()
            && fail_point::guard_is_on("one_pod_at_a_time")
        {
            return Action::working(with_title(&reason));
        }
        if self.controller_replaces(*ordinal, &self.strategy) {
            return Action::working(with_title(&format!("its controller is about to replace pod {}", pod.name_any())));
        }
        if partition(&self.strategy).is_some() {
            // Below a partition, an evicted pod would come back on its old revision.
            return Action::reverted(self.strategy_manager(), "a RollingUpdate partition", &self.title);
        }
        if let Some(blocker) = self.budgets.current_blocker(pod) {
            return Action::Report(TargetState::Working(blocker));
        }
        self.evict(pod, context)
    }

    /// Evicts the pod. If an updated pod has restarted, an upgrade first waits for that pod to stay up: without a
    /// readiness probe, a crashing container is reported as ready between its crashes.
    fn evict(&self, pod: &Pod, context: &AttemptContext<'_>) -> Action {
        let write = Write::evict(pod, format!("evict pod {}", pod.name_any()));
        let restarted: Vec<_> = self.updated_pods().filter(|pod| pods::restarts(pod) > 0).collect();
        if context.is_rollback || restarted.is_empty() {
            return Action::write(write);
        }
        let message =
            format!("{}: pod {} has restarted, and must stay ready for faultyFor", self.title, restarted[0].name_any());
        Action::WriteWhenStable {
            write: Box::new(write),
            fingerprint: restarted.iter().map(|pod| pods::fingerprint(pod)).collect(),
            wait: Wait::new(Reason::InProgress, message),
        }
    }
}
