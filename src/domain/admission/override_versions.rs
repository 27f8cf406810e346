//! With `overrides`, a run has several versions. Each needs a canary of its own, and can be bad by itself.

use super::{ClustersToWake, run_index::RunIndex};
use crate::domain::{
    run::{Direction, Run, WaveState},
    types::{
        version::Version,
        wait::{Reason, Wait},
    },
};

impl RunIndex {
    /// Updates [`Run::failed_versions`]. A rollback makes every upgrade count as failed, so it keeps the earlier list.
    pub(super) fn record_failed_versions(&self, run: &mut Run) {
        if run.versions.is_empty() {
            return;
        }
        match run.direction() {
            Direction::Forward => {
                let mut ids: Vec<_> = self.waves.iter().flat_map(|wave| &wave.failed).collect();
                if run.has_open_problems {
                    ids.extend(
                        run.waves.iter().enumerate().flat_map(|(wave, state)| self.counted_problems(wave, state)),
                    );
                }
                let mut failed = Vec::new();
                for id in ids {
                    match self.positions.get(id) {
                        Some(position) => failed.push(&self.spec.for_member(&self.members[*position]).version),
                        // A target that has left the rollout may have had any of the versions.
                        None => failed.extend(&run.versions),
                    }
                }
                run.failed_versions = run.versions.iter().filter(|version| failed.contains(version)).cloned().collect();
            }
            Direction::RollingBack(_) if run.failed_versions.is_empty() => run.failed_versions = run.versions.clone(),
            Direction::RollingBack(_) | Direction::Aborted(_) => {}
        }
    }

    /// Stores the versions that a wave has passed with, so that they stay tried when a canary leaves the fleet.
    pub(super) fn record_tried_versions(&self, wave: usize, state: &mut WaveState, has_just_passed: bool) {
        let variants = &self.spec.variants;
        // A wave of an earlier store format has passed without this record.
        let lacks_record = || state.passed && !variants.iter().any(|spec| state.hops.passed.contains(&spec.version));
        if variants.is_empty() || !(has_just_passed || lacks_record()) {
            return;
        }
        let canaries = self.waves[wave].final_clocks.ids().filter_map(|id| self.positions.get(id));
        let mut versions: Vec<_> =
            canaries.map(|position| &self.spec.for_member(&self.members[*position]).version).collect();
        versions.sort_by_key(|version| version.as_str());
        for version in versions {
            if !state.hops.passed.contains(version) {
                state.hops.passed.push(version.clone());
            }
        }
    }

    /// Sets the wave's gate for each override's version. Returns the first untried version that a member waits for.
    pub(super) fn update_version_gates(
        &mut self,
        wave: usize,
        states: &[WaveState],
        wake: &mut ClustersToWake,
    ) -> Option<Version> {
        let state = &states[wave];
        let gate_for = |version: &Version| {
            let is_untried = state.opened_at.is_some() && !version.is_unchosen() && !is_tried(wave, states, version);
            is_untried.then(|| self.untried_wait(state, version))
        };
        let gates: Vec<_> = self.spec.variants.iter().map(|variant| gate_for(&variant.version)).collect();

        let wave_index = &self.waves[wave];
        if wave_index.version_gates != gates {
            wake.to_refresh.extend(self.cluster_names(wave_index.unfinished.iter().chain(&wave_index.to_catch_up)));
        }
        self.waves[wave].version_gates = gates;

        let wave_index = &self.waves[wave];
        let mut queued = wave_index.queues.iter().filter(|(_, queue)| !queue.is_empty()).map(|(key, _)| key);
        let key = queued.find(|key| key.is_upgrade() && wave_index.version_gate(key.hop, key.variant).is_some())?;
        Some(self.spec.variants[key.variant].version.clone())
    }

    pub(super) fn untried_wait(&self, state: &WaveState, version: &Version) -> Wait {
        let approve = format!("`fleetup approve {} --wave {} --without-canary`", self.spec.name, state.name);
        let message = if self.spec.via.contains(version) {
            format!("no earlier wave has soaked at the hop {version}; to enter the hop anyway: {approve}")
        } else {
            format!(
                "no earlier wave has passed with a canary on {version}; find out why, and to go on anyway: {approve}"
            )
        };
        Wait::new(Reason::NoCanary, message)
    }
}

/// A vendor's build of a release, such as `v1.34.3+k3s1`, counts as that release.
fn is_tried(wave: usize, states: &[WaveState], version: &Version) -> bool {
    let is_same = |other: &Version| other.matches_build(version) || version.matches_build(other);
    wave == 0
        || states[wave].hops.approved_without_canary.contains(version)
        || states[..wave]
            .iter()
            .any(|earlier| earlier.approved_without_canary || earlier.hops.passed.iter().any(is_same))
}
