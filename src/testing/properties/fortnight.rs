//! Two weeks of a large fleet with the default timers, in which something is always restarting, scaling or unreachable.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fastrand::Rng;
use jiff::{Timestamp, tz::TimeZone};

use super::{
    FaultCounts,
    runner::WorldRunner,
    workload::{ModelWorkload, WorkloadEvent},
    world::{ModelCluster, VERSION, World, WorldKind, ZONES, seconds, start_time},
};
use crate::{
    domain::{
        run::RunPhase,
        schedule::{
            Schedule, time_after,
            window::{Span, Window},
        },
        spec::{
            fleet::{FleetSpec, RolloutMembers},
            rollout::{Member, RolloutSpec, WaveSpec},
        },
        types::{
            int_or_percent::IntOrPercent,
            names::{ClusterName, UpgradeId},
        },
    },
    testing::fixtures,
};

const DAY: Duration = Duration::from_hours(24);
const FORTNIGHT: Duration = Duration::from_hours(14 * 24);

/// Each wave's name, the percentage of the fleet that is upgraded once the wave is done, and its soak in hours.
const WAVES: [(&str, usize, u64); 4] = [("canary", 2, 6), ("early", 12, 4), ("half", 50, 4), ("rest", 100, 2)];

/// How a simulated fortnight has ended.
#[derive(Debug)]
pub struct FortnightResult {
    /// How long the run took, if it completed.
    pub completed_in: Option<Duration>,
    pub is_halted: bool,
    /// How many waves have had a start.
    pub waves_started: usize,
    /// The reason for which the run waits, and the cause of each failure.
    pub reasons: Vec<String>,
}

/// Random times in the fortnight, with this mean time between them.
fn random_times(rng: &mut Rng, mean: Duration) -> Vec<Timestamp> {
    let mut random_times = Vec::new();
    let mut passed = Duration::ZERO;
    loop {
        passed += Duration::from_secs(mean.mul_f64(-(1.0 - rng.f64()).ln()).as_secs());
        if passed >= FORTNIGHT {
            return random_times;
        }
        random_times.push(time_after(start_time(), passed));
    }
}

/// A cluster that is unreachable about every five days, for 2 minutes to 8 hours.
fn noisy_cluster(rng: &mut Rng, region: usize) -> ModelCluster {
    let mut cluster = ModelCluster { region, ..ModelCluster::with_random_speed(rng, 1) };
    for start in random_times(rng, 5 * DAY) {
        let length = Duration::from_secs((120.0 * 240_f64.powf(rng.f64())) as u64);
        cluster.outages.push(Span { start, end: time_after(start, length) });
    }
    cluster
}

/// Each pod restarts every 30 days, a node is lost every 3 days, and a third of the targets scale twice an hour.
fn noisy_workload(rng: &mut Rng) -> ModelWorkload {
    let pods = rng.u32(3..=12);
    let mut workload = ModelWorkload::new("1.1.0", VERSION, pods, seconds(rng, 5, 60));
    for at in random_times(rng, 30 * DAY / pods) {
        workload.schedule(at, WorkloadEvent::Restart { pod_index: rng.usize(..1000) });
    }
    for at in random_times(rng, 3 * DAY) {
        // Now and then the replacement has to wait for a new node.
        let starts_in = if rng.u8(..10) == 0 { seconds(rng, 180, 900) } else { seconds(rng, 10, 120) };
        workload.schedule(at, WorkloadEvent::LoseNode { pod_index: rng.usize(..1000), starts_in });
    }
    if rng.u8(..3) == 0 {
        for at in random_times(rng, Duration::from_hours(1)) {
            workload.schedule(at, WorkloadEvent::ScaleUp { starts_in: seconds(rng, 10, 240) });
            workload.schedule(time_after(at, seconds(rng, 300, 7200)), WorkloadEvent::ScaleDown);
        }
    }
    workload
}

