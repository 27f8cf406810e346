//! `after` with the scope `cluster`: each cluster takes its rollouts in order, without waiting for the fleet.

use fleetup::sim::{
    remote::{items, text},
    workload,
};
use serde_json::{Value, json};

use crate::{
    e2e::fixtures::members,
    support::{
        assert_contains_all,
        member::Member,
        test_env::{Daemon, TestEnv, parse_time, phase_and_reason, rollout},
        wait_until,
    },
};

/// No routine probe comes within a test, so every start has to follow from an event.
const NO_PROBES: &[&str] = &["--probe-interval", "1h"];

/// Two clusters with the StatefulSets `cart` and `app`. The rollout `app` comes after `cart` in each cluster.
async fn fleet(cart: Value) -> ([Member; 2], TestEnv) {
    let members = members(["one", "two"]).await;
    for member in &members {
        member.deploy(workload::stateful_set("app", "shop/app:5.0.0", 1)).await;
    }
    let env = TestEnv::new(&[&members[0], &members[1]], Value::Null);
    let app = json!({
        "name": "app",
        "driver": {"statefulSet": {"name": "app"}},
        "after": [{"rollout": "cart", "scope": "cluster"}],
    });
    env.write_fleet(&[rollout("5.1.0", app), rollout("1.1.0", cart)]);
    (members, env)
}

fn named<'a>(status: &'a Value, rollout: &str) -> &'a Value {
    items(&status["rollouts"]).find(|found| found["name"] == rollout).unwrap_or(&Value::Null)
}

fn upgrade_of(status: &Value, rollout: &str, cluster: &str) -> Value {
    items(&named(status, rollout)["upgrades"])
        .find(|upgrade| upgrade["cluster"] == cluster)
        .cloned()
        .unwrap_or_default()
}

async fn wait_for(daemon: &Daemon<'_>, rollout: &str, cluster: &str, expected: &str, words: &str) {
    wait_until(
        async || upgrade_of(&daemon.status().await, rollout, cluster),
        |upgrade| phase_and_reason(upgrade) == expected && text(&upgrade["message"]).contains(words),
    )
    .await;
}

async fn app_image(member: &Member) -> Value {
    member.get("apis/apps/v1/statefulsets/app").await["spec"]["template"]["spec"]["containers"][0]["image"].take()
}

#[tokio::test]
async fn a_cluster_goes_on_by_itself_also_after_one_edit_of_both_versions_and_a_restart() {
    let ([one, two], env) = fleet(json!({"maxConcurrent": 2})).await;
    two.hang_pods_on("1.1.0");
    let daemon = env.start_daemon(NO_PROBES).await;
    wait_for(&daemon, "app", "one", "Upgraded", "").await;
    wait_for(&daemon, "app", "two", "Pending WaitingForRollout", "rollout cart has yet to bring").await;
    assert_contains_all(env.run_ok("why two").await, &["WaitingForRollout", "cart to 1.1.0 in this cluster"]);
    wait_until(async || daemon.status().await, |status| named(status, "app")["reason"] == "WaitingForRollout").await;
    assert_eq!(app_image(&two).await, "shop/app:5.0.0");
    two.unhang_pods();
    wait_for(&daemon, "app", "two", "Upgraded", "").await;

    // `app` is first in the file, so it would get each cluster first if the last run's success counted.
    one.hang_pods_on("1.2.0");
    env.edit_fleet(|fleet| {
        fleet["rollouts"][0]["version"] = "5.2.0".into();
        fleet["rollouts"][1]["version"] = "1.2.0".into();
    });
    wait_until(async || app_image(&two).await, |image| image == "shop/app:5.2.0").await;
    daemon.kill().await;
    let daemon = env.start_daemon(NO_PROBES).await;
    wait_for(&daemon, "app", "two", "Upgraded", "").await;
    wait_for(&daemon, "app", "one", "Pending WaitingForRollout", "to 1.2.0").await;
    assert_eq!(app_image(&one).await, "shop/app:5.1.0");
    daemon.kill().await;
    one.unhang_pods();
    assert_eq!(named(&env.run_once(0).await, "app")["phase"], "Completed");
    assert_eq!(app_image(&one).await, "shop/app:5.2.0");
}

#[tokio::test]
async fn plan_starts_each_cluster_after_its_own_earlier_upgrade_and_a_failure_or_a_skip_holds_that_cluster() {
    let ([one, two], env) = fleet(json!({"maxFailures": 1})).await;
    env.patch_rollout(json!({"startWithin": "1m"}));
    let plan = env.run_json(&["plan", "--assume-duration", "10m"], 0).await;
    let time = |rollout, cluster, key: &str| parse_time(&upgrade_of(&plan, rollout, cluster)[key]);
    for cluster in ["one", "two"] {
        assert_eq!(upgrade_of(&plan, "app", cluster)["reason"], "WaitingForRollout");
        assert_eq!(time("app", cluster, "expectedStart"), time("cart", cluster, "expectedEnd"));
    }
    assert!(time("app", "one", "expectedStart") < time("cart", "two", "expectedEnd"));

    two.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let status = env.run_once(1).await;
    assert_eq!(upgrade_of(&status, "app", "one")["phase"], "Upgraded");
    assert_contains_all(&upgrade_of(&status, "app", "two")["message"], &["as Failed", "fleetup retry cart"]);
    env.run_ok("skip cart --cluster two").await;
    assert_contains_all(&upgrade_of(&env.run_once(1).await, "app", "two")["message"], &["as Skipped"]);
    assert_eq!([app_image(&one).await, app_image(&two).await], ["shop/app:5.1.0", "shop/app:5.0.0"]);
}

#[tokio::test]
async fn a_soak_holds_its_canary_and_run_once_waits_for_both_rollouts() {
    let waves = json!([{"name": "canary", "selector": "name=one", "soak": "1h"}, {"name": "prod"}]);
    let ([one, _two], env) = fleet(json!({"waves": waves})).await;
    let daemon = env.start_daemon(NO_PROBES).await;
    wait_for(&daemon, "app", "one", "Pending WaitingForRollout", "wave canary of rollout cart has to finish").await;
    assert_eq!(app_image(&one).await, "shop/app:5.0.0");
    daemon.kill().await;
    env.edit_fleet(|fleet| fleet["rollouts"][1]["waves"][0]["soak"] = "2s".into());
    assert_eq!(named(&env.run_once(0).await, "app")["phase"], "Completed");
}

#[tokio::test]
async fn an_earlier_target_whose_health_is_unknown_after_a_restart_holds_its_cluster() {
    // The exit code 127 makes a check unknown.
    let check =
        json!({"command": {"name": "smoke", "run": ["sh", "-c", "! test -e lost-{{ cluster.name }} || exit 127"]}});
    let ([one, two], env) = fleet(json!({"checks": [check], "deferAfter": "3s"})).await;
    env.patch_rollout(json!({"paused": true}));
    assert_eq!(named(&env.run_once(3).await, "cart")["phase"], "Completed");

    env.write("lost-one", "");
    env.patch_rollout(json!({"paused": false}));
    let waiting = upgrade_of(&env.run_once(3).await, "app", "one");
    assert_eq!(phase_and_reason(&waiting), "Pending WaitingForRollout");
    assert_contains_all(&waiting["message"], &["not known to be healthy", "127"]);
    assert_eq!([app_image(&one).await, app_image(&two).await], ["shop/app:5.0.0", "shop/app:5.1.0"]);
    std::fs::remove_file(env.path("lost-one")).unwrap();
    env.edit_fleet(|fleet| fleet["rollouts"][1]["deferAfter"] = "30m".into());
    env.run_once(0).await;
}
