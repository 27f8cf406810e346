//! The entry actions of the state machine. Each function builds the state that a transition enters, and updates the
//! upgrade's other fields to match.

use jiff::Timestamp;

use super::{
    Upgrade,
    attempt::{Attempt, AttemptKind, AttemptOutcome, AttemptStage, StartWrite},
    in_flight,
    state::{
        ActiveAttempt, AttemptOrigin, FailureKind, FollowUp, Omission, OnVersion, OnVersionCause, Retry,
        RollbackRequest, SlotState, SoakRole, UpgradeFailure, UpgradeState, Waiting, WaitingStage,
    },
};
use crate::domain::{
    health::TargetHealth,
    steering::Note,
    types::wait::{Reason, Wait},
};

/// Enters `Waiting` without deferring the upgrade.
pub(super) fn pending(upgrade: &mut Upgrade, waits: Vec<Wait>, retry: Option<Retry>) -> UpgradeState {
    blocked(upgrade, waits, retry, false)
}

/// Enters `Waiting`. The last attempt then remains only in the history.
pub(super) fn blocked(upgrade: &mut Upgrade, waits: Vec<Wait>, retry: Option<Retry>, defer: bool) -> UpgradeState {
    upgrade.last_attempt = None;
    let is_stuck = waits.first().is_some_and(|wait| wait.reason.is_deferrable());
    let stage = if defer && is_stuck { WaitingStage::Deferred } else { WaitingStage::Pending };
    UpgradeState::Waiting(Waiting { stage, waits, retry })
}

pub(super) fn retried(upgrade: &mut Upgrade, retry: Retry, note: &Note) -> UpgradeState {
    upgrade.hook_withdrawal = None;
    pending(upgrade, vec![Wait::new(Reason::InProgress, format!("retried {note}"))], Some(retry))
}

pub(super) fn skipped(note: &Note) -> UpgradeState {
    UpgradeState::Omitted { reason: Omission::Skipped, waits: vec![skip_wait(note)] }
}

pub(super) fn skip_wait(note: &Note) -> Wait {
    Wait::new(Reason::Skipped, format!("skipped {note}"))
}

/// Applies `skip` to a target that is on the version. A target at a hop has further hops to go, so its whole upgrade is
/// skipped. Any other target stays upgraded.
pub(super) fn excused_or_skipped(upgrade: &mut Upgrade, mut on_version: Box<OnVersion>, note: &Note) -> UpgradeState {
    if on_version.is_at_hop {
        return skipped(note);
    }
    // For a target that finished late, the first `skip` only accepts that failure.
    if on_version.how == OnVersionCause::Late && !upgrade.is_failure_accepted {
        upgrade.is_failure_accepted = true;
    } else {
        on_version.soak_role = SoakRole::Excused;
    }
    UpgradeState::OnVersion(on_version)
}

pub(super) fn in_flight(upgrade: &mut Upgrade, attempt: Attempt, origin: AttemptOrigin) -> UpgradeState {
    let (from, to) = if attempt.stage == AttemptStage::RollingBack {
        (&attempt.to, &attempt.from)
    } else {
        (&attempt.from, &attempt.to)
    };
    let wait = Wait::new(Reason::InProgress, format!("changing the version from {from} to {to}"));
    if attempt.kind != AttemptKind::ManualRollback {
        upgrade.from = Some(attempt.from.clone());
    }
    upgrade.last_attempt = None;
    UpgradeState::InFlight(Box::new(ActiveAttempt {
        attempt,
        origin,
        slot: SlotState::AllSlots,
        wait: Some(wait),
        next_rollback: None,
    }))
}

pub(super) fn on_version(upgrade: &mut Upgrade, how: OnVersionCause, health: TargetHealth) -> UpgradeState {
    let is_at_hop = !upgrade.path.remaining.is_empty();
    let mut waits = Vec::new();
    if is_at_hop {
        upgrade.path.origin = upgrade.path.origin.take().or(upgrade.from.clone());
        waits.push(upgrade.hop_wait());
    }
    upgrade.rollback_failed = false;
    UpgradeState::OnVersion(Box::new(OnVersion { how, is_at_hop, health, soak_role: SoakRole::Counted, waits }))
}

