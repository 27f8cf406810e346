//! Detects a new pod that keeps restarting, even if the pod is ready at every observation.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::domain::{health::Instance, spec::rollout::AttemptPolicy};

/// Fewer restarts than this are not a crash loop, however far apart they are.
const MIN_RESTARTS: u32 = 3;

/// The restarts of an attempt's new pods, and the crash loop found among them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CrashLoops {
    /// The pods that have restarted, by id. `None` until the first observation, whose counts are the baseline.
    pods: Option<BTreeMap<String, RestartSeries>>,
    /// Never cleared, so that the fresh read which has to confirm the crash loop leads to the same decision.
    found: Option<String>,
}

/// Restarts of one pod without a long quiet period between them. The times are observed time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct RestartSeries {
    restart_count: u32,
    length: u32,
    first: Duration,
    last: Duration,
}

impl CrashLoops {
    /// Describes a pod that has kept restarting for `faultyFor`.
    pub fn found(&self) -> Option<&str> {
        self.found.as_deref()
    }

    /// Records the restart counts of the new pods. `observed` is the attempt's observed time.
    pub fn observe(&mut self, instances: &[Instance], policy: &AttemptPolicy, observed: Duration) {
        let is_first = self.pods.is_none();
        let mut earlier = self.pods.take().unwrap_or_default();
        let pods = self.pods.insert(BTreeMap::new());
        for instance in instances.iter().filter(|instance| instance.restarts > 0) {
            let mut series = earlier.remove(&instance.id).unwrap_or_default();
            if instance.restarts > series.restart_count && !is_first {
                let quiet = observed.saturating_sub(series.last);
                if series.length == 0 || quiet > policy.faulty_for.max(policy.stable_for) {
                    series.length = 0;
                    series.first = observed;
                }
                series.length += 1;
                series.last = observed;
                if series.length >= MIN_RESTARTS && observed.saturating_sub(series.first) >= policy.faulty_for {
                    self.found =
                        Some(format!("{} keeps crashing: it has restarted {} times", instance.name, instance.restarts));
                }
            }
            series.restart_count = series.restart_count.max(instance.restarts);
            pods.insert(instance.id.clone(), series);
        }
    }
}
