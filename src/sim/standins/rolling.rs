//! The controllers of Deployments and DaemonSets, which here both replace one pod at a time. There is no ReplicaSet.

use std::sync::Arc;

use futures::FutureExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::PostParams};
use serde::Serialize;
use serde_json::json;

use super::{Action, delete, update_status};
use crate::{
    domain::names::short_hash,
    k8s::{pods, reader::Object},
};

const HASH: &str = "pod-template-hash";
/// As if there were this many nodes.
const DAEMONS: u64 = 3;

pub fn reconcile<K: Object + Serialize>(client: &Client, workload: &K, all: &[Arc<Pod>]) -> Vec<Action> {
    let (object, name, is_daemon) = (json!(workload), workload.name_any(), K::kind(&()) == "DaemonSet");
    // That is how a test gets one workload with a stale status.
    if workload.labels().contains_key("simulated/stalled") {
        return Vec::new();
    }
    let (hash, desired) =
        (short_hash(&object["spec"]["template"].to_string()), object["spec"]["replicas"].as_u64().unwrap_or(DAEMONS));
    let own: Vec<_> = all
        .iter()
        .filter(|pod| pod.owner_references().iter().any(|it| Some(&it.uid) == workload.meta().uid.as_ref()))
        .collect();
    let is_updated = |pod: &Pod| pod.labels().get(HASH) == Some(&hash);
    let (ready, updated) =
        (own.iter().filter(|pod| pods::is_ready(pod)).count(), own.iter().filter(|pod| is_updated(pod)).count());
    // Names follow from the place, so a view that lags makes no pod twice.
    let mut places = (0..desired).map(|place| format!("{name}-{place}"));
    let step = match places.find(|name| own.iter().all(|pod| pod.name_any() != *name)) {
        Some(pod_name) => {
            let (kind, owner) = if is_daemon { ("DaemonSet", name) } else { ("ReplicaSet", format!("{name}-{hash}")) };
            let owners = [json!({"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": workload.uid()})];
            let mut pod = object["spec"]["template"].clone();
            json_patch::merge(
                &mut pod,
                &json!({"metadata": {"name": pod_name, "labels": {HASH: hash}, "ownerReferences": owners}}),
            );
            let api = Api::<Pod>::namespaced(client.clone(), &workload.namespace().unwrap_or_default());
            serde_json::from_value(pod)
                .ok()
                .map(|pod| async move { api.create(&PostParams::default(), &pod).await.map(drop) }.boxed())
        }
        None => {
            let mut old = own.iter().filter(|pod| !is_updated(pod) && !pods::is_terminating(pod));
            old.find(|pod| ready == own.len() || !pods::is_ready(pod)).map(|pod| delete(client, pod, None))
        }
    };
    let mut status = match is_daemon {
        true => json!({
            "desiredNumberScheduled": desired, "currentNumberScheduled": own.len(), "updatedNumberScheduled": updated,
            "numberReady": ready, "numberAvailable": ready,
        }),
        false => {
            json!({"replicas": own.len(), "updatedReplicas": updated, "readyReplicas": ready, "availableReplicas": ready})
        }
    };
    status["observedGeneration"] = json!(workload.meta().generation);
    step.into_iter().chain(update_status(client, workload, &object["status"], status)).collect()
}
