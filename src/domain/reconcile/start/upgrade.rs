//! The conditions under which a waiting upgrade starts.

use super::{hook_backoff, hooks_for, is_paused, keep_waiting, known_half_way_failure, new_attempt, start_attempt};
use crate::domain::{
    hooks::{HookMoment, HookOccasion},
    reconcile::{
        DecisionContext, NextAction,
        decide::is_healthy_on_version,
        target_status::{FailureAnnotation, TargetStatus, VersionPosition},
    },
    spec::rollout::{Capabilities, RolloutSpec},
    types::{
        names::AttemptId,
        version::Stream,
        wait::{Reason, Wait},
    },
    upgrade::{Omission, Upgrade, UpgradeEvent, attempt::AttemptKind, orphan::OrphanState},
};

/// Ends an upgrade that needs no attempt, keeps it waiting, or starts its attempt.
pub(super) fn decide_upgrade(
    upgrade: &mut Upgrade,
    has_new_hop: bool,
    status: &TargetStatus,
    context: DecisionContext<'_>,
    new_id: impl FnOnce() -> AttemptId,
) -> NextAction {
    let DecisionContext { rollout, preflight, timing, admission, now, .. } = context;
    let kind = attempt_kind(upgrade, status, rollout);
    let retry = upgrade.retry();
    let is_finishing = upgrade.orphan == Some(OrphanState::Finishing);
    upgrade.from = Some(status.from.clone());
    if let Some(event) = end_without_attempt(upgrade, status, kind, context) {
        upgrade.transition(event, now);
        return NextAction::None;
    }

    let is_in_place = is_healthy_on_version(status, preflight) && needs_no_cleanup(upgrade, status);
    // A target that a failed attempt has left on the version proves nothing, however healthy it looks in a later run.
    let is_unverified = retry.is_none() && !is_finishing && has_failed_on_version(upgrade, status);
    if is_in_place && retry.is_none() && !is_finishing && !is_unverified {
        upgrade.transition(UpgradeEvent::FoundOnVersion, now);
        return NextAction::None;
    }
    // A target that needs no attempt must not be queued for a slot while its check runs.
    if let Some(wait) = &preflight.awaited_check
        && status.is_on_version()
        && preflight.unhealthy.is_empty()
    {
        return keep_waiting(upgrade, vec![Wait::new(Reason::InProgress, &wait.message)], context);
    }
    // After a retry, a target on the version succeeds only once it has stayed healthy for `stableFor` again.
    let only_verifies = is_in_place && (is_unverified || retry.is_some_and(|retry| !retry.rerun));
    let (moves_by_itself, since) = match status.position {
        VersionPosition::Moving { since } => (true, since),
        VersionPosition::Partway { since } => (false, since),
        VersionPosition::OnVersion => (is_finishing, None),
        VersionPosition::OtherVersion => (false, None),
    };
    let adopted = (only_verifies || (moves_by_itself && retry.is_none())) && !is_paused(context);
    let is_lower_fix = kind == AttemptKind::Upgrade && is_lower_fix(upgrade, status, rollout.policy.capabilities);
    let is_fix = is_lower_fix || (kind == AttemptKind::Upgrade && is_later_fix(upgrade, status, context));
    let repair = kind == AttemptKind::Revert || is_fix || retry.is_some_and(|retry| retry.repair);

    // An adopted attempt starts no version change, so it waits for no gate and for fewer blockers.
    let mut blockers: Vec<_> = preflight.blockers.iter().chain(&preflight.locked).cloned().collect();
    if !adopted {
        if rollout.policy.capabilities.whole_cluster {
            blockers.extend(skipped_minor(upgrade, status));
        }
        blockers.extend(status.blockers.iter().cloned());
        if kind == AttemptKind::Upgrade && !rollout.allow_downgrade && !is_lower_fix {
            blockers.extend(partial_downgrade(upgrade, status));
        }
        if !repair {
            blockers.extend(health_blockers(upgrade, status, context));
        }
        if has_new_hop {
            blockers
                .push(Wait::new(Reason::InProgress, format!("the upgrade's next hop is {}", upgrade.hop_version())));
        }
    }
    let occasion = hook_occasion(upgrade, kind, adopted && !only_verifies, status, context);
    let hooks = hooks_for(occasion, context);
    if matches!(occasion, HookOccasion::Upgrade | HookOccasion::AdoptedUpgrade) {
        blockers.extend(preflight.hook_blocker.clone());
    }
    blockers.extend(hook_backoff(upgrade, occasion, context));
    if upgrade.to != rollout.version {
        blockers.push(Wait::new(
            Reason::InProgress,
            format!("the fleet file now asks for {} in this cluster", rollout.version),
        ));
    }
    // The upgrade is due if it lacks nothing but a slot.
    let is_due = timing.blocker().is_none() && admission.gates.iter().all(|gate| gate.reason.is_queued());
    let may_start = is_due && admission.gates.is_empty();
    // Another cluster's commit could move this target, so the target must not look ready before its checks have run.
    let is_unchecked_reader = preflight.lacks_check_result && admission.shares_value;
    if blockers.is_empty() && (may_start || is_unchecked_reader) && !adopted && !repair {
        blockers.extend(preflight.awaited_check.clone());
    }
    // `before` hooks may disturb the cluster, so they wait for the gates even if the target is only verified.
    let needs_gates = !adopted || (only_verifies && is_unverified) || hooks.next(HookMoment::Before).is_some();
    if !blockers.is_empty() || (needs_gates && !may_start) {
        return keep_waiting(upgrade, blockers, context);
    }

    let mut attempt = new_attempt(new_id(), kind, &status.from, upgrade.hop_version(), status, context);
    attempt.hooks = hooks;
    attempt.repair = repair;
    attempt.adopted = adopted;
    attempt.rerun = retry.is_some_and(|retry| retry.rerun);
    if let Some(since) = since
        && retry.is_none()
    {
        attempt.started_at = since.min(now);
    }
    // If the target is on the version already, only the recorded change knows the version to roll back to.
    if (retry.is_some() || only_verifies)
        && status.is_on_version()
        && let Some(last) = &upgrade.last_change
        && last.to == attempt.to
    {
        attempt.kind = AttemptKind::Upgrade;
        attempt.from = last.from.clone();
        if only_verifies {
            attempt.saved_plan = last.saved_plan.clone();
        }
    }
    // There is no automatic rollback of a change that someone else started when fleetup would not have, of a control
    // plane that this attempt does not upgrade, or to the version that broke the target.
    let is_half_done =
        rollout.policy.capabilities.whole_cluster && matches!(status.position, VersionPosition::Partway { .. });
    attempt.policy.auto_rollback &= (is_due || only_verifies) && !is_half_done && !is_fix && attempt.from != attempt.to;
    start_attempt(upgrade, attempt, context)
}

