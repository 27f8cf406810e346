//! Committing transitions.

use std::collections::{BTreeMap, HashMap};

use serde_json::to_string;

use super::{
    Store, StoreError,
    records::{RunRecord, UpgradeRecord},
    sql::{Cell, Sql},
};
use crate::{
    api::history::AttemptSummary,
    domain::{
        events::{
            change::{Change, ResultKind},
            state::ClusterState,
        },
        run::Run,
        types::names::{AttemptId, ClusterName, RolloutName, RunNumber, UpgradeId},
        upgrade::Upgrade,
    },
};

/// The run and the revision of each target's latest upgrade.
type Ages = HashMap<UpgradeId, (i64, i64)>;

fn upgrades(changes: &[Change]) -> impl Iterator<Item = &Upgrade> {
    changes.iter().filter_map(|change| if let Change::Upgrade(upgrade) = change { Some(&**upgrade) } else { None })
}

fn key(id: &UpgradeId) -> [Cell; 3] {
    [id.cluster.as_str(), id.rollout.as_str(), id.target.as_str()].map(Cell::from)
}

impl Store {
    /// Commits many transitions with one sync. Each lands whole or not at all; a conflict fails only its own.
    pub async fn commit(&mut self, transitions: &[&[Change]]) -> Result<Vec<Result<(), StoreError>>, StoreError> {
        self.begin().await?;
        let (mut ages, mut batch, mut results) = (self.ages(transitions).await?, Batch::default(), Vec::new());
        for changes in transitions {
            let result = advance(&mut ages, changes);
            if result.is_ok() {
                changes.iter().try_for_each(|change| batch.add(change))?;
            }
            results.push(result);
        }
        for statement in batch.statements()? {
            self.database.execute(statement).await?;
        }
        self.end().await.map(|()| results)
    }

    /// Replaces what discovery last found.
    pub async fn write_discovery_cache(&mut self, listings: &impl serde::Serialize) -> Result<(), StoreError> {
        let upsert = "INSERT INTO meta VALUES ('listings', $1) ON CONFLICT (name) DO UPDATE SET value = excluded.value";
        self.write(vec![Sql::new(upsert).bind(to_string(listings)?)]).await.map(drop)
    }

    async fn ages(&mut self, transitions: &[&[Change]]) -> Result<Ages, StoreError> {
        let select = "SELECT cluster, rollout, target, run, revision FROM ({rows}) AS wanted
                      CROSS JOIN upgrades WHERE cluster = column1 AND rollout = column2 AND target = column3";
        let keys: Vec<_> = transitions.iter().flat_map(|changes| upgrades(changes)).map(|it| key(&it.id)).collect();
        let mut ages = Ages::new();
        for select in Sql::for_rows(select, keys) {
            let rows: Vec<(String, String, String, i64, i64)> = self.database.rows(select).await?;
            for (cluster, rollout, target, run, revision) in rows {
                let id = UpgradeId { cluster: (*cluster).into(), rollout: (*rollout).into(), target: (*target).into() };
                let age = ages.entry(id).or_default();
                *age = (run, revision).max(*age);
            }
        }
        Ok(ages)
    }
}

/// An upgrade has to be the next revision of the stored one, or of a later run.
fn advance(ages: &mut Ages, changes: &[Change]) -> Result<(), StoreError> {
    let mut own = Ages::new();
    for upgrade in upgrades(changes) {
        let (id, age) = (&upgrade.id, (upgrade.run.0.into(), upgrade.revision.into()));
        if own.get(id).or(ages.get(id)).is_some_and(|&(run, revision)| age.0 <= run && age != (run, revision + 1)) {
            return Err(StoreError::Conflict(id.clone()));
        }
        own.insert(id.clone(), age);
    }
    ages.extend(own);
    Ok(())
}

