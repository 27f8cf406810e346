//! The parts of an attempt. Each has a deadline of its own; users know them as steps.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Step {
    Preparation,
    Request,
    /// The whole of the work, where it has no parts.
    Rollout,
    ControlPlane,
    Workers,
    Verification,
    /// All that comes after a success. No attempt is ever at it; it counts the successes that failed later.
    AfterSuccess,
}

impl Step {
    /// The cluster records when these begin and end.
    pub const MEASURED: [Self; 2] = [Self::ControlPlane, Self::Workers];
    pub const CLUSTER_STEPS: [Self; 5] =
        [Self::Preparation, Self::Request, Self::ControlPlane, Self::Workers, Self::Verification];
}

/// How far an attempt has come, beyond its count of parts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepProgress {
    pub segment: Option<Step>,
    /// How long those took that have ended.
    pub durations: BTreeMap<Step, Duration>,
    pub stalled_drains: Vec<String>,
}

impl StepProgress {
    /// Nothing goes back, so a flapping cluster neither restarts a deadline nor is measured twice.
    pub fn advance(&mut self, seen: Self) {
        self.segment = self.segment.max(seen.segment);
        self.stalled_drains = seen.stalled_drains;
        for (segment, duration) in seen.durations {
            self.durations.entry(segment).or_insert(duration);
        }
    }
}
