//! The recipe for a Flux HelmRelease.

use fleetup::sim::{kinds::HELM_RELEASE, remote::JsonApi, standins::flux::Flux, workload};
use serde_json::{Value, json};

use super::env_from_recipe;
use crate::support::{
    assert_contains_all,
    member::Member,
    programs::ROOT,
    test_env::{TestEnv, phase_and_reason, upgrade},
};

async fn release(mut chart: Value) -> (Member, JsonApi, TestEnv) {
    json_patch::merge(&mut chart, &json!({"chart": "cart", "version": "6.6.0"}));
    let object = json!({"spec": {"chart": {"spec": chart}}});
    env_from_recipe("flux", (HELM_RELEASE, object), |member| Flux(member.remote(HELM_RELEASE)), "6.7.1").await
}

#[tokio::test]
async fn the_build_number_that_values_files_add_is_no_part_of_the_version() {
    let (_member, remote, env) = release(json!({"valuesFiles": ["production.yaml"]})).await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_eq!(remote.get("cart").await.unwrap()["status"]["history"][0]["chartVersion"], "6.7.1+2");
    assert_eq!(env.attempts().await, ["6.6.0 6.7.1 succeeded"]);
}

#[tokio::test]
async fn a_retry_resets_a_stalled_release() {
    let (member, _, env) = release(json!({})).await;
    member.inject(|faults| faults.crashing.extend(["6.7.1".into()]));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed OperatorFailed");
    member.inject(|faults| faults.crashing.clear());
    env.run_ok("retry cart --cluster one --allow-unhealthy").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
}

#[tokio::test]
async fn pods_that_crash_under_a_ready_release_fail_the_soak() {
    let (member, _, env) = release(json!({})).await;
    let mut set = workload::stateful_set("cart", "shop/cart:1.0.0", 1);
    set["metadata"]["labels"] = json!({"helm.toolkit.fluxcd.io/name": "podinfo"});
    member.deploy(set).await;
    let recipe = std::fs::read_to_string(format!("{ROOT}/config/recipes/flux.yaml")).unwrap();
    let mut checks = serde_saphyr::from_str::<Value>(&recipe).unwrap()["rollouts"][0]["checks"].take();
    checks[0]["workloads"]["namespace"] = member.namespace.clone().into();
    env.patch_rollout(json!({"checks": checks, "failAfter": "1s", "waves": [{"name": "canary", "soak": "1h"}]}));
    let daemon = env.start_daemon(&["--probe-interval", "500ms"]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    member.break_pod("cart-0").await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Failed").await["message"], &["cart-0", "CrashLoopBackOff"]);
}
