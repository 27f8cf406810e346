//! One rollout for several distributions.

use serde_json::{Value, json};

use crate::{
    conformance::scenarios::prepare,
    support::{
        assert_contains_all,
        member::{Backend, Member},
        targets::{
            Fixture,
            cluster::{ClusterApiFixture, CommandFixture, K3s, kubelet_version},
        },
        test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    },
};

async fn member<F: Fixture>(name: &str, version: &str) -> Member {
    let member = Member::empty(Backend::Simulated, name).await;
    F::install(&member, version).await;
    member
}

fn mixed() -> Value {
    let overrides = json!([
        {"selector": "env=k3s", "driver": K3s::driver(), "version": K3s::TO, "via": ["v1.33.4+k3s1"]},
        {"selector": "env in (k3s, cloud)", "driver": CommandFixture::driver(), "checks": []},
    ]);
    let checks = json!([{"command": {"run": ["touch", "checked-{{ cluster.name }}"]}}]);
    let waves = json!([{"name": "canary", "selector": "name!=k3s-2"}, {"name": "prod"}]);
    let mut rollout = rollout(
        "v1.34.3",
        json!({"via": ["v1.33.4"], "overrides": overrides, "checks": checks, "waves": waves, "maxConcurrent": 3}),
    );
    rollout["driver"] = ClusterApiFixture::<true>::driver();
    rollout
}

#[tokio::test]
async fn one_rollout_takes_each_distribution_along_its_own_upgrade_path() {
    let capi = member::<ClusterApiFixture<true>>("capi", "v1.32.3").await;
    let cloud = member::<CommandFixture>("cloud", "v1.32.3").await;
    let first = member::<K3s>("k3s-1", "v1.32.3+k3s1").await;
    let second = member::<K3s>("k3s-2", "v1.32.3+k3s1").await;
    let env = TestEnv::new(&[&capi, &cloud, &first, &second], mixed());
    let plan = env.run_json(&["plan"], 0).await;
    assert_eq!(upgrade(&plan, "k3s-2")["path"], json!(["v1.33.4+k3s1", K3s::TO]));
    assert_eq!(upgrade(&plan, "cloud")["path"], json!(["v1.33.4", "v1.34.3"]));

    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_run("Completed").await;
    for (member, version) in [(&capi, "v1.34.3"), (&cloud, "v1.34.3"), (&first, K3s::TO), (&second, K3s::TO)] {
        assert_eq!(kubelet_version(member).await.unwrap(), version);
    }
    for (driver, count) in [("clusterApi", 2.0), ("command", 2.0), ("systemUpgrade", 4.0)] {
        assert_eq!(daemon.metric("upgrades_total", &[driver, "\"succeeded\""]).await, Some(count));
    }
    let attempts = env.run_json(&["history"], 0).await["attempts"].take();
    assert_eq!([&attempts[6]["cluster"], &attempts[7]["cluster"]], ["k3s-2"; 2]);
    assert_eq!(
        ["capi", "k3s-1", "cloud"].map(|name| env.path(&format!("checked-{name}")).exists()),
        [true, true, false]
    );
}

#[tokio::test]
async fn a_new_label_or_a_new_version_in_an_override_upgrades_a_cluster() {
    let (_member, _proxy, env) =
        prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({"version": CommandFixture::FROM}))
            .await;
    env.patch_rollout(json!({"overrides": [{"selector": "track=fast", "version": "v1.33.5"}]}));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "UpToDate");
    env.edit_fleet(|fleet| fleet["clusters"][0]["labels"]["track"] = "fast".into());
    env.run_once(0).await;
    env.patch_rollout(json!({"overrides": [{"selector": "track=fast", "version": CommandFixture::TO}]}));
    assert_eq!(env.run_once(0).await["rollouts"][0]["run"], 2);
    assert_eq!(env.read("launches"), "v1.33.5\nv1.34.3\n");
}

