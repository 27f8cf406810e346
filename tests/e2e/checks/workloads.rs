//! When checks apply, and the check `workloads` on real Deployments, DaemonSets and StatefulSets.

use fleetup::sim::workload;
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{Daemon, TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

fn network_workload(name: &str) -> Value {
    let Value::Object(mut spec) = workload::stateful_set(name, &format!("net/{name}:3"), 1)["spec"].take() else {
        unreachable!()
    };
    spec.retain(|key, _| key == "selector" || key == "template");
    json!({"metadata": {"name": name, "labels": {"part": "net"}}, "spec": spec})
}

/// Waits until this condition of the only component is true, and returns the condition.
async fn wait_for_condition(daemon: &Daemon<'_>, kind: &str) -> Value {
    let condition = async || {
        let conditions = &daemon.status().await["clusters"][0]["components"][0]["conditions"];
        conditions
            .as_array()
            .into_iter()
            .flatten()
            .find(|condition| condition["type"] == kind)
            .cloned()
            .unwrap_or_default()
    };
    wait_until(condition, |condition| condition["status"] == "True").await
}

#[tokio::test]
async fn an_unhealthy_component_blocks_the_start_and_shows_its_conditions() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.hang_pods_on("3");
    member.create("apis/apps/v1/deployments", network_workload("typha")).await;
    member.create("apis/apps/v1/daemonsets", network_workload("node")).await;
    let check = json!({"workloads": {"name": "net", "namespace": member.namespace, "daemonSets": ["node"], "selector": "part=net"}});
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [check]})));
    let daemon = env.start_daemon(&["--probe-interval", "200ms"]).await;
    assert_contains_all(&wait_for_condition(&daemon, "Progressing").await["message"], &["Deployment", "typha"]);

    member.inject(|faults| faults.crashing.extend(["3".into()]));
    assert_contains_all(&wait_for_condition(&daemon, "Degraded").await["message"], &["typha", "CrashLoopBackOff"]);
    assert_eq!(daemon.metric("health_condition", &["component=\"net\"", "Degraded"]).await, Some(1.0));
    assert_contains_all(env.run(&["why", "one"]).await.stdout, &["Component net", "Degraded", "Unhealthy: check net"]);
    member.assert_untouched().await;

    member.inject(|faults| {
        faults.crashing.clear();
        faults.hanging.clear();
    });
    let available = wait_for_condition(&daemon, "Available").await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    daemon.kill().await;
    assert_eq!(env.run_once(0).await["clusters"][0]["components"][0]["conditions"][0], available);
}

#[tokio::test]
async fn a_failing_after_check_fails_the_upgrade_and_marks_the_component_degraded() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.deploy(workload::stateful_set("db", "shop/db:1", 1)).await;
    member.break_pod("db-0").await;
    let check =
        json!({"workloads": {"name": "db", "namespace": member.namespace, "statefulSets": ["db"], "when": ["after"]}});
    let env = TestEnv::new(
        &[&member],
        rollout("1.1.0", json!({"checks": [check], "progressDeadline": "4s", "rollback": "auto"})),
    );
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "RolledBack ProgressDeadlineExceeded");
    assert_contains_all(&failed["message"], &["check db", "db-0"]);
    assert_eq!(member.versions().await, ["1.0.0"; 3]);

    member.inject(|faults| faults.broken_pods.clear());
    let daemon = env.start_daemon(&["--probe-interval", "200ms"]).await;
    wait_until(
        async || wait_for_condition(&daemon, "Degraded").await,
        |condition| condition["reason"] == "UpgradeFailed",
    )
    .await;
}

#[tokio::test]
async fn a_checked_workload_with_stale_status_delays_an_upgrade_without_a_rollback() {
    let member = Member::running(Backend::StandIn, "one", "1.0.0").await;
    let mut typha = network_workload("typha");
    // The stand-in controller ignores a Deployment with this label, so the Deployment never gets a status.
    typha["metadata"]["labels"] = json!({"simulated/stalled": "true"});
    member.create("apis/apps/v1/deployments", typha).await;
    let check = json!({"workloads": {"namespace": member.namespace, "deployments": ["typha"], "when": ["after"]}});
    let settings = json!({"checks": [check], "rollback": "auto", "progressDeadline": "4s", "deferAfter": "6s"});
    let held = upgrade(&TestEnv::new(&[&member], rollout("1.1.0", settings)).run_once(3).await, "one");
    assert_eq!(phase_and_reason(&held), "Upgrading StaleStatus");
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
}

/// A check that fails while the file `broken` exists, and counts its runs in the file `runs`.
fn switched_check(extra: Value) -> Value {
    let mut check = json!({"command": {"run": ["sh", "-c", "echo >> runs; ! test -e broken || ! echo it is broken"]}});
    json_patch::merge(&mut check["command"], &extra);
    check
}

#[tokio::test]
async fn a_check_that_fails_after_one_pod_stops_the_evictions_until_it_passes() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [switched_check(json!({}))]})));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    env.write("broken", "");
    member.unhang_pods();
    assert_contains_all(&daemon.wait_for_upgrade("one", "Upgrading Unhealthy").await["message"], &["it is broken"]);
    let runs = env.read("runs").len();
    wait_until(async || env.read("runs").len(), |now| *now >= runs + 2).await;
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);

    std::fs::remove_file(env.path("broken")).unwrap();
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_check_that_keeps_failing_fails_the_upgrade_and_does_not_block_the_rollback() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let settings =
        json!({"checks": [switched_check(json!({"when": ["during"]}))], "progressDeadline": "8s", "rollback": "auto"});
    let env = TestEnv::new(&[&member], rollout("1.1.0", settings));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    env.write("broken", "");
    member.unhang_pods();
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "RolledBack ProgressDeadlineExceeded").await["message"],
        &["it is broken"],
    );
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn an_after_check_does_not_block_a_target_that_already_runs_an_intermediate_hop() {
    let member = Member::running(Backend::RealA, "one", "1.1.0").await;
    let settings = json!({"via": ["1.1.0"], "checks": [switched_check(json!({"when": ["after"]}))]});
    let env = TestEnv::new(&[&member], rollout("1.2.0", settings));
    env.write("broken", "");
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || member.versions().await, |versions| *versions == ["1.2.0"; 3]).await;
    daemon.wait_for_upgrade("one", "Upgrading Unhealthy").await;
    std::fs::remove_file(env.path("broken")).unwrap();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(env.attempts().await, ["1.1.0 1.2.0 succeeded"]);
}

#[tokio::test]
async fn a_progressing_checked_workload_allows_evictions_and_fails_the_upgrade_only_at_the_deadline() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.hang_pods_on("3");
    member.create("apis/apps/v1/deployments", network_workload("typha")).await;
    let check =
        json!({"workloads": {"namespace": member.namespace, "deployments": ["typha"], "when": ["during", "after"]}});
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [check], "progressDeadline": "8s"})));
    let daemon = env.start_daemon(&[]).await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Upgrading Stabilizing").await["message"], &["typha"]);
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Failed ProgressDeadlineExceeded").await["message"],
        &["typha"],
    );
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
}
