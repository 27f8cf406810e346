//! The daemons of one run, their files, and the faults that fall on them.

use std::{fs, os::unix::fs::PermissionsExt, sync::Arc, time::Instant};

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::{Duration, sleep};

use super::{
    judge::InvariantChecker,
    plot::{CLUSTERS, Fault, MAX_CONCURRENT, NEW, Scenario, ScheduledFault},
    saboteur::FaultInjector,
};
use crate::support::{
    cable::TcpProxy,
    lab::{Daemon, TestEnv, http_client, rollout},
    plane,
    replicas::{TOKEN, write_token_settings},
    wait_until,
};

/// It hangs once for each time that the file is put there.
const PLUGIN: &str = r#"#!/bin/sh
if rm "$1.hang" 2>/dev/null; then echo >>hangs; sleep 45; fi
echo "{\"status\": {\"token\": \"$WHO.$(cat "$1.token")\"}}"
"#;

pub struct ScenarioRunner<'a> {
    pub scenario: &'a Scenario,
    pub lab: &'a TestEnv,
    pub checker: &'a Arc<InvariantChecker>,
    pub injectors: &'a [FaultInjector],
    /// With the way to the database, for each replica.
    pub stores: &'a [(String, Option<TcpProxy>)],
    pub daemons: Vec<Daemon<'a>>,
    pub second_daemon: Option<Daemon<'a>>,
    pub rng: Rng,
    pub pids: Vec<u32>,
}

fn freeze(name: &str, selector: &str) -> Value {
    json!({"name": name, "from": "2000-01-01", "to": "2200-01-01", "timezone": "UTC", "selector": selector})
}

pub async fn send_command(daemon: &Daemon<'_>, verb: &str) {
    let send =
        async || http_client().post(format!("http://{}/api/v1/{verb}", daemon.address)).bearer_auth(TOKEN).send().await;
    wait_until(send, |answer| answer.as_ref().is_ok_and(|it| it.status().is_success())).await.unwrap();
}

pub fn create_env(judge: &InvariantChecker, saboteurs: &[FaultInjector]) -> TestEnv {
    let mut lab = TestEnv::empty();
    lab.write("plugin", PLUGIN);
    fs::set_permissions(lab.path("plugin"), fs::Permissions::from_mode(0o755)).unwrap();
    for (member, saboteur) in judge.members.iter().zip(saboteurs) {
        let name = &member.name;
        lab.add_cluster(name, member);
        let plugin = json!({
            "apiVersion": "client.authentication.k8s.io/v1", "command": lab.path("plugin"), "args": [name],
            "env": [{"name": "LD_PRELOAD", "value": ""}],
        });
        let config = plane::kubeconfig(name, &saboteur.cluster, &json!({"exec": plugin}));
        lab.write(&format!("{name}.kubeconfig"), config.to_string());
        lab.write(&format!("{name}.token"), "0");
    }
    lab.write("clock", "+0");
    lab.extra_keys = json!({"freezes": [freeze("always", "env=frozen")]});
    let waves = json!([{"name": "canary", "selector": "env=canary", "soak": "1s"}, {"name": "prod"}]);
    let rules = json!({"waves": waves, "maxConcurrent": MAX_CONCURRENT, "rollback": "auto", "progressDeadline": "20s"});
    lab.write_fleet(&[rollout(NEW, rules)]);
    lab
}

impl<'a> ScenarioRunner<'a> {
    pub fn launch(&mut self, who: &str, store: &str) -> Daemon<'a> {
        let args = ["run", "--probe-interval", "3s", "--log-format", "json", "--state", store];
        let mut command = self.lab.command(&[&args[..], &write_token_settings(self.lab)].concat());
        command.env("WHO", who).env("FAILPOINTS", self.scenario.fail_points(&mut self.rng));
        if self.scenario.faults.iter().any(|blow| blow.fault == Fault::ClockJump) {
            self.lab.set_clock_by_file(&mut command);
        }
        let daemon = self.lab.spawn_daemon(&mut command);
        self.pids.push(daemon.pid());
        daemon
    }

    /// The one that leads, or else the first.
    pub async fn leader(&self) -> usize {
        usize::from(self.daemons.len() > 1 && self.daemons[1].is_leader().await)
    }

    pub async fn inject(&mut self, &ScheduledFault { fault, duration: lasts, .. }: &ScheduledFault) {
        let (leader, lab, busiest) = (self.leader().await, self.lab, self.checker.state().last_written_cluster);
        match fault {
            Fault::Kill => {
                self.daemons.remove(leader).kill().await;
                let next = self.launch("ours", &self.stores[leader].0);
                self.daemons.insert(leader, next);
            }
            Fault::Stop => {
                self.daemons[leader].signal("STOP").await;
                sleep(lasts).await;
                self.daemons[leader].signal("CONT").await;
            }
            Fault::LostDatabase => {
                let cable = self.stores[leader].1.as_ref().unwrap();
                cable.set_partitioned(true);
                sleep(lasts).await;
                cable.set_partitioned(false);
            }
            Fault::ClockJump => lab.write("clock", format!("{:+}", self.rng.i32(-300_000..300_000))),
            Fault::Reload => lab.patch_rollout(json!({"priority": self.rng.u16(..)})),
            Fault::FreezeByReload => {
                let name = format!("now-{}", self.rng.u32(..));
                lab.edit_fleet(|fleet| fleet["freezes"].as_array_mut().unwrap().push(freeze(&name, "name")));
                self.checker.state().frozen_since = Some(Instant::now());
                sleep(lasts + Duration::from_secs(3)).await;
                self.checker.state().frozen_since = None;
                lab.edit_fleet(|fleet| {
                    fleet["freezes"].as_array_mut().unwrap().pop();
                    fleet["removed"] = json!([format!("freeze/{name}")]);
                });
            }
            Fault::KillSwitch => {
                // Through a standby, if there is one.
                let daemon = &self.daemons[self.daemons.len() - 1 - leader];
                send_command(daemon, "pause").await;
                self.checker.state().paused_since = Some(Instant::now());
                sleep(lasts + Duration::from_secs(2)).await;
                self.checker.state().paused_since = None;
                send_command(daemon, "resume").await;
            }
            Fault::SecondDaemon if self.second_daemon.is_some() => return,
            Fault::SecondDaemon => {
                self.checker.state().has_second_daemon = true;
                self.second_daemon = Some(self.launch("rival", "rival"));
            }
            // These count when they hit a request.
            Fault::ExpiredToken | Fault::HungPlugin => {
                if fault == Fault::HungPlugin {
                    lab.write(&format!("{}.hang", CLUSTERS[busiest]), "");
                }
                return lab.write(
                    &format!("{}.token", CLUSTERS[busiest]),
                    self.injectors[busiest].expire_tokens().to_string(),
                );
            }
            _ => return self.injectors[busiest].inject(fault, lasts).await,
        }
        self.checker.count_fault(fault);
    }
}

impl Drop for ScenarioRunner<'_> {
    /// libfaketime leaves these behind when its process is killed.
    fn drop(&mut self) {
        for pid in &self.pids {
            for name in ["faketime_shm", "sem.faketime_sem"] {
                fs::remove_file(format!("/dev/shm/{name}_{pid}")).ok();
            }
        }
    }
}
