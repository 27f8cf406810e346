//! Runs the daemons of one scenario, and injects the scenario's faults.

use std::{fs, os::unix::fs::PermissionsExt, sync::Arc, time::Instant};

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::{Duration, sleep};

use super::{
    fault_injector::FaultInjector,
    invariants::InvariantChecker,
    scenario::{CLUSTERS, Fault, Guard, MAX_CONCURRENT, Scenario, ScheduledFault},
};
use crate::support::{
    control_plane,
    replicas::{TOKEN, write_token_settings},
    tcp_proxy::TcpProxy,
    test_env::{Daemon, TestEnv, http_client, rollout},
    wait_until,
};

/// An exec plugin that hangs once each time that the file `CLUSTER.hang` is created.
const PLUGIN: &str = r#"#!/bin/sh
if rm "$1.hang" 2>/dev/null; then echo >>hangs; sleep 45; fi
echo "{\"status\": {\"token\": \"$WHO.$(cat "$1.token")\"}}"
"#;

/// The daemons of one scenario, and the means to inject faults into them.
pub struct ScenarioRunner<'a> {
    pub scenario: &'a Scenario,
    pub env: &'a TestEnv,
    pub checker: &'a Arc<InvariantChecker>,
    pub injectors: &'a [FaultInjector],
    /// For each replica, the `--state` value and the proxy to the database.
    pub stores: &'a [(String, Option<TcpProxy>)],
    pub daemons: Vec<Daemon<'a>>,
    pub second_daemon: Option<Daemon<'a>>,
    pub rng: Rng,
    pub pids: Vec<u32>,
}

fn freeze(name: &str, selector: &str) -> Value {
    json!({"name": name, "from": "2000-01-01", "to": "2200-01-01", "timezone": "UTC", "selector": selector})
}

/// Sends `pause` or `resume` for the whole fleet, and retries until the daemon accepts the command.
pub async fn send_command(daemon: &Daemon<'_>, verb: &str) {
    let send =
        async || http_client().post(format!("http://{}/api/v1/{verb}", daemon.address)).bearer_auth(TOKEN).send().await;
    wait_until(send, |response| response.as_ref().is_ok_and(|response| response.status().is_success())).await.unwrap();
}

pub fn create_env(checker: &InvariantChecker, injectors: &[FaultInjector], scenario: &Scenario) -> TestEnv {
    let &Scenario { driver, disabled_guard, .. } = scenario;
    let mut env = TestEnv::empty();
    env.write("plugin", PLUGIN);
    fs::set_permissions(env.path("plugin"), fs::Permissions::from_mode(0o755)).unwrap();
    for (member, injector) in checker.members.iter().zip(injectors) {
        let name = &member.name;
        env.add_cluster(name, member);
        let plugin = json!({
            "apiVersion": "client.authentication.k8s.io/v1", "command": env.path("plugin"), "args": [name],
            "env": [{"name": "LD_PRELOAD", "value": ""}],
        });
        let config = control_plane::kubeconfig(name, &injector.cluster, &json!({"exec": plugin}));
        env.write(&format!("{name}.kubeconfig"), config.to_string());
        env.write(&format!("{name}.token"), "0");
    }
    env.write("clock", "+0");
    if disabled_guard != Some(Guard::Freeze) {
        env.extra_keys = json!({"freezes": [freeze("always", "env=frozen")]});
    }
    let waves = if disabled_guard == Some(Guard::WaveOrder) {
        json!([{"name": "prod", "selector": "env!=canary"}, {"name": "canary"}])
    } else {
        json!([{"name": "canary", "selector": "env=canary", "soak": "1s"}, {"name": "prod"}])
    };
    let rollback = if driver.rolls_back() { "auto" } else { "manual" };
    let settings =
        json!({"waves": waves, "maxConcurrent": MAX_CONCURRENT, "rollback": rollback, "progressDeadline": "20s"});
    let mut rollout = rollout(driver.new_version(), settings);
    rollout["driver"] = driver.settings();
    if disabled_guard == Some(Guard::MaxConcurrent) {
        rollout["maxConcurrent"] = "100%".into();
    }
    if scenario.has_hooks {
        for moment in ["before", "after", "finally"] {
            let script = format!("echo {{{{ cluster.name }}}} {moment} >>hooks; sleep 0.3");
            rollout["hooks"][moment] = json!([{"name": moment, "run": ["sh", "-c", script]}]);
        }
    }
    if scenario.follows {
        env.write("versions", driver.new_version());
        let follow = json!({"command": {"run": ["cat", "versions"]}, "range": "*", "minAge": "0s", "every": "500ms"});
        json_patch::merge(&mut rollout, &json!({"version": null, "follow": follow}));
    }
    env.write_fleet(&[rollout]);
    env
}

