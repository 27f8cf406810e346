//! The preflight that runs before Kubernetes is upgraded.

use fleetup::sim::{kinds, remote::now, standins::nodes, workload};
use serde_json::json;

use crate::{
    conformance::scenarios::prepare,
    support::{
        assert_contains_all,
        member::{Backend, Member},
        targets::{
            Fixture,
            cluster::{CommandFixture, K3s},
        },
        test_env::{TestEnv, phase_and_reason, rollout, upgrade},
        wait_until,
        webhook::Webhook,
    },
};

#[tokio::test]
async fn each_preflight_result_has_its_evidence_and_a_waiver_lifts_only_the_result_that_it_names() {
    let (member, proxy, env) = prepare::<CommandFixture>(Backend::Dedicated, CommandFixture::FROM, json!({})).await;
    let node_api = member.remote(kinds::NODE);
    // v1.30 is within the allowed skew of the running version, but not of the target version.
    nodes::set_version(&node_api, "agent-1", "v1.30.9").await.unwrap();
    node_api.patch("agent-1", json!({"spec": {"unschedulable": true}})).await.unwrap();
    let conditions = json!([{"type": "Ready", "status": "True"}, {"type": "DiskPressure", "status": "True"}]);
    node_api.patch_status("agent-2", json!({"conditions": conditions})).await.unwrap();
    node_api.patch_status("server-1", json!({"conditions": [{"type": "Ready", "status": "Unknown"}]})).await.unwrap();
    member.deploy(workload::stateful_set("cart", "shop/cart:1.0.0", 2)).await;
    member.create("apis/policy/v1/poddisruptionbudgets", workload::disruption_budget("cart", 0)).await;

    let blockers =
        wait_until(async || env.plan_blockers().await, |blockers| blockers.contains("DisruptionBudget:")).await;
    assert_contains_all(
        blockers,
        &[
            "Invalid: kubeletSkew: agent-1 runs v1.30.9, more than 3 minors behind 1.34",
            "Unhealthy: nodeHealth: agent-1 is cordoned, agent-2 has DiskPressure, server-1 is not Ready",
            &format!("disruptionBudgets: {}/cart allows no eviction", member.namespace),
        ],
    );
    env.patch_rollout(json!({"waive": [
        {"finding": "kubeletSkew", "selector": "name=another", "version": CommandFixture::TO, "reason": "not here"},
        {"finding": "nodeHealth", "only": ["agent-1", "server-1"], "reason": "being replaced"},
        {"finding": "disruptionBudgets", "version": CommandFixture::TO, "reason": "the provider forces drains"},
    ]}));
    let blockers = env.plan_blockers().await;
    assert_contains_all(&blockers, &["kubeletSkew", "nodeHealth: agent-2 has DiskPressure\n"]);
    assert_eq!((blockers.lines().count(), proxy.writes()), (2, vec![]));
    assert_contains_all(env.run(&["plan"]).await.stdout, &["disruptionBudgets is waived (the provider forces drains)"]);
}

