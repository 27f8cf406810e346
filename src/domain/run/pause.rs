//! Which pause or abort of a run holds an upgrade. Between a rollback and a pause or abort, the later command wins.

use jiff::Timestamp;

use super::{Direction, Run, RunRollback};
use crate::domain::{
    types::wait::{Reason, Wait},
    upgrade::Upgrade,
};

/// The pause that follows when an edit of the fleet file removes guards.
#[derive(Clone, Debug, PartialEq)]
pub struct RemovedGuards {
    pub since: Timestamp,
    /// Names the guards, and the ways to lift the pause.
    pub message: String,
}

impl Run {
    /// The run's own pause: by a command, by the fleet file, or for removed guards.
    pub fn current_pause(&self) -> Option<Wait> {
        self.pause_since(Timestamp::MIN)
    }

    /// The pause that took effect at `since` or later.
    pub fn pause_since(&self, since: Timestamp) -> Option<Wait> {
        if let Some(guards) = self.removed_guards.as_ref().filter(|guards| guards.since >= since) {
            return Some(Wait::new(Reason::GuardRemoved, &guards.message));
        }
        if let Some(note) = self.paused.as_ref().filter(|note| note.at >= since) {
            let message = format!("paused {note}; go on with `fleetup resume {}`", self.rollout);
            return Some(Wait::new(Reason::Paused, message));
        }
        if self.paused_in_file? < since {
            return None;
        }
        let message = if self.listed {
            "the fleet file has `paused: true`"
        } else {
            "the rollout was paused when it left the fleet file; put the rollout back to resume"
        };
        Some(Wait::new(Reason::Paused, message))
    }

    /// The pause that holds this upgrade. People pause first and then roll back, so only a later pause holds a manual
    /// rollback. No pause of a run holds an automatic rollback.
    pub fn pause_for(&self, upgrade: &Upgrade) -> Option<Wait> {
        match upgrade.rollback() {
            None => self.current_pause().or_else(|| self.block_for(upgrade)),
            Some(rollback) if rollback.is_automatic() => None,
            Some(rollback) => self.pause_since(rollback.note.at),
        }
    }

    /// A blocked version holds the run's attempts in flight as a pause does.
    fn block_for(&self, upgrade: &Upgrade) -> Option<Wait> {
        self.blocked.clone().filter(|_| upgrade.run == self.number)
    }

    /// The times of the run's pauses, and of its abort or rollback.
    pub fn steered_at(&self) -> impl Iterator<Item = Timestamp> {
        let stopped_at = match self.direction() {
            Direction::Forward => None,
            Direction::Aborted(note) | Direction::RollingBack(RunRollback { note, .. }) => Some(note.at),
        };
        let paused_at = self.paused.as_ref().map(|note| note.at);
        let guards_removed_at = self.removed_guards.as_ref().map(|guards| guards.since);
        [stopped_at, paused_at, self.paused_in_file, guards_removed_at].into_iter().flatten()
    }
}

impl Direction {
    /// Why this upgrade may neither start nor continue. Only a later abort stops a manual rollback, and nothing stops
    /// an automatic rollback.
    pub fn stop_reason_for(&self, upgrade: &Upgrade) -> Option<Wait> {
        let Some(rollback) = upgrade.rollback() else { return self.stop_reason() };
        let is_aborted_later = matches!(self, Self::Aborted(note) if note.at > rollback.note.at);
        if is_aborted_later && !rollback.is_automatic() { self.stop_reason() } else { None }
    }
}
