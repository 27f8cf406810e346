//! The `stableFor` clock of an attempt. Churn neither restarts it nor counts towards the deadline.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::{
    health::{Instance, InstanceState, InstanceTracker},
    schedule::time_after,
    spec::rollout::AttemptPolicy,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stability {
    /// The parts that have to turn ready before the clock starts. `None` until no part is missing.
    awaited: Option<BTreeSet<String>>,
    /// How much of `stableFor` has passed, once it has begun.
    held: Option<Duration>,
    /// For how long most parts have not been ready. That time does not count.
    mostly_down: Option<Duration>,
    /// A part has been starting or missing for `failAfter`.
    is_stuck: bool,
    /// The observed time of the last reading.
    read_at: Option<Duration>,
    parts: InstanceTracker,
}

/// What one reading of the parts means.
pub enum Stable {
    /// `stableFor` has not begun, because of this part.
    NotYet(String),
    /// It is over in `left`, unless `paused` says why it stands still. Read again after `within`.
    Counting { left: Duration, paused: Option<String>, within: Duration },
    /// It has to begin again.
    Broken(String),
}

impl Stability {
    pub fn has_begun(&self) -> bool {
        self.held.is_some()
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    pub fn add_time(&mut self, gap: Duration) {
        if let Some(clock) = self.mostly_down.as_mut().or(self.held.as_mut()) {
            *clock += gap;
        }
    }

    /// Stops the clock, and returns the time that this wastes if it was running.
    pub fn reset(&mut self) -> Option<Duration> {
        self.awaited = None;
        let down = self.mostly_down.take().unwrap_or_default();
        self.held.take().map(|held| held + down)
    }

    /// Takes a reading in which no part is failing. `observed` is the attempt's observed time.
    pub fn read(&mut self, parts: &[Instance], terms: &AttemptPolicy, observed: Duration) -> Stable {
        let elapsed = self.read_at.replace(observed).map_or(Duration::ZERO, |then| observed.saturating_sub(then));
        let tolerated = terms.restart_tolerance.resolve(parts.len());
        let restarts = self.parts.observe_restarts(parts, tolerated, time_after(Timestamp::UNIX_EPOCH, observed));
        let slowest = self.parts.observe_unready(parts, elapsed);
        let problem = slowest.and_then(|(part, _)| part.unready_reason()).unwrap_or_default();
        let unready_for = slowest.map(|(_, lasted)| lasted);
        self.is_stuck = unready_for.is_some_and(|lasted| lasted >= terms.fail_after());

        if !self.has_begun() {
            if let Some(why) = self.await_parts(parts) {
                return Stable::NotYet(why);
            }
        } else if let Some(restarts) = restarts {
            return Stable::Broken(restarts);
        } else if self.is_stuck || self.mostly_down.is_some_and(|lasted| lasted >= terms.fail_after()) {
            return Stable::Broken(problem.to_owned());
        }

        let left = terms.stable_for.saturating_sub(*self.held.get_or_insert_default());
        let unready = parts.iter().filter(|part| !part.is_ready()).count();
        let until_stuck = unready_for.map_or(Duration::MAX, |lasted| terms.fail_after().saturating_sub(lasted));
        if unready * 2 > parts.len() {
            self.mostly_down.get_or_insert_default();
            Stable::Counting { left, paused: Some(problem.to_owned()), within: until_stuck }
        } else {
            self.mostly_down = None;
            Stable::Counting { left, paused: None, within: left.min(until_stuck) }
        }
    }

    /// The problem of a part that was there when the last old one had gone, and has not been ready since.
    fn await_parts(&mut self, parts: &[Instance]) -> Option<String> {
        // The replacement of a part that never turned ready has to be awaited in its place.
        self.awaited.take_if(|awaited| awaited.iter().any(|id| parts.iter().all(|part| part.id != *id)));
        let unready = || parts.iter().filter(|part| !part.is_ready());
        if self.awaited.is_none()
            && let Some(missing) = unready().find(|part| matches!(part.state, InstanceState::Missing(_)))
        {
            return missing.unready_reason().map(String::from);
        }
        let is_awaited = |part: &&Instance| self.awaited.as_ref().is_none_or(|awaited| awaited.contains(&part.id));
        let remaining: Vec<_> = unready().filter(is_awaited).collect();
        self.awaited = Some(remaining.iter().map(|part| part.id.clone()).collect());
        remaining.first()?.unready_reason().map(String::from)
    }
}
