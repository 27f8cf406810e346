//! Rollbacks: when they wait, which version they restore, and how a mistyped version is corrected.

use serde_json::json;

use crate::e2e::fixtures::{FAST_PROBES, members, switched_check};
use crate::support::{
    assert_contains_all,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
};

#[tokio::test]
async fn in_a_freeze_an_unhealthy_cluster_rolls_back_at_once_and_a_healthy_cluster_waits() {
    let [unhealthy, healthy] = members(["sick", "well"]).await;
    let env = TestEnv::new(&[&unhealthy, &healthy], rollout("1.1.0", json!({"checks": [switched_check()]})));
    env.run_once(0).await;
    env.freeze();
    env.write("bad-sick", "");
    // No probe has seen the check fail when the command is given.
    env.run_ok("rollback cart --all-clusters").await;
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("sick", "RolledBack").await;
    assert_contains_all(&daemon.wait_for_upgrade("well", "RollingBack Frozen").await["message"], &["freeze now"]);
    assert_eq!(healthy.versions().await, ["1.1.0"; 3]);
    env.run_ok("rollback cart --all-clusters --now").await;
    daemon.wait_for_run("RolledBack Aborted").await;
    assert_eq!(healthy.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn a_rollback_goes_to_any_version_that_the_target_ran_before() {
    for scope in ["--cluster one", "--all-clusters"] {
        let [one] = members(["one"]).await;
        let env = TestEnv::new(&[&one], rollout("1.1.0", json!({})));
        env.run_once(0).await;
        env.patch_rollout(json!({"version": "1.2.0"}));
        env.run_once(0).await;
        env.patch_rollout(json!({"version": "1.3.0", "paused": true}));
        let daemon = env.start_daemon(FAST_PROBES).await;
        daemon.wait_for_upgrade("one", "Pending Paused").await;
        let refused = env.run(&format!("rollback cart {scope} --to 0.9.0").split(' ').collect::<Vec<_>>()).await;
        assert_eq!(refused.code, 1);
        assert_contains_all(refused.stderr, &["1.0.0, 1.1.0"]);
        env.run_ok(&format!("rollback cart {scope} --to 1.0.0")).await;
        daemon.wait_for_upgrade("one", "RolledBack").await;
        assert_eq!(one.versions().await, ["1.0.0"; 3]);
    }
}

#[tokio::test]
async fn rollback_now_keeps_the_version_of_a_waiting_rollback() {
    for scope in ["--cluster one", "--all-clusters"] {
        let [one] = members(["one"]).await;
        let env = TestEnv::new(&[&one], rollout("1.1.0", json!({})));
        env.run_once(0).await;
        env.patch_rollout(json!({"version": "1.2.0"}));
        env.run_once(0).await;
        env.edit_fleet(|file| file["freezes"] = json!([{"name": "long", "from": "2020-01-01", "to": "2999-01-01"}]));
        let daemon = env.start_daemon(FAST_PROBES).await;
        env.run_ok(&format!("rollback cart {scope} --to 1.0.0")).await;
        daemon.wait_for_upgrade("one", "RollingBack Frozen").await;
        env.run_ok(&format!("rollback cart {scope} --now")).await;
        daemon.wait_for_upgrade("one", "RolledBack").await;
        assert_eq!(one.versions().await, ["1.0.0"; 3]);
    }
}

/// Rolls out 1.2.30 in place of 1.2.3 to the first of two clusters, and then corrects the version. Returns the state of
/// the run, the states of both upgrades, and the canary's pod versions.
async fn correct_a_mistyped_version(crashes: bool, code: i32) -> (String, [String; 2], Vec<String>) {
    let [canary, prod] = members(["canary", "prod"]).await;
    if crashes {
        canary.inject(|faults| faults.crashing.extend(["1.2.30".into()]));
    }
    let env = TestEnv::new(&[&canary, &prod], rollout("1.2.30", json!({})));
    env.patch_rollout(
        json!({"waves": [{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]}),
    );
    env.run_once(if crashes { 1 } else { 3 }).await;
    env.patch_rollout(json!({"version": "1.2.3"}));
    if !crashes {
        assert_eq!(phase_and_reason(&env.run_once(3).await["rollouts"][0]), "Progressing NoCanary");
        env.run_ok("approve cart --wave canary --without-canary").await;
    }
    env.run_once(3).await;
    env.run_ok("approve cart --wave prod").await;
    let status = env.run_once(code).await;
    (
        phase_and_reason(&status["rollouts"][0]),
        ["canary", "prod"].map(|name| phase_and_reason(&upgrade(&status, name))),
        canary.versions().await,
    )
}

#[tokio::test]
async fn a_cluster_left_on_a_mistyped_version_keeps_the_corrected_run_from_completing() {
    let (run, upgrades, _) = correct_a_mistyped_version(false, 1).await;
    assert_eq!((run.as_str(), upgrades), ("Incomplete", ["Skipped AheadOfTarget", "Upgraded"].map(String::from)));
}

#[tokio::test]
async fn a_cluster_that_a_mistyped_version_has_broken_takes_the_lower_fix() {
    let (run, upgrades, versions) = correct_a_mistyped_version(true, 0).await;
    assert_eq!((run.as_str(), upgrades), ("Completed", ["Upgraded"; 2].map(String::from)));
    assert_eq!(versions, ["1.2.3"; 3]);
}
