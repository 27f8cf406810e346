//! Two daemons on PostgreSQL keep upgrading while the cores are busy, and the leader has to stay the same.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::time::sleep;

use crate::{
    goal,
    simulation::Simulation,
    support::{postgres::Database, replicas::start_replica},
};

const CLUSTERS: usize = 20;
const RELEASE_INTERVAL: Duration = Duration::from_mins(1);

/// The idle time and the whole time of all cores since the machine started, in clock ticks.
fn core_ticks() -> (f64, f64) {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(8).map(|ticks| ticks.parse().unwrap()).collect();
    (ticks[3] + ticks[4], ticks.iter().sum())
}

pub async fn run(minutes: usize, busy_threads: usize) {
    for _ in 0..busy_threads {
        std::thread::spawn(|| {
            loop {
                std::hint::spin_loop();
            }
        });
    }
    let fleet = Simulation::start(CLUSTERS).await;
    let write_fleet =
        |release: usize| fleet.write_fleet(CLUSTERS, &format!("1.{release}.0"), json!({"maxConcurrent": 5}));
    write_fleet(0);
    let database = Database::create().await;
    let first = start_replica(&fleet.env, &database.url(), &[]).await;
    let _second = start_replica(&fleet.env, &database.url(), &[]).await;
    let (began, (idle_before, all_before)) = (Instant::now(), core_ticks());
    for release in 1..=minutes {
        write_fleet(release);
        sleep(RELEASE_INTERVAL).await;
    }
    let (idle, all) = core_ticks();
    let terms = fleet.env.read("daemon.log").lines().filter(|line| line.contains("leading")).count();
    println!(
        "{:.0?} with the cores {:.0}% busy: {} upgrades, and {} failovers",
        began.elapsed(),
        100.0 * (1.0 - (idle - idle_before) / (all - all_before)),
        first.metric("upgrades_total", &["succeeded"]).await.unwrap_or_default(),
        terms - 1
    );
    goal(terms == 1 && first.is_leader().await, "no needless failover");
}
