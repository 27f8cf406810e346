//! The BookKeeper operator's state machine, with no pods.

use serde_json::{Value, json};

use crate::sim::{
    Faults,
    remote::{JsonApi, Reconcile, is_true, items, set_condition, text},
};

const REPLICAS: u32 = 3;

/// Works on these BookkeeperClusters.
pub struct Bookkeeper(pub JsonApi);

impl Reconcile for Bookkeeper {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let mut moved = false;
        for cluster in self.0.list().await? {
            moved |= self
                .0
                .set_status(&cluster, next(text(&cluster["spec"]["version"]), cluster["status"].clone(), faults))
                .await?;
        }
        Ok(moved)
    }
}

fn next(wanted: &str, mut status: Value, faults: &Faults) -> Value {
    let condition = |kind: &str, key: &str| {
        items(&status["conditions"]).find(|it| it["type"] == kind).map(|it| text(&it[key]).to_owned())
    };
    let moving = ["Upgrading", "RollbackInProgress"].into_iter().find(|kind| is_true(&status, kind));
    let updated: u32 = moving.and_then(|kind| condition(kind, "message")?.parse().ok()).unwrap_or(0);
    let may_go_back = condition("Error", "reason").is_some_and(|reason| reason == "UpgradeFailed")
        && status["currentVersion"] == wanted;
    match moving {
        _ if status["currentVersion"].is_null() => {
            status = json!({"currentVersion": wanted, "versionHistory": [wanted], "replicas": REPLICAS, "readyReplicas": REPLICAS});
        }
        Some(kind) if faults.crashing.contains(wanted) => {
            set_condition(&mut status, kind, false, "", "");
            let reason = if kind == "Upgrading" { "UpgradeFailed" } else { "RollbackFailed" };
            set_condition(&mut status, "Error", true, reason, "a pod is in CrashLoopBackOff");
        }
        Some(_) if faults.hanging.contains(wanted) => {}
        Some(kind) if updated < REPLICAS => {
            set_condition(&mut status, kind, true, "Updating Bookkeeper", &(updated + 1).to_string())
        }
        // A later pass than the one that sets the version clears the condition.
        Some(_) if status["currentVersion"] != wanted => {
            status["currentVersion"] = wanted.into();
            status["versionHistory"] = items(&status["versionHistory"]).cloned().chain([wanted.into()]).collect();
        }
        Some(kind) => [kind, "Error"].into_iter().for_each(|kind| set_condition(&mut status, kind, false, "", "")),
        None if may_go_back => set_condition(&mut status, "RollbackInProgress", true, "Updating Bookkeeper", "0"),
        None if !is_true(&status, "Error") && is_true(&status, "PodsReady") && status["currentVersion"] != wanted => {
            set_condition(&mut status, "Upgrading", true, "Updating Bookkeeper", "0");
        }
        None => {}
    }
    let is_ready = faults.broken_pods.is_empty() && !["Upgrading", "Error"].iter().any(|kind| is_true(&status, kind));
    set_condition(&mut status, "PodsReady", is_ready, "", "");
    status
}
