//! Results and durations of attempts.

use std::{collections::BTreeMap, time::Duration};

use strum::IntoEnumIterator;

use super::encoder::{Exposition, Family, HistogramValues};
use crate::domain::{
    events::change::{Change, DURATION_BUCKETS, ResultKind},
    forecast::UpgradeDurations,
    types::{step::Step, version::Stream},
    upgrade::attempt::AttemptOutcome,
};

/// The counts and durations of all attempts that have ended.
#[derive(Clone, Default)]
pub struct ResultTotals {
    times: BTreeMap<ResultKind, DurationHistogram>,
    /// The typical durations that forecasts use.
    pub durations: UpgradeDurations,
}

#[derive(Clone, Default)]
struct DurationHistogram {
    by_bucket: BTreeMap<u32, u64>,
    total: Duration,
}

impl ResultTotals {
    pub fn apply(&mut self, change: &Change) {
        match change {
            // A counter that first appears at 1 is invisible to `increase()`.
            Change::Run(run) if run.listed => {
                let mut kinds: Vec<_> = AttemptOutcome::iter().map(|result| (None, result)).collect();
                kinds.push((Some(Step::AfterSuccess), AttemptOutcome::Failed));
                if run.capabilities.whole_cluster {
                    kinds.extend(Step::MEASURED.map(|step| (Some(step), AttemptOutcome::Succeeded)));
                    kinds.extend(Step::CLUSTER_STEPS.map(|step| (Some(step), AttemptOutcome::Failed)));
                }
                for (step, result) in kinds {
                    for stream in Stream::iter() {
                        for driver in run.drivers() {
                            let kind = ResultKind {
                                rollout: run.rollout.clone(),
                                driver: driver.to_owned(),
                                stream,
                                result,
                                step,
                            };
                            self.times.entry(kind).or_default();
                        }
                    }
                }
            }
            Change::Count(count) => {
                self.durations.add(count);
                let durations = self.times.entry(count.kind.clone()).or_default();
                *durations.by_bucket.entry(count.bucket).or_default() += count.count;
                durations.total += count.total;
            }
            _ => {}
        }
    }

    pub fn write(&self, exposition: &mut Exposition) {
        let labels = ["rollout", "driver", "stream", "result"];
        let mut counts = Family::counter("upgrades_total", &labels, "Attempts that have ended.");
        let mut times = Family::histogram("upgrade_duration_seconds", &labels, "From an attempt's start to its end.");
        let labels = ["rollout", "driver", "stream", "step"];
        let mut step_times = Family::histogram(
            "upgrade_step_duration_seconds",
            &labels,
            "How long a step took, by the cluster's record.",
        );
        let mut timeouts = Family::counter("upgrade_step_timeouts_total", &labels, "Steps that missed their deadline.");
        let mut failed_after_success = Family::counter(
            "upgrades_failed_after_success_total",
            &["rollout", "driver", "stream"],
            "Attempts that were counted as succeeded, and have failed since.",
        );
        for (kind, durations) in &self.times {
            let last = kind.step.map_or_else(|| kind.result.to_string(), |step| step.to_string());
            let values = [kind.rollout.as_str(), &kind.driver, &kind.stream.to_string(), &last];
            let count = durations.count() as f64;
            match (kind.step, kind.result) {
                (None, _) => {
                    counts.set(&values, count);
                    times.set_histogram(&values, &durations.values());
                }
                (Some(Step::AfterSuccess), _) => failed_after_success.set(&values[..3], count),
                (Some(_), AttemptOutcome::Succeeded) => step_times.set_histogram(&values, &durations.values()),
                (Some(_), _) => timeouts.set(&values, count),
            }
        }
        exposition.add([counts, times, step_times, timeouts, failed_after_success]);
    }
}

impl DurationHistogram {
    fn up_to(&self, bound: u32) -> u64 {
        self.by_bucket.range(..=bound).map(|(_, count)| count).sum()
    }

    fn count(&self) -> u64 {
        self.up_to(u32::MAX)
    }

    fn values(&self) -> HistogramValues {
        HistogramValues {
            buckets: DURATION_BUCKETS.map(|bound| (f64::from(bound), self.up_to(bound))).into(),
            count: self.count(),
            sum: self.total.as_secs_f64(),
        }
    }
}
