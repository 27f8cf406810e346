//! The clocks of an attempt: its deadline, `stableFor` and `faultyFor`, on observed time only.

mod crash_loops;
mod stability;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::{
    crash_loops::CrashLoops,
    stability::{Stability, Stable},
};
use super::attempt::Progress;
use crate::domain::{
    health::{Instance, InstanceState},
    spec::rollout::AttemptPolicy,
    types::wait::{Reason, Wait},
};

const MOST_DISREGARDED: u8 = 3;

/// How a target stands, by its driver and its checks.
#[derive(Clone, Debug, PartialEq)]
pub enum TargetState {
    Working(Wait),
    /// Its status is older than its spec, and so says nothing.
    Stale(String),
    /// It looks broken, which one reading does not prove.
    Faulty(Wait),
    /// Nothing old is left, though some of its `parts` may be starting. A driver that sees no parts gives none.
    Done {
        instances: Vec<Instance>,
    },
    /// Someone else has changed the target.
    ChangedExternally(Wait),
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProgressDecision {
    /// Look again when something changes, and after `within` at the latest.
    Continue {
        wait: Wait,
        within: Duration,
    },
    /// A verdict is due, but only a fresh read may give it.
    Confirm,
    Succeeded,
    Fault(Wait),
    ChangedExternally(Wait),
}

/// Lease renewals are closer together than this, so a longer gap means that the process stood still.
pub(in crate::domain) const MAX_OBSERVATION_GAP: Duration = Duration::from_secs(30);

/// Every write leaves a status stale for a moment, which is no news.
const USUAL_LAG: Duration = Duration::from_secs(2);

/// The pods of a target whose driver can tell new ones from old.
#[derive(Clone, Debug, PartialEq)]
pub struct PodsByRevision {
    pub updated: Vec<Instance>,
    pub old: usize,
}

/// All that a [`ProgressTracker`] has counted. It is stored with the attempt, so that a restart of the daemon loses no time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProgressClocks {
    /// All the time that has counted.
    observed: Duration,
    /// Time without progress.
    stalled: Duration,
    most_done: u32,
    /// At the last reading.
    total: u32,
    /// The most old pods that there have been since the last progress.
    most_old: usize,
    /// Time since the first sign of a fault; a crashing container also shows as running.
    suspected: Option<Duration>,
    stable: Stability,
    crash_loops: CrashLoops,
    /// Whether success has failed to hold before.
    has_relapsed: bool,
    disregarded: u8,
    /// For how long the parts that once crashed have stayed as they are.
    probation: Option<(String, Duration)>,
    lap: Option<String>,
    segment_deadline: Option<Duration>,
}

#[derive(Debug)]
pub struct ProgressTracker {
    terms: AttemptPolicy,
    clocks: ProgressClocks,
    /// When the cluster was last heard from, unless sight was lost since.
    heard_at: Option<Duration>,
    stale_since: Option<Duration>,
    has_begun_segment: bool,
    /// For the next reading.
    pods: Option<PodsByRevision>,
}

impl ProgressTracker {
    pub fn new(terms: AttemptPolicy) -> Self {
        Self::resume(terms, ProgressClocks::default())
    }

    /// Goes on from stored clocks. The time since they were stored does not count.
    pub fn resume(terms: AttemptPolicy, clocks: ProgressClocks) -> Self {
        Self { terms, clocks, heard_at: None, stale_since: None, has_begun_segment: false, pods: None }
    }

    pub fn clocks(&self) -> ProgressClocks {
        self.clocks.clone()
    }

    /// The time from the last reading to the next will not count.
    pub fn suspend(&mut self) {
        self.heard_at = None;
    }

    /// On a new lap, progress counts from nothing again.
    pub fn track_lap(&mut self, lap: Option<&str>) {
        if lap.is_some() && self.clocks.lap.as_deref() != lap {
            self.clocks.lap = lap.map(String::from);
            self.clocks.most_done = 0;
        }
    }

