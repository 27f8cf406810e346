//! Following an OpenShift upgrade from the request to the last machine config pool.

use std::time::Duration;

use fleetup::sim::{remote::text, standins::openshift::image};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{OpenShiftEnv, release, rollout_to, set_condition};
use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    programs,
    test_env::{TestEnv, parse_time, phase_and_reason, upgrade},
    wait_until,
};

#[tokio::test]
async fn the_request_matches_oc_adm_upgrade_and_clears_a_leftover_force_flag() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    let overrides = json!([{"kind": "Deployment", "group": "apps", "namespace": "a", "name": "b", "unmanaged": false}]);
    let leftovers = json!({"desiredUpdate": {"version": "4.19.1", "image": null, "force": true, "architecture": "Multi"}, "overrides": overrides});
    openshift.member.set_stalled(true);
    openshift.patch_spec(leftovers.clone()).await;
    let mut oc = Command::new(programs::find("oc"));
    oc.env_clear().env("HOME", openshift.env.path("")).env("KUBECONFIG", openshift.env.path("one.kubeconfig"));
    let ran = oc.args(["adm", "upgrade", "--to", "4.19.5"]).output().await.unwrap();
    assert!(ran.status.success(), "{ran:?}");
    let by_oc = openshift.cluster_version().await;
    assert_eq!((&by_oc["spec"]["desiredUpdate"]["force"], &by_oc["spec"]["overrides"]), (&json!(false), &overrides));
    openshift.patch_spec(leftovers).await;
    openshift.member.set_stalled(false);
    openshift.assert_upgrades_to("4.19.5", json!({})).await;
    let by_fleetup = openshift.cluster_version().await;
    assert_eq!(
        (&by_fleetup["spec"], &by_fleetup["metadata"]["annotations"]),
        (&by_oc["spec"], &by_oc["metadata"]["annotations"])
    );
}

#[tokio::test]
async fn a_hop_costs_at_most_forty_requests_however_long_it_lasts() {
    let mut openshift = OpenShiftEnv::on("4.18.30").await;
    let proxy = openshift.member.start_proxy().await;
    let env = TestEnv::new(&[&openshift.member], rollout_to("4.19.5", json!({"channel": "stable-4.19"}), json!({})));
    openshift.member.hang_pods_on("4.19.5");
    openshift.member.inject(|faults| faults.pod_start_ms = 400);
    let non_lease_requests =
        || proxy.requests().into_iter().filter(|request| !request.contains("/leases")).collect::<Vec<_>>();
    let renewals = async || proxy.writes().iter().filter(|request| request.starts_with("PUT")).count();
    let daemon = env.start_daemon(&["--once", "--probe-interval", "1s"]).await;
    wait_until(renewals, |count| *count >= 1).await;
    let before = non_lease_requests();
    wait_until(renewals, |count| *count >= 2).await;
    assert_eq!(non_lease_requests(), before, "waiting must send no request");
    openshift.member.unhang_pods();
    assert_eq!(daemon.exit_code().await, Some(0));
    assert!(non_lease_requests().len() <= 40, "{:#?}", non_lease_requests());
}

#[tokio::test]
async fn a_refused_request_fails_with_the_clusters_message_is_withdrawn_and_can_be_retried() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.member.inject(|faults| faults.unsigned.extend(["4.19.5".into()]));
    openshift.write_rollout("4.19.5", json!({}));
    let failed = upgrade(&openshift.env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed Refused");
    assert_contains_all(&failed["message"], &["RetrievePayload", "its signature cannot be verified"]);
    assert_eq!(openshift.cluster_version().await["spec"]["desiredUpdate"], Value::Null);
    openshift.member.inject(|faults| faults.unsigned.clear());
    let empty_store_env = TestEnv::new(&[&openshift.member], rollout_to("4.19.5", json!({}), json!({})));
    assert_eq!(phase_and_reason(&upgrade(&empty_store_env.run_once(1).await, "one")), "Failed FailedBefore");
    openshift.env.run_ok("retry cart --cluster one").await;
    openshift.assert_upgrades_to("4.19.5", json!({})).await;
    assert_eq!(openshift.env.attempts().await, ["4.19.1 4.19.5 failed", "4.19.1 4.19.5 succeeded"]);
    assert!(!openshift.cluster_version().await["metadata"]["annotations"].to_string().contains("fleetup"));
}

