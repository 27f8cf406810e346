//! After a failure with no rollback, the old pods stay. The real controllers run here.

use fleetup::sim::workload;
use kube::{ResourceExt, api::ListParams};
use serde_json::{Value, json};

use crate::{
    conformance::{
        rolling::{DaemonSet, Deployment},
        scenarios::prepare,
    },
    support::{
        assert_contains_all,
        lab::{TestEnv, phase_and_reason, rollout, upgrade},
        member::{Backend, Member, STATEFUL_SET_PATH},
        pod_log::tag,
        tap::Intercept,
        wait_until,
    },
};

const DEPLOYMENT: &str = "apis/apps/v1/deployments/cart";
const DAEMON_SET: &str = "apis/apps/v1/daemonsets/cart";

async fn count(member: &Member, version: &str) -> usize {
    member.versions().await.iter().filter(|found| *found == version).count()
}

/// Runs 1.1.0, which crashes, to its failure, and returns what the status says is held.
async fn fail(member: &Member, lab: &TestEnv) -> Value {
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let mut failed = upgrade(&lab.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed PodFaulty");
    failed["held"].take()
}

/// Deletes a pod that is on 1.0.0, and returns the version of its replacement.
async fn lose_a_good_pod(member: &Member) -> String {
    let list = async || member.pods().list(&ListParams::default()).await.unwrap().items;
    let before = list().await;
    let good = before.iter().find(|pod| tag(pod) == "1.0.0").unwrap();
    member.pods().delete(&good.name_any(), &Default::default()).await.unwrap();
    let replacement = async || list().await.iter().find(|pod| before.iter().all(|it| it.uid() != pod.uid())).map(tag);
    wait_until(replacement, Option::is_some).await.unwrap()
}

/// Ends the hold in this way, and expects all pods on the version that follows, with the user's own settings.
async fn recover(member: &Member, lab: &TestEnv, way: &str, path: &str, before: &Value) {
    let version = if way == "retry" {
        "1.1.0"
    } else if way == "fix" {
        "1.1.1"
    } else {
        "1.0.0"
    };
    match way {
        "retry" => member.inject(|faults| faults.crashing.clear()),
        "rollback" => drop(lab.run_ok("rollback cart --cluster one").await),
        _ => lab.patch_rollout(json!({"version": version})),
    }
    let daemon = lab.start_daemon(&[]).await;
    if way == "fix" {
        daemon.wait_for_upgrade("one", "Pending Unhealthy").await;
    }
    if way == "fix" || way == "retry" {
        lab.run_ok_when_idle("retry cart --cluster one --allow-unhealthy").await;
    }
    let end = match way {
        "rollback" => "RolledBack",
        "revert" => "UpToDate",
        _ => "Upgraded",
    };
    assert_eq!(daemon.wait_for_upgrade("one", end).await["held"], Value::Null, "{way}");
    wait_until(async || member.versions().await, |versions| versions.iter().all(|found| found == version)).await;
    let after = member.get(path).await;
    for key in ["updateStrategy", "strategy", "paused"] {
        assert_eq!(after["spec"][key], before["spec"][key], "{way}");
    }
    assert_eq!(after["metadata"]["annotations"]["fleetup.io/upgrade"], Value::Null, "{way}");
}

const WAYS: [&str; 4] = ["retry", "rollback", "revert", "fix"];

#[tokio::test]
async fn a_failed_deployment_of_8_keeps_6_good_pods_although_its_bad_ones_are_ready_for_moments() {
    let (member, _tap, lab) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({"faultyFor": "2s"})).await;
    member.patch(DEPLOYMENT, json!({"spec": {"replicas": 8}})).await;
    wait_until(async || member.get(DEPLOYMENT).await, |it| it["status"]["availableReplicas"] == 8).await;
    assert_contains_all(fail(&member, &lab).await, &["paused", "may still scale"]);
    member.inject(|faults| {
        faults.crashing.clear();
        faults.crash_every_ms.insert("1.1.0".into(), 500);
    });
    let most_restarts = async || {
        let pods = member.pods().list(&ListParams::default()).await.unwrap();
        pods.iter().filter_map(|pod| json!(pod.status)["containerStatuses"][0]["restartCount"].as_u64()).max()
    };
    wait_until(most_restarts, |count| *count >= Some(6)).await;
    assert_eq!(count(&member, "1.0.0").await, 6);
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Failed PodFaulty");
}

