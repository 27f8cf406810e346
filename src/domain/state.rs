//! The present as the store has it. Readers keep a copy current by applying each committed change.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    change::Change,
    health::Condition,
    names::{ClusterName, Labels, RolloutName, UpgradeId},
    run::Run,
    upgrade::Upgrade,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterState {
    pub name: ClusterName,
    /// In the fleet file, or gone from it with an attempt still in flight.
    pub listed: bool,
    pub labels: Labels,
    /// `None` until the first probe.
    pub reachable: Option<bool>,
    /// Why it is unreachable.
    pub message: String,
    pub kubernetes_version: Option<String>,
    pub components: BTreeMap<String, Vec<Condition>>,
}

impl ClusterState {
    pub fn new(name: ClusterName) -> Self {
        Self {
            name,
            listed: true,
            labels: Labels::new(),
            reachable: None,
            message: String::new(),
            kubernetes_version: None,
            components: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// The latest run of each rollout.
    pub runs: BTreeMap<RolloutName, Run>,
    pub clusters: BTreeMap<ClusterName, Arc<ClusterState>>,
    /// The latest upgrade of each target.
    pub upgrades: BTreeMap<UpgradeId, Arc<Upgrade>>,
}

impl State {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Run(run) => drop(self.runs.insert(run.rollout.clone(), run.clone())),
            Change::Cluster(cluster) => drop(self.clusters.insert(cluster.name.clone(), cluster.clone())),
            Change::Upgrade(upgrade) => drop(self.upgrades.insert(upgrade.id.clone(), upgrade.clone())),
            Change::Withdraw(_) | Change::Version(_) | Change::Count(_) | Change::Event(_) => {}
        }
    }

    pub fn upgrades_of<'a>(&'a self, rollout: &'a RolloutName) -> impl Iterator<Item = &'a Arc<Upgrade>> {
        let first = UpgradeId { rollout: rollout.clone(), cluster: "".into(), target: "".into() };
        self.upgrades.range(first..).take_while(move |(id, _)| id.rollout == *rollout).map(|(_, upgrade)| upgrade)
    }
}
