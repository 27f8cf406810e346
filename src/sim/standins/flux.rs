//! Flux's helm-controller, with no chart: it only writes the status of HelmReleases.

use serde_json::json;

use crate::sim::{
    Faults,
    remote::{JsonApi, Reconcile, is_true, set_condition, text},
};

/// The stand-in for Flux's helm-controller, which reconciles the given HelmReleases.
pub struct Flux(pub JsonApi);

impl Reconcile for Flux {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let mut changed = false;
        for release in self.0.list().await? {
            let chart = &release["spec"]["chart"]["spec"];
            let mut status = release["status"].clone();
            let wanted = text(&chart["version"]);
            let generation = &release["metadata"]["generation"];
            let [requested_at, reset_at] = ["requestedAt", "resetAt"]
                .map(|key| &release["metadata"]["annotations"][format!("reconcile.fluxcd.io/{key}")]);
            let is_reset = reset_at == requested_at && *reset_at != status["lastHandledResetAt"];
            let is_observed = status["observedGeneration"] == *generation && !is_reset;
            // Once Flux has used up its retries, only a new spec or a reset makes Flux try again.
            if is_observed && is_true(&status, "Stalled") {
                continue;
            }
            let is_working = !is_observed || (faults.hanging.contains(wanted) && !is_true(&status, "Ready"));
            let has_failed = !is_working && faults.crashing.contains(wanted);
            json_patch::merge(&mut status, &json!({"observedGeneration": generation, "lastHandledResetAt": reset_at}));
            if !is_working && !has_failed {
                // A chart that is packaged again with its values files gets a generation as build metadata.
                let build = if chart["valuesFiles"].is_null() { String::new() } else { format!("+{generation}") };
                status["history"] = json!([{"chartVersion": format!("{wanted}{build}"), "status": "deployed"}]);
            }
            set_condition(&mut status, "Reconciling", is_working, "Progressing", "");
            set_condition(&mut status, "Stalled", has_failed, "RetriesExceeded", "");
            let message = if has_failed { "the upgrade timed out" } else { "" };
            set_condition(&mut status, "Ready", !is_working && !has_failed, "Checked", message);
            changed |= self.0.set_status(&release, status).await?;
        }
        Ok(changed)
    }
}
