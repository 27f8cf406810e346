//! The process: panics, signals, its state folder, its logs and who may ask it.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, rollout},
    member::{Backend, Member},
    wait_until,
};

async fn idle() -> (Member, TestEnv) {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    (member, lab)
}

#[tokio::test]
async fn any_actor_that_panics_is_rebuilt_and_counted_and_the_upgrade_goes_on() {
    // How often each passes its fail point first, so that the panic comes in mid-upgrade where it can.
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
        let (log, mut lab) = (member.log_pods().await, TestEnv::new(&[&member], rollout("1.1.0", json!({}))));
        lab.variables.push(("FAILPOINTS", format!("{actor}={passes}*off->1*panic")));
        let daemon = lab.start_daemon(&[]).await;
        daemon.wait_for_upgrade("one", "Upgraded").await;
        assert_eq!(daemon.metric("actor_restarts_total", &[&format!("\"{actor}\"")]).await, Some(1.0), "{actor}");
        assert_eq!(daemon.metric("upgrades_total", &["succeeded"]).await, Some(1.0), "{actor}");
        assert_eq!(log.history().await.taken_down, ["cart-2@1.0.0", "cart-1@1.0.0", "cart-0@1.0.0"], "{actor}");
        assert_eq!(lab.attempts().await, ["1.0.0 1.1.0 succeeded"], "{actor}");
    }
}

#[tokio::test]
async fn sigterm_in_mid_upgrade_stops_cleanly_and_loses_nothing() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = lab.start_daemon(&["--log-format", "json"]).await;
    member.wait_for_pod_on("1.1.0").await;
    let started = daemon.wait_for_upgrade("one", "Upgrading").await["startedAt"].clone();
    daemon.signal("TERM").await;
    assert_eq!(daemon.exit_code().await, Some(0));

    let logs: Vec<Value> = lab.read("daemon.log").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let write = logs.iter().find(|line| line["kind"] == "Write").unwrap();
    assert_eq!([&write["span"]["cluster"], &write["span"]["rollout"]], ["one", "cart"]);

    member.unhang_pods();
    assert_eq!(lab.run_once(0).await["rollouts"][0]["upgrades"][0]["startedAt"], started);
}

#[tokio::test]
async fn a_second_daemon_on_one_state_folder_is_refused() {
    let (_member, lab) = idle().await;
    let daemon = lab.start_daemon(&[]).await;
    let second = lab.run(&["run"]).await;
    assert_eq!(second.code, 1);
    assert_contains_all(second.stderr, &["already running", ".fleetup"]);
    daemon.wait_for_upgrade("one", "UpToDate").await;
    assert_eq!([daemon.text("/healthz").await, daemon.text("/readyz").await], ["ok\n"; 2]);
}

#[tokio::test]
async fn an_idle_daemon_writes_nothing_to_its_store() {
    let (_member, lab) = idle().await;
    let daemon = lab.start_daemon(&["--probe-interval", "100ms"]).await;
    wait_until(async || daemon.status().await, |status| status["rollouts"][0]["phase"] == "Completed").await;
    let (stored, probes) = (fs::read(lab.path(".fleetup/fleetup.db-wal")).unwrap(), async || {
        daemon.metric("api_requests_total", &["get"]).await.unwrap()
    });
    let before = probes().await;
    wait_until(probes, |now| *now > before + 3.0).await;
    assert!(fs::read(lab.path(".fleetup/fleetup.db-wal")).unwrap() == stored);
}

#[tokio::test]
async fn the_api_needs_a_token_unless_the_host_is_local() {
    let (_member, lab) = idle().await;
    let daemon = lab.start_daemon(&[]).await;
    let made = lab.read(".fleetup/token");
    assert_eq!(fs::metadata(lab.path(".fleetup/token")).unwrap().permissions().mode() & 0o777, 0o600);
    for (path, token, expected) in [
        ("/api/v1/status", "wrong", 401),
        ("/api/v1/history", "", 401),
        ("/api/v1/status", made.trim(), 200),
        ("/api/v1/history?limit=many", made.trim(), 400),
        ("/metrics", "", 200),
        ("/readyz", "", 200),
    ] {
        let answer = daemon.request(path).header("host", "fleet.example").bearer_auth(token).send().await.unwrap();
        assert_eq!(answer.status(), expected, "{path} {token}");
    }
    daemon.kill().await;

    lab.write("secret", "let-me-read-the-status\n");
    lab.write("settings.toml", "tokens = [{name = 'grafana', role = 'viewer', file = 'secret'}]");
    let daemon = lab.start_daemon(&["--settings", "settings.toml"]).await;
    for (token, expected) in [("let-me-read-the-status", 200), (made.trim(), 401)] {
        let answer =
            daemon.request("/api/v1/status").header("host", "fleet.example").bearer_auth(token).send().await.unwrap();
        assert_eq!(answer.status(), expected);
    }
}
