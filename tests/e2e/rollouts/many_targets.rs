//! Clusters with so many targets that a probe covers only some of them, and `maxConcurrentPerCluster`.

use fleetup::sim::{kinds, remote::items, workload};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::support::{
    api_proxy::ApiProxy,
    assert_contains_all,
    member::{Backend, Member, STATEFUL_SET_PATH},
    test_env::{Daemon, TestEnv, phase_and_reason, rollout},
    wait_until,
};

const TARGETS: usize = 12;

/// A member with the StatefulSets `db-00` to `db-11`, of one pod each.
async fn member_with_databases(backend: Backend, name: &str) -> Member {
    let member = Member::empty(backend, name).await;
    let deploy = |index| {
        let mut set = workload::stateful_set(&format!("db-{index:02}"), "shop/cart:1.0.0", 1);
        set["metadata"]["labels"]["tier"] = json!("db");
        member.deploy(set)
    };
    join_all((0..TARGETS).map(deploy)).await;
    member
}

fn databases(extra: Value) -> Value {
    let mut rollout = rollout("1.1.0", extra);
    json_patch::merge(&mut rollout["driver"], &json!({"statefulSet": {"name": null, "selector": "tier=db"}}));
    rollout
}

/// The names of the targets whose phase and reason start with `state`.
fn targets_in(status: &Value, state: &str) -> Vec<String> {
    let upgrades =
        items(&status["rollouts"][0]["upgrades"]).filter(|upgrade| phase_and_reason(upgrade).starts_with(state));
    upgrades.map(|upgrade| upgrade["target"].as_str().unwrap().rsplit('/').next().unwrap().to_owned()).collect()
}

async fn wait_for_count(daemon: &Daemon<'_>, state: &str, count: usize) -> Vec<String> {
    wait_until(async || targets_in(&daemon.status().await, state), |targets| targets.len() == count).await
}

#[tokio::test]
async fn each_target_costs_a_bounded_number_of_requests_and_an_idle_probe_only_lists() {
    let mut member = member_with_databases(Backend::RealA, "one").await;
    let proxy = member.start_proxy().await;
    let env = TestEnv::new(&[&member], databases(json!({})));
    assert_eq!(targets_in(&env.run_once(0).await, "Upgraded").len(), TARGETS);
    let requests = proxy.requests();
    assert!(requests.len() <= TARGETS * (40 + 1), "{requests:#?}");

    let _daemon = env.start_daemon(&["--probe-interval", "300ms"]).await;
    let is_probe_start = |request: &String| request == "GET /version";
    let idle_requests = async || proxy.requests().split_off(requests.len());
    let idle =
        wait_until(idle_requests, |idle| idle.iter().filter(|request| is_probe_start(request)).count() > 3).await;
    for probe in idle.split(is_probe_start) {
        assert!(probe.len() <= 6, "{probe:#?}");
    }
}

#[tokio::test]
async fn several_targets_of_a_cluster_move_at_once_with_only_the_permissions_that_rbac_prints() {
    let member = member_with_databases(Backend::RealB, "one").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], databases(json!({"maxConcurrent": "100%", "maxConcurrentPerCluster": 3})));
    env.use_least_permissions(&member).await;
    let plan = env.run_json(&["plan"], 0).await;
    let starts: Vec<_> = items(&plan["rollouts"][0]["upgrades"]).map(|upgrade| &upgrade["expectedStart"]).collect();
    assert!(starts[0].is_string() && starts[2] == starts[0] && starts[3] != starts[0], "{starts:?}");

    let daemon = env.start_daemon(&[]).await;
    assert_eq!(wait_for_count(&daemon, "Upgrading", 3).await, ["db-00", "db-01", "db-02"]);
    daemon.kill().await;
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || member.leases().await.len(), |count| *count == 3).await;
    member.unhang_pods();
    daemon.wait_for_run("Completed").await;

    let history = env.run_json(&["history"], 0).await;
    let time = |value: &Value| crate::support::test_env::parse_time(value);
    let spans: Vec<_> =
        items(&history["attempts"]).map(|attempt| time(&attempt["startedAt"])..time(&attempt["completedAt"])).collect();
    let most_at_once = spans.iter().map(|span| spans.iter().filter(|other| other.contains(&span.start)).count()).max();
    assert_eq!((spans.len(), most_at_once), (TARGETS, Some(3)));
}

