//! The machine-config operator: it renders a config for each pool, and drains and reboots one node per pool at a time.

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
const EVICTION_RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub fn config(pool: &str, release: &str) -> String {
    format!("rendered-{pool}-{release}")
}

fn annotation<'a>(node: &'a Value, key: &str) -> &'a str {
    text(&node["metadata"]["annotations"][key])
}

impl OpenShift {
    pub(super) async fn install_pools(&self, release: &str) -> kube::Result<()> {
        for (node, pool) in NODES {
            let config = config(pool, release);
            let labels = json!({format!("node-role.kubernetes.io/{pool}"): ""});
            let annotations = json!({CURRENT: config, DESIRED: config, STATE: "Done", REBOOTS: "0"});
            self.nodes.create(node, json!({"metadata": {"labels": labels, "annotations": annotations}, "status": crate::sim::standins::nodes::status("v1.34.0")})).await?;
            if self.pools.get(pool).await?.is_null() {
                self.pools.create(pool, json!({"spec": {}})).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn reconcile_pools(&self) -> kube::Result<bool> {
        let operator = self.operators.get("machine-config").await?;
        let release = text(&operator["status"]["versions"][0]["version"]);
        let nodes = self.nodes.list().await?;
        let pools = self.pools.list().await?;
        let mut changed = false;
        let is_master_done =
            pools.iter().any(|pool| pool["status"]["configuration"]["name"] == config("master", release));
        for pool in &pools {
            let wanted = config(name(pool), release);
            let role = format!("node-role.kubernetes.io/{}", name(pool));
            if pool["spec"]["configuration"]["name"] != wanted {
                if self.configs.get(&wanted).await?.is_null() {
                    let annotations = json!({"machineconfiguration.openshift.io/release-image-version": release});
                    self.configs.create(&wanted, json!({"metadata": {"annotations": annotations}, "spec": {}})).await?;
                }
                self.pools.patch(name(pool), json!({"spec": {"configuration": {"name": wanted}}})).await?;
                changed = true;
                continue;
            }
            let pool_nodes: Vec<_> =
                nodes.iter().filter(|node| node["metadata"]["labels"][&role].is_string()).collect();
            let outdated: Vec<_> = pool_nodes.iter().filter(|node| annotation(node, CURRENT) != wanted).collect();
            let mut status = pool["status"].clone();
            let is_paused = pool["spec"]["paused"] == true;
            let done = pool_nodes.len() - outdated.len();
            let counts =
                json!({"machineCount": pool_nodes.len(), "updatedMachineCount": done, "readyMachineCount": done});
            json_patch::merge(&mut status, &counts);
            status["observedGeneration"] = pool["metadata"]["generation"].clone();
            set_condition(&mut status, "Updated", outdated.is_empty(), "Checked", "");
            set_condition(&mut status, "Updating", !outdated.is_empty() && !is_paused, "Checked", "");
            if outdated.is_empty() {
                status["configuration"] = json!({"name": wanted});
            }
            changed |= self.pools.set_status(pool, status).await?;
            // Real pools start together. Here the other pools wait, so that they always finish after the control plane.
            let may_update = !is_paused && (is_master_done || name(pool) == "master");
            if may_update && let Some(node) = outdated.first() {
                self.update_node(node, &wanted).await?;
                changed = true;
            }
        }
        Ok(changed)
    }

    async fn update_node(&self, node: &Value, config: &str) -> kube::Result<()> {
        if annotation(node, DESIRED) != config {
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
            tokio::time::sleep(EVICTION_RETRY_INTERVAL).await;
            return Ok(());
        }
        let reboots = annotation(node, REBOOTS).parse::<u32>().unwrap_or_default() + 1;
        let annotations = json!({CURRENT: config, STATE: "Done", REBOOTS: reboots.to_string()});
        self.nodes
            .patch(name(node), json!({"metadata": {"annotations": annotations}, "spec": {"unschedulable": null}}))
            .await
    }
}
