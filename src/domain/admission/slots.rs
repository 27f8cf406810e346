//! Who holds which slot: in a wave, in a cluster and under the fleet's limits.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;

use crate::domain::{
    schedule::Operation,
    spec::fleet::FleetSpec,
    types::{
        names::{ClusterName, Labels, RolloutName, UpgradeId},
        version::Stream,
        wait::{Reason, Wait},
    },
};

/// Something of which there are only so many.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Seat {
    /// With no wave, it is held by an earlier run or by a cluster that has left, and counts against every wave.
    Wave(RolloutName, Option<usize>),
    /// The same for a parked attempt. It keeps new upgrades out, and no rollback.
    Parked(RolloutName, Option<usize>),
    Cluster(ClusterName),
    /// An index into the limits, and the value of its label.
    Limit(usize, Option<String>),
}

#[derive(Debug)]
struct Claim {
    seats: Vec<Seat>,
    /// Set while the seats are only kept for an upgrade that has been called.
    called_at: Option<Timestamp>,
}

#[derive(Debug, Default)]
pub struct Slots {
    agenda: Arc<FleetSpec>,
    sizes: HashMap<Seat, usize>,
    used: HashMap<Seat, usize>,
    claims: HashMap<UpgradeId, Claim>,
}

impl Slots {
    pub fn new(agenda: Arc<FleetSpec>) -> Self {
        let mut sizes = HashMap::new();
        for (index, limit) in agenda.limits.iter().enumerate() {
            let mut groups = HashMap::<_, usize>::new();
            for labels in agenda.labels.values().filter(|labels| limit.scope.selector.matches(labels)) {
                *groups.entry(limit.per.as_ref().and_then(|key| labels.get(key))).or_default() += 1;
            }
            sizes.extend(
                groups
                    .into_iter()
                    .map(|(value, total)| (Seat::Limit(index, value.cloned()), limit.max_concurrent.resolve(total))),
            );
        }
        Self { agenda, sizes, ..Self::default() }
    }

    pub fn resize(&mut self, seat: Seat, size: usize) {
        self.sizes.insert(seat, size);
    }

    /// `stored` are the labels of a cluster that the file no longer has.
    pub fn limits(&self, id: &UpgradeId, stream: Stream, stored: Option<&Labels>) -> Vec<Seat> {
        let Some(labels) = self.agenda.labels.get(&id.cluster).or(stored) else { return Vec::new() };
        let limits = self.agenda.limits.iter().enumerate();
        let binding =
            limits.filter(|(_, limit)| limit.scope.may_cover(stream) && limit.scope.selects(&id.rollout, labels));
        binding
            .map(|(index, limit)| Seat::Limit(index, limit.per.as_ref().and_then(|key| labels.get(key).cloned())))
            .collect()
    }

    /// Whether the upgrade takes this seat without waiting for it.
    pub fn is_exempt(&self, id: &UpgradeId, seat: &Seat) -> bool {
        let Seat::Limit(index, _) = seat else { return false };
        self.agenda.limits[*index].exempt.contains(&(id.rollout.clone(), id.cluster.clone()))
    }

    pub fn release(&mut self, id: &UpgradeId) {
        for seat in self.claims.remove(id).into_iter().flat_map(|claim| claim.seats) {
            self.used.entry(seat).and_modify(|used| *used -= 1);
        }
    }

    pub fn claim(&mut self, id: &UpgradeId, seats: Vec<Seat>, called_at: Option<Timestamp>) {
        self.release(id);
        seats.iter().for_each(|seat| *self.used.entry(seat.clone()).or_default() += 1);
        self.claims.insert(id.clone(), Claim { seats, called_at });
    }

    /// Keeps the upgrade's other seats.
    pub fn give_up_cluster(&mut self, id: &UpgradeId) {
        let Some(Claim { seats, called_at }) = self.claims.get(id) else { return };
        let others = seats.iter().filter(|seat| !matches!(seat, Seat::Cluster(_))).cloned().collect();
        self.claim(id, others, *called_at);
    }

    pub fn is_called(&self, id: &UpgradeId) -> bool {
        self.claims.get(id).is_some_and(|claim| claim.called_at.is_some())
    }

    pub fn call_again(&mut self, now: Timestamp) {
        self.claims.values_mut().filter_map(|claim| claim.called_at.as_mut()).for_each(|at| *at = now);
    }

    /// The seats are kept for this upgrade for another while.
    pub fn keep_call(&mut self, id: &UpgradeId, now: Timestamp) {
        if let Some(claim) = self.claims.get_mut(id) {
            claim.called_at = Some(now);
        }
    }

    pub fn called_before(&self, time: Timestamp) -> Vec<UpgradeId> {
        let late = self.claims.iter().filter(|(_, claim)| claim.called_at.is_some_and(|at| at <= time));
        late.map(|(id, _)| id.clone()).collect()
    }

    fn size(&self, seat: &Seat) -> usize {
        self.sizes.get(seat).map_or(1, |size| (*size).max(1))
    }

    /// What `own` holds does not count.
    pub fn is_full(&self, seat: &Seat, own: Option<&UpgradeId>, errand: Operation) -> bool {
        let own = own.and_then(|id| self.claims.get(id));
        let used = |seat: &Seat| {
            self.used.get(seat).copied().unwrap_or(0) - usize::from(own.is_some_and(|it| it.seats.contains(seat)))
        };
        let mut taken = used(seat);
        if let Seat::Wave(rollout, wave) = seat {
            if wave.is_some() {
                taken += used(&Seat::Wave(rollout.clone(), None));
            }
            if errand == Operation::Upgrade {
                taken += used(&Seat::Parked(rollout.clone(), *wave));
            }
            if errand == Operation::Upgrade && wave.is_some() {
                taken += used(&Seat::Parked(rollout.clone(), None));
            }
        }
        taken >= self.size(seat)
    }

    pub fn obstacle(&self, seats: &[Seat], own: &UpgradeId, errand: Operation) -> Option<Wait> {
        let seat = seats.iter().find(|seat| self.is_full(seat, Some(own), errand) && !self.is_exempt(own, seat))?;
        let cause = match seat {
            Seat::Cluster(_) => {
                return Some(Wait::new(Reason::ClusterBusy, "another target is moving in this cluster"));
            }
            Seat::Wave(..) | Seat::Parked(..) => String::new(),
            Seat::Limit(index, value) => match (&self.agenda.limits[*index].per, value) {
                (Some(key), Some(value)) => format!(", the limit for {key}={value}"),
                (Some(key), None) => format!(", the limit for clusters with no label {key}"),
                (None, _) => ", a limit of the fleet".into(),
            },
        };
        Some(Wait::new(
            Reason::WaitingForSlot,
            format!("it is ready, and waits its turn (maxConcurrent: {}{cause})", self.size(seat)),
        ))
    }
}
