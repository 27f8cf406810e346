//! When `run --once` ends, and with which exit code.

use std::{collections::HashMap, time::Duration};

use crate::domain::{
    admission::AdmissionState,
    run::{Direction, Run, RunPhase},
    types::{
        image_digests::UnconfirmedImage,
        names::{RolloutName, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{ActiveAttempt, AttemptOrigin, Phase, Upgrade, attempt::Attempt},
};

/// How `run --once` has ended, ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Completion {
    Done,
    /// Work is left, and needs a person or a cluster that has not recovered.
    Waiting,
    Failed,
}

/// Whether an upgrade keeps `run --once` running.
enum Liveness {
    /// The upgrade will make progress by itself.
    Active,
    /// The upgrade waits for something outside fleetup's control, which gets `deferAfter` to recover.
    Stuck,
    /// The upgrade has ended, needs a person, or waits for another upgrade, which has a liveness of its own.
    Idle,
}

/// Decides when `run --once` ends. It remembers since when each upgrade has been stuck.
#[derive(Debug, Default)]
pub struct CompletionTracker {
    stuck_since: HashMap<UpgradeId, Duration>,
}

impl CompletionTracker {
    /// Returns `None` while something can still happen without a person. `now` is a time on any monotonic clock.
    /// With `is_stopping`, only attempts that are moving are waited for.
    pub fn check(
        &mut self,
        admission: &AdmissionState,
        is_stopping: bool,
        defer_after: impl Fn(&RolloutName) -> Duration,
        now: Duration,
    ) -> Option<Completion> {
        let stuck_before = std::mem::take(&mut self.stuck_since);
        // This also records the upgrade as stuck, so no loop below may end early.
        let mut is_within_defer_after = |id: &UpgradeId| {
            let since = *self.stuck_since.entry(id.clone()).or_insert(stuck_before.get(id).copied().unwrap_or(now));
            now.saturating_sub(since) < defer_after(&id.rollout)
        };

        let mut keeps_running = false;
        if !is_stopping {
            keeps_running = admission.will_defer();
            for unknown_targets in admission.unknown_targets_by_soaking_wave() {
                let mut can_soak_end = true;
                for id in unknown_targets {
                    can_soak_end &= is_within_defer_after(id);
                }
                keeps_running |= can_soak_end;
            }
        }
        let is_any_in_flight = relevant_upgrades(admission).any(|upgrade| upgrade.in_flight().is_some());
        for upgrade in relevant_upgrades(admission) {
            let is_moving = |attempt: &Attempt| attempt.is_closing() || !upgrade.has_released_slots();
            if is_stopping && !upgrade.in_flight().is_some_and(is_moving) {
                continue;
            }
            keeps_running |= match liveness(upgrade, admission, is_any_in_flight) {
                Liveness::Active => true,
                Liveness::Stuck => is_within_defer_after(&upgrade.id),
                Liveness::Idle => false,
            };
        }
        if keeps_running {
            return None;
        }

        let runs = admission.state().runs.values().filter(|run| run.listed).map(|run| run_completion(run, admission));
        let upgrades = relevant_upgrades(admission).map(upgrade_completion);
        Some(runs.chain(upgrades).max().unwrap_or(Completion::Done))
    }
}

/// The upgrades that the status shows, without the unlisted upgrades that only hold a change in place.
fn relevant_upgrades(admission: &AdmissionState) -> impl Iterator<Item = &Upgrade> {
    let only_holds_change = |upgrade: &Upgrade| upgrade.is_held_unlisted() && upgrade.rollback().is_none();
    let upgrades = admission.state().upgrades.values().map(AsRef::as_ref);
    upgrades.filter(move |upgrade: &&Upgrade| upgrade.is_shown() && !only_holds_change(upgrade))
}

fn run_completion(run: &Run, admission: &AdmissionState) -> Completion {
    match run.phase() {
        RunPhase::Completed if run.removed_guards.is_some() => Completion::Waiting,
        RunPhase::Completed if admission.is_blocked_by_incidents(&run.rollout) => Completion::Waiting,
        RunPhase::Completed => Completion::Done,
        RunPhase::Progressing | RunPhase::Paused | RunPhase::RollingBack => Completion::Waiting,
        RunPhase::Halted | RunPhase::RolledBack | RunPhase::Aborted | RunPhase::Superseded | RunPhase::Incomplete => {
            Completion::Failed
        }
    }
}

fn upgrade_completion(upgrade: &Upgrade) -> Completion {
    let has_failed = (upgrade.has_failure() && !upgrade.is_on_final_version()) || upgrade.phase() == Phase::Failed;
    if has_failed || is_misconfigured(upgrade) {
        Completion::Failed
    } else if upgrade.in_flight().is_some() {
        Completion::Waiting
    } else {
        Completion::Done
    }
}

/// Whether the upgrade is blocked by a mistake that time will not clear.
pub fn is_misconfigured(upgrade: &Upgrade) -> bool {
    let has_mistake = upgrade.current_waits().iter().any(|wait| wait.reason.is_misconfiguration());
    (upgrade.is_waiting() && has_mistake) || upgrade.waits_for(Reason::IdentityChanged)
}

fn liveness(upgrade: &Upgrade, admission: &AdmissionState, is_any_in_flight: bool) -> Liveness {
    let Some(run) = admission.state().runs.get(&upgrade.id.rollout) else { return Liveness::Idle };
    let holds = admission.holds(&upgrade.id, upgrade.run, upgrade.operation()).unwrap_or_default();
    if let Some(active) = upgrade.active_attempt() {
        return attempt_liveness(upgrade, active, run, &holds, admission);
    }
    let has_wait = |test: fn(Reason) -> bool| upgrade.current_waits().iter().any(|wait| test(wait.reason));
    let is_in_forward_run = run.number == upgrade.run && run.direction() == Direction::Forward;

    // On probation an incident ends, or fails its target, by itself. Any other incident gets `deferAfter`.
    if upgrade.incident().is_some() && is_in_forward_run {
        if admission.is_on_probation(upgrade) && !has_wait(Reason::is_unknown) {
            return Liveness::Active;
        }
        if admission.is_blocked_by_incidents(&run.rollout) && (run.is_active() || admission.is_awaited(&run.rollout)) {
            return Liveness::Stuck;
        }
    }
    let is_health_in_doubt =
        upgrade.is_on_final_version() && !upgrade.counts_as_failure() && !upgrade.is_done_for_later_rollouts();
    if is_health_in_doubt && is_in_forward_run && admission.is_awaited_in_cluster(upgrade) {
        return Liveness::Stuck;
    }
    if upgrade.is_waiting_at_hop() && is_in_forward_run {
        return if admission.may_leave_hop(upgrade) { Liveness::Active } else { Liveness::Idle };
    }

    let is_blocked = upgrade.phase() == Phase::Deferred || !holds.is_empty() || is_misconfigured(upgrade);
    let awaits_lookup = upgrade.awaits_image() && upgrade.unconfirmed_image == Some(UnconfirmedImage::LookupRunning);
    if awaits_lookup || lags_behind_run(upgrade, run, &holds) || admission.has_new_cluster_gate(upgrade, &holds) {
        Liveness::Active
    } else if upgrade.failure().is_some_and(|failure| failure.follow_up.is_some()) {
        Liveness::Stuck
    } else if !upgrade.is_waiting() || is_blocked {
        Liveness::Idle
    } else if has_wait(|reason| {
        reason.is_deferrable() || matches!(reason, Reason::FleetFileStale | Reason::HookBackOff)
    }) {
        Liveness::Stuck
    } else if has_wait(Reason::is_queued) && is_any_in_flight && !admission.has_reservation(&upgrade.id) {
        Liveness::Idle
    } else {
        Liveness::Active
    }
}

/// Whether the run has changed in a way that the upgrade has not acted on yet, and that may set the upgrade moving.
fn lags_behind_run(upgrade: &Upgrade, run: &Run, holds: &[Wait]) -> bool {
    let run_holds = |waits: &[Wait]| {
        waits.iter().map(|wait| wait.reason).filter(|reason| reason.blocks_whole_run()).collect::<Vec<_>>()
    };
    let needs_rollback =
        matches!(run.direction(), Direction::RollingBack(rollback) if upgrade.needs_rollback(rollback.to.as_ref()));
    run.number != upgrade.run
        || (needs_rollback && upgrade.rollback().is_none())
        || (upgrade.is_waiting() && run_holds(upgrade.current_waits()) != run_holds(holds))
}

fn attempt_liveness(
    upgrade: &Upgrade,
    active: &ActiveAttempt,
    run: &Run,
    holds: &[Wait],
    admission: &AdmissionState,
) -> Liveness {
    if upgrade.is_overdue() && matches!(active.origin, AttemptOrigin::Failure { is_seen_moving: true, .. }) {
        return Liveness::Idle;
    }
    // Both end within a limited time, and `finally` hooks must not be left to a daemon that may never come.
    if active.attempt.is_closing() || active.attempt.is_in_before_hooks() {
        return Liveness::Active;
    }
    let will_be_abandoned = run.number != upgrade.run || run.direction().stop_reason_for(upgrade).is_some();
    if active.has_released_slots() && will_be_abandoned {
        return Liveness::Active;
    }
    let Some(wait) = &active.wait else { return Liveness::Active };
    match wait.reason {
        Reason::IdentityChanged | Reason::NoWindow => Liveness::Idle,
        // Its pull request has become a draft.
        Reason::Stopping if active.attempt.is_starting() => Liveness::Idle,
        reason if reason.is_pause() && admission.pause_for(upgrade).is_some() => Liveness::Idle,
        reason if reason.is_unknown() && upgrade.phase() == Phase::Deferred => Liveness::Idle,
        reason if holds.iter().any(|hold| hold.reason == reason) => Liveness::Idle,
        reason if reason.is_unknown() || reason.is_queued() || reason == Reason::Forbidden => Liveness::Stuck,
        _ => Liveness::Active,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures::{admission_of, upgrading, waiting};

    fn check(tracker: &mut CompletionTracker, upgrades: Vec<Upgrade>, second: u64) -> Option<Completion> {
        tracker.check(&admission_of(upgrades), false, |_| Duration::from_secs(60), Duration::from_secs(second))
    }

    #[test]
    fn an_unreachable_cluster_is_waited_for_until_defer_after() {
        let mut tracker = CompletionTracker::default();
        let fleet = || vec![waiting("a", Reason::Unreachable)];
        assert_eq!(check(&mut tracker, fleet(), 10), None);
        assert_eq!(check(&mut tracker, fleet(), 70), Some(Completion::Waiting));
    }

    #[test]
    fn only_waits_that_time_clears_keep_run_once_running() {
        for (reason, expected) in [
            (Reason::OutsideWindow, None),
            (Reason::NoWindow, Some(Completion::Failed)),
            (Reason::Invalid, Some(Completion::Failed)),
        ] {
            assert_eq!(check(&mut CompletionTracker::default(), vec![waiting("a", reason)], 0), expected);
        }
        assert_eq!(
            check(&mut CompletionTracker::default(), vec![waiting("a", Reason::Invalid), upgrading("b")], 0),
            None
        );
    }

    #[test]
    fn a_pause_that_has_been_lifted_does_not_end_run_once() {
        assert_eq!(check(&mut CompletionTracker::default(), vec![waiting("a", Reason::Paused)], 0), None);
    }
}
