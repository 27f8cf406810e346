//! Publishes Kubernetes Events on the target as an attempt starts, fails, rolls back and ends.

use super::task::AttemptTask;
use crate::{
    domain::upgrade::attempt::{Attempt, AttemptKind, AttemptOutcome, AttemptStage, StartWrite},
    k8s::{
        client::Client,
        events::{Milestone, publish},
    },
};

impl AttemptTask<'_> {
    /// Publishes each Event that is due, and that this task has not published yet.
    pub async fn publish_events(&mut self, client: &Client) {
        let attempt = self.reporter.attempt.clone();
        for (milestone, note) in milestones_reached(&attempt) {
            if !self.published.contains(&milestone) {
                self.published.push(milestone);
                let target = self.spec.driver.driver().target().reference(&attempt.target_uid);
                let client = match self.spec.cluster_of_target() {
                    Some((_, endpoint)) => Box::pin(client.peer(endpoint)).await,
                    None => Ok(client.clone()),
                };
                match client {
                    Ok(client) => publish(&client, target, &attempt.id, milestone, &note).await,
                    Err(error) => tracing::warn!(%error, %milestone, "cannot create a Kubernetes Event"),
                }
            }
        }
    }
}

/// The Events that go with the attempt's current stage, each with its note.
fn milestones_reached(attempt: &Attempt) -> Vec<(Milestone, String)> {
    let Attempt { from, to, stage, fault, .. } = attempt;
    let fault = fault.as_ref().map(ToString::to_string).unwrap_or_default();
    let has_started = attempt.start_write == StartWrite::Applied;
    let back_to = if attempt.kind == AttemptKind::Upgrade { from } else { to };
    let failed = (Milestone::UpgradeFailed, format!("The upgrade from {from} to {to} failed. {fault}"));
    let rolling_back = (Milestone::RollbackStarted, format!("Rolling back to {back_to}"));
    match (stage, attempt.kind) {
        (AttemptStage::Forward, AttemptKind::Upgrade) if has_started => {
            vec![(Milestone::UpgradeStarted, format!("Upgrading from {from} to {to}"))]
        }
        (AttemptStage::Forward, _) if has_started => vec![rolling_back],
        (AttemptStage::RollingBack, _) => vec![failed, rolling_back],
        (AttemptStage::CleaningUp(outcome), _) => vec![match outcome {
            AttemptOutcome::Succeeded => (Milestone::UpgradeSucceeded, format!("Upgraded from {from} to {to}")),
            AttemptOutcome::Failed => failed,
            AttemptOutcome::RolledBack => (Milestone::RolledBack, format!("Rolled back to {back_to}")),
            AttemptOutcome::RollbackFailed => {
                (Milestone::RollbackFailed, format!("The rollback to {back_to} failed. {fault}"))
            }
        }],
        _ => Vec::new(),
    }
}
