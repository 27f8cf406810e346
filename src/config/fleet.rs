//! The resolved fleet: the fleet file after validation, with its defaults and its discovered clusters.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use super::{attempt_spec::render_driver, file::notifications::Receiver, fleet_files::FleetStamp};
use crate::{
    checks::CheckSpec,
    config::waiver::Waiver,
    discovery::{cache::DiscoveryCache, hub::HubQuery},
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
    hooks::HookSpec,
    k8s::connect::kubeconfig::Endpoint,
    sources::FollowedSource,
};

/// A loaded fleet. A reload builds a new `Fleet`.
#[derive(Debug, PartialEq)]
pub struct Fleet {
    pub clusters: Vec<Arc<Cluster>>,
    /// In the order in which the rollouts get slots.
    pub rollouts: Vec<Arc<Rollout>>,
    pub receivers: Vec<Receiver>,
    /// Each distinct source that a `follow` names.
    pub sources: Vec<FollowedSource>,
    pub end_of_life_url: Option<String>,
    /// The part of the fleet that admission decides by.
    pub spec: Arc<FleetSpec>,
    /// The stamp of the files, taken just before they were read.
    pub stamp: FleetStamp,
    /// See [`super::fleet_files::FleetPath::nested_files`].
    pub nested_files: Vec<PathBuf>,
    pub revision: ConfigRevision,
    /// The summary that an edit is compared with, to find removed guards.
    pub summary: Arc<FleetSpecSummary>,
    pub discovery_cache: Arc<DiscoveryCache>,
    /// Whether reading the same files again may find other clusters.
    pub has_discovery: bool,
    /// The queries to send to hubs. The next load takes their results.
    pub hub_queries: Vec<HubQuery>,
    /// Messages about settings that are valid, but probably not intended.
    pub warnings: Vec<String>,
}

/// A listed or discovered cluster of the fleet.
#[derive(Debug, PartialEq)]
pub struct Cluster {
    pub name: ClusterName,
    pub endpoint: Endpoint,
    pub labels: Arc<Labels>,
    /// Whether the cluster is rebuilt from time to time, so that a new cluster under its name is accepted.
    pub is_ephemeral: bool,
    /// Set while the cluster's hub has not confirmed that the cluster still exists with these labels. No upgrade starts
    /// in the cluster until then.
    pub hold: Option<Box<Wait>>,
}

/// A rollout of the fleet file, with the clusters that it selects.
#[derive(Debug, PartialEq)]
pub struct Rollout {
    pub spec: Arc<RolloutSpec>,
    /// The method for the clusters that no override selects.
    pub default_method: UpgradeMethod,
    pub overrides: Vec<(Selector, UpgradeMethod)>,
    pub waivers: Vec<Waiver>,
    pub members: Arc<[Member]>,
    /// Why the fleet file keeps some clusters from being upgraded.
    pub blockers: BTreeMap<ClusterName, Wait>,
}

/// The version, driver, checks and hooks with which some of a rollout's clusters are upgraded.
#[derive(Debug, PartialEq)]
pub struct UpgradeMethod {
    pub spec: Arc<RolloutSpec>,
    pub driver: DriverSpec,
    pub checks: Vec<CheckSpec>,
    /// In the order in which they run.
    pub hooks: Vec<HookSpec<PathBuf>>,
    /// The clusters that the driver names as `management`.
    pub management_clusters: BTreeMap<String, Endpoint>,
}

impl Rollout {
    /// The method of the first override that selects `cluster`, or else the default method.
    pub fn method(&self, cluster: &Cluster) -> &UpgradeMethod {
        let matching = self.overrides.iter().find(|(selector, _)| selector.matches(&cluster.labels));
        matching.map_or(&self.default_method, |(_, method)| method)
    }
}

impl UpgradeMethod {
    /// The endpoint of the driver's management cluster, if the driver names one. Its templates must be filled in.
    pub fn management_cluster(&self, driver: &DriverSpec) -> Result<Option<&Endpoint>, Wait> {
        let Some(management) = driver.driver().management() else { return Ok(None) };
        let name = management.cluster;
        let Some(endpoint) = self.management_clusters.get(name) else {
            let message = format!("management: the fleet has no cluster {name:?}; list it under `clusters`");
            return Err(Wait::new(Reason::Invalid, message));
        };
        Ok(Some(endpoint))
    }
}

impl Cluster {
    /// The UID of the object that registers this cluster in a hub.
    pub fn hub_object_uid(&self) -> Option<&String> {
        self.endpoint.secret.as_ref()?.object.as_ref()
    }

    /// Whether a cluster with a new identity is accepted under this name: it is ephemeral, or was registered anew.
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
    /// Whether the same files can give another fleet, by `discovery` or `follow`.
    pub fn has_outside_input(&self) -> bool {
        self.has_discovery || !self.sources.is_empty()
    }

    pub fn rollout(&self, name: &RolloutName) -> Option<&Arc<Rollout>> {
        self.rollouts.iter().find(|rollout| rollout.spec.name == *name)
    }
}

/// The id of a rollout's upgrade in `cluster`. If the cluster lacks a label, the target's name keeps its template.
pub fn upgrade_id(spec: &RolloutSpec, driver: &DriverSpec, cluster: &Cluster) -> UpgradeId {
    let rendered = render_driver(driver, cluster.template_values(None, &spec.version));
    let target = rendered.as_ref().unwrap_or(driver).driver().target().id();
    UpgradeId { rollout: spec.name.clone(), cluster: cluster.name.clone(), target }
}
