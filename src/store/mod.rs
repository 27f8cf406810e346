//! The store: SQLite in the state folder, or PostgreSQL.

pub mod backup;
pub mod commands;
mod commit;
pub mod election;
mod error;
pub mod folder;
mod history;
mod location;
mod outbox;
mod prune;
mod read;
pub mod readers;
mod records;
mod sql;
#[cfg(test)]
mod tests;
pub mod writer;

use sqlx::{
    AssertSqlSafe, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
};

use self::sql::{Database, Mode, Sql};
pub use self::{error::StoreError, location::Location};
use crate::domain::types::names::StoreId;

/// A released migration is never edited: its checksum is in every store.
const MIGRATIONS: [(i64, &str, &str); 5] = [
    (1, "initial", include_str!("migrations/0001_initial.sql")),
    (2, "steps", include_str!("migrations/0002_steps.sql")),
    (3, "outbox", include_str!("migrations/0003_outbox.sql")),
    (4, "replicas", include_str!("migrations/0004_replicas.sql")),
    (5, "verdicts", include_str!("migrations/0005_verdicts.sql")),
];

const FORMAT: i64 = MIGRATIONS[MIGRATIONS.len() - 1].0;

/// The format of the first release. Stores and exports of every format since are read.
const OLDEST_FORMAT: i64 = 4;

/// After an error it may be in the middle of a transaction: drop it, and open another.
pub struct Store {
    database: Database,
    /// Set once it leads a shared store.
    tenure: Option<election::Tenure>,
}

impl Store {
    async fn connect(location: &Location, mode: Mode) -> Result<Self, StoreError> {
        Ok(Self { database: Database::connect(location, mode).await?, tenure: None })
    }

    /// Opens for writing, and creates it if need be. Whoever opens a folder's holds the folder's lock.
    pub async fn open(location: &Location) -> Result<Self, StoreError> {
        let mut store = Self::connect(location, Mode::Write).await?;
        // A shared store that is in use is migrated by whoever leads it next, and not under its present leader.
        if store.format().await? < election::SINCE_FORMAT || !location.is_shared() {
            store.migrate().await?;
        }
        // At every opening, since whoever made the tables may have died before this.
        let name = Sql::new("INSERT INTO meta (name, value) VALUES ('id', $1) ON CONFLICT DO NOTHING");
        store.database.execute(name.bind(uuid::Uuid::new_v4().to_string())).await?;
        Ok(store)
    }

    pub async fn open_to_read(location: &Location) -> Result<Self, StoreError> {
        if location.folder().is_some_and(|folder| !folder.database_path().exists()) {
            return Err(StoreError::Empty);
        }
        let mut store = Self::connect(location, Mode::Read).await?;
        // The id is the last thing that a new store is given. Whoever was creating one without it has died.
        if store.format().await? == 0 || store.stored_id().await?.is_none() {
            return Err(StoreError::Empty);
        }
        Ok(store)
    }

    /// A store that is damaged, or from a newer version, is refused before anything is written to it.
    pub async fn verify_and_open(location: &Location) -> Result<Self, StoreError> {
        Self::verify(location).await?;
        Self::open(location).await
    }

    /// Writes nothing. That there is none yet is fine.
    pub async fn verify(location: &Location) -> Result<(), StoreError> {
        let mut store = match Self::open_to_read(location).await {
            Err(StoreError::Empty) => return Ok(()),
            opened => opened?,
        };
        if !location.is_shared() {
            let verdict: Option<String> = store.database.value(Sql::new("PRAGMA quick_check(1)")).await?;
            verdict
                .filter(|verdict| verdict != "ok")
                .map_or(Ok(()), |why| Err(StoreError::Corrupt(why.replace('\n', " "))))?;
        }
        store.state().await?;
        if store.format().await? >= OLDEST_FORMAT {
            store.totals().await?;
        }
        store.close().await
    }

    /// It is 0 for one that has no tables yet.
    async fn format(&mut self) -> Result<i64, StoreError> {
        let tables = if self.database.is_shared() {
            "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()"
        } else {
            "SELECT name FROM sqlite_schema WHERE type = 'table'"
        };
        let tables: Vec<(String,)> = self.database.rows(Sql::new(tables)).await?;
        if tables.iter().all(|(name,)| name != "_sqlx_migrations") {
            let is_foreign = !tables.is_empty() && !self.database.is_shared();
            return if is_foreign { Err(StoreError::Corrupt("its tables are not fleetup's".into())) } else { Ok(0) };
        }
        match self.database.value(Sql::new("SELECT MAX(version) FROM _sqlx_migrations")).await?.unwrap_or(0) {
            format @ ..=FORMAT => Ok(format),
            format => Err(StoreError::NewerFormat(format)),
        }
    }

    async fn migrate(&mut self) -> Result<(), StoreError> {
        self.migrate_to(FORMAT).await
    }

    async fn migrate_to(&mut self, format: i64) -> Result<(), StoreError> {
        // The one difference between the two: PostgreSQL does not take text for JSON.
        let json = if self.database.is_shared() { "body::json ->>" } else { "body ->>" };
        let migration = |(version, name, sql): (i64, &'static str, &str)| {
            let sql = AssertSqlSafe(sql.replace("body ->>", json)).into_sql_str();
            Migration::new(version, name.into(), MigrationType::Simple, sql, false)
        };
        let wanted = MIGRATIONS.into_iter().filter(|(version, ..)| *version <= format);
        self.database.migrate(Migrator::with_migrations(wanted.map(migration).collect())).await
    }

    /// A leader resigns first, so that the next need not wait.
    pub async fn close(mut self) -> Result<(), StoreError> {
        self.resign().await?;
        self.database.close().await
    }

    async fn stored_id(&mut self) -> Result<Option<String>, StoreError> {
        self.database.value(Sql::new("SELECT value FROM meta WHERE name = 'id'")).await
    }

    pub async fn id(&mut self) -> Result<StoreId, StoreError> {
        Ok(self.stored_id().await?.ok_or(StoreError::Corrupt("it has no id".into()))?.as_str().into())
    }
}
