//! `pause`, `resume`, `abort`, `retry`, `skip` and `rollback`, through the daemon and into the store.

use fleetup::sim::workload;
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, http_client, parse_time, phase_and_reason, rollout, upgrade},
    member::{Backend, Member, STATEFUL_SET_PATH},
    wait_until,
};

async fn crashing(backend: Backend, name: &str) -> Member {
    let member = Member::running(backend, name, "1.0.0").await;
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    member
}

#[tokio::test]
async fn a_pause_is_durable_is_on_the_record_and_holds_only_its_own_target() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.deploy(workload::stateful_set("till", "shop/till:7.0.0", 1)).await;
    member.hang_pods_on("1.1.0");
    let mut lab = TestEnv::new(&[&member], Value::Null);
    lab.variables.push(("USER", "oncall".into()));
    lab.write_fleet(&[
        rollout("1.1.0", json!({})),
        rollout("7.0.1", json!({"name": "till", "driver": {"statefulSet": {"name": "till"}}})),
    ]);
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    lab.run_ok("pause cart --reason incident").await;
    member.unhang_pods();
    wait_until(async || lab.attempts().await, |attempts| attempts == &["1.0.0 1.1.0 -", "7.0.0 7.0.1 succeeded"]).await;
    daemon.kill().await;

    assert_contains_all(&upgrade(&lab.run_once(3).await, "one")["message"], &["oncall", "incident"]);
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);
    lab.run_ok("resume cart --reason over").await;
    lab.run_once(0).await;
    assert_contains_all(
        lab.run(&["history"]).await.stdout,
        &["Pause: by token local for oncall: incident", "Resume: by oncall: over"],
    );
}

#[tokio::test]
async fn the_kill_switch_holds_automatic_rollbacks_too() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"rollback": "auto"})));
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    lab.run_ok("pause --all").await;
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    wait_until(
        async || daemon.wait_for_upgrade("one", "RollingBack").await,
        |it| it["blockers"][1]["reason"] == "Paused",
    )
    .await;
    daemon.kill().await;
    assert!(lab.run_once(1).await["paused"]["by"].is_string());
    assert_eq!(
        member.get(STATEFUL_SET_PATH).await["spec"]["template"]["spec"]["containers"][0]["image"],
        "shop/cart:1.1.0"
    );

    let daemon = lab.start_daemon(&[]).await;
    lab.run_ok("resume --all").await;
    daemon.wait_for_upgrade("one", "RolledBack").await;
}

