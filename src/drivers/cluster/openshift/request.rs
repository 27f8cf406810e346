//! What the cluster-version operator has made of a request that it has not accepted yet.
//!
//! A withdrawal does not stop an operator that is at work. It applies the release, and then the old one over it.

use std::time::Duration;

use super::observation::OpenShiftObservation;
use crate::k8s::resources::custom::Condition;

/// The stopwatch of a request with no answer.
pub const UNANSWERED: &str = "the request has no answer";
/// The operator writes no status while it pulls a release, and gives up after 4 minutes.
pub const LONGEST_PULL: Duration = Duration::from_mins(5);

pub enum RequestState<'a> {
    /// It may be pulling the release.
    Unanswered,
    /// For longer than any pull takes, so the operator is down.
    Overdue,
    /// It is loading the release, or has begun to apply it.
    Loading(&'a Condition),
    /// Up to 4.14, a refusal for lack of an etcd backup is what starts that backup.
    BackingUp(&'a Condition),
    Refused(&'a Condition),
}

fn only_awaits_backup(refusal: &Condition) -> bool {
    let mut causes = refusal.message.split("Precondition \"").skip(1).peekable();
    causes.peek().is_some()
        && causes.all(|cause| cause.starts_with("EtcdRecentBackup") && !cause.contains("UpgradeBackupFailed"))
}

impl OpenShiftObservation {
    /// `None` if the spec does not ask for this hop, or the operator has accepted it.
    pub fn request_state(&self) -> Option<RequestState<'_>> {
        let asked = self.pending_request().filter(|_| self.is_requested() && !self.is_accepted())?;
        let conditions = &self.cluster.status.conditions;
        // A condition that names another release is left from an earlier one.
        let is_ours = |it: &&Condition| {
            it.message.contains(&format!("version=\"{}\"", self.to))
                || (!asked.image.is_empty() && it.message.contains(&asked.image))
        };
        Some(match (conditions.get("ReleaseAccepted").filter(is_ours), conditions.if_true("Invalid")) {
            (Some(it), _) if it.status == "False" && only_awaits_backup(it) => RequestState::BackingUp(it),
            (Some(it), _) if it.status == "False" => RequestState::Refused(it),
            (_, Some(invalid)) => RequestState::Refused(invalid),
            (Some(it), None) => RequestState::Loading(it),
            (None, None) if self.unanswered_for < LONGEST_PULL => RequestState::Unanswered,
            (None, None) => RequestState::Overdue,
        })
    }

    pub fn refusal(&self) -> Option<&Condition> {
        if let RequestState::Refused(refusal) = self.request_state()? { Some(refusal) } else { None }
    }

    /// The operator tries a refused release again now and then, so even a careful withdrawal can come too late.
    pub fn reverted_upgrade_warning(&self) -> Option<String> {
        let [now, before, ..] = &self.cluster.status.history[..] else { return None };
        let has_turned = !before.is_completed()
            && before.version == self.to.as_str()
            && now.version == self.current_version().as_str();
        (has_turned && !self.is_accepted()).then(|| {
            let (to, now) = (&self.to, &now.version);
            format!("its history shows that it began to apply {to}, and went back to {now}; check its operators, and upgrade it soon")
        })
    }
}
