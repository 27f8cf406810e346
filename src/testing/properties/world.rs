//! A random fleet, and what will befall it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fastrand::Rng;
use jiff::{
    Timestamp,
    civil::{Time, Weekday},
    tz::TimeZone,
};

use super::{
    FaultCounts,
    workload::{Event, Fault, Workload},
};
use crate::{
    domain::{
        schedule::{
            Freeze, Schedule, time_after,
            window::{Recurrence, Span, Window},
        },
        spec::{
            fleet::{FleetSpec, GuardScope, Limit, RolloutMembers},
            rollout::{Member, RolloutSpec, WaveSpec},
        },
        types::{
            int_or_percent::IntOrPercent,
            names::{ClusterName, Labels, UpgradeId},
            version::Stream,
        },
    },
    testing::fixtures,
};

pub const ZONES: [&str; 3] = ["Europe/Berlin", "America/New_York", "Asia/Kolkata"];
pub const VERSION: &str = "1.1.1";

/// Both zones that have them change their clocks within the three weeks after this.
pub fn beginning() -> Timestamp {
    Timestamp::constant(1_804_842_780, 0)
}

pub fn minutes(rng: &mut Rng, most: u64) -> Duration {
    Duration::from_mins(rng.u64(1..=most))
}

pub fn seconds(rng: &mut Rng, least: u64, most: u64) -> Duration {
    Duration::from_secs(rng.u64(least..=most))
}

/// It begins `within` so many minutes of `from`.
fn span(rng: &mut Rng, from: Timestamp, within: u64, longest: u64) -> Span {
    let start = time_after(from, seconds(rng, 1, within * 60));
    Span { start, end: time_after(start, minutes(rng, longest)) }
}

pub fn covers(span: Span, now: Timestamp) -> bool {
    span.start <= now && now < span.end
}

#[derive(Default)]
pub struct Cluster {
    pub region: usize,
    pub outages: Vec<Span>,
    /// Its checks fail, whatever the version.
    pub sick: Option<Fault>,
    pub request_takes: Duration,
    pub probe_takes: Duration,
    pub check_takes: Duration,
}

impl Cluster {
    /// Some answer at once, and some take 2 s for each request or a minute for a check.
    pub fn with_random_speed(rng: &mut Rng, targets: u32) -> Self {
        let request_takes = Duration::from_secs([0, 0, 1, 2][rng.usize(..4)]);
        Self {
            request_takes,
            probe_takes: request_takes * (2 + targets * rng.u32(3..=8)),
            check_takes: Duration::from_secs([0, 0, 4, 35, 60][rng.usize(..5)]),
            ..Self::default()
        }
    }

    /// When the present outage ends.
    pub fn down_until(&self, now: Timestamp) -> Option<Timestamp> {
        self.outages.iter().filter(|span| covers(**span, now)).map(|span| span.end).max()
    }

    pub fn is_sick(&self, now: Timestamp) -> bool {
        self.sick.is_some_and(|fault| fault.shows(now))
    }

    pub fn next_change(&self, now: Timestamp) -> Option<Timestamp> {
        let outages = self.outages.iter().map(|span| span.start).filter(|start| *start > now);
        outages.chain(self.sick.and_then(|fault| fault.next_change(now))).min()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Nothing is slow, nothing goes wrong, and each upgrade takes the same time.
    #[cfg_attr(not(test), allow(dead_code, reason = "only the test of the forecast plays one"))]
    Tidy,
    /// Churn and faults follow each start, where they matter most.
    Untidy(Quality),
    /// All is scheduled beforehand, and the play ends once the run is complete.
    Fortnight,
}

/// Of the new version.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quality {
    Good,
    /// Some targets have a fault, or one short incident.
    Mixed,
    /// Every target fails its check within the hour, and several at the same moment.
    BadLate,
}

pub struct World {
    pub kind: Kind,
    pub clusters: BTreeMap<ClusterName, Cluster>,
    pub targets: BTreeMap<UpgradeId, Workload>,
    pub agenda: Arc<FleetSpec>,
    /// By region.
    pub hours: Vec<Arc<Schedule>>,
    /// Of the daemon.
    pub restarts: Vec<Timestamp>,
    pub probe_interval: Duration,
    pub end: Timestamp,
    pub rng: Rng,
}

