//! The next action of an attempt on a BookkeeperCluster, and the cleanup after the attempt.

use serde_json::json;

use super::{
    FAILURE_KEY,
    observation::{BookkeeperObservation, OperatorState},
};
use crate::{
    domain::{
        types::wait::{Reason, Wait},
        upgrade::{attempt::Progress, progress::TargetState},
    },
    drivers::{Action, AttemptContext, common::annotations::Annotations},
    k8s::write::Write,
};

impl BookkeeperObservation {
    pub fn next_action(&self, context: &AttemptContext<'_>) -> Action {
        if let Err(error) = context.parse_saved_plan::<()>(self.cluster.metadata.uid.as_deref(), &self.title) {
            return Action::gone(error);
        }
        let set_to = self.cluster.spec.version.as_str();
        let wanted = if context.is_rollback { context.from } else { context.to }.as_str();
        if set_to == wanted {
            self.follow(wanted)
        } else if !context.has_started && !context.is_rollback {
            Action::start(self.set_version(wanted, &self.annotations))
        } else if !context.has_started && set_to == context.to.as_str() {
            self.start_rollback(context)
        } else {
            Action::reverted(self.version_manager(), &format!("the version to {set_to}"), &self.title)
        }
    }

    /// The number of updated pods.
    pub fn progress(&self, action: &Action) -> Progress {
        let status = &self.cluster.status;
        let total = status.replicas;
        if matches!(action, Action::Report(TargetState::Done { .. })) {
            return Progress { done: total, total };
        }
        // The operator writes its count of updated pods as the condition's message.
        let condition = status.conditions.if_true("RollbackInProgress").or(status.conditions.if_true("Upgrading"));
        let updated: u32 = condition.and_then(|condition| condition.message.parse().ok()).unwrap_or(0);
        Progress { done: updated.min(total), total }
    }

    fn set_version(&self, version: &str, annotations: &Annotations<()>) -> Write {
        let mut body = json!({"spec": {"version": version}});
        if *annotations != self.annotations {
            body["metadata"] = json!({"annotations": annotations.merge_patch()});
        }
        Write::merge(self.cluster.as_ref(), body, format!("set spec.version to {version}"))
    }

    fn start_rollback(&self, context: &AttemptContext<'_>) -> Action {
        match self.operator_state() {
            OperatorState::Upgrading => {
                let message =
                    format!("{}: its operator accepts a rollback only after the upgrade has failed", self.title);
                Action::AwaitPreparation(Wait::new(Reason::InProgress, message))
            }
            OperatorState::Idle if !self.is_pending() => {
                Action::TargetGone(Wait::new(Reason::Refused, self.no_rollback_message()))
            }
            _ => {
                let mut annotations = self.annotations.clone();
                annotations.set_failed(FAILURE_KEY, context, true);
                Action::start(self.set_version(context.from.as_str(), &annotations))
            }
        }
    }

    /// Reports how far the operator has got with the version `wanted`, which the spec asks for.
    fn follow(&self, wanted: &str) -> Action {
        let Some(message) = self.not_ready_reason() else { return Action::done(self.instances()) };
        match self.operator_state() {
            OperatorState::RollbackFailed(_) => Action::faulty(Reason::OperatorFailed, message),
            OperatorState::UpgradeFailed(_) if wanted != self.rollback_version() => {
                Action::faulty(Reason::OperatorFailed, message)
            }
            // The status has no observedGeneration. It counts as stale because a running operator would have started.
            OperatorState::Idle if self.is_pending() && self.is_ready() => {
                Action::AwaitPickup(TargetState::Stale(message))
            }
            OperatorState::Idle if self.is_pending() => {
                Action::AwaitPickup(TargetState::Working(Wait::new(Reason::InProgress, message)))
            }
            OperatorState::Idle if self.cluster.status.ready_replicas > 0 => Action::done(self.instances()),
            _ => Action::working(message),
        }
    }

    /// Takes back a version that the operator has not started on, and then updates the annotations.
    pub fn next_cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<Write> {
        context.parse_saved_plan::<()>(self.cluster.metadata.uid.as_deref(), &self.title).ok()?;
        if self.is_pending() && self.cluster.spec.version == context.to.as_str() {
            if context.is_adopted {
                return None;
            }
            return Some(self.set_version(&self.cluster.status.current_version, &self.annotations));
        }
        // In any other state the operator's webhook refuses edits, and the operator's own condition records
        // the failure.
        if !matches!(self.operator_state(), OperatorState::Idle) {
            return None;
        }
        let (body, description) = self.annotations.cleanup_patch(FAILURE_KEY, context, failed)?;
        Some(Write::merge(self.cluster.as_ref(), body, description))
    }
}
