//! One connection, to SQLite or to PostgreSQL. Statements are written once, in what the two share.

use std::time::Duration;

use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, FromRow, PgConnection, Row, SqliteConnection,
    migrate::Migrator,
    postgres::PgRow,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteRow, SqliteSynchronous},
};

use super::{Location, StoreError};

/// A network can swallow a statement for good. A slow disk is waited for.
const DEADLINE: Duration = Duration::from_secs(10);

/// Rows go in powers of two up to this many, so that there are few statements to prepare.
const MAX_ROWS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Cell {
    Number(i64),
    Text(Option<String>),
}

impl From<i64> for Cell {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl From<u32> for Cell {
    fn from(number: u32) -> Self {
        Self::Number(number.into())
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        // PostgreSQL has no NUL in text.
        Self::Text(Some(if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text }))
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Option<&str>> for Cell {
    fn from(text: Option<&str>) -> Self {
        text.map_or(Self::Text(None), Into::into)
    }
}

/// A statement. Only our own words go into its text; all else is bound.
pub struct Sql {
    text: String,
    cells: Vec<Cell>,
}

impl Sql {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), cells: Vec::new() }
    }

    /// Gives the next of `$1`, `$2` and so on.
    pub fn bind(mut self, cell: impl Into<Cell>) -> Self {
        self.cells.push(cell.into());
        self
    }

    /// Adds the text, and the value after it.
    pub fn then(mut self, text: &str, cell: impl Into<Cell>) -> Self {
        self.text += &format!("{text}${}", self.cells.len() + 1);
        self.bind(cell)
    }

    /// As many statements as it takes to put all the rows, as `VALUES`, in place of the template's `{rows}`.
    pub fn for_rows<R: IntoIterator<Item = Cell>>(template: &str, rows: impl IntoIterator<Item = R>) -> Vec<Self> {
        let (head, tail) = template.split_once("{rows}").unwrap_or((template, ""));
        let (mut rows, mut statements) = (rows.into_iter().collect::<Vec<_>>().into_iter(), Vec::new());
        while let Some(power) = rows.len().min(MAX_ROWS).checked_ilog2() {
            let mut sql = Self::new(head);
            for (place, row) in rows.by_ref().take(1 << power).enumerate() {
                let mut before = if place == 0 { "VALUES (" } else { "), (" };
                sql = row.into_iter().fold(sql, |sql, cell| sql.then(std::mem::replace(&mut before, ", "), cell));
            }
            sql.text.extend([")", tail]);
            statements.push(sql);
        }
        statements
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Read,
    Write,
}

pub enum Database {
    Sqlite(SqliteConnection),
    Postgres(Box<PgConnection>),
}

/// The same code for each kind of connection.
macro_rules! on_either {
    ($database:expr, $connection:ident => $work:expr) => {
        match $database {
            Database::Sqlite($connection) => $work,
            Database::Postgres(boxed) => {
                let $connection = boxed.as_mut();
                $work
            }
        }
    };
}

macro_rules! bound {
    ($make:path, $sql:expr) => {
        $sql.cells.into_iter().fold($make(AssertSqlSafe($sql.text)), |query, cell| match cell {
            Cell::Number(number) => query.bind(number),
            Cell::Text(text) => query.bind(text),
        })
    };
}

async fn within<T>(is_remote: bool, work: impl Future<Output = sqlx::Result<T>>) -> Result<T, StoreError> {
    let deadline = if is_remote { DEADLINE } else { Duration::MAX };
    Ok(tokio::time::timeout(deadline, work).await.map_err(|_| StoreError::Silent(deadline))??)
}

impl Database {
    pub async fn connect(location: &Location, mode: Mode) -> Result<Self, StoreError> {
        let folder = match location {
            Location::Postgres(options) => return Ok(Self::Postgres(Box::new(within(true, options.connect()).await?))),
            Location::Folder(folder) => folder,
        };
        let options = SqliteConnectOptions::new().filename(folder.database()).disable_statement_logging();
        let options = match mode {
            // A kill while the file was being created leaves a rollback journal, which only a writer can play back.
            Mode::Read => options.read_only(!folder.path().join("fleetup.db-journal").exists()),
            // Intent must be on the disk before its write is sent, so every commit is synced.
            Mode::Write => options
                .create_if_missing(true)
                .journal_mode(SqliteJournalMode::Wal)
                .synchronous(SqliteSynchronous::Full),
        };
        Ok(Self::Sqlite(options.connect().await?))
    }

    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    /// Several statements in one round trip. Like [`Self::execute`], it returns how many rows they changed.
    pub async fn script(&mut self, text: impl Into<String>) -> Result<u64, StoreError> {
        let (is_remote, script) = (self.is_shared(), sqlx::raw_sql(AssertSqlSafe(text.into())));
        on_either!(self, it => Ok(within(is_remote, sqlx::Executor::execute(it, script)).await?.rows_affected()))
    }

    pub async fn execute(&mut self, sql: Sql) -> Result<u64, StoreError> {
        let is_remote = self.is_shared();
        on_either!(self, it => Ok(within(is_remote, bound!(sqlx::query, sql).execute(it)).await?.rows_affected()))
    }

    pub async fn rows<T>(&mut self, sql: Sql) -> Result<Vec<T>, StoreError>
    where
        T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin,
    {
        let is_remote = self.is_shared();
        on_either!(self, it => within(is_remote, bound!(sqlx::query_as, sql).fetch_all(it)).await)
    }

    /// The first value of the first row, unless there is none or it is null.
    pub async fn value<T>(&mut self, sql: Sql) -> Result<Option<T>, StoreError>
    where
        (Option<T>,): for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin,
    {
        Ok(self.rows::<(Option<T>,)>(sql).await?.into_iter().next().and_then(|(value,)| value))
    }

    /// Hands over one row at a time, however many there are. Its first `numbers` columns are numbers, and the rest text.
    pub async fn scan<E: From<StoreError>>(
        &mut self,
        sql: Sql,
        numbers: usize,
        mut take: impl FnMut(Vec<Cell>) -> Result<(), E>,
    ) -> Result<(), E> {
        let is_remote = self.is_shared();
        on_either!(self, it => {
            let mut rows = bound!(sqlx::query, sql).fetch(it);
            while let Some(row) = within(is_remote, rows.try_next()).await? {
                let cell = |at| if at < numbers { row.try_get(at).map(Cell::Number) } else { row.try_get(at).map(Cell::Text) };
                take((0..row.len()).map(cell).collect::<Result<_, _>>().map_err(StoreError::from)?)?;
            }
        });
        Ok(())
    }

    pub async fn migrate(&mut self, migrator: Migrator) -> Result<(), StoreError> {
        Ok(on_either!(self, it => migrator.run_direct(None, it, false).await)?)
    }

    pub async fn close(self) -> Result<(), StoreError> {
        match self {
            Self::Sqlite(connection) => within(false, connection.close()).await,
            Self::Postgres(connection) => within(true, connection.close()).await,
        }
    }
}
