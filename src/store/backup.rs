//! Export and import of the whole store as lines of JSON: a header, a line for each row, and a checksum.

use std::{
    io::{self, BufRead, Write},
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    CURRENT_FORMAT, FIRST_FORMAT_WITH_SOURCES, Location, OLDEST_FORMAT, Store, StoreError,
    database::OpenMode,
    folder::StateFolder,
    statement::{SqlRow, SqlValue, Statement},
    upsert_meta,
};
use crate::domain::{schedule::time_after, steering::Note};

/// A table and its columns. In an exported row, the integers come first.
pub(super) struct ExportedTable {
    pub name: &'static str,
    integers: &'static [&'static str],
    texts: &'static [&'static str],
}

/// The tables `leader` and `commands` are left out, because their rows expire within seconds. So is `sign_ins`, because
/// an import must not bring a revoked sign-in back.
pub(super) const TABLES: [ExportedTable; 12] = [
    ExportedTable { name: "meta", integers: &[], texts: &["name", "value"] },
    ExportedTable { name: "clusters", integers: &[], texts: &["name", "body"] },
    ExportedTable { name: "runs", integers: &["run"], texts: &["rollout", "body"] },
    ExportedTable {
        name: "upgrades",
        integers: &["run", "revision"],
        texts: &["cluster", "rollout", "target", "body"],
    },
    ExportedTable { name: "attempts", integers: &["seq"], texts: &["id", "cluster", "rollout", "body"] },
    ExportedTable { name: "versions", integers: &["seq"], texts: &["cluster", "rollout", "body"] },
    ExportedTable { name: "events", integers: &["seq"], texts: &["cluster", "rollout", "kind", "body"] },
    ExportedTable {
        name: "totals",
        integers: &["bucket", "count", "milliseconds"],
        texts: &["rollout", "driver", "stream", "result", "step"],
    },
    ExportedTable { name: "outbox", integers: &["seq"], texts: &["body"] },
    ExportedTable { name: "receivers", integers: &["seq"], texts: &["name"] },
    ExportedTable { name: "sources", integers: &[], texts: &["id", "body"] },
    ExportedTable { name: "inventory", integers: &[], texts: &["cluster", "body"] },
];

/// The tables in an export of `format`. A migration that changes a table or a column must keep the earlier list here.
fn tables_in_format(format: i64) -> Option<&'static [ExportedTable]> {
    match format {
        OLDEST_FORMAT..FIRST_FORMAT_WITH_SOURCES => Some(&TABLES[..10]),
        FIRST_FORMAT_WITH_SOURCES..=CURRENT_FORMAT => Some(&TABLES),
        _ => None,
    }
}

/// How many rows an import holds in memory at a time.
const BATCH_ROWS: usize = 512;

/// Importing an older export pauses the fleet, because a user may have paused or aborted a rollout since the export.
const MAX_AGE_WITHOUT_PAUSE: Duration = Duration::from_mins(10);

/// The result of a successful import.
#[derive(Debug)]
pub struct ImportSummary {
    pub rows: u64,
    /// Whether the fleet was paused because of the export's age.
    pub is_paused: bool,
}

/// One line of an export.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum ExportLine {
    #[serde(rename = "fleetupState")]
    Header { format: i64, at: Timestamp },
    /// The name of a table, and one of its rows.
    Row(String, SqlRow),
    /// The checksum of all earlier lines, without their line ends.
    Sha256(String),
}

/// Why an export failed.
#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error("the store has the earlier format {0}; run the daemon on it once first")]
    OldFormat(i64),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Write(#[from] io::Error),
}

/// Why an import failed. Nothing has been imported.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Invalid(#[from] InvalidImport),
    #[error("cannot make a temporary folder to migrate the export in: {0}")]
    TemporaryFolder(io::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// An import that cannot succeed with this file and this store, however often it is retried.
#[derive(Debug, thiserror::Error)]
pub enum InvalidImport {
    #[error("the store is in use, and is never overwritten; import into a new store")]
    StoreInUse,
    #[error("the export is empty, or cut short")]
    Truncated,
    #[error("line {0} is not what `fleetup state export` writes; is the file still compressed?")]
    MalformedLine(u64),
    #[error("line {line} is not what `fleetup state export` writes ({cause}); is the file still compressed?")]
    UnreadableLine { line: u64, cause: io::Error },
    #[error(
        "the export has format {0}, and this fleetup reads formats {OLDEST_FORMAT} to {CURRENT_FORMAT}; \
         use the fleetup that wrote the export"
    )]
    UnsupportedFormat(i64),
    #[error("the export does not match its checksum, so it was changed or damaged; import another backup")]
    ChecksumMismatch,
    #[error("the export has a record that cannot be read")]
    UnreadableRecord,
}

