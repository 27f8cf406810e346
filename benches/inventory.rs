//! The inventory of a large fleet, and large release sources.

use std::{
    fmt::Write,
    fs::File,
    future::ready,
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use hyper::body::Bytes;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    goal,
    process::Process,
    simulation::{Simulation, last_upgrade_end, wait_for_metric},
    support::{
        http_server::HttpServer,
        test_env::{TestEnv, parse_time},
    },
};

const MAX_MEBIBYTES: f64 = 200.0;

/// Runs a command that must succeed, and returns its time, its peak memory in MiB, and its JSON.
async fn measure(env: &TestEnv, args: &[&str]) -> (Duration, f64, Value) {
    let began = Instant::now();
    let output = File::create(env.path("output.json")).unwrap();
    let mut child = env.command(args).stdout(output).stderr(Stdio::null()).spawn().unwrap();
    let process = Process(child.id().unwrap());
    let mut peak = 0.0_f64;
    while child.try_wait().unwrap().is_none() {
        peak = peak.max(process.peak());
        sleep(Duration::from_millis(2)).await;
    }
    let took = began.elapsed();
    assert!(child.wait().await.unwrap().success(), "{}", env.read("output.json"));
    (took, peak, serde_json::from_str(&env.read("output.json")).unwrap())
}

pub async fn inventory(size: usize) {
    let simulation = Simulation::start(size).await;
    simulation.write_fleet(size, "1.0.0", json!({}));
    for latency in [0, 100] {
        simulation.inject(0..size, json!({"latencyMs": latency})).await;
        let (took, peak, inventory) = measure(&simulation.env, &["inventory", "-o", "json"]).await;
        let clusters = inventory["clusters"].as_array().unwrap();
        assert!(
            clusters.len() == size
                && clusters.iter().all(|cluster| cluster["reachable"] == true && cluster["unread"] == json!([]))
        );
        println!("{size} clusters, {latency} ms away: {took:.1?}, {peak:.0} MiB");
        goal(took < Duration::from_secs(30) && peak < MAX_MEBIBYTES, "an inventory in 30 s and 200 MiB");
    }
}

/// An index as `helm repo index` writes it, with 300 versions of each chart.
fn chart_index(bytes: usize) -> String {
    let mut index = "apiVersion: v1\nentries:\n".to_owned();
    for chart in 0.. {
        if index.len() >= bytes {
            break;
        }
        writeln!(index, "  chart-{chart}:").unwrap();
        for number in (0..300).rev() {
            let version = format!("1.{}.{}", number / 10, number % 10);
            write!(
                index,
                "  - annotations:\n      category: Database\n      images: |\n        - name: chart-{chart}\n          \
                 image: registry.test/charts/chart-{chart}:{version}-debian-12-r0\n        - name: shell\n          \
                 image: registry.test/charts/shell:12-debian-12-r30\n      licenses: Apache-2.0\n    apiVersion: v2\n    \
                 appVersion: {version}\n    created: \"2026-01-01T10:00:00.123456789Z\"\n    dependencies:\n    - name: common\n      \
                 repository: oci://registry.test/charts\n      tags:\n      - common\n      version: 2.x.x\n    \
                 description: A database that keeps its rows in order, and that has a description which is\n      long enough to be folded.\n    \
                 digest: {number:064x}\n    home: https://charts.test\n    icon: https://charts.test/icons/chart-{chart}.png\n    \
                 keywords:\n    - database\n    - sql\n    - cluster\n    maintainers:\n    - name: The chart team\n      \
                 url: https://charts.test/team\n    name: chart-{chart}\n    sources:\n    - https://git.test/charts/chart-{chart}\n    \
                 urls:\n    - https://charts.test/chart-{chart}-{version}.tgz\n    version: {version}\n"
            )
            .unwrap();
        }
    }
    index + "generated: \"2026-01-01T10:00:00Z\"\n"
}

