//! After a failure with no rollback, fleetup holds the workload so that its old pods stay. The real controllers run
//! here.

use fleetup::sim::workload;
use kube::{ResourceExt, api::ListParams};
use serde_json::{Value, json};

use crate::{
    conformance::scenarios::prepare,
    support::{
        api_proxy::Intercept,
        assert_contains_all,
        member::{Backend, Member, STATEFUL_SET_PATH},
        pod_log::tag,
        targets::rolling::{DaemonSet, Deployment},
        test_env::{TestEnv, phase_and_reason, rollout, upgrade},
        wait_until,
    },
};

const DEPLOYMENT: &str = "apis/apps/v1/deployments/cart";
const DAEMON_SET: &str = "apis/apps/v1/daemonsets/cart";

async fn count_pods_on(member: &Member, version: &str) -> usize {
    member.versions().await.iter().filter(|found| *found == version).count()
}

/// Upgrades to 1.1.0, which crashes, and returns the failed upgrade's `held` message.
async fn fail_upgrade(member: &Member, env: &TestEnv) -> Value {
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let mut failed = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed PodFaulty");
    failed["held"].take()
}

/// Deletes a pod that is on 1.0.0, and returns the version of its replacement.
async fn replace_an_old_pod(member: &Member) -> String {
    let list = async || member.pods().list(&ListParams::default()).await.unwrap().items;
    let before = list().await;
    let good = before.iter().find(|pod| tag(pod) == "1.0.0").unwrap();
    member.pods().delete(&good.name_any(), &Default::default()).await.unwrap();
    let replacement =
        async || list().await.iter().find(|pod| before.iter().all(|old_pod| old_pod.uid() != pod.uid())).map(tag);
    wait_until(replacement, Option::is_some).await.unwrap()
}

/// Ends the hold in one of the [`RECOVERIES`]. Asserts that all pods reach the resulting version, and that the user's
/// update settings are restored.
async fn recover(member: &Member, env: &TestEnv, recovery: &str, path: &str, before: &Value) {
    let version = match recovery {
        "retry" => "1.1.0",
        "fix" => "1.1.1",
        _ => "1.0.0",
    };
    match recovery {
        "retry" => member.inject(|faults| faults.crashing.clear()),
        "rollback" => {
            env.run_ok("rollback cart --cluster one").await;
        }
        _ => env.patch_rollout(json!({"version": version})),
    }
    let daemon = env.start_daemon(&[]).await;
    // A later version starts on the broken target by itself.
    if recovery == "retry" {
        env.run_ok_when_idle("retry cart --cluster one --allow-unhealthy").await;
    }
    let end = match recovery {
        "rollback" => "RolledBack",
        "revert" => "UpToDate",
        _ => "Upgraded",
    };
    assert_eq!(daemon.wait_for_upgrade("one", end).await["held"], Value::Null, "{recovery}");
    wait_until(async || member.versions().await, |versions| versions.iter().all(|found| found == version)).await;
    let after = member.get(path).await;
    for key in ["updateStrategy", "strategy", "paused"] {
        assert_eq!(after["spec"][key], before["spec"][key], "{recovery}");
    }
    assert_eq!(after["metadata"]["annotations"]["fleetup.io/upgrade"], Value::Null, "{recovery}");
}

const RECOVERIES: [&str; 4] = ["retry", "rollback", "revert", "fix"];

#[tokio::test]
async fn a_failed_deployment_keeps_its_old_pods_although_its_new_pods_are_ready_between_crashes() {
    let (member, _proxy, env) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({"faultyFor": "2s"})).await;
    member.patch(DEPLOYMENT, json!({"spec": {"replicas": 8}})).await;
    wait_until(async || member.get(DEPLOYMENT).await, |deployment| deployment["status"]["availableReplicas"] == 8)
        .await;
    assert_contains_all(fail_upgrade(&member, &env).await, &["paused", "may still scale"]);
    member.inject(|faults| {
        faults.crashing.clear();
        faults.crash_every_ms.insert("1.1.0".into(), 500);
    });
    let most_restarts = async || {
        let pods = member.pods().list(&ListParams::default()).await.unwrap();
        pods.iter().filter_map(|pod| json!(pod.status)["containerStatuses"][0]["restartCount"].as_u64()).max()
    };
    wait_until(most_restarts, |count| *count >= Some(6)).await;
    assert_eq!(count_pods_on(&member, "1.0.0").await, 6);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed PodFaulty");
}

