//! Runs rollouts and reloads without a break, and checks that the daemon's resource use does not grow.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::time::sleep;

use crate::{goal, process::Process, simulation::Simulation};

const CLUSTERS: usize = 100;
const RELOAD_INTERVAL: Duration = Duration::from_secs(10);

pub async fn run(minutes: usize) {
    let fleet = Simulation::start(CLUSTERS).await;
    // Each reload takes ten clusters out of the file, or puts them back.
    let write_fleet = |release: usize, edit: usize| {
        fleet.write_fleet(
            CLUSTERS - 10 * (edit % 2),
            &format!("1.{release}.0"),
            json!({"maxConcurrent": 34, "priority": edit}),
        )
    };
    write_fleet(1, 0);
    let daemon = fleet.env.start_daemon(&["--retention", "2m"]).await;
    let began = Instant::now();
    let process = Process(daemon.pid());
    let mut release = 1;
    let mut samples = Vec::new();
    while began.elapsed() < Duration::from_mins(minutes as u64) {
        sleep(RELOAD_INTERVAL).await;
        let value = async |name, parts: &[&str]| daemon.metric(name, parts).await.unwrap_or(0.0);
        let tasks = value("tasks", &[]).await + value("actors", &[]).await;
        let store = fleet.env.path(".fleetup/fleetup.db").metadata().unwrap().len() as f64 / f64::from(1 << 20);
        samples.push([process.resident(), tasks, process.descriptors() as f64, store]);
        release += usize::from(value("rollout_upgrades", &["\"Pending"]).await < 10.0);
        write_fleet(release, samples.len());
    }
    let count = async |parts: &[&str]| daemon.metric("upgrades_total", parts).await.unwrap();
    let (attempts, succeeded) = (count(&[]).await, count(&["succeeded"]).await);
    println!("{release} releases, {} reloads, {attempts} attempts, {succeeded} successful", samples.len());
    // The others were cancelled in flight, by a new release or by the removal of their cluster.
    goal(!fleet.env.read("daemon.log").contains(r#"kind="Failed""#), "no upgrade fails");
    for (column, name) in ["MiB resident", "tasks and actors", "file descriptors", "MiB stored"].into_iter().enumerate()
    {
        let sixths = samples.chunks(samples.len().div_ceil(6));
        let peaks: Vec<_> = sixths.map(|sixth| sixth.iter().map(|sample| sample[column]).fold(0.0, f64::max)).collect();
        println!("{name}, the most in each sixth of the time: {peaks:.1?}");
        goal(peaks[peaks.len() - 1] <= 1.1 * peaks[0].max(peaks[1]), "no growth after the first third");
    }
}
