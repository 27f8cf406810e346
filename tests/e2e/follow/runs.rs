//! How versions from a source become runs.

use serde_json::{Value, json};

use super::{file_source, following, planned_follow, simulated_fleet, wait_for_follow, wait_for_version};
use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    postgres::Database,
    registry::Registry,
    replicas::start_replica,
    test_env::{TestEnv, rollout},
    wait_until,
};

fn waves(soak: &str) -> Value {
    json!({"waves": [{"name": "canary", "selector": "env=canary", "soak": soak}, {"name": "prod"}]})
}

#[tokio::test]
async fn a_release_reaches_production_a_bad_one_stops_at_the_canary_and_its_fix_repairs_it_across_restarts() {
    let mut registry = Registry::start().await;
    for tag in ["1.0.0", "1.1.0", "1.1", "latest", "1.9.0-rc.1", "1.9.0-alpine", "2.0.0"] {
        registry.push("shop/cart", tag).await;
    }
    let canary = Member::running(Backend::RealA, "canary", "1.0.0").await;
    let prod = Member::running(Backend::RealB, "prod", "1.0.0").await;
    canary.inject(|faults| faults.crashing = ["1.2.0".into()].into());
    let source = json!({"image": format!("{}/shop/cart", registry.host())});
    let env = TestEnv::new(&[&canary, &prod], following(source, waves("1s")));
    let daemon = env.start_daemon(&[]).await;
    assert_eq!(wait_for_version(&daemon, "1.1.0 Completed").await["run"], 1);
    let expected = ["Chosen: 1.1.0", "2.0.0 is outside the range ~1", "1.9.0-rc.1 is a pre-release", "last read"];
    assert_contains_all(env.run_ok("status").await, &expected);

    registry.push("shop/cart", "1.2.0").await;
    wait_for_version(&daemon, "1.2.0 Halted Halted").await;
    daemon.kill().await;
    registry.stop();
    let daemon = env.start_daemon(&[]).await;
    wait_for_follow(&daemon, "nothing is taken while the source cannot be read").await;
    wait_for_version(&daemon, "1.2.0 Halted Halted").await;
    assert_eq!(daemon.metric("source_up", &[]).await, Some(0.0));
    assert!(daemon.metric("source_last_success_timestamp_seconds", &[]).await > Some(0.0));
    assert_eq!(prod.versions().await, ["1.1.0"; 3]);

    registry.restart().await;
    registry.push("shop/cart", "1.2.1").await;
    wait_for_version(&daemon, "1.2.1 Completed").await;
    assert_eq!([canary.versions().await, prod.versions().await].concat(), ["1.2.1"; 6]);
    assert_eq!(env.events("Chosen").await.len(), 3);
    assert_eq!(env.events("Edit").await, [""; 0]);
}

#[tokio::test]
async fn a_tag_that_is_pushed_again_has_to_age_again_and_a_restart_keeps_its_age() {
    let registry = Registry::start().await;
    registry.push("shop/cart", "1.1.0").await;
    let (env, member) =
        simulated_fleet(json!({"image": format!("{}/shop/cart", registry.host()), "minAge": "1h"})).await;
    let daemon = env.start_daemon(&[]).await;
    let first = wait_for_follow(&daemon, "younger than minAge").await;
    let waiting = wait_for_version(&daemon, " Progressing WaitingForVersion").await;
    assert_eq!((&waiting["run"], &first["next"]), (&json!(0), &json!("1.1.0")));
    daemon.kill().await;

    let daemon = env.start_daemon(&[]).await;
    let later = async || daemon.status().await["rollouts"][0]["follow"][0].take();
    assert_eq!(wait_until(later, |follow| follow["lastRead"] != first["lastRead"]).await["message"], first["message"]);
    registry.push("shop/cart", "1.1.0").await;
    wait_until(later, |follow| follow["message"] != first["message"]).await;
    daemon.kill().await;

    let tomorrow = (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(24)).to_string();
    let planned = env.run_json(&["plan", "--now", &tomorrow], 0).await;
    assert_eq!(planned["rollouts"][0]["upgrades"][0]["to"], "1.1.0");
    env.run_once(3).await;
    member.assert_untouched().await;
}

