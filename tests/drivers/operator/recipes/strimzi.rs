//! The recipe for a Strimzi Kafka cluster.

use fleetup::sim::{
    Faults,
    remote::{JsonApi, Reconcile, text},
};
use serde_json::{Value, json};

use super::env_from_recipe;
use crate::support::{
    assert_contains_all,
    crds::KAFKA,
    member::Member,
    test_env::{TestEnv, phase_and_reason, upgrade},
    wait_until,
};

/// The cluster operator. Its status echoes `version` whatever `image` is.
struct Strimzi(JsonApi);

impl Reconcile for Strimzi {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let kafka = self.0.get("cart").await?;
        let spec = &kafka["spec"]["kafka"];
        let version = text(&kafka["spec"]["kafka"]["version"]);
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
    env_from_recipe("strimzi", (KAFKA, object), |member| Strimzi(member.remote(KAFKA)), "4.1.0").await
}

#[tokio::test]
async fn a_pinned_image_or_a_metadata_version_that_would_rise_blocks_the_start() {
    let (_member, remote, env) = kafka(json!({"image": "kafka:4.0.0"})).await;
    assert_contains_all(env.plan_blockers().await, &["Invalid", "spec.kafka.image", "set spec.kafka.metadataVersion"]);
    remote.patch("cart", json!({"spec": {"kafka": {"image": null, "metadataVersion": "4.0"}}})).await.unwrap();
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    env.run_ok("rollback cart --cluster one").await;
    assert_contains_all(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), &["RolledBack"]);
    assert_eq!(remote.get("cart").await.unwrap()["status"]["kafkaVersion"], "4.0.0");
}

#[tokio::test]
async fn a_stale_status_does_not_fail_an_upgrade() {
    let (member, _, env) = kafka(json!({"metadataVersion": "4.0"})).await;
    member.inject(|faults| faults.crashing.extend(["4.0.0".into()]));
    wait_until(async || env.plan_blockers().await, |blockers| blockers.starts_with("Unhealthy")).await;
    member.set_stalled(true);
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending Unhealthy").await;
    env.run_ok("retry cart --cluster one --allow-unhealthy").await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    member.set_stalled(false);
    daemon.wait_for_upgrade("one", "Upgraded").await;
}