#[tokio::test]
async fn a_target_that_stops_matching_or_breaks_while_it_waits_its_turn_is_left_alone() {
    let member = member_with_databases(Backend::Simulated, "one").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], databases(json!({})));
    let daemon = env.start_daemon(&["--probe-interval", "1h"]).await;
    wait_for_count(&daemon, "Upgrading", 1).await;
    member.patch("apis/apps/v1/statefulsets/db-01", json!({"metadata": {"labels": {"tier": null}}})).await;
    member.break_pod("db-02-0").await;
    member.unhang_pods();
    wait_for_count(&daemon, "Upgraded", TARGETS - 2).await;
    assert_eq!(wait_for_count(&daemon, "Pending", 1).await, ["db-02"]);
    for name in ["db-01", "db-02"] {
        assert_eq!(member.get(&format!("apis/apps/v1/statefulsets/{name}")).await["metadata"]["generation"], 1);
    }

    daemon.kill().await;
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    member.inject(|faults| faults.broken_pods.clear());
    member.pods().delete("db-02-0", &Default::default()).await.unwrap();
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn a_target_that_goes_bad_after_its_upgrade_holds_the_others_without_a_complete_probe() {
    let member = member_with_databases(Backend::Simulated, "one").await;
    let env = TestEnv::new(&[&member], databases(json!({"stableFor": "2s", "failAfter": "3s", "rollback": "auto"})));
    let daemon = env.start_daemon(&["--probe-interval", "1h"]).await;
    wait_until(async || targets_in(&daemon.status().await, "Upgraded"), |targets| !targets.is_empty()).await;
    member.break_pod("db-00-0").await;
    daemon.wait_for_run("Halted Halted").await;
    wait_until(async || targets_in(&daemon.status().await, "Pending Halted").len(), |count| *count >= TARGETS / 2)
        .await;
}

#[tokio::test]
async fn a_later_rollout_reads_the_targets_of_an_earlier_selector_just_before_it_starts() {
    let member = member_with_databases(Backend::Simulated, "one").await;
    member.deploy(workload::stateful_set("cart", "shop/cart:1.0.0", 1)).await;
    let env = TestEnv::new(&[&member], Value::Null);
    let earlier = databases(json!({"name": "a", "version": "1.0.0"}));
    let waves = json!([{"name": "prod", "approval": true}]);
    env.write_fleet(&[
        earlier,
        rollout("1.1.0", json!({"after": [{"rollout": "a", "scope": "cluster"}], "waves": waves})),
    ]);
    let daemon = env.start_daemon(&["--probe-interval", "1h"]).await;
    daemon.wait_for_run("Completed").await;
    member.break_pod("db-05-0").await;
    env.run_ok("approve cart --wave prod").await;
    let reason = async || daemon.status().await["rollouts"][1]["upgrades"][0]["reason"].take();
    wait_until(reason, |reason| reason == "WaitingForRollout").await;
    assert_eq!(member.versions().await, ["1.0.0"]);
}

