//! A report over a million attempts, while upgrades run.

use std::time::{Duration, Instant};

use serde_json::json;
use sqlx::{Connection, SqliteConnection};

use crate::{
    goal,
    process::Process,
    simulation::{Simulation, last_upgrade_end, wait_for_metric},
    support::test_env::Daemon,
};

const CLUSTERS: usize = 20;
const ATTEMPTS: usize = 1_000_000;

/// Copies the store's first attempt, which has an approval and a window, until there are a million.
async fn fill_store(simulation: &Simulation) {
    let path = simulation.env.path(".fleetup/fleetup.db");
    let mut store = SqliteConnection::connect(&format!("sqlite://{}", path.display())).await.unwrap();
    let copy = "WITH RECURSIVE numbers(n) AS (SELECT MAX(seq) + 1 FROM attempts UNION ALL SELECT n + 1 FROM numbers WHERE n < $1)
                INSERT INTO attempts SELECT 'copy-' || n, n, cluster, rollout, body FROM numbers, attempts WHERE seq = 1";
    sqlx::query(copy).bind(i64::try_from(ATTEMPTS).unwrap()).execute(&mut store).await.unwrap();
    store.close().await.unwrap();
}

/// Upgrades every cluster to `1.ROUND.0`, one after another, and returns the time from the approval to the last end.
async fn roll_out(simulation: &Simulation, daemon: &Daemon<'_>, round: usize) -> Duration {
    simulation.write_fleet(CLUSTERS, &format!("1.{round}.0"), json!({"waves": [{"name": "prod", "approval": true}]}));
    let windows = "windows: [{name: hourly, cron: '0 * * * *', duration: 1h, timezone: UTC}]";
    simulation.env.write("fleet.yaml", format!("{}---\n{windows}\n", simulation.env.read("fleet.yaml")));
    daemon.wait_for_run("Progressing WaitingForApproval").await;
    let approved_at = jiff::Timestamp::now();
    simulation.env.run_ok("approve cart --wave prod --reason CHG-1234567").await;
    wait_for_metric(daemon, "upgrades_total", &["succeeded"], CLUSTERS * round, Duration::from_millis(500)).await;
    last_upgrade_end(daemon).await.duration_since(approved_at).unsigned_abs()
}

async fn download(daemon: &Daemon<'_>, format: &str) {
    let began = Instant::now();
    let request = daemon.request(&format!("/api/v1/report?since=2020-01-01&format={format}"));
    let mut response = request.timeout(Duration::from_mins(10)).send().await.unwrap();
    let (mut lines, mut bytes) = (0, 0);
    while let Some(chunk) = response.chunk().await.unwrap() {
        lines += String::from_utf8_lossy(&chunk).matches('\n').count();
        bytes += chunk.len();
    }
    assert!(lines > ATTEMPTS);
    println!("{format}: {lines} lines and {} MB in {:.1?}", bytes / 1_000_000, began.elapsed());
    goal(began.elapsed() < Duration::from_secs(30), "a report over 1,000,000 attempts takes under 30 s");
}

pub async fn run() {
    let simulation = Simulation::start(CLUSTERS).await;
    simulation.inject(0..CLUSTERS, json!({"podStartMs": 300})).await;
    simulation.write_fleet(CLUSTERS, "1.0.0", json!({}));
    let daemon = simulation.env.start_daemon(&[]).await;
    roll_out(&simulation, &daemon, 1).await;
    daemon.kill().await;
    fill_store(&simulation).await;

    let daemon = simulation.env.start_daemon(&[]).await;
    let alone = roll_out(&simulation, &daemon, 2).await;
    let before = Process(daemon.pid()).peak();
    let reports = async {
        download(&daemon, "json").await;
        download(&daemon, "csv").await;
    };
    let (beside_reports, ()) = tokio::join!(roll_out(&simulation, &daemon, 3), reports);
    let growth = Process(daemon.pid()).peak() - before;
    println!(
        "peak memory: {growth:.0} MiB more; {CLUSTERS} upgrades: {alone:.1?} alone, {beside_reports:.1?} beside the reports"
    );
    goal(growth < 100.0, "a report takes under 100 MiB more");
    goal(beside_reports < alone.mul_f64(1.1), "a report delays no upgrade");
}
