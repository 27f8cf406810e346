//! `follow` and `blocked`: from a release source to production.

mod gitea;
mod hops;
mod runs;
mod sources;

use serde_json::{Value, json};

use crate::support::{
    member::{Backend, Member},
    test_env::{Daemon, TestEnv, phase_and_reason, rollout},
    wait_until,
};

/// A rollout of the StatefulSet `cart` that follows `source`. `source` is merged over a range and a short interval.
fn following(source: Value, extra: Value) -> Value {
    let mut follow = json!({"range": "~1", "every": "300ms"});
    json_patch::merge(&mut follow, &source);
    let mut rollout = rollout("", json!({"version": null, "follow": follow}));
    json_patch::merge(&mut rollout, &extra);
    rollout
}

/// A source that prints the test's file `versions`.
fn file_source() -> Value {
    json!({"command": {"run": ["cat", "versions"]}})
}

/// The simulated cluster `one` on 1.0.0, and a rollout that follows `source`.
async fn simulated_fleet(source: Value) -> (TestEnv, Member) {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    (TestEnv::new(&[&member], following(source, json!({}))), member)
}

/// What `plan` says about the first rollout's `follow`.
async fn planned_follow(env: &TestEnv, code: i32) -> Value {
    env.run_json(&["plan"], code).await["rollouts"][0]["follow"][0].take()
}

/// Waits until the first rollout is in the state `expected`, such as `1.1.0 Halted Halted`, and returns the rollout.
async fn wait_for_version(daemon: &Daemon<'_>, expected: &str) -> Value {
    let state =
        |rollout: &Value| format!("{} {}", rollout["version"].as_str().unwrap_or_default(), phase_and_reason(rollout));
    wait_until(async || daemon.status().await["rollouts"][0].take(), |rollout| state(rollout) == expected).await
}

async fn wait_for_follow(daemon: &Daemon<'_>, part: &str) -> Value {
    let follow = async || daemon.status().await["rollouts"][0]["follow"][0].take();
    wait_until(follow, |follow| follow.to_string().contains(part)).await
}