#[tokio::test]
async fn many_targets_soak_with_a_slow_check_and_roll_back_together() {
    let canary = member_with_databases(Backend::Simulated, "canary").await;
    let prod = member_with_databases(Backend::Simulated, "prod").await;
    let extra = json!({
        "maxConcurrent": 6,
        "maxConcurrentPerCluster": 6,
        "checks": [{"command": {"name": "slow", "run": ["sleep", "0.5"]}}],
        "waves": [{"name": "canary", "selector": "env=canary", "soak": "3s"}, {"name": "prod"}],
    });
    let env = TestEnv::new(&[&canary, &prod], databases(extra));
    let daemon = env.start_daemon(&["--probe-interval", "1h"]).await;
    daemon.wait_for_run("Completed").await;
    env.run_ok("rollback cart --all-clusters").await;
    wait_for_count(&daemon, "RolledBack", 2 * TARGETS).await;
}

/// A canary wave of the cluster `large` with twelve targets and `small` with one, and then the cluster `prod`.
async fn fleet_with_large_canary(soak: &str) -> (TestEnv, [Member; 3], ApiProxy) {
    let mut large = member_with_databases(Backend::Simulated, "large").await;
    let proxy = large.start_proxy().await;
    let [small, prod] = [
        Member::running(Backend::Simulated, "small", "1.0.0").await,
        Member::running(Backend::Simulated, "prod", "1.0.0").await,
    ];
    for member in [&small, &prod] {
        member.patch(STATEFUL_SET_PATH, json!({"metadata": {"labels": {"tier": "db"}}})).await;
    }
    let waves = json!([{"name": "canary", "selector": "env!=prod", "soak": soak}, {"name": "prod"}]);
    let extra = json!({
        "waves": waves, "maxDeferred": 1, "deferAfter": "1s", "maxConcurrent": 13, "maxConcurrentPerCluster": 3,
    });
    (TestEnv::new(&[&large, &small, &prod], databases(extra)), [large, small, prod], proxy)
}

