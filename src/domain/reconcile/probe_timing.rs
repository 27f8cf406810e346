//! How soon an upgraded target has to be probed again.

use std::time::Duration;

use super::{
    DecisionContext,
    observed_time::{LastHealth, ObservedTime},
};
use crate::domain::{
    health::{PROBATION_PERIOD, TargetHealth},
    run::Probation,
    upgrade::Upgrade,
};

/// A soak is probed about this many times, or at the probe interval if that is more often.
const PROBES_PER_SOAK: u32 = 20;
/// The shortest regular delay between two probes of a soak.
const MIN_SOAK_DELAY: Duration = Duration::from_millis(200);
/// The shortest delay between two probes of a target that is in an incident, has just recovered, or has unready pods.
const MIN_HEALTH_DELAY: Duration = Duration::from_secs(1);

/// When an upgraded target has to be probed again, if that is sooner than usual.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeTiming {
    /// The target has to be read in full within this time.
    pub read_within: Option<Duration>,
    /// A routine probe is due within this time.
    pub probe_within: Option<Duration>,
}

impl ProbeTiming {
    pub fn delay(self) -> Option<Duration> {
        self.read_within.into_iter().chain(self.probe_within).min()
    }
}

/// `interval` is the longest delay between two probes. Without an interval, only a soak causes further probes.
pub(super) fn next_probe(
    upgrade: &Upgrade,
    observed_time: &ObservedTime,
    context: DecisionContext<'_>,
    interval: Option<Duration>,
) -> ProbeTiming {
    let Some(on_version) = upgrade.on_version() else { return ProbeTiming::default() };
    let for_soak = soak_delay(observed_time, context, interval);
    let Some(interval) = interval else { return ProbeTiming { read_within: for_soak, probe_within: None } };
    let for_health = health_delay(&on_version.health, observed_time.last_health, context, interval);
    ProbeTiming {
        read_within: for_soak.into_iter().chain(for_health).min(),
        probe_within: delay_after_success(upgrade, context).filter(|delay| *delay < interval),
    }
}

/// The delay until the next sample of a soak, which is shortened to meet the end of the soak.
fn soak_delay(
    observed_time: &ObservedTime,
    context: DecisionContext<'_>,
    interval: Option<Duration>,
) -> Option<Duration> {
    let clock = context.admission.soak?;
    let usual = interval.map_or(clock.soak, |longest| longest.min(clock.soak / PROBES_PER_SOAK)).max(MIN_SOAK_DELAY);
    let remaining =
        if clock.is_running { clock.remaining.saturating_sub(observed_time.soak_credit) } else { clock.remaining };
    if observed_time.last_health != LastHealth::Healthy {
        Some(usual)
    } else if remaining.is_zero() {
        // Another target's outage may last for days, and the pace of a short soak must not last as long.
        interval.filter(|_| clock.has_long_outage).or(Some(usual))
    } else {
        Some(remaining.min(usual))
    }
}

/// The delay for a target whose health is in doubt. `None` if routine probes are enough.
fn health_delay(
    health: &TargetHealth,
    last_health: LastHealth,
    context: DecisionContext<'_>,
    interval: Duration,
) -> Option<Duration> {
    let DecisionContext { rollout, admission, .. } = context;
    let fail_after = rollout.policy.fail_after();
    let soon = (rollout.policy.stable_for / 3).min(fail_after / 3).max(MIN_HEALTH_DELAY).min(interval);
    if let Some(incident) = &health.incident {
        let has_running_clock = incident.lasted < fail_after || incident.recovering_for.is_some();
        return Some(if last_health != LastHealth::Unknown && has_running_clock { soon } else { interval });
    }

    // An intermittent fault has to be noticed as soon as it returns, or other clusters start in the meantime.
    let has_just_recovered = admission.probation == Probation::Recent
        && last_health == LastHealth::Healthy
        && health.incident_count > 0
        && health.healthy_for < fail_after.min(PROBATION_PERIOD);
    if admission.has_queued_upgrades && has_just_recovered {
        return Some(soon);
    }
    // Between rare probes a pod could become ready and then unready again, and the two periods would be added up.
    if health.instances.has_unready() {
        return Some((fail_after / 10).max(MIN_HEALTH_DELAY).min(interval));
    }
    None
}

/// The delay for a target that has just been upgraded, while other upgrades of its run are queued.
fn delay_after_success(upgrade: &Upgrade, context: DecisionContext<'_>) -> Option<Duration> {
    if !context.admission.has_queued_upgrades {
        return None;
    }
    let age = context.now.duration_since(upgrade.attempt()?.completed_at?).unsigned_abs();
    context.rollout.policy.probe_delay_after_success(age)
}
