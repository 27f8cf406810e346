//! A halt stays until a person lifts it, and a version that has failed is remembered.

use serde_json::json;

use crate::e2e::fixtures::{FAST_PROBES, counting_check, in_waves, members, wait_for_probes};
use crate::{
    conformance::scenarios::prepare,
    support::{
        assert_contains_all,
        member::Backend,
        targets::rolling::Deployment,
        test_env::{TestEnv, phase_and_reason, rollout, upgrade},
        wait_until,
    },
};

#[tokio::test]
async fn a_failed_deployment_stays_failed_when_its_pods_recover_and_a_retry_waits_for_stable_for() {
    let (member, _proxy, env) =
        prepare::<Deployment>(Backend::RealA, "1.0.0", json!({"checks": [counting_check()]})).await;
    let path = "apis/apps/v1/deployments/cart";
    // `Recreate` leaves no old pod to protect, so fleetup does not pause the Deployment and its rollout completes.
    member.patch(path, json!({"spec": {"strategy": {"type": "Recreate", "rollingUpdate": null}}})).await;
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let daemon = env.start_daemon(FAST_PROBES).await;
    daemon.wait_for_upgrade("one", "Failed PodFaulty").await;
    member.inject(|faults| faults.crashing.clear());
    wait_until(
        async || member.get(path).await,
        |deployment| deployment["status"]["availableReplicas"] == deployment["spec"]["replicas"],
    )
    .await;
    wait_for_probes(&env).await;
    assert_eq!(phase_and_reason(&daemon.wait_for_run("Halted Halted").await["upgrades"][0]), "Failed PodFaulty");
    assert_eq!(env.run(&["resume", "cart"]).await.code, 1);

    env.patch_rollout(json!({"stableFor": "1h"}));
    env.run_ok("retry cart --cluster one").await;
    daemon.wait_for_upgrade("one", "Upgrading Stabilizing").await;
    wait_for_probes(&env).await;
    assert_eq!(phase_and_reason(&upgrade(&daemon.status().await, "one")), "Upgrading Stabilizing");
}

#[tokio::test]
async fn a_retry_of_a_target_that_has_recovered_succeeds_and_can_still_be_rolled_back() {
    let [canary, prod] = members(["canary", "prod"]).await;
    let env = TestEnv::new(&[&canary, &prod], in_waves("1h", json!({"failAfter": "1s"})));
    let daemon = env.start_daemon(FAST_PROBES).await;
    daemon.wait_for_run("Progressing Soaking").await;
    canary.break_pod("cart-0").await;
    daemon.wait_for_upgrade("canary", "Failed SoakFailed").await;
    canary.inject(|faults| faults.broken_pods.clear());
    env.run_ok_when_idle("retry cart --cluster canary").await;
    daemon.wait_for_run("Progressing Soaking").await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 failed", "1.0.0 1.1.0 succeeded"]);
    assert!(canary.get(crate::support::member::STATEFUL_SET_PATH).await["metadata"]["annotations"].is_null());
    env.run_ok("rollback cart --all-clusters").await;
    daemon.wait_for_upgrade("canary", "RolledBack").await;
    assert_eq!(canary.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn a_retry_of_a_canary_that_is_still_broken_lets_nothing_start() {
    let [one, two, prod] = members(["canary-1", "canary-2", "prod"]).await;
    one.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let settings = json!({"maxDeferred": 1, "deferAfter": "1s", "checks": [counting_check()]});
    let env = TestEnv::new(&[&one, &two, &prod], in_waves("0s", settings));
    let daemon = env.start_daemon(FAST_PROBES).await;
    daemon.wait_for_upgrade("canary-1", "Failed PodFaulty").await;
    env.run_ok_when_idle("retry cart --cluster canary-1").await;
    let waiting = daemon.wait_for_upgrade("canary-1", "Pending Unhealthy").await;
    assert_contains_all(&waiting["message"], &["1.1.0 failed here", "--allow-unhealthy"]);
    daemon.wait_for_upgrade("canary-2", "Pending WaitingForRecovery").await;
    wait_for_probes(&env).await;
    assert_eq!(phase_and_reason(&upgrade(&daemon.status().await, "canary-1")), "Pending Unhealthy");
    two.assert_only_read().await;
    prod.assert_only_read().await;

    one.inject(|faults| faults.crashing.clear());
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn skip_and_accepted_failures_lift_a_halt() {
    for (command, left_as) in
        [("skip cart --cluster one", "Skipped Skipped"), ("resume cart --accept-failures", "Failed PodFaulty")]
    {
        let [one, two] = members(["one", "two"]).await;
        one.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
        let env = TestEnv::new(&[&one, &two], rollout("1.1.0", json!({})));
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "two")), "Pending Halted");
        env.run_ok(command).await;
        let status = env.run_once(1).await;
        assert_eq!(["one", "two"].map(|name| phase_and_reason(&upgrade(&status, name))), [left_as, "Upgraded"]);
        assert_eq!(phase_and_reason(&status["rollouts"][0]), "Incomplete");
    }
}

#[tokio::test]
async fn a_version_that_halted_an_earlier_run_starts_halted_until_it_is_retried() {
    let [good, bad, prod] = members(["canary-1", "canary-2", "prod"]).await;
    bad.inject(|faults| faults.crashing.extend(["1.0.4".into()]));
    let env = TestEnv::new(&[&good, &bad, &prod], in_waves("0s", json!({"version": "1.0.4", "rollback": "auto"})));
    env.patch_rollout(
        json!({"waves": [{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]}),
    );
    env.run_once(1).await;
    env.patch_rollout(json!({"version": "1.0.5"}));
    env.run_once(3).await;

    env.patch_rollout(json!({"version": "1.0.4", "allowDowngrade": true}));
    let run = env.run_once(1).await["rollouts"][0].take();
    assert_eq!(phase_and_reason(&run), "Halted FailedBefore");
    assert_contains_all(&run["message"], &["1.0.4", "run 1", "fleetup retry cart"]);
    env.run_ok("approve cart --wave prod").await;
    env.run_once(1).await;
    assert_eq!(good.versions().await, ["1.0.5"; 3]);
    prod.assert_only_read().await;

    bad.inject(|faults| faults.crashing.clear());
    env.run_ok("retry cart --all-clusters").await;
    env.run_once(0).await;
    assert_eq!(prod.versions().await, ["1.0.4"; 3]);
}
