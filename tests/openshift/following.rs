//! From the request to the last pool.

use std::time::Duration;

use fleetup::sim::{remote::text, standins::openshift::image};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{Site, release, set_condition, to};
use crate::support::{
    assert_contains_all,
    lab::{TestEnv, parse_time, phase_and_reason, upgrade},
    member::{Backend, Member},
    programs, wait_until,
};

#[tokio::test]
async fn the_request_has_the_effect_of_oc_and_leaves_no_force_behind() {
    let site = Site::on("4.19.1").await;
    let overrides = json!([{"kind": "Deployment", "group": "apps", "namespace": "a", "name": "b", "unmanaged": false}]);
    let leftovers = json!({"desiredUpdate": {"version": "4.19.1", "image": null, "force": true, "architecture": "Multi"}, "overrides": overrides});
    site.member.set_stalled(true);
    site.patch(leftovers.clone()).await;
    let mut oc = Command::new(programs::find("oc"));
    oc.env_clear().env("HOME", site.lab.path("")).env("KUBECONFIG", site.lab.path("one.kubeconfig"));
    let ran = oc.args(["adm", "upgrade", "--to", "4.19.5"]).output().await.unwrap();
    assert!(ran.status.success(), "{ran:?}");
    let by_oc = site.version().await;
    assert_eq!((&by_oc["spec"]["desiredUpdate"]["force"], &by_oc["spec"]["overrides"]), (&json!(false), &overrides));
    site.patch(leftovers).await;
    site.member.set_stalled(false);
    site.upgrades("4.19.5", json!({})).await;
    let by_us = site.version().await;
    assert_eq!(
        (&by_us["spec"], &by_us["metadata"]["annotations"]),
        (&by_oc["spec"], &by_oc["metadata"]["annotations"])
    );
}

#[tokio::test]
async fn a_hop_costs_at_most_forty_requests_however_long_it_lasts() {
    let mut site = Site::on("4.18.30").await;
    let tap = site.member.start_proxy().await;
    let lab = TestEnv::new(&[&site.member], to("4.19.5", json!({"channel": "stable-4.19"}), json!({})));
    site.member.hang_pods_on("4.19.5");
    site.member.inject(|faults| faults.pod_start_ms = 400);
    let others = || tap.requests().into_iter().filter(|request| !request.contains("/leases")).collect::<Vec<_>>();
    let renewals = async || tap.writes().iter().filter(|request| request.starts_with("PUT")).count();
    let daemon = lab.start_daemon(&["--once", "--probe-interval", "1s"]).await;
    wait_until(renewals, |count| *count >= 1).await;
    let before = others();
    wait_until(renewals, |count| *count >= 2).await;
    assert_eq!(others(), before, "waiting costs nothing");
    site.member.unhang_pods();
    assert_eq!(daemon.exit_code().await, Some(0));
    assert!(others().len() <= 40, "{:#?}", others());
}

