//! Which Kubernetes Events an attempt has earned so far.

use crate::{
    domain::upgrade::attempt::{Attempt, Kind, Opening, Outcome, Stage},
    k8s::events::Milestone,
};

pub fn reached(attempt: &Attempt) -> Vec<(Milestone, String)> {
    let Attempt { from, to, stage, fault, .. } = attempt;
    let fault = fault.as_ref().map(ToString::to_string).unwrap_or_default();
    let moving = attempt.opening == Opening::Landed;
    let back_to = if attempt.kind == Kind::Upgrade { from } else { to };
    let failed = (Milestone::UpgradeFailed, format!("The upgrade from {from} to {to} failed. {fault}"));
    let rolling_back = (Milestone::RollbackStarted, format!("Rolling back to {back_to}"));
    match (stage, attempt.kind) {
        (Stage::Forward, Kind::Upgrade) if moving => {
            vec![(Milestone::UpgradeStarted, format!("Upgrading from {from} to {to}"))]
        }
        (Stage::Forward, _) if moving => vec![rolling_back],
        (Stage::Back, _) => vec![failed, rolling_back],
        (Stage::Tidying(outcome), _) => vec![match outcome {
            Outcome::Succeeded => (Milestone::UpgradeSucceeded, format!("Upgraded from {from} to {to}")),
            Outcome::Failed => failed,
            Outcome::RolledBack => (Milestone::RolledBack, format!("Rolled back to {back_to}")),
            Outcome::RollbackFailed => {
                (Milestone::RollbackFailed, format!("The rollback to {back_to} failed. {fault}"))
            }
        }],
        _ => Vec::new(),
    }
}
