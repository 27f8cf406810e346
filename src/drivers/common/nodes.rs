//! What the drivers of Kubernetes itself share: nodes have the last word.

use std::sync::Arc;

use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    domain::{
        health::{Part, PartState},
        reconcile::target_status::{Position, Survey},
        types::{
            names::some_of,
            version::Version,
            wait::{Reason, Wait, one_line},
        },
        upgrade::{Move, attempt::Progress},
    },
    drivers::{Effect, Goal, Step, Target},
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, Reader},
        resources::custom::{Conditions, custom_resource, parts},
    },
};

pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
pub const OS: &str = "kubernetes.io/os";
pub const VIRTUAL_LABELS: [(&str, &str); 2] = [("type", "virtual-kubelet"), ("liqo.io/type", "virtual-node")];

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
        self.labels().contains_key(CONTROL_PLANE)
    }

    /// It stands for a service such as Azure Container Instances, and its version is that of its own program.
    fn is_virtual(&self) -> bool {
        let has = |(key, value): (&str, &str)| self.labels().get(key).is_some_and(|found| found == value);
        let is_tainted = self.spec.taints.iter().any(|taint| taint.key == "virtual-kubelet.io/provider");
        is_tainted || VIRTUAL_LABELS.into_iter().any(has)
    }

    pub fn is_windows(&self) -> bool {
        self.labels().get(OS).is_some_and(|os| os == "windows")
    }

    /// Its version as `to` would spell it. RKE2's Windows kubelets leave the `+rke2r1` out.
    fn version_beside(&self, to: &Version) -> Version {
        let is_bare =
            self.is_windows() && to.as_str().split_once('+').is_some_and(|(bare, _)| self.version().is_same(bare));
        if is_bare { to.clone() } else { self.version() }
    }

    /// A node that is not Ready may be joining or leaving, so only time makes that a fault.
    fn part(&self) -> Part {
        let name = format!("node {}", self.name_any());
        let state = match self.status.conditions.get("Ready") {
            _ if self.version().as_str().is_empty() => PartState::Starting(format!("{name} reports no version")),
            _ if self.is_ready() => PartState::Ready,
            Some(ready) if !ready.message.is_empty() => {
                PartState::Starting(format!("{name} is not Ready: {}", ready.message))
            }
            _ => PartState::Starting(format!("{name} is not Ready")),
        };
        Part::named(name, state)
    }

    /// What it lacks to count as upgraded.
    pub fn lack(&self, to: &Version) -> Option<String> {
        let name = self.name_any();
        match self.version_beside(to) {
            version if version.as_str().is_empty() => Some(format!("node {name} reports no version")),
            version if !to.is_met_by(&version) => Some(format!("node {name} reports {version}")),
            _ => (!self.is_ready()).then(|| format!("node {name} is not Ready")),
        }
    }
}

/// One name for it, so that two drivers cannot move it at once.
pub fn target() -> Target {
    Target { api_version: "v1".into(), kind: "Cluster".into(), namespace: String::new(), name: "kubernetes".into() }
}

