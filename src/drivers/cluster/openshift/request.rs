//! The state of an upgrade request that the cluster-version operator has not accepted yet.
//!
//! Withdrawing a request does not stop an operator that is already processing it. The operator applies the new release,
//! and then applies the old release over it.

use std::time::Duration;

use super::observation::OpenShiftObservation;
use crate::k8s::resources::custom::ResourceCondition;

/// The name of the timer for a request that has no answer.
pub const UNANSWERED_TIMER: &str = "the request has no answer";
/// The operator writes no status while it pulls a release, and gives up after 4 minutes.
const MAX_PULL_DURATION: Duration = Duration::from_mins(5);

/// How the cluster-version operator has answered a request. A variant's condition holds the answer.
pub enum RequestState<'a> {
    /// There is no answer yet. The operator may be pulling the release.
    Unanswered,
    /// There has been no answer for longer than any pull takes, so the operator is down.
    Overdue,
    /// The operator is loading the release, or has begun to apply it.
    Loading(&'a ResourceCondition),
    /// The operator refuses only for lack of an etcd backup. Up to OpenShift 4.14, that refusal starts the backup.
    BackingUp(&'a ResourceCondition),
    Refused(&'a ResourceCondition),
}

fn is_only_waiting_for_backup(refusal: &ResourceCondition) -> bool {
    let mut causes = refusal.message.split("Precondition \"").skip(1).peekable();
    causes.peek().is_some()
        && causes.all(|cause| cause.starts_with("EtcdRecentBackup") && !cause.contains("UpgradeBackupFailed"))
}

impl OpenShiftObservation {
    /// `None` if the spec does not request this hop's release, or the operator has accepted the release.
    pub fn request_state(&self) -> Option<RequestState<'_>> {
        if !self.is_requested() || self.is_accepted() {
            return None;
        }
        let requested = self.pending_request()?;
        let conditions = &self.cluster.status.conditions;
        // A condition that names another release is left over from an earlier request.
        let answer = conditions.get("ReleaseAccepted").filter(|condition| {
            condition.message.contains(&format!("version=\"{}\"", self.to))
                || (!requested.image.is_empty() && condition.message.contains(&requested.image))
        });
        Some(match (answer, conditions.if_true("Invalid")) {
            (Some(answer), _) if answer.status == "False" && is_only_waiting_for_backup(answer) => {
                RequestState::BackingUp(answer)
            }
            (Some(answer), _) if answer.status == "False" => RequestState::Refused(answer),
            (_, Some(invalid)) => RequestState::Refused(invalid),
            (Some(answer), None) => RequestState::Loading(answer),
            (None, None) if self.unanswered_for < MAX_PULL_DURATION => RequestState::Unanswered,
            (None, None) => RequestState::Overdue,
        })
    }

    pub fn refusal(&self) -> Option<&ResourceCondition> {
        if let RequestState::Refused(refusal) = self.request_state()? { Some(refusal) } else { None }
    }

    /// A warning if the cluster began to apply `to` and then returned to its old release. The operator retries a
    /// refused release periodically, so even a careful withdrawal can come too late.
    pub fn reverted_upgrade_warning(&self) -> Option<String> {
        let [newest, previous, ..] = &self.cluster.status.history[..] else { return None };
        let was_reverted = !previous.is_completed()
            && previous.version == self.to.as_str()
            && newest.version == self.current_version().as_str();
        (was_reverted && !self.is_accepted()).then(|| {
            format!(
                "the cluster's history shows that it began to apply {}, and went back to {}; check its operators, and upgrade it soon",
                self.to, newest.version
            )
        })
    }
}
