//! One iteration of the attempt loop: get the driver's next action, pass the gates, perform the action, and decide
//! whether the attempt has succeeded or failed.

use std::time::Duration;

use super::{
    send::{ActionOutcome, EffectPurpose},
    task::{AttemptTask, Flow, Interruption, WatchSession},
};
use crate::{
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait},
        upgrade::{
            attempt::{AttemptKind, AttemptReport, AttemptStage, Progress},
            progress::{ProgressDecision, TargetState},
        },
    },
    drivers::{Action, AttemptContext, Effect, Observation},
};

/// How long the status of a disruption budget may lag behind the pods.
const BUDGET_LAG: Duration = Duration::from_secs(1);
/// How often the gates are checked while the controller has not picked up the start write. The cluster is not read.
const PICKUP_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The activity that Admission has to allow for this action. `None` if the action needs no decision.
fn activity_of(action: &Action, context: &AttemptContext<'_>) -> Option<Activity> {
    match action {
        // A fault is recorded whatever holds the attempt, so that a paused rollout does not delay the rollback.
        Action::TargetGone(_) | Action::Report(TargetState::Faulty(_) | TargetState::ChangedExternally(_)) => None,
        Action::Report(_) | Action::AwaitPreparation(_) | Action::AwaitPickup(_) | Action::AwaitProgram(_) => {
            Some(Activity::Watch)
        }
        Action::AwaitReading(_) => Some(Activity::Watch),
        Action::Review { .. } | Action::Declined(_) => None,
        _ if context.is_watch_only => None,
        Action::Launch(_) if context.is_rollback => Some(Activity::Write),
        Action::Advance(_) | Action::AdvanceWhenStable { .. } | Action::Launch(_) => Some(Activity::Advance),
        Action::Prepare(_) | Action::Start(_) | Action::Write(_) | Action::WriteWhenStable { .. } => {
            Some(Activity::Write)
        }
    }
}

