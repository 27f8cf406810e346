//! The next action of an attempt on a Deployment or a DaemonSet: set the images, then follow the controller.

use serde_json::json;

use super::{kinds::Rolling, observation::RollingObservation};
use crate::{
    domain::{
        types::wait::{Reason, Wait},
        upgrade::{attempt::Progress, progress::TargetState},
    },
    drivers::{
        Action, AttemptContext,
        common::{
            container::{ImagePlan, PlanDirection},
            workload_pods,
        },
    },
    k8s::{resources::pods, write::Write},
};

impl<K: Rolling> RollingObservation<K> {
    pub(super) fn next_action(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let plan: ImagePlan = match context.parse_saved_plan(self.object.meta().uid.as_deref(), &self.title) {
            Ok(plan) => plan,
            Err(error) => return (Action::gone(error), Progress::default()),
        };
        let total = self.state.desired.unsigned_abs();
        let direction = PlanDirection::of(context);
        let has_images = |direction| self.containers.has_planned_images(&plan, direction);
        let has_started = context.has_started || self.annotations.records_start_of(context);
        if has_started && has_images(direction) {
            return (self.follow(context, &plan), workload_pods::progress(self.updated_pods(), total));
        }
        // A rollback must not overwrite an image that someone else has set.
        let may_start =
            !context.is_rollback || has_images(PlanDirection::Forward) || has_images(PlanDirection::Rollback);
        let action = if !has_started && may_start {
            Action::start(self.start_write(context, &plan))
        } else {
            self.containers.report_reverted(&plan, direction)
        };
        (action, Progress { done: 0, total })
    }

    /// One patch lifts any hold, sets the images, and stores the plan in the upgrade annotation.
    fn start_write(&self, context: &AttemptContext<'_>, plan: &ImagePlan) -> Write {
        let direction = PlanDirection::of(context);
        let annotations = self.annotations.start_patch(&self.containers.main.name, context, plan.clone());
        let mut body = json!({"metadata": {"annotations": annotations}, "spec": self.lift_hold_patch()});
        body["spec"]["template"] = self.containers.template_patch(plan, direction);
        Write::patch(self.object.as_ref(), body, plan.describe(direction))
    }

    /// Reports how far the controller has got with replacing the pods.
    fn follow(&self, context: &AttemptContext<'_>, plan: &ImagePlan) -> Action {
        let message = self.not_ready_reason().unwrap_or_else(|| format!("{}: an old pod is left", self.title));
        if self.is_stale() {
            return Action::Report(TargetState::Stale(message));
        }
        if let Some(swapped) = self.swapped_image(Some((plan, PlanDirection::of(context)))) {
            return Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, swapped)));
        }
        if let Some(fault) = self.updated_pods().find_map(|pod| pods::lasting_fault(pod)) {
            return Action::faulty(Reason::PodFaulty, format!("{}: {fault}", self.title));
        }
        // In a rollback, a repair or a retry, `ProgressDeadlineExceeded` may be left over from the earlier failure.
        let is_retry = self.annotations.records_failure_of(&self.containers.main.name, context.to);
        if let Some(timeout) = &self.state.progress_timeout
            && !(context.is_rollback || context.is_repair || is_retry)
            && self.not_ready_reason().is_some()
        {
            return Action::faulty(
                Reason::ProgressDeadlineExceeded,
                format!("{message}; its controller says: {timeout}"),
            );
        }
        if self.state.desired > 0 && !self.has_old_template && !self.has_old_pods() {
            return Action::done(self.available_instances());
        }
        Action::working(self.halt_blocker().map_or(message, |blocker| blocker.message))
    }
}