#[tokio::test]
async fn a_refusal_of_another_release_does_not_fail_the_upgrade() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.member.inject(|faults| faults.unsigned.extend(["4.19.50".into()]));
    openshift.patch_spec(json!({"desiredUpdate": {"version": "4.19.50", "image": image("4.19.50")}})).await;
    openshift.wait_for_condition("ReleaseAccepted", false).await;
    openshift.member.set_stalled(true);
    openshift.patch_spec(json!({"desiredUpdate": null})).await;
    openshift.write_rollout("4.19.5", json!({}));
    let daemon = openshift.env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    openshift.member.set_stalled(false);
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn no_upgrade_starts_after_start_within_has_passed() {
    let openshift = OpenShiftEnv::on("4.18.10").await;
    let late = json!({"upgradeAt": "2020-01-01T00:00:00Z", "startWithin": "2h", "via": ["4.18.5"]});
    openshift.env.write_fleet(&[rollout_to("4.18.30", json!({}), late)]);
    assert_eq!(phase_and_reason(&upgrade(&openshift.env.run_once(1).await, "one")), "Failed WindowBreached");
    assert_eq!(openshift.cluster_version().await["metadata"]["generation"], 1);
}

#[tokio::test]
async fn an_upgrade_in_progress_is_adopted_with_its_start_time_and_older_history_is_ignored() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.member.hang_pods_on("4.19.5");
    openshift.member.set_stalled(true);
    openshift.patch_spec(json!({"desiredUpdate": {"version": "4.19.5"}})).await;
    let started = jiff::Timestamp::from_second((jiff::Timestamp::now() - Duration::from_hours(1)).as_second()).unwrap();
    let entry = |state, version| json!({"state": state, "version": version, "image": image(version), "startedTime": started, "completionTime": started, "verified": true});
    let history = [
        entry("Partial", "4.19.5"),
        entry("Partial", "4.19.3"),
        entry("Completed", "4.19.1"),
        entry("Completed", "4.19.5"),
    ];
    let status = json!({"desired": {"version": "4.19.5", "image": image("4.19.5")}, "history": history});
    openshift.cluster.versions.patch_status("version", status).await.unwrap();
    openshift.member.set_stalled(false);
    openshift.write_rollout("4.19.5", json!({}));
    let daemon = openshift.env.start_daemon(&[]).await;
    let adopted =
        wait_until(async || upgrade(&daemon.status().await, "one"), |upgrade| upgrade["step"] == "control_plane").await;
    assert_eq!(
        (parse_time(&adopted["startedAt"]), text(&adopted["from"]), text(&adopted["running"])),
        (started, "4.19.1", "4.19.1")
    );
    openshift.member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(openshift.env.events("Write").await, [""; 0]);
    assert!(daemon.metric("upgrade_step_duration_seconds_sum", &["control_plane"]).await >= Some(3600.0));
    assert_eq!(daemon.metric("upgrade_step_duration_seconds_count", &["workers", "\"z\""]).await, Some(1.0));
}

#[tokio::test]
async fn pools_that_report_updated_on_the_old_release_are_not_done() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.member.set_stalled(true);
    let mut status = openshift.cluster_version().await["status"].take();
    json_patch::merge(&mut status["history"][0], &json!({"version": "4.19.5", "image": image("4.19.5")}));
    status["desired"] = json!({"version": "4.19.5", "image": image("4.19.5")});
    openshift.cluster.versions.patch_status("version", status).await.unwrap();
    openshift.env.write_fleet(&[rollout_to("4.19.5", json!({"workersDeadline": "1s"}), json!({}))]);
    assert_eq!(phase_and_reason(&upgrade(&openshift.env.run_once(1).await, "one")), "Failed ProgressDeadlineExceeded");
}

