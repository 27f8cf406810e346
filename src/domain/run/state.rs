//! The state machine of a run. Every arm names its states, so a new state or event does not compile unnoticed.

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

/// Where a run stands. Only [`transition`] changes it.
#[derive(Clone, Debug, PartialEq)]
pub enum RunState {
    /// The version went wrong in an earlier run, so nothing starts until `retry`.
    FailedBefore(Wait),
    Forward(ForwardStatus),
    /// With `is_bad`, the run was halted or rolling back at the time.
    Aborted {
        note: Note,
        is_bad: bool,
    },
    RollingBack(RunRollback, RollbackStatus),
    Superseded,
}

/// How the upgrades of a run that goes forward stand.
#[derive(Clone, Debug, PartialEq)]
pub enum ForwardStatus {
    Progressing(Option<Wait>),
    Paused(Wait),
    Halted(Wait),
    Completed(Option<Wait>),
    Incomplete(Option<Wait>),
}

/// How the upgrades of a run that goes back stand.
#[derive(Clone, Debug, PartialEq)]
pub enum RollbackStatus {
    Running,
    Halted(Wait),
    /// Some targets stay on the version.
    Partial,
    Done,
}

/// A person's rollback of a whole run. The last wave goes first.
#[derive(Clone, Debug, PartialEq)]
pub struct RunRollback {
    pub note: Note,
    /// By default each target goes to the version that the run found it on.
    pub to: Option<Version>,
    /// Healthy targets wait for no window or freeze either.
    pub ignores_schedule: bool,
}

/// Something that has happened to a run. An event that does not fit the present state changes nothing.
#[derive(Clone, Debug)]
pub enum RunEvent {
    /// Admission has counted the run's upgrades, in both directions.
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
        RunEvent::Reviewed(forward, back) => match state {
            Forward(_) => Forward(forward),
            RollingBack(rollback, _) => RollingBack(rollback, back),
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

/// Which way a run's upgrades may move.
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
    /// Why nothing more moves forward.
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
