//! The store's errors. Each message includes its cause, because logs and the API print only the outermost error.

use std::{sync::Arc, time::Duration};

use sqlx::migrate::MigrateError;

use crate::domain::types::names::UpgradeId;

/// SQLite's CORRUPT (with its extended codes) and NOTADB, and PostgreSQL's data_corrupted and index_corrupted.
const CORRUPTION_CODES: [&str; 7] = ["11", "267", "523", "779", "26", "XX001", "XX002"];

/// A failed operation on the store. Causes are in an `Arc`, because one failure is reported to many actors.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store failed: {}", database_message(.0))]
    Database(Arc<sqlx::Error>),
    #[error("the database gave no answer within {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("the store has format {0}, from a newer fleetup, and is left as it is; use that version or a later one")]
    NewerFormat(i64),
    #[error("the store is damaged, and is left as it is ({0}); restore a backup with `fleetup state import`")]
    Corrupt(Corruption),
    #[error("no daemon has run on this store yet")]
    Empty,
    /// The caller should read the upgrade again before it retries.
    #[error("the upgrade of {} in cluster {} was changed by another writer", .0.target, .0.cluster)]
    Conflict(UpgradeId),
    #[error("this replica is no longer the leader")]
    NotLeader,
    #[error("the store failed: this replica could not renew its leadership in time")]
    LeadershipExpired,
    /// The writer has stopped. [`super::writer::StoreWriter::leadership_lost`] returns the reason.
    #[error("the store is not available")]
    Unavailable,
}

/// How the store's content is damaged.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Corruption {
    #[error("{}", database_message(.0))]
    Database(Arc<sqlx::Error>),
    #[error("{0}")]
    Migration(Arc<MigrateError>),
    /// Holds the report of SQLite's `quick_check`.
    #[error("{0}")]
    IntegrityCheck(String),
    #[error("a record cannot be read: {0}")]
    Record(Arc<serde_json::Error>),
    #[error("a row of the table `totals` cannot be read")]
    TotalsRow,
    #[error("its tables are not fleetup's")]
    ForeignTables,
    #[error("its id is missing")]
    MissingId,
}

impl StoreError {
    /// Whether opening the store again later may succeed. If not, the daemon must stop using the store.
    pub fn is_retryable(&self) -> bool {
        !matches!(self, Self::NewerFormat(_) | Self::Corrupt(_))
    }
}

/// The database's own message, without the prefix that sqlx adds.
fn database_message(error: &sqlx::Error) -> String {
    match error {
        sqlx::Error::Database(error) => error.message().to_owned(),
        other => other.to_string(),
    }
}

impl From<Corruption> for StoreError {
    fn from(corruption: Corruption) -> Self {
        Self::Corrupt(corruption)
    }
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        let is_corruption = match &error {
            sqlx::Error::Database(error) => error.code().is_some_and(|code| CORRUPTION_CODES.contains(&&*code)),
            sqlx::Error::ColumnDecode { .. } => true,
            _ => false,
        };
        if is_corruption { Corruption::Database(Arc::new(error)).into() } else { Self::Database(Arc::new(error)) }
    }
}

impl From<MigrateError> for StoreError {
    fn from(error: MigrateError) -> Self {
        match error {
            MigrateError::VersionMissing(version) => Self::NewerFormat(version),
            MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => error.into(),
            other => Corruption::Migration(Arc::new(other)).into(),
        }
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Corruption::Record(Arc::new(error)).into()
    }
}
