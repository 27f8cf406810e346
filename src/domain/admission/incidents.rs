//! When the incidents of upgraded targets hold a run, so that a version that looks bad spreads no further.

use std::collections::BTreeSet;

use super::{
    AdmissionState,
    run_index::{MemberSet, RunIndex},
};
use crate::domain::{
    run::{Probation, WaveState},
    types::{
        names::{RolloutName, UpgradeId, short_list},
        wait::{Reason, Wait},
    },
    upgrade::{SoakRole, Upgrade},
};

/// Of a wave's upgraded targets that are no longer on probation, this percentage may be in an incident.
const TOLERATED_INCIDENT_PERCENT: usize = 10;

/// The upgraded members of one wave whose health counts, at a hop or at the final version.
#[derive(Debug, Default)]
pub struct WaveIncidents {
    pub watched: MemberSet,
    /// The members of `watched` that have not been healthy for an hour yet.
    pub recent: MemberSet,
    /// The members of `watched` that are in an incident.
    pub open: MemberSet,
    /// The targets that were unhealthy on the version when they left the rollout. The version itself may have made a
    /// hub drop their clusters, so they count until their wave has passed.
    pub unlisted: BTreeSet<UpgradeId>,
}

impl RunIndex {
    /// The gate for the whole run, if too many upgraded targets of this wave are in an incident.
    pub(super) fn incident_gate(&self, wave: usize, state: &WaveState) -> Option<Wait> {
        let incidents = &self.waves[wave].incidents;
        if incidents.open.is_empty() && incidents.unlisted.is_empty() {
            return None;
        }
        if let Some(gate) = self.probation_incident_gate(wave, state) {
            return Some(gate);
        }
        let past_probation = match state.probation() {
            Probation::None => incidents.watched.len(),
            Probation::Recent => incidents.watched.len() - incidents.recent.len(),
            Probation::All => 0,
        };
        let unhealthy: Vec<_> =
            incidents.open.iter().filter(|position| !self.is_on_probation(wave, state, **position)).collect();
        if unhealthy.len() <= past_probation * TOLERATED_INCIDENT_PERCENT / 100 {
            return None;
        }
        Some(self.incident_wait(state, &unhealthy, &format!("{TOLERATED_INCIDENT_PERCENT}% of them")))
    }

    /// Set while more targets on probation are in an incident than could still fail without a halt.
    pub(super) fn probation_incident_gate(&self, wave: usize, state: &WaveState) -> Option<Wait> {
        let wave_index = &self.waves[wave];
        let unhealthy: Vec<_> =
            wave_index.incidents.open.iter().filter(|position| self.is_on_probation(wave, state, **position)).collect();
        let failures_left = self.max_failures(wave).saturating_sub(wave_index.failed.len());
        let unlisted = &wave_index.incidents.unlisted;
        let unlisted_count = if state.probation() == Probation::None { 0 } else { unlisted.len() };
        if unhealthy.len() + unlisted_count <= failures_left {
            return None;
        }
        if unhealthy.len() > failures_left {
            let limit = format!("the {failures_left} that maxFailures still allows");
            return Some(self.incident_wait(state, &unhealthy, &limit));
        }
        let message = format!(
            "nothing more starts, because targets of wave {} were unhealthy on the version when they left the rollout: {}; put them back, or excuse each with `fleetup skip {} --cluster CLUSTER`",
            state.name,
            short_list(unlisted.iter().map(|id| self.display_name(id))),
            self.spec.name
        );
        Some(Wait::new(Reason::UpgradedUnhealthy, message))
    }

    fn is_on_probation(&self, wave: usize, state: &WaveState, position: usize) -> bool {
        match state.probation() {
            Probation::None => false,
            Probation::Recent => self.waves[wave].incidents.recent.contains(&position),
            Probation::All => true,
        }
    }

    fn incident_wait(&self, state: &WaveState, positions: &[&usize], limit: &str) -> Wait {
        let clusters = short_list(self.cluster_names(positions.iter().copied()));
        let count = positions.len();
        let message = format!(
            "nothing more starts while upgraded targets of wave {} are unhealthy ({count}, which is more than {limit}): {clusters}; see `fleetup why CLUSTER`, or excuse a target with `fleetup skip`",
            state.name
        );
        Wait::new(Reason::UpgradedUnhealthy, message)
    }
}

impl AdmissionState {
    pub fn is_blocked_by_incidents(&self, rollout: &RolloutName) -> bool {
        self.run_index(rollout).is_some_and(|index| index.incident_block.is_some())
    }

    /// Whether the target has left its rollout while it was unhealthy, and still counts against its wave.
    pub(super) fn counts_while_unlisted(&self, id: &UpgradeId) -> bool {
        let Some(index) = self.run_index(&id.rollout) else { return false };
        let mut waves = index.waves.iter().zip(&self.state.runs[&id.rollout].waves);
        waves.any(|(wave, state)| state.probation() != Probation::None && wave.incidents.unlisted.contains(id))
    }

    /// Whether an incident can still fail this upgrade.
    pub fn is_on_probation(&self, upgrade: &Upgrade) -> bool {
        let Some(index) = self.run_index(&upgrade.id.rollout) else { return false };
        let Some(&position) = index.positions.get(&upgrade.id) else { return false };
        let wave = index.wave_of(position);
        let Some(state) = self.state.runs[&upgrade.id.rollout].waves.get(wave) else { return false };
        upgrade.on_version().is_some_and(|on_version| on_version.soak_role != SoakRole::Excused)
            && index.is_on_probation(wave, state, position)
    }
}
