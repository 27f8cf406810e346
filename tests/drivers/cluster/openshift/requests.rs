//! The time between an upgrade request and its acceptance: when fleetup withdraws the request, and when it must not.

use fleetup::sim::{
    remote::{items, now, set_condition, text},
    standins::openshift::image,
};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, SqliteConnection};

use super::OpenShiftEnv;
use crate::support::{
    assert_contains_all,
    test_env::{Daemon, upgrade},
    wait_until,
};

/// A cluster on 4.19.1 whose cluster version operator is stalled until the test resumes it.
async fn stalled_cluster() -> OpenShiftEnv {
    let openshift = OpenShiftEnv::on("4.19.1").await;
    openshift.member.set_stalled(true);
    openshift.write_rollout("4.19.5", json!({}));
    openshift
}

async fn set_release_accepted(openshift: &OpenShiftEnv, is_accepted: bool, reason: &str, words: &str) {
    let mut cluster = openshift.cluster_version().await;
    let message = format!("version=\"4.19.5\" image={:?} {words}", image("4.19.5"));
    set_condition(&mut cluster["status"], "ReleaseAccepted", is_accepted, reason, &message);
    let status =
        json!({"conditions": cluster["status"]["conditions"], "observedGeneration": cluster["metadata"]["generation"]});
    openshift.cluster.versions.patch_status("version", status).await.unwrap();
}

async fn wait_for_message(daemon: &Daemon<'_>, words: &str) {
    wait_until(async || upgrade(&daemon.status().await, "one"), |upgrade| text(&upgrade["message"]).contains(words))
        .await;
}

async fn history(openshift: &OpenShiftEnv) -> Vec<String> {
    items(&openshift.cluster_version().await["status"]["history"])
        .map(|entry| text(&entry["version"]).to_owned())
        .collect()
}

#[tokio::test]
async fn a_request_that_is_being_pulled_and_loaded_is_followed_through_a_pause() {
    let openshift = stalled_cluster().await;
    let daemon = openshift.env.start_daemon(&[]).await;
    wait_for_message(&daemon, "may be pulling 4.19.5").await;
    openshift.env.run_ok("pause --all").await;
    set_release_accepted(&openshift, true, "PayloadLoaded", "").await;
    wait_for_message(&daemon, "is loading 4.19.5").await;
    openshift.member.set_stalled(false);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(history(&openshift).await, ["4.19.5", "4.19.1"]);
}

#[tokio::test]
async fn a_refusal_that_only_starts_the_etcd_backup_is_no_failure() {
    let openshift = stalled_cluster().await;
    let daemon = openshift.env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    let backup = "Precondition \"EtcdRecentBackup\" failed because of \"ControllerStarted\"";
    set_release_accepted(&openshift, false, "PreconditionChecks", backup).await;
    wait_for_message(&daemon, "is backing up etcd").await;
    set_release_accepted(
        &openshift,
        false,
        "PreconditionChecks",
        &format!("{backup}, Precondition \"ClusterVersionUpgradeable\" failed"),
    )
    .await;
    daemon.wait_for_upgrade("one", "Failed Refused").await;
}

#[tokio::test]
async fn a_request_that_is_unanswered_for_longer_than_any_image_pull_is_withdrawn_in_a_freeze() {
    const STORED_TIMER_PREFIX: &str = r#""the request has no answer":{"secs":"#;
    let openshift = stalled_cluster().await;
    let daemon = openshift.env.start_daemon(&[]).await;
    let url = format!("sqlite://{}", openshift.env.path(".fleetup/fleetup.db").display());
    let execute = async |statement: String| {
        let mut store = SqliteConnection::connect(&url).await.unwrap();
        sqlx::query(AssertSqlSafe(statement)).bind(STORED_TIMER_PREFIX).fetch_all(&mut store).await.unwrap().len()
    };
    wait_until(async || execute("SELECT 1 FROM upgrades WHERE instr(body, $1)".into()).await, |rows| *rows > 0).await;
    daemon.kill().await;
    // Prefixing two digits turns the few stored seconds into more than five minutes.
    for table in ["upgrades", "attempts"] {
        execute(format!("UPDATE {table} SET body = replace(body, $1, $1 || '31')")).await;
    }
    openshift.env.freeze();
    openshift.env.start_daemon(&[]).await.wait_for_upgrade("one", "Pending Frozen").await;
    assert_eq!(openshift.cluster_version().await["spec"]["desiredUpdate"], Value::Null);
    assert_eq!(openshift.env.attempts().await, [""; 0]);
}

#[tokio::test]
async fn a_release_that_was_partly_applied_and_reverted_is_reported() {
    let openshift = stalled_cluster().await;
    let entry = |state, version| json!({"state": state, "version": version, "image": image(version), "startedTime": now(), "completionTime": now(), "verified": true});
    let history = [entry("Completed", "4.19.1"), entry("Partial", "4.19.5"), entry("Completed", "4.19.1")];
    openshift.cluster.versions.patch_status("version", json!({"history": history})).await.unwrap();
    assert_contains_all(openshift.env.run(&["plan"]).await.stdout, &["began to apply 4.19.5, and went back to 4.19.1"]);
}
