//! Orphans: unfinished attempts that another store has left in a cluster.
//!
//! A new store that finds an orphan has probably replaced a lost store, whose pauses, failures and soaks are gone too.
//! The new store therefore finishes the orphans, and waits for a person before it starts any other upgrade.
//! `reconcile/orphan.rs` decides whether an orphan is finished.

use serde::{Deserialize, Serialize};

use crate::domain::{
    steering::Note,
    types::names::{ClusterName, StoreId},
};

/// The Lease or annotation that an attempt keeps in a cluster for as long as the attempt lasts.
#[derive(Clone, Debug, PartialEq)]
pub struct OrphanEvidence {
    pub store: StoreId,
    pub kind: OrphanEvidenceKind,
    /// Whether the attempt's Lease still exists. Without a Lease the attempt was given up, perhaps by a person.
    pub is_leased: bool,
}

/// The kind of object that shows an unfinished attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OrphanEvidenceKind {
    Lease,
    Annotation,
    /// The annotation of an automatic rollback.
    RollbackAnnotation,
}

/// Set on an upgrade whose target had an orphan when this store first read the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OrphanState {
    /// The orphan was found, and the upgrade does not continue its work.
    #[serde(rename = "Met")]
    Found,
    /// The next attempt finishes the orphan's work.
    Finishing,
}

/// Whether this store may start upgrades, given that it may have replaced a lost store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum OrphanPause {
    /// No orphan has been found.
    #[default]
    #[serde(rename = "Untested")]
    None,
    /// An orphan has been found, so the fleet is paused.
    #[serde(rename = "Withheld")]
    Paused(Note),
    /// A person has run `fleetup resume --all`.
    #[serde(rename = "Given")]
    Resumed,
}

impl OrphanPause {
    pub fn pause_note(cluster: &ClusterName, at: jiff::Timestamp) -> Note {
        let reason = format!("this store is new, and cluster {cluster} has another store's unfinished work");
        Note { by: "fleetup".into(), at, reason: Some(reason) }
    }
}
