//! The fields of OpenShift's resources that the driver reads.

use serde_json::Value;

use crate::k8s::resources::custom::{Conditions, LenientTime, custom_resource, nested_objects};

custom_resource!(
    /// The cluster's release, its upgrade history and its available updates.
    ClusterVersion("config.openshift.io", "v1", "clusterversions") { spec: VersionSpec, status: VersionStatus }
);
custom_resource!(
    /// The health and version of one of the platform's operators.
    ClusterOperator("config.openshift.io", "v1", "clusteroperators") { status: OperatorStatus }
);
custom_resource!(
    /// Says whether the cluster's control plane is hosted elsewhere.
    Infrastructure("config.openshift.io", "v1", "infrastructures") { status: InfrastructureStatus }
);
custom_resource!(
    /// A group of nodes that get the same machine config.
    MachineConfigPool("machineconfiguration.openshift.io", "v1", "machineconfigpools") { spec: PoolSpec, status: PoolStatus }
);
custom_resource!(
    /// The operating system and files of a pool's nodes. Only the metadata is read.
    MachineConfig("machineconfiguration.openshift.io", "v1", "machineconfigs") {}
);
custom_resource!(
    /// A group of identical machines. The spec is untyped, so that a copy keeps every field.
    MachineSet("machine.openshift.io", "v1beta1", "machinesets") { spec: Value, status: MachineSetStatus }
);
custom_resource!(
    /// One machine of a MachineSet. Only the metadata is read.
    Machine("machine.openshift.io", "v1beta1", "machines") {}
);
custom_resource!(
    /// A Node without its status, which is most of a Node's size.
    DrainingNode("", "v1", "nodes", kind = "Node") { spec: NodeScheduling }
);

nested_objects! {
    /// The `spec` of the ClusterVersion.
    VersionSpec { channel: String, desired_update: Option<OpenShiftRelease>, overrides: Vec<ComponentOverride> }
    /// Takes a component out of the cluster-version operator's control.
    ComponentOverride { unmanaged: bool }
    /// A release, by version, by image or by both.
    OpenShiftRelease { version: String, image: String, channels: Vec<String> }
    /// The `status` of the ClusterVersion.
    VersionStatus {
        observed_generation: i64,
        /// The release that the operator has accepted. It changes at the start of an upgrade.
        desired: OpenShiftRelease,
        /// Newest first.
        history: Vec<UpdateHistory>,
        available_updates: Vec<OpenShiftRelease>,
        conditional_updates: Vec<ConditionalUpdate>,
        conditions: Conditions,
    }
    /// One upgrade in the ClusterVersion's history.
    UpdateHistory { state: String, version: String, image: String, started_time: LenientTime, completion_time: LenientTime }
    /// A release that is offered with known risks.
    ConditionalUpdate { release: OpenShiftRelease, risks: Vec<UpdateRisk> }
    /// One risk of a conditional update.
    UpdateRisk { name: String, url: String }
    /// The `status` of a ClusterOperator.
    OperatorStatus { conditions: Conditions, versions: Vec<OperandVersion> }
    /// The version of an operator, or of a component that it manages.
    OperandVersion { name: String, version: String }
    /// The `status` of the Infrastructure.
    InfrastructureStatus { control_plane_topology: String }
    /// The `spec` of a MachineConfigPool.
    PoolSpec { paused: bool, configuration: RenderedConfigRef }
    /// The name of a rendered MachineConfig.
    RenderedConfigRef { name: String }
    /// The `status` of a MachineConfigPool.
    PoolStatus {
        observed_generation: i64,
        /// The last config that all the pool's nodes had.
        configuration: RenderedConfigRef,
        machine_count: u32,
        updated_machine_count: u32,
        ready_machine_count: u32,
        conditions: Conditions,
    }
    /// The `status` of a MachineSet.
    MachineSetStatus { ready_replicas: u32, error_message: String }
    /// The part of a Node's `spec` that says whether the node is cordoned.
    NodeScheduling { unschedulable: bool }
}

impl UpdateHistory {
    /// Only the state is reliable: an upgrade that was superseded has a completion time too.
    pub fn is_completed(&self) -> bool {
        self.state == "Completed"
    }
}

impl OpenShiftRelease {
    /// The version, or the image of a release that has no version.
    pub fn name(&self) -> &str {
        if self.version.is_empty() { &self.image } else { &self.version }
    }
}
