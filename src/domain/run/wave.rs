//! The stored state of each wave of a run. `admission/waves.rs` changes that state.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Approval, ApproverRule};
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
    pub approvers: ApproverRule,
    pub approvals: Vec<Approval>,
    pub approved: bool,
    /// All upgrades of the wave have ended, and no target is on the version.
    pub lacks_canary: bool,
    /// By `approve --without-canary`, the wave may pass with no target on the version.
    pub approved_without_canary: bool,
    pub opened_at: Option<Timestamp>,
    /// A wave that has passed stays passed: a cluster that joins the wave later holds no other wave back.
    pub passed: bool,
    pub soak: Duration,
    /// From the start of the soak until the wave passes, all upgraded targets of the wave are on probation.
    pub has_begun_soak: bool,
    /// The checkpoint of the soak: the least time that any target of the wave has soaked.
    pub soaked: Duration,
    pub hops: WaveHops,
    /// The number of targets when the wave went over `maxFailures`. While the halt lasts, a percentage is of this
    /// number, so that targets which join the wave do not lift the halt.
    pub size_at_halt: Option<usize>,
}

/// A wave's progress through the hops of `via`. A wave takes all its hops before the next wave opens.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WaveHops {
    /// The hop that the wave is at, or on its way to.
    pub current: Option<Version>,
    /// The hops that the wave has soaked at. With overrides, also the versions that the wave has passed with.
    pub passed: Vec<Version>,
    /// The untried hops and versions that `approve --without-canary` has let the wave enter.
    pub approved_without_canary: Vec<Version>,
    /// A hop or an override's version that the wave waits for, and that no earlier wave has tried.
    pub untried: Option<Version>,
    /// When the wave last left a hop that fleetup had upgraded it to.
    pub left_at: Option<Timestamp>,
}

/// Which of a wave's upgraded targets can still be failed by their incidents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Probation {
    #[default]
    None,
    /// The targets that have not been healthy for an hour yet.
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
            approvers: ApproverRule::default(),
            approvals: Vec::new(),
            approved: false,
            lacks_canary: false,
            approved_without_canary: false,
            opened_at: None,
            passed: false,
            soak: Duration::ZERO,
            has_begun_soak: false,
            soaked: Duration::ZERO,
            hops: WaveHops::default(),
            size_at_halt: None,
        }
    }

    pub fn set_phase(&mut self, phase: WavePhase, wait: Option<Wait>) {
        self.phase = phase;
        self.wait = wait;
    }

    /// The index in `via` of the hop that the wave is at or on its way to. `via.len()` stands for the final version.
    pub fn hop_index(&self, via: &[Version]) -> usize {
        via.iter().position(|hop| self.hops.current.as_ref() == Some(hop)).unwrap_or(via.len())
    }

    pub fn has_passed_hop(&self, hop: &Version) -> bool {
        self.passed || self.hops.passed.contains(hop)
    }

    pub fn soak_remaining(&self) -> Duration {
        if self.passed { Duration::ZERO } else { self.soak.saturating_sub(self.soaked) }
    }

    /// A wave that has not opened has upgraded nothing, so this run is not the cause of its targets' incidents.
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
