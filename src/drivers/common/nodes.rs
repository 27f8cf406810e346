//! What the drivers of Kubernetes itself share: nodes have the last word.

use std::sync::Arc;

use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    domain::{
        health::{Instance, InstanceState},
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            names::short_list,
            version::Version,
            wait::{Reason, Wait, one_line},
        },
        upgrade::{VersionChange, attempt::Progress},
    },
    drivers::{Action, AttemptContext, Effect, TargetObject},
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, Reader},
        resources::custom::{Conditions, custom_resource, parts},
    },
};

pub const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";
pub const OS_LABEL: &str = "kubernetes.io/os";
pub const VIRTUAL_NODE_LABELS: [(&str, &str); 2] = [("type", "virtual-kubelet"), ("liqo.io/type", "virtual-node")];

custom_resource!(Node("", "v1", "nodes") { spec: NodeSpec, status: NodeStatus });

parts! {
    NodeSpec { unschedulable: bool, taints: Vec<Taint> }
    Taint { key: String }
    NodeStatus { conditions: Conditions, node_info: NodeInfo }
    NodeInfo { kubelet_version: String }
}

impl Node {
    pub fn version(&self) -> Version {
        self.status.node_info.kubelet_version.as_str().into()
    }

    pub fn is_ready(&self) -> bool {
        self.status.conditions.is_true("Ready")
    }

    pub fn is_control_plane(&self) -> bool {
        self.labels().contains_key(CONTROL_PLANE_LABEL)
    }

    /// It stands for a service such as Azure Container Instances, and its version is that of its own program.
    fn is_virtual(&self) -> bool {
        let has = |(key, value): (&str, &str)| self.labels().get(key).is_some_and(|found| found == value);
        let is_tainted = self.spec.taints.iter().any(|taint| taint.key == "virtual-kubelet.io/provider");
        is_tainted || VIRTUAL_NODE_LABELS.into_iter().any(has)
    }

    pub fn is_windows(&self) -> bool {
        self.labels().get(OS_LABEL).is_some_and(|os| os == "windows")
    }

    /// Its version as `to` would spell it. RKE2's Windows kubelets leave the `+rke2r1` out.
    fn version_spelled_like(&self, to: &Version) -> Version {
        let is_bare =
            self.is_windows() && to.as_str().split_once('+').is_some_and(|(bare, _)| self.version().is_same(bare));
        if is_bare { to.clone() } else { self.version() }
    }

    /// A node that is not Ready may be joining or leaving, so only time makes that a fault.
    fn instance(&self) -> Instance {
        let name = format!("node {}", self.name_any());
        let state = match self.status.conditions.get("Ready") {
            _ if self.version().as_str().is_empty() => InstanceState::Starting(format!("{name} reports no version")),
            _ if self.is_ready() => InstanceState::Ready,
            Some(ready) if !ready.message.is_empty() => {
                InstanceState::Starting(format!("{name} is not Ready: {}", ready.message))
            }
            _ => InstanceState::Starting(format!("{name} is not Ready")),
        };
        Instance::named(name, state)
    }

    /// What it lacks to count as upgraded.
    pub fn not_upgraded_reason(&self, to: &Version) -> Option<String> {
        let name = self.name_any();
        match self.version_spelled_like(to) {
            version if version.as_str().is_empty() => Some(format!("node {name} reports no version")),
            version if !to.is_met_by(&version) => Some(format!("node {name} reports {version}")),
            _ => (!self.is_ready()).then(|| format!("node {name} is not Ready")),
        }
    }
}

/// One name for it, so that two drivers cannot move it at once.
pub fn target() -> TargetObject {
    TargetObject {
        api_version: "v1".into(),
        kind: "Cluster".into(),
        namespace: String::new(),
        name: "kubernetes".into(),
    }
}

pub fn permissions() -> Vec<Permission> {
    Permission::for_verbs(&["list", "watch"], "", "nodes", "")
}

/// The plan of a driver with no marks: the object that the opening write goes to.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct FirstObject {
    kind: String,
    name: String,
}

impl FirstObject {
    fn of(write: &dyn Effect) -> Option<Self> {
        let (kind, name) = write.as_kubernetes_write()?.object();
        Some(Self { kind: kind.into(), name: name.into() })
    }

    fn stored(saved: &Value) -> Option<Self> {
        let Some(sentence) = saved.as_str() else { return Self::deserialize(saved).ok() };
        // An older store has `set KIND NAME to VERSION` or `create KIND NAME for VERSION`.
        let mut words = sentence.split(' ').skip(1);
        Some(Self { kind: words.next()?.into(), name: words.next()?.into() })
    }
}

/// What to store as the plan, if `step` is the first.
pub fn saved_plan(step: Option<&Action>) -> Value {
    if let Some(Action::Start(write)) = step { json!(FirstObject::of(write.as_ref())) } else { Value::Null }
}

/// A write to any other object than the planned one shows that the planned write has landed.
pub fn start_or_advance(write: Box<dyn Effect>, goal: &AttemptContext<'_>) -> Action {
    if goal.has_started || FirstObject::stored(goal.saved_plan) != FirstObject::of(write.as_ref()) {
        Action::Advance(write)
    } else {
        Action::Start(write)
    }
}

