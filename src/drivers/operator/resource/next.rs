//! The next action of an attempt with the driver `resource`, and the cleanup after the attempt.

use serde_json::{Value, json};

use super::{
    expression::ExpressionError,
    observation::{Evaluation, ResourceObservation, ResourcePlan, observed_generation},
};
use crate::{
    domain::{
        types::{version::Version, wait::Reason},
        upgrade::{attempt::Progress, progress::TargetState},
    },
    drivers::{Action, AttemptContext, common::owners},
    k8s::write::Write,
};

/// The version that the attempt's current direction leads to.
fn destination<'a>(context: &AttemptContext<'a>) -> &'a Version {
    if context.is_rollback { context.from } else { context.to }
}

impl ResourceObservation {
    pub fn next_action(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let plan: ResourcePlan = match context.parse_saved_plan(self.object.metadata.uid.as_deref(), &self.title) {
            Ok(plan) => plan,
            Err(error) => return (Action::gone(error), Progress::default()),
        };
        let wanted = if context.is_rollback { &plan.previous } else { &plan.value };
        let has_started = context.has_started || self.annotations.records_start_of(context);
        // A rollback must not overwrite a value that someone else has set.
        let may_start = !context.is_rollback || self.current_value == plan.value || self.current_value == plan.previous;
        let action = if has_started && self.current_value == *wanted {
            self.follow(context)
        } else if !has_started && may_start {
            Action::start(self.start_write(context, &plan, wanted))
        } else {
            let change = format!("{} to {}", self.settings.field, self.current_value);
            Action::reverted(self.version_manager(), &change, &self.title)
        };
        let done = u32::from(matches!(action, Action::Report(TargetState::Done { .. })));
        (action, Progress { done, total: 1 })
    }

    /// One patch sets the field to `wanted`, and stores the plan in the upgrade annotation.
    fn start_write(&self, context: &AttemptContext<'_>, plan: &ResourcePlan, wanted: &str) -> Write {
        let path = &self.settings.field;
        // The hash makes the attempt wait for the status to change, so it is stored only if a change is to be expected.
        let expects_new_status = self.current_value != wanted && self.stale_reason(context.to).is_none();
        let plan = ResourcePlan { status_hash: expects_new_status.then(|| self.status_hash()), ..plan.clone() };
        let mut body = self.field.merge_patch(&self.object.data, wanted);
        body["metadata"] = json!({"annotations": self.annotations.start_patch(path, context, plan)});
        self.add_retry_changes(&mut body, context);
        self.patch(body, format!("set {path} to {wanted}"))
    }

    /// A merge patch of the object, in the cluster that has the object.
    fn patch(&self, body: Value, description: String) -> Write {
        let write = Write::merge_dynamic(&self.resource, self.object.as_ref(), body, description);
        match &self.management {
            Some(endpoint) => write.in_cluster(endpoint),
            None => write,
        }
    }

    /// Adds `onRetry` to the start write, if the controller has given up on the version that the write sets.
    fn add_retry_changes(&self, body: &mut Value, context: &AttemptContext<'_>) {
        let to = destination(context);
        let Some(on_retry) = &self.settings.on_retry else { return };
        if !self.has_failed(to) {
            return;
        }
        for key in &on_retry.annotations {
            body["metadata"]["annotations"][&**key] = format!("{}-{to}", context.attempt).into();
        }
        if !context.is_rollback {
            json_patch::merge(body, &json!(on_retry.patch));
        }
    }

    /// Reports the state of an object whose field has the wanted text.
    fn follow(&self, context: &AttemptContext<'_>) -> Action {
        let to = destination(context);
        let title = &self.title;
        if let Some(message) = self.stale_reason(to) {
            // Some controllers, such as Flux, hold the status's observedGeneration back while they cannot apply a
            // change. A condition about the current generation shows that the controller has seen the change.
            let mut generations = self.conditions().filter_map(observed_generation);
            if generations.any(|observed| Some(observed) >= self.object.metadata.generation) {
                return Action::working(format!("{title} is not done{}", self.not_ready_detail()));
            }
            return Action::Report(TargetState::Stale(message));
        }
        match (self.evaluate_failed(to), self.evaluate_for(context)) {
            (Ok(true), _) => {
                Action::faulty(Reason::OperatorFailed, format!("{title}: `failed` is true{}", self.not_ready_detail()))
            }
            (Err(error), _) | (_, Err(error)) => Action::Report(TargetState::Stale(format!("{title}: {error}"))),
            (_, Ok(evaluation)) if evaluation.is_done => Action::done(self.pods.clone()),
            (_, Ok(evaluation)) => Action::working(format!(
                "{title} runs {}, and is not done{}",
                evaluation.running,
                self.not_ready_detail()
            )),
        }
    }

    /// Evaluates the expressions in the attempt's current direction.
    fn evaluate_for(&self, context: &AttemptContext<'_>) -> Result<Evaluation, ExpressionError> {
        // `value` is filled in for `context.to` in a rollback too, so the running version is parsed with that version.
        let mut evaluation = self.evaluate(context.to)?;
        if context.is_rollback {
            evaluation.is_done = context.from.is_same(evaluation.running.as_str())
                && evaluation.is_ready
                && self.evaluate_done(context.from)?;
        }
        Ok(evaluation)
    }

    /// The next cleanup write, or `None` when cleanup is complete.
    pub fn next_cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<Write> {
        context.parse_saved_plan::<ResourcePlan>(self.object.metadata.uid.as_deref(), &self.title).ok()?;
        let (body, description) = self
            .annotations
            .cleanup_patch(&self.settings.field, context, failed)
            .or_else(|| owners::release_fields_patch(&self.object.metadata))?;
        Some(self.patch(body, description))
    }
}
