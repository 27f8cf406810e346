//! The daemon process: panics, signals, the state folder, logs and API tokens.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, rollout},
    wait_until,
};

async fn idle_fleet() -> (Member, TestEnv) {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    (member, env)
}

#[tokio::test]
async fn an_actor_that_panics_is_restarted_and_counted_and_the_upgrade_continues() {
    // How often each actor passes its fail point before the panic, so that the panic comes in mid-upgrade where
    // possible.
    let actors = [
        ("upgrader", 2),
        ("cluster", 6),
        ("admission", 3),
        ("supervisor", 0),
        ("scheduler", 0),
        ("validator", 0),
        ("result_metrics", 9),
        ("fleet_metrics", 9),
    ];
    for (actor, passes) in actors {
        let member = Member::running(Backend::RealA, "one", "1.0.0").await;
        let log = member.log_pods().await;
        let mut env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
        env.variables.push(("FAILPOINTS", format!("{actor}={passes}*off->1*panic")));
        let daemon = env.start_daemon(&[]).await;
        daemon.wait_for_upgrade("one", "Upgraded").await;
        assert_eq!(daemon.metric("actor_restarts_total", &[&format!("\"{actor}\"")]).await, Some(1.0), "{actor}");
        assert_eq!(daemon.metric("upgrades_total", &["succeeded"]).await, Some(1.0), "{actor}");
        assert_eq!(log.history().await.taken_down, ["cart-2@1.0.0", "cart-1@1.0.0", "cart-0@1.0.0"], "{actor}");
        assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"], "{actor}");
    }
}

#[tokio::test]
async fn sigterm_in_mid_upgrade_stops_cleanly_and_loses_nothing() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&["--log-format", "json"]).await;
    member.wait_for_pod_on("1.1.0").await;
    let started = daemon.wait_for_upgrade("one", "Upgrading").await["startedAt"].clone();
    daemon.signal("TERM").await;
    assert_eq!(daemon.exit_code().await, Some(0));

    let logs: Vec<Value> = env.read("daemon.log").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let write = logs.iter().find(|line| line["kind"] == "Write").unwrap();
    assert_eq!([&write["span"]["cluster"], &write["span"]["rollout"]], ["one", "cart"]);

    member.unhang_pods();
    assert_eq!(env.run_once(0).await["rollouts"][0]["upgrades"][0]["startedAt"], started);
}

#[tokio::test]
async fn a_second_daemon_on_one_state_folder_is_refused() {
    let (_member, env) = idle_fleet().await;
    let daemon = env.start_daemon(&[]).await;
    let second = env.run(&["run"]).await;
    assert_eq!(second.code, 1);
    assert_contains_all(second.stderr, &["already running", ".fleetup"]);
    daemon.wait_for_upgrade("one", "UpToDate").await;
    assert_eq!([daemon.text("/healthz").await, daemon.text("/readyz").await], ["ok\n"; 2]);
}

#[tokio::test]
async fn an_idle_daemon_writes_nothing_to_its_store() {
    let (_member, env) = idle_fleet().await;
    let daemon = env.start_daemon(&["--probe-interval", "100ms"]).await;
    wait_until(async || daemon.status().await, |status| status["rollouts"][0]["phase"] == "Completed").await;
    let stored = fs::read(env.path(".fleetup/fleetup.db-wal")).unwrap();
    let probes = async || daemon.metric("api_requests_total", &["get"]).await.unwrap();
    let before = probes().await;
    wait_until(probes, |now| *now > before + 3.0).await;
    assert!(fs::read(env.path(".fleetup/fleetup.db-wal")).unwrap() == stored);
}

#[tokio::test]
async fn the_api_needs_a_token_unless_the_host_is_local() {
    let (_member, env) = idle_fleet().await;
    let daemon = env.start_daemon(&[]).await;
    let generated_token = env.read(".fleetup/token");
    assert_eq!(fs::metadata(env.path(".fleetup/token")).unwrap().permissions().mode() & 0o777, 0o600);
    for (path, token, expected) in [
        ("/api/v1/status", "wrong", 401),
        ("/api/v1/history", "", 401),
        ("/api/v1/status", generated_token.trim(), 200),
        ("/api/v1/history?limit=many", generated_token.trim(), 400),
        ("/metrics", "", 200),
        ("/readyz", "", 200),
    ] {
        let response = daemon.request(path).header("host", "fleet.example").bearer_auth(token).send().await.unwrap();
        assert_eq!(response.status(), expected, "{path} {token}");
    }
    daemon.kill().await;

    env.write("secret", "let-me-read-the-status\n");
    env.write("settings.toml", "tokens = [{name = 'grafana', role = 'viewer', file = 'secret'}]");
    let daemon = env.start_daemon(&["--settings", "settings.toml"]).await;
    for (token, expected) in [("let-me-read-the-status", 200), (generated_token.trim(), 401)] {
        let response =
            daemon.request("/api/v1/status").header("host", "fleet.example").bearer_auth(token).send().await.unwrap();
        assert_eq!(response.status(), expected);
    }
}