#[tokio::test]
async fn a_refused_request_fails_in_the_clusters_words_is_withdrawn_and_can_be_retried() {
    let site = Site::on("4.19.1").await;
    site.member.inject(|faults| faults.unsigned.extend(["4.19.5".into()]));
    site.ask("4.19.5", json!({}));
    let failed = upgrade(&site.lab.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed Refused");
    assert_contains_all(&failed["message"], &["RetrievePayload", "its signature cannot be verified"]);
    assert_eq!(site.version().await["spec"]["desiredUpdate"], Value::Null);
    site.member.inject(|faults| faults.unsigned.clear());
    let amnesiac = TestEnv::new(&[&site.member], to("4.19.5", json!({}), json!({})));
    assert_eq!(phase_and_reason(&upgrade(&amnesiac.run_once(1).await, "one")), "Failed FailedBefore");
    site.lab.run_ok("retry cart --cluster one").await;
    site.upgrades("4.19.5", json!({})).await;
    assert_eq!(site.lab.attempts().await, ["4.19.1 4.19.5 failed", "4.19.1 4.19.5 succeeded"]);
    assert!(!site.version().await["metadata"]["annotations"].to_string().contains("fleetup"));
}

#[tokio::test]
async fn a_refusal_of_another_release_is_not_ours() {
    let site = Site::on("4.19.1").await;
    site.member.inject(|faults| faults.unsigned.extend(["4.19.50".into()]));
    site.patch(json!({"desiredUpdate": {"version": "4.19.50", "image": image("4.19.50")}})).await;
    site.shows("ReleaseAccepted", false).await;
    site.member.set_stalled(true);
    site.patch(json!({"desiredUpdate": null})).await;
    site.ask("4.19.5", json!({}));
    let daemon = site.lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    site.member.set_stalled(false);
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_daemon_that_comes_too_late_starts_nothing() {
    let site = Site::on("4.18.10").await;
    let late = json!({"upgradeAt": "2020-01-01T00:00:00Z", "startWithin": "2h", "via": ["4.18.5"]});
    site.lab.write_fleet(&[to("4.18.30", json!({}), late)]);
    assert_eq!(phase_and_reason(&upgrade(&site.lab.run_once(1).await, "one")), "Failed WindowBreached");
    assert_eq!(site.version().await["metadata"]["generation"], 1);
}

#[tokio::test]
async fn an_upgrade_under_way_is_adopted_with_its_true_start_and_an_older_entry_is_no_success() {
    let site = Site::on("4.19.1").await;
    site.member.hang_pods_on("4.19.5");
    site.member.set_stalled(true);
    site.patch(json!({"desiredUpdate": {"version": "4.19.5"}})).await;
    let started = jiff::Timestamp::from_second((jiff::Timestamp::now() - Duration::from_hours(1)).as_second()).unwrap();
    let entry = |state, version| json!({"state": state, "version": version, "image": image(version), "startedTime": started, "completionTime": started, "verified": true});
    let history = [
        entry("Partial", "4.19.5"),
        entry("Partial", "4.19.3"),
        entry("Completed", "4.19.1"),
        entry("Completed", "4.19.5"),
    ];
    let status = json!({"desired": {"version": "4.19.5", "image": image("4.19.5")}, "history": history});
    site.cluster.versions.patch_status("version", status).await.unwrap();
    site.member.set_stalled(false);
    site.ask("4.19.5", json!({}));
    let daemon = site.lab.start_daemon(&[]).await;
    let adopted = wait_until(async || upgrade(&daemon.status().await, "one"), |it| it["step"] == "control_plane").await;
    assert_eq!(
        (parse_time(&adopted["startedAt"]), text(&adopted["from"]), text(&adopted["running"])),
        (started, "4.19.1", "4.19.1")
    );
    site.member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(site.lab.events("Write").await, [""; 0]);
    assert!(daemon.metric("upgrade_step_duration_seconds_sum", &["control_plane"]).await >= Some(3600.0));
    assert_eq!(daemon.metric("upgrade_step_duration_seconds_count", &["workers", "\"z\""]).await, Some(1.0));
}

#[tokio::test]
async fn pools_that_call_themselves_updated_on_the_old_release_are_not_done() {
    let site = Site::on("4.19.1").await;
    site.member.set_stalled(true);
    let mut status = site.version().await["status"].take();
    json_patch::merge(&mut status["history"][0], &json!({"version": "4.19.5", "image": image("4.19.5")}));
    status["desired"] = json!({"version": "4.19.5", "image": image("4.19.5")});
    site.cluster.versions.patch_status("version", status).await.unwrap();
    site.lab.write_fleet(&[to("4.19.5", json!({"workersDeadline": "1s"}), json!({}))]);
    assert_eq!(phase_and_reason(&upgrade(&site.lab.run_once(1).await, "one")), "Failed ProgressDeadlineExceeded");
}

#[tokio::test]
async fn every_pool_counts_and_a_paused_one_is_named_and_left_paused() {
    let site = Site::on("4.19.1").await;
    site.pause("infra", true).await;
    site.ask("4.19.5", json!({}));
    let daemon = site.lab.start_daemon(&[]).await;
    let waiting = daemon.wait_for_upgrade("one", "Upgrading PoolPaused").await;
    assert_contains_all(&waiting["message"], &["pool infra"]);
    assert_eq!((&waiting["progress"], site.paused().await), (&json!({"done": 6, "total": 7}), vec!["infra".into()]));
    site.pause("infra", false).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

async fn pair() -> [Member; 2] {
    let members = [Member::empty(Backend::Dedicated, "one").await, Member::empty(Backend::Simulated, "two").await];
    for member in &members {
        member.install_openshift("4.19.1").await;
    }
    members
}

#[tokio::test]
async fn a_stall_keeps_its_slot_is_never_forced_and_may_finish_late() {
    let [one, two] = pair().await;
    one.hang_pods_on("4.19.5");
    let lab =
        TestEnv::new(&[&one, &two], to("4.19.5", json!({"controlPlaneDeadline": "1s"}), json!({"maxFailures": 1})));
    let status = lab.run_once(1).await;
    assert_eq!(
        ["one", "two"].map(|it| phase_and_reason(&upgrade(&status, it))),
        ["Failed ProgressDeadlineExceeded", "Pending WaitingForSlot"]
    );
    assert_eq!(one.leases().await.len(), 1);
    lab.write_fleet(&[to("4.19.5", json!({"controlPlaneDeadline": "1m"}), json!({"maxFailures": 1}))]);
    let daemon = lab.start_daemon(&[]).await;
    assert_eq!(daemon.metric("upgrade_step_timeouts_total", &["control_plane"]).await, Some(1.0));
    one.unhang_pods();
    daemon.wait_for_run("Completed").await;
    assert_eq!(lab.attempts().await, ["4.19.1 4.19.5 succeeded"; 2]);
    assert_eq!(upgrade(&daemon.status().await, "one")["countsAsFailure"], true);
    let cluster = fleetup::sim::standins::openshift::OpenShift::new(&one.client);
    let version = cluster.versions.get("version").await.unwrap();
    assert_eq!((&version["metadata"]["generation"], release(&cluster).await), (&json!(2), Some("4.19.5".into())));
}

#[tokio::test]
async fn a_stall_halts_the_fleet_until_a_person_skips_it() {
    let [one, two] = pair().await;
    one.hang_pods_on("4.19.5");
    let lab = TestEnv::new(&[&one, &two], to("4.19.5", json!({"controlPlaneDeadline": "3s"}), json!({})));
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("two", "Pending Halted").await;
    daemon.wait_for_upgrade("one", "Failed").await;
    lab.run_ok("skip cart --cluster one").await;
    daemon.wait_for_upgrade("two", "Upgraded").await;
    wait_until(async || one.leases().await, Vec::is_empty).await;
}

#[tokio::test]
async fn trouble_during_an_upgrade_holds_other_clusters_and_fails_nothing() {
    let [one, two] = pair().await;
    one.inject(|faults| faults.crashing.extend(["4.19.5".into()]));
    two.inject(|faults| faults.down = true);
    let lab = TestEnv::new(&[&one, &two], to("4.19.5", json!({}), json!({"maxConcurrent": 2})));
    let daemon = lab.start_daemon(&["--probe-interval", "1s"]).await;
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Upgrading ClusterFailing").await["message"],
        &["ingress is degraded"],
    );
    two.inject(|faults| faults.down = false);
    daemon.wait_for_upgrade("two", "Pending WaitingForRecovery").await;
    one.inject(|faults| faults.crashing.clear());
    daemon.wait_for_run("Completed").await;
    assert_eq!(lab.attempts().await, ["4.19.1 4.19.5 succeeded"; 2]);
}

#[tokio::test]
async fn a_pause_cannot_stop_a_cluster_so_it_is_followed_to_its_end() {
    let site = Site::on("4.19.1").await;
    site.member.hang_pods_on("4.19.5");
    site.ask("4.19.5", json!({}));
    let daemon = site.lab.start_daemon(&[]).await;
    wait_until(async || upgrade(&daemon.status().await, "one"), |it| it["step"] == "control_plane").await;
    site.lab.run_ok("pause cart").await;
    site.lab.run_ok("abort cart").await;
    site.member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

fn eus() -> Value {
    to("4.20.2", json!({"channel": "eus-4.20", "controlPlaneOnly": true}), json!({"via": ["4.19.5"]}))
}

#[tokio::test]
async fn control_plane_only_reboots_workers_once_and_unpauses_only_its_own_pools() {
    let site = Site::on("4.18.30").await;
    site.pause("infra", true).await;
    site.lab.write_fleet(&[eus()]);
    let daemon = site.lab.start_daemon(&[]).await;
    wait_until(async || upgrade(&daemon.status().await, "one"), |it| it["reason"] == "PoolPaused").await;
    assert_eq!(site.paused().await, ["infra"]);
    site.pause("infra", false).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    let nodes = site.cluster.nodes.list().await.unwrap();
    let reboots: Vec<_> =
        nodes.iter().map(|node| text(&node["metadata"]["annotations"]["simulated/reboots"])).collect();
    assert_eq!(reboots, ["1", "2", "1", "1"]);
    assert_eq!(site.lab.attempts().await, ["4.18.30 4.19.5 succeeded", "4.19.5 4.20.2 succeeded"]);
}

#[tokio::test]
async fn paused_pools_stay_paused_and_named_until_the_window_lets_them_move() {
    let site = Site::on("4.18.30").await;
    site.member.hang_pods_on("4.20.2");
    site.lab.write_fleet(&[eus()]);
    let daemon = site.lab.start_daemon(&[]).await;
    wait_until(async || site.version().await["status"]["desired"]["version"].take(), |version| version == "4.20.2")
        .await;
    assert_contains_all(&upgrade(&daemon.status().await, "one")["held"], &["infra, worker"]);
    daemon.kill().await;
    site.lab.freeze();
    site.member.unhang_pods();
    let daemon = site.lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading Frozen").await;
    assert_eq!(site.paused().await, ["infra", "worker"]);
    site.lab.unfreeze();
    assert_eq!(
        (&daemon.wait_for_upgrade("one", "Upgraded").await["held"], site.paused().await),
        (&Value::Null, vec![])
    );
}

#[tokio::test]
async fn a_refused_request_does_not_outlast_the_kill_switch() {
    let site = Site::on("4.19.1").await;
    site.member.inject(|faults| faults.unsigned.extend(["4.19.5".into()]));
    site.lab.write_fleet(&[to("4.19.5", json!({}), json!({"faultyFor": "1h"}))]);
    let daemon = site.lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading Refused").await;
    site.lab.run_ok("pause --all").await;
    daemon.wait_for_upgrade("one", "Pending Paused").await;
    assert_eq!(site.version().await["spec"]["desiredUpdate"], Value::Null);
}

#[tokio::test]
async fn workers_are_not_unpaused_onto_a_control_plane_in_trouble() {
    let site = Site::on("4.18.30").await;
    site.member.hang_pods_on("4.20.2");
    site.lab.write_fleet(&[eus()]);
    let daemon = site.lab.start_daemon(&[]).await;
    wait_until(
        async || site.cluster.operators.get("etcd").await.unwrap(),
        |etcd| etcd["status"]["versions"][0]["version"] == "4.20.2",
    )
    .await;
    set_condition(&site.cluster.operators, "etcd", "Degraded", true).await;
    site.member.unhang_pods();
    wait_until(
        async || upgrade(&daemon.status().await, "one"),
        |it| text(&it["message"]).ends_with("its workers stay paused"),
    )
    .await;
    assert_eq!(site.paused().await, ["infra", "worker"]);
    set_condition(&site.cluster.operators, "etcd", "Degraded", false).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
}
