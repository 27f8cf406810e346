//! Canaries that go down, or leave their wave or run, after they have shown a problem with the version.

use serde_json::{Value, json};

use crate::support::{
    api_proxy::ApiProxy,
    assert_contains_all,
    member::{Backend, Member},
    test_env::{Daemon, TestEnv, rollout, upgrade},
    wait_until,
};

/// A canary wave of the clusters `kept` and `lost`, and then the cluster `prod`. The proxy is in front of `lost`.
async fn fleet_with_two_canaries(soak: &str) -> (TestEnv, [Member; 3], ApiProxy) {
    let kept = Member::running(Backend::Simulated, "kept", "1.0.0").await;
    let mut lost = Member::running(Backend::Simulated, "lost", "1.0.0").await;
    let prod = Member::running(Backend::Simulated, "prod", "1.0.0").await;
    let proxy = lost.start_proxy().await;
    let extra = json!({
        "waves": [{"name": "canary", "selector": "env!=prod", "soak": soak}, {"name": "prod"}],
        "maxConcurrent": 2, "maxDeferred": 1, "deferAfter": "1s", "faultyFor": "1h", "progressDeadline": "2h",
    });
    (TestEnv::new(&[&kept, &lost, &prod], rollout("1.1.0", extra)), [kept, lost, prod], proxy)
}

/// Drops `lost` and shortens the soak in one edit, and returns the clusters as they were.
fn drop_lost_canary(env: &TestEnv) -> Value {
    let mut clusters = Value::Null;
    env.edit_fleet(|fleet| {
        clusters = fleet["clusters"].clone();
        fleet["clusters"].as_array_mut().unwrap().retain(|cluster| cluster["name"] != "lost");
        fleet["rollouts"][0]["waves"][0]["soak"] = json!("1s");
    });
    clusters
}

/// Waits until the lost canary is all that keeps its wave from passing.
async fn wait_until_only_lost_canary_blocks(daemon: &Daemon<'_>) {
    let wave = async || daemon.status().await["rollouts"][0]["waves"][0].clone();
    let wave = wait_until(wave, |wave| wave["message"].to_string().contains("when they left it")).await;
    assert_contains_all(&wave["message"], &["lost", "fleetup skip cart --cluster"]);
    daemon.wait_for_upgrade("prod", "Pending UpgradedUnhealthy").await;
}

#[tokio::test]
async fn a_canary_that_leaves_the_fleet_during_an_incident_blocks_the_run_until_it_is_skipped() {
    let (env, [_kept, lost, prod], _proxy) = fleet_with_two_canaries("1h").await;
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Progressing Soaking").await;
    lost.break_pod("cart-0").await;
    daemon.wait_for_run("Progressing UpgradedUnhealthy").await;
    drop_lost_canary(&env);
    wait_until_only_lost_canary_blocks(&daemon).await;
    daemon.kill().await;

    assert_eq!(env.run_once(3).await["rollouts"][0]["reason"], "UpgradedUnhealthy");
    prod.assert_untouched().await;
    let wave_events = env.events("Wave").await;
    assert!(wave_events.len() < 10, "{wave_events:#?}");
    env.run_ok("skip cart --cluster lost").await;
    env.run_once(0).await;
    assert_eq!(prod.versions().await, lost.versions().await);
}

#[tokio::test]
async fn a_canary_that_leaves_the_fleet_during_an_incident_at_a_hop_has_the_incident_when_it_returns() {
    let (env, [_kept, lost, prod], _proxy) = fleet_with_two_canaries("1h").await;
    env.patch_rollout(json!({"via": ["1.0.5"]}));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Progressing Soaking").await;
    lost.break_pod("cart-0").await;
    daemon.wait_for_run("Progressing UpgradedUnhealthy").await;
    let clusters = drop_lost_canary(&env);
    wait_until_only_lost_canary_blocks(&daemon).await;
    daemon.wait_for_upgrade("kept", "Pending Soaking").await;

    env.edit_fleet(|fleet| fleet["clusters"] = clusters);
    let message = async || daemon.status().await["rollouts"][0]["message"].to_string();
    wait_until(message, |message| message.contains("are unhealthy (1,")).await;
    prod.assert_untouched().await;
}

