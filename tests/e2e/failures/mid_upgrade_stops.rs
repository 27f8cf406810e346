//! A half-done upgrade replaces no more pods once it is stopped, and its timers survive a restart of the daemon.

use std::time::Duration;

use serde_json::json;

use crate::e2e::fixtures::members;
use crate::support::{
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

#[tokio::test]
async fn a_rollback_an_abort_or_another_version_stops_an_upgrade_before_its_next_pod() {
    for action in ["rollback cart --all-clusters", "rollback cart --cluster one", "abort cart", "version"] {
        let [one] = members(["one"]).await;
        let env = TestEnv::new(&[&one], rollout("1.1.0", json!({})));
        let log = one.log_pods().await;
        one.hang_pods_on("1.1.0");
        let daemon = env.start_daemon(&[]).await;
        one.wait_for_pod_on("1.1.0").await;
        if action == "version" {
            env.patch_rollout(json!({"version": "1.2.0"}));
            wait_until(async || daemon.status().await["rollouts"][0]["run"].take(), |run| *run == 2).await;
        } else {
            env.run_ok(action).await;
        }
        one.unhang_pods();
        let (end, versions) = match action {
            "abort cart" => ("Cancelled Aborted", ["1.0.0", "1.0.0", "1.1.0"]),
            "version" => ("Upgraded", ["1.2.0"; 3]),
            _ => ("RolledBack Recalled", ["1.0.0"; 3]),
        };
        daemon.wait_for_upgrade("one", end).await;
        assert_eq!(one.versions().await, versions, "{action}");
        let taken_down = log.history().await.taken_down;
        assert!(
            !taken_down.iter().any(|pod| ["cart-1@1.1.0", "cart-0@1.1.0"].contains(&pod.as_str())),
            "{action}: {taken_down:?}"
        );
    }
}

#[tokio::test]
async fn a_daemon_that_restarts_in_a_freeze_evicts_nothing_until_the_freeze_ends() {
    let [one] = members(["one"]).await;
    let env = TestEnv::new(&[&one], rollout("1.1.0", json!({})));
    one.hang_pods_on("1.1.0");
    let daemon = env.start_daemon(&[]).await;
    one.wait_for_pod_on("1.1.0").await;
    daemon.kill().await;
    env.freeze();
    one.unhang_pods();
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading Frozen").await;
    assert_eq!(one.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);
    env.edit_fleet(|fleet| fleet["freezes"] = json!([]));
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_daemon_that_restarts_outside_the_window_continues_only_after_a_short_downtime() {
    for (downtime, expected) in [("+1m", "Upgraded"), ("+10m", "Upgrading OutsideWindow")] {
        let [one] = members(["one"]).await;
        let env = TestEnv::new(&[&one], rollout("1.1.0", json!({})));
        one.hang_pods_on("1.1.0");
        let daemon = env.start_daemon(&[]).await;
        one.wait_for_pod_on("1.1.0").await;
        daemon.kill().await;
        let hour = |ahead: i8| format!("{:02}:00", (jiff::Zoned::now().in_tz("UTC").unwrap().hour() + ahead) % 24);
        env.edit_fleet(|fleet| {
            fleet["windows"] = json!([{"name": "later", "from": hour(6), "to": hour(7), "timezone": "UTC"}])
        });
        one.unhang_pods();
        env.write("clock", downtime);
        let daemon = env.spawn_daemon(env.set_clock_by_file(&mut env.command(&["run"])));
        daemon.wait_for_upgrade("one", expected).await;
    }
}

#[tokio::test]
async fn faulty_for_accumulates_across_daemon_restarts() {
    let [one] = members(["one"]).await;
    one.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let env = TestEnv::new(&[&one], rollout("1.1.0", json!({"faultyFor": "10s"})));
    let run_daemon_briefly = async || {
        let daemon = env.start_daemon(&[]).await;
        // The daemon is killed after this time, whether or not the upgrade has failed.
        tokio::time::timeout(Duration::from_secs(6), daemon.wait_for_upgrade("one", "Failed")).await.ok();
        daemon.kill().await;
        phase_and_reason(&upgrade(&env.run_json(&["status"], 0).await, "one"))
    };
    wait_until(run_daemon_briefly, |state| state == "Failed PodFaulty").await;
}
