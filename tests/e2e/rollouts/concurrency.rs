//! Several clusters and rollouts at once: slots, failure budgets, pauses, Leases and changes to the fleet file.

use std::net::TcpListener;

use fleetup::sim::workload;
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, parse_time, phase_and_reason, rollout, upgrade},
    wait_until,
};

async fn member_hanging_on(backend: Backend, name: &str, version: &str) -> Member {
    let member = Member::running(backend, name, "1.0.0").await;
    member.hang_pods_on(version);
    member
}

#[tokio::test]
async fn unreachable_clusters_do_not_delay_reachable_clusters() {
    let mut refusing = Member::empty(Backend::RealA, "refusing").await;
    let mut silent = Member::empty(Backend::RealA, "silent").await;
    let proxy = refusing.start_proxy().await;
    let never_answers = TcpListener::bind("127.0.0.1:0").unwrap();
    proxy.set_disconnected(true);
    silent.cluster["server"] = json!(format!("https://{}", never_answers.local_addr().unwrap()));
    let one = Member::running(Backend::RealA, "one", "1.0.0").await;
    let two = Member::running(Backend::RealB, "two", "1.0.0").await;

    let status = TestEnv::new(&[&refusing, &silent, &one, &two], rollout("1.1.0", json!({"deferAfter": "1s"})))
        .run_once(3)
        .await;
    for (name, expected) in [
        ("one", "Upgraded"),
        ("two", "Upgraded"),
        ("refusing", "Pending Unreachable"),
        ("silent", "Pending Unreachable"),
    ] {
        assert_eq!(phase_and_reason(&upgrade(&status, name)), expected);
        let cluster = status["clusters"].as_array().unwrap().iter().find(|cluster| cluster["name"] == name).unwrap();
        assert_eq!(cluster["reachable"], expected == "Upgraded");
    }
}

#[tokio::test]
async fn slots_are_kept_across_a_restart_and_failures_within_the_budget_halt_nothing() {
    let members = [
        member_hanging_on(Backend::RealA, "a", "1.1.0").await,
        member_hanging_on(Backend::RealB, "b", "1.1.0").await,
        Member::running(Backend::RealA, "c", "1.0.0").await,
    ];
    let env = TestEnv::new(&members.each_ref(), rollout("1.1.0", json!({"maxConcurrent": "67%", "maxFailures": 1})));
    let daemon = env.start_daemon(&[]).await;
    members[0].wait_for_pod_on("1.1.0").await;
    members[1].wait_for_pod_on("1.1.0").await;
    daemon.kill().await;

    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("c", "Pending WaitingForSlot").await;
    members[2].assert_untouched().await;
    members[0].inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let failed = daemon.wait_for_upgrade("a", "Failed").await;
    let done = daemon.wait_for_upgrade("c", "Upgraded").await;
    assert!(parse_time(&failed["completedAt"]) <= parse_time(&done["startedAt"]));
    members[1].unhang_pods();
    wait_until(async || daemon.status().await, |status| status["rollouts"][0]["phase"] == "Incomplete").await;
}

#[tokio::test]
async fn an_abandoned_lease_is_taken_over_after_it_expires() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    let spec = json!({"holderIdentity": "lost-store/attempt", "leaseDurationSeconds": 2});
    member
        .create(
            "apis/coordination.k8s.io/v1/leases",
            json!({"metadata": {"name": "fleetup-statefulset-cart"}, "spec": spec}),
        )
        .await;
    let output = TestEnv::new(&[&member], rollout("1.1.0", json!({}))).run(&["run", "--once"]).await;
    assert_eq!(output.code, 0);
    assert_contains_all(output.stderr, &["Locked", "lost-store/attempt", "Upgraded"]);
}

