//! A Cluster with its children, its Machines and its nodes, and what they show about an upgrade.

use kube::ResourceExt;

use super::object::{ClusterApiObject, MachineDrain};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        types::version::Version,
    },
    drivers::common::nodes::{Node, Nodes},
    k8s::connect::kubeconfig::Endpoint,
};

/// One read of a Cluster API Cluster. Its children are its control plane, MachineDeployments and MachinePools.
pub struct ClusterApiObservation {
    pub management: Endpoint,
    pub cluster: ClusterApiObject,
    /// `None` for a control plane of another kind than KubeadmControlPlane, which only the topology can upgrade.
    pub control_plane: Option<ClusterApiObject>,
    /// The MachineDeployments and MachinePools.
    pub workers: Vec<ClusterApiObject>,
    pub machines: Vec<ClusterApiObject>,
    pub nodes: Nodes,
}

impl ClusterApiObservation {
    pub fn has_topology(&self) -> bool {
        self.cluster.version().is_some()
    }

    /// The object that the start write goes to: the Cluster if it has a topology, or else the control plane.
    pub fn first_object(&self) -> &ClusterApiObject {
        match &self.control_plane {
            Some(control_plane) if !self.has_topology() => control_plane,
            _ => &self.cluster,
        }
    }

    pub fn children(&self) -> impl Iterator<Item = &ClusterApiObject> {
        self.control_plane.iter().chain(&self.workers)
    }

    fn cluster_and_children(&self) -> impl Iterator<Item = &ClusterApiObject> {
        [&self.cluster].into_iter().chain(self.children())
    }

    /// A message if the nodes do not belong to the Cluster that the settings name.
    /// With a wrong name, the driver would upgrade another cluster, during this cluster's window.
    pub fn wrong_cluster_reason(&self) -> Option<String> {
        let expected = [self.cluster.object.namespace().unwrap_or_default(), self.cluster.object.name_any()];
        let cluster_of = |node: &Node| {
            let annotation = |key| node.annotations().get(&format!("cluster.x-k8s.io/cluster-{key}")).cloned();
            Some([annotation("namespace")?, annotation("name")?])
        };
        let found: Vec<_> = self.nodes.all.iter().filter_map(|node| cluster_of(node)).collect();
        if !found.contains(&expected) {
            let other = found.first().map_or("no Cluster".into(), |cluster| format!("Cluster {}", cluster.join("/")));
            return Some(format!(
                "the nodes belong to {other}, and not to {}; check `namespace` and `name`",
                expected.join("/")
            ));
        }
        // Another management cluster may have a Cluster of the same name.
        let machine_nodes: Vec<_> =
            self.machines.iter().filter_map(|machine| machine.status()["nodeRef"]["name"].as_str()).collect();
        if machine_nodes.is_empty()
            || self.nodes.all.iter().any(|node| machine_nodes.contains(&node.name_any().as_str()))
        {
            return None;
        }
        Some(format!("no Machine of {} is one of this cluster's nodes; check `management`", expected.join("/")))
    }

    pub fn drains(&self) -> impl Iterator<Item = MachineDrain> {
        self.machines.iter().filter_map(ClusterApiObject::drain)
    }

    /// Whether the object is paused, by itself or through the Cluster.
    pub fn is_paused(&self, object: &ClusterApiObject) -> bool {
        object.is_paused() || self.cluster.is_paused()
    }

    /// A message that names the first paused object.
    pub fn paused_reason(&self) -> Option<String> {
        let paused = self.cluster_and_children().find(|object| object.is_paused())?;
        Some(format!("{} is paused", paused.title()))
    }

    /// The objects whose status is older than their spec.
    /// A paused object's status stays stale, so it is not waited for.
    pub fn stale_objects(&self) -> impl Iterator<Item = &ClusterApiObject> {
        self.cluster_and_children().filter(|object| object.stale_reason().is_some() && !self.is_paused(object))
    }

    fn machines_of<'a>(&'a self, child: &'a ClusterApiObject) -> impl Iterator<Item = &'a ClusterApiObject> {
        self.machines.iter().filter(|machine| child.owns(machine))
    }

    fn nodes_of(&self, child: &ClusterApiObject) -> Nodes {
        let names: Vec<_> = self.machines_of(child).chain([child]).flat_map(ClusterApiObject::node_names).collect();
        self.nodes.filtered(|node| names.contains(&node.name_any().as_str()))
    }

    /// A message while one of the child's nodes reports another version than `to`.
    pub fn outdated_nodes_reason(&self, child: &ClusterApiObject, to: &Version) -> Option<String> {
        let nodes = self.nodes_of(child);
        if nodes.all_run_version(to) { None } else { nodes.not_upgraded_reason(to) }
    }

    /// A message while a child that is set to `to` has a machine to replace. The child's counts cannot show that:
    /// a MachineDeployment repeats its old counts for a moment, and a MachinePool's counts ignore versions.
    pub fn outdated_machine_reason(&self, child: &ClusterApiObject, to: &Version) -> Option<String> {
        if child.resource.kind == "MachinePool" {
            return Some(format!("in {}, {}", child.title(), self.outdated_nodes_reason(child, to)?));
        }
        let old = self.machines_of(child).find(|machine| machine.version().is_some() && !machine.is_set_to(to))?;
        Some(format!("{} still has {}, on {}", child.title(), old.title(), old.version()?))
    }

    /// Why the children that are set to `to` have not finished.
    pub fn unfinished_reason(&self, to: &Version) -> Option<String> {
        self.children()
            .filter(|child| child.is_set_to(to))
            .find_map(|child| child.not_ready_reason().or_else(|| self.outdated_machine_reason(child, to)))
    }

    /// A terminal failure of the Cluster, of a child, or of a new Machine.
    pub fn failure(&self, to: &Version) -> Option<String> {
        if let Some(failure) = self.cluster_and_children().find_map(ClusterApiObject::failure) {
            return Some(failure);
        }
        // Once every kubelet is upgraded, a failed Machine is not part of the upgrade: an autoscaler has added it.
        if self.nodes.all_run_version(to) {
            return None;
        }
        self.machines
            .iter()
            .filter(|machine| machine.is_set_to(to) && machine.object.metadata.deletion_timestamp.is_none())
            .find_map(ClusterApiObject::failure)
    }

    /// A message while the topology controller has not finished.
    pub fn topology_wait(&self) -> Option<String> {
        if !self.has_topology() || self.cluster.is_paused() {
            return None;
        }
        match self.cluster.condition("TopologyReconciled") {
            Some(condition) if condition.status == "True" => None,
            Some(condition) => Some(format!("the Cluster has {condition}")),
            None => Some("the Cluster's topology is not reconciled".into()),
        }
    }

    /// One instance for each node, one for the Cluster, and one for each child.
    pub fn instances(&self) -> Vec<Instance> {
        let instance = |object: &ClusterApiObject, not_ready: Option<String>| {
            let state = match (object.failure(), not_ready) {
                (Some(failure), _) => InstanceState::Failing(failure),
                (None, Some(reason)) => InstanceState::Starting(reason),
                (None, None) => InstanceState::Ready,
            };
            Instance::named(object.title(), state)
        };
        let mut instances = self.nodes.instances();
        instances.push(instance(&self.cluster, self.topology_wait()));
        instances.extend(self.children().map(|child| instance(child, child.not_ready_reason())));
        instances
    }
}
