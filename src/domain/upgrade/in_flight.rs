//! The transitions of an upgrade in flight: the Upgrader's reports, and the end of the attempt.

use jiff::Timestamp;

use super::{
    LastResult, Upgrade, VersionChange,
    attempt::{
        Attempt, AttemptEnd, AttemptKind, AttemptOutcome, AttemptReport, AttemptStage, OpeningWrite, ProgramLaunch,
    },
    state::{ActiveAttempt, Arrival, AttemptOrigin, FailureKind, Omission, SlotState, UpgradeState},
    transition::{arrived, failed, pending, rollback_waiting, rolled_back},
};
use crate::domain::{
    health::TargetHealth,
    types::wait::{Reason, Wait},
};

pub(super) fn reported(
    upgrade: &mut Upgrade,
    mut flight: Box<ActiveAttempt>,
    report: AttemptReport,
    now: Timestamp,
) -> UpgradeState {
    let attempt = &mut flight.attempt;
    let stage = attempt.stage;
    match report {
        AttemptReport::Waiting(wait) => flight.wait = Some(wait),
        AttemptReport::StillMoving(wait) => {
            flight.wait = Some(wait);
            if let AttemptOrigin::Failure { is_seen_moving, .. } = &mut flight.origin {
                *is_seen_moving = true;
            }
        }
        AttemptReport::Progressed(progress) => attempt.progress = progress,
        AttemptReport::Checkpointed(checkpoint) => attempt.checkpoint = Some(checkpoint),
        AttemptReport::StepsProgressed(detail) => attempt.steps.advance(detail),
        AttemptReport::Preparing => attempt.prepared = true,
        AttemptReport::DriverState(state) => upgrade.driver_state = state,
        AttemptReport::WriteIntended(write) => {
            attempt.last_write = Some(write);
            if attempt.opening_write == OpeningWrite::Unsent {
                attempt.opening_write = OpeningWrite::Sent;
            }
        }
        AttemptReport::EffectResult { key, value } => {
            attempt.results.insert(key, value);
        }
        AttemptReport::WriteLanded => {
            attempt.opening_write = OpeningWrite::Landed;
            if let AttemptOrigin::Upgrade(retry) = &mut flight.origin {
                *retry = None;
            }
            // An attempt that only verifies a version must not replace the way back.
            if attempt.kind == AttemptKind::Upgrade && attempt.from != attempt.to {
                let (from, to) = (attempt.from.clone(), attempt.to.clone());
                upgrade.remember_version(&from);
                upgrade.last_change =
                    Some(VersionChange { run: upgrade.run, from, to, saved_plan: attempt.saved_plan.clone() });
            }
        }
        AttemptReport::Launched => attempt.launch = Some(ProgramLaunch { at: now, exit: None }),
        AttemptReport::Exited(exit) => {
            if let Some(launch) = &mut attempt.launch {
                launch.exit = Some(exit);
            }
        }
        AttemptReport::Succeeded => {
            attempt.reach();
            flight.slot = SlotState::Held;
        }
        AttemptReport::Fault(fault) => {
            attempt.fail(fault, true);
            flight.slot = SlotState::Held;
            flight.wait = None;
        }
        AttemptReport::ChangedExternally(fault) => {
            attempt.fail(fault, false);
            flight.slot = SlotState::Held;
            flight.wait = None;
        }
        AttemptReport::Withdrawing(wait) => {
            attempt.stage = AttemptStage::Withdrawing;
            if attempt.opening_write == OpeningWrite::Landed {
                upgrade.last_change = None;
            }
            flight.slot = SlotState::Held;
            flight.wait = Some(wait);
        }
        AttemptReport::Withdrawn(wait) => return withdrawn(upgrade, flight.origin, wait),
        AttemptReport::Ended(ending) => {
            if let AttemptStage::Tidying(outcome) = attempt.stage {
                return ended(upgrade, *flight, outcome, ending, now);
            }
        }
    }
    if flight.attempt.stage != stage {
        flight.attempt.checkpoint = None;
    }
    UpgradeState::InFlight(flight)
}

