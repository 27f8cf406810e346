//! The store when it is full, damaged, lost, moved and old.

use std::fs;

use fleetup::sim::{remote::items, workload};
use rlimit::{INFINITY, Resource};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    member::{Backend, Member, STATEFUL_SET_PATH},
    postgres::Database,
    replicas::start_replica,
    wait_until,
};

#[tokio::test]
async fn a_full_disk_stops_writes_and_the_daemon_recovers_by_itself() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let (pods, lab) = (member.log_pods().await, TestEnv::new(&[&member], rollout("1.1.0", json!({}))));
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    // A limit on the size of its files stands in for the disk, and needs no root.
    let limit =
        |bytes| rlimit::prlimit(daemon.pid().cast_signed(), Resource::FSIZE, Some((bytes, INFINITY)), None).unwrap();
    limit(40_000);
    member.unhang_pods();
    wait_until(async || daemon.text("/readyz").await, |text| text.contains("store cannot be used")).await;
    assert_eq!(daemon.text("/healthz").await, "ok\n");
    daemon.wait_for_upgrade("one", "Upgrading").await;
    assert_contains_all(lab.run(&["pause", "--all"]).await.stderr, &["503", "takes no writes"]);
    assert_eq!(pods.history().await.taken_down, ["cart-2@1.0.0"]);

    limit(INFINITY);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert!(daemon.is_ready().await);
    assert_eq!(pods.history().await.taken_down.len(), 3);
    assert_eq!(daemon.metric("upgrades_total", &[]).await, Some(1.0));
}

#[tokio::test]
async fn a_damaged_store_is_refused_and_left_as_it_is() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    lab.run_once(0).await;
    lab.patch_rollout(json!({"version": "1.1.0"}));
    let sound = fs::read(lab.path(".fleetup/fleetup.db")).unwrap();
    let mut overwritten = sound.clone();
    overwritten[4096 * 14..4096 * 16].fill(0xAB);
    for damaged in [overwritten, sound[..sound.len() / 2].to_vec(), b"this is no database at all".repeat(99)] {
        lab.write(".fleetup/fleetup.db", &damaged);
        for command in [&["run", "--once"][..], &["pause", "--all"]] {
            let refused = lab.run(command).await;
            assert_eq!(refused.code, 1, "{}", refused.stderr);
            assert_contains_all(refused.stderr, &["fleetup.db", "damaged", "state import"]);
            assert!(fs::read(lab.path(".fleetup/fleetup.db")).unwrap() == damaged);
        }
    }
    member.assert_untouched().await;
}

#[tokio::test]
async fn a_store_moves_to_postgresql_in_mid_upgrade() {
    let (member, database) = (Member::running(Backend::RealA, "one", "0.9.0").await, Database::create().await);
    let lab = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    lab.run_once(0).await;
    member.hang_pods_on("1.1.0");
    lab.patch_rollout(json!({"version": "1.1.0"}));
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    assert_contains_all(lab.run_ok("state export").await, &["fleetupState", "sha256"]);
    daemon.kill().await;
    lab.run_ok("state export backup.jsonl").await;
    assert_eq!(lab.run(&["state", "export", "backup.jsonl"]).await.code, 2);

    let (url, backup) = (database.url(), lab.read("backup.jsonl"));
    lab.write("short.jsonl", &backup[..backup.len() / 2]);
    assert_eq!(lab.run(&["state", "import", "short.jsonl", "--state", &url]).await.code, 2);
    lab.run_ok(&format!("state import backup.jsonl --state {url}")).await;
    assert_contains_all(
        lab.run(&["state", "import", "backup.jsonl", "--state", &url]).await.stderr,
        &["never overwritten"],
    );
    member.unhang_pods();
    let daemon = start_replica(&lab, &url, &[]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(daemon.metric("upgrades_total", &["succeeded"]).await, Some(2.0));
    assert!(daemon.status().await["paused"].is_null());
}

#[tokio::test]
async fn retention_drops_history_and_lowers_no_counter() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    lab.run_once(0).await;
    lab.patch_rollout(json!({"version": "1.2.0"}));
    lab.run_once(0).await;
    let daemon = lab.start_daemon(&["--retention", "1s"]).await;
    let sizes = async || {
        let history = lab.run_json(&["history"], 0).await;
        ["attempts", "versions", "events"].map(|log| items(&history[log]).count())
    };
    wait_until(sizes, |sizes| *sizes == [1; 3]).await;
    daemon.kill().await;
    let daemon = lab.start_daemon(&[]).await;
    assert_eq!(daemon.metric("upgrades_total", &["succeeded"]).await, Some(2.0));
    lab.run_ok("rollback cart --cluster one").await;
    daemon.wait_for_upgrade("one", "RolledBack").await;
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
}

