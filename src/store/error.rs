//! What can go wrong with the store.

use std::time::Duration;

use sqlx::migrate::MigrateError;

use crate::domain::types::names::UpgradeId;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store failed: {0}")]
    Database(String),
    #[error("the database gave no answer within {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("the store has format {0}, from a newer fleetup, and is left as it is; use that version or a later one")]
    NewerFormat(i64),
    #[error("the store is damaged, and is left as it is ({0}); restore a backup with `fleetup state import`")]
    Corrupt(String),
    #[error("no daemon has run on it yet")]
    Empty,
    /// The writer should read the record again.
    #[error("the upgrade of {} in cluster {} was changed by another writer", .0.target, .0.cluster)]
    Conflict(UpgradeId),
    #[error("this daemon does not lead any more")]
    NotLeader,
    /// The journal has ended, and says why.
    #[error("the store is not available")]
    Unavailable,
}

impl StoreError {
    /// No waiting will mend it.
    pub fn is_lasting(&self) -> bool {
        matches!(self, Self::NewerFormat(_) | Self::Corrupt(_))
    }
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(error) => match error.code().as_deref() {
                // SQLite's CORRUPT and NOTADB, and PostgreSQL's data_corrupted and index_corrupted.
                Some("11" | "267" | "523" | "779" | "26" | "XX001" | "XX002") => Self::Corrupt(error.message().into()),
                _ => Self::Database(error.message().into()),
            },
            sqlx::Error::ColumnDecode { .. } => Self::Corrupt(error.to_string()),
            other => Self::Database(other.to_string()),
        }
    }
}

impl From<MigrateError> for StoreError {
    fn from(error: MigrateError) -> Self {
        match error {
            MigrateError::VersionMissing(version) => Self::NewerFormat(version),
            MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => error.into(),
            other => Self::Corrupt(other.to_string()),
        }
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Corrupt(format!("a record cannot be read: {error}"))
    }
}
