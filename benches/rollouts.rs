//! Many rollouts in each of many distant clusters, under one limit for the whole fleet.

use std::time::Duration;

use fleetup::sim::{Server, SimCluster, workload};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    goal,
    process::Process,
    simulation::{UPGRADE_DURATION, last_upgrade_end, wait_for_metric},
    support::{Task, test_env::TestEnv},
};

const LATENCY_MS: u32 = 100;
/// The time of the pods, and of the requests that have to follow one another.
const SCHEDULED_DURATION: Duration = Duration::from_secs(13);
const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);

/// 200 upgrades at a time for 500 clusters.
fn concurrency(cluster_count: usize) -> usize {
    (cluster_count * 2).div_ceil(5)
}

/// A cluster with one StatefulSet for each rollout, and the task of its controllers.
async fn cluster_with(apps: &[String]) -> (SimCluster, Task) {
    let cluster = SimCluster::default();
    let client = cluster.client();
    let controllers = Task::spawn(cluster.clone().run_controllers());
    for namespace in ["kube-system", "shop"] {
        workload::namespace(&client, namespace).await.unwrap();
    }
    for app in apps {
        workload::deploy(&client, "shop", workload::stateful_set(app, "shop/app:1.0.0", 3)).await.unwrap();
    }
    cluster.faults.send_modify(|faults| {
        faults.latency_ms = LATENCY_MS;
        faults.pod_start_ms = (UPGRADE_DURATION / 3).as_millis().try_into().unwrap();
    });
    (cluster, controllers)
}

fn fleet_file(clusters: &[(String, SimCluster)], apps: &[String], version: &str) -> Value {
    let concurrency = concurrency(clusters.len());
    let cluster = |(name, _): &(String, SimCluster)| json!({"name": name, "kubeconfig": "sim.json"});
    let rollout = |app| {
        json!({
            "name": app, "version": version, "stableFor": "0s", "maxConcurrent": concurrency,
            "driver": {"statefulSet": {"namespace": "shop", "name": app}},
        })
    };
    json!({
        "clusters": clusters.iter().map(cluster).collect::<Vec<_>>(),
        "limits": [{"maxConcurrent": concurrency}],
        "rollouts": apps.iter().map(rollout).collect::<Vec<_>>(),
    })
}

pub async fn run(rollouts: usize, cluster_count: usize) {
    let apps: Vec<_> = (1..=rollouts).map(|number| format!("app-{number}")).collect();
    let mut clusters = Vec::new();
    let mut tasks = Vec::new();
    for number in 1..=cluster_count {
        let (cluster, controllers) = cluster_with(&apps).await;
        clusters.push((format!("sim-{number}"), cluster));
        tasks.push(controllers);
    }
    let server = Server::bind(&clusters).await.unwrap();
    let env = TestEnv::empty();
    env.write("sim.json", server.kubeconfig.to_string());
    tasks.push(Task::spawn(server.run()));

    let upgrades = cluster_count * rollouts;
    env.write("fleet.yaml", fleet_file(&clusters, &apps, "1.0.0").to_string());
    let daemon = env.start_daemon(&[]).await;
    wait_for_metric(&daemon, "rollout_upgrades", &["UpToDate"], upgrades, Duration::from_secs(2)).await;

    let (process, simulator) = (Process(daemon.pid()), Process(std::process::id()));
    let (began, cpu, simulated) = (Timestamp::now(), process.cpu(), simulator.cpu());
    env.write("fleet.yaml", fleet_file(&clusters, &apps, "1.1.0").to_string());
    for done in (cluster_count..=upgrades).step_by(cluster_count) {
        wait_for_metric(&daemon, "upgrades_total", &["succeeded"], done, SCRAPE_INTERVAL).await;
    }
    let took = last_upgrade_end(&daemon).await.duration_since(began).as_secs_f64();
    let scheduled = upgrades.div_ceil(concurrency(cluster_count)) as f64 * SCHEDULED_DURATION.as_secs_f64();
    let peak = process.peak();
    println!(
        "{cluster_count} clusters with {rollouts} rollouts: {took:.0} s, {:.2} times the schedule; {peak:.0} MiB at the peak, \
         {:.0?} of CPU (the simulator: {:.0?})",
        took / scheduled,
        process.cpu() - cpu,
        simulator.cpu() - simulated
    );
    goal(took <= 1.2 * scheduled && peak <= 450.0, "1.2 times the schedule, and 450 MiB");
}
