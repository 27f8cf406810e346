//! The store when it is full, damaged, lost, moved and old.

use std::fs;

use fleetup::sim::{remote::items, workload};
use rlimit::{INFINITY, Resource};
use serde_json::{Value, json};

use crate::support::{
    assert_mentions,
    lab::{Lab, rollout, standing, upgrade},
    member::{Backend, Member, SET},
    postgres::Database,
    replicas::replica,
    until,
};

#[tokio::test]
async fn a_full_disk_stops_writes_and_the_daemon_recovers_by_itself() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    member.hang("1.1.0");
    let (pods, lab) = (member.log_pods().await, Lab::new(&[&member], rollout("1.1.0", json!({}))));
    let daemon = lab.start(&[]).await;
    member.has_a_pod_on("1.1.0").await;
    // A limit on the size of its files stands in for the disk, and needs no root.
    let limit =
        |bytes| rlimit::prlimit(daemon.pid().cast_signed(), Resource::FSIZE, Some((bytes, INFINITY)), None).unwrap();
    limit(40_000);
    member.release();
    until(async || daemon.text("/readyz").await, |text| text.contains("store cannot be used")).await;
    assert_eq!(daemon.text("/healthz").await, "ok\n");
    daemon.sees("one", "Upgrading").await;
    assert_mentions(lab.run(&["pause", "--all"]).await.stderr, &["503", "takes no writes"]);
    assert_eq!(pods.seen().await.taken_down, ["cart-2@1.0.0"]);

    limit(INFINITY);
    daemon.sees("one", "Upgraded").await;
    assert!(daemon.is_ready().await);
    assert_eq!(pods.seen().await.taken_down.len(), 3);
    assert_eq!(daemon.metric("upgrades_total", &[]).await, Some(1.0));
}

#[tokio::test]
async fn a_damaged_store_is_refused_and_left_as_it_is() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = Lab::new(&[&member], rollout("1.0.0", json!({})));
    lab.once(0).await;
    lab.amend(json!({"version": "1.1.0"}));
    let sound = fs::read(lab.path(".fleetup/fleetup.db")).unwrap();
    let mut overwritten = sound.clone();
    overwritten[4096 * 14..4096 * 16].fill(0xAB);
    for damaged in [overwritten, sound[..sound.len() / 2].to_vec(), b"this is no database at all".repeat(99)] {
        lab.write(".fleetup/fleetup.db", &damaged);
        for command in [&["run", "--once"][..], &["pause", "--all"]] {
            let refused = lab.run(command).await;
            assert_eq!(refused.code, 1, "{}", refused.stderr);
            assert_mentions(refused.stderr, &["fleetup.db", "damaged", "state import"]);
            assert!(fs::read(lab.path(".fleetup/fleetup.db")).unwrap() == damaged);
        }
    }
    member.assert_untouched().await;
}

#[tokio::test]
async fn a_store_moves_to_postgresql_in_mid_upgrade() {
    let (member, database) = (Member::running(Backend::A, "one", "0.9.0").await, Database::create().await);
    let lab = Lab::new(&[&member], rollout("1.0.0", json!({})));
    lab.once(0).await;
    member.hang("1.1.0");
    lab.amend(json!({"version": "1.1.0"}));
    let daemon = lab.start(&[]).await;
    member.has_a_pod_on("1.1.0").await;
    assert_mentions(lab.steer("state export").await, &["fleetupState", "sha256"]);
    daemon.kill().await;
    lab.steer("state export backup.jsonl").await;
    assert_eq!(lab.run(&["state", "export", "backup.jsonl"]).await.code, 2);

    let (url, backup) = (database.url(), lab.read("backup.jsonl"));
    lab.write("short.jsonl", &backup[..backup.len() / 2]);
    assert_eq!(lab.run(&["state", "import", "short.jsonl", "--state", &url]).await.code, 2);
    lab.steer(&format!("state import backup.jsonl --state {url}")).await;
    assert_mentions(
        lab.run(&["state", "import", "backup.jsonl", "--state", &url]).await.stderr,
        &["never overwritten"],
    );
    member.release();
    let daemon = replica(&lab, &url, &[]).await;
    daemon.sees("one", "Upgraded").await;
    assert_eq!(daemon.metric("upgrades_total", &["succeeded"]).await, Some(2.0));
    assert!(daemon.status().await["paused"].is_null());
}

