//! Whether this replica is the leader. `daemon/election.rs` publishes this state, and the HTTP server reads it.

use std::sync::Arc;

use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use crate::{
    actors::{
        ActorRef,
        supervisor::{StatusReader, Supervisor},
    },
    config::fleet::Fleet,
    metrics::encoder::Family,
    store::{StoreError, writer::StoreWriter},
};

/// This replica's role in leader election, and its copy of the fleet file.
#[derive(Clone)]
pub struct LeaderState {
    pub role: ReplicaRole,
    /// The fleet file as this replica has loaded it, for use while the replica is not the leader.
    pub fleet: Arc<Fleet>,
}

/// This replica's role in leader election.
#[derive(Clone)]
pub enum ReplicaRole {
    /// The first attempt to become the leader has not finished.
    Starting,
    Leader(LeaderTerm),
    /// Another replica is the leader.
    Standby {
        /// This replica's fleet file is older than the one that was last in force.
        is_behind: bool,
    },
    /// The store has failed. No actor runs, and the store is opened again with backoff.
    StoreUnavailable(StoreError),
}

/// One period as the leader. The actors start and end with the term.
#[derive(Clone)]
pub struct LeaderTerm {
    pub supervisor: ActorRef<Supervisor>,
    pub writer: StoreWriter,
    pub status_reader: watch::Receiver<Option<StatusReader>>,
    /// Makes the leader read the inventory again.
    pub inventory_request: Arc<Notify>,
    pub inventory: watch::Receiver<InventoryProgress>,
}

/// The leader's latest reading of the inventory. The inventory itself is in the store.
#[derive(Default)]
pub struct InventoryProgress {
    pub is_running: bool,
    /// `None` until the first reading of this term has ended.
    pub finished_at: Option<Instant>,
    pub warnings: Vec<String>,
    pub metrics: Vec<Family>,
}

impl LeaderState {
    /// The current term, or `None` if this replica is not the leader or its lease has expired.
    pub fn term(&self) -> Option<&LeaderTerm> {
        match &self.role {
            ReplicaRole::Leader(term) if term.writer.is_leader() => Some(term),
            _ => None,
        }
    }
}
