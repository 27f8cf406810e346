//! Reading the past: attempts, versions seen and events.

use serde::de::DeserializeOwned;

use super::{Store, StoreError, sql::Sql};
use crate::api::history::{EventPage, EventQuery, History, HistoryList, HistoryQuery, NumberedEvent, page_size};

fn select(log: HistoryList, filter: &EventQuery) -> Sql {
    let columns = [("cluster", &filter.cluster), ("rollout", &filter.rollout), ("kind", &filter.kind)];
    let given = columns.into_iter().filter_map(|(column, value)| Some((column, value.as_deref()?)));
    let all = Sql::new(format!("SELECT seq, body FROM {log} WHERE TRUE"));
    given.fold(all, |sql, (column, value)| sql.then(&format!(" AND {column} = "), value))
}

impl Store {
    pub(super) async fn rows<T: DeserializeOwned>(&mut self, sql: Sql) -> Result<Vec<(i64, T)>, StoreError> {
        let rows: Vec<(i64, String)> = self.database.rows(sql).await?;
        rows.into_iter().map(|(seq, body)| Ok((seq, serde_json::from_str(&body)?))).collect()
    }

    /// The newest first, and the `before` of the next page if there is one.
    async fn page<T: DeserializeOwned>(
        &mut self,
        log: HistoryList,
        filter: &EventQuery,
    ) -> Result<(Vec<(i64, T)>, Option<i64>), StoreError> {
        let (before, size) = (filter.before.unwrap_or(i64::MAX), page_size(filter.limit));
        let query = select(log, filter).then(" AND seq < ", before);
        let mut rows = self.rows(query.then(" ORDER BY seq DESC LIMIT ", i64::from(size) + 1)).await?;
        let has_more = rows.len() > usize::from(size);
        rows.truncate(size.into());
        let next = rows.last().map(|(seq, _)| *seq).filter(|_| has_more);
        Ok((rows, next))
    }

    async fn part<T: DeserializeOwned>(
        &mut self,
        log: HistoryList,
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
            attempts: self.part(HistoryList::Attempts, query, &mut next).await?,
            versions: self.part(HistoryList::Versions, query, &mut next).await?,
            events: self.part(HistoryList::Events, query, &mut next).await?,
            next,
        })
    }

    pub async fn events(&mut self, filter: &EventQuery) -> Result<EventPage, StoreError> {
        let (rows, next) = self.page(HistoryList::Events, filter).await?;
        Ok(EventPage { events: rows.into_iter().map(|(seq, event)| NumberedEvent { seq, event }).collect(), next })
    }

    pub async fn last_event_seq(&mut self) -> Result<i64, StoreError> {
        Ok(self.database.value(Sql::new("SELECT MAX(seq) FROM events")).await?.unwrap_or(0))
    }

    /// The oldest first, from `after` up to and with `until`.
    pub async fn events_between(
        &mut self,
        filter: &EventQuery,
        after: i64,
        until: i64,
    ) -> Result<Vec<NumberedEvent>, StoreError> {
        let query = select(HistoryList::Events, filter).then(" AND seq > ", after).then(" AND seq <= ", until);
        let query = query.then(" ORDER BY seq LIMIT ", until - after);
        Ok(self.rows(query).await?.into_iter().map(|(seq, event)| NumberedEvent { seq, event }).collect())
    }
}
