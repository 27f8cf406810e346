//! Loads a fleet spec: starts new runs, and rebuilds the indexes.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use super::{
    AdmissionState, INITIAL_SYNC_TIMEOUT,
    apply_changes::SoakStart,
    conflicts::TargetWriters,
    run_index::RunIndex,
    slots::{SlotPool, Slots},
};
use crate::domain::{
    events::change::{Change, run_changes},
    run::{Run, RunEvent},
    schedule::time_after,
    spec::{fleet::FleetSpec, rollout::RolloutSpec},
};

impl AdmissionState {
    /// Puts a fleet spec in force, and returns the changes to store. A rollout with a changed version gets a new run.
    pub fn load_spec(&mut self, fleet: Arc<FleetSpec>, now: Timestamp) -> Vec<Change> {
        let stored_runs = self.state.runs.clone();
        let mut old_indexes = std::mem::take(&mut self.indexes);
        self.fleet = fleet.clone();
        self.slots = Slots::new(fleet.clone());
        self.has_new_matches = false;
        self.initial_sync_deadline = Some(time_after(now, INITIAL_SYNC_TIMEOUT));
        for run in self.state.runs.values_mut() {
            run.listed = false;
        }

        self.outdate_follows();
        let mut changes = self.forget_unused_sources(&fleet, now);
        let mut removed_guards = self.record_edit(&fleet, now, &mut changes);
        let mut renames = Vec::new();
        for rollout in &fleet.rollouts {
            let latest = stored_runs.get(&rollout.spec.name);
            let mut run = continue_or_start_run(&rollout.spec, latest, now, &mut changes);
            if latest.is_none_or(|latest| latest.number != run.number) {
                run.commit.clone_from(&fleet.commit);
            }
            if latest.is_none_or(|latest| latest.paused_in_file.is_none()) {
                run.paused_in_file = run.paused_in_file.map(|at| self.state.next_steering_time(&run.rollout, at));
            }
            for predecessor in self.predecessors(rollout, &fleet, &stored_runs) {
                run.inherit(predecessor);
                renames.push((predecessor.rollout.clone(), run.rollout.clone()));
            }
            if let Some(removed_guards) = &mut removed_guards {
                self.update_guard_pause(&mut run, removed_guards.remove(&rollout.spec.name), now, &mut changes);
            }
            let mut index = RunIndex::new(rollout.expand_selectors(&self.state.clusters), run.number);
            if let Some(old) = old_indexes.iter_mut().find(|old| old.spec.name == run.rollout && old.run == run.number)
            {
                index.carry_over(old);
            }
            self.add_index(index);
            self.state.runs.insert(run.rollout.clone(), run);
        }
        for (old_name, new_name) in renames {
            if let Some(run) = self.state.runs.get_mut(&old_name) {
                run.renamed_to = Some(new_name);
            }
        }

        self.index_cluster_order();
        self.index_all_upgrades(now);
        self.advance_runs(now);
        for run in self.state.runs.values() {
            changes.extend(run_changes(stored_runs.get(&run.rollout), run, now));
        }
        changes
    }

    /// Adds the targets that selectors have matched since the last load. That takes a pass over the whole fleet, so one
    /// call should cover many matches.
    pub fn apply_selector_matches(&mut self, now: Timestamp) -> Vec<Change> {
        if self.has_new_matches { self.load_spec(self.fleet.clone(), now) } else { Vec::new() }
    }

    fn add_index(&mut self, index: RunIndex) {
        for (wave, wave_spec) in index.spec.waves.iter().enumerate() {
            let size = wave_spec.max_concurrent.resolve(index.waves[wave].size);
            self.slots.resize(SlotPool::Wave(index.spec.name.clone(), Some(wave)), size);
        }
        self.indexes.push(index);
    }

    fn index_all_upgrades(&mut self, now: Timestamp) {
        self.writers = TargetWriters::default();
        self.unlisted_skips.clear();
        let mut members = self.indexes.iter().flat_map(|index| index.members.iter());
        self.has_new_members = members.any(|member| !self.state.upgrades.contains_key(&member.id));
        let upgrades: Vec<_> = self.state.upgrades.values().cloned().collect();
        for upgrade in upgrades {
            self.index_upgrade(&upgrade, SoakStart::Checkpoint, now);
        }
    }
}

impl RunIndex {
    /// Takes the clocks and the gates over from the last index of the same run, so that a reload stops no clock.
    fn carry_over(&mut self, old: &mut RunIndex) {
        let spec = self.spec.clone();
        self.order.gates = std::mem::take(&mut old.order.gates);
        for (wave, wave_spec) in spec.waves.iter().enumerate() {
            let Some(old_wave) = old.spec.waves.iter().position(|old| old.name == wave_spec.name) else { continue };
            let old_wave = &mut old.waves[old_wave];
            // A cluster is not woken for a gate that the cluster already knows of.
            self.waves[wave].gates.clone_from(&old_wave.gates);

            if old.spec.via == spec.via {
                let mut clocks = std::mem::take(old_wave.clocks_mut());
                clocks.retain(|id| self.positions.get(id).is_some_and(|position| self.wave_of(*position) == wave));
                let new_wave = &mut self.waves[wave];
                new_wave.current_hop = old_wave.current_hop;
                new_wave.is_soaking = old_wave.is_soaking;
                *new_wave.clocks_mut() = clocks;
            }

            let mut stuck_since = BTreeMap::new();
            for (old_position, since) in &old_wave.stuck_since {
                if let Some(&position) = self.positions.get(&old.members[*old_position].id)
                    && self.wave_of(position) == wave
                {
                    stuck_since.insert(position, *since);
                }
            }
            self.waves[wave].stuck_since = stuck_since;
        }
    }
}

/// Returns the latest run if the spec still asks for its version, and otherwise a new run that supersedes it.
fn continue_or_start_run(spec: &RolloutSpec, latest: Option<&Run>, now: Timestamp, changes: &mut Vec<Change>) -> Run {
    let mut run = match latest {
        Some(latest) if latest.version == spec.version && latest.run_key == spec.run_key => latest.clone(),
        Some(latest) => {
            let mut superseded = latest.clone();
            superseded.transition(RunEvent::Superseded);
            changes.extend(run_changes(Some(latest), &superseded, now));
            Run::new(spec, Some(latest), now)
        }
        None => Run::new(spec, None, now),
    };
    run.apply_spec(spec, now);
    run
}
