//! Shared by the drivers that upgrade Kubernetes itself: the versions that the nodes report decide whether it worked.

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
        resources::custom::{Conditions, custom_resource, nested_objects},
    },
};

pub const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";
pub const OS_LABEL: &str = "kubernetes.io/os";
pub const VIRTUAL_NODE_LABELS: [(&str, &str); 2] = [("type", "virtual-kubelet"), ("liqo.io/type", "virtual-node")];

custom_resource!(
    /// A Node with only the fields that the drivers read.
    Node("", "v1", "nodes") { spec: NodeSpec, status: NodeStatus }
);

nested_objects! {
    NodeSpec { unschedulable: bool, taints: Vec<Taint> }
    Taint { key: String }
    NodeStatus { conditions: Conditions, node_info: NodeInfo }
    NodeInfo { kubelet_version: String }
}

impl Node {
    /// The kubelet's version. Empty until the kubelet has reported.
    pub fn version(&self) -> Version {
        self.status.node_info.kubelet_version.as_str().into()
    }

    pub fn is_ready(&self) -> bool {
        self.status.conditions.is_true("Ready")
    }

    pub fn is_control_plane(&self) -> bool {
        self.labels().contains_key(CONTROL_PLANE_LABEL)
    }

    /// A virtual node stands for a service such as Azure Container Instances, and reports its own program's version.
    fn is_virtual(&self) -> bool {
        let has_label = |(key, value): (&str, &str)| self.labels().get(key).is_some_and(|found| found == value);
        let is_tainted = self.spec.taints.iter().any(|taint| taint.key == "virtual-kubelet.io/provider");
        is_tainted || VIRTUAL_NODE_LABELS.into_iter().any(has_label)
    }

    pub fn is_windows(&self) -> bool {
        self.labels().get(OS_LABEL).is_some_and(|os| os == "windows")
    }

    /// The kubelet's version, spelled as `to` is. RKE2's Windows kubelets omit the `+rke2r1` suffix.
    fn version_spelled_like(&self, to: &Version) -> Version {
        let omits_suffix =
            self.is_windows() && to.as_str().split_once('+').is_some_and(|(bare, _)| self.version().is_same(bare));
        if omits_suffix { to.clone() } else { self.version() }
    }

    /// A node that is not Ready may be joining or leaving, so it counts as starting and becomes a fault only over time.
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

    /// Why the node does not count as upgraded to `to`.
    pub fn not_upgraded_reason(&self, to: &Version) -> Option<String> {
        let name = self.name_any();
        match self.version_spelled_like(to) {
            version if version.as_str().is_empty() => Some(format!("node {name} reports no version")),
            version if !to.is_met_by(&version) => Some(format!("node {name} reports {version}")),
            _ => (!self.is_ready()).then(|| format!("node {name} is not Ready")),
        }
    }
}

/// The target that stands for Kubernetes itself.
/// Drivers share its name, so two of them cannot upgrade a cluster at once.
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

/// The plan of a driver that writes no annotations: the object that the attempt's start write goes to.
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

    fn from_saved_plan(plan: &Value) -> Option<Self> {
        let Some(description) = plan.as_str() else { return Self::deserialize(plan).ok() };
        // An older store holds the write's description: `set KIND NAME to VERSION` or `create KIND NAME for VERSION`.
        let mut words = description.split(' ').skip(1);
        Some(Self { kind: words.next()?.into(), name: words.next()?.into() })
    }
}

/// The plan to store for an attempt that would begin with `first_action`.
pub fn saved_plan(first_action: Option<&Action>) -> Value {
    if let Some(Action::Start(write)) = first_action { json!(FirstObject::of(write.as_ref())) } else { Value::Null }
}

/// Classifies a write as the attempt's start write or a later one.
/// A write to another object than the planned object shows that the start write was already applied.
pub fn start_or_advance(write: Box<dyn Effect>, context: &AttemptContext<'_>) -> Action {
    if context.has_started || FirstObject::from_saved_plan(context.saved_plan) != FirstObject::of(write.as_ref()) {
        Action::Advance(write)
    } else {
        Action::Start(write)
    }
}

/// The lowest version. Versions without a major and a minor number are ignored.
pub fn oldest(versions: impl IntoIterator<Item = Version>) -> Option<Version> {
    versions
        .into_iter()
        .filter(|version| version.major_minor().is_some())
        .reduce(|oldest, version| if oldest.is_after(&version) { version } else { oldest })
}

