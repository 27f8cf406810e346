//! Spare workers and forced drains.

use fleetup::sim::{
    kinds,
    remote::{JsonApi, name},
    workload,
};
use serde_json::{Value, json};

use super::{Site, to};
use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, upgrade},
    plane::GUEST_TOKEN,
    tap::Intercept,
    wait_until,
};

impl Site {
    /// Two sets of workers and one of another role, none with a label of Hive's.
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

    async fn protect(&self, selector: Value) {
        self.member
            .remote(kinds::POD_DISRUPTION_BUDGET)
            .create("strict", json!({"spec": {"minAvailable": 100, "selector": selector}}))
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn every_set_of_workers_gets_its_spare_even_across_a_crash_and_all_go_afterwards() {
    let mut site = Site::on("4.19.1").await;
    assert_contains_all(
        site.verdict("4.19.5", json!({"capacityReservation": true})).await,
        &["Invalid", "no MachineSet"],
    );
    site.add_machine_sets().await;
    site.member.hang_pods_on("4.19.5");
    let tap = site.member.start_proxy().await;
    let lab = TestEnv::new(&[&site.member], to("4.19.5", json!({"capacityReservation": true}), json!({})));
    let sprung = tap.intercept(("POST", "/machinesets"), Intercept::DropResponse);
    let daemon = lab.start_daemon(&[]).await;
    sprung.await;
    daemon.kill().await;
    let daemon = lab.start_daemon(&[]).await;
    site.shows("Progressing", true).await;
    let spares = site.spares().await;
    assert_eq!(spares.iter().map(name).collect::<Vec<_>>(), ["a-spare", "b-spare", "a-spare", "b-spare"]);
    let spec = &spares[1]["spec"];
    assert_eq!(
        (&spec["replicas"], &spec["template"]["spec"]["providerSpec"]["value"]["zone"]),
        (&json!(1), &json!("b"))
    );
    assert_eq!(spec["selector"]["matchLabels"]["machine.openshift.io/cluster-api-machineset"], "b-spare");
    site.member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(site.spares().await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_window_that_closes_during_preparations_starts_nothing_and_they_are_put_back() {
    let site = Site::on("4.19.1").await;
    site.add_machine_sets().await;
    site.member.hang_pods_on("b-spare");
    site.ask("4.19.5", json!({"capacityReservation": true}));
    let daemon = site.lab.start_daemon(&[]).await;
    wait_until(
        async || upgrade(&daemon.status().await, "one"),
        |it| it["message"].to_string().contains("b-spare is not ready"),
    )
    .await;
    site.lab.freeze();
    site.member.unhang_pods();
    daemon.wait_for_upgrade("one", "Pending Frozen").await;
    assert_eq!((site.spares().await, &site.version().await["metadata"]["generation"]), (vec![], &json!(1)));
}

#[tokio::test]
async fn a_spare_that_never_comes_fails_the_upgrade_before_it_starts() {
    let site = Site::on("4.19.1").await;
    site.add_machine_sets().await;
    site.member.hang_pods_on("b-spare");
    site.lab.write_fleet(&[to("4.19.5", json!({"capacityReservation": true}), json!({"progressDeadline": "3s"}))]);
    assert_eq!(phase_and_reason(&upgrade(&site.lab.run_once(1).await, "one")), "Failed ProgressDeadlineExceeded");
    assert_eq!((site.spares().await, &site.version().await["metadata"]["generation"]), (vec![], &json!(1)));
}

#[tokio::test]
async fn a_stalled_drain_is_reported_and_left_alone_unless_forcing_is_asked_for() {
    let site = Site::on("4.19.1").await;
    site.add_pod("db", "node-1", json!({"labels": {"app": "db"}})).await;
    site.protect(json!({})).await;
    site.ask("4.19.5", json!({"drainStalledAfter": "1s", "forceDrainAfter": "1s", "forceDrainExcept": ["one-*"]}));
    let daemon = site.lab.start_daemon(&[]).await;
    wait_until(async || daemon.metric("node_drain_stalled", &["node=\"node-1\""]).await, |value| *value == Some(1.0))
        .await;
    wait_until(
        async || upgrade(&daemon.status().await, "one"),
        |it| it["message"].to_string().contains("stalled on node-1"),
    )
    .await;
    assert_eq!(site.lab.events("Write").await, ["request 4.19.5"]);
    site.member.remote(kinds::POD_DISRUPTION_BUDGET).delete("strict").await.unwrap();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(daemon.metric("node_drain_stalled", &[]).await, None);
}

#[tokio::test]
async fn a_forced_drain_takes_only_blocking_pods_and_only_from_nodes_that_are_being_updated() {
    let site = Site::on("4.19.1").await;
    let owner = |kind| json!([{"apiVersion": "apps/v1", "kind": kind, "name": "x", "uid": "1"}]);
    site.cluster.nodes.create("by-hand", json!({"spec": {"unschedulable": true}})).await.unwrap();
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
        site.add_pod(pod, node, metadata).await;
    }
    site.protect(json!({"matchLabels": {"app": "db"}, "matchExpressions": [{"key": "tier", "operator": "In", "values": ["data"]}]})).await;
    JsonApi::new(&site.member.client, kinds::POD_DISRUPTION_BUDGET, "default")
        .create("db", workload::disruption_budget("db", 0))
        .await
        .unwrap();
    site.ask("4.19.5", json!({"forceDrainAfter": "1s"}));
    site.lab.patch_rollout(
        json!({"waive": [{"finding": "nodeHealth", "only": ["by-hand"], "reason": "it is being mended"}]}),
    );
    site.lab.run_once(0).await;
    let left = site.member.remote(kinds::POD).list().await.unwrap();
    assert_eq!(left.iter().map(name).collect::<Vec<_>>(), ["agent", "elsewhere", "half-match"]);
    assert_contains_all(
        site.lab.events("Write").await.join("\n"),
        &["/db, which blocks the drain of node-1: PodDisruptionBudget strict", "finalizers of pod"],
    );
}

#[tokio::test]
async fn the_shipped_role_is_enough() {
    let mut site = Site::on("4.18.30").await;
    site.add_machine_sets().await;
    site.cluster.managed.patch("admin-gates", json!({"data": {"ack-4.18-apis": "Some APIs go."}})).await.unwrap();
    site.member.user = json!({"token": GUEST_TOKEN});
    let settings = json!({"channel": "eus-4.20", "controlPlaneOnly": true, "acks": ["ack-4.18-apis"], "capacityReservation": true, "forceDrainAfter": "1h"});
    let lab = TestEnv::new(&[&site.member], to("4.20.2", settings, json!({"via": ["4.19.5"]})));
    assert_contains_all(
        &upgrade(&lab.run_json(&["plan"], 1).await, "one")["message"],
        &["patch, watch clusterversions.config.openshift.io;"],
    );
    site.member.grant_to_guest(serde_saphyr::from_str(include_str!("../../config/openshift-role.yaml")).unwrap()).await;
    wait_until(async || lab.run(&["plan"]).await.code, |code| *code == 0).await;
    lab.run_once(0).await;
}
