//! The state machine of an upgrade: its events, and [`transition`], which maps a state and an event to the next state.
//!
//! No arm is a catch-all, so the compiler points to every place that a new state or event affects. docs/architecture.md
//! has the transitions as a table, and `transition_table_test.rs` tests that table against this file.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    Upgrade,
    attempt::{Attempt, AttemptReport, AttemptStage},
    closing::{self, AttemptEnding},
    enter, in_flight,
    state::{
        ActiveAttempt, AttemptOrigin, FailureKind, FollowUp, Omission, OnVersionCause, Retry, RollbackRequest,
        SlotState, SoakRole, UpgradeState,
    },
};
use crate::domain::{
    health::TargetHealth,
    steering::Note,
    types::wait::{Reason, Wait},
};

/// Something that has happened to an upgrade. An event that does not apply to the current state changes nothing.
#[derive(Clone, Debug)]
pub enum UpgradeEvent {
    /// The upgrade cannot start yet. With `defer`, its wave continues without it if it is stuck.
    Blocked { waits: Vec<Wait>, defer: bool },
    /// The upgrade had ended without a failure, and has to start again.
    Reopened(Vec<Wait>),
    /// The target needs no attempt, because it is already healthy on the wanted version.
    FoundOnVersion,
    /// An annotation on the target records an earlier failure of this version.
    FoundFailedBefore(Wait),
    /// The run leaves the target out.
    Omitted(Omission, Vec<Wait>),
    /// The fleet file selects the target again.
    Relisted,
    /// An attempt has started.
    Started(Box<Attempt>),
    /// The Upgrader has reported on the attempt in flight.
    Reported(AttemptReport),
    /// The attempt in flight has given up slots, or has got them back.
    SlotChanged(SlotState),
    /// The attempt ends at once, without any further write.
    Abandoned(Wait),
    /// A probe has read the health of an upgraded target.
    HealthObserved { health: TargetHealth, soak_role: SoakRole, waits: Vec<Wait> },
    /// An upgraded target has failed on probation, or someone has reverted its version.
    FailedAfterSuccess(Wait, Option<FollowUp>),
    /// The failed attempt is resumed at this stage. `None` drops the follow-up that was due.
    FollowedUp(Option<AttemptStage>),
    /// A person has run `fleetup retry`.
    Retried { repair: bool, note: Note },
    /// A person has run `fleetup skip`.
    Skipped(Note),
    /// A person or a failure on probation asks for a rollback.
    RollbackRequested(Box<RollbackRequest>),
    /// A person has let the run continue in spite of this upgrade's failure.
    FailureAccepted,
    /// The cluster entry points to a different cluster, and that change has been accepted.
    ClusterReplaced,
}

impl Upgrade {
    /// Applies an event, and resets the fields that are not valid in the new state.
    pub fn transition(&mut self, event: UpgradeEvent, now: Timestamp) {
        let holding_attempt = self.holding_attempt().cloned();
        let state = std::mem::take(&mut self.state);
        self.state = transition(self, state, event, now);
        self.held_by = None;
        if self.held.is_some() && self.holding_attempt().is_none() {
            self.held_by = holding_attempt.map(Box::new);
        }
        if !self.has_failure() {
            self.is_failure_accepted = false;
        }
        if !self.is_stuck() && !self.is_upgraded_and_unreachable() {
            self.stuck_for = Duration::ZERO;
        }
    }
}

