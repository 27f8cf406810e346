//! Decides when an attempt has succeeded or failed, by its deadline, `stableFor` and `faultyFor`. These clocks count
//! observed time only.

mod crash_loops;
mod stability;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::{
    crash_loops::CrashLoops,
    stability::{Stability, StabilityStatus},
};
use super::attempt::Progress;
use crate::domain::{
    health::{Instance, InstanceState},
    spec::rollout::AttemptPolicy,
    types::{
        condition_timers::MAX_OBSERVATION_GAP,
        wait::{Reason, Wait},
    },
};

/// How often unobserved time is given back to the deadline between two advances of progress.
const MAX_DISCOUNTS: u8 = 3;

/// The state of a target during an attempt, according to its driver and its checks.
#[derive(Clone, Debug, PartialEq)]
pub enum TargetState {
    /// The upgrade is in progress.
    Working(Wait),
    /// The target's status is older than its spec, and so proves nothing.
    Stale(String),
    /// The target looks broken. A single observation does not prove a fault.
    Faulty(Wait),
    /// No old instance is left, though some `instances` may still be starting. A driver that cannot read instances
    /// lists none.
    Done { instances: Vec<Instance> },
    /// Someone else has changed the target.
    ChangedExternally(Wait),
}

/// The conclusion that a [`ProgressTracker`] draws from one observation.
#[derive(Clone, Debug, PartialEq)]
pub enum ProgressDecision {
    /// Observe the target again when it changes, and after `within` at the latest.
    Continue {
        wait: Wait,
        within: Duration,
    },
    /// The attempt seems to have succeeded or failed, but a fresh read has to confirm that.
    Confirm,
    Succeeded,
    Fault(Wait),
    ChangedExternally(Wait),
}

/// Every write leaves a status stale for a moment, so a lag this short is not reported.
const USUAL_STATUS_LAG: Duration = Duration::from_secs(2);

/// The pods of a target whose driver can tell new pods from old pods.
#[derive(Clone, Debug, PartialEq)]
pub struct PodsByRevision {
    pub updated: Vec<Instance>,
    pub old: usize,
}

/// The counters of a [`ProgressTracker`]. They are stored with the attempt, so that a restart of the daemon loses no
/// time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProgressClocks {
    /// The total observed time.
    observed: Duration,
    /// Time without progress.
    stalled: Duration,
    /// The highest number of upgraded instances so far.
    most_done: u32,
    /// The number of instances at the last observation.
    total: u32,
    /// The highest number of old pods since the last progress.
    most_old: usize,
    /// Time since the first sign of a fault. A healthy observation alone does not reset this clock, because a crashing
    /// container also shows as running.
    suspected: Option<Duration>,
    /// At the last observation, a check failed or the cluster reported a failure.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_unhealthy: bool,
    #[serde(rename = "stable")]
    stability: Stability,
    crash_loops: CrashLoops,
    /// Whether `stableFor` has been interrupted before.
    #[serde(rename = "has_relapsed")]
    was_interrupted: bool,
    /// How often unobserved time has been given back since the last progress.
    #[serde(rename = "disregarded")]
    discounts: u8,
    /// The state of the instances that crashed earlier, and for how long that state has stayed the same.
    #[serde(rename = "probation")]
    unchanged_instances: Option<(String, Duration)>,
    /// See [`ProgressTracker::track_progress_epoch`].
    lap: Option<String>,
    /// The deadline of the current step.
    #[serde(rename = "segment_deadline")]
    step_deadline: Option<Duration>,
}

impl ProgressClocks {
    /// Whether the target has shown a problem, and has not been seen to recover from it.
    pub fn has_problem(&self) -> bool {
        self.suspected.is_some() || self.is_unhealthy
    }
}

/// Runs the clocks of one stage of an attempt, and turns each observation into a [`ProgressDecision`].
#[derive(Debug)]
pub struct ProgressTracker {
    policy: AttemptPolicy,
    clocks: ProgressClocks,
    /// When the cluster last answered. `None` if observation has been interrupted since.
    answered_at: Option<Duration>,
    stale_since: Option<Duration>,
    has_begun_step: bool,
    /// The pods that belong to the next observation.
    pods: Option<PodsByRevision>,
}

impl ProgressTracker {
    pub fn new(policy: AttemptPolicy) -> Self {
        Self::resume(policy, ProgressClocks::default())
    }

    /// Continues from stored clocks. The time since the clocks were stored does not count.
    pub fn resume(policy: AttemptPolicy, clocks: ProgressClocks) -> Self {
        Self { policy, clocks, answered_at: None, stale_since: None, has_begun_step: false, pods: None }
    }

    pub fn clocks(&self) -> ProgressClocks {
        self.clocks.clone()
    }

    /// See [`ProgressClocks::has_problem`].
    pub fn has_problem(&self) -> bool {
        self.clocks.has_problem()
    }

    /// The time from the last observation to the next will not count.
    pub fn suspend(&mut self) {
        self.answered_at = None;
    }

