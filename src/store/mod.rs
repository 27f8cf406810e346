//! The store: SQLite in the state folder, or PostgreSQL that several replicas share.
//!
//! [`Store`] is one connection, and each file here adds a group of methods to it. The leader's actors write through
//! [`writer::StoreWriter`], and the HTTP API reads through [`readers::ReaderPool`].

pub mod backup;
pub mod commands;
mod commit;
mod database;
pub mod election;
mod error;
pub mod folder;
pub mod history;
mod inventory;
mod location;
mod outbox;
pub mod prune;
mod read;
pub mod readers;
mod records;
pub mod report;
pub mod sign_ins;
mod statement;
#[cfg(test)]
mod tests;
pub mod writer;

use sqlx::{
    AssertSqlSafe, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
};

use self::{
    database::{Database, OpenMode},
    error::Corruption,
    statement::Statement,
};
pub use self::{error::StoreError, location::Location};
use crate::domain::types::names::StoreId;

/// The number, name and SQL of each migration. Never edit a released migration: its checksum is in every store.
const MIGRATIONS: [(i64, &str, &str); 7] = [
    (1, "initial", include_str!("migrations/0001_initial.sql")),
    (2, "steps", include_str!("migrations/0002_steps.sql")),
    (3, "outbox", include_str!("migrations/0003_outbox.sql")),
    (4, "replicas", include_str!("migrations/0004_replicas.sql")),
    (5, "verdicts", include_str!("migrations/0005_verdicts.sql")),
    (6, "sources", include_str!("migrations/0006_sources.sql")),
    (7, "sign-ins", include_str!("migrations/0007_sign_ins.sql")),
];

/// A store's format is the number of its last migration.
const CURRENT_FORMAT: i64 = MIGRATIONS[MIGRATIONS.len() - 1].0;

/// The format of the first release. Stores and exports of this and every later format can be read.
const OLDEST_FORMAT: i64 = 4;

/// The first format with the tables `sources` and `inventory`.
const FIRST_FORMAT_WITH_SOURCES: i64 = 6;

/// One connection to the store. After an error it may be inside a transaction, so drop it and open another.
pub struct Store {
    database: Database,
    /// Set while this connection is the leader of a shared store.
    leadership: Option<election::Leadership>,
}

impl Store {
    async fn connect(location: &Location, mode: OpenMode) -> Result<Self, StoreError> {
        Ok(Self { database: Database::connect(location, mode).await?, leadership: None })
    }

    /// Opens the store for writing, and creates it if needed. For a state folder, the caller holds the folder's lock.
    pub async fn open(location: &Location) -> Result<Self, StoreError> {
        let mut store = Self::connect(location, OpenMode::Write).await?;
        // A shared store must not be migrated under its present leader. The next leader migrates it.
        if store.format().await? < election::FIRST_FORMAT_WITH_LEADER || !location.is_shared() {
            store.migrate().await?;
        }
        // This runs on every open, because the process that created the tables may have died before it set the id.
        let set_id = Statement::new("INSERT INTO meta (name, value) VALUES ('id', $1) ON CONFLICT DO NOTHING");
        store.database.execute(set_id.bind(uuid::Uuid::new_v4().to_string())).await?;
        Ok(store)
    }

    /// Opens an existing store without migrating it. Fails with [`StoreError::Empty`] if there is no store yet.
    pub async fn open_to_read(location: &Location) -> Result<Self, StoreError> {
        if location.folder().is_some_and(|folder| !folder.database_path().exists()) {
            return Err(StoreError::Empty);
        }
        let mut store = Self::connect(location, OpenMode::Read).await?;
        // The id is written last, so a store without an id was never fully created.
        if store.format().await? == 0 || store.stored_id().await?.is_none() {
            return Err(StoreError::Empty);
        }
        Ok(store)
    }

    /// Like [`Self::open`], but refuses a store that is damaged or from a newer version before writing to it.
    pub async fn verify_and_open(location: &Location) -> Result<Self, StoreError> {
        Self::verify(location).await?;
        Self::open(location).await
    }

    /// Checks that the store can be read, and writes nothing. A store that does not exist yet passes.
    pub async fn verify(location: &Location) -> Result<(), StoreError> {
        let mut store = match Self::open_to_read(location).await {
            Err(StoreError::Empty) => return Ok(()),
            opened => opened?,
        };
        if !location.is_shared() {
            let report: Option<String> = store.database.fetch_scalar(Statement::new("PRAGMA quick_check(1)")).await?;
            if let Some(report) = report
                && report != "ok"
            {
                return Err(Corruption::IntegrityCheck(report.replace('\n', " ")).into());
            }
        }
        store.state().await?;
        if store.format().await? >= OLDEST_FORMAT {
            store.totals().await?;
        }
        store.close().await
    }

    /// The number of the store's last migration, or 0 if the store has no tables yet.
    async fn format(&mut self) -> Result<i64, StoreError> {
        let list_tables = if self.database.is_shared() {
            "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()"
        } else {
            "SELECT name FROM sqlite_schema WHERE type = 'table'"
        };
        let tables: Vec<(String,)> = self.database.fetch_all(Statement::new(list_tables)).await?;
        if tables.iter().all(|(name,)| name != "_sqlx_migrations") {
            let is_foreign = !tables.is_empty() && !self.database.is_shared();
            return if is_foreign { Err(Corruption::ForeignTables.into()) } else { Ok(0) };
        }
        let last_migration = Statement::new("SELECT MAX(version) FROM _sqlx_migrations");
        let format = self.database.fetch_scalar(last_migration).await?.unwrap_or(0);
        if format > CURRENT_FORMAT {
            return Err(StoreError::NewerFormat(format));
        }
        Ok(format)
    }

    async fn migrate(&mut self) -> Result<(), StoreError> {
        self.migrate_to(CURRENT_FORMAT).await
    }

    async fn migrate_to(&mut self, format: i64) -> Result<(), StoreError> {
        // The migrations' only difference between the databases: PostgreSQL needs a cast to read text as JSON.
        let json_field = if self.database.is_shared() { "body::json ->>" } else { "body ->>" };
        let mut migrations = Vec::new();
        for (version, name, sql) in MIGRATIONS {
            if version <= format {
                let sql = AssertSqlSafe(sql.replace("body ->>", json_field)).into_sql_str();
                migrations.push(Migration::new(version, name.into(), MigrationType::Simple, sql, false));
            }
        }
        self.database.migrate(Migrator::with_migrations(migrations)).await
    }

    /// Closes the connection. A leader resigns first, so that the next leader need not wait.
    pub async fn close(mut self) -> Result<(), StoreError> {
        self.resign().await?;
        self.database.close().await
    }

    async fn stored_id(&mut self) -> Result<Option<String>, StoreError> {
        self.database.fetch_scalar(Statement::new("SELECT value FROM meta WHERE name = 'id'")).await
    }

    pub async fn id(&mut self) -> Result<StoreId, StoreError> {
        let id = self.stored_id().await?.ok_or(Corruption::MissingId)?;
        Ok(id.as_str().into())
    }
}

/// The statement that inserts or replaces one row of the table `meta`.
fn upsert_meta(name: &str, value: String) -> Statement {
    Statement::new("INSERT INTO meta VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = excluded.value")
        .bind(name)
        .bind(value)
}