#[tokio::test]
async fn a_new_store_finishes_what_a_lost_one_began_and_starts_nothing_else_until_resume() {
    let member = |name| Member::running(Backend::RealA, name, "1.0.0");
    let (half, done, back, idle) = tokio::join!(member("half"), member("done"), member("back"), member("idle"));
    half.hang_pods_on("1.1.0");
    back.inject(|faults| (faults.crashing, faults.hanging) = (["1.1.0".into()].into(), ["1.0.0".into()].into()));
    let rules = json!({"maxConcurrent": 3, "maxFailures": 1, "rollback": "auto", "stableFor": "1h"});
    let mut lab = TestEnv::new(&[&half, &done, &back], rollout("1.1.0", rules));
    let (pods, daemon) = (half.log_pods().await, lab.start_daemon(&[]).await);
    daemon.wait_for_upgrade("done", "Upgrading Stabilizing").await;
    let image =
        async || back.get(STATEFUL_SET_PATH).await["spec"]["template"]["spec"]["containers"][0]["image"].clone();
    daemon.wait_for_upgrade("back", "RollingBack").await;
    wait_until(image, |image| image == "shop/cart:1.0.0").await;
    daemon.kill().await;

    fs::remove_dir_all(lab.path(".fleetup")).unwrap();
    lab.add_cluster("idle", &idle);
    // The lost store's approvals are lost too.
    let waves = json!([{"name": "first", "selector": "env=idle"}, {"name": "rest", "approval": true}]);
    lab.write_fleet(&[rollout("1.1.0", json!({"maxFailures": 1, "rollback": "auto", "waves": waves}))]);
    half.unhang_pods();
    back.unhang_pods();
    let daemon = lab.start_daemon(&["--probe-interval", "2s"]).await;
    for (member, phase, version) in
        [(&half, "Upgraded", "1.1.0"), (&done, "Upgraded", "1.1.0"), (&back, "RolledBack", "1.0.0")]
    {
        daemon.wait_for_upgrade(&member.name, phase).await;
        let set = member.get(STATEFUL_SET_PATH).await;
        assert_eq!(member.versions().await, [version; 3]);
        assert_eq!(set["spec"]["updateStrategy"], workload::stateful_set("", "", 0)["spec"]["updateStrategy"]);
        assert!(set["metadata"]["annotations"]["fleetup.io/upgrade"].is_null(), "{set}");
    }
    assert_eq!(pods.history().await.taken_down.len(), 3);
    daemon.kill().await;

    let status = lab.run_once(1).await;
    assert_eq!(phase_and_reason(&upgrade(&status, "idle")), "Pending Paused");
    assert_contains_all(&status["paused"]["reason"], &["another store's unfinished work"]);
    idle.assert_untouched().await;
    lab.run_ok("resume --all").await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "idle")), "Upgraded");
}

#[tokio::test]
async fn a_new_store_keeps_a_failure_that_a_person_has_finished_until_a_retry_tidies_up() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.inject(|faults| faults.crashing = ["1.1.0".into()].into());
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    lab.run_once(1).await;
    member.inject(|faults| faults.crashing.clear());
    member.patch(STATEFUL_SET_PATH, json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": 0}}}})).await;
    member.pods().delete_collection(&Default::default(), &Default::default()).await.unwrap();
    let is_well = |set: &Value| set["status"]["updatedReplicas"] == 3 && set["status"]["readyReplicas"] == 3;
    wait_until(async || member.get(STATEFUL_SET_PATH).await, is_well).await;

    fs::remove_dir_all(lab.path(".fleetup")).unwrap();
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Failed FailedBefore");
    lab.run_ok("retry cart --cluster one").await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
    assert_eq!(member.get(STATEFUL_SET_PATH).await["metadata"]["annotations"]["fleetup.io/upgrade"], Value::Null);
}
