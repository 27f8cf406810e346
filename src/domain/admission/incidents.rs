//! When the incidents of upgraded targets hold a run.

use super::{AdmissionState, run_index::Book};
use crate::domain::{
    run::{Probation, WaveState},
    types::{
        names::{RolloutName, short_list},
        wait::{Reason, Wait},
    },
    upgrade::{SoakRole, Upgrade},
};

/// Of a wave's upgraded targets that are no longer on probation, this many in a hundred may be in an incident.
const TOLERATED_PERCENT: usize = 10;

impl Book {
    fn is_on_probation(&self, index: usize, wave: &WaveState, position: usize) -> bool {
        match wave.probation() {
            Probation::None => false,
            Probation::Recent => self.tallies[index].incidents.recent.contains(&position),
            Probation::All => true,
        }
    }

    fn hold_for(&self, wave: &WaveState, positions: &[&usize], limit: &str) -> Wait {
        let clusters = short_list(self.clusters(positions.iter().copied()));
        let message = format!(
            "nothing more starts while upgraded targets of wave {} are unhealthy, beyond {limit}: {clusters}; see `fleetup why CLUSTER`, and `fleetup skip` excuses one",
            wave.name
        );
        Wait::new(Reason::UpgradedUnhealthy, message)
    }

    /// Set while more targets on probation are in an incident than could still fail without a halt.
    pub(super) fn incidents_on_probation(&self, index: usize, wave: &WaveState) -> Option<Wait> {
        let tally = &self.tallies[index];
        let open: Vec<_> = tally.incidents.open.iter().filter(|it| self.is_on_probation(index, wave, **it)).collect();
        let budget_left = self.rules.waves[index].max_failures.resolve(tally.size).saturating_sub(tally.failed.len());
        (open.len() > budget_left).then(|| self.hold_for(wave, &open, "what maxFailures has left"))
    }

    pub(super) fn held_by_incidents(&self, index: usize, wave: &WaveState) -> Option<Wait> {
        let incidents = &self.tallies[index].incidents;
        if incidents.open.is_empty() {
            return None;
        }
        if let Some(wait) = self.incidents_on_probation(index, wave) {
            return Some(wait);
        }
        let others = match wave.probation() {
            Probation::None => incidents.watched.len(),
            Probation::Recent => incidents.watched.len() - incidents.recent.len(),
            Probation::All => 0,
        };
        let open: Vec<_> = incidents.open.iter().filter(|it| !self.is_on_probation(index, wave, **it)).collect();
        let is_over = open.len() > others * TOLERATED_PERCENT / 100;
        is_over.then(|| self.hold_for(wave, &open, &format!("{TOLERATED_PERCENT}% of them")))
    }
}

impl AdmissionState {
    pub fn is_held_by_incidents(&self, rollout: &RolloutName) -> bool {
        self.book(rollout).is_some_and(|index| self.books[index].incident_hold.is_some())
    }

    /// Whether an incident can still fail this upgrade.
    pub fn is_on_probation(&self, upgrade: &Upgrade) -> bool {
        let Some(book) = self.book(&upgrade.id.rollout).map(|index| &self.books[index]) else { return false };
        let Some(position) = book.positions.get(&upgrade.id).copied() else { return false };
        let index = book.wave_of(position);
        let Some(wave) = self.state.runs[&upgrade.id.rollout].waves.get(index) else { return false };
        upgrade.arrived().is_some_and(|arrived| arrived.soak_role != SoakRole::Excused)
            && book.is_on_probation(index, wave, position)
    }
}
