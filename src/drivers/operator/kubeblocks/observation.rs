//! Reads a KubeBlocks Cluster, with its OpsRequests and the catalogue of versions.

use std::collections::BTreeMap;

use kube::api::ApiResource;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use super::{
    KubeBlocksDriver,
    api::{
        APPS_GROUP, ApiGeneration, ClusterComponentSpec, ComponentVersion, KubeBlocksCluster, KubeBlocksClusterVersion,
        KubeBlocksComponent, OpsRequest,
    },
    plan::VersionConfig,
};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        types::names::short_list,
    },
    drivers::common::error::{ObserveError, TargetError},
    k8s::{
        error::ApiError,
        read::{Filter, Reader, if_served},
    },
};

/// The setting `components` names a component that the Cluster does not have.
#[derive(Debug, thiserror::Error)]
#[error("{title} has no component {name}; its components are: {existing}")]
struct UnknownComponentError {
    title: String,
    name: String,
    existing: String,
}

/// One read of a KubeBlocks Cluster, its OpsRequests and the catalogue.
pub struct KubeBlocksObservation {
    pub settings: KubeBlocksDriver,
    /// The Cluster as messages name it.
    pub title: String,
    pub generation: ApiGeneration,
    pub cluster: KubeBlocksCluster,
    /// The Cluster's components and shardings, with the definitions and versions that the controller has resolved.
    pub components: Vec<ClusterComponentSpec>,
    /// For each component that has a Component object: whether it is running the version that the Cluster asks for.
    runs_wanted_version: BTreeMap<String, bool>,
    /// The Cluster's upgrade requests, oldest first.
    pub requests: Vec<OpsRequest>,
    pub cluster_versions: Vec<KubeBlocksClusterVersion>,
    pub component_versions: Vec<ComponentVersion>,
}

fn parse<T: DeserializeOwned>(object: &impl Serialize, resource: &ApiResource) -> Result<T, ApiError> {
    T::deserialize(&json!(object)).map_err(|error| ApiError::unavailable(&format!("read a {}", resource.kind), error))
}

/// A kind that the cluster does not serve gives an empty list.
async fn list<T: DeserializeOwned>(
    reader: &mut Reader,
    resource: &ApiResource,
    namespace: &str,
) -> Result<Vec<T>, ApiError> {
    let objects = if_served(reader.list_any(resource, namespace, Filter::All).await)?.unwrap_or_default();
    objects.iter().map(|object| parse(object, resource)).collect()
}

impl KubeBlocksObservation {
    pub async fn read(settings: &KubeBlocksDriver, reader: &mut Reader) -> Result<Self, ObserveError> {
        let generation = ApiGeneration::discover(reader)
            .await?
            .ok_or_else(|| TargetError::kind_not_served("Cluster", APPS_GROUP))?;
        let target = settings.object_ref();
        // The requests are read before the Cluster, so that a finished request is never paired with the Cluster as it
        // was before that request.
        let mut requests: Vec<OpsRequest> = list(reader, &generation.ops_requests(), target.namespace()).await?;
        requests.retain(|OpsRequest { spec, .. }| {
            spec.r#type == "Upgrade" && (spec.cluster_name == target.name() || spec.cluster_ref == target.name())
        });
        requests.sort_by_key(|request| request.metadata.creation_timestamp.as_ref().map(|time| time.0));
        let cluster_kind = generation.apps("Cluster");
        let cluster: KubeBlocksCluster = parse(&target.find_dynamic(&cluster_kind, reader).await?, &cluster_kind)?;
        let mut components = cluster.spec.component_specs.clone();
        for sharding in &cluster.spec.shardings {
            components.push(ClusterComponentSpec { name: sharding.name.clone(), ..sharding.template.clone() });
        }
        let mut observation = Self {
            settings: settings.clone(),
            title: target.title("Cluster"),
            generation,
            cluster,
            components,
            runs_wanted_version: BTreeMap::new(),
            requests,
            cluster_versions: Vec::new(),
            component_versions: Vec::new(),
        };
        if observation.uses_cluster_version() {
            observation.cluster_versions = list(reader, &generation.apps("ClusterVersion"), "").await?;
        } else {
            observation.component_versions = list(reader, &generation.apps("ComponentVersion"), "").await?;
            observation.resolve_components(&list(reader, &generation.apps("Component"), target.namespace()).await?);
        }
        observation.check_component_names().map_err(ObserveError::invalid)?;
        Ok(observation)
    }

