//! Hooks that are programs: their order, their failures, and their output.

use serde_json::json;

use super::{calls, env_with_hooks, hook, member, remove, shell_hook, wait_for_call, wait_for_message};
use crate::{
    conformance::scenarios::prepare,
    support::{
        assert_contains_all,
        control_plane::DAEMON_TOKEN,
        member::Backend,
        targets::{Fixture, cluster::CommandFixture},
        test_env::{phase_and_reason, upgrade},
    },
};

#[tokio::test]
async fn with_every_default_hooks_run_once_in_order_and_never_in_a_plan_or_for_a_target_on_the_version() {
    let member = member().await;
    let ticket = hook("ticket", &["{{ cluster.name }} {{ from }}", "{{ to }}"]);
    let env = env_with_hooks(
        &member,
        json!({"stableFor": null, "faultyFor": null, "hooks": {"before": [ticket, hook("backup", &[])]}}),
    );
    assert_contains_all(
        env.run_ok("plan").await,
        &["one: hooks: ticket (before), backup (before), smoke (after), close (finally)"],
    );
    assert_eq!(upgrade(&env.run_json(&["plan"], 0).await, "one")["hooks"][3]["name"], "close");
    member.assert_only_read().await;

    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    let expected = ["ticket|one 1.0.0|1.1.0", "backup", "smoke", "close|ticket-out|succeeded"];
    assert_eq!(calls(&env), expected);
    assert_contains_all(
        env.run_ok("history").await,
        &["the before hook ticket has started", "ticket: ticket-out", "the finally hook close has succeeded"],
    );

    std::fs::remove_dir_all(env.path(".fleetup")).unwrap();
    assert!(!env.run_ok("plan").await.contains("hooks:"));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "UpToDate");
    assert_eq!(calls(&env), expected);
}

#[tokio::test]
async fn a_failed_before_hook_writes_nothing_and_every_finally_hook_still_runs() {
    let member = member().await;
    let before = ["ticket", "backup", "unreached"].map(|name| hook(name, &[]));
    let close = hook("close", &["{{ hooks.ticket.output }}", "{{ hooks.unreached.output }}", "{{ result }}"]);
    let env = env_with_hooks(
        &member,
        json!({"rollback": "auto", "hooks": {"before": before, "finally": [hook("notify", &[]), close]}}),
    );
    env.write("fail-backup", "");
    env.write("fail-notify", "");
    let daemon = env.start_daemon(&[]).await;
    let failed = daemon.wait_for_upgrade("one", "Failed HookFailed").await;
    assert_contains_all(&failed["message"], &["the before hook backup failed", "exit status: 3", "backup is broken"]);
    assert_eq!(calls(&env), ["ticket", "backup", "notify", "close|ticket-out||failed"]);
    assert_eq!(daemon.metric("upgrade_phase", &["reason=\"HookFailed\""]).await, Some(1.0));
    member.assert_untouched().await;

    remove(&env, "fail-backup");
    env.run_ok("retry cart --cluster one").await;
    let upgraded = daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_contains_all(&upgraded["warnings"], &["the finally hook notify failed"]);
    assert_eq!(
        calls(&env)[4..],
        ["ticket", "backup", "unreached", "smoke", "notify", "close|ticket-out|unreached-out|succeeded"]
    );
}

#[tokio::test]
async fn a_failed_after_hook_fails_the_upgrade_until_a_retry_passes_it() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({}));
    env.write("fail-smoke", "");
    for _ in 0..2 {
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed HookFailed");
    }
    env.run_ok("retry cart --cluster one").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed HookFailed");
    remove(&env, "fail-smoke");
    env.run_ok("retry cart --cluster one").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    let attempt = |result| ["ticket".to_owned(), "smoke".into(), format!("close|ticket-out|{result}")];
    assert_eq!(calls(&env), ["failed", "failed", "succeeded"].map(attempt).concat());
}

#[tokio::test]
async fn output_is_passed_on_as_one_redacted_text_and_never_as_a_fragment() {
    let member = member().await;
    let ticket = shell_hook(
        "ticket",
        r#"printf '{%s to }} $(id) "a b" ' '{'; grep -o 'daemon-[a-z]*' "$KUBECONFIG"; echo noise >&2"#,
    );
    let close = hook("close", &["{{ hooks.ticket.output }}", "{{ hooks.long.output }}"]);
    let before = [ticket, shell_hook("unused", "seq 10000"), shell_hook("long", "seq 10000")];
    let env = env_with_hooks(&member, json!({"hooks": {"before": before, "finally": [close]}}));
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_contains_all(&failed["message"], &["hook long failed", "a later hook needs its output", "4096 bytes"]);
    assert_eq!(calls(&env), [r#"close|{{ to }} $(id) "a b" [hidden]|"#]);
    let output = env.events("Output").await;
    assert_eq!(output.iter().filter(|line| line.starts_with("unused: ")).count(), 40);
    assert!(output.contains(&"ticket: noise".to_owned()) && !output.concat().contains(DAEMON_TOKEN), "{output:?}");
}

#[tokio::test]
async fn a_hook_is_stopped_by_its_timeout_and_not_by_the_progress_deadline() {
    let member = member().await;
    let mut smoke = shell_hook("smoke", "trap 'echo stopping; exit' TERM; sleep 600 & wait");
    smoke["timeout"] = "11s".into();
    let hooks = json!({"before": [shell_hook("ticket", "sleep 11")], "after": [smoke]});
    let env = env_with_hooks(&member, json!({"progressDeadline": "10s", "hooks": hooks}));
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed HookFailed");
    assert_contains_all(&failed["message"], &["the after hook smoke", "killed after 11s", "stopping"]);
}

#[tokio::test]
async fn a_program_that_cannot_run_blocks_the_start() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({}));
    env.write("plain", "");
    for (program, expected) in [
        ("./absent", "there is no program"),
        ("./plain", "is not executable"),
        ("hook", "write ./hook"),
        ("./{{ cluster.labels.team }}", "needs the label"),
    ] {
        env.patch_rollout(json!({"hooks": {"finally": [{"name": "close", "run": [program]}]}}));
        assert_contains_all(env.plan_blockers().await, &["Invalid: the finally hook close cannot run", expected]);
    }
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Pending Invalid");
    assert_eq!(env.read("calls"), "");
    member.assert_only_read().await;
}

#[tokio::test]
async fn an_override_has_its_own_hooks_and_each_hop_runs_them() {
    let member = member().await;
    let hooks = json!({"before": [hook("own", &["{{ from }}", "{{ to }}"])]});
    let env =
        env_with_hooks(&member, json!({"via": ["1.0.5"], "overrides": [{"selector": "env=one", "hooks": hooks}]}));
    env.write("hold-own", "");
    let daemon = env.start_daemon(&[]).await;
    wait_for_call(&env, "own").await;
    wait_for_message(&daemon, "the before hook own is running").await;
    assert_contains_all(env.run_ok("why one").await, &["the before hook own is running", "before own (running)"]);
    remove(&env, "hold-own");
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(calls(&env), ["own|1.0.0|1.0.5", "own|1.0.5|1.1.0"]);
}

#[tokio::test]
async fn hooks_run_around_a_driver_s_own_program() {
    let log = |name| shell_hook(name, &format!("echo {name} {{{{ to }}}} >>calls"));
    let hooks = json!({"before": [log("before")], "after": [log("after")], "finally": [log("finally")]});
    let (_member, _proxy, env) =
        prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({"hooks": hooks})).await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_eq!(calls(&env), ["before", "after", "finally"].map(|name| format!("{name} {}", CommandFixture::TO)));
}
