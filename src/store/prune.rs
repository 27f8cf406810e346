//! Deletes old history. Totals have a table of their own, so pruning never lowers a counter.

use jiff::Timestamp;
use serde::Deserialize;

use super::{Store, StoreError, statement::Statement};
use crate::{api::history::HistoryList, domain::types::names::ClusterName};

/// The most rows to delete from one table at a time: few enough that no commit waits long.
const MAX_ROWS: u32 = 1000;

/// The date in the body of a history row. An attempt is dated by its end, so an attempt in flight is never pruned.
#[derive(Deserialize)]
struct RowDate {
    #[serde(alias = "completedAt")]
    at: Option<Timestamp>,
}

fn is_older_than(body: &str, cutoff: Timestamp) -> bool {
    matches!(serde_json::from_str(body), Ok(RowDate { at: Some(at) }) if at < cutoff)
}

impl Store {
    /// Deletes one batch of the history from before `cutoff`. Returns whether there may be more to delete.
    pub async fn prune(&mut self, cutoff: Timestamp) -> Result<bool, StoreError> {
        let mut statements = Vec::new();
        for table in [HistoryList::Events, HistoryList::Versions, HistoryList::Attempts] {
            // The last row stays, so that no `seq` is used twice.
            let oldest = format!(
                "SELECT seq, body FROM {table} WHERE seq < (SELECT MAX(seq) FROM {table}) ORDER BY seq LIMIT $1"
            );
            let rows: Vec<(i64, String)> = self.database.fetch_all(Statement::new(oldest).bind(MAX_ROWS)).await?;
            let expired = rows.into_iter().filter(|(_, body)| is_older_than(body, cutoff));
            let delete = format!("DELETE FROM {table} WHERE seq IN ({{rows}})");
            statements.extend(Statement::for_rows(&delete, expired.map(|(seq, _)| [seq.into()])));
        }
        if statements.is_empty() {
            return Ok(false);
        }
        Ok(self.write(statements).await? > 0)
    }

    /// Deletes the runs and upgrades that a later run has replaced.
    pub async fn prune_earlier_runs(&mut self) -> Result<(), StoreError> {
        let statements = vec![
            Statement::new("DELETE FROM runs WHERE run < (SELECT MAX(run) FROM runs r WHERE r.rollout = runs.rollout)"),
            Statement::new(
                "DELETE FROM upgrades WHERE run < (SELECT MAX(run) FROM upgrades u
                 WHERE u.cluster = upgrades.cluster AND u.rollout = upgrades.rollout AND u.target = upgrades.target)",
            ),
        ];
        self.write(statements).await?;
        Ok(())
    }

    /// Returns those of `clusters` that have no events left.
    pub async fn clusters_without_events(
        &mut self,
        clusters: Vec<ClusterName>,
    ) -> Result<Vec<ClusterName>, StoreError> {
        let template = "SELECT name FROM clusters WHERE name IN ({rows})
                        AND NOT EXISTS (SELECT 1 FROM events WHERE events.cluster = clusters.name)";
        let mut found = Vec::new();
        for select in Statement::for_rows(template, clusters.iter().map(|name| [name.as_str().into()])) {
            let rows: Vec<(String,)> = self.database.fetch_all(select).await?;
            found.extend(rows.iter().map(|(name,)| name.as_str().into()));
        }
        Ok(found)
    }
}
