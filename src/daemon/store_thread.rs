//! The store's thread. Its connection is opened there too, so that no commit and no renewal waits for the actors.

use actix::{Arbiter, ArbiterHandle};
use futures::{
    FutureExt,
    future::{AbortHandle, RemoteHandle, abortable},
};

use crate::store::{Location, Store, StoreError};

pub struct StoreThread(Arbiter);

impl StoreThread {
    pub fn start() -> Self {
        Self(Arbiter::new())
    }

    pub fn thread(&self) -> ArbiterHandle {
        self.0.handle()
    }

    /// It goes on when the handle is dropped, so that a daemon that stops can still close its journal.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        let (work, handle) = abortable(work);
        self.0.spawn(work.map(drop));
        handle
    }

    pub fn open(&self, location: Location) -> RemoteHandle<Result<Store, StoreError>> {
        let (work, handle) = async move { Store::open(&location).await }.remote_handle();
        self.0.spawn(work);
        handle
    }
}
