//! Concurrency slots: an attempt needs one slot in its wave, one in its cluster, and one in each limit that covers it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use jiff::Timestamp;

use super::AdmissionState;
use crate::domain::{
    schedule::Operation,
    spec::fleet::FleetSpec,
    types::{
        names::{ClusterName, Labels, RolloutName, UpgradeId},
        version::Stream,
        wait::{Reason, Wait},
    },
    upgrade::Upgrade,
};

/// The message of an upgrade that lacks nothing but a slot.
pub(super) const WAITING_FOR_SLOT: &str = "the upgrade is ready, and waits its turn";

/// A set of slots with a fixed size.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SlotPool {
    /// A wave's `maxConcurrent`. An attempt of an earlier run, or in a cluster that has left the fleet file, has no
    /// wave, and counts against every wave.
    Wave(RolloutName, Option<usize>),
    /// A wave's attempts that have released their other slots.
    /// They count against the wave's slots for new upgrades, but not for rollbacks.
    WaveSlotOnly(RolloutName, Option<usize>),
    /// A cluster's attempts that have this `maxConcurrentPerCluster`. All attempts of a cluster count against the
    /// lowest value among them.
    Cluster(ClusterName, usize),
    /// An index into the fleet's limits, and the value of that limit's `per` label.
    Limit(usize, Option<String>),
}

/// The slots of one upgrade.
#[derive(Debug)]
struct SlotClaim {
    pools: Vec<SlotPool>,
    /// Set while the slots are only reserved, for an upgrade that has yet to start or to resume.
    reserved_at: Option<Timestamp>,
}

/// The size of each pool, and the upgrades that occupy or have reserved its slots.
#[derive(Debug, Default)]
pub struct Slots {
    fleet: Arc<FleetSpec>,
    sizes: HashMap<SlotPool, usize>,
    /// Each `maxConcurrentPerCluster` that an attempt may have.
    cluster_sizes: BTreeSet<usize>,
    used: HashMap<SlotPool, usize>,
    claims: HashMap<UpgradeId, SlotClaim>,
}

impl Slots {
    pub fn new(fleet: Arc<FleetSpec>) -> Self {
        let mut sizes = HashMap::new();
        for (limit_index, limit) in fleet.limits.iter().enumerate() {
            let mut cluster_counts = HashMap::<_, usize>::new();
            for labels in fleet.labels.values().filter(|labels| limit.scope.selector.matches(labels)) {
                let value = limit.per.as_ref().and_then(|key| labels.get(key));
                *cluster_counts.entry(value).or_default() += 1;
            }
            for (value, count) in cluster_counts {
                sizes.insert(SlotPool::Limit(limit_index, value.cloned()), limit.max_concurrent.resolve(count));
            }
        }
        let cluster_sizes =
            fleet.rollouts.iter().map(|rollout| rollout.spec.max_concurrent_per_cluster).chain([1]).collect();
        Self { fleet, sizes, cluster_sizes, ..Self::default() }
    }

    /// Whether some cluster may have several attempts in flight.
    pub fn are_clusters_shared(&self) -> bool {
        self.cluster_sizes.len() > 1
    }

    /// The attempts that have released every slot but their wave's, in order.
    pub fn parked(&self) -> BTreeSet<UpgradeId> {
        let is_parked = |claim: &SlotClaim| matches!(claim.pools[..], [SlotPool::WaveSlotOnly(..)]);
        self.claims.iter().filter(|(_, claim)| is_parked(claim)).map(|(id, _)| id.clone()).collect()
    }

    pub fn has_cluster_slot(&self, id: &UpgradeId) -> bool {
        self.claims.get(id).is_some_and(|claim| claim.pools.iter().any(|pool| matches!(pool, SlotPool::Cluster(..))))
    }

    pub fn resize(&mut self, pool: SlotPool, size: usize) {
        self.sizes.insert(pool, size);
    }

