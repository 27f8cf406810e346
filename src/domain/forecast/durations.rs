//! How long an upgrade is expected to take, from the durations of earlier successes.

use std::{collections::BTreeMap, time::Duration};

use crate::domain::{
    events::change::ResultCount,
    types::{names::RolloutName, version::Stream},
    upgrade::{Upgrade, attempt::AttemptOutcome},
};

/// The expected duration of an upgrade whose rollout has had no success yet.
pub const DEFAULT_DURATION: Duration = Duration::from_mins(10);

/// The durations of successful attempts, by rollout and stream.
#[derive(Clone, Debug, Default)]
pub struct UpgradeDurations {
    /// If set, every upgrade is expected to take this long, whatever has been measured.
    pub assumed: Option<Duration>,
    successes: BTreeMap<(RolloutName, Stream), Successes>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Successes {
    count: u64,
    total: Duration,
}

impl UpgradeDurations {
    pub fn add(&mut self, results: &ResultCount) {
        let kind = &results.kind;
        if kind.result == AttemptOutcome::Succeeded && kind.step.is_none() {
            let successes = self.successes.entry((kind.rollout.clone(), kind.stream)).or_default();
            successes.count += results.count;
            successes.total += results.total;
        }
    }

    /// The mean duration of the rollout's successes: in `stream` if that stream has any, and otherwise in all streams.
    pub fn measured(&self, rollout: &RolloutName, stream: Option<Stream>) -> Option<Duration> {
        let mut sum = Successes::default();
        for ((name, measured_stream), successes) in &self.successes {
            if name == rollout && stream.is_none_or(|stream| stream == *measured_stream) {
                sum.count += successes.count;
                sum.total += successes.total;
            }
        }
        if sum.count == 0 && stream.is_some() {
            return self.measured(rollout, None);
        }
        sum.total.checked_div(sum.count.try_into().ok()?)
    }

    pub(super) fn expected(&self, upgrade: &Upgrade) -> Duration {
        self.assumed.or_else(|| self.measured(&upgrade.id.rollout, Some(upgrade.stream()))).unwrap_or(DEFAULT_DURATION)
    }
}
