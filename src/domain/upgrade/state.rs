//! The states of an upgrade. Each holds only the data that is valid in it, and the public phase is derived from it.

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
    /// Unless an attempt is in flight, one is still to come.
    pub fn is_waiting(self) -> bool {
        matches!(self, Self::New | Self::Pending | Self::Deferred | Self::RollingBack)
    }
}

/// Where an upgrade stands. Only [`super::Upgrade::transition`] changes it.
#[derive(Clone, Debug, PartialEq)]
pub enum UpgradeState {
    Waiting(Waiting),
    InFlight(Box<ActiveAttempt>),
    /// The target is on the version, or at a stop of `via`, and its health is watched.
    Arrived(Box<Arrived>),
    /// A rollback waits for its slot and its gates.
    RollbackWaiting {
        rollback: Box<RollbackRequest>,
        waits: Vec<Wait>,
    },
    Failed(Box<UpgradeFailure>),
    /// The run ended for this target, with neither a success nor a fault of the version.
    Omitted {
        reason: Omission,
        waits: Vec<Wait>,
    },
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
    /// Its wave goes on without it.
    Deferred,
}

/// A person's request for another attempt. It lasts until that attempt's first write has landed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retry {
    /// Health is no condition of the start, and unready pods are replaced first.
    pub repair: bool,
    /// The driver's program runs again, whatever the versions say.
    pub rerun: bool,
}

/// An attempt in flight.
#[derive(Clone, Debug, PartialEq)]
pub struct ActiveAttempt {
    pub attempt: Attempt,
    pub origin: AttemptOrigin,
    pub slot: SlotState,
    /// What the attempt waits for now.
    pub wait: Option<Wait>,
    /// A person's rollback, which begins once this attempt has stopped.
    pub next_rollback: Option<RollbackRequest>,
}

/// The state that an attempt in flight came from.
#[derive(Clone, Debug, PartialEq)]
pub enum AttemptOrigin {
    Upgrade(Option<Retry>),
    Rollback(RollbackRequest),
    /// The attempt has failed already. It cleans up, or watches a target that may finish late.
    Failure {
        kind: FailureKind,
        is_seen_moving: bool,
    },
}

/// Which slots an attempt in flight holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotState {
    Held,
    /// It keeps its place in its wave, and needs its other slots back before it goes on.
    Parked,
    /// Its cluster is unreachable, and its wave goes on without it.
    Deferred,
}

/// A target that is on the version of its present hop.
#[derive(Clone, Debug, PartialEq)]
pub struct Arrived {
    pub how: Arrival,
    /// It is at a stop of `via`, and waits there for its wave.
    pub is_at_hop: bool,
    pub health: TargetHealth,
    pub soak_role: SoakRole,
    /// Its incident, or why its health is unknown.
    pub waits: Vec<Wait>,
}

/// How a target came to be on the version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arrival {
    Upgraded,
    UpToDate,
    /// It finished by itself after its deadline, which still counts as a failure.
    Late,
}

/// Whether an upgraded target's health counts for its run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SoakRole {
    #[default]
    Counted,
    /// It was unreachable for `deferAfter`, so its wave's soak goes on without it.
    Deferred,
    /// By `skip`. It is left out of the soak, holds nothing, and is never failed.
    Excused,
}

/// A request to take a target back to an earlier version.
#[derive(Clone, Debug, PartialEq)]
pub struct RollbackRequest {
    pub note: Note,
    pub from: Version,
    pub to: Version,
    /// It waits for no window or freeze.
    pub is_urgent: bool,
    /// The failure that an automatic rollback answers. `None` if a person asked.
    pub cause: Option<Wait>,
}

/// An upgrade that has failed, whether or not its target was taken back.
#[derive(Clone, Debug, PartialEq)]
pub struct UpgradeFailure {
    pub kind: FailureKind,
    pub cause: Wait,
    /// Set when a target has failed after its attempt had ended well.
    pub follow_up: Option<FollowUp>,
}

/// Where a failure has left the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    Failed,
    RolledBack,
    RollbackFailed,
}

/// What is still to be done about a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FollowUp {
    MarkFailed,
    RollBack,
}

/// Why a run leaves a target out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Omission {
    /// The target runs a later version.
    AheadOfTarget,
    NotFrom,
    /// The driver's selector matches nothing in this cluster.
    NoMatch,
    /// By a person.
    Skipped,
    /// `startWithin` ran out.
    MissedWindow,
    /// The run was aborted, rolled back or superseded.
    Cancelled,
    /// The fleet file no longer asks for it.
    Removed,
}

impl Omission {
    /// The run does not apply to the target as it is now, and may once the target changes.
    pub fn is_out_of_scope(self) -> bool {
        matches!(self, Self::AheadOfTarget | Self::NotFrom | Self::NoMatch)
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
            Self::InFlight(flight) => flight.phase(),
            Self::Arrived(arrived) if arrived.is_at_hop => Phase::Pending,
            Self::Arrived(arrived) => match arrived.how {
                Arrival::Upgraded | Arrival::Late => Phase::Upgraded,
                Arrival::UpToDate => Phase::UpToDate,
            },
            Self::RollbackWaiting { .. } => Phase::RollingBack,
            Self::Failed(failure) => failure.kind.phase(),
            Self::Omitted { reason: why, .. } => match why {
                Omission::AheadOfTarget | Omission::NotFrom | Omission::NoMatch | Omission::Skipped => Phase::Skipped,
                Omission::MissedWindow => Phase::Failed,
                Omission::Cancelled | Omission::Removed => Phase::Cancelled,
            },
        }
    }

    /// The fault that has brought it into this state.
    pub fn cause(&self) -> Option<&Wait> {
        match self {
            Self::InFlight(flight) => flight.attempt.fault.as_ref(),
            Self::RollbackWaiting { rollback, .. } => rollback.cause.as_ref(),
            Self::Failed(failure) => Some(&failure.cause),
            Self::Waiting(_) | Self::Arrived(_) | Self::Omitted { .. } => None,
        }
    }

    /// What it waits for now, or why it was left out.
    pub fn current_waits(&self) -> &[Wait] {
        match self {
            Self::Waiting(Waiting { waits, .. })
            | Self::RollbackWaiting { waits, .. }
            | Self::Omitted { waits, .. } => waits,
            Self::InFlight(flight) => flight.wait.as_slice(),
            Self::Arrived(arrived) => &arrived.waits,
            Self::Failed(_) => &[],
        }
    }
}

impl ActiveAttempt {
    fn phase(&self) -> Phase {
        if let AttemptOrigin::Failure { kind, .. } = self.origin {
            return kind.phase();
        }
        let has_turned_back = matches!(
            self.attempt.stage,
            AttemptStage::Back | AttemptStage::Tidying(AttemptOutcome::RolledBack | AttemptOutcome::RollbackFailed)
        );
        if self.slot == SlotState::Deferred {
            Phase::Deferred
        } else if has_turned_back || self.attempt.kind != AttemptKind::Upgrade {
            Phase::RollingBack
        } else {
            Phase::Upgrading
        }
    }

    pub fn is_parked(&self) -> bool {
        self.slot != SlotState::Held
    }
}