    /// Begins `stableFor` and the deadline again. The restarts and crashes that have been seen still count.
    pub fn restart_stability(&mut self) {
        self.clocks.stability.reset();
        self.clocks.stalled = Duration::ZERO;
        self.suspend();
    }

    /// A driver's `progress_epoch` changes when its work starts over, as after an edit of the pod template. Progress
    /// then counts from zero again.
    pub fn track_progress_epoch(&mut self, epoch: Option<&str>) {
        if epoch.is_some() && self.clocks.lap.as_deref() != epoch {
            self.clocks.lap = epoch.map(String::from);
            self.clocks.most_done = 0;
        }
    }

    /// Sets the pods that belong to the next observation.
    pub fn track_pods(&mut self, pods: Option<PodsByRevision>) {
        self.pods = pods;
    }

    /// Starts the deadline of a new step.
    pub fn begin_step(&mut self, deadline: Duration) {
        // After a restart of the daemon this is called again for the step in progress, which keeps its stalled time.
        if self.has_begun_step || self.clocks.step_deadline != Some(deadline) {
            self.clocks.stalled = Duration::ZERO;
        }
        self.has_begun_step = true;
        self.clocks.step_deadline = Some(deadline);
        self.policy.progress_deadline = deadline;
        self.suspend();
    }

    /// Gives time back to the deadline when a watch turns out to have been dead for up to `unobserved`.
    pub fn discount_unobserved(&mut self, unobserved: Duration) {
        // Watches that never work must not postpone the deadline forever.
        if unobserved > USUAL_STATUS_LAG && self.clocks.discounts < MAX_DISCOUNTS {
            self.clocks.stalled = self.clocks.stalled.saturating_sub(unobserved);
            self.clocks.discounts += 1;
        }
    }

    /// For how much longer `proof` has to stay the same before more instances may be upgraded.
    pub fn remaining_stable_time(&mut self, proof: String, now: Duration) -> Duration {
        self.advance_clocks(now);
        let earlier = self.clocks.unchanged_instances.take().filter(|(seen, _)| *seen == proof);
        let unchanged_for = earlier.map_or(Duration::ZERO, |(_, unchanged_for)| unchanged_for);
        self.clocks.unchanged_instances = Some((proof, unchanged_for));
        self.policy.faulty_for.saturating_sub(unchanged_for)
    }

    /// Records an observation. `now` is a monotonic time, and the cluster must have just answered. `is_fresh` says that
    /// the observation comes from a direct read rather than from a watch.
    pub fn observe(
        &mut self,
        state: TargetState,
        progress: Progress,
        is_fresh: bool,
        now: Duration,
    ) -> ProgressDecision {
        self.advance_clocks(now);
        let pods = self.pods.take();
        let done_instances = if let TargetState::Done { instances } = &state { Some(instances) } else { None };
        if let Some(instances) = done_instances.or(pods.as_ref().map(|pods| &pods.updated)) {
            self.clocks.crash_loops.observe(instances, &self.policy, self.clocks.observed);
        }
        self.record_progress(progress, done_instances.map(|_| 0).or(pods.map(|pods| pods.old)));
        match self.decide(state, now) {
            decision @ ProgressDecision::Continue { .. } => decision,
            decision if is_fresh => decision,
            _ => ProgressDecision::Confirm,
        }
    }

    /// Adds the time since the last observation to each running clock.
    fn advance_clocks(&mut self, now: Duration) {
        let gap = self.answered_at.replace(now).map(|then| now.saturating_sub(then));
        let Some(gap) = gap.filter(|gap| *gap <= MAX_OBSERVATION_GAP) else { return };
        let clocks = &mut self.clocks;
        clocks.observed += gap;
        if clocks.stability.has_begun() {
            clocks.stability.add_time(gap);
        } else {
            clocks.stalled += gap;
        }
        if let Some(suspected) = &mut clocks.suspected {
            *suspected += gap;
        }
        if let Some((_, unchanged_for)) = &mut clocks.unchanged_instances {
            *unchanged_for += gap;
        }
    }

    /// `old` is the number of old instances, if the driver knows that number.
    fn record_progress(&mut self, progress: Progress, old: Option<usize>) {
        let clocks = &mut self.clocks;
        // Upgraded instances may have been scaled away, and the remaining instances could then never reach the old
        // maximum.
        let removed = clocks.total.saturating_sub(progress.total);
        clocks.most_done = clocks.most_done.saturating_sub(removed).max(progress.done.min(clocks.most_done));
        clocks.total = progress.total;
        clocks.most_old = clocks.most_old.max(old.unwrap_or(0));
        // Instances added by scaling count as done too, but must not postpone the deadline of an upgrade that is stuck.
        let is_moving = match old {
            None => true,
            Some(0) => clocks.most_old > 0 || !(clocks.was_interrupted || clocks.stability.is_stuck()),
            Some(old) => old < clocks.most_old,
        };
        // Only a new maximum is progress. Otherwise a flapping pod would postpone the deadline forever.
        if is_moving && progress.done > clocks.most_done {
            clocks.most_done = progress.done;
            clocks.most_old = old.unwrap_or(0);
            clocks.stalled = Duration::ZERO;
            clocks.suspected = None;
            clocks.discounts = 0;
        }
    }

