//! How an upgrade in flight copes with pods and nodes that come and go, with crashes, and with a proxy's errors.

use serde_json::json;

use super::campaign::CORES;
use crate::{
    conformance::scenarios::prepare,
    support::{
        assert_contains_all,
        member::{Backend, Member},
        targets::{
            Fixture,
            operator::BookkeeperFixture,
            rolling::{DaemonSet, Deployment},
        },
        test_env::{TestEnv, phase_and_reason, rollout, upgrade},
        wait_until,
    },
};

/// Pods come and go more often than `stableFor`, and each new pod takes a moment to turn ready.
async fn succeeds_under_churn<F: Fixture>(backend: Backend) {
    let settings = json!({"stableFor": "5s", "progressDeadline": "30s", "rollback": "auto"});
    let (member, _proxy, env) = prepare::<F>(backend, F::FROM, settings).await;
    member.inject(|faults| {
        faults.pod_start_ms = 300;
        faults.node_churn_every_ms = 1500;
        faults.autoscale_every_ms = 1500;
    });
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || member.versions().await.len(), |pods| *pods == 5).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
}

#[tokio::test]
async fn a_daemon_set_is_upgraded_while_nodes_join_and_leave() {
    succeeds_under_churn::<DaemonSet>(Backend::RealB).await;
    succeeds_under_churn::<DaemonSet>(Backend::Simulated).await;
}

#[tokio::test]
async fn a_deployment_is_upgraded_while_it_is_autoscaled() {
    let _cores = CORES.write().await;
    succeeds_under_churn::<Deployment>(Backend::RealA).await;
}

#[tokio::test]
async fn a_minority_of_starting_pods_does_not_block_the_start() {
    let (member, _proxy, env) = prepare::<Deployment>(Backend::RealA, "1.0.0", json!({})).await;
    member.hang_pods_on("1.0.0");
    for (replicas, is_blocked) in [(4, false), (7, true)] {
        let path = "apis/apps/v1/deployments/cart";
        member.patch(path, json!({"spec": {"replicas": replicas}})).await;
        wait_until(async || member.get(path).await, |deployment| deployment["status"]["updatedReplicas"] == replicas)
            .await;
        assert_eq!(env.plan_blockers().await.contains("Unhealthy"), is_blocked);
    }
}

#[tokio::test]
async fn pods_that_are_ready_between_crashes_are_faulty_and_no_further_pod_moves() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let log = member.log_pods().await;
    member.inject(|faults| {
        // With these timings the first new pod has crashed before the second pod is ready.
        faults.pod_start_ms = 3000;
        faults.crash_every_ms.insert("1.1.0".into(), 1000);
    });
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"faultyFor": "8s", "stableFor": "5s"})));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed PodFaulty");
    assert!(!log.history().await.taken_down.contains(&"cart-0@1.0.0".into()));
}

#[tokio::test]
async fn a_single_pod_restart_only_delays_success() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"stableFor": "5s"})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading Stabilizing").await;
    member.inject(|faults| faults.pod_restarts.extend([("cart-1".into(), 1)]));
    let restarts =
        async || member.get("api/v1/pods/cart-1").await["status"]["containerStatuses"][0]["restartCount"].take();
    wait_until(restarts, |count| count == 1).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_pod_that_turns_unhealthy_within_stable_for_fails_the_upgrade() {
    for cause in ["no longer is", "CrashLoopBackOff"] {
        let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
        let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"stableFor": "1h"})));
        let daemon = env.start_daemon(&[]).await;
        daemon.wait_for_upgrade("one", "Upgrading Stabilizing").await;
        member.inject(|faults| match cause {
            "CrashLoopBackOff" => faults.crashing_after_ms.extend([("1.1.0".into(), 500)]),
            _ => faults.unready_pods.extend(["cart-1".into()]),
        });
        assert_contains_all(&daemon.wait_for_upgrade("one", "Failed PodFaulty").await["message"], &[cause]);
    }
}

async fn assert_survives_a_proxy_404<F: Fixture>() {
    let member = Member::empty(Backend::Simulated, "one").await;
    F::install(&member, F::FROM).await;
    member.hang_pods_on(F::TO);
    let mut rollout = rollout(F::TO, json!({}));
    rollout["driver"] = F::driver();
    let env = TestEnv::new(&[&member], rollout);
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || F::running(&member).await, |running| running.as_deref() != Some(F::FROM)).await;
    member.inject(|faults| faults.proxy_not_found = true);
    let current_upgrade = async || upgrade(&daemon.status().await, "one");
    assert_eq!(
        phase_and_reason(&wait_until(current_upgrade, |upgrade| upgrade.to_string().contains("(404)")).await),
        "Upgrading Unreachable"
    );
    member.inject(|faults| *faults = Default::default());
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_404_from_a_proxy_delays_an_upgrade_without_failing_it() {
    assert_survives_a_proxy_404::<Deployment>().await;
    assert_survives_a_proxy_404::<BookkeeperFixture>().await;
}
