//! The steps of an attempt. Each step has its own deadline.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

/// A step of an attempt. The variants are in the order in which steps run.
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
    /// All the work of a driver that does not divide its work into steps.
    Rollout,
    ControlPlane,
    Workers,
    Verification,
    /// The time after a success. No attempt is ever at this step; it labels the successes that failed later.
    AfterSuccess,
}

impl Step {
    /// The steps whose start and end the cluster records.
    pub const MEASURED: [Self; 2] = [Self::ControlPlane, Self::Workers];
    /// The steps of an upgrade of a whole cluster.
    pub const CLUSTER_STEPS: [Self; 5] =
        [Self::Preparation, Self::Request, Self::ControlPlane, Self::Workers, Self::Verification];
}

/// The step that an attempt is at, and the durations of its earlier steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepProgress {
    #[serde(rename = "segment")]
    pub step: Option<Step>,
    /// The duration of each step that has ended.
    pub durations: BTreeMap<Step, Duration>,
    /// The nodes whose drain makes no progress.
    pub stalled_drains: Vec<String>,
}

impl StepProgress {
    /// The step never moves back, so that a flapping cluster neither restarts a deadline nor is measured twice.
    pub fn advance(&mut self, observed: Self) {
        self.step = self.step.max(observed.step);
        self.stalled_drains = observed.stalled_drains;
        for (step, duration) in observed.durations {
            self.durations.entry(step).or_insert(duration);
        }
    }
}