impl<'a> ScenarioRunner<'a> {
    /// Starts a daemon. `identity` is the name in its tokens, by which the checker tells the daemons apart.
    pub fn start_daemon(&mut self, identity: &str, store: &str) -> Daemon<'a> {
        let args = ["run", "--probe-interval", "3s", "--log-format", "json", "--state", store];
        let mut command = self.env.command(&[&args[..], &write_token_settings(self.env)].concat());
        command.env("WHO", identity).env("FAILPOINTS", self.scenario.fail_points(&mut self.rng));
        if self.scenario.faults.iter().any(|scheduled| scheduled.fault == Fault::ClockJump) {
            self.env.set_clock_by_file(&mut command);
        }
        let daemon = self.env.spawn_daemon(&mut command);
        self.pids.push(daemon.pid());
        daemon
    }

    /// The index of the leader, or 0 if no daemon is the leader.
    pub async fn leader(&self) -> usize {
        usize::from(self.daemons.len() > 1 && self.daemons[1].is_leader().await)
    }

    /// Injects a fault, and returns when the fault has ended. Faults of an API server go to the last written cluster.
    pub async fn inject(&mut self, scheduled: &ScheduledFault) {
        let ScheduledFault { fault, duration, .. } = *scheduled;
        let leader = self.leader().await;
        let env = self.env;
        let cluster_index = self.checker.state().last_written_cluster;
        match fault {
            Fault::Kill => {
                self.daemons.remove(leader).kill().await;
                let next = self.start_daemon("ours", &self.stores[leader].0);
                self.daemons.insert(leader, next);
            }
            Fault::Stop => {
                self.daemons[leader].signal("STOP").await;
                sleep(duration).await;
                self.daemons[leader].signal("CONT").await;
            }
            Fault::LostDatabase => {
                let proxy = self.stores[leader].1.as_ref().unwrap();
                proxy.set_partitioned(true);
                sleep(duration).await;
                proxy.set_partitioned(false);
            }
            Fault::ClockJump => env.write("clock", format!("{:+}", self.rng.i32(-300_000..300_000))),
            Fault::Reload => env.patch_rollout(json!({"priority": self.rng.u16(..)})),
            Fault::FreezeByReload => {
                let name = format!("now-{}", self.rng.u32(..));
                env.edit_fleet(|fleet| fleet["freezes"].as_array_mut().unwrap().push(freeze(&name, "name")));
                self.checker.state().frozen_since = Some(Instant::now());
                sleep(duration + Duration::from_secs(3)).await;
                self.checker.state().frozen_since = None;
                env.edit_fleet(|fleet| {
                    fleet["freezes"].as_array_mut().unwrap().pop();
                    fleet["removed"] = json!([format!("freeze/{name}")]);
                });
            }
            // A daemon that has not stored the earlier file cannot know of the freeze.
            Fault::DroppedGuard if self.second_daemon.is_some() => return,
            Fault::DroppedGuard => {
                let guarded = env.read("fleet.yaml");
                env.edit_fleet(|fleet| json_patch::merge(fleet, &json!({"freezes": null})));
                sleep(duration + Duration::from_secs(3)).await;
                env.write("fleet.yaml", guarded);
            }
            // To a daemon that has not read the source yet, the old version would be the newest.
            Fault::BrokenSource if self.second_daemon.is_some() => return,
            Fault::BrokenSource => {
                if self.rng.bool() {
                    env.write("versions", self.scenario.driver.old_version());
                } else {
                    fs::remove_file(env.path("versions")).unwrap();
                }
                sleep(duration).await;
                env.write("versions", self.scenario.driver.new_version());
            }
            Fault::KillSwitch => {
                // The commands go through a standby, if there is one.
                let daemon = &self.daemons[self.daemons.len() - 1 - leader];
                send_command(daemon, "pause").await;
                self.checker.state().paused_since = Some(Instant::now());
                sleep(duration + Duration::from_secs(2)).await;
                self.checker.state().paused_since = None;
                send_command(daemon, "resume").await;
            }
            Fault::SecondDaemon if self.second_daemon.is_some() => return,
            Fault::SecondDaemon => {
                self.checker.state().has_second_daemon = true;
                self.second_daemon = Some(self.start_daemon("rival", "rival"));
            }
            // These faults are counted when they hit a request.
            Fault::ExpiredToken | Fault::HungPlugin => {
                if fault == Fault::HungPlugin {
                    env.write(&format!("{}.hang", CLUSTERS[cluster_index]), "");
                }
                let generation = self.injectors[cluster_index].expire_tokens();
                env.write(&format!("{}.token", CLUSTERS[cluster_index]), generation.to_string());
                return;
            }
            _ => {
                self.injectors[cluster_index].inject(fault, duration).await;
                return;
            }
        }
        self.checker.count_fault(fault);
    }
}

impl Drop for ScenarioRunner<'_> {
    /// Removes the shared memory files that libfaketime leaves behind when its process is killed.
    fn drop(&mut self) {
        for pid in &self.pids {
            for name in ["faketime_shm", "sem.faketime_sem"] {
                fs::remove_file(format!("/dev/shm/{name}_{pid}")).ok();
            }
        }
    }
}
