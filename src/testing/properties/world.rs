//! The model that the daemon's rules are tested against: clusters, targets, and a fleet spec.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fastrand::Rng;
use jiff::Timestamp;

use super::workload::{ModelWorkload, PeriodicFault};
use crate::domain::{
    schedule::{Schedule, time_after, window::Span},
    spec::{fleet::FleetSpec, rollout::RolloutSpec},
    types::names::{ClusterName, RolloutName, UpgradeId},
};

/// The time zone of each region.
pub const ZONES: [&str; 3] = ["Europe/Berlin", "America/New_York", "Asia/Kolkata"];
/// The version that every rollout upgrades to.
pub const VERSION: &str = "1.1.1";

/// The start of every simulation. Berlin and New York both change their clocks within the next three weeks.
pub fn start_time() -> Timestamp {
    Timestamp::constant(1_804_842_780, 0)
}

/// A random duration of whole minutes.
pub fn minutes(rng: &mut Rng, most: u64) -> Duration {
    Duration::from_mins(rng.u64(1..=most))
}

/// A random duration of whole seconds.
pub fn seconds(rng: &mut Rng, least: u64, most: u64) -> Duration {
    Duration::from_secs(rng.u64(least..=most))
}

/// A random span that begins up to `within` minutes after `from`, and lasts up to `longest` minutes.
pub fn random_span(rng: &mut Rng, from: Timestamp, within: u64, longest: u64) -> Span {
    let start = time_after(from, seconds(rng, 1, within * 60));
    Span { start, end: time_after(start, minutes(rng, longest)) }
}

pub fn covers(span: Span, now: Timestamp) -> bool {
    span.start <= now && now < span.end
}

/// The true state of one cluster: its speed and its outages.
#[derive(Default)]
pub struct ModelCluster {
    pub region: usize,
    pub outages: Vec<Span>,
    /// While this fault is active, the cluster's checks fail, whatever the version.
    pub failing_checks: Option<PeriodicFault>,
    pub request_duration: Duration,
    pub probe_duration: Duration,
    pub check_duration: Duration,
}

impl ModelCluster {
    /// Some clusters answer at once, and some take 2 s for each request or a minute for a check.
    pub fn with_random_speed(rng: &mut Rng, targets: u32) -> Self {
        let request_duration = Duration::from_secs([0, 0, 1, 2][rng.usize(..4)]);
        Self {
            request_duration,
            probe_duration: request_duration * (2 + targets * rng.u32(3..=8)),
            check_duration: Duration::from_secs([0, 0, 4, 35, 60][rng.usize(..5)]),
            ..Self::default()
        }
    }

    /// When the current outage ends, if the cluster is down.
    pub fn down_until(&self, now: Timestamp) -> Option<Timestamp> {
        self.outages.iter().filter(|span| covers(**span, now)).map(|span| span.end).max()
    }

    pub fn fails_checks(&self, now: Timestamp) -> bool {
        self.failing_checks.is_some_and(|fault| fault.is_active(now))
    }

    pub fn next_change(&self, now: Timestamp) -> Option<Timestamp> {
        let outages = self.outages.iter().map(|span| span.start).filter(|start| *start > now);
        outages.chain(self.failing_checks.and_then(|fault| fault.next_change(now))).min()
    }
}

/// Which faults a world has, and when they are scheduled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WorldKind {
    /// Nothing is slow, nothing goes wrong, and each upgrade takes the same time.
    #[cfg_attr(not(test), allow(dead_code, reason = "only the test of the forecast uses a faultless world"))]
    Faultless,
    /// Churn and faults follow each start, where they matter most.
    Faulty(VersionQuality),
    /// Every fault is scheduled beforehand, and the simulation ends once the run is complete.
    Fortnight,
}

/// How good the new version is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VersionQuality {
    Good,
    /// Some targets have a fault, or one short incident.
    Mixed,
    /// Every target fails its check within the hour, and several at the same moment.
    BadLate,
}

/// One seeded fleet, with everything that will happen to it.
pub struct World {
    pub kind: WorldKind,
    pub clusters: BTreeMap<ClusterName, ModelCluster>,
    pub targets: BTreeMap<UpgradeId, ModelWorkload>,
    /// The spec that the invariant checker holds the daemon to.
    pub spec: Arc<FleetSpec>,
    /// The schedule of each region.
    pub schedules: Vec<Arc<Schedule>>,
    /// The times at which the daemon restarts.
    pub restarts: Vec<Timestamp>,
    pub probe_interval: Duration,
    pub end: Timestamp,
    pub rng: Rng,
}

impl World {
    pub fn is_faultless(&self) -> bool {
        self.kind == WorldKind::Faultless
    }

    pub fn rollout(&self, name: &RolloutName) -> &RolloutSpec {
        &self.spec.rollouts.iter().find(|rollout| rollout.spec.name == *name).unwrap().spec
    }
}