/// Returns the next state, and updates what `upgrade` records about the target. The caller has moved `state` out of
/// `upgrade`, so `upgrade.state` must not be read here.
fn transition(upgrade: &mut Upgrade, state: UpgradeState, event: UpgradeEvent, now: Timestamp) -> UpgradeState {
    use UpgradeState::{Failed, InFlight, Omitted, OnVersion, RollbackWaiting, Waiting};

    // An arm that returns `state` ignores the event.
    match event {
        UpgradeEvent::Blocked { waits, defer } => match state {
            Waiting(waiting) => enter::blocked(upgrade, waits, waiting.retry, defer),
            Omitted { reason, .. } if reason.is_out_of_scope() => enter::blocked(upgrade, waits, None, defer),
            RollbackWaiting { rollback, .. } => RollbackWaiting { rollback, waits },
            InFlight(_) | OnVersion(_) | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::Reopened(waits) => match state {
            OnVersion(_) | Omitted { reason: Omission::MissedWindow, .. } => enter::pending(upgrade, waits, None),
            Waiting(_) | InFlight(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::FoundOnVersion => match state {
            Waiting(_) => enter::on_version(upgrade, OnVersionCause::UpToDate, TargetHealth::default()),
            Omitted { reason, .. } if reason.is_out_of_scope() => {
                enter::on_version(upgrade, OnVersionCause::UpToDate, TargetHealth::default())
            }
            RollbackWaiting { rollback, .. } => enter::rolled_back(upgrade, *rollback),
            InFlight(_) | OnVersion(_) | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::FoundFailedBefore(cause) => match state {
            Waiting(_) | RollbackWaiting { .. } => enter::failed(FailureKind::Failed, cause),
            Omitted { reason, .. } if reason.is_out_of_scope() => enter::failed(FailureKind::Failed, cause),
            InFlight(_) | OnVersion(_) | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::Omitted(reason, waits) => match state {
            Waiting(_) | OnVersion(_) | RollbackWaiting { .. } | Omitted { .. } => Omitted { reason, waits },
            InFlight(_) | Failed(_) => state,
        },
        UpgradeEvent::Relisted => match state {
            Omitted { reason: Omission::Removed, .. } => UpgradeState::default(),
            Waiting(_) | InFlight(_) | OnVersion(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::Started(attempt) => match state {
            Waiting(waiting) => enter::in_flight(upgrade, *attempt, AttemptOrigin::Upgrade(waiting.retry)),
            Omitted { reason, .. } if reason.is_out_of_scope() => {
                enter::in_flight(upgrade, *attempt, AttemptOrigin::Upgrade(None))
            }
            RollbackWaiting { rollback, .. } => enter::in_flight(upgrade, *attempt, AttemptOrigin::Rollback(*rollback)),
            InFlight(_) | OnVersion(_) | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::Reported(report) => match state {
            InFlight(active) => in_flight::apply_report(upgrade, active, report, now),
            Waiting(_) | OnVersion(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::SlotChanged(slot) => match state {
            InFlight(active) => InFlight(Box::new(ActiveAttempt { slot, ..*active })),
            Waiting(_) | OnVersion(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::Abandoned(cause) => match state {
            InFlight(active) => closing::end(upgrade, active, AttemptEnding::Abandoned(cause), now),
            Waiting(_) | OnVersion(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::HealthObserved { health, soak_role, waits } => match state {
            OnVersion(mut on_version) => {
                on_version.health = health;
                on_version.soak_role = soak_role;
                on_version.waits = waits;
                if on_version.is_at_hop {
                    on_version.waits.push(upgrade.hop_wait());
                }
                OnVersion(on_version)
            }
            Waiting(_) | InFlight(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::FailedAfterSuccess(cause, follow_up) => match state {
            OnVersion(_) => enter::failed_after_success(upgrade, cause, follow_up),
            Waiting(_) | InFlight(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => state,
        },
        UpgradeEvent::FollowedUp(stage) => match state {
            Failed(failure) => enter::follow_up(upgrade, *failure, stage),
            Waiting(_) | InFlight(_) | OnVersion(_) | RollbackWaiting { .. } | Omitted { .. } => state,
        },
        UpgradeEvent::Retried { repair, note } => match state {
            Waiting(waiting) => enter::retried(upgrade, Retry { repair, ..waiting.retry.unwrap_or_default() }, &note),
            OnVersion(mut on_version) if on_version.soak_role != SoakRole::Counted => {
                on_version.soak_role = SoakRole::Counted;
                OnVersion(on_version)
            }
            OnVersion(ref on_version) if on_version.how == OnVersionCause::Late => {
                enter::retried(upgrade, Retry { repair, rerun: false }, &note)
            }
            InFlight(ref active) if active.attempt.stage == AttemptStage::Overdue => {
                enter::retried(upgrade, Retry { repair, rerun: false }, &note)
            }
            Failed(_) | Omitted { .. } => {
                enter::retried(upgrade, Retry { repair, rerun: must_rerun_program(upgrade) }, &note)
            }
            InFlight(_) | OnVersion(_) | RollbackWaiting { .. } => state,
        },
        UpgradeEvent::Skipped(note) => match state {
            OnVersion(_) if !upgrade.listed && upgrade.held.is_some() => enter::skipped(&note),
            OnVersion(on_version) => enter::excused_or_skipped(upgrade, on_version, &note),
            InFlight(active) if active.attempt.stage == AttemptStage::Overdue => {
                upgrade.last_attempt = Some(Box::new(Attempt { stage: AttemptStage::Ended, ..active.attempt }));
                enter::skipped(&note)
            }
            InFlight(active) if active.is_stuck_after_problem() => {
                closing::end(upgrade, active, AttemptEnding::Abandoned(enter::skip_wait(&note)), now)
            }
            Waiting(_) | RollbackWaiting { .. } | Failed(_) => enter::skipped(&note),
            Omitted { .. } if !upgrade.listed => enter::skipped(&note),
            InFlight(_) | Omitted { .. } => state,
        },
        UpgradeEvent::RollbackRequested(rollback) => match state {
            InFlight(active) => InFlight(Box::new(ActiveAttempt { next_rollback: Some(*rollback), ..*active })),
            Waiting(_) | OnVersion(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => {
                enter::rollback_waiting(upgrade, *rollback)
            }
        },
        UpgradeEvent::FailureAccepted => {
            upgrade.is_failure_accepted = true;
            state
        }
        UpgradeEvent::ClusterReplaced => match state {
            InFlight(active) => closing::end(upgrade, active, AttemptEnding::ClusterReplaced, now),
            Waiting(_) | OnVersion(_) | RollbackWaiting { .. } | Failed(_) | Omitted { .. } => {
                enter::cluster_replaced(upgrade, state, now)
            }
        },
    }
}

/// Whether the driver's program failed or its result was lost. Its work may then be unfinished, even if the target
/// reports the wanted version.
fn must_rerun_program(upgrade: &Upgrade) -> bool {
    let Some(attempt) = &upgrade.last_attempt else { return false };
    let Some(fault) = &attempt.fault else { return false };
    if attempt.hooks.failures().any(|failure| failure == fault) {
        // A hook may have kept the attempt from running the program again.
        return attempt.rerun && attempt.launch.is_none();
    }
    matches!(fault.reason, Reason::OutcomeUnknown | Reason::CommandFailed)
}
