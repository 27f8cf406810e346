//! Reads the history: attempts, observed versions and events. Each is a log table whose rows are numbered by `seq`.

use serde::de::DeserializeOwned;

use super::{Store, StoreError, statement::Statement};
use crate::api::history::{EventPage, EventQuery, History, HistoryList, HistoryQuery, NumberedEvent, page_size};

/// Selects the rows of `table` that have the cluster, rollout and kind in `filter`. More conditions can be appended.
fn select_matching(table: HistoryList, filter: &EventQuery) -> Statement {
    let mut select = Statement::new(format!("SELECT seq, body FROM {table} WHERE TRUE"));
    for (column, value) in [("cluster", &filter.cluster), ("rollout", &filter.rollout), ("kind", &filter.kind)] {
        if let Some(value) = value {
            select = select.push_bind(&format!(" AND {column} = "), value.as_str());
        }
    }
    select
}

impl Store {
    /// Runs a statement that selects `seq` and `body`, and parses each body.
    pub(super) async fn fetch_log_rows<T: DeserializeOwned>(
        &mut self,
        select: Statement,
    ) -> Result<Vec<(i64, T)>, StoreError> {
        let rows: Vec<(i64, String)> = self.database.fetch_all(select).await?;
        rows.into_iter().map(|(seq, body)| Ok((seq, serde_json::from_str(&body)?))).collect()
    }

    /// One page of rows, newest first, and the `before` of the next page if there are more rows.
    async fn fetch_page<T: DeserializeOwned>(
        &mut self,
        table: HistoryList,
        filter: &EventQuery,
    ) -> Result<(Vec<(i64, T)>, Option<i64>), StoreError> {
        let size = page_size(filter.limit);
        let select = select_matching(table, filter)
            .push_bind(" AND seq < ", filter.before.unwrap_or(i64::MAX))
            .push_bind(" ORDER BY seq DESC LIMIT ", i64::from(size) + 1);
        let mut rows = self.fetch_log_rows(select).await?;
        let has_more = rows.len() > usize::from(size);
        rows.truncate(size.into());
        let next = if has_more { rows.last().map(|(seq, _)| *seq) } else { None };
        Ok((rows, next))
    }

    /// The latest entries of one list, oldest first. Sets `next` if the query asks for only this list.
    async fn fetch_history_list<T: DeserializeOwned>(
        &mut self,
        list: HistoryList,
        query: &HistoryQuery,
        next: &mut Option<i64>,
    ) -> Result<Vec<T>, StoreError> {
        if query.only.is_some_and(|only| only != list) {
            return Ok(Vec::new());
        }
        let HistoryQuery { cluster, rollout, limit, before, only } = query.clone();
        let filter = EventQuery { cluster, rollout, kind: None, limit, before };
        let (rows, next_page) = self.fetch_page(list, &filter).await?;
        if only.is_some() {
            *next = next_page;
        }
        Ok(rows.into_iter().rev().map(|(_, entry)| entry).collect())
    }

    pub async fn history(&mut self, query: &HistoryQuery) -> Result<History, StoreError> {
        let mut next = None;
        let attempts = self.fetch_history_list(HistoryList::Attempts, query, &mut next).await?;
        let versions = self.fetch_history_list(HistoryList::Versions, query, &mut next).await?;
        let events = self.fetch_history_list(HistoryList::Events, query, &mut next).await?;
        Ok(History { attempts, versions, events, next })
    }

    /// One page of events, newest first.
    pub async fn events(&mut self, filter: &EventQuery) -> Result<EventPage, StoreError> {
        let (rows, next) = self.fetch_page(HistoryList::Events, filter).await?;
        Ok(EventPage { events: rows.into_iter().map(|(seq, event)| NumberedEvent { seq, event }).collect(), next })
    }

    /// The `seq` of the newest event, or 0 if there are no events.
    pub async fn last_event_seq(&mut self) -> Result<i64, StoreError> {
        Ok(self.database.fetch_scalar(Statement::new("SELECT MAX(seq) FROM events")).await?.unwrap_or(0))
    }

    /// The events with `after < seq <= until`, oldest first.
    pub async fn events_between(
        &mut self,
        filter: &EventQuery,
        after: i64,
        until: i64,
    ) -> Result<Vec<NumberedEvent>, StoreError> {
        let select = select_matching(HistoryList::Events, filter)
            .push_bind(" AND seq > ", after)
            .push_bind(" AND seq <= ", until)
            .push_bind(" ORDER BY seq LIMIT ", until - after);
        let rows = self.fetch_log_rows(select).await?;
        Ok(rows.into_iter().map(|(seq, event)| NumberedEvent { seq, event }).collect())
    }
}
