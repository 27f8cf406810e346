//! The moments at which checks count, and the check `workloads` on real Deployments, DaemonSets and StatefulSets.

use fleetup::sim::workload;
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    lab::{Daemon, TestEnv, phase_and_reason, rollout, upgrade},
    member::{Backend, Member},
    wait_until,
};

fn pods_of(name: &str) -> Value {
    let Value::Object(mut spec) = workload::stateful_set(name, &format!("net/{name}:3"), 1)["spec"].take() else {
        unreachable!()
    };
    spec.retain(|key, _| key == "selector" || key == "template");
    json!({"metadata": {"name": name, "labels": {"part": "net"}}, "spec": spec})
}

/// Waits until this condition of the only component is true, and returns it.
async fn holds(daemon: &Daemon<'_>, kind: &str) -> Value {
    let condition = async || {
        let conditions = &daemon.status().await["clusters"][0]["components"][0]["conditions"];
        conditions.as_array().into_iter().flatten().find(|it| it["type"] == kind).cloned().unwrap_or_default()
    };
    wait_until(condition, |condition| condition["status"] == "True").await
}

#[tokio::test]
async fn a_component_gates_the_start_and_shows_its_conditions() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.hang_pods_on("3");
    member.create("apis/apps/v1/deployments", pods_of("typha")).await;
    member.create("apis/apps/v1/daemonsets", pods_of("node")).await;
    let check = json!({"workloads": {"name": "net", "namespace": member.namespace, "daemonSets": ["node"], "selector": "part=net"}});
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [check]})));
    let daemon = lab.start_daemon(&["--probe-interval", "200ms"]).await;
    assert_contains_all(&holds(&daemon, "Progressing").await["message"], &["Deployment", "typha"]);

    member.inject(|faults| faults.crashing.extend(["3".into()]));
    assert_contains_all(&holds(&daemon, "Degraded").await["message"], &["typha", "CrashLoopBackOff"]);
    assert_eq!(daemon.metric("health_condition", &["component=\"net\"", "Degraded"]).await, Some(1.0));
    assert_contains_all(lab.run(&["why", "one"]).await.stdout, &["Component net", "Degraded", "Unhealthy: check net"]);
    member.assert_untouched().await;

    member.inject(|faults| (faults.crashing, faults.hanging) = Default::default());
    let available = holds(&daemon, "Available").await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    daemon.kill().await;
    assert_eq!(lab.run_once(0).await["clusters"][0]["components"][0]["conditions"][0], available);
}

#[tokio::test]
async fn a_check_that_goes_bad_keeps_an_upgrade_from_succeeding_and_the_failure_degrades_it() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.deploy(workload::stateful_set("db", "shop/db:1", 1)).await;
    member.break_pod("db-0").await;
    let check =
        json!({"workloads": {"name": "db", "namespace": member.namespace, "statefulSets": ["db"], "when": ["after"]}});
    let lab = TestEnv::new(
        &[&member],
        rollout("1.1.0", json!({"checks": [check], "progressDeadline": "4s", "rollback": "auto"})),
    );
    let failed = upgrade(&lab.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "RolledBack ProgressDeadlineExceeded");
    assert_contains_all(&failed["message"], &["check db", "db-0"]);
    assert_eq!(member.versions().await, ["1.0.0"; 3]);

    member.inject(|faults| faults.broken_pods.clear());
    let daemon = lab.start_daemon(&["--probe-interval", "200ms"]).await;
    wait_until(async || holds(&daemon, "Degraded").await, |condition| condition["reason"] == "UpgradeFailed").await;
}

#[tokio::test]
async fn a_stale_workload_holds_an_upgrade_and_rolls_nothing_back() {
    let member = Member::running(Backend::StandIn, "one", "1.0.0").await;
    let mut typha = pods_of("typha");
    // The stand-in controller leaves this one alone, so it never gets a status.
    typha["metadata"]["labels"] = json!({"simulated/stalled": "true"});
    member.create("apis/apps/v1/deployments", typha).await;
    let check = json!({"workloads": {"namespace": member.namespace, "deployments": ["typha"], "when": ["after"]}});
    let settings = json!({"checks": [check], "rollback": "auto", "progressDeadline": "4s", "deferAfter": "6s"});
    let held = upgrade(&TestEnv::new(&[&member], rollout("1.1.0", settings)).run_once(3).await, "one");
    assert_eq!(phase_and_reason(&held), "Upgrading StaleStatus");
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
}

/// It fails while the file `broken` exists, and counts its runs in `runs`.
fn switch(more: Value) -> Value {
    let mut check = json!({"command": {"run": ["sh", "-c", "echo >> runs; ! test -e broken || ! echo it is broken"]}});
    json_patch::merge(&mut check["command"], &more);
    check
}

#[tokio::test]
async fn a_check_that_fails_after_one_pod_stops_the_evictions_until_it_passes() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [switch(json!({}))]})));
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    lab.write("broken", "");
    member.unhang_pods();
    assert_contains_all(&daemon.wait_for_upgrade("one", "Upgrading Unhealthy").await["message"], &["it is broken"]);
    let runs = lab.read("runs").len();
    wait_until(async || lab.read("runs").len(), |now| *now >= runs + 2).await;
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);

    std::fs::remove_file(lab.path("broken")).unwrap();
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_check_that_keeps_failing_during_an_upgrade_fails_it_and_does_not_hold_the_rollback() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let settings =
        json!({"checks": [switch(json!({"when": ["during"]}))], "progressDeadline": "8s", "rollback": "auto"});
    let lab = TestEnv::new(&[&member], rollout("1.1.0", settings));
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    lab.write("broken", "");
    member.unhang_pods();
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "RolledBack ProgressDeadlineExceeded").await["message"],
        &["it is broken"],
    );
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn a_target_that_is_found_at_a_stop_is_not_held_by_a_check_for_after() {
    let member = Member::running(Backend::RealA, "one", "1.1.0").await;
    let settings = json!({"via": ["1.1.0"], "checks": [switch(json!({"when": ["after"]}))]});
    let lab = TestEnv::new(&[&member], rollout("1.2.0", settings));
    lab.write("broken", "");
    let daemon = lab.start_daemon(&[]).await;
    wait_until(async || member.versions().await, |versions| *versions == ["1.2.0"; 3]).await;
    daemon.wait_for_upgrade("one", "Upgrading Unhealthy").await;
    std::fs::remove_file(lab.path("broken")).unwrap();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(lab.attempts().await, ["1.1.0 1.2.0 succeeded"]);
}

#[tokio::test]
async fn a_workload_that_is_only_progressing_stops_no_eviction_and_fails_an_upgrade_only_if_that_never_ends() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.hang_pods_on("3");
    member.create("apis/apps/v1/deployments", pods_of("typha")).await;
    let check =
        json!({"workloads": {"namespace": member.namespace, "deployments": ["typha"], "when": ["during", "after"]}});
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [check], "progressDeadline": "8s"})));
    let daemon = lab.start_daemon(&[]).await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Upgrading Stabilizing").await["message"], &["typha"]);
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Failed ProgressDeadlineExceeded").await["message"],
        &["typha"],
    );
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
}
