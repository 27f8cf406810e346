//! system-upgrade-controller's Plan resource, and the roles of nodes. fleetup creates one Plan for each role.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    drivers::common::nodes::{CONTROL_PLANE_LABEL, Node, OS_LABEL, VIRTUAL_NODE_LABELS},
    k8s::{
        resources::custom::{Conditions, custom_resource, nested_objects},
        write::Write,
    },
};

const ETCD_LABEL: &str = "node-role.kubernetes.io/etcd";
/// A hostname that no node has, which marks a stopped Plan in the Plan's node selector. An annotation would not do:
/// the controller copies annotations into the pods of the Plan's Jobs, and that restarts the pods.
const STOPPED_HOSTNAME: &str = "none.fleetup.io";

custom_resource!(
    /// Tells system-upgrade-controller to run an upgrade Job on each selected node.
    Plan("upgrade.cattle.io", "v1", "plans") { spec: PlanSpec, status: PlanStatus }
);

nested_objects! {
    /// The `spec` of a Plan.
    PlanSpec { version: String, upgrade: UpgradeContainer, node_selector: LabelSelector }
    /// The container that a Plan runs on each node.
    UpgradeContainer { image: String }
    /// The `status` of a Plan. `applying` lists the nodes that are being upgraded.
    PlanStatus { latest_version: String, applying: Vec<String>, conditions: Conditions }
}

/// A version as the controller writes it in labels and in a Plan's status.
pub fn version_label(version: &str) -> String {
    version.replace('+', "-")
}

impl Plan {
    pub fn is_stopped(&self) -> bool {
        let expressions = self.spec.node_selector.match_expressions.iter().flatten();
        expressions.flat_map(|expression| expression.values.iter().flatten()).any(|host| host == STOPPED_HOSTNAME)
    }

    /// The write that limits the Plan to the nodes that it is already upgrading.
    pub fn stop(&self) -> Write {
        let hosts: Vec<_> = self.status.applying.iter().map(String::as_str).chain([STOPPED_HOSTNAME]).collect();
        let selector =
            json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": hosts}]});
        let body = json!({"spec": {"nodeSelector": selector}});
        Write::merge(self, body, format!("keep Plan {} from starting on another node", self.name_any()))
    }

    /// Whether the controller has seen the Plan's version.
    /// Until then, the conditions are empty or about another version.
    pub fn is_observed(&self) -> bool {
        self.status.latest_version == version_label(&self.spec.version)
    }
}

/// The role of a k3s or RKE2 node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NodeRole {
    /// A server that runs etcd, and no API server.
    Etcd,
    Server,
    Agent,
}

impl NodeRole {
    pub const UPGRADE_ORDER: [Self; 3] = [Self::Etcd, Self::Server, Self::Agent];

    pub fn plan_name(self) -> &'static str {
        match self {
            Self::Etcd => "fleetup-etcd",
            Self::Server => "fleetup-server",
            Self::Agent => "fleetup-agent",
        }
    }

    pub fn of(node: &Node) -> Self {
        if node.is_control_plane() {
            Self::Server
        } else if node.labels().contains_key(ETCD_LABEL) {
            Self::Etcd
        } else {
            Self::Agent
        }
    }

    /// The `matchExpressions` for the nodes that [`Self::of`] gives this role, except Windows and virtual nodes.
    pub fn match_expressions(self) -> Vec<Value> {
        let has_label = |key, exists| json!({"key": key, "operator": if exists { "Exists" } else { "DoesNotExist" }});
        let mut expressions = vec![has_label(CONTROL_PLANE_LABEL, self == Self::Server)];
        if self != Self::Server {
            expressions.push(has_label(ETCD_LABEL, self == Self::Etcd));
        }
        for (key, value) in [(OS_LABEL, "windows")].into_iter().chain(VIRTUAL_NODE_LABELS) {
            expressions.push(json!({"key": key, "operator": "NotIn", "values": [value]}));
        }
        expressions
    }
}
