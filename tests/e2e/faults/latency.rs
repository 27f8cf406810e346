//! Slow checks and slow API servers delay an upgrade, but do not fail it.

use std::time::Duration;

use fleetup::sim::{remote::items, workload};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

/// A member whose StatefulSet has one pod.
async fn small_member(backend: Backend, name: &str) -> Member {
    let member = Member::empty(backend, name).await;
    member.deploy(workload::stateful_set("cart", "shop/cart:1.0.0", 1)).await;
    member
}

fn sleeping_check(seconds: u32, when: Value) -> Value {
    json!({"command": {"run": ["sleep", seconds.to_string()], "timeout": "2m", "when": when}})
}

#[tokio::test]
async fn two_clusters_are_upgraded_in_turn_with_a_check_that_takes_four_seconds() {
    let one = small_member(Backend::RealA, "one").await;
    let two = small_member(Backend::RealB, "two").await;
    let status = TestEnv::new(&[&one, &two], rollout("1.1.0", json!({"checks": [sleeping_check(4, Value::Null)]})))
        .run_once(0)
        .await;
    assert_eq!(["one", "two"].map(|name| phase_and_reason(&upgrade(&status, name))), ["Upgraded"; 2]);
}

#[tokio::test]
async fn an_upgrade_and_its_soak_finish_with_a_check_slower_than_the_deadline_and_the_lease() {
    let member = small_member(Backend::RealA, "one").await;
    let checks = [sleeping_check(35, json!(["before", "after", "soak"])), sleeping_check(1, Value::Null)];
    let settings = json!({"checks": checks, "stableFor": "2s", "progressDeadline": "20s", "waves": [{"name": "only", "soak": "5s"}]});
    let env = TestEnv::new(&[&member], rollout("1.1.0", settings));
    let daemon = env.start_daemon(&[]).await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Pending CheckRunning").await["message"], &["check command"]);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    daemon.wait_for_run("Completed").await;
}

/// A check that runs for as long as the test's folder exists, and counts its runs in the file `runs`.
fn endless_check(when: &str) -> Value {
    let script = "echo >> runs; while test -e fleet.yaml; do sleep 1; done";
    json!({"command": {"run": ["sh", "-c", script], "timeout": "10m", "when": [when]}})
}

/// Runs two rollouts in one cluster, `cart` with this check and `web` with none, until both have the expected state.
async fn run_beside_another_rollout(check: Value, expected: [&str; 2]) {
    let member = small_member(Backend::RealB, "one").await;
    member.deploy(workload::stateful_set("web", "shop/web:1.0.0", 1)).await;
    let env = TestEnv::new(&[&member], Value::Null);
    let web = json!({"name": "web", "driver": {"statefulSet": {"name": "web"}}});
    env.write_fleet(&[rollout("1.1.0", json!({"checks": [check]})), rollout("1.1.0", web)]);
    let daemon = env.start_daemon(&["--probe-interval", "200ms"]).await;
    let states = async || {
        let status = daemon.status().await;
        items(&status["rollouts"]).map(|rollout| phase_and_reason(&rollout["upgrades"][0])).collect::<Vec<_>>()
    };
    wait_until(states, |all| all.len() == 2 && all.iter().zip(expected).all(|(state, start)| state.starts_with(start)))
        .await;
    assert_eq!(env.read("runs"), "\n", "the check must not run twice at once");
}

#[tokio::test]
async fn a_slow_check_for_the_soak_delays_no_upgrade() {
    run_beside_another_rollout(endless_check("soak"), ["Upgraded", "Upgraded"]).await;
}

#[tokio::test]
async fn a_slow_check_for_the_start_delays_no_other_rollout_in_its_cluster() {
    run_beside_another_rollout(endless_check("before"), ["Pending CheckRunning", "Upgraded"]).await;
}

#[tokio::test]
async fn an_upgrade_with_a_check_finishes_when_every_request_takes_three_seconds() {
    let mut member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let proxy = member.start_proxy().await;
    proxy.set_delay(Duration::from_secs(3));
    let check = json!({"workloads": {"namespace": member.namespace, "statefulSets": ["cart"]}});
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [check]})));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(member.events().await, ["UpgradeStarted", "UpgradeSucceeded"]);
    assert_eq!(member.leases().await, [] as [Value; 0]);
}

#[tokio::test]
async fn upgrades_finish_among_many_targets_when_every_request_takes_two_seconds() {
    let mut member = Member::empty(Backend::RealB, "one").await;
    let sets = (0..30).map(|index| {
        let image = if index % 15 == 7 { "shop/cart:1.0.0" } else { "shop/cart:1.1.0" };
        let mut set = workload::stateful_set(&format!("cart-{index}"), image, 1);
        set["metadata"]["labels"]["part"] = "shop".into();
        member.deploy(set)
    });
    futures::future::join_all(sets).await;
    let proxy = member.start_proxy().await;
    proxy.set_delay(Duration::from_secs(2));
    let driver = json!({"statefulSet": {"name": null, "selector": {"part": "shop"}}});
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"driver": driver})));
    let daemon = env.start_daemon(&[]).await;
    let count = async |phase: &str| {
        items(&daemon.status().await["rollouts"][0]["upgrades"]).filter(|upgrade| upgrade["phase"] == phase).count()
    };
    for upgraded in 1..=2 {
        wait_until(async || count("Upgraded").await, |count| *count >= upgraded).await;
    }
    assert_eq!(count("UpToDate").await, 28);
}
