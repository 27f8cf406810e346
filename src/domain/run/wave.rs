//! What a run records of each of its waves.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::types::{names::WaveName, version::Version, wait::Wait};

/// A wave's state as users see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
pub enum WavePhase {
    Pending,
    WaitingForApproval,
    Progressing,
    Soaking,
    Halted,
    Completed,
}

/// One wave of one run.
#[derive(Clone, Debug, PartialEq)]
pub struct WaveState {
    pub name: WaveName,
    pub phase: WavePhase,
    pub wait: Option<Wait>,
    pub needs_approval: bool,
    pub approved: bool,
    /// All its upgrades have ended, and none is on the version.
    pub lacks_canary: bool,
    /// A person has let it pass with no cluster proven on the version.
    pub waived: bool,
    pub opened_at: Option<Timestamp>,
    /// For good: a cluster that joins later holds no other wave back.
    pub passed: bool,
    pub soak: Duration,
    /// From then until it passes, all its upgraded targets are on probation.
    pub has_begun_soak: bool,
    /// The checkpoint: the least that any of its clusters has soaked.
    pub soaked: Duration,
    pub hops: WaveHops,
}

/// A wave's way through `via`. It goes all of it before the next wave opens.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WaveHops {
    /// The one that it is at, or on its way to.
    pub current: Option<Version>,
    /// Those that it has soaked at.
    pub passed: Vec<Version>,
    /// Those that a person has let it enter untried.
    pub waived: Vec<Version>,
    /// The one that it needs, and that no earlier wave has tried.
    pub untried: Option<Version>,
    /// When it last went on from a stop that fleetup had moved it to.
    pub left_at: Option<Timestamp>,
}

/// Which of a wave's upgraded targets can still be failed by their incidents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Probation {
    #[default]
    None,
    /// Those that have not been well for an hour yet.
    Recent,
    All,
}

impl WaveState {
    pub fn new(name: WaveName) -> Self {
        Self {
            name,
            phase: WavePhase::Pending,
            wait: None,
            needs_approval: false,
            approved: false,
            lacks_canary: false,
            waived: false,
            opened_at: None,
            passed: false,
            soak: Duration::ZERO,
            has_begun_soak: false,
            soaked: Duration::ZERO,
            hops: WaveHops::default(),
        }
    }

    pub fn soak_remaining(&self) -> Duration {
        if self.passed { Duration::ZERO } else { self.soak.saturating_sub(self.soaked) }
    }

    /// A wave that has not opened has moved nothing, so what its targets do is not this run's doing.
    pub fn probation(&self) -> Probation {
        if self.passed || self.opened_at.is_none() {
            Probation::None
        } else if self.has_begun_soak {
            Probation::All
        } else {
            Probation::Recent
        }
    }
}
