//! Orphans, which are stored targets that the fleet file no longer has; and a store whose creation was interrupted.

use std::fs;

use fleetup::sim::{kinds, remote::items, workload};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member, STATEFUL_SET_PATH},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

const SETS: &kinds::ResourceKind = &kinds::namespaced("apps/v1", "statefulsets", "StatefulSet");

async fn failed_and_deleted() -> (Member, TestEnv) {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.run_once(1).await;
    env.write_fleet(&[]);
    (member, env)
}

#[tokio::test]
async fn a_failed_rollout_that_is_deleted_is_still_reported_and_can_be_rolled_back() {
    let (member, env) = failed_and_deleted().await;
    let held = upgrade(&env.run_once(0).await, "one");
    assert!(phase_and_reason(&held).starts_with("Failed") && held["held"].is_string(), "{held}");
    for command in ["status", "why one"] {
        assert_contains_all(env.run_ok(command).await, &["cart", "Held"]);
    }
    env.run_ok("pause --all").await;
    env.run_ok("rollback cart --all-clusters").await;
    let daemon = env.start_daemon(&[]).await;
    let is_paused = |status: &Value| upgrade(status, "one")["blockers"].to_string().contains("Paused");
    wait_until(async || daemon.status().await, is_paused).await;
    env.run_ok("resume --all").await;
    wait_until(async || daemon.status().await, |status| status["rollouts"] == json!([])).await;
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
    let strategy = &member.get(STATEFUL_SET_PATH).await["spec"]["updateStrategy"];
    assert_eq!((&strategy["type"], &strategy["rollingUpdate"]["partition"]), (&json!("RollingUpdate"), &json!(0)));
    assert_eq!(env.attempts().await.len(), 1);
}

#[tokio::test]
async fn a_held_target_is_reported_after_its_cluster_is_removed_until_the_target_is_deleted() {
    let (member, mut env) = failed_and_deleted().await;
    let other = Member::empty(Backend::Simulated, "other").await;
    env.add_cluster("other", &other);
    env.remove_cluster("one");
    env.write_fleet(&[]);
    let daemon = env.start_daemon(&["--probe-interval", "200ms"]).await;
    wait_until(async || daemon.status().await, |status| items(&status["clusters"]).count() == 2).await;
    assert_contains_all(env.run_ok("why one").await, &["Held"]);
    member.kubectl(&["delete", "statefulset", "cart", "--wait=false"], "").await;
    wait_until(
        async || daemon.status().await,
        |status| status["rollouts"] == json!([]) && items(&status["clusters"]).count() == 1,
    )
    .await;
}

#[tokio::test]
async fn the_records_of_targets_that_come_and_go_are_pruned() {
    let member = Member::empty(Backend::Simulated, "one").await;
    let by_selector = json!({"driver": {"statefulSet": {"name": null, "selector": "tier=web"}}});
    let env = TestEnv::new(&[&member], rollout("1.0.0", by_selector));
    let daemon = env.start_daemon(&["--probe-interval", "200ms", "--retention", "1s"]).await;
    let names: Vec<_> = (0..80).map(|index| format!("db-{index}")).collect();
    for name in &names {
        let mut set = workload::stateful_set(name, "db:1.0.0", 0);
        set["metadata"]["labels"] = json!({"tier": "web"});
        member.create("apis/apps/v1/statefulsets", set).await;
    }
    let rows = async || {
        env.run_ok("state export")
            .await
            .lines()
            .filter(|line| line.contains("\"upgrades\"") && line.contains("/db-"))
            .count()
    };
    wait_until(rows, |rows| *rows == 80).await;
    for name in &names[1..] {
        member.remote(SETS).delete(name).await.unwrap();
    }
    wait_until(rows, |rows| *rows == 1).await;
    assert_eq!(items(&daemon.status().await["rollouts"][0]["upgrades"]).count(), 1);
}

#[tokio::test]
async fn a_store_opens_after_a_kill_at_any_moment_of_its_creation() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    let folder = env.path(".fleetup");
    // Each daemon is killed a little later after the database file has appeared.
    for step in 0..12 {
        fs::remove_dir_all(&folder).ok();
        let daemon = env.spawn_daemon(&mut env.command(&["run"]));
        while !folder.join("fleetup.db").exists() {
            tokio::task::yield_now().await;
        }
        tokio::time::sleep(std::time::Duration::from_micros(100 << step.min(9))).await;
        daemon.kill().await;
        env.run_json(&["plan"], 0).await;
        env.run_once(0).await;
    }

    // A rollback journal as SQLite leaves it while it first writes the file: its magic, no pages, and 512-byte sectors.
    fs::remove_dir_all(&folder).unwrap();
    fs::create_dir(&folder).unwrap();
    let mut journal = vec![0xd9, 0xd5, 0x05, 0xf9, 0x20, 0xa1, 0x63, 0xd7];
    journal.extend([0_u32, 1, 0, 512, 4096].iter().flat_map(|number| number.to_be_bytes()));
    journal.resize(512, 0);
    fs::write(folder.join("fleetup.db-journal"), journal).unwrap();
    fs::write(folder.join("fleetup.db"), [b"SQLite format 3\0".as_slice(), &[0; 4080]].concat()).unwrap();
    env.run_once(0).await;
}
