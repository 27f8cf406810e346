//! Several targets in a cluster.

use fleetup::sim::{kinds, remote::items, workload};
use serde_json::{Value, json};

use crate::{
    conformance::{Fixture, operators::Database},
    support::{
        assert_contains_all,
        lab::{TestEnv, phase_and_reason, rollout},
        member::{Backend, Member},
        wait_until,
    },
};

const SET: &kinds::ResourceKind = &kinds::namespaced("apps/v1", "statefulsets", "StatefulSet");

/// Tests share servers, so each has a label of its own.
async fn add(member: &Member, name: &str, label: &str) {
    let mut set = workload::stateful_set(name, "shop/cart:1.0.0", 1);
    set["metadata"]["labels"]["test"] = label.into();
    member.deploy(set).await;
}

fn everywhere(label: &str, more: Value) -> Value {
    let mut rollout = rollout("1.1.0", more);
    rollout["driver"] = json!({"statefulSet": {"namespace": "*", "selector": {"test": label}}});
    rollout
}

/// Each upgrade, as `one a Upgraded`.
fn standings(status: &Value) -> Vec<String> {
    let line = |it: &Value| {
        format!(
            "{} {} {}",
            it["cluster"].as_str().unwrap(),
            it["target"].as_str().unwrap().rsplit('/').next().unwrap(),
            phase_and_reason(it)
        )
    };
    let mut all: Vec<_> = items(&status["rollouts"][0]["upgrades"]).map(line).collect();
    all.sort();
    all
}

#[tokio::test]
async fn each_match_in_any_namespace_is_a_target_and_a_cluster_with_none_has_nothing_to_do() {
    let (one, neighbour, two) = (
        Member::empty(Backend::RealA, "one").await,
        Member::empty(Backend::RealA, "next").await,
        Member::empty(Backend::RealB, "two").await,
    );
    let label = &one.namespace;
    add(&one, "a", label).await;
    add(&neighbour, "b", label).await;
    add(&one, "cart", "another").await;
    let lab = TestEnv::new(&[&one, &two], everywhere(label, json!({"maxConcurrent": 5})));
    let plan = lab.run_json(&["plan"], 0).await;
    assert_eq!(items(&plan["rollouts"][0]["upgrades"]).filter(|it| it["expectedStart"].is_string()).count(), 2);
    let status = lab.run_once(0).await;
    assert_eq!(standings(&status), ["one a Upgraded", "one b Upgraded", "two * Skipped NoMatch"]);
    one.assert_untouched().await;
}

#[tokio::test]
async fn all_targets_share_one_budget() {
    let one = Member::empty(Backend::RealA, "one").await;
    for name in ["a", "b"] {
        add(&one, name, &one.namespace).await;
    }
    one.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let lab = TestEnv::new(&[&one], everywhere(&one.namespace, json!({})));
    assert_eq!(standings(&lab.run_once(1).await), ["one a Failed PodFaulty", "one b Pending Halted"]);
}

#[tokio::test]
async fn targets_come_and_go_and_an_outage_loses_none() {
    let mut one = Member::empty(Backend::RealA, "one").await;
    let tap = one.start_proxy().await;
    let lab = TestEnv::new(&[&one], everywhere(&one.namespace, json!({})));
    tap.set_disconnected(true);
    let daemon = lab.start_daemon(&["--probe-interval", "300ms"]).await;
    let shows = async |expected: &[&str]| {
        drop(wait_until(async || standings(&daemon.status().await), |all| all == expected).await)
    };
    shows(&["one * Pending Unreachable"]).await;
    tap.set_disconnected(false);
    shows(&["one * Skipped NoMatch"]).await;
    add(&one, "a", &one.namespace).await;
    shows(&["one a Upgraded"]).await;
    tap.set_disconnected(true);
    wait_until(async || daemon.status().await["clusters"][0]["reachable"].take(), |reachable| reachable == false).await;
    shows(&["one a Upgraded"]).await;
    tap.set_disconnected(false);
    one.patch("apis/apps/v1/statefulsets/a", json!({"metadata": {"labels": {"test": null}}})).await;
    add(&one, "b", &one.namespace).await;
    shows(&["one a Upgraded", "one b Upgraded"]).await;
    for name in ["a", "b"] {
        one.remote(SET).delete(name).await.unwrap();
    }
    shows(&["one * Skipped NoMatch"]).await;
    daemon.wait_for_run("Incomplete NoMatch").await;
}

#[tokio::test]
async fn one_rollout_moves_every_database_of_any_generation() {
    let members = [
        Member::empty(Backend::OldestCrds, "one").await,
        Member::empty(Backend::Operators, "two").await,
        Member::empty(Backend::RealA, "zero").await,
    ];
    for member in &members[..2] {
        Database::install(member, Database::FROM).await;
        Database::add(member, "orders", Database::FROM).await;
    }
    let mut rollout = rollout(Database::TO, json!({}));
    rollout["driver"] = Database::driver();
    json_patch::merge(&mut rollout["driver"]["kubeblocks"], &json!({"name": null, "selector": "engine=postgresql"}));
    let status = TestEnv::new(&members.each_ref(), rollout).run_once(0).await;
    assert_eq!(
        standings(&status),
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
async fn a_target_is_given_in_one_way() {
    let lab = TestEnv::new(&[&Member::empty(Backend::Simulated, "one").await], json!({}));
    for (place, said) in [
        (json!({"namespace": "a"}), "give `name`"),
        (json!({"namespace": "a", "name": "b", "selector": "c=d"}), "not both"),
        (json!({"namespace": "*", "name": "b"}), "need a `selector`"),
        (json!({"namespace": "a", "selector": ""}), "blank"),
    ] {
        lab.write_fleet(&[json!({"name": "cart", "version": "1", "driver": {"deployment": place}})]);
        assert_contains_all(lab.run(&["check"]).await.stderr, &[said]);
    }
}

#[tokio::test]
async fn finding_nothing_with_another_selector_proves_nothing() {
    let mut one = Member::empty(Backend::RealA, "one").await;
    let tap = one.start_proxy().await;
    let lab = TestEnv::new(&[&one], everywhere("typo", json!({"deferAfter": "1s"})));
    lab.run_once(1).await;
    tap.set_disconnected(true);
    lab.patch_rollout(json!({"driver": {"statefulSet": {"selector": {"test": "right"}}}}));
    assert_eq!(standings(&lab.run_once(3).await), ["one * Pending Unreachable"]);
}
