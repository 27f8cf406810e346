//! The fleet file, checked and with its discoveries made.

use std::sync::Arc;

use super::{file::notifications::Receiver, job::render_driver, stamp::FleetStamp};
use crate::{
    checks::CheckSpec,
    domain::{
        agenda::Agenda,
        names::{ClusterName, Labels, RolloutName, UpgradeId},
        rollout::{Member, Rules},
        template::Values,
        version::Version,
    },
    drivers::DriverSpec,
    k8s::kubeconfig::Endpoint,
};

#[derive(Debug, PartialEq)]
pub struct Fleet {
    pub clusters: Vec<Arc<Cluster>>,
    pub rollouts: Vec<Arc<Rollout>>,
    pub receivers: Vec<Receiver>,
    pub agenda: Arc<Agenda>,
    /// The files as they were just before they were read.
    pub stamp: FleetStamp,
    /// Whether reading the same files again may find other clusters.
    pub discovers: bool,
    /// What is legal, and probably not meant.
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Cluster {
    pub name: ClusterName,
    pub endpoint: Endpoint,
    pub labels: Labels,
}

#[derive(Debug, PartialEq)]
pub struct Rollout {
    pub rules: Arc<Rules>,
    pub driver: DriverSpec,
    pub checks: Vec<CheckSpec>,
    pub members: Arc<[Member]>,
}

impl Cluster {
    pub fn values<'a>(&'a self, from: Option<&'a Version>, to: &'a Version) -> Values<'a> {
        Values { cluster: &self.name, labels: &self.labels, from, to }
    }
}

impl Fleet {
    pub fn rollout(&self, name: &RolloutName) -> Option<&Arc<Rollout>> {
        self.rollouts.iter().find(|rollout| rollout.rules.name == *name)
    }
}

/// The upgrade that a rollout asks for in `cluster`. If a label is missing, its target keeps the template.
pub fn upgrade_id(rules: &Rules, driver: &DriverSpec, cluster: &Cluster) -> UpgradeId {
    let rendered = render_driver(driver, cluster.values(None, &rules.version));
    let target = rendered.as_ref().unwrap_or(driver).driver().target().id();
    UpgradeId { rollout: rules.name.clone(), cluster: cluster.name.clone(), target }
}
