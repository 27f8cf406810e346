//! Spare workers (`capacityReservation`) and forced drains.

use fleetup::sim::{
    kinds,
    remote::{JsonApi, name},
    workload,
};
use serde_json::{Value, json};

use super::{OpenShiftEnv, rollout_to};
use crate::support::{
    api_proxy::Intercept,
    assert_contains_all,
    control_plane::GUEST_TOKEN,
    test_env::{TestEnv, phase_and_reason, upgrade},
    wait_until,
};

impl OpenShiftEnv {
    /// Adds two MachineSets of workers and one of another role. None has a Hive label.
    async fn add_machine_sets(&self) {
        for (set, role) in [("a", "worker"), ("b", "worker"), ("gpu", "infra")] {
            let labels = json!({"machine.openshift.io/cluster-api-machineset": set, "machine.openshift.io/cluster-api-machine-role": role});
            let template = json!({"metadata": {"labels": labels}, "spec": {"providerSpec": {"value": {"zone": set}}}});
            let spec = json!({"replicas": 3, "selector": {"matchLabels": labels}, "template": template});
            self.cluster.machine_sets.create(set, json!({"spec": spec})).await.unwrap();
        }
    }

    async fn spares(&self) -> Vec<Value> {
        let all =
            [self.cluster.machine_sets.list().await.unwrap(), self.cluster.machines.list().await.unwrap()].concat();
        all.into_iter().filter(|object| name(object).ends_with("-spare")).collect()
    }

    async fn add_pod(&self, pod: &str, node: &str, metadata: Value) {
        let spec = json!({"nodeName": node, "terminationGracePeriodSeconds": 1, "containers": [{"name": "app", "image": "app:1"}]});
        self.member.remote(kinds::POD).create(pod, json!({"metadata": metadata, "spec": spec})).await.unwrap();
        wait_until(
            async || self.member.remote(kinds::POD).get(pod).await.unwrap(),
            |pod| pod["status"]["phase"] == "Running",
        )
        .await;
    }

