//! Holds an attempt's Lease, and renews it in a task of its own, however long a read or a write takes.

use std::{cell::Cell, rc::Rc, time::Duration};

use tokio::{
    sync::Mutex,
    task::JoinHandle,
    time::{Instant, sleep_until},
};
use tracing::Instrument;

use super::{attempt_loop::Interruption, reporter::AttemptStopped};
use crate::{
    domain::types::wait::Wait,
    k8s::{
        client::Client,
        lease::{MAX_AGE_FOR_WRITES, RENEW_INTERVAL, TargetLease},
    },
    store::writer::StoreWriter,
};

/// Dropping it ends the renewals, and leaves the Lease to run out.
pub struct LeaseHolder {
    shared: Rc<LeaseState>,
    task: Option<JoinHandle<()>>,
}

struct LeaseState {
    /// Locked for as long as a request about it is under way.
    lease: Mutex<TargetLease>,
    identity: String,
    writer: StoreWriter,
    client: Cell<Option<Client>>,
    /// When the last renewal was sent, unless it failed.
    renewed_at: Cell<Option<Instant>>,
    /// Why the task's renewal failed, until the attempt has been told.
    failure: Cell<Option<Wait>>,
}

impl LeaseState {
    async fn renew(&self, lease: &mut TargetLease, client: &Client) -> Result<(), Wait> {
        let held = lease.acquire_or_renew(client, &self.identity).await;
        self.renewed_at.set(lease.renewed_at());
        held
    }

    /// It ends at the first problem. The attempt then connects again, and starts another.
    async fn keep_renewing(self: Rc<Self>) {
        while let Some(renewed_at) = self.renewed_at.get() {
            sleep_until(renewed_at + RENEW_INTERVAL).await;
            let mut lease = self.lease.lock().await;
            let Some(client) = self.client.take().filter(Client::is_valid) else { return };
            if !self.writer.is_leader() || self.renewed_at.get().is_none() {
                return;
            }
            self.client.set(Some(client.clone()));
            self.failure.set(self.renew(&mut lease, &client).await.err());
        }
    }
}

impl LeaseHolder {
    pub fn new(lease: TargetLease, identity: String, journal: StoreWriter) -> Self {
        let (client, renewed_at, failure) = Default::default();
        let shared = LeaseState { lease: Mutex::new(lease), identity, writer: journal, client, renewed_at, failure };
        Self { shared: Rc::new(shared), task: None }
    }

    /// Takes the Lease, or waits for a renewal that is due. Success shows that the cluster has answered lately.
    pub async fn hold(&mut self, client: &Client) -> Result<(), Interruption> {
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

    /// Whether a write that is sent now will have ended before the Lease can run out.
    pub fn covers_a_write(&self) -> bool {
        self.shared.renewed_at.get().is_some_and(|at| at.elapsed() < MAX_AGE_FOR_WRITES)
    }

    pub fn until_renewal(&self) -> Duration {
        self.shared.renewed_at.get().map_or(Duration::ZERO, |at| RENEW_INTERVAL.saturating_sub(at.elapsed()))
    }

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
