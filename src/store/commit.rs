//! Commits transitions. A transition is a list of changes that are stored together or not at all.

use std::collections::{BTreeMap, HashMap};

use serde_json::to_string as to_json;

use super::{
    Store, StoreError,
    records::{RunRecord, UpgradeRecord},
    statement::{SqlRow, SqlValue, Statement},
    upsert_meta,
};
use crate::{
    api::history::AttemptSummary,
    domain::{
        events::{
            change::{Change, ResultKind},
            state::ClusterState,
        },
        follow::SourceState,
        run::Run,
        types::names::{AttemptId, ClusterName, RolloutName, RunNumber, SourceId, UpgradeId},
        upgrade::Upgrade,
    },
};

/// The run and the revision of each target's latest upgrade.
type LatestRevisions = HashMap<UpgradeId, (i64, i64)>;

fn upgrades_in(changes: &[Change]) -> impl Iterator<Item = &Upgrade> {
    changes.iter().filter_map(|change| match change {
        Change::Upgrade(upgrade) => Some(&**upgrade),
        _ => None,
    })
}

fn key_columns(id: &UpgradeId) -> SqlRow {
    vec![id.cluster.as_str().into(), id.rollout.as_str().into(), id.target.as_str().into()]
}

impl Store {
    /// Commits many transitions with one sync, and returns a result for each. A conflict fails only its own transition.
    pub async fn commit(&mut self, transitions: &[&[Change]]) -> Result<Vec<Result<(), StoreError>>, StoreError> {
        self.begin_write().await?;
        let mut latest = self.latest_revisions(transitions).await?;
        let mut batch = CommitBatch::default();
        let mut results = Vec::new();
        for changes in transitions {
            let result = advance_revisions(&mut latest, changes);
            if result.is_ok() {
                for change in *changes {
                    batch.add(change)?;
                }
            }
            results.push(result);
        }
        for statement in batch.into_statements()? {
            self.database.execute(statement).await?;
        }
        self.commit_write().await?;
        Ok(results)
    }

    /// Replaces the stored results of discovery.
    pub async fn write_discovery_cache(&mut self, cache: &impl serde::Serialize) -> Result<(), StoreError> {
        self.write(vec![upsert_meta("listings", to_json(cache)?)]).await?;
        Ok(())
    }

    /// Reads the stored revision of each upgrade that the transitions change.
    async fn latest_revisions(&mut self, transitions: &[&[Change]]) -> Result<LatestRevisions, StoreError> {
        let template = "SELECT cluster, rollout, target, run, revision FROM ({rows}) AS wanted
                        CROSS JOIN upgrades WHERE cluster = column1 AND rollout = column2 AND target = column3";
        let upgrades = transitions.iter().flat_map(|changes| upgrades_in(changes));
        let keys: Vec<_> = upgrades.map(|upgrade| key_columns(&upgrade.id)).collect();
        let mut latest = LatestRevisions::new();
        for select in Statement::for_rows(template, keys) {
            let rows: Vec<(String, String, String, i64, i64)> = self.database.fetch_all(select).await?;
            for (cluster, rollout, target, run, revision) in rows {
                let id = UpgradeId { cluster: (*cluster).into(), rollout: (*rollout).into(), target: (*target).into() };
                let highest = latest.entry(id).or_default();
                *highest = (run, revision).max(*highest);
            }
        }
        Ok(latest)
    }
}

/// Optimistic locking: each upgrade must be the next revision of the stored upgrade, or belong to a later run.
///
/// `latest` changes only if the whole transition passes.
fn advance_revisions(latest: &mut LatestRevisions, changes: &[Change]) -> Result<(), StoreError> {
    let mut advanced = LatestRevisions::new();
    for upgrade in upgrades_in(changes) {
        let run = i64::from(upgrade.run.0);
        let revision = i64::from(upgrade.revision);
        if let Some(&(stored_run, stored_revision)) = advanced.get(&upgrade.id).or(latest.get(&upgrade.id)) {
            let is_next_revision = run == stored_run && revision == stored_revision + 1;
            if run <= stored_run && !is_next_revision {
                return Err(StoreError::Conflict(upgrade.id.clone()));
            }
        }
        advanced.insert(upgrade.id.clone(), (run, revision));
    }
    latest.extend(advanced);
    Ok(())
}