    /// The pods that go with the next reading.
    pub fn track_pods(&mut self, pods: Option<PodsByRevision>) {
        self.pods = pods;
    }

    /// A new part of the attempt has a deadline of its own.
    pub fn begin_step(&mut self, deadline: Duration) {
        // After a restart, the segment that was under way is begun again.
        if self.has_begun_segment || self.clocks.segment_deadline != Some(deadline) {
            self.clocks.stalled = Duration::ZERO;
        }
        self.has_begun_segment = true;
        self.clocks.segment_deadline = Some(deadline);
        self.terms.progress_deadline = deadline;
        self.suspend();
    }

    /// A watch turns out to have been dead for up to this long, so that time was not observed after all.
    pub fn discount_unobserved(&mut self, unseen: Duration) {
        // Watches that never work must not put the deadline off for ever.
        if unseen > USUAL_LAG && self.clocks.disregarded < MOST_DISREGARDED {
            self.clocks.stalled = self.clocks.stalled.saturating_sub(unseen);
            self.clocks.disregarded += 1;
        }
    }

    /// How much longer `proof` has to hold before more may be moved.
    pub fn remaining_stable_time(&mut self, proof: String, now: Duration) -> Duration {
        self.credit(now);
        let earlier = self.clocks.probation.take().filter(|(seen, _)| *seen == proof);
        let held = earlier.map_or(Duration::ZERO, |(_, held)| held);
        self.clocks.probation = Some((proof, held));
        self.terms.faulty_for.saturating_sub(held)
    }

    /// Takes a reading. `now` is on any steady clock, and the cluster must just have answered.
    pub fn observe(
        &mut self,
        standing: TargetState,
        progress: Progress,
        fresh: bool,
        now: Duration,
    ) -> ProgressDecision {
        self.credit(now);
        let pods = self.pods.take();
        let done_parts = if let TargetState::Done { instances: parts } = &standing { Some(parts) } else { None };
        if let Some(parts) = done_parts.or(pods.as_ref().map(|pods| &pods.updated)) {
            self.clocks.crash_loops.read(parts, &self.terms, self.clocks.observed);
        }
        self.note_progress(progress, done_parts.map(|_| 0).or(pods.map(|pods| pods.old)));
        match self.judge(standing, now) {
            ruling @ ProgressDecision::Continue { .. } => ruling,
            verdict if fresh => verdict,
            _ => ProgressDecision::Confirm,
        }
    }

    fn credit(&mut self, now: Duration) {
        let gap = self.heard_at.replace(now).map(|then| now.saturating_sub(then));
        let Some(gap) = gap.filter(|gap| *gap <= MAX_OBSERVATION_GAP) else { return };
        let clocks = &mut self.clocks;
        clocks.observed += gap;
        if clocks.stable.has_begun() {
            clocks.stable.add_time(gap);
        } else {
            clocks.stalled += gap;
        }
        for clock in clocks.suspected.iter_mut().chain(clocks.probation.as_mut().map(|(_, held)| held)) {
            *clock += gap;
        }
    }

    /// `old` is the number of old parts, where that is known.
    fn note_progress(&mut self, progress: Progress, old: Option<usize>) {
        let clocks = &mut self.clocks;
        // Parts that were done may have been scaled away, and those that are left can never make up for them.
        let removed = clocks.total.saturating_sub(progress.total);
        clocks.most_done = clocks.most_done.saturating_sub(removed).max(progress.done.min(clocks.most_done));
        clocks.total = progress.total;
        clocks.most_old = clocks.most_old.max(old.unwrap_or(0));
        // Added parts are done too, but must not put off the deadline of an upgrade that is stuck.
        let is_moving = match old {
            None => true,
            Some(0) => clocks.most_old > 0 || !(clocks.has_relapsed || clocks.stable.is_stuck()),
            Some(old) => old < clocks.most_old,
        };
        // Only a new high is progress, or a flapping pod would put the deadline off for ever.
        if is_moving && progress.done > clocks.most_done {
            clocks.most_done = progress.done;
            clocks.most_old = old.unwrap_or(0);
            clocks.stalled = Duration::ZERO;
            clocks.suspected = None;
            clocks.disregarded = 0;
        }
    }

