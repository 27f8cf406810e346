//! Whether an attempt that has started may continue, has to wait, or has to end.

use jiff::Timestamp;

use super::AdmissionState;
use crate::domain::{
    hooks::HookMoment,
    run::Direction,
    schedule::{Operation, time_after},
    spec::rollout::DEFAULT_DEFER_AFTER,
    types::wait::{Reason, Wait},
    upgrade::{
        Upgrade,
        attempt::{AttemptKind, AttemptStage},
    },
};

/// The next thing that an attempt in flight wants to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Only read the target.
    Watch,
    /// A write that sets nothing more moving.
    Write,
    /// A write that sets more of the target moving, and so has to respect windows and freezes.
    Advance,
    /// The first write after a restart or an outage. This write respects freezes, and after a long gap windows too.
    Continue { after_long_gap: bool },
}

/// Admission's answer to an [`Activity`].
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Proceed,
    /// An attempt that had released its slots has them again, and may proceed.
    Resume,
    /// The attempt has to wait.
    Hold(Wait),
    /// The attempt has to wait, and other targets of the cluster may move meanwhile.
    Park(Wait),
    /// The attempt has to end where it stands.
    Abandon(Wait),
}

impl AdmissionState {
    /// Decides whether an attempt in flight may do `activity`. An attempt that may resume gets its slots reserved.
    pub fn decide_activity(&mut self, upgrade: &Upgrade, activity: Activity, now: Timestamp) -> Decision {
        let decision = self.preview_decision(upgrade, activity, now);
        if decision == Decision::Resume {
            self.slots.reserve(&upgrade.id, self.slot_pools(upgrade), now);
        }
        decision
    }

    /// The decision that [`Self::decide_activity`] would return. No slot is reserved.
    pub fn preview_decision(&mut self, upgrade: &Upgrade, activity: Activity, now: Timestamp) -> Decision {
        let Some(attempt) = upgrade.in_flight().filter(|attempt| !attempt.is_closing()) else {
            return Decision::Proceed;
        };
        let is_member = self.find_member(&upgrade.id, upgrade.run).is_some();
        if let Some(reason) = self.reason_to_abandon(upgrade, activity, is_member, now) {
            return Decision::Abandon(reason);
        }

        let is_pausable = attempt.policy.capabilities.pausable;
        let can_park = is_pausable
            && !upgrade.has_released_slots()
            && attempt.stage == AttemptStage::Forward
            && !attempt.is_starting();
        if let Some(pause) = self.pause_for(upgrade) {
            // A target that goes on by itself keeps its slots, and is watched until its attempt ends.
            if !is_pausable && activity == Activity::Watch && !attempt.is_starting() {
                return Decision::Proceed;
            }
            // A pause holds the `after` hooks, and must not keep an abort or a rollback from ending the attempt.
            if !is_pausable
                && !attempt.is_starting()
                && attempt.hooks.next(HookMoment::After).is_some()
                && let Some(run) =
                    self.state.runs.get(&upgrade.id.rollout).filter(|_| attempt.stage == AttemptStage::Forward)
                && let Some(stop) = run.direction().stop_reason_for(upgrade)
            {
                return Decision::Hold(stop);
            }
            return if can_park { Decision::Park(pause) } else { Decision::Hold(pause) };
        }
        match activity {
            Activity::Watch => Decision::Proceed,
            _ if upgrade.has_released_slots() && !is_member => Decision::Abandon(Wait::removed()),
            _ if upgrade.has_released_slots() => {
                self.resume_gate(upgrade, now).map_or(Decision::Resume, Decision::Hold)
            }
            Activity::Advance => self.advance_gate(upgrade, now).map_or(Decision::Proceed, Decision::Hold),
            Activity::Continue { after_long_gap } if can_park => {
                let waits = self.schedule_waits(upgrade, now).unwrap_or_default();
                let gate = waits.into_iter().find(|wait| after_long_gap || wait.reason == Reason::Frozen);
                gate.map_or(Decision::Proceed, Decision::Park)
            }
            Activity::Write | Activity::Continue { .. } => Decision::Proceed,
        }
    }

    /// The pause that holds an attempt in flight.
    pub fn pause_for(&self, upgrade: &Upgrade) -> Option<Wait> {
        let run_pause = || self.state.runs.get(&upgrade.id.rollout)?.pause_for(upgrade);
        match upgrade.in_flight()?.stage {
            AttemptStage::Forward => self.state.kill_switch().or_else(run_pause),
            AttemptStage::RollingBack => self.state.kill_switch(),
            AttemptStage::Overdue
            | AttemptStage::Recheck
            | AttemptStage::CleaningUp(_)
            | AttemptStage::Withdrawing
            | AttemptStage::Closing(_)
            | AttemptStage::Ended => None,
        }
    }