fn has_failed_on_version(upgrade: &Upgrade, status: &TargetStatus) -> bool {
    let last_failure = upgrade.last_result.as_ref().filter(|last| !last.succeeded).map(|last| &last.to);
    let annotated = status.failure_annotation.as_ref().map(|annotation| &annotation.version);
    last_failure.into_iter().chain(annotated).any(|failed| failed.is_same(upgrade.hop_version().as_str()))
}

fn hook_occasion(
    upgrade: &Upgrade,
    kind: AttemptKind,
    is_under_way: bool,
    status: &TargetStatus,
    context: DecisionContext<'_>,
) -> HookOccasion {
    if kind == AttemptKind::Upgrade {
        return if is_under_way { HookOccasion::AdoptedUpgrade } else { HookOccasion::Upgrade };
    }
    let has_failed = upgrade.last_result.as_ref().is_some_and(|last| !last.succeeded);
    let is_broken = has_failed || status.unhealthy.is_some() || !context.preflight.unhealthy.is_empty();
    if is_broken || is_under_way { HookOccasion::UrgentRollback } else { HookOccasion::PlannedRollback }
}

/// The event that ends the upgrade with neither an attempt nor a success, if there is one.
fn end_without_attempt(
    upgrade: &Upgrade,
    status: &TargetStatus,
    kind: AttemptKind,
    context: DecisionContext<'_>,
) -> Option<UpgradeEvent> {
    let DecisionContext { rollout, store, .. } = context;
    let to = upgrade.hop_version();
    let failed_before = status.failure_annotation.as_ref().is_some_and(|annotation| {
        // Failures in earlier runs of this rollout are ignored here, because the run remembers the versions that have
        // halted the rollout.
        let is_known =
            annotation.store == *store && annotation.rollout == upgrade.id.rollout && annotation.run < upgrade.run;
        annotation.version == *to && !is_known && upgrade.retry().is_none()
    });
    if failed_before {
        let message = format!(
            "{to} has failed on {} before, as its annotation fleetup.io/failed records; run `fleetup retry` to try the version again",
            upgrade.id.target
        );
        return Some(UpgradeEvent::FoundFailedBefore(Wait::new(Reason::FailedBefore, message)));
    }
    if kind != AttemptKind::Upgrade {
        return None;
    }
    let has_started = upgrade.path.origin.is_some() || (status.is_on_version() && upgrade.path.remaining.is_empty());
    if let Some(from) = &rollout.from
        && !has_started
        && !from.is_prefix_of(&status.from)
    {
        let message = format!("the target runs {}, and the rollout is only for targets on {from}", status.from);
        return Some(UpgradeEvent::Omitted(Omission::NotFrom, vec![Wait::new(Reason::NotFrom, message)]));
    }
    let is_ahead = status.from.is_after(to) && status.versions.iter().all(|version| version.is_after(to));
    let is_broken = status.unhealthy.is_some()
        && status.failure_annotation.as_ref().is_some_and(|annotation| annotation.version == status.from);
    if is_ahead && !is_broken && !rollout.allow_downgrade && !is_lower_fix(upgrade, status, rollout.policy.capabilities)
    {
        let hint = if rollout.policy.capabilities.reversible { "; set allowDowngrade to go back" } else { "" };
        let message = format!("the target runs {}, which is later than {to}{hint}", status.from);
        return Some(UpgradeEvent::Omitted(Omission::OnLaterVersion, vec![Wait::new(Reason::AheadOfTarget, message)]));
    }
    None
}

