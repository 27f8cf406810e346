//! The states of an upgrade. Each state holds only the data that is valid in that state, and the public phase is
//! derived from the state. `transition.rs` has the transitions.

use serde::{Deserialize, Serialize};

use super::attempt::{Attempt, AttemptKind, AttemptOutcome, AttemptStage};
use crate::domain::{
    health::TargetHealth,
    steering::Note,
    types::{version::Version, wait::Wait},
};

/// An upgrade's state as users see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::EnumIter)]
pub enum Phase {
    New,
    Pending,
    Deferred,
    UpToDate,
    Upgrading,
    Upgraded,
    Skipped,
    Cancelled,
    Failed,
    RollingBack,
    RolledBack,
    RollbackFailed,
}

impl Phase {
    /// Whether an attempt is still to come, unless an attempt is in flight already.
    pub fn is_waiting(self) -> bool {
        matches!(self, Self::New | Self::Pending | Self::Deferred | Self::RollingBack)
    }
}

/// The state of an upgrade. Only [`super::Upgrade::transition`] changes the state.
#[derive(Clone, Debug, PartialEq)]
pub enum UpgradeState {
    /// The next attempt has not started.
    Waiting(Waiting),
    /// An attempt is in flight.
    InFlight(Box<ActiveAttempt>),
    /// The target is on the run's version or on a hop of `via`, and its health is monitored.
    OnVersion(Box<OnVersion>),
    /// A rollback waits for a slot and for its gates.
    RollbackWaiting { rollback: Box<RollbackRequest>, waits: Vec<Wait> },
    /// The upgrade has failed, and is not tried again unless a person asks.
    Failed(Box<UpgradeFailure>),
    /// The run has ended for this target, with neither a success nor a fault of the version.
    Omitted { reason: Omission, waits: Vec<Wait> },
}

/// An upgrade that has yet to start its next hop.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Waiting {
    pub stage: WaitingStage,
    pub waits: Vec<Wait>,
    pub retry: Option<Retry>,
}

/// How far a waiting upgrade has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WaitingStage {
    /// The target has not been read yet.
    #[default]
    New,
    Pending,
    /// The wave continues without this upgrade.
    Deferred,
}

/// A person's request for another attempt. The request lasts until that attempt's start write has been applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retry {
    /// The attempt starts even if the target is unhealthy, and replaces unready pods first.
    pub repair: bool,
    /// The driver's program runs again, even if the target reports the wanted version.
    pub rerun: bool,
}

/// An attempt in flight, with its origin and its slots.
#[derive(Clone, Debug, PartialEq)]
pub struct ActiveAttempt {
    pub attempt: Attempt,
    pub origin: AttemptOrigin,
    pub slot: SlotState,
    /// The attempt's current wait.
    pub wait: Option<Wait>,
    /// A manual rollback that starts once this attempt has stopped.
    pub next_rollback: Option<RollbackRequest>,
}

/// The state that an attempt in flight came from.
#[derive(Clone, Debug, PartialEq)]
pub enum AttemptOrigin {
    /// The attempt came from `Waiting`.
    Upgrade(Option<Retry>),
    /// The attempt came from `RollbackWaiting`.
    Rollback(RollbackRequest),
    /// The attempt has failed already, and is cleaning up or watching a target that may finish late.
    Failure { kind: FailureKind, is_seen_moving: bool },
}

/// Which slots an attempt in flight occupies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotState {
    /// The attempt occupies all its slots.
    AllSlots,
    /// The attempt keeps its slot in its wave, and has to get its other slots back before it continues.
    WaveSlotOnly,
    /// The cluster is unreachable, and the wave continues without this attempt.
    Deferred,
}

/// A target that is on the version of its current hop.
#[derive(Clone, Debug, PartialEq)]
pub struct OnVersion {
    pub how: OnVersionCause,
    /// The target is on a hop of `via`, and waits there for its wave.
    pub is_at_hop: bool,
    pub health: TargetHealth,
    pub soak_role: SoakRole,
    /// The target's incident, or the reason why its health is unknown.
    pub waits: Vec<Wait>,
}

/// How a target came to be on the version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnVersionCause {
    /// An attempt has upgraded the target.
    Upgraded,
    /// The target was on the version already, or was returned to the previous version as the fleet file asked.
    UpToDate,
    /// The target finished by itself after its deadline, which still counts as a failure.
    Late,
}

/// Whether an upgraded target's health counts for its run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SoakRole {
    #[default]
    Counted,
    /// The target was unreachable for `deferAfter`, so its wave's soak continues without it.
    Deferred,
    /// Excused by `skip`. The target is left out of the soak, blocks no other upgrade, and is never failed.
    Excused,
}

/// A request to roll a target back to an earlier version.
#[derive(Clone, Debug, PartialEq)]
pub struct RollbackRequest {
    pub note: Note,
    pub from: Version,
    pub to: Version,
    /// An urgent rollback ignores windows and freezes.
    pub ignores_schedule: bool,
    /// The failure that caused an automatic rollback. `None` for a manual rollback.
    pub cause: Option<Wait>,
}

