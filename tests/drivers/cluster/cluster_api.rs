//! Cluster API v1beta1, in a management cluster that is not the member.

use fleetup::sim::{
    remote::{now, run_operator},
    standins::{cluster_api::ClusterApi, nodes},
};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all, crds,
    member::{Backend, Member},
    targets::cluster::kubelet_version,
    test_env::{Daemon, TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

pub async fn managed(has_topology: bool) -> (Member, Member, ClusterApi) {
    let hub = Member::empty(Backend::KubeBlocks09AndCapiV1Beta1, "hub").await;
    let member = Member::empty(Backend::Simulated, "one").await;
    let operator = ClusterApi::new(&hub.client, &hub.namespace, crds::OLD_CLUSTER_API, &member.client);
    operator.install("v1.32.3", has_topology).await.unwrap();
    let running = operator.clone();
    member.spawn_operator(|faults| async move { run_operator(running.clone(), &running.watched(), faults).await });
    (hub, member, operator)
}

fn create_env(hub: &Member, member: &Member, version: &str) -> TestEnv {
    let driver =
        json!({"statefulSet": null, "clusterApi": {"management": "hub", "namespace": hub.namespace, "name": "main"}});
    TestEnv::new(&[hub, member], rollout(version, json!({"selector": "name=one", "driver": driver})))
}

#[tokio::test]
async fn a_multi_hop_upgrade_works_with_and_without_topology_using_only_the_printed_rbac() {
    for has_topology in [false, true] {
        let (hub, member, _) = managed(has_topology).await;
        let env = create_env(&hub, &member, "1.34.3");
        env.use_least_permissions(&hub).await;
        assert_contains_all(env.plan_blockers().await, &["skips a minor"]);
        env.patch_rollout(json!({"via": ["1.33.4"]}));
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
        assert_eq!(env.attempts().await, ["1.32.3 1.33.4 succeeded", "1.33.4 1.34.3 succeeded"]);
        assert_eq!(kubelet_version(&member).await.unwrap(), "v1.34.3");
    }
}

#[tokio::test]
async fn a_machine_image_that_pins_the_old_version_fails_the_upgrade_before_any_worker_moves() {
    let (hub, member, operator) = managed(false).await;
    member.inject(|faults| faults.unsigned.extend(["v1.33.4".into()]));
    let env = create_env(&hub, &member, "1.33.4");
    env.patch_rollout(json!({"progressDeadline": "3s"}));
    assert_contains_all(&upgrade(&env.run_once(1).await, "one")["message"], &["server-1 reports v1.32.3", "pinned"]);
    assert_eq!(operator.deployments.get(nodes::AGENTS[0]).await.unwrap()["metadata"]["generation"], 1);
}

#[tokio::test]
async fn a_stuck_drain_is_reported_with_its_node() {
    let (hub, member, _) = managed(true).await;
    member.hang_pods_on("v1.33.4");
    let reason = "Cannot evict pod as it would violate the pod's disruption budget";
    let deleting = json!({"type": "Deleting", "status": "True", "reason": "DrainingNode", "message": reason});
    let status = json!({"nodeRef": {"name": "agent-1"}, "v1beta2": {"conditions": [deleting]}});
    let machine = json!({"metadata": {"labels": {"cluster.x-k8s.io/cluster-name": "main"}}, "status": status});
    hub.remote(crds::OLD_CLUSTER_API[4]).create("old", machine).await.unwrap();
    let env = create_env(&hub, &member, "1.33.4");
    let daemon = env.start_daemon(&[]).await;
    let message = async || upgrade(&daemon.status().await, "one")["message"].to_string();
    assert_contains_all(
        wait_until(message, |message| message.contains("node agent-1 is being drained")).await,
        &[reason],
    );
    assert_eq!(daemon.metric("node_drain_stalled", &["agent-1"]).await, Some(1.0));
}

#[tokio::test]
async fn invalid_settings_are_reported_before_any_write() {
    let (hub, member, operator) = managed(true).await;
    let env = create_env(&hub, &member, "1.33.4");
    operator.clusters.patch("main", json!({"spec": {"paused": true}})).await.unwrap();
    assert_contains_all(env.plan_blockers().await, &["Cluster main is paused"]);
    let other = json!({"spec": {"topology": {"class": "stock", "version": "v1.32.3"}}});
    operator.clusters.create("other", other).await.unwrap();
    for (settings, expected) in [
        (json!({"name": "other"}), "the nodes belong to Cluster"),
        (json!({"name": "mian"}), "there are: main, other"),
        (json!({"management": "one"}), "one has no Cluster"),
        (json!({"management": "hbu"}), "the fleet has no cluster \"hbu\""),
    ] {
        env.patch_rollout(json!({"driver": {"clusterApi": settings}}));
        assert_contains_all(env.plan_blockers().await, &["Invalid", expected]);
    }
}

async fn wait_for_message(daemon: &Daemon<'_>, words: &str) {
    wait_until(
        async || upgrade(&daemon.status().await, "one"),
        |upgrade| upgrade["message"].to_string().contains(words),
    )
    .await;
}

fn version_of(child: Value) -> Value {
    child["spec"]["template"]["spec"]["version"].clone()
}

#[tokio::test]
async fn stale_replica_counts_do_not_start_the_next_machine_deployment() {
    let (hub, member, operator) = managed(false).await;
    // The stand-in controller shows each status for a quarter of this time.
    member.inject(|faults| faults.pod_start_ms = 2400);
    member.hang_pods_on(nodes::AGENTS[0]);
    let env = create_env(&hub, &member, "1.33.4");
    let daemon = env.start_daemon(&[]).await;
    wait_for_message(&daemon, "MachineDeployment agent-1 wants 1 machines: 2 exist").await;
    assert_eq!(version_of(operator.deployments.get(nodes::AGENTS[1]).await.unwrap()), "v1.32.3");
    member.inject(|faults| faults.pod_start_ms = 0);
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_machine_pool_is_done_only_once_its_kubelets_are() {
    let (hub, member, operator) = managed(false).await;
    for pool in ["pool-1", "pool-2"] {
        operator.add_pool(pool, "v1.32.3").await.unwrap();
    }
    member.hang_pods_on("pool-1");
    let env = create_env(&hub, &member, "1.33.4");
    let daemon = env.start_daemon(&["--probe-interval", "500ms"]).await;
    wait_for_message(&daemon, "in MachinePool pool-1, node pool-1 reports v1.32.3").await;
    assert_eq!(version_of(operator.pools.get("pool-2").await.unwrap()), "v1.32.3");
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(kubelet_version(&member).await.unwrap(), "v1.33.4");
}

#[tokio::test]
async fn a_paused_cluster_is_up_to_date_on_the_version_and_blocked_on_another() {
    let (hub, member, operator) = managed(true).await;
    operator.clusters.patch("main", json!({"spec": {"paused": true}})).await.unwrap();
    let env = create_env(&hub, &member, "1.32.3");
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "UpToDate");
    env.patch_rollout(json!({"version": "1.33.4"}));
    assert_eq!(env.plan_blockers().await, "Unhealthy: Cluster main is paused\n");
}

#[tokio::test]
async fn a_failure_that_only_a_machine_reports_is_quoted() {
    let (hub, member, _) = managed(true).await;
    member.inject(|faults| faults.crashing.extend(["v1.33.4".into()]));
    let failed = upgrade(&create_env(&hub, &member, "1.33.4").run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed OperatorFailed");
    assert_contains_all(&failed["message"], &["Machine server-1-", "no image for this version"]);
}

#[tokio::test]
async fn a_reconcile_that_keeps_failing_runs_into_the_deadline() {
    let (hub, member, operator) = managed(false).await;
    member.set_stalled(true);
    let env = create_env(&hub, &member, "1.33.4");
    env.patch_rollout(json!({"progressDeadline": "2s"}));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    let condition = json!({
        "type": "ScalingUp", "status": "True", "reason": "ScalingUp", "message": "the template does not exist",
        "observedGeneration": 2, "lastTransitionTime": now(),
    });
    operator.control_planes.patch_status(nodes::SERVER, json!({"v1beta2": {"conditions": [condition]}})).await.unwrap();
    let failed = daemon.wait_for_upgrade("one", "Failed ProgressDeadlineExceeded").await;
    assert_contains_all(&failed["message"], &["the template does not exist"]);
}
