//! Where the `before`, `after` and `finally` hooks fit into the attempt loop.

use std::time::Duration;

use tokio::time::sleep;

use super::poll_interval;
use crate::{
    actors::upgrader::{
        reporter::AttemptStopped,
        task::{AttemptTask, Flow, Interruption, WatchSession},
    },
    domain::{
        admission::Activity,
        health::InstanceState,
        hooks::{Hook, HookMoment, HookState, withdrawal},
        types::wait::Wait,
        upgrade::{
            attempt::{AttemptEnd, AttemptOutcome, AttemptReport, AttemptStage, StartWrite},
            progress::TargetState,
        },
    },
    drivers::{Action, Observation},
};

impl AttemptTask<'_> {
    /// Runs the `before` hooks. Returns `None` once they are done and the gates still allow the start.
    pub async fn run_before_hooks(
        &mut self,
        observation: &dyn Observation,
        action: &Action,
        session: &WatchSession,
    ) -> Result<Option<Flow>, Interruption> {
        let attempt = self.reporter.attempt.clone();
        if attempt.stage != AttemptStage::Forward {
            return Ok(None);
        }
        let has_begun = attempt.hooks.has_begun(HookMoment::Before);
        let Some(hook) = attempt.hooks.next(HookMoment::Before) else {
            // A start write may have landed although its response was lost. No gate can withdraw the attempt then.
            let has_landed = attempt.start_write == StartWrite::Sent && action.implies_started();
            if !has_begun || !attempt.is_starting() || has_landed {
                return Ok(None);
            }
            // The gates come first, so that a pause is noticed while the attempt waits for the target to recover.
            return self.gate(Activity::Write).await;
        };
        // Between two hooks the target is not judged, because the first may have changed it on purpose.
        if !has_begun
            && attempt.is_starting()
            && let Some(blocker) = self.start_blocker(observation)
        {
            return Ok(Some(if session.is_fresh { self.withdraw(blocker) } else { Flow::Reread }));
        }
        self.advance_hook(hook, Activity::Write).await.map(Some)
    }

    /// The last report of an attempt that a `before` hook has failed. There is nothing to clean up or to mark as failed,
    /// so this needs no cluster.
    pub fn end_after_failed_before_hook(&self) -> Option<AttemptReport> {
        let attempt = &self.reporter.attempt;
        let has_just_failed = attempt.stage == AttemptStage::CleaningUp(AttemptOutcome::Failed)
            && attempt.result.is_none()
            && attempt.hooks.has_failed(HookMoment::Before);
        has_just_failed.then(|| {
            let held = self.reporter.upgrade.held.clone();
            AttemptReport::Ended(AttemptEnd { held, alerts: Some(Vec::new()), ..AttemptEnd::default() })
        })
    }

    /// Whether the attempt waits for this obstacle to its start to pass, so that its `before` hooks need not run again.
    pub fn waits_out(&mut self, obstacle: &Wait) -> bool {
        let attempt = &self.reporter.attempt;
        attempt.is_starting()
            && attempt.hooks.has_begun(HookMoment::Before)
            && withdrawal::may_pass(obstacle.reason)
            && self.hooks.hold.tick(self.began_at.elapsed()) < attempt.hooks.max_hold
    }

    /// Starts or awaits the next `after` hook. Returns `None` if none is left.
    pub async fn run_after_hooks(&mut self) -> Result<Option<Flow>, Interruption> {
        let attempt = self.reporter.attempt.clone();
        let next = attempt.hooks.next(HookMoment::After).filter(|_| attempt.stage == AttemptStage::Forward);
        let Some(hook) = next else { return Ok(None) };
        // Only a pause holds these hooks. An attempt that goes pod by pod is paused even while it only watches, and
        // asking for a write would end it if its run has been superseded.
        let activity = if attempt.policy.capabilities.pausable { Activity::Watch } else { Activity::Write };
        self.advance_hook(hook, activity).await.map(Some)
    }

    /// Goes on with `after` hooks that have begun, unless the target looks broken. A fault is judged meanwhile, so
    /// that a hook which hangs on a broken target does not delay the rollback.
    pub async fn continue_after_hooks(&mut self, action: &Action) -> Result<Option<Flow>, Interruption> {
        let looks_broken = match action {
            Action::TargetGone(_) | Action::Report(TargetState::Faulty(_) | TargetState::ChangedExternally(_)) => true,
            Action::Report(TargetState::Done { instances }) => {
                instances.iter().any(|instance| matches!(instance.state, InstanceState::Failing(_)))
            }
            _ => false,
        };
        if looks_broken || !self.reporter.attempt.hooks.has_begun(HookMoment::After) {
            return Ok(None);
        }
        self.run_after_hooks().await
    }

    /// Waits for the hook that is still running, runs the `finally` hooks, and ends the attempt. This needs neither the
    /// target nor its Lease, and no gate holds it.
    pub async fn close(&mut self) -> Result<(), AttemptStopped> {
        loop {
            self.collect_hook(true).await?;
            let hooks = &self.reporter.attempt.hooks;
            let Some(hook) = hooks.in_progress().or(hooks.next(HookMoment::Finally)).cloned() else {
                return self.reporter.report_and_commit(AttemptReport::Closed).await;
            };
            if hook.moment == HookMoment::Finally && !hook.is_running() {
                self.start_hook(&hook).await?;
            }
            sleep(self.await_hook(&hook.name)).await;
        }
    }

    /// Starts the hook if the gates allow `activity`, or waits for the hook if it is running.
    async fn advance_hook(&mut self, hook: &Hook, activity: Activity) -> Result<Flow, Interruption> {
        if !hook.is_running() {
            if let Some(flow) = self.gate(activity).await? {
                return Ok(flow);
            }
            self.start_hook(hook).await?;
        }
        Ok(match self.await_hook(&hook.name) {
            Duration::ZERO => Flow::Proceed,
            interval => Flow::Await(interval),
        })
    }

    /// Reports the wait for a hook, and returns the time until the next poll. That is zero if the hook has ended.
    fn await_hook(&mut self, name: &str) -> Duration {
        let attempt = self.reporter.attempt.clone();
        match attempt.hooks.list.iter().find(|hook| hook.name == name) {
            None | Some(Hook { state: HookState::Ended(_), .. }) => Duration::ZERO,
            Some(hook) => {
                self.report_hook_wait(hook);
                poll_interval(hook)
            }
        }
    }
}
