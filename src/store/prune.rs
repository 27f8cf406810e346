//! Retention. Totals have a table of their own, so no counter goes down.

use jiff::Timestamp;
use serde::Deserialize;

use super::{Store, StoreError, sql::Sql};
use crate::{api::history::HistoryList, domain::types::names::ClusterName};

/// Few enough that no commit waits long behind them.
const ROWS: u32 = 1000;

/// An attempt is as old as its end, and one in flight has no age.
#[derive(Deserialize)]
struct Dated {
    #[serde(alias = "completedAt")]
    at: Option<Timestamp>,
}

impl Store {
    /// Drops some of the history from before `cutoff`. True if there may be more.
    pub async fn prune(&mut self, cutoff: Timestamp) -> Result<bool, StoreError> {
        let mut statements = Vec::new();
        for log in [HistoryList::Events, HistoryList::Versions, HistoryList::Attempts] {
            // The last row stays, so that no `seq` is used twice.
            let oldest =
                format!("SELECT seq, body FROM {log} WHERE seq < (SELECT MAX(seq) FROM {log}) ORDER BY seq LIMIT $1");
            let rows: Vec<(i64, String)> = self.database.rows(Sql::new(oldest).bind(ROWS)).await?;
            let is_old =
                |body: &str| serde_json::from_str(body).is_ok_and(|Dated { at }| at.is_some_and(|at| at < cutoff));
            let old = rows.into_iter().filter(|(_, body)| is_old(body));
            let delete = format!("DELETE FROM {log} WHERE seq IN ({{rows}})");
            statements.extend(Sql::for_rows(&delete, old.map(|(seq, _)| [seq.into()])));
        }
        Ok(!statements.is_empty() && self.write(statements).await? > 0)
    }

    pub async fn prune_earlier_runs(&mut self) -> Result<(), StoreError> {
        let statements = vec![
            Sql::new("DELETE FROM runs WHERE run < (SELECT MAX(run) FROM runs r WHERE r.rollout = runs.rollout)"),
            Sql::new(
                "DELETE FROM upgrades WHERE run < (SELECT MAX(run) FROM upgrades u
                 WHERE u.cluster = upgrades.cluster AND u.rollout = upgrades.rollout AND u.target = upgrades.target)",
            ),
        ];
        self.write(statements).await.map(drop)
    }

    /// Those of these clusters of which no event is left.
    pub async fn clusters_without_events(
        &mut self,
        clusters: Vec<ClusterName>,
    ) -> Result<Vec<ClusterName>, StoreError> {
        let select = "SELECT name FROM clusters WHERE name IN ({rows})
                      AND NOT EXISTS (SELECT 1 FROM events WHERE events.cluster = clusters.name)";
        let mut found = Vec::new();
        for select in Sql::for_rows(select, clusters.iter().map(|name| [name.as_str().into()])) {
            let rows: Vec<(String,)> = self.database.rows(select).await?;
            found.extend(rows.iter().map(|(name,)| name.as_str().into()));
        }
        Ok(found)
    }
}