    fn decide(&mut self, state: TargetState, now: Duration) -> ProgressDecision {
        let stale_since = self.stale_since.take();
        self.clocks.is_unhealthy = match &state {
            TargetState::Working(wait) => matches!(wait.reason, Reason::Unhealthy | Reason::ClusterFailing),
            TargetState::Stale(_) => self.clocks.is_unhealthy,
            TargetState::Faulty(_) | TargetState::Done { .. } | TargetState::ChangedExternally(_) => false,
        };
        match (state, self.clocks.crash_loops.found()) {
            (TargetState::Stale(message), _) => {
                self.suspend();
                let lag = now.saturating_sub(*self.stale_since.insert(stale_since.unwrap_or(now)));
                let (reason, within) = match USUAL_STATUS_LAG.saturating_sub(lag) {
                    Duration::ZERO => (Reason::StaleStatus, MAX_OBSERVATION_GAP),
                    within => (Reason::InProgress, within),
                };
                ProgressDecision::Continue { wait: Wait::new(reason, message), within }
            }
            (TargetState::ChangedExternally(wait), _) => ProgressDecision::ChangedExternally(wait),
            (TargetState::Faulty(wait), Some(_)) => ProgressDecision::Fault(wait),
            (_, Some(crash_loop)) => ProgressDecision::Fault(Wait::new(Reason::PodFaulty, crash_loop)),
            (TargetState::Done { instances }, None) => self.decide_on_instances(&instances),
            (TargetState::Faulty(wait), None) => self.decide_on_fault(wait),
            (TargetState::Working(wait), None) => {
                self.break_stability();
                self.await_progress(wait)
            }
        }
    }

    fn decide_on_instances(&mut self, instances: &[Instance]) -> ProgressDecision {
        for instance in instances {
            if let InstanceState::Failing(reason) = &instance.state {
                return self.decide_on_fault(Wait::new(Reason::PodFaulty, reason));
            }
        }
        match self.clocks.stability.observe(instances, &self.policy, self.clocks.observed) {
            StabilityStatus::NotYet(reason) => self.await_progress(Wait::new(Reason::InProgress, reason)),
            StabilityStatus::Broken(reason) => {
                self.break_stability();
                if self.until_deadline().is_zero() {
                    return self.await_progress(Wait::new(
                        Reason::Stabilizing,
                        format!("the target does not stay healthy for stableFor: {reason}"),
                    ));
                }
                // The `stableFor` clock is stopped now, so the recursive call cannot return `Broken` again.
                self.decide_on_instances(instances)
            }
            StabilityStatus::Counting { remaining, paused, within } => {
                self.clocks.suspected = None;
                let stable_for = humantime::format_duration(self.policy.stable_for);
                let message = match paused {
                    None if remaining.is_zero() => return ProgressDecision::Succeeded,
                    None => format!("the target is on the version, and must stay healthy for {stable_for}"),
                    Some(reason) => {
                        format!("stableFor is paused until half of the target's pods or nodes are ready: {reason}")
                    }
                };
                ProgressDecision::Continue { wait: Wait::new(Reason::Stabilizing, message), within }
            }
        }
    }

    /// A fault ends the attempt once it has lasted for `faultyFor`, or at the deadline.
    fn decide_on_fault(&mut self, wait: Wait) -> ProgressDecision {
        self.break_stability();
        let suspected = *self.clocks.suspected.get_or_insert_default();
        match self.policy.faulty_for.saturating_sub(suspected).min(self.until_deadline()) {
            Duration::ZERO => ProgressDecision::Fault(wait),
            within => ProgressDecision::Continue { wait, within },
        }
    }

    /// Continues until the deadline, and then fails the attempt.
    fn await_progress(&self, wait: Wait) -> ProgressDecision {
        let within = self.until_deadline();
        if !within.is_zero() {
            return ProgressDecision::Continue { wait, within };
        }
        let deadline = humantime::format_duration(self.policy.progress_deadline);
        let message = format!("no progress for {deadline}: {}", wait.message);
        ProgressDecision::Fault(Wait::new(Reason::ProgressDeadlineExceeded, message))
    }

    fn break_stability(&mut self) {
        let Some(lost_time) = self.clocks.stability.reset() else { return };
        // The first interruption is not charged to the deadline, since `stableFor` may be longer than the deadline.
        // Later interruptions are charged, or the attempt might never end.
        if self.clocks.was_interrupted {
            self.clocks.stalled += lost_time;
        }
        self.clocks.was_interrupted = true;
    }

    fn until_deadline(&self) -> Duration {
        self.policy.progress_deadline.saturating_sub(self.clocks.stalled)
    }
}
