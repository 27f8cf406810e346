//! A halt stays until a person lifts it, and a bad version is remembered.

use serde_json::json;

use super::fleet::{FAST_PROBES, counting_check, in_waves, members, probes_pass};
use crate::{
    conformance::{rolling::Deployment, scenarios::prepare},
    support::{
        assert_contains_all,
        lab::{TestEnv, phase_and_reason, rollout, upgrade},
        member::Backend,
        wait_until,
    },
};

#[tokio::test]
async fn a_failed_deployment_whose_pod_stays_up_later_stays_failed_and_a_retry_waits_out_stable_for() {
    let (member, _tap, lab) =
        prepare::<Deployment>(Backend::RealA, "1.0.0", json!({"checks": [counting_check()]})).await;
    let path = "apis/apps/v1/deployments/cart";
    // With no old pod left there is nothing to hold, so the Deployment ends up complete.
    member.patch(path, json!({"spec": {"strategy": {"type": "Recreate", "rollingUpdate": null}}})).await;
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let daemon = lab.start_daemon(FAST_PROBES).await;
    daemon.wait_for_upgrade("one", "Failed PodFaulty").await;
    member.inject(|faults| faults.crashing.clear());
    wait_until(async || member.get(path).await, |it| it["status"]["availableReplicas"] == it["spec"]["replicas"]).await;
    probes_pass(&lab).await;
    assert_eq!(phase_and_reason(&daemon.wait_for_run("Halted Halted").await["upgrades"][0]), "Failed PodFaulty");
    assert_eq!(lab.run(&["resume", "cart"]).await.code, 1);

    lab.patch_rollout(json!({"stableFor": "1h"}));
    lab.run_ok("retry cart --cluster one").await;
    daemon.wait_for_upgrade("one", "Upgrading Stabilizing").await;
    probes_pass(&lab).await;
    assert_eq!(phase_and_reason(&upgrade(&daemon.status().await, "one")), "Upgrading Stabilizing");
}

#[tokio::test]
async fn a_retry_of_a_target_that_has_recovered_succeeds_and_can_still_be_rolled_back() {
    let [canary, prod] = members(["canary", "prod"]).await;
    let lab = TestEnv::new(&[&canary, &prod], in_waves("1h", json!({"failAfter": "1s"})));
    let daemon = lab.start_daemon(FAST_PROBES).await;
    daemon.wait_for_run("Progressing Soaking").await;
    canary.break_pod("cart-0").await;
    daemon.wait_for_upgrade("canary", "Failed SoakFailed").await;
    canary.inject(|faults| faults.broken_pods.clear());
    lab.run_ok_when_idle("retry cart --cluster canary").await;
    daemon.wait_for_run("Progressing Soaking").await;
    assert_eq!(lab.attempts().await, ["1.0.0 1.1.0 failed", "1.0.0 1.1.0 succeeded"]);
    assert!(canary.get(crate::support::member::STATEFUL_SET_PATH).await["metadata"]["annotations"].is_null());
    lab.run_ok("rollback cart --all-clusters").await;
    daemon.wait_for_upgrade("canary", "RolledBack").await;
    assert_eq!(canary.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn a_retry_of_a_canary_that_is_still_broken_lets_nothing_start() {
    let [one, two, prod] = members(["canary-1", "canary-2", "prod"]).await;
    one.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let settings = json!({"maxDeferred": 1, "deferAfter": "1s", "checks": [counting_check()]});
    let lab = TestEnv::new(&[&one, &two, &prod], in_waves("0s", settings));
    let daemon = lab.start_daemon(FAST_PROBES).await;
    daemon.wait_for_upgrade("canary-1", "Failed PodFaulty").await;
    lab.run_ok_when_idle("retry cart --cluster canary-1").await;
    let waiting = daemon.wait_for_upgrade("canary-1", "Pending Unhealthy").await;
    assert_contains_all(&waiting["message"], &["1.1.0 failed here", "--allow-unhealthy"]);
    daemon.wait_for_upgrade("canary-2", "Pending WaitingForRecovery").await;
    probes_pass(&lab).await;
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
        let lab = TestEnv::new(&[&one, &two], rollout("1.1.0", json!({})));
        assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "two")), "Pending Halted");
        lab.run_ok(command).await;
        let status = lab.run_once(1).await;
        assert_eq!(["one", "two"].map(|name| phase_and_reason(&upgrade(&status, name))), [left_as, "Upgraded"]);
        assert_eq!(phase_and_reason(&status["rollouts"][0]), "Incomplete");
    }
}

#[tokio::test]
async fn a_version_that_halted_an_earlier_run_starts_halted_until_it_is_retried() {
    let [good, bad, prod] = members(["canary-1", "canary-2", "prod"]).await;
    bad.inject(|faults| faults.crashing.extend(["1.0.4".into()]));
    let lab = TestEnv::new(&[&good, &bad, &prod], in_waves("0s", json!({"version": "1.0.4", "rollback": "auto"})));
    lab.patch_rollout(
        json!({"waves": [{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]}),
    );
    lab.run_once(1).await;
    lab.patch_rollout(json!({"version": "1.0.5"}));
    lab.run_once(3).await;

    lab.patch_rollout(json!({"version": "1.0.4", "allowDowngrade": true}));
    let run = lab.run_once(1).await["rollouts"][0].take();
    assert_eq!(phase_and_reason(&run), "Halted FailedBefore");
    assert_contains_all(&run["message"], &["1.0.4", "run 1", "fleetup retry cart"]);
    lab.run_ok("approve cart --wave prod").await;
    lab.run_once(1).await;
    assert_eq!(good.versions().await, ["1.0.5"; 3]);
    prod.assert_only_read().await;

    bad.inject(|faults| faults.crashing.clear());
    lab.run_ok("retry cart --all-clusters").await;
    lab.run_once(0).await;
    assert_eq!(prod.versions().await, ["1.0.4"; 3]);
}
