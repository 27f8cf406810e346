//! The driver `systemUpgrade`, for k3s and RKE2.

use fleetup::sim::{kinds, remote::text, standins::nodes};
use serde_json::{Value, json};

use crate::{
    conformance::scenarios::prepare,
    support::{
        api_proxy::Intercept,
        assert_contains_all,
        member::{Backend, Member},
        targets::{Fixture, cluster::K3s},
        test_env::{phase_and_reason, upgrade},
        wait_until,
    },
};

async fn add_node(member: &Member, name: &str, version: &str, labels: Value) {
    let node = json!({"metadata": {"labels": labels}, "status": nodes::status(version)});
    member.remote(kinds::NODE).create(name, node).await.unwrap();
}

async fn nodes_with_a_job(member: &Member) -> Vec<String> {
    let jobs = member.remote(kinds::JOB).list().await.unwrap();
    jobs.iter().map(|job| text(&job["metadata"]["labels"]["upgrade.cattle.io/node"]).to_owned()).collect()
}

#[tokio::test]
async fn a_complete_plan_that_upgraded_no_node_is_not_a_success() {
    let (member, _proxy, env) = prepare::<K3s>(Backend::Simulated, K3s::FROM, json!({"progressDeadline": "2s"})).await;
    member.inject(|faults| faults.unsigned.extend([K3s::TO.into()]));
    assert_contains_all(
        &upgrade(&env.run_once(1).await, "one")["message"],
        &["is complete, but node server-1 reports"],
    );
    assert_eq!(member.remote(kinds::PLAN).list().await.unwrap(), [Value::Null; 0]);
}

#[tokio::test]
async fn a_failed_job_names_its_node_and_a_retry_continues_from_that_node() {
    let (member, _proxy, env) = prepare::<K3s>(Backend::Dedicated, K3s::FROM, json!({})).await;
    nodes::set_version(&member.remote(kinds::NODE), nodes::SERVER, K3s::TO).await.unwrap();
    K3s::make_faulty(&member);
    assert_contains_all(
        &upgrade(&env.run_once(1).await, "one")["message"],
        &["node agent-1 failed", "left cordoned: agent-1"],
    );
    member.inject(|faults| faults.crashing.clear());
    env.run_ok("retry cart --cluster one --allow-unhealthy").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
}

#[tokio::test]
async fn a_plan_that_misses_its_deadline_starts_no_other_node_and_is_deleted_when_its_job_ends() {
    let (member, _proxy, env) = prepare::<K3s>(Backend::Dedicated, K3s::FROM, json!({"progressDeadline": "2s"})).await;
    member.hang_pods_on(K3s::TO);
    let daemon = env.start_daemon(&[]).await;
    let plans = member.remote(kinds::PLAN);
    let jobs = async || member.remote(kinds::JOB).list().await.unwrap();
    let job = wait_until(jobs, |jobs| !jobs.is_empty()).await[0]["metadata"]["uid"].take();
    daemon.wait_for_upgrade("one", "Failed ProgressDeadlineExceeded").await;
    assert_contains_all(&plans.get("fleetup-server").await.unwrap()["spec"]["nodeSelector"], &["hostname", "server-1"]);
    assert_eq!(member.leases().await.len(), 1);
    member.unhang_pods();
    wait_until(async || plans.list().await.unwrap(), Vec::is_empty).await;
    daemon.wait_for_upgrade("one", "Failed").await;
    let uids: Vec<_> = jobs().await.into_iter().map(|mut job| job["metadata"]["uid"].take()).collect();
    assert_eq!(uids, [job], "stopping the Plan must not replace its Job");
}

#[tokio::test]
async fn another_distribution_and_a_conflicting_plan_are_refused() {
    let (member, proxy, env) = prepare::<K3s>(Backend::Simulated, "v1.33.4+rke2r1", json!({})).await;
    assert_contains_all(env.plan_blockers().await, &["Invalid", "not the distribution"]);
    env.patch_rollout(json!({"version": "v1.34.3+rke2r1"}));
    member
        .remote(kinds::PLAN)
        .create("theirs", json!({"spec": {"upgrade": {"image": "rancher/rke2-upgrade"}}}))
        .await
        .unwrap();
    assert_contains_all(&upgrade(&env.run_once(1).await, "one")["message"], &["Plan theirs"]);
    assert_eq!(proxy.writes(), [""; 0]);
}

#[tokio::test]
async fn etcd_servers_go_first_and_one_at_a_time_whatever_the_concurrency() {
    let (member, _proxy, env) = prepare::<K3s>(Backend::Dedicated, K3s::FROM, json!({})).await;
    for name in ["etcd-1", "etcd-2", "etcd-3"] {
        add_node(&member, name, K3s::FROM, json!({"node-role.kubernetes.io/etcd": "true"})).await;
    }
    member.hang_pods_on("etcd-2");
    env.patch_rollout(json!({"driver": {"systemUpgrade": {"concurrency": 3}}}));
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || daemon.status().await.to_string(), |status| status.contains("is upgrading etcd-2\"")).await;
    assert_eq!(wait_until(async || nodes_with_a_job(&member).await, |all| all.len() > 1).await, ["etcd-1", "etcd-2"]);
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(K3s::running(&member).await.unwrap(), K3s::TO);
}

#[tokio::test]
async fn windows_and_virtual_nodes_get_no_job_and_are_reported() {
    let (member, _proxy, env) = prepare::<K3s>(Backend::Dedicated, "v1.33.4+rke2r1", json!({})).await;
    env.patch_rollout(json!({"version": "v1.34.3+rke2r1"}));
    add_node(&member, "windows-1", "v1.33.4", json!({"kubernetes.io/os": "windows"})).await;
    add_node(&member, "virtual-1", "v1.20.4-vk-azure-aci", json!({"type": "virtual-kubelet"})).await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_eq!(nodes_with_a_job(&member).await, ["agent-1", "agent-2", "server-1"]);
    assert_contains_all(
        env.events("Warning").await.concat(),
        &["Windows nodes are left out", "windows-1", "virtual-1"],
    );
}

#[tokio::test]
async fn a_job_that_fails_on_a_new_minor_of_k3s_names_the_rule_about_build_dates() {
    let (member, _proxy, env) = prepare::<K3s>(Backend::Simulated, K3s::FROM, json!({})).await;
    K3s::make_faulty(&member);
    assert_contains_all(
        &upgrade(&env.run_once(1).await, "one")["message"],
        &["node server-1", "built in an earlier month"],
    );
}

#[tokio::test]
async fn a_job_that_fails_before_the_watch_shows_its_plan_is_kept() {
    let (member, proxy, env) = prepare::<K3s>(Backend::Simulated, K3s::FROM, json!({})).await;
    K3s::make_faulty(&member);
    let plan_created = proxy.intercept(("POST", "/plans"), Intercept::HoldRequest);
    let daemon = env.start_daemon(&[]).await;
    plan_created.await;
    let plans_watched = proxy.intercept(("GET", "/plans"), Intercept::HoldRequest);
    proxy.release_request();
    plans_watched.await;
    let failed = daemon.wait_for_upgrade("one", "Failed OperatorFailed").await;
    assert_contains_all(&failed["message"], &["the Job for node server-1 failed"]);
    let writes = proxy.writes();
    assert!(!writes.iter().any(|write| write.starts_with("DELETE") && write.contains("/jobs/")), "{writes:#?}");
}
