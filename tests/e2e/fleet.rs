//! The small fleets and checks that these scenarios share.

use fleetup::sim::remote::{items, text};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::support::{
    lab::{Daemon, TestEnv, rollout},
    member::{Backend, Member},
};

pub const FAST_PROBES: &[&str] = &["--probe-interval", "500ms"];

/// Each has three pods on 1.0.0, under the real controllers.
pub async fn members<const N: usize>(names: [&str; N]) -> [Member; N] {
    let backends = [Backend::RealA, Backend::RealB].into_iter().cycle();
    let started =
        join_all(names.iter().zip(backends).map(|(name, backend)| Member::running(backend, name, "1.0.0"))).await;
    started.try_into().ok().unwrap()
}

/// To 1.1.0: first the clusters whose names begin with `canary`, then the rest.
pub fn in_waves(soak: &str, mut more: Value) -> Value {
    more["waves"] = json!([{"name": "canary", "selector": "env=canary", "soak": soak}, {"name": "prod"}]);
    rollout("1.1.0", more)
}

/// It fails in a cluster while the lab has a file named `bad` or `bad-CLUSTER`.
pub fn switched_check() -> Value {
    let script = "if test -e bad -o -e bad-{{ cluster.name }}; then echo checkout is down; exit 1; fi";
    json!({"command": {"name": "smoke", "run": ["sh", "-c", script]}})
}

/// Returns once the daemon has probed its clusters several more times, as the runs of [`counting_check`] show.
pub async fn probes_pass(lab: &TestEnv) {
    let before = lab.read("probes").len();
    crate::support::wait_until(async || lab.read("probes").len(), |now| *now >= before + 12).await;
}

pub fn counting_check() -> Value {
    json!({"command": {"name": "count", "run": ["sh", "-c", "echo >> probes"]}})
}

/// Each event as `cluster kind reason`, the oldest first.
pub async fn event_log(lab: &TestEnv) -> Vec<String> {
    let history = lab.run_json(&["history", "--limit", "5000"], 0).await;
    items(&history["events"]).map(|it| ["cluster", "kind", "reason"].map(|key| text(&it[key])).join(" ")).collect()
}

pub async fn phases(daemon: &Daemon<'_>) -> Vec<String> {
    items(&daemon.status().await["rollouts"][0]["upgrades"]).map(|it| text(&it["phase"]).to_owned()).collect()
}
