//! Reading the past: attempts, versions seen and events.

use serde::de::DeserializeOwned;
use sqlx::{QueryBuilder, Sqlite, query_scalar};

use super::{Store, StoreError};
use crate::domain::history::{EventPage, EventQuery, History, HistoryQuery, Log, NumberedEvent, page_size};

fn select(log: Log, filter: &EventQuery) -> QueryBuilder<Sqlite> {
    let mut query = QueryBuilder::new(format!("SELECT seq, body FROM {log} WHERE TRUE"));
    for (column, value) in [("cluster", &filter.cluster), ("rollout", &filter.rollout), ("kind", &filter.kind)] {
        if let Some(value) = value {
            query.push(format_args!(" AND {column} = ")).push_bind(value);
        }
    }
    query
}

impl Store {
    async fn rows<T: DeserializeOwned>(
        &mut self,
        mut query: QueryBuilder<Sqlite>,
    ) -> Result<Vec<(i64, T)>, StoreError> {
        let rows: Vec<(i64, String)> = query.build_query_as().fetch_all(&mut self.connection).await?;
        rows.into_iter().map(|(seq, body)| Ok((seq, serde_json::from_str(&body)?))).collect()
    }

    /// The newest first, and the `before` of the next page if there is one.
    async fn page<T: DeserializeOwned>(
        &mut self,
        log: Log,
        filter: &EventQuery,
    ) -> Result<(Vec<(i64, T)>, Option<i64>), StoreError> {
        let (mut query, size) = (select(log, filter), page_size(filter.limit));
        query.push(" AND seq < ").push_bind(filter.before.unwrap_or(i64::MAX));
        query.push(" ORDER BY seq DESC LIMIT ").push_bind(i64::from(size) + 1);
        let mut rows = self.rows(query).await?;
        let has_more = rows.len() > usize::from(size);
        rows.truncate(size.into());
        let next = rows.last().map(|(seq, _)| *seq).filter(|_| has_more);
        Ok((rows, next))
    }

    async fn part<T: DeserializeOwned>(
        &mut self,
        log: Log,
        query: &HistoryQuery,
        next: &mut Option<i64>,
    ) -> Result<Vec<T>, StoreError> {
        if query.only.is_some_and(|only| only != log) {
            return Ok(Vec::new());
        }
        let HistoryQuery { cluster, rollout, limit, before, only } = query.clone();
        let (rows, following) = self.page(log, &EventQuery { cluster, rollout, kind: None, limit, before }).await?;
        *next = only.and(following);
        Ok(rows.into_iter().rev().map(|(_, row)| row).collect())
    }

    pub async fn history(&mut self, query: &HistoryQuery) -> Result<History, StoreError> {
        let mut next = None;
        Ok(History {
            attempts: self.part(Log::Attempts, query, &mut next).await?,
            versions: self.part(Log::Versions, query, &mut next).await?,
            events: self.part(Log::Events, query, &mut next).await?,
            next,
        })
    }

    pub async fn events(&mut self, filter: &EventQuery) -> Result<EventPage, StoreError> {
        let (rows, next) = self.page(Log::Events, filter).await?;
        Ok(EventPage { events: rows.into_iter().map(|(seq, event)| NumberedEvent { seq, event }).collect(), next })
    }

    pub async fn last_event(&mut self) -> Result<i64, StoreError> {
        Ok(query_scalar("SELECT COALESCE(MAX(seq), 0) FROM events").fetch_one(&mut self.connection).await?)
    }

    /// The oldest first, from `after` up to and with `until`.
    pub async fn events_between(
        &mut self,
        filter: &EventQuery,
        after: i64,
        until: i64,
    ) -> Result<Vec<NumberedEvent>, StoreError> {
        let mut query = select(Log::Events, filter);
        query.push(" AND seq > ").push_bind(after).push(" AND seq <= ").push_bind(until).push(" ORDER BY seq");
        Ok(self.rows(query).await?.into_iter().map(|(seq, event)| NumberedEvent { seq, event }).collect())
    }
}
