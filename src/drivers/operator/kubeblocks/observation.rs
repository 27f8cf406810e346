//! One read of a KubeBlocks Cluster, with its requests and the catalogue.

use std::collections::BTreeMap;

use kube::api::ApiResource;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use super::{
    KubeBlocksDriver,
    api::{APPS, ApiGeneration, Cluster, ClusterVersion, Component, ComponentSpec, ComponentVersion, OpsRequest},
};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        types::names::short_list,
    },
    drivers::common::target_ref::not_served,
    k8s::{
        error::ApiError,
        read::{Filter, Reader, if_served},
    },
};

pub struct KubeBlocksObservation {
    pub settings: KubeBlocksDriver,
    pub title: String,
    pub generation: ApiGeneration,
    pub cluster: Cluster,
    /// The Cluster's components and shardings, with what the controller has resolved their blanks to.
    pub components: Vec<ComponentSpec>,
    /// For each component that has a Component: whether that runs what the Cluster asks for.
    settled: BTreeMap<String, bool>,
    /// Its upgrades, the oldest first.
    pub requests: Vec<OpsRequest>,
    pub cluster_versions: Vec<ClusterVersion>,
    pub component_versions: Vec<ComponentVersion>,
}

/// What an upgrade sets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum VersionConfig {
    ClusterVersion(String),
    /// By component.
    ServiceVersions(BTreeMap<String, String>),
}

/// The plan and its undo.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KubeBlocksPlan {
    pub previous: VersionConfig,
    pub wanted: VersionConfig,
    /// The components that really change.
    pub changed: Vec<String>,
    /// Someone else's request, which is under way.
    pub adopted: Option<String>,
}

fn parse<T: DeserializeOwned>(object: &impl Serialize, resource: &ApiResource) -> Result<T, ApiError> {
    serde_json::from_value(json!(object))
        .map_err(|error| ApiError::unavailable(&format!("read a {}", resource.kind), error))
}

async fn list<T: DeserializeOwned>(
    reader: &mut Reader,
    resource: &ApiResource,
    namespace: &str,
) -> Result<Vec<T>, ApiError> {
    let all = if_served(reader.list_any(resource, namespace, Filter::All).await)?.unwrap_or_default();
    all.iter().map(|object| parse(object, resource)).collect()
}

impl KubeBlocksObservation {
    pub async fn read(settings: &KubeBlocksDriver, reader: &mut Reader) -> Result<Result<Self, String>, ApiError> {
        let Some(generation) = ApiGeneration::discover(reader).await? else {
            return Ok(Err(not_served("Cluster", APPS)));
        };
        let (place, clusters) = (settings.here(), generation.apps("Cluster"));
        // Before the Cluster, so that one which a finished request has changed is never seen as it was.
        let mut requests: Vec<OpsRequest> = list(reader, &generation.requests(), place.namespace()).await?;
        requests.retain(|it| {
            it.spec.r#type == "Upgrade"
                && [&it.spec.cluster_name, &it.spec.cluster_ref].iter().any(|name| *name == place.name())
        });
        requests.sort_by_key(|it| it.metadata.creation_timestamp.as_ref().map(|time| time.0));
        let cluster: Cluster = match place.find_dynamic(&clusters, reader).await? {
            Ok(object) => parse(&object, &clusters)?,
            Err(why) => return Ok(Err(why)),
        };
        let shardings =
            cluster.spec.shardings.iter().map(|it| ComponentSpec { name: it.name.clone(), ..it.template.clone() });
        let components = cluster.spec.component_specs.iter().cloned().chain(shardings).collect();
        let (settings, title, cluster_versions, component_versions) =
            (settings.clone(), place.title("Cluster"), Vec::new(), Vec::new());
        let mut view = Self {
            settings,
            title,
            generation,
            cluster,
            components,
            settled: BTreeMap::new(),
            requests,
            cluster_versions,
            component_versions,
        };
        if view.has_cluster_version() {
            view.cluster_versions = list(reader, &generation.apps("ClusterVersion"), "").await?;
        } else {
            view.component_versions = list(reader, &generation.apps("ComponentVersion"), "").await?;
            view.resolve(&list(reader, &generation.apps("Component"), place.namespace()).await?);
        }
        let unknown =
            view.settings.components.iter().flatten().find(|name| view.components.iter().all(|it| it.name != ***name));
        Ok(match unknown {
            Some(name) => Err(format!(
                "{} has no component {name}, but: {}",
                view.title,
                short_list(view.components.iter().map(|it| &it.name))
            )),
            None => Ok(view),
        })
    }

