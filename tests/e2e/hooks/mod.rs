//! Hooks, and the script that stands in for a team's programs.

mod gates;
mod jobs;
mod programs;
mod restarts;
mod rollbacks;

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::support::{
    member::{Backend, Member},
    test_env::{Daemon, TestEnv, rollout, upgrade},
    wait_until,
};

/// `./hook NAME ARGUMENT…` appends its arguments to the file `calls`, and prints `NAME-out`. Files steer it: it waits
/// while `hold-NAME` exists, fails if `fail-NAME` does, and with `lose-NAME` kills its shim and itself.
const SCRIPT: &str = r#"#!/bin/sh
(IFS='|'; printf '%s\n' "$*" >>calls)
echo "$1-out"
while test -e "hold-$1"; do sleep 0.1; done
if test -e "lose-$1"; then kill -9 $PPID $$; fi
if test -e "fail-$1"; then echo "$1 is broken" >&2; exit 3; fi
"#;

fn hook(name: &str, arguments: &[&str]) -> Value {
    json!({"name": name, "run": ([&["./hook", name], arguments].concat())})
}

fn shell_hook(name: &str, script: &str) -> Value {
    json!({"name": name, "run": ["sh", "-c", script]})
}

/// A rollout to 1.1.0 with the hooks `ticket`, `smoke` and `close`. `extra` is merged over the rollout.
fn env_with_hooks(member: &Member, extra: Value) -> TestEnv {
    let hooks = json!({
        "before": [hook("ticket", &[])],
        "after": [hook("smoke", &[])],
        "finally": [hook("close", &["{{ hooks.ticket.output }}", "{{ result }}"])],
    });
    let env = TestEnv::new(&[member], rollout("1.1.0", json!({"hooks": hooks})));
    env.patch_rollout(extra);
    env.write("hook", SCRIPT);
    fs::set_permissions(env.path("hook"), fs::Permissions::from_mode(0o755)).unwrap();
    env
}

async fn member() -> Member {
    Member::running(Backend::RealA, "one", "1.0.0").await
}

fn calls(env: &TestEnv) -> Vec<String> {
    env.read("calls").lines().map(String::from).collect()
}

fn remove(env: &TestEnv, file: &str) {
    fs::remove_file(env.path(file)).unwrap();
}

/// Waits until the hook with this name is the last one that was called.
async fn wait_for_call(env: &TestEnv, name: &str) {
    wait_until(async || calls(env), |calls| calls.last().is_some_and(|call| call.starts_with(name))).await;
}

async fn wait_for_message(daemon: &Daemon<'_>, part: &str) {
    let message = async || upgrade(&daemon.status().await, "one")["message"].to_string();
    wait_until(message, |message| message.contains(part)).await;
}
