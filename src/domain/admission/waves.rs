//! The phases of a run's waves: when a wave opens, soaks and passes, and which gates its members have.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    ClustersToWake,
    run_index::{RunIndex, WaveIndex},
    soak::SoakClocks,
};
use crate::domain::{
    run::{Direction, Run, RunEvent, WavePhase, WaveState},
    types::{
        names::{UpgradeId, short_list},
        version::Version,
        wait::{Reason, Wait},
    },
};

/// A gate's message can change with every failure. A wave with more unfinished members than this is not woken for a
/// new message: its members get the message at their next probes.
const MAX_MEMBERS_WOKEN_FOR_MESSAGE: usize = 100;

/// The facts from outside a run that its review needs.
pub struct ReviewContext {
    /// Set while the whole fleet is paused.
    pub fleet_pause: Option<Wait>,
    /// Set while a rollout in `after`, with the scope `fleet`, is not done.
    pub earlier_rollout: Option<Wait>,
    /// Set if the fleet file blocks one of the run's versions.
    pub blocked: Option<Wait>,
    /// Another rollout comes `after` this rollout.
    pub is_awaited: bool,
    /// A selector has matched targets that the index does not have yet, a discovery is being listed for the first
    /// time, or a `follow` has no version yet. No wave can be known to be done until then.
    pub may_lack_members: bool,
}

impl RunIndex {
    /// Advances the waves, updates their gates, and writes the phases of the waves and of the run into `run`.
    pub fn review(&mut self, run: &mut Run, context: ReviewContext, now: Timestamp, wake: &mut ClustersToWake) {
        let pause = context.fleet_pause.or_else(|| run.current_pause());
        run.blocked = context.blocked;
        self.record_sizes_at_halt(run, context.may_lack_members);
        self.record_open_problems(run);
        self.record_failed_versions(run);
        let halt = run.blocked.clone().or_else(|| self.halt(run));
        let failure_gate =
            halt.clone().or_else(|| (0..run.waves.len()).find_map(|wave| self.failing_or_unhealthy_gate(wave)));
        let mut run_gates: Vec<_> =
            [run.direction().stop_reason(), pause.clone(), failure_gate].into_iter().flatten().collect();
        // The incident gate is not among these gates yet, because an incident stops only its own target's soak.
        let may_soak = run_gates.is_empty();
        self.incident_block = run.waves.iter().enumerate().find_map(|(wave, state)| self.incident_gate(wave, state));
        if halt.is_none() {
            run_gates.extend(self.incident_block.clone());
        }
        run_gates.extend(self.image_gate());
        run_gates.extend(self.version_gate(run));
        self.may_lack_members = context.may_lack_members;

        let stop = run.direction().stop_reason();
        let mut earlier_work = context.earlier_rollout;
        for wave in 0..run.waves.len() {
            let wave_gate = earlier_work.clone().or_else(|| self.approval_gate(wave, &run.waves[wave]));
            let state = &mut run.waves[wave];
            let had_passed = state.passed;
            let to_probe = self.waves[wave].clocks_mut().review_outage(state.soak, now);
            wake.to_reconcile.extend(to_probe.into_iter().map(|id| id.cluster));
            self.advance_wave(wave, state, wave_gate.as_ref(), stop.as_ref(), context.is_awaited, now);
            self.record_tried_versions(wave, state, state.passed && !had_passed);
            let untried_hop = self.update_hop_gates(wave, &run.waves, wake);
            let untried_version = self.update_version_gates(wave, &run.waves, wake);
            let state = &mut run.waves[wave];
            state.hops.untried = if wave_gate.is_none() { untried_hop.or(untried_version) } else { None };
            if let Some(version) = &state.hops.untried
                && state.phase != WavePhase::Halted
            {
                let wait = self.untried_wait(state, version);
                state.set_phase(WavePhase::WaitingForApproval, Some(wait));
            }

            // Later waves name the last wave before them that is not done, unless they wait for another rollout.
            let is_done = state.passed || state.phase == WavePhase::Completed;
            if !is_done && earlier_work.as_ref().is_none_or(|wait| wait.reason == Reason::WaitingForWave) {
                earlier_work =
                    Some(Wait::new(Reason::WaitingForWave, format!("wave {} has to pass first", state.name)));
            }
            self.set_gates(wave, run_gates.iter().cloned().chain(wave_gate).collect(), wake);
            self.set_soaking(wave, state.phase == WavePhase::Soaking && may_soak, wake);
        }
        run_gates.push(Wait::new(
            Reason::NoWave,
            "the rollout selects this cluster, but none of its waves does; add a wave with no selector",
        ));
        self.set_gates(run.waves.len(), run_gates, wake);
        self.update_rollback_gates(run, wake);
        run.transition(RunEvent::Reviewed(self.forward_status(run, pause, halt), self.rollback_status()));
    }

