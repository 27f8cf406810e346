//! The store: SQLite in the state folder.

pub mod folder;
pub mod journal;
mod log;
mod outbox;
mod read;
#[cfg(test)]
mod tests;
mod write;

use std::{path::Path, time::Duration};

use sqlx::{
    ConnectOptions, SqlSafeStr, SqliteConnection,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous},
};

use crate::domain::names::{StoreId, UpgradeId};

/// A released migration is never edited: its checksum is in every store.
const MIGRATIONS: [(i64, &str, &str); 3] = [
    (1, "initial", include_str!("migrations/0001_initial.sql")),
    (2, "steps", include_str!("migrations/0002_steps.sql")),
    (3, "outbox", include_str!("migrations/0003_outbox.sql")),
];

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error("the store cannot be migrated: {0}")]
    Migration(MigrateError),
    #[error("the store has format {0}, from a newer fleetup; use that version or a later one")]
    Newer(i64),
    #[error("the store has a record that cannot be read: {0}")]
    Corrupt(String),
    /// The writer should read the record again.
    #[error("the upgrade of {} in cluster {} was changed by another writer", .0.target, .0.cluster)]
    Conflict(UpgradeId),
    /// The cause has been logged. Another try may work.
    #[error("the store is not available")]
    Unavailable,
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Corrupt(error.to_string())
    }
}

pub struct Store {
    connection: SqliteConnection,
}

fn options(file: &Path) -> SqliteConnectOptions {
    SqliteConnectOptions::new().filename(file).busy_timeout(Duration::from_secs(5)).disable_statement_logging()
}

impl Store {
    /// Opens for writing, creating and migrating as needed. The caller holds the folder's lock.
    pub async fn open(file: &Path) -> Result<Self, StoreError> {
        // Intent must be on the disk before its write is sent, so every commit is synced.
        let options = options(file)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full);
        let mut connection = options.connect().await?;
        let migration = |(version, name, sql): (i64, &'static str, &'static str)| {
            Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
        };
        Migrator::with_migrations(MIGRATIONS.map(migration).into()).run(&mut connection).await.map_err(|error| {
            match error {
                MigrateError::VersionMissing(version) => StoreError::Newer(version),
                other => StoreError::Migration(other),
            }
        })?;
        sqlx::query("INSERT INTO meta (name, value) VALUES ('id', $1) ON CONFLICT DO NOTHING")
            .bind(uuid::Uuid::new_v4().to_string())
            .execute(&mut connection)
            .await?;
        Ok(Self { connection })
    }

    pub async fn open_to_read(file: &Path) -> Result<Self, StoreError> {
        let mut connection = options(file).read_only(true).connect().await?;
        let format: i64 =
            sqlx::query_scalar("SELECT MAX(version) FROM _sqlx_migrations").fetch_one(&mut connection).await?;
        if MIGRATIONS.iter().all(|(known, ..)| *known < format) {
            return Err(StoreError::Newer(format));
        }
        Ok(Self { connection })
    }

    pub async fn close(self) -> Result<(), StoreError> {
        Ok(sqlx::Connection::close(self.connection).await?)
    }

    pub async fn id(&mut self) -> Result<StoreId, StoreError> {
        let id: String =
            sqlx::query_scalar("SELECT value FROM meta WHERE name = 'id'").fetch_one(&mut self.connection).await?;
        Ok(id.as_str().into())
    }
}
