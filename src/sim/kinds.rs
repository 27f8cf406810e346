//! The kinds that the simulator stores, and the discovery documents that tell kubectl of them.

use serde_json::{Value, json};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    pub api_version: &'static str,
    pub plural: &'static str,
    pub name: &'static str,
    pub is_namespaced: bool,
}

pub const fn namespaced(api_version: &'static str, plural: &'static str, name: &'static str) -> Kind {
    Kind { api_version, plural, name, is_namespaced: true }
}

pub const fn global(api_version: &'static str, plural: &'static str, name: &'static str) -> Kind {
    Kind { api_version, plural, name, is_namespaced: false }
}

pub const POD: &Kind = &namespaced("v1", "pods", "Pod");
pub const NODE: &Kind = &global("v1", "nodes", "Node");
pub const CONFIG_MAP: &Kind = &namespaced("v1", "configmaps", "ConfigMap");
pub const BUDGET: &Kind = &namespaced("policy/v1", "poddisruptionbudgets", "PodDisruptionBudget");
pub const CLUSTER_VERSION: &Kind = &global("config.openshift.io/v1", "clusterversions", "ClusterVersion");
pub const CLUSTER_OPERATOR: &Kind = &global("config.openshift.io/v1", "clusteroperators", "ClusterOperator");
pub const INFRASTRUCTURE: &Kind = &global("config.openshift.io/v1", "infrastructures", "Infrastructure");
pub const POOL: &Kind = &global("machineconfiguration.openshift.io/v1", "machineconfigpools", "MachineConfigPool");
pub const MACHINE_CONFIG: &Kind = &global("machineconfiguration.openshift.io/v1", "machineconfigs", "MachineConfig");
pub const MACHINE_SET: &Kind = &namespaced("machine.openshift.io/v1beta1", "machinesets", "MachineSet");
pub const MACHINE: &Kind = &namespaced("machine.openshift.io/v1beta1", "machines", "Machine");
pub const ROUTE: &Kind = &namespaced("route.openshift.io/v1", "routes", "Route");
pub const BOOKKEEPER: &Kind = &namespaced("bookkeeper.pravega.io/v1alpha1", "bookkeeperclusters", "BookkeeperCluster");
pub const INSTALLATION: &Kind = &global("embeddedcluster.replicated.com/v1beta1", "installations", "Installation");
pub const HELM_RELEASE: &Kind = &namespaced("helm.toolkit.fluxcd.io/v2", "helmreleases", "HelmRelease");
pub const DATABASE: &Kind = &namespaced("apps.kubeblocks.io/v1", "clusters", "Cluster");
pub const COMPONENT: &Kind = &namespaced("apps.kubeblocks.io/v1", "components", "Component");
pub const COMPONENT_VERSION: &Kind = &global("apps.kubeblocks.io/v1", "componentversions", "ComponentVersion");
pub const OPS_REQUEST: &Kind = &namespaced("operations.kubeblocks.io/v1alpha1", "opsrequests", "OpsRequest");
pub const JOB: &Kind = &namespaced("batch/v1", "jobs", "Job");
pub const PLAN: &Kind = &namespaced("upgrade.cattle.io/v1", "plans", "Plan");
/// A Cluster, its control plane, its MachineDeployments, its MachinePools and its Machines.
pub const CLUSTER_API: [&Kind; 5] = [
    &namespaced("cluster.x-k8s.io/v1beta2", "clusters", "Cluster"),
    &namespaced("controlplane.cluster.x-k8s.io/v1beta2", "kubeadmcontrolplanes", "KubeadmControlPlane"),
    &namespaced("cluster.x-k8s.io/v1beta2", "machinedeployments", "MachineDeployment"),
    &namespaced("cluster.x-k8s.io/v1beta2", "machinepools", "MachinePool"),
    &namespaced("cluster.x-k8s.io/v1beta2", "machines", "Machine"),
];
pub const LEASE: &Kind = &namespaced("coordination.k8s.io/v1", "leases", "Lease");

const BUILT_IN: &[&Kind] = &[
    POD,
    NODE,
    CONFIG_MAP,
    &global("v1", "namespaces", "Namespace"),
    &namespaced("apps/v1", "statefulsets", "StatefulSet"),
    &namespaced("apps/v1", "deployments", "Deployment"),
    &namespaced("apps/v1", "daemonsets", "DaemonSet"),
    BUDGET,
    JOB,
    LEASE,
    &namespaced("events.k8s.io/v1", "events", "Event"),
];

/// Those for which a real API server needs a CRD.
pub const CUSTOM: &[&Kind] = &[
    CLUSTER_VERSION,
    CLUSTER_OPERATOR,
    INFRASTRUCTURE,
    POOL,
    MACHINE_CONFIG,
    MACHINE_SET,
    MACHINE,
    ROUTE,
    BOOKKEEPER,
    INSTALLATION,
    HELM_RELEASE,
    DATABASE,
    COMPONENT,
    COMPONENT_VERSION,
    OPS_REQUEST,
    PLAN,
    CLUSTER_API[0],
    CLUSTER_API[2],
    CLUSTER_API[3],
    CLUSTER_API[4],
    CLUSTER_API[1],
];

fn all() -> impl Iterator<Item = &'static Kind> {
    BUILT_IN.iter().chain(CUSTOM).copied()
}

const SHORT_NAMES: [(&str, &str); 4] =
    [("Pod", "po"), ("Namespace", "ns"), ("StatefulSet", "sts"), ("PodDisruptionBudget", "pdb")];

pub fn find(api_version: &str, plural: &str) -> Option<&'static Kind> {
    all().find(|kind| kind.api_version == api_version && kind.plural == plural)
}

pub fn groups() -> Value {
    let mut versions: Vec<_> = all().filter_map(|kind| kind.api_version.split_once('/')).collect();
    versions.dedup();
    let group = |(name, version)| {
        let version = json!({"groupVersion": format!("{name}/{version}"), "version": version});
        json!({"name": name, "versions": [version], "preferredVersion": version})
    };
    json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": versions.into_iter().map(group).collect::<Vec<_>>()})
}

pub fn resources(api_version: &str) -> Value {
    let resources = all().filter(|kind| kind.api_version == api_version).map(|kind| {
        json!({
            "name": kind.plural,
            "singularName": kind.name.to_lowercase(),
            "shortNames": SHORT_NAMES.iter().filter(|(name, _)| *name == kind.name).map(|(_, short)| short).collect::<Vec<_>>(),
            "kind": kind.name,
            "namespaced": kind.is_namespaced,
            "verbs": ["create", "delete", "get", "list", "patch", "update", "watch"],
        })
    });
    json!({"kind": "APIResourceList", "groupVersion": api_version, "resources": resources.collect::<Vec<_>>()})
}