/// The wave `canary` has the cluster `dev`, and the wave `prod` has `eu` and `us`. `name` gets 1.2.0, the others 1.1.0.
async fn fleet_with_override_for(name: &str) -> (TestEnv, [Member; 3]) {
    let running = |name| Member::running(Backend::Simulated, name, "1.0.0");
    let members = [running("dev").await, running("eu").await, running("us").await];
    let keys = json!({
        "overrides": [{"selector": format!("name={name}"), "version": "1.2.0"}],
        "waves": [{"name": "canary", "selector": "name=dev"}, {"name": "prod"}],
    });
    (TestEnv::new(&members.each_ref(), rollout("1.1.0", keys)), members)
}

#[tokio::test]
async fn an_overrides_version_that_no_canary_ran_holds_only_its_clusters_until_it_is_approved() {
    let (env, [_dev, eu, us]) = fleet_with_override_for("eu").await;
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("us", "Upgraded").await;
    let held = daemon.wait_for_upgrade("eu", "Pending NoCanary").await;
    assert_contains_all(
        &held["message"],
        &["no earlier wave has passed with a canary on 1.2.0", "--wave prod --without-canary"],
    );
    eu.assert_untouched().await;

    env.run_ok("approve cart --wave prod --without-canary").await;
    daemon.wait_for_run("Completed").await;
    assert_eq!([&eu.versions().await[0], &us.versions().await[0]], ["1.2.0", "1.1.0"]);
}

#[tokio::test]
async fn a_canary_on_an_overrides_version_is_no_canary_for_the_rollouts_own_version() {
    let (env, [_dev, eu, _us]) = fleet_with_override_for("dev").await;
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("eu", "Pending NoCanary").await;
    eu.assert_untouched().await;

    // Clusters that are on their version need no canary.
    env.patch_rollout(json!({"version": "1.0.0"}));
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn a_version_stays_tried_after_its_canary_has_left_the_fleet() {
    let (env, _members) = fleet_with_override_for("dev").await;
    let waves = json!([{"name": "canary", "selector": "name in (dev, eu)"}, {"name": "prod", "approval": true}]);
    env.patch_rollout(json!({"waves": waves}));
    env.run_once(3).await;
    env.edit_fleet(|fleet| fleet["clusters"].as_array_mut().unwrap().retain(|cluster| cluster["name"] != "eu"));
    env.run_ok("approve cart --wave prod").await;
    env.start_daemon(&[]).await.wait_for_upgrade("us", "Upgraded").await;
}

#[tokio::test]
async fn an_overrides_failed_version_stays_bad_when_another_version_of_the_rollout_changes() {
    let (env, [dev, _eu, _us]) = fleet_with_override_for("dev").await;
    env.patch_rollout(json!({"rollback": "auto", "waves": null}));
    dev.inject(|faults| faults.crashing = ["1.2.0".into()].into());
    env.run_once(1).await;
    env.patch_rollout(json!({"version": "1.1.1"}));
    let run = env.run_once(1).await["rollouts"][0].take();
    assert_contains_all(&run, &["FailedBefore", "version 1.2.0 was halted, rolled back or left unhealthy in run 1"]);
    assert_eq!(env.attempts().await, ["1.0.0 1.2.0 rolled_back"]);

    // The rollout's own versions have never failed.
    env.patch_rollout(json!({"version": "1.1.0", "overrides": [{"selector": "name=dev", "version": "1.2.1"}]}));
    env.run_once(0).await;
}

#[tokio::test]
async fn invalid_overrides_and_waivers_are_reported() {
    let member = Member::empty(Backend::Simulated, "one").await;
    for (settings, expected) in [
        (json!({"overrides": [{"selector": "a=b", "driver": K3s::driver()}]}), "overrides[0].version"),
        (json!({"overrides": [{"selector": "a=b", "version": "v1.35.0"}]}), "overrides[0].via[0]"),
        (json!({"overrides": [{"version": "v1.34.4"}]}), "selector"),
        (json!({"rollback": "auto"}), "cannot go back"),
        (json!({"waive": [{"finding": "removedApi", "reason": "x"}]}), "removedApis"),
        (json!({"waive": [{"finding": "nodeHealth", "reason": " "}]}), "waive[0].reason"),
    ] {
        let env = TestEnv::new(&[&member], mixed());
        env.patch_rollout(settings);
        let refused = env.run(&["check"]).await;
        assert_eq!(refused.code, 2, "{}", refused.stdout);
        assert_contains_all(refused.stderr, &[expected]);
    }
}