#[tokio::test]
async fn retention_drops_history_and_lowers_no_counter() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = Lab::new(&[&member], rollout("1.1.0", json!({})));
    lab.once(0).await;
    lab.amend(json!({"version": "1.2.0"}));
    lab.once(0).await;
    let daemon = lab.start(&["--retention", "1s"]).await;
    let sizes = async || {
        let history = lab.json(&["history"], 0).await;
        ["attempts", "versions", "events"].map(|log| items(&history[log]).count())
    };
    until(sizes, |sizes| *sizes == [1; 3]).await;
    daemon.kill().await;
    let daemon = lab.start(&[]).await;
    assert_eq!(daemon.metric("upgrades_total", &["succeeded"]).await, Some(2.0));
    lab.steer("rollback cart --cluster one").await;
    daemon.sees("one", "RolledBack").await;
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
}

#[tokio::test]
async fn a_new_store_finishes_what_a_lost_one_began_and_starts_nothing_else_until_resume() {
    let member = |name| Member::running(Backend::A, name, "1.0.0");
    let (half, done, back, idle) = tokio::join!(member("half"), member("done"), member("back"), member("idle"));
    half.hang("1.1.0");
    back.inject(|faults| (faults.crashing, faults.hanging) = (["1.1.0".into()].into(), ["1.0.0".into()].into()));
    let rules = json!({"maxConcurrent": 3, "maxFailures": 1, "rollback": "auto", "stableFor": "1h"});
    let mut lab = Lab::new(&[&half, &done, &back], rollout("1.1.0", rules));
    let (pods, daemon) = (half.log_pods().await, lab.start(&[]).await);
    daemon.sees("done", "Upgrading Stabilizing").await;
    let image = async || back.get(SET).await["spec"]["template"]["spec"]["containers"][0]["image"].clone();
    daemon.sees("back", "RollingBack").await;
    until(image, |image| image == "shop/cart:1.0.0").await;
    daemon.kill().await;

    fs::remove_dir_all(lab.path(".fleetup")).unwrap();
    lab.add("idle", &idle);
    // The lost store's approvals are lost too.
    let waves = json!([{"name": "first", "selector": "env=idle"}, {"name": "rest", "approval": true}]);
    lab.ask_for(&[rollout("1.1.0", json!({"maxFailures": 1, "rollback": "auto", "waves": waves}))]);
    half.release();
    back.release();
    let daemon = lab.start(&["--probe-interval", "2s"]).await;
    for (member, phase, version) in
        [(&half, "Upgraded", "1.1.0"), (&done, "Upgraded", "1.1.0"), (&back, "RolledBack", "1.0.0")]
    {
        daemon.sees(&member.name, phase).await;
        let set = member.get(SET).await;
        assert_eq!(member.versions().await, [version; 3]);
        assert_eq!(set["spec"]["updateStrategy"], workload::stateful_set("", "", 0)["spec"]["updateStrategy"]);
        assert!(set["metadata"]["annotations"]["fleetup.io/upgrade"].is_null(), "{set}");
    }
    assert_eq!(pods.seen().await.taken_down.len(), 3);
    daemon.kill().await;

    let status = lab.once(1).await;
    assert_eq!(standing(&upgrade(&status, "idle")), "Pending Paused");
    assert_mentions(&status["paused"]["reason"], &["another store's unfinished work"]);
    idle.assert_untouched().await;
    lab.steer("resume --all").await;
    assert_eq!(standing(&upgrade(&lab.once(1).await, "idle")), "Upgraded");
}

#[tokio::test]
async fn a_new_store_keeps_a_failure_that_a_person_has_finished_until_a_retry_tidies_up() {
    let member = Member::running(Backend::A, "one", "1.0.0").await;
    member.inject(|faults| faults.crashing = ["1.1.0".into()].into());
    let lab = Lab::new(&[&member], rollout("1.1.0", json!({})));
    lab.once(1).await;
    member.inject(|faults| faults.crashing.clear());
    member.patch(SET, json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": 0}}}})).await;
    member.pods().delete_collection(&Default::default(), &Default::default()).await.unwrap();
    let is_well = |set: &Value| set["status"]["updatedReplicas"] == 3 && set["status"]["readyReplicas"] == 3;
    until(async || member.get(SET).await, is_well).await;

    fs::remove_dir_all(lab.path(".fleetup")).unwrap();
    assert_eq!(standing(&upgrade(&lab.once(1).await, "one")), "Failed FailedBefore");
    lab.steer("retry cart --cluster one").await;
    assert_eq!(standing(&upgrade(&lab.once(0).await, "one")), "Upgraded");
    assert_eq!(member.get(SET).await["metadata"]["annotations"]["fleetup.io/upgrade"], Value::Null);
}
