//! Reads the fields of a Cluster API object, in v1beta1 or v1beta2.

use std::sync::Arc;

use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::KUBEADM_CONTROL_PLANE;
use crate::{
    domain::types::version::Version,
    k8s::{
        resources::custom::{Conditions, ResourceCondition},
        write::Write,
    },
};

/// A Cluster, a KubeadmControlPlane, a MachineDeployment, a MachinePool or a Machine.
pub struct ClusterApiObject {
    pub resource: ApiResource,
    pub object: Arc<DynamicObject>,
}

/// The drain of a Machine's node.
pub struct MachineDrain {
    pub node: String,
    /// Cluster API's message about what delays the drain.
    pub message: String,
}

impl ClusterApiObject {
    /// The object as messages name it, such as `MachineDeployment workers`.
    pub fn title(&self) -> String {
        format!("{} {}", self.resource.kind, self.object.name_any())
    }

    pub fn spec(&self) -> &Value {
        &self.object.data["spec"]
    }

    pub fn status(&self) -> &Value {
        &self.object.data["status"]
    }

    /// The path to the version within the spec.
    fn version_path(&self) -> &'static [&'static str] {
        match self.resource.kind.as_str() {
            "Cluster" => &["topology", "version"],
            KUBEADM_CONTROL_PLANE | "Machine" => &["version"],
            _ => &["template", "spec", "version"],
        }
    }

    /// The version that the spec asks for. A Cluster has a version only if it has a topology.
    pub fn version(&self) -> Option<Version> {
        self.version_path().iter().fold(self.spec(), |value, key| &value[key]).as_str().map(Version::from)
    }

    pub fn is_set_to(&self, to: &Version) -> bool {
        self.version().is_some_and(|version| to.is_same(version.as_str()))
    }

    pub fn set_version(&self, to: &Version) -> Write {
        let to = to.with_v_prefix_of(&"v".into());
        let spec = self.version_path().iter().rev().fold(json!(to), |value, key| json!({*key: value}));
        let description = format!("set {} to {to}", self.title());
        Write::merge_dynamic(&self.resource, &*self.object, json!({"spec": spec}), description)
    }

    /// v1beta1 has the newer conditions in a separate list, which takes precedence.
    fn condition_lists(&self) -> [&Value; 2] {
        [&self.status()["v1beta2"]["conditions"], &self.status()["conditions"]]
    }

    pub fn condition(&self, kind: &str) -> Option<ResourceCondition> {
        self.condition_lists().into_iter().find_map(|list| Conditions::deserialize(list).ok()?.get(kind).cloned())
    }

    /// A message if the status is older than the spec.
    pub fn stale_reason(&self) -> Option<String> {
        (self.status()["observedGeneration"].as_i64() < self.object.metadata.generation)
            .then(|| format!("Cluster API has not yet seen the latest change to {}", self.title()))
    }

    /// For an object with a stale status: a message if Cluster API has seen the spec, but its reconcile failed.
    /// Such a reconcile writes conditions about the current spec, and does not advance `observedGeneration`.
    pub fn incomplete_reconcile(&self) -> Option<String> {
        let all = self
            .condition_lists()
            .into_iter()
            .filter_map(|list| Vec::<ResourceCondition>::deserialize(list).ok())
            .flatten();
        let current: Vec<_> =
            all.filter(|condition| condition.observed_generation >= self.object.metadata.generation).collect();
        if current.is_empty() {
            return None;
        }
        let explained = current.iter().find(|condition| !condition.message.is_empty());
        let detail = explained.map(|condition| format!(": {condition}")).unwrap_or_default();
        Some(format!("Cluster API has not finished reconciling {}{detail}", self.title()))
    }

    /// Whether the Machine belongs to this control plane or MachineDeployment.
    pub fn owns(&self, machine: &Self) -> bool {
        let label = |key: &str| machine.object.labels().get(&format!("cluster.x-k8s.io/{key}"));
        match self.resource.kind.as_str() {
            KUBEADM_CONTROL_PLANE => label("control-plane").is_some(),
            "MachineDeployment" => label("deployment-name") == self.object.metadata.name.as_ref(),
            _ => false,
        }
    }

    /// The name of a Machine's node, or the names of a MachinePool's nodes.
    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        let pool_nodes = self.status()["nodeRefs"].as_array().into_iter().flatten();
        pool_nodes.chain([&self.status()["nodeRef"]]).filter_map(|reference| reference["name"].as_str())
    }

    pub fn is_paused(&self) -> bool {
        self.spec()["paused"] == true || self.object.annotations().contains_key("cluster.x-k8s.io/paused")
    }

    /// A message if the status reports a terminal failure.
    pub fn failure(&self) -> Option<String> {
        let statuses = [self.status(), &self.status()["deprecated"]["v1beta1"]];
        let failure = statuses
            .into_iter()
            .find_map(|status| status["failureMessage"].as_str().or(status["failureReason"].as_str()))?;
        Some(format!("{} has failed: {failure}", self.title()))
    }

    fn up_to_date_replicas(&self) -> Option<i64> {
        self.status()["upToDateReplicas"].as_i64().or(self.status()["updatedReplicas"].as_i64())
    }

    /// Why the object's machines are not all ready and up to date with its spec.
    pub fn not_ready_reason(&self) -> Option<String> {
        let status = self.status();
        let wanted = self.spec()["replicas"].as_i64().unwrap_or(1);
        // A status omits a count that is 0.
        let existing = status["replicas"].as_i64().unwrap_or(0);
        let ready = status["readyReplicas"].as_i64().unwrap_or(0);
        // A MachinePool may not count its up-to-date machines at all.
        let up_to_date =
            self.up_to_date_replicas().unwrap_or(if self.resource.kind == "MachinePool" { wanted } else { 0 });
        if existing != wanted || ready != wanted || up_to_date != wanted {
            let unready = self
                .condition("MachinesReady")
                .filter(|condition| condition.status == "False" && !condition.message.is_empty());
            let detail = unready.map(|condition| format!(" ({})", condition.message)).unwrap_or_default();
            return Some(format!(
                "{} wants {wanted} machines: {existing} exist, {up_to_date} are up to date and {ready} ready{detail}",
                self.title()
            ));
        }
        if self.resource.kind != KUBEADM_CONTROL_PLANE {
            return None;
        }
        let listed = status["versions"].as_array().into_iter().flatten().map(|entry| &entry["version"]);
        let mut running = [&status["version"]].into_iter().chain(listed).filter_map(Value::as_str);
        let old_version = running.find(|version| !self.is_set_to(&Version::from(*version)))?;
        Some(format!("{} still runs {old_version}", self.title()))
    }

    /// Whether some of the object's machines were created from an earlier spec.
    pub fn has_old_machines(&self) -> bool {
        self.up_to_date_replicas().unwrap_or(0) < self.status()["replicas"].as_i64().unwrap_or(0)
    }

    /// For a Machine: the drain of its node, while that is in progress.
    pub fn drain(&self) -> Option<MachineDrain> {
        let condition = self
            .condition("Deleting")
            .filter(|condition| condition.status == "True" && condition.reason == "DrainingNode")
            .or_else(|| self.condition("DrainingSucceeded").filter(|condition| condition.status == "False"))?;
        let node = self.status()["nodeRef"]["name"].as_str().map_or(self.object.name_any(), String::from);
        Some(MachineDrain { node, message: condition.message })
    }
}
