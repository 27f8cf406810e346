//! The end of an attempt: undoing its temporary changes, and watching a failed target that is still being upgraded.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    send::{ActionOutcome, EffectPurpose, RETRY_AFTER_REFUSAL},
    task::{AttemptTask, Flow, Interruption, WatchSession},
};
use crate::{
    checks,
    domain::{
        reconcile::target_status::TargetStatus,
        schedule::window::Span,
        types::wait::{Reason, Wait},
        upgrade::{
            attempt::{AttemptEnd, AttemptKind, AttemptOutcome, AttemptReport, AttemptStage, Progress},
            progress::{ProgressDecision, TargetState},
        },
    },
    drivers::{Action, AttemptContext, CleanupAction, Observation},
    util::fail_point,
};

impl AttemptTask<'_> {
    fn target_status(&self, observation: &dyn Observation) -> Option<TargetStatus> {
        observation.status(&self.reporter.attempt.to, self.reporter.upgrade.last_change.as_ref()).ok()
    }

    /// One iteration of an attempt that has its outcome or is being withdrawn: the driver's next cleanup action, or the
    /// last report.
    pub async fn run_cleanup(
        &mut self,
        observation: &dyn Observation,
        context: &AttemptContext<'_>,
        session: &mut WatchSession,
    ) -> Result<Flow, Interruption> {
        let attempt = self.reporter.attempt.clone();
        // A withdrawn attempt has no outcome.
        let outcome = if let AttemptStage::CleaningUp(outcome) = attempt.stage { Some(outcome) } else { None };
        let has_failed = match outcome {
            None | Some(AttemptOutcome::Succeeded) => false,
            Some(AttemptOutcome::RolledBack) => attempt.kind != AttemptKind::Revert,
            Some(AttemptOutcome::Failed | AttemptOutcome::RollbackFailed) => true,
        };
        let is_target_untouched = outcome == Some(AttemptOutcome::Failed) && !context.has_started && !attempt.prepared;
        let (from, to) = attempt.judged_versions();
        if !is_target_untouched
            && fail_point::guard_is_on("cleanup")
            && let Some(action) = observation.cleanup(&AttemptContext { from, to, ..*context }, has_failed)
        {
            if let Some(flow) = self.perform_cleanup(action, session).await? {
                return Ok(flow);
            }
        } else if attempt.prepared && !session.is_fresh {
            // The watches may not show the preparations yet that have to be undone.
            return Ok(Flow::Reread);
        }
        let report = match outcome {
            Some(outcome) => AttemptReport::Ended(self.attempt_end(outcome, observation, session).await),
            None => AttemptReport::Withdrawn(Wait::new(Reason::InProgress, "the attempt's writes have been undone")),
        };
        Ok(Flow::End(report))
    }

    /// Returns `None` once the deadline has passed. The outcome then stands, and the status names what is left in
    /// place.
    async fn perform_cleanup(
        &mut self,
        action: CleanupAction,
        session: &mut WatchSession,
    ) -> Result<Option<Flow>, Interruption> {
        let (state, recheck_after) = match action {
            CleanupAction::Await(wait) => (TargetState::Working(wait), RETRY_AFTER_REFUSAL),
            CleanupAction::Write(effect) => match self.send(effect, EffectPurpose::Cleanup, session).await? {
                ActionOutcome::State(state, recheck_after) => (state, recheck_after),
                ActionOutcome::Instead(flow) => return Ok(Some(flow)),
            },
        };
        let decision = self.tracker.observe(state, Progress::default(), true, self.began_at.elapsed());
        let ProgressDecision::Continue { wait, within: until_due } = decision else { return Ok(None) };
        self.reporter.report_later(AttemptReport::Waiting(wait));
        Ok(Some(if recheck_after.is_zero() { Flow::Proceed } else { Flow::Await(recheck_after.min(until_due)) }))
    }

    /// The state that the attempt leaves its target in, and the alerts that fired during the attempt.
    async fn attempt_end(
        &self,
        outcome: AttemptOutcome,
        observation: &dyn Observation,
        session: &mut WatchSession,
    ) -> AttemptEnd {
        let attempt = &self.reporter.attempt;
        let mut end = AttemptEnd::default();
        if let Some(status) = self.target_status(observation) {
            end.is_moving =
                outcome == AttemptOutcome::Failed && !attempt.policy.capabilities.reversible && status.is_moving();
            if let Some(instances) = &status.instances {
                end.instances.observe_restarts(instances, 0, Timestamp::now());
            }
            end.running = Some(status.running);
            end.held = status.held.map(|held| held.message);
        }
        let span = Span { start: attempt.started_at, end: attempt.completed_at.unwrap_or_else(Timestamp::now) };
        end.alerts = checks::alerts_during(&self.spec.checks, span, &mut session.reader).await;
        end
    }

    /// One iteration of an attempt that has missed its deadline. No deadline is left, so this lasts until the target
    /// stops changing.
    pub async fn follow_overdue(
        &mut self,
        observation: &dyn Observation,
        action: Action,
    ) -> Result<Flow, Interruption> {
        if !self.target_status(observation).is_some_and(|status| status.is_moving()) {
            self.reporter.report_and_commit(AttemptReport::Succeeded).await?;
            return Ok(Flow::Proceed);
        }
        self.reporter.report_later(AttemptReport::StillMoving(match action {
            Action::Report(TargetState::Working(wait)) => wait,
            _ => Wait::new(Reason::InProgress, "the target is still being upgraded"),
        }));
        Ok(Flow::Await(Duration::MAX))
    }
}