    fn reason_to_abandon(
        &mut self,
        upgrade: &Upgrade,
        activity: Activity,
        is_member: bool,
        now: Timestamp,
    ) -> Option<Wait> {
        let run_ended = self.reason_run_ended(upgrade);
        // An unwanted attempt cannot be deferred, and must not hold its slots for ever in a dead cluster.
        let is_unwanted = run_ended.is_some() || (!is_member && !self.counts_while_unlisted(&upgrade.id));
        let is_unreachable = upgrade.waits_for(Reason::Unreachable) || upgrade.waits_for(Reason::IdentityChanged);
        // Nor must an attempt whose program has ended, and whose target's version stays unknown.
        let launch = upgrade.in_flight().and_then(|attempt| attempt.launch.as_ref());
        let is_unreadable =
            upgrade.waits_for(Reason::CheckUnknown) && launch.is_some_and(|launch| launch.exit.is_some());
        if is_unwanted && (is_unreachable || is_unreadable) {
            let timeout =
                self.run_index(&upgrade.id.rollout).map_or(DEFAULT_DEFER_AFTER, |index| index.spec.defer_after);
            let since = *self.unreachable_since.entry(upgrade.id.clone()).or_insert(now);
            if time_after(since, timeout) <= now {
                return Some(run_ended.unwrap_or_else(Wait::removed));
            }
        } else {
            self.unreachable_since.remove(&upgrade.id);
        }

        if let Some(reason) = self.reason_to_stop_between_pods(upgrade, activity) {
            return Some(reason);
        }
        if upgrade.has_released_slots() { run_ended } else { None }
    }

    /// Set if the upgrade's run has been superseded, aborted or rolled back, or if its rollout has been renamed.
    fn reason_run_ended(&self, upgrade: &Upgrade) -> Option<Wait> {
        let run = self.state.runs.get(&upgrade.id.rollout)?;
        if run.number != upgrade.run {
            return Some(Wait::superseded(run.number, &run.version));
        }
        if let Some(reason) = run.direction().stop_reason_for(upgrade) {
            return Some(reason);
        }
        run.renamed_to.is_some().then(Wait::removed)
    }

    /// Why an attempt that fleetup moves pod by pod has to end where it stands.
    fn reason_to_stop_between_pods(&self, upgrade: &Upgrade, activity: Activity) -> Option<Wait> {
        let active = upgrade.active_attempt()?;
        let attempt = &active.attempt;
        if !attempt.policy.capabilities.pausable || attempt.stage != AttemptStage::Forward || attempt.is_starting() {
            return None;
        }
        if let Some(rollback) = &active.next_rollback {
            let message = format!("the attempt was stopped for a rollback {}", rollback.note);
            return Some(Wait::new(Reason::Aborted, message));
        }
        let run = self.state.runs.get(&upgrade.id.rollout)?;
        // A pod that has been replaced is still watched until it succeeds or fails, unless it is about to roll back.
        let is_between_pods = activity != Activity::Watch || active.has_released_slots();
        if run.number != upgrade.run {
            let has_to_stop =
                is_between_pods && (attempt.kind != AttemptKind::ManualRollback || active.has_released_slots());
            return has_to_stop.then(|| Wait::superseded(run.number, &run.version));
        }
        let direction = run.direction();
        if is_between_pods || matches!(direction, Direction::RollingBack(_)) {
            direction.stop_reason_for(upgrade)
        } else {
            None
        }
    }

    /// The windows and freezes that block an attempt now. They are those of the current run, whichever run the attempt
    /// belongs to. `None` if the fleet file no longer lists the target.
    fn schedule_waits(&self, upgrade: &Upgrade, now: Timestamp) -> Option<Vec<Wait>> {
        let index = self.run_index(&upgrade.id.rollout)?;
        let position = *index.positions.get(&upgrade.id)?;
        if upgrade.operation() == Operation::UrgentRollback {
            return Some(Vec::new());
        }
        Some(index.schedule_of(position).check(upgrade.stream(), now).waits)
    }

    /// Why an attempt may not set more of its target moving now.
    fn advance_gate(&self, upgrade: &Upgrade, now: Timestamp) -> Option<Wait> {
        let id = &upgrade.id;
        let Some(mut gates) = self.schedule_waits(upgrade, now) else { return Some(Wait::removed()) };
        // An upgrade that someone else began has passed no gate, so fleetup advances it only when its turn has come.
        let is_adopted = upgrade.in_flight().is_some_and(|attempt| attempt.adopted);
        if is_adopted && upgrade.operation() != Operation::UrgentRollback {
            match self.holds(id, upgrade.run, upgrade.operation()) {
                Some(holds) => gates.extend(holds),
                None => gates
                    .push(Wait::new(Reason::Removed, "a later run has superseded the run that adopted this upgrade")),
            }
        }
        self.state.runs[&id.rollout].direction().stop_reason_for(upgrade).or(gates.into_iter().next())
    }

    /// Why an attempt that has released its slots may not resume.
    /// Resuming sets the target moving again, so it has the gates of a start.
    pub(super) fn resume_gate(&self, upgrade: &Upgrade, now: Timestamp) -> Option<Wait> {
        let holds = self.holds(&upgrade.id, upgrade.run, upgrade.operation()).unwrap_or_default();
        holds.into_iter().next().or_else(|| self.advance_gate(upgrade, now)).or_else(|| self.slot_gate(upgrade))
    }
}
