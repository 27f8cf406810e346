//! One connection, to SQLite or to PostgreSQL. Statements are written once, in the SQL that the two share.
//!
//! No state on a PostgreSQL server outlasts a transaction, because a pooler such as PgBouncer may run the next
//! transaction in another session. So prepared statements are unnamed, each statement runs in a transaction, and no
//! lock belongs to a session.

use std::time::Duration;

use futures::TryStreamExt;
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, Executor, FromRow, PgConnection, Postgres, Row, Sqlite,
    SqliteConnection,
    migrate::Migrator,
    postgres::PgRow,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteRow, SqliteSynchronous},
};

use super::{
    Location, StoreError,
    statement::{SqlRow, SqlValue, Statement},
};

/// A network can lose a statement without any error, so each call to PostgreSQL has a timeout.
const POSTGRES_TIMEOUT: Duration = Duration::from_secs(10);

/// A slow disk answers in the end, so calls to SQLite have no timeout.
const SQLITE_TIMEOUT: Duration = Duration::MAX;

/// With this timeout the server ends the transaction of a frozen process, which would otherwise keep its locks.
pub const BEGIN_POSTGRES: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'";

/// The key of the advisory lock for migrations: any number that no other user of the database locks.
const MIGRATION_LOCK_KEY: i64 = 0x0066_6c65_6574_7570;

/// Whether a SQLite file is opened to read or to write. It makes no difference to PostgreSQL.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OpenMode {
    Read,
    Write,
}

/// An open connection to the store's database.
pub enum Database {
    Sqlite(SqliteConnection),
    Postgres { connection: Box<PgConnection>, is_in_transaction: bool },
}

/// Expands `$body` once for each kind of connection, with `$driver` as the name of sqlx's driver type.
macro_rules! with_connection {
    ($database:expr, $connection:ident: $driver:ident => $body:expr) => {
        match $database {
            Database::Sqlite($connection) => {
                type $driver = Sqlite;
                $body
            }
            Database::Postgres { connection: boxed, .. } => {
                type $driver = Postgres;
                let $connection = boxed.as_mut();
                $body
            }
        }
    };
}

async fn with_timeout<T>(timeout: Duration, call: impl Future<Output = sqlx::Result<T>>) -> Result<T, StoreError> {
    let result = tokio::time::timeout(timeout, call).await.map_err(|_| StoreError::Timeout(timeout))?;
    Ok(result?)
}

impl Database {
    pub async fn connect(location: &Location, mode: OpenMode) -> Result<Self, StoreError> {
        let folder = match location {
            Location::Postgres(options) => {
                let connection = Box::new(with_timeout(POSTGRES_TIMEOUT, options.connect()).await?);
                return Ok(Self::Postgres { connection, is_in_transaction: false });
            }
            Location::Folder(folder) => folder,
        };
        let options = SqliteConnectOptions::new().filename(folder.database_path()).disable_statement_logging();
        let options = match mode {
            // A kill while the file was being created leaves a rollback journal, which only a writer can play back.
            OpenMode::Read => options.read_only(!folder.path().join("fleetup.db-journal").exists()),
            // The intent to write to a cluster must be on disk before the write is sent, so every commit is synced.
            OpenMode::Write => options
                .create_if_missing(true)
                .journal_mode(SqliteJournalMode::Wal)
                .synchronous(SqliteSynchronous::Full),
        };
        Ok(Self::Sqlite(options.connect().await?))
    }

