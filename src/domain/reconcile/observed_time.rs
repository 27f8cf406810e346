//! Measures how much of the time between two probes was observed. Nothing here is stored, because no time is observed
//! across a restart.

use std::time::Duration;

use jiff::Timestamp;

use crate::domain::{health::TargetHealth, upgrade::Upgrade};

/// Timers fire slightly late. This slack is allowed on top of the jitter of probes, which is a twentieth of their
/// delay.
const TIMER_SLACK: Duration = Duration::from_secs(2);

/// If a probe is later than this, the daemon was frozen or the clock was changed, and none of the gap counts.
const MAX_PROBE_LATENESS: Duration = Duration::from_secs(30);

/// A duration that grows at every probe is stored in about this many increments, to save writes.
const STORED_INCREMENTS: u32 = 20;

/// The clocks of one target that is upgraded or stuck.
#[derive(Debug, Default)]
pub(super) struct ObservedTime {
    probed_at: Option<Timestamp>,
    /// The delay that was planned after the last probe. With `None`, a gap of any length counts.
    planned_delay: Option<Duration>,
    /// The health of an upgraded target at the last probe.
    pub last_health: LastHealth,
    /// The time that the last probe added to the soak clock.
    pub soak_credit: Duration,
    unstored_healthy_time: Duration,
    unstored_stuck_time: Duration,
}

/// An upgraded target's health at one probe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum LastHealth {
    #[default]
    Unknown,
    Healthy,
    InIncident,
}

impl ObservedTime {
    /// Records a probe, and returns the observed time since the previous probe. `took` is the duration of this probe.
    pub fn since_last_probe(&mut self, took: Duration, now: Timestamp) -> Duration {
        let gap = self.probed_at.replace(now).and_then(|then| Duration::try_from(now.duration_since(then)).ok());
        let Some(gap) = gap else { return Duration::ZERO };
        let Some(planned_delay) = self.planned_delay else { return gap };
        let expected = planned_delay + planned_delay / 20 + took + TIMER_SLACK;
        if gap > expected + MAX_PROBE_LATENESS { Duration::ZERO } else { gap.min(expected) }
    }

    pub fn expect_next_within(&mut self, delay: Option<Duration>) {
        self.planned_delay = delay;
    }

    /// Counts `elapsed` towards `deferAfter` if the upgrade is stuck or unreachable.
    pub fn count_stuck_time(&mut self, upgrade: &mut Upgrade, elapsed: Duration, defer_after: Duration) {
        if !upgrade.is_stuck() && !upgrade.is_upgraded_and_unreachable() {
            self.unstored_stuck_time = Duration::ZERO;
            return;
        }
        self.unstored_stuck_time += elapsed;
        if self.unstored_stuck_time >= defer_after / STORED_INCREMENTS {
            upgrade.stuck_for = (upgrade.stuck_for + std::mem::take(&mut self.unstored_stuck_time)).min(defer_after);
        }
    }

    /// Counts `elapsed` towards the end of probation. `None` stands for an incident, which discards the unstored time.
    pub fn count_healthy_time(&mut self, health: &mut TargetHealth, elapsed: Option<Duration>, probation: Duration) {
        self.unstored_healthy_time = elapsed.map_or(Duration::ZERO, |elapsed| self.unstored_healthy_time + elapsed);
        if self.unstored_healthy_time >= probation / STORED_INCREMENTS {
            health.healthy_for = (health.healthy_for + std::mem::take(&mut self.unstored_healthy_time)).min(probation);
        }
    }
}
