//! Timers that measure for how long named conditions have been observed to last.

use std::{collections::BTreeMap, time::Duration};

/// Leases are renewed more often than this, so a longer gap between two observations means that the daemon was frozen.
/// Such a gap does not count as observed time.
pub(in crate::domain) const MAX_OBSERVATION_GAP: Duration = Duration::from_secs(30);

/// The observed duration of each active condition, by name.
#[derive(Debug, Default)]
pub struct ConditionTimers {
    durations: BTreeMap<String, Duration>,
    observed_at: Option<Duration>,
}

impl ConditionTimers {
    /// Continues from the stored result of [`Self::durations`]. The time since then does not count.
    pub fn resume(durations: BTreeMap<String, Duration>) -> Self {
        Self { durations, observed_at: None }
    }

    pub fn durations(&self) -> &BTreeMap<String, Duration> {
        &self.durations
    }

    pub fn duration_of(&self, name: &str) -> Duration {
        self.durations.get(name).copied().unwrap_or_default()
    }

    /// Adds the time since the last observation to every timer. `now` is a monotonic time.
    pub fn advance(&mut self, now: Duration) {
        let Some(previous) = self.observed_at.replace(now) else { return };
        let gap = now.saturating_sub(previous);
        if gap > MAX_OBSERVATION_GAP {
            return;
        }
        for duration in self.durations.values_mut() {
            *duration += gap;
        }
    }

    /// Starts a timer for each new name, and drops the timers whose names are not listed.
    pub fn set_active(&mut self, names: Vec<String>) {
        self.durations = names.into_iter().map(|name| (name.clone(), self.duration_of(&name))).collect();
    }

    /// The time until the next observation will not count.
    pub fn suspend(&mut self) {
        self.observed_at = None;
    }
}