    /// The pools of the limits that cover an upgrade. `stored_labels` serve for a cluster that has left the fleet file.
    pub fn limit_pools(&self, id: &UpgradeId, stream: Stream, stored_labels: Option<&Labels>) -> Vec<SlotPool> {
        let Some(labels) = self.fleet.labels.get(&id.cluster).map(Arc::as_ref).or(stored_labels) else {
            return Vec::new();
        };
        let mut pools = Vec::new();
        for (limit_index, limit) in self.fleet.limits.iter().enumerate() {
            if limit.scope.may_cover(stream) && limit.scope.selects(&id.rollout, labels) {
                let value = limit.per.as_ref().and_then(|key| labels.get(key).cloned());
                pools.push(SlotPool::Limit(limit_index, value));
            }
        }
        pools
    }

    /// Whether the upgrade takes a slot of this pool even when the pool is full.
    pub fn is_exempt(&self, id: &UpgradeId, pool: &SlotPool) -> bool {
        let SlotPool::Limit(limit_index, _) = pool else { return false };
        self.fleet.limits[*limit_index].exempt.contains(&(id.rollout.clone(), id.cluster.clone()))
    }

    /// Gives an attempt in flight one slot of each pool, in place of the slots that the attempt had.
    pub fn occupy(&mut self, id: &UpgradeId, pools: Vec<SlotPool>) {
        self.claim(id, SlotClaim { pools, reserved_at: None });
    }

    /// Keeps one slot of each pool for an upgrade that may start or resume, in place of the slots that it had.
    pub fn reserve(&mut self, id: &UpgradeId, pools: Vec<SlotPool>, now: Timestamp) {
        self.claim(id, SlotClaim { pools, reserved_at: Some(now) });
    }

    fn claim(&mut self, id: &UpgradeId, claim: SlotClaim) {
        self.release(id);
        for pool in &claim.pools {
            *self.used.entry(pool.clone()).or_default() += 1;
        }
        self.claims.insert(id.clone(), claim);
    }

    pub fn release(&mut self, id: &UpgradeId) {
        let Some(claim) = self.claims.remove(id) else { return };
        for pool in claim.pools {
            self.used.entry(pool).and_modify(|used| *used -= 1);
        }
    }

    /// Frees the upgrade's slot in its cluster. The upgrade keeps its other slots.
    pub fn release_cluster_slot(&mut self, id: &UpgradeId) {
        let Some(claim) = self.claims.get(id) else { return };
        let pools = claim.pools.iter().filter(|pool| !matches!(pool, SlotPool::Cluster(..))).cloned().collect();
        self.claim(id, SlotClaim { pools, reserved_at: claim.reserved_at });
    }

    pub fn is_reserved(&self, id: &UpgradeId) -> bool {
        self.claims.get(id).is_some_and(|claim| claim.reserved_at.is_some())
    }

    pub fn renew_reservation(&mut self, id: &UpgradeId, now: Timestamp) {
        if let Some(claim) = self.claims.get_mut(id) {
            claim.reserved_at = Some(now);
        }
    }

    pub fn renew_all_reservations(&mut self, now: Timestamp) {
        for reserved_at in self.claims.values_mut().filter_map(|claim| claim.reserved_at.as_mut()) {
            *reserved_at = now;
        }
    }

    /// The upgrades whose reservation was made or last renewed at `time` or earlier.
    pub fn reserved_before(&self, time: Timestamp) -> Vec<UpgradeId> {
        let old = self.claims.iter().filter(|(_, claim)| claim.reserved_at.is_some_and(|at| at <= time));
        old.map(|(id, _)| id.clone()).collect()
    }

    fn size(&self, pool: &SlotPool) -> usize {
        self.sizes.get(pool).map_or(1, |size| (*size).max(1))
    }

