//! An upgrade: one run on one target.

mod flight;

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    attempt::{Attempt, Stage},
    ladder::Ladder,
    legacy::Legacy,
    names::{RunNumber, UpgradeId, WaveName},
    schedule::Errand,
    steering::Note,
    version::{Stream, Version},
    wait::{Reason, Wait},
};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::EnumIter, utoipa::ToSchema,
)]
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Upgrade {
    pub id: UpgradeId,
    pub run: RunNumber,
    /// Goes up by one with each commit; the store refuses any other number.
    pub revision: u32,
    /// Whether the fleet file selects this target.
    pub listed: bool,
    pub wave: WaveName,
    pub phase: Phase,
    /// Everything that it waits for, or why it ended. The first is its reason.
    pub waits: Vec<Wait>,
    /// Where its present hop begins.
    pub from: Option<Version>,
    pub to: Version,
    #[serde(default)]
    pub ladder: Ladder,
    pub running: Option<Version>,
    /// A change of fleetup's that could not be put back yet.
    pub held: Option<String>,
    /// The target's own word for how it stands, if it has one.
    #[serde(default)]
    pub state: Option<String>,
    /// What is likely to go wrong, and holds nothing.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// People have been told so, which happens once in a run.
    #[serde(default)]
    pub was_delayed: bool,
    /// Of the settings through which the target was last seen.
    pub fingerprint: String,
    /// The [`super::rollout::Rules::settings`] under which it was last seen.
    pub settings: String,
    /// A person has asked for another try, which has not begun to write yet.
    pub retry: Option<Retry>,
    /// A person has asked for the way back, which has not ended yet.
    pub recalled: Option<Recall>,
    /// The stage at which its attempt is to be taken up again, after it went bad in soak.
    pub owed: Option<Stage>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub legacy: Option<Legacy>,
    /// The latest attempt of this run.
    pub attempt: Option<Attempt>,
    /// The three below are the target's memory, and pass from run to run.
    pub last_move: Option<Move>,
    pub last_result: Option<LastResult>,
    pub rollback_failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Retry {
    Plain,
    /// Health is no condition, and unready parts are replaced first.
    Repair,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recall {
    pub note: Note,
    pub to: Version,
    /// The target had failed, so no window holds its way back.
    pub is_rescue: bool,
}

/// A move that was not taken back. Going to its `from` is a rollback, and no downgrade.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub run: RunNumber,
    pub from: Version,
    pub to: Version,
    pub saved: Arc<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastResult {
    pub from: Version,
    pub to: Version,
    pub succeeded: bool,
    /// Those that fired during the attempt. `None` until they could be read.
    pub alerts: Option<Vec<String>>,
    pub started_at: Timestamp,
    pub completed_at: Timestamp,
}

impl Upgrade {
    pub fn new(id: UpgradeId, run: RunNumber, wave: WaveName, to: Version, earlier: Option<&Self>) -> Self {
        Self {
            id,
            run,
            revision: 0,
            listed: true,
            wave,
            phase: Phase::New,
            waits: Vec::new(),
            from: None,
            ladder: Ladder::default(),
            to,
            running: earlier.and_then(|earlier| earlier.running.clone()),
            held: earlier.and_then(|earlier| earlier.held.clone()),
            state: earlier.and_then(|earlier| earlier.state.clone()),
            warnings: Vec::new(),
            was_delayed: false,
            fingerprint: String::new(),
            settings: String::new(),
            retry: None,
            recalled: None,
            owed: None,
            legacy: None,
            attempt: None,
            last_move: earlier.and_then(|earlier| earlier.last_move.clone()),
            last_result: earlier.and_then(|earlier| earlier.last_result.clone()),
            rollback_failed: earlier.is_some_and(|earlier| earlier.rollback_failed),
        }
    }

    pub fn reason(&self) -> Option<Reason> {
        self.waits.first().map(|wait| wait.reason)
    }

    /// The version that its present hop ends on.
    pub fn hop(&self) -> &Version {
        self.ladder.ahead.first().unwrap_or(&self.to)
    }

    /// It has reached a stop, and waits there for its wave.
    pub fn is_resting(&self) -> bool {
        self.ladder.is_at_stop && self.phase == Phase::Pending
    }

    /// It has failed, and its target still moves.
    pub fn is_overdue(&self) -> bool {
        self.in_flight().is_some_and(|attempt| attempt.stage == Stage::Overdue)
    }

    /// Of its present hop.
    pub fn stream(&self) -> Stream {
        self.from.as_ref().map_or(Stream::Unknown, |from| from.stream_to(self.hop()))
    }

    /// The attempt that holds a slot.
    pub fn in_flight(&self) -> Option<&Attempt> {
        self.attempt.as_ref().filter(|attempt| attempt.stage != Stage::Ended)
    }

    pub fn is_shown(&self) -> bool {
        self.listed || self.in_flight().is_some()
    }

    /// It has yet to start, or to start on its way back.
    pub fn is_waiting(&self) -> bool {
        self.phase.is_waiting() && self.in_flight().is_none()
    }

    /// It waits only for Admission and the clock.
    pub fn is_ready(&self) -> bool {
        let is_clear = !self.waits.is_empty() && self.waits.iter().all(|wait| wait.reason.is_gate());
        self.is_waiting() && !self.is_resting() && is_clear
    }

    /// Unreachable, or unhealthy before our write: in time it may be left behind.
    pub fn is_stuck(&self) -> bool {
        self.recalled.is_none()
            && !self.is_resting()
            && match self.in_flight() {
                Some(attempt) => attempt.stage == Stage::Forward && self.reason() == Some(Reason::Unreachable),
                None => self.is_waiting() && self.reason().is_some_and(Reason::is_ailment),
            }
    }

    pub fn is_proven(&self) -> bool {
        matches!(self.phase, Phase::Upgraded | Phase::UpToDate)
    }

    /// The run does not apply to it, as things stand.
    pub fn is_excused(&self) -> bool {
        self.phase == Phase::Skipped
            && matches!(self.reason(), Some(Reason::AheadOfTarget | Reason::NotFrom | Reason::NoMatch))
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.phase, Phase::Failed | Phase::RolledBack | Phase::RollbackFailed)
    }

    /// fleetup has set it to this run's version, and has not taken that back.
    pub fn has_moved(&self) -> bool {
        self.last_move.as_ref().is_some_and(|last| last.run == self.run)
    }

    /// A rollback of the whole run has yet to take it back.
    pub fn is_to_go_back(&self) -> bool {
        self.has_moved() && self.phase != Phase::RollbackFailed && self.reason() != Some(Reason::Skipped)
    }

    /// The version that its next attempt is for.
    pub fn goal(&self) -> &Version {
        self.recalled.as_ref().map_or(self.hop(), |recall| &recall.to)
    }

    pub fn errand(&self) -> Errand {
        self.recalled.as_ref().map_or(Errand::Forward, |it| if it.is_rescue { Errand::Rescue } else { Errand::Recall })
    }

    /// True from the moment a fault is confirmed, so that nothing starts during the rollback.
    pub fn spends_budget(&self) -> bool {
        match self.phase {
            Phase::Failed => self.reason() != Some(Reason::WindowBreached),
            Phase::RolledBack | Phase::RollbackFailed => true,
            _ => self.recalled.is_some() || self.in_flight().is_some_and(|attempt| attempt.fault.is_some()),
        }
    }

    pub fn enter(&mut self, phase: Phase, waits: impl IntoIterator<Item = Wait>) {
        self.phase = phase;
        self.waits = waits.into_iter().collect();
    }

    /// Ends its present hop well. Only the last one gives it this phase.
    pub fn arrive(&mut self, phase: Phase) {
        if self.ladder.ahead.is_empty() {
            return self.enter(phase, None);
        }
        (self.ladder.is_at_stop, self.ladder.origin) = (true, self.ladder.origin.take().or(self.from.clone()));
        self.enter(Phase::Pending, [self.stop_wait()]);
    }

    pub fn stop_wait(&self) -> Wait {
        Wait::new(Reason::Soaking, format!("it is at the stop {}, until its wave has soaked there", self.hop()))
    }

    /// Its last attempt stays in the history.
    pub fn start_over(&mut self, waits: impl IntoIterator<Item = Wait>) {
        (self.attempt, self.ladder.is_at_stop) = (None, false);
        self.enter(if self.recalled.is_some() { Phase::RollingBack } else { Phase::Pending }, waits);
    }

    pub fn recall(&mut self, note: Note) {
        let Some(last) = &self.last_move else { return };
        let wait = Wait::new(Reason::InProgress, format!("to be rolled back to {}, as asked {note}", last.from));
        let is_rescue = self.has_failed() && self.spends_budget();
        (self.recalled, self.retry, self.owed) = (Some(Recall { note, to: last.from.clone(), is_rescue }), None, None);
        self.start_over([wait]);
    }

    /// Ends the way back that a person asked for.
    pub fn finish_recall(&mut self) {
        if let Some(Recall { note, to, .. }) = self.recalled.take() {
            (self.last_move, self.rollback_failed) = (None, false);
            self.enter(
                Phase::RolledBack,
                [Wait::new(Reason::Recalled, format!("rolled back to {to}, as asked {note}"))],
            );
        }
    }

    pub fn cancel(&mut self, why: Wait) {
        if self.is_waiting() {
            self.recalled = None;
            self.enter(Phase::Cancelled, [why]);
        }
    }
}