#[tokio::test]
async fn one_target_moves_at_a_time_in_a_cluster() {
    let member = member_hanging_on(Backend::RealA, "one", "1.1.0").await;
    member.deploy(workload::stateful_set("till", "shop/till:7.0.0", 1)).await;
    let env = TestEnv::new(&[&member], Value::Null);
    env.write_fleet(&[
        rollout("1.1.0", json!({})),
        rollout("7.0.1", json!({"name": "till", "driver": {"statefulSet": {"name": "till"}}})),
    ]);
    let daemon = env.start_daemon(&[]).await;
    let till = async || phase_and_reason(&daemon.status().await["rollouts"][1]["upgrades"][0]);
    wait_until(till, |state| state == "Pending ClusterBusy").await;
    member.unhang_pods();
    wait_until(till, |state| state == "Upgraded").await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded", "7.0.0 7.0.1 succeeded"]);
}

#[tokio::test]
async fn a_pause_stops_an_upgrade_before_its_next_pod() {
    let member = member_hanging_on(Backend::RealB, "one", "1.1.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    env.write_fleet(&[rollout("1.1.0", json!({"paused": true}))]);
    daemon.signal("HUP").await;
    wait_until(async || daemon.status().await, |status| status["rollouts"][0]["phase"] == "Paused").await;
    member.unhang_pods();
    let is_paused = |upgrade: &Value| upgrade["progress"]["done"] == 1 && upgrade["reason"] == "Paused";
    wait_until(async || upgrade(&daemon.status().await, "one"), is_paused).await;
    daemon.kill().await;
    env.run_once(3).await;
    env.write_fleet(&[]);
    env.run_once(3).await;
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);

    env.write_fleet(&[rollout("1.1.0", json!({"paused": false}))]);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
}

#[tokio::test]
async fn an_attempt_finishes_although_its_cluster_has_left_the_fleet_file() {
    let leaves = member_hanging_on(Backend::RealA, "leaves", "1.1.0").await;
    let stays = member_hanging_on(Backend::RealB, "stays", "1.1.0").await;
    let mut env = TestEnv::new(&[&leaves, &stays], rollout("1.1.0", json!({"maxConcurrent": 2})));
    let daemon = env.start_daemon(&[]).await;
    leaves.wait_for_pod_on("1.1.0").await;
    stays.wait_for_pod_on("1.1.0").await;
    daemon.kill().await;

    env.remove_cluster("leaves");
    env.write_fleet(&[rollout("1.1.0", json!({}))]);
    leaves.unhang_pods();
    stays.unhang_pods();
    let status = env.run_once(0).await;
    assert_eq!(status["clusters"].as_array().unwrap().len(), 1);
    assert_eq!([leaves.versions().await, stays.versions().await], [["1.1.0"; 3]; 2]);
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"; 2]);
}

#[tokio::test]
async fn the_timeout_flag_finishes_upgrades_in_flight_and_starts_no_more() {
    let one = member_hanging_on(Backend::RealA, "one", "1.1.0").await;
    let two = Member::running(Backend::RealB, "two", "1.0.0").await;
    let env = TestEnv::new(&[&one, &two], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&["--once", "--timeout", "8s"]).await;
    one.wait_for_pod_on("1.1.0").await;
    daemon.wait_for_upgrade("two", "Pending Stopping").await;
    one.unhang_pods();
    assert_eq!(daemon.exit_code().await, Some(3));
    assert_eq!(one.versions().await, ["1.1.0"; 3]);
    two.assert_untouched().await;
}

#[tokio::test]
async fn an_upgrade_that_finishes_after_its_deadline_is_counted_once_and_does_not_lift_the_halt() {
    let member = Member::empty(Backend::RealB, "one").await;
    member.deploy(workload::stateful_set("cart", "shop/cart:1.0.0", 1)).await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"progressDeadline": "3s"})));
    let daemon = env.start_daemon(&["--probe-interval", "200ms"]).await;
    daemon.wait_for_upgrade("one", "Failed ProgressDeadlineExceeded").await;
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(daemon.wait_for_run("Halted Halted").await["upgrades"][0]["countsAsFailure"], true);
    assert_eq!(daemon.metric("upgrades_total", &[]).await, Some(1.0));
}
