//! The end of an attempt: putting back what it changed, and staying with a failed target that still moves.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    attempt_loop::{AttemptTask, Flow, Interruption, WatchSession},
    send::{ActionOutcome, EffectPurpose, RETRY_AFTER_REFUSAL},
};
use crate::{
    checks,
    domain::{
        health::InstanceTracker,
        reconcile::target_status::TargetStatus,
        schedule::window::Span,
        types::wait::{Reason, Wait},
        upgrade::{
            attempt::{AttemptEnd, AttemptKind, AttemptOutcome, AttemptReport, AttemptStage, Progress},
            progress::{ProgressDecision, TargetState},
        },
    },
    drivers::{Action, AttemptContext, CleanupAction, Observation},
};

impl AttemptTask<'_> {
    fn target_status(&self, observation: &dyn Observation) -> Option<TargetStatus> {
        observation.status(&self.reporter.attempt.to, self.reporter.upgrade.last_change.as_ref()).ok()
    }

    pub async fn run_cleanup(
        &mut self,
        observation: &dyn Observation,
        goal: &AttemptContext<'_>,
        sight: &mut WatchSession,
    ) -> Result<Flow, Interruption> {
        let attempt = self.reporter.attempt.clone();
        let outcome = if let AttemptStage::Tidying(outcome) = attempt.stage { Some(outcome) } else { None };
        let as_asked = matches!(
            (outcome, attempt.kind),
            (None | Some(AttemptOutcome::Succeeded), _) | (Some(AttemptOutcome::RolledBack), AttemptKind::Revert)
        );
        let untouched = outcome == Some(AttemptOutcome::Failed) && !goal.has_started && !attempt.prepared;
        let (from, to) = attempt.judged_versions();
        if let Some(chore) =
            observation.cleanup(&AttemptContext { from, to, ..*goal }, !as_asked).filter(|_| !untouched)
        {
            let (standing, within) = match chore {
                CleanupAction::Await(wait) => (TargetState::Working(wait), RETRY_AFTER_REFUSAL),
                CleanupAction::Write(write) => match self.send(write, EffectPurpose::Cleanup, sight).await? {
                    ActionOutcome::State(standing, within) => (standing, within),
                    ActionOutcome::Instead(flow) => return Ok(flow),
                },
            };
            // Past the deadline the result stands, and the status names what is left in place.
            let ruling = self.tracker.observe(standing, Progress::default(), true, self.began.elapsed());
            if let ProgressDecision::Continue { wait, within: due } = ruling {
                self.reporter.note(AttemptReport::Waiting(wait));
                return Ok(if within.is_zero() { Flow::Proceed } else { Flow::Await(within.min(due)) });
            }
        } else if attempt.prepared && !sight.is_fresh {
            // The watches may not have shown yet what there is to put back.
            return Ok(Flow::Reread);
        }
        let Some(outcome) = outcome else {
            return Ok(Flow::End(AttemptReport::Withdrawn(Wait::new(
                Reason::InProgress,
                "what it had written is put back",
            ))));
        };
        let survey = self.target_status(observation);
        let is_moving = outcome == AttemptOutcome::Failed
            && !attempt.policy.nature.reversible
            && survey.as_ref().is_some_and(TargetStatus::is_moving);
        let mut parts = InstanceTracker::default();
        if let Some(seen) = survey.as_ref().and_then(|survey| survey.instances.as_ref()) {
            parts.observe_restarts(seen, 0, Timestamp::now());
        }
        let (running, held) = survey.map(|survey| (survey.running, survey.held.map(|held| held.message))).unzip();
        let span = Span { start: attempt.started_at, end: attempt.completed_at.unwrap_or_else(Timestamp::now) };
        let alerts = checks::alerts_during(&self.spec.checks, span, &mut sight.reader).await;
        Ok(Flow::End(AttemptReport::Ended(AttemptEnd {
            running,
            held: held.flatten(),
            alerts,
            is_moving,
            instances: parts,
        })))
    }

    /// No deadline is left to miss, so this lasts until the target has stopped moving.
    pub async fn follow_overdue(&mut self, observation: &dyn Observation, step: Action) -> Result<Flow, Interruption> {
        if !self.target_status(observation).is_some_and(|survey| survey.is_moving()) {
            self.reporter.record(AttemptReport::Succeeded).await?;
            return Ok(Flow::Proceed);
        }
        self.reporter.note(AttemptReport::StillMoving(match step {
            Action::Report(TargetState::Working(wait)) => wait,
            _ => Wait::new(Reason::InProgress, "it is still moving"),
        }));
        Ok(Flow::Await(Duration::MAX))
    }
}
