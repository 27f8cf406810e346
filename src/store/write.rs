//! Committing transitions.

use serde_json::to_string;
use sqlx::{Connection, SqliteConnection, query};

use super::{Store, StoreError};
use crate::domain::{change::Change, history::AttemptSummary, upgrade::Upgrade};

impl Store {
    /// Commits many transitions with one sync. Each lands whole or not at all; a conflict fails only its own.
    pub async fn commit(&mut self, transitions: &[&[Change]]) -> Result<Vec<Result<(), StoreError>>, StoreError> {
        let mut batch = self.connection.begin().await?;
        let mut results = Vec::new();
        for changes in transitions {
            let mut transition = batch.begin().await?;
            match write_all(&mut transition, changes).await {
                Ok(()) => results.push(Ok(transition.commit().await?)),
                Err(conflict @ StoreError::Conflict(_)) => {
                    transition.rollback().await?;
                    results.push(Err(conflict));
                }
                Err(other) => return Err(other),
            }
        }
        batch.commit().await?;
        Ok(results)
    }
}

async fn write_all(db: &mut SqliteConnection, changes: &[Change]) -> Result<(), StoreError> {
    for change in changes {
        let statement = match change {
            Change::Upgrade(upgrade) => {
                write_upgrade(db, upgrade).await?;
                continue;
            }
            Change::Run(run) => {
                query("INSERT INTO runs VALUES ($1, $2, $3) ON CONFLICT (rollout, run) DO UPDATE SET body = excluded.body")
                    .bind(run.rollout.as_str())
                    .bind(i64::from(run.number.0))
                    .bind(to_string(run)?)
            }
            Change::Cluster(cluster) => {
                query("INSERT INTO clusters VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET body = excluded.body")
                    .bind(cluster.name.as_str())
                    .bind(to_string(cluster)?)
            }
            Change::PauseAll(note) => {
                query("INSERT INTO meta VALUES ('paused', $1) ON CONFLICT (name) DO UPDATE SET value = excluded.value").bind(to_string(note)?)
            }
            Change::Withdraw(attempt) => query("DELETE FROM attempts WHERE id = $1").bind(attempt.as_str()),
            Change::Version(seen) => query("INSERT INTO versions SELECT COALESCE(MAX(seq), 0) + 1, $1, $2, $3 FROM versions")
                .bind(seen.id.cluster.as_str())
                .bind(seen.id.rollout.as_str())
                .bind(to_string(seen)?),
            Change::Event(event) => query("INSERT INTO events SELECT COALESCE(MAX(seq), 0) + 1, $1, $2, $3, $4 FROM events")
                .bind(event.cluster.as_ref().map(|cluster| cluster.as_str()))
                .bind(event.rollout.as_ref().map(|rollout| rollout.as_str()))
                .bind(to_string(event)?)
                .bind(&event.kind),
            Change::Notice(notice) => {
                query("INSERT INTO outbox SELECT COALESCE(MAX(seq), 0) + 1, $1 FROM outbox").bind(to_string(notice)?)
            }
            Change::Count(tally) => query(
                "INSERT INTO totals VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT (rollout, driver, stream, result, bucket, step)
                 DO UPDATE SET count = totals.count + excluded.count, milliseconds = totals.milliseconds + excluded.milliseconds",
            )
            .bind(tally.kind.rollout.as_str())
            .bind(tally.kind.driver.as_str())
            .bind(tally.kind.stream.to_string())
            .bind(tally.kind.result.to_string())
            .bind(i64::from(tally.bucket))
            .bind(tally.count.cast_signed())
            .bind(i64::try_from(tally.total.as_millis()).unwrap_or(i64::MAX))
            .bind(tally.kind.segment.map(|segment| segment.to_string()).unwrap_or_default()),
        };
        statement.execute(&mut *db).await?;
    }
    Ok(())
}

async fn write_upgrade(db: &mut SqliteConnection, upgrade: &Upgrade) -> Result<(), StoreError> {
    let id = &upgrade.id;
    let written = query(
        "INSERT INTO upgrades VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (cluster, rollout, target, run)
         DO UPDATE SET revision = excluded.revision, body = excluded.body WHERE upgrades.revision + 1 = excluded.revision",
    )
    .bind(id.cluster.as_str())
    .bind(id.rollout.as_str())
    .bind(id.target.as_str())
    .bind(i64::from(upgrade.run.0))
    .bind(i64::from(upgrade.revision))
    .bind(to_string(upgrade)?)
    .execute(&mut *db)
    .await?;
    if written.rows_affected() != 1 {
        return Err(StoreError::Conflict(id.clone()));
    }
    if let Some(attempt) = AttemptSummary::of(upgrade) {
        query(
            "INSERT INTO attempts VALUES ($1, (SELECT COALESCE(MAX(seq), 0) + 1 FROM attempts), $2, $3, $4)
             ON CONFLICT (id) DO UPDATE SET body = excluded.body WHERE attempts.body <> excluded.body",
        )
        .bind(attempt.id.as_str())
        .bind(id.cluster.as_str())
        .bind(id.rollout.as_str())
        .bind(to_string(&attempt)?)
        .execute(db)
        .await?;
    }
    Ok(())
}
