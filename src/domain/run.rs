//! A run: one version of a rollout, across the fleet.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    names::{RolloutName, RunNumber, WaveName},
    version::Version,
    wait::Wait,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
pub enum RunPhase {
    Progressing,
    Paused,
    Halted,
    Superseded,
    Completed,
    Incomplete,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub rollout: RolloutName,
    pub number: RunNumber,
    pub version: Version,
    pub driver: String,
    pub created_at: Timestamp,
    /// Whether the fleet file has this rollout.
    pub listed: bool,
    /// As the file last had it. Taking a paused rollout out of the file does not resume it.
    pub paused: bool,
    pub phase: RunPhase,
    pub wait: Option<Wait>,
    pub waves: Vec<WaveState>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaveState {
    pub name: WaveName,
    pub phase: RunPhase,
}