    /// Whether the pool has no slot left for this operation. The slots of the upgrade `except` count as free.
    pub fn is_full(&self, pool: &SlotPool, except: Option<&UpgradeId>, operation: Operation) -> bool {
        let own_claim = except.and_then(|id| self.claims.get(id));
        let used_by_others = |pool: &SlotPool| {
            let has_own_slot = own_claim.is_some_and(|claim| claim.pools.contains(pool));
            self.used.get(pool).copied().unwrap_or(0) - usize::from(has_own_slot)
        };
        if let SlotPool::Cluster(cluster, own_size) = pool {
            let mut used = 0;
            let mut size = *own_size;
            for &other_size in &self.cluster_sizes {
                let count = used_by_others(&SlotPool::Cluster(cluster.clone(), other_size));
                used += count;
                if count > 0 {
                    size = size.min(other_size);
                }
            }
            return used >= size;
        }
        let mut used = used_by_others(pool);
        if let SlotPool::Wave(rollout, wave) = pool {
            if wave.is_some() {
                used += used_by_others(&SlotPool::Wave(rollout.clone(), None));
            }
            if operation == Operation::Upgrade {
                used += used_by_others(&SlotPool::WaveSlotOnly(rollout.clone(), *wave));
            }
            if operation == Operation::Upgrade && wave.is_some() {
                used += used_by_others(&SlotPool::WaveSlotOnly(rollout.clone(), None));
            }
        }
        used >= self.size(pool)
    }

    /// The gate for the first of `pools` that has no slot for the upgrade.
    fn wait_for_full_pool(&self, pools: &[SlotPool], id: &UpgradeId, operation: Operation) -> Option<Wait> {
        let pool = pools.iter().find(|pool| self.is_full(pool, Some(id), operation) && !self.is_exempt(id, pool))?;
        let which_limit = match pool {
            SlotPool::Cluster(..) => return Some(Wait::cluster_busy()),
            SlotPool::Wave(..) | SlotPool::WaveSlotOnly(..) => String::new(),
            SlotPool::Limit(limit_index, value) => match (&self.fleet.limits[*limit_index].per, value) {
                (Some(key), Some(value)) => format!(", the limit for {key}={value}"),
                (Some(key), None) => format!(", the limit for clusters with no label {key}"),
                (None, _) => ", a limit of the fleet".into(),
            },
        };
        let message = format!("{WAITING_FOR_SLOT} (maxConcurrent: {}{which_limit})", self.size(pool));
        Some(Wait::new(Reason::WaitingForSlot, message))
    }
}

impl AdmissionState {
    /// Whether slots are reserved for this upgrade.
    pub fn has_reservation(&self, id: &UpgradeId) -> bool {
        self.slots.is_reserved(id)
    }

    /// The upgrade's wave. `None` if the upgrade belongs to an earlier run, is not listed, or is in no wave.
    pub(super) fn current_wave_of(&self, upgrade: &Upgrade) -> Option<usize> {
        let (index, position) = self.find_member(&upgrade.id, upgrade.run)?;
        index.members[position].wave
    }

    /// The pools in which the upgrade needs a slot.
    pub(super) fn slot_pools(&self, upgrade: &Upgrade) -> Vec<SlotPool> {
        let id = &upgrade.id;
        let stored_labels = self.state.clusters.get(&id.cluster).map(|cluster| cluster.labels.as_ref());
        let spec = self.run_index(&id.rollout).map(|index| index.spec.as_ref());
        let mut pools = vec![
            SlotPool::Wave(id.rollout.clone(), self.current_wave_of(upgrade)),
            SlotPool::Cluster(id.cluster.clone(), upgrade.max_concurrent_in_cluster(spec)),
        ];
        pools.extend(self.slots.limit_pools(id, upgrade.stream(), stored_labels));
        pools
    }

    /// The gate of an upgrade that needs a slot in a pool that is full.
    pub(super) fn slot_gate(&self, upgrade: &Upgrade) -> Option<Wait> {
        self.slots.wait_for_full_pool(&self.slot_pools(upgrade), &upgrade.id, upgrade.operation())
    }
}
