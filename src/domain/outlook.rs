//! When `run --once` ends, and with which exit code.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use super::{
    names::{RolloutName, UpgradeId},
    run::{Run, RunPhase},
    state::State,
    upgrade::{Phase, Upgrade},
    wait::{Reason, Wait},
};

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    Done,
    Waiting,
    Failed,
}

/// Remembers since when each upgrade has waited for something outside our control.
#[derive(Debug, Default)]
pub struct Outlook {
    stuck_since: HashMap<UpgradeId, Duration>,
}

impl Outlook {
    /// `None` while something can still happen without a person. `now` is on any steady clock.
    pub fn ending(
        &mut self,
        state: &State,
        defer_after: impl Fn(&RolloutName) -> Duration,
        now: Duration,
    ) -> Option<Ending> {
        let mut ending = Ending::Done;
        let mut alive = false;
        for run in state.runs.values().filter(|run| run.listed) {
            ending = ending.max(match run.phase {
                RunPhase::Completed => Ending::Done,
                RunPhase::Halted | RunPhase::Incomplete => Ending::Failed,
                _ => Ending::Waiting,
            });
        }
        let flying = || state.upgrades.values().filter(|upgrade| upgrade.in_flight().is_some());
        let busy_rollouts: HashSet<_> = flying().map(|upgrade| &upgrade.id.rollout).collect();
        let busy_clusters: HashSet<_> = flying().map(|upgrade| &upgrade.id.cluster).collect();
        for upgrade in state.upgrades.values().filter(|upgrade| upgrade.is_shown()) {
            let mistaken = upgrade.is_waiting() && upgrade.waits.iter().any(|wait| wait.reason.is_mistake());
            if mistaken || upgrade.spends_budget() || upgrade.phase == Phase::Failed {
                ending = Ending::Failed;
            } else if upgrade.in_flight().is_some() {
                ending = ending.max(Ending::Waiting);
            }
            // An upgrade that queues behind another is as alive as that one, which speaks for itself.
            let queued = match upgrade.reason() {
                Some(Reason::WaitingForSlot) => busy_rollouts.contains(&upgrade.id.rollout),
                Some(Reason::ClusterBusy) => busy_clusters.contains(&upgrade.id.cluster),
                _ => false,
            };
            alive |= state.runs.get(&upgrade.id.rollout).is_some_and(|run| lags(upgrade, run));
            alive |= self.is_alive(upgrade, defer_after(&upgrade.id.rollout), now) && !queued;
        }
        (!alive).then_some(ending)
    }

    fn is_alive(&mut self, upgrade: &Upgrade, patience: Duration, now: Duration) -> bool {
        let any = |test: fn(Reason) -> bool| upgrade.waits.iter().any(|wait| test(wait.reason));
        let (alive, stuck) = if upgrade.in_flight().is_some() {
            (
                !any(|reason| reason == Reason::Paused),
                any(|reason| matches!(reason, Reason::Unreachable | Reason::Forbidden | Reason::StaleStatus)),
            )
        } else {
            let stuck =
                any(|reason| matches!(reason, Reason::Unreachable | Reason::Unhealthy | Reason::FleetFileStale));
            (upgrade.is_waiting() && !any(Reason::needs_person), stuck)
        };
        if !stuck {
            self.stuck_since.remove(&upgrade.id);
            return alive;
        }
        let since = *self.stuck_since.entry(upgrade.id.clone()).or_insert(now);
        alive && now.saturating_sub(since) < patience
    }
}

/// The upgrade has yet to hear that its run has changed.
fn lags(upgrade: &Upgrade, run: &Run) -> bool {
    let is_lifted = |wait: &Wait| match wait.reason {
        Reason::Paused => !run.paused,
        Reason::Halted => run.phase != RunPhase::Halted,
        _ => false,
    };
    (run.number != upgrade.run && upgrade.in_flight().is_none()) || upgrade.waits.iter().any(is_lifted)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::fixtures::{state_of, upgrading, waiting};

    fn ending(outlook: &mut Outlook, upgrades: Vec<Upgrade>, second: u64) -> Option<Ending> {
        outlook.ending(&state_of(upgrades), |_| Duration::from_secs(60), Duration::from_secs(second))
    }

    #[test]
    fn an_unreachable_cluster_is_waited_for_until_defer_after() {
        let mut outlook = Outlook::default();
        let fleet = || vec![waiting("a", Reason::Unreachable)];
        assert_eq!(ending(&mut outlook, fleet(), 10), None);
        assert_eq!(ending(&mut outlook, fleet(), 70), Some(Ending::Waiting));
    }

    #[test]
    fn only_waits_that_time_clears_keep_it_running() {
        for (reason, expected) in [
            (Reason::NotBefore, None),
            (Reason::Stopping, Some(Ending::Waiting)),
            (Reason::Paused, None),
            (Reason::Invalid, Some(Ending::Failed)),
        ] {
            assert_eq!(ending(&mut Outlook::default(), vec![waiting("a", reason)], 0), expected);
        }
        assert_eq!(ending(&mut Outlook::default(), vec![waiting("a", Reason::Invalid), upgrading("b")], 0), None);
    }
}
