//! Gates that close while hooks run, and attempts that end early.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{calls, env_with_hooks, hook, member, remove, shell_hook, wait_for_call, wait_for_message};
use crate::{
    conformance::scenarios::prepare,
    e2e::fixtures::switched_check,
    support::{
        api_proxy::Intercept,
        assert_contains_all,
        member::{Backend, Member},
        targets::{Fixture, cluster::CommandFixture, operator::HelmRelease},
        test_env::upgrade,
        wait_until,
    },
};

const WITHDRAWN: [&str; 2] = ["ticket", "close|ticket-out|failed"];

#[tokio::test]
async fn a_pause_a_freeze_or_a_vanished_hook_during_before_withdraws_the_attempt_and_closes_its_ticket() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({}));
    env.write("hold-ticket", "");
    let daemon = env.start_daemon(&[]).await;
    let end_ticket = async |expected| {
        remove(&env, "hold-ticket");
        daemon.wait_for_upgrade("one", expected).await;
        env.write("hold-ticket", "");
    };
    wait_for_call(&env, "ticket").await;
    env.run_ok("pause cart").await;
    end_ticket("Pending Paused").await;
    env.run_ok("resume cart").await;

    wait_for_call(&env, "ticket").await;
    env.freeze();
    end_ticket("Pending Frozen").await;
    env.unfreeze();

    wait_for_call(&env, "ticket").await;
    env.patch_rollout(json!({"hooks": {"finally": null}}));
    end_ticket("Pending GuardRemoved").await;
    assert_eq!(calls(&env), [WITHDRAWN; 3].concat());
    member.assert_untouched().await;

    remove(&env, "hold-ticket");
    env.patch_rollout(json!({"removed": ["hook/close"]}));
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(calls(&env)[6..], ["ticket", "smoke"]);
}

#[tokio::test]
async fn before_hooks_that_outlast_every_window_end_the_upgrade_until_a_window_is_widened() {
    let member = member().await;
    let hooks = json!({"before": [hook("ticket", &[]), shell_hook("backup", "sleep 16")]});
    let env = env_with_hooks(&member, json!({"hooks": hooks}));
    let set_window = |from, to| {
        let time = |seconds| (Timestamp::now() + SignedDuration::from_secs(seconds)).strftime("%H:%M:%S").to_string();
        env.edit_fleet(|fleet| fleet["windows"] = json!([{"name": "short", "from": time(from), "to": time(to)}]));
    };
    set_window(1, 15);
    let daemon = env.start_daemon(&[]).await;
    let breached = daemon.wait_for_upgrade("one", "Failed WindowBreached").await;
    assert_contains_all(&breached["message"], &["the before hooks took 1", "widen a window"]);
    assert_eq!(calls(&env), WITHDRAWN);
    member.assert_untouched().await;

    set_window(-60, 3600);
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_target_or_a_check_that_recovers_soon_after_before_repeats_no_hook() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({"checks": [switched_check()]}));
    env.write("hold-ticket", "");
    let daemon = env.start_daemon(&[]).await;
    wait_for_call(&env, "ticket").await;
    env.write("bad", "");
    member.break_pod("cart-1").await;
    remove(&env, "hold-ticket");
    super::wait_for_message(&daemon, "cart-1").await;
    member.inject(|faults| faults.broken_pods.clear());
    super::wait_for_message(&daemon, "checkout is down").await;
    member.assert_untouched().await;
    remove(&env, "bad");
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(calls(&env), ["ticket", "smoke", "close|ticket-out|succeeded"]);
}

