//! Rollbacks: when they wait, where they go, and the fix for a version that was written by mistake.

use serde_json::json;

use super::fleet::{FAST_PROBES, members, switched_check};
use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
};

#[tokio::test]
async fn in_a_freeze_a_cluster_whose_check_fails_goes_back_at_once_and_a_healthy_one_waits() {
    let [sick, well] = members(["sick", "well"]).await;
    let lab = TestEnv::new(&[&sick, &well], rollout("1.1.0", json!({"checks": [switched_check()]})));
    lab.run_once(0).await;
    lab.freeze();
    lab.write("bad-sick", "");
    // No probe has seen the check fail when the command is given.
    lab.run_ok("rollback cart --all-clusters").await;
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("sick", "RolledBack").await;
    assert_contains_all(&daemon.wait_for_upgrade("well", "RollingBack Frozen").await["message"], &["freeze now"]);
    assert_eq!(well.versions().await, ["1.1.0"; 3]);
    lab.run_ok("rollback cart --all-clusters --now").await;
    daemon.wait_for_run("RolledBack Aborted").await;
    assert_eq!(well.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn a_rollback_goes_to_any_version_that_the_target_ran_before() {
    for scope in ["--cluster one", "--all-clusters"] {
        let [one] = members(["one"]).await;
        let lab = TestEnv::new(&[&one], rollout("1.1.0", json!({})));
        lab.run_once(0).await;
        lab.patch_rollout(json!({"version": "1.2.0"}));
        lab.run_once(0).await;
        lab.patch_rollout(json!({"version": "1.3.0", "paused": true}));
        let daemon = lab.start_daemon(FAST_PROBES).await;
        daemon.wait_for_upgrade("one", "Pending Paused").await;
        let refused = lab.run(&format!("rollback cart {scope} --to 0.9.0").split(' ').collect::<Vec<_>>()).await;
        assert_eq!(refused.code, 1);
        assert_contains_all(refused.stderr, &["1.0.0, 1.1.0"]);
        lab.run_ok(&format!("rollback cart {scope} --to 1.0.0")).await;
        daemon.wait_for_upgrade("one", "RolledBack").await;
        assert_eq!(one.versions().await, ["1.0.0"; 3]);
    }
}

#[tokio::test]
async fn hurrying_a_rollback_keeps_the_version_that_it_goes_to() {
    for scope in ["--cluster one", "--all-clusters"] {
        let [one] = members(["one"]).await;
        let lab = TestEnv::new(&[&one], rollout("1.1.0", json!({})));
        lab.run_once(0).await;
        lab.patch_rollout(json!({"version": "1.2.0"}));
        lab.run_once(0).await;
        lab.edit_fleet(|file| file["freezes"] = json!([{"name": "long", "from": "2020-01-01", "to": "2999-01-01"}]));
        let daemon = lab.start_daemon(FAST_PROBES).await;
        lab.run_ok(&format!("rollback cart {scope} --to 1.0.0")).await;
        daemon.wait_for_upgrade("one", "RollingBack Frozen").await;
        lab.run_ok(&format!("rollback cart {scope} --now")).await;
        daemon.wait_for_upgrade("one", "RolledBack").await;
        assert_eq!(one.versions().await, ["1.0.0"; 3]);
    }
}

/// 1.2.30 is written for 1.2.3, and stopped after the first of two clusters.
async fn after_a_typo(crashes: bool, code: i32) -> (String, [String; 2], Vec<String>) {
    let [canary, prod] = members(["canary", "prod"]).await;
    canary.inject(|faults| faults.crashing.extend(crashes.then(|| "1.2.30".into())));
    let lab = TestEnv::new(&[&canary, &prod], rollout("1.2.30", json!({})));
    lab.patch_rollout(
        json!({"waves": [{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]}),
    );
    lab.run_once(if crashes { 1 } else { 3 }).await;
    lab.patch_rollout(json!({"version": "1.2.3"}));
    if !crashes {
        assert_eq!(phase_and_reason(&lab.run_once(3).await["rollouts"][0]), "Progressing NoCanary");
        lab.run_ok("approve cart --wave canary --without-canary").await;
    }
    lab.run_once(3).await;
    lab.run_ok("approve cart --wave prod").await;
    let status = lab.run_once(code).await;
    (
        phase_and_reason(&status["rollouts"][0]),
        ["canary", "prod"].map(|name| phase_and_reason(&upgrade(&status, name))),
        canary.versions().await,
    )
}

#[tokio::test]
async fn a_cluster_left_on_a_mistyped_version_keeps_the_corrected_run_from_completing() {
    let (run, upgrades, _) = after_a_typo(false, 1).await;
    assert_eq!((run.as_str(), upgrades), ("Incomplete", ["Skipped AheadOfTarget", "Upgraded"].map(String::from)));
}

#[tokio::test]
async fn a_cluster_that_a_mistyped_version_has_broken_takes_the_lower_fix() {
    let (run, upgrades, versions) = after_a_typo(true, 0).await;
    assert_eq!((run.as_str(), upgrades), ("Completed", ["Upgraded"; 2].map(String::from)));
    assert_eq!(versions, ["1.2.3"; 3]);
}