    /// A blank version means the newest, and a definition may be a pattern; neither would do as an undo.
    fn resolve(&mut self, resolved: &[Component]) {
        for component in &mut self.components {
            let name = format!("{}-{}", self.settings.here().name(), component.name);
            let Some(found) = resolved.iter().find(|it| it.metadata.name.as_ref() == Some(&name)) else { continue };
            if component.service_version.is_empty() {
                component.service_version.clone_from(&found.spec.service_version);
            }
            let is_running = found.status.phase == "Running" && !found.status.is_stale(&found.metadata);
            self.settled
                .insert(component.name.clone(), is_running && found.spec.service_version == component.service_version);
            if !found.spec.comp_def.is_empty() {
                component.component_def.clone_from(&found.spec.comp_def);
            }
        }
    }

    /// On 0.9 it may have either, and this wins.
    pub fn has_cluster_version(&self) -> bool {
        self.generation == ApiGeneration::V07
            || (self.generation == ApiGeneration::V09 && !self.cluster.spec.cluster_version_ref.is_empty())
    }

    pub fn is_selected(&self, component: &str) -> bool {
        self.settings.components.as_ref().is_none_or(|names| names.iter().any(|name| **name == *component))
    }

    pub fn selected(&self) -> impl Iterator<Item = &ComponentSpec> {
        self.components.iter().filter(|component| self.is_selected(&component.name))
    }

    /// What the Cluster's spec has now.
    pub fn configuration(&self) -> VersionConfig {
        match self.has_cluster_version() {
            true => VersionConfig::ClusterVersion(self.cluster.spec.cluster_version_ref.clone()),
            false => VersionConfig::ServiceVersions(
                self.selected().map(|it| (it.name.clone(), it.service_version.clone())).collect(),
            ),
        }
    }

    /// The request that last asked for what the spec has, if it ended badly.
    pub fn failed_request(&self) -> Option<&OpsRequest> {
        let now = self.configuration();
        let last = self
            .requests
            .iter()
            .rev()
            .find(|request| now.after(request) == now && now.blank().after(request) != now.blank())?;
        (last.has_ended() && last.status.phase != "Succeed").then_some(last)
    }

    /// Why a spec that has the version does not prove it. A failed request leaves its version there too.
    pub fn unconfirmed_reason(&self) -> Option<String> {
        let settled = |component: &ComponentSpec| self.settled.get(&component.name).copied();
        if let Some(component) = self.selected().find(|component| settled(component) == Some(false)) {
            return Some(format!("component {} does not run its version yet", component.name));
        }
        let request =
            self.failed_request().filter(|_| self.selected().any(|component| settled(component).is_none()))?;
        Some(format!("OpsRequest {} is {}", request.name(), request.status.phase))
    }

    pub fn is_stale(&self) -> bool {
        self.cluster.status.is_stale(&self.cluster.metadata)
    }

    /// By the Cluster's phase. One that is stopped has none, like a workload that is scaled to 0.
    pub fn instances(&self) -> Vec<Instance> {
        let phase = self.cluster.status.phase.as_str();
        let state = match phase {
            "Stopping" | "Stopped" => return Vec::new(),
            "Running" => self
                .unconfirmed_reason()
                .map_or(InstanceState::Ready, |why| InstanceState::Starting(format!("{}: {why}", self.title))),
            "Abnormal" | "Failed" => InstanceState::Failing(format!("{} is {phase}", self.title)),
            _ => InstanceState::Starting(format!("{} is {phase}", self.title)),
        };
        vec![Instance::named(&self.title, state)]
    }
}

impl VersionConfig {
    fn blank(&self) -> Self {
        match self {
            Self::ClusterVersion(_) => Self::ClusterVersion(String::new()),
            Self::ServiceVersions(all) => {
                Self::ServiceVersions(all.keys().map(|name| (name.clone(), String::new())).collect())
            }
        }
    }

    /// With what a request has changed it to.
    pub fn after(&self, request: &OpsRequest) -> Self {
        let upgrade = &request.spec.upgrade;
        self.with(&upgrade.cluster_version_ref, |name| {
            upgrade.components.iter().find(|it| it.component_name == name).map(|it| &it.service_version)
        })
    }

    /// With what a request has found there.
    pub fn before(&self, request: &OpsRequest) -> Self {
        let last = &request.status.last_configuration;
        self.with(&last.cluster_version_ref, |name| last.components.get(name).map(|it| &it.service_version))
    }

    fn with<'a>(&'a self, cluster_version: &str, service_version: impl Fn(&str) -> Option<&'a String>) -> Self {
        match self {
            Self::ClusterVersion(_) if cluster_version.is_empty() => self.clone(),
            Self::ClusterVersion(_) => Self::ClusterVersion(cluster_version.into()),
            Self::ServiceVersions(all) => {
                let each = |(name, own): (&String, &'a String)| {
                    (name.clone(), service_version(name).filter(|it| !it.is_empty()).unwrap_or(own).clone())
                };
                Self::ServiceVersions(all.iter().map(each).collect())
            }
        }
    }
}
