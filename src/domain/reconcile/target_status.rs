//! The status of a target as its driver reports it before an attempt and between attempts.

use std::{collections::BTreeMap, sync::Arc};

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

/// The UIDs of a target's workloads, by kind and name. Empty for a target that is a single object.
pub type WorkloadUids = BTreeMap<String, Arc<str>>;

/// A target's versions and health, relative to the version that fleetup wants.
#[derive(Clone, Debug, PartialEq)]
pub struct TargetStatus {
    pub uid: String,
    pub workloads: WorkloadUids,
    pub position: VersionPosition,
    /// The version that an upgrade would start from. If the upgrade has begun, this is the version before that upgrade.
    pub from: Version,
    /// The running version. While two versions run, this is the older version.
    pub running: Version,
    /// Every version that an instance of the target runs.
    pub versions: Vec<Version>,
    /// The target's pods or nodes. Once the target is upgraded, they alone decide its health, and `unhealthy` only
    /// blocks a start. `None` if the driver cannot read instances; `unhealthy` then does both.
    pub instances: Option<Vec<Instance>>,
    /// The version in the target's spec.
    pub set_to: Version,
    /// Who last set the version.
    pub set_by: Option<String>,
    /// Whether an annotation in the cluster records the wanted version as the target's previous version.
    pub is_previous_version: bool,
    /// Problems that block every attempt.
    pub blockers: Vec<Wait>,
    /// A problem that blocks every attempt except a repair.
    pub unhealthy: Option<Wait>,
    pub failure_annotation: Option<FailureAnnotation>,
    pub held: Option<HeldChange>,
    /// The driver's plan, including how to undo it. The plan is stored with the attempt before the first write.
    pub saved_plan: Value,
    /// The plan for a manual rollback, for cases where the driver's settings would not restore exactly what ran before.
    pub rollback_plan: Option<Value>,
}

impl TargetStatus {
    /// A healthy target on this version, without annotations.
    pub fn healthy(position: VersionPosition, version: &Version) -> Self {
        Self {
            uid: String::new(),
            workloads: WorkloadUids::new(),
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

    pub fn is_on_version(&self) -> bool {
        self.position == VersionPosition::OnVersion
    }
}

/// Where a target is relative to the wanted version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VersionPosition {
    /// The target is set to another version.
    OtherVersion,
    /// The target is set to the wanted version, but will not reach that version without further writes.
    Partway {
        since: Option<Timestamp>,
    },
    /// The target is set to the wanted version, and is upgrading by itself.
    Moving {
        since: Option<Timestamp>,
    },
    OnVersion,
}

/// A temporary change by fleetup that is still in place, because the change keeps pods or nodes from being upgraded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldChange {
    pub message: String,
    /// Whether undoing the change now would upgrade no pod or node.
    pub releasable: bool,
}

/// The last version that failed on a target. The annotation is kept in the cluster, so that it outlives the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailureAnnotation {
    pub version: Version,
    /// The version to roll back to.
    pub from: Version,
    pub store: StoreId,
    pub rollout: RolloutName,
    pub run: RunNumber,
}
