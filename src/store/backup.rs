//! The whole store as lines of JSON: a header, a line for each row, and a checksum of them all.

use std::{
    io::{self, BufRead, Write},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    FORMAT, Location, OLDEST_FORMAT, Store,
    folder::StateFolder,
    sql::{Cell, Mode, Sql},
};
use crate::domain::{schedule::time_after, steering::Note};

pub(super) struct Table {
    pub name: &'static str,
    numbers: &'static [&'static str],
    texts: &'static [&'static str],
}

/// Who leads, and commands on their way, are of one moment and are left out.
pub(super) const TABLES: [Table; 10] = [
    Table { name: "meta", numbers: &[], texts: &["name", "value"] },
    Table { name: "clusters", numbers: &[], texts: &["name", "body"] },
    Table { name: "runs", numbers: &["run"], texts: &["rollout", "body"] },
    Table { name: "upgrades", numbers: &["run", "revision"], texts: &["cluster", "rollout", "target", "body"] },
    Table { name: "attempts", numbers: &["seq"], texts: &["id", "cluster", "rollout", "body"] },
    Table { name: "versions", numbers: &["seq"], texts: &["cluster", "rollout", "body"] },
    Table { name: "events", numbers: &["seq"], texts: &["cluster", "rollout", "kind", "body"] },
    Table {
        name: "totals",
        numbers: &["bucket", "count", "milliseconds"],
        texts: &["rollout", "driver", "stream", "result", "step"],
    },
    Table { name: "outbox", numbers: &["seq"], texts: &["body"] },
    Table { name: "receivers", numbers: &["seq"], texts: &["name"] },
];

/// The tables in an export of this format. A migration that changes a table or a column keeps the earlier list here.
fn tables_of(format: i64) -> Option<&'static [Table]> {
    (OLDEST_FORMAT..=FORMAT).contains(&format).then_some(&TABLES)
}

const ROWS_AT_ONCE: usize = 512;

/// An older export is a backup and no move: someone may have paused or aborted since.
const FRESH_FOR: Duration = Duration::from_mins(10);

#[derive(Debug)]
pub struct ImportSummary {
    pub rows: u64,
    pub is_paused: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Line {
    FleetupState { format: i64, at: Timestamp },
    Row(String, Vec<Cell>),
    Sha256(String),
}

/// The file is no whole export, or the store is not one to import into. Nothing has been imported.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidImport(String);

impl Table {
    pub fn columns(&self) -> String {
        [self.numbers, self.texts].concat().join(", ")
    }

    fn takes(&self, row: &[Cell]) -> bool {
        row.len() == self.numbers.len() + self.texts.len()
            && row.iter().enumerate().all(|(at, cell)| matches!(cell, Cell::Number(_)) == (at < self.numbers.len()))
    }
}

fn hex(digest: &Sha256) -> String {
    hex::encode(digest.clone().finalize())
}

fn damaged(line: u64) -> InvalidImport {
    InvalidImport(format!("line {line} is not what `fleetup state export` writes; is it still compressed?"))
}

fn cut_short() -> InvalidImport {
    InvalidImport("the export is empty, or cut short".into())
}

/// An export whose header has been read.
struct Export<R> {
    format: i64,
    tables: &'static [Table],
    made_at: Timestamp,
    digest: Sha256,
    lines: io::Lines<R>,
}

impl<R: BufRead> Export<R> {
    fn open(input: R) -> anyhow::Result<Self> {
        let mut lines = input.lines();
        let header = lines.next().ok_or_else(cut_short)?.with_context(|| damaged(1))?;
        let Ok(Line::FleetupState { format, at }) = serde_json::from_str(&header) else { bail!(damaged(1)) };
        let Some(tables) = tables_of(format) else {
            bail!(InvalidImport(format!(
                "it has format {format}, and this fleetup reads {OLDEST_FORMAT} to {FORMAT}; use the one that wrote it"
            )))
        };
        Ok(Self { format, tables, made_at: at, digest: Sha256::new_with_prefix(&header), lines })
    }
}

impl Store {
    /// One moment of it, also while a daemon writes. Returns how many rows that is.
    ///
    /// The export has the store's own format, so the version that wrote the store can import it.
    pub async fn export(&mut self, out: &mut impl Write) -> anyhow::Result<u64> {
        self.begin_snapshot().await?;
        let format = self.format().await?;
        let Some(tables) = tables_of(format) else {
            bail!("the store has the earlier format {format}; run the daemon on it once first")
        };
        let (mut digest, mut rows) = (Sha256::new(), 0);
        let mut put = |line: Line, digest: &mut Sha256| {
            let text = serde_json::to_string(&line)?;
            digest.update(&text);
            anyhow::Ok(writeln!(out, "{text}")?)
        };
        put(Line::FleetupState { format, at: Timestamp::now() }, &mut digest)?;
        for table in tables {
            let select = Sql::new(format!("SELECT {} FROM {}", table.columns(), table.name));
            let take = |row| put(Line::Row(table.name.into(), row), &mut digest).map(|()| rows += 1);
            self.database.scan(select, table.numbers.len(), take).await?;
        }
        put(Line::Sha256(hex(&digest)), &mut digest)?;
        self.database.commit().await?;
        Ok(out.flush().map(|()| rows)?)
    }

    async fn is_unused(&mut self) -> anyhow::Result<bool> {
        let any =
            "SELECT name FROM clusters UNION ALL SELECT rollout FROM runs UNION ALL SELECT id FROM attempts LIMIT 1";
        Ok(self.database.value::<String>(Sql::new(any)).await?.is_none())
    }