fn withdrawn(upgrade: &mut Upgrade, origin: AttemptOrigin, wait: Wait) -> UpgradeState {
    match origin {
        AttemptOrigin::Upgrade(retry) => pending(upgrade, vec![wait], retry),
        AttemptOrigin::Rollback(rollback) => {
            UpgradeState::RollbackWaiting { rollback: Box::new(rollback), waits: vec![wait] }
        }
        AttemptOrigin::Failure { kind, .. } => failed(kind, wait),
    }
}

pub(super) fn abandoned(upgrade: &mut Upgrade, flight: ActiveAttempt, why: Wait, now: Timestamp) -> UpgradeState {
    let mut attempt = flight.attempt;
    attempt.fault = Some(why.clone());
    // A probe says it more exactly, if the fleet file still asks for one.
    if attempt.policy.nature.pausable && attempt.opening_write == OpeningWrite::Landed {
        upgrade.held.get_or_insert_with(|| format!("the upgrade to {} was stopped half-way", attempt.to));
    }
    record_result(upgrade, &mut attempt, AttemptOutcome::Failed, Some(Vec::new()), now);
    upgrade.last_attempt = Some(Box::new(attempt));
    if let Some(rollback) = flight.next_rollback {
        // The attempt stays until the rollback starts, so that its result is stored.
        let stopped = upgrade.last_attempt.take();
        let state = rollback_waiting(upgrade, rollback);
        upgrade.last_attempt = stopped;
        return state;
    }
    let omission = if why.reason == Reason::Removed { Omission::Removed } else { Omission::Cancelled };
    UpgradeState::Omitted { reason: omission, waits: vec![why] }
}

fn ended(
    upgrade: &mut Upgrade,
    flight: ActiveAttempt,
    outcome: AttemptOutcome,
    ending: AttemptEnd,
    now: Timestamp,
) -> UpgradeState {
    let ActiveAttempt { mut attempt, origin, next_rollback, .. } = flight;
    let AttemptEnd { running, held, alerts, is_moving, instances: parts } = ending;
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
            slot: SlotState::Held,
            wait: None,
            next_rollback,
        }));
    }

    let cause = attempt.fault.clone().unwrap_or_else(|| Wait::new(Reason::Recalled, "it was rolled back"));
    if outcome == AttemptOutcome::RolledBack {
        upgrade.last_change = None;
    }
    let state = match (outcome, origin) {
        (AttemptOutcome::Succeeded, AttemptOrigin::Failure { .. }) => {
            arrived(upgrade, Arrival::Late, TargetHealth::new(parts))
        }
        (AttemptOutcome::Succeeded, AttemptOrigin::Upgrade(_) | AttemptOrigin::Rollback(_)) => {
            arrived(upgrade, Arrival::Upgraded, TargetHealth::new(parts))
        }
        (AttemptOutcome::RolledBack, AttemptOrigin::Rollback(rollback)) => rolled_back(upgrade, rollback),
        // This run asked for the older version, and has it.
        (AttemptOutcome::RolledBack, AttemptOrigin::Upgrade(_)) if attempt.kind == AttemptKind::Revert => {
            arrived(upgrade, Arrival::UpToDate, TargetHealth::new(parts))
        }
        (AttemptOutcome::RolledBack, AttemptOrigin::Upgrade(_) | AttemptOrigin::Failure { .. }) => {
            failed(FailureKind::RolledBack, cause)
        }
        (AttemptOutcome::Failed, _) => failed(FailureKind::Failed, cause),
        (AttemptOutcome::RollbackFailed, _) => failed(FailureKind::RollbackFailed, cause),
    };
    let state = match next_rollback {
        Some(mut rollback) if matches!(outcome, AttemptOutcome::Succeeded | AttemptOutcome::Failed) => {
            rollback.is_urgent |= outcome == AttemptOutcome::Failed;
            rollback_waiting(upgrade, rollback)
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
    // An attempt that is taken up again keeps the alerts and the end that were recorded first.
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
