//! One cluster's share of the state. Every method that changes state returns the changes that have to be stored.
//!
//! [`ClusterReconciler::reconcile`], in `apply_probe`, acts on a probe of the cluster.

mod apply_probe;
mod apply_spec;
mod decide;
mod identity;
mod observed_time;
mod orphan;
pub mod preflight_result;
mod probe_timing;
mod start;
mod steer;
pub mod target_status;
#[cfg(test)]
mod tests;
mod unlisted;
mod upgraded_health;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use jiff::Timestamp;

use self::observed_time::ObservedTime;
pub use self::{
    apply_probe::{NextAttempt, ReconcileInput, ReconcileOutput, StartDecision},
    decide::{DecisionContext, NextAction, decide},
    probe_timing::ProbeTiming,
};
use super::{
    events::{
        change::{Change, cluster_changes, next_revision},
        state::{ClusterState, State},
    },
    spec::fleet::UpgradeSpec,
    types::names::{ClusterName, UpgradeId},
    upgrade::{Upgrade, UpgradeEvent},
};

/// Up to this many targets of a cluster are all read by each of its probes.
const MAX_TARGETS_READ_TOGETHER: usize = 8;

/// Keeps one cluster's upgrades in line with the fleet file and with the results of probes.
#[derive(Debug)]
pub struct ClusterReconciler {
    cluster: Arc<ClusterState>,
    /// Whether the store has a row for `cluster`.
    is_stored: bool,
    upgrades: BTreeMap<UpgradeId, Arc<Upgrade>>,
    /// The upgrades that have an attempt in flight, in order.
    in_flight_ids: Vec<UpgradeId>,
    /// The upgrades that the fleet file asks for in this cluster. `None` until a fleet file is in force.
    requested: Option<Arc<[UpgradeSpec]>>,
    /// The requested upgrades, with each selector placeholder replaced by one spec for each match.
    specs: Arc<[UpgradeSpec]>,
    /// Boxed, because a map has room for several values, and most clusters have one.
    observed_times: HashMap<UpgradeId, Box<ObservedTime>>,
    /// This upgrade is considered last, so that an attempt which keeps being withdrawn does not block the others.
    last_started: Option<UpgradeId>,
}

impl ClusterReconciler {
    pub fn new(name: ClusterName, mut stored: State) -> Self {
        let cluster = stored.clusters.remove(&name);
        let in_flight = stored.upgrades.values().filter(|upgrade| upgrade.in_flight().is_some());
        Self {
            is_stored: cluster.is_some(),
            cluster: cluster.unwrap_or_else(|| ClusterState::new(name).into()),
            in_flight_ids: in_flight.map(|upgrade| upgrade.id.clone()).collect(),
            upgrades: stored.upgrades,
            requested: None,
            specs: Arc::default(),
            observed_times: HashMap::new(),
            last_started: None,
        }
    }

    pub fn cluster(&self) -> &ClusterState {
        &self.cluster
    }

    pub fn specs(&self) -> &Arc<[UpgradeSpec]> {
        &self.specs
    }

    pub fn get(&self, id: &UpgradeId) -> Option<&Arc<Upgrade>> {
        self.upgrades.get(id)
    }

    /// The upgrade of each spec.
    pub fn listed(&self) -> impl Iterator<Item = &Arc<Upgrade>> {
        self.specs.iter().filter_map(|spec| self.get(&spec.id))
    }

    /// The specs and the upgrades of a probe that covers `only` these upgrades, or else all.
    pub fn covered_by(&self, only: Option<&BTreeSet<UpgradeId>>) -> (Vec<UpgradeSpec>, Vec<Arc<Upgrade>>) {
        let specs = self.specs.iter().filter(|spec| only.is_none_or(|ids| ids.contains(&spec.id)));
        specs.filter_map(|spec| Some((spec.clone(), self.get(&spec.id)?.clone()))).unzip()
    }

    pub fn in_flight(&self) -> impl Iterator<Item = &Arc<Upgrade>> {
        self.in_flight_ids.iter().filter_map(|id| self.get(id))
    }

    /// Whether a probe that is needed for some targets leaves the others out.
    pub fn has_many_targets(&self) -> bool {
        self.specs.len() > MAX_TARGETS_READ_TOGETHER
    }

    /// Inserts an upgrade that has been stored, or is about to be.
    pub fn insert_stored(&mut self, upgrade: Arc<Upgrade>) {
        match (self.in_flight_ids.binary_search(&upgrade.id), upgrade.in_flight()) {
            (Err(index), Some(_)) => self.in_flight_ids.insert(index, upgrade.id.clone()),
            (Ok(index), None) => {
                self.in_flight_ids.remove(index);
                // Most clusters of a large fleet have no attempt, so spare capacity would add up.
                self.in_flight_ids.shrink_to_fit();
            }
            (Ok(_), Some(_)) | (Err(_), None) => {}
        }
        self.upgrades.insert(upgrade.id.clone(), upgrade);
    }

    /// Applies an event to an upgrade. If the event ends an attempt, the target joins any newer run that was waiting
    /// for that end.
    pub fn transition(&mut self, id: &UpgradeId, event: UpgradeEvent, now: Timestamp) -> Vec<Change> {
        let mut changes = self.edit(id, now, |upgrade| upgrade.transition(event, now));
        if self.get(id).is_some_and(|upgrade| upgrade.in_flight().is_none()) {
            changes.extend(match self.specs.iter().find(|spec| spec.id == *id).cloned() {
                Some(spec) => self.sync_upgrade(&spec, now),
                None => self.sync_upgrades(now),
            });
        }
        changes
    }

    pub fn edit_cluster(&mut self, now: Timestamp, edit: impl FnOnce(&mut ClusterState)) -> Vec<Change> {
        let mut after = self.cluster.clone();
        edit(Arc::make_mut(&mut after));
        let changes = cluster_changes(self.is_stored.then_some(&self.cluster), &after, now);
        // An unchanged record stays shared with the store's copy.
        if !changes.is_empty() {
            self.cluster = after;
            self.is_stored = true;
        }
        changes
    }

    fn edit(&mut self, id: &UpgradeId, now: Timestamp, edit: impl FnOnce(&mut Upgrade)) -> Vec<Change> {
        let Some(before) = self.upgrades.get(id) else { return Vec::new() };
        let mut after = Upgrade::clone(before);
        edit(&mut after);
        if after.on_version().is_none() && !after.is_stuck() {
            self.observed_times.remove(id);
        }
        self.replace(after, now)
    }

    /// Replaces an upgrade with its new value, and returns the changes to store.
    fn replace(&mut self, after: Upgrade, now: Timestamp) -> Vec<Change> {
        let Some(before) = self.upgrades.get(&after.id) else { return Vec::new() };
        let Some((after, changes)) = next_revision(before, after, now) else { return Vec::new() };
        self.insert_stored(after);
        changes
    }
}
