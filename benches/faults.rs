//! The long forms of the fault tests.

use std::{ops::Range, time::Duration};

use fleetup::FaultCounts;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::json;

use crate::{
    goal,
    process::Process,
    simulation::{Simulation, last_upgrade_end, wait_for_metric},
    support::{
        campaign::{report::Report, run_campaign, scenario::Scenario},
        member::Backend,
        replicas::{LeaderLoss, fail_over},
    },
};

fn print_report(report: &Report) {
    print!("{report}");
    goal(report.violations.is_empty(), "no invariant violated");
}

pub fn core(runs: u64, seed: u64) {
    let mut fired = FaultCounts::default();
    let middle = seed + runs / 2;
    let halves = [seed..middle, middle..seed + runs].map(|seeds| {
        std::thread::spawn(|| {
            let mut fired = FaultCounts::default();
            (fleetup::simulate_faults(seeds, &mut fired), fired)
        })
    });
    let mut violations = Vec::new();
    for (found, counts) in halves.map(|thread| thread.join().unwrap()) {
        violations.extend(found);
        for (fault, count) in counts.0 {
            *fired.0.entry(fault).or_default() += count;
        }
    }
    println!("{runs} runs, {} invariants violated", violations.len());
    for (seed, violation) in &violations {
        println!("seed {seed}: {violation}");
    }
    print_fired(&fired);
    goal(violations.is_empty(), "no invariant violated");
    fortnights(seed..seed + (runs / 1000).min(10));
}

fn print_fired(fired: &FaultCounts) {
    for (fault, count) in &fired.0 {
        println!("{count:>9} {fault}");
    }
}

fn fortnights(seeds: Range<u64>) {
    for crashes in [false, true] {
        let mut fired = FaultCounts::default();
        for seed in seeds.clone() {
            let end = fleetup::simulate_fortnight(seed, 300, crashes, &mut fired);
            let version = if crashes { "a version that crashes now and then" } else { "a good version" };
            print!("300 clusters, seed {seed}, {version}: ");
            match end.completed_in {
                Some(took) => println!("completed in {:.1} days", took.as_secs_f64() / 86_400.0),
                None => println!("waves started: {}; {}", end.waves_started, end.reasons.join("; ")),
            }
            if crashes {
                goal(end.is_halted && end.waves_started == 1, "a bad version stops in its first wave");
            } else {
                goal(end.completed_in.is_some(), "a good version completes within a fortnight");
            }
        }
        print_fired(&fired);
    }
}

pub async fn campaign(runs: usize, seed: u64, concurrency: usize) {
    // Beside dozens of daemons, the real API server and controllers that Helm needs would get almost no CPU time.
    let (with_helm, others): (Vec<_>, Vec<_>) =
        (seed..).take(runs).map(Scenario::new).partition(|scenario| scenario.driver.is_helm());
    let report = run_campaign(Backend::Simulated, others, concurrency).await;
    let report = report.merge(run_campaign(Backend::Simulated, with_helm, concurrency.div_ceil(4)).await);
    print_report(&report);
    goal(runs < 100 || report.unfired_faults().is_empty(), "every kind of fault fired");
}

pub async fn replace(runs: usize, seed: u64, concurrency: usize) {
    let binary = std::env::var("FLEETUP_TEST_RELEASED").expect("FLEETUP_TEST_RELEASED should name the released binary");
    let scenarios = (seed..).take(runs).map(|seed| Scenario::replacing(seed, &binary));
    print_report(&run_campaign(Backend::Simulated, scenarios, concurrency).await);
}

pub async fn kills(count: usize, seed: u64) {
    let mut report = Report::default();
    while report.fired.get("Kill").copied().unwrap_or(0) < count.try_into().unwrap() {
        let next = seed + u64::from(report.runs);
        let on = |backend, first: u64| run_campaign(backend, (first..first + 2).map(Scenario::kills_only), 2);
        let (one, other) = tokio::join!(on(Backend::RealA, next), on(Backend::RealB, next + 2));
        report = report.merge(one).merge(other);
    }
    print_report(&report);
}

pub async fn failovers(times: usize) {
    let losses = [LeaderLoss::Killed, LeaderLoss::Frozen, LeaderLoss::Isolated, LeaderLoss::Stopped];
    let each = stream::iter(losses.into_iter().cycle().take(times))
        .map(async |loss| (loss, fail_over(Backend::RealA, loss).await));
    let all: Vec<_> = each.buffer_unordered(4).collect().await;
    for loss in losses {
        println!(
            "{loss:?}: {:.1?}",
            all.iter()
                .filter(|failover| failover.0 == loss)
                .map(|failover| failover.1.as_secs_f64())
                .collect::<Vec<_>>()
        );
    }
    for (loss, took) in all {
        goal(took < Duration::from_secs(15), "a failover within 15 s");
        goal(loss != LeaderLoss::Killed || took < Duration::from_secs(5), "a failover within 5 s of a kill");
    }
}

/// The same 450 clusters are upgraded twice: alone, and beside 50 clusters that accept requests and never respond.
pub async fn hanging() {
    let fleet = Simulation::start(500).await;
    let mut times = Vec::new();
    fleet.inject(450..500, json!({"hung": true})).await;
    for (clusters, version) in [(450, "1.1.0"), (500, "1.2.0")] {
        std::fs::remove_dir_all(fleet.env.path(".fleetup")).ok();
        fleet.write_fleet(clusters, version, json!({"maxConcurrent": 50}));
        let began = Timestamp::now();
        let daemon = fleet.env.spawn_daemon(&mut fleet.env.command(&["run"]));
        wait_for_metric(&daemon, "upgrades_total", &["succeeded"], 450, Duration::from_secs(2)).await;
        times.push(last_upgrade_end(&daemon).await.duration_since(began).as_secs_f64());
        println!("{} hanging: {:.1} s", clusters - 450, times[times.len() - 1]);
        let process = Process(daemon.pid());
        let mut samples = Vec::new();
        while clusters == 500 && samples.len() < 7 {
            samples.push(process.resident());
            tokio::time::sleep(Duration::from_secs(30)).await;
        }
        if let [first, .., last] = samples[..] {
            println!("MiB every 30 s after that, with the 50 still hanging: {samples:.1?}");
            goal(last <= 1.05 * first, "flat memory");
        }
    }
    goal(times[1] <= 1.1 * times[0], "within 10% of the usual time");
}
