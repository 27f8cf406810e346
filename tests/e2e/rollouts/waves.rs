//! Waves, soak, approval, deferral and reloads, on real API servers.

use std::{fs, os::unix::fs::symlink, time::Duration};

use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{Daemon, TestEnv, parse_time, phase_and_reason, rollout, upgrade},
    wait_until,
};

async fn canary_and_prod() -> (Member, Member) {
    (Member::running(Backend::RealA, "canary", "1.0.0").await, Member::running(Backend::RealB, "prod", "1.0.0").await)
}

fn in_waves(soak: &str, mut extra: Value) -> Value {
    extra["waves"] = json!([{"name": "canary", "selector": "env=canary", "soak": soak}, {"name": "prod"}]);
    rollout("1.1.0", extra)
}

/// The remaining soak, rounded to the stored nanosecond, since JSON and /metrics may parse to neighbouring floats.
async fn soak_left(daemon: &Daemon<'_>) -> Duration {
    Duration::from_secs_f64(daemon.metric("wave_soak_remaining_seconds", &["wave=\"canary\""]).await.unwrap())
}

#[tokio::test]
async fn a_bad_version_stops_at_the_canary() {
    let (canary, prod) = canary_and_prod().await;
    canary.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let status = TestEnv::new(&[&prod, &canary], in_waves("0s", json!({"maxConcurrent": 2}))).run_once(1).await;
    assert_eq!([&status["rollouts"][0]["phase"], &status["rollouts"][0]["waves"][0]["phase"]], ["Halted"; 2]);
    assert_eq!(phase_and_reason(&upgrade(&status, "prod")), "Pending Halted");
    prod.assert_only_read().await;
}

#[tokio::test]
async fn a_canary_that_turns_unhealthy_in_its_soak_halts_the_run_and_is_counted_once() {
    for (rollback, expected, version, result) in
        [("manual", "Failed SoakFailed", "1.1.0", "failed"), ("auto", "RolledBack SoakFailed", "1.0.0", "rolled_back")]
    {
        let (canary, prod) = canary_and_prod().await;
        canary.deploy(fleetup::sim::workload::stateful_set("db", "shop/db:1", 1)).await;
        let check = json!({"workloads": {"namespace": canary.namespace, "statefulSets": ["db"], "when": ["soak"]}});
        let env = TestEnv::new(
            &[&canary, &prod],
            in_waves("1h", json!({"progressDeadline": "4s", "rollback": rollback, "checks": [check]})),
        );
        let daemon = env.start_daemon(&["--probe-interval", "300ms"]).await;
        daemon.wait_for_run("Progressing Soaking").await;
        canary.break_pod("db-0").await;
        daemon.wait_for_upgrade("canary", "Upgraded Unhealthy").await;
        assert_contains_all(&daemon.wait_for_upgrade("canary", expected).await["message"], &["db-0"]);
        daemon.wait_for_run("Halted Halted").await;
        wait_until(async || daemon.metric("upgrade_result", &[]).await, |result| *result == Some(0.0)).await;
        assert_eq!(daemon.metric("upgrades_total", &[]).await, Some(1.0));
        assert_eq!(daemon.metric("upgrades_failed_after_success_total", &[]).await, Some(1.0));
        daemon.kill().await;

        canary.inject(|faults| faults.broken_pods.clear());
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "canary")), expected);
        assert_eq!(
            (env.attempts().await, canary.versions().await),
            (vec![format!("1.0.0 1.1.0 {result}")], vec![version.to_owned(); 3])
        );
        prod.assert_only_read().await;
    }
}