    /// All of it or nothing, into a store that leads and has nothing yet. It takes on the id of the one exported.
    pub async fn import(&mut self, input: impl BufRead, now: Timestamp) -> anyhow::Result<ImportSummary> {
        self.begin().await?;
        match self.import_within(input, now).await {
            Ok(imported) => Ok(self.end().await.map(|()| imported)?),
            Err(error) => {
                self.database.roll_back().await.ok();
                Err(error)
            }
        }
    }

    async fn import_within(&mut self, input: impl BufRead, now: Timestamp) -> anyhow::Result<ImportSummary> {
        ensure!(
            self.is_unused().await?,
            InvalidImport("the store is in use, and is never overwritten; name a new one".into())
        );
        if self.database.is_shared() {
            self.database.script("SET LOCAL idle_in_transaction_session_timeout = '5min'").await?;
        }
        let export = Export::open(input)?;
        let made_at = export.made_at;
        self.clear(&TABLES).await?;
        let count = if export.format == FORMAT {
            self.read_rows(export).await?
        } else {
            self.read_earlier_rows(export).await?
        };
        let readable = async { self.state_within().await.and(self.totals().await).and(self.id().await) }.await;
        readable.map_err(|_| InvalidImport("it is of a store with a record that cannot be read".into()))?;
        let is_paused = time_after(made_at, FRESH_FOR) < now;
        if is_paused {
            let reason = format!("restored from a backup of {made_at:.0}, which lacks any later command");
            let note = serde_json::to_string(&Note { by: "fleetup".into(), at: now, reason: Some(reason) })?;
            let pause =
                "INSERT INTO meta VALUES ('paused', $1) ON CONFLICT (name) DO UPDATE SET value = excluded.value";
            self.database.execute(Sql::new(pause).bind(note)).await?;
        }
        Ok(ImportSummary { rows: count, is_paused })
    }

    async fn clear(&mut self, tables: &[Table]) -> anyhow::Result<()> {
        for table in tables {
            self.database.script(format!("DELETE FROM {}", table.name)).await?;
        }
        Ok(())
    }

    /// Into a store of the export's format. Returns how many rows there were.
    async fn read_rows(&mut self, export: Export<impl BufRead>) -> anyhow::Result<u64> {
        let Export { tables, mut digest, lines, .. } = export;
        let mut count = 0;
        let mut is_whole = false;
        let mut filling = &tables[0];
        let mut rows = Vec::new();
        for (number, text) in (2..).zip(lines) {
            let text = text.with_context(|| damaged(number))?;
            match serde_json::from_str(&text).ok().filter(|_| !is_whole) {
                Some(Line::Row(name, row)) => {
                    let table = tables.iter().find(|it| it.name == name && it.takes(&row));
                    let table = table.ok_or_else(|| damaged(number))?;
                    if table.name != filling.name || rows.len() == ROWS_AT_ONCE {
                        self.fill(std::mem::replace(&mut filling, table), std::mem::take(&mut rows)).await?;
                    }
                    rows.push(row);
                    count += 1;
                }
                Some(Line::Sha256(sum)) => {
                    ensure!(sum == hex(&digest), InvalidImport("the export does not match its checksum".into()));
                    is_whole = true;
                }
                _ => bail!(damaged(number)),
            }
            digest.update(&text);
        }
        ensure!(is_whole, cut_short());
        self.fill(filling, rows).await?;
        Ok(count)
    }

    /// The rows go into a temporary store of their own format, so that they are migrated as those of any store are.
    async fn read_earlier_rows(&mut self, export: Export<impl BufRead>) -> anyhow::Result<u64> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder to migrate the export in")?;
        let mut earlier = Self::connect(&Location::Folder(StateFolder::new(folder.path())), Mode::Write).await?;
        earlier.migrate_to(export.format).await?;
        earlier.begin().await?;
        earlier.clear(export.tables).await?;
        let count = earlier.read_rows(export).await?;
        earlier.end().await?;
        earlier.migrate().await?;
        for table in &TABLES {
            self.copy_table(&mut earlier, table).await?;
        }
        earlier.close().await?;
        Ok(count)
    }

    /// From a SQLite store, a batch at a time, since history may not fit into memory.
    async fn copy_table(&mut self, source: &mut Self, table: &Table) -> anyhow::Result<()> {
        let (columns, name) = (table.columns(), table.name);
        let select = format!("SELECT rowid, {columns} FROM {name} WHERE rowid > $1 ORDER BY 1 LIMIT {ROWS_AT_ONCE}");
        let mut last = Cell::Number(i64::MIN);
        loop {
            let mut rows = Vec::new();
            let batch = Sql::new(&select).bind(last.clone());
            let take = |mut row: Vec<Cell>| {
                last = row.remove(0);
                rows.push(row);
                anyhow::Ok(())
            };
            source.database.scan(batch, table.numbers.len() + 1, take).await?;
            if rows.is_empty() {
                return Ok(());
            }
            self.fill(table, rows).await?;
        }
    }

    async fn fill(&mut self, table: &Table, rows: Vec<Vec<Cell>>) -> anyhow::Result<()> {
        for insert in Sql::for_rows(&format!("INSERT INTO {} ({}) {{rows}}", table.name, table.columns()), rows) {
            self.database.execute(insert).await?;
        }
        Ok(())
    }
}
