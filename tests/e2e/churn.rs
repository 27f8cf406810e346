//! What an upgrade in flight makes of pods and nodes that come and go, of crashes, and of a proxy's errors.

use serde_json::json;

use crate::{
    conformance::{
        Fixture,
        operators::Bookies,
        rolling::{DaemonSet, Deployment},
        scenarios::prepare,
    },
    support::{
        assert_contains_all,
        lab::{TestEnv, phase_and_reason, rollout, upgrade},
        member::{Backend, Member},
        wait_until,
    },
};

/// Churn comes more often than `stableFor`, and each new pod takes a moment.
async fn succeeds_under_churn<F: Fixture>(backend: Backend) {
    let settings = json!({"stableFor": "5s", "progressDeadline": "30s", "rollback": "auto"});
    let (member, _tap, lab) = prepare::<F>(backend, F::FROM, settings).await;
    member.inject(|faults| {
        faults.pod_start_ms = 300;
        faults.node_churn_every_ms = 1500;
        faults.autoscale_every_ms = 1500;
    });
    let daemon = lab.start_daemon(&[]).await;
    wait_until(async || member.versions().await.len(), |pods| *pods == 5).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(lab.attempts().await, ["1.0.0 1.1.0 succeeded"]);
}

#[tokio::test]
async fn a_daemon_set_is_upgraded_while_nodes_join_and_leave() {
    succeeds_under_churn::<DaemonSet>(Backend::RealB).await;
    succeeds_under_churn::<DaemonSet>(Backend::Simulated).await;
}

#[tokio::test]
async fn a_deployment_is_upgraded_while_it_is_autoscaled() {
    succeeds_under_churn::<Deployment>(Backend::RealA).await;
}

#[tokio::test]
async fn a_minority_of_starting_pods_holds_no_start() {
    let (member, _tap, lab) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
    member.hang_pods_on("1.0.0");
    for (replicas, is_held) in [(4, false), (7, true)] {
        let path = "apis/apps/v1/deployments/cart";
        member.patch(path, json!({"spec": {"replicas": replicas}})).await;
        wait_until(async || member.get(path).await, |it| it["status"]["updatedReplicas"] == replicas).await;
        assert_eq!(lab.plan_blockers().await.contains("Unhealthy"), is_held);
    }
}

#[tokio::test]
async fn pods_that_are_ready_between_crashes_are_faulty_and_no_further_pod_moves() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let log = member.log_pods().await;
    member.inject(|faults| {
        // The first new pod has crashed by the time that the second is up.
        faults.pod_start_ms = 3000;
        faults.crash_every_ms.insert("1.1.0".into(), 1000);
    });
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"faultyFor": "8s", "stableFor": "5s"})));
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Failed PodFaulty");
    assert!(!log.history().await.taken_down.contains(&"cart-0@1.0.0".into()));
}

#[tokio::test]
async fn one_restart_only_delays_success() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"stableFor": "5s"})));
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading Stabilizing").await;
    member.inject(|faults| faults.pod_restarts.extend([("cart-1".into(), 1)]));
    let restarts =
        async || member.get("api/v1/pods/cart-1").await["status"]["containerStatuses"][0]["restartCount"].take();
    wait_until(restarts, |count| count == 1).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_pod_that_goes_bad_before_stable_for_is_over_fails_the_version() {
    for cause in ["no longer is", "CrashLoopBackOff"] {
        let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
        let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"stableFor": "1h"})));
        let daemon = lab.start_daemon(&[]).await;
        daemon.wait_for_upgrade("one", "Upgrading Stabilizing").await;
        member.inject(|faults| match cause {
            "CrashLoopBackOff" => faults.crashing_after_ms.extend([("1.1.0".into(), 500)]),
            _ => faults.unready_pods.extend(["cart-1".into()]),
        });
        assert_contains_all(&daemon.wait_for_upgrade("one", "Failed PodFaulty").await["message"], &[cause]);
    }
}

async fn outlasts_a_proxys_404<F: Fixture>() {
    let member = Member::empty(Backend::Simulated, "one").await;
    F::install(&member, F::FROM).await;
    member.hang_pods_on(F::TO);
    let mut rollout = rollout(F::TO, json!({}));
    rollout["driver"] = F::driver();
    let lab = TestEnv::new(&[&member], rollout);
    let daemon = lab.start_daemon(&[]).await;
    wait_until(async || F::running(&member).await, |running| running.as_deref() != Some(F::FROM)).await;
    member.inject(|faults| faults.proxy_not_found = true);
    let held = async || upgrade(&daemon.status().await, "one");
    assert_eq!(
        phase_and_reason(&wait_until(held, |it| it.to_string().contains("(404)")).await),
        "Upgrading Unreachable"
    );
    member.inject(|faults| *faults = Default::default());
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_proxys_plain_404_holds_an_upgrade_and_fails_nothing() {
    outlasts_a_proxys_404::<Deployment>().await;
    outlasts_a_proxys_404::<Bookies>().await;
}
