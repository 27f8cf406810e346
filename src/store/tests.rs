//! Tests of the store. Behaviour that both databases have is tested on SQLite and on a real PostgreSQL.

#[allow(dead_code, reason = "the integration tests use the rest")]
#[path = "../../tests/support/postgres.rs"]
mod postgres;
#[allow(dead_code, reason = "the integration tests use the rest")]
#[path = "../../tests/support/programs.rs"]
mod programs;

use std::time::Duration;

use jiff::Timestamp;
use tempfile::TempDir;

use super::{election::CandidateKind, folder::StateFolder, *};
use crate::{
    api::history::{EventQuery, HistoryQuery},
    domain::{
        events::{
            change::{Change, Event, next_revision},
            state::ClusterState,
        },
        steering::{Command, Flags, Verb},
        upgrade::{
            Upgrade, UpgradeEvent,
            attempt::{Attempt, AttemptReport},
        },
    },
    testing::fixtures::{at, ended, fault, new_upgrade, upgrading},
};

const ALL_HISTORY: HistoryQuery =
    HistoryQuery { since: None, until: None, cluster: None, rollout: None, limit: None, only: None, before: None };

async fn postgres_location() -> Location {
    postgres::Database::create().await.url().parse().unwrap()
}

async fn both_locations() -> (TempDir, [Location; 2]) {
    let folder = tempfile::tempdir().unwrap();
    let local = Location::Folder(StateFolder::new(folder.path()));
    (folder, [local, postgres_location().await])
}

async fn open_as_leader(location: &Location) -> Store {
    let mut store = Store::verify_and_open(location).await.unwrap();
    assert!(store.try_acquire_leadership(CandidateKind::Current).await.unwrap());
    store
}

/// Starts an upgrade of `cluster` and applies `reports`. Returns the upgrade, and the transition of each step.
fn transitions(cluster: &str, reports: Vec<AttemptReport>) -> (Upgrade, Vec<Vec<Change>>) {
    let mut upgrade = new_upgrade(cluster);
    let attempt = Attempt { id: cluster.into(), ..upgrading(cluster).attempt().unwrap().clone() };
    upgrade.transition(UpgradeEvent::Started(Box::new(attempt)), at(0));
    let (mut stored, changes) = next_revision(&new_upgrade(cluster), upgrade, at(0)).unwrap();
    let mut transitions = vec![changes];
    for report in reports {
        let mut upgrade = Upgrade::clone(&stored);
        upgrade.report(report, at(7));
        let (next, changes) = next_revision(&stored, upgrade, at(7)).unwrap_or((stored, Vec::new()));
        stored = next;
        transitions.push(changes);
    }
    (Upgrade::clone(&stored), transitions)
}

fn successful_upgrade(cluster: &str) -> Vec<Vec<Change>> {
    transitions(cluster, vec![AttemptReport::Succeeded, ended()]).1
}

/// Commits the transitions as one batch, and returns whether each was stored.
async fn commit(store: &mut Store, transitions: &[Vec<Change>]) -> Vec<bool> {
    let transitions: Vec<_> = transitions.iter().map(Vec::as_slice).collect();
    store.commit(&transitions).await.unwrap().iter().map(Result::is_ok).collect()
}

/// How many results the table `totals` has counted.
async fn total_count(store: &mut Store) -> u64 {
    store.totals().await.unwrap().iter().map(|total| total.count).sum()
}

async fn export_bytes(store: &mut Store) -> Vec<u8> {
    let mut bytes = Vec::new();
    store.export(&mut bytes).await.unwrap();
    bytes
}

#[tokio::test]
async fn a_transition_that_is_sent_twice_counts_once_and_survives_a_restart() {
    let (_folder, locations) = both_locations().await;
    for location in locations {
        let mut store = open_as_leader(&location).await;
        let id = store.id().await.unwrap();
        let (upgrade, mut transitions) = transitions("a", vec![AttemptReport::Succeeded, ended()]);
        // In the repeated transition the count precedes the conflicting upgrade, and must still not be stored.
        transitions.push(transitions[2].iter().rev().cloned().collect());
        assert_eq!(commit(&mut store, &transitions).await, [true, true, true, false]);
        assert_eq!(commit(&mut store, &transitions[2..3]).await, [false]);
        store.close().await.unwrap();

        let mut store = open_as_leader(&location).await;
        assert_eq!(store.id().await.unwrap(), id);
        assert_eq!(*store.state().await.unwrap().upgrades[&upgrade.id], upgrade);
        assert_eq!(total_count(&mut store).await, 1);
        assert_eq!(store.history(&ALL_HISTORY, history::EVERYTHING).await.unwrap().attempts.len(), 1);
    }
}