#[tokio::test]
async fn a_healthy_canary_that_leaves_the_fleet_blocks_nothing() {
    let (env, _members, _proxy) = fleet_with_two_canaries("1h").await;
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Progressing Soaking").await;
    drop_lost_canary(&env);
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn a_canary_that_crashes_goes_down_and_leaves_the_fleet_blocks_the_run_until_it_is_skipped() {
    let (env, [_kept, lost, prod], proxy) = fleet_with_two_canaries("1s").await;
    lost.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_upgrade("lost", "Upgrading PodFaulty").await;
    proxy.set_disconnected(true);
    daemon.wait_for_upgrade("lost", "Upgrading Unreachable").await;
    drop_lost_canary(&env);
    wait_until_only_lost_canary_blocks(&daemon).await;
    // The attempt's retries back off, so these take longer than `deferAfter`.
    let failed_requests = async || daemon.metric("api_requests_total", &["unavailable"]).await.unwrap();
    let before = failed_requests().await;
    wait_until(failed_requests, |count| *count > before + 2.0).await;
    daemon.wait_for_upgrade("lost", "Upgrading Unreachable").await;
    prod.assert_untouched().await;

    env.run_ok("skip cart --cluster lost").await;
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn skip_ends_the_attempt_of_a_canary_that_has_gone_down_while_crashing_and_its_finally_hook_runs() {
    let (env, [_kept, lost, _prod], proxy) = fleet_with_two_canaries("1s").await;
    env.write_script("record", "#!/bin/sh\necho \"$@\" >> \"$(dirname \"$0\")/hooks.log\"\n");
    let hook = json!({"name": "record", "run": [env.path("record"), "{{ cluster.name }}", "{{ result }}"]});
    env.patch_rollout(json!({"hooks": {"finally": [hook]}}));
    lost.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_upgrade("lost", "Upgrading PodFaulty").await;
    proxy.set_disconnected(true);
    let waiting = daemon.wait_for_upgrade("prod", "Pending WaitingForRecovery").await;
    assert_contains_all(&waiting["message"], &["lost", "fleetup skip"]);

    env.run_ok("skip cart --cluster lost").await;
    daemon.wait_for_upgrade("lost", "Skipped").await;
    daemon.wait_for_run("Incomplete").await;
    daemon.wait_for_upgrade("prod", "Upgraded").await;
    assert_eq!(env.read("hooks.log").lines().filter(|line| *line == "lost failed").count(), 1);
    assert_eq!(env.attempts().await.iter().filter(|attempt| attempt.ends_with("failed")).count(), 1);
}

#[tokio::test]
async fn a_failed_canary_that_is_retried_and_then_leaves_the_fleet_still_blocks_the_run() {
    let (env, [_kept, lost, prod], _proxy) = fleet_with_two_canaries("1s").await;
    env.patch_rollout(json!({"faultyFor": "200ms"}));
    lost.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    env.run_once(1).await;
    env.run_ok("retry cart --cluster lost").await;
    drop_lost_canary(&env);
    assert_eq!(env.run_once(3).await["rollouts"][0]["reason"], "UpgradedUnhealthy");
    assert_contains_all(env.run_ok("status").await, &["Needs a person", "when they left it: lost"]);
    prod.assert_untouched().await;
}

/// Puts `lost` into the wave `prod`, which allows a failure.
fn relabel_lost_canary(env: &TestEnv) {
    env.edit_fleet(|fleet| {
        fleet["clusters"][1]["labels"]["env"] = json!("prod");
        fleet["rollouts"][0]["waves"][0]["soak"] = json!("1s");
        fleet["rollouts"][0]["waves"][1]["maxFailures"] = json!(1);
    });
}

#[tokio::test]
async fn a_failed_canary_that_is_moved_to_a_wave_with_a_failure_budget_still_halts_its_own_wave() {
    let (env, [_kept, lost, prod], _proxy) = fleet_with_two_canaries("1s").await;
    env.patch_rollout(json!({"faultyFor": "200ms"}));
    lost.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    env.run_once(1).await;
    relabel_lost_canary(&env);
    let status = env.run_once(1).await;
    assert_contains_all(&status["rollouts"][0]["message"], &["wave canary are over maxFailures (0): lost"]);
    prod.assert_untouched().await;

    env.run_ok("resume cart --accept-failures").await;
    let status = env.run_once(1).await;
    assert_eq!(upgrade(&status, "lost")["wave"], "prod");
    assert_eq!(upgrade(&status, "prod")["phase"], "Upgraded");
}

#[tokio::test]
async fn a_canary_that_is_moved_to_another_wave_during_an_incident_blocks_its_own_wave_until_it_recovers() {
    let (env, [_kept, lost, prod], _proxy) = fleet_with_two_canaries("1h").await;
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Progressing Soaking").await;
    lost.break_pod("cart-0").await;
    daemon.wait_for_run("Progressing UpgradedUnhealthy").await;
    relabel_lost_canary(&env);
    wait_until_only_lost_canary_blocks(&daemon).await;
    prod.assert_untouched().await;

    lost.inject(|faults| faults.broken_pods.clear());
    lost.pods().delete("cart-0", &Default::default()).await.unwrap();
    env.patch_rollout(json!({"faultyFor": "200ms"}));
    daemon.wait_for_run("Completed").await;
    wait_until(async || upgrade(&daemon.status().await, "lost"), |lost| lost["wave"] == "prod").await;
}

#[tokio::test]
async fn a_canary_that_is_down_after_an_incident_outlasts_a_rename_and_a_change_of_version_and_back() {
    let rename = [json!({"name": "basket"})];
    let change_and_back = [json!({"version": "1.2.0", "paused": true}), json!({"version": "1.1.0", "paused": false})];
    for (name, edits) in [("basket", &rename[..]), ("cart", &change_and_back[..])] {
        let (env, [_kept, lost, prod], proxy) = fleet_with_two_canaries("1h").await;
        let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
        daemon.wait_for_run("Progressing Soaking").await;
        lost.break_pod("cart-0").await;
        daemon.wait_for_run("Progressing UpgradedUnhealthy").await;
        proxy.set_disconnected(true);
        daemon.kill().await;

        env.edit_fleet(|fleet| fleet["rollouts"][0]["waves"][0]["soak"] = json!("1s"));
        let mut status = Value::Null;
        for edit in edits {
            env.patch_rollout(edit.clone());
            status = env.run_once(if edit["paused"] == true { 3 } else { 1 }).await;
        }
        assert_eq!(status["rollouts"][0]["reason"], "FailedBefore", "{name}");
        prod.assert_untouched().await;

        env.run_ok(&format!("retry {name} --all-clusters")).await;
        env.start_daemon(&["--probe-interval", "1s"]).await.wait_for_upgrade("prod", "Upgraded").await;
    }
}
