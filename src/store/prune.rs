//! Deletes old history. Totals have a table of their own, so pruning never lowers a counter.

use jiff::Timestamp;
use serde::Deserialize;
use strum::IntoEnumIterator;

use super::{Store, StoreError, statement::Statement, upsert_meta};
use crate::{
    api::history::HistoryList,
    domain::{steering::Verb, types::names::ClusterName},
};

/// The most rows to delete from one table at a time: few enough that no commit waits long.
const MAX_ROWS: u32 = 1000;
const PRUNED_UNTIL_KEY: &str = "auditPrunedUntil";

/// The date in the body of a history row. An attempt is dated by its end, so an attempt in flight is never pruned.
#[derive(Deserialize)]
struct RowDate {
    #[serde(alias = "completedAt")]
    at: Option<Timestamp>,
}

fn is_older_than(body: &str, cutoff: Timestamp) -> bool {
    matches!(serde_json::from_str(body), Ok(RowDate { at: Some(at) }) if at < cutoff)
}

/// The times before which the history is deleted.
#[derive(Clone, Copy)]
pub struct Cutoffs {
    pub routine: Timestamp,
    /// For what a report has: attempts, and the events in [`audit_kinds`].
    pub audit: Timestamp,
}

/// The kinds of the events that a report lists, as a list for SQL.
pub(super) fn audit_kinds() -> String {
    let others = ["Edit", "Exempt", "Chosen", "Refused", "Revoke"].map(String::from);
    let kinds = Verb::iter().map(|verb| verb.to_string()).chain(others);
    kinds.map(|kind| format!("'{kind}'")).collect::<Vec<_>>().join(", ")
}

impl Store {
    /// Deletes one batch of the history from before the cutoffs. Returns whether there may be more to delete.
    pub async fn prune(&mut self, cutoffs: Cutoffs) -> Result<bool, StoreError> {
        let kinds = audit_kinds();
        let mut statements = Vec::new();
        for (table, condition, is_audit) in [
            (HistoryList::Events, format!("kind NOT IN ({kinds})"), false),
            (HistoryList::Versions, "TRUE".to_owned(), false),
            (HistoryList::Events, format!("kind IN ({kinds})"), true),
            (HistoryList::Attempts, "TRUE".to_owned(), true),
        ] {
            let cutoff = if is_audit { cutoffs.audit } else { cutoffs.routine };
            // The last row stays, so that no `seq` is used twice.
            let oldest = format!(
                "SELECT seq, body FROM {table} WHERE {condition} AND seq < (SELECT MAX(seq) FROM {table})
                 ORDER BY seq LIMIT $1"
            );
            let mut rows: Vec<(i64, String)> = self.database.fetch_all(Statement::new(oldest).bind(MAX_ROWS)).await?;
            rows.retain(|(_, body)| is_older_than(body, cutoff));
            if is_audit && !rows.is_empty() {
                let pruned_until = self.audit_pruned_until().await?.map_or(cutoff, |earlier| earlier.max(cutoff));
                statements.push(upsert_meta(PRUNED_UNTIL_KEY, serde_json::to_string(&pruned_until)?));
            }
            let delete = format!("DELETE FROM {table} WHERE seq IN ({{rows}})");
            statements.extend(Statement::for_rows(&delete, rows.into_iter().map(|(seq, _)| [seq.into()])));
        }
        if statements.is_empty() {
            return Ok(false);
        }
        Ok(self.write(statements).await? > 0)
    }

    async fn audit_pruned_until(&mut self) -> Result<Option<Timestamp>, StoreError> {
        let select = Statement::new("SELECT value FROM meta WHERE name = $1").bind(PRUNED_UNTIL_KEY);
        let value: Option<String> = self.database.fetch_scalar(select).await?;
        Ok(value.map(|value| serde_json::from_str(&value)).transpose()?)
    }

    /// The time from which on a report is complete. `None` if the store has no history.
    pub(super) async fn history_kept_since(&mut self) -> Result<Option<Timestamp>, StoreError> {
        if let Some(pruned_until) = self.audit_pruned_until().await? {
            return Ok(Some(pruned_until));
        }
        let mut dates = Vec::new();
        for table in [HistoryList::Events, HistoryList::Attempts] {
            let oldest = Statement::new(format!("SELECT seq, body FROM {table} ORDER BY seq LIMIT 1"));
            dates.extend(self.fetch_log_rows::<RowDate>(oldest).await?.into_iter().filter_map(|(_, date)| date.at));
        }
        Ok(dates.into_iter().min())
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
