//! Holds an attempt's Lease, and renews it in a separate task, however long a read or a write takes.
//!
//! After a failed renewal, no write is sent: [`LeaseHolder::is_safe_to_write`] turns false, and the next
//! [`LeaseHolder::acquire_or_renew`] returns [`Interruption::Unobservable`]. The attempt loop then stops the clocks,
//! and tries for the Lease again with backoff. The attempt does not fail. An attempt that has sent nothing yet is
//! withdrawn instead, and gives its slot back.

use std::{cell::Cell, rc::Rc, time::Duration};

use tokio::{
    sync::Mutex,
    task::JoinHandle,
    time::{Instant, sleep_until},
};
use tracing::Instrument;

use super::{reporter::AttemptStopped, task::Interruption};
use crate::{
    domain::types::wait::Wait,
    k8s::{
        client::Client,
        lease::{MAX_AGE_FOR_WRITES, RENEW_INTERVAL, TargetLease},
    },
    store::writer::StoreWriter,
};

/// Holds the Lease of one attempt. Dropping the holder ends the renewals, and leaves the Lease to expire.
pub struct LeaseHolder {
    shared: Rc<LeaseState>,
    task: Option<JoinHandle<()>>,
}

/// The state that the attempt shares with the renewal task.
struct LeaseState {
    /// Locked for as long as a request about the Lease is under way.
    lease: Mutex<TargetLease>,
    /// The Lease's `holderIdentity`.
    identity: String,
    writer: StoreWriter,
    client: Cell<Option<Client>>,
    /// When the last renewal was sent. `None` if that renewal failed.
    renewed_at: Cell<Option<Instant>>,
    /// Why the renewal task failed. The attempt takes this at its next `acquire_or_renew`.
    failure: Cell<Option<Wait>>,
}

impl LeaseState {
    async fn renew(&self, lease: &mut TargetLease, client: &Client) -> Result<(), Wait> {
        let result = lease.acquire_or_renew(client, &self.identity).await;
        self.renewed_at.set(lease.renewed_at());
        result
    }

    /// The renewal task. It ends at the first problem, and the attempt then connects again and starts a new task.
    async fn keep_renewing(self: Rc<Self>) {
        while let Some(renewed_at) = self.renewed_at.get() {
            sleep_until(renewed_at + RENEW_INTERVAL).await;
            let mut lease = self.lease.lock().await;
            let Some(client) = self.client.take().filter(Client::is_valid) else { return };
            if !self.writer.is_leader() || self.renewed_at.get().is_none() {
                return;
            }
            self.client.set(Some(client.clone()));
            // The task mostly sleeps, and keeps no room for a request meanwhile.
            self.failure.set(Box::pin(self.renew(&mut lease, &client)).await.err());
        }
    }
}

impl LeaseHolder {
    pub fn new(lease: TargetLease, identity: String, writer: StoreWriter) -> Self {
        let shared = LeaseState {
            lease: Mutex::new(lease),
            identity,
            writer,
            client: Cell::new(None),
            renewed_at: Cell::new(None),
            failure: Cell::new(None),
        };
        Self { shared: Rc::new(shared), task: None }
    }

    /// Acquires the Lease, or renews it if a renewal is due, and starts the renewal task. If that task has failed since
    /// the last call, returns its failure instead. Success shows that the cluster has answered recently.
    pub async fn acquire_or_renew(&mut self, client: &Client) -> Result<(), Interruption> {
        self.shared.client.set(Some(client.clone()));
        let mut lease = self.shared.lease.lock().await;
        if let Some(failure) = self.shared.failure.take() {
            return Err(Interruption::Unobservable(failure));
        }
        if !self.shared.writer.is_leader() {
            return Err(AttemptStopped.into());
        }
        self.shared.renew(&mut lease, client).await.map_err(Interruption::Unobservable)?;
        if self.task.as_ref().is_none_or(JoinHandle::is_finished) {
            self.task = Some(actix::spawn(self.shared.clone().keep_renewing().in_current_span()));
        }
        Ok(())
    }

    /// Whether a write that is sent now will have ended before the Lease can expire.
    pub fn is_safe_to_write(&self) -> bool {
        self.shared.renewed_at.get().is_some_and(|at| at.elapsed() < MAX_AGE_FOR_WRITES)
    }

    pub fn until_renewal(&self) -> Duration {
        self.shared.renewed_at.get().map_or(Duration::ZERO, |at| RENEW_INTERVAL.saturating_sub(at.elapsed()))
    }

    /// Stops the renewals, and gives up the Lease if this replica is still the leader.
    pub async fn release(&mut self, client: &Client) {
        let mut lease = self.shared.lease.lock().await;
        self.shared.renewed_at.set(None);
        if self.shared.writer.is_leader() {
            lease.release(client).await;
        }
    }
}

impl Drop for LeaseHolder {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}
