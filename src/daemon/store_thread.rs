//! The thread that the store runs on, so that no commit and no lease renewal waits for the actors' thread.

use actix::{Arbiter, ArbiterHandle};
use futures::{
    FutureExt,
    future::{AbortHandle, RemoteHandle, abortable},
};

use crate::store::{Location, Store, StoreError};

/// A handle to the store's thread.
pub struct StoreThread(Arbiter);

impl StoreThread {
    pub fn start() -> Self {
        Self(Arbiter::new())
    }

    pub fn handle(&self) -> ArbiterHandle {
        self.0.handle()
    }

    /// Runs `work` on this thread. Dropping the returned handle does not end the work, so a stopping daemon can still
    /// close the store.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        let (work, handle) = abortable(work);
        self.0.spawn(work.map(drop));
        handle
    }

    /// Opens the store on this thread, so that the connection's I/O is driven here too.
    pub fn open(&self, location: Location) -> RemoteHandle<Result<Store, StoreError>> {
        let (work, handle) = async move { Store::open(&location).await }.remote_handle();
        self.0.spawn(work);
        handle
    }
}