#[tokio::test]
async fn a_large_batch_keeps_its_order() {
    let (_folder, locations) = both_locations().await;
    for location in locations {
        let mut store = open_as_leader(&location).await;
        let names: Vec<_> = (0..131).rev().map(|number| format!("c{number}")).collect();
        commit(&mut store, &names.iter().flat_map(|name| successful_upgrade(name)).collect::<Vec<_>>()).await;
        let history =
            store.history(&HistoryQuery { limit: Some(1000), ..ALL_HISTORY }, history::EVERYTHING).await.unwrap();
        assert_eq!(history.attempts.iter().map(|attempt| attempt.id.as_str()).collect::<Vec<_>>(), names);
        let ended = history.events.iter().filter(|event| event.kind == "Upgraded");
        assert_eq!(ended.map(|event| event.cluster.as_ref().unwrap().as_str()).collect::<Vec<_>>(), names);
        assert_eq!(total_count(&mut store).await, 131);
    }
}

#[tokio::test]
async fn a_withdrawn_attempt_is_left_only_in_the_event_log() {
    let (_folder, locations) = both_locations().await;
    for location in locations {
        let mut store = open_as_leader(&location).await;
        commit(&mut store, &transitions("a", vec![AttemptReport::Withdrawn(fault())]).1).await;
        let history = store.history(&ALL_HISTORY, history::EVERYTHING).await.unwrap();
        assert_eq!(history.attempts, []);
        assert_eq!(
            history.events.iter().map(|event| event.kind.as_str()).collect::<Vec<_>>(),
            ["Upgrading", "Pending"]
        );
        for name in ["a' OR '1'='1", "a\0"] {
            let hostile = HistoryQuery { cluster: Some(name.into()), ..ALL_HISTORY };
            assert_eq!(store.history(&hostile, history::EVERYTHING).await.unwrap().events, []);
        }
    }
}

#[tokio::test]
async fn a_store_that_is_newer_or_has_a_damaged_record_is_refused() {
    let (_folder, locations) = both_locations().await;
    for location in locations {
        let mut store = open_as_leader(&location).await;
        store
            .database
            .execute_script("INSERT INTO totals VALUES ('a', 'b', 'no stream', 'c', 1, 1, 1, '')")
            .await
            .unwrap();
        assert!(matches!(Store::verify(&location).await, Err(StoreError::Corrupt(_))));
        store.database.execute_script("DELETE FROM totals").await.unwrap();
        store.database.execute_script("INSERT INTO clusters VALUES ('a', '{')").await.unwrap();
        assert!(matches!(Store::verify_and_open(&location).await, Err(StoreError::Corrupt(_))));
        store.database.execute_script("UPDATE _sqlx_migrations SET version = 99 WHERE version = 1").await.unwrap();
        assert!(matches!(Store::open(&location).await, Err(StoreError::NewerFormat(99))));
        assert!(matches!(Store::open_to_read(&location).await, Err(StoreError::NewerFormat(99))));
    }
}

