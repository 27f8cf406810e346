//! What the fleet file in force asks of each cluster.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use crate::{
    config::fleet::{Cluster, Fleet, Rollout},
    domain::{
        run::Run,
        spec::fleet::UpgradeSpec,
        types::names::{ClusterName, RolloutName},
    },
};

#[derive(Debug, Default)]
pub struct Assignment {
    /// `None` once the file no longer lists the cluster.
    pub cluster: Option<Arc<Cluster>>,
    pub entries: Arc<[UpgradeSpec]>,
    /// The rollouts of the entries.
    pub rollouts: Vec<Arc<Rollout>>,
}

impl Assignment {
    pub fn for_all_clusters(fleet: &Fleet, runs: &BTreeMap<RolloutName, Run>) -> HashMap<ClusterName, Arc<Self>> {
        let mut parts: HashMap<_, _> =
            fleet.clusters.iter().map(|cluster| (&cluster.name, (cluster, Vec::new(), Vec::new()))).collect();
        for entry in fleet.spec.upgrade_specs(runs) {
            if let Some(((_, entries, rollouts), rollout)) =
                parts.get_mut(&entry.id.cluster).zip(fleet.rollout(&entry.id.rollout))
            {
                rollouts.push(rollout.clone());
                entries.push(entry);
            }
        }
        let orders = parts.into_values().map(|(cluster, entries, rollouts)| {
            (cluster.name.clone(), Arc::new(Self { cluster: Some(cluster.clone()), entries: entries.into(), rollouts }))
        });
        orders.collect()
    }
}
