//! The changes that go into the store. A transition is a list of changes, committed in one transaction.

mod diff;
mod event;
mod hook_events;
mod result_count;

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::{
    diff::{cluster_changes, next_revision, run_changes},
    event::Event,
    result_count::{DURATION_BUCKETS, ResultCount, ResultKind},
};
use super::{notification::Notification, state::ClusterState};
use crate::domain::{
    follow::SourceState,
    run::Run,
    spec::{config_revision::ConfigRevisionHistory, edit::GuardBaselines},
    steering::Note,
    types::{
        names::{AttemptId, ClusterName, SourceId, UpgradeId},
        version::Version,
    },
    upgrade::{Upgrade, orphan::OrphanPause},
};

/// One write to the store.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Run(Box<Run>),
    /// Sets the kill switch, or with `None` lifts it.
    PauseAll(Option<Note>),
    Trust(OrphanPause),
    ConfigRevisions(ConfigRevisionHistory),
    Baselines(Arc<GuardBaselines>),
    Source(Arc<SourceState>),
    /// Drops the record of a release source that no rollout follows.
    ForgetSource(SourceId),
    Cluster(Arc<ClusterState>),
    Upgrade(Arc<Upgrade>),
    /// Drops the record of a target that is gone.
    ForgetUpgrade(UpgradeId),
    /// Drops the record of a cluster that is gone, and the records of its targets.
    ForgetCluster(ClusterName),
    /// Drops the record of an attempt whose first write never landed.
    WithdrawAttempt(AttemptId),
    Version(VersionSeen),
    /// Adds to the counters of results.
    Count(ResultCount),
    /// Appends to the history.
    Event(Event),
    /// Adds a notification to the outbox.
    Notification(Notification),
}

/// An entry in the history of versions: a target was first seen running this version at this time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VersionSeen {
    pub at: Timestamp,
    #[serde(flatten)]
    pub id: UpgradeId,
    pub version: Version,
}