/// An upgrade that has failed, whether or not its target was rolled back.
#[derive(Clone, Debug, PartialEq)]
pub struct UpgradeFailure {
    pub kind: FailureKind,
    pub cause: Wait,
    /// Set when a target has failed after its attempt had succeeded.
    pub follow_up: Option<FollowUp>,
}

/// Whether a failed upgrade was rolled back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    Failed,
    RolledBack,
    RollbackFailed,
}

/// The action that a failure on probation still requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FollowUp {
    /// Annotate the target with the failed version.
    MarkFailed,
    /// Start the automatic rollback.
    RollBack,
}

/// Why a run leaves a target out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Omission {
    /// The target runs a later version.
    OnLaterVersion,
    /// The target is not on the rollout's `from` version.
    NotFrom,
    /// The driver's selector matches nothing in this cluster.
    NoMatch,
    /// A person has skipped the target.
    Skipped,
    /// `startWithin` ran out.
    MissedWindow,
    /// The run was aborted, rolled back or superseded.
    Cancelled,
    /// The fleet file no longer selects the target.
    Removed,
}

impl Omission {
    /// Whether the run does not apply to the target in its current state, but may apply once the target changes.
    pub fn is_out_of_scope(self) -> bool {
        matches!(self, Self::OnLaterVersion | Self::NotFrom | Self::NoMatch)
    }
}

impl FailureKind {
    pub fn outcome(self) -> AttemptOutcome {
        match self {
            Self::Failed => AttemptOutcome::Failed,
            Self::RolledBack => AttemptOutcome::RolledBack,
            Self::RollbackFailed => AttemptOutcome::RollbackFailed,
        }
    }

    fn phase(self) -> Phase {
        match self {
            Self::Failed => Phase::Failed,
            Self::RolledBack => Phase::RolledBack,
            Self::RollbackFailed => Phase::RollbackFailed,
        }
    }
}

impl RollbackRequest {
    pub fn is_automatic(&self) -> bool {
        self.cause.is_some()
    }
}

impl Default for UpgradeState {
    fn default() -> Self {
        Self::Waiting(Waiting::default())
    }
}

impl UpgradeState {
    pub fn phase(&self) -> Phase {
        match self {
            Self::Waiting(waiting) => match waiting.stage {
                WaitingStage::New => Phase::New,
                WaitingStage::Pending => Phase::Pending,
                WaitingStage::Deferred => Phase::Deferred,
            },
            Self::InFlight(active) => active.phase(),
            Self::OnVersion(on_version) if on_version.is_at_hop => Phase::Pending,
            Self::OnVersion(on_version) => match on_version.how {
                OnVersionCause::Upgraded | OnVersionCause::Late => Phase::Upgraded,
                OnVersionCause::UpToDate => Phase::UpToDate,
            },
            Self::RollbackWaiting { .. } => Phase::RollingBack,
            Self::Failed(failure) => failure.kind.phase(),
            Self::Omitted { reason, .. } => match reason {
                Omission::OnLaterVersion | Omission::NotFrom | Omission::NoMatch | Omission::Skipped => Phase::Skipped,
                Omission::MissedWindow => Phase::Failed,
                Omission::Cancelled | Omission::Removed => Phase::Cancelled,
            },
        }
    }

    /// The fault that led to this state.
    pub fn cause(&self) -> Option<&Wait> {
        match self {
            Self::InFlight(active) => active.attempt.fault.as_ref(),
            Self::RollbackWaiting { rollback, .. } => rollback.cause.as_ref(),
            Self::Failed(failure) => Some(&failure.cause),
            Self::Waiting(_) | Self::OnVersion(_) | Self::Omitted { .. } => None,
        }
    }

    /// The current waits of the upgrade, or the reason why the run leaves the target out.
    pub fn current_waits(&self) -> &[Wait] {
        match self {
            Self::Waiting(Waiting { waits, .. })
            | Self::RollbackWaiting { waits, .. }
            | Self::Omitted { waits, .. } => waits,
            Self::InFlight(active) => active.wait.as_slice(),
            Self::OnVersion(on_version) => &on_version.waits,
            Self::Failed(_) => &[],
        }
    }
}

impl ActiveAttempt {
    fn phase(&self) -> Phase {
        if let AttemptOrigin::Failure { kind, .. } = self.origin {
            return kind.phase();
        }
        let is_rolling_back = matches!(
            self.attempt.stage,
            AttemptStage::RollingBack
                | AttemptStage::CleaningUp(AttemptOutcome::RolledBack | AttemptOutcome::RollbackFailed)
                | AttemptStage::Closing(AttemptOutcome::RolledBack | AttemptOutcome::RollbackFailed)
        );
        if self.slot == SlotState::Deferred {
            Phase::Deferred
        } else if is_rolling_back || self.attempt.kind != AttemptKind::Upgrade {
            Phase::RollingBack
        } else {
            Phase::Upgrading
        }
    }

    /// Whether the attempt has given up some or all of its slots.
    pub fn has_released_slots(&self) -> bool {
        self.slot != SlotState::AllSlots
    }
}
