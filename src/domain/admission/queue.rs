//! The queues of upgrades that are ready to start, and the order in which they get slots.

use std::{collections::HashSet, time::Duration};

use jiff::Timestamp;

use super::{
    AdmissionState,
    apply_changes::SoakStart,
    run_index::{MemberSet, RunIndex},
    slots::{SlotPool, Slots},
};
use crate::domain::{
    schedule::{Operation, check_schedule},
    spec::rollout::RolloutSpec,
    types::{
        names::{ClusterName, UpgradeId},
        version::Stream,
        wait::Reason,
    },
    upgrade::Upgrade,
};

/// A reservation lasts for as long as its cluster's preflight takes. This often, admission checks that the upgrade can
/// still use its reservation.
const RESERVATION_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Identifies a queue within a wave. Schedules and limits treat all members of a queue alike, so one check serves them
/// all.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    operation: Operation,
    is_retry: bool,
    /// An index into [`RolloutSpec::schedules`].
    schedule: usize,
    pub hop: usize,
    /// An index into [`RolloutSpec::variants`].
    pub variant: usize,
    stream: Stream,
    /// The limits that the members have to wait for.
    limits: Vec<SlotPool>,
}

/// The members of a wave that are ready to start and have the same [`QueueKey`].
#[derive(Debug, Default)]
pub struct StartQueue {
    members: MemberSet,
    cached_schedule: Option<CachedSchedule>,
}

/// Whether the schedule allows starts, and the period for which that result is valid.
#[derive(Clone, Copy, Debug)]
struct CachedSchedule {
    is_open: bool,
    valid_from: Timestamp,
    valid_until: Option<Timestamp>,
}

impl QueueKey {
    pub fn new(upgrade: &Upgrade, index: &RunIndex, position: usize, slots: &Slots) -> Self {
        let mut limits = slots.limit_pools(&upgrade.id, upgrade.stream(), None);
        limits.retain(|pool| !slots.is_exempt(&upgrade.id, pool));
        Self {
            operation: upgrade.operation(),
            is_retry: upgrade.retry().is_some(),
            schedule: index.members[position].schedule,
            hop: upgrade.path.hop_index(&index.spec.via),
            variant: index.members[position].variant,
            stream: upgrade.stream(),
            limits,
        }
    }

    pub fn is_upgrade(&self) -> bool {
        self.operation == Operation::Upgrade
    }
}

impl StartQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    fn is_schedule_open(&mut self, key: &QueueKey, spec: &RolloutSpec, now: Timestamp) -> bool {
        if let Some(cached) = self.cached_schedule
            && cached.valid_from <= now
            && cached.valid_until.is_none_or(|until| now < until)
        {
            return cached.is_open;
        }
        let status = check_schedule(spec, &spec.schedules[key.schedule], key.operation, key.stream, None, now);
        let is_open = status.waits.is_empty();
        self.cached_schedule = Some(CachedSchedule { is_open, valid_from: now, valid_until: status.changes_at });
        is_open
    }
}

impl RunIndex {
    /// Moves a member to the queue `key`. With `None`, the member leaves its queue.
    pub(super) fn set_queue(&mut self, position: usize, key: Option<QueueKey>) {
        let wave = self.wave_of(position);
        let queues = &mut self.waves[wave].queues;
        if let Some(old_key) = self.queue_keys.remove(&position)
            && let Some(queue) = queues.get_mut(&old_key)
        {
            queue.members.remove(&position);
        }
        if let Some(key) = key {
            // A member that waits for an earlier rollout stays out, so that no search for a start has to pass over it.
            if key.operation != Operation::Upgrade || !self.order.gates.contains_key(&self.members[position].id.cluster)
            {
                queues.entry(key.clone()).or_default().members.insert(position);
            }
            self.queue_keys.insert(position, key);
        }
    }

    /// The queues of a wave that have members, and that neither a gate nor the schedule blocks.
    fn open_queues(&mut self, wave: usize, now: Timestamp) -> Vec<QueueKey> {
        let wave = &mut self.waves[wave];
        let mut open = Vec::new();
        let mut queues = std::mem::take(&mut wave.queues);
        for (key, queue) in queues.iter_mut().filter(|(_, queue)| !queue.is_empty()) {
            let has_gate = match key.operation {
                Operation::Upgrade => !wave.gates.is_empty() || wave.hop_gate(key.hop, key.variant).is_some(),
                Operation::ManualRollback => wave.rollback_gate.is_some(),
                Operation::UrgentRollback => false,
            };
            if has_gate || (key.is_upgrade() && !wave.unread_retries.is_empty()) {
                queue.cached_schedule = None;
            } else if queue.is_schedule_open(key, &self.spec, now) {
                open.push(key.clone());
            }
        }
        wave.queues = queues;
        open
    }
}

impl AdmissionState {
    /// Reserves every free slot for the first member that can use the slot, and wakes that member's cluster.
    pub(super) fn reserve_slots(&mut self, now: Timestamp) {
        self.release_unusable_reservations(now);
        if self.is_initial_sync_ending(now) {
            self.initial_sync_deadline = None;
        }
        if self.initial_sync_deadline.is_some() || self.starts_blocked {
            return;
        }
        let mut awaited_clusters = self.reserve_for_parked_attempts(now);
        for rollout in 0..self.indexes.len() {
            if self.indexes[rollout].has_new_choice {
                continue;
            }
            for wave in 0..self.indexes[rollout].waves.len() {
                let queues = self.indexes[rollout].open_queues(wave, now);
                while let Some(id) = self.next_to_start(&self.indexes[rollout], wave, &queues, &mut awaited_clusters) {
                    self.slots.reserve(&id, self.slot_pools(&self.state.upgrades[&id]), now);
                    self.wake.reserved.insert(id);
                }
            }
        }
    }

