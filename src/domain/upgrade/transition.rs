//! The state machine of an upgrade. Every arm names its states, so a new state or event does not compile unnoticed.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    Upgrade,
    attempt::{Attempt, AttemptKind, AttemptOutcome, AttemptReport, AttemptStage, OpeningWrite},
    in_flight,
    state::{
        ActiveAttempt, Arrival, Arrived, AttemptOrigin, FailureKind, FollowUp, Omission, Retry, RollbackRequest,
        SlotState, SoakRole, UpgradeFailure, UpgradeState, Waiting, WaitingStage,
    },
};
use crate::domain::{
    health::TargetHealth,
    steering::Note,
    types::wait::{Reason, Wait},
};

/// Something that has happened to an upgrade. An event that does not fit the present state changes nothing.
#[derive(Clone, Debug)]
pub enum UpgradeEvent {
    /// It cannot start yet. With `defer`, its wave goes on without it if it is stuck.
    Blocked {
        waits: Vec<Wait>,
        defer: bool,
    },
    /// It had ended with no failure, and has to start again.
    Reopened(Vec<Wait>),
    /// The target needs no attempt: it is healthy on the version that it should have.
    FoundOnVersion,
    /// The target is marked with an earlier failure of this version.
    FoundFailedBefore(Wait),
    Omitted(Omission, Vec<Wait>),
    /// The fleet file asks for it again.
    Relisted,
    Started(Box<Attempt>),
    Reported(AttemptReport),
    SlotChanged(SlotState),
    /// The attempt ends where it stands, with no further write.
    Abandoned(Wait),
    HealthObserved {
        health: TargetHealth,
        soak_role: SoakRole,
        waits: Vec<Wait>,
    },
    /// A success has turned out not to be one.
    FailedAfterSuccess(Wait, Option<FollowUp>),
    /// The failed attempt is taken up again at this stage. `None` drops the follow-up that was due.
    FollowedUp(Option<AttemptStage>),
    Retried {
        repair: bool,
        note: Note,
    },
    Skipped(Note),
    RollbackRequested(Box<RollbackRequest>),
    FailureAccepted,
    /// Another cluster has taken the place of the one that all this was about.
    ClusterReplaced,
}

impl Upgrade {
    pub fn transition(&mut self, event: UpgradeEvent, now: Timestamp) {
        let holding = self.holding_attempt().cloned();
        let state = std::mem::take(&mut self.state);
        self.state = transition(self, state, event, now);
        self.held_by = None;
        if self.held.is_some() && self.holding_attempt().is_none() {
            self.held_by = holding.map(Box::new);
        }
        if !self.has_failure() {
            self.is_failure_accepted = false;
        }
        if !self.is_stuck() && !self.is_upgraded_and_unreachable() {
            self.stuck_for = Duration::ZERO;
        }
    }
}

