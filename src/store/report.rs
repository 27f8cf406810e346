//! Writes a report a batch of rows at a time, so that it need not fit into memory, and holds no connection for long.

use std::io;

use jiff::Timestamp;
use serde::Serialize;

use super::{
    Store, StoreError,
    history::{LogEntry, Visibility, select_matching},
    prune::audit_kinds,
    statement::Statement,
};
use crate::{
    api::{
        history::{AttemptSummary, EventQuery, HistoryList},
        report::{self, Report, ReportFormat, ReportQuery},
    },
    domain::events::change::Event,
    util::csv::CsvWriter,
};

const BATCH_ROWS: u32 = 1000;

/// The next rows of a report.
pub enum ReportBatch {
    /// The report with its lists left empty.
    Start(Report),
    Attempts(Vec<AttemptSummary>),
    Events(Vec<Event>),
}

/// How far a report has been read.
pub struct ReportCursor {
    query: ReportQuery,
    until: Timestamp,
    has_started: bool,
    /// `None` at the end.
    list: Option<HistoryList>,
    after: i64,
}

/// Turns the batches of one report into bytes.
pub struct ReportEncoder {
    format: ReportFormat,
    is_in_events: bool,
    has_items: bool,
}

impl ReportCursor {
    pub fn new(query: ReportQuery, now: Timestamp) -> Self {
        let until = query.until.unwrap_or(now);
        Self { query, until, has_started: false, list: Some(HistoryList::Attempts), after: 0 }
    }

    /// `None` at the end. A batch may be empty, and each list has at least one batch.
    pub async fn next(
        &mut self,
        store: &mut Store,
        is_visible: Visibility<'_>,
    ) -> Result<Option<ReportBatch>, StoreError> {
        if !std::mem::replace(&mut self.has_started, true) {
            let mut report = self.start(store.history_kept_since().await?);
            // A name that has left the fleet file is valid, so a typo can only be told by its lack of history.
            for (column, name) in [("rollout", &self.query.rollout), ("cluster", &self.query.cluster)] {
                let Some(name) = name else { continue };
                let select = format!(
                    "SELECT seq FROM events WHERE {column} = $1 AND kind <> 'Refused'
                     UNION ALL SELECT seq FROM attempts WHERE {column} = $1 LIMIT 1"
                );
                if store.database.fetch_scalar::<i64>(Statement::new(select).bind(name.as_str())).await?.is_none() {
                    report.warnings.push(format!("the history has no {column} {name:?}; check the name"));
                }
            }
            return Ok(Some(ReportBatch::Start(report)));
        }
        Ok(match self.list {
            None => None,
            Some(HistoryList::Attempts) => {
                let select = select_matching(HistoryList::Attempts, &self.filter());
                Some(ReportBatch::Attempts(self.read(store, select, is_visible, Some(HistoryList::Events)).await?))
            }
            Some(HistoryList::Events | HistoryList::Versions) => {
                let select = format!("SELECT seq, body FROM events WHERE kind IN ({})", audit_kinds());
                let mut events: Vec<Event> = self.read(store, Statement::new(select), is_visible, None).await?;
                // A command for a whole rollout, or for the whole fleet, concerns each of its clusters too.
                let ReportQuery { rollout, cluster, .. } = &self.query;
                let agrees = |wanted: &Option<String>, own: Option<&str>| {
                    wanted.as_deref().zip(own).is_none_or(|(wanted, own)| wanted == own)
                };
                events.retain(|event| {
                    agrees(rollout, event.rollout.as_ref().map(|name| name.as_str()))
                        && agrees(cluster, event.cluster.as_ref().map(|name| name.as_str()))
                });
                Some(ReportBatch::Events(events))
            }
        })
    }

    fn filter(&self) -> EventQuery {
        EventQuery { rollout: self.query.rollout.clone(), cluster: self.query.cluster.clone(), ..EventQuery::default() }
    }

    fn start(&self, kept_since: Option<Timestamp>) -> Report {
        let warning = match kept_since {
            None => Some("the store has no history".to_owned()),
            Some(kept_since) => (self.query.since < kept_since)
                .then(|| format!("the period reaches back beyond what is kept: the history begins at {kept_since:.0}")),
        };
        Report {
            since: self.query.since,
            until: self.until,
            kept_since,
            warnings: warning.into_iter().collect(),
            attempts: Vec::new(),
            events: Vec::new(),
        }
    }

    /// Rows are not in the order of their times if the clock has jumped, so the whole list is read.
    async fn read<T: LogEntry>(
        &mut self,
        store: &mut Store,
        select: Statement,
        is_visible: Visibility<'_>,
        next_list: Option<HistoryList>,
    ) -> Result<Vec<T>, StoreError> {
        let select = select.push_bind(" AND seq > ", self.after).push_bind(" ORDER BY seq LIMIT ", BATCH_ROWS);
        let rows: Vec<(i64, T)> = store.fetch_log_rows(select).await?;
        match rows.last() {
            Some((seq, _)) => self.after = *seq,
            None => (self.list, self.after) = (next_list, 0),
        }
        let is_wanted =
            |entry: &T| entry.is_within(Some(self.query.since), Some(self.until)) && is_visible(entry.subject());
        Ok(rows.into_iter().map(|(_, entry)| entry).filter(is_wanted).collect())
    }
}

impl ReportEncoder {
    pub fn new(format: ReportFormat) -> Self {
        Self { format, is_in_events: false, has_items: false }
    }

    /// `None` ends the report.
    pub fn encode(&mut self, batch: Option<&ReportBatch>) -> io::Result<Vec<u8>> {
        match self.format {
            ReportFormat::Json => self.encode_json(batch),
            ReportFormat::Csv => encode_csv(batch),
        }
    }

    fn encode_json(&mut self, batch: Option<&ReportBatch>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match batch {
            Some(ReportBatch::Start(report)) => {
                // The two empty lists come last.
                serde_json::to_writer(&mut bytes, report)?;
                bytes.truncate(bytes.len() - r#"],"events":[]}"#.len());
            }
            Some(ReportBatch::Attempts(attempts)) => self.write_items(&mut bytes, attempts)?,
            Some(ReportBatch::Events(events)) => {
                if !std::mem::replace(&mut self.is_in_events, true) {
                    bytes.extend(br#"],"events":["#);
                    self.has_items = false;
                }
                self.write_items(&mut bytes, events)?;
            }
            None => bytes.extend(b"]}\n"),
        }
        Ok(bytes)
    }

    fn write_items(&mut self, bytes: &mut Vec<u8>, items: &[impl Serialize]) -> io::Result<()> {
        for item in items {
            bytes.extend_from_slice(if std::mem::replace(&mut self.has_items, true) { b",\n" } else { b"\n" });
            serde_json::to_writer(&mut *bytes, item)?;
        }
        Ok(())
    }
}

fn encode_csv(batch: Option<&ReportBatch>) -> io::Result<Vec<u8>> {
    let mut writer = CsvWriter::new(Vec::new());
    match batch {
        Some(ReportBatch::Start(start)) => report::write_csv_start(&mut writer, &start.warnings)?,
        Some(ReportBatch::Attempts(attempts)) => {
            for attempt in attempts {
                report::write_csv_attempt(&mut writer, attempt)?;
            }
        }
        Some(ReportBatch::Events(events)) => {
            for event in events {
                report::write_csv_event(&mut writer, event)?;
            }
        }
        None => {}
    }
    writer.finish()
}
