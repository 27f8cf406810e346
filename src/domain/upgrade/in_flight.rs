//! The transitions of an upgrade in flight: the Upgrader's reports, and the end of the attempt.

use jiff::Timestamp;

use super::{
    LastResult, Move, Upgrade,
    attempt::{Attempt, Ending, Kind, Launch, Opening, Outcome, Report, Stage},
    state::{Arrival, FailureKind, Flight, Omission, Origin, SlotState, UpgradeState},
    transition::{arrived, failed, pending, rollback_waiting, rolled_back},
};
use crate::domain::{
    health::Health,
    types::wait::{Reason, Wait},
};

pub(super) fn reported(upgrade: &mut Upgrade, mut flight: Box<Flight>, report: Report, now: Timestamp) -> UpgradeState {
    let attempt = &mut flight.attempt;
    let stage = attempt.stage;
    match report {
        Report::Waiting(wait) => flight.wait = Some(wait),
        Report::StillMoving(wait) => {
            flight.wait = Some(wait);
            if let Origin::Failure { is_seen_moving, .. } = &mut flight.origin {
                *is_seen_moving = true;
            }
        }
        Report::Progressed(progress) => attempt.progress = progress,
        Report::Counted(checkpoint) => attempt.checkpoint = Some(checkpoint),
        Report::Detailed(detail) => attempt.detail.advance(detail),
        Report::Preparing => attempt.prepared = true,
        Report::State(state) => upgrade.target_state = state,
        Report::Intent(write) => {
            attempt.last_write = Some(write);
            if attempt.opening == Opening::Unsent {
                attempt.opening = Opening::Sent;
            }
        }
        Report::EffectResult { key, value } => {
            attempt.results.insert(key, value);
        }
        Report::Landed => {
            attempt.opening = Opening::Landed;
            if let Origin::Upgrade(retry) = &mut flight.origin {
                *retry = None;
            }
            // An attempt that only verifies a version must not replace the way back.
            if attempt.kind == Kind::Upgrade && attempt.from != attempt.to {
                let (from, to) = (attempt.from.clone(), attempt.to.clone());
                upgrade.remember_version(&from);
                upgrade.last_move = Some(Move { run: upgrade.run, from, to, saved: attempt.saved.clone() });
            }
        }
        Report::Launched => attempt.launch = Some(Launch { at: now, exit: None }),
        Report::Exited(exit) => {
            if let Some(launch) = &mut attempt.launch {
                launch.exit = Some(exit);
            }
        }
        Report::Reached => {
            attempt.reach();
            flight.slot = SlotState::Held;
        }
        Report::Fault(fault) => {
            attempt.fail(fault, true);
            flight.slot = SlotState::Held;
            flight.wait = None;
        }
        Report::Lost(fault) => {
            attempt.fail(fault, false);
            flight.slot = SlotState::Held;
            flight.wait = None;
        }
        Report::Withdrawing(wait) => {
            attempt.stage = Stage::Withdrawing;
            if attempt.opening == Opening::Landed {
                upgrade.last_move = None;
            }
            flight.slot = SlotState::Held;
            flight.wait = Some(wait);
        }
        Report::Withdrawn(wait) => return withdrawn(upgrade, flight.origin, wait),
        Report::Ended(ending) => {
            if let Stage::Tidying(outcome) = attempt.stage {
                return ended(upgrade, *flight, outcome, ending, now);
            }
        }
    }
    if flight.attempt.stage != stage {
        flight.attempt.checkpoint = None;
    }
    UpgradeState::InFlight(flight)
}

fn withdrawn(upgrade: &mut Upgrade, origin: Origin, wait: Wait) -> UpgradeState {
    match origin {
        Origin::Upgrade(retry) => pending(upgrade, vec![wait], retry),
        Origin::Rollback(rollback) => UpgradeState::RollbackWaiting { rollback: Box::new(rollback), waits: vec![wait] },
        Origin::Failure { kind, .. } => failed(kind, wait),
    }
}

