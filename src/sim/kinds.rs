//! The kinds that the simulator stores, and the discovery documents that tell kubectl of them.

use serde_json::{Value, json};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    pub api_version: &'static str,
    pub plural: &'static str,
    pub name: &'static str,
}

pub const POD: &Kind = &Kind { api_version: "v1", plural: "pods", name: "Pod" };
pub const BUDGET: &Kind =
    &Kind { api_version: "policy/v1", plural: "poddisruptionbudgets", name: "PodDisruptionBudget" };

const KINDS: [&Kind; 8] = [
    POD,
    &Kind { api_version: "v1", plural: "namespaces", name: "Namespace" },
    &Kind { api_version: "apps/v1", plural: "statefulsets", name: "StatefulSet" },
    &Kind { api_version: "apps/v1", plural: "deployments", name: "Deployment" },
    &Kind { api_version: "apps/v1", plural: "daemonsets", name: "DaemonSet" },
    BUDGET,
    &Kind { api_version: "coordination.k8s.io/v1", plural: "leases", name: "Lease" },
    &Kind { api_version: "events.k8s.io/v1", plural: "events", name: "Event" },
];

const SHORT_NAMES: [(&str, &str); 4] =
    [("Pod", "po"), ("Namespace", "ns"), ("StatefulSet", "sts"), ("PodDisruptionBudget", "pdb")];

pub fn find(api_version: &str, plural: &str) -> Option<&'static Kind> {
    KINDS.into_iter().find(|kind| kind.api_version == api_version && kind.plural == plural)
}

pub fn groups() -> Value {
    let mut versions: Vec<_> = KINDS.iter().filter_map(|kind| kind.api_version.split_once('/')).collect();
    versions.dedup();
    let group = |(name, version)| {
        let version = json!({"groupVersion": format!("{name}/{version}"), "version": version});
        json!({"name": name, "versions": [version], "preferredVersion": version})
    };
    json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": versions.into_iter().map(group).collect::<Vec<_>>()})
}

pub fn resources(api_version: &str) -> Value {
    let resources = KINDS.iter().filter(|kind| kind.api_version == api_version).map(|kind| {
        json!({
            "name": kind.plural,
            "singularName": kind.name.to_lowercase(),
            "shortNames": SHORT_NAMES.iter().filter(|(name, _)| *name == kind.name).map(|(_, short)| short).collect::<Vec<_>>(),
            "kind": kind.name,
            "namespaced": kind.name != "Namespace",
            "verbs": ["create", "delete", "get", "list", "patch", "update", "watch"],
        })
    });
    json!({"kind": "APIResourceList", "groupVersion": api_version, "resources": resources.collect::<Vec<_>>()})
}
