use super::*;
use crate::domain::{
    attempt::Report,
    change::{Change, upgrade_changes},
    fixtures::{at, ended, fault, new, upgrading},
    history::HistoryQuery,
    upgrade::Upgrade,
};

const EVERYTHING: HistoryQuery = HistoryQuery { cluster: None, rollout: None, limit: None, only: None, before: None };

fn transitions(cluster: &str, reports: Vec<Report>) -> (Upgrade, Vec<Vec<Change>>) {
    let mut upgrade = upgrading(cluster);
    let mut transitions = vec![upgrade_changes(&new(cluster), &mut upgrade, at(0))];
    for report in reports {
        let before = upgrade.clone();
        upgrade.apply(report, at(7));
        transitions.push(upgrade_changes(&before, &mut upgrade, at(7)));
    }
    (upgrade, transitions)
}

async fn commit(store: &mut Store, transitions: &[Vec<Change>]) -> Vec<bool> {
    let transitions: Vec<_> = transitions.iter().map(Vec::as_slice).collect();
    store.commit(&transitions).await.unwrap().iter().map(Result::is_ok).collect()
}

#[tokio::test]
async fn a_transition_that_is_sent_twice_counts_once_and_outlives_the_process() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("db");
    let mut store = Store::open(&file).await.unwrap();
    let id = store.id().await.unwrap();
    let (upgrade, mut transitions) = transitions("a", vec![Report::Reached, ended()]);
    // The count comes first, so that only a rollback can keep it out.
    transitions.push(transitions[2].iter().rev().cloned().collect());
    assert_eq!(commit(&mut store, &transitions).await, [true, true, true, false]);

    let mut store = Store::open(&file).await.unwrap();
    assert_eq!(store.id().await.unwrap(), id);
    assert_eq!(*store.state(None).await.unwrap().upgrades[&upgrade.id], upgrade);
    assert_eq!(store.totals().await.unwrap().iter().map(|tally| tally.count).collect::<Vec<_>>(), [1]);
    assert_eq!(store.history(&EVERYTHING).await.unwrap().attempts.len(), 1);
}

#[tokio::test]
async fn a_withdrawn_attempt_is_left_only_in_the_event_log() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = Store::open(&folder.path().join("db")).await.unwrap();
    commit(&mut store, &transitions("a", vec![Report::Withdrawn(fault())]).1).await;
    let history = store.history(&EVERYTHING).await.unwrap();
    assert_eq!(history.attempts, []);
    assert_eq!(history.events.iter().map(|event| event.kind.as_str()).collect::<Vec<_>>(), ["Upgrading", "Pending"]);
    let hostile = HistoryQuery { cluster: Some("a' OR '1'='1".into()), ..EVERYTHING };
    assert_eq!(store.history(&hostile).await.unwrap().events, []);
}

#[tokio::test]
async fn a_store_from_a_newer_version_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("db");
    let mut store = Store::open(&file).await.unwrap();
    sqlx::query("UPDATE _sqlx_migrations SET version = 99 WHERE version = 1")
        .execute(&mut store.connection)
        .await
        .unwrap();
    assert!(matches!(Store::open(&file).await, Err(StoreError::Newer(99))));
    assert!(matches!(Store::open_to_read(&file).await, Err(StoreError::Newer(99))));
}