#[tokio::test]
async fn soak_time_survives_a_kill_and_does_not_advance_while_the_canary_is_unreachable() {
    let (mut canary, prod) = canary_and_prod().await;
    let proxy = canary.start_proxy().await;
    let env = TestEnv::new(&[&canary, &prod], in_waves("12s", json!({})));
    let daemon = env.start_daemon(&[]).await;
    let before = wait_until(async || soak_left(&daemon).await, |left| left.as_secs() < 10).await;
    daemon.kill().await;
    let stored =
        env.run_json(&["status"], 0).await["rollouts"][0]["waves"][0]["soakRemainingSeconds"].as_f64().unwrap();
    let stored = Duration::from_secs_f64(stored);
    assert!(!stored.is_zero() && stored <= before);

    proxy.set_disconnected(true);
    let daemon = env.start_daemon(&[]).await;
    let tries = proxy.requests().len();
    wait_until(async || proxy.requests().len(), |now| *now > tries + 4).await;
    assert_eq!(soak_left(&daemon).await, stored);
    wait_until(
        async || daemon.wait_for_run("Progressing Soaking").await,
        |run| run["message"].to_string().contains("health unknown: canary"),
    )
    .await;
    prod.assert_only_read().await;
    let back_at = jiff::Timestamp::now();
    proxy.set_disconnected(false);
    let started_at = parse_time(&daemon.wait_for_upgrade("prod", "Upgraded").await["startedAt"]);
    assert!(started_at >= back_at + stored);
}

#[tokio::test]
async fn a_wave_waits_for_approval_and_an_approval_covers_one_version() {
    let (canary, prod) = canary_and_prod().await;
    let waves = json!({"waves": [{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]});
    let env = TestEnv::new(&[&canary, &prod], rollout("1.1.0", waves.clone()));
    let status = env.run_once(3).await;
    assert_eq!(phase_and_reason(&upgrade(&status, "prod")), "Pending WaitingForApproval");
    assert_eq!(env.run(&["approve", "cart", "--wave", "prod", "--version", "1.0.9"]).await.code, 1);
    env.run_once(3).await;
    prod.assert_only_read().await;

    env.run_ok("approve cart --wave prod --version 1.1.0").await;
    env.run_once(0).await;
    env.write_fleet(&[rollout("1.2.0", waves)]);
    env.run_once(3).await;
    assert_eq!(
        (canary.versions().await, prod.versions().await),
        (vec!["1.2.0".to_owned(); 3], vec!["1.1.0".to_owned(); 3])
    );
}

#[tokio::test]
async fn an_empty_wave_and_a_cluster_in_no_wave_are_reported() {
    let (canary, prod) = canary_and_prod().await;
    let waves =
        json!({"waves": [{"name": "first", "selector": "env=dev"}, {"name": "second", "selector": "env=canary"}]});
    let env = TestEnv::new(&[&canary, &prod], rollout("1.1.0", waves));
    assert_contains_all(env.run(&["check"]).await.stderr, &["NoCanary", "in no wave, and will never start: prod"]);
    assert_eq!(phase_and_reason(&env.run_once(1).await["rollouts"][0]), "Progressing NoCanary");
    canary.assert_only_read().await;
    env.run_ok("approve cart --wave first --without-canary").await;
    let status = env.run_once(1).await;
    assert_eq!(
        [&status["rollouts"][0], &upgrade(&status, "canary"), &upgrade(&status, "prod")].map(phase_and_reason),
        ["Progressing NoWave", "Upgraded", "Pending NoWave"]
    );
}

/// One canary turns unreachable before its start, and another in mid-upgrade. After the next wave is done both are
/// reachable again. Returns their pod versions.
async fn defer_two_canaries(then: &str) -> [Vec<String>; 2] {
    let (canary, prod) = canary_and_prod().await;
    let mut early = Member::running(Backend::RealA, "canary-early", "1.0.0").await;
    let mut late = Member::running(Backend::RealB, "canary-late", "1.0.0").await;
    let proxies = [early.start_proxy().await, late.start_proxy().await];
    proxies[0].set_disconnected(true);
    late.hang_pods_on("1.1.0");
    let env =
        TestEnv::new(&[&early, &late, &canary, &prod], in_waves("0s", json!({"maxDeferred": 2, "deferAfter": "1s"})));
    let daemon = env.start_daemon(&["--probe-interval", "500ms"]).await;
    late.wait_for_pod_on("1.1.0").await;
    proxies[1].set_disconnected(true);
    daemon.wait_for_upgrade("prod", "Upgraded").await;
    assert_contains_all(&daemon.wait_for_run("Progressing Deferred").await["message"], &["canary-early, canary-late"]);

    late.unhang_pods();
    if then == "abort" {
        env.run_ok("abort cart").await;
        daemon.wait_for_upgrade("canary-late", "Cancelled Aborted").await;
    }
    let writes = proxies.each_ref().map(|proxy| proxy.writes().len());
    for proxy in &proxies {
        proxy.set_disconnected(false);
    }
    wait_until(async || daemon.metric("cluster_up", &[]).await, |up| *up == Some(4.0)).await;
    if then == "abort" {
        daemon.kill().await;
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "canary-early")), "Cancelled Aborted");
        assert_eq!(proxies.each_ref().map(|proxy| proxy.writes().len()), writes);
    } else {
        daemon.wait_for_run("Completed").await;
        assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"; 4]);
    }
    [early.versions().await, late.versions().await]
}