#[tokio::test]
async fn forbidden_api_server_metrics_block_a_minor_upgrade_but_not_a_patch_upgrade() {
    let member = Member::empty(Backend::Dedicated, "one").await;
    K3s::install(&member, K3s::FROM).await;
    let mut rollout = rollout(K3s::TO, json!({}));
    rollout["driver"] = K3s::driver();
    let env = TestEnv::new(&[&member], rollout);
    env.use_least_permissions(&member).await;
    let role = format!("{0}.{0}", member.namespace);
    member
        .kubectl(&["patch", "clusterrole", &role, "--type=json", "-p", r#"[{"op": "remove", "path": "/rules/0"}]"#], "")
        .await;
    let blockers = wait_until(async || env.plan_blockers().await, |blockers| blockers.contains("removedApis")).await;
    assert_contains_all(blockers, &["CheckUnknown: removedApis", "/metrics", "403"]);
    env.patch_rollout(json!({"version": "v1.33.5+k3s1"}));
    assert_eq!(env.plan_blockers().await, "");
}

#[tokio::test]
async fn the_kubelet_skew_preflight_applies_to_openshift_too() {
    let member = Member::empty(Backend::Simulated, "one").await;
    let openshift = member.install_openshift("4.18.30").await;
    nodes::set_version(&openshift.nodes, "node-1", "v1.31.0").await.unwrap();
    let driver = json!({"statefulSet": null, "openshift": {"channel": "stable-4.19"}});
    let env = TestEnv::new(&[&member], rollout("4.19.5", json!({"driver": driver})));
    assert_contains_all(env.plan_blockers().await, &["kubeletSkew: node-1", "behind 1.35"]);
}

#[tokio::test]
async fn a_virtual_node_is_ignored_and_reported() {
    let (member, _proxy, env) = prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({})).await;
    let taint = json!({"key": "virtual-kubelet.io/provider", "value": "azure", "effect": "NoSchedule"});
    let node = json!({"spec": {"taints": [taint]}, "status": nodes::status("v1.20.4-vk-azure-aci")});
    member.remote(kinds::NODE).create("virtual-1", node).await.unwrap();
    assert_contains_all(env.run(&["plan"]).await.stdout, &["virtual nodes", "virtual-1 (v1.20.4-vk-azure-aci)"]);
    let ended = upgrade(&env.run_once(0).await, "one");
    assert_eq!((phase_and_reason(&ended), &ended["from"]), ("Upgraded".into(), &json!(CommandFixture::FROM)));
}

/// A cluster with two pods of `cart`, where the daemon has only the permissions that `rbac` prints.
async fn cluster_with_pods() -> (Member, TestEnv) {
    let member = Member::empty(Backend::Dedicated, "one").await;
    CommandFixture::install(&member, CommandFixture::FROM).await;
    member.deploy(workload::stateful_set("cart", "shop/cart:1.0.0", 2)).await;
    let mut rollout = rollout(CommandFixture::TO, json!({}));
    rollout["driver"] = CommandFixture::driver();
    let env = TestEnv::new(&[&member], rollout);
    env.use_least_permissions(&member).await;
    wait_until(async || env.plan_blockers().await, String::is_empty).await;
    (member, env)
}

#[tokio::test]
async fn preflight_reports_a_webhook_or_overlapping_budgets_that_would_block_a_drain() {
    let (member, env) = cluster_with_pods().await;
    let _webhook = Webhook::start(&member, &["pods/eviction"], |_| Err((403, "the leader stays"))).await;
    assert_contains_all(env.plan_blockers().await, &["disruptionBudgets", &member.namespace, "the leader stays"]);
    for name in ["first", "second"] {
        member.remote(kinds::POD_DISRUPTION_BUDGET).create(name, workload::disruption_budget("cart", 1)).await.unwrap();
    }
    assert_contains_all(env.plan_blockers().await, &["cannot be evicted", "first", "second"]);
    assert_eq!(member.versions().await, ["1.0.0"; 2]);
}

#[tokio::test]
async fn preflight_reports_a_budget_in_sync_failed_that_would_block_a_drain() {
    let (member, env) = cluster_with_pods().await;
    member.set_stalled(true);
    let condition = json!({
        "type": "DisruptionAllowed", "status": "False", "reason": "SyncFailed", "lastTransitionTime": now(),
        "message": "jobs.batch does not implement the scale subresource",
    });
    let mut budget = workload::disruption_budget("cart", 1);
    budget["status"] = json!({"conditions": [condition]});
    member.remote(kinds::POD_DISRUPTION_BUDGET).create("cart", budget).await.unwrap();
    assert_contains_all(
        env.plan_blockers().await,
        &["DisruptionBudget: ", "SyncFailed", "jobs.batch does not implement"],
    );
}