/// What many transitions come to: the last state of each record, and the rows for the logs.
#[derive(Default)]
struct Batch<'a> {
    meta: BTreeMap<&'static str, String>,
    runs: BTreeMap<(&'a RolloutName, RunNumber), &'a Run>,
    clusters: BTreeMap<&'a ClusterName, &'a ClusterState>,
    upgrades: BTreeMap<(&'a UpgradeId, RunNumber), &'a Upgrade>,
    /// Each with its place in the order.
    attempts: HashMap<AttemptId, (usize, AttemptSummary)>,
    withdrawn: Vec<&'a AttemptId>,
    forgotten: Vec<&'a UpgradeId>,
    forgotten_clusters: Vec<&'a ClusterName>,
    totals: BTreeMap<(&'a ResultKind, u32), (i64, i64)>,
    versions: Vec<Vec<Cell>>,
    events: Vec<Vec<Cell>>,
    notices: Vec<Vec<Cell>>,
}

/// Rows for the end of a log. Each gets the next `seq`, in their order.
fn append(table: &str, columns: &str, more: &str, rows: Vec<Vec<Cell>>) -> Vec<Sql> {
    let values: String = (0..columns.split(',').count()).map(|at| format!(", column{}", at + 2)).collect();
    let insert = format!(
        "INSERT INTO {table} (seq, {columns})
         SELECT (SELECT COALESCE(MAX(seq), 0) FROM {table}) + ROW_NUMBER() OVER (ORDER BY column1){values}
         FROM ({{rows}}) AS new WHERE TRUE {more}"
    );
    Sql::for_rows(&insert, (0..).zip(rows).map(|(place, row)| [Cell::Number(place)].into_iter().chain(row)))
}

impl<'a> Batch<'a> {
    fn add(&mut self, change: &'a Change) -> serde_json::Result<()> {
        match change {
            Change::PauseAll(note) => drop(self.meta.insert("paused", to_string(note)?)),
            Change::Trust(trust) => drop(self.meta.insert("trust", to_string(trust)?)),
            Change::ConfigRevisions(editions) => drop(self.meta.insert("editions", to_string(editions)?)),
            Change::Baselines(baselines) => drop(self.meta.insert("baselines", to_string(baselines)?)),
            Change::Run(run) => drop(self.runs.insert((&run.rollout, run.number), run)),
            Change::Cluster(cluster) => drop(self.clusters.insert(&cluster.name, cluster)),
            Change::Upgrade(upgrade) => {
                self.upgrades.insert((&upgrade.id, upgrade.run), upgrade);
                if let Some(attempt) = AttemptSummary::of(upgrade) {
                    let place = self.attempts.get(&attempt.id).map_or(self.attempts.len(), |(place, _)| *place);
                    self.attempts.insert(attempt.id.clone(), (place, attempt));
                }
            }
            Change::ForgetUpgrade(id) => {
                self.upgrades.retain(|(other, _), _| *other != id);
                self.forgotten.push(id);
            }
            Change::ForgetCluster(name) => {
                self.upgrades.retain(|(id, _), _| id.cluster != *name);
                self.clusters.remove(name);
                self.forgotten_clusters.push(name);
            }
            Change::WithdrawAttempt(attempt) => self.withdrawn.push(attempt),
            Change::Count(tally) => {
                let (count, milliseconds) = self.totals.entry((&tally.kind, tally.bucket)).or_default();
                *count += tally.count.cast_signed();
                *milliseconds = milliseconds.saturating_add(tally.total.as_millis().try_into().unwrap_or(i64::MAX));
            }
            Change::Version(seen) => {
                let UpgradeId { cluster, rollout, .. } = &seen.id;
                self.versions.push(vec![cluster.as_str().into(), rollout.as_str().into(), to_string(seen)?.into()]);
            }
            Change::Event(event) => self.events.push(vec![
                event.cluster.as_ref().map(ClusterName::as_str).into(),
                event.rollout.as_ref().map(RolloutName::as_str).into(),
                event.kind.as_str().into(),
                to_string(event)?.into(),
            ]),
            Change::Notification(notice) => self.notices.push(vec![to_string(notice)?.into()]),
        }
        Ok(())
    }

    fn statements(self) -> serde_json::Result<Vec<Sql>> {
        type Rows = serde_json::Result<Vec<Vec<Cell>>>;
        let meta = self.meta.into_iter().map(|(name, value)| [name.into(), value.into()]);
        let run = |it: &Run| {
            Ok(vec![it.rollout.as_str().into(), it.number.0.into(), to_string(&RunRecord::from(it))?.into()])
        };
        let runs: Rows = self.runs.into_values().map(run).collect();
        let cluster = |it: &ClusterState| Ok(vec![it.name.as_str().into(), to_string(it)?.into()]);
        let clusters: Rows = self.clusters.into_values().map(cluster).collect();
        let upgrade = |it: &Upgrade| {
            let body = to_string(&UpgradeRecord::from(it))?;
            Ok(key(&it.id).into_iter().chain([it.run.0.into(), it.revision.into(), body.into()]).collect())
        };
        let upgrades: Rows = self.upgrades.into_values().map(upgrade).collect();
        let attempt = |it: AttemptSummary| {
            let names = [it.id.as_str(), it.upgrade.cluster.as_str(), it.upgrade.rollout.as_str()];
            Ok(names.map(Cell::from).into_iter().chain([to_string(&it)?.into()]).collect())
        };
        let attempts: Rows = BTreeMap::from_iter(self.attempts.into_values()).into_values().map(attempt).collect();
        let totals = self.totals.into_iter().map(|((kind, bucket), (count, milliseconds))| {
            let (stream, result) = (kind.stream.to_string(), kind.result.to_string());
            let step = kind.step.map(|segment| segment.to_string()).unwrap_or_default();
            let names = [kind.rollout.as_str(), &kind.driver, &stream, &result].map(Cell::from);
            names.into_iter().chain([bucket.into(), count.into(), milliseconds.into(), step.into()])
        });
        let gone_clusters = || self.forgotten_clusters.iter().map(|name| [name.as_str().into()]);
        let statements = [
            Sql::for_rows(
                "DELETE FROM upgrades WHERE (cluster, rollout, target) IN ({rows})",
                self.forgotten.into_iter().map(key),
            ),
            Sql::for_rows("DELETE FROM upgrades WHERE cluster IN ({rows})", gone_clusters()),
            Sql::for_rows("DELETE FROM clusters WHERE name IN ({rows})", gone_clusters()),
            Sql::for_rows("INSERT INTO meta {rows} ON CONFLICT (name) DO UPDATE SET value = excluded.value", meta),
            Sql::for_rows(
                "INSERT INTO runs {rows} ON CONFLICT (rollout, run) DO UPDATE SET body = excluded.body",
                runs?,
            ),
            Sql::for_rows(
                "INSERT INTO clusters {rows} ON CONFLICT (name) DO UPDATE SET body = excluded.body",
                clusters?,
            ),
            Sql::for_rows(
                "INSERT INTO upgrades {rows} ON CONFLICT (cluster, rollout, target, run)
                 DO UPDATE SET revision = excluded.revision, body = excluded.body",
                upgrades?,
            ),
            append(
                "attempts",
                "id, cluster, rollout, body",
                "ON CONFLICT (id) DO UPDATE SET body = excluded.body WHERE attempts.body <> excluded.body",
                attempts?,
            ),
            Sql::for_rows(
                "DELETE FROM attempts WHERE id IN ({rows})",
                self.withdrawn.iter().map(|id| [id.as_str().into()]),
            ),
            Sql::for_rows(
                "INSERT INTO totals {rows} ON CONFLICT (rollout, driver, stream, result, bucket, step) DO UPDATE
                 SET count = totals.count + excluded.count, milliseconds = totals.milliseconds + excluded.milliseconds",
                totals,
            ),
            append("versions", "cluster, rollout, body", "", self.versions),
            append("events", "cluster, rollout, kind, body", "", self.events),
            append("outbox", "body", "", self.notices),
        ];
        Ok(statements.into_iter().flatten().collect())
    }
}
