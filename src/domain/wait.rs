//! Why something waits or failed: the one value behind the CLI, the API, logs and metrics.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
pub enum Reason {
    // Not this upgrade's turn.
    NotBefore,
    Paused,
    Halted,
    WaitingForSlot,
    ClusterBusy,
    FleetFileStale,
    Stopping,
    NoCanary,
    // The cluster or the target is not fit.
    Unreachable,
    Unhealthy,
    Invalid,
    Forbidden,
    DisruptionBudget,
    Locked,
    RollbackFailed,
    // Under way.
    InProgress,
    Stabilizing,
    StaleStatus,
    // How it ended.
    PodFaulty,
    ProgressDeadlineExceeded,
    Refused,
    Reverted,
    FailedBefore,
    WindowBreached,
    AheadOfTarget,
    Superseded,
    Removed,
}

impl Reason {
    /// Preflight found a mistake that time will not clear.
    pub fn is_mistake(self) -> bool {
        matches!(self, Self::Invalid | Self::Forbidden | Self::DisruptionBudget | Self::RollbackFailed)
    }

    /// Preflight did not pass.
    pub fn fails_validation(self) -> bool {
        self.is_mistake() || matches!(self, Self::Unhealthy | Self::FailedBefore)
    }

    /// It waits only for another upgrade to end.
    pub fn is_queue(self) -> bool {
        matches!(self, Self::WaitingForSlot | Self::ClusterBusy)
    }

    /// Nothing tells the daemon when this wait is over, so it has to keep looking.
    pub fn ends_unannounced(self) -> bool {
        self.fails_validation()
            || matches!(self, Self::Unreachable | Self::Locked | Self::FleetFileStale | Self::InProgress)
    }

    /// Only a person can end a wait before the start for this reason.
    pub fn needs_person(self) -> bool {
        self.is_mistake() || matches!(self, Self::Paused | Self::Halted | Self::Stopping | Self::NoCanary)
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
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason, self.message)
    }
}

/// Bounds outside text, and takes out what a terminal would obey.
pub fn one_line(text: &str) -> String {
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
