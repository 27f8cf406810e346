//! `tests/run bench NAME [NUMBER…]` runs one benchmark against the release binary. docs/reference/performance.md has
//! the methods.

mod endurance;
mod faults;
mod gap;
mod git;
mod inventory;
mod large_clusters;
mod leader;
mod process;
mod race;
mod report;
mod rollouts;
mod scale;
mod simulation;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/support/mod.rs"]
mod support;
mod targets;
mod waves;

use std::{
    process::ExitCode,
    sync::atomic::{AtomicBool, Ordering},
};

const USAGE: &str = "Name a benchmark:
  scale [CLUSTERS…]       idle, a rollout and a restart; default: 1000 and 10000
  postgres [CLUSTERS]     that rollout with two daemons, and a failover
  rollouts [ROLLOUTS [CLUSTERS]]
                          distant clusters with many rollouts each; default: 20 and 500
  targets [DRIVER] [TARGETS…]
                          many targets in one cluster; default: each driver, with 20, 200 and 2000
  race                    beside kubectl, on a real API server
  gap, waves              how soon the next pod and the next wave follow; plan
  large-clusters          clusters with 5,000 pods and 1,000 nodes
  inventory [CLUSTERS]    `fleetup inventory`; default: 1000
  sources                 a chart index of 30 MB, and a repository of 50,000 tags
  git                     500 clusters in one repository, 50 at a time
  report                  a report over 1,000,000 attempts, while upgrades run
  endurance [MINUTES]     rollouts and reloads without a break
  core [RUNS [SEED]]      faults, for the decision core on virtual time; and up to 10 fortnights
  campaign [RUNS [SEED [AT_ONCE]]]
                          faults for each driver, on the simulator
  replace [RUNS [SEED [AT_ONCE]]]
                          those faults, after replacing the binary in FLEETUP_TEST_RELEASED in mid-run
  kills [KILLS [SEED]]    kill -9, on real API servers
  failover [TIMES]        losing the leader
  leader [MINUTES [BUSY_THREADS]]
                          keeping the leader on busy cores; default: 60 and 8
  hanging                 a tenth of 500 clusters never answers";

static MISSED: AtomicBool = AtomicBool::new(false);

/// Records a missed goal. The benchmark fails only at its end, so that a miss hides no later figure.
fn goal(is_met: bool, description: &str) {
    if !is_met {
        println!("MISSED: {description}");
        MISSED.store(true, Ordering::Relaxed);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let mut args: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let names_driver = matches!(&args[..], [name, word, ..] if name == "targets" && targets::is_driver(word));
    let driver = names_driver.then(|| args.remove(1));
    let numbers: Vec<usize> = args.iter().skip(1).map(|arg| arg.parse().expect(USAGE)).collect();
    let number = |index: usize, default| numbers.get(index).copied().unwrap_or(default);
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    match args.first().map(String::as_str) {
        Some("scale") => scale::run(if numbers.is_empty() { &[1000, 10_000] } else { &numbers }).await,
        Some("postgres") => scale::on_postgres(number(0, 10_000)).await,
        Some("targets") => targets::run(driver, if numbers.is_empty() { &[20, 200, 2000] } else { &numbers }).await,
        Some("rollouts") => rollouts::run(number(0, 20), number(1, 500)).await,
        Some("race") => race::run().await,
        Some("gap") => gap::run().await,
        Some("waves") => waves::run().await,
        Some("large-clusters") => large_clusters::run().await,
        Some("inventory") => inventory::inventory(number(0, 1000)).await,
        Some("sources") => inventory::sources().await,
        Some("git") => git::run().await,
        Some("report") => report::run().await,
        Some("endurance") => endurance::run(number(0, 30)).await,
        Some("core") => faults::core(number(0, 100_000) as u64, number(1, 0) as u64),
        Some("campaign") => faults::campaign(number(0, 500), number(1, 0) as u64, number(2, 32)).await,
        Some("replace") => faults::replace(number(0, 55), number(1, 0) as u64, number(2, 32)).await,
        Some("leader") => leader::run(number(0, 60), number(1, 8)).await,
        Some("kills") => faults::kills(number(0, 100), number(1, 0) as u64).await,
        Some("failover") => faults::failovers(number(0, 20)).await,
        Some("hanging") => faults::hanging().await,
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::from(u8::from(MISSED.load(Ordering::Relaxed)))
}