#[tokio::test]
async fn every_pool_must_finish_and_a_paused_pool_is_reported_and_left_paused() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.set_pool_paused("infra", true).await;
    openshift.write_rollout("4.19.5", json!({}));
    let daemon = openshift.env.start_daemon(&[]).await;
    let waiting = daemon.wait_for_upgrade("one", "Upgrading PoolPaused").await;
    assert_contains_all(&waiting["message"], &["pool infra"]);
    assert_eq!(
        (&waiting["progress"], openshift.paused_pools().await),
        (&json!({"done": 6, "total": 7}), vec!["infra".into()])
    );
    openshift.set_pool_paused("infra", false).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

async fn two_clusters() -> [Member; 2] {
    let members = [Member::empty(Backend::Dedicated, "one").await, Member::empty(Backend::Simulated, "two").await];
    for member in &members {
        member.install_openshift("4.19.1").await;
    }
    members
}

#[tokio::test]
async fn a_stalled_upgrade_keeps_its_slot_is_never_forced_and_may_finish_late() {
    let [one, two] = two_clusters().await;
    one.hang_pods_on("4.19.5");
    let env = TestEnv::new(
        &[&one, &two],
        rollout_to("4.19.5", json!({"controlPlaneDeadline": "1s"}), json!({"maxFailures": 1})),
    );
    let status = env.run_once(1).await;
    assert_eq!(
        ["one", "two"].map(|cluster| phase_and_reason(&upgrade(&status, cluster))),
        ["Failed ProgressDeadlineExceeded", "Pending WaitingForSlot"]
    );
    assert_eq!(one.leases().await.len(), 1);
    env.write_fleet(&[rollout_to("4.19.5", json!({"controlPlaneDeadline": "1m"}), json!({"maxFailures": 1}))]);
    let daemon = env.start_daemon(&[]).await;
    assert_eq!(daemon.metric("upgrade_step_timeouts_total", &["control_plane"]).await, Some(1.0));
    one.unhang_pods();
    daemon.wait_for_run("Completed").await;
    assert_eq!(env.attempts().await, ["4.19.1 4.19.5 succeeded"; 2]);
    assert_eq!(upgrade(&daemon.status().await, "one")["countsAsFailure"], true);
    let cluster = fleetup::sim::standins::openshift::OpenShift::new(&one.client);
    let version = cluster.versions.get("version").await.unwrap();
    assert_eq!((&version["metadata"]["generation"], release(&cluster).await), (&json!(2), Some("4.19.5".into())));
}