    async fn add_strict_budget(&self, selector: Value) {
        self.member
            .remote(kinds::POD_DISRUPTION_BUDGET)
            .create("strict", json!({"spec": {"minAvailable": 100, "selector": selector}}))
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn every_worker_machine_set_gets_one_spare_across_a_crash_and_spares_are_removed_afterwards() {
    let mut openshift = OpenShiftEnv::on("4.19.1").await;
    assert_contains_all(
        openshift.plan_blockers("4.19.5", json!({"capacityReservation": true})).await,
        &["Invalid", "no MachineSet"],
    );
    openshift.add_machine_sets().await;
    openshift.member.hang_pods_on("4.19.5");
    let proxy = openshift.member.start_proxy().await;
    let env = TestEnv::new(&[&openshift.member], rollout_to("4.19.5", json!({"capacityReservation": true}), json!({})));
    let intercepted = proxy.intercept(("POST", "/machinesets"), Intercept::DropResponse);
    let daemon = env.start_daemon(&[]).await;
    intercepted.await;
    daemon.kill().await;
    let daemon = env.start_daemon(&[]).await;
    openshift.wait_for_condition("Progressing", true).await;
    let spares = openshift.spares().await;
    assert_eq!(spares.iter().map(name).collect::<Vec<_>>(), ["a-spare", "b-spare", "a-spare", "b-spare"]);
    let spec = &spares[1]["spec"];
    assert_eq!(
        (&spec["replicas"], &spec["template"]["spec"]["providerSpec"]["value"]["zone"]),
        (&json!(1), &json!("b"))
    );
    assert_eq!(spec["selector"]["matchLabels"]["machine.openshift.io/cluster-api-machineset"], "b-spare");
    openshift.member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(openshift.spares().await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_freeze_during_preparation_starts_no_upgrade_and_removes_the_spares() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.add_machine_sets().await;
    openshift.member.hang_pods_on("b-spare");
    openshift.write_rollout("4.19.5", json!({"capacityReservation": true}));
    let daemon = openshift.env.start_daemon(&[]).await;
    wait_until(
        async || upgrade(&daemon.status().await, "one"),
        |upgrade| upgrade["message"].to_string().contains("b-spare is not ready"),
    )
    .await;
    openshift.env.freeze();
    openshift.member.unhang_pods();
    daemon.wait_for_upgrade("one", "Pending Frozen").await;
    assert_eq!(
        (openshift.spares().await, &openshift.cluster_version().await["metadata"]["generation"]),
        (vec![], &json!(1))
    );
}

#[tokio::test]
async fn a_spare_that_never_turns_ready_fails_the_upgrade_before_the_request() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.add_machine_sets().await;
    openshift.member.hang_pods_on("b-spare");
    openshift.env.write_fleet(&[rollout_to(
        "4.19.5",
        json!({"capacityReservation": true}),
        json!({"progressDeadline": "3s"}),
    )]);
    assert_eq!(phase_and_reason(&upgrade(&openshift.env.run_once(1).await, "one")), "Failed ProgressDeadlineExceeded");
    assert_eq!(
        (openshift.spares().await, &openshift.cluster_version().await["metadata"]["generation"]),
        (vec![], &json!(1))
    );
}

#[tokio::test]
async fn a_stalled_drain_is_reported_and_left_alone_unless_forcing_is_asked_for() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.add_pod("db", "node-1", json!({"labels": {"app": "db"}})).await;
    openshift.add_strict_budget(json!({})).await;
    openshift.write_rollout(
        "4.19.5",
        json!({"drainStalledAfter": "1s", "forceDrainAfter": "1s", "forceDrainExcept": ["one-*"]}),
    );
    let daemon = openshift.env.start_daemon(&[]).await;
    wait_until(async || daemon.metric("node_drain_stalled", &["node=\"node-1\""]).await, |value| *value == Some(1.0))
        .await;
    wait_until(
        async || upgrade(&daemon.status().await, "one"),
        |upgrade| upgrade["message"].to_string().contains("stalled on node-1"),
    )
    .await;
    assert_eq!(openshift.env.events("Write").await, ["request 4.19.5"]);
    openshift.member.remote(kinds::POD_DISRUPTION_BUDGET).delete("strict").await.unwrap();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(daemon.metric("node_drain_stalled", &[]).await, None);
}

#[tokio::test]
async fn a_forced_drain_takes_only_blocking_pods_and_only_from_nodes_that_are_being_updated() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    let owner = |kind| json!([{"apiVersion": "apps/v1", "kind": kind, "name": "x", "uid": "1"}]);
    openshift.cluster.nodes.create("by-hand", json!({"spec": {"unschedulable": true}})).await.unwrap();
    for (pod, node, metadata) in [
        ("db", "node-1", json!({"labels": {"app": "db", "tier": "data"}})),
        ("stuck", "node-1", json!({"finalizers": ["example.test/forever"]})),
        ("agent", "node-1", json!({"labels": {"app": "db", "tier": "data"}, "ownerReferences": owner("DaemonSet")})),
        (
            "half-match",
            "node-1",
            json!({"labels": {"app": "db", "tier": "web"}, "ownerReferences": owner("ReplicaSet")}),
        ),
        ("elsewhere", "by-hand", json!({"labels": {"app": "db", "tier": "data"}})),
    ] {
        openshift.add_pod(pod, node, metadata).await;
    }
    openshift.add_strict_budget(json!({"matchLabels": {"app": "db"}, "matchExpressions": [{"key": "tier", "operator": "In", "values": ["data"]}]})).await;
    JsonApi::new(&openshift.member.client, kinds::POD_DISRUPTION_BUDGET, "default")
        .create("db", workload::disruption_budget("db", 0))
        .await
        .unwrap();
    openshift.write_rollout("4.19.5", json!({"forceDrainAfter": "1s"}));
    openshift.env.patch_rollout(
        json!({"waive": [{"finding": "nodeHealth", "only": ["by-hand"], "reason": "it is being mended"}]}),
    );
    openshift.env.run_once(0).await;
    let left = openshift.member.remote(kinds::POD).list().await.unwrap();
    assert_eq!(left.iter().map(name).collect::<Vec<_>>(), ["agent", "elsewhere", "half-match"]);
    assert_contains_all(
        openshift.env.events("Write").await.join("\n"),
        &["/db, which blocks the drain of node-1: PodDisruptionBudget strict", "finalizers of pod"],
    );
}

#[tokio::test]
async fn the_shipped_openshift_role_has_all_needed_permissions() {
    let mut openshift = OpenShiftEnv::on("4.18.30").await;
    openshift.add_machine_sets().await;
    openshift.cluster.managed.patch("admin-gates", json!({"data": {"ack-4.18-apis": "Some APIs go."}})).await.unwrap();
    openshift.member.user = json!({"token": GUEST_TOKEN});
    let settings = json!({"channel": "eus-4.20", "controlPlaneOnly": true, "acks": ["ack-4.18-apis"], "capacityReservation": true, "forceDrainAfter": "1h"});
    let env = TestEnv::new(&[&openshift.member], rollout_to("4.20.2", settings, json!({"via": ["4.19.5"]})));
    assert_contains_all(
        &upgrade(&env.run_json(&["plan"], 1).await, "one")["message"],
        &["patch, watch clusterversions.config.openshift.io;"],
    );
    openshift
        .member
        .grant_to_guest(serde_saphyr::from_str(include_str!("../../../../config/openshift-role.yaml")).unwrap())
        .await;
    wait_until(async || env.run(&["plan"]).await.code, |code| *code == 0).await;
    env.run_once(0).await;
}