impl World {
    /// A fleet in which nothing is slow and nothing is scheduled.
    fn random(seed: u64, kind: Kind) -> Self {
        let mut rng = Rng::with_seed(seed);
        let hours: Vec<_> = ZONES.iter().map(|zone| Arc::new(hours(&mut rng, zone))).collect();
        let mut clusters = BTreeMap::<ClusterName, _>::new();
        for index in 0..=seed % 13 {
            let cluster = Cluster { region: rng.usize(..3), ..Cluster::default() };
            clusters.insert(format!("c{index:02}").as_str().into(), cluster);
        }

        let mut targets = BTreeMap::new();
        let mut rosters = Vec::new();
        for name in ["a", "b"].into_iter().take(1 + usize::from(seed.is_multiple_of(3))) {
            let rules = rules(&mut rng, name, &hours);
            let mut members = Vec::new();
            for (cluster, Cluster { region, .. }) in &clusters {
                let wave = Some(rng.usize(..rules.waves.len()));
                let count = if rng.u8(..16) == 0 { rng.usize(3..=6) } else { 1 };
                for index in 0..count {
                    let target = format!("{name}{index}").as_str().into();
                    let id = UpgradeId { rollout: name.into(), cluster: cluster.clone(), target };
                    let from = ["1.0.0", "1.1.0", "1.1.0", "1.0.0", VERSION][rng.usize(..5)];
                    targets.insert(id.clone(), Workload::new(from, VERSION, rng.u32(2..=4), seconds(&mut rng, 5, 60)));
                    members.push(Member { id, wave, schedule: *region, variant: 0 });
                }
            }
            rosters.push(RolloutMembers { spec: Arc::new(rules), members: members.into() });
        }

        let mut limits = Vec::new();
        for per in [Some("region".to_owned()), None] {
            let streams = if rng.bool() { vec![] } else { vec![Stream::Y] };
            if rng.bool() {
                let scope = GuardScope { streams, ..GuardScope::default() };
                limits.push(Limit {
                    name: String::new(),
                    exempt: Default::default(),
                    scope,
                    per,
                    max_concurrent: IntOrPercent::Count(rng.usize(1..4)),
                });
            }
        }
        let labels = |(name, it): (&ClusterName, &Cluster)| {
            (name.clone(), Labels::from([("region".into(), it.region.to_string())]))
        };
        Self {
            kind,
            agenda: Arc::new(FleetSpec {
                rollouts: rosters,
                limits,
                labels: clusters.iter().map(labels).collect(),
                summary: None,
            }),
            clusters,
            targets,
            hours,
            restarts: Vec::new(),
            probe_interval: Duration::from_mins(10),
            end: time_after(beginning(), Duration::from_hours(24 * 200)),
            rng,
        }
    }

    #[cfg(test)]
    pub fn tidy(seed: u64) -> Self {
        Self::random(seed, Kind::Tidy)
    }

    pub fn is_tidy(&self) -> bool {
        self.kind == Kind::Tidy
    }

    pub fn untidy(seed: u64) -> Self {
        let quality =
            [Quality::Good, Quality::Good, Quality::Mixed, Quality::Mixed, Quality::BadLate][seed as usize % 5];
        let mut world = Self::random(seed, Kind::Untidy(quality));
        let rng = &mut world.rng;
        for (name, cluster) in &mut world.clusters {
            let targets = world.targets.keys().filter(|id| id.cluster == *name).count();
            *cluster = Cluster { region: cluster.region, ..Cluster::with_random_speed(rng, targets as u32) };
            if rng.u8(..4) == 0 {
                cluster.outages.push(span(rng, beginning(), 3000, 3000));
            }
            if rng.u8(..8) == 0 {
                cluster.sick = Some(Fault::steady(span(rng, beginning(), 3000, 300)));
            }
        }
        world.restarts = (0..2).map(|_| time_after(beginning(), minutes(rng, 4000))).collect();
        world.probe_interval = Duration::from_mins(if rng.u8(..10) == 0 { 1 } else { 5 });
        world
    }

    /// Schedules what follows the start of an upgrade. Returns when the daemon is to restart, if it is.
    pub fn follow_start(&mut self, id: &UpgradeId, now: Timestamp, fired: &mut FaultCounts) -> Option<Timestamp> {
        let Kind::Untidy(quality) = self.kind else { return None };
        let rng = &mut self.rng;
        let workload = self.targets.get_mut(id)?;
        add_churn(rng, workload, now);
        match (quality, rng.u8(..3)) {
            (Quality::Mixed, 0) => fired.add(add_fault(rng, workload, now)),
            (Quality::Mixed, 1) => {
                let within = [15, 90][rng.usize(..2)];
                workload.failing_check = Some(Fault::steady(span(rng, now, within, 9)));
                fired.add("versions whose check fails once, for minutes");
            }
            (Quality::BadLate, _) => {
                let start = time_after(now, Duration::from_secs(3600 - now.as_second().unsigned_abs() % 1800));
                workload.failing_check =
                    Some(Fault::steady(Span { start, end: time_after(start, Duration::from_mins(25)) }));
                fired.add("versions whose check fails late");
            }
            _ => {}
        }
        let within = [3, 120][rng.usize(..2)];
        if rng.u8(..8) == 0 {
            self.clusters.get_mut(&id.cluster)?.outages.push(span(rng, now, within, 120));
        }
        (rng.u8(..12) == 0).then(|| time_after(now, seconds(rng, 1, within * 60)))
    }
}

