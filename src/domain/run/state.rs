//! The state machine of a run. No arm is a catch-all, so the compiler points at every place that a new state or event
//! has to be handled in.

use serde::{Deserialize, Serialize};

use crate::domain::{
    steering::Note,
    types::{
        version::Version,
        wait::{Reason, Wait},
    },
};

/// A run's state as users see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
pub enum RunPhase {
    Progressing,
    Paused,
    Halted,
    RollingBack,
    RolledBack,
    Aborted,
    Superseded,
    Completed,
    Incomplete,
}

/// The state of a run, which [`transition`] changes.
#[derive(Clone, Debug, PartialEq)]
pub enum RunState {
    /// The version was halted, rolled back or left unhealthy in an earlier run, so nothing starts until `retry`.
    FailedBefore(Wait),
    Forward(ForwardStatus),
    /// `is_bad` is set if the run was halted or rolling back when it was aborted.
    Aborted {
        note: Note,
        is_bad: bool,
    },
    RollingBack(RunRollback, RollbackStatus),
    Superseded,
}

/// The progress of a run that has been neither aborted nor rolled back.
#[derive(Clone, Debug, PartialEq)]
pub enum ForwardStatus {
    Progressing(Option<Wait>),
    Paused(Wait),
    Halted(Wait),
    Completed(Option<Wait>),
    Incomplete(Option<Wait>),
}

/// The progress of a run's rollback.
#[derive(Clone, Debug, PartialEq)]
pub enum RollbackStatus {
    Running,
    Halted(Wait),
    /// Some targets stay on the version.
    Partial,
    Done,
}

/// A manual rollback of a whole run. The last wave goes first.
#[derive(Clone, Debug, PartialEq)]
pub struct RunRollback {
    pub note: Note,
    /// Without this, each target goes back to the version that it had before the run.
    pub to: Option<Version>,
    /// Set by `--now`: even healthy targets wait for no window or freeze.
    pub ignores_schedule: bool,
}

/// Something that has happened to a run. An event that does not apply to the current state changes nothing.
#[derive(Clone, Debug)]
pub enum RunEvent {
    /// Admission has worked out both statuses. The state takes the status of its own direction.
    Reviewed(ForwardStatus, RollbackStatus),
    Paused(Wait),
    Resumed,
    Retried,
    Aborted(Note),
    RollbackRequested(RunRollback),
    Superseded,
}

pub(super) fn transition(state: RunState, event: RunEvent) -> RunState {
    use RunState::{Aborted, FailedBefore, Forward, RollingBack, Superseded};

    match event {
        RunEvent::Reviewed(forward, rollback_status) => match state {
            Forward(_) => Forward(forward),
            RollingBack(rollback, _) => RollingBack(rollback, rollback_status),
            FailedBefore(_) | Aborted { .. } | Superseded => state,
        },
        RunEvent::Paused(wait) => match state {
            Forward(ForwardStatus::Progressing(_)) => Forward(ForwardStatus::Paused(wait)),
            FailedBefore(_) | Forward(_) | Aborted { .. } | RollingBack(..) | Superseded => state,
        },
        RunEvent::Resumed => match state {
            Forward(ForwardStatus::Paused(_)) => Forward(ForwardStatus::Progressing(None)),
            FailedBefore(_) | Forward(_) | Aborted { .. } | RollingBack(..) | Superseded => state,
        },
        RunEvent::Retried => match state {
            FailedBefore(_) => Forward(ForwardStatus::Progressing(None)),
            Forward(_) | Aborted { .. } | RollingBack(..) | Superseded => state,
        },
        RunEvent::Aborted(note) => match state {
            FailedBefore(_) | Forward(_) | Aborted { .. } | RollingBack(..) => {
                Aborted { note, is_bad: state.shows_bad_version() }
            }
            Superseded => state,
        },
        RunEvent::RollbackRequested(rollback) => match state {
            FailedBefore(_) | Forward(_) | Aborted { .. } | RollingBack(..) => {
                RollingBack(rollback, RollbackStatus::Running)
            }
            Superseded => state,
        },
        RunEvent::Superseded => Superseded,
    }
}

/// The direction in which a run's upgrades may move.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Direction {
    #[default]
    Forward,
    Aborted(Note),
    RollingBack(RunRollback),
}

impl RunState {
    pub fn phase(&self) -> RunPhase {
        match self {
            Self::Forward(ForwardStatus::Progressing(_)) => RunPhase::Progressing,
            Self::Forward(ForwardStatus::Paused(_)) => RunPhase::Paused,
            Self::Forward(ForwardStatus::Completed(_)) => RunPhase::Completed,
            Self::FailedBefore(_)
            | Self::Forward(ForwardStatus::Halted(_))
            | Self::RollingBack(_, RollbackStatus::Halted(_)) => RunPhase::Halted,
            Self::Forward(ForwardStatus::Incomplete(_)) | Self::RollingBack(_, RollbackStatus::Partial) => {
                RunPhase::Incomplete
            }
            Self::RollingBack(_, RollbackStatus::Running) => RunPhase::RollingBack,
            Self::RollingBack(_, RollbackStatus::Done) => RunPhase::RolledBack,
            Self::Aborted { .. } => RunPhase::Aborted,
            Self::Superseded => RunPhase::Superseded,
        }
    }

    /// Why the run is in its phase, if that needs explaining.
    pub fn wait(&self) -> Option<Wait> {
        use ForwardStatus::{Completed, Halted, Incomplete, Paused, Progressing};

        match self {
            Self::FailedBefore(wait)
            | Self::Forward(Paused(wait) | Halted(wait))
            | Self::RollingBack(_, RollbackStatus::Halted(wait)) => Some(wait.clone()),
            Self::Forward(Progressing(wait) | Completed(wait) | Incomplete(wait)) => wait.clone(),
            Self::Aborted { .. } | Self::RollingBack(..) | Self::Superseded => self.direction().stop_reason(),
        }
    }

    pub fn direction(&self) -> Direction {
        match self {
            Self::FailedBefore(_) | Self::Forward(_) | Self::Superseded => Direction::Forward,
            Self::Aborted { note, .. } => Direction::Aborted(note.clone()),
            Self::RollingBack(rollback, _) => Direction::RollingBack(rollback.clone()),
        }
    }

    /// Whether a run that ends in this state leaves its version marked as bad.
    pub fn shows_bad_version(&self) -> bool {
        match self {
            Self::FailedBefore(_) | Self::RollingBack(..) => true,
            Self::Forward(status) => matches!(status, ForwardStatus::Halted(_)),
            Self::Aborted { is_bad, .. } => *is_bad,
            Self::Superseded => false,
        }
    }
}

impl Direction {
    /// Why no more upgrades of the run move forward.
    pub fn stop_reason(&self) -> Option<Wait> {
        match self {
            Self::Forward => None,
            Self::Aborted(note) => Some(Wait::new(Reason::Aborted, format!("the run was aborted {note}"))),
            Self::RollingBack(RunRollback { note, .. }) => {
                Some(Wait::new(Reason::Aborted, format!("the run was rolled back {note}")))
            }
        }
    }
}