pub fn oldest(versions: impl IntoIterator<Item = Version>) -> Option<Version> {
    versions.into_iter().filter(|it| it.major_minor().is_some()).reduce(|a, b| if a.is_after(&b) { b } else { a })
}

/// A version that a cluster reports, in the words of the fleet file where those fit it.
pub fn version_as_written(found: &Version, to: &Version, last_move: Option<&VersionChange>) -> Version {
    let mut known = [to].into_iter().chain(last_move.map(|last| &last.to));
    known.find(|it| it.is_met_by(found)).cloned().unwrap_or_else(|| found.with_precision_of(to))
}

#[derive(Default)]
pub struct Nodes {
    pub all: Vec<Arc<Node>>,
    /// A sentence for each kind of node that is not among them.
    pub exclusion_warnings: Vec<String>,
}

impl Nodes {
    pub async fn read(reader: &mut Reader) -> Result<Self, ApiError> {
        let nodes = Self { all: reader.list("", Filter::All).await?, exclusion_warnings: Vec::new() };
        Ok(nodes.excluding(Node::is_virtual, "virtual nodes have no kubelet to upgrade, and are left out"))
    }

    pub fn excluding(mut self, is_left_out: impl Fn(&Node) -> bool, why: &str) -> Self {
        let gone: Vec<_> = self.all.extract_if(.., |node| is_left_out(node)).collect();
        if !gone.is_empty() {
            let names = short_list(gone.iter().map(|node| format!("{} ({})", node.name_any(), node.version())));
            self.exclusion_warnings.push(one_line(&format!("{why}: {names}")));
        }
        self
    }

    pub fn filtered(&self, is_wanted: impl Fn(&Node) -> bool) -> Self {
        Self { all: self.all.iter().filter(|node| is_wanted(node)).cloned().collect(), exclusion_warnings: Vec::new() }
    }

    fn versions_spelled_like(&self, to: &Version) -> impl Iterator<Item = Version> {
        self.all.iter().map(|node| node.version_spelled_like(to)).filter(|version| !version.as_str().is_empty())
    }

    pub fn versions(&self) -> impl Iterator<Item = Version> {
        self.all.iter().map(|node| node.version()).filter(|version| !version.as_str().is_empty())
    }

    /// Whether every kubelet that has reported is on this version, well or not.
    pub fn all_run_version(&self, to: &Version) -> bool {
        self.versions_spelled_like(to).all(|version| to.is_met_by(&version))
    }

    pub fn not_upgraded_reason(&self, to: &Version) -> Option<String> {
        let lacks: Vec<_> = self.all.iter().filter_map(|node| node.not_upgraded_reason(to)).collect();
        (!lacks.is_empty()).then(|| short_list(lacks))
    }

    /// The same, but only while a kubelet is on another version, or none has reported. The rest is up to [`Self::instances`].
    pub fn outdated_reason(&self, to: &Version) -> Option<String> {
        if self.all_run_version(to) && self.versions().next().is_some() { None } else { self.not_upgraded_reason(to) }
    }

    pub fn instances(&self) -> Vec<Instance> {
        self.all.iter().filter(|node| node.metadata.deletion_timestamp.is_none()).map(|node| node.instance()).collect()
    }

    pub fn progress(&self, to: &Version) -> Progress {
        let count = |nodes: usize| u32::try_from(nodes).unwrap_or(u32::MAX);
        Progress {
            done: count(self.all.iter().filter(|node| node.not_upgraded_reason(to).is_none()).count()),
            total: count(self.all.len()),
        }
    }

    /// `control_plane` is the version that a move would leave, unless it is `to` already.
    pub fn target_status(
        &self,
        position: VersionPosition,
        control_plane: &Version,
        to: &Version,
        last_move: Option<&VersionChange>,
    ) -> TargetStatus {
        let written = |found: &Version| version_as_written(found, to, last_move);
        let versions: Vec<_> =
            self.versions_spelled_like(to).chain([control_plane.clone()]).map(|it| written(&it)).collect();
        let behind = oldest(versions.iter().filter(|version| *version != to).cloned());
        let set_to = written(control_plane);
        let from = if set_to == *to { behind.unwrap_or(to.clone()) } else { set_to.clone() };
        let has_arrived = position == VersionPosition::Arrived;
        TargetStatus {
            running: oldest(versions.clone()).unwrap_or(from.clone()),
            versions,
            instances: (!self.all.is_empty()).then(|| self.instances()),
            set_to,
            unhealthy: self
                .not_upgraded_reason(to)
                .filter(|_| has_arrived)
                .map(|lack| Wait::new(Reason::Unhealthy, lack)),
            ..TargetStatus::healthy(position, &from)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::write::{ObjectAddress, Write};

    #[test]
    fn a_plan_names_its_object_whatever_the_write_is_called_and_a_stored_sentence_does_too() {
        let write = Write::create(ObjectAddress::new::<Node>("", "a"), json!({}), "any words".into());
        let object = FirstObject::of(&write);
        assert_eq!(FirstObject::stored(&saved_plan(Some(&Action::start(write)))), object);
        assert_eq!(FirstObject::stored(&json!("set Node a to v1.34.3")), object);
        assert_ne!(FirstObject::stored(&json!("create Node b for v1.34.3")), object);
        assert_eq!(FirstObject::stored(&Value::Null), None);
    }
}
