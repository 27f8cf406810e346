//! The order between rollouts: a rollout waits for the rollouts in its `after`. The gates here are those of
//! the scope `fleet`, and `cluster_order` has the gate of the scope `cluster`.

use super::AdmissionState;
use crate::domain::{
    run::{Direction, Run, RunPhase, WavePhase},
    spec::after::{AfterScope, EarlierRollout, names_with_scope},
    types::{
        names::{ClusterName, RolloutName, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::Upgrade,
};

/// Whether the rollouts that come `after` this run may begin.
pub(super) fn has_passed_all_waves(run: &Run) -> bool {
    let are_waves_done = run.waves.iter().all(|wave| wave.passed || wave.phase == WavePhase::Completed);
    // A wave is `passed` only with a target on the version, or after `approve --without-canary`.
    let has_canary = run.waves.iter().any(|wave| wave.passed);
    are_waves_done && has_canary && run.direction() == Direction::Forward && run.phase() != RunPhase::Halted
}

impl AdmissionState {
    /// Whether another rollout comes `after` this rollout.
    pub fn is_awaited(&self, rollout: &RolloutName) -> bool {
        self.indexes.iter().flat_map(|index| &index.spec.after).any(|earlier| earlier.name == *rollout)
    }

    /// Whether the upgrade `later` comes after the upgrade `earlier`, directly or through other rollouts.
    pub(super) fn comes_after(&self, later: &UpgradeId, earlier: &UpgradeId) -> bool {
        let is_earlier_in_cluster = later.cluster == earlier.cluster
            && self.run_index(&later.rollout).is_some_and(|index| index.order.earlier.contains(&earlier.rollout));
        is_earlier_in_cluster || self.comes_after_in_fleet(&later.rollout, &earlier.rollout)
    }

    fn comes_after_in_fleet(&self, later: &RolloutName, earlier: &RolloutName) -> bool {
        let Some(index) = self.run_index(later) else { return false };
        let mut names = names_with_scope(&index.spec.after, AfterScope::Fleet);
        names.any(|name| name == earlier || self.comes_after_in_fleet(name, earlier))
    }

    /// The gate for the first of `rollouts` that is unfinished, or whose upgraded targets are unhealthy.
    pub(super) fn wait_for_rollouts(&self, rollouts: &[EarlierRollout]) -> Option<Wait> {
        for name in names_with_scope(rollouts, AfterScope::Fleet) {
            let run = self.state.runs.get(name);
            let message = if let Some(stop) = run.and_then(|run| run.direction().stop_reason()) {
                format!("rollout {name} has ended ({}); give it a new version, or remove it from `after`", stop.message)
            } else if !run.is_some_and(|run| run.listed && has_passed_all_waves(run)) {
                format!("rollout {name} has to pass its last wave first, with a target on its version")
            } else if self.is_blocked_by_incidents(name) {
                format!("upgraded targets of rollout {name} are unhealthy")
            } else {
                continue;
            };
            return Some(Wait::new(Reason::WaitingForRollout, message));
        }
        None
    }

    /// The gate for the first of `rollouts` that has a target in `cluster` which is not both upgraded and healthy.
    pub(super) fn wait_for_rollouts_in(&self, cluster: &ClusterName, rollouts: &[EarlierRollout]) -> Option<Wait> {
        let is_done = |upgrade: &Upgrade| {
            upgrade.is_out_of_scope() || (upgrade.is_on_final_version() && !upgrade.has_counted_incident())
        };
        let mut upgrades =
            names_with_scope(rollouts, AfterScope::Fleet).flat_map(|name| self.state.upgrades_in(name, cluster));
        let unfinished = upgrades.find(|upgrade| upgrade.listed && !is_done(upgrade))?;
        let message = format!("rollout {} is not done in this cluster", unfinished.id.rollout);
        Some(Wait::new(Reason::WaitingForRollout, message))
    }
}
