//! Between the request and its acceptance: when it is withdrawn, and when it must not be.

use fleetup::sim::{
    remote::{items, now, set_condition, text},
    standins::openshift::image,
};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, SqliteConnection};

use super::Site;
use crate::support::{
    assert_contains_all,
    lab::{Daemon, upgrade},
    wait_until,
};

/// A cluster on 4.19.1 whose operator says nothing until the test lets it.
async fn silent() -> Site {
    let site = Site::on("4.19.1").await;
    site.member.set_stalled(true);
    site.ask("4.19.5", json!({}));
    site
}

async fn answer(site: &Site, is_accepted: bool, reason: &str, words: &str) {
    let mut cluster = site.version().await;
    let message = format!("version=\"4.19.5\" image={:?} {words}", image("4.19.5"));
    set_condition(&mut cluster["status"], "ReleaseAccepted", is_accepted, reason, &message);
    let status =
        json!({"conditions": cluster["status"]["conditions"], "observedGeneration": cluster["metadata"]["generation"]});
    site.cluster.versions.patch_status("version", status).await.unwrap();
}

async fn says(daemon: &Daemon<'_>, words: &str) {
    wait_until(async || upgrade(&daemon.status().await, "one"), |it| text(&it["message"]).contains(words)).await;
}

async fn history(site: &Site) -> Vec<String> {
    items(&site.version().await["status"]["history"]).map(|entry| text(&entry["version"]).to_owned()).collect()
}

#[tokio::test]
async fn a_request_that_is_being_pulled_and_loaded_is_followed_through_a_pause() {
    let site = silent().await;
    let daemon = site.lab.start_daemon(&[]).await;
    says(&daemon, "may be pulling 4.19.5").await;
    site.lab.run_ok("pause --all").await;
    answer(&site, true, "PayloadLoaded", "").await;
    says(&daemon, "is taking 4.19.5 up").await;
    site.member.set_stalled(false);
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(history(&site).await, ["4.19.5", "4.19.1"]);
}

#[tokio::test]
async fn a_refusal_that_only_starts_the_etcd_backup_is_no_failure() {
    let site = silent().await;
    let daemon = site.lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    let backup = "Precondition \"EtcdRecentBackup\" failed because of \"ControllerStarted\"";
    answer(&site, false, "PreconditionChecks", backup).await;
    says(&daemon, "backs etcd up").await;
    answer(&site, false, "PreconditionChecks", &format!("{backup}, Precondition \"ClusterVersionUpgradeable\" failed"))
        .await;
    daemon.wait_for_upgrade("one", "Failed Refused").await;
}

#[tokio::test]
async fn a_request_with_no_answer_for_longer_than_any_pull_does_not_outlast_the_window() {
    const STOPWATCH: &str = r#""the request has no answer":{"secs":"#;
    let site = silent().await;
    let daemon = site.lab.start_daemon(&[]).await;
    let url = format!("sqlite://{}", site.lab.path(".fleetup/fleetup.db").display());
    let execute = async |statement: String| {
        let mut store = SqliteConnection::connect(&url).await.unwrap();
        sqlx::query(AssertSqlSafe(statement)).bind(STOPWATCH).fetch_all(&mut store).await.unwrap().len()
    };
    wait_until(async || execute("SELECT 1 FROM upgrades WHERE instr(body, $1)".into()).await, |rows| *rows > 0).await;
    daemon.kill().await;
    // Two digits in front make over five minutes of those few seconds.
    for table in ["upgrades", "attempts"] {
        execute(format!("UPDATE {table} SET body = replace(body, $1, $1 || '31')")).await;
    }
    site.lab.freeze();
    site.lab.start_daemon(&[]).await.wait_for_upgrade("one", "Pending Frozen").await;
    assert_eq!(site.version().await["spec"]["desiredUpdate"], Value::Null);
    assert_eq!(site.lab.attempts().await, [""; 0]);
}

#[tokio::test]
async fn a_release_that_was_begun_and_turned_back_is_reported() {
    let site = silent().await;
    let entry = |state, version| json!({"state": state, "version": version, "image": image(version), "startedTime": now(), "completionTime": now(), "verified": true});
    let history = [entry("Completed", "4.19.1"), entry("Partial", "4.19.5"), entry("Completed", "4.19.1")];
    site.cluster.versions.patch_status("version", json!({"history": history})).await.unwrap();
    assert_contains_all(site.lab.run(&["plan"]).await.stdout, &["began to apply 4.19.5, and went back to 4.19.1"]);
}
