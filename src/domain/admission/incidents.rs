//! When the incidents of upgraded targets hold a run, so that a version that looks bad spreads no further.

use super::{
    AdmissionState,
    run_index::{MemberSet, RunIndex},
};
use crate::domain::{
    run::{Direction, Probation, Run, WaveState},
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
}

impl RunIndex {
    /// The gate for the whole run, if too many upgraded targets of this wave are in an incident.
    pub(super) fn incident_gate(&self, wave: usize, state: &WaveState) -> Option<Wait> {
        let incidents = &self.waves[wave].incidents;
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
        let former_members: Vec<_> = self.unhealthy_former_members(wave, state).collect();
        if unhealthy.len() + former_members.len() <= failures_left {
            return None;
        }
        if unhealthy.len() > failures_left {
            let limit = format!("the {failures_left} that maxFailures still allows");
            return Some(self.incident_wait(state, &unhealthy, &limit));
        }
        let message = format!(
            "nothing more starts, because targets of wave {} were unhealthy on the version when they left it: {}; put them back, or excuse each with `fleetup skip {} --cluster CLUSTER`",
            state.name,
            short_list(former_members.iter().map(|id| self.display_name(id))),
            self.spec.name
        );
        Some(Wait::new(Reason::UpgradedUnhealthy, message))
    }

    /// The open problems of a wave that has opened and has not passed.
    pub(super) fn counted_problems(&self, wave: usize, state: &WaveState) -> impl Iterator<Item = &UpgradeId> {
        let problems = (state.probation() != Probation::None).then_some(&self.waves[wave].open_problems);
        problems.into_iter().flatten()
    }

    /// The targets that have left the wave with an open problem. The version itself may have made a hub drop or
    /// relabel their clusters.
    fn unhealthy_former_members(&self, wave: usize, state: &WaveState) -> impl Iterator<Item = &UpgradeId> {
        let has_left =
            move |id: &&UpgradeId| self.positions.get(*id).is_none_or(|member| self.wave_of(*member) != wave);
        self.counted_problems(wave, state).filter(has_left)
    }

    /// Updates [`Run::has_open_problems`]. An abort keeps the last value, because it cancels upgrades.
    pub(super) fn record_open_problems(&self, run: &mut Run) {
        if run.direction() == Direction::Forward {
            run.has_open_problems = run.waves.iter().enumerate().any(|(wave, state)| {
                let count = self.counted_problems(wave, state).count();
                count > 0 && count + self.waves[wave].failed.len() > self.max_failures(wave)
            });
        }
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
        let mut waves = self.state.runs[&id.rollout].waves.iter().enumerate();
        waves.any(|(wave, state)| index.counted_problems(wave, state).any(|counted| counted == id))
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