/// An attempt is a revert if the fleet file asks for the version that the target ran before its last upgrade.
/// A version from a source never takes a target back.
fn attempt_kind(upgrade: &Upgrade, status: &TargetStatus, rollout: &RolloutSpec) -> AttemptKind {
    let recorded = upgrade.last_change.as_ref().is_some_and(|last| last.from == upgrade.to && last.to == status.from);
    let goes_back = (recorded || status.is_previous_version) && !upgrade.to.is_after(&status.from);
    let may_go_back = rollout.policy.capabilities.reversible && !rollout.is_followed;
    if may_go_back && goes_back { AttemptKind::Revert } else { AttemptKind::Upgrade }
}

/// Whether the target has no temporary change left. A change that holds nodes back at a hop is meant to stay.
fn needs_no_cleanup(upgrade: &Upgrade, status: &TargetStatus) -> bool {
    status.held.as_ref().is_none_or(|held| !upgrade.path.remaining.is_empty() && !held.releasable)
}

/// Whether the wanted version is a fix below a version that has failed on the target, or whose attempt was cut short.
/// Going down to such a fix is a repair, and needs no `allowDowngrade`.
fn is_lower_fix(upgrade: &Upgrade, status: &TargetStatus, capabilities: Capabilities) -> bool {
    // Someone has already set the target to the fix, and only pods of the failed version are on a later version.
    if let Some(annotation) = &status.failure_annotation
        && capabilities.reversible
        && status.set_to == *upgrade.hop_version()
    {
        let mut later = status.versions.iter().filter(|version| version.is_after(upgrade.hop_version())).peekable();
        return later.peek().is_some()
            && later.all(|version| *version == annotation.version)
            && !annotation.from.is_after(upgrade.hop_version());
    }
    let annotation = status.failure_annotation.as_ref().filter(|annotation| annotation.version == status.set_to);
    let has_failed = upgrade.last_result.as_ref().is_some_and(|last| !last.succeeded && last.to == status.set_to);
    let is_own_change = upgrade.last_change.as_ref().is_some_and(|last| last.to == status.set_to);
    // The fix must not be below the version that the target came from.
    let came_from = annotation.map(|annotation| &annotation.from);
    let came_from = came_from.or(upgrade.last_change.as_ref().map(|last| &last.from));
    capabilities.reversible
        && status.set_to.is_after(upgrade.hop_version())
        && (annotation.is_some() || (has_failed && is_own_change))
        && came_from.is_some_and(|from| !from.is_after(upgrade.hop_version()))
}