#[tokio::test]
async fn retention_drops_history_and_removed_clusters_but_keeps_totals_and_attempts_in_flight() {
    let (_folder, locations) = both_locations().await;
    for location in locations {
        let mut store = open_as_leader(&location).await;
        let cluster = |name: &str| Change::Cluster(ClusterState::new(name.into()).into());
        let late = vec![
            cluster("a"),
            cluster("c"),
            Change::Event(Event { cluster: Some("c".into()), ..Event::new(at(99), "Late", None) }),
        ];
        commit(
            &mut store,
            &[transitions("b", vec![]).1, successful_upgrade("a"), successful_upgrade("c"), vec![late]].concat(),
        )
        .await;
        let last = store.last_event_seq().await.unwrap();
        while store.prune(prune::Cutoffs { routine: at(50), audit: at(50) }).await.unwrap() {}
        let gone = store.clusters_without_events(vec!["a".into(), "c".into()]).await.unwrap();
        commit(&mut store, &[gone.into_iter().map(Change::ForgetCluster).collect()]).await;

        let history = store.history(&ALL_HISTORY, history::EVERYTHING).await.unwrap();
        assert_eq!(history.attempts.iter().map(|attempt| attempt.id.as_str()).collect::<Vec<_>>(), ["b", "c"]);
        assert_eq!(
            store
                .events(&EventQuery::default(), history::EVERYTHING)
                .await
                .unwrap()
                .events
                .iter()
                .map(|event| event.seq)
                .collect::<Vec<_>>(),
            [last]
        );
        assert_eq!(
            store.state().await.unwrap().upgrades.keys().map(|id| id.cluster.as_str()).collect::<Vec<_>>(),
            ["b", "c"]
        );
        assert_eq!(total_count(&mut store).await, 2);
    }
}

#[tokio::test]
async fn an_export_moves_between_sqlite_and_postgres_whole_or_not_at_all() {
    let (_source_folder, [local, _]) = both_locations().await;
    let (_folder, locations) = both_locations().await;
    let mut original = open_as_leader(&local).await;
    commit(&mut original, &[successful_upgrade("a"), transitions("b", vec![]).1].concat()).await;
    let mut bytes = export_bytes(&mut original).await;
    for location in locations.iter().rev() {
        let mut store = open_as_leader(location).await;
        let text = String::from_utf8(bytes.clone()).unwrap();
        let truncated = &text[..=text.trim_end().rfind('\n').unwrap()];
        for (invalid, expected) in
            [(truncated, "cut short"), (&text.replacen("Upgraded", "UpToDate", 1), "checksum"), ("{}", "line 1")]
        {
            assert!(
                store.import(invalid.as_bytes(), Timestamp::now()).await.unwrap_err().to_string().contains(expected),
                "{expected}"
            );
            assert!(store.state().await.unwrap().upgrades.is_empty());
        }
        store.import(&*bytes, Timestamp::now()).await.unwrap();
        assert_eq!(store.id().await.unwrap(), original.id().await.unwrap());
        assert_eq!(store.state().await.unwrap(), original.state().await.unwrap());
        assert_eq!(
            store.history(&ALL_HISTORY, history::EVERYTHING).await.unwrap(),
            original.history(&ALL_HISTORY, history::EVERYTHING).await.unwrap()
        );
        assert_eq!(total_count(&mut store).await, 1);
        assert!(store.import(&*bytes, Timestamp::now()).await.unwrap_err().to_string().contains("never overwritten"));
        bytes = export_bytes(&mut store).await;
    }
}

/// Creates a store as the first release left it, with more events than an import copies in one batch.
async fn create_in_oldest_format(location: &Location) -> Store {
    let mut store = Store::connect(location, OpenMode::Write).await.unwrap();
    store.migrate_to(OLDEST_FORMAT).await.unwrap();
    store.database.execute_script("INSERT INTO meta VALUES ('id', 'earlier')").await.unwrap();
    for seq in 1..=600 {
        let body = r#"{"at":"2027-01-01T00:00:00Z","kind":"Write","reason":"","message":"evict pod cart-0"}"#;
        let insert = Statement::new("INSERT INTO events (seq, kind, body) VALUES ($1, 'Write', $2)");
        store.database.execute(insert.bind(i64::from(seq)).bind(body)).await.unwrap();
    }
    store
}