#[tokio::test]
async fn deferred_clusters_catch_up_when_they_are_reachable_again() {
    assert_eq!(defer_two_canaries("wait").await, [["1.1.0"; 3]; 2]);
}

#[tokio::test]
async fn deferred_clusters_get_no_write_after_an_abort() {
    assert_eq!(defer_two_canaries("abort").await, [["1.0.0"; 3], ["1.0.0", "1.0.0", "1.1.0"]]);
}

#[tokio::test]
async fn without_max_deferred_an_unreachable_canary_blocks_the_next_wave() {
    let (canary, prod) = canary_and_prod().await;
    let mut dead = Member::empty(Backend::RealA, "canary-dead").await;
    let proxy = dead.start_proxy().await;
    proxy.set_disconnected(true);
    let status = TestEnv::new(&[&canary, &dead, &prod], in_waves("0s", json!({"deferAfter": "1s"}))).run_once(3).await;
    assert_eq!(phase_and_reason(&upgrade(&status, "prod")), "Pending WaitingForWave");
    prod.assert_only_read().await;
}

#[tokio::test]
async fn a_reload_in_mid_rollout_adds_clusters_and_a_truncated_file_pauses_the_run() {
    let (canary, prod) = canary_and_prod().await;
    let joiner = Member::running(Backend::RealA, "prod-new", "1.0.0").await;
    canary.hang_pods_on("1.1.0");
    let mut env = TestEnv::empty();
    let mut versions = Vec::new();
    for (members, rollout) in [
        (&[&canary, &prod][..], in_waves("0s", json!({}))),
        (&[], rollout("1.1.0", json!({"maxConcurrent": 9}))),
        (&[&joiner], in_waves("0s", json!({}))),
    ] {
        for member in members {
            env.add_cluster(&member.name, member);
        }
        env.write_fleet(&[rollout]);
        versions.push(env.read("fleet.yaml"));
    }
    // Swaps the symlink in the way that the kubelet updates a mounted ConfigMap.
    let mount = |index: usize| {
        fs::create_dir(env.path(&format!("..{index}"))).unwrap();
        env.write(&format!("..{index}/fleet.yaml"), &versions[index]);
        symlink(format!("..{index}"), env.path("..next")).unwrap();
        fs::rename(env.path("..next"), env.path("..data")).unwrap();
    };
    fs::remove_file(env.path("fleet.yaml")).unwrap();
    symlink("..data/fleet.yaml", env.path("fleet.yaml")).unwrap();
    mount(0);
    let daemon = env.start_daemon(&[]).await;
    canary.wait_for_pod_on("1.1.0").await;

    mount(1);
    assert_contains_all(&daemon.wait_for_run("Paused GuardRemoved").await["message"], &["wave canary is gone"]);
    daemon.wait_for_upgrade("prod", "Pending GuardRemoved").await;
    mount(2);
    daemon.wait_for_upgrade("prod-new", "Pending WaitingForWave").await;
    prod.assert_only_read().await;
    canary.unhang_pods();
    daemon.wait_for_run("Completed").await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"; 3]);
}
