//! Splits the loaded fleet file into one assignment for each cluster.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use crate::{
    config::fleet::{Cluster, Fleet, Rollout},
    domain::{
        run::Run,
        spec::{after::earlier_in_cluster, fleet::UpgradeSpec},
        types::names::{ClusterName, RolloutName},
    },
};

/// The part of the loaded fleet file that applies to one cluster.
#[derive(Debug, Default)]
pub struct Assignment {
    /// `None` once the fleet file no longer lists the cluster.
    pub cluster: Option<Arc<Cluster>>,
    pub specs: Arc<[UpgradeSpec]>,
    /// The rollout of each item of `specs`.
    pub rollouts: Vec<Arc<Rollout>>,
}

impl Assignment {
    pub fn spec_of(&self, rollout: &RolloutName) -> Option<&UpgradeSpec> {
        self.specs.iter().find(|spec| spec.id.rollout == *rollout)
    }

    /// The specs of the rollouts that `rollout` waits for within this cluster.
    pub fn earlier_specs(&self, rollout: &RolloutName) -> impl Iterator<Item = &UpgradeSpec> {
        let after_of =
            |name: &RolloutName| self.spec_of(name).map(|spec| spec.rollout.after.clone()).unwrap_or_default();
        earlier_in_cluster(rollout, after_of).into_iter().filter_map(|name| self.spec_of(&name))
    }

    pub fn for_all_clusters(fleet: &Fleet, runs: &BTreeMap<RolloutName, Run>) -> HashMap<ClusterName, Arc<Self>> {
        let mut by_cluster: HashMap<_, _> =
            fleet.clusters.iter().map(|cluster| (&cluster.name, (cluster, Vec::new(), Vec::new()))).collect();
        for spec in fleet.spec.upgrade_specs(runs) {
            if let Some((_, specs, rollouts)) = by_cluster.get_mut(&spec.id.cluster)
                && let Some(rollout) = fleet.rollout(&spec.id.rollout)
            {
                rollouts.push(rollout.clone());
                specs.push(spec);
            }
        }
        let assignments = by_cluster.into_values().map(|(cluster, specs, rollouts)| {
            (cluster.name.clone(), Arc::new(Self { cluster: Some(cluster.clone()), specs: specs.into(), rollouts }))
        });
        assignments.collect()
    }
}
