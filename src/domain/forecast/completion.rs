//! When `run --once` ends, and with which exit code.

use std::{collections::HashMap, time::Duration};

use crate::domain::{
    admission::AdmissionState,
    run::{Direction, RunPhase},
    types::{
        names::{RolloutName, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{AttemptOrigin, Phase, Upgrade},
};

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Completion {
    Done,
    Waiting,
    Failed,
}

#[derive(PartialEq, Eq)]
enum Prospect {
    Alive,
    /// It waits for something outside our control, which gets `deferAfter` to come right.
    Stuck,
    /// It has ended, needs a person, or waits for another upgrade, which speaks for itself.
    Still,
}

#[derive(Debug, Default)]
pub struct CompletionTracker {
    stuck_since: HashMap<UpgradeId, Duration>,
}

impl CompletionTracker {
    /// `None` while something can still happen without a person. `now` is on any steady clock.
    /// When `stopping`, only attempts that are moving are waited for.
    pub fn check(
        &mut self,
        ledger: &AdmissionState,
        stopping: bool,
        defer_after: impl Fn(&RolloutName) -> Duration,
        now: Duration,
    ) -> Option<Completion> {
        let state = ledger.state();
        let is_at_rest_unlisted = |upgrade: &Upgrade| upgrade.is_held_unlisted() && upgrade.rollback().is_none();
        let shown = || state.upgrades.values().filter(|upgrade| upgrade.is_shown() && !is_at_rest_unlisted(upgrade));
        let any_flying = shown().any(|upgrade| upgrade.in_flight().is_some());
        let earlier = std::mem::take(&mut self.stuck_since);
        let mut has_patience = |id: &UpgradeId| {
            let since = *self.stuck_since.entry(id.clone()).or_insert(earlier.get(id).copied().unwrap_or(now));
            now.saturating_sub(since) < defer_after(&id.rollout)
        };
        let mut alive = !stopping && ledger.will_defer();
        for blind in ledger.soaks().filter(|_| !stopping) {
            alive |= blind.into_iter().filter(|id| !has_patience(id)).count() == 0;
        }
        for upgrade in shown() {
            alive |= match prospect(upgrade, ledger, any_flying) {
                _ if stopping && (upgrade.in_flight().is_none() || upgrade.is_parked()) => false,
                Prospect::Stuck => has_patience(&upgrade.id),
                prospect => prospect == Prospect::Alive,
            };
        }

        let of_runs = state.runs.values().filter(|run| run.listed).map(|run| match run.phase() {
            RunPhase::Completed if run.removed_guards.is_some() => Completion::Waiting,
            RunPhase::Completed if ledger.is_held_by_incidents(&run.rollout) => Completion::Waiting,
            RunPhase::Completed => Completion::Done,
            RunPhase::Progressing | RunPhase::Paused | RunPhase::RollingBack => Completion::Waiting,
            _ => Completion::Failed,
        });
        let of_upgrades = shown().map(|upgrade| match upgrade.in_flight() {
            _ if is_misconfigured(upgrade)
                || (upgrade.has_failure() && !upgrade.is_on_final_version())
                || upgrade.phase() == Phase::Failed =>
            {
                Completion::Failed
            }
            Some(_) => Completion::Waiting,
            None => Completion::Done,
        });
        (!alive).then(|| of_runs.chain(of_upgrades).max().unwrap_or(Completion::Done))
    }
}

pub fn is_misconfigured(upgrade: &Upgrade) -> bool {
    let is_held = upgrade.is_waiting() && upgrade.current_waits().iter().any(|wait| wait.reason.is_misconfiguration());
    is_held || upgrade.waits_for(Reason::IdentityChanged)
}

fn prospect(upgrade: &Upgrade, ledger: &AdmissionState, any_flying: bool) -> Prospect {
    let any = |test: fn(Reason) -> bool| upgrade.current_waits().iter().any(|wait| test(wait.reason));
    let Some(run) = ledger.state().runs.get(&upgrade.id.rollout) else { return Prospect::Still };
    let holds = ledger.holds(&upgrade.id, upgrade.run, upgrade.operation()).unwrap_or_default();
    if let Some(flight) = upgrade.active_attempt() {
        let is_doomed = run.number != upgrade.run || run.direction().stop_reason_for(upgrade).is_some();
        return match flight.wait.as_ref().map(|wait| wait.reason) {
            _ if upgrade.is_overdue()
                && matches!(flight.origin, AttemptOrigin::Failure { is_seen_moving: true, .. }) =>
            {
                Prospect::Still
            }
            _ if flight.is_parked() && is_doomed => Prospect::Alive,
            Some(Reason::IdentityChanged) => Prospect::Still,
            Some(reason) if reason.is_pause() && ledger.pause_for(upgrade).is_some() => Prospect::Still,
            Some(reason) if reason.is_unknown() && upgrade.phase() == Phase::Deferred => Prospect::Still,
            Some(reason) if reason == Reason::NoWindow || holds.iter().any(|hold| hold.reason == reason) => {
                Prospect::Still
            }
            Some(reason) if reason.is_unknown() || reason.is_queued() || reason == Reason::Forbidden => Prospect::Stuck,
            _ => Prospect::Alive,
        };
    }

    // An incident ends, or fails its target, by itself. One that does neither gets `deferAfter`.
    if upgrade.incident().is_some() && run.number == upgrade.run && run.direction() == Direction::Forward {
        if ledger.is_on_probation(upgrade) && upgrade.current_waits().iter().all(|wait| !wait.reason.is_unknown()) {
            return Prospect::Alive;
        }
        if ledger.is_held_by_incidents(&run.rollout) && (run.is_active() || ledger.is_awaited(&run.rollout)) {
            return Prospect::Stuck;
        }
    }
    if upgrade.is_waiting_at_hop() && run.number == upgrade.run && run.direction() == Direction::Forward {
        return if ledger.may_leave_hop(upgrade) { Prospect::Alive } else { Prospect::Still };
    }
    // What it has yet to hear of, or to act on, may set it going.
    let reasons =
        |waits: &[Wait]| waits.iter().map(|wait| wait.reason).filter(|reason| reason.is_run_hold()).collect::<Vec<_>>();
    let is_to_go_back =
        matches!(run.direction(), Direction::RollingBack(order) if upgrade.needs_rollback(order.to.as_ref()));
    let lags = run.number != upgrade.run || (is_to_go_back && upgrade.rollback().is_none());
    if lags || (upgrade.is_waiting() && reasons(upgrade.current_waits()) != reasons(&holds)) {
        Prospect::Alive
    } else if upgrade.failure().is_some_and(|failure| failure.follow_up.is_some()) {
        Prospect::Stuck
    } else if !upgrade.is_waiting()
        || upgrade.phase() == Phase::Deferred
        || !holds.is_empty()
        || is_misconfigured(upgrade)
    {
        Prospect::Still
    } else if any(|reason| reason.is_deferrable() || reason == Reason::FleetFileStale) {
        Prospect::Stuck
    } else if any(Reason::is_queued) && any_flying && !ledger.has_reservation(&upgrade.id) {
        Prospect::Still
    } else {
        Prospect::Alive
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures::{admission_of, upgrading, waiting};

    fn ending(outlook: &mut CompletionTracker, upgrades: Vec<Upgrade>, second: u64) -> Option<Completion> {
        outlook.check(&admission_of(upgrades), false, |_| Duration::from_secs(60), Duration::from_secs(second))
    }

    #[test]
    fn an_unreachable_cluster_is_waited_for_until_defer_after() {
        let mut outlook = CompletionTracker::default();
        let fleet = || vec![waiting("a", Reason::Unreachable)];
        assert_eq!(ending(&mut outlook, fleet(), 10), None);
        assert_eq!(ending(&mut outlook, fleet(), 70), Some(Completion::Waiting));
    }

    #[test]
    fn only_waits_that_time_clears_keep_it_running() {
        for (reason, expected) in [
            (Reason::OutsideWindow, None),
            (Reason::NoWindow, Some(Completion::Failed)),
            (Reason::Invalid, Some(Completion::Failed)),
        ] {
            assert_eq!(ending(&mut CompletionTracker::default(), vec![waiting("a", reason)], 0), expected);
        }
        assert_eq!(
            ending(&mut CompletionTracker::default(), vec![waiting("a", Reason::Invalid), upgrading("b")], 0),
            None
        );
    }

    #[test]
    fn a_pause_that_has_been_lifted_ends_nothing() {
        assert_eq!(ending(&mut CompletionTracker::default(), vec![waiting("a", Reason::Paused)], 0), None);
    }
}
