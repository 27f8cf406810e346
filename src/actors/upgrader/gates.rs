//! The gates between a driver's action and a write: Admission's gates, and the last checks before a start.

use super::{
    hooks::MAX_POLL_INTERVAL,
    task::{AttemptTask, Flow, Interruption, WatchSession},
};
use crate::{
    actors::cluster::AttemptDecision,
    domain::{
        admission::Activity,
        hooks::HookMoment,
        types::wait::{Reason, Wait},
        upgrade::{
            attempt::{AttemptReport, AttemptStage, StartWrite},
            orphan::OrphanState,
        },
    },
    drivers::{Action, Observation},
};

impl AttemptTask<'_> {
    /// Whether the run was aborted or removed. A driver may force a stalled drain, but not after an abort. Only
    /// a driver with timed conditions needs the answer.
    pub async fn is_cancelled(&mut self, observation: &dyn Observation) -> Result<bool, Interruption> {
        if self.reporter.attempt.is_starting() || observation.timed_conditions().is_empty() {
            return Ok(false);
        }
        let decision = self.reporter.request_decision(Activity::Advance).await?;
        Ok(matches!(decision, AttemptDecision::Hold(wait) if matches!(wait.reason, Reason::Aborted | Reason::Removed)))
    }

    /// Withdraws the attempt if the target's upgrade has not begun yet, and must not begin now.
    pub async fn withdraw_if_blocked(
        &mut self,
        observation: &dyn Observation,
        action: &Action,
        session: &WatchSession,
    ) -> Result<Option<Flow>, Interruption> {
        let attempt = self.reporter.attempt.clone();
        // Preparations and hooks take long enough for preflight's checks to be out of date.
        let needs_checks = match action {
            Action::Start(_) => attempt.prepared || attempt.hooks.has_begun(HookMoment::Before),
            Action::Prepare(_) => !attempt.prepared && attempt.hooks.has_begun(HookMoment::Before),
            _ => false,
        };
        let has_not_begun = match action {
            // A request that the controller has not picked up could start at any hour, even outside the window.
            Action::AwaitPickup(_) => attempt.stage == AttemptStage::Forward && !attempt.adopted,
            Action::Launch(_) => self.is_first_launch_after_hooks(),
            _ => false,
        };
        let blocker = match action {
            _ if has_not_begun => match self.reporter.request_decision(Activity::Advance).await? {
                AttemptDecision::Hold(wait) if wait.reason != Reason::FleetFileStale => Some(wait),
                _ => None,
            },
            _ if !attempt.is_starting() => None,
            // A withdrawn attempt would be followed by another, with another pull request.
            Action::Declined(_) => None,
            Action::AwaitPreparation(_) if attempt.prepared => None,
            _ if needs_checks => match self.start_blocker(observation) {
                None => return self.check_before_start(session).await,
                blocker => blocker,
            },
            _ => self.start_blocker(observation),
        };
        Ok(blocker.map(|wait| if session.is_fresh { self.withdraw(wait) } else { Flow::Reread }))
    }

    /// Such a launch does not wait for a closed gate, because the hooks' work, such as a backup, would grow old.
    pub fn is_first_launch_after_hooks(&self) -> bool {
        let attempt = &self.reporter.attempt;
        attempt.stage == AttemptStage::Forward
            && attempt.launch.is_none()
            && attempt.hooks.has_begun(HookMoment::Before)
    }

    /// Why the admitted attempt must not send its start write after all.
    pub fn start_blocker(&self, observation: &dyn Observation) -> Option<Wait> {
        let upgrade = &self.reporter.upgrade;
        let attempt = &self.reporter.attempt;
        let status = match observation.status(&attempt.to, upgrade.last_change.as_ref()) {
            Ok(status) => status,
            Err(wait) => return Some(wait),
        };
        // A daemon with another store may have tried this version since preflight, and restored everything but the
        // annotation.
        let has_failed_elsewhere = !status.is_on_version()
            && status
                .failure_annotation
                .as_ref()
                .is_some_and(|annotation| annotation.version == attempt.to && annotation.store != *self.store);
        let has_other_plan =
            status.saved_plan != *attempt.saved_plan && status.rollback_plan.as_ref() != Some(&attempt.saved_plan);
        let has_target_changed = status.uid != attempt.target_uid
            || has_other_plan
            || (has_failed_elsewhere && upgrade.retry().is_none() && upgrade.rollback().is_none());
        if let Some(blocker) = status.blockers.into_iter().next() {
            return Some(blocker);
        }
        let must_be_healthy = !attempt.repair && upgrade.orphan != Some(OrphanState::Finishing);
        if must_be_healthy && status.unhealthy.is_some() {
            return status.unhealthy;
        }
        // After preparations or hooks, the checks are run again instead.
        let is_preflight_outdated =
            !self.is_preflight_recent && !attempt.prepared && !attempt.hooks.has_begun(HookMoment::Before);
        (has_target_changed || is_preflight_outdated)
            .then(|| Wait::new(Reason::InProgress, "nothing was written, and preflight has to be run again"))
    }

    /// Gives up an attempt that has not begun the upgrade. An attempt that has written anything first cleans up.
    ///
    /// An attempt whose `before` hooks have begun first waits a while for the reason to pass.
    pub fn withdraw(&mut self, reason: Wait) -> Flow {
        if self.waits_out(&reason) {
            self.tracker.suspend();
            self.reporter.report_later(AttemptReport::Waiting(reason));
            return Flow::Await(MAX_POLL_INTERVAL);
        }
        let attempt = &self.reporter.attempt;
        let has_written = attempt.prepared || attempt.start_write == StartWrite::Applied;
        Flow::End(if has_written { AttemptReport::Withdrawing(reason) } else { AttemptReport::Withdrawn(reason) })
    }

    /// Asks whether windows, freezes and pauses allow the activity now. If they do not, returns what to do instead.
    pub async fn gate(&mut self, activity: Activity) -> Result<Option<Flow>, Interruption> {
        let activity =
            if self.reporter.attempt.is_starting() { activity } else { self.continuity.activity_after_gap(activity) };
        let wait = match self.reporter.request_decision(activity).await? {
            AttemptDecision::Proceed => {
                self.continuity.record_allowed(activity);
                return Ok(None);
            }
            AttemptDecision::Ended => return Err(Interruption::Ended),
            AttemptDecision::Hold(wait) => wait,
        };
        if self.reporter.attempt.is_starting() {
            return Ok(Some(self.withdraw(wait)));
        }
        // An aborted or removed run will never allow the next part to be upgraded, so the attempt ends where it is.
        if matches!(
            (activity, wait.reason),
            (Activity::Advance | Activity::Write, Reason::Aborted) | (Activity::Advance, Reason::Removed)
        ) {
            self.reporter.report_and_commit(AttemptReport::ChangedExternally(wait)).await?;
            return Ok(Some(Flow::Proceed));
        }
        self.is_preflight_recent = false;
        self.tracker.suspend();
        self.timers.suspend();
        self.reporter.report_later(AttemptReport::Waiting(wait.clone()));
        Ok(Some(Flow::Hold(activity, wait)))
    }
}