#[tokio::test]
async fn a_cluster_that_goes_down_in_mid_run_counts_once_against_max_deferred_and_catches_up() {
    let (env, [large, _small, _prod], proxy) = fleet_with_large_canary("1s").await;
    large.hang_pods_on("1.1.0");
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    wait_until(async || large.leases().await.len(), |count| *count == 3).await;
    proxy.set_disconnected(true);
    daemon.wait_for_upgrade("prod", "Upgraded").await;
    wait_for_count(&daemon, "Deferred", TARGETS).await;

    large.unhang_pods();
    proxy.set_disconnected(false);
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn a_cluster_that_goes_down_in_its_soak_counts_once_and_its_targets_say_why_they_are_left_out() {
    let (env, _members, proxy) = fleet_with_large_canary("1h").await;
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Progressing Soaking").await;
    proxy.set_disconnected(true);
    let excused_count =
        |status: &Value| items(&status["rollouts"][0]["upgrades"]).filter(|upgrade| upgrade["excused"] == true).count();
    wait_until(async || excused_count(&daemon.status().await), |count| *count == TARGETS).await;
    env.edit_fleet(|fleet| fleet["rollouts"][0]["waves"][0]["soak"] = json!("1s"));
    daemon.wait_for_upgrade("prod", "Upgraded").await;
    let probe_count = async || daemon.metric("api_requests_total", &["unavailable"]).await.unwrap();
    let before = probe_count().await;
    wait_until(probe_count, |count| *count > before + 1.0).await;
    assert_eq!(targets_in(&daemon.status().await, "Upgraded Unreachable").len(), TARGETS);
}

/// Waits until the daemon has failed to reach a cluster several more times, and returns the status.
async fn status_after_more_failed_requests(daemon: &Daemon<'_>) -> Value {
    let failed_requests = async || daemon.metric("api_requests_total", &["unavailable"]).await.unwrap_or(0.0);
    let before = failed_requests().await;
    wait_until(failed_requests, |count| *count > before + 3.0).await;
    daemon.status().await
}

#[tokio::test]
async fn a_canary_that_goes_down_during_an_incident_is_not_left_out_of_the_soak() {
    let (env, [large, _small, prod], proxy) = fleet_with_large_canary("1h").await;
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Progressing Soaking").await;
    large.break_pod("db-00-0").await;
    daemon.wait_for_run("Progressing UpgradedUnhealthy").await;
    proxy.set_disconnected(true);
    let excused_count =
        |status: &Value| items(&status["rollouts"][0]["upgrades"]).filter(|upgrade| upgrade["excused"] == true).count();
    wait_until(async || excused_count(&daemon.status().await), |count| *count >= TARGETS - 1).await;
    env.edit_fleet(|fleet| fleet["rollouts"][0]["waves"][0]["soak"] = json!("1s"));
    let soak = async || daemon.status().await["rollouts"][0]["waves"][0]["message"].to_string();
    wait_until(soak, |message| message.contains("for 1s")).await;
    let status = status_after_more_failed_requests(&daemon).await;
    assert_eq!(excused_count(&status), TARGETS - 1);
    assert_eq!(status["rollouts"][0]["reason"], "UpgradedUnhealthy");
    prod.assert_untouched().await;

    env.run_ok(&format!("skip cart --cluster large --target statefulset/{}/db-00", large.namespace)).await;
    daemon.wait_for_upgrade("prod", "Upgraded").await;
}

#[tokio::test]
async fn a_canary_that_goes_down_while_its_new_pods_crash_is_not_deferred_even_after_a_restart() {
    let (env, [large, _small, prod], proxy) = fleet_with_large_canary("1s").await;
    env.patch_rollout(json!({"faultyFor": "1h", "progressDeadline": "2h"}));
    large.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    wait_for_count(&daemon, "Upgrading PodFaulty", 3).await;
    daemon.kill().await;
    proxy.set_disconnected(true);

    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    wait_for_count(&daemon, "Upgrading Unreachable", 3).await;
    daemon.wait_for_upgrade("prod", "Pending WaitingForRecovery").await;
    let status = status_after_more_failed_requests(&daemon).await;
    assert_eq!(targets_in(&status, "Upgrading Unreachable").len(), 3, "{status:#}");
    prod.assert_untouched().await;

    large.inject(|faults| faults.crashing.clear());
    proxy.set_disconnected(false);
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn a_canary_that_is_deleted_during_an_incident_fails_its_soak() {
    let (env, [large, _small, prod], _proxy) = fleet_with_large_canary("1h").await;
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Progressing Soaking").await;
    large.break_pod("db-00-0").await;
    daemon.wait_for_run("Progressing UpgradedUnhealthy").await;
    let sets = large.remote(&const { kinds::namespaced("apps/v1", "statefulsets", "StatefulSet") });
    sets.delete("db-00").await.unwrap();
    sets.delete("db-01").await.unwrap();
    assert_eq!(wait_for_count(&daemon, "Failed SoakFailed", 1).await, ["db-00"]);
    // The healthy target just leaves the run, which still has the targets of `small` and `prod`.
    wait_for_count(&daemon, "", TARGETS + 1).await;
    daemon.wait_for_run("Halted Halted").await;
    prod.assert_untouched().await;
}

#[tokio::test]
async fn percentages_leave_out_clusters_with_no_match_and_a_growing_wave_lifts_no_halt() {
    let matching = member_with_databases(Backend::Simulated, "matching").await;
    let others = join_all(["a", "b", "c"].map(|name| Member::running(Backend::Simulated, name, "1.0.0"))).await;
    matching.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    // Of 12 targets, these percentages are 1 and 0. Of 15, they are 2 and 1.
    let extra = json!({"maxConcurrent": "14%", "maxFailures": "7%", "maxConcurrentPerCluster": 5, "faultyFor": "1s"});
    let env = TestEnv::new(&[&matching, &others[0], &others[1], &others[2]], databases(extra));
    assert_eq!(targets_in(&env.run_once(1).await, "Failed"), ["db-00"]);

    for other in &others {
        other.patch(STATEFUL_SET_PATH, json!({"metadata": {"labels": {"tier": "db"}}})).await;
    }
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    wait_for_count(&daemon, "Pending Halted", TARGETS - 1 + others.len()).await;
    env.patch_rollout(json!({"maxFailures": "100%"}));
    daemon.wait_for_upgrade("a", "Upgraded").await;
}

#[tokio::test]
async fn each_unhealthy_target_of_a_cluster_counts_against_max_deferred() {
    let (env, [large, _small, _prod], _proxy) = fleet_with_large_canary("1s").await;
    large.break_pod("db-00-0").await;
    large.break_pod("db-01-0").await;
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    wait_for_count(&daemon, "Upgraded", TARGETS - 1).await;
    wait_for_count(&daemon, "Deferred", 1).await;
    daemon.kill().await;
    let status = env.run_once(3).await;
    assert_eq!(
        ["Deferred", "Pending Unhealthy", "Pending WaitingForWave"].map(|state| targets_in(&status, state).len()),
        [1; 3]
    );
}

#[tokio::test]
async fn a_target_that_is_deleted_in_flight_stays_in_the_status_until_it_is_skipped() {
    let member = member_with_databases(Backend::Simulated, "one").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], databases(json!({})));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    let sets = member.remote(&const { kinds::namespaced("apps/v1", "statefulsets", "StatefulSet") });
    wait_until(async || sets.get("db-00").await.unwrap(), |set| set["metadata"]["generation"] != 1).await;
    sets.delete("db-00").await.unwrap();
    member.unhang_pods();
    daemon.wait_for_run("Halted Halted").await;
    daemon.kill().await;
    assert_eq!(targets_in(&env.run_once(1).await, "Failed Invalid"), ["db-00"]);

    // A retry cannot show that a deleted target is healthy.
    env.run_ok("retry cart --cluster one").await;
    assert_contains_all(&env.run_once(3).await["rollouts"][0]["message"], &["db-00", "fleetup skip"]);
    env.run_ok(&format!("skip cart --cluster one --target statefulset/{}/db-00", member.namespace)).await;
    let status = env.run_once(0).await;
    assert_eq!(targets_in(&status, "Upgraded").len(), TARGETS - 1);
}

