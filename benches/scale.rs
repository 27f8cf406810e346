//! A large simulated fleet: idle, in a rollout, and through a restart.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use rlimit::Resource;
use serde_json::json;
use sqlx::{Connection, SqliteConnection};
use tokio::time::sleep;

use crate::{
    goal,
    process::Process,
    simulation::{HANGING_VERSION, Simulation, UPGRADE_DURATION, last_upgrade_end, wait_for_metric},
    support::{postgres::Database, replicas::start_replica, test_env::Daemon},
};

/// Two whole probe intervals.
const IDLE_DURATION: Duration = Duration::from_secs(120);
const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);
const SECOND: Duration = Duration::from_secs(1);

const STATUS: &str = "/api/v1/status";
const SUMMARY: &str = "/api/v1/summary";
const PAGE: &str = "/api/v1/status?phase=Pending,UpToDate&limit=100";

/// Memory in MiB, and CPU in seconds.
type Cost = [f64; 2];

#[derive(Default)]
struct ResponseTimes {
    metrics: Vec<Duration>,
    status: Vec<Duration>,
    summary: Vec<Duration>,
    page: Vec<Duration>,
    /// The largest number of series that one upgrade has, and that one health component has.
    series: [usize; 2],
}

impl ResponseTimes {
    async fn scrape(&mut self, daemon: &Daemon<'_>) -> String {
        let began = Instant::now();
        let text = daemon.text("/metrics").await;
        self.metrics.push(began.elapsed());
        let mut counts = HashMap::<_, usize>::new();
        for line in text.lines().filter(|line| line.contains("target=") || line.contains("component=")) {
            *counts
                .entry((line.split("cluster=\"").nth(1).unwrap().split('"').next(), line.contains("component=")))
                .or_default() += 1;
        }
        for ((_, is_component), count) in counts {
            let largest = &mut self.series[usize::from(is_component)];
            *largest = count.max(*largest);
        }
        text
    }

    async fn fetch_status(&mut self, daemon: &Daemon<'_>) {
        for (route, times) in [(SUMMARY, &mut self.summary), (PAGE, &mut self.page), (STATUS, &mut self.status)] {
            let began = Instant::now();
            daemon.request(route).send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap();
            times.push(began.elapsed());
        }
    }

    fn report(mut self) {
        for (route, times, limit) in [
            ("/metrics", &mut self.metrics, 250),
            (STATUS, &mut self.status, 250),
            (SUMMARY, &mut self.summary, 100),
            (PAGE, &mut self.page, 100),
        ] {
            times.sort();
            let median = times[times.len() / 2];
            let longest = times[times.len() - 1];
            println!("  {route}: median {median:.0?}, longest {longest:.0?} of {}", times.len());
            goal(longest < Duration::from_millis(limit), &format!("answers within {limit} ms"));
        }
        println!("  at most {} series for an upgrade, and {} for a component", self.series[0], self.series[1]);
        goal(self.series[0] <= 8 && self.series[1] <= 3, "8 series for an upgrade, and 3 for a component");
    }
}

async fn idle(fleet: &Simulation) -> Cost {
    fleet.write_fleet(fleet.size, "1.0.0", json!({}));
    let began = Instant::now();
    let daemon = fleet.env.spawn_daemon(&mut fleet.env.command(&["run"]));
    rlimit::prlimit(daemon.pid().cast_signed(), Resource::NOFILE, Some((1024, 1024)), None).unwrap();
    wait_for_metric(&daemon, "rollout_upgrades", &["UpToDate"], fleet.size, 2 * SECOND).await;
    let probed = began.elapsed();
    let process = Process(daemon.pid());
    let mut responses = ResponseTimes::default();
    let cpu = process.cpu();
    let began = Instant::now();
    let mut descriptors = 0;
    while began.elapsed() < IDLE_DURATION {
        responses.scrape(&daemon).await;
        descriptors = descriptors.max(process.descriptors());
        sleep(SCRAPE_INTERVAL).await;
    }
    let cpu = (process.cpu() - cpu).as_secs_f64();
    let share = 100.0 * cpu / began.elapsed().as_secs_f64();
    let peak = process.peak();
    println!(
        "idle: all probed after {probed:.0?}; {peak:.0} MiB at the peak, {share:.1}% of a core, {descriptors} descriptors"
    );
    assert_eq!(daemon.metric("api_requests_total", &["unavailable"]).await, Some(0.0));
    goal(peak <= 256.0 && share <= 15.0 && probed <= 60 * SECOND, "256 MiB, 15% of a core, and all probed within 60 s");
    for _ in 0..5 {
        responses.fetch_status(&daemon).await;
    }
    responses.report();
    [peak, cpu]
}

