//! Finds a new pod that keeps restarting, even if it is ready at every reading.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::domain::{health::Instance, spec::rollout::AttemptPolicy};

/// Fewer restarts than this are no loop, however far apart they are.
const LEAST_RESTARTS: u32 = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CrashLoops {
    /// By id, for the pods that have restarted. `None` until the first reading, whose counts are no news.
    pods: Option<BTreeMap<String, RestartSeries>>,
    /// It stays, so that the fresh read which has to confirm it gives the same verdict.
    found: Option<String>,
}

/// Restarts of one pod with no long quiet time between them. The times are observed time.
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

    pub fn read(&mut self, parts: &[Instance], terms: &AttemptPolicy, observed: Duration) {
        let is_first = self.pods.is_none();
        let mut earlier = self.pods.take().unwrap_or_default();
        let pods = self.pods.insert(BTreeMap::new());
        for part in parts.iter().filter(|part| part.restarts > 0) {
            let mut series = earlier.remove(&part.id).unwrap_or_default();
            if part.restarts > series.restart_count && !is_first {
                let quiet = observed.saturating_sub(series.last);
                if series.length == 0 || quiet > terms.faulty_for.max(terms.stable_for) {
                    series.length = 0;
                    series.first = observed;
                }
                series.length += 1;
                series.last = observed;
                if series.length >= LEAST_RESTARTS && observed.saturating_sub(series.first) >= terms.faulty_for {
                    self.found =
                        Some(format!("{} keeps crashing: it has restarted {} times", part.name, part.restarts));
                }
            }
            series.restart_count = series.restart_count.max(part.restarts);
            pods.insert(part.id.clone(), series);
        }
    }
}
