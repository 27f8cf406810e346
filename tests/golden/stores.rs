//! The pinned store and its export can be read without loss.

use std::fs;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqliteConnection, sqlite::SqliteConnectOptions};

use super::{
    RELEASE, Release, assert_keeps_pinned_values,
    clusters::{Renames, renamed},
};
use crate::support::{assert_contains_all, postgres::Database, test_env::TestEnv};

pub const STORE: &str = ".fleetup/fleetup.db";
pub const WHOLE_HISTORY: [&str; 3] = ["history", "--limit", "10000"];

pub async fn open_sqlite(env: &TestEnv) -> SqliteConnection {
    SqliteConnectOptions::new().filename(env.path(STORE)).connect().await.unwrap()
}

fn copy_store(release: Release, env: &TestEnv) {
    fs::create_dir(env.path(".fleetup")).unwrap();
    env.write(STORE, fs::read(release.path("fleetup.db")).unwrap());
}

/// Installs the pinned SQLite file with this test's UIDs. Its notifications get the current time, since old
/// notifications are dropped.
pub async fn install_store(release: Release, env: &TestEnv, renames: &Renames) {
    copy_store(release, env);
    let mut store = open_sqlite(env).await;
    for table in ["upgrades", "attempts"] {
        for (pinned, replacement) in renames {
            let update = AssertSqlSafe(format!("UPDATE {table} SET body = replace(body, $1, $2)"));
            sqlx::query(update).bind(pinned).bind(replacement).execute(&mut store).await.unwrap();
        }
    }
    let update = sqlx::query("UPDATE outbox SET body = json_set(body, '$.at', $1)");
    update.bind(jiff::Timestamp::now().to_string()).execute(&mut store).await.unwrap();
    store.close().await.unwrap();
}

/// The pinned export with the same changes as in [`install_store`], and dated now.
pub fn fresh_export(release: Release, renames: &Renames) -> String {
    let now = json!(jiff::Timestamp::now());
    let mut digest = Sha256::new();
    let mut export = String::new();
    for line in renamed(&release.read("export.jsonl"), renames).lines() {
        let mut line: Value = serde_json::from_str(line).unwrap();
        if line["fleetupState"].is_object() {
            line["fleetupState"]["at"] = now.clone();
        } else if line["row"][0] == "outbox" {
            let mut notification: Value = serde_json::from_str(line["row"][1][1].as_str().unwrap()).unwrap();
            notification["at"] = now.clone();
            line["row"][1][1] = notification.to_string().into();
        } else if line["sha256"].is_string() {
            line["sha256"] =
                digest.clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect::<String>().into();
        }
        digest.update(line.to_string());
        export += &format!("{line}\n");
    }
    export
}

fn rows<'a>(export: &'a str, table: &str) -> Vec<&'a str> {
    let start = format!(r#"{{"row":["{table}"#);
    let mut rows: Vec<_> = export.lines().filter(|line| line.starts_with(&start)).collect();
    rows.sort_unstable();
    rows
}

async fn assert_status_and_history_kept(release: Release, env: &TestEnv) {
    assert_keeps_pinned_values(&env.run_json(&["status"], 0).await, &release.json("status.json"), "status");
    assert_keeps_pinned_values(&env.run_json(&WHOLE_HISTORY, 0).await, &release.json("history.json"), "history");
}

#[tokio::test]
async fn the_store_is_read_and_exported_with_no_migration() {
    let env = TestEnv::empty();
    copy_store(RELEASE, &env);
    assert_status_and_history_kept(RELEASE, &env).await;
    let exported = env.run_ok("state export").await;
    let pinned = RELEASE.read("export.jsonl");
    assert_eq!(rows(&exported, ""), rows(&pinned, ""));
    let format = |export: &str| {
        serde_json::from_str::<Value>(export.lines().next().unwrap()).unwrap()["fleetupState"]["format"].take()
    };
    assert_eq!(format(&exported), format(&pinned));
    let is_unchanged = fs::read(env.path(STORE)).unwrap() == fs::read(RELEASE.path("fleetup.db")).unwrap();
    assert!(is_unchanged, "the release must still be able to run on a store that was only read");
}

#[tokio::test]
async fn the_export_is_imported_without_loss_into_sqlite_and_postgresql() {
    for state in [".fleetup".to_owned(), Database::create().await.url()] {
        let mut env = TestEnv::empty();
        env.variables.push(("FLEETUP_STATE", state));
        env.write("export.jsonl", fresh_export(RELEASE, &Renames::new()));
        env.run_ok("state import export.jsonl").await;
        assert_status_and_history_kept(RELEASE, &env).await;
        let exported = env.run_ok("state export").await;
        let pinned = RELEASE.read("export.jsonl");
        assert_eq!(rows(&exported, "totals"), rows(&pinned, "totals"));
        assert_eq!(rows(&exported, "").len(), rows(&pinned, "").len());
    }
}

#[tokio::test]
async fn an_old_export_is_imported_with_the_fleet_paused() {
    let env = TestEnv::empty();
    env.write("export.jsonl", RELEASE.read("export.jsonl"));
    env.write("clock", "+10y");
    let mut import = env.command(&["state", "import", "export.jsonl"]);
    let imported = env.set_clock_by_file(&mut import).output().await.unwrap();
    assert!(imported.status.success(), "{}", String::from_utf8_lossy(&imported.stderr));
    assert_contains_all(&env.run_json(&["status"], 0).await["paused"]["reason"], &["restored from a backup"]);
    assert_keeps_pinned_values(&env.run_json(&WHOLE_HISTORY, 0).await, &RELEASE.json("history.json"), "history");
}