/// Serves a chart index of 30 MB, and a repository of 50,000 tags in pages of 1,000.
async fn large_sources() -> HttpServer {
    let index = Bytes::from(chart_index(30_000_000));
    let mut tags: Vec<_> = (0..50_000).map(|number| format!("1.{}.{}", number / 100, number % 100)).collect();
    tags.sort();
    let pages: Arc<[Bytes]> = tags.chunks(1000).map(|tags| json!({"tags": tags}).to_string().into()).collect();
    HttpServer::start(false, move |request| {
        let response = http::Response::builder();
        let page = request.uri().query().and_then(|query| query.strip_prefix("page=")?.parse().ok()).unwrap_or(0_usize);
        let response = match request.uri().path() {
            "/index.yaml" => response.body(index.clone()),
            "/v2/shop/cart/tags/list" if page + 1 < pages.len() => response
                .header("link", format!("</v2/shop/cart/tags/list?page={}>; rel=\"next\"", page + 1))
                .body(pages[page].clone()),
            "/v2/shop/cart/tags/list" => response.body(pages[page].clone()),
            _ => response.status(404).body(Bytes::new()),
        };
        ready(response.unwrap())
    })
    .await
}

fn idle_rollout(name: &str, mut follow: Value) -> Value {
    json_patch::merge(&mut follow, &json!({"range": "*", "every": "1s"}));
    json!({"name": name, "follow": follow, "selector": "name=none", "driver": {"statefulSet": {"namespace": name, "name": name}}})
}

/// The time from the first start to the last end of 20 upgrades, one after another, with these other rollouts in the fleet.
async fn rollout_time(others: &[Value]) -> Duration {
    const CLUSTERS: usize = 20;
    let simulation = Simulation::start(CLUSTERS).await;
    simulation.inject(0..CLUSTERS, json!({"podStartMs": 300})).await;
    simulation.write_fleet(CLUSTERS, "1.1.0", json!({}));
    let env = &simulation.env;
    env.write("fleet.yaml", format!("{}---\nrollouts: {}\n", env.read("fleet.yaml"), json!(others)));
    let daemon = env.start_daemon(&[]).await;
    wait_for_metric(&daemon, "upgrades_total", &["succeeded"], CLUSTERS, Duration::from_millis(500)).await;
    let history: Value = serde_json::from_str(&daemon.text("/api/v1/history").await).unwrap();
    let starts = history["attempts"].as_array().unwrap().iter().map(|attempt| parse_time(&attempt["startedAt"]));
    println!("  the daemon's peak: {:.0} MiB", Process(daemon.pid()).peak());
    last_upgrade_end(&daemon).await.duration_since(starts.min().unwrap()).unsigned_abs()
}

pub async fn sources() {
    let server = large_sources().await;
    let image = format!("{}/shop/cart", server.url.trim_start_matches("http://"));
    let rollouts = [
        idle_rollout("chart", json!({"helm": {"repo": server.url, "chart": "chart-7"}})),
        idle_rollout("image", json!({"image": image})),
    ];
    let simulation = Simulation::start(1).await;
    for (rollout, newest) in rollouts.iter().zip(["1.29.9", "1.499.99"]) {
        let fleet = json!({"clusters": [{"name": "sim-1", "kubeconfig": "sim.json"}], "rollouts": [rollout]});
        simulation.env.write("fleet.yaml", fleet.to_string());
        let (took, peak, plan) = measure(&simulation.env, &["plan", "-o", "json"]).await;
        assert_eq!(plan["rollouts"][0]["version"], newest);
        println!("{}: {took:.2?}, {peak:.0} MiB", rollout["name"]);
        goal(took < Duration::from_secs(2) && peak < MAX_MEBIBYTES, "a source is read in 2 s and 200 MiB");
    }
    let alone = rollout_time(&[]).await;
    let beside_reads = rollout_time(&rollouts).await;
    println!("20 upgrades in a row: {alone:.2?} alone, {beside_reads:.2?} while both sources are read every second");
    goal(beside_reads < alone.mul_f64(1.05), "reading sources delays the upgrades by under 5%");
}
