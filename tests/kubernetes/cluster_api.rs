//! Cluster API v1beta1, in a management cluster that is not the member.

use fleetup::sim::{
    remote::{now, run_operator},
    standins::{cluster_api::ClusterApi, nodes},
};
use serde_json::{Value, json};

use crate::{
    conformance::kubernetes::kubelets,
    support::{
        assert_contains_all, crds,
        lab::{Daemon, TestEnv, phase_and_reason, rollout, upgrade},
        member::{Backend, Member},
        wait_until,
    },
};

pub async fn managed(has_topology: bool) -> (Member, Member, ClusterApi) {
    let (hub, member) =
        (Member::empty(Backend::OlderCrds, "hub").await, Member::empty(Backend::Simulated, "one").await);
    let operator = ClusterApi::new(&hub.client, &hub.namespace, crds::OLD_CLUSTER_API, &member.client);
    operator.install("v1.32.3", has_topology).await.unwrap();
    let running = operator.clone();
    member.spawn_operator(|faults| async move { run_operator(running.clone(), &running.watched(), faults).await });
    (hub, member, operator)
}

fn lab(hub: &Member, member: &Member, version: &str) -> TestEnv {
    let driver =
        json!({"statefulSet": null, "clusterApi": {"management": "hub", "namespace": hub.namespace, "name": "main"}});
    TestEnv::new(&[hub, member], rollout(version, json!({"selector": "name=one", "driver": driver})))
}

#[tokio::test]
async fn a_ladder_is_climbed_either_way_with_only_what_rbac_prints_for_the_hub() {
    for has_topology in [false, true] {
        let (hub, member, _) = managed(has_topology).await;
        let lab = lab(&hub, &member, "1.34.3");
        lab.use_least_permissions(&hub).await;
        assert_contains_all(lab.plan_blockers().await, &["leaves out a minor"]);
        lab.patch_rollout(json!({"via": ["1.33.4"]}));
        assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
        assert_eq!(lab.attempts().await, ["1.32.3 1.33.4 succeeded", "1.33.4 1.34.3 succeeded"]);
        assert_eq!(kubelets(&member).await.unwrap(), "v1.34.3");
    }
}

#[tokio::test]
async fn a_pinned_image_is_no_success_and_moves_no_worker() {
    let (hub, member, operator) = managed(false).await;
    member.inject(|faults| faults.unsigned.extend(["v1.33.4".into()]));
    let lab = lab(&hub, &member, "1.33.4");
    lab.patch_rollout(json!({"progressDeadline": "3s"}));
    assert_contains_all(&upgrade(&lab.run_once(1).await, "one")["message"], &["server-1 reports v1.32.3", "pinned"]);
    assert_eq!(operator.deployments.get(nodes::AGENTS[0]).await.unwrap()["metadata"]["generation"], 1);
}

#[tokio::test]
async fn a_stuck_drain_is_named() {
    let (hub, member, _) = managed(true).await;
    member.hang_pods_on("v1.33.4");
    let why = "Cannot evict pod as it would violate the pod's disruption budget";
    let deleting = json!({"type": "Deleting", "status": "True", "reason": "DrainingNode", "message": why});
    let status = json!({"nodeRef": {"name": "agent-1"}, "v1beta2": {"conditions": [deleting]}});
    let machine = json!({"metadata": {"labels": {"cluster.x-k8s.io/cluster-name": "main"}}, "status": status});
    hub.remote(crds::OLD_CLUSTER_API[4]).create("old", machine).await.unwrap();
    let lab = lab(&hub, &member, "1.33.4");
    let daemon = lab.start_daemon(&[]).await;
    let message = async || upgrade(&daemon.status().await, "one")["message"].to_string();
    assert_contains_all(wait_until(message, |it| it.contains("node agent-1 is being drained")).await, &[why]);
    assert_eq!(daemon.metric("node_drain_stalled", &["agent-1"]).await, Some(1.0));
}

