//! The fixture for the driver `openshift`.

use fleetup::sim::{remote::text, standins::openshift::OpenShift};
use serde_json::{Value, json};

use super::Fixture;
use crate::support::member::Member;

/// The release that the control plane and every node run, read without fleetup.
pub async fn release(cluster: &OpenShift) -> Option<String> {
    let newest = cluster.versions.get("version").await.unwrap()["status"]["history"][0].take();
    let version = text(&newest["version"]);
    let nodes = cluster.nodes.list().await.unwrap();
    let has_release = |node: &Value| {
        text(&node["metadata"]["annotations"]["machineconfiguration.openshift.io/currentConfig"]).ends_with(version)
    };
    (newest["state"] == "Completed" && nodes.iter().all(has_release)).then(|| version.to_owned())
}

/// An OpenShift cluster with stand-in operators.
pub struct ClusterVersion;

impl Fixture for ClusterVersion {
    const FROM: &str = "4.19.1";
    const TO: &str = "4.19.5";
    const OPENING_WRITE: (&str, &str) = ("PATCH", "/clusterversions/version");
    const ROLLS_BACK: bool = false;

    fn driver() -> Value {
        json!({"openshift": {}})
    }

    async fn install(member: &Member, version: &str) {
        member.install_openshift(version).await;
    }

    async fn running(member: &Member) -> Option<String> {
        release(&OpenShift::new(&member.client)).await
    }

    fn make_faulty(member: &Member) {
        member.inject(|faults| faults.unsigned = [Self::TO.into()].into());
    }
}
