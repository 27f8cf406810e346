//! The machine-config operator: it renders a config for each pool, and drains and reboots one node of each at a time.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{EvictParams, ListParams},
};
use serde_json::{Value, json};

use super::{NODES, OpenShift};
use crate::sim::remote::{name, set_condition, text};

const CURRENT: &str = "machineconfiguration.openshift.io/currentConfig";
const DESIRED: &str = "machineconfiguration.openshift.io/desiredConfig";
const STATE: &str = "machineconfiguration.openshift.io/state";
const REBOOTS: &str = "simulated/reboots";
const BETWEEN_EVICTIONS: Duration = Duration::from_millis(200);

pub fn config(pool: &str, release: &str) -> String {
    format!("rendered-{pool}-{release}")
}

fn note<'a>(node: &'a Value, key: &str) -> &'a str {
    text(&node["metadata"]["annotations"][key])
}

impl OpenShift {
    pub(super) async fn install_pools(&self, release: &str) -> kube::Result<()> {
        for (node, pool) in NODES {
            let config = config(pool, release);
            let labels = json!({format!("node-role.kubernetes.io/{pool}"): ""});
            let notes = json!({CURRENT: config, DESIRED: config, STATE: "Done", REBOOTS: "0"});
            self.nodes.create(node, json!({"metadata": {"labels": labels, "annotations": notes}, "status": crate::sim::standins::nodes::status("v1.34.0")})).await?;
            if self.pools.get(pool).await?.is_null() {
                self.pools.create(pool, json!({"spec": {}})).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn reconcile_pools(&self) -> kube::Result<bool> {
        let operator = self.operators.get("machine-config").await?;
        let (release, nodes) = (text(&operator["status"]["versions"][0]["version"]), self.nodes.list().await?);
        let (pools, mut moved) = (self.pools.list().await?, false);
        let is_master_done =
            pools.iter().any(|pool| pool["status"]["configuration"]["name"] == config("master", release));
        for pool in &pools {
            let (wanted, role) = (config(name(pool), release), format!("node-role.kubernetes.io/{}", name(pool)));
            if pool["spec"]["configuration"]["name"] != wanted {
                if self.configs.get(&wanted).await?.is_null() {
                    let notes = json!({"machineconfiguration.openshift.io/release-image-version": release});
                    self.configs.create(&wanted, json!({"metadata": {"annotations": notes}, "spec": {}})).await?;
                }
                self.pools.patch(name(pool), json!({"spec": {"configuration": {"name": wanted}}})).await?;
                moved = true;
                continue;
            }
            let own: Vec<_> = nodes.iter().filter(|node| node["metadata"]["labels"][&role].is_string()).collect();
            let behind: Vec<_> = own.iter().filter(|node| note(node, CURRENT) != wanted).collect();
            let (mut status, is_paused, done) =
                (pool["status"].clone(), pool["spec"]["paused"] == true, own.len() - behind.len());
            let counts = json!({"machineCount": own.len(), "updatedMachineCount": done, "readyMachineCount": done});
            json_patch::merge(&mut status, &counts);
            status["observedGeneration"] = pool["metadata"]["generation"].clone();
            set_condition(&mut status, "Updated", behind.is_empty(), "Checked", "");
            set_condition(&mut status, "Updating", !behind.is_empty() && !is_paused, "Checked", "");
            if behind.is_empty() {
                status["configuration"] = json!({"name": wanted});
            }
            moved |= self.pools.set_status(pool, status).await?;
            // Real pools start together. Here the others wait, so that they always outlast the control plane.
            if let Some(node) = behind.first().filter(|_| !is_paused && (is_master_done || name(pool) == "master")) {
                self.update_node(node, &wanted).await?;
                moved = true;
            }
        }
        Ok(moved)
    }

    async fn update_node(&self, node: &Value, config: &str) -> kube::Result<()> {
        if note(node, DESIRED) != config {
            let cordon = json!({"metadata": {"annotations": {DESIRED: config, STATE: "Working"}}, "spec": {"unschedulable": true}});
            return self.nodes.patch(name(node), cordon).await;
        }
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", name(node)));
        let mut pods = Api::<Pod>::all(self.client.clone()).list(&on_node).await?.items;
        // With no scheduler here, a controller's pod would only come back on the same node.
        pods.retain(|pod| pod.owner_references().is_empty());
        for pod in &pods {
            let api = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
            api.evict(&pod.name_any(), &EvictParams::default()).await.ok();
        }
        if !pods.is_empty() {
            tokio::time::sleep(BETWEEN_EVICTIONS).await;
            return Ok(());
        }
        let reboots = note(node, REBOOTS).parse::<u32>().unwrap_or_default() + 1;
        let notes = json!({CURRENT: config, STATE: "Done", REBOOTS: reboots.to_string()});
        self.nodes.patch(name(node), json!({"metadata": {"annotations": notes}, "spec": {"unschedulable": null}})).await
    }
}