/// `upgrade` has been relieved of its state. Its record of the target is brought up to date with the transition.
fn transition(upgrade: &mut Upgrade, state: UpgradeState, event: UpgradeEvent, now: Timestamp) -> UpgradeState {
    use UpgradeState::{Arrived, Failed, InFlight, Omitted, RollbackWaiting, Waiting};

    match event {
        UpgradeEvent::Blocked { waits, defer } => match state {
            Waiting(waiting) => blocked(upgrade, waits, waiting.retry, defer),
            Omitted { reason: why, .. } if why.is_out_of_scope() => blocked(upgrade, waits, None, defer),
            RollbackWaiting { rollback, .. } => RollbackWaiting { rollback, waits },
            InFlight(_) | Arrived(_) | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::Reopened(waits) => match state {
            Arrived(_) | Omitted { reason: Omission::MissedWindow, .. } => pending(upgrade, waits, None),
            Waiting(_) | InFlight(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::FoundOnVersion => match state {
            Waiting(_) => arrived(upgrade, Arrival::UpToDate, TargetHealth::default()),
            Omitted { reason: why, .. } if why.is_out_of_scope() => {
                arrived(upgrade, Arrival::UpToDate, TargetHealth::default())
            }
            RollbackWaiting { rollback, .. } => rolled_back(upgrade, *rollback),
            InFlight(_) | Arrived(_) | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::FoundFailedBefore(cause) => match state {
            Waiting(_) => failed(FailureKind::Failed, cause),
            Omitted { reason: why, .. } if why.is_out_of_scope() => failed(FailureKind::Failed, cause),
            InFlight(_) | Arrived(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::Omitted(why, waits) => match state {
            Waiting(_) | Arrived(_) | RollbackWaiting { .. } | Omitted { .. } => Omitted { reason: why, waits },
            InFlight(_) | Failed(_) => state,
        },
        UpgradeEvent::Relisted => match state {
            Omitted { reason: Omission::Removed, .. } => UpgradeState::default(),
            Waiting(_) | InFlight(_) | Arrived(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::Started(attempt) => match state {
            Waiting(waiting) => started(upgrade, *attempt, AttemptOrigin::Upgrade(waiting.retry)),
            Omitted { reason: why, .. } if why.is_out_of_scope() => {
                started(upgrade, *attempt, AttemptOrigin::Upgrade(None))
            }
            RollbackWaiting { rollback, .. } => started(upgrade, *attempt, AttemptOrigin::Rollback(*rollback)),
            InFlight(_) | Arrived(_) | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::Reported(report) => match state {
            InFlight(flight) => in_flight::reported(upgrade, flight, report, now),
            Waiting(_) | Arrived(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::SlotChanged(slot) => match state {
            InFlight(flight) => InFlight(Box::new(ActiveAttempt { slot, ..*flight })),
            Waiting(_) | Arrived(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::Abandoned(why) => match state {
            InFlight(flight) => in_flight::abandoned(upgrade, *flight, why, now),
            Waiting(_) | Arrived(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::HealthObserved { health, soak_role: weight, waits } => match state {
            Arrived(mut arrived) => {
                arrived.health = health;
                arrived.soak_role = weight;
                arrived.waits = waits;
                arrived.waits.extend(arrived.is_at_hop.then(|| upgrade.stop_wait()));
                Arrived(arrived)
            }
            Waiting(_) | InFlight(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::FailedAfterSuccess(cause, todo) => match state {
            Arrived(_) => went_bad(upgrade, cause, todo),
            Waiting(_) | InFlight(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::FollowedUp(stage) => match state {
            Failed(failure) => followed_up(upgrade, *failure, stage),
            Waiting(_) | InFlight(_) | Arrived(_) | RollbackWaiting { .. } | Omitted { .. } => state,
        },
        UpgradeEvent::Retried { repair, note } => match state {
            Waiting(waiting) => retried(upgrade, Retry { repair, ..waiting.retry.unwrap_or_default() }, &note),
            Arrived(mut arrived) if arrived.soak_role != SoakRole::Counted => {
                arrived.soak_role = SoakRole::Counted;
                Arrived(arrived)
            }
            Arrived(ref arrived) if arrived.how == Arrival::Late => {
                retried(upgrade, Retry { repair, rerun: false }, &note)
            }
            InFlight(ref flight) if flight.attempt.stage == AttemptStage::Overdue => {
                retried(upgrade, Retry { repair, rerun: false }, &note)
            }
            Failed(_) | Omitted { .. } => retried(upgrade, Retry { repair, rerun: has_lost_program(upgrade) }, &note),
            InFlight(_) | Arrived(_) | RollbackWaiting { .. } => state,
        },
        UpgradeEvent::Skipped(note) => match state {
            Arrived(_) if !upgrade.listed && upgrade.held.is_some() => skipped(&note),
            Arrived(arrived) => excused(upgrade, arrived, &note),
            InFlight(flight) if flight.attempt.stage == AttemptStage::Overdue => {
                upgrade.last_attempt = Some(Box::new(Attempt { stage: AttemptStage::Ended, ..flight.attempt }));
                skipped(&note)
            }
            Waiting(_) | RollbackWaiting { .. } | Failed(_) => skipped(&note),
            Omitted { .. } if !upgrade.listed => skipped(&note),
            InFlight(_) | Omitted { .. } => state,
        },
        UpgradeEvent::RollbackRequested(rollback) => match state {
            InFlight(flight) => InFlight(Box::new(ActiveAttempt { next_rollback: Some(*rollback), ..*flight })),
            Waiting(_) | Arrived(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => {
                rollback_waiting(upgrade, *rollback)
            }
        },
        UpgradeEvent::FailureAccepted => {
            upgrade.is_failure_accepted = true;
            state
        }
        UpgradeEvent::ClusterReplaced => replaced(upgrade, state, now),
    }
}

/// Nothing that was known of the target holds for the new one. A failure still counts, and a skip stays.
fn replaced(upgrade: &mut Upgrade, state: UpgradeState, now: Timestamp) -> UpgradeState {
    let why = Wait::new(Reason::Removed, "another cluster has taken the place of the one that it was in");
    upgrade.last_attempt = None;
    let state = match state {
        UpgradeState::InFlight(flight) => {
            let is_rollback = matches!(flight.origin, AttemptOrigin::Rollback(_)) || flight.next_rollback.is_some();
            let cause = flight.attempt.fault.clone().or(is_rollback.then(|| why.clone()));
            let stopped = in_flight::abandoned(upgrade, *flight, why, now);
            cause.map_or(stopped, |cause| failed(FailureKind::Failed, cause))
        }
        UpgradeState::Failed(failure) => failed(failure.kind, failure.cause),
        UpgradeState::RollbackWaiting { rollback, .. } => failed(FailureKind::Failed, rollback.cause.unwrap_or(why)),
        UpgradeState::Arrived(arrived) if arrived.how == Arrival::Late => failed(FailureKind::Failed, why),
        UpgradeState::Omitted { reason: why, .. } if !why.is_out_of_scope() => state,
        UpgradeState::Waiting(_) | UpgradeState::Arrived(_) | UpgradeState::Omitted { .. } => UpgradeState::default(),
    };
    upgrade.from = None;
    upgrade.path.origin = None;
    upgrade.path.passed.clear();
    upgrade.running = None;
    upgrade.held = None;
    upgrade.driver_state = None;
    upgrade.last_change = None;
    upgrade.rollback_failed = false;
    upgrade.earlier_versions.clear();
    upgrade.target_uid = None;
    upgrade.management_cluster = None;
    state
}

/// The last attempt stays in the history only.
pub(super) fn pending(upgrade: &mut Upgrade, waits: Vec<Wait>, retry: Option<Retry>) -> UpgradeState {
    blocked(upgrade, waits, retry, false)
}

fn blocked(upgrade: &mut Upgrade, waits: Vec<Wait>, retry: Option<Retry>, defer: bool) -> UpgradeState {
    upgrade.last_attempt = None;
    let is_stuck = waits.first().is_some_and(|wait| wait.reason.is_deferrable());
    let stage = if defer && is_stuck { WaitingStage::Deferred } else { WaitingStage::Pending };
    UpgradeState::Waiting(Waiting { stage, waits, retry })
}

fn retried(upgrade: &mut Upgrade, retry: Retry, note: &Note) -> UpgradeState {
    pending(upgrade, vec![Wait::new(Reason::InProgress, format!("retried {note}"))], Some(retry))
}

/// The versions may be in place, and yet the program's work may not be done.
fn has_lost_program(upgrade: &Upgrade) -> bool {
    let fault = upgrade.last_attempt.as_ref().and_then(|attempt| attempt.fault.as_ref());
    fault.is_some_and(|fault| matches!(fault.reason, Reason::OutcomeUnknown | Reason::CommandFailed))
}

fn skipped(note: &Note) -> UpgradeState {
    UpgradeState::Omitted {
        reason: Omission::Skipped,
        waits: vec![Wait::new(Reason::Skipped, format!("skipped {note}"))],
    }
}

/// A target at a stop has hops left, so it is skipped whole. Any other stays upgraded.
fn excused(upgrade: &mut Upgrade, mut arrived: Box<Arrived>, note: &Note) -> UpgradeState {
    if arrived.is_at_hop {
        return skipped(note);
    }
    if arrived.how == Arrival::Late && !upgrade.is_failure_accepted {
        upgrade.is_failure_accepted = true;
    } else {
        arrived.soak_role = SoakRole::Excused;
    }
    UpgradeState::Arrived(arrived)
}

fn started(upgrade: &mut Upgrade, attempt: Attempt, origin: AttemptOrigin) -> UpgradeState {
    let (from, to) =
        if attempt.stage == AttemptStage::Back { (&attempt.to, &attempt.from) } else { (&attempt.from, &attempt.to) };
    let wait = Wait::new(Reason::InProgress, format!("moving from {from} to {to}"));
    if attempt.kind != AttemptKind::Recall {
        upgrade.from = Some(attempt.from.clone());
    }
    upgrade.last_attempt = None;
    UpgradeState::InFlight(Box::new(ActiveAttempt {
        attempt,
        origin,
        slot: SlotState::Held,
        wait: Some(wait),
        next_rollback: None,
    }))
}

pub(super) fn arrived(upgrade: &mut Upgrade, how: Arrival, health: TargetHealth) -> UpgradeState {
    let is_at_stop = !upgrade.path.remaining.is_empty();
    let mut waits = Vec::new();
    if is_at_stop {
        upgrade.path.origin = upgrade.path.origin.take().or(upgrade.from.clone());
        waits.push(upgrade.stop_wait());
    }
    upgrade.rollback_failed = false;
    UpgradeState::Arrived(Box::new(Arrived { how, is_at_hop: is_at_stop, health, soak_role: SoakRole::Counted, waits }))
}

pub(super) fn failed(kind: FailureKind, cause: Wait) -> UpgradeState {
    UpgradeState::Failed(Box::new(UpgradeFailure { kind, cause, follow_up: None }))
}

/// The history shows the attempt's final outcome. A counter cannot go down, so another one counts these.
fn went_bad(upgrade: &mut Upgrade, cause: Wait, todo: Option<FollowUp>) -> UpgradeState {
    if let Some(attempt) = &mut upgrade.last_attempt {
        attempt.result = Some(AttemptOutcome::Failed);
        attempt.fault = Some(cause.clone());
        if let Some(last) = &mut upgrade.last_result {
            last.succeeded = false;
        }
    }
    UpgradeState::Failed(Box::new(UpgradeFailure { kind: FailureKind::Failed, cause, follow_up: todo }))
}

fn followed_up(upgrade: &mut Upgrade, failure: UpgradeFailure, stage: Option<AttemptStage>) -> UpgradeState {
    let Some(stage) = stage else { return failed(failure.kind, failure.cause) };
    let Some(attempt) = upgrade.last_attempt.take() else { return failed(failure.kind, failure.cause) };
    UpgradeState::InFlight(Box::new(ActiveAttempt {
        attempt: Attempt { stage, opening_write: OpeningWrite::Landed, fault: Some(failure.cause), ..*attempt },
        origin: AttemptOrigin::Failure { kind: failure.kind, is_seen_moving: false },
        slot: SlotState::Held,
        wait: None,
        next_rollback: None,
    }))
}

/// An automatic rollback takes the failed attempt up again, so that attempt is kept.
pub(super) fn rollback_waiting(upgrade: &mut Upgrade, rollback: RollbackRequest) -> UpgradeState {
    let mut message = format!("to be rolled back to {}", rollback.to);
    if !rollback.is_automatic() {
        upgrade.last_attempt = None;
        message = format!("{message}, as asked {}", rollback.note);
    }
    UpgradeState::RollbackWaiting { rollback: Box::new(rollback), waits: vec![Wait::new(Reason::InProgress, message)] }
}

pub(super) fn rolled_back(
    upgrade: &mut Upgrade,
    RollbackRequest { note, to, cause, .. }: RollbackRequest,
) -> UpgradeState {
    upgrade.last_change = None;
    upgrade.rollback_failed = false;
    let asked = || Wait::new(Reason::Recalled, format!("rolled back to {to}, as asked {note}"));
    failed(FailureKind::RolledBack, cause.unwrap_or_else(asked))
}
