use fleetup::sim::{
    Faults,
    remote::{Reconcile, Remote, text},
};
use serde_json::{Value, json};

use super::by_recipe;
use crate::support::{
    assert_mentions,
    crds::KAFKA,
    lab::{Lab, standing, upgrade},
    member::Member,
    until,
};

/// The cluster operator. Its status echoes `version` whatever `image` is.
struct Strimzi(Remote);

impl Reconcile for Strimzi {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let kafka = self.0.get("cart").await?;
        let (spec, version) = (&kafka["spec"]["kafka"], text(&kafka["spec"]["kafka"]["version"]));
        let mut status = json!({"observedGeneration": kafka["metadata"]["generation"]});
        let is_below_metadata = text(&kafka["status"]["kafkaMetadataVersion"]) > &version[..3];
        if faults.crashing.contains(version) || is_below_metadata {
            status["conditions"] = json!([{"type": "NotReady", "status": "True", "reason": "KafkaUpgradeException"}]);
        } else {
            status["conditions"] = json!([{"type": "Ready", "status": "True"}]);
            status["kafkaVersion"] = version.into();
            status["kafkaMetadataVersion"] = spec["metadataVersion"].as_str().unwrap_or(&version[..3]).into();
        }
        self.0.set_status(&kafka, status).await
    }
}

async fn kafka(mut settings: Value) -> (Member, Remote, Lab) {
    settings["version"] = "4.0.0".into();
    let object = json!({"spec": {"kafka": settings}});
    by_recipe("strimzi", (KAFKA, object), |member| Strimzi(member.remote(KAFKA)), "4.1.0").await
}

#[tokio::test]
async fn a_pinned_image_or_a_metadata_version_that_would_rise_holds_the_start() {
    let (_member, remote, lab) = kafka(json!({"image": "kafka:4.0.0"})).await;
    assert_mentions(lab.verdict().await, &["Invalid", "spec.kafka.image", "set spec.kafka.metadataVersion"]);
    remote.patch("cart", json!({"spec": {"kafka": {"image": null, "metadataVersion": "4.0"}}})).await.unwrap();
    assert_eq!(standing(&upgrade(&lab.once(0).await, "one")), "Upgraded");
    lab.steer("rollback cart --cluster one").await;
    assert_mentions(standing(&upgrade(&lab.once(1).await, "one")), &["RolledBack"]);
    assert_eq!(remote.get("cart").await.unwrap()["status"]["kafkaVersion"], "4.0.0");
}

#[tokio::test]
async fn no_failure_is_taken_from_a_stale_status() {
    let (member, _, lab) = kafka(json!({"metadataVersion": "4.0"})).await;
    member.inject(|faults| faults.crashing.extend(["4.0.0".into()]));
    until(async || lab.verdict().await, |verdict| verdict.starts_with("Unhealthy")).await;
    member.stall(true);
    let daemon = lab.start(&[]).await;
    daemon.sees("one", "Pending Unhealthy").await;
    lab.steer("retry cart --cluster one --allow-unhealthy").await;
    daemon.sees("one", "Upgrading StaleStatus").await;
    member.stall(false);
    daemon.sees("one", "Upgraded").await;
}