#[tokio::test]
async fn an_earlier_store_is_exported_as_it_is_and_migrated_on_import() {
    let (_source_folder, [local, _]) = both_locations().await;
    let (_folder, locations) = both_locations().await;
    let mut earlier = create_in_oldest_format(&local).await;
    let text = String::from_utf8(export_bytes(&mut Store::open_to_read(&local).await.unwrap()).await).unwrap();
    assert!(text.starts_with(r#"{"fleetupState":{"format":4,"#), "{text}");
    assert_eq!(earlier.format().await.unwrap(), OLDEST_FORMAT);
    for location in locations {
        let mut store = open_as_leader(&location).await;
        for (invalid, expected) in [
            (text.replacen(r#""format":4"#, r#""format":3"#, 1), "the export has format 3"),
            (text.replacen(r#""format":4"#, r#""format":99"#, 1), "the export has format 99"),
            (text.replacen("cart-0", "cart-1", 1), "checksum"),
            (String::new(), "empty"),
        ] {
            let error = store.import(invalid.as_bytes(), Timestamp::now()).await.unwrap_err();
            assert!(
                matches!(error, backup::ImportError::Invalid(_)) && error.to_string().contains(expected),
                "{error}"
            );
            assert_eq!(store.last_event_seq().await.unwrap(), 0);
        }
        assert_eq!(store.import(text.as_bytes(), Timestamp::now()).await.unwrap().rows, 601);
        assert_eq!(store.format().await.unwrap(), CURRENT_FORMAT);
        assert_eq!(store.id().await.unwrap().as_str(), "earlier");
        assert_eq!(store.export(&mut Vec::new()).await.unwrap(), 601);
    }
}

#[tokio::test]
async fn an_earlier_shared_store_is_migrated_by_the_first_new_leader_and_not_under_the_old_leader() {
    let location = postgres_location().await;
    let mut old_leader = create_in_oldest_format(&location).await;
    old_leader
        .database
        .execute_script(format!("UPDATE leader SET expires = {} + 3600000", election::NOW_MILLIS))
        .await
        .unwrap();
    let mut standby = Store::verify_and_open(&location).await.unwrap();
    assert!(!standby.try_acquire_leadership(CandidateKind::Current).await.unwrap());
    assert_eq!(standby.export(&mut Vec::new()).await.unwrap(), 601);
    assert_eq!(standby.format().await.unwrap(), OLDEST_FORMAT);

    old_leader.database.execute_script("UPDATE leader SET expires = 0").await.unwrap();
    assert!(standby.try_acquire_leadership(CandidateKind::Current).await.unwrap());
    assert_eq!(standby.format().await.unwrap(), CURRENT_FORMAT);
    assert_eq!(standby.history(&ALL_HISTORY, history::EVERYTHING).await.unwrap().events.len(), 50);
    assert_eq!(commit(&mut standby, &successful_upgrade("a")).await, [true; 3]);
}

#[tokio::test]
async fn importing_an_old_export_pauses_the_fleet() {
    let (_folder, [local, shared]) = both_locations().await;
    let bytes = export_bytes(&mut open_as_leader(&local).await).await;
    let mut store = open_as_leader(&shared).await;
    assert!(store.import(&*bytes, Timestamp::now() + Duration::from_mins(11)).await.unwrap().is_paused);
    assert!(store.state().await.unwrap().kill_switch().unwrap().message.contains("restored from a backup"));
}

#[tokio::test]
async fn only_a_current_daemon_takes_over_from_a_leader_that_is_behind() {
    let location = postgres_location().await;
    let mut stores = Vec::new();
    for (candidate, wins) in [
        (CandidateKind::Behind, true),
        (CandidateKind::Behind, false),
        (CandidateKind::Cli, false),
        (CandidateKind::Current, true),
        (CandidateKind::Current, false),
    ] {
        assert_eq!(
            stores.push_mut(Store::open(&location).await.unwrap()).try_acquire_leadership(candidate).await.unwrap(),
            wins
        );
    }
    assert!(matches!(stores[0].commit(&[]).await, Err(StoreError::NotLeader)));
}

#[tokio::test]
async fn an_export_has_every_table_and_column() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = open_as_leader(&Location::Folder(StateFolder::new(folder.path()))).await;
    let columns = "SELECT t.name || '.' || c.name FROM sqlite_schema t, pragma_table_info(t.name) c
                   WHERE t.type = 'table' AND t.name NOT IN ('_sqlx_migrations', 'leader', 'commands', 'sign_ins') ORDER BY 1";
    let stored: Vec<(String,)> = store.database.fetch_all(Statement::new(columns)).await.unwrap();
    let columns_of = |table: &backup::ExportedTable| {
        table.columns().split(", ").map(|column| (format!("{}.{column}", table.name),)).collect::<Vec<_>>()
    };
    let mut exported: Vec<_> = backup::TABLES.iter().flat_map(columns_of).collect();
    exported.sort();
    assert_eq!(exported, stored);
}

#[tokio::test]
async fn a_replaced_leader_commits_nothing() {
    let location = postgres_location().await;
    let mut first = open_as_leader(&location).await;
    let mut second = Store::open(&location).await.unwrap();
    assert!(!second.try_acquire_leadership(CandidateKind::Current).await.unwrap());
    assert!(matches!(second.commit(&[&successful_upgrade("a")[0]]).await, Err(StoreError::NotLeader)));
    second.database.execute_script("UPDATE leader SET expires = 0").await.unwrap();
    assert!(second.try_acquire_leadership(CandidateKind::Current).await.unwrap());
    assert!(matches!(first.commit(&[&successful_upgrade("a")[0]]).await, Err(StoreError::NotLeader)));
    assert!(matches!(first.mark_delivered("chat", 1).await, Err(StoreError::NotLeader)));
    first.close().await.unwrap();
    assert_eq!(commit(&mut second, &successful_upgrade("a")).await, [true; 3]);
}

#[tokio::test]
async fn a_leader_that_freezes_in_a_transaction_loses_the_leadership() {
    let location = postgres_location().await;
    let mut first = open_as_leader(&location).await;
    let mut second = Store::open(&location).await.unwrap();
    first.begin_write().await.unwrap();
    first.database.execute_script("INSERT INTO clusters VALUES ('a', '{')").await.unwrap();
    let take_over = async {
        while !second.try_acquire_leadership(CandidateKind::Current).await.unwrap() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(150), take_over).await.unwrap();
    assert!(first.commit_write().await.is_err());
    assert!(second.state().await.unwrap().clusters.is_empty());
}

/// The whole seconds for which a renewal makes the leader row valid.
async fn renewed_seconds(store: &mut Store) -> Result<i64, StoreError> {
    store.begin_write().await?;
    let select = Statement::new(format!("SELECT expires - {} FROM leader", election::NOW_MILLIS));
    let millis: Option<i64> = store.database.fetch_scalar(select).await?;
    store.commit_write().await?;
    Ok(millis.unwrap() / 1000)
}

#[tokio::test]
async fn the_leadership_is_short_except_during_slow_work_and_after_a_slow_transaction() {
    let store = open_as_leader(&postgres_location().await).await;
    let (writer, task) = writer::StoreWriter::new(store).await.unwrap();
    tokio::spawn(task);
    let renewed = async || writer.with_store(|store| Box::pin(renewed_seconds(store))).await.unwrap();
    let sleep = |seconds| vec![Statement::new(format!("SELECT pg_sleep({seconds})"))];
    // A busy machine can make one round trip slow.
    let wait_until_short = async || {
        let is_short = async {
            while renewed().await > 4 {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(150), is_short).await.unwrap();
    };
    wait_until_short().await;
    assert!(writer.with_store_slowly(|store| Box::pin(renewed_seconds(store))).await.unwrap() > 4);
    wait_until_short().await;

    writer.with_store(move |store| Box::pin(store.write(sleep(1.1)))).await.unwrap();
    assert!(renewed().await > 4);
    writer.with_store(move |store| Box::pin(store.write(sleep(4.5)))).await.unwrap();
    assert!(renewed().await > 4 && writer.is_leader());
}

#[tokio::test]
async fn a_pending_command_is_applied_once_by_the_next_leader() {
    let location = postgres_location().await;
    let mut standby = Store::open(&location).await.unwrap();
    let command_id =
        standby.submit_command(&Command::new(Verb::Pause, None, Flags::default(), "someone", at(0))).await.unwrap();
    assert!(standby.command_reply(&command_id).await.unwrap().is_none());
    for _ in 0..2 {
        let mut store = open_as_leader(&location).await;
        store.apply_pending_commands().await.unwrap();
        store.close().await.unwrap();
    }
    assert!(matches!(standby.command_reply(&command_id).await.unwrap(), Some(Some(Ok(_)))));
    assert!(standby.state().await.unwrap().paused.is_some());
    assert_eq!(standby.history(&ALL_HISTORY, history::EVERYTHING).await.unwrap().events.len(), 1);
}
