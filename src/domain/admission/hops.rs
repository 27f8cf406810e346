//! A wave's way through the hops of `via`. A wave soaks at each hop, and enters no hop that no earlier wave has tried.
//!
//! A hop is known by its index in `via`. The index `via.len()` stands for the run's final version.

use jiff::Timestamp;

use super::{
    AdmissionState, ClustersToWake,
    run_index::{MemberSet, RunIndex},
    soak::SoakClocks,
};
use crate::domain::{
    run::WaveState,
    types::{
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::Upgrade,
};

/// The members of a wave that are at one hop, or on their way there.
#[derive(Debug, Default)]
pub struct HopMembers {
    /// The members whose next hop is this hop.
    pub approaching: MemberSet,
    /// The members of `approaching` that have been probed, and wait to start.
    pub waiting: MemberSet,
    /// The soak clocks of the members that have reached this hop.
    pub clocks: SoakClocks,
}

impl AdmissionState {
    /// Whether the upgrade's wave has passed the hop that the upgrade is at.
    pub fn may_leave_hop(&self, upgrade: &Upgrade) -> bool {
        let Some((index, position)) = self.find_member(&upgrade.id, upgrade.run) else { return false };
        let wave = self.state.runs[&upgrade.id.rollout].waves.get(index.wave_of(position));
        wave.is_some_and(|wave| wave.has_passed_hop(upgrade.hop_version()))
    }
}

impl RunIndex {
    /// Whether no member of the wave is still on its way to this hop.
    pub(super) fn have_all_reached(&self, wave: usize, hop: usize) -> bool {
        if self.may_lack_members {
            return false;
        }
        let wave = &self.waves[wave];
        match wave.hops.get(..=hop) {
            Some(hops) => hops.iter().all(|members| members.approaching.is_empty()),
            None => wave.unfinished.is_empty(),
        }
    }

    /// Moves the wave to the first hop that a member needs and that the wave has not soaked at. Only a soak passes a
    /// hop for good, so a canary that had failed or was unreachable still has to soak when it comes back.
    pub(super) fn advance_hops(&self, wave: usize, state: &mut WaveState, is_open: bool, now: Timestamp) {
        let wave_index = &self.waves[wave];
        state.hops.current = None;
        for (hop, (version, members)) in self.spec.via.iter().zip(&wave_index.hops).enumerate() {
            let is_needed = !members.approaching.is_empty() || !members.clocks.is_empty();
            if state.has_passed_hop(version) || !is_needed {
                continue;
            }
            let has_soaked = self.have_all_reached(wave, hop) && members.clocks.are_done(state.soak);
            if !is_open || !has_soaked || self.probation_incident_gate(wave, state).is_some() {
                state.hops.current = Some(version.clone());
                return;
            }
            state.hops.passed.push(version.clone());
            let has_moved_a_member = !wave_index.to_roll_back.is_empty();
            state.hops.left_at = has_moved_a_member.then_some(now);
        }
    }

    /// Sets the gate of each hop of the wave. Returns the first untried hop that a member waits for.
    pub(super) fn update_hop_gates(
        &mut self,
        wave: usize,
        states: &[WaveState],
        wake: &mut ClustersToWake,
    ) -> Option<Version> {
        let state = &states[wave];
        let via = &self.spec.via;
        let current_hop = state.hop_index(via);
        let gates: Vec<_> = (0..=via.len()).map(|hop| self.gate_for_hop(wave, states, hop)).collect();

        let wave_index = &self.waves[wave];
        let mut untried = None;
        if state.opened_at.is_some() {
            let mut reachable = via.iter().zip(&wave_index.hops).take(current_hop + 1);
            untried = reachable
                .find(|(version, members)| !members.waiting.is_empty() && !may_enter_hop(wave, states, version))
                .map(|(version, _)| version.clone());
        }
        let has_changed = wave_index.current_hop != current_hop
            || wave_index.passed_hop_count != state.hops.passed.len()
            || wave_index.hop_gates != gates;
        if has_changed && !via.is_empty() {
            wake.to_reconcile.extend(self.cluster_names(wave_index.unfinished.iter().chain(&wave_index.to_catch_up)));
        }

        let wave_index = &mut self.waves[wave];
        if wave_index.current_hop != current_hop {
            // Each hop has a soak of its own.
            wave_index.is_soaking = false;
        }
        wave_index.current_hop = current_hop;
        wave_index.passed_hop_count = state.hops.passed.len();
        wave_index.hop_gates = gates;
        untried
    }

    fn gate_for_hop(&self, wave: usize, states: &[WaveState], hop: usize) -> Option<Wait> {
        let state = &states[wave];
        let via = &self.spec.via;
        // A wave that has not opened is blocked by its own gates.
        state.opened_at?;
        let current_hop = state.hop_index(via);
        if hop > current_hop {
            let message = format!("wave {} has to pass the hop {} first", state.name, via[current_hop]);
            return Some(Wait::new(Reason::WaitingForWave, message));
        }
        let version = via.get(hop)?;
        if may_enter_hop(wave, states, version) { None } else { Some(self.untried_wait(state, version)) }
    }
}

/// The first wave may enter any hop. A later wave needs a wave that has soaked there, or `approve --without-canary`.
fn may_enter_hop(wave: usize, states: &[WaveState], version: &Version) -> bool {
    let has_tried =
        |state: &WaveState| state.hops.passed.contains(version) || state.hops.approved_without_canary.contains(version);
    wave == 0
        || states[..wave].iter().any(|earlier| earlier.approved_without_canary)
        || states[..=wave].iter().any(has_tried)
}