/// Whether the wanted version is later than a bad version that has left the target unhealthy. Such a target would
/// otherwise wait for ever to be healthy enough for its fix.
fn is_later_fix(upgrade: &Upgrade, status: &TargetStatus, context: DecisionContext<'_>) -> bool {
    let DecisionContext { rollout, preflight, admission, .. } = context;
    let is_broken = status.unhealthy.iter().chain(&preflight.unhealthy).any(|wait| !wait.reason.is_unknown());
    let has_failed = upgrade.last_result.as_ref().is_some_and(|last| !last.succeeded && last.to == status.set_to)
        || status.failure_annotation.as_ref().is_some_and(|annotation| annotation.version == status.set_to);
    let is_known_bad =
        admission.has_bad_version && upgrade.last_change.as_ref().is_some_and(|last| last.to == status.set_to);
    // An unhealthy cluster may take a patch, but never the next minor version.
    let is_small_enough =
        !rollout.policy.capabilities.whole_cluster || status.set_to.stream_to(upgrade.hop_version()) == Stream::Z;
    is_broken && (has_failed || is_known_bad) && upgrade.hop_version().is_after(&status.set_to) && is_small_enough
}

/// The problems of the target and its checks that block every start except a repair.
fn health_blockers(upgrade: &Upgrade, status: &TargetStatus, context: DecisionContext<'_>) -> Vec<Wait> {
    let mut waits = Vec::new();
    // A half-upgraded target is rarely healthy. The attempt that finishes an orphan judges health itself, as the orphan
    // would have.
    if upgrade.orphan != Some(OrphanState::Finishing) {
        waits.extend(status.unhealthy.as_ref().map(|wait| with_recovery_hint(wait, status, context)));
        waits.extend(failed_elsewhere(upgrade, status));
    }
    waits.extend(context.preflight.unhealthy.iter().cloned());
    if upgrade.rollback_failed && !is_healthy_on_version(status, context.preflight) {
        let message = "a rollback of this target failed; see `fleetup history`, then `fleetup retry --allow-unhealthy`";
        waits.push(Wait::new(Reason::RollbackFailed, message));
    }
    waits
}

/// Marks a target that has broken half-way to the version, in an upgrade by a person or by another store. That counts
/// against the version, although this run has no failure of its own.
fn failed_elsewhere(upgrade: &Upgrade, status: &TargetStatus) -> Option<Wait> {
    let problem = status.unhealthy.as_ref()?;
    let is_half_way = matches!(status.position, VersionPosition::Partway { .. });
    if !is_half_way || upgrade.has_changed_version() || upgrade.retry().is_some() {
        return None;
    }
    if problem.reason != Reason::Unhealthy {
        return known_half_way_failure(upgrade);
    }
    let message = format!(
        "an earlier upgrade to {} has stopped half-way; repair the target, or run `fleetup retry --allow-unhealthy` or `fleetup skip`",
        upgrade.hop_version()
    );
    Some(Wait::new(Reason::ClusterFailing, message))
}

/// Adds what to do to the wait of a target that a version has broken, because such a target does not recover by itself.
fn with_recovery_hint(wait: &Wait, status: &TargetStatus, context: DecisionContext<'_>) -> Wait {
    let Some(annotation) = &status.failure_annotation else { return wait.clone() };
    if !context.rollout.policy.capabilities.reversible || annotation.version != status.set_to {
        return wait.clone();
    }
    let cause = &wait.message;
    let FailureAnnotation { version: failed, from, .. } = annotation;
    Wait::new(
        wait.reason,
        format!("{cause}; {failed} failed here, so go back to {from} first, or use `fleetup retry --allow-unhealthy`"),
    )
}

/// Blocks an upgrade whose path skips a minor version. The whole path is checked, so that no cluster starts on a path
/// that it cannot finish.
fn skipped_minor(upgrade: &Upgrade, status: &TargetStatus) -> Option<Wait> {
    let path: Vec<_> = [&status.from].into_iter().chain(&upgrade.path.remaining).chain([&upgrade.to]).collect();
    let (from, to) = path.iter().zip(&path[1..]).find(|(from, to)| from.skips_minor_to(to))?;
    let message = format!("{from} to {to} skips a minor version; add a hop to `via` for each minor version in between");
    Some(Wait::new(Reason::Invalid, message))
}

/// Blocks a target of which only some instances are on a later version. Such a target can be neither skipped nor
/// upgraded.
fn partial_downgrade(upgrade: &Upgrade, status: &TargetStatus) -> Option<Wait> {
    let Upgrade { id, to, .. } = upgrade;
    let later = status.versions.iter().chain([&status.from]).find(|version| version.is_after(to))?;
    let message =
        format!("{} runs or is set to {later}, which is later than {to}; set allowDowngrade to go back", id.target);
    Some(Wait::new(Reason::Invalid, message))
}
