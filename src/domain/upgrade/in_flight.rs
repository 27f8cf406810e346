//! The transitions of an upgrade in flight: the reports of the Upgrader, and the end of the attempt.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    LastResult, Upgrade, VersionChange,
    attempt::{
        Attempt, AttemptEnd, AttemptKind, AttemptOutcome, AttemptReport, AttemptStage, ProgramLaunch, StartWrite,
    },
    closing::{self, AttemptEnding},
    enter,
    grounds::StartTiming,
    state::{ActiveAttempt, AttemptOrigin, FailureKind, Omission, OnVersionCause, SlotState, UpgradeState},
};
use crate::domain::{
    health::TargetHealth,
    types::wait::{Reason, Wait},
};

/// Updates the attempt in flight. Only `Withdrawn`, `Ended` and `Closed` can lead to another state.
pub(super) fn apply_report(
    upgrade: &mut Upgrade,
    mut active: Box<ActiveAttempt>,
    report: AttemptReport,
    now: Timestamp,
) -> UpgradeState {
    let attempt = &mut active.attempt;
    if !attempt.accepts(&report) {
        return UpgradeState::InFlight(active);
    }
    let stage = attempt.stage;
    match report {
        AttemptReport::Waiting(wait) => active.wait = Some(wait),
        AttemptReport::StillMoving(wait) => {
            active.wait = Some(wait);
            if let AttemptOrigin::Failure { is_seen_moving, .. } = &mut active.origin {
                *is_seen_moving = true;
            }
        }
        AttemptReport::Progressed(progress) => attempt.progress = progress,
        AttemptReport::Checkpointed(checkpoint) => attempt.checkpoint = Some(checkpoint),
        AttemptReport::StepsProgressed(steps) => attempt.steps.advance(steps),
        AttemptReport::Preparing => attempt.prepared = true,
        AttemptReport::DriverState(state) => upgrade.driver_state = state,
        AttemptReport::Warning(warning) => upgrade.warnings.push(warning),
        AttemptReport::WriteIntended(write) => {
            attempt.last_write = Some(write);
            if attempt.start_write == StartWrite::Unsent {
                attempt.start_write = StartWrite::Sent;
            }
        }
        AttemptReport::EffectResult { key, value } => {
            attempt.results.insert(key, value);
        }
        AttemptReport::Merged(schedule) => {
            if let Some(grounds) = attempt.grounds.as_mut().filter(|grounds| grounds.timing != StartTiming::Urgent) {
                Arc::make_mut(grounds).record_schedule(&schedule);
            }
        }
        AttemptReport::WriteApplied => {
            attempt.start_write = StartWrite::Applied;
            upgrade.hook_withdrawal = None;
            if let AttemptOrigin::Upgrade(retry) = &mut active.origin {
                *retry = None;
            }
            // An attempt that only verifies a version must not overwrite the version to roll back to.
            if attempt.kind == AttemptKind::Upgrade && attempt.from != attempt.to {
                upgrade.remember_version(&attempt.from);
                upgrade.last_change = Some(VersionChange {
                    run: upgrade.run,
                    from: attempt.from.clone(),
                    to: attempt.to.clone(),
                    saved_plan: attempt.saved_plan.clone(),
                });
            }
        }
        AttemptReport::Launched { step } => attempt.launch = Some(ProgramLaunch { at: now, step, exit: None }),
        AttemptReport::Exited(exit) => {
            if let Some(launch) = &mut attempt.launch {
                launch.exit = Some(exit);
            }
        }
        AttemptReport::Hook(name, state) => {
            attempt.record_hook(&name, state);
            if attempt.stage != stage {
                active.slot = SlotState::AllSlots;
                active.wait = None;
            }
        }
        AttemptReport::Succeeded => {
            attempt.succeed();
            active.slot = SlotState::AllSlots;
        }
        AttemptReport::Fault(fault) => {
            attempt.fail(fault, true);
            active.slot = SlotState::AllSlots;
            active.wait = None;
        }
        AttemptReport::ChangedExternally(fault) => {
            attempt.fail(fault, false);
            active.slot = SlotState::AllSlots;
            active.wait = None;
        }
        AttemptReport::Withdrawing(wait) => {
            attempt.stage = AttemptStage::Withdrawing;
            if attempt.start_write == StartWrite::Applied {
                upgrade.last_change = None;
            }
            active.slot = SlotState::AllSlots;
            active.wait = Some(wait);
        }
        AttemptReport::Withdrawn(wait) => return closing::end(upgrade, active, AttemptEnding::Withdrawn(wait), now),
        AttemptReport::Closed => return closing::close(upgrade, active, now),
        AttemptReport::Ended(end) => {
            if let AttemptStage::CleaningUp(outcome) = attempt.stage {
                return closing::end(upgrade, active, AttemptEnding::Finished(outcome, end), now);
            }
        }
    }
    if active.attempt.stage != stage {
        active.attempt.checkpoint = None;
    }
    UpgradeState::InFlight(active)
}

/// Returns to the state that the attempt came from.
pub(super) fn withdraw(upgrade: &mut Upgrade, origin: AttemptOrigin, wait: Wait) -> UpgradeState {
    match origin {
        AttemptOrigin::Upgrade(retry) => enter::pending(upgrade, vec![wait], retry),
        AttemptOrigin::Rollback(rollback) => {
            UpgradeState::RollbackWaiting { rollback: Box::new(rollback), waits: vec![wait] }
        }
        AttemptOrigin::Failure { kind, .. } => enter::failed(kind, wait),
    }
}

