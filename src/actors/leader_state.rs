//! What this daemon is to its store at the moment.

use std::sync::Arc;

use tokio::sync::watch;

use crate::{
    actors::{
        ActorRef,
        supervisor::{StatusReader, Supervisor},
    },
    config::fleet::Fleet,
    store::{StoreError, writer::StoreWriter},
};

#[derive(Clone)]
pub struct LeaderState {
    pub role: ReplicaRole,
    /// Its own copy of the fleet file, for while it does not lead.
    pub fleet: Arc<Fleet>,
}

#[derive(Clone)]
pub enum ReplicaRole {
    Starting,
    Leader(LeaderTerm),
    /// Another daemon leads.
    Standby {
        is_behind: bool,
    },
    /// No actor runs, and the store is tried again from time to time.
    StoreUnavailable(StoreError),
}

/// One spell as the leader. Its actors begin and end with it.
#[derive(Clone)]
pub struct LeaderTerm {
    pub supervisor: ActorRef<Supervisor>,
    pub writer: StoreWriter,
    pub status_reader: watch::Receiver<Option<StatusReader>>,
}

impl LeaderState {
    pub fn term(&self) -> Option<&LeaderTerm> {
        if let ReplicaRole::Leader(term) = &self.role {
            Some(term).filter(|term| term.writer.is_leader())
        } else {
            None
        }
    }
}
