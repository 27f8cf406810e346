//! Results and durations of attempts.

use std::{collections::BTreeMap, time::Duration};

use prometheus::proto::{Bucket, Counter, Histogram, MetricFamily, MetricType};
use strum::IntoEnumIterator;

use super::family::{Family, finish};
use crate::domain::{
    attempt::Outcome,
    change::{Change, DURATION_BUCKETS, ResultKind},
    forecast::Durations,
    version::Stream,
};

#[derive(Clone, Default)]
pub struct Results {
    times: BTreeMap<ResultKind, Times>,
    /// For forecasts.
    pub durations: Durations,
}

#[derive(Clone, Default)]
struct Times {
    by_bucket: BTreeMap<u32, u64>,
    total: Duration,
}

impl Results {
    pub fn apply(&mut self, change: &Change) {
        match change {
            // A counter that first appears at 1 is invisible to `increase()`.
            Change::Run(run) if run.listed => {
                for (stream, result) in
                    Stream::iter().flat_map(|stream| Outcome::iter().map(move |result| (stream, result)))
                {
                    self.times
                        .entry(ResultKind { rollout: run.rollout.clone(), driver: run.driver.clone(), stream, result })
                        .or_default();
                }
            }
            Change::Count(tally) => {
                self.durations.add(tally);
                let durations = self.times.entry(tally.kind.clone()).or_default();
                *durations.by_bucket.entry(tally.bucket).or_default() += tally.count;
                durations.total += tally.total;
            }
            _ => {}
        }
    }

    pub fn families(&self) -> Vec<MetricFamily> {
        let labels = ["rollout", "driver", "stream", "result"];
        let mut counts = Family::new(MetricType::COUNTER, "upgrades_total", &labels, "Attempts that have ended.");
        let mut times = Family::new(
            MetricType::HISTOGRAM,
            "upgrade_duration_seconds",
            &labels,
            "From an attempt's start to its end.",
        );
        for (kind, durations) in &self.times {
            let values = [kind.rollout.as_str(), &kind.driver, &kind.stream.to_string(), &kind.result.to_string()];
            let up_to = |bound| durations.by_bucket.range(..=bound).map(|(_, count)| count).sum::<u64>();
            let mut counter = Counter::default();
            counter.set_value(up_to(u32::MAX) as f64);
            counts.add(&values, |metric| metric.set_counter(counter));

            let bucket = |bound| {
                let mut bucket = Bucket::default();
                bucket.set_upper_bound(f64::from(bound));
                bucket.set_cumulative_count(up_to(bound));
                bucket
            };
            let mut histogram = Histogram::default();
            histogram.set_bucket(DURATION_BUCKETS.map(bucket).into());
            histogram.set_sample_count(up_to(u32::MAX));
            histogram.set_sample_sum(durations.total.as_secs_f64());
            times.add(&values, |metric| metric.set_histogram(histogram));
        }
        finish([counts, times])
    }
}
