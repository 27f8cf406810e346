//! What the fleet file in force asks of each cluster.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use jiff::Timestamp;

use crate::{
    config::fleet::{Cluster, Fleet, Rollout},
    domain::{
        docket::Entry,
        names::{ClusterName, RolloutName, UpgradeId},
        run::Run,
        schedule::{Timing, timing},
    },
};

#[derive(Debug, Default)]
pub struct Orders {
    /// `None` once the file no longer lists the cluster.
    pub cluster: Option<Arc<Cluster>>,
    pub tasks: Vec<Task>,
}

#[derive(Clone, Debug)]
pub struct Task {
    pub entry: Entry,
    pub rollout: Arc<Rollout>,
    run_created_at: Timestamp,
}

impl Task {
    pub fn timing(&self, now: Timestamp) -> Timing {
        timing(&self.rollout.rules, self.run_created_at, now)
    }
}

impl Orders {
    pub fn of(fleet: &Fleet, runs: &BTreeMap<RolloutName, Run>) -> HashMap<ClusterName, Arc<Self>> {
        let orders = |cluster: &Arc<Cluster>| Self { cluster: Some(cluster.clone()), tasks: Vec::new() };
        let mut all: HashMap<_, _> = fleet.clusters.iter().map(|cluster| (&cluster.name, orders(cluster))).collect();
        for rollout in &fleet.rollouts {
            let Some(run) = runs.get(&rollout.rules.name) else { continue };
            for member in rollout.members.iter() {
                let Some(orders) = all.get_mut(&member.id.cluster) else { continue };
                let wave = rollout.rules.waves[member.wave].name.clone();
                let entry = Entry { id: member.id.clone(), run: run.number, wave, to: run.version.clone() };
                orders.tasks.push(Task { entry, rollout: rollout.clone(), run_created_at: run.created_at });
            }
        }
        all.into_iter().map(|(name, orders)| (name.clone(), Arc::new(orders))).collect()
    }

    pub fn task(&self, id: &UpgradeId) -> Option<&Task> {
        self.tasks.iter().find(|task| task.entry.id == *id)
    }
}
