//! Selectors that match several targets in a cluster.

use fleetup::sim::{kinds, remote::items, workload};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    targets::{Fixture, operator::KubeBlocksFixture},
    test_env::{TestEnv, phase_and_reason, rollout},
    wait_until,
};

const STATEFUL_SETS: &kinds::ResourceKind = &kinds::namespaced("apps/v1", "statefulsets", "StatefulSet");

/// Adds a StatefulSet. Tests share API servers, so each test uses a label value of its own.
async fn add_stateful_set(member: &Member, name: &str, label: &str) {
    let mut set = workload::stateful_set(name, "shop/cart:1.0.0", 1);
    set["metadata"]["labels"]["test"] = label.into();
    member.deploy(set).await;
}

fn rollout_in_all_namespaces(label: &str, extra: Value) -> Value {
    let mut rollout = rollout("1.1.0", extra);
    rollout["driver"] = json!({"statefulSet": {"namespace": "*", "selector": {"test": label}}});
    rollout
}

/// The cluster, target and state of each upgrade, such as `one a Upgraded`.
fn upgrade_states(status: &Value) -> Vec<String> {
    let line = |upgrade: &Value| {
        format!(
            "{} {} {}",
            upgrade["cluster"].as_str().unwrap(),
            upgrade["target"].as_str().unwrap().rsplit('/').next().unwrap(),
            phase_and_reason(upgrade)
        )
    };
    let mut all: Vec<_> = items(&status["rollouts"][0]["upgrades"]).map(line).collect();
    all.sort();
    all
}

#[tokio::test]
async fn each_match_in_any_namespace_is_a_target_and_a_cluster_with_none_has_nothing_to_do() {
    let one = Member::empty(Backend::RealA, "one").await;
    let neighbour = Member::empty(Backend::RealA, "next").await;
    let two = Member::empty(Backend::RealB, "two").await;
    let label = &one.namespace;
    add_stateful_set(&one, "a", label).await;
    add_stateful_set(&neighbour, "b", label).await;
    add_stateful_set(&one, "cart", "another").await;
    let env = TestEnv::new(&[&one, &two], rollout_in_all_namespaces(label, json!({"maxConcurrent": 5})));
    let plan = env.run_json(&["plan"], 0).await;
    assert_eq!(
        items(&plan["rollouts"][0]["upgrades"]).filter(|upgrade| upgrade["expectedStart"].is_string()).count(),
        2
    );
    let status = env.run_once(0).await;
    assert_eq!(upgrade_states(&status), ["one a Upgraded", "one b Upgraded", "two * Skipped NoMatch"]);
    one.assert_untouched().await;
}

#[tokio::test]
async fn all_targets_share_one_failure_budget() {
    let one = Member::empty(Backend::RealA, "one").await;
    for name in ["a", "b"] {
        add_stateful_set(&one, name, &one.namespace).await;
    }
    one.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let env = TestEnv::new(&[&one], rollout_in_all_namespaces(&one.namespace, json!({})));
    assert_eq!(upgrade_states(&env.run_once(1).await), ["one a Failed PodFaulty", "one b Pending Halted"]);
}

#[tokio::test]
async fn targets_follow_the_selector_and_none_is_lost_in_an_outage() {
    let mut one = Member::empty(Backend::RealA, "one").await;
    let proxy = one.start_proxy().await;
    let env = TestEnv::new(&[&one], rollout_in_all_namespaces(&one.namespace, json!({})));
    proxy.set_disconnected(true);
    let daemon = env.start_daemon(&["--probe-interval", "300ms"]).await;
    let wait_for_states = async |expected: &[&str]| {
        wait_until(async || upgrade_states(&daemon.status().await), |states| states == expected).await;
    };
    wait_for_states(&["one * Pending Unreachable"]).await;
    proxy.set_disconnected(false);
    wait_for_states(&["one * Skipped NoMatch"]).await;
    add_stateful_set(&one, "a", &one.namespace).await;
    wait_for_states(&["one a Upgraded"]).await;
    proxy.set_disconnected(true);
    wait_until(async || daemon.status().await["clusters"][0]["reachable"].take(), |reachable| reachable == false).await;
    wait_for_states(&["one a Upgraded"]).await;
    proxy.set_disconnected(false);
    one.patch("apis/apps/v1/statefulsets/a", json!({"metadata": {"labels": {"test": null}}})).await;
    add_stateful_set(&one, "b", &one.namespace).await;
    wait_for_states(&["one a Upgraded", "one b Upgraded"]).await;
    for name in ["a", "b"] {
        one.remote(STATEFUL_SETS).delete(name).await.unwrap();
    }
    wait_for_states(&["one * Skipped NoMatch"]).await;
    daemon.wait_for_run("Incomplete NoMatch").await;
}

#[tokio::test]
async fn one_rollout_upgrades_every_database_on_any_kubeblocks_version() {
    let members = [
        Member::empty(Backend::KubeBlocks07AndEarlyEmbeddedCluster, "one").await,
        Member::empty(Backend::Operators, "two").await,
        Member::empty(Backend::RealA, "zero").await,
    ];
    for member in &members[..2] {
        KubeBlocksFixture::install(member, KubeBlocksFixture::FROM).await;
        KubeBlocksFixture::add(member, "orders", KubeBlocksFixture::FROM).await;
    }
    let mut rollout = rollout(KubeBlocksFixture::TO, json!({}));
    rollout["driver"] = KubeBlocksFixture::driver();
    json_patch::merge(&mut rollout["driver"]["kubeblocks"], &json!({"name": null, "selector": "engine=postgresql"}));
    let status = TestEnv::new(&members.each_ref(), rollout).run_once(0).await;
    assert_eq!(
        upgrade_states(&status),
        [
            "one cart Upgraded",
            "one orders Upgraded",
            "two cart Upgraded",
            "two orders Upgraded",
            "zero * Skipped NoMatch"
        ]
    );
}

#[tokio::test]
async fn a_target_needs_either_a_name_or_a_selector() {
    let env = TestEnv::new(&[&Member::empty(Backend::Simulated, "one").await], json!({}));
    for (target, expected) in [
        (json!({"namespace": "a"}), "give `name`"),
        (json!({"namespace": "a", "name": "b", "selector": "c=d"}), "not both"),
        (json!({"namespace": "*", "name": "b"}), "needs a `selector`"),
        (json!({"namespace": "a", "selector": ""}), "blank"),
    ] {
        env.write_fleet(&[json!({"name": "cart", "version": "1", "driver": {"deployment": target}})]);
        assert_contains_all(env.run(&["check"]).await.stderr, &[expected]);
    }
}

#[tokio::test]
async fn an_empty_match_is_forgotten_when_the_selector_changes() {
    let mut one = Member::empty(Backend::RealA, "one").await;
    let proxy = one.start_proxy().await;
    let env = TestEnv::new(&[&one], rollout_in_all_namespaces("typo", json!({"deferAfter": "1s"})));
    env.run_once(1).await;
    proxy.set_disconnected(true);
    env.patch_rollout(json!({"driver": {"statefulSet": {"selector": {"test": "right"}}}}));
    assert_eq!(upgrade_states(&env.run_once(3).await), ["one * Pending Unreachable"]);
}
