//! Which Kubernetes Events an attempt has earned so far.

use crate::{
    domain::upgrade::attempt::{Attempt, AttemptKind, AttemptOutcome, AttemptStage, OpeningWrite},
    k8s::events::Milestone,
};

pub fn milestones_reached(attempt: &Attempt) -> Vec<(Milestone, String)> {
    let Attempt { from, to, stage, fault, .. } = attempt;
    let fault = fault.as_ref().map(ToString::to_string).unwrap_or_default();
    let moving = attempt.opening_write == OpeningWrite::Landed;
    let back_to = if attempt.kind == AttemptKind::Upgrade { from } else { to };
    let failed = (Milestone::UpgradeFailed, format!("The upgrade from {from} to {to} failed. {fault}"));
    let rolling_back = (Milestone::RollbackStarted, format!("Rolling back to {back_to}"));
    match (stage, attempt.kind) {
        (AttemptStage::Forward, AttemptKind::Upgrade) if moving => {
            vec![(Milestone::UpgradeStarted, format!("Upgrading from {from} to {to}"))]
        }
        (AttemptStage::Forward, _) if moving => vec![rolling_back],
        (AttemptStage::Back, _) => vec![failed, rolling_back],
        (AttemptStage::Tidying(outcome), _) => vec![match outcome {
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