#[tokio::test]
async fn each_kind_of_recovery_unpauses_a_failed_deployment() {
    for recovery in RECOVERIES {
        let (member, _proxy, env) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
        let before = member.get(DEPLOYMENT).await;
        fail_upgrade(&member, &env).await;
        assert_eq!(replace_an_old_pod(&member).await, "1.0.0");
        recover(&member, &env, recovery, DEPLOYMENT, &before).await;
    }
}

#[tokio::test]
async fn a_failed_daemon_set_keeps_its_old_template_until_it_recovers() {
    for recovery in RECOVERIES {
        let (member, _proxy, env) = prepare::<DaemonSet>(Backend::RealB, "1.0.0", json!({})).await;
        member
            .patch(DAEMON_SET, json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": "20%"}}}}))
            .await;
        let before = member.get(DAEMON_SET).await;
        assert_contains_all(fail_upgrade(&member, &env).await, &["OnDelete", "comes back on shop/cart:1.0.0"]);
        assert_eq!(replace_an_old_pod(&member).await, "1.0.0");
        recover(&member, &env, recovery, DAEMON_SET, &before).await;
    }
}

#[tokio::test]
async fn after_a_failed_fix_replaced_pods_still_get_the_last_good_version() {
    let (member, _proxy, env) = prepare::<DaemonSet>(Backend::RealB, "1.0.0", json!({})).await;
    fail_upgrade(&member, &env).await;
    member.inject(|faults| faults.crashing.extend(["1.1.1".into()]));
    env.patch_rollout(json!({"version": "1.1.1"}));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Failed PodFaulty").await;
    assert_eq!(replace_an_old_pod(&member).await, "1.0.0");
}

#[tokio::test]
async fn a_good_pod_of_a_failed_stateful_set_comes_back_on_its_old_image() {
    for recovery in RECOVERIES {
        let member = Member::running(Backend::RealA, "one", "1.0.0").await;
        let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
        let before = member.get(STATEFUL_SET_PATH).await;
        assert_contains_all(fail_upgrade(&member, &env).await, &["partition"]);
        assert_eq!(replace_an_old_pod(&member).await, "1.0.0");
        recover(&member, &env, recovery, STATEFUL_SET_PATH, &before).await;
    }
}

#[tokio::test]
async fn a_stateful_set_whose_current_revision_is_out_of_date_gets_its_old_template() {
    for recovery in RECOVERIES {
        let member = Member::empty(Backend::RealB, "one").await;
        let mut set = workload::stateful_set("cart", "shop/cart:0.9.0", 3);
        set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
        member.deploy(set).await;
        let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
        let before = member.get(STATEFUL_SET_PATH).await;
        env.run_once(0).await;
        env.patch_rollout(json!({"version": "1.1.0"}));
        assert_contains_all(fail_upgrade(&member, &env).await, &["OnDelete with its old template"]);
        assert_eq!(replace_an_old_pod(&member).await, "1.0.0");
        recover(&member, &env, recovery, STATEFUL_SET_PATH, &before).await;
    }
}

#[tokio::test]
async fn the_hold_is_written_despite_a_concurrent_status_change_and_a_person_may_lift_it() {
    let (member, proxy, env) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
    member.hang_pods_on("1.1.0");
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    let patches = || proxy.writes().iter().filter(|write| write.starts_with("PATCH")).count();
    let intercepted = proxy.intercept(("PATCH", "/deployments/cart"), Intercept::HoldRequest);
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    intercepted.await;
    let sent = patches();
    member.patch(&format!("{DEPLOYMENT}/status"), json!({"status": {"collisionCount": 0}})).await;
    proxy.release_request();
    daemon.wait_for_upgrade("one", "Failed PodFaulty").await;
    assert_eq!((&member.get(DEPLOYMENT).await["spec"]["paused"], patches()), (&json!(true), sent));
    daemon.kill().await;

    member.patch(DEPLOYMENT, json!({"spec": {"paused": null}})).await;
    assert_eq!(upgrade(&env.run_once(1).await, "one")["held"], Value::Null);
    assert_eq!(member.get(DEPLOYMENT).await["spec"]["paused"], Value::Null);
}