    fn has_work_after(&self, wave: usize) -> bool {
        self.waves[wave + 1..].iter().any(WaveIndex::has_work)
    }

    fn approval_gate(&self, wave: usize, state: &WaveState) -> Option<Wait> {
        let is_unapproved = state.needs_approval && !state.approved;
        if !is_unapproved || !(self.waves[wave].has_work() || self.has_work_after(wave)) {
            return None;
        }
        let mut message = format!("wave {0} waits for `fleetup approve {1} --wave {0}`", state.name, self.spec.name);
        if state.approvers.needs_people() {
            message += &format!(" from {}", state.approvers.describe(&state.approvals));
        }
        Some(Wait::new(Reason::WaitingForApproval, message))
    }

    /// Updates the wave's state. `gate` is set while the wave waits for an earlier wave or rollout, or for approval.
    /// `stop` is set if the run has been aborted or rolled back.
    fn advance_wave(
        &self,
        wave: usize,
        state: &mut WaveState,
        gate: Option<&Wait>,
        stop: Option<&Wait>,
        is_awaited: bool,
        now: Timestamp,
    ) {
        let wave_index = &self.waves[wave];
        let is_open = gate.is_none();
        if is_open {
            state.opened_at.get_or_insert(now);
        }
        self.advance_hops(wave, state, is_open, now);
        let hop = state.hop_index(&self.spec.via);
        let hop_version = self.spec.via.get(hop);
        let have_all_reached = self.have_all_reached(wave, hop);
        let clocks = wave_index.clocks_at(hop);
        if !state.passed && !self.may_lack_members {
            state.soaked = if have_all_reached { clocks.min_soaked().min(state.soak) } else { Duration::ZERO };
        }

        let has_canary = !wave_index.final_clocks.is_empty();
        let is_any_not_upgraded = !wave_index.missed.is_empty() || !wave_index.to_catch_up.is_empty();
        let needs_canary = self.has_work_after(wave) || (is_awaited && is_any_not_upgraded);
        state.lacks_canary = is_open && have_all_reached && hop_version.is_none() && !has_canary && !state.passed;

        if let Some(halt) = self.max_failures_halt(wave) {
            state.set_phase(WavePhase::Halted, Some(halt));
        } else if gate.is_some_and(|gate| gate.reason == Reason::WaitingForApproval) {
            state.set_phase(WavePhase::WaitingForApproval, gate.cloned());
        } else if state.passed && wave_index.unfinished.is_empty() {
            state.set_phase(WavePhase::Completed, None);
        } else if !is_open {
            state.set_phase(WavePhase::Pending, gate.cloned());
        } else if self.may_lack_members && state.phase == WavePhase::Soaking {
            // The wave keeps its phase, so that its soak is not interrupted.
        } else if !have_all_reached {
            state.set_phase(WavePhase::Progressing, self.cluster_order_wait(wave));
        } else if stop.is_some() && !state.passed {
            // Cancelled upgrades have ended too, but they do not complete a wave.
            state.set_phase(WavePhase::Pending, stop.cloned());
        } else if state.lacks_canary && !state.approved_without_canary && needs_canary {
            state.set_phase(WavePhase::WaitingForApproval, Some(self.no_canary_wait(state)));
        } else if (clocks.is_empty() || clocks.min_soaked() >= state.soak)
            && let Some(gate) = self.probation_incident_gate(wave, state)
        {
            // Passing the wave would end the probation of the unhealthy targets, and with that open their gate. This phase
            // pauses the clocks, so `are_done` as the condition would send the wave back to its soak again and again.
            state.set_phase(WavePhase::Progressing, Some(gate));
        } else if !clocks.are_done(state.soak) {
            state.has_begun_soak = true;
            state.set_phase(WavePhase::Soaking, Some(self.soak_wait(state, hop_version, clocks)));
        } else {
            // With no canary the wave does not pass for good, because a cluster may yet join a later wave.
            state.passed = has_canary || state.approved_without_canary;
            state.set_phase(WavePhase::Completed, None);
        }
    }

