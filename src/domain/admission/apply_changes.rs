//! Keeps the indexes and the slots in step with the changes that are stored.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{AdmissionState, queue::QueueKey, run_index::RunIndex, slots::SlotPool};
use crate::domain::{
    events::change::{Change, Event},
    run::{Direction, Run},
    types::wait::Reason,
    upgrade::{SlotState, Upgrade, orphan::OrphanPause},
};

/// The time that a target's soak clock starts from, if the target has no clock yet.
#[derive(Clone, Copy)]
pub(super) enum SoakStart {
    Zero,
    /// The time that is stored for the target's wave.
    Checkpoint,
}

impl AdmissionState {
    /// Applies a change that another actor has committed. Changes of runs are ignored, because admission owns the runs.
    pub fn apply_committed(&mut self, change: &Change, now: Timestamp) {
        match change {
            Change::Upgrade(upgrade) => self.record_upgrade(upgrade.clone(), now),
            Change::Cluster(cluster) => {
                self.has_new_matches |= match self.state.clusters.get(&cluster.name) {
                    Some(known) => known.matches != cluster.matches,
                    None => !cluster.matches.is_empty(),
                };
                self.state.apply(change);
            }
            Change::ForgetUpgrade(_) | Change::ForgetCluster(_) => self.state.apply(change),
            _ => {}
        }
    }

    /// Applies the changes of a steering command, or other changes that the Admission actor makes itself.
    pub fn apply_steering(&mut self, changes: &[Change], now: Timestamp) {
        self.outdate_follows();
        for change in changes {
            self.state.apply(change);
            if let Change::Run(run) = change
                && run.direction() != Direction::Forward
            {
                self.reindex_stopped_run(run, now);
            }
        }
        for index in &self.indexes {
            let rolling_back = index.waves.iter().flat_map(|wave| &wave.rolling_back);
            self.wake.to_refresh.extend(index.cluster_names(rolling_back));
        }
    }

    /// Wakes every member of a run that has been aborted or rolled back, and indexes the run's upgrades again.
    fn reindex_stopped_run(&mut self, run: &Run, now: Timestamp) {
        let Some(index) = self.indexes.iter().find(|index| index.spec.name == run.rollout) else { return };
        self.wake.to_reconcile.extend(index.members.iter().map(|member| member.id.cluster.clone()));
        // Which members have to roll back depends on the version that the rollback names.
        let upgrades: Vec<_> = self.state.upgrades_of(&run.rollout).cloned().collect();
        for upgrade in upgrades {
            self.index_upgrade(&upgrade, SoakStart::Zero, now);
        }
    }

    /// Records an upgrade's new state, unless a later revision is already known.
    pub fn record_upgrade(&mut self, upgrade: Arc<Upgrade>, now: Timestamp) {
        let order = |upgrade: &Upgrade| (upgrade.run, upgrade.revision);
        if self.state.upgrades.get(&upgrade.id).is_none_or(|known| order(known) < order(&upgrade)) {
            self.index_upgrade(&upgrade, SoakStart::Zero, now);
            self.state.upgrades.insert(upgrade.id.clone(), upgrade);
        }
    }

    /// Updates every index, and the slots, for one upgrade. Call this before `self.state` gets the new upgrade.
    pub(super) fn index_upgrade(&mut self, upgrade: &Upgrade, soak_start: SoakStart, now: Timestamp) {
        self.index_unlisted_skip(upgrade);
        self.index_writer(upgrade);
        self.outdate_cluster_order(upgrade);
        if upgrade.in_flight().is_none() {
            self.unreachable_since.remove(&upgrade.id);
        }
        if upgrade.orphan.is_some() && self.state.is_new() {
            self.pause_fleet_for_orphan(upgrade, now);
        }
        let keeps_reservation = self.index_in_run(upgrade, soak_start, now);
        self.update_slots(upgrade, keeps_reservation);
    }

    /// A new store that finds another store's unfinished work has probably lost that store's pauses and failures.
    fn pause_fleet_for_orphan(&mut self, upgrade: &Upgrade, now: Timestamp) {
        let note = OrphanPause::pause_note(&upgrade.id.cluster, now);
        let message = format!("all rollouts, {note}");
        let event = Event { by: Some(note.by.clone()), message, ..Event::new(now, "Pause", None) };
        self.state.trust = OrphanPause::Paused(note);
        self.unsaved_changes.push(Change::Trust(self.state.trust.clone()));
        self.unsaved_changes.push(Change::Event(event));
    }

    /// Updates the index of the upgrade's run. Returns whether the upgrade stays in the queue that it was in.
    fn index_in_run(&mut self, upgrade: &Upgrade, soak_start: SoakStart, now: Timestamp) -> bool {
        let id = &upgrade.id;
        let Some(index) = self.indexes.iter_mut().find(|index| index.spec.name == id.rollout) else { return false };
        let run = &self.state.runs[&id.rollout];
        let mut queue_key = None;
        let mut stays_in_queue = false;
        if let Some(&position) = index.positions.get(id)
            && upgrade.is_ready()
        {
            queue_key = Some(QueueKey::new(upgrade, index, position, &self.slots));
            stays_in_queue = index.queue_keys.get(&position) == queue_key.as_ref();
        }
        let soaked = match soak_start {
            SoakStart::Zero => Duration::ZERO,
            SoakStart::Checkpoint => soak_checkpoint(index, run, upgrade).unwrap_or_default(),
        };

        let unprobed_before = index.unprobed.len();
        index.record(upgrade, run, queue_key, soaked, now);
        // Only the clusters can tell a new store about earlier upgrades, or show that a new member shares its target
        // with another member. So in those cases the initial sync lasts for as long as clusters keep reporting.
        if index.unprobed.len() < unprobed_before && (self.state.is_new() || self.has_new_members) {
            self.extend_initial_sync(now);
        }
        stays_in_queue
    }

    fn update_slots(&mut self, upgrade: &Upgrade, keeps_reservation: bool) {
        let id = &upgrade.id;
        match upgrade.active_attempt().map(|active| active.slot) {
            Some(SlotState::AllSlots) => self.slots.occupy(id, self.slot_pools(upgrade)),
            // The attempt has been allowed to resume, and is about to report that it has resumed.
            Some(SlotState::WaveSlotOnly | SlotState::Deferred) if self.slots.is_reserved(id) => {}
            Some(SlotState::WaveSlotOnly) => {
                self.slots.occupy(id, vec![SlotPool::WaveSlotOnly(id.rollout.clone(), self.current_wave_of(upgrade))])
            }
            // Other rollouts need not wait in this cluster for a check of this rollout.
            None if keeps_reservation && upgrade.waits_for(Reason::CheckRunning) => self.slots.release_cluster_slot(id),
            None if keeps_reservation => {}
            Some(SlotState::Deferred) | None => self.slots.release(id),
        }
    }
}

/// The stored soak time of the upgrade's wave, unless the upgrade was in another wave or is at another hop.
fn soak_checkpoint(index: &RunIndex, run: &Run, upgrade: &Upgrade) -> Option<Duration> {
    let wave = run.waves.get(index.wave_of(*index.positions.get(&upgrade.id)?))?;
    let via = &index.spec.via;
    let is_same_soak = wave.name == upgrade.wave && wave.hop_index(via) == upgrade.path.hop_index(via);
    is_same_soak.then_some(wave.soaked)
}