#[tokio::test]
async fn a_soak_names_the_target_that_is_scaled_to_zero_and_goes_on_after_a_skip() {
    let (env, [large, _small, _prod], _proxy) = fleet_with_large_canary("1h").await;
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Progressing Soaking").await;
    large.patch("apis/apps/v1/statefulsets/db-03", json!({"spec": {"replicas": 0}})).await;
    let target = format!("statefulset/{}/db-03", large.namespace);
    let names_target = |message: &Value| message.to_string().contains(&format!("health unknown: large ({target})"));
    wait_until(async || daemon.status().await["rollouts"][0]["message"].take(), names_target).await;
    env.run_ok(&format!("skip cart --cluster large --target {target}")).await;
    env.edit_fleet(|fleet| fleet["rollouts"][0]["waves"][0]["soak"] = json!("1s"));
    daemon.wait_for_upgrade("prod", "Upgraded").await;
}

#[tokio::test]
async fn max_concurrent_per_cluster_is_refused_where_it_cannot_work() {
    let env = TestEnv::new(&[&Member::empty(Backend::Simulated, "one").await], json!({}));
    let of_cluster =
        json!({"name": "ocp", "version": "4.19.1", "driver": {"openshift": {}}, "maxConcurrentPerCluster": 2});
    for (rollout, expected) in [
        (databases(json!({"maxConcurrentPerCluster": 0})), "with 0 no upgrade would start"),
        (databases(json!({"maxConcurrentPerCluster": 5})), "`maxConcurrent` counts targets too"),
        (of_cluster, "always runs alone"),
    ] {
        env.write_fleet(&[rollout]);
        let output = env.run(&["check"]).await;
        assert_contains_all(output.stderr + &output.stdout, &[expected]);
    }
}
