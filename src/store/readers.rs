//! Connections for the HTTP API. They are separate from the writer's, so that no query delays a commit, and they are
//! few, so that a burst of requests cannot use up the database's connections.
//!
//! `sqlx::Pool` (0.9) does not fit here:
//! - It retries a refused connection until its timeout, and then reports only that timeout. The API must answer 503 at
//!   once, with the cause.
//! - It pings each returned connection with no timeout, so a network partition can occupy every slot.
//! - It reuses the connection of a cancelled request, which may still be inside one of the store's transactions.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::Semaphore;

use super::{Location, Store, StoreError};

const MAX_CONNECTIONS: usize = 4;

/// A small pool of connections to the store, opened on demand.
pub struct ReaderPool {
    location: Location,
    permits: Semaphore,
    idle: Mutex<Vec<Store>>,
}

impl ReaderPool {
    pub fn new(location: Location) -> Self {
        Self { location, permits: Semaphore::new(MAX_CONNECTIONS), idle: Mutex::default() }
    }

    pub fn is_shared(&self) -> bool {
        self.location.is_shared()
    }

    /// Runs `work` on a connection, which returns to the pool only if `work` succeeds.
    pub async fn with_store<T>(
        &self,
        work: impl AsyncFnOnce(&mut Store) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let _permit = self.permits.acquire().await;
        let mut store = self.reuse_or_connect().await?;
        let output = work(&mut store).await?;
        self.idle().push(store);
        Ok(output)
    }

    async fn reuse_or_connect(&self) -> Result<Store, StoreError> {
        let idle = self.idle().pop();
        // The database may have restarted, or been migrated, since the connection was last used.
        if let Some(mut store) = idle
            && store.format().await.is_ok()
        {
            return Ok(store);
        }
        Store::open_to_read(&self.location).await
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Store>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
