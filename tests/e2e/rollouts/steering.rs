//! `pause`, `resume`, `abort`, `retry`, `skip` and `rollback`, through the daemon and into the store.

use fleetup::sim::workload;
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member, STATEFUL_SET_PATH},
    test_env::{TestEnv, http_client, parse_time, phase_and_reason, rollout, upgrade},
    wait_until,
};

async fn crashing_member(backend: Backend, name: &str) -> Member {
    let member = Member::running(backend, name, "1.0.0").await;
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    member
}

#[tokio::test]
async fn a_pause_is_durable_is_recorded_and_blocks_only_its_own_rollout() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.deploy(workload::stateful_set("till", "shop/till:7.0.0", 1)).await;
    member.hang_pods_on("1.1.0");
    let mut env = TestEnv::new(&[&member], Value::Null);
    env.variables.push(("USER", "oncall".into()));
    env.write_fleet(&[
        rollout("1.1.0", json!({})),
        rollout("7.0.1", json!({"name": "till", "driver": {"statefulSet": {"name": "till"}}})),
    ]);
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    env.run_ok("pause cart --reason incident").await;
    member.unhang_pods();
    wait_until(async || env.attempts().await, |attempts| attempts == &["1.0.0 1.1.0 -", "7.0.0 7.0.1 succeeded"]).await;
    daemon.kill().await;

    assert_contains_all(&upgrade(&env.run_once(3).await, "one")["message"], &["oncall", "incident"]);
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);
    env.run_ok("resume cart --reason over").await;
    env.run_once(0).await;
    assert_contains_all(
        env.run(&["history"]).await.stdout,
        &["Pause: by token local for oncall: incident", "Resume: by oncall: over"],
    );
}

#[tokio::test]
async fn pause_all_blocks_automatic_rollbacks_too() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"rollback": "auto"})));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    env.run_ok("pause --all").await;
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    wait_until(
        async || daemon.wait_for_upgrade("one", "RollingBack").await,
        |upgrade| upgrade["blockers"][1]["reason"] == "Paused",
    )
    .await;
    daemon.kill().await;
    assert!(env.run_once(1).await["paused"]["by"].is_string());
    assert_eq!(
        member.get(STATEFUL_SET_PATH).await["spec"]["template"]["spec"]["containers"][0]["image"],
        "shop/cart:1.1.0"
    );

    let daemon = env.start_daemon(&[]).await;
    env.run_ok("resume --all").await;
    daemon.wait_for_upgrade("one", "RolledBack").await;
}

#[tokio::test]
async fn retry_starts_a_new_attempt_and_skip_leaves_a_cluster_out() {
    let flaky = crashing_member(Backend::RealA, "flaky").await;
    let skipped = Member::running(Backend::RealB, "skipped", "1.0.0").await;
    let env = TestEnv::new(&[&flaky, &skipped], rollout("1.1.0", json!({"rollback": "auto"})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("flaky", "RolledBack").await;
    flaky.inject(|faults| faults.crashing.clear());
    for (command, code, words) in [
        ("retry cart --cluster skipped", 1, "only an upgrade that has failed"),
        ("retry cart --cluster nobody", 2, "flaky"),
        ("retry kart --all-clusters", 2, "there are: cart"),
        ("retry cart", 2, "--all-clusters"),
        ("resume cart", 1, "over maxFailures"),
    ] {
        let output = env.run(&command.split(' ').collect::<Vec<_>>()).await;
        assert_eq!(output.code, code, "{command}");
        assert_contains_all(output.stderr, &[words]);
    }
    env.run_ok("skip cart --cluster skipped --reason rebuilt").await;
    env.run_ok("retry cart --cluster flaky").await;
    daemon.wait_for_run("Incomplete").await;
    skipped.assert_only_read().await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 rolled_back", "1.0.0 1.1.0 succeeded"]);
    assert_eq!(flaky.get(STATEFUL_SET_PATH).await["metadata"]["annotations"], Value::Null);
    assert_contains_all(env.run(&["history", "--cluster", "skipped"]).await.stdout, &["Skip: by token local: rebuilt"]);
    env.run_ok("retry cart --wave all").await;
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn a_fix_goes_onto_a_cluster_that_the_failed_version_broke_unready_pods_first() {
    let member = crashing_member(Backend::RealB, "one").await;
    let log = member.log_pods().await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.run_once(1).await;
    env.write_fleet(&[rollout("1.1.1", json!({}))]);
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    let history = log.history().await;
    assert_eq!(history.taken_down, ["cart-2@1.0.0", "cart-2@1.1.0", "cart-1@1.0.0", "cart-0@1.0.0"]);
    assert_eq!(
        (history.max_unavailable, &member.get(STATEFUL_SET_PATH).await["spec"]["updateStrategy"]["type"]),
        (1, &json!("RollingUpdate"))
    );
}

#[tokio::test]
async fn a_retry_right_after_an_edit_applies_to_the_edited_version() {
    let member = crashing_member(Backend::Simulated, "one").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"rollback": "auto"})));
    env.run_once(1).await;
    member.inject(|faults| faults.crashing.clear());
    env.patch_rollout(json!({"version": "1.0.0"}));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_run("Completed").await;
    env.patch_rollout(json!({"version": "1.1.0"}));
    env.run_ok("retry cart --all-clusters").await;
    assert_eq!(daemon.wait_for_upgrade("one", "Upgraded").await["to"], "1.1.0");
}

