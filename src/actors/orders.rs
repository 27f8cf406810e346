//! What the fleet file in force asks of each cluster.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use crate::{
    config::fleet::{Cluster, Fleet, Rollout},
    domain::{
        agenda::Entry,
        names::{ClusterName, RolloutName},
        run::Run,
    },
};

#[derive(Debug, Default)]
pub struct Orders {
    /// `None` once the file no longer lists the cluster.
    pub cluster: Option<Arc<Cluster>>,
    pub entries: Vec<Entry>,
    /// The rollouts of the entries.
    pub rollouts: Vec<Arc<Rollout>>,
}

impl Orders {
    pub fn of(fleet: &Fleet, runs: &BTreeMap<RolloutName, Run>) -> HashMap<ClusterName, Arc<Self>> {
        let orders = |cluster: &Arc<Cluster>| Self { cluster: Some(cluster.clone()), ..Self::default() };
        let mut all: HashMap<_, _> = fleet.clusters.iter().map(|cluster| (&cluster.name, orders(cluster))).collect();
        for entry in fleet.agenda.entries(runs) {
            if let Some((orders, rollout)) = all.get_mut(&entry.id.cluster).zip(fleet.rollout(&entry.id.rollout)) {
                orders.rollouts.push(rollout.clone());
                orders.entries.push(entry);
            }
        }
        all.into_iter().map(|(name, orders)| (name.clone(), Arc::new(orders))).collect()
    }
}