pub(super) fn failed(kind: FailureKind, cause: Wait) -> UpgradeState {
    UpgradeState::Failed(Box::new(UpgradeFailure { kind, cause, follow_up: None }))
}

/// Changes the last attempt's outcome to failed, because the history shows final outcomes. The metric that counted the
/// success cannot go down, so a separate counter counts these failures.
pub(super) fn failed_after_success(upgrade: &mut Upgrade, cause: Wait, follow_up: Option<FollowUp>) -> UpgradeState {
    if let Some(attempt) = &mut upgrade.last_attempt {
        attempt.result = Some(AttemptOutcome::Failed);
        attempt.fault = Some(cause.clone());
        if let Some(last) = &mut upgrade.last_result {
            last.succeeded = false;
        }
    }
    UpgradeState::Failed(Box::new(UpgradeFailure { kind: FailureKind::Failed, cause, follow_up }))
}

/// Resumes the failed attempt at `stage`. Without a stage or an attempt, only drops the follow-up.
pub(super) fn follow_up(upgrade: &mut Upgrade, failure: UpgradeFailure, stage: Option<AttemptStage>) -> UpgradeState {
    let Some(stage) = stage else { return failed(failure.kind, failure.cause) };
    let Some(attempt) = upgrade.last_attempt.take() else { return failed(failure.kind, failure.cause) };
    UpgradeState::InFlight(Box::new(ActiveAttempt {
        attempt: Attempt { stage, start_write: StartWrite::Applied, fault: Some(failure.cause), ..*attempt },
        origin: AttemptOrigin::Failure { kind: failure.kind, is_seen_moving: false },
        slot: SlotState::AllSlots,
        wait: None,
        next_rollback: None,
    }))
}

/// Enters `RollbackWaiting`. An automatic rollback resumes the failed attempt, so that attempt is kept.
pub(super) fn rollback_waiting(upgrade: &mut Upgrade, rollback: RollbackRequest) -> UpgradeState {
    let mut message = format!("the target is to be rolled back to {}", rollback.to);
    if !rollback.is_automatic() {
        upgrade.last_attempt = None;
        message = format!("{message}, as asked {}", rollback.note);
    }
    UpgradeState::RollbackWaiting { rollback: Box::new(rollback), waits: vec![Wait::new(Reason::InProgress, message)] }
}

pub(super) fn rolled_back(upgrade: &mut Upgrade, rollback: RollbackRequest) -> UpgradeState {
    let RollbackRequest { note, to, cause, .. } = rollback;
    upgrade.last_change = None;
    upgrade.rollback_failed = false;
    let cause = cause.unwrap_or_else(|| Wait::new(Reason::Recalled, format!("rolled back to {to}, as asked {note}")));
    failed(FailureKind::RolledBack, cause)
}

/// Forgets everything about the target, because none of it applies to the new cluster. A failure still counts, and a
/// skip stays.
pub(super) fn cluster_replaced(upgrade: &mut Upgrade, state: UpgradeState, now: Timestamp) -> UpgradeState {
    let replaced = Wait::new(Reason::Removed, "the target's cluster has been replaced by another cluster");
    upgrade.last_attempt = None;
    let state = match state {
        UpgradeState::InFlight(active) => {
            let is_rollback = matches!(active.origin, AttemptOrigin::Rollback(_)) || active.next_rollback.is_some();
            let cause = active.attempt.fault.clone().or(is_rollback.then(|| replaced.clone()));
            let stopped = in_flight::abandon(upgrade, *active, replaced, now);
            cause.map_or(stopped, |cause| failed(FailureKind::Failed, cause))
        }
        UpgradeState::Failed(failure) => failed(failure.kind, failure.cause),
        UpgradeState::RollbackWaiting { rollback, .. } => {
            failed(FailureKind::Failed, rollback.cause.unwrap_or(replaced))
        }
        UpgradeState::OnVersion(on_version) if on_version.how == OnVersionCause::Late => {
            failed(FailureKind::Failed, replaced)
        }
        UpgradeState::Omitted { reason, .. } if !reason.is_out_of_scope() => state,
        UpgradeState::Waiting(_) | UpgradeState::OnVersion(_) | UpgradeState::Omitted { .. } => UpgradeState::default(),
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
    upgrade.workloads.clear();
    upgrade.management_cluster = None;
    state
}
