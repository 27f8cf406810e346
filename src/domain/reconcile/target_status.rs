//! What a driver says about a target before an attempt, and between attempts.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::domain::{
    health::Instance,
    types::{
        names::{RolloutName, RunNumber, StoreId},
        version::Version,
        wait::Wait,
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct TargetStatus {
    pub uid: String,
    pub position: VersionPosition,
    /// The version that a move would leave: the true previous one, if the move has begun.
    pub from: Version,
    /// What runs now; the older version while two do.
    pub running: Version,
    /// Every version that a part of it runs.
    pub versions: Vec<Version>,
    /// Its pods or nodes. Once it is upgraded they alone say how it is, and `unhealthy` only holds a start.
    /// `None` if the driver sees no parts: `unhealthy` then says both.
    pub instances: Option<Vec<Instance>>,
    /// What its spec asks for.
    pub set_to: Version,
    /// Who last set the version.
    pub set_by: Option<String>,
    /// The wanted version is the one that a mark in the cluster records as the previous one.
    pub is_previous_version: bool,
    /// What stands in the way of any move.
    pub blockers: Vec<Wait>,
    /// What stands in the way of a move that is not a repair.
    pub unhealthy: Option<Wait>,
    pub failure_annotation: Option<FailureAnnotation>,
    pub held: Option<HeldChange>,
    /// The driver's plan and its undo, stored with the attempt before the first write.
    pub saved_plan: Value,
    /// The plan for a person's rollback, where the driver's settings would not lead back to just what ran before.
    pub rollback_plan: Option<Value>,
}

impl TargetStatus {
    /// A healthy target on this version, with no marks.
    pub fn healthy(position: VersionPosition, version: &Version) -> Self {
        Self {
            uid: String::new(),
            position,
            from: version.clone(),
            running: version.clone(),
            versions: Vec::new(),
            instances: None,
            set_to: version.clone(),
            set_by: None,
            is_previous_version: false,
            blockers: Vec::new(),
            unhealthy: None,
            failure_annotation: None,
            held: None,
            saved_plan: Value::Null,
            rollback_plan: None,
        }
    }

    pub fn is_moving(&self) -> bool {
        matches!(self.position, VersionPosition::Moving { .. })
    }

    pub fn has_arrived(&self) -> bool {
        self.position == VersionPosition::Arrived
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VersionPosition {
    /// Set to another version.
    OtherVersion,
    /// Set to the wanted version, but it will not get there by itself.
    Partway {
        since: Option<Timestamp>,
    },
    /// On its way to the wanted version, with no help.
    Moving {
        since: Option<Timestamp>,
    },
    Arrived,
}

/// A change of fleetup's that is still in place, because it holds pods or nodes back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldChange {
    pub message: String,
    /// Undoing it now would move nothing.
    pub releasable: bool,
}

/// The last failed version, kept in the cluster so that it outlives the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailureAnnotation {
    pub version: Version,
    /// The way back.
    pub from: Version,
    pub store: StoreId,
    pub rollout: RolloutName,
    pub run: RunNumber,
}