#[tokio::test]
async fn each_way_out_resumes_a_paused_deployment() {
    for way in WAYS {
        let (member, _tap, lab) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
        let before = member.get(DEPLOYMENT).await;
        fail(&member, &lab).await;
        assert_eq!(lose_a_good_pod(&member).await, "1.0.0");
        recover(&member, &lab, way, DEPLOYMENT, &before).await;
    }
}

#[tokio::test]
async fn a_failed_daemon_set_gets_its_old_template_until_it_is_mended() {
    for way in WAYS {
        let (member, _tap, lab) = prepare::<DaemonSet>(Backend::RealB, "1.0.0", json!({})).await;
        member
            .patch(DAEMON_SET, json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": "20%"}}}}))
            .await;
        let before = member.get(DAEMON_SET).await;
        assert_contains_all(fail(&member, &lab).await, &["OnDelete", "comes back on shop/cart:1.0.0"]);
        assert_eq!(lose_a_good_pod(&member).await, "1.0.0");
        recover(&member, &lab, way, DAEMON_SET, &before).await;
    }
}

#[tokio::test]
async fn a_fix_that_fails_too_is_held_on_the_good_version() {
    let (member, _tap, lab) = prepare::<DaemonSet>(Backend::RealB, "1.0.0", json!({})).await;
    fail(&member, &lab).await;
    member.inject(|faults| faults.crashing.extend(["1.1.1".into()]));
    lab.patch_rollout(json!({"version": "1.1.1"}));
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Pending Unhealthy").await;
    lab.run_ok("retry cart --cluster one --allow-unhealthy").await;
    daemon.wait_for_upgrade("one", "Failed PodFaulty").await;
    assert_eq!(lose_a_good_pod(&member).await, "1.0.0");
}

#[tokio::test]
async fn a_good_pod_of_a_failed_stateful_set_comes_back_on_its_old_image() {
    for way in WAYS {
        let member = Member::running(Backend::RealA, "one", "1.0.0").await;
        let (lab, before) =
            (TestEnv::new(&[&member], rollout("1.1.0", json!({}))), member.get(STATEFUL_SET_PATH).await);
        assert_contains_all(fail(&member, &lab).await, &["partition"]);
        assert_eq!(lose_a_good_pod(&member).await, "1.0.0");
        recover(&member, &lab, way, STATEFUL_SET_PATH, &before).await;
    }
}

#[tokio::test]
async fn a_stateful_set_whose_current_revision_is_out_of_date_gets_its_old_template() {
    for way in WAYS {
        let member = Member::empty(Backend::RealB, "one").await;
        let mut set = workload::stateful_set("cart", "shop/cart:0.9.0", 3);
        set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
        member.deploy(set).await;
        let (lab, before) =
            (TestEnv::new(&[&member], rollout("1.0.0", json!({}))), member.get(STATEFUL_SET_PATH).await);
        lab.run_once(0).await;
        lab.patch_rollout(json!({"version": "1.1.0"}));
        assert_contains_all(fail(&member, &lab).await, &["OnDelete with its old template"]);
        assert_eq!(lose_a_good_pod(&member).await, "1.0.0");
        recover(&member, &lab, way, STATEFUL_SET_PATH, &before).await;
    }
}

#[tokio::test]
async fn the_hold_lands_although_the_status_has_changed_and_a_person_may_lift_it() {
    let (member, tap, lab) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
    member.hang_pods_on("1.1.0");
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    let patches = || tap.writes().iter().filter(|write| write.starts_with("PATCH")).count();
    let sprung = tap.intercept(("PATCH", "/deployments/cart"), Intercept::HoldRequest);
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    sprung.await;
    let sent = patches();
    member.patch(&format!("{DEPLOYMENT}/status"), json!({"status": {"collisionCount": 0}})).await;
    tap.release_request();
    daemon.wait_for_upgrade("one", "Failed PodFaulty").await;
    assert_eq!((&member.get(DEPLOYMENT).await["spec"]["paused"], patches()), (&json!(true), sent));
    daemon.kill().await;

    member.patch(DEPLOYMENT, json!({"spec": {"paused": null}})).await;
    assert_eq!(upgrade(&lab.run_once(1).await, "one")["held"], Value::Null);
    assert_eq!(member.get(DEPLOYMENT).await["spec"]["paused"], Value::Null);
}