    fn check_component_names(&self) -> Result<(), UnknownComponentError> {
        for name in self.settings.components.iter().flatten() {
            if self.components.iter().all(|component| component.name != **name) {
                let existing = short_list(self.components.iter().map(|component| &component.name));
                return Err(UnknownComponentError { title: self.title.clone(), name: name.to_string(), existing });
            }
        }
        Ok(())
    }

    /// Takes the exact versions and definitions from the Component objects. In the Cluster's spec an empty version
    /// means the newest, and a definition may be a pattern, but a rollback needs exact values.
    fn resolve_components(&mut self, objects: &[KubeBlocksComponent]) {
        for component in &mut self.components {
            let name = format!("{}-{}", self.settings.object_ref().name(), component.name);
            let Some(object) = objects.iter().find(|object| object.metadata.name.as_ref() == Some(&name)) else {
                continue;
            };
            if component.service_version.is_empty() {
                component.service_version.clone_from(&object.spec.service_version);
            }
            let is_running = object.status.phase == "Running" && !object.status.is_stale(&object.metadata);
            let has_version = object.spec.service_version == component.service_version;
            self.runs_wanted_version.insert(component.name.clone(), is_running && has_version);
            if !object.spec.comp_def.is_empty() {
                component.component_def.clone_from(&object.spec.comp_def);
            }
        }
    }

    /// On 0.9 a Cluster may have a ClusterVersion, service versions or both, and the ClusterVersion takes precedence.
    pub fn uses_cluster_version(&self) -> bool {
        self.generation == ApiGeneration::V07
            || (self.generation == ApiGeneration::V09 && !self.cluster.spec.cluster_version_ref.is_empty())
    }

    /// Whether the setting `components` includes this component.
    pub fn is_selected(&self, component: &str) -> bool {
        self.settings.components.as_ref().is_none_or(|names| names.iter().any(|name| **name == *component))
    }

    pub fn selected_components(&self) -> impl Iterator<Item = &ClusterComponentSpec> {
        self.components.iter().filter(|component| self.is_selected(&component.name))
    }

    /// The versions in the Cluster's spec.
    pub fn current_config(&self) -> VersionConfig {
        if self.uses_cluster_version() {
            return VersionConfig::ClusterVersion(self.cluster.spec.cluster_version_ref.clone());
        }
        let versions =
            self.selected_components().map(|component| (component.name.clone(), component.service_version.clone()));
        VersionConfig::ServiceVersions(versions.collect())
    }

    /// The oldest request that has not ended.
    pub fn active_request(&self) -> Option<&OpsRequest> {
        self.requests.iter().find(|request| !request.has_ended())
    }

    pub fn request_named(&self, name: &str) -> Option<&OpsRequest> {
        self.requests.iter().find(|request| request.name() == name)
    }

    /// The last request that asked for the spec's versions, if that request ended without success.
    pub fn failed_request(&self) -> Option<&OpsRequest> {
        let current = self.current_config();
        let last = self.requests.iter().rev().find(|request| current.is_requested_by(request))?;
        (last.has_ended() && last.status.phase != "Succeed").then_some(last)
    }

    /// Why the versions in the spec may not be running. A failed request also leaves its versions in the spec.
    pub fn unconfirmed_reason(&self) -> Option<String> {
        let runs_version = |component: &ClusterComponentSpec| self.runs_wanted_version.get(&component.name).copied();
        if let Some(component) = self.selected_components().find(|component| runs_version(component) == Some(false)) {
            return Some(format!("component {} does not run its version yet", component.name));
        }
        if self.selected_components().all(|component| runs_version(component).is_some()) {
            return None;
        }
        let request = self.failed_request()?;
        Some(format!("OpsRequest {} is {}", request.name(), request.status.phase))
    }

    /// Whether the Cluster's status is older than its spec.
    pub fn is_stale(&self) -> bool {
        self.cluster.status.is_stale(&self.cluster.metadata)
    }

    /// One instance for the whole Cluster, by its phase. A stopped Cluster has none, like a workload scaled to 0.
    pub fn instances(&self) -> Vec<Instance> {
        let phase = self.cluster.status.phase.as_str();
        let state = match phase {
            "Stopping" | "Stopped" => return Vec::new(),
            "Running" => match self.unconfirmed_reason() {
                Some(reason) => InstanceState::Starting(format!("{}: {reason}", self.title)),
                None => InstanceState::Ready,
            },
            "Abnormal" | "Failed" => InstanceState::Failing(format!("{} is {phase}", self.title)),
            _ => InstanceState::Starting(format!("{} is {phase}", self.title)),
        };
        vec![Instance::named(&self.title, state)]
    }
}
