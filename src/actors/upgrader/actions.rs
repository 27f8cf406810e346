//! One step of an attempt: what the driver asks for, with the guards around it.

use std::time::Duration;

use super::{
    attempt_loop::{AttemptTask, Flow, Interruption, WatchSession},
    send::{ActionOutcome, EffectPurpose},
};
use crate::{
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait},
        upgrade::{
            attempt::{AttemptKind, AttemptReport, AttemptStage},
            progress::{ProgressDecision, TargetState},
        },
    },
    drivers::{Action, AttemptContext, Effect, Observation},
};

const BUDGET_LAG: Duration = Duration::from_secs(1);
/// How often a request that has not been taken up is held against the gates. The cluster is not asked.
const PICKUP_POLL_INTERVAL: Duration = Duration::from_millis(250);

impl AttemptTask<'_> {
    pub async fn step(
        &mut self,
        observation: &dyn Observation,
        sight: &mut WatchSession,
    ) -> Result<Flow, Interruption> {
        let (attempt, id) = (self.reporter.attempt.clone(), self.reporter.upgrade.id.clone());
        let is_called_off = self.is_cancelled(observation).await?;
        let mut goal = AttemptContext::new(self.store, &id.rollout, self.reporter.upgrade.run, &attempt);
        goal.presence = self.presence();
        goal.is_watch_only |= is_called_off;
        if matches!(attempt.stage, AttemptStage::Tidying(_) | AttemptStage::Withdrawing) {
            return self.run_cleanup(observation, &goal, sight).await;
        }
        let (step, progress) = observation.next(&goal);
        self.reporter.note(AttemptReport::Progressed(progress));
        self.track_progress(observation, &goal);
        if attempt.stage == AttemptStage::Overdue {
            return self.follow_overdue(observation, step).await;
        }
        if !goal.has_started && step.implies_started() {
            self.reporter.record(AttemptReport::WriteLanded).await?;
            return Ok(Flow::Proceed);
        }
        if let Some(flow) = self.withdraw_if_blocked(observation, &step, sight).await? {
            return Ok(flow);
        }
        let activity = match step {
            // A fault is noted whatever holds the attempt, so that its rollback is not held by a rollout's pause.
            Action::TargetGone(_) | Action::Report(TargetState::Faulty(_) | TargetState::ChangedExternally(_)) => None,
            Action::Report(_) | Action::AwaitPreparation(_) | Action::AwaitPickup(_) | Action::AwaitProgram(_) => {
                Some(Activity::Watch)
            }
            _ if goal.is_watch_only => None,
            Action::Launch(_) if goal.is_rollback => Some(Activity::Write),
            Action::Advance(_) | Action::Launch(_) => Some(Activity::Advance),
            Action::Prepare(_) | Action::Start(_) | Action::Write(_) | Action::WriteWhenStable { .. } => {
                Some(Activity::Write)
            }
        };
        if let Some(activity) = activity
            && let Some(flow) = self.gate(activity).await?
        {
            return Ok(flow);
        }
        let (standing, within) = match self.perform(step, &goal, sight).await? {
            ActionOutcome::State(standing, within) => (standing, within),
            ActionOutcome::Instead(flow) => return Ok(flow),
        };
        let ruling = self.tracker.observe(standing, progress, sight.is_fresh, self.began.elapsed());
        if matches!(ruling, ProgressDecision::Confirm | ProgressDecision::Succeeded)
            && let Some(wait) = self.checks.awaited.take()
        {
            self.reporter.note(AttemptReport::Waiting(wait));
            return Ok(Flow::Await(Duration::MAX));
        }
        let verdict = match ruling {
            ProgressDecision::Continue { wait, within: due } => {
                self.reporter.note(AttemptReport::Waiting(wait));
                return Ok(Flow::Await(within.min(due)));
            }
            ProgressDecision::Confirm => return Ok(Flow::Reread),
            ProgressDecision::Succeeded => AttemptReport::Succeeded,
            // What the preparations did not clear is a matter for preflight, and no failure.
            ProgressDecision::Fault(wait) => {
                match self.reporter.attempt.is_starting().then(|| self.start_blocker(observation)).flatten() {
                    Some(doubt) => return Ok(self.withdraw(doubt)),
                    None => AttemptReport::Fault(wait),
                }
            }
            ProgressDecision::ChangedExternally(wait) => AttemptReport::ChangedExternally(wait),
        };
        self.reporter.record(verdict).await?;
        self.reset_clocks();
        Ok(Flow::Proceed)
    }

    fn track_progress(&mut self, observation: &dyn Observation, goal: &AttemptContext<'_>) {
        self.tracker.track_lap(observation.lap());
        self.tracker.track_pods(if goal.has_started { observation.pods() } else { None });
        self.reporter.note(AttemptReport::DriverState(observation.driver_state()));
        self.reporter.note(AttemptReport::StepsProgressed(observation.step_progress(goal)));
        let attempt = &self.reporter.attempt;
        if let Some(segment) =
            attempt.steps.segment.filter(|segment| self.tracked_step.replace(*segment) != Some(*segment))
        {
            self.tracker.begin_step(self.spec.driver.driver().step_deadline(segment, attempt.policy.progress_deadline));
        }
    }

    /// Takes the step, and says how the target stands for it.
    async fn perform(
        &mut self,
        step: Action,
        goal: &AttemptContext<'_>,
        sight: &mut WatchSession,
    ) -> Result<ActionOutcome, Interruption> {
        let standing = match step {
            Action::TargetGone(wait) => TargetState::ChangedExternally(wait),
            Action::AwaitPreparation(wait) => TargetState::Working(wait),
            Action::AwaitPickup(standing) => return Ok(ActionOutcome::State(standing, PICKUP_POLL_INTERVAL)),
            Action::Report(done @ TargetState::Done { .. })
                if !goal.is_rollback && self.reporter.attempt.kind == AttemptKind::Upgrade =>
            {
                return self.check_after(done, sight).await;
            }
            // A budget lags behind the pods, so right after a write of ours it blocks nothing yet.
            Action::Report(TargetState::Working(wait)) if wait.reason == Reason::DisruptionBudget => {
                match sight.last_sent.as_ref().filter(|sent| sent.at.elapsed() < BUDGET_LAG) {
                    Some(sent) => return Ok(ActionOutcome::State(sent.state.clone(), BUDGET_LAG)),
                    None => TargetState::Working(wait),
                }
            }
            Action::Report(standing) => standing,
            Action::AwaitProgram(wait) => return Ok(self.await_program(wait)),
            _ if goal.is_watch_only => {
                TargetState::ChangedExternally(Wait::new(Reason::InProgress, "it has not finished after all"))
            }
            Action::WriteWhenStable { write, fingerprint: proof, wait } => {
                return match self.tracker.remaining_stable_time(proof, self.began.elapsed()) {
                    Duration::ZERO => self.write(write, sight).await,
                    probation => Ok(ActionOutcome::State(TargetState::Working(wait), probation)),
                };
            }
            Action::Launch(program) => return self.launch(program, sight).await,
            Action::Prepare(write) => return self.send(write, EffectPurpose::Prepare, sight).await,
            Action::Start(write) => return self.send(write, EffectPurpose::Start, sight).await,
            Action::Advance(write) => return self.advance(write, sight).await,
            Action::Write(write) => return self.write(write, sight).await,
        };
        Ok(ActionOutcome::State(standing, Duration::MAX))
    }

    async fn advance(
        &mut self,
        write: Box<dyn Effect>,
        sight: &mut WatchSession,
    ) -> Result<ActionOutcome, Interruption> {
        if !sight.has_sent(write.as_ref())
            && let Some(instead) = self.check_before(sight).await?
        {
            return Ok(instead);
        }
        self.send(write, EffectPurpose::Advance, sight).await
    }

    async fn write(&mut self, write: Box<dyn Effect>, sight: &mut WatchSession) -> Result<ActionOutcome, Interruption> {
        match self.check_during(write.as_ref(), sight).await? {
            Some(instead) => Ok(instead),
            None => self.send(write, EffectPurpose::Other, sight).await,
        }
    }
}
