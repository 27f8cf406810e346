//! The conditions under which a waiting rollback starts.

use super::{hook_backoff, hooks_for, is_paused, keep_waiting, new_attempt, start_attempt};
use crate::domain::{
    health::InstanceState,
    hooks::HookOccasion,
    reconcile::{DecisionContext, NextAction, orphan, target_status::TargetStatus},
    types::{
        names::AttemptId,
        wait::{Reason, Wait},
    },
    upgrade::{
        RollbackRequest, Upgrade, UpgradeEvent,
        attempt::{Attempt, AttemptKind},
        grounds::{StartGrounds, StartTiming},
        orphan::OrphanState,
    },
};

/// Ends a rollback whose target is back already, keeps it waiting, or starts its attempt.
pub(super) fn decide_rollback(
    upgrade: &mut Upgrade,
    rollback: RollbackRequest,
    status: &TargetStatus,
    context: DecisionContext<'_>,
    new_id: impl FnOnce() -> AttemptId,
) -> NextAction {
    let DecisionContext { preflight, timing, admission, now, .. } = context;
    // An orphan needs an attempt even if the target is on the version, to remove its annotation and count its result.
    let is_finishing = upgrade.orphan == Some(OrphanState::Finishing);
    if status.is_on_version() && status.unhealthy.is_none() && status.held.is_none() && !is_finishing {
        upgrade.transition(UpgradeEvent::FoundOnVersion, now);
        return NextAction::None;
    }
    // A second attempt would count the other store's rollback again.
    if orphan::has_other_store_ended(&rollback, status, context) {
        let message = format!(
            "{} has failed on {}, and another store has set it back to {}, but it is not healthy now",
            rollback.from, upgrade.id.target, rollback.to
        );
        upgrade.transition(UpgradeEvent::FoundFailedBefore(Wait::new(Reason::FailedBefore, message)), now);
        return NextAction::None;
    }
    if !rollback.ignores_schedule && is_failing(status, context) {
        upgrade.transition(
            UpgradeEvent::RollbackRequested(Box::new(RollbackRequest { ignores_schedule: true, ..rollback })),
            now,
        );
        return NextAction::None;
    }

    let is_adopted = status.is_moving() && !is_paused(context);
    let mut blockers: Vec<_> = preflight.blockers.iter().chain(&preflight.locked).cloned().collect();
    if !is_adopted {
        blockers.extend(status.blockers.iter().cloned());
        blockers.extend(unrelated_version(upgrade, &rollback, status));
    }
    let is_planned = !rollback.ignores_schedule && !is_adopted;
    let occasion = if is_planned { HookOccasion::PlannedRollback } else { HookOccasion::UrgentRollback };
    blockers.extend(hook_backoff(upgrade, occasion, context));
    let is_allowed = timing.blocker().is_none() && admission.gates.is_empty();
    if !blockers.is_empty() || !(is_adopted || is_allowed) {
        return keep_waiting(upgrade, blockers, context);
    }

    // An automatic rollback resumes the failed attempt, which has the plan to undo and whose result is counted already.
    if rollback.is_automatic()
        && !is_adopted
        && let Some(failed) = upgrade.attempt()
        && failed.kind == AttemptKind::Upgrade
        && failed.target_uid == status.uid
    {
        let mut attempt = failed.clone();
        attempt.begin_rollback();
        return start_attempt(upgrade, attempt, context);
    }
    // A rollback is how a broken target recovers, so the attempt is a repair and does not require health.
    let mut attempt = new_attempt(new_id(), AttemptKind::ManualRollback, &rollback.from, &rollback.to, status, context);
    // The approvals were for the upgrade.
    let mut grounds =
        StartGrounds { approvals: Vec::new(), request: Some(rollback.note.clone()), ..super::start_grounds(context) };
    if rollback.ignores_schedule {
        grounds.timing = StartTiming::Urgent;
    }
    attempt.grounds = Some(grounds.into());
    if !is_adopted && let Some(rollback_plan) = &status.rollback_plan {
        attempt.saved_plan = rollback_plan.clone().into();
    }
    start_attempt(
        upgrade,
        Attempt { repair: true, adopted: is_adopted, hooks: hooks_for(occasion, context), ..attempt },
        context,
    )
}

/// Whether a check fails or the driver finds the target broken. Pods that are only starting do not count.
fn is_failing(status: &TargetStatus, context: DecisionContext<'_>) -> bool {
    let is_broken = match &status.instances {
        Some(instances) => instances.iter().any(|instance| matches!(instance.state, InstanceState::Failing(_))),
        None => status.unhealthy.as_ref().is_some_and(|wait| !wait.reason.is_unknown()),
    };
    is_broken || context.preflight.unhealthy.iter().any(|wait| !wait.reason.is_unknown())
}

/// Blocks a rollback of a target that is set to neither of the rollback's two versions.
fn unrelated_version(upgrade: &Upgrade, rollback: &RollbackRequest, status: &TargetStatus) -> Option<Wait> {
    let set_to = &status.set_to;
    if *set_to == rollback.from || *set_to == rollback.to {
        return None;
    }
    let message = format!(
        "{} has been set to {set_to} since this run upgraded it, so there is nothing to roll back",
        upgrade.id.target
    );
    Some(Wait::new(Reason::Invalid, message))
}