#[tokio::test]
async fn hooks_that_break_a_check_each_time_back_off() {
    let member = member().await;
    let hooks = json!({
        "before": [shell_hook("break", "echo break >>calls; test -e mended || touch bad")],
        "finally": [shell_hook("mend", "rm -f bad")],
    });
    let env = env_with_hooks(&member, json!({"deferAfter": "1s", "checks": [switched_check()], "hooks": hooks}));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    let waiting = daemon.wait_for_upgrade("one", "Pending HookBackOff").await;
    assert_contains_all(&waiting["message"], &["2 attempts", "checkout is down"]);
    assert_eq!(calls(&env), ["break", "break"]);
    env.write("mended", "");
    env.run_ok("retry cart --cluster one").await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn finally_runs_for_an_attempt_that_is_superseded_aborted_or_removed() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({"hooks": {"finally": [hook("close", &["{{ to }}", "{{ result }}"])]}}));
    env.write("hold-ticket", "");
    let daemon = env.start_daemon(&[]).await;
    let wait_for_calls = async |count| wait_until(async || calls(&env), |calls| calls.len() == count).await;
    let set_version = async |version| {
        env.patch_rollout(json!({"version": version}));
        wait_until(async || daemon.status().await, |status| status["rollouts"][0]["version"] == version).await;
    };
    member.hang_pods_on("1.2.0");
    wait_for_calls(1).await;
    set_version("1.2.0").await;
    remove(&env, "hold-ticket");

    member.wait_for_pod_on("1.2.0").await;
    env.run_ok("pause cart").await;
    daemon.wait_for_upgrade("one", "Upgrading Paused").await;
    env.run_ok("abort cart").await;
    daemon.wait_for_upgrade("one", "Cancelled").await;
    assert_eq!(calls(&env), ["ticket", "close|1.1.0|failed", "ticket", "close|1.2.0|failed"]);
    drop(daemon);

    let member = super::member().await;
    let env = env_with_hooks(&member, json!({}));
    env.write("hold-ticket", "");
    let daemon = env.start_daemon(&[]).await;
    wait_for_call(&env, "ticket").await;
    env.write_fleet(&[]);
    remove(&env, "hold-ticket");
    wait_until(async || upgrade(&daemon.status().await, "one"), |upgrade| upgrade["phase"] != "Upgrading").await;
    assert_eq!(calls(&env), WITHDRAWN);
    member.assert_untouched().await;
}

#[tokio::test]
async fn a_canary_that_has_failed_its_after_hook_is_verified_again_in_a_later_run() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = env_with_hooks(&member, json!({}));
    env.write("fail-smoke", "");
    env.run_once(1).await;
    env.patch_rollout(json!({"version": "1.1.1", "paused": true}));
    env.run_once(3).await;
    env.patch_rollout(json!({"version": "1.1.0", "paused": false}));
    assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "Pending");

    env.run_ok("retry cart --all-clusters").await;
    assert_eq!(upgrade(&env.run_once(1).await, "one")["reason"], "HookFailed");
    assert_eq!(calls(&env).iter().filter(|call| *call == "smoke").count(), 2);
}

#[tokio::test]
async fn an_abort_ends_a_paused_attempt_that_only_its_after_hooks_are_left_of() {
    let hooks = json!({"after": [shell_hook("smoke", "echo smoke >>calls")], "finally": [shell_hook("close", "echo {{ result }} >>calls")]});
    let (member, _proxy, env) =
        prepare::<HelmRelease>(Backend::Simulated, HelmRelease::FROM, json!({"hooks": hooks})).await;
    member.hang_pods_on(HelmRelease::TO);
    let daemon = env.start_daemon(&[]).await;
    wait_for_message(&daemon, "is not done").await;
    env.run_ok("pause cart").await;
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgrading Paused").await;
    env.run_ok("abort cart").await;
    daemon.wait_for_upgrade("one", "Failed Aborted").await;
    assert_eq!(calls(&env), ["failed"]);
}

#[tokio::test]
async fn a_freeze_between_the_before_hooks_and_the_drivers_program_withdraws_the_attempt() {
    let hooks = json!({"before": [shell_hook("backup", "echo backup >>calls")]});
    let (_member, proxy, env) =
        prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({"hooks": hooks})).await;
    let intercepted = proxy.intercept(CommandFixture::OPENING_WRITE, Intercept::DropResponse);
    let daemon = env.start_daemon(&[]).await;
    intercepted.await;
    daemon.kill().await;
    env.freeze();
    let frozen = env.run(&["run", "--once", "--timeout", "3s", "-o", "json"]).await;
    assert_eq!(upgrade(&serde_json::from_str(&frozen.stdout).unwrap(), "one")["phase"], "Pending");
    env.unfreeze();
    env.run_once(0).await;
    assert_eq!(calls(&env), ["backup", "backup"]);
}

#[tokio::test]
async fn a_pause_does_not_withdraw_an_attempt_whose_start_write_has_landed_unseen() {
    let mut member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let proxy = member.start_proxy().await;
    let env = env_with_hooks(&member, json!({}));
    let intercepted = proxy.intercept(("PATCH", "/statefulsets/cart"), Intercept::DropResponse);
    let daemon = env.start_daemon(&[]).await;
    intercepted.await;
    daemon.kill().await;
    env.run_ok("pause --all").await;

    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading Paused").await;
    env.run_ok("resume --all").await;
    daemon.wait_for_run("Completed").await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
    assert_eq!(env.read("calls"), "ticket\nsmoke\nclose|ticket-out|succeeded\n");
}