#[tokio::test]
async fn a_stalled_upgrade_halts_the_run_until_a_person_skips_the_cluster() {
    let [one, two] = two_clusters().await;
    one.hang_pods_on("4.19.5");
    let env = TestEnv::new(&[&one, &two], rollout_to("4.19.5", json!({"controlPlaneDeadline": "3s"}), json!({})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("two", "Pending Halted").await;
    daemon.wait_for_upgrade("one", "Failed").await;
    env.run_ok("skip cart --cluster one").await;
    daemon.wait_for_upgrade("two", "Upgraded").await;
    wait_until(async || one.leases().await, Vec::is_empty).await;
}

#[tokio::test]
async fn a_degraded_operator_during_an_upgrade_blocks_other_clusters_without_failing_the_upgrade() {
    let [one, two] = two_clusters().await;
    one.inject(|faults| faults.crashing.extend(["4.19.5".into()]));
    two.inject(|faults| faults.down = true);
    let env = TestEnv::new(&[&one, &two], rollout_to("4.19.5", json!({}), json!({"maxConcurrent": 2})));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Upgrading ClusterFailing").await["message"],
        &["ingress is degraded"],
    );
    two.inject(|faults| faults.down = false);
    daemon.wait_for_upgrade("two", "Pending WaitingForRecovery").await;
    one.inject(|faults| faults.crashing.clear());
    daemon.wait_for_run("Completed").await;
    assert_eq!(env.attempts().await, ["4.19.1 4.19.5 succeeded"; 2]);
}

#[tokio::test]
async fn an_accepted_upgrade_is_followed_to_its_end_despite_pause_and_abort() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.member.hang_pods_on("4.19.5");
    openshift.write_rollout("4.19.5", json!({}));
    let daemon = openshift.env.start_daemon(&[]).await;
    wait_until(async || upgrade(&daemon.status().await, "one"), |upgrade| upgrade["step"] == "control_plane").await;
    openshift.env.run_ok("pause cart").await;
    openshift.env.run_ok("abort cart").await;
    openshift.member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

fn eus() -> Value {
    rollout_to("4.20.2", json!({"channel": "eus-4.20", "controlPlaneOnly": true}), json!({"via": ["4.19.5"]}))
}

#[tokio::test]
async fn control_plane_only_reboots_workers_once_and_unpauses_only_its_own_pools() {
    let openshift = OpenShiftEnv::on("4.18.30").await;
    openshift.set_pool_paused("infra", true).await;
    openshift.env.write_fleet(&[eus()]);
    let daemon = openshift.env.start_daemon(&[]).await;
    wait_until(async || upgrade(&daemon.status().await, "one"), |upgrade| upgrade["reason"] == "PoolPaused").await;
    assert_eq!(openshift.paused_pools().await, ["infra"]);
    openshift.set_pool_paused("infra", false).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    let nodes = openshift.cluster.nodes.list().await.unwrap();
    let reboots: Vec<_> =
        nodes.iter().map(|node| text(&node["metadata"]["annotations"]["simulated/reboots"])).collect();
    assert_eq!(reboots, ["1", "2", "1", "1"]);
    assert_eq!(openshift.env.attempts().await, ["4.18.30 4.19.5 succeeded", "4.19.5 4.20.2 succeeded"]);
}

#[tokio::test]
async fn paused_pools_are_reported_and_stay_paused_during_a_freeze() {
    let openshift = OpenShiftEnv::on("4.18.30").await;
    openshift.member.hang_pods_on("4.20.2");
    openshift.env.write_fleet(&[eus()]);
    let daemon = openshift.env.start_daemon(&[]).await;
    wait_until(
        async || openshift.cluster_version().await["status"]["desired"]["version"].take(),
        |version| version == "4.20.2",
    )
    .await;
    assert_contains_all(&upgrade(&daemon.status().await, "one")["held"], &["infra, worker"]);
    daemon.kill().await;
    openshift.env.freeze();
    openshift.member.unhang_pods();
    let daemon = openshift.env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading Frozen").await;
    assert_eq!(openshift.paused_pools().await, ["infra", "worker"]);
    openshift.env.unfreeze();
    assert_eq!(
        (&daemon.wait_for_upgrade("one", "Upgraded").await["held"], openshift.paused_pools().await),
        (&Value::Null, vec![])
    );
}

#[tokio::test]
async fn pause_all_withdraws_a_refused_request() {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.member.inject(|faults| faults.unsigned.extend(["4.19.5".into()]));
    openshift.env.write_fleet(&[rollout_to("4.19.5", json!({}), json!({"faultyFor": "1h"}))]);
    let daemon = openshift.env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading Refused").await;
    openshift.env.run_ok("pause --all").await;
    daemon.wait_for_upgrade("one", "Pending Paused").await;
    assert_eq!(openshift.cluster_version().await["spec"]["desiredUpdate"], Value::Null);
}

#[tokio::test]
async fn workers_stay_paused_while_the_control_plane_is_degraded() {
    let openshift = OpenShiftEnv::on("4.18.30").await;
    openshift.member.hang_pods_on("4.20.2");
    openshift.env.write_fleet(&[eus()]);
    let daemon = openshift.env.start_daemon(&[]).await;
    wait_until(
        async || openshift.cluster.operators.get("etcd").await.unwrap(),
        |etcd| etcd["status"]["versions"][0]["version"] == "4.20.2",
    )
    .await;
    set_condition(&openshift.cluster.operators, "etcd", "Degraded", true).await;
    openshift.member.unhang_pods();
    wait_until(
        async || upgrade(&daemon.status().await, "one"),
        |upgrade| text(&upgrade["message"]).ends_with("the workers stay paused"),
    )
    .await;
    assert_eq!(openshift.paused_pools().await, ["infra", "worker"]);
    set_condition(&openshift.cluster.operators, "etcd", "Degraded", false).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
}