#[tokio::test]
async fn blocking_a_written_version_stops_before_the_next_pod_and_unblocking_needs_consent() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    env.patch_rollout(json!({"blocked": ["~1.1"]}));
    assert_contains_all(daemon.wait_for_run("Halted Blocked").await, &["these clusters have it: one"]);
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgrading Blocked").await;
    daemon.kill().await;
    env.run_once(1).await;
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);

    let daemon = env.start_daemon(&[]).await;
    env.patch_rollout(json!({"blocked": null}));
    assert_contains_all(daemon.wait_for_run("Paused GuardRemoved").await, &["no longer blocks ~1.1"]);
    env.patch_rollout(json!({"blocked": ["~1.1"], "version": "1.2.0"}));
    wait_for_version(&daemon, "1.2.0 Completed").await;
    assert_eq!(member.versions().await, ["1.2.0"; 3]);
}

#[tokio::test]
async fn follow_goes_on_from_a_written_version_and_an_abort_outlasts_a_rename() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.run_once(0).await;
    env.write("versions", "1.0.0\n1.0.9\n");
    env.write_fleet(&[following(file_source(), json!({}))]);
    assert_eq!(env.run_once(0).await["rollouts"][0]["run"], 1);

    assert_contains_all(env.run_ok("abort cart").await, &["fleetup resume cart"]);
    env.write("versions", "1.2.0\n");
    env.patch_rollout(json!({"name": "basket"}));
    let aborted = env.run_once(1).await["rollouts"][0].take();
    assert_eq!((&aborted["version"], &aborted["follow"][0]["next"]), (&json!("1.1.0"), &json!("1.2.0")));
    env.run_ok("resume basket").await;
    env.run_once(0).await;
    assert_eq!(member.versions().await, ["1.2.0"; 3]);
}