#[tokio::test]
async fn mistakes_are_named_before_any_write() {
    let (hub, member, operator) = managed(true).await;
    let lab = lab(&hub, &member, "1.33.4");
    operator.clusters.patch("main", json!({"spec": {"paused": true}})).await.unwrap();
    assert_contains_all(lab.plan_blockers().await, &["Cluster main is paused"]);
    let other = json!({"spec": {"topology": {"class": "stock", "version": "v1.32.3"}}});
    operator.clusters.create("other", other).await.unwrap();
    for (settings, expected) in [
        (json!({"name": "other"}), "its nodes belong to Cluster"),
        (json!({"name": "mian"}), "there are: main, other"),
        (json!({"management": "one"}), "one has no Cluster"),
        (json!({"management": "hbu"}), "the fleet has no cluster \"hbu\""),
    ] {
        lab.patch_rollout(json!({"driver": {"clusterApi": settings}}));
        assert_contains_all(lab.plan_blockers().await, &["Invalid", expected]);
    }
}

async fn says(daemon: &Daemon<'_>, words: &str) {
    wait_until(async || upgrade(&daemon.status().await, "one"), |it| it["message"].to_string().contains(words)).await;
}

fn version_of(child: Value) -> Value {
    child["spec"]["template"]["spec"]["version"].clone()
}

#[tokio::test]
async fn old_counts_under_a_new_generation_do_not_start_the_next_machine_deployment() {
    let (hub, member, operator) = managed(false).await;
    // The stand-in shows each status for a quarter of this.
    member.inject(|faults| faults.pod_start_ms = 2400);
    member.hang_pods_on(nodes::AGENTS[0]);
    let lab = lab(&hub, &member, "1.33.4");
    let daemon = lab.start_daemon(&[]).await;
    says(&daemon, "MachineDeployment agent-1 wants 1 machines: 2 exist").await;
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
    let lab = lab(&hub, &member, "1.33.4");
    let daemon = lab.start_daemon(&["--probe-interval", "500ms"]).await;
    says(&daemon, "in MachinePool pool-1, node pool-1 reports v1.32.3").await;
    assert_eq!(version_of(operator.pools.get("pool-2").await.unwrap()), "v1.32.3");
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(kubelets(&member).await.unwrap(), "v1.33.4");
}

#[tokio::test]
async fn a_paused_cluster_on_the_version_is_up_to_date_and_another_names_its_pause() {
    let (hub, member, operator) = managed(true).await;
    operator.clusters.patch("main", json!({"spec": {"paused": true}})).await.unwrap();
    let lab = lab(&hub, &member, "1.32.3");
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "UpToDate");
    lab.patch_rollout(json!({"version": "1.33.4"}));
    assert_eq!(lab.plan_blockers().await, "Unhealthy: Cluster main is paused\n");
}

#[tokio::test]
async fn a_failure_that_only_the_machine_tells_of_is_quoted() {
    let (hub, member, _) = managed(true).await;
    member.inject(|faults| faults.crashing.extend(["v1.33.4".into()]));
    let failed = upgrade(&lab(&hub, &member, "1.33.4").run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed OperatorFailed");
    assert_contains_all(&failed["message"], &["Machine server-1-", "no image for this version"]);
}

#[tokio::test]
async fn a_reconcile_that_keeps_failing_runs_into_the_deadline() {
    let (hub, member, operator) = managed(false).await;
    member.set_stalled(true);
    let lab = lab(&hub, &member, "1.33.4");
    lab.patch_rollout(json!({"progressDeadline": "2s"}));
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    let condition = json!({
        "type": "ScalingUp", "status": "True", "reason": "ScalingUp", "message": "the template does not exist",
        "observedGeneration": 2, "lastTransitionTime": now(),
    });
    operator.control_planes.patch_status(nodes::SERVER, json!({"v1beta2": {"conditions": [condition]}})).await.unwrap();
    let failed = daemon.wait_for_upgrade("one", "Failed ProgressDeadlineExceeded").await;
    assert_contains_all(&failed["message"], &["the template does not exist"]);
}
