//! Cluster API for one cluster, with a node for its control plane and one for each of two MachineDeployments.

use kube::Client;
use serde_json::{Value, json};

use super::nodes;
use crate::{
    domain::types::names::short_hash,
    sim::{
        Faults,
        kinds::{self, ResourceKind},
        remote::{JsonApi, Reconcile, name, set_condition, text},
    },
};

/// The name of the Cluster object. The control plane and each MachineDeployment are named after their node.
pub const NAME: &str = "main";

/// The stand-in for Cluster API's controllers.
#[derive(Clone)]
pub struct ClusterApi {
    pub clusters: JsonApi,
    pub control_planes: JsonApi,
    pub deployments: JsonApi,
    pub pools: JsonApi,
    pub machines: JsonApi,
    pub nodes: JsonApi,
    namespace: String,
    is_v1beta1: bool,
}

fn desired_version(child: &Value) -> &str {
    child["spec"]["version"].as_str().unwrap_or(text(&child["spec"]["template"]["spec"]["version"]))
}

impl ClusterApi {
    /// `kinds` must be in the order of [`kinds::CLUSTER_API`].
    pub fn new(management: &Client, namespace: &str, kinds: [&'static ResourceKind; 5], member: &Client) -> Self {
        let [clusters, control_planes, deployments, pools, machines] =
            kinds.map(|kind| JsonApi::new(management, kind, namespace));
        let nodes = JsonApi::new(member, kinds::NODE, "");
        let is_v1beta1 = kinds[0].api_version.ends_with("v1beta1");
        Self {
            clusters,
            control_planes,
            deployments,
            pools,
            machines,
            nodes,
            namespace: namespace.to_owned(),
            is_v1beta1,
        }
    }

    pub fn watched(&self) -> [JsonApi; 4] {
        [&self.clusters, &self.control_planes, &self.deployments, &self.pools].map(JsonApi::clone)
    }

    fn reference(&self, group: &str, kind: &str, name: &str) -> Value {
        let group = format!("{group}.cluster.x-k8s.io");
        if self.is_v1beta1 {
            json!({"apiVersion": format!("{group}/v1beta1"), "kind": kind, "name": name})
        } else {
            json!({"apiGroup": group, "kind": kind, "name": name})
        }
    }

    /// Creates the nodes and the Cluster API objects. `version` must include its leading `v`.
    pub async fn install(&self, version: &str, has_topology: bool) -> kube::Result<()> {
        let owner =
            json!({"cluster.x-k8s.io/cluster-name": NAME, "cluster.x-k8s.io/cluster-namespace": self.namespace});
        nodes::install(&self.nodes, version, owner).await?;
        let metadata = json!({"labels": {"cluster.x-k8s.io/cluster-name": NAME}});
        let template = json!({"infrastructureRef": self.reference("infrastructure", "DockerMachineTemplate", NAME)});
        let mut control_plane = json!({"replicas": 1, "version": version, "machineTemplate": {"spec": template}});
        let mut topology = json!({"version": version, "classRef": {"name": "stock"}});
        if self.is_v1beta1 {
            control_plane["machineTemplate"] = template.clone();
            control_plane["kubeadmConfigSpec"] = json!({});
            topology = json!({"version": version, "class": "stock"});
        }
        self.control_planes.create(nodes::SERVER, json!({"metadata": metadata, "spec": control_plane})).await?;
        for agent in nodes::AGENTS {
            let mut machine = json!({"clusterName": NAME, "version": version, "bootstrap": {"dataSecretName": NAME}});
            json_patch::merge(&mut machine, &template);
            let spec = json!({"clusterName": NAME, "replicas": 1, "selector": {}, "template": {"spec": machine}});
            self.deployments.create(agent, json!({"metadata": metadata, "spec": spec})).await?;
        }
        let mut spec = json!({"controlPlaneRef": self.reference("controlplane", "KubeadmControlPlane", nodes::SERVER)});
        json_patch::merge(&mut spec, &json!({"topology": has_topology.then_some(topology)}));
        self.clusters.create(NAME, json!({"spec": spec})).await?;
        while self.reconcile(&Faults::default()).await? {}
        Ok(())
    }

    /// Adds a MachinePool with one node of the same name.
    pub async fn add_pool(&self, pool: &str, version: &str) -> kube::Result<()> {
        self.nodes.create(pool, json!({"status": nodes::status(version)})).await?;
        let spec = json!({"clusterName": NAME, "replicas": 1, "template": {"spec": {"version": version}}});
        self.pools
            .create(pool, json!({"metadata": {"labels": {"cluster.x-k8s.io/cluster-name": NAME}}, "spec": spec}))
            .await
    }

    fn counts(&self, all: usize) -> Value {
        let current = if self.is_v1beta1 { "updatedReplicas" } else { "upToDateReplicas" };
        json!({"replicas": all, "readyReplicas": 1, current: 1})
    }

    /// Sets the node's kubelet version, and returns whether it changed. An unsigned version imitates a pinned machine
    /// image, so the kubelet keeps its version.
    async fn upgrade_kubelet(&self, node: &str, version: &str, faults: &Faults) -> kube::Result<bool> {
        let changes = !faults.unsigned.contains(version) && nodes::version(&self.nodes.get(node).await?) != version;
        if changes {
            nodes::set_version(&self.nodes, node, version).await?;
        }
        Ok(changes)
    }

    /// Takes one step in upgrading a MachinePool, which reports all its replicas as up to date regardless of their version.
    async fn roll_pool(&self, pool: &Value, faults: &Faults) -> kube::Result<bool> {
        let mut status = self.counts(1);
        status["observedGeneration"] = pool["metadata"]["generation"].clone();
        status["nodeRefs"] = json!([{"name": name(pool)}]);
        if self.pools.set_status(pool, status).await? {
            return Ok(true);
        }
        Ok(!faults.hanging.contains(name(pool))
            && self.upgrade_kubelet(name(pool), desired_version(pool), faults).await?)
    }

    /// Takes one step in replacing the Machine of a control plane or MachineDeployment. Returns whether anything changed.
    async fn roll(&self, api: &JsonApi, child: &Value, faults: &Faults) -> kube::Result<bool> {
        // The first status about a new spec still has the replica counts of the old spec.
        if api.set_status(child, json!({"observedGeneration": child["metadata"]["generation"]})).await? {
            return Ok(true);
        }
        let node = name(child);
        let version = desired_version(child);
        let mut owned = self.machines.list().await?;
        owned.retain(|machine| name(machine).starts_with(node));
        let Some(new) = owned.iter().find(|machine| desired_version(machine) == version) else {
            let role = if node == nodes::SERVER { "control-plane" } else { "deployment-name" };
            let labels = json!({"cluster.x-k8s.io/cluster-name": NAME, format!("cluster.x-k8s.io/{role}"): node});
            let infrastructure = self.reference("infrastructure", "DockerMachine", node);
            let spec = json!({"clusterName": NAME, "version": version, "bootstrap": {"dataSecretName": NAME}, "infrastructureRef": infrastructure});
            self.machines
                .create(
                    &format!("{node}-{}", short_hash(version)),
                    json!({"metadata": {"labels": labels}, "spec": spec}),
                )
                .await?;
            api.set_status(child, self.counts(owned.len() + 1)).await?;
            return Ok(true);
        };
        // Only the Machine reports the failure. Its owner does not.
        if faults.crashing.contains(version) {
            let failure = json!({"failureMessage": "no image for this version"});
            let status = if self.is_v1beta1 { failure } else { json!({"deprecated": {"v1beta1": failure}}) };
            return self.machines.set_status(new, status).await;
        }
        if faults.hanging.contains(version) || faults.hanging.contains(node) {
            return Ok(false);
        }
        let mut changed = self.upgrade_kubelet(node, version, faults).await?;
        changed |= self.machines.set_status(new, json!({"nodeRef": {"name": node}})).await?;
        for old in owned.iter().filter(|machine| desired_version(machine) != version) {
            self.machines.delete(name(old)).await?;
        }
        let mut status = self.counts(1);
        if node == nodes::SERVER {
            status["version"] = version.into();
        }
        Ok(api.set_status(child, status).await? || changed)
    }
}

impl Reconcile for ClusterApi {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let cluster = self.clusters.get(NAME).await?;
        let control_plane = self.control_planes.get(nodes::SERVER).await?;
        if cluster.is_null() {
            return Ok(false);
        }
        // `observedGeneration` stays behind for the whole pause.
        if cluster["spec"]["paused"] == true {
            let mut status = json!({"conditions": cluster["status"]["conditions"]});
            set_condition(&mut status, "TopologyReconciled", false, "Paused", "the Cluster is paused");
            return self.clusters.set_status(&cluster, status).await;
        }
        let mut changed = self.roll(&self.control_planes, &control_plane, faults).await?;
        let deployments = self.deployments.list().await?;
        for deployment in &deployments {
            changed |= self.roll(&self.deployments, deployment, faults).await?;
        }
        for pool in self.pools.list().await? {
            changed |= self.roll_pool(&pool, faults).await?;
        }
        let mut status = json!({"observedGeneration": cluster["metadata"]["generation"]});
        if let Some(version) = cluster["spec"]["topology"]["version"].as_str() {
            let behind = deployments.iter().find(|deployment| desired_version(deployment) != version);
            if desired_version(&control_plane) != version {
                changed |=
                    self.control_planes.patch(nodes::SERVER, json!({"spec": {"version": version}})).await.is_ok();
            } else if let Some(next) = behind
                && control_plane["status"]["version"] == version
            {
                changed |= self
                    .deployments
                    .patch(name(next), json!({"spec": {"template": {"spec": {"version": version}}}}))
                    .await
                    .is_ok();
            }
            // As in real Cluster API, this condition can become true while Machines are still being replaced.
            status["conditions"] = cluster["status"]["conditions"].clone();
            let reason = if behind.is_none() { "ReconcileSucceeded" } else { "ClusterUpgrading" };
            set_condition(&mut status, "TopologyReconciled", behind.is_none(), reason, reason);
        }
        Ok(self.clusters.set_status(&cluster, status).await? || changed)
    }
}