#[tokio::test]
async fn a_rollback_after_a_halt_lets_the_fix_through_and_any_other_rollback_waits_for_resume() {
    let (env, member) = simulated_fleet(file_source()).await;
    member.inject(|faults| faults.crashing = ["1.1.0".into()].into());
    env.write("versions", "1.1.0");
    env.run_once(1).await;
    env.run_ok("rollback cart --all-clusters").await;
    env.write("versions", "1.1.0\n1.2.0");
    env.run_once(0).await;

    env.run_ok("rollback cart --all-clusters").await;
    env.write("versions", "1.1.0\n1.2.0\n1.3.0");
    assert_contains_all(&env.run_once(1).await["rollouts"][0], &["RolledBack", "`fleetup resume cart`"]);
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn an_override_follows_its_own_source_and_its_failed_version_is_not_tried_again() {
    let plain = Member::running(Backend::Simulated, "plain", "1.0.0").await;
    let alpine = Member::running(Backend::Simulated, "alpine", "1.0.0-alpine").await;
    alpine.inject(|faults| faults.crashing = ["1.1.0-alpine".into()].into());
    let own = following(file_source(), json!({"follow": {"suffix": "-alpine"}}))["follow"].take();
    let overrides = json!({"overrides": [{"selector": "env=alpine", "follow": own}]});
    let env = TestEnv::new(&[&plain, &alpine], following(file_source(), overrides));
    env.write("versions", "1.1.0\n1.1.0-alpine\n");
    env.run_once(1).await;
    env.write("versions", "1.1.0\n1.1.0-alpine\n1.2.0\n");
    assert_contains_all(&env.run_once(1).await["rollouts"][0]["follow"][0], &["has to offer a later version first"]);
    env.write("versions", "1.1.0\n1.1.0-alpine\n1.2.0\n1.1.1-alpine\n");
    env.run_once(0).await;
    assert_eq!([&plain.versions().await[0], &alpine.versions().await[0]], ["1.2.0", "1.1.1-alpine"]);
}

#[tokio::test]
async fn an_exemption_applies_only_to_the_chosen_version_that_it_names() {
    let (env, member) = simulated_fleet(file_source()).await;
    env.freeze();
    env.patch_rollout(json!({"exempt": {"freezes": "all", "version": "1.1.0", "reason": "a security fix"}}));
    env.write("versions", "1.1.0");
    let daemon = env.start_daemon(&[]).await;
    wait_for_version(&daemon, "1.1.0 Completed").await;
    env.write("versions", "1.1.0\n1.2.0");
    daemon.wait_for_upgrade("one", "Pending Frozen").await;
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
}

#[tokio::test]
async fn losing_min_age_pauses_the_rollout() {
    let (env, member) = simulated_fleet(json!({"command": file_source()["command"], "minAge": "3d"})).await;
    env.write("versions", "1.1.0");
    env.run_once(3).await;
    env.patch_rollout(json!({"follow": {"minAge": null}}));
    assert_contains_all(&env.run_once(3).await["rollouts"][0], &["GuardRemoved", "`minAge: 0s`"]);
    member.assert_untouched().await;
    assert_eq!(planned_follow(&env, 0).await["chosen"], "1.1.0");
}

#[tokio::test]
async fn a_standby_that_takes_over_goes_on_from_the_version_that_the_leader_had_chosen() {
    let (env, member) = simulated_fleet(file_source()).await;
    let database = Database::create().await;
    env.write("versions", "1.1.0");
    let leader = start_replica(&env, &database.url(), &[]).await;
    wait_for_version(&leader, "1.1.0 Completed").await;
    let standby = start_replica(&env, &database.url(), &[]).await;
    env.write("versions", "1.1.0\n1.2.0");
    wait_for_version(&standby, "1.2.0 Completed").await;
    env.write("versions", "1.1.0");
    leader.kill().await;
    wait_until(async || standby.is_leader().await, |is_leader| *is_leader).await;
    assert_eq!(wait_for_version(&standby, "1.2.0 Completed").await["run"], 2);
    assert_eq!(member.versions().await, ["1.2.0"; 3]);
}

#[tokio::test]
async fn mistakes_in_follow_and_blocked_are_named() {
    let (env, _member) = simulated_fleet(file_source()).await;
    assert_contains_all(env.run_ok("check").await, &["statefulSet to ~1 of command cat on one"]);
    let without_command = |source: Value| following(source, json!({}));
    for (rollout, expected) in [
        (following(file_source(), json!({"version": "1.1.0"})), "not both"),
        (following(file_source(), json!({"follow": null})), "`version` is missing"),
        (following(file_source(), json!({"follow": {"range": null}})), "range"),
        (following(file_source(), json!({"follow": {"range": "latest"}})), "not a range"),
        (following(file_source(), json!({"follow": {"image": "cart"}})), "exactly one of"),
        (following(file_source(), json!({"follow": {"every": "0s"}})), "longer than 0"),
        (following(file_source(), json!({"allowDowngrade": true})), "never move the fleet down"),
        (following(file_source(), json!({"blocked": [">=2 <1"]})), "no version is in the range"),
        (without_command(json!({"image": "shop/cart:1.0"})), "with no tag"),
        (without_command(json!({"image": "shop/cart", "tokenEnv": "T"})), "Docker's credentials"),
        (without_command(json!({"image": "{{ cluster.name }}/cart"})), "cannot have a template"),
        (without_command(json!({"github": "https://github.test/a/b"})), "OWNER/REPO"),
        (without_command(json!({"url": "https://a:b@releases.test/stable"})), "does not belong in the URL"),
    ] {
        env.write_fleet(&[rollout]);
        let output = env.run(&["check"]).await;
        assert!(output.code == 2 && output.stderr.contains(expected), "{expected}: {}", output.stderr);
    }
}

#[tokio::test]
async fn a_rollback_goes_to_a_blocked_version_only_if_it_is_named_and_the_status_says_so() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let source = json!({"command": {"run": ["echo", "cart-1.1.0"]}, "prefix": "cart-"});
    let env = TestEnv::new(&[&member], following(source, json!({"blocked": ["1.0.0"]})));
    env.run_once(0).await;
    let refused = env.run(&["rollback", "cart", "--all-clusters"]).await;
    assert_contains_all(refused.stderr, &["one would go back to 1.0.0, which is blocked"]);

    env.run_ok("rollback cart --cluster one --to 1.0.0").await;
    assert_eq!(env.run_once(1).await["rollouts"][0]["onBlockedVersion"], json!(["one"]));
    assert_contains_all(env.run_ok("status").await, &["On a blocked version: one"]);

    env.write("fleet.yaml", env.read("fleet.yaml").replace("\"1.0.0\"", "\"cart-1.1.0\""));
    assert_contains_all(env.run(&["check"]).await.stderr, &["cart-1.1.0 would block nothing"]);
}
