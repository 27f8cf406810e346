//! A simulated fleet in a process of its own, and the fleet file for it.

use std::{process::Stdio, time::Duration};

use serde_json::{Value, json};
use tokio::{process::Child, time::sleep};

use crate::{
    process::Process,
    support::{
        control_plane,
        test_env::{Daemon, TestEnv},
    },
};

/// The time that one upgrade takes: three pods, one after another.
pub const UPGRADE_DURATION: Duration = Duration::from_secs(10);

/// A version whose pods never turn ready.
pub const HANGING_VERSION: &str = "9.0.0";

/// A running `fleetup simulate`, and the test environment that has its kubeconfig.
pub struct Simulation {
    pub env: TestEnv,
    pub size: usize,
    simulator: Child,
}

impl Simulation {
    pub async fn start(size: usize) -> Self {
        let env = TestEnv::empty();
        let faults = json!({"podStartMs": UPGRADE_DURATION.as_millis() / 3, "hanging": [HANGING_VERSION]});
        let args =
            ["simulate", "--kubeconfig", "sim.json", "--clusters", &size.to_string(), "--faults", &faults.to_string()];
        let mut simulator = env.command(&args).stderr(Stdio::null()).spawn().unwrap();
        while !env.path("sim.json").exists() {
            assert_eq!(simulator.try_wait().unwrap(), None, "the simulator needs a file descriptor for each cluster");
            sleep(Duration::from_millis(200)).await;
        }
        Self { env, size, simulator }
    }

    pub fn process(&self) -> Process {
        Process(self.simulator.id().unwrap())
    }

    /// Writes a fleet file with the first `clusters` clusters. `extra` is merged over the rollout.
    pub fn write_fleet(&self, clusters: usize, version: &str, extra: Value) {
        let mut rollout = json!({
            "name": "cart", "version": version, "stableFor": "0s",
            "driver": {"statefulSet": {"namespace": "shop", "name": "cart"}},
            "checks": [{"workloads": {"namespace": "kube-system", "statefulSets": ["dns"]}}],
        });
        json_patch::merge(&mut rollout, &extra);
        let clusters = (1..=clusters).map(|number| format!("- {{name: sim-{number}, kubeconfig: sim.json}}\n"));
        self.env.write("fleet.yaml", format!("rollouts: [{rollout}]\nclusters:\n{}", clusters.collect::<String>()));
    }

    pub async fn inject(&self, indexes: impl Iterator<Item = usize>, faults: Value) {
        fleetup::install_crypto_provider();
        let config: Value = serde_json::from_str(&self.env.read("sim.json")).unwrap();
        for index in indexes {
            let kubeconfig =
                control_plane::kubeconfig("it", &config["clusters"][index]["cluster"], &config["users"][index]["user"]);
            let request = http::Request::put("/faults").body(faults.to_string().into_bytes()).unwrap();
            control_plane::client(&kubeconfig).request_text(request).await.unwrap();
        }
    }
}

/// Scrapes until the sum of a metric's samples is `count`.
pub async fn wait_for_metric(daemon: &Daemon<'_>, name: &str, parts: &[&str], count: usize, interval: Duration) {
    let began = std::time::Instant::now();
    while daemon.metric(name, parts).await.unwrap_or(0.0) < count as f64 {
        assert!(began.elapsed() < Duration::from_mins(15), "{name} {parts:?} does not reach {count}");
        sleep(interval).await;
    }
}

/// When the last upgrade ended, by the daemon's record, which is finer than any polling.
pub async fn last_upgrade_end(daemon: &Daemon<'_>) -> jiff::Timestamp {
    let events: Value = serde_json::from_str(&daemon.text("/api/v1/events?kind=Upgraded&limit=1").await).unwrap();
    crate::support::test_env::parse_time(&events["events"][0]["at"])
}
