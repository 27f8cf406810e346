//! The check `workloads`, on real Deployments, DaemonSets and StatefulSets.

use fleetup::sim::workload;
use serde_json::{Value, json};

use crate::support::{
    assert_mentions,
    lab::{Daemon, Lab, rollout, standing, upgrade},
    member::{Backend, Member},
    until,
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
    until(condition, |condition| condition["status"] == "True").await
}

#[tokio::test]
async fn a_component_gates_the_start_and_shows_its_conditions() {
    let member = Member::running(Backend::A, "one", "1.0.0").await;
    member.hang("3");
    member.create("apis/apps/v1/deployments", pods_of("typha")).await;
    member.create("apis/apps/v1/daemonsets", pods_of("node")).await;
    let check = json!({"workloads": {"name": "net", "namespace": member.namespace, "daemonSets": ["node"], "selector": "part=net"}});
    let lab = Lab::new(&[&member], rollout("1.1.0", json!({"checks": [check]})));
    let daemon = lab.start(&["--probe-interval", "200ms"]).await;
    assert_mentions(&holds(&daemon, "Progressing").await["message"], &["Deployment", "typha"]);

    member.inject(|faults| faults.crashing.extend(["3".into()]));
    assert_mentions(&holds(&daemon, "Degraded").await["message"], &["typha", "CrashLoopBackOff"]);
    assert_eq!(daemon.metric("health_condition", &["component=\"net\"", "Degraded"]).await, Some(1.0));
    assert_mentions(lab.run(&["why", "one"]).await.stdout, &["Component net", "Degraded", "Unhealthy: check net"]);
    member.assert_untouched().await;

    member.inject(|faults| (faults.crashing, faults.hanging) = Default::default());
    let available = holds(&daemon, "Available").await;
    daemon.sees("one", "Upgraded").await;
    daemon.kill().await;
    assert_eq!(lab.once(0).await["clusters"][0]["components"][0]["conditions"][0], available);
}

#[tokio::test]
async fn a_check_that_goes_bad_keeps_an_upgrade_from_succeeding_and_the_failure_degrades_it() {
    let member = Member::running(Backend::B, "one", "1.0.0").await;
    member.deploy(workload::stateful_set("db", "shop/db:1", 1)).await;
    member.break_pod("db-0").await;
    let check =
        json!({"workloads": {"name": "db", "namespace": member.namespace, "statefulSets": ["db"], "when": ["after"]}});
    let lab = Lab::new(
        &[&member],
        rollout("1.1.0", json!({"checks": [check], "progressDeadline": "4s", "rollback": "auto"})),
    );
    let failed = upgrade(&lab.once(1).await, "one");
    assert_eq!(standing(&failed), "RolledBack ProgressDeadlineExceeded");
    assert_mentions(&failed["message"], &["check db", "db-0"]);
    assert_eq!(member.versions().await, ["1.0.0"; 3]);

    member.inject(|faults| faults.broken_pods.clear());
    let daemon = lab.start(&["--probe-interval", "200ms"]).await;
    until(async || holds(&daemon, "Degraded").await, |condition| condition["reason"] == "UpgradeFailed").await;
}

#[tokio::test]
async fn a_stale_workload_holds_an_upgrade_and_rolls_nothing_back() {
    let member = Member::running(Backend::Bare, "one", "1.0.0").await;
    let mut typha = pods_of("typha");
    // The stand-in controller leaves this one alone, so it never gets a status.
    typha["metadata"]["labels"] = json!({"simulated/stalled": "true"});
    member.create("apis/apps/v1/deployments", typha).await;
    let check = json!({"workloads": {"namespace": member.namespace, "deployments": ["typha"], "when": ["after"]}});
    let settings = json!({"checks": [check], "rollback": "auto", "progressDeadline": "4s", "deferAfter": "6s"});
    let held = upgrade(&Lab::new(&[&member], rollout("1.1.0", settings)).once(3).await, "one");
    assert_eq!(standing(&held), "Upgrading StaleStatus");
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
}