/// Only what the rules tolerate. Half of it falls into the attempt, and half after it.
fn add_churn(rng: &mut Rng, workload: &mut Workload, now: Timestamp) {
    let moment = |rng: &mut Rng| {
        let within = [180, 7200][rng.usize(..2)];
        time_after(now, seconds(rng, 1, within))
    };
    if rng.u8(..3) == 0 {
        // An autoscaler, or nodes that join and leave under a DaemonSet. One in four never lets the target rest.
        let (steps, longest_pause) = if rng.u8(..4) == 0 { (60, 30) } else { (6, 1200) };
        let mut at = moment(rng);
        for step in 0..steps {
            let is_up = step < 2 || step % 2 == 1;
            workload.schedule(
                at,
                if is_up { Event::ScaleUp { starts_in: seconds(rng, 20, 90) } } else { Event::ScaleDown },
            );
            at = time_after(at, seconds(rng, 10, longest_pause));
        }
    }
    if rng.u8(..4) == 0 {
        workload.schedule(moment(rng), Event::LoseNode { place: rng.usize(..12), starts_in: seconds(rng, 10, 240) });
    }
    if rng.u8(..4) == 0 {
        workload.schedule(moment(rng), Event::Restart { place: rng.usize(..12) });
    }
}

/// Each fault ends by itself, which must lift no halt. Returns its name.
fn add_fault(rng: &mut Rng, workload: &mut Workload, now: Timestamp) -> &'static str {
    let within = [6, 120][rng.usize(..2)];
    let late = span(rng, now, within, 45);
    match rng.u8(..6) {
        0 => {
            workload.crash_loop = Some(Fault::steady(Span { start: now, end: late.end }));
            "versions that crash at once"
        }
        1 => {
            let until = time_after(now, minutes(rng, 60));
            workload.stuck_until = Some(until);
            workload.schedule(until, Event::Finish);
            "versions that are stuck, and finish by themselves"
        }
        2 => {
            workload.crash_loop = Some(Fault::steady(late));
            "versions that crash late"
        }
        3 => {
            workload.failing_check = Some(Fault::steady(late));
            "versions whose check fails late"
        }
        4 => {
            let bad_for = seconds(rng, 5, 300);
            workload.failing_check = Some(Fault { span: late, period: bad_for + seconds(rng, 4, 600), bad_for });
            "versions whose check flaps"
        }
        _ => {
            let longest_pause = [20, 300, 1800][rng.usize(..3)];
            let mut at = late.start;
            while at < late.end {
                workload.schedule(at, Event::Crash { place: rng.usize(..12) });
                at = time_after(at, seconds(rng, 4, longest_pause));
            }
            "versions that are ready between crashes"
        }
    }
}

fn rules(rng: &mut Rng, name: &str, hours: &[Arc<Schedule>]) -> RolloutSpec {
    let waves = (0..rng.usize(1..4)).map(|index| wave(rng, index)).collect();
    let mut rules =
        RolloutSpec { name: name.into(), waves, schedules: hours.to_vec(), ..fixtures::rollout_spec(VERSION) };
    rules.after.extend((name == "b" && rng.bool()).then(|| "a".into()));
    rules.upgrade_at = (rng.u8(..4) == 0).then(|| time_after(beginning(), minutes(rng, 2000)));
    rules.start_within = (rng.u8(..5) == 0).then(|| minutes(rng, 5000));
    rules.policy.progress_deadline = Duration::from_mins(20);
    rules.policy.auto_rollback = rng.bool();
    rules
}

fn hours(rng: &mut Rng, zone: &str) -> Schedule {
    let mut days: Vec<_> = Weekday::Monday.cycle_forward().take(7).filter(|_| rng.bool()).collect();
    days.push(Weekday::Sunday);
    let from = Time::constant([22, 1, 9][rng.usize(..3)], 30, 0, 0);
    let pattern = Recurrence::Weekly { days, from, to: from.wrapping_add(Duration::from_hours(rng.u64(3..9))) };
    let zone = TimeZone::get(zone).unwrap();
    let window = Window {
        recurrence: pattern,
        zone,
        min_remaining: Duration::from_mins(rng.u64(..2) * 40),
        ..fixtures::daily_window("00:00", "01:00")
    };
    let scope = GuardScope { streams: if rng.bool() { vec![] } else { vec![Stream::Y] }, ..GuardScope::default() };
    let freeze =
        rng.bool().then(|| Arc::new(Freeze { name: "freeze".into(), scope, span: span(rng, beginning(), 2000, 4000) }));
    Schedule { windows: (rng.u8(..3) > 0).then(|| vec![Arc::new(window)]), freezes: freeze.into_iter().collect() }
}

fn wave(rng: &mut Rng, index: usize) -> WaveSpec {
    WaveSpec {
        max_concurrent: [IntOrPercent::Count(1), IntOrPercent::Count(3), IntOrPercent::Percent(50)][rng.usize(..3)],
        max_failures: IntOrPercent::Count(rng.usize(..2)),
        max_deferred: IntOrPercent::Count(rng.usize(..3)),
        soak: if rng.bool() { minutes(rng, 180) } else { Duration::ZERO },
        ..fixtures::wave(&format!("w{index}"))
    }
}