pub(super) fn abandoned(upgrade: &mut Upgrade, flight: Flight, why: Wait, now: Timestamp) -> UpgradeState {
    let mut attempt = flight.attempt;
    attempt.fault = Some(why.clone());
    // A probe says it more exactly, if the fleet file still asks for one.
    if attempt.terms.nature.pausable && attempt.opening == Opening::Landed {
        upgrade.held.get_or_insert_with(|| format!("the upgrade to {} was stopped half-way", attempt.to));
    }
    record_result(upgrade, &mut attempt, Outcome::Failed, Some(Vec::new()), now);
    upgrade.last_attempt = Some(Box::new(attempt));
    if let Some(rollback) = flight.next_rollback {
        // The attempt stays until the rollback starts, so that its result is stored.
        let stopped = upgrade.last_attempt.take();
        let state = rollback_waiting(upgrade, rollback);
        upgrade.last_attempt = stopped;
        return state;
    }
    let omission = if why.reason == Reason::Removed { Omission::Removed } else { Omission::Cancelled };
    UpgradeState::Omitted { why: omission, waits: vec![why] }
}

fn ended(upgrade: &mut Upgrade, flight: Flight, outcome: Outcome, ending: Ending, now: Timestamp) -> UpgradeState {
    let Flight { mut attempt, origin, next_rollback, .. } = flight;
    let Ending { running, held, alerts, is_moving, parts } = ending;
    if let Some(running) = running {
        upgrade.running = Some(running);
    }
    upgrade.held = held;
    record_result(upgrade, &mut attempt, outcome, alerts, now);
    if is_moving {
        attempt.stage = Stage::Overdue;
        let origin = Origin::Failure { kind: FailureKind::Failed, is_seen_moving: false };
        return UpgradeState::InFlight(Box::new(Flight {
            attempt,
            origin,
            slot: SlotState::Held,
            wait: None,
            next_rollback,
        }));
    }

    let cause = attempt.fault.clone().unwrap_or_else(|| Wait::new(Reason::Recalled, "it was rolled back"));
    if outcome == Outcome::RolledBack {
        upgrade.last_move = None;
    }
    let state = match (outcome, origin) {
        (Outcome::Succeeded, Origin::Failure { .. }) => arrived(upgrade, Arrival::Late, Health::new(parts)),
        (Outcome::Succeeded, Origin::Upgrade(_) | Origin::Rollback(_)) => {
            arrived(upgrade, Arrival::Upgraded, Health::new(parts))
        }
        (Outcome::RolledBack, Origin::Rollback(rollback)) => rolled_back(upgrade, rollback),
        // This run asked for the older version, and has it.
        (Outcome::RolledBack, Origin::Upgrade(_)) if attempt.kind == Kind::Revert => {
            arrived(upgrade, Arrival::UpToDate, Health::new(parts))
        }
        (Outcome::RolledBack, Origin::Upgrade(_) | Origin::Failure { .. }) => failed(FailureKind::RolledBack, cause),
        (Outcome::Failed, _) => failed(FailureKind::Failed, cause),
        (Outcome::RollbackFailed, _) => failed(FailureKind::RollbackFailed, cause),
    };
    let state = match next_rollback {
        Some(mut rollback) if matches!(outcome, Outcome::Succeeded | Outcome::Failed) => {
            rollback.is_urgent |= outcome == Outcome::Failed;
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
    outcome: Outcome,
    alerts: Option<Vec<String>>,
    now: Timestamp,
) {
    // An attempt that is taken up again keeps the alerts and the end that were recorded first.
    let recorded = attempt.result.and(upgrade.last_result.as_ref()).and_then(|last| last.alerts.clone());
    if outcome == Outcome::RollbackFailed && attempt.result != Some(outcome) {
        upgrade.is_failure_accepted = false;
    }
    attempt.stage = Stage::Ended;
    attempt.checkpoint = None;
    attempt.result = Some(outcome);
    let completed_at = *attempt.completed_at.get_or_insert(now);
    let (from, to) = attempt.judged();
    upgrade.last_result = Some(LastResult {
        from: from.clone(),
        to: to.clone(),
        succeeded: outcome == Outcome::Succeeded || (outcome == Outcome::RolledBack && attempt.kind == Kind::Revert),
        alerts: recorded.or(alerts),
        started_at: attempt.started_at,
        completed_at,
    });
    upgrade.rollback_failed = outcome == Outcome::RollbackFailed;
    upgrade.legacy = None;
}
