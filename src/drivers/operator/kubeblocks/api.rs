//! The fields of KubeBlocks' resources that the driver reads, in all three generations of the API.

use std::collections::BTreeMap;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ObjectMeta};
use serde_json::{Value, json};

use crate::k8s::{
    error::ApiError,
    read::Reader,
    resources::custom::{Conditions, nested_objects},
};

pub const APPS_GROUP: &str = "apps.kubeblocks.io";
const OPERATIONS_GROUP: &str = "operations.kubeblocks.io";

/// The generation of the KubeBlocks API that a cluster serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApiGeneration {
    /// KubeBlocks 0.7 and 0.8.
    V07,
    /// KubeBlocks 0.9.
    V09,
    /// KubeBlocks 1.x.
    V1,
}

impl ApiGeneration {
    /// `None` if KubeBlocks is not installed. 1.x still serves the old version of Cluster, so 1.x is recognized by
    /// the API group of its OpsRequests.
    pub async fn discover(reader: &mut Reader) -> Result<Option<Self>, ApiError> {
        if !reader.discover(&Self::V1.ops_requests().api_version).await?.is_empty() {
            return Ok(Some(Self::V1));
        }
        let kinds = reader.discover(&Self::V09.ops_requests().api_version).await?;
        let serves = |kind: &str| kinds.iter().any(|(resource, _)| resource.kind == kind);
        if !serves("Cluster") {
            return Ok(None);
        }
        Ok(Some(if serves("ComponentVersion") { Self::V09 } else { Self::V07 }))
    }

    /// A kind in the group `apps.kubeblocks.io`.
    pub fn apps(self, kind: &str) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(
            APPS_GROUP,
            if self == Self::V1 { "v1" } else { "v1alpha1" },
            kind,
        ))
    }

    pub fn ops_requests(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(
            if self == Self::V1 { OPERATIONS_GROUP } else { APPS_GROUP },
            "v1alpha1",
            "OpsRequest",
        ))
    }
}

/// An object with only metadata, which is all that a write needs.
pub fn metadata_only(metadata: &ObjectMeta) -> DynamicObject {
    DynamicObject { types: None, metadata: metadata.clone(), data: json!({}) }
}

nested_objects! {
    /// A KubeBlocks Cluster, which is one database.
    KubeBlocksCluster { metadata: ObjectMeta, spec: KubeBlocksClusterSpec, status: KubeBlocksStatus }
    /// The `spec` of a Cluster.
    KubeBlocksClusterSpec {
        cluster_definition_ref: String,
        cluster_version_ref: String,
        component_specs: Vec<ClusterComponentSpec>,
        #[serde(alias = "shardingSpecs")]
        shardings: Vec<Sharding>,
    }
    /// One component in a Cluster's spec.
    ClusterComponentSpec { name: String, component_def_ref: String, component_def: String, service_version: String, replicas: u32 }
    /// A group of components that are made from one template.
    Sharding { name: String, template: ClusterComponentSpec }
    /// The `status` fields that all these kinds share.
    KubeBlocksStatus { phase: String, observed_generation: i64, conditions: Conditions }

    /// A Component, which the controller creates for each component of a Cluster (0.9 and later).
    KubeBlocksComponent { metadata: ObjectMeta, spec: ResolvedComponentSpec, status: KubeBlocksStatus }
    /// A component's exact definition and version.
    ResolvedComponentSpec { comp_def: String, service_version: String }

    /// A ClusterVersion: a catalogue entry with the images of all components (up to 0.9).
    KubeBlocksClusterVersion { metadata: ObjectMeta, spec: ClusterVersionSpec, status: KubeBlocksStatus }
    /// The `spec` of a ClusterVersion.
    ClusterVersionSpec { cluster_definition_ref: String, component_versions: Vec<Value> }

    /// A catalogue entry with the releases of one component (0.9 and later).
    ComponentVersion { metadata: ObjectMeta, spec: ComponentVersionSpec, status: KubeBlocksStatus }
    /// The `spec` of a ComponentVersion.
    ComponentVersionSpec { releases: Vec<ComponentRelease>, compatibility_rules: Vec<CompatibilityRule> }
    /// One release in a ComponentVersion.
    ComponentRelease { name: String, service_version: String }
    /// Which releases the component definitions that match `comp_defs` can run.
    CompatibilityRule { comp_defs: Vec<String>, releases: Vec<String> }

    /// A request to KubeBlocks for an operation on a Cluster, such as an upgrade.
    OpsRequest { metadata: ObjectMeta, spec: OpsSpec, status: OpsStatus }
    /// The `spec` of an OpsRequest.
    OpsSpec { cluster_ref: String, cluster_name: String, r#type: String, upgrade: OpsUpgrade }
    /// The versions that an OpsRequest asks for.
    OpsUpgrade { cluster_version_ref: String, components: Vec<OpsComponent> }
    /// The version that an OpsRequest asks for in one component.
    OpsComponent { component_name: String, service_version: String }
    /// The `status` of an OpsRequest.
    OpsStatus { phase: String, conditions: Conditions, components: BTreeMap<String, OpsProgress>, last_configuration: LastConfiguration }
    /// An OpsRequest's progress in one component.
    OpsProgress { progress_details: Vec<ProgressDetail> }
    /// An OpsRequest's progress on one pod.
    ProgressDetail { object_key: String, status: String, message: String }
    /// The versions that the Cluster had before an OpsRequest.
    LastConfiguration { cluster_version_ref: String, components: BTreeMap<String, ResolvedComponentSpec> }
}

impl KubeBlocksStatus {
    pub fn is_stale(&self, metadata: &ObjectMeta) -> bool {
        self.observed_generation < metadata.generation.unwrap_or_default()
    }
}

impl OpsRequest {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// Only the phase is reliable: older releases name the wrong operation in the conditions.
    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeed" | "Failed" | "Cancelled" | "Aborted")
    }

    /// Whether the controller has yet to start the request.
    pub fn is_waiting(&self) -> bool {
        matches!(self.status.phase.as_str(), "" | "Pending")
    }
}
