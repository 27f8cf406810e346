//! The BookKeeper operator's state machine, with no pods.

use serde_json::{Value, json};

use crate::sim::{
    Faults,
    remote::{JsonApi, Reconcile, is_true, items, set_condition, text},
};

const REPLICAS: u32 = 3;

/// The stand-in for the BookKeeper operator, which reconciles the given BookkeeperClusters.
pub struct Bookkeeper(pub JsonApi);

impl Reconcile for Bookkeeper {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let mut changed = false;
        for cluster in self.0.list().await? {
            let status = next_status(text(&cluster["spec"]["version"]), cluster["status"].clone(), faults);
            changed |= self.0.set_status(&cluster, status).await?;
        }
        Ok(changed)
    }
}

fn next_status(wanted: &str, mut status: Value, faults: &Faults) -> Value {
    let condition = |kind: &str, key: &str| {
        items(&status["conditions"])
            .find(|condition| condition["type"] == kind)
            .map(|condition| text(&condition[key]).to_owned())
    };
    let in_progress = ["Upgrading", "RollbackInProgress"].into_iter().find(|kind| is_true(&status, kind));
    let updated: u32 = in_progress.and_then(|kind| condition(kind, "message")?.parse().ok()).unwrap_or(0);
    let may_roll_back = condition("Error", "reason").is_some_and(|reason| reason == "UpgradeFailed")
        && status["currentVersion"] == wanted;
    match in_progress {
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
        // One reconcile sets the version, and a later reconcile clears the condition.
        Some(_) if status["currentVersion"] != wanted => {
            status["currentVersion"] = wanted.into();
            status["versionHistory"] = items(&status["versionHistory"]).cloned().chain([wanted.into()]).collect();
        }
        Some(kind) => {
            set_condition(&mut status, kind, false, "", "");
            set_condition(&mut status, "Error", false, "", "");
        }
        None if may_roll_back => set_condition(&mut status, "RollbackInProgress", true, "Updating Bookkeeper", "0"),
        None if !is_true(&status, "Error") && is_true(&status, "PodsReady") && status["currentVersion"] != wanted => {
            set_condition(&mut status, "Upgrading", true, "Updating Bookkeeper", "0");
        }
        None => {}
    }
    let is_ready = faults.broken_pods.is_empty() && !["Upgrading", "Error"].iter().any(|kind| is_true(&status, kind));
    set_condition(&mut status, "PodsReady", is_ready, "", "");
    status
}
