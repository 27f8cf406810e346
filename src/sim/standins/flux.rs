//! Flux's helm-controller, with no chart: it only writes the status of HelmReleases.

use serde_json::json;

use crate::sim::{
    Faults,
    remote::{Reconcile, Remote, is_true, set_condition, text},
};

/// Works on these HelmReleases.
pub struct Flux(pub Remote);

impl Reconcile for Flux {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let mut moved = false;
        for release in self.0.list().await? {
            let (wanted, mut status) = (text(&release["spec"]["chart"]["spec"]["version"]), release["status"].clone());
            let is_seen = status["observedGeneration"] == release["metadata"]["generation"];
            let is_working = !is_seen || (faults.hanging.contains(wanted) && !is_true(&status, "Ready"));
            let has_failed = !is_working && faults.crashing.contains(wanted);
            json_patch::merge(&mut status, &json!({"observedGeneration": release["metadata"]["generation"]}));
            if !is_working && !has_failed {
                status["history"] = json!([{"chartVersion": wanted, "status": "deployed"}]);
            }
            set_condition(&mut status, "Reconciling", is_working, "Progressing", "");
            set_condition(&mut status, "Stalled", has_failed, "RetriesExceeded", "");
            set_condition(
                &mut status,
                "Ready",
                !is_working && !has_failed,
                "Checked",
                if has_failed { "the upgrade timed out" } else { "" },
            );
            moved |= self.0.set_status(&release, status).await?;
        }
        Ok(moved)
    }
}
