//! Why an upgrade, a wave or a run waits or has failed. The CLI, the API, logs and metrics all show this value.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{names::RunNumber, version::Version};
use crate::util::redact::scrub;

/// The machine-readable part of a wait or a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
pub enum Reason {
    // The upgrade is not allowed to start yet.
    NotBefore,
    OutsideWindow,
    NoWindow,
    Frozen,
    WaitingForWave,
    WaitingForApproval,
    WaitingForRollout,
    WaitingForRecovery,
    WaitingForImage,
    WaitingForVersion,
    UpgradedUnhealthy,
    NoWave,
    Paused,
    GuardRemoved,
    Conflict,
    Halted,
    Blocked,
    WaitingForSlot,
    ClusterBusy,
    FleetFileStale,
    FleetFileBehind,
    Stopping,
    CheckRunning,
    // A wave or a run waits.
    NoCanary,
    Soaking,
    Deferred,
    // The cluster or the target is not ready for an upgrade.
    Unreachable,
    IdentityChanged,
    Unhealthy,
    CheckUnknown,
    DigestUnknown,
    NotInstalled,
    Invalid,
    Forbidden,
    DisruptionBudget,
    Locked,
    RollbackFailed,
    HookBackOff,
    // The upgrade is in flight.
    InProgress,
    WaitingForReview,
    Stabilizing,
    StaleStatus,
    ClusterFailing,
    PoolPaused,
    // The upgrade has ended.
    PodFaulty,
    OperatorFailed,
    CommandFailed,
    HookFailed,
    OutcomeUnknown,
    ProgressDeadlineExceeded,
    Refused,
    PullRequestClosed,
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
    /// Whether preflight has found a problem that waiting will not fix.
    pub fn is_misconfiguration(self) -> bool {
        use Reason::*;
        let is_misdirected = matches!(self, Conflict | IdentityChanged);
        is_misdirected || matches!(self, Invalid | Forbidden | DisruptionBudget | RollbackFailed | NoWindow | NoWave)
    }

    /// Whether the wait also holds attempts in flight, until a person lifts it.
    pub fn is_pause(self) -> bool {
        matches!(self, Self::Paused | Self::GuardRemoved | Self::Blocked)
    }

    /// Whether this reason means that preflight did not pass.
    pub fn fails_validation(self) -> bool {
        self.is_misconfiguration() || matches!(self, Self::Unhealthy | Self::FailedBefore)
    }

    /// Whether the upgrade waits only for another upgrade to end.
    pub fn is_queued(self) -> bool {
        matches!(self, Self::WaitingForSlot | Self::ClusterBusy)
    }

    /// Whether the wait comes from the schedule, and so ends at a known time.
    pub fn is_schedule(self) -> bool {
        matches!(self, Self::NotBefore | Self::OutsideWindow | Self::Frozen)
    }

    /// Whether the wait comes from the state of the run.
    pub fn blocks_whole_run(self) -> bool {
        use Reason::*;
        let waits = matches!(self, WaitingForWave | WaitingForApproval | WaitingForRollout | WaitingForRecovery);
        let is_stopped = matches!(self, Conflict | Halted | UpgradedUnhealthy | Aborted | NoWave | NoCanary);
        waits || is_stopped || self.is_pause() || matches!(self, WaitingForImage | WaitingForVersion)
    }

    /// Whether the wait comes from Admission or the Scheduler, and so does not indicate a problem with the target.
    pub fn is_gate(self) -> bool {
        let is_other_gate = matches!(
            self,
            Self::NoWindow | Self::FleetFileStale | Self::FleetFileBehind | Self::Stopping | Self::Soaking
        );
        self.is_queued() || self.is_schedule() || self.blocks_whole_run() || is_other_gate || self == Self::CheckRunning
    }

    /// Whether something could not be read. That counts neither as healthy nor as unhealthy.
    pub fn is_unknown(self) -> bool {
        use Reason::*;
        matches!(self, Unreachable | CheckUnknown | DigestUnknown | NotInstalled | StaleStatus)
    }

    /// Whether `deferAfter` applies, because the cluster may or may not recover by itself.
    pub fn is_deferrable(self) -> bool {
        self.is_unknown() || self == Self::Unhealthy
    }

    /// Whether the daemon has to keep probing, because no event tells it when this wait ends.
    pub fn needs_polling(self) -> bool {
        !self.is_gate() || self == Self::FleetFileStale
    }
}

/// Why something waits or has failed: a reason for programs, and a message for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub reason: Reason,
    /// Names the object and what to try. The message must not contain a running clock, or every probe would cause a
    /// write to the store.
    pub message: String,
}

/// Messages quote text from clusters and go into rows, logs and terminals, so their length is limited.
const MAX_MESSAGE_BYTES: usize = 900;

impl Wait {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: one_line(message.as_ref()) }
    }

    pub fn not_in_fleet_file() -> Self {
        Self::new(Reason::FleetFileStale, "the fleet file in force does not ask for this upgrade")
    }

    pub fn cluster_busy() -> Self {
        Self::new(Reason::ClusterBusy, "another target is moving in this cluster")
    }

    pub fn removed() -> Self {
        Self::new(Reason::Removed, "the fleet file no longer asks for this upgrade")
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

/// Makes outside text safe to show: limits its length, and removes credentials and control characters.
pub fn one_line(text: &str) -> String {
    let text = scrub(text);
    let kept = &text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)];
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
    fn one_line_removes_control_characters_and_limits_the_length() {
        assert_eq!(one_line("a\u{1b}[2Jb\nc"), "a [2Jb c");
        assert!(one_line(&"é".repeat(5000)).len() < 1000);
    }
}
