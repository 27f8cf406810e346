//! Deferral: within `maxDeferred`, a wave goes on without a member that has been stuck for `deferAfter`.

use jiff::Timestamp;

use super::{
    AdmissionState,
    run_index::{RunIndex, WaveIndex},
};
use crate::domain::{schedule::time_after, types::wait::Reason};

/// A stuck member that will be deferred unless it recovers first.
struct PlannedDeferral {
    /// An index into [`AdmissionState::indexes`].
    rollout: usize,
    wave: usize,
    position: usize,
    due_at: Timestamp,
}

impl WaveIndex {
    /// An upgraded member is deferred only if the wave waits for its health, and another upgraded member remains.
    fn may_defer(&self, position: usize) -> bool {
        if self.deferred.contains(&position) {
            return false;
        }
        let watched = &self.incidents.watched;
        if !watched.contains(&position) {
            return true;
        }
        let is_health_awaited = self.is_soaking || self.incidents.open.contains(&position);
        is_health_awaited && watched.iter().any(|other| *other != position && !self.deferred.contains(other))
    }

    /// Whether admission has deferred a member whose cluster has not stored the deferral yet.
    fn has_unconfirmed_deferral(&self) -> bool {
        self.deferred.len() > self.to_catch_up.len() + self.out_of_soak.len()
    }
}

impl RunIndex {
    fn is_under_max_deferred(&self, wave: usize) -> bool {
        self.waves[wave].deferred.len() < self.spec.waves[wave].max_deferred.resolve(self.waves[wave].size)
    }
}

impl AdmissionState {
    pub(super) fn defer_stuck_members(&mut self, now: Timestamp) {
        for PlannedDeferral { rollout, wave, position, due_at } in self.planned_deferrals() {
            let index = &mut self.indexes[rollout];
            // Each deferral of this loop leaves less room for the next, so both conditions are checked again.
            if due_at <= now && index.is_under_max_deferred(wave) && index.waves[wave].may_defer(position) {
                index.waves[wave].deferred.insert(position);
                self.wake.to_reconcile.insert(index.members[position].id.cluster.clone());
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
                if !is_open || !index.is_under_max_deferred(wave) {
                    continue;
                }
                for (&position, &stuck_since) in &wave_index.stuck_since {
                    if wave_index.may_defer(position) {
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
