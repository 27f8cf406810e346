//! What this daemon is to its store at the moment.

use std::sync::Arc;

use tokio::sync::watch;

use crate::{
    actors::{
        Link,
        supervisor::{Lookout, Supervisor},
    },
    config::fleet::Fleet,
    store::{StoreError, writer::Journal},
};

#[derive(Clone)]
pub struct Office {
    pub role: Role,
    /// Its own copy of the fleet file, for while it does not lead.
    pub fleet: Arc<Fleet>,
}

#[derive(Clone)]
pub enum Role {
    Starting,
    Leading(Term),
    /// Another daemon leads.
    StandingBy {
        is_behind: bool,
    },
    /// No actor runs, and the store is tried again from time to time.
    CutOff(StoreError),
}

/// One spell as the leader. Its actors begin and end with it.
#[derive(Clone)]
pub struct Term {
    pub supervisor: Link<Supervisor>,
    pub journal: Journal,
    pub lookout: watch::Receiver<Option<Lookout>>,
}

impl Office {
    pub fn term(&self) -> Option<&Term> {
        if let Role::Leading(term) = &self.role { Some(term).filter(|term| term.journal.leads()) } else { None }
    }
}
