use fleetup::sim::{
    Faults,
    remote::{JsonApi, Reconcile, text},
};
use serde_json::{Value, json};

use super::by_recipe;
use crate::support::{
    assert_contains_all,
    crds::KAFKA,
    lab::{TestEnv, phase_and_reason, upgrade},
    member::Member,
    wait_until,
};

/// The cluster operator. Its status echoes `version` whatever `image` is.
struct Strimzi(JsonApi);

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

async fn kafka(mut settings: Value) -> (Member, JsonApi, TestEnv) {
    settings["version"] = "4.0.0".into();
    let object = json!({"spec": {"kafka": settings}});
    by_recipe("strimzi", (KAFKA, object), |member| Strimzi(member.remote(KAFKA)), "4.1.0").await
}

#[tokio::test]
async fn a_pinned_image_or_a_metadata_version_that_would_rise_holds_the_start() {
    let (_member, remote, lab) = kafka(json!({"image": "kafka:4.0.0"})).await;
    assert_contains_all(lab.plan_blockers().await, &["Invalid", "spec.kafka.image", "set spec.kafka.metadataVersion"]);
    remote.patch("cart", json!({"spec": {"kafka": {"image": null, "metadataVersion": "4.0"}}})).await.unwrap();
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
    lab.run_ok("rollback cart --cluster one").await;
    assert_contains_all(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), &["RolledBack"]);
    assert_eq!(remote.get("cart").await.unwrap()["status"]["kafkaVersion"], "4.0.0");
}

#[tokio::test]
async fn no_failure_is_taken_from_a_stale_status() {
    let (member, _, lab) = kafka(json!({"metadataVersion": "4.0"})).await;
    member.inject(|faults| faults.crashing.extend(["4.0.0".into()]));
    wait_until(async || lab.plan_blockers().await, |verdict| verdict.starts_with("Unhealthy")).await;
    member.set_stalled(true);
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending Unhealthy").await;
    lab.run_ok("retry cart --cluster one --allow-unhealthy").await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    member.set_stalled(false);
    daemon.wait_for_upgrade("one", "Upgraded").await;
}
