//! Small fleets and checks that several end-to-end tests share.

use fleetup::sim::remote::{items, text};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::support::{
    member::{Backend, Member},
    test_env::{Daemon, TestEnv, rollout},
};

pub const FAST_PROBES: &[&str] = &["--probe-interval", "500ms"];

/// Starts members that each have three pods on 1.0.0, under the real controllers.
pub async fn members<const N: usize>(names: [&str; N]) -> [Member; N] {
    let backends = [Backend::RealA, Backend::RealB].into_iter().cycle();
    let started =
        join_all(names.iter().zip(backends).map(|(name, backend)| Member::running(backend, name, "1.0.0"))).await;
    started.try_into().ok().unwrap()
}

/// A rollout to 1.1.0 in two waves: first the clusters whose names begin with `canary`, then the rest.
pub fn in_waves(soak: &str, mut extra: Value) -> Value {
    extra["waves"] = json!([{"name": "canary", "selector": "env=canary", "soak": soak}, {"name": "prod"}]);
    rollout("1.1.0", extra)
}

/// A check that fails in a cluster while the test's folder has a file named `bad` or `bad-CLUSTER`.
pub fn switched_check() -> Value {
    let script = "if test -e bad -o -e bad-{{ cluster.name }}; then echo checkout is down; exit 1; fi";
    json!({"command": {"name": "smoke", "run": ["sh", "-c", script]}})
}

/// Returns once the daemon has probed its clusters several more times, as the runs of [`counting_check`] show.
pub async fn wait_for_probes(env: &TestEnv) {
    let before = env.read("probes").len();
    crate::support::wait_until(async || env.read("probes").len(), |now| *now >= before + 12).await;
}

/// A check that always passes, and counts its runs in the file `probes`.
pub fn counting_check() -> Value {
    json!({"command": {"name": "count", "run": ["sh", "-c", "echo >> probes"]}})
}

/// Each event as `cluster kind reason`, the oldest first.
pub async fn event_log(env: &TestEnv) -> Vec<String> {
    let history = env.run_json(&["history", "--limit", "5000"], 0).await;
    items(&history["events"])
        .map(|event| ["cluster", "kind", "reason"].map(|key| text(&event[key])).join(" "))
        .collect()
}

pub async fn phases(daemon: &Daemon<'_>) -> Vec<String> {
    items(&daemon.status().await["rollouts"][0]["upgrades"]).map(|upgrade| text(&upgrade["phase"]).to_owned()).collect()
}
