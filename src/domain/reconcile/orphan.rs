//! Decides whether an upgrade finishes an orphan, which is an unfinished attempt of another store.

use super::{
    DecisionContext,
    target_status::{TargetStatus, VersionPosition},
};
use crate::domain::{
    steering::Note,
    upgrade::{
        RollbackRequest, Upgrade, UpgradeEvent,
        orphan::{OrphanEvidenceKind, OrphanState},
    },
};

const ROLLBACK_REASON: &str = "another store began this rollback";

/// The evidence of an attempt that belongs to another store and has not ended.
pub(super) fn find(status: &TargetStatus, context: DecisionContext<'_>) -> Option<OrphanEvidenceKind> {
    let evidence = context.preflight.orphan_evidence.as_ref().filter(|evidence| evidence.store != *context.store)?;
    // A failed attempt has ended, but leaves its annotation in place so that its change can be undone.
    let has_failed = status.failure_annotation.as_ref().is_some_and(|annotation| annotation.version == status.set_to);
    if evidence.kind == OrphanEvidenceKind::Annotation && has_failed { None } else { Some(evidence.kind) }
}

/// Decides whether a waiting upgrade finishes the orphan on its target. Returns true if that decision has changed,
/// because the upgrade's gates then change too.
pub(super) fn update_state(upgrade: &mut Upgrade, status: &TargetStatus, context: DecisionContext<'_>) -> bool {
    let Some(before) = upgrade.orphan else { return false };
    let evidence = find(status, context);
    let is_leased = context.preflight.orphan_evidence.as_ref().is_some_and(|evidence| evidence.is_leased);
    // Continuing a half-upgraded cluster could start a second program or drain while the first is still running.
    let may_write = is_leased && !context.rollout.policy.capabilities.whole_cluster;

    if evidence == Some(OrphanEvidenceKind::RollbackAnnotation)
        && may_write
        && upgrade.rollback().is_none()
        && let Some(failed) = &status.failure_annotation
        && failed.version == upgrade.to
        && failed.from == status.set_to
    {
        let note = Note { by: "fleetup".into(), at: context.now, reason: Some(ROLLBACK_REASON.into()) };
        let rollback = RollbackRequest {
            note,
            from: upgrade.to.clone(),
            to: failed.from.clone(),
            ignores_schedule: true,
            cause: None,
        };
        upgrade.transition(UpgradeEvent::RollbackRequested(Box::new(rollback)), context.now);
        upgrade.from = Some(failed.from.clone());
        upgrade.orphan = Some(OrphanState::Finishing);
        return true;
    }

    let can_finish = match status.position {
        VersionPosition::OtherVersion => false,
        VersionPosition::Partway { .. } => may_write,
        VersionPosition::Moving { .. } => true,
        VersionPosition::OnVersion => evidence != Some(OrphanEvidenceKind::Lease) || status.held.is_some(),
    };
    let after = if evidence.is_some() && can_finish { OrphanState::Finishing } else { OrphanState::Found };
    upgrade.orphan = Some(after);
    after != before
}

/// Whether this rollback was to finish an orphan, whose own store was alive after all and has ended it.
pub(super) fn has_other_store_ended(
    rollback: &RollbackRequest,
    status: &TargetStatus,
    context: DecisionContext<'_>,
) -> bool {
    rollback.note.by == "fleetup"
        && rollback.note.reason.as_deref() == Some(ROLLBACK_REASON)
        && context.preflight.orphan_evidence.is_none()
        && status.set_to == rollback.to
}
