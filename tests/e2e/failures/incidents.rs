//! Targets that turn unhealthy after a successful upgrade: soak, probation, and the effect on the run.

use std::fs;

use serde_json::json;

use crate::e2e::fixtures::{FAST_PROBES, event_log, in_waves, members, phases, switched_check};
use crate::support::{
    assert_contains_all,
    test_env::{TestEnv, parse_time, phase_and_reason, rollout, upgrade},
    wait_until,
};

#[tokio::test]
async fn a_soak_completes_despite_autoscaling_and_a_single_pod_restart() {
    let [canary, prod] = members(["canary", "prod"]).await;
    let env = TestEnv::new(&[&canary, &prod], in_waves("10s", json!({})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_run("Progressing Soaking").await;
    canary.inject(|faults| {
        faults.autoscale_every_ms = 1500;
        faults.pod_start_ms = 400;
        faults.pod_restarts.insert("cart-0".into(), 1);
    });
    daemon.wait_for_run("Completed").await;
    assert_eq!(env.events("Incident").await, [""; 0]);
}

#[tokio::test]
async fn a_canary_whose_pods_crash_and_are_ready_in_between_fails_its_soak() {
    let [canary, prod] = members(["canary", "prod"]).await;
    let env = TestEnv::new(&[&canary, &prod], in_waves("30s", json!({})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_run("Progressing Soaking").await;
    canary.inject(|faults| {
        // A busy machine needs this long to show all pods healthy in between, which makes the incidents separate.
        faults.crash_every_ms.insert("1.1.0".into(), 12_000);
    });
    assert_contains_all(
        &daemon.wait_for_upgrade("canary", "Failed SoakFailed").await["message"],
        &["failureLimit (2)", "cart-"],
    );
    daemon.wait_for_run("Halted Halted").await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 failed"]);
    prod.assert_only_read().await;
}

#[tokio::test]
async fn a_flapping_check_is_one_incident_and_fails_the_soak() {
    let [canary, prod] = members(["canary", "prod"]).await;
    let flaps = json!({"command": {"run": ["sh", "-c", "test $(($(date +%s) % 10)) -ge 6"], "when": ["soak"]}});
    let env = TestEnv::new(
        &[&canary, &prod],
        in_waves("10s", json!({"checks": [flaps], "stableFor": "8s", "failAfter": "15s"})),
    );
    let daemon = env.start_daemon(&[]).await;
    assert_contains_all(
        &daemon.wait_for_upgrade("canary", "Failed SoakFailed").await["message"],
        &["lasted 15s (failAfter)"],
    );
    assert_eq!(env.events("Incident").await.len(), 1);
    prod.assert_only_read().await;
}

#[tokio::test]
async fn an_incident_restarts_the_soak_and_is_recorded_with_its_cause() {
    let [canary, prod] = members(["canary", "prod"]).await;
    let env = TestEnv::new(&[&canary, &prod], in_waves("15s", json!({"checks": [switched_check()]})));
    let daemon = env.start_daemon(&[]).await;
    let left = async || daemon.status().await["rollouts"][0]["waves"][0]["soakRemainingSeconds"].as_f64();
    wait_until(left, |left| left.is_some_and(|left| left < 12.0)).await;
    env.write("bad-canary", "");
    assert_contains_all(
        &daemon.wait_for_upgrade("canary", "Upgraded Unhealthy").await["incident"]["message"],
        &["checkout is down"],
    );
    wait_until(left, |left| *left == Some(15.0)).await;

    let recovered_at = jiff::Timestamp::now();
    fs::remove_file(env.path("bad-canary")).unwrap();
    let started_at = parse_time(&daemon.wait_for_upgrade("prod", "Upgraded").await["startedAt"]);
    assert!(started_at >= recovered_at + jiff::SignedDuration::from_secs(15));
    assert_contains_all(env.events("IncidentEnded").await.concat(), &["healthy again after", "checkout is down"]);
}

#[tokio::test]
async fn no_further_upgrade_starts_when_checks_fail_just_after_each_success() {
    let clusters = members(["prod-1", "prod-2", "prod-3", "prod-4"]).await;
    let fails_later = json!({"command": {"run": ["false"], "when": ["soak"]}});
    let env = TestEnv::new(&clusters.each_ref(), rollout("1.1.0", json!({"checks": [fails_later], "stableFor": "6s"})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_run("Progressing UpgradedUnhealthy").await;
    wait_until(async || phases(&daemon).await, |phases| !phases.contains(&"Upgrading".into())).await;
    for member in &clusters[2..] {
        daemon.wait_for_upgrade(&member.name, "Pending UpgradedUnhealthy").await;
        member.assert_only_read().await;
    }
}

#[tokio::test]
async fn clusters_that_fail_their_soak_are_all_rolled_back_within_the_concurrency_limit() {
    let clusters = members(["canary-1", "canary-2", "canary-3", "canary-4", "canary-5", "canary-6"]).await;
    let settings = json!({
        "checks": [switched_check()], "rollback": "auto", "failAfter": "2s", "maxFailures": 2,
        "waves": [{"name": "canary", "soak": "1h", "maxConcurrent": 6}],
    });
    let env = TestEnv::new(&clusters.each_ref(), rollout("1.1.0", settings));
    let daemon = env.start_daemon(FAST_PROBES).await;
    daemon.wait_for_run("Progressing Soaking").await;
    daemon.kill().await;
    env.edit_fleet(|fleet| fleet["limits"] = json!([{"maxConcurrent": 1}]));
    env.write("bad", "");
    let upgraded = event_log(&env).await.len();

    let daemon = env.start_daemon(FAST_PROBES).await;
    wait_until(async || phases(&daemon).await, |phases| *phases == ["RolledBack"; 6]).await;
    let mut writers: Vec<_> = event_log(&env).await.split_off(upgraded);
    writers.retain(|event| event.contains(" Write"));
    writers.dedup();
    assert_eq!(writers.len(), 6, "{writers:?}");
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 rolled_back"; 6]);
}

#[tokio::test]
async fn a_canary_that_turns_unhealthy_after_its_wave_blocks_production_until_it_is_skipped() {
    let [canary, prod] = members(["canary", "prod"]).await;
    let waves = json!([{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]);
    let env = TestEnv::new(
        &[&canary, &prod],
        rollout("1.1.0", json!({"waves": waves, "failAfter": "1s", "rollback": "auto"})),
    );
    let daemon = env.start_daemon(FAST_PROBES).await;
    daemon.wait_for_run("Progressing WaitingForApproval").await;
    canary.inject(|faults| faults.unready_pods.extend(["cart-0", "cart-1", "cart-2"].map(String::from)));
    daemon.wait_for_upgrade("canary", "Upgraded Unhealthy").await;
    env.run_ok("approve cart --wave prod").await;
    daemon.wait_for_upgrade("prod", "Pending UpgradedUnhealthy").await;
    daemon.kill().await;

    let daemon = env.start_daemon(FAST_PROBES).await;
    daemon.wait_for_run("Progressing UpgradedUnhealthy").await;
    prod.assert_only_read().await;
    env.run_ok("skip cart --cluster canary").await;
    let run = daemon.wait_for_run("Completed").await;
    assert_eq!(
        (phase_and_reason(&run["upgrades"][0]), &run["upgrades"][0]["excused"]),
        ("Upgraded Unhealthy".into(), &json!(true))
    );
    assert_eq!(canary.versions().await, ["1.1.0"; 3]);
}

#[tokio::test]
async fn a_completed_run_shows_an_incident_for_as_long_as_it_lasts() {
    let [one] = members(["one"]).await;
    let env = TestEnv::new(&[&one], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(FAST_PROBES).await;
    daemon.wait_for_run("Completed").await;
    one.break_pod("cart-1").await;
    assert_contains_all(
        &daemon.wait_for_run("Completed UpgradedUnhealthy").await["upgrades"][0]["incident"]["message"],
        &["cart-1"],
    );
    one.inject(|faults| faults.broken_pods.clear());
    assert!(daemon.wait_for_run("Completed").await["upgrades"][0]["incident"].is_null());
}

#[tokio::test]
async fn an_unreachable_canary_is_excused_from_the_soak_unless_it_is_the_last_canary() {
    let [mut first, mut second, prod] = members(["canary-1", "canary-2", "prod"]).await;
    let proxies = [first.start_proxy().await, second.start_proxy().await];
    let env = TestEnv::new(&[&first, &second, &prod], in_waves("20s", json!({"maxDeferred": 2, "deferAfter": "1s"})));
    let daemon = env.start_daemon(FAST_PROBES).await;
    daemon.wait_for_run("Progressing Soaking").await;
    proxies[0].set_disconnected(true);
    wait_until(async || upgrade(&daemon.status().await, "canary-1"), |upgrade| upgrade["excused"] == true).await;
    proxies[1].set_disconnected(true);
    daemon.wait_for_upgrade("canary-2", "Upgraded Unreachable").await;
    let tries = proxies[1].requests().len();
    wait_until(async || proxies[1].requests().len(), |now| *now > tries + 10).await;
    assert_eq!(upgrade(&daemon.status().await, "canary-2")["excused"], false);
    prod.assert_only_read().await;
    proxies[1].set_disconnected(false);
    daemon.wait_for_run("Completed").await;
}
