//! Why something waits or failed: the one value behind the CLI, the API, logs and metrics.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{names::RunNumber, version::Version};
use crate::util::redact::scrub;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
pub enum Reason {
    // Not this upgrade's turn.
    NotBefore,
    OutsideWindow,
    NoWindow,
    Frozen,
    WaitingForWave,
    WaitingForApproval,
    WaitingForRollout,
    WaitingForRecovery,
    UpgradedUnhealthy,
    NoWave,
    Paused,
    GuardRemoved,
    Conflict,
    Halted,
    WaitingForSlot,
    ClusterBusy,
    FleetFileStale,
    FleetFileBehind,
    Stopping,
    CheckRunning,
    // What a wave or a run waits for.
    NoCanary,
    Soaking,
    Deferred,
    // The cluster or the target is not fit.
    Unreachable,
    IdentityChanged,
    Unhealthy,
    CheckUnknown,
    NotInstalled,
    Invalid,
    Forbidden,
    DisruptionBudget,
    Locked,
    RollbackFailed,
    // Under way.
    InProgress,
    Stabilizing,
    StaleStatus,
    ClusterFailing,
    PoolPaused,
    // How it ended.
    PodFaulty,
    OperatorFailed,
    CommandFailed,
    OutcomeUnknown,
    ProgressDeadlineExceeded,
    Refused,
    Reverted,
    FailedBefore,
    WindowBreached,
    AheadOfTarget,
    NotFrom,
    NoMatch,
    SoakFailed,
    Skipped,
    Recalled,
    Aborted,
    Superseded,
    Removed,
}

impl Reason {
    /// Preflight found a mistake that time will not clear.
    pub fn is_misconfiguration(self) -> bool {
        use Reason::*;
        let is_misdirected = matches!(self, Conflict | IdentityChanged);
        is_misdirected || matches!(self, Invalid | Forbidden | DisruptionBudget | RollbackFailed | NoWindow | NoWave)
    }

    pub fn is_pause(self) -> bool {
        matches!(self, Self::Paused | Self::GuardRemoved)
    }

    /// Preflight did not pass.
    pub fn fails_validation(self) -> bool {
        self.is_misconfiguration() || matches!(self, Self::Unhealthy | Self::FailedBefore)
    }

    /// It waits only for another upgrade to end.
    pub fn is_queued(self) -> bool {
        matches!(self, Self::WaitingForSlot | Self::ClusterBusy)
    }

    /// It comes from the clock, and the clock will end it.
    pub fn is_schedule(self) -> bool {
        matches!(self, Self::NotBefore | Self::OutsideWindow | Self::Frozen)
    }

    /// It comes from how the run stands.
    pub fn is_run_hold(self) -> bool {
        use Reason::*;
        let waits = matches!(self, WaitingForWave | WaitingForApproval | WaitingForRollout | WaitingForRecovery);
        waits || self.is_pause() || matches!(self, Conflict | Halted | UpgradedUnhealthy | Aborted | NoWave | NoCanary)
    }

    /// It comes from Admission or the Scheduler, and says nothing against the target.
    pub fn is_gate(self) -> bool {
        let is_ours = matches!(
            self,
            Self::NoWindow | Self::FleetFileStale | Self::FleetFileBehind | Self::Stopping | Self::Soaking
        );
        self.is_queued() || self.is_schedule() || self.is_run_hold() || is_ours || self == Self::CheckRunning
    }

    /// Something could not be read, which is neither good nor bad.
    pub fn is_unknown(self) -> bool {
        matches!(self, Self::Unreachable | Self::CheckUnknown | Self::NotInstalled | Self::StaleStatus)
    }

    /// The cluster may get well by itself, or not: `deferAfter` applies.
    pub fn is_deferrable(self) -> bool {
        self.is_unknown() || self == Self::Unhealthy
    }

    /// Nothing tells the daemon when this wait is over, so it has to keep looking.
    pub fn needs_polling(self) -> bool {
        !self.is_gate() || self == Self::FleetFileStale
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub reason: Reason,
    /// Names the object and what to try. It holds no clock, or every look would be a change to store.
    pub message: String,
}

/// Messages quote clusters, and go into rows, logs and terminals.
const MAX_MESSAGE: usize = 900;

impl Wait {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: one_line(message.as_ref()) }
    }

    pub fn not_in_fleet_file() -> Self {
        Self::new(Reason::FleetFileStale, "the fleet file in force does not ask for this upgrade")
    }

    pub fn removed() -> Self {
        Self::new(Reason::Removed, "the fleet file no longer asks for it")
    }

    pub fn superseded(run: RunNumber, to: &Version) -> Self {
        Self::new(Reason::Superseded, format!("run {run} asks for {to} instead"))
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason, self.message)
    }
}

/// Bounds outside text, and takes out credentials and what a terminal would obey.
pub fn one_line(text: &str) -> String {
    let text = scrub(text);
    let kept = &text[..text.floor_char_boundary(MAX_MESSAGE)];
    let mut line = kept.trim().replace(char::is_control, " ");
    if kept.len() < text.len() {
        line.push('…');
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_a_cluster_cannot_steer_a_terminal() {
        assert_eq!(one_line("a\u{1b}[2Jb\nc"), "a [2Jb c");
        assert!(one_line(&"é".repeat(5000)).len() < 1000);
    }
}