/// A version that a cluster reports, spelled as the fleet file spells it: `1.33` for `v1.33.4-eks-1`, for example.
pub fn version_as_written(reported: &Version, to: &Version, last_change: Option<&VersionChange>) -> Version {
    let mut known = [to].into_iter().chain(last_change.map(|last| &last.to));
    known.find(|version| version.is_met_by(reported)).cloned().unwrap_or_else(|| reported.with_precision_of(to))
}

/// The nodes of a cluster that an upgrade applies to.

#[derive(Default)]
pub struct Nodes {
    pub all: Vec<Arc<Node>>,
    /// One warning for each kind of node that was excluded from `all`.
    pub exclusion_warnings: Vec<String>,
}

impl Nodes {
    pub async fn read(reader: &mut Reader) -> Result<Self, ApiError> {
        let nodes = Self { all: reader.list("", Filter::All).await?, exclusion_warnings: Vec::new() };
        Ok(nodes.excluding(Node::is_virtual, "virtual nodes have no kubelet to upgrade, and are left out"))
    }

    /// Removes the matching nodes, and adds a warning that gives `reason` and names them.
    pub fn excluding(mut self, is_excluded: impl Fn(&Node) -> bool, reason: &str) -> Self {
        let excluded: Vec<_> = self.all.extract_if(.., |node| is_excluded(node)).collect();
        if !excluded.is_empty() {
            let names = short_list(excluded.iter().map(|node| format!("{} ({})", node.name_any(), node.version())));
            self.exclusion_warnings.push(one_line(&format!("{reason}: {names}")));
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

    /// Whether every kubelet that has reported is on this version, whether or not its node is Ready.
    pub fn all_run_version(&self, to: &Version) -> bool {
        self.versions_spelled_like(to).all(|version| to.is_met_by(&version))
    }

    pub fn not_upgraded_reason(&self, to: &Version) -> Option<String> {
        let reasons: Vec<_> = self.all.iter().filter_map(|node| node.not_upgraded_reason(to)).collect();
        (!reasons.is_empty()).then(|| short_list(reasons))
    }

    /// Like [`Self::not_upgraded_reason`], but only while a kubelet is on another version or no kubelet has reported.
    /// After that, [`Self::instances`] reports the nodes that are not Ready.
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

    /// The cluster's status. An upgrade starts from the version `control_plane`, or from the oldest node's version if
    /// the control plane is already on `to`.
    pub fn target_status(
        &self,
        position: VersionPosition,
        control_plane: &Version,
        to: &Version,
        last_change: Option<&VersionChange>,
    ) -> TargetStatus {
        let as_written = |reported: &Version| version_as_written(reported, to, last_change);
        let versions: Vec<_> =
            self.versions_spelled_like(to).chain([control_plane.clone()]).map(|version| as_written(&version)).collect();
        let oldest_outdated = oldest(versions.iter().filter(|version| *version != to).cloned());
        let set_to = as_written(control_plane);
        let from = if set_to == *to { oldest_outdated.unwrap_or(to.clone()) } else { set_to.clone() };
        let problem = if position == VersionPosition::OnVersion { self.not_upgraded_reason(to) } else { None };
        TargetStatus {
            running: oldest(versions.clone()).unwrap_or(from.clone()),
            versions,
            instances: (!self.all.is_empty()).then(|| self.instances()),
            set_to,
            unhealthy: problem.map(|message| Wait::new(Reason::Unhealthy, message)),
            ..TargetStatus::healthy(position, &from)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::write::{ObjectAddress, Write};

    #[test]
    fn the_first_object_is_read_from_a_saved_plan_or_from_an_older_stores_description() {
        let write = Write::create(ObjectAddress::new::<Node>("", "a"), json!({}), "any words".into());
        let object = FirstObject::of(&write);
        assert_eq!(FirstObject::from_saved_plan(&saved_plan(Some(&Action::start(write)))), object);
        assert_eq!(FirstObject::from_saved_plan(&json!("set Node a to v1.34.3")), object);
        assert_ne!(FirstObject::from_saved_plan(&json!("create Node b for v1.34.3")), object);
        assert_eq!(FirstObject::from_saved_plan(&Value::Null), None);
    }
}
