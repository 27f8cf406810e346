//! What carries an attempt over a restart or an outage: its stored clocks, and the rules for going on.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::Instant;

use super::attempt_loop::AttemptTask;
use crate::domain::{
    admission::Activity,
    types::wait::{Reason, Wait},
    upgrade::attempt::{Attempt, AttemptReport, Checkpoint},
};

/// After a longer gap, going on has to wait for a window too.
const LONG_GAP: Duration = Duration::from_mins(5);

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
/// A daemon that has just restarted may do so again soon, so its first checkpoints come closer together.
const FIRST_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);

pub struct Continuity {
    read_at: Timestamp,
    gap: Gap,
    checkpoint_pause: Duration,
    checkpoint_due: Instant,
}

/// A time in which the target was not seen.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gap {
    None,
    /// It has ended, or will with the next read, and no write has been allowed since.
    Open {
        is_long: bool,
    },
}

impl Continuity {
    pub fn new(attempt: &Attempt, is_resumed: bool) -> Self {
        let checkpoint_pause = if is_resumed { FIRST_CHECKPOINT_INTERVAL } else { CHECKPOINT_INTERVAL };
        Self {
            read_at: attempt.checkpoint.as_ref().map_or(attempt.started_at, |checkpoint| checkpoint.at),
            gap: if is_resumed { Gap::Open { is_long: false } } else { Gap::None },
            checkpoint_pause,
            checkpoint_due: Instant::now() + checkpoint_pause,
        }
    }

    /// A check that cannot be read is no outage of the cluster.
    pub fn interrupt(&mut self, wait: &Wait) {
        if self.gap == Gap::None && wait.reason != Reason::CheckUnknown {
            self.gap = Gap::Open { is_long: false };
        }
    }

    pub fn note_read(&mut self) {
        let now = Timestamp::now();
        if let Gap::Open { is_long } = &mut self.gap {
            *is_long |= now.duration_since(self.read_at).unsigned_abs() > LONG_GAP;
        }
        self.read_at = now;
    }

    /// The first write after a gap counts as a start.
    pub fn activity_after_gap(&self, activity: Activity) -> Activity {
        match (activity, self.gap) {
            (Activity::Write, Gap::Open { is_long }) => Activity::Continue { after_long_gap: is_long },
            _ => activity,
        }
    }

    pub fn note_allowed(&mut self, activity: Activity) {
        if matches!(activity, Activity::Continue { .. }) {
            self.gap = Gap::None;
        }
    }

    /// A long gap has to be remembered through another restart, so the stored time stays until a write is allowed.
    fn seen_at(&self, attempt: &Attempt) -> Timestamp {
        match (self.gap, &attempt.checkpoint) {
            (Gap::Open { is_long: true }, Some(checkpoint)) => checkpoint.at,
            (Gap::Open { is_long: true }, None) => attempt.started_at,
            (Gap::Open { is_long: false } | Gap::None, _) => self.read_at,
        }
    }
}

impl AttemptTask<'_> {
    /// Stores the clocks if that is due and they have moved. Returns the time until it is next due.
    pub fn store_clocks(&mut self) -> Duration {
        let (continuity, attempt, now) = (&mut self.continuity, &self.reporter.attempt, Instant::now());
        if now < continuity.checkpoint_due {
            return continuity.checkpoint_due - now;
        }
        continuity.checkpoint_pause = (continuity.checkpoint_pause * 2).min(CHECKPOINT_INTERVAL);
        continuity.checkpoint_due = now + continuity.checkpoint_pause;
        let checkpoint = Checkpoint {
            at: continuity.seen_at(attempt),
            clocks: self.tracker.clocks(),
            timed: self.timers.durations().clone(),
        };
        let stored = attempt.checkpoint.as_deref();
        if stored.is_none_or(|stored| (&stored.clocks, &stored.timed) != (&checkpoint.clocks, &checkpoint.timed)) {
            self.reporter.note(AttemptReport::Checkpointed(Arc::new(checkpoint)));
        }
        self.continuity.checkpoint_pause
    }
}
