//! How soon the next wave starts after a soak, and how long `plan` takes for a large fleet.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::{
    member::{Backend, Member},
    test_env::{TestEnv, parse_time, rollout, upgrade},
    wait_until,
};

const SOAK: Duration = Duration::from_secs(3);
const CLUSTERS: usize = 5000;

/// Measures the delay from the end of the canary's soak to the next wave's start, including every delay on the way.
async fn wave_delay() {
    let canary = Member::running(Backend::RealA, "canary", "1.0.0").await;
    let prod = Member::running(Backend::RealB, "prod", "1.0.0").await;
    let waves = json!({"waves": [{"name": "canary", "selector": "env=canary", "soak": format!("{}s", SOAK.as_secs())}, {"name": "prod"}]});
    let mut delays = Vec::new();
    for patch in 1..=10 {
        let status = TestEnv::new(&[&canary, &prod], rollout(&format!("1.0.{patch}"), waves.clone())).run_once(0).await;
        let gap = parse_time(&upgrade(&status, "prod")["startedAt"])
            .duration_since(parse_time(&upgrade(&status, "canary")["completedAt"]));
        delays.push(gap.unsigned_abs().checked_sub(SOAK).expect("the soak should be served in full"));
    }
    delays.sort();
    println!("after a soak: median {:.0?}, longest {:.0?}", delays[delays.len() / 2], delays[delays.len() - 1]);
    assert!(delays.iter().all(|delay| *delay < Duration::from_secs(1)));
}

async fn plan() {
    let mut env = TestEnv::empty();
    let _simulator = env
        .command(&["simulate", "--kubeconfig", "sim.yaml", "--clusters", &CLUSTERS.to_string()])
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    wait_until(async || env.path("sim.yaml").exists(), |exists| *exists).await;
    let zones = [("eu", "Europe/Berlin"), ("us", "America/New_York"), ("ap", "Asia/Tokyo")];
    let cluster = |index: usize| {
        let env = ["canary", "staging", "prod"][[50, 500].iter().filter(|end| index >= **end).count()];
        json!({"name": format!("sim-{}", index + 1), "kubeconfig": "sim.yaml", "labels": {"env": env, "region": zones[index % 3].0}})
    };
    let window = |(name, zone)| json!({"name": name, "selector": {"region": name}, "days": ["Mon", "Tue", "Wed", "Thu"], "from": "22:00", "to": "04:00", "timezone": zone});
    let waves = ["canary", "staging", "prod"].map(|env| json!({"name": env, "selector": {"env": env}, "soak": "1d"}));
    env.variables.push(("RUST_LOG", "fleetup::cli::plan=debug".into()));
    for max_concurrent in [json!("5%"), json!(1)] {
        let fleet = json!({
            "clusters": (0..CLUSTERS).map(cluster).collect::<Vec<_>>(),
            "windows": zones.map(window),
            "limits": [{"per": "region", "maxConcurrent": 40}],
            "rollouts": [rollout("1.1.0", json!({"driver": {"statefulSet": {"namespace": "shop"}}, "waves": waves, "maxConcurrent": max_concurrent}))],
        });
        env.write("fleet.yaml", fleet.to_string());
        let began = Instant::now();
        let output = env.run(&["plan", "-o", "json", "--log-format", "json"]).await;
        let whole = began.elapsed();
        let plan = serde_json::from_str::<Value>(&output.stdout).unwrap();
        let dated = plan["rollouts"][0]["upgrades"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|upgrade| upgrade["expectedStart"].is_string());
        assert_eq!(dated.count(), CLUSTERS);
        let logged =
            output.stderr.lines().find_map(|line| serde_json::from_str::<Value>(line).ok()?["seconds"].as_f64());
        let network = Duration::from_secs_f64(logged.expect("plan should log how long it read clusters"));
        println!(
            "plan, maxConcurrent {max_concurrent}: {:.2?}, beside {network:.1?} of reading clusters",
            whole - network
        );
        crate::goal(whole - network < Duration::from_secs(2), "a plan within 2 s");
    }
}

pub async fn run() {
    wave_delay().await;
    plan().await;
}