/// The net effect of many transitions: the last state of each record, and the rows to append to the logs.
#[derive(Default)]
struct CommitBatch<'a> {
    meta: BTreeMap<&'static str, String>,
    runs: BTreeMap<(&'a RolloutName, RunNumber), &'a Run>,
    /// `None` for a source to forget.
    sources: BTreeMap<&'a SourceId, Option<&'a SourceState>>,
    clusters: BTreeMap<&'a ClusterName, &'a ClusterState>,
    upgrades: BTreeMap<(&'a UpgradeId, RunNumber), &'a Upgrade>,
    /// Each attempt has the position at which it first appeared in the batch.
    attempts: HashMap<AttemptId, (usize, AttemptSummary)>,
    withdrawn_attempts: Vec<&'a AttemptId>,
    forgotten_upgrades: Vec<&'a UpgradeId>,
    forgotten_clusters: Vec<&'a ClusterName>,
    /// The count and the milliseconds to add, by kind of result and histogram bucket.
    totals: BTreeMap<(&'a ResultKind, u32), (i64, i64)>,
    versions: Vec<SqlRow>,
    events: Vec<SqlRow>,
    notifications: Vec<SqlRow>,
}

/// Statements that append `rows` to a log table. Each row gets the next `seq`, in order.
fn append_to_log(table: &str, columns: &str, on_conflict: &str, rows: Vec<SqlRow>) -> Vec<Statement> {
    // Both databases name the columns of a `VALUES` list column1, column2 and so on. column1 is the row's position.
    let values: String = (0..columns.split(',').count()).map(|index| format!(", column{}", index + 2)).collect();
    let template = format!(
        "INSERT INTO {table} (seq, {columns})
         SELECT (SELECT COALESCE(MAX(seq), 0) FROM {table}) + ROW_NUMBER() OVER (ORDER BY column1){values}
         FROM ({{rows}}) AS new WHERE TRUE {on_conflict}"
    );
    let numbered = (0..).zip(rows).map(|(position, row)| [SqlValue::Integer(position)].into_iter().chain(row));
    Statement::for_rows(&template, numbered)
}

fn run_row(run: &Run) -> serde_json::Result<SqlRow> {
    Ok(vec![run.rollout.as_str().into(), run.number.0.into(), to_json(&RunRecord::from(run))?.into()])
}

fn cluster_row(cluster: &ClusterState) -> serde_json::Result<SqlRow> {
    Ok(vec![cluster.name.as_str().into(), to_json(cluster)?.into()])
}

fn upgrade_row(upgrade: &Upgrade) -> serde_json::Result<SqlRow> {
    let mut row = key_columns(&upgrade.id);
    row.extend([upgrade.run.0.into(), upgrade.revision.into(), to_json(&UpgradeRecord::from(upgrade))?.into()]);
    Ok(row)
}

fn attempt_row(attempt: AttemptSummary) -> serde_json::Result<SqlRow> {
    Ok(vec![
        attempt.id.as_str().into(),
        attempt.upgrade.cluster.as_str().into(),
        attempt.upgrade.rollout.as_str().into(),
        to_json(&attempt)?.into(),
    ])
}

fn totals_row(kind: &ResultKind, bucket: u32, count: i64, milliseconds: i64) -> SqlRow {
    vec![
        kind.rollout.as_str().into(),
        kind.driver.as_str().into(),
        kind.stream.to_string().into(),
        kind.result.to_string().into(),
        bucket.into(),
        count.into(),
        milliseconds.into(),
        kind.step.map(|step| step.to_string()).unwrap_or_default().into(),
    ]
}

impl<'a> CommitBatch<'a> {
    fn add(&mut self, change: &'a Change) -> serde_json::Result<()> {
        match change {
            Change::PauseAll(note) => _ = self.meta.insert("paused", to_json(note)?),
            Change::Trust(trust) => _ = self.meta.insert("trust", to_json(trust)?),
            Change::ConfigRevisions(revisions) => _ = self.meta.insert("editions", to_json(revisions)?),
            Change::Baselines(baselines) => _ = self.meta.insert("baselines", to_json(baselines)?),
            Change::Run(run) => _ = self.runs.insert((&run.rollout, run.number), run),
            Change::Source(source) => _ = self.sources.insert(&source.id, Some(source)),
            Change::ForgetSource(id) => _ = self.sources.insert(id, None),
            Change::Cluster(cluster) => _ = self.clusters.insert(&cluster.name, cluster),
            Change::Upgrade(upgrade) => {
                self.upgrades.insert((&upgrade.id, upgrade.run), upgrade);
                if let Some(attempt) = AttemptSummary::of(upgrade) {
                    let position = match self.attempts.get(&attempt.id) {
                        Some((position, _)) => *position,
                        None => self.attempts.len(),
                    };
                    self.attempts.insert(attempt.id.clone(), (position, attempt));
                }
            }
            Change::ForgetUpgrade(id) => {
                self.upgrades.retain(|(other, _), _| *other != id);
                self.forgotten_upgrades.push(id);
            }
            Change::ForgetCluster(name) => {
                self.upgrades.retain(|(id, _), _| id.cluster != *name);
                self.clusters.remove(name);
                self.forgotten_clusters.push(name);
            }
            Change::WithdrawAttempt(attempt) => self.withdrawn_attempts.push(attempt),
            Change::Count(added) => {
                let (count, milliseconds) = self.totals.entry((&added.kind, added.bucket)).or_default();
                *count += added.count.cast_signed();
                *milliseconds = milliseconds.saturating_add(added.total.as_millis().try_into().unwrap_or(i64::MAX));
            }
            Change::Version(seen) => {
                let UpgradeId { cluster, rollout, .. } = &seen.id;
                self.versions.push(vec![cluster.as_str().into(), rollout.as_str().into(), to_json(seen)?.into()]);
            }
            Change::Event(event) => self.events.push(vec![
                event.cluster.as_ref().map(ClusterName::as_str).into(),
                event.rollout.as_ref().map(RolloutName::as_str).into(),
                event.kind.as_str().into(),
                to_json(event)?.into(),
            ]),
            Change::Notification(notification) => self.notifications.push(vec![to_json(notification)?.into()]),
        }
        Ok(())
    }

    fn into_statements(self) -> serde_json::Result<Vec<Statement>> {
        let meta = self.meta.into_iter().map(|(name, value)| [name.into(), value.into()]);
        let runs = self.runs.into_values().map(run_row).collect::<Result<Vec<_>, _>>()?;
        let clusters = self.clusters.into_values().map(cluster_row).collect::<Result<Vec<_>, _>>()?;
        let upgrades = self.upgrades.into_values().map(upgrade_row).collect::<Result<Vec<_>, _>>()?;
        let attempts_by_position = BTreeMap::from_iter(self.attempts.into_values());
        let attempts = attempts_by_position.into_values().map(attempt_row).collect::<Result<Vec<_>, _>>()?;
        let totals = self
            .totals
            .into_iter()
            .map(|((kind, bucket), (count, milliseconds))| totals_row(kind, bucket, count, milliseconds));
        let forgotten_clusters = || self.forgotten_clusters.iter().map(|name| [name.as_str().into()]);
        let mut sources: Vec<SqlRow> = Vec::new();
        let mut forgotten_sources: Vec<SqlRow> = Vec::new();
        for (id, source) in self.sources {
            match source {
                Some(source) => sources.push(vec![id.as_str().into(), to_json(source)?.into()]),
                None => forgotten_sources.push(vec![id.as_str().into()]),
            }
        }
        let statements = [
            Statement::for_rows("DELETE FROM sources WHERE id IN ({rows})", forgotten_sources),
            Statement::for_rows(
                "INSERT INTO sources {rows} ON CONFLICT (id) DO UPDATE SET body = excluded.body",
                sources,
            ),
            Statement::for_rows(
                "DELETE FROM upgrades WHERE (cluster, rollout, target) IN ({rows})",
                self.forgotten_upgrades.into_iter().map(key_columns),
            ),
            Statement::for_rows("DELETE FROM upgrades WHERE cluster IN ({rows})", forgotten_clusters()),
            Statement::for_rows("DELETE FROM clusters WHERE name IN ({rows})", forgotten_clusters()),
            Statement::for_rows(
                "INSERT INTO meta {rows} ON CONFLICT (name) DO UPDATE SET value = excluded.value",
                meta,
            ),
            Statement::for_rows(
                "INSERT INTO runs {rows} ON CONFLICT (rollout, run) DO UPDATE SET body = excluded.body",
                runs,
            ),
            Statement::for_rows(
                "INSERT INTO clusters {rows} ON CONFLICT (name) DO UPDATE SET body = excluded.body",
                clusters,
            ),
            Statement::for_rows(
                "INSERT INTO upgrades {rows} ON CONFLICT (cluster, rollout, target, run)
                 DO UPDATE SET revision = excluded.revision, body = excluded.body",
                upgrades,
            ),
            append_to_log(
                "attempts",
                "id, cluster, rollout, body",
                "ON CONFLICT (id) DO UPDATE SET body = excluded.body WHERE attempts.body <> excluded.body",
                attempts,
            ),
            Statement::for_rows(
                "DELETE FROM attempts WHERE id IN ({rows})",
                self.withdrawn_attempts.iter().map(|id| [id.as_str().into()]),
            ),
            Statement::for_rows(
                "INSERT INTO totals {rows} ON CONFLICT (rollout, driver, stream, result, bucket, step) DO UPDATE
                 SET count = totals.count + excluded.count, milliseconds = totals.milliseconds + excluded.milliseconds",
                totals,
            ),
            append_to_log("versions", "cluster, rollout, body", "", self.versions),
            append_to_log("events", "cluster, rollout, kind, body", "", self.events),
            append_to_log("outbox", "body", "", self.notifications),
        ];
        Ok(statements.into_iter().flatten().collect())
    }
}
