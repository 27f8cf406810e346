//! The fleet file, checked and with its discoveries made.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use super::{file::notifications::Receiver, job::render_driver, known::DiscoveryCache, path::FleetStamp};
use crate::{
    checks::CheckSpec,
    config::waiver::Waiver,
    discovery::hub::HubQuery,
    domain::{
        spec::{
            config_revision::ConfigRevision,
            edit::FleetSpecSummary,
            fleet::FleetSpec,
            rollout::{Member, RolloutSpec},
        },
        types::{
            cluster_identity::IdentityHistory,
            names::{ClusterName, Labels, RolloutName, UpgradeId},
            selector::Selector,
            template::TemplateValues,
            version::Version,
            wait::{Reason, Wait},
        },
    },
    drivers::DriverSpec,
    k8s::connect::kubeconfig::Endpoint,
};

#[derive(Debug, PartialEq)]
pub struct Fleet {
    pub clusters: Vec<Arc<Cluster>>,
    pub rollouts: Vec<Arc<Rollout>>,
    pub receivers: Vec<Receiver>,
    pub spec: Arc<FleetSpec>,
    /// The files as they were just before they were read.
    pub stamp: FleetStamp,
    /// See [`super::path::FleetPath::nested_files`].
    pub nested_files: Vec<PathBuf>,
    pub revision: ConfigRevision,
    pub summary: Arc<FleetSpecSummary>,
    pub discovery_cache: Arc<DiscoveryCache>,
    /// Whether reading the same files again may find other clusters.
    pub has_discovery: bool,
    /// What hubs have to be asked for more clusters.
    pub hub_queries: Vec<HubQuery>,
    /// What is legal, and probably not meant.
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Cluster {
    pub name: ClusterName,
    pub endpoint: Endpoint,
    pub labels: Labels,
    /// A cluster that was never seen may take its place.
    pub is_ephemeral: bool,
    /// Why no upgrade starts in it: its hub has not confirmed that it is still there, with these labels.
    pub hold: Option<Box<Wait>>,
}

#[derive(Debug, PartialEq)]
pub struct Rollout {
    pub spec: Arc<RolloutSpec>,
    pub default_method: UpgradeMethod,
    pub overrides: Vec<(Selector, UpgradeMethod)>,
    pub waivers: Vec<Waiver>,
    pub members: Arc<[Member]>,
}

/// How some of a rollout's clusters are moved.
#[derive(Debug, PartialEq)]
pub struct UpgradeMethod {
    pub spec: Arc<RolloutSpec>,
    pub driver: DriverSpec,
    pub checks: Vec<CheckSpec>,
    /// The clusters that the driver names as `management`.
    pub management_clusters: BTreeMap<String, Endpoint>,
}

impl Rollout {
    pub fn method(&self, cluster: &Cluster) -> &UpgradeMethod {
        let chosen = self.overrides.iter().find(|(selector, _)| selector.matches(&cluster.labels));
        chosen.map_or(&self.default_method, |(_, method)| method)
    }
}

impl UpgradeMethod {
    /// The management cluster of a driver whose templates are filled in, if it has one.
    pub fn management_cluster(&self, driver: &DriverSpec) -> Result<Option<&Endpoint>, Wait> {
        let find = |name| {
            let message = format!("management: the fleet has no cluster {name:?}; list it under `clusters`");
            self.management_clusters.get(name).ok_or_else(|| Wait::new(Reason::Invalid, message))
        };
        driver.driver().management().map(|management| find(management.cluster)).transpose()
    }
}

impl Cluster {
    /// The UID of its object in a hub.
    pub fn hub_object_uid(&self) -> Option<&String> {
        self.endpoint.secret.as_ref()?.object.as_ref()
    }

    /// Whether a cluster that was never seen may take the place of the known one.
    pub fn may_be_replaced(&self, identities: &IdentityHistory) -> bool {
        let is_new_object =
            self.hub_object_uid().zip(identities.hub_object.as_ref()).is_some_and(|(new, old)| new != old);
        self.is_ephemeral || is_new_object
    }

    pub fn template_values<'a>(&'a self, from: Option<&'a Version>, to: &'a Version) -> TemplateValues<'a> {
        TemplateValues { cluster: &self.name, labels: &self.labels, from, to }
    }
}

impl Fleet {
    pub fn rollout(&self, name: &RolloutName) -> Option<&Arc<Rollout>> {
        self.rollouts.iter().find(|rollout| rollout.spec.name == *name)
    }
}

/// The upgrade that a rollout asks for in `cluster`. If a label is missing, its target keeps the template.
pub fn upgrade_id(rules: &RolloutSpec, driver: &DriverSpec, cluster: &Cluster) -> UpgradeId {
    let rendered = render_driver(driver, cluster.template_values(None, &rules.version));
    let target = rendered.as_ref().unwrap_or(driver).driver().target().id();
    UpgradeId { rollout: rules.name.clone(), cluster: cluster.name.clone(), target }
}
