//! What is read of KubeBlocks' resources, in all three generations.

use std::collections::BTreeMap;

use kube::api::{ApiResource, GroupVersionKind};
use serde_json::Value;

use crate::k8s::{
    error::ApiError,
    read::Reader,
    resources::custom::{Conditions, parts},
};

pub const APPS: &str = "apps.kubeblocks.io";
const OPERATIONS: &str = "operations.kubeblocks.io";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApiGeneration {
    /// With 0.8.
    V07,
    V09,
    V1,
}

impl ApiGeneration {
    /// 1.x still serves the old version of Cluster, so a read of that proves nothing.
    pub async fn discover(reader: &mut Reader) -> Result<Option<Self>, ApiError> {
        if !reader.discover(&Self::V1.requests().api_version).await?.is_empty() {
            return Ok(Some(Self::V1));
        }
        let kinds = reader.discover(&Self::V09.requests().api_version).await?;
        let has = |kind: &str| kinds.iter().any(|(resource, _)| resource.kind == kind);
        Ok(has("Cluster").then(|| if has("ComponentVersion") { Self::V09 } else { Self::V07 }))
    }

    pub fn apps(self, kind: &str) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(APPS, if self == Self::V1 { "v1" } else { "v1alpha1" }, kind))
    }

    pub fn requests(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(
            if self == Self::V1 { OPERATIONS } else { APPS },
            "v1alpha1",
            "OpsRequest",
        ))
    }
}

type ObjectMeta = kube::api::ObjectMeta;

parts! {
    Cluster { metadata: ObjectMeta, spec: ClusterSpec, status: Observed }
    ClusterSpec {
        cluster_definition_ref: String,
        cluster_version_ref: String,
        component_specs: Vec<ComponentSpec>,
        #[serde(alias = "shardingSpecs")]
        shardings: Vec<Sharding>,
    }
    ComponentSpec { name: String, component_def_ref: String, component_def: String, service_version: String, replicas: u32 }
    Sharding { name: String, template: ComponentSpec }
    Observed { phase: String, observed_generation: i64, conditions: Conditions }

    Component { metadata: ObjectMeta, spec: Resolved, status: Observed }
    Resolved { comp_def: String, service_version: String }

    ClusterVersion { metadata: ObjectMeta, spec: ClusterVersionSpec, status: Observed }
    ClusterVersionSpec { cluster_definition_ref: String, component_versions: Vec<Value> }

    ComponentVersion { metadata: ObjectMeta, spec: ComponentVersionSpec, status: Observed }
    ComponentVersionSpec { releases: Vec<Release>, compatibility_rules: Vec<Rule> }
    Release { name: String, service_version: String }
    Rule { comp_defs: Vec<String>, releases: Vec<String> }

    OpsRequest { metadata: ObjectMeta, spec: OpsSpec, status: OpsStatus }
    OpsSpec { cluster_ref: String, cluster_name: String, r#type: String, upgrade: OpsUpgrade }
    OpsUpgrade { cluster_version_ref: String, components: Vec<OpsComponent> }
    OpsComponent { component_name: String, service_version: String }
    OpsStatus { phase: String, conditions: Conditions, components: BTreeMap<String, OpsProgress>, last_configuration: LastConfiguration }
    OpsProgress { progress_details: Vec<ProgressDetail> }
    ProgressDetail { object_key: String, status: String, message: String }
    LastConfiguration { cluster_version_ref: String, components: BTreeMap<String, Resolved> }
}

impl Observed {
    pub fn is_stale(&self, metadata: &ObjectMeta) -> bool {
        self.observed_generation < metadata.generation.unwrap_or_default()
    }
}

impl OpsRequest {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// Its conditions are no guide: older releases name the wrong operation in them.
    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeed" | "Failed" | "Cancelled" | "Aborted")
    }

    /// The controller has not begun to act on it.
    pub fn is_waiting(&self) -> bool {
        matches!(self.status.phase.as_str(), "" | "Pending")
    }
}