    /// Whether the database is PostgreSQL, which several replicas can share.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Postgres { .. })
    }

    fn timeout(&self) -> Duration {
        if self.is_shared() { POSTGRES_TIMEOUT } else { SQLITE_TIMEOUT }
    }

    /// PostgreSQL would cache a prepared statement in the session, which a pooler does not preserve.
    fn caches_statements(&self) -> bool {
        !self.is_shared()
    }

    /// Runs several statements in one round trip, and returns how many rows they changed.
    pub async fn execute_script(&mut self, script: impl Into<String>) -> Result<u64, StoreError> {
        let timeout = self.timeout();
        let script = sqlx::raw_sql(AssertSqlSafe(script.into()));
        match self {
            Self::Sqlite(connection) => Ok(with_timeout(timeout, connection.execute(script)).await?.rows_affected()),
            Self::Postgres { connection, .. } => {
                Ok(with_timeout(timeout, connection.as_mut().execute(script)).await?.rows_affected())
            }
        }
    }

    /// Runs a script that starts with `BEGIN`, and returns how many rows it changed.
    pub async fn begin(&mut self, script: impl Into<String>) -> Result<u64, StoreError> {
        if let Self::Postgres { is_in_transaction, .. } = self {
            *is_in_transaction = true;
        }
        self.execute_script(script).await
    }

    pub async fn commit(&mut self) -> Result<(), StoreError> {
        self.end_transaction("COMMIT").await
    }

    pub async fn roll_back(&mut self) -> Result<(), StoreError> {
        self.end_transaction("ROLLBACK").await
    }

    async fn end_transaction(&mut self, command: &str) -> Result<(), StoreError> {
        if let Self::Postgres { is_in_transaction, .. } = self {
            *is_in_transaction = false;
        }
        self.execute_script(command).await?;
        Ok(())
    }

    /// On PostgreSQL, begins a transaction for one statement unless a transaction is open. Returns whether it did.
    async fn begin_implicit_transaction(&mut self) -> Result<bool, StoreError> {
        let is_needed = matches!(self, Self::Postgres { is_in_transaction: false, .. });
        if is_needed {
            self.begin(BEGIN_POSTGRES).await?;
        }
        Ok(is_needed)
    }

    /// Commits or rolls back an implicit transaction, according to the `result` of its statement.
    async fn end_implicit_transaction<T>(&mut self, result: Result<T, StoreError>) -> Result<T, StoreError> {
        match &result {
            Ok(_) => self.commit().await?,
            // A rollback would time out too.
            Err(StoreError::Timeout(_)) => {}
            Err(_) => _ = self.roll_back().await,
        }
        result
    }

    /// Returns how many rows the statement changed.
    pub async fn execute(&mut self, statement: Statement) -> Result<u64, StoreError> {
        let timeout = self.timeout();
        let is_cached = self.caches_statements();
        let is_implicit = self.begin_implicit_transaction().await?;
        let changed = with_connection!(self, connection: Driver => {
            let mut builder = statement.into_builder::<Driver>()?;
            let query = builder.build().persistent(is_cached);
            with_timeout(timeout, query.execute(connection)).await.map(|result| result.rows_affected())
        });
        if is_implicit { self.end_implicit_transaction(changed).await } else { changed }
    }

    pub async fn fetch_all<T>(&mut self, statement: Statement) -> Result<Vec<T>, StoreError>
    where
        T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin,
    {
        let timeout = self.timeout();
        let is_cached = self.caches_statements();
        let is_implicit = self.begin_implicit_transaction().await?;
        let rows = with_connection!(self, connection: Driver => {
            let mut builder = statement.into_builder::<Driver>()?;
            let query = builder.build_query_as().persistent(is_cached);
            with_timeout(timeout, query.fetch_all(connection)).await
        });
        if is_implicit { self.end_implicit_transaction(rows).await } else { rows }
    }

    /// The first value of the first row. `None` if there is no row, or the value is null.
    pub async fn fetch_scalar<T>(&mut self, statement: Statement) -> Result<Option<T>, StoreError>
    where
        (Option<T>,): for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin,
    {
        let rows = self.fetch_all::<(Option<T>,)>(statement).await?;
        Ok(rows.into_iter().next().and_then(|(value,)| value))
    }

    /// Streams the rows to `visit`, so that they need not fit into memory together.
    ///
    /// The first `integer_columns` columns are integers, and the rest are text.
    pub async fn for_each_row<E: From<StoreError>>(
        &mut self,
        statement: Statement,
        integer_columns: usize,
        mut visit: impl FnMut(SqlRow) -> Result<(), E>,
    ) -> Result<(), E> {
        let timeout = self.timeout();
        let is_cached = self.caches_statements();
        let is_implicit = self.begin_implicit_transaction().await?;
        with_connection!(self, connection: Driver => {
            let mut builder = statement.into_builder::<Driver>().map_err(StoreError::from)?;
            let mut rows = builder.build().persistent(is_cached).fetch(connection);
            while let Some(row) = with_timeout(timeout, rows.try_next()).await? {
                let decode = |column| {
                    if column < integer_columns {
                        row.try_get(column).map(SqlValue::Integer)
                    } else {
                        row.try_get(column).map(SqlValue::Text)
                    }
                };
                let values: sqlx::Result<SqlRow> = (0..row.len()).map(decode).collect();
                visit(values.map_err(StoreError::from)?)?;
            }
        });
        if is_implicit {
            self.commit().await?;
        }
        Ok(())
    }

    pub async fn migrate(&mut self, mut migrator: Migrator) -> Result<(), StoreError> {
        let connection = match self {
            Self::Sqlite(connection) => return Ok(migrator.run_direct(None, connection, false).await?),
            Self::Postgres { connection, .. } => connection,
        };
        let mut transaction = connection.begin().await?;
        // sqlx's own lock belongs to the session, so a lock of the transaction replaces it.
        let lock = sqlx::raw_sql(AssertSqlSafe(format!("SELECT pg_advisory_xact_lock({MIGRATION_LOCK_KEY})")));
        Executor::execute(&mut *transaction, lock).await?;
        migrator.set_locking(false).run_direct(None, &mut *transaction, false).await?;
        // The migrator's prepared statements are named, and must not outlast the transaction.
        transaction.clear_cached_statements().await?;
        Ok(transaction.commit().await?)
    }

    pub async fn close(self) -> Result<(), StoreError> {
        let timeout = self.timeout();
        match self {
            Self::Sqlite(connection) => with_timeout(timeout, connection.close()).await,
            Self::Postgres { connection, .. } => with_timeout(timeout, connection.close()).await,
        }
    }
}
