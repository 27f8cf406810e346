//! For how long each of some conditions has been seen to last.

use std::{collections::BTreeMap, time::Duration};

use crate::domain::upgrade::progress::MAX_OBSERVATION_GAP;

#[derive(Debug, Default)]
pub struct ConditionTimers {
    lasted: BTreeMap<String, Duration>,
    read_at: Option<Duration>,
}

impl ConditionTimers {
    /// Goes on from what [`Self::durations`] gave. The time since then does not count.
    pub fn resume(lasted: BTreeMap<String, Duration>) -> Self {
        Self { lasted, read_at: None }
    }

    pub fn durations(&self) -> &BTreeMap<String, Duration> {
        &self.lasted
    }

    pub fn duration_of(&self, name: &str) -> Duration {
        self.lasted.get(name).copied().unwrap_or_default()
    }

    /// `now` is on any steady clock.
    pub fn advance(&mut self, now: Duration) {
        let gap =
            self.read_at.replace(now).map(|then| now.saturating_sub(then)).filter(|gap| *gap <= MAX_OBSERVATION_GAP);
        self.lasted.values_mut().for_each(|lasted| *lasted += gap.unwrap_or_default());
    }

    /// Starts those that are new, and drops the rest.
    pub fn set_active(&mut self, names: Vec<String>) {
        self.lasted = names.into_iter().map(|name| (name.clone(), self.duration_of(&name))).collect();
    }

    /// The time until the next reading will not count.
    pub fn suspend(&mut self) {
        self.read_at = None;
    }
}
