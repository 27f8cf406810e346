//! The status of a BookkeeperCluster outside an attempt.

use kube::ResourceExt;

use super::{
    FAILURE_KEY,
    observation::{BookkeeperObservation, OperatorState},
};
use crate::domain::{
    reconcile::target_status::{TargetStatus, VersionPosition},
    types::{
        version::Version,
        wait::{Reason, Wait},
    },
};

impl BookkeeperObservation {
    pub fn target_status(&self, to: &Version) -> Result<TargetStatus, Wait> {
        let status = &self.cluster.status;
        if status.current_version.is_empty() {
            let message = format!("{}: its operator has not reported a version", self.title);
            return Err(Wait::new(Reason::StaleStatus, message));
        }
        let state = self.operator_state();
        let set_to = Version::from(self.cluster.spec.version.as_str());
        let current = Version::from(status.current_version.as_str());
        let is_rollback = matches!(state, OperatorState::UpgradeFailed(_) | OperatorState::RollingBack)
            && to.as_str() == self.rollback_version();
        let position = match state {
            _ if set_to != *to => VersionPosition::OtherVersion,
            OperatorState::Idle if current == *to => VersionPosition::OnVersion,
            OperatorState::Idle | OperatorState::Upgrading => {
                let since = if self.is_pending() { None } else { status.conditions.since("Upgrading") };
                VersionPosition::Moving { since }
            }
            _ => VersionPosition::Partway { since: None },
        };
        let not_ready = self.not_ready_reason().map(|reason| Wait::new(Reason::Unhealthy, reason));
        let blocker = match state {
            OperatorState::RollbackFailed(_) => {
                let message = format!("{} needs repair by hand", self.not_ready_reason().unwrap_or_default());
                Some(Wait::new(Reason::RollbackFailed, message))
            }
            _ if is_rollback => None,
            OperatorState::UpgradeFailed(_) => {
                let message = format!("{} has to go back to {} first", self.title, self.rollback_version());
                Some(Wait::new(Reason::Unhealthy, message))
            }
            OperatorState::Idle if current.is_after(to) => Some(Wait::new(Reason::Invalid, self.no_rollback_message())),
            // The operator would postpone an edit made now, and then start the upgrade outside any window.
            _ => not_ready.clone(),
        };
        let is_already_a_blocker = blocker == not_ready && position != VersionPosition::OnVersion;
        Ok(TargetStatus {
            uid: self.cluster.uid().unwrap_or_default(),
            from: if is_rollback { set_to.clone() } else { current.clone() },
            instances: Some(self.instances()),
            set_by: self.version_manager(),
            unhealthy: if is_already_a_blocker { None } else { not_ready },
            blockers: blocker.into_iter().collect(),
            failure_annotation: self.annotations.failed.get(FAILURE_KEY).cloned(),
            set_to,
            is_previous_version: is_rollback,
            ..TargetStatus::healthy(position, &current)
        })
    }
}
