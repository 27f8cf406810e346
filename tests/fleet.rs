//! Several clusters and rollouts at once: slots, budgets, pauses, Leases and changes to the file.

use std::net::TcpListener;

use fleetup::sim::workload;
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, parse_time, phase_and_reason, rollout, upgrade},
    member::{Backend, Member},
    wait_until,
};

async fn stuck_on(backend: Backend, name: &str, version: &str) -> Member {
    let member = Member::running(backend, name, "1.0.0").await;
    member.hang_pods_on(version);
    member
}

#[tokio::test]
async fn dead_clusters_hold_up_no_live_one() {
    let (mut refusing, mut silent) =
        (Member::empty(Backend::RealA, "refusing").await, Member::empty(Backend::RealA, "silent").await);
    let (tap, never_answers) = (refusing.start_proxy().await, TcpListener::bind("127.0.0.1:0").unwrap());
    tap.set_disconnected(true);
    silent.cluster["server"] = json!(format!("https://{}", never_answers.local_addr().unwrap()));
    let (one, two) =
        (Member::running(Backend::RealA, "one", "1.0.0").await, Member::running(Backend::RealB, "two", "1.0.0").await);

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
        stuck_on(Backend::RealA, "a", "1.1.0").await,
        stuck_on(Backend::RealB, "b", "1.1.0").await,
        Member::running(Backend::RealA, "c", "1.0.0").await,
    ];
    let lab = TestEnv::new(&members.each_ref(), rollout("1.1.0", json!({"maxConcurrent": "67%", "maxFailures": 1})));
    let daemon = lab.start_daemon(&[]).await;
    members[0].wait_for_pod_on("1.1.0").await;
    members[1].wait_for_pod_on("1.1.0").await;
    daemon.kill().await;

    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("c", "Pending WaitingForSlot").await;
    members[2].assert_untouched().await;
    members[0].inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let (failed, done) = (daemon.wait_for_upgrade("a", "Failed").await, daemon.wait_for_upgrade("c", "Upgraded").await);
    assert!(parse_time(&failed["completedAt"]) <= parse_time(&done["startedAt"]));
    members[1].unhang_pods();
    wait_until(async || daemon.status().await, |status| status["rollouts"][0]["phase"] == "Incomplete").await;
}

#[tokio::test]
async fn an_abandoned_lease_is_taken_once_it_has_stood_still() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    let spec = json!({"holderIdentity": "lost-store/attempt", "leaseDurationSeconds": 2});
    member
        .create(
            "apis/coordination.k8s.io/v1/leases",
            json!({"metadata": {"name": "fleetup-statefulset-cart"}, "spec": spec}),
        )
        .await;
    let finished = TestEnv::new(&[&member], rollout("1.1.0", json!({}))).run(&["run", "--once"]).await;
    assert_eq!(finished.code, 0);
    assert_contains_all(finished.stderr, &["Locked", "lost-store/attempt", "Upgraded"]);
}

#[tokio::test]
async fn one_target_moves_at_a_time_in_a_cluster() {
    let member = stuck_on(Backend::RealA, "one", "1.1.0").await;
    member.deploy(workload::stateful_set("till", "shop/till:7.0.0", 1)).await;
    let lab = TestEnv::new(&[&member], Value::Null);
    lab.write_fleet(&[
        rollout("1.1.0", json!({})),
        rollout("7.0.1", json!({"name": "till", "driver": {"statefulSet": {"name": "till"}}})),
    ]);
    let daemon = lab.start_daemon(&[]).await;
    let till = async || phase_and_reason(&daemon.status().await["rollouts"][1]["upgrades"][0]);
    wait_until(till, |standing| standing == "Pending ClusterBusy").await;
    member.unhang_pods();
    wait_until(till, |standing| standing == "Upgraded").await;
    assert_eq!(lab.attempts().await, ["1.0.0 1.1.0 succeeded", "7.0.0 7.0.1 succeeded"]);
}

#[tokio::test]
async fn a_pause_stops_an_upgrade_before_its_next_pod() {
    let member = stuck_on(Backend::RealB, "one", "1.1.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    lab.write_fleet(&[rollout("1.1.0", json!({"paused": true}))]);
    daemon.signal("HUP").await;
    wait_until(async || daemon.status().await, |status| status["rollouts"][0]["phase"] == "Paused").await;
    member.unhang_pods();
    let is_held = |upgrade: &Value| upgrade["progress"]["done"] == 1 && upgrade["reason"] == "Paused";
    wait_until(async || upgrade(&daemon.status().await, "one"), is_held).await;
    daemon.kill().await;
    lab.run_once(3).await;
    lab.write_fleet(&[]);
    lab.run_once(3).await;
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);

    lab.write_fleet(&[rollout("1.1.0", json!({"paused": false}))]);
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
}

#[tokio::test]
async fn an_attempt_is_followed_to_its_end_though_its_cluster_has_left_the_file() {
    let (leaves, stays) =
        (stuck_on(Backend::RealA, "leaves", "1.1.0").await, stuck_on(Backend::RealB, "stays", "1.1.0").await);
    let mut lab = TestEnv::new(&[&leaves, &stays], rollout("1.1.0", json!({"maxConcurrent": 2})));
    let daemon = lab.start_daemon(&[]).await;
    leaves.wait_for_pod_on("1.1.0").await;
    stays.wait_for_pod_on("1.1.0").await;
    daemon.kill().await;

    lab.remove_cluster("leaves");
    lab.write_fleet(&[rollout("1.1.0", json!({}))]);
    [&leaves, &stays].into_iter().for_each(Member::unhang_pods);
    let status = lab.run_once(0).await;
    assert_eq!(status["clusters"].as_array().unwrap().len(), 1);
    assert_eq!([leaves.versions().await, stays.versions().await], [["1.1.0"; 3]; 2]);
    assert_eq!(lab.attempts().await, ["1.0.0 1.1.0 succeeded"; 2]);
}

#[tokio::test]
async fn a_timeout_finishes_what_is_in_flight_and_starts_no_more() {
    let (one, two) =
        (stuck_on(Backend::RealA, "one", "1.1.0").await, Member::running(Backend::RealB, "two", "1.0.0").await);
    let lab = TestEnv::new(&[&one, &two], rollout("1.1.0", json!({})));
    let daemon = lab.start_daemon(&["--once", "--timeout", "8s"]).await;
    one.wait_for_pod_on("1.1.0").await;
    daemon.wait_for_upgrade("two", "Pending Stopping").await;
    one.unhang_pods();
    assert_eq!(daemon.exit_code().await, Some(3));
    assert_eq!(one.versions().await, ["1.1.0"; 3]);
    two.assert_untouched().await;
}

#[tokio::test]
async fn an_upgrade_that_finishes_after_its_deadline_keeps_its_one_result_and_lifts_no_halt() {
    let member = Member::empty(Backend::RealB, "one").await;
    member.deploy(workload::stateful_set("cart", "shop/cart:1.0.0", 1)).await;
    member.hang_pods_on("1.1.0");
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"progressDeadline": "3s"})));
    let daemon = lab.start_daemon(&["--probe-interval", "200ms"]).await;
    daemon.wait_for_upgrade("one", "Failed ProgressDeadlineExceeded").await;
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(daemon.wait_for_run("Halted Halted").await["upgrades"][0]["countsAsFailure"], true);
    assert_eq!(daemon.metric("upgrades_total", &[]).await, Some(1.0));
}
