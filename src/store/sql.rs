//! One connection, to SQLite or to PostgreSQL. Statements are written once, in what the two share.
//!
//! Nothing outlasts a transaction on PostgreSQL's side, since a pooler such as PgBouncer may give the next one another
//! session. So statements have no names, each is in a transaction, and no lock is a session's.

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

/// The server ends a transaction whose owner has frozen, which would otherwise keep its locks.
pub const BEGIN_SHARED: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'";

/// Any number that no other user of the database locks.
const MIGRATION_LOCK: i64 = 0x0066_6c65_6574_7570;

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
    Postgres { connection: Box<PgConnection>, is_in_transaction: bool },
}

/// The same code for each kind of connection.
macro_rules! on_either {
    ($database:expr, $connection:ident => $work:expr) => {
        match $database {
            Database::Sqlite($connection) => $work,
            Database::Postgres { connection: boxed, .. } => {
                let $connection = boxed.as_mut();
                $work
            }
        }
    };
}

macro_rules! bound {
    ($make:path, $sql:expr, $is_remote:expr) => {
        $sql.cells.into_iter().fold($make(AssertSqlSafe($sql.text)).persistent(!$is_remote), |query, cell| match cell {
            Cell::Number(number) => query.bind(number),
            Cell::Text(text) => query.bind(text),
        })
    };
}

async fn within<T>(is_remote: bool, work: impl Future<Output = sqlx::Result<T>>) -> Result<T, StoreError> {
    let deadline = if is_remote { DEADLINE } else { Duration::MAX };
    Ok(tokio::time::timeout(deadline, work).await.map_err(|_| StoreError::Timeout(deadline))??)
}

impl Database {
    pub async fn connect(location: &Location, mode: Mode) -> Result<Self, StoreError> {
        let folder = match location {
            Location::Postgres(options) => {
                let connection = Box::new(within(true, options.connect()).await?);
                return Ok(Self::Postgres { connection, is_in_transaction: false });
            }
            Location::Folder(folder) => folder,
        };
        let options = SqliteConnectOptions::new().filename(folder.database_path()).disable_statement_logging();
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
        matches!(self, Self::Postgres { .. })
    }

    /// Several statements in one round trip. Like [`Self::execute`], it returns how many rows they changed.
    pub async fn script(&mut self, text: impl Into<String>) -> Result<u64, StoreError> {
        let (is_remote, script) = (self.is_shared(), sqlx::raw_sql(AssertSqlSafe(text.into())));
        on_either!(self, it => Ok(within(is_remote, sqlx::Executor::execute(it, script)).await?.rows_affected()))
    }

    /// Runs a script that starts with `BEGIN`.
    pub async fn begin(&mut self, script: impl Into<String>) -> Result<u64, StoreError> {
        if let Self::Postgres { is_in_transaction, .. } = self {
            *is_in_transaction = true;
        }
        self.script(script).await
    }

    pub async fn commit(&mut self) -> Result<(), StoreError> {
        self.end("COMMIT").await
    }

    pub async fn roll_back(&mut self) -> Result<(), StoreError> {
        self.end("ROLLBACK").await
    }

    async fn end(&mut self, verb: &str) -> Result<(), StoreError> {
        if let Self::Postgres { is_in_transaction, .. } = self {
            *is_in_transaction = false;
        }
        self.script(verb).await.map(drop)
    }

    /// Begins a transaction for one statement, where that needs one. True if it has.
    async fn begin_single(&mut self) -> Result<bool, StoreError> {
        let is_needed = matches!(self, Self::Postgres { is_in_transaction: false, .. });
        if is_needed {
            self.begin(BEGIN_SHARED).await?;
        }
        Ok(is_needed)
    }

    async fn end_single<T>(&mut self, has_begun: bool, result: Result<T, StoreError>) -> Result<T, StoreError> {
        match &result {
            Ok(_) if has_begun => self.commit().await?,
            Err(error) if has_begun && !matches!(error, StoreError::Timeout(_)) => _ = self.roll_back().await,
            Ok(_) | Err(_) => {}
        }
        result
    }

    pub async fn execute(&mut self, sql: Sql) -> Result<u64, StoreError> {
        let (is_remote, has_begun) = (self.is_shared(), self.begin_single().await?);
        let changed = on_either!(self, it => {
            let done = within(is_remote, bound!(sqlx::query, sql, is_remote).execute(it)).await;
            done.map(|done| done.rows_affected())
        });
        self.end_single(has_begun, changed).await
    }

    pub async fn rows<T>(&mut self, sql: Sql) -> Result<Vec<T>, StoreError>
    where
        T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin,
    {
        let (is_remote, has_begun) = (self.is_shared(), self.begin_single().await?);
        let rows =
            on_either!(self, it => within(is_remote, bound!(sqlx::query_as, sql, is_remote).fetch_all(it)).await);
        self.end_single(has_begun, rows).await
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
        let (is_remote, has_begun) = (self.is_shared(), self.begin_single().await?);
        on_either!(self, it => {
            let mut rows = bound!(sqlx::query, sql, is_remote).fetch(it);
            while let Some(row) = within(is_remote, rows.try_next()).await? {
                let cell = |at| if at < numbers { row.try_get(at).map(Cell::Number) } else { row.try_get(at).map(Cell::Text) };
                take((0..row.len()).map(cell).collect::<Result<_, _>>().map_err(StoreError::from)?)?;
            }
        });
        Ok(self.end_single(has_begun, Ok(())).await?)
    }

    pub async fn migrate(&mut self, mut migrator: Migrator) -> Result<(), StoreError> {
        let connection = match self {
            Self::Sqlite(connection) => return Ok(migrator.run_direct(None, connection, false).await?),
            Self::Postgres { connection, .. } => connection,
        };
        let mut transaction = connection.begin().await?;
        let lock = sqlx::raw_sql(AssertSqlSafe(format!("SELECT pg_advisory_xact_lock({MIGRATION_LOCK})")));
        sqlx::Executor::execute(&mut *transaction, lock).await?;
        migrator.set_locking(false).run_direct(None, &mut *transaction, false).await?;
        // sqlx has given names to its own statements.
        transaction.clear_cached_statements().await?;
        Ok(transaction.commit().await?)
    }

    pub async fn close(self) -> Result<(), StoreError> {
        match self {
            Self::Sqlite(connection) => within(false, connection.close()).await,
            Self::Postgres { connection, .. } => within(true, connection.close()).await,
        }
    }
}
