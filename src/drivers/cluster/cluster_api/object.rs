//! One object of Cluster API's, in v1beta1 or v1beta2.

use std::sync::Arc;

use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::KUBEADM;
use crate::{
    domain::types::version::Version,
    k8s::{
        resources::custom::{Condition, Conditions},
        write::Write,
    },
};

pub struct ClusterApiObject {
    pub resource: ApiResource,
    pub object: Arc<DynamicObject>,
}

impl ClusterApiObject {
    pub fn title(&self) -> String {
        format!("{} {}", self.resource.kind, self.object.name_any())
    }

    pub fn spec(&self) -> &Value {
        &self.object.data["spec"]
    }

    pub fn status(&self) -> &Value {
        &self.object.data["status"]
    }

    fn version_path(&self) -> &'static [&'static str] {
        match self.resource.kind.as_str() {
            "Cluster" => &["topology", "version"],
            KUBEADM | "Machine" => &["version"],
            _ => &["template", "spec", "version"],
        }
    }

    /// The one that its spec asks for. A Cluster has one only with a topology.
    pub fn version(&self) -> Option<Version> {
        self.version_path().iter().fold(self.spec(), |value, key| &value[key]).as_str().map(Version::from)
    }

    pub fn is_set_to(&self, to: &Version) -> bool {
        self.version().is_some_and(|version| to.is_same(version.as_str()))
    }

    pub fn set_version(&self, to: &Version) -> Write {
        let to = to.with_v_prefix_of(&"v".into());
        let spec = self.version_path().iter().rev().fold(json!(to), |value, key| json!({*key: value}));
        Write::merge_dynamic(
            &self.resource,
            &*self.object,
            json!({"spec": spec}),
            format!("set {} to {to}", self.title()),
        )
    }

    /// v1beta1 has the newer conditions in a place of their own.
    pub fn condition(&self, kind: &str) -> Option<Condition> {
        let lists = [&self.status()["v1beta2"]["conditions"], &self.status()["conditions"]];
        lists.into_iter().find_map(|list| Conditions::deserialize(list).ok()?.get(kind).cloned())
    }

    pub fn stale_reason(&self) -> Option<String> {
        (self.status()["observedGeneration"].as_i64() < self.object.metadata.generation)
            .then(|| format!("Cluster API has not yet seen the latest change to {}", self.title()))
    }

    /// A reconcile that ends in an error writes conditions about the present spec, and leaves `observedGeneration` behind.
    pub fn incomplete_reconcile(&self) -> Option<String> {
        let lists = [&self.status()["v1beta2"]["conditions"], &self.status()["conditions"]];
        let all = lists.into_iter().filter_map(|list| Vec::<Condition>::deserialize(list).ok()).flatten();
        let current: Vec<_> = all.filter(|it| it.observed_generation >= self.object.metadata.generation).collect();
        let said = current.iter().find(|it| !it.message.is_empty()).map(|it| format!(": {it}")).unwrap_or_default();
        (!current.is_empty())
            .then(|| format!("Cluster API is at work on {}, and has not got through{said}", self.title()))
    }

    /// Whether this Machine is one of its own.
    pub fn owns(&self, machine: &Self) -> bool {
        let label = |key: &str| machine.object.labels().get(&format!("cluster.x-k8s.io/{key}"));
        match self.resource.kind.as_str() {
            KUBEADM => label("control-plane").is_some(),
            "MachineDeployment" => label("deployment-name") == self.object.metadata.name.as_ref(),
            _ => false,
        }
    }

    /// The node of a Machine, or those of a MachinePool.
    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        let several = self.status()["nodeRefs"].as_array().into_iter().flatten();
        several.chain([&self.status()["nodeRef"]]).filter_map(|reference| reference["name"].as_str())
    }

    pub fn paused_reason(&self) -> Option<String> {
        (self.spec()["paused"] == true || self.object.annotations().contains_key("cluster.x-k8s.io/paused"))
            .then(|| format!("{} is paused", self.title()))
    }

    pub fn failure(&self) -> Option<String> {
        let mut holders = [self.status(), &self.status()["deprecated"]["v1beta1"]].into_iter();
        let failure = holders.find_map(|it| it["failureMessage"].as_str().or(it["failureReason"].as_str()))?;
        Some(format!("{} has failed: {failure}", self.title()))
    }

    /// Why its machines are not all as its spec has them. A count that is 0 is left out of a status.
    pub fn not_ready_reason(&self) -> Option<String> {
        let (status, wanted) = (self.status(), self.spec()["replicas"].as_i64().unwrap_or(1));
        let [all, ready] = ["replicas", "readyReplicas"].map(|key| status[key].as_i64().unwrap_or(0));
        let current = status["upToDateReplicas"].as_i64().or(status["updatedReplicas"].as_i64());
        // A MachinePool may not count them.
        let current = current.unwrap_or(if self.resource.kind == "MachinePool" { wanted } else { 0 });
        if [all, ready, current] != [wanted; 3] {
            let unready = self.condition("MachinesReady").filter(|it| it.status == "False" && !it.message.is_empty());
            let said = unready.map(|it| format!(" ({})", it.message)).unwrap_or_default();
            return Some(format!(
                "{} wants {wanted} machines: {all} exist, {current} are up to date and {ready} ready{said}",
                self.title()
            ));
        }
        let listed = status["versions"].as_array().into_iter().flatten().map(|it| &it["version"]);
        let mut running = [&status["version"]].into_iter().chain(listed).filter_map(Value::as_str);
        let old = running.find(|version| self.resource.kind == KUBEADM && !self.is_set_to(&(*version).into()))?;
        Some(format!("{} still runs {old}", self.title()))
    }

    /// Whether some of its machines were made from an earlier spec.
    pub fn has_old_machines(&self) -> bool {
        let status = self.status();
        let current = status["upToDateReplicas"].as_i64().or(status["updatedReplicas"].as_i64()).unwrap_or(0);
        current < status["replicas"].as_i64().unwrap_or(0)
    }

    /// Of a Machine: its node, and what holds the drain.
    pub fn drain(&self) -> Option<(String, String)> {
        let newer = self.condition("Deleting").filter(|it| it.status == "True" && it.reason == "DrainingNode");
        let condition = newer.or_else(|| self.condition("DrainingSucceeded").filter(|it| it.status == "False"))?;
        Some((
            self.status()["nodeRef"]["name"].as_str().map_or(self.object.name_any(), String::from),
            condition.message,
        ))
    }
}
