//! What is read of OpenShift's resources.

use serde_json::Value;

use crate::k8s::resources::custom::{Conditions, LenientTime, custom_resource, parts};

custom_resource!(ClusterVersion("config.openshift.io", "v1", "clusterversions") { spec: VersionSpec, status: VersionStatus });
custom_resource!(ClusterOperator("config.openshift.io", "v1", "clusteroperators") { status: OperatorStatus });
custom_resource!(Infrastructure("config.openshift.io", "v1", "infrastructures") { status: InfrastructureStatus });
custom_resource!(MachineConfigPool("machineconfiguration.openshift.io", "v1", "machineconfigpools") { spec: PoolSpec, status: PoolStatus });
custom_resource!(MachineConfig("machineconfiguration.openshift.io", "v1", "machineconfigs") {});
custom_resource!(MachineSet("machine.openshift.io", "v1beta1", "machinesets") { spec: Value, status: MachineSetStatus });
custom_resource!(Machine("machine.openshift.io", "v1beta1", "machines") {});
custom_resource!(
    /// Without its status, which is most of it.
    Node("", "v1", "nodes") { spec: NodeSpec }
);

parts! {
    VersionSpec { channel: String, desired_update: Option<Release>, overrides: Vec<Override> }
    Override { unmanaged: bool }
    Release { version: String, image: String, channels: Vec<String> }
    VersionStatus {
        observed_generation: i64,
        /// What the operator has accepted. It changes at the start of an upgrade.
        desired: Release,
        /// The newest comes first.
        history: Vec<Entry>,
        available_updates: Vec<Release>,
        conditional_updates: Vec<ConditionalUpdate>,
        conditions: Conditions,
    }
    Entry { state: String, version: String, image: String, started_time: LenientTime, completion_time: LenientTime }
    ConditionalUpdate { release: Release, risks: Vec<Risk> }
    Risk { name: String, url: String }
    OperatorStatus { conditions: Conditions, versions: Vec<Operand> }
    Operand { name: String, version: String }
    InfrastructureStatus { control_plane_topology: String }
    PoolSpec { paused: bool, configuration: Named }
    Named { name: String }
    PoolStatus {
        observed_generation: i64,
        /// The last one that all its nodes had.
        configuration: Named,
        machine_count: u32,
        updated_machine_count: u32,
        ready_machine_count: u32,
        conditions: Conditions,
    }
    MachineSetStatus { ready_replicas: u32, error_message: String }
    NodeSpec { unschedulable: bool }
}

impl Entry {
    /// An entry that was superseded has a completion time too.
    pub fn is_completed(&self) -> bool {
        self.state == "Completed"
    }
}

impl Release {
    pub fn name(&self) -> &str {
        if self.version.is_empty() { &self.image } else { &self.version }
    }
}