#[tokio::test]
async fn a_whole_run_rolls_back_through_its_waves_in_reverse() {
    let members = [
        Member::running(Backend::RealA, "canary", "1.0.0").await,
        Member::running(Backend::RealB, "staging", "1.0.5").await,
        Member::running(Backend::RealA, "prod", "1.0.0").await,
    ];
    let waves = json!([{"name": "canary", "selector": "env=canary"}, {"name": "staging", "selector": "env=staging"}, {"name": "prod", "approval": true}]);
    let env = TestEnv::new(&members.each_ref(), rollout("1.1.0", json!({"waves": waves})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_run("Progressing WaitingForApproval").await;
    env.run_ok("pause cart").await;
    env.run_ok("rollback cart --all-clusters --reason regression").await;
    let status = json!({"rollouts": [daemon.wait_for_run("RolledBack Aborted").await]});
    let [canary, staging] = ["canary", "staging"].map(|name| upgrade(&status, name));
    assert!(parse_time(&staging["completedAt"]) <= parse_time(&canary["startedAt"]));
    assert_eq!([phase_and_reason(&canary), phase_and_reason(&staging)], ["RolledBack Recalled"; 2]);
    assert_eq!(env.attempts().await[2..], ["1.1.0 1.0.5 rolled_back", "1.1.0 1.0.0 rolled_back"]);
    assert_eq!([members[0].versions().await, members[1].versions().await], [["1.0.0"; 3], ["1.0.5"; 3]]);
    daemon.wait_for_upgrade("prod", "Cancelled Aborted").await;
    members[2].assert_only_read().await;
}

#[tokio::test]
async fn a_freeze_blocks_the_rollback_of_a_success_but_not_of_a_failure() {
    let healthy = Member::running(Backend::RealA, "well", "1.0.0").await;
    let failed = crashing_member(Backend::RealB, "failed").await;
    let mut env = TestEnv::new(&[&healthy, &failed], rollout("1.1.0", json!({})));
    env.run_once(1).await;
    env.extra_keys = json!({"freezes": [{"name": "sale", "from": "2020-01-01", "to": "2999-01-01"}]});
    env.write_fleet(&[rollout("1.1.0", json!({}))]);
    env.run_ok("rollback cart --wave all").await;
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("failed", "RolledBack Recalled").await;
    daemon.wait_for_upgrade("well", "RollingBack Frozen").await;
    assert_eq!([healthy.versions().await, failed.versions().await], [["1.1.0"; 3], ["1.0.0"; 3]]);
    assert_eq!(failed.get(STATEFUL_SET_PATH).await["spec"]["updateStrategy"]["type"], "RollingUpdate");
}

#[tokio::test]
async fn reverting_the_fleet_file_rolls_back_a_paused_upgrade_without_finishing_it() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let log = member.log_pods().await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    env.run_ok("pause cart").await;
    member.unhang_pods();
    env.write_fleet(&[rollout("1.0.0", json!({}))]);
    wait_until(async || daemon.wait_for_upgrade("one", "Pending Paused").await, |upgrade| upgrade["run"] == 2).await;
    env.run_ok("resume cart --version 1.0.0").await;
    daemon.wait_for_run("Completed").await;
    assert_eq!(log.history().await.taken_down, ["cart-2@1.0.0", "cart-2@1.1.0"]);
}

#[tokio::test]
async fn steering_always_needs_a_token_with_the_operator_role() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let mut env = TestEnv::new(&[&member], rollout("1.1.0", json!({"upgradeAt": "2999-01-01T00:00:00Z"})));
    env.variables.extend([("LOOK", "may-look-at-the-fleet".into()), ("STEER", "may-steer-the-fleet".into())]);
    env.write(
        "settings.toml",
        "tokens = [{name = 'page', role = 'viewer', env = 'LOOK'}, {name = 'ci', role = 'operator', env = 'STEER'}]",
    );
    let daemon = env.start_daemon(&["--settings", "settings.toml"]).await;
    for (route, token, body, expected) in [
        ("rollouts/cart/pause", "", "", 401),
        ("pause", "may-look-at-the-fleet", "", 403),
        ("rollouts/cart/explode", "may-steer-the-fleet", "", 404),
        ("rollouts/cart/pause", "may-steer-the-fleet", r#"{"raeson": "x"}"#, 400),
        ("rollouts/cart/pause", "may-steer-the-fleet", r#"{"cluster": "one"}"#, 400),
        ("rollouts/cart/pause", "may-steer-the-fleet", r#"{"version": "9"}"#, 409),
        ("rollouts/cart/abort", "may-steer-the-fleet", r#"{"reason": "withdrawn", "version": "1.1.0"}"#, 200),
    ] {
        let request =
            http_client().post(format!("http://{}/api/v1/{route}", daemon.address)).bearer_auth(token).body(body);
        assert_eq!(request.send().await.unwrap().status(), expected, "{route} {body}");
    }
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Cancelled Aborted").await["message"],
        &["token ci", "withdrawn"],
    );
}

#[tokio::test]
async fn a_paused_upgrade_whose_pod_hangs_can_be_rolled_back() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    env.run_ok("pause cart").await;
    env.run_ok("rollback cart --all-clusters").await;
    daemon.wait_for_run("RolledBack Aborted").await;
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn an_upgrade_in_flight_follows_a_rollback_of_its_run_without_waiting_for_a_probe() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"stableFor": "5s"})));
    let daemon = env.start_daemon(&["--probe-interval", "1h"]).await;
    daemon.wait_for_upgrade("one", "Upgrading Stabilizing").await;
    env.run_ok("rollback cart --all-clusters").await;
    daemon.wait_for_upgrade("one", "RolledBack Recalled").await;
}

