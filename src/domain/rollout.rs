//! What the fleet file asks of a rollout, with every default filled in.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    names::{RolloutName, UpgradeId, WaveName},
    quota::Quota,
    version::Version,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub name: RolloutName,
    pub version: Version,
    pub upgrade_at: Option<Timestamp>,
    pub start_within: Option<Duration>,
    pub paused: bool,
    pub allow_downgrade: bool,
    pub defer_after: Duration,
    pub terms: Terms,
    pub waves: Vec<Wave>,
}

/// The rules that an attempt keeps from its start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub driver: String,
    pub progress_deadline: Duration,
    pub stable_for: Duration,
    pub faulty_for: Duration,
    pub auto_rollback: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wave {
    pub name: WaveName,
    pub max_concurrent: Quota,
    pub max_failures: Quota,
}

/// A target that a rollout selects. Members start in the order in which they are listed.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub id: UpgradeId,
    /// An index into [`Rules::waves`].
    pub wave: usize,
}
