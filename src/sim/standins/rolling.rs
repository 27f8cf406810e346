//! The controllers of Deployments and DaemonSets, which here both replace one pod at a time. There is no ReplicaSet.

use std::{collections::HashMap, sync::Arc};

use futures::FutureExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::PostParams};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{PendingRequest, delete, update_status};
use crate::{
    domain::types::names::short_hash,
    k8s::{read::Object, resources::pods},
};

const TEMPLATE_HASH_LABEL: &str = "pod-template-hash";
/// A DaemonSet has this many pods, as if the cluster had this many nodes.
const DAEMON_SET_PODS: u64 = 3;

/// The stand-in controller of Deployments and DaemonSets.
#[derive(Default)]
pub struct RollingController {
    /// The template that each pod was last made from, by its owner's UID and its name. While a Deployment is paused,
    /// a lost pod is recreated from that template.
    templates: HashMap<(Option<String>, String), Value>,
}

impl RollingController {
    pub fn reconcile<K: Object + Serialize>(
        &mut self,
        client: &Client,
        workload: &K,
        all_pods: &[Arc<Pod>],
        extra_nodes: u64,
    ) -> Vec<PendingRequest> {
        // With this label, a test gives a single workload a stale status.
        if workload.labels().contains_key("simulated/stalled") {
            return Vec::new();
        }
        let object = json!(workload);
        let spec = &object["spec"];
        let hash = short_hash(&spec["template"].to_string());
        let desired = spec["replicas"].as_u64().unwrap_or(DAEMON_SET_PODS + extra_nodes);
        let is_paused = spec["paused"] == true;
        let is_rolling = !is_paused && spec["updateStrategy"]["type"] != "OnDelete";
        let owned: Vec<_> = all_pods
            .iter()
            .filter(|pod| pod.owner_references().iter().any(|owner| Some(&owner.uid) == workload.meta().uid.as_ref()))
            .collect();
        let is_updated = |pod: &Pod| pod.labels().get(TEMPLATE_HASH_LABEL) == Some(&hash);
        let ready = owned.iter().filter(|pod| pods::is_ready(pod)).count();
        let updated = owned.iter().filter(|pod| is_updated(pod)).count();

        // Pod names are derived from an index, so a stale cache cannot create a pod twice.
        let names: Vec<_> = (0..desired).map(|index| format!("{}-{index}", workload.name_any())).collect();
        let running = || owned.iter().filter(|pod| !pods::is_terminating(pod));
        let step = if let Some(name) = names.iter().find(|name| owned.iter().all(|pod| pod.name_any() != **name)) {
            let template = self.templates.entry((workload.uid(), name.clone())).or_default();
            if !is_paused || template.is_null() {
                template.clone_from(&spec["template"]);
            }
            create(client, workload, name, template)
        } else if let Some(surplus) = running().find(|pod| !names.contains(&pod.name_any())) {
            Some(delete(client, surplus, None))
        } else {
            let may_replace =
                |pod: &Pod| is_rolling && !is_updated(pod) && (ready == owned.len() || !pods::is_ready(pod));
            running().find(|pod| may_replace(pod)).map(|pod| delete(client, pod, None))
        };
        let mut status = if K::kind(&()) == "DaemonSet" {
            json!({
                "desiredNumberScheduled": desired, "currentNumberScheduled": owned.len(), "updatedNumberScheduled": updated,
                "numberReady": ready, "numberAvailable": ready,
            })
        } else {
            json!({"replicas": owned.len(), "updatedReplicas": updated, "readyReplicas": ready, "availableReplicas": ready})
        };
        status["observedGeneration"] = json!(workload.meta().generation);
        step.into_iter().chain(update_status(client, workload, &object["status"], status)).collect()
    }
}

fn create<K: Object>(client: &Client, workload: &K, name: &str, template: &Value) -> Option<PendingRequest> {
    let hash = short_hash(&template.to_string());
    let (kind, owner) = if K::kind(&()) == "DaemonSet" {
        ("DaemonSet", workload.name_any())
    } else {
        ("ReplicaSet", format!("{}-{hash}", workload.name_any()))
    };
    let owners = [json!({"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": workload.uid()})];
    let mut pod = template.clone();
    json_patch::merge(
        &mut pod,
        &json!({"metadata": {"name": name, "labels": {TEMPLATE_HASH_LABEL: hash}, "ownerReferences": owners}}),
    );
    let pod = Pod::deserialize(&pod).ok()?;
    let api = Api::<Pod>::namespaced(client.clone(), &workload.namespace().unwrap_or_default());
    Some(async move { api.create(&PostParams::default(), &pod).await.map(drop) }.boxed())
}