/// Ends the attempt as failed, without a cleanup.
pub(super) fn abandon(upgrade: &mut Upgrade, active: ActiveAttempt, cause: Wait, now: Timestamp) -> UpgradeState {
    let mut attempt = active.attempt;
    attempt.fault = Some(cause.clone());
    // If the fleet file still selects the target, the next probe replaces this message with a more exact one.
    if attempt.policy.capabilities.pausable && attempt.start_write == StartWrite::Applied {
        upgrade.held.get_or_insert_with(|| format!("the upgrade to {} was stopped half-way", attempt.to));
    }
    record_result(upgrade, &mut attempt, AttemptOutcome::Failed, Some(Vec::new()), now);
    let state = match active.next_rollback {
        Some(rollback) => enter::rollback_waiting(upgrade, rollback),
        None => {
            let reason = match cause.reason {
                Reason::Removed => Omission::Removed,
                Reason::Skipped => Omission::Skipped,
                _ => Omission::Cancelled,
            };
            UpgradeState::Omitted { reason, waits: vec![cause] }
        }
    };
    // Keep the attempt even if a rollback follows, so that its result is stored.
    upgrade.last_attempt = Some(Box::new(attempt));
    state
}

/// Records the outcome of an attempt whose cleanup is done. The attempt stays in flight if its target is still
/// changing.
pub(super) fn end_attempt(
    upgrade: &mut Upgrade,
    active: ActiveAttempt,
    outcome: AttemptOutcome,
    end: AttemptEnd,
    now: Timestamp,
) -> UpgradeState {
    let ActiveAttempt { mut attempt, origin, next_rollback, .. } = active;
    let AttemptEnd { running, held, alerts, is_moving, instances } = end;
    if let Some(running) = running {
        upgrade.running = Some(running);
    }
    upgrade.held = held;
    record_result(upgrade, &mut attempt, outcome, alerts, now);
    if is_moving {
        attempt.stage = AttemptStage::Overdue;
        let origin = AttemptOrigin::Failure { kind: FailureKind::Failed, is_seen_moving: false };
        return UpgradeState::InFlight(Box::new(ActiveAttempt {
            attempt,
            origin,
            slot: SlotState::AllSlots,
            wait: None,
            next_rollback,
        }));
    }

    let cause = attempt.fault.clone().unwrap_or_else(|| Wait::new(Reason::Recalled, "the target was rolled back"));
    if outcome == AttemptOutcome::RolledBack {
        upgrade.last_change = None;
    }
    let state = match (outcome, origin) {
        (AttemptOutcome::Succeeded, AttemptOrigin::Failure { .. }) => {
            enter::on_version(upgrade, OnVersionCause::Late, TargetHealth::new(instances))
        }
        (AttemptOutcome::Succeeded, AttemptOrigin::Upgrade(_) | AttemptOrigin::Rollback(_)) => {
            enter::on_version(upgrade, OnVersionCause::Upgraded, TargetHealth::new(instances))
        }
        (AttemptOutcome::RolledBack, AttemptOrigin::Rollback(rollback)) => enter::rolled_back(upgrade, rollback),
        // This run asked for the older version, so for this run the rollback is a success.
        (AttemptOutcome::RolledBack, AttemptOrigin::Upgrade(_)) if attempt.kind == AttemptKind::Revert => {
            enter::on_version(upgrade, OnVersionCause::UpToDate, TargetHealth::new(instances))
        }
        (AttemptOutcome::RolledBack, AttemptOrigin::Upgrade(_) | AttemptOrigin::Failure { .. }) => {
            enter::failed(FailureKind::RolledBack, cause)
        }
        (AttemptOutcome::Failed, _) => enter::failed(FailureKind::Failed, cause),
        (AttemptOutcome::RollbackFailed, _) => enter::failed(FailureKind::RollbackFailed, cause),
    };
    let state = match next_rollback {
        Some(mut rollback) if matches!(outcome, AttemptOutcome::Succeeded | AttemptOutcome::Failed) => {
            rollback.ignores_schedule |= outcome == AttemptOutcome::Failed;
            enter::rollback_waiting(upgrade, rollback)
        }
        Some(_) | None => state,
    };
    upgrade.last_attempt = Some(Box::new(attempt));
    state
}

fn record_result(
    upgrade: &mut Upgrade,
    attempt: &mut Attempt,
    outcome: AttemptOutcome,
    alerts: Option<Vec<String>>,
    now: Timestamp,
) {
    // A resumed attempt keeps the alerts and the completion time that were recorded first.
    let recorded = attempt.result.and(upgrade.last_result.as_ref()).and_then(|last| last.alerts.clone());
    if outcome == AttemptOutcome::RollbackFailed && attempt.result != Some(outcome) {
        upgrade.is_failure_accepted = false;
    }
    attempt.stage = AttemptStage::Ended;
    attempt.checkpoint = None;
    attempt.result = Some(outcome);
    let completed_at = *attempt.completed_at.get_or_insert(now);
    let (from, to) = attempt.judged_versions();
    upgrade.last_result = Some(LastResult {
        from: from.clone(),
        to: to.clone(),
        succeeded: outcome == AttemptOutcome::Succeeded
            || (outcome == AttemptOutcome::RolledBack && attempt.kind == AttemptKind::Revert),
        alerts: recorded.or(alerts),
        started_at: attempt.started_at,
        completed_at,
    });
    upgrade.rollback_failed = outcome == AttemptOutcome::RollbackFailed;
    upgrade.orphan = None;
}