impl ExportedTable {
    /// The column names, separated by commas.
    pub fn columns(&self) -> String {
        [self.integers, self.texts].concat().join(", ")
    }

    /// Whether `row` has a value of the right type for each column.
    fn accepts(&self, row: &[SqlValue]) -> bool {
        let has_right_type =
            |(index, value): (usize, &SqlValue)| matches!(value, SqlValue::Integer(_)) == (index < self.integers.len());
        row.len() == self.integers.len() + self.texts.len() && row.iter().enumerate().all(has_right_type)
    }
}

/// Writes one line of an export, and adds it to the checksum.
fn write_line(output: &mut impl Write, digest: &mut Sha256, line: &ExportLine) -> io::Result<()> {
    let json = serde_json::to_string(line)?;
    digest.update(&json);
    writeln!(output, "{json}")
}

fn checksum(digest: &Sha256) -> String {
    hex::encode(digest.clone().finalize())
}

/// An export whose header has been read.
struct ExportReader<R> {
    format: i64,
    tables: &'static [ExportedTable],
    exported_at: Timestamp,
    digest: Sha256,
    lines: io::Lines<R>,
}

impl<R: BufRead> ExportReader<R> {
    fn open(input: R) -> Result<Self, InvalidImport> {
        let mut lines = input.lines();
        let header = lines.next().ok_or(InvalidImport::Truncated)?;
        let header = header.map_err(|cause| InvalidImport::UnreadableLine { line: 1, cause })?;
        let Ok(ExportLine::Header { format, at }) = serde_json::from_str(&header) else {
            return Err(InvalidImport::MalformedLine(1));
        };
        let tables = tables_in_format(format).ok_or(InvalidImport::UnsupportedFormat(format))?;
        Ok(Self { format, tables, exported_at: at, digest: Sha256::new_with_prefix(&header), lines })
    }
}

impl Store {
    /// Exports one snapshot, which is safe while a daemon writes. Returns the number of rows.
    ///
    /// The export has the store's own format, so the version that wrote the store can import it.
    pub async fn export(&mut self, output: &mut impl Write) -> Result<u64, ExportError> {
        self.begin_snapshot().await?;
        let format = self.format().await?;
        let tables = tables_in_format(format).ok_or(ExportError::OldFormat(format))?;
        let mut digest = Sha256::new();
        let mut row_count = 0;
        write_line(output, &mut digest, &ExportLine::Header { format, at: Timestamp::now() })?;
        for table in tables {
            let select = Statement::new(format!("SELECT {} FROM {}", table.columns(), table.name));
            let write_row = |row| {
                row_count += 1;
                write_line(output, &mut digest, &ExportLine::Row(table.name.into(), row)).map_err(ExportError::Write)
            };
            self.database.for_each_row(select, table.integers.len(), write_row).await?;
        }
        let last_line = ExportLine::Sha256(checksum(&digest));
        write_line(output, &mut digest, &last_line)?;
        self.database.commit().await?;
        output.flush()?;
        Ok(row_count)
    }

    /// Imports the whole export or nothing. This connection must be the leader of an unused store.
    ///
    /// The store takes the id of the exported store.
    pub async fn import(&mut self, input: impl BufRead, now: Timestamp) -> Result<ImportSummary, ImportError> {
        self.begin_write().await?;
        let result = self.import_in_transaction(input, now).await;
        if result.is_ok() {
            self.commit_write().await?;
        } else {
            _ = self.database.roll_back().await;
        }
        result
    }

    async fn import_in_transaction(
        &mut self,
        input: impl BufRead,
        now: Timestamp,
    ) -> Result<ImportSummary, ImportError> {
        if !self.is_unused().await? {
            return Err(InvalidImport::StoreInUse.into());
        }
        if self.database.is_shared() {
            // The transaction is idle while it waits for input, or for an earlier format to be migrated.
            self.database.execute_script("SET LOCAL idle_in_transaction_session_timeout = '5min'").await?;
        }
        let export = ExportReader::open(input)?;
        let exported_at = export.exported_at;
        self.clear_tables(&TABLES).await?;
        let rows = if export.format == CURRENT_FORMAT {
            self.import_rows(export).await?
        } else {
            self.migrate_and_import_rows(export).await?
        };
        if self.check_records().await.is_err() {
            return Err(InvalidImport::UnreadableRecord.into());
        }
        let is_paused = time_after(exported_at, MAX_AGE_WITHOUT_PAUSE) < now;
        if is_paused {
            let reason = format!("restored from a backup of {exported_at:.0}, which lacks any later command");
            let note = Note { by: "fleetup".into(), at: now, reason: Some(reason) };
            let note = serde_json::to_string(&note).map_err(StoreError::from)?;
            self.database.execute(upsert_meta("paused", note)).await?;
        }
        Ok(ImportSummary { rows, is_paused })
    }