    /// An attempt that was paused gets its slots back before any upgrade starts, even if it only has to watch its
    /// target from here on. Returns the clusters in which such an attempt has to wait for a slot.
    fn reserve_for_parked_attempts(&mut self, now: Timestamp) -> HashSet<ClusterName> {
        let mut awaited_clusters = HashSet::new();
        for id in self.slots.parked() {
            let Some(upgrade) = self.state.upgrades.get(&id) else { continue };
            if upgrade.is_stuck() || self.pause_for(upgrade).is_some() {
                continue;
            }
            match self.resume_gate(upgrade, now) {
                None => self.slots.reserve(&id, self.slot_pools(upgrade), now),
                Some(gate) if gate.reason == Reason::ClusterBusy => {
                    awaited_clusters.insert(id.cluster);
                }
                Some(_) => {}
            }
        }
        awaited_clusters
    }

    fn release_unusable_reservations(&mut self, now: Timestamp) {
        for id in self.slots.reserved_before(now.checked_sub(RESERVATION_CHECK_INTERVAL).unwrap_or(now)) {
            if self.can_use_reservation(&id, now) {
                self.slots.renew_reservation(&id, now);
                continue;
            }
            self.slots.release(&id);
            if let Some(upgrade) = self.state.upgrades.get(&id).cloned() {
                self.index_upgrade(&upgrade, SoakStart::Zero, now);
            }
        }
    }

    fn can_use_reservation(&self, id: &UpgradeId, now: Timestamp) -> bool {
        let Some(upgrade) = self.state.upgrades.get(id).filter(|upgrade| upgrade.is_ready()) else { return false };
        let Some(index) = self.run_index(&id.rollout) else { return false };
        let Some(&position) = index.positions.get(id) else { return false };
        let schedule = index.schedule_of(position);
        let status = check_schedule(&index.spec, schedule, upgrade.operation(), upgrade.stream(), None, now);
        status.waits.is_empty() && !self.starts_blocked && self.start_gates(upgrade).is_empty()
    }

    /// The first member of these queues that can get all its slots. Rollbacks go first, then retries, which show whether
    /// the version still fails, and then the fleet file's order.
    fn next_to_start(
        &self,
        index: &RunIndex,
        wave: usize,
        queues: &[QueueKey],
        awaited_clusters: &mut HashSet<ClusterName>,
    ) -> Option<UpgradeId> {
        let is_real_wave = wave < index.spec.waves.len();
        let wave_pool = SlotPool::Wave(index.spec.name.clone(), is_real_wave.then_some(wave));
        let has_free_slots = |key: &&QueueKey| {
            key.limits.iter().chain([&wave_pool]).all(|pool| !self.slots.is_full(pool, None, key.operation))
        };
        let first_in_queue = |key: &QueueKey| {
            let position = self.first_with_cluster_slot(index, index.waves[wave].queues.get(key)?, awaited_clusters)?;
            Some((key.is_upgrade(), !key.is_retry, position))
        };
        let (.., position) = queues.iter().filter(has_free_slots).filter_map(first_in_queue).min()?;
        Some(index.members[position].id.clone())
    }

    /// The first member of the queue that has no gate of its own, and whose cluster has a slot for it.
    ///
    /// `awaited_clusters` collects the clusters in which a member lacks only that slot. Later rollouts leave such a
    /// cluster alone, or a rollout that moves several targets at a time would never let it empty.
    fn first_with_cluster_slot(
        &self,
        index: &RunIndex,
        queue: &StartQueue,
        awaited_clusters: &mut HashSet<ClusterName>,
    ) -> Option<usize> {
        let mut positions = queue.members.range(..);
        while let Some(&position) = positions.next() {
            let id = &index.members[position].id;
            let has_no_gate = || self.member_gate(index, &self.state.upgrades[id]).is_none();
            let pool = SlotPool::Cluster(id.cluster.clone(), index.spec.max_concurrent_per_cluster);
            if self.slots.has_cluster_slot(id) {
                continue;
            }
            if !awaited_clusters.contains(&id.cluster) && !self.slots.is_full(&pool, None, Operation::Upgrade) {
                if has_no_gate() {
                    return Some(position);
                }
                continue;
            }
            if self.slots.are_clusters_shared() && has_no_gate() {
                awaited_clusters.insert(id.cluster.clone());
            }
            // A cluster's members are next to each other, and there may be thousands.
            if index.spec.has_target_selector {
                let in_cluster = index.members[position..].partition_point(|member| member.id.cluster == id.cluster);
                positions = queue.members.range(position + in_cluster..);
            }
        }
        None
    }

    /// The next time at which the schedule changes for a queue that the schedule blocks.
    pub(super) fn next_queue_opening(&self) -> Option<Timestamp> {
        let queues = self.indexes.iter().flat_map(|index| &index.waves).flat_map(|wave| wave.queues.values());
        let schedules = queues.filter(|queue| !queue.members.is_empty()).filter_map(|queue| queue.cached_schedule);
        schedules.filter(|cached| !cached.is_open).filter_map(|cached| cached.valid_until).min()
    }
}
