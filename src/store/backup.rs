//! The whole store as lines of JSON: a header, a line for each row, and a checksum of them all.

use std::{
    io::{BufRead, Write},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    FORMAT, Store,
    sql::{Cell, Sql},
};
use crate::domain::{schedule::later, steering::Note};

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

const ROWS_AT_ONCE: usize = 512;

/// An older export is a backup and no move: someone may have paused or aborted since.
const FRESH_FOR: Duration = Duration::from_mins(10);

#[derive(Debug)]
pub struct Imported {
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
pub struct Unfit(String);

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
    digest.clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Store {
    /// One moment of it, also while a daemon writes. Returns how many rows that is.
    pub async fn export(&mut self, out: &mut impl Write) -> anyhow::Result<u64> {
        self.begin_snapshot().await?;
        let format = self.format().await?;
        ensure!(format == FORMAT, "the store has the earlier format {format}; run the daemon on it once first");
        let (mut digest, mut rows) = (Sha256::new(), 0);
        let mut put = |line: Line, digest: &mut Sha256| {
            let text = serde_json::to_string(&line)?;
            digest.update(&text);
            anyhow::Ok(writeln!(out, "{text}")?)
        };
        put(Line::FleetupState { format, at: Timestamp::now() }, &mut digest)?;
        for table in &TABLES {
            let select = Sql::new(format!("SELECT {} FROM {}", table.columns(), table.name));
            let take = |row| put(Line::Row(table.name.into(), row), &mut digest).map(|()| rows += 1);
            self.database.scan(select, table.numbers.len(), take).await?;
        }
        put(Line::Sha256(hex(&digest)), &mut digest)?;
        self.database.script("COMMIT").await?;
        Ok(out.flush().map(|()| rows)?)
    }

    async fn is_unused(&mut self) -> anyhow::Result<bool> {
        let any =
            "SELECT name FROM clusters UNION ALL SELECT rollout FROM runs UNION ALL SELECT id FROM attempts LIMIT 1";
        Ok(self.database.value::<String>(Sql::new(any)).await?.is_none())
    }

    /// All of it or nothing, into a store that leads and has nothing yet. It takes on the id of the one exported.
    pub async fn import(&mut self, input: impl BufRead, now: Timestamp) -> anyhow::Result<Imported> {
        self.begin().await?;
        match self.import_within(input, now).await {
            Ok(imported) => Ok(self.end().await.map(|()| imported)?),
            Err(error) => {
                self.database.script("ROLLBACK").await.ok();
                Err(error)
            }
        }
    }

    async fn import_within(&mut self, input: impl BufRead, now: Timestamp) -> anyhow::Result<Imported> {
        ensure!(self.is_unused().await?, Unfit("the store is in use, and is never overwritten; name a new one".into()));
        if self.database.is_shared() {
            self.database.script("SET LOCAL idle_in_transaction_session_timeout = '5min'").await?;
        }
        for table in &TABLES {
            self.database.script(format!("DELETE FROM {}", table.name)).await?;
        }
        let (mut digest, mut count, mut is_whole) = (Sha256::new(), 0, false);
        let (mut filling, mut rows, mut made_at) = (&TABLES[0], Vec::new(), now);
        for (number, text) in (1..).zip(input.lines()) {
            let damaged =
                || Unfit(format!("line {number} is not what `fleetup state export` writes; is it still compressed?"));
            let text = text.with_context(damaged)?;
            match serde_json::from_str(&text).ok().filter(|_| !is_whole) {
                Some(Line::FleetupState { format: FORMAT, at }) if number == 1 => made_at = at,
                Some(Line::FleetupState { format, .. }) if number == 1 => {
                    bail!(Unfit(format!(
                        "it has format {format}, and this fleetup has {FORMAT}; use the one that wrote it"
                    )))
                }
                Some(Line::Row(name, row)) if number > 1 => {
                    let table = TABLES.iter().find(|it| it.name == name && it.takes(&row)).ok_or_else(damaged)?;
                    if table.name != filling.name || rows.len() == ROWS_AT_ONCE {
                        self.fill(std::mem::replace(&mut filling, table), std::mem::take(&mut rows)).await?;
                    }
                    rows.push(row);
                    count += 1;
                }
                Some(Line::Sha256(sum)) if number > 1 => {
                    ensure!(sum == hex(&digest), Unfit("the export does not match its checksum".into()));
                    is_whole = true;
                }
                _ => bail!(damaged()),
            }
            digest.update(&text);
        }
        ensure!(is_whole, Unfit("the export is empty, or cut short".into()));
        self.fill(filling, rows).await?;
        let readable = async { self.state_within().await.and(self.totals().await).and(self.id().await) }.await;
        readable.map_err(|_| Unfit("it is of a store with a record that cannot be read".into()))?;
        let is_paused = later(made_at, FRESH_FOR) < now;
        if is_paused {
            let reason = format!("restored from a backup of {made_at:.0}, which lacks any later command");
            let note = serde_json::to_string(&Note { by: "fleetup".into(), at: now, reason: Some(reason) })?;
            let pause =
                "INSERT INTO meta VALUES ('paused', $1) ON CONFLICT (name) DO UPDATE SET value = excluded.value";
            self.database.execute(Sql::new(pause).bind(note)).await?;
        }
        Ok(Imported { rows: count, is_paused })
    }

    async fn fill(&mut self, table: &Table, rows: Vec<Vec<Cell>>) -> anyhow::Result<()> {
        for insert in Sql::for_rows(&format!("INSERT INTO {} ({}) {{rows}}", table.name, table.columns()), rows) {
            self.database.execute(insert).await?;
        }
        Ok(())
    }
}
