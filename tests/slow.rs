//! Slow checks and slow API servers delay an upgrade, and do no more than that.

use std::time::Duration;

use fleetup::sim::{remote::items, workload};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    member::{Backend, Member},
    wait_until,
};

/// Its StatefulSet has one pod.
async fn small(backend: Backend, name: &str) -> Member {
    let member = Member::empty(backend, name).await;
    member.deploy(workload::stateful_set("cart", "shop/cart:1.0.0", 1)).await;
    member
}

fn sleeps(seconds: u32, when: Value) -> Value {
    json!({"command": {"run": ["sleep", seconds.to_string()], "timeout": "2m", "when": when}})
}

#[tokio::test]
async fn two_clusters_take_turns_with_a_check_of_four_seconds() {
    let (one, two) = (small(Backend::RealA, "one").await, small(Backend::RealB, "two").await);
    let status =
        TestEnv::new(&[&one, &two], rollout("1.1.0", json!({"checks": [sleeps(4, Value::Null)]}))).run_once(0).await;
    assert_eq!(["one", "two"].map(|name| phase_and_reason(&upgrade(&status, name))), ["Upgraded"; 2]);
}

#[tokio::test]
async fn a_check_that_takes_longer_than_the_deadline_and_the_lease_lets_an_upgrade_succeed_and_its_soak_end() {
    let member = small(Backend::RealA, "one").await;
    let checks = [sleeps(35, json!(["before", "after", "soak"])), sleeps(1, Value::Null)];
    let settings = json!({"checks": checks, "stableFor": "2s", "progressDeadline": "20s", "waves": [{"name": "only", "soak": "5s"}]});
    let lab = TestEnv::new(&[&member], rollout("1.1.0", settings));
    let daemon = lab.start_daemon(&[]).await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Pending CheckRunning").await["message"], &["check command"]);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    daemon.wait_for_run("Completed").await;
}

/// It lasts for as long as the test's folder does, and counts its runs in `runs`.
fn endless(when: &str) -> Value {
    let script = "echo >> runs; while test -e fleet.yaml; do sleep 1; done";
    json!({"command": {"run": ["sh", "-c", script], "timeout": "10m", "when": [when]}})
}

/// Runs the rollouts `cart`, with this check, and `web`, with none, in one cluster until they stand as expected.
async fn beside_another_rollout(check: Value, expected: [&str; 2]) {
    let member = small(Backend::RealB, "one").await;
    member.deploy(workload::stateful_set("web", "shop/web:1.0.0", 1)).await;
    let lab = TestEnv::new(&[&member], Value::Null);
    let web = json!({"name": "web", "driver": {"statefulSet": {"name": "web"}}});
    lab.write_fleet(&[rollout("1.1.0", json!({"checks": [check]})), rollout("1.1.0", web)]);
    let daemon = lab.start_daemon(&["--probe-interval", "200ms"]).await;
    let standings = async || {
        let status = daemon.status().await;
        items(&status["rollouts"]).map(|rollout| phase_and_reason(&rollout["upgrades"][0])).collect::<Vec<_>>()
    };
    wait_until(standings, |all| all.len() == 2 && all.iter().zip(expected).all(|(it, start)| it.starts_with(start)))
        .await;
    assert_eq!(lab.read("runs"), "\n", "one run at a time");
}

#[tokio::test]
async fn a_slow_check_for_the_soak_delays_no_upgrade() {
    beside_another_rollout(endless("soak"), ["Upgraded", "Upgraded"]).await;
}

#[tokio::test]
async fn a_slow_check_for_the_start_delays_no_other_rollout_in_its_cluster() {
    beside_another_rollout(endless("before"), ["Pending CheckRunning", "Upgraded"]).await;
}

#[tokio::test]
async fn an_upgrade_with_a_check_finishes_when_every_request_takes_three_seconds() {
    let mut member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let tap = member.start_proxy().await;
    tap.set_delay(Duration::from_secs(3));
    let check = json!({"workloads": {"namespace": member.namespace, "statefulSets": ["cart"]}});
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [check]})));
    let daemon = lab.start_daemon(&[]).await;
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
    let tap = member.start_proxy().await;
    tap.set_delay(Duration::from_secs(2));
    let driver = json!({"statefulSet": {"name": null, "selector": {"part": "shop"}}});
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"driver": driver})));
    let daemon = lab.start_daemon(&[]).await;
    let count = async |phase: &str| {
        items(&daemon.status().await["rollouts"][0]["upgrades"]).filter(|it| it["phase"] == phase).count()
    };
    for upgraded in 1..=2 {
        wait_until(async || count("Upgraded").await, |count| *count >= upgraded).await;
    }
    assert_eq!(count("UpToDate").await, 28);
}
