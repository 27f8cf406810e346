//! The store when it is full, damaged, lost, moved and old.

use std::fs;

use fleetup::sim::{remote::items, workload};
use rlimit::{INFINITY, Resource};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member, STATEFUL_SET_PATH},
    postgres::Database,
    replicas::start_replica,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

#[tokio::test]
async fn a_full_disk_stops_writes_and_the_daemon_recovers_by_itself() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let pods = member.log_pods().await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    // A limit on the daemon's file size imitates a full disk, and needs no root.
    let limit =
        |bytes| rlimit::prlimit(daemon.pid().cast_signed(), Resource::FSIZE, Some((bytes, INFINITY)), None).unwrap();
    limit(40_000);
    member.unhang_pods();
    wait_until(async || daemon.text("/readyz").await, |text| text.contains("store cannot be used")).await;
    assert_eq!(daemon.text("/healthz").await, "ok\n");
    daemon.wait_for_upgrade("one", "Upgrading").await;
    assert_contains_all(env.run(&["pause", "--all"]).await.stderr, &["503", "accepts no writes"]);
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
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    env.run_once(0).await;
    env.patch_rollout(json!({"version": "1.1.0"}));
    let intact = fs::read(env.path(".fleetup/fleetup.db")).unwrap();
    let mut overwritten = intact.clone();
    overwritten[4096 * 14..4096 * 16].fill(0xAB);
    for damaged in [overwritten, intact[..intact.len() / 2].to_vec(), b"this is no database at all".repeat(99)] {
        env.write(".fleetup/fleetup.db", &damaged);
        for command in [&["run", "--once"][..], &["pause", "--all"]] {
            let refused = env.run(command).await;
            assert_eq!(refused.code, 1, "{}", refused.stderr);
            assert_contains_all(refused.stderr, &["fleetup.db", "damaged", "state import"]);
            assert!(fs::read(env.path(".fleetup/fleetup.db")).unwrap() == damaged);
        }
    }
    member.assert_untouched().await;
}

#[tokio::test]
async fn a_store_moves_to_postgresql_in_mid_upgrade() {
    let member = Member::running(Backend::RealA, "one", "0.9.0").await;
    let database = Database::create().await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    env.run_once(0).await;
    member.hang_pods_on("1.1.0");
    env.patch_rollout(json!({"version": "1.1.0"}));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    assert_contains_all(env.run_ok("state export").await, &["fleetupState", "sha256"]);
    daemon.kill().await;
    env.run_ok("state export backup.jsonl").await;
    assert_eq!(env.run(&["state", "export", "backup.jsonl"]).await.code, 2);

    let url = database.url();
    let backup = env.read("backup.jsonl");
    env.write("short.jsonl", &backup[..backup.len() / 2]);
    assert_eq!(env.run(&["state", "import", "short.jsonl", "--state", &url]).await.code, 2);
    env.run_ok(&format!("state import backup.jsonl --state {url}")).await;
    assert_contains_all(
        env.run(&["state", "import", "backup.jsonl", "--state", &url]).await.stderr,
        &["never overwritten"],
    );
    member.unhang_pods();
    let daemon = start_replica(&env, &url, &[]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(daemon.metric("upgrades_total", &["succeeded"]).await, Some(2.0));
    assert!(daemon.status().await["paused"].is_null());
}

#[tokio::test]
async fn retention_drops_history_and_lowers_no_counter() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.run_once(0).await;
    env.patch_rollout(json!({"version": "1.2.0"}));
    env.run_once(0).await;
    let daemon = env.start_daemon(&["--retention", "1s"]).await;
    let sizes = async || {
        let history = env.run_json(&["history"], 0).await;
        ["attempts", "versions", "events"].map(|log| items(&history[log]).count())
    };
    wait_until(sizes, |sizes| *sizes == [1; 3]).await;
    daemon.kill().await;
    let daemon = env.start_daemon(&[]).await;
    assert_eq!(daemon.metric("upgrades_total", &["succeeded"]).await, Some(2.0));
    env.run_ok("rollback cart --cluster one").await;
    daemon.wait_for_upgrade("one", "RolledBack").await;
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
}

#[tokio::test]
async fn a_new_store_finishes_the_upgrades_of_a_lost_store_and_starts_nothing_else_until_resume() {
    let member = |name| Member::running(Backend::RealA, name, "1.0.0");
    let (half, done, back, idle) = tokio::join!(member("half"), member("done"), member("back"), member("idle"));
    half.hang_pods_on("1.1.0");
    back.inject(|faults| {
        faults.crashing.insert("1.1.0".into());
        faults.hanging.insert("1.0.0".into());
    });
    let settings = json!({"maxConcurrent": 3, "maxFailures": 1, "rollback": "auto", "stableFor": "1h"});
    let mut env = TestEnv::new(&[&half, &done, &back], rollout("1.1.0", settings));
    let pods = half.log_pods().await;
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("done", "Upgrading Stabilizing").await;
    let image =
        async || back.get(STATEFUL_SET_PATH).await["spec"]["template"]["spec"]["containers"][0]["image"].clone();
    daemon.wait_for_upgrade("back", "RollingBack").await;
    wait_until(image, |image| image == "shop/cart:1.0.0").await;
    daemon.kill().await;

    fs::remove_dir_all(env.path(".fleetup")).unwrap();
    env.add_cluster("idle", &idle);
    // The lost store's approvals are lost too.
    let waves = json!([{"name": "first", "selector": "env=idle"}, {"name": "rest", "approval": true}]);
    env.write_fleet(&[rollout("1.1.0", json!({"maxFailures": 1, "rollback": "auto", "waves": waves}))]);
    half.unhang_pods();
    back.unhang_pods();
    let daemon = env.start_daemon(&["--probe-interval", "2s"]).await;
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

    let status = env.run_once(1).await;
    assert_eq!(phase_and_reason(&upgrade(&status, "idle")), "Pending Paused");
    assert_contains_all(&status["paused"]["reason"], &["another store's unfinished work"]);
    idle.assert_untouched().await;
    env.run_ok("resume --all").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "idle")), "Upgraded");
}

#[tokio::test]
async fn a_new_store_keeps_a_manually_repaired_upgrade_failed_until_a_retry_cleans_up() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.inject(|faults| faults.crashing = ["1.1.0".into()].into());
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.run_once(1).await;
    member.inject(|faults| faults.crashing.clear());
    member.patch(STATEFUL_SET_PATH, json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": 0}}}})).await;
    member.pods().delete_collection(&Default::default(), &Default::default()).await.unwrap();
    let is_healthy = |set: &Value| set["status"]["updatedReplicas"] == 3 && set["status"]["readyReplicas"] == 3;
    wait_until(async || member.get(STATEFUL_SET_PATH).await, is_healthy).await;

    fs::remove_dir_all(env.path(".fleetup")).unwrap();
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed FailedBefore");
    env.run_ok("retry cart --cluster one").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_eq!(member.get(STATEFUL_SET_PATH).await["metadata"]["annotations"]["fleetup.io/upgrade"], Value::Null);
}
