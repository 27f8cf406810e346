//! /metrics, as a real Prometheus sees it.

use std::process::Command;

use serde_json::json;

use crate::support::{
    member::{Backend, Member},
    programs,
    prometheus::Prometheus,
    test_env::{TestEnv, parse_time, rollout},
    wait_until,
};

fn lint(env: &TestEnv, metrics: String) {
    env.write("scraped", metrics);
    let mut promtool = Command::new(programs::find("promtool"));
    let output =
        promtool.args(["check", "metrics"]).stdin(std::fs::File::open(env.path("scraped")).unwrap()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn prometheus_scrapes_upgrade_results_and_they_survive_a_restart() {
    let minor = Member::running(Backend::RealA, "minor", "1.3.0").await;
    let patch = Member::running(Backend::RealB, "patch", "1.4.0").await;
    let bad = Member::running(Backend::RealA, "bad", "1.4.1").await;
    bad.inject(|faults| faults.crashing.extend(["1.4.2".into()]));
    minor.hang_pods_on("1.4.2");
    let check =
        json!({"workloads": {"name": "shop", "namespace": "{{ cluster.labels.namespace }}", "statefulSets": ["cart"]}});
    let cart = rollout("1.4.2", json!({"rollback": "auto", "checks": [check]}));
    let mut env = TestEnv::new(&[&minor, &patch, &bad], cart.clone());
    let daemon = env.start_daemon(&[]).await;
    let prometheus = Prometheus::start(&daemon.address, json!([]));

    prometheus.wait_for_value(r#"fleetup_upgrades_total{stream="y",result="succeeded"}"#, "0").await;
    prometheus
        .wait_for_value(
            r#"count(fleetup_upgrade_start_timestamp_seconds and fleetup_upgrade_progress_ratio{cluster="minor"})"#,
            "1",
        )
        .await;
    lint(&env, daemon.text("/metrics").await);
    minor.unhang_pods();
    for (query, expected) in [
        (r#"fleetup_upgrades_total{rollout="cart",driver="statefulSet",stream="z",result="rolled_back"}"#, "1"),
        (r#"changes(fleetup_upgrades_total{stream="y",result="succeeded"}[10m])"#, "1"),
        (r#"fleetup_upgrade_duration_seconds_bucket{stream="z",result="succeeded",le="+Inf"}"#, "1"),
        (r#"fleetup_upgrade_result{cluster="minor",preceding_version="1.3.0",version="1.4.2",stream="y"}"#, "1"),
        (r#"fleetup_upgrade_result{cluster="bad",stream="z"}"#, "0"),
        (r#"fleetup_upgrade_phase{cluster="bad",phase="RolledBack",reason="PodFaulty"}"#, "1"),
        (r#"fleetup_version_info{cluster="bad",version="1.4.1"}"#, "1"),
        (r#"fleetup_health_condition{cluster="bad",component="shop",condition="Degraded"}"#, "1"),
        (r#"fleetup_rollout_phase{phase="Halted"}"#, "1"),
        (r#"fleetup_rollout_upgrades{phase="Upgraded"}"#, "2"),
        ("sum(fleetup_cluster_up)", "3"),
        ("count(fleetup_upgrade_phase)", "3"),
        ("absent(fleetup_upgrade_progress_ratio)", "1"),
    ] {
        prometheus.wait_for_value(query, expected).await;
    }
    let scraped = daemon.text("/metrics").await;
    lint(&env, scraped.clone());
    daemon.kill().await;

    let results = |text: &str| {
        text.lines().filter(|line| line.starts_with("fleetup_upgrade")).map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(results(&env.start_daemon(&[]).await.text("/metrics").await), results(&scraped));
    env.remove_cluster("patch");
    env.write_fleet(&[cart]);
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || daemon.text("/metrics").await, |text| !text.contains("cluster=\"patch\"")).await;
}

const INCIDENT: &str = "upgrade_incident_start_timestamp_seconds";

#[tokio::test]
async fn an_incident_has_a_series_while_it_lasts_even_in_a_completed_run() {
    let member = Member::running(Backend::Simulated, "one", "1.1.0").await;
    let check = json!({"command": {"run": ["test", "!", "-e", "sick"]}});
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [check]})));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Completed").await;
    assert_eq!(daemon.metric(INCIDENT, &[]).await, None);

    env.write("sick", "");
    let since = parse_time(&daemon.wait_for_upgrade("one", "UpToDate Unhealthy").await["incident"]["since"]);
    let start = wait_until(async || daemon.metric(INCIDENT, &[r#"excused="false""#]).await, Option::is_some).await;
    assert!((start.unwrap() - since.as_duration().as_secs_f64()).abs() < 0.01);
    wait_until(async || daemon.metric("rollout_reason", &["UpgradedUnhealthy"]).await, Option::is_some).await;
    assert_eq!(daemon.metric("rollout_phase", &["Completed"]).await, Some(1.0));
    assert_eq!(daemon.metric("validation_failed", &[]).await, Some(0.0));
    lint(&env, daemon.text("/metrics").await);

    env.run_ok("skip cart --cluster one").await;
    wait_until(async || daemon.metric(INCIDENT, &[r#"excused="true""#]).await, Option::is_some).await;
    wait_until(async || daemon.metric("rollout_reason", &[]).await, Option::is_none).await;
    std::fs::remove_file(env.path("sick")).unwrap();
    wait_until(async || daemon.metric(INCIDENT, &[]).await, Option::is_none).await;
}

#[tokio::test]
async fn a_failure_on_probation_changes_the_result_and_counts_no_second_attempt() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let check = json!({"command": {"run": ["test", "!", "-e", "sick"]}});
    let settings =
        json!({"checks": [check], "failAfter": "1s", "rollback": "auto", "waves": [{"name": "canary", "soak": "1h"}]});
    let env = TestEnv::new(&[&member], rollout("1.1.0", settings));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    wait_until(async || daemon.metric("upgrade_result", &[]).await, |result| *result == Some(1.0)).await;

    env.write("sick", "");
    wait_until(async || daemon.metric("upgrade_result", &[]).await, |result| *result == Some(0.0)).await;
    std::fs::remove_file(env.path("sick")).unwrap();
    wait_until(async || daemon.metric("upgrade_phase", &["RolledBack", "SoakFailed"]).await, Option::is_some).await;
    assert_eq!(daemon.metric("upgrade_result", &[r#",version="1.1.0""#]).await, Some(0.0));
    assert_eq!(daemon.metric("upgrades_total", &[]).await, Some(1.0));
    assert_eq!(daemon.metric(INCIDENT, &[]).await, None);
}
