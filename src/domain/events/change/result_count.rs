//! The counters of results and durations. They are stored, so that the metrics survive a restart.

use std::time::Duration;

use crate::domain::{
    types::{names::RolloutName, step::Step, version::Stream, wait::Reason},
    upgrade::attempt::{Attempt, AttemptOutcome},
};

/// The number and total duration of the results of one kind whose durations fall into one bucket.
#[derive(Clone, Debug, PartialEq)]
pub struct ResultCount {
    pub kind: ResultKind,
    /// The bucket's upper bound in seconds, or `u32::MAX`.
    pub bucket: u32,
    pub count: u64,
    pub total: Duration,
}

/// The labels by which results are counted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResultKind {
    pub rollout: RolloutName,
    pub driver: String,
    pub stream: Stream,
    pub result: AttemptOutcome,
    /// Set for the result of one step, and not of a whole attempt. A step succeeds by ending, and fails by timing out.
    pub step: Option<Step>,
}

/// The upper bounds of the duration buckets in seconds, from one quick pod to a day of draining nodes.
pub const DURATION_BUCKETS: [u32; 14] = [5, 15, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 28800, 86400];

impl ResultCount {
    fn single(
        rollout: &RolloutName,
        attempt: &Attempt,
        step: Option<Step>,
        result: AttemptOutcome,
        duration: Duration,
    ) -> Self {
        let driver = attempt.policy.driver.clone();
        let bucket = DURATION_BUCKETS.into_iter().find(|bound| duration.as_secs_f64() <= f64::from(*bound));
        Self {
            kind: ResultKind { rollout: rollout.clone(), driver, stream: attempt.stream(), result, step },
            bucket: bucket.unwrap_or(u32::MAX),
            count: 1,
            // The store keeps whole milliseconds. Rounding here too keeps a sum from going down at a restart.
            total: Duration::new(duration.as_secs(), duration.subsec_millis() * 1_000_000),
        }
    }
}

/// The results to count for the change of an attempt from `old` to `new`.
pub(super) fn new_results(rollout: &RolloutName, old: &Attempt, new: &Attempt) -> Vec<ResultCount> {
    let mut counts = Vec::new();
    let mut count = |step, result, duration| counts.push(ResultCount::single(rollout, new, step, result, duration));
    if old.result.is_none()
        && let Some((result, duration)) = new.result.zip(new.duration())
    {
        count(None, result, duration);
    }
    for (step, duration) in &new.steps.durations {
        if !old.steps.durations.contains_key(step) {
            count(Some(*step), AttemptOutcome::Succeeded, *duration);
        }
    }
    let has_timed_out =
        old.fault.is_none() && new.fault.as_ref().is_some_and(|fault| fault.reason == Reason::ProgressDeadlineExceeded);
    if has_timed_out
        && new.policy.capabilities.whole_cluster
        && let Some(step) = new.steps.step
    {
        count(Some(step), AttemptOutcome::Failed, Duration::ZERO);
    }
    if old.result == Some(AttemptOutcome::Succeeded) && new.result != old.result {
        count(Some(Step::AfterSuccess), AttemptOutcome::Failed, Duration::ZERO);
    }
    counts
}
