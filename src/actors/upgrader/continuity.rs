//! Carries an attempt over a restart or an outage: checkpoints of its clocks, and the rules for continuing after a gap.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::Instant;

use super::task::AttemptTask;
use crate::domain::{
    admission::Activity,
    types::wait::{Reason, Wait},
    upgrade::attempt::{Attempt, AttemptReport, Checkpoint},
};

/// After a gap longer than this, continuing has to wait for a window too.
const LONG_GAP: Duration = Duration::from_mins(5);

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
/// A daemon that has just restarted may do so again soon, so its first checkpoints come closer together.
const FIRST_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);

/// Tracks the gaps in an attempt's observation of its target, and when the next checkpoint is due.
pub struct Continuity {
    /// When the target was last read.
    read_at: Timestamp,
    gap: Gap,
    checkpoint_interval: Duration,
    checkpoint_due: Instant,
}

/// A period in which the target was not observed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gap {
    None,
    /// There has been a gap, and no write has been allowed since.
    Open {
        is_long: bool,
    },
}

impl Continuity {
    pub fn new(attempt: &Attempt, is_resumed: bool) -> Self {
        let checkpoint_interval = if is_resumed { FIRST_CHECKPOINT_INTERVAL } else { CHECKPOINT_INTERVAL };
        Self {
            read_at: attempt.checkpoint.as_ref().map_or(attempt.started_at, |checkpoint| checkpoint.at),
            gap: if is_resumed { Gap::Open { is_long: false } } else { Gap::None },
            checkpoint_interval,
            checkpoint_due: Instant::now() + checkpoint_interval,
        }
    }

    /// Opens a gap, unless the cause is an unknown check, which is not an outage of the cluster.
    pub fn interrupt(&mut self, wait: &Wait) {
        if self.gap == Gap::None && wait.reason != Reason::CheckUnknown {
            self.gap = Gap::Open { is_long: false };
        }
    }

    pub fn record_read(&mut self) {
        let now = Timestamp::now();
        if let Gap::Open { is_long } = &mut self.gap {
            *is_long |= now.duration_since(self.read_at).unsigned_abs() > LONG_GAP;
        }
        self.read_at = now;
    }

    /// The activity to ask for. The first write after a gap is gated like a start.
    pub fn activity_after_gap(&self, activity: Activity) -> Activity {
        match (activity, self.gap) {
            (Activity::Write, Gap::Open { is_long }) => Activity::Continue { after_long_gap: is_long },
            _ => activity,
        }
    }

    /// Closes the gap once the first write after it has been allowed.
    pub fn record_allowed(&mut self, activity: Activity) {
        if matches!(activity, Activity::Continue { .. }) {
            self.gap = Gap::None;
        }
    }

    /// The time for a checkpoint. A long gap has to survive another restart, so the stored time stays until a write is
    /// allowed.
    fn seen_at(&self, attempt: &Attempt) -> Timestamp {
        match (self.gap, &attempt.checkpoint) {
            (Gap::Open { is_long: true }, Some(checkpoint)) => checkpoint.at,
            (Gap::Open { is_long: true }, None) => attempt.started_at,
            (Gap::Open { is_long: false } | Gap::None, _) => self.read_at,
        }
    }
}

impl AttemptTask<'_> {
    /// Stores the clocks if a checkpoint is due and they have changed. Returns the time until the next checkpoint.
    pub fn checkpoint_if_due(&mut self) -> Duration {
        let stored = self.reporter.attempt.checkpoint.as_deref();
        // A problem keeps the target from being deferred, so a restart must not lose it.
        if self.tracker.has_problem() && !stored.is_some_and(|stored| stored.clocks.has_problem()) {
            self.checkpoint();
        }
        let continuity = &mut self.continuity;
        let now = Instant::now();
        if now < continuity.checkpoint_due {
            return continuity.checkpoint_due - now;
        }
        continuity.checkpoint_interval = (continuity.checkpoint_interval * 2).min(CHECKPOINT_INTERVAL);
        continuity.checkpoint_due = now + continuity.checkpoint_interval;
        self.checkpoint();
        self.continuity.checkpoint_interval
    }

    /// Stores the clocks if they have changed.
    pub fn checkpoint(&mut self) {
        let attempt = &self.reporter.attempt;
        let checkpoint = Checkpoint {
            at: self.continuity.seen_at(attempt),
            clocks: self.tracker.clocks(),
            timed: self.timers.durations().clone(),
        };
        let stored = attempt.checkpoint.as_deref();
        if stored.is_none_or(|stored| stored.clocks != checkpoint.clocks || stored.timed != checkpoint.timed) {
            self.reporter.report_later(AttemptReport::Checkpointed(Arc::new(checkpoint)));
        }
    }
}
