//! Hooks across a killed daemon, a killed shim and an outage.

use serde_json::json;

use super::{calls, env_with_hooks, member, remove, wait_for_call, wait_for_message};
use crate::support::{
    assert_contains_all,
    test_env::{phase_and_reason, upgrade},
    wait_until,
};

#[tokio::test]
async fn each_kind_of_hook_outlives_a_killed_daemon_and_runs_once() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({}));
    for name in ["ticket", "smoke", "close"] {
        env.write(&format!("hold-{name}"), "");
    }
    let mut daemon = env.start_daemon(&[]).await;
    for name in ["ticket", "smoke", "close"] {
        wait_for_call(&env, name).await;
        daemon.kill().await;
        daemon = env.start_daemon(&[]).await;
        wait_for_message(&daemon, &format!("hook {name} is running")).await;
        // This time the hook ends while no daemon runs.
        daemon.kill().await;
        remove(&env, &format!("hold-{name}"));
        daemon = env.start_daemon(&[]).await;
    }
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(calls(&env), ["ticket", "smoke", "close|ticket-out|succeeded"]);
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
}

#[tokio::test]
async fn a_lost_outcome_holds_the_upgrade_until_a_retry_and_rolls_nothing_back() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({"rollback": "auto"}));
    for file in ["lose-ticket", "lose-smoke", "lose-close"] {
        env.write(file, "");
    }
    for (name, version) in [("ticket", "1.0.0"), ("smoke", "1.1.0")] {
        for _ in 0..2 {
            let lost = upgrade(&env.run_once(1).await, "one");
            assert_eq!(phase_and_reason(&lost), "Failed OutcomeUnknown");
            assert_contains_all(&lost["message"], &[&format!("hook {name} is lost"), "fleetup retry"]);
        }
        assert_eq!(member.versions().await, [version; 3]);
        remove(&env, &format!("lose-{name}"));
        env.run_ok("retry cart --cluster one").await;
    }
    assert_contains_all(&upgrade(&env.run_once(0).await, "one")["warnings"], &["the finally hook close is lost"]);
    let expected = "ticket close||failed ticket smoke close|ticket-out|failed ticket smoke close|ticket-out|succeeded";
    assert_eq!(calls(&env).join(" "), expected);
}

#[tokio::test]
async fn a_jump_of_the_clock_does_not_end_the_wait_for_a_hook_of_an_earlier_daemon() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({}));
    env.write("hold-ticket", "");
    let daemon = env.start_daemon(&[]).await;
    wait_for_call(&env, "ticket").await;
    daemon.kill().await;
    env.write("clock", "+3h");
    let mut command = env.command(&["run"]);
    let daemon = env.spawn_daemon(env.set_clock_by_file(&mut command));
    // The resumed attempt has looked for its hook several times when it renews its Lease for the second time.
    let renewals = async || daemon.metric("api_requests_total", &["update", "\"ok\""]).await.unwrap_or(0.0);
    let state = async || (renewals().await, phase_and_reason(&upgrade(&daemon.status().await, "one")));
    let (_, phase) = wait_until(state, |(renewals, phase)| *renewals >= 2.0 || phase.starts_with("Failed")).await;
    assert_eq!(phase, "Upgrading InProgress");
    remove(&env, "hold-ticket");
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(calls(&env), ["ticket", "smoke", "close|ticket-out|succeeded"]);
}

#[tokio::test]
async fn a_program_that_outlives_its_shim_is_not_started_a_second_time_beside_itself() {
    let member = member().await;
    let script = "echo ticket >>calls; test -e hold || exit 0; kill -9 $PPID; while test -e hold; do sleep 0.1; done";
    let ticket = json!({"name": "ticket", "run": ["sh", "-c", script], "timeout": "8s"});
    let env = env_with_hooks(&member, json!({"hooks": {"before": [ticket]}}));
    env.write("hold", "");
    let daemon = env.start_daemon(&[]).await;
    let lost = daemon.wait_for_upgrade("one", "Failed OutcomeUnknown").await;
    assert_contains_all(&lost["message"], &["still running after its timeout"]);
    env.run_ok("retry cart --cluster one").await;
    wait_for_message(&daemon, "its program from an earlier attempt is still running").await;
    assert_eq!(calls(&env), ["ticket", "close||failed"]);
    remove(&env, "hold");
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_short_outage_or_a_broken_fleet_file_repeats_no_before_hook() {
    let mut member = member().await;
    let proxy = member.start_proxy().await;
    let env = env_with_hooks(&member, json!({}));
    env.write("hold-ticket", "");
    let daemon = env.start_daemon(&[]).await;
    wait_for_call(&env, "ticket").await;
    proxy.set_disconnected(true);
    daemon.wait_for_upgrade("one", "Upgrading Unreachable").await;
    let fleet = env.read("fleet.yaml");
    env.write("fleet.yaml", "{");
    remove(&env, "hold-ticket");
    proxy.set_disconnected(false);
    daemon.wait_for_upgrade("one", "Upgrading FleetFileStale").await;
    member.assert_untouched().await;
    env.write("fleet.yaml", fleet);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(calls(&env), ["ticket", "smoke", "close|ticket-out|succeeded"]);
}

#[tokio::test]
async fn finally_runs_while_the_cluster_is_unreachable() {
    let mut member = member().await;
    let proxy = member.start_proxy().await;
    let env = env_with_hooks(&member, json!({"deferAfter": "1s"}));
    env.write("hold-ticket", "");
    member.hang_pods_on("1.1.0");
    let daemon = env.start_daemon(&[]).await;
    wait_for_call(&env, "ticket").await;
    proxy.set_disconnected(true);
    daemon.wait_for_upgrade("one", "Upgrading Unreachable").await;
    remove(&env, "hold-ticket");
    daemon.wait_for_upgrade("one", "Pending Unreachable").await;
    assert_eq!(calls(&env), ["ticket", "close|ticket-out|failed"]);

    proxy.set_disconnected(false);
    member.wait_for_pod_on("1.1.0").await;
    proxy.set_disconnected(true);
    daemon.wait_for_upgrade("one", "Upgrading Unreachable").await;
    env.run_ok("abort cart").await;
    daemon.wait_for_upgrade("one", "Cancelled").await;
    assert_eq!(calls(&env)[2..], ["ticket", "close|ticket-out|failed"]);
}