impl AttemptTask<'_> {
    /// Acts on one observation, and returns what the attempt loop does next.
    pub async fn run_iteration(
        &mut self,
        observation: &dyn Observation,
        session: &mut WatchSession,
    ) -> Result<Flow, Interruption> {
        let attempt = self.reporter.attempt.clone();
        let id = self.reporter.upgrade.id.clone();
        let is_cancelled = self.is_cancelled(observation).await?;
        let mut context = AttemptContext::new(self.store, &id, self.reporter.upgrade.run, &attempt);
        context.presence = self.presence();
        if let Some(launch) = &attempt.launch {
            context.launch_followed_for = self.program_stopwatch.elapsed(launch.at);
        }
        context.is_watch_only |= is_cancelled;
        if matches!(attempt.stage, AttemptStage::CleaningUp(_) | AttemptStage::Withdrawing) {
            return self.run_cleanup(observation, &context, session).await;
        }
        let review = match observation.review_members(&context) {
            Some(members) => Some(Box::pin(self.review_gates(members, observation, session)).await?),
            None => None,
        };
        context.review = review.as_ref().map(|gates| &gates.status);
        let (action, progress) = observation.next(&context);
        if (review.is_none() || !self.is_in_review())
            && let Some(flow) = Box::pin(self.run_before_hooks(observation, &action, session)).await?
        {
            return Ok(flow);
        }
        self.reporter.report_later(AttemptReport::Progressed(progress));
        self.track_progress(observation, &context);
        if attempt.stage == AttemptStage::Overdue {
            return self.follow_overdue(observation, action).await;
        }
        // The response to the start write may have been lost, but the observation shows that the write landed.
        if !context.has_started && action.implies_started() {
            if let Some(gates) = &review {
                self.report_merge(gates).await?;
            }
            self.reporter.report_and_commit(AttemptReport::WriteApplied).await?;
            return Ok(Flow::Proceed);
        }
        if let Action::Review { wait, effect } = action {
            return Box::pin(self.run_review(wait, effect, review.as_ref(), session)).await;
        }
        if let Some(flow) = Box::pin(self.continue_after_hooks(&action)).await? {
            return Ok(flow);
        }
        if let Some(flow) = self.withdraw_if_blocked(observation, &action, session).await? {
            return Ok(flow);
        }
        if let Some(activity) = activity_of(&action, &context)
            && let Some(flow) = self.gate(activity).await?
        {
            return Ok(flow);
        }
        match self.perform(action, &context, session).await? {
            ActionOutcome::State(state, recheck_after) => {
                self.decide_progress(state, progress, recheck_after, observation, session).await
            }
            ActionOutcome::Instead(flow) => Ok(flow),
        }
    }

    /// Lets the progress tracker decide whether the attempt goes on, has succeeded or has failed.
    async fn decide_progress(
        &mut self,
        state: TargetState,
        progress: Progress,
        recheck_after: Duration,
        observation: &dyn Observation,
        session: &WatchSession,
    ) -> Result<Flow, Interruption> {
        let decision = self.tracker.observe(state, progress, session.is_fresh, self.began_at.elapsed());
        if matches!(decision, ProgressDecision::Confirm | ProgressDecision::Succeeded)
            && let Some(wait) = self.checks.awaited.take()
        {
            self.reporter.report_later(AttemptReport::Waiting(wait));
            return Ok(Flow::Await(Duration::MAX));
        }
        let report = match decision {
            ProgressDecision::Continue { wait, within: until_due } => {
                self.reporter.report_later(AttemptReport::Waiting(wait));
                return Ok(Flow::Await(recheck_after.min(until_due)));
            }
            ProgressDecision::Confirm => return Ok(Flow::Reread),
            ProgressDecision::Succeeded => match Box::pin(self.run_after_hooks()).await? {
                Some(flow) => return Ok(flow),
                None => AttemptReport::Succeeded,
            },
            // A blocker that the preparations did not clear is a matter for preflight, and not a failure.
            ProgressDecision::Fault(wait) => {
                if self.reporter.attempt.is_starting()
                    && let Some(blocker) = self.start_blocker(observation)
                {
                    return Ok(self.withdraw(blocker));
                }
                AttemptReport::Fault(wait)
            }
            ProgressDecision::ChangedExternally(wait) => AttemptReport::ChangedExternally(wait),
        };
        self.reporter.report_and_commit(report).await?;
        self.reset_clocks();
        Ok(Flow::Proceed)
    }

    /// Passes the observation's details on to the progress tracker and to the stored attempt.
    fn track_progress(&mut self, observation: &dyn Observation, context: &AttemptContext<'_>) {
        self.tracker.track_progress_epoch(observation.progress_epoch());
        self.tracker.track_pods(if context.has_started { observation.pods(context) } else { None });
        self.reporter.report_later(AttemptReport::DriverState(observation.driver_state()));
        self.reporter.report_later(AttemptReport::StepsProgressed(observation.step_progress(context)));
        let attempt = &self.reporter.attempt;
        if let Some(step) = attempt.steps.step
            && self.tracked_step != Some(step)
        {
            self.tracked_step = Some(step);
            self.tracker.begin_step(self.spec.driver.driver().step_deadline(step, attempt.policy.progress_deadline));
        }
    }

    /// Performs the action, and returns the state that it leaves the target in.
    async fn perform(
        &mut self,
        action: Action,
        context: &AttemptContext<'_>,
        session: &mut WatchSession,
    ) -> Result<ActionOutcome, Interruption> {
        let state = match action {
            Action::TargetGone(wait) | Action::Declined(wait) => TargetState::ChangedExternally(wait),
            Action::AwaitPreparation(wait) | Action::Review { wait, .. } => TargetState::Working(wait),
            Action::AwaitPickup(state) => return Ok(ActionOutcome::State(state, PICKUP_POLL_INTERVAL)),
            Action::Report(done @ TargetState::Done { .. })
                if !context.is_rollback && self.reporter.attempt.kind == AttemptKind::Upgrade =>
            {
                return self.check_after(done, session).await;
            }
            // A budget lags behind the pods, so right after fleetup's own write it does not count as blocking yet.
            Action::Report(TargetState::Working(wait)) if wait.reason == Reason::DisruptionBudget => {
                match session.last_sent.as_ref().filter(|sent| sent.at.elapsed() < BUDGET_LAG) {
                    Some(sent) => return Ok(ActionOutcome::State(sent.state.clone(), BUDGET_LAG)),
                    None => TargetState::Working(wait),
                }
            }
            Action::Report(state) => state,
            Action::AwaitProgram(wait) | Action::AwaitReading(wait) => return Ok(self.await_program(wait)),
            // Every action below writes, which an attempt that only watches must not do.
            _ if context.is_watch_only => TargetState::ChangedExternally(Wait::new(
                Reason::InProgress,
                "the target has not finished its upgrade after all",
            )),
            Action::WriteWhenStable { write: effect, fingerprint, wait } => {
                return match self.tracker.remaining_stable_time(fingerprint, self.began_at.elapsed()) {
                    Duration::ZERO => self.write(effect, session).await,
                    remaining => Ok(ActionOutcome::State(TargetState::Working(wait), remaining)),
                };
            }
            Action::AdvanceWhenStable { write: effect, fingerprint, wait } => {
                return match self.tracker.remaining_stable_time(fingerprint, self.began_at.elapsed()) {
                    Duration::ZERO => self.advance(effect, session).await,
                    remaining => Ok(ActionOutcome::State(TargetState::Working(wait), remaining)),
                };
            }
            Action::Launch(program) => return self.launch(program, session).await,
            Action::Prepare(effect) => return self.send(effect, EffectPurpose::Prepare, session).await,
            Action::Start(effect) => return self.send(effect, EffectPurpose::Start, session).await,
            Action::Advance(effect) => return self.advance(effect, session).await,
            Action::Write(effect) => return self.write(effect, session).await,
        };
        Ok(ActionOutcome::State(state, Duration::MAX))
    }

    /// Sends an effect that upgrades more of the target, once the checks pass: the `during` checks for a driver that
    /// moves its target piece by piece, and the `before` checks for any other.
    async fn advance(
        &mut self,
        effect: Box<dyn Effect>,
        session: &mut WatchSession,
    ) -> Result<ActionOutcome, Interruption> {
        let instead = if session.has_sent(effect.as_ref()) {
            None
        } else if self.spec.driver.driver().capabilities().pausable {
            self.check_during(effect.as_ref(), session).await?
        } else {
            self.check_before(session).await?
        };
        match instead {
            Some(outcome) => Ok(outcome),
            None => self.send(effect, EffectPurpose::Advance, session).await,
        }
    }

    /// Sends any other effect of a started attempt. An eviction first waits for the `during` checks.
    async fn write(
        &mut self,
        effect: Box<dyn Effect>,
        session: &mut WatchSession,
    ) -> Result<ActionOutcome, Interruption> {
        if effect.as_kubernetes_write().is_some_and(|write| write.is_eviction())
            && let Some(outcome) = self.check_during(effect.as_ref(), session).await?
        {
            return Ok(outcome);
        }
        self.send(effect, EffectPurpose::Other, session).await
    }
}