async fn rollout(fleet: &Simulation, daemon: &Daemon<'_>) -> Cost {
    let slots = fleet.size.div_ceil(20);
    wait_for_metric(daemon, "api_requests_total", &["list"], 3 * fleet.size, 2 * SECOND).await;
    let process = Process(daemon.pid());
    let mut responses = ResponseTimes::default();
    let began = Timestamp::now();
    let cpu = process.cpu();
    let simulated = fleet.process().cpu();
    fleet.write_fleet(fleet.size, "1.1.0", json!({"maxConcurrent": slots}));
    let done = format!("result=\"succeeded\",rollout=\"cart\",stream=\"y\"}} {}\n", fleet.size);
    let mut descriptors = 0;
    loop {
        sleep(SCRAPE_INTERVAL).await;
        responses.fetch_status(daemon).await;
        descriptors = descriptors.max(process.descriptors());
        if responses
            .scrape(daemon)
            .await
            .lines()
            .any(|line| line.starts_with("fleetup_upgrades_total") && line.ends_with(done.trim()))
        {
            break;
        }
        assert!(Timestamp::now().duration_since(began).as_mins() < 20, "the rollout does not end");
    }
    let took = last_upgrade_end(daemon).await.duration_since(began).as_secs_f64();
    let ideal = 20.0 * UPGRADE_DURATION.as_secs_f64();
    let peak = process.peak();
    let cpu = (process.cpu() - cpu).as_secs_f64();
    let simulated = fleet.process().cpu() - simulated;
    println!(
        "rollout, {slots} at a time: {took:.0} s from the edit, {:.2} times the ideal; {peak:.0} MiB at the peak, \
         {cpu:.0} s of CPU (the simulator: {simulated:.0?}), {descriptors} descriptors",
        took / ideal
    );
    goal(peak <= 450.0 && took <= 1.1 * ideal, "450 MiB, and 1.1 times the ideal schedule");
    responses.report();
    [peak, cpu]
}

/// Waits until every slot has an upgrade to [`HANGING_VERSION`], and returns the number of slots.
async fn fill_slots(fleet: &Simulation, daemon: &Daemon<'_>) -> usize {
    let slots = fleet.size.div_ceil(20);
    let before = daemon.metric("api_requests_total", &["evict", "\"ok\""]).await.unwrap_or(0.0) as usize;
    fleet.write_fleet(fleet.size, HANGING_VERSION, json!({"maxConcurrent": slots}));
    wait_for_metric(daemon, "api_requests_total", &["evict", "\"ok\""], before + slots, SECOND).await;
    wait_for_metric(daemon, "rollout_upgrades", &["Pending"], fleet.size - slots, 2 * SECOND).await;
    slots
}

async fn restart(fleet: &Simulation, daemon: Daemon<'_>) {
    let slots = fill_slots(fleet, &daemon).await;
    daemon.kill().await;

    let file = fleet.env.path(".fleetup/fleetup.db");
    let events = 100 * fleet.size as i64;
    let mut store = SqliteConnection::connect(file.to_str().unwrap()).await.unwrap();
    let repeat =
        "INSERT INTO events SELECT seq + (SELECT MAX(seq) FROM events), cluster, rollout, body, kind FROM events
                  ORDER BY seq LIMIT MAX(0, $1 - (SELECT COUNT(*) FROM events))";
    while sqlx::query(repeat).bind(events).execute(&mut store).await.unwrap().rows_affected() > 0 {}
    store.close().await.unwrap();

    let began = Instant::now();
    let daemon = fleet.env.spawn_daemon(&mut fleet.env.command(&["run"]));
    let mut first = None;
    while first.is_none() {
        first = daemon.metric("upgrades_total", &[]).await;
        sleep(Duration::from_millis(20)).await;
    }
    assert_eq!(first, Some(fleet.size as f64), "the first scrape should be right");
    let answered = began.elapsed();
    wait_for_metric(&daemon, "api_requests_total", &["update", "\"ok\""], slots, Duration::from_millis(100)).await;
    let resumed = began.elapsed();
    let megabytes = file.metadata().unwrap().len() >> 20;
    println!(
        "restart with {events} events ({megabytes} MiB): metrics after {answered:.1?}, {slots} Leases renewed after {resumed:.1?}"
    );
    goal(resumed <= 5 * SECOND, "resumed within 5 s");
}

pub async fn run(sizes: &[usize]) {
    let mut costs = Vec::new();
    for size in sizes {
        let fleet = Simulation::start(*size).await;
        println!("{size} clusters");
        let idle = idle(&fleet).await;
        let daemon = fleet.env.spawn_daemon(&mut fleet.env.command(&["run"]));
        costs.push([idle, rollout(&fleet, &daemon).await].concat());
        restart(&fleet, daemon).await;
    }
    if let ([small, large], [from, to]) = (&costs[..], sizes) {
        let growth: Vec<_> = small.iter().zip(large).map(|(small, large)| large / small).collect();
        println!("growth of idle memory, idle CPU, rollout memory and rollout CPU: {growth:.1?}");
        goal(growth.iter().all(|factor| *factor <= 1.1 * *to as f64 / *from as f64), "growth in proportion");
    }
}

/// Runs the rollout benchmark with two daemons on PostgreSQL, and then a failover with every slot taken.
pub async fn on_postgres(size: usize) {
    let fleet = Simulation::start(size).await;
    let database = Database::create().await;
    fleet.write_fleet(size, "1.0.0", json!({}));
    let leader = start_replica(&fleet.env, &database.url(), &[]).await;
    let standby = start_replica(&fleet.env, &database.url(), &[]).await;
    rollout(&fleet, &leader).await;
    let mut responses = ResponseTimes::default();
    responses.fetch_status(&standby).await;
    println!(
        "the standby: {:.0} MiB at the peak, the status in {:.0?}",
        Process(standby.pid()).peak(),
        responses.status[0]
    );
    let slots = fill_slots(&fleet, &leader).await;
    let began = Instant::now();
    leader.kill().await;
    wait_for_metric(&standby, "api_requests_total", &["update", "\"ok\""], slots, Duration::from_millis(200)).await;
    println!("failover: {slots} Leases renewed after {:.1?}", began.elapsed());
    goal(began.elapsed() <= 15 * SECOND, "a failover within 15 s");
}
