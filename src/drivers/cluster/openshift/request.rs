//! What the cluster-version operator has made of a request that it has not accepted yet.
//!
//! A withdrawal does not stop an operator that is at work. It applies the release, and then the old one over it.

use std::time::Duration;

use super::observation::View;
use crate::k8s::resources::custom::Condition;

/// The stopwatch of a request with no answer.
pub const UNANSWERED: &str = "the request has no answer";
/// The operator writes no status while it pulls a release, and gives up after 4 minutes.
pub const LONGEST_PULL: Duration = Duration::from_mins(5);

pub enum Answer<'a> {
    /// It may be pulling the release.
    NoneYet,
    /// For longer than any pull takes, so the operator is down.
    Overdue,
    /// It is loading the release, or has begun to apply it.
    AtWork(&'a Condition),
    /// Up to 4.14, a refusal for lack of an etcd backup is what starts that backup.
    BackingUp(&'a Condition),
    Refused(&'a Condition),
}

fn only_awaits_backup(refusal: &Condition) -> bool {
    let mut causes = refusal.message.split("Precondition \"").skip(1).peekable();
    causes.peek().is_some()
        && causes.all(|cause| cause.starts_with("EtcdRecentBackup") && !cause.contains("UpgradeBackupFailed"))
}

impl View {
    /// `None` if the spec does not ask for this hop, or the operator has accepted it.
    pub fn answer(&self) -> Option<Answer<'_>> {
        let asked = self.request().filter(|_| self.is_requested() && !self.is_accepted())?;
        let conditions = &self.cluster.status.conditions;
        // A condition that names another release is left from an earlier one.
        let is_ours = |it: &&Condition| {
            it.message.contains(&format!("version=\"{}\"", self.to))
                || (!asked.image.is_empty() && it.message.contains(&asked.image))
        };
        Some(match (conditions.get("ReleaseAccepted").filter(is_ours), conditions.if_true("Invalid")) {
            (Some(it), _) if it.status == "False" && only_awaits_backup(it) => Answer::BackingUp(it),
            (Some(it), _) if it.status == "False" => Answer::Refused(it),
            (_, Some(invalid)) => Answer::Refused(invalid),
            (Some(it), None) => Answer::AtWork(it),
            (None, None) if self.unanswered_for < LONGEST_PULL => Answer::NoneYet,
            (None, None) => Answer::Overdue,
        })
    }

    pub fn refusal(&self) -> Option<&Condition> {
        if let Answer::Refused(refusal) = self.answer()? { Some(refusal) } else { None }
    }

    /// The operator tries a refused release again now and then, so even a careful withdrawal can come too late.
    pub fn turned_back(&self) -> Option<String> {
        let [now, before, ..] = &self.cluster.status.history[..] else { return None };
        let has_turned =
            !before.is_completed() && before.version == self.to.as_str() && now.version == self.current().as_str();
        (has_turned && !self.is_accepted()).then(|| {
            let (to, now) = (&self.to, &now.version);
            format!("its history shows that it began to apply {to}, and went back to {now}; check its operators, and upgrade it soon")
        })
    }
}