#[tokio::test]
async fn retry_tries_again_and_skip_leaves_out() {
    let (flaky, skipped) =
        (crashing(Backend::RealA, "flaky").await, Member::running(Backend::RealB, "skipped", "1.0.0").await);
    let lab = TestEnv::new(&[&flaky, &skipped], rollout("1.1.0", json!({"rollback": "auto"})));
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("flaky", "RolledBack").await;
    flaky.inject(|faults| faults.crashing.clear());
    for (command, code, words) in [
        ("retry cart --cluster skipped", 1, "only what has failed"),
        ("retry cart --cluster nobody", 2, "flaky"),
        ("retry kart --all-clusters", 2, "there are: cart"),
        ("retry cart", 2, "--all-clusters"),
        ("resume cart", 1, "over maxFailures"),
    ] {
        let finished = lab.run(&command.split(' ').collect::<Vec<_>>()).await;
        assert_eq!(finished.code, code, "{command}");
        assert_contains_all(finished.stderr, &[words]);
    }
    lab.run_ok("skip cart --cluster skipped --reason rebuilt").await;
    lab.run_ok("retry cart --cluster flaky").await;
    daemon.wait_for_run("Incomplete").await;
    skipped.assert_only_read().await;
    assert_eq!(lab.attempts().await, ["1.0.0 1.1.0 rolled_back", "1.0.0 1.1.0 succeeded"]);
    assert_eq!(flaky.get(STATEFUL_SET_PATH).await["metadata"]["annotations"], Value::Null);
    assert_contains_all(lab.run(&["history", "--cluster", "skipped"]).await.stdout, &["Skip: by token local: rebuilt"]);
    lab.run_ok("retry cart --wave all").await;
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn allow_unhealthy_rolls_a_fix_onto_a_broken_cluster_unready_pods_first() {
    let member = crashing(Backend::RealB, "one").await;
    let (log, lab) = (member.log_pods().await, TestEnv::new(&[&member], rollout("1.1.0", json!({}))));
    lab.run_once(1).await;
    lab.write_fleet(&[rollout("1.1.1", json!({}))]);
    let daemon = lab.start_daemon(&[]).await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Pending Unhealthy").await["message"], &["--allow-unhealthy"]);
    // The command follows the edit at once, and is meant for it.
    lab.write_fleet(&[rollout("1.1.2", json!({}))]);
    lab.run_ok("retry cart --cluster one --allow-unhealthy --version 1.1.2").await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    let seen = log.history().await;
    assert_eq!(seen.taken_down, ["cart-2@1.0.0", "cart-2@1.1.0", "cart-1@1.0.0", "cart-0@1.0.0"]);
    assert_eq!(
        (seen.max_unavailable, &member.get(STATEFUL_SET_PATH).await["spec"]["updateStrategy"]["type"]),
        (1, &json!("RollingUpdate"))
    );
}

#[tokio::test]
async fn a_whole_run_rolls_back_through_its_waves_in_reverse() {
    let members = [
        Member::running(Backend::RealA, "canary", "1.0.0").await,
        Member::running(Backend::RealB, "staging", "1.0.5").await,
        Member::running(Backend::RealA, "prod", "1.0.0").await,
    ];
    let waves = json!([{"name": "canary", "selector": "env=canary"}, {"name": "staging", "selector": "env=staging"}, {"name": "prod", "approval": true}]);
    let lab = TestEnv::new(&members.each_ref(), rollout("1.1.0", json!({"waves": waves})));
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_run("Progressing WaitingForApproval").await;
    lab.run_ok("pause cart").await;
    lab.run_ok("rollback cart --all-clusters --reason regression").await;
    let status = json!({"rollouts": [daemon.wait_for_run("RolledBack Aborted").await]});
    let [canary, staging] = ["canary", "staging"].map(|name| upgrade(&status, name));
    assert!(parse_time(&staging["completedAt"]) <= parse_time(&canary["startedAt"]));
    assert_eq!([phase_and_reason(&canary), phase_and_reason(&staging)], ["RolledBack Recalled"; 2]);
    assert_eq!(lab.attempts().await[2..], ["1.1.0 1.0.5 rolled_back", "1.1.0 1.0.0 rolled_back"]);
    assert_eq!([members[0].versions().await, members[1].versions().await], [["1.0.0"; 3], ["1.0.5"; 3]]);
    daemon.wait_for_upgrade("prod", "Cancelled Aborted").await;
    members[2].assert_only_read().await;
}

#[tokio::test]
async fn a_freeze_holds_the_rollback_of_a_success_but_not_of_a_failure() {
    let (well, failed) =
        (Member::running(Backend::RealA, "well", "1.0.0").await, crashing(Backend::RealB, "failed").await);
    let mut lab = TestEnv::new(&[&well, &failed], rollout("1.1.0", json!({})));
    lab.run_once(1).await;
    lab.extra_keys = json!({"freezes": [{"name": "sale", "from": "2020-01-01", "to": "2999-01-01"}]});
    lab.write_fleet(&[rollout("1.1.0", json!({}))]);
    lab.run_ok("rollback cart --wave all").await;
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("failed", "RolledBack Recalled").await;
    daemon.wait_for_upgrade("well", "RollingBack Frozen").await;
    assert_eq!([well.versions().await, failed.versions().await], [["1.1.0"; 3], ["1.0.0"; 3]]);
    assert_eq!(failed.get(STATEFUL_SET_PATH).await["spec"]["updateStrategy"]["type"], "RollingUpdate");
}

#[tokio::test]
async fn going_back_in_the_file_takes_back_a_paused_upgrade_without_finishing_it() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let (log, lab) = (member.log_pods().await, TestEnv::new(&[&member], rollout("1.1.0", json!({}))));
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    lab.run_ok("pause cart").await;
    member.unhang_pods();
    lab.write_fleet(&[rollout("1.0.0", json!({}))]);
    wait_until(async || daemon.wait_for_upgrade("one", "Pending Paused").await, |it| it["run"] == 2).await;
    lab.run_ok("resume cart --version 1.0.0").await;
    daemon.wait_for_run("Completed").await;
    assert_eq!(log.history().await.taken_down, ["cart-2@1.0.0", "cart-2@1.1.0"]);
}

#[tokio::test]
async fn steering_always_needs_an_operators_token() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let mut lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"upgradeAt": "2999-01-01T00:00:00Z"})));
    lab.variables.extend([("LOOK", "may-look-at-the-fleet".into()), ("STEER", "may-steer-the-fleet".into())]);
    lab.write(
        "settings.toml",
        "tokens = [{name = 'page', role = 'viewer', env = 'LOOK'}, {name = 'ci', role = 'operator', env = 'STEER'}]",
    );
    let daemon = lab.start_daemon(&["--settings", "settings.toml"]).await;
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
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    lab.run_ok("pause cart").await;
    lab.run_ok("rollback cart --all-clusters").await;
    daemon.wait_for_run("RolledBack Aborted").await;
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn what_was_in_flight_when_its_run_was_rolled_back_goes_back_without_waiting_for_a_probe() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"stableFor": "5s"})));
    let daemon = lab.start_daemon(&["--probe-interval", "1h"]).await;
    daemon.wait_for_upgrade("one", "Upgrading Stabilizing").await;
    lab.run_ok("rollback cart --all-clusters").await;
    daemon.wait_for_upgrade("one", "RolledBack Recalled").await;
}

#[tokio::test]
async fn a_rollback_and_its_halt_outlast_a_gap_in_the_file_until_the_cluster_is_skipped() {
    let (canary, prod) = (
        Member::running(Backend::RealA, "canary", "1.0.0").await,
        Member::running(Backend::RealB, "prod", "1.0.0").await,
    );
    let cart = [rollout(
        "1.1.0",
        json!({"waves": [{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]}),
    )];
    let mut lab = TestEnv::new(&[&canary, &prod], cart[0].clone());
    lab.run_once(3).await;
    lab.run_ok("rollback cart --cluster canary").await;
    lab.run_ok("approve cart --wave prod").await;
    lab.remove_cluster("canary");
    lab.write_fleet(&cart);
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "prod")), "Pending Halted");
    prod.assert_only_read().await;

    let daemon = lab.start_daemon(&[]).await;
    lab.run_ok("skip cart --cluster canary").await;
    daemon.wait_for_upgrade("prod", "Upgraded").await;
}