    fn judge(&mut self, standing: TargetState, now: Duration) -> ProgressDecision {
        let stale_since = self.stale_since.take();
        match (standing, self.clocks.crash_loops.found()) {
            (TargetState::Stale(message), _) => {
                self.suspend();
                let lag = now.saturating_sub(*self.stale_since.insert(stale_since.unwrap_or(now)));
                let (reason, within) = match USUAL_LAG.saturating_sub(lag) {
                    Duration::ZERO => (Reason::StaleStatus, MAX_OBSERVATION_GAP),
                    within => (Reason::InProgress, within),
                };
                ProgressDecision::Continue { wait: Wait::new(reason, message), within }
            }
            (TargetState::ChangedExternally(wait), _) => ProgressDecision::ChangedExternally(wait),
            (TargetState::Faulty(wait), Some(_)) => ProgressDecision::Fault(wait),
            (_, Some(crash_loop)) => ProgressDecision::Fault(Wait::new(Reason::PodFaulty, crash_loop)),
            (TargetState::Done { instances: parts }, None) => self.judge_parts(&parts),
            (TargetState::Faulty(wait), None) => self.judge_fault(wait),
            (TargetState::Working(wait), None) => {
                self.break_stability();
                self.await_progress(wait)
            }
        }
    }

    fn judge_parts(&mut self, parts: &[Instance]) -> ProgressDecision {
        for part in parts {
            if let InstanceState::Failing(why) = &part.state {
                return self.judge_fault(Wait::new(Reason::PodFaulty, why));
            }
        }
        match self.clocks.stable.read(parts, &self.terms, self.clocks.observed) {
            Stable::NotYet(why) => self.await_progress(Wait::new(Reason::InProgress, why)),
            Stable::Broken(why) => {
                self.break_stability();
                if self.until_deadline().is_zero() {
                    return self.await_progress(Wait::new(
                        Reason::Stabilizing,
                        format!("it does not stay well for stableFor: {why}"),
                    ));
                }
                // The clock is stopped now, so this reading cannot break it again.
                self.judge_parts(parts)
            }
            Stable::Counting { left, paused, within } => {
                self.clocks.suspected = None;
                let stable_for = humantime::format_duration(self.terms.stable_for);
                let message = match paused {
                    None if left.is_zero() => return ProgressDecision::Succeeded,
                    None => format!("all is in place, and must stay so for {stable_for}"),
                    Some(why) => format!("stableFor stands still until half of it is ready: {why}"),
                };
                ProgressDecision::Continue { wait: Wait::new(Reason::Stabilizing, message), within }
            }
        }
    }

    fn judge_fault(&mut self, wait: Wait) -> ProgressDecision {
        self.break_stability();
        let suspected = *self.clocks.suspected.get_or_insert_default();
        match self.terms.faulty_for.saturating_sub(suspected).min(self.until_deadline()) {
            Duration::ZERO => ProgressDecision::Fault(wait),
            within => ProgressDecision::Continue { wait, within },
        }
    }

    fn await_progress(&self, wait: Wait) -> ProgressDecision {
        let within = self.until_deadline();
        if !within.is_zero() {
            return ProgressDecision::Continue { wait, within };
        }
        let deadline = humantime::format_duration(self.terms.progress_deadline);
        let message = format!("no progress for {deadline}: {}", wait.message);
        ProgressDecision::Fault(Wait::new(Reason::ProgressDeadlineExceeded, message))
    }

    fn break_stability(&mut self) {
        let Some(wasted) = self.clocks.stable.reset() else { return };
        // One relapse is forgiven, since `stableFor` may be longer than the deadline. More would never end.
        if self.clocks.has_relapsed {
            self.clocks.stalled += wasted;
        }
        self.clocks.has_relapsed = true;
    }

    fn until_deadline(&self) -> Duration {
        self.terms.progress_deadline.saturating_sub(self.clocks.stalled)
    }
}
