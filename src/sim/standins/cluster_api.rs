//! Cluster API for one cluster, with a node for its control plane and one for each of two MachineDeployments.

use kube::Client;
use serde_json::{Value, json};

use super::nodes;
use crate::sim::{
    Faults,
    kinds::{self, Kind},
    remote::{Reconcile, Remote, name, set_condition, text},
};

/// Of the Cluster. Each child is named after its node.
pub const NAME: &str = "main";

#[derive(Clone)]
pub struct ClusterApi {
    pub clusters: Remote,
    pub control_planes: Remote,
    pub deployments: Remote,
    pub nodes: Remote,
    namespace: String,
    is_v1beta1: bool,
}

fn wanted(child: &Value) -> &str {
    child["spec"]["version"].as_str().unwrap_or(text(&child["spec"]["template"]["spec"]["version"]))
}

impl ClusterApi {
    /// `kinds` are as in [`kinds::CLUSTER_API`].
    pub fn new(management: &Client, namespace: &str, kinds: [&'static Kind; 3], member: &Client) -> Self {
        let [clusters, control_planes, deployments] = kinds.map(|kind| Remote::new(management, kind, namespace));
        let (nodes, is_v1beta1) = (Remote::new(member, kinds::NODE, ""), kinds[0].api_version.ends_with("v1beta1"));
        Self { clusters, control_planes, deployments, nodes, namespace: namespace.to_owned(), is_v1beta1 }
    }

    pub fn watched(&self) -> [Remote; 3] {
        [&self.clusters, &self.control_planes, &self.deployments].map(Remote::clone)
    }

    fn reference(&self, group: &str, kind: &str, name: &str) -> Value {
        let group = format!("{group}.cluster.x-k8s.io");
        match self.is_v1beta1 {
            true => json!({"apiVersion": format!("{group}/v1beta1"), "kind": kind, "name": name}),
            false => json!({"apiGroup": group, "kind": kind, "name": name}),
        }
    }

    /// `version` has its leading `v`.
    pub async fn install(&self, version: &str, has_topology: bool) -> kube::Result<()> {
        let owner =
            json!({"cluster.x-k8s.io/cluster-name": NAME, "cluster.x-k8s.io/cluster-namespace": self.namespace});
        nodes::install(&self.nodes, version, owner).await?;
        let metadata = json!({"labels": {"cluster.x-k8s.io/cluster-name": NAME}});
        let template = json!({"infrastructureRef": self.reference("infrastructure", "DockerMachineTemplate", NAME)});
        let mut control_plane = json!({"replicas": 1, "version": version, "machineTemplate": {"spec": template}});
        let mut topology = json!({"version": version, "classRef": {"name": "stock"}});
        if self.is_v1beta1 {
            (control_plane["machineTemplate"], control_plane["kubeadmConfigSpec"]) = (template.clone(), json!({}));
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

    /// True if it took a step. With an unsigned version, the machine's image is pinned and its kubelet stays.
    async fn roll(&self, remote: &Remote, child: &Value, faults: &Faults) -> kube::Result<bool> {
        let (version, is_control_plane) = (wanted(child), name(child) == nodes::SERVER);
        let is_seen = child["status"]["observedGeneration"] == child["metadata"]["generation"];
        let has_failed = is_control_plane && faults.crashing.contains(version);
        let is_done = is_seen && !has_failed && !faults.hanging.contains(version);
        if is_done
            && !faults.unsigned.contains(version)
            && nodes::version(&self.nodes.get(name(child)).await?) != version
        {
            nodes::set_version(&self.nodes, name(child), version).await?;
        }
        let current = if self.is_v1beta1 { "updatedReplicas" } else { "upToDateReplicas" };
        let mut status = json!({
            "observedGeneration": child["metadata"]["generation"],
            "replicas": if is_done { 1 } else { 2 }, "readyReplicas": 1, current: 1,
        });
        if is_control_plane && is_done {
            status["version"] = version.into();
        }
        if has_failed {
            let failure = json!({"failureMessage": "the new machine cannot join"});
            json_patch::merge(
                &mut status,
                &if self.is_v1beta1 { failure } else { json!({"deprecated": {"v1beta1": failure}}) },
            );
        }
        remote.set_status(child, status).await
    }
}

impl Reconcile for ClusterApi {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let (cluster, control_plane) = (self.clusters.get(NAME).await?, self.control_planes.get(nodes::SERVER).await?);
        if cluster.is_null() || cluster["spec"]["paused"] == true {
            return Ok(false);
        }
        let mut moved = self.roll(&self.control_planes, &control_plane, faults).await?;
        let deployments = self.deployments.list().await?;
        for deployment in &deployments {
            moved |= self.roll(&self.deployments, deployment, faults).await?;
        }
        let mut status = json!({"observedGeneration": cluster["metadata"]["generation"]});
        if let Some(version) = cluster["spec"]["topology"]["version"].as_str() {
            let behind = deployments.iter().find(|it| wanted(it) != version);
            if wanted(&control_plane) != version {
                moved |= self.control_planes.patch(nodes::SERVER, json!({"spec": {"version": version}})).await.is_ok();
            } else if let Some(next) = behind.filter(|_| control_plane["status"]["version"] == version) {
                moved |= self
                    .deployments
                    .patch(name(next), json!({"spec": {"template": {"spec": {"version": version}}}}))
                    .await
                    .is_ok();
            }
            // As upstream's can, this turns true while machines still roll.
            status["conditions"] = cluster["status"]["conditions"].clone();
            let reason = if behind.is_none() { "ReconcileSucceeded" } else { "ClusterUpgrading" };
            set_condition(&mut status, "TopologyReconciled", behind.is_none(), reason, reason);
        }
        Ok(self.clusters.set_status(&cluster, status).await? || moved)
    }
}