    async fn is_unused(&mut self) -> Result<bool, StoreError> {
        let any_row =
            "SELECT name FROM clusters UNION ALL SELECT rollout FROM runs UNION ALL SELECT id FROM attempts LIMIT 1";
        Ok(self.database.fetch_scalar::<String>(Statement::new(any_row)).await?.is_none())
    }

    /// Reads everything that a daemon reads when it starts.
    async fn check_records(&mut self) -> Result<(), StoreError> {
        self.state_in_transaction().await?;
        self.totals().await?;
        self.id().await?;
        Ok(())
    }

    async fn clear_tables(&mut self, tables: &[ExportedTable]) -> Result<(), StoreError> {
        for table in tables {
            self.database.execute_script(format!("DELETE FROM {}", table.name)).await?;
        }
        Ok(())
    }

    /// Inserts the export's rows into this store, which has the export's format. Returns the number of rows.
    async fn import_rows(&mut self, export: ExportReader<impl BufRead>) -> Result<u64, ImportError> {
        let ExportReader { tables, mut digest, lines, .. } = export;
        let mut row_count = 0;
        let mut has_checksum = false;
        let mut batch_table = &tables[0];
        let mut batch = Vec::new();
        for (line, text) in (2..).zip(lines) {
            let text = text.map_err(|cause| InvalidImport::UnreadableLine { line, cause })?;
            // The checksum must be the last line.
            if has_checksum {
                return Err(InvalidImport::MalformedLine(line).into());
            }
            match serde_json::from_str(&text) {
                Ok(ExportLine::Row(name, row)) => {
                    let table = tables.iter().find(|table| table.name == name && table.accepts(&row));
                    let table = table.ok_or(InvalidImport::MalformedLine(line))?;
                    if table.name != batch_table.name || batch.len() == BATCH_ROWS {
                        self.insert_rows(batch_table, std::mem::take(&mut batch)).await?;
                        batch_table = table;
                    }
                    batch.push(row);
                    row_count += 1;
                }
                Ok(ExportLine::Sha256(expected)) if expected == checksum(&digest) => has_checksum = true,
                Ok(ExportLine::Sha256(_)) => return Err(InvalidImport::ChecksumMismatch.into()),
                Ok(ExportLine::Header { .. }) | Err(_) => return Err(InvalidImport::MalformedLine(line).into()),
            }
            digest.update(&text);
        }
        if !has_checksum {
            return Err(InvalidImport::Truncated.into());
        }
        self.insert_rows(batch_table, batch).await?;
        Ok(row_count)
    }

    /// Imports an export of an earlier format through a temporary store, so that the usual migrations convert its rows.
    async fn migrate_and_import_rows(&mut self, export: ExportReader<impl BufRead>) -> Result<u64, ImportError> {
        let folder = tempfile::tempdir().map_err(ImportError::TemporaryFolder)?;
        let mut temporary = Self::connect(&Location::Folder(StateFolder::new(folder.path())), OpenMode::Write).await?;
        temporary.migrate_to(export.format).await?;
        temporary.begin_write().await?;
        temporary.clear_tables(export.tables).await?;
        let row_count = temporary.import_rows(export).await?;
        temporary.commit_write().await?;
        temporary.migrate().await?;
        for table in &TABLES {
            self.copy_table(&mut temporary, table).await?;
        }
        temporary.close().await?;
        Ok(row_count)
    }

    /// Copies a table from a SQLite store, a batch at a time, because the history may not fit into memory.
    async fn copy_table(&mut self, source: &mut Self, table: &ExportedTable) -> Result<(), StoreError> {
        let select = format!(
            "SELECT rowid, {} FROM {} WHERE rowid > $1 ORDER BY 1 LIMIT {BATCH_ROWS}",
            table.columns(),
            table.name
        );
        let mut last_rowid = SqlValue::Integer(i64::MIN);
        loop {
            let mut batch = Vec::new();
            let next_batch = Statement::new(&select).bind(last_rowid.clone());
            let collect_row = |mut row: SqlRow| {
                last_rowid = row.remove(0);
                batch.push(row);
                Ok::<_, StoreError>(())
            };
            source.database.for_each_row(next_batch, table.integers.len() + 1, collect_row).await?;
            if batch.is_empty() {
                return Ok(());
            }
            self.insert_rows(table, batch).await?;
        }
    }

    async fn insert_rows(&mut self, table: &ExportedTable, rows: Vec<SqlRow>) -> Result<(), StoreError> {
        let template = format!("INSERT INTO {} ({}) {{rows}}", table.name, table.columns());
        for insert in Statement::for_rows(&template, rows) {
            self.database.execute(insert).await?;
        }
        Ok(())
    }
}
