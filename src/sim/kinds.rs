//! The kinds that the simulator stores, and the discovery documents that list those kinds.

use serde_json::{Value, json};

/// A kind of Kubernetes object, and where the API serves it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceKind {
    pub api_version: &'static str,
    pub plural: &'static str,
    pub name: &'static str,
    pub is_namespaced: bool,
}

pub const fn namespaced(api_version: &'static str, plural: &'static str, name: &'static str) -> ResourceKind {
    ResourceKind { api_version, plural, name, is_namespaced: true }
}

pub const fn cluster_scoped(api_version: &'static str, plural: &'static str, name: &'static str) -> ResourceKind {
    ResourceKind { api_version, plural, name, is_namespaced: false }
}

pub const POD: &ResourceKind = &namespaced("v1", "pods", "Pod");
pub const NODE: &ResourceKind = &cluster_scoped("v1", "nodes", "Node");
pub const CONFIG_MAP: &ResourceKind = &namespaced("v1", "configmaps", "ConfigMap");
pub const POD_DISRUPTION_BUDGET: &ResourceKind =
    &namespaced("policy/v1", "poddisruptionbudgets", "PodDisruptionBudget");
pub const CLUSTER_VERSION: &ResourceKind =
    &cluster_scoped("config.openshift.io/v1", "clusterversions", "ClusterVersion");
pub const CLUSTER_OPERATOR: &ResourceKind =
    &cluster_scoped("config.openshift.io/v1", "clusteroperators", "ClusterOperator");
pub const INFRASTRUCTURE: &ResourceKind =
    &cluster_scoped("config.openshift.io/v1", "infrastructures", "Infrastructure");
pub const POOL: &ResourceKind =
    &cluster_scoped("machineconfiguration.openshift.io/v1", "machineconfigpools", "MachineConfigPool");
pub const MACHINE_CONFIG: &ResourceKind =
    &cluster_scoped("machineconfiguration.openshift.io/v1", "machineconfigs", "MachineConfig");
pub const MACHINE_SET: &ResourceKind = &namespaced("machine.openshift.io/v1beta1", "machinesets", "MachineSet");
pub const MACHINE: &ResourceKind = &namespaced("machine.openshift.io/v1beta1", "machines", "Machine");
pub const ROUTE: &ResourceKind = &namespaced("route.openshift.io/v1", "routes", "Route");
pub const BOOKKEEPER: &ResourceKind =
    &namespaced("bookkeeper.pravega.io/v1alpha1", "bookkeeperclusters", "BookkeeperCluster");
pub const INSTALLATION: &ResourceKind =
    &cluster_scoped("embeddedcluster.replicated.com/v1beta1", "installations", "Installation");
pub const HELM_RELEASE: &ResourceKind = &namespaced("helm.toolkit.fluxcd.io/v2", "helmreleases", "HelmRelease");
pub const DATABASE: &ResourceKind = &namespaced("apps.kubeblocks.io/v1", "clusters", "Cluster");
pub const COMPONENT: &ResourceKind = &namespaced("apps.kubeblocks.io/v1", "components", "Component");
pub const COMPONENT_VERSION: &ResourceKind =
    &cluster_scoped("apps.kubeblocks.io/v1", "componentversions", "ComponentVersion");
pub const OPS_REQUEST: &ResourceKind = &namespaced("operations.kubeblocks.io/v1alpha1", "opsrequests", "OpsRequest");
pub const JOB: &ResourceKind = &namespaced("batch/v1", "jobs", "Job");
pub const PLAN: &ResourceKind = &namespaced("upgrade.cattle.io/v1", "plans", "Plan");
/// The kinds of Cluster API, in this order: Cluster, control plane, MachineDeployment, MachinePool and Machine.
pub const CLUSTER_API: [&ResourceKind; 5] = [
    &namespaced("cluster.x-k8s.io/v1beta2", "clusters", "Cluster"),
    &namespaced("controlplane.cluster.x-k8s.io/v1beta2", "kubeadmcontrolplanes", "KubeadmControlPlane"),
    &namespaced("cluster.x-k8s.io/v1beta2", "machinedeployments", "MachineDeployment"),
    &namespaced("cluster.x-k8s.io/v1beta2", "machinepools", "MachinePool"),
    &namespaced("cluster.x-k8s.io/v1beta2", "machines", "Machine"),
];
pub const LEASE: &ResourceKind = &namespaced("coordination.k8s.io/v1", "leases", "Lease");

const BUILT_IN: &[&ResourceKind] = &[
    POD,
    NODE,
    CONFIG_MAP,
    &namespaced("v1", "secrets", "Secret"),
    &cluster_scoped("v1", "namespaces", "Namespace"),
    &namespaced("apps/v1", "statefulsets", "StatefulSet"),
    &namespaced("apps/v1", "deployments", "Deployment"),
    &namespaced("apps/v1", "daemonsets", "DaemonSet"),
    POD_DISRUPTION_BUDGET,
    JOB,
    &namespaced("batch/v1", "cronjobs", "CronJob"),
    LEASE,
    &namespaced("events.k8s.io/v1", "events", "Event"),
];

/// The kinds for which a real API server needs a CRD.
pub const CUSTOM: &[&ResourceKind] = &[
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

fn all() -> impl Iterator<Item = &'static ResourceKind> {
    BUILT_IN.iter().chain(CUSTOM).copied()
}

const SHORT_NAMES: [(&str, &str); 4] =
    [("Pod", "po"), ("Namespace", "ns"), ("StatefulSet", "sts"), ("PodDisruptionBudget", "pdb")];

pub fn find(api_version: &str, plural: &str) -> Option<&'static ResourceKind> {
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
