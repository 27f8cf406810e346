//! A simulated fleet in a process of its own, and the fleet file for it.

use std::{process::Stdio, time::Duration};

use serde_json::{Value, json};
use tokio::{process::Child, time::sleep};

use crate::{
    process::Process,
    support::{
        lab::{Daemon, TestEnv},
        plane,
    },
};

/// Three pods, one after another.
pub const UPGRADE: Duration = Duration::from_secs(10);

/// Its pods never turn ready.
pub const ENDLESS: &str = "9.0.0";

pub struct Simulation {
    pub lab: TestEnv,
    pub size: usize,
    simulator: Child,
}

impl Simulation {
    pub async fn start(size: usize) -> Self {
        let (lab, faults) = (TestEnv::empty(), json!({"podStartMs": UPGRADE.as_millis() / 3, "hanging": [ENDLESS]}));
        let args =
            ["simulate", "--kubeconfig", "sim.json", "--clusters", &size.to_string(), "--faults", &faults.to_string()];
        let mut simulator = lab.command(&args).stderr(Stdio::null()).spawn().unwrap();
        while !lab.path("sim.json").exists() {
            assert_eq!(simulator.try_wait().unwrap(), None, "the simulator needs a file descriptor for each cluster");
            sleep(Duration::from_millis(200)).await;
        }
        Self { lab, size, simulator }
    }

    pub fn process(&self) -> Process {
        Process(self.simulator.id().unwrap())
    }

    /// For the first `clusters`. `more` is merged over the rollout.
    pub fn ask_for(&self, clusters: usize, version: &str, more: Value) {
        let mut rollout = json!({
            "name": "cart", "version": version, "stableFor": "0s",
            "driver": {"statefulSet": {"namespace": "shop", "name": "cart"}},
            "checks": [{"workloads": {"namespace": "kube-system", "statefulSets": ["dns"]}}],
        });
        json_patch::merge(&mut rollout, &more);
        let clusters = (1..=clusters).map(|number| format!("- {{name: sim-{number}, kubeconfig: sim.json}}\n"));
        self.lab.write("fleet.yaml", format!("rollouts: [{rollout}]\nclusters:\n{}", clusters.collect::<String>()));
    }

    pub async fn inject(&self, indexes: impl Iterator<Item = usize>, faults: Value) {
        fleetup::install_crypto_provider();
        let config: Value = serde_json::from_str(&self.lab.read("sim.json")).unwrap();
        for index in indexes {
            let own = plane::kubeconfig("it", &config["clusters"][index]["cluster"], &config["users"][index]["user"]);
            let request = http::Request::put("/faults").body(faults.to_string().into_bytes()).unwrap();
            plane::client(&own).request_text(request).await.unwrap();
        }
    }
}

/// Scrapes until the sum of a metric's samples is `count`.
pub async fn reaches(daemon: &Daemon<'_>, name: &str, parts: &[&str], count: usize, every: Duration) {
    let began = std::time::Instant::now();
    while daemon.metric(name, parts).await.unwrap_or(0.0) < count as f64 {
        assert!(began.elapsed() < Duration::from_mins(15), "{name} {parts:?} does not reach {count}");
        sleep(every).await;
    }
}

/// When the last upgrade ended, by the daemon's record, which is finer than any polling.
pub async fn last_end(daemon: &Daemon<'_>) -> jiff::Timestamp {
    let events: Value = serde_json::from_str(&daemon.text("/api/v1/events?kind=Upgraded&limit=1").await).unwrap();
    crate::support::lab::parse_time(&events["events"][0]["at"])
}