    fn soak_wait(&self, state: &WaveState, hop_version: Option<&Version>, clocks: &SoakClocks) -> Wait {
        let soak = humantime::format_duration(state.soak);
        let at_hop = hop_version.map(|version| format!(" at the hop {version}")).unwrap_or_default();
        let mut message = format!("wave {} must be seen healthy{at_hop} for {soak}", state.name);
        let mut unknown: Vec<_> = clocks.health_unknown().collect();
        unknown.sort_by_key(|id| &id.cluster);
        let name = |in_cluster: &[&UpgradeId]| match in_cluster {
            [only] => self.display_name(only),
            several => format!("{} ({} targets)", several[0].cluster, several.len()),
        };
        if !unknown.is_empty() {
            let names = unknown.chunk_by(|a, b| a.cluster == b.cluster).map(name);
            message.push_str(&format!("; health unknown: {}", short_list(names)));
        }
        Wait::new(Reason::Soaking, message)
    }

    fn no_canary_wait(&self, state: &WaveState) -> Wait {
        let message = format!(
            "no cluster in wave {0} has been upgraded to the version; to go on without one: `fleetup approve {1} --wave {0} --without-canary`",
            state.name, self.spec.name
        );
        Wait::new(Reason::NoCanary, message)
    }

    /// Sets the gates of a wave, and wakes its waiting members if the gates have changed.
    fn set_gates(&mut self, wave: usize, gates: Vec<Wait>, wake: &mut ClustersToWake) {
        let WaveIndex { gates: old_gates, unfinished, to_catch_up, .. } = &self.waves[wave];
        let has_new_reasons = old_gates.iter().map(|gate| gate.reason).ne(gates.iter().map(|gate| gate.reason));
        if has_new_reasons || (unfinished.len() <= MAX_MEMBERS_WOKEN_FOR_MESSAGE && *old_gates != gates) {
            wake.to_refresh.extend(self.cluster_names(unfinished.iter().chain(to_catch_up)));
        }
        self.waves[wave].gates = gates;
    }

    /// Starts or pauses the soak of a wave, and wakes the members that soak.
    fn set_soaking(&mut self, wave: usize, is_soaking: bool, wake: &mut ClustersToWake) {
        let wave = &mut self.waves[wave];
        if wave.is_soaking == is_soaking {
            return;
        }
        let clusters = if is_soaking { &mut wake.to_reconcile } else { &mut wake.to_refresh };
        clusters.extend(wave.clocks().ids().map(|id| id.cluster.clone()));
        wave.clocks_mut().pause();
        wave.is_soaking = is_soaking;
    }

    /// A run rolls back through its waves in reverse order, and goes no further once a rollback has failed.
    fn update_rollback_gates(&mut self, run: &Run, wake: &mut ClustersToWake) {
        let is_rolling_back = matches!(run.direction(), Direction::RollingBack(_));
        let mut later_work = self.rollback_halt();
        for wave in (0..self.waves.len()).rev() {
            let gate = if is_rolling_back { later_work.clone() } else { None };
            let wave_index = &self.waves[wave];
            if wave_index.rollback_gate != gate {
                wake.to_refresh.extend(self.cluster_names(wave_index.rolling_back.iter()));
            }
            if later_work.is_none()
                && !wave_index.to_roll_back.is_empty()
                && let Some(state) = run.waves.get(wave)
            {
                let message =
                    format!("wave {} has to roll back first; `fleetup skip` leaves a cluster as it is", state.name);
                later_work = Some(Wait::new(Reason::WaitingForWave, message));
            }
            self.waves[wave].rollback_gate = gate;
        }
    }
}
