//! Embedded Cluster's operator, as it was up to release 1.7.

use serde_json::json;

use crate::sim::{
    Faults,
    remote::{JsonApi, Reconcile, text},
};

/// The stand-in for the Embedded Cluster operator, which reconciles the given Installations.
pub struct EmbeddedCluster(pub JsonApi);

impl Reconcile for EmbeddedCluster {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let installations = self.0.list().await?;
        let Some((newest, older)) = installations.split_last() else { return Ok(false) };
        for old in older {
            self.0.set_status(old, json!({"state": "Obsolete"})).await?;
        }
        let version = text(&newest["spec"]["config"]["version"]);
        let (state, reason) = match text(&newest["status"]["state"]) {
            "" => ("Enqueued", ""),
            "Enqueued" => ("Installing", ""),
            _ if faults.crashing.contains(version) => ("Failed", "a node did not come back"),
            _ if faults.hanging.contains(version) => ("Installing", ""),
            "Installing" => ("KubernetesInstalled", ""),
            "KubernetesInstalled" => ("AddonsInstalling", ""),
            _ => ("Installed", ""),
        };
        self.0.set_status(newest, json!({"state": state, "reason": reason})).await
    }
}
