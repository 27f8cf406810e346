//! The events of the history.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Change;
use crate::domain::{
    run::Run,
    types::{
        names::{ClusterName, RolloutName, RunNumber, TargetName, UpgradeId},
        version::Version,
        wait::Wait,
    },
    upgrade::Upgrade,
};

/// One line of the history: something that has happened to the fleet, a run, a cluster or an upgrade.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub at: Timestamp,
    pub rollout: Option<RolloutName>,
    pub run: Option<RunNumber>,
    pub cluster: Option<ClusterName>,
    pub target: Option<TargetName>,
    /// The phase entered, a steering command, `Edit`, `Discovery`, `Identity`, `Incident`, `IncidentEnded`, `Write`,
    /// `Hook`, `Output`, `State`, `Warning`, `Wave`, `Exempt`, `Pinned`, `Chosen`, `Source`,
    /// `Reachable`, `Unreachable` or `Health`.
    pub kind: String,
    pub reason: String,
    pub message: String,
    /// The person or token that gave the command, for the event of a steering command.
    pub by: Option<String>,
    /// The commit of the fleet file: for an edit, and for the first event of a run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
}

impl Event {
    /// An event about no particular object, with the reason and the message of `wait`.
    pub fn new(at: Timestamp, kind: impl ToString, wait: Option<&Wait>) -> Self {
        Self {
            at,
            rollout: None,
            run: None,
            cluster: None,
            target: None,
            by: None,
            commit: None,
            kind: kind.to_string(),
            reason: wait.map(|wait| wait.reason.to_string()).unwrap_or_default(),
            message: wait.map(|wait| wait.message.clone()).unwrap_or_default(),
        }
    }

    /// Whether the event reports a failure, or something else that needs attention.
    pub fn is_problem(&self) -> bool {
        let kinds = [
            "Failed",
            "RollingBack",
            "RolledBack",
            "RollbackFailed",
            "Halted",
            "Incomplete",
            "Unreachable",
            "Warning",
            "Incident",
        ];
        kinds.contains(&self.kind.as_str())
            || ["Degraded", "GuardRemoved", "HookFailed", "IdentityChanged", "OutcomeUnknown", "SourceFailed"]
                .contains(&self.reason.as_str())
    }

    /// Names the version in an event that has no message.
    pub(super) fn with_default_message(self, version: &Version) -> Self {
        if self.message.is_empty() { Self { message: format!("version {version}"), ..self } } else { self }
    }

    pub fn for_run(self, run: &Run) -> Change {
        Change::Event(Self { rollout: Some(run.rollout.clone()), run: Some(run.number), ..self })
    }

    pub(super) fn for_upgrade(self, upgrade: &Upgrade) -> Change {
        let UpgradeId { rollout, cluster, target } = upgrade.id.clone();
        Change::Event(Self {
            rollout: Some(rollout),
            run: Some(upgrade.run),
            cluster: Some(cluster),
            target: Some(target),
            ..self
        })
    }
}
