//! Reads the history: attempts, observed versions and events. Each is a log table whose rows are numbered by `seq`.

use jiff::Timestamp;
use serde::de::DeserializeOwned;

use super::{Store, StoreError, statement::Statement};
use crate::{
    api::history::{
        AttemptSummary, EventPage, EventQuery, History, HistoryList, HistoryQuery, NumberedEvent, page_size,
    },
    domain::{
        events::change::{Event, VersionSeen},
        types::names::{ClusterName, RolloutName},
    },
};

/// How many rows are read at a time, once the first read has not filled a page.
const SEARCH_ROWS: i64 = 2000;
/// With no period, a page ends after this many reads, however few of their rows the caller may see.
const MAX_SEARCHES: usize = 25;

/// What an entry of the history is about.
#[derive(Clone, Copy)]
pub struct EntrySubject<'a> {
    pub rollout: Option<&'a RolloutName>,
    pub cluster: Option<&'a ClusterName>,
    /// Empty unless the entry is an event.
    pub kind: &'a str,
}

/// Whether the caller may see an entry.
pub type Visibility<'a> = &'a (dyn Fn(EntrySubject<'_>) -> bool + Sync);

/// Lets a caller who has the store itself see every entry.
pub const EVERYTHING: Visibility<'static> = &|_| true;

/// An entry of one of the history's lists.
pub trait LogEntry: DeserializeOwned {
    fn subject(&self) -> EntrySubject<'_>;

    /// The entry's first and last moment. An attempt in flight has no last moment.
    fn times(&self) -> (Timestamp, Option<Timestamp>);

    fn is_within(&self, since: Option<Timestamp>, until: Option<Timestamp>) -> bool {
        let (start, end) = self.times();
        until.is_none_or(|until| start < until) && end.is_none_or(|end| Some(end) >= since)
    }
}

impl LogEntry for AttemptSummary {
    fn subject(&self) -> EntrySubject<'_> {
        EntrySubject { rollout: Some(&self.upgrade.rollout), cluster: Some(&self.upgrade.cluster), kind: "" }
    }

    fn times(&self) -> (Timestamp, Option<Timestamp>) {
        (self.started_at, self.completed_at)
    }
}

impl LogEntry for VersionSeen {
    fn subject(&self) -> EntrySubject<'_> {
        EntrySubject { rollout: Some(&self.id.rollout), cluster: Some(&self.id.cluster), kind: "" }
    }

    fn times(&self) -> (Timestamp, Option<Timestamp>) {
        (self.at, Some(self.at))
    }
}

impl LogEntry for Event {
    fn subject(&self) -> EntrySubject<'_> {
        EntrySubject { rollout: self.rollout.as_ref(), cluster: self.cluster.as_ref(), kind: &self.kind }
    }

    fn times(&self) -> (Timestamp, Option<Timestamp>) {
        (self.at, Some(self.at))
    }
}

/// The conditions on a page's entries that the tables have no columns for.
#[derive(Clone, Copy)]
struct EntryFilter<'a> {
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    is_visible: Visibility<'a>,
}

/// Selects the rows of `table` that have the cluster, rollout and kind in `filter`. More conditions can be appended.
pub(super) fn select_matching(table: HistoryList, filter: &EventQuery) -> Statement {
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
    async fn fetch_page<T: LogEntry>(
        &mut self,
        table: HistoryList,
        query: &EventQuery,
        EntryFilter { since, until, is_visible }: EntryFilter<'_>,
    ) -> Result<(Vec<(i64, T)>, Option<i64>), StoreError> {
        let size = usize::from(page_size(query.limit));
        let mut before = query.before.unwrap_or(i64::MAX);
        let mut limit = i64::from(page_size(query.limit)) + 1;
        let mut page = Vec::new();
        for searches in 1.. {
            let select = select_matching(table, query).push_bind(" AND seq < ", before);
            let rows: Vec<(i64, T)> = self.fetch_log_rows(select.push_bind(" ORDER BY seq DESC LIMIT ", limit)).await?;
            // A long attempt may be followed by shorter ones, so a small read says nothing about the rows before it.
            let is_past_period = limit >= SEARCH_ROWS && rows.iter().all(|(_, entry)| !entry.is_within(since, None));
            let is_last_read = i64::try_from(rows.len()) != Ok(limit) || is_past_period;
            before = rows.last().map_or(before, |(seq, _)| *seq);
            page.extend(
                rows.into_iter().filter(|(_, entry)| entry.is_within(since, until) && is_visible(entry.subject())),
            );
            if page.len() > size {
                page.truncate(size);
                before = page.last().map_or(before, |(seq, _)| *seq);
                break;
            }
            if is_last_read {
                return Ok((page, None));
            }
            if searches >= MAX_SEARCHES && since.is_none() && until.is_none() {
                break;
            }
            limit = limit.max(SEARCH_ROWS);
        }
        Ok((page, Some(before)))
    }

    /// The latest entries of one list, oldest first. Sets `next` if the query asks for only this list.
    async fn fetch_history_list<T: LogEntry>(
        &mut self,
        list: HistoryList,
        query: &HistoryQuery,
        is_visible: Visibility<'_>,
        next: &mut Option<i64>,
    ) -> Result<Vec<T>, StoreError> {
        if query.only.is_some_and(|only| only != list) {
            return Ok(Vec::new());
        }
        let HistoryQuery { cluster, rollout, since, until, limit, before, only } = query.clone();
        let query = EventQuery { cluster, rollout, kind: None, limit, before };
        let (rows, next_page) = self.fetch_page(list, &query, EntryFilter { since, until, is_visible }).await?;
        if only.is_some() {
            *next = next_page;
        }
        Ok(rows.into_iter().rev().map(|(_, entry)| entry).collect())
    }

    pub async fn history(&mut self, query: &HistoryQuery, is_visible: Visibility<'_>) -> Result<History, StoreError> {
        let mut next = None;
        let attempts = self.fetch_history_list(HistoryList::Attempts, query, is_visible, &mut next).await?;
        let versions = self.fetch_history_list(HistoryList::Versions, query, is_visible, &mut next).await?;
        let events = self.fetch_history_list(HistoryList::Events, query, is_visible, &mut next).await?;
        Ok(History { attempts, versions, events, next })
    }

    /// One page of events, newest first.
    pub async fn events(&mut self, query: &EventQuery, is_visible: Visibility<'_>) -> Result<EventPage, StoreError> {
        let filter = EntryFilter { since: None, until: None, is_visible };
        let (rows, next) = self.fetch_page(HistoryList::Events, query, filter).await?;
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
