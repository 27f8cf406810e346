//! Deferral: within `maxDeferred`, a wave goes on without a member that has been stuck for `deferAfter`.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{
    AdmissionState,
    run_index::{RunIndex, WaveIndex},
};
use crate::domain::{
    schedule::time_after,
    types::{int_or_percent::IntOrPercent, names::ClusterName, wait::Reason},
};

/// A stuck member that will be deferred unless it recovers first.
struct PlannedDeferral {
    /// An index into [`AdmissionState::indexes`].
    rollout: usize,
    wave: usize,
    position: usize,
    due_at: Timestamp,
}

/// What a wave has left of its `maxDeferred`.
struct DeferralBudget {
    remaining: usize,
    /// The unreachable clusters that have been counted.
    counted_clusters: BTreeSet<ClusterName>,
}

impl DeferralBudget {
    /// `cluster` is the result of [`RunIndex::cluster_counted_for`].
    fn allows(&self, cluster: Option<&ClusterName>) -> bool {
        self.remaining > 0 || cluster.is_some_and(|name| self.counted_clusters.contains(name))
    }

    fn count(&mut self, cluster: Option<&ClusterName>) {
        if cluster.is_none_or(|name| self.counted_clusters.insert(name.clone())) {
            self.remaining = self.remaining.saturating_sub(1);
        }
    }
}

impl WaveIndex {
    /// An upgraded member is deferred only during the soak, and only if another upgraded member remains.
    fn may_defer(&self, position: usize) -> bool {
        if self.deferred.contains(&position) {
            return false;
        }
        let watched = &self.incidents.watched;
        if !watched.contains(&position) {
            return true;
        }
        self.is_soaking && watched.iter().any(|other| *other != position && !self.deferred.contains(other))
    }

    /// Whether admission has deferred a member whose cluster has not stored the deferral yet.
    fn has_unconfirmed_deferral(&self) -> bool {
        self.deferred.len() > self.to_catch_up.len() + self.out_of_soak.len()
    }
}

impl RunIndex {
    /// The member's cluster, if it counts against `maxDeferred` in the member's place. An unreachable cluster counts
    /// once, however many targets it has. A percentage is of the wave's targets, so there each target counts.
    fn cluster_counted_for(&self, wave: usize, position: usize) -> Option<&ClusterName> {
        let is_count = matches!(self.spec.waves[wave].max_deferred, IntOrPercent::Count(_));
        (is_count && self.waves[wave].unreachable.contains(&position)).then(|| &self.members[position].id.cluster)
    }

    fn deferral_budget(&self, wave: usize) -> DeferralBudget {
        let WaveIndex { size, unreachable, .. } = &self.waves[wave];
        // A cluster whose selector could never be read counts as one target.
        let is_unread = |position: &&usize| self.members[**position].id.target.is_selector_placeholder();
        let remaining = self.spec.waves[wave].max_deferred.resolve(size + unreachable.iter().filter(is_unread).count());
        let mut budget = DeferralBudget { remaining, counted_clusters: BTreeSet::new() };
        for position in &self.waves[wave].deferred {
            budget.count(self.cluster_counted_for(wave, *position));
        }
        budget
    }
}

impl AdmissionState {
    pub(super) fn defer_stuck_members(&mut self, now: Timestamp) {
        let mut due = self.planned_deferrals();
        due.retain(|deferral| deferral.due_at <= now);
        for in_wave in due.chunk_by(|a, b| (a.rollout, a.wave) == (b.rollout, b.wave)) {
            let PlannedDeferral { rollout, wave, .. } = in_wave[0];
            let index = &mut self.indexes[rollout];
            let mut budget = index.deferral_budget(wave);
            for &PlannedDeferral { position, .. } in in_wave {
                // Each deferral of this loop leaves less room for the next, so both conditions are checked again.
                let cluster = index.cluster_counted_for(wave, position);
                if budget.allows(cluster) && index.waves[wave].may_defer(position) {
                    budget.count(cluster);
                    index.waves[wave].deferred.insert(position);
                    self.wake.to_reconcile.insert(index.members[position].id.cluster.clone());
                }
            }
        }
    }

    /// Whether some member has yet to be deferred, which may let its wave pass.
    pub fn will_defer(&self) -> bool {
        let mut waves = self.indexes.iter().flat_map(|index| &index.waves);
        !self.planned_deferrals().is_empty() || waves.any(WaveIndex::has_unconfirmed_deferral)
    }

    pub(super) fn next_deferral(&self) -> Option<Timestamp> {
        self.planned_deferrals().into_iter().map(|deferral| deferral.due_at).min()
    }

    fn planned_deferrals(&self) -> Vec<PlannedDeferral> {
        let mut deferrals = Vec::new();
        for (rollout, index) in self.indexes.iter().enumerate() {
            for (wave, state) in self.state.runs[&index.spec.name].waves.iter().enumerate() {
                let wave_index = &index.waves[wave];
                let is_open = wave_index.gates.iter().all(|gate| gate.reason == Reason::UpgradedUnhealthy);
                if !is_open || wave_index.stuck_since.is_empty() {
                    continue;
                }
                let budget = index.deferral_budget(wave);
                for (&position, &stuck_since) in &wave_index.stuck_since {
                    if budget.allows(index.cluster_counted_for(wave, position)) && wave_index.may_defer(position) {
                        let since = state.opened_at.map_or(stuck_since, |opened_at| opened_at.max(stuck_since));
                        let due_at = time_after(since, index.spec.defer_after);
                        deferrals.push(PlannedDeferral { rollout, wave, position, due_at });
                    }
                }
            }
        }
        deferrals
    }
}