pub fn permissions() -> Vec<Permission> {
    Permission::each(&["list", "watch"], "", "nodes", "")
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
pub fn plan(step: Option<&Step>) -> Value {
    if let Some(Step::Open(write)) = step { json!(FirstObject::of(write.as_ref())) } else { Value::Null }
}

/// A write to any other object than the planned one shows that the planned write has landed.
pub fn open_or_release(write: Box<dyn Effect>, goal: &Goal<'_>) -> Step {
    if goal.landed || FirstObject::stored(goal.saved) != FirstObject::of(write.as_ref()) {
        Step::Release(write)
    } else {
        Step::Open(write)
    }
}

pub fn oldest(versions: impl IntoIterator<Item = Version>) -> Option<Version> {
    versions.into_iter().filter(|it| it.minor().is_some()).reduce(|a, b| if a.is_after(&b) { b } else { a })
}

/// A version that a cluster reports, in the words of the fleet file where those fit it.
pub fn as_written(found: &Version, to: &Version, last_move: Option<&Move>) -> Version {
    let mut known = [to].into_iter().chain(last_move.map(|last| &last.to));
    known.find(|it| it.is_met_by(found)).cloned().unwrap_or_else(|| found.cut_like(to))
}

#[derive(Default)]
pub struct Nodes {
    pub all: Vec<Arc<Node>>,
    /// A sentence for each kind of node that is not among them.
    pub left_out: Vec<String>,
}

impl Nodes {
    pub async fn read(reader: &mut Reader) -> Result<Self, ApiError> {
        let nodes = Self { all: reader.list("", Filter::All).await?, left_out: Vec::new() };
        Ok(nodes.without(Node::is_virtual, "virtual nodes have no kubelet to upgrade, and are left out"))
    }

    pub fn without(mut self, is_left_out: impl Fn(&Node) -> bool, why: &str) -> Self {
        let gone: Vec<_> = self.all.extract_if(.., |node| is_left_out(node)).collect();
        if !gone.is_empty() {
            let names = some_of(gone.iter().map(|node| format!("{} ({})", node.name_any(), node.version())));
            self.left_out.push(one_line(&format!("{why}: {names}")));
        }
        self
    }

    pub fn only(&self, is_wanted: impl Fn(&Node) -> bool) -> Self {
        Self { all: self.all.iter().filter(|node| is_wanted(node)).cloned().collect(), left_out: Vec::new() }
    }

    fn versions_beside(&self, to: &Version) -> impl Iterator<Item = Version> {
        self.all.iter().map(|node| node.version_beside(to)).filter(|version| !version.as_str().is_empty())
    }

    pub fn versions(&self) -> impl Iterator<Item = Version> {
        self.all.iter().map(|node| node.version()).filter(|version| !version.as_str().is_empty())
    }

    /// Whether every kubelet that has reported is on this version, well or not.
    pub fn run(&self, to: &Version) -> bool {
        self.versions_beside(to).all(|version| to.is_met_by(&version))
    }

    pub fn lack(&self, to: &Version) -> Option<String> {
        let lacks: Vec<_> = self.all.iter().filter_map(|node| node.lack(to)).collect();
        (!lacks.is_empty()).then(|| some_of(lacks))
    }

    /// The same, but only while a kubelet is on another version, or none has reported. The rest is up to [`Self::parts`].
    pub fn behind(&self, to: &Version) -> Option<String> {
        if self.run(to) && self.versions().next().is_some() { None } else { self.lack(to) }
    }

    pub fn parts(&self) -> Vec<Part> {
        self.all.iter().filter(|node| node.metadata.deletion_timestamp.is_none()).map(|node| node.part()).collect()
    }

    pub fn progress(&self, to: &Version) -> Progress {
        let count = |nodes: usize| u32::try_from(nodes).unwrap_or(u32::MAX);
        Progress {
            done: count(self.all.iter().filter(|node| node.lack(to).is_none()).count()),
            total: count(self.all.len()),
        }
    }

    /// `control_plane` is the version that a move would leave, unless it is `to` already.
    pub fn survey(
        &self,
        position: Position,
        control_plane: &Version,
        to: &Version,
        last_move: Option<&Move>,
    ) -> Survey {
        let written = |found: &Version| as_written(found, to, last_move);
        let versions: Vec<_> = self.versions_beside(to).chain([control_plane.clone()]).map(|it| written(&it)).collect();
        let behind = oldest(versions.iter().filter(|version| *version != to).cloned());
        let set_to = written(control_plane);
        let from = if set_to == *to { behind.unwrap_or(to.clone()) } else { set_to.clone() };
        let has_arrived = position == Position::Arrived;
        Survey {
            running: oldest(versions.clone()).unwrap_or(from.clone()),
            versions,
            parts: (!self.all.is_empty()).then(|| self.parts()),
            set_to,
            unhealthy: self.lack(to).filter(|_| has_arrived).map(|lack| Wait::new(Reason::Unhealthy, lack)),
            ..Survey::plain(position, &from)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::write::{Address, Write};

    #[test]
    fn a_plan_names_its_object_whatever_the_write_is_called_and_a_stored_sentence_does_too() {
        let write = Write::create(Address::new::<Node>("", "a"), json!({}), "any words".into());
        let object = FirstObject::of(&write);
        assert_eq!(FirstObject::stored(&plan(Some(&Step::open(write)))), object);
        assert_eq!(FirstObject::stored(&json!("set Node a to v1.34.3")), object);
        assert_ne!(FirstObject::stored(&json!("create Node b for v1.34.3")), object);
        assert_eq!(FirstObject::stored(&Value::Null), None);
    }
}
