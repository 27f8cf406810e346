//! How much of the time between two probes was observed. None of this is stored: a restart observes nothing.

use std::time::Duration;

use jiff::Timestamp;

use crate::domain::{health::TargetHealth, upgrade::Upgrade};

/// Probes are spread by a twentieth of their interval, and timers ring a little late.
const SLACK: Duration = Duration::from_secs(2);

/// A probe that comes this much later than planned follows a daemon that stood still, or a clock that was set.
const TOO_LATE: Duration = Duration::from_secs(30);

/// Clocks that run at every probe are stored in about this many steps, and not each time.
const STEPS: u32 = 20;

/// The clocks of one target that is upgraded or stuck.
#[derive(Debug, Default)]
pub(super) struct ObservedTime {
    probed_at: Option<Timestamp>,
    /// The pause that was planned after that probe. `None` has no limit.
    planned: Option<Duration>,
    /// What the last probe of an upgraded target found.
    pub last: LastSeen,
    /// Whether the soak clock was credited at the last probe, and by how much.
    pub credited: Duration,
    unstored_health: Duration,
    unstored_stuck: Duration,
}

/// An upgraded target's health at one probe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum LastSeen {
    #[default]
    Unknown,
    Well,
    InIncident,
}

impl ObservedTime {
    /// The observed time since the last probe. This one has taken `took`.
    pub fn lap(&mut self, took: Duration, now: Timestamp) -> Duration {
        let gap = self.probed_at.replace(now).and_then(|then| Duration::try_from(now.duration_since(then)).ok());
        let Some(gap) = gap else { return Duration::ZERO };
        let Some(planned) = self.planned else { return gap };
        let explained = planned + planned / 20 + took + SLACK;
        if gap > explained + TOO_LATE { Duration::ZERO } else { gap.min(explained) }
    }

    pub fn expect_next_within(&mut self, pause: Option<Duration>) {
        self.planned = pause;
    }

    pub fn count_stuck_time(&mut self, upgrade: &mut Upgrade, elapsed: Duration, defer_after: Duration) {
        if !upgrade.is_stuck() && !upgrade.is_upgraded_and_unreachable() {
            self.unstored_stuck = Duration::ZERO;
            return;
        }
        self.unstored_stuck += elapsed;
        if self.unstored_stuck >= defer_after / STEPS {
            upgrade.stuck_for = (upgrade.stuck_for + std::mem::take(&mut self.unstored_stuck)).min(defer_after);
        }
    }

    /// Counts towards the end of probation. `None` is an incident, which takes the unstored time back.
    pub fn count_healthy_time(&mut self, health: &mut TargetHealth, elapsed: Option<Duration>, probation: Duration) {
        self.unstored_health = elapsed.map_or(Duration::ZERO, |elapsed| self.unstored_health + elapsed);
        if self.unstored_health >= probation / STEPS {
            health.healthy_for = (health.healthy_for + std::mem::take(&mut self.unstored_health)).min(probation);
        }
    }
}
