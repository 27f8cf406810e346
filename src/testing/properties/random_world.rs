//! Generates a small random world from a seed.
//!
//! The order of the draws decides which world a seed stands for, and regression tests name seeds.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fastrand::Rng;
use jiff::{
    civil::{Time, Weekday},
    tz::TimeZone,
};

use super::{
    workload::{ModelWorkload, PeriodicFault},
    world::{
        ModelCluster, VERSION, VersionQuality, World, WorldKind, ZONES, minutes, random_span, seconds, start_time,
    },
};
use crate::{
    domain::{
        schedule::{
            Freeze, Schedule, time_after,
            window::{Recurrence, Window},
        },
        spec::{
            after::{AfterScope, EarlierRollout},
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

impl World {
    /// A world in which nothing is slow and no fault is scheduled.
    fn random(seed: u64, kind: WorldKind) -> Self {
        let mut rng = Rng::with_seed(seed);
        let schedules: Vec<_> = ZONES.iter().map(|zone| Arc::new(random_schedule(&mut rng, zone))).collect();
        let mut clusters = BTreeMap::<ClusterName, _>::new();
        for index in 0..=seed % 13 {
            let cluster = ModelCluster { region: rng.usize(..3), ..ModelCluster::default() };
            clusters.insert(format!("c{index:02}").as_str().into(), cluster);
        }

        let mut targets = BTreeMap::new();
        let mut rollouts = Vec::new();
        let names: &[&str] = if seed.is_multiple_of(3) { &["a", "b"] } else { &["a"] };
        for &name in names {
            let spec = random_rollout(&mut rng, name, &schedules);
            let mut members = Vec::new();
            for (cluster, ModelCluster { region, .. }) in &clusters {
                let wave = Some(rng.usize(..spec.waves.len()));
                let count = if rng.u8(..16) == 0 { rng.usize(3..=6) } else { 1 };
                for index in 0..count {
                    let target = format!("{name}{index}").as_str().into();
                    let id = UpgradeId { rollout: name.into(), cluster: cluster.clone(), target };
                    let from = ["1.0.0", "1.1.0", "1.1.0", "1.0.0", VERSION][rng.usize(..5)];
                    targets.insert(
                        id.clone(),
                        ModelWorkload::new(from, VERSION, rng.u32(2..=4), seconds(&mut rng, 5, 60)),
                    );
                    members.push(Member { id, wave, schedule: *region, variant: 0 });
                }
            }
            rollouts.push(RolloutMembers { spec: Arc::new(spec), members: members.into() });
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
        let labels = |(name, cluster): (&ClusterName, &ModelCluster)| {
            (name.clone(), Labels::from([("region".into(), cluster.region.to_string())]))
        };
        Self {
            kind,
            spec: Arc::new(FleetSpec {
                rollouts,
                limits,
                labels: clusters.iter().map(labels).map(|(name, labels)| (name, labels.into())).collect(),
                summary: None,
                commit: None,
            }),
            clusters,
            targets,
            schedules,
            restarts: Vec::new(),
            probe_interval: Duration::from_mins(10),
            end: time_after(start_time(), Duration::from_hours(24 * 200)),
            rng,
        }
    }

    #[cfg(test)]
    pub fn faultless(seed: u64) -> Self {
        Self::random(seed, WorldKind::Faultless)
    }

    /// A world with slow clusters, outages and restarts of the daemon. Churn and faults follow each start.
    pub fn faulty(seed: u64) -> Self {
        let quality = match seed % 5 {
            0 | 1 => VersionQuality::Good,
            2 | 3 => VersionQuality::Mixed,
            _ => VersionQuality::BadLate,
        };
        let mut world = Self::random(seed, WorldKind::Faulty(quality));
        let rng = &mut world.rng;
        for (name, cluster) in &mut world.clusters {
            let targets = world.targets.keys().filter(|id| id.cluster == *name).count();
            *cluster = ModelCluster { region: cluster.region, ..ModelCluster::with_random_speed(rng, targets as u32) };
            if rng.u8(..4) == 0 {
                cluster.outages.push(random_span(rng, start_time(), 3000, 3000));
            }
            if rng.u8(..8) == 0 {
                cluster.failing_checks = Some(PeriodicFault::steady(random_span(rng, start_time(), 3000, 300)));
            }
        }
        world.restarts = (0..2).map(|_| time_after(start_time(), minutes(rng, 4000))).collect();
        world.probe_interval = Duration::from_mins(if rng.u8(..10) == 0 { 1 } else { 5 });
        world
    }
}

fn random_rollout(rng: &mut Rng, name: &str, schedules: &[Arc<Schedule>]) -> RolloutSpec {
    let waves = (0..rng.usize(1..4)).map(|index| random_wave(rng, index)).collect();
    let mut spec =
        RolloutSpec { name: name.into(), waves, schedules: schedules.to_vec(), ..fixtures::rollout_spec(VERSION) };
    if name == "b" && rng.bool() {
        // The scope takes no draw of its own, so that each seed keeps its world.
        let scope = if spec.waves.len() == 2 { AfterScope::Fleet } else { AfterScope::Cluster };
        spec.after.push(EarlierRollout { name: "a".into(), scope });
    }
    spec.upgrade_at = (rng.u8(..4) == 0).then(|| time_after(start_time(), minutes(rng, 2000)));
    spec.start_within = (rng.u8(..5) == 0).then(|| minutes(rng, 5000));
    spec.policy.progress_deadline = Duration::from_mins(20);
    spec.policy.auto_rollback = rng.bool();
    spec.max_concurrent_per_cluster = if spec.waves.len() == 1 { 3 } else { 1 };
    spec
}

fn random_schedule(rng: &mut Rng, zone: &str) -> Schedule {
    let mut days: Vec<_> = Weekday::Monday.cycle_forward().take(7).filter(|_| rng.bool()).collect();
    days.push(Weekday::Sunday);
    let from = Time::constant([22, 1, 9][rng.usize(..3)], 30, 0, 0);
    let recurrence = Recurrence::Weekly { days, from, to: from.wrapping_add(Duration::from_hours(rng.u64(3..9))) };
    let zone = TimeZone::get(zone).unwrap();
    let window = Window {
        recurrence,
        zone,
        min_remaining: Duration::from_mins(rng.u64(..2) * 40),
        ..fixtures::daily_window("00:00", "01:00")
    };
    let scope = GuardScope { streams: if rng.bool() { vec![] } else { vec![Stream::Y] }, ..GuardScope::default() };
    let freeze = rng
        .bool()
        .then(|| Arc::new(Freeze { name: "freeze".into(), scope, span: random_span(rng, start_time(), 2000, 4000) }));
    Schedule {
        windows: (rng.u8(..3) > 0).then(|| vec![Arc::new(window)]),
        freezes: freeze.into_iter().collect(),
        ..Schedule::default()
    }
}

fn random_wave(rng: &mut Rng, index: usize) -> WaveSpec {
    WaveSpec {
        max_concurrent: [IntOrPercent::Count(1), IntOrPercent::Count(3), IntOrPercent::Percent(50)][rng.usize(..3)],
        max_failures: IntOrPercent::Count(rng.usize(..2)),
        max_deferred: IntOrPercent::Count(rng.usize(..3)),
        soak: if rng.bool() { minutes(rng, 180) } else { Duration::ZERO },
        ..fixtures::wave(&format!("w{index}"))
    }
}
