//! A few connections for the HTTP side, so that no query keeps a commit waiting and no crowd uses up the database's.

use std::sync::{Mutex, PoisonError};

use tokio::sync::Semaphore;

use super::{Location, Store, StoreError};

const CONNECTIONS: usize = 4;

pub struct ReaderPool {
    location: Location,
    turns: Semaphore,
    idle: Mutex<Vec<Store>>,
}

impl ReaderPool {
    pub fn new(location: Location) -> Self {
        Self { location, turns: Semaphore::new(CONNECTIONS), idle: Mutex::default() }
    }

    pub fn is_shared(&self) -> bool {
        self.location.is_shared()
    }

    pub async fn with_store<T>(
        &self,
        work: impl AsyncFnOnce(&mut Store) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let (_turn, idle) = (self.turns.acquire().await, || self.idle.lock().unwrap_or_else(PoisonError::into_inner));
        let mut kept = idle().pop();
        // The database may have restarted, or been migrated, since.
        if let Some(store) = &mut kept
            && store.format().await.is_err()
        {
            kept = None;
        }
        let mut store = match kept {
            Some(store) => store,
            None => Store::open_to_read(&self.location).await?,
        };
        work(&mut store).await.inspect(|_| idle().push(store))
    }
}