#[tokio::test]
async fn the_halt_after_a_rollback_stays_when_the_cluster_leaves_the_file_until_it_is_skipped() {
    let canary = Member::running(Backend::RealA, "canary", "1.0.0").await;
    let prod = Member::running(Backend::RealB, "prod", "1.0.0").await;
    let cart = [rollout(
        "1.1.0",
        json!({"waves": [{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]}),
    )];
    let mut env = TestEnv::new(&[&canary, &prod], cart[0].clone());
    env.run_once(3).await;
    env.run_ok("rollback cart --cluster canary").await;
    env.run_ok("approve cart --wave prod").await;
    env.remove_cluster("canary");
    env.write_fleet(&cart);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "prod")), "Pending Halted");
    prod.assert_only_read().await;

    let daemon = env.start_daemon(&[]).await;
    env.run_ok("skip cart --cluster canary").await;
    daemon.wait_for_upgrade("prod", "Upgraded").await;
}

#[tokio::test]
async fn an_aborted_run_completes_no_wave_and_cannot_be_resumed() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let waves = json!([{"name": "prod", "approval": true}]);
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"waves": waves})));
    env.run_once(3).await;
    env.run_ok("abort cart").await;
    assert_eq!(env.run_once(1).await["rollouts"][0]["waves"][0]["phase"], "Pending");
    let refused = env.run(&["resume", "cart"]).await;
    assert_eq!(refused.code, 1);
    assert_contains_all(refused.stderr, &["rollout cart has ended", "a change of version starts a new run"]);
}