/// Each pod of the new version crashes every 20 to 90 minutes.
fn add_crashes(rng: &mut Rng, workload: &mut ModelWorkload) {
    for pod_index in 0..workload.pods.len() {
        let mut at = start_time();
        while at < time_after(start_time(), FORTNIGHT) {
            at = time_after(at, seconds(rng, 20 * 60, 90 * 60));
            workload.schedule(at, WorkloadEvent::Crash { pod_index });
        }
    }
}

fn fortnight_rollout() -> RolloutSpec {
    let nightly = |zone: &&str| {
        let window = Window { zone: TimeZone::get(zone).unwrap(), ..fixtures::daily_window("01:00", "05:00") };
        Arc::new(Schedule { windows: Some(vec![Arc::new(window)]), ..Schedule::default() })
    };
    let wave = |(name, _, soak): &(&str, usize, u64)| WaveSpec {
        max_concurrent: IntOrPercent::Percent(10),
        max_deferred: IntOrPercent::Percent(5),
        soak: Duration::from_hours(*soak),
        ..fixtures::wave(name)
    };
    let waves = WAVES.iter().map(wave).collect();
    let mut spec =
        RolloutSpec { waves, schedules: ZONES.iter().map(nightly).collect(), ..fixtures::rollout_spec(VERSION) };
    spec.policy.progress_deadline = Duration::from_mins(10);
    spec
}

fn fortnight_world(seed: u64, size: usize, crashes: bool) -> World {
    let mut rng = Rng::with_seed(seed);
    let spec = fortnight_rollout();
    let mut clusters = BTreeMap::new();
    let mut targets = BTreeMap::new();
    let mut members = Vec::new();
    for index in 0..size {
        let name = ClusterName::from(format!("c{index:03}").as_str());
        let id = UpgradeId { rollout: spec.name.clone(), cluster: name.clone(), target: "cart".into() };
        let wave = WAVES.iter().position(|(_, percent, _)| index * 100 < size * percent);
        let region = index % ZONES.len();
        let mut workload = noisy_workload(&mut rng);
        // Only the first wave needs crashes, because a start in any later wave already fails the test.
        if crashes && wave == Some(0) {
            add_crashes(&mut rng, &mut workload);
        }
        clusters.insert(name, noisy_cluster(&mut rng, region));
        targets.insert(id.clone(), workload);
        members.push(Member { id, wave, schedule: region, variant: 0 });
    }
    let schedules = spec.schedules.clone();
    let rollouts = vec![RolloutMembers { spec: Arc::new(spec), members: members.into() }];
    World {
        kind: WorldKind::Fortnight,
        clusters,
        targets,
        spec: Arc::new(FleetSpec { rollouts, ..FleetSpec::default() }),
        schedules,
        restarts: random_times(&mut rng, DAY),
        probe_interval: Duration::from_secs(60),
        end: time_after(start_time(), FORTNIGHT),
        rng,
    }
}

/// Rolls a version out to `size` clusters unattended, and panics if an invariant is violated. With `crashes`, the new
/// version crashes now and then.
pub fn simulate_fortnight(seed: u64, size: usize, crashes: bool, fault_counts: &mut FaultCounts) -> FortnightResult {
    let runner = WorldRunner::run(fortnight_world(seed, size, crashes), None, fault_counts);
    let state = runner.state();
    let run = state.runs.values().next().unwrap();
    let has_start = |wave: &&WaveSpec| runner.starts.keys().any(|id| state.upgrades[id].wave == wave.name);
    let failures = state
        .upgrades
        .values()
        .filter_map(|upgrade| Some(format!("{}: {}", upgrade.id.cluster, upgrade.failure()?.cause)));
    FortnightResult {
        completed_in: (run.phase() == RunPhase::Completed)
            .then(|| runner.now.duration_since(start_time()).unsigned_abs()),
        is_halted: run.phase() == RunPhase::Halted,
        waves_started: runner.world.spec.rollouts[0].spec.waves.iter().filter(has_start).count(),
        reasons: run.wait().map(|wait| wait.to_string()).into_iter().chain(failures).collect(),
    }
}
