//! The daemons of one run, their files, and the faults that fall on them.

use std::{fs, os::unix::fs::PermissionsExt, sync::Arc, time::Instant};

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::{Duration, sleep};

use super::{
    judge::Judge,
    plot::{Blow, CLUSTERS, Fault, MAX_CONCURRENT, NEW, Plot},
    saboteur::Saboteur,
};
use crate::support::{
    cable::Cable,
    lab::{Daemon, Lab, rollout, web},
    plane,
    replicas::{TOKEN, with_tokens},
    until,
};

/// It hangs once for each time that the file is put there.
const PLUGIN: &str = r#"#!/bin/sh
if rm "$1.hang" 2>/dev/null; then echo >>hangs; sleep 45; fi
echo "{\"status\": {\"token\": \"$WHO.$(cat "$1.token")\"}}"
"#;

pub struct Stage<'a> {
    pub plot: &'a Plot,
    pub lab: &'a Lab,
    pub judge: &'a Arc<Judge>,
    pub saboteurs: &'a [Saboteur],
    /// With the way to the database, for each replica.
    pub stores: &'a [(String, Option<Cable>)],
    pub daemons: Vec<Daemon<'a>>,
    pub rival: Option<Daemon<'a>>,
    pub dice: Rng,
    pub pids: Vec<u32>,
}

fn freeze(name: &str, selector: &str) -> Value {
    json!({"name": name, "from": "2000-01-01", "to": "2200-01-01", "timezone": "UTC", "selector": selector})
}

pub async fn give(daemon: &Daemon<'_>, verb: &str) {
    let send = async || web().post(format!("http://{}/api/v1/{verb}", daemon.address)).bearer_auth(TOKEN).send().await;
    until(send, |answer| answer.as_ref().is_ok_and(|it| it.status().is_success())).await.unwrap();
}

pub fn furnish(judge: &Judge, saboteurs: &[Saboteur]) -> Lab {
    let mut lab = Lab::empty();
    lab.write("plugin", PLUGIN);
    fs::set_permissions(lab.path("plugin"), fs::Permissions::from_mode(0o755)).unwrap();
    for (member, saboteur) in judge.members.iter().zip(saboteurs) {
        let name = &member.name;
        lab.add(name, member);
        let plugin = json!({
            "apiVersion": "client.authentication.k8s.io/v1", "command": lab.path("plugin"), "args": [name],
            "env": [{"name": "LD_PRELOAD", "value": ""}],
        });
        let config = plane::kubeconfig(name, &saboteur.cluster, &json!({"exec": plugin}));
        lab.write(&format!("{name}.kubeconfig"), config.to_string());
        lab.write(&format!("{name}.token"), "0");
    }
    lab.write("clock", "+0");
    lab.top = json!({"freezes": [freeze("always", "env=frozen")]});
    let waves = json!([{"name": "canary", "selector": "env=canary", "soak": "1s"}, {"name": "prod"}]);
    let rules = json!({"waves": waves, "maxConcurrent": MAX_CONCURRENT, "rollback": "auto", "progressDeadline": "20s"});
    lab.ask_for(&[rollout(NEW, rules)]);
    lab
}

impl<'a> Stage<'a> {
    pub fn launch(&mut self, who: &str, store: &str) -> Daemon<'a> {
        let args = ["run", "--probe-interval", "3s", "--log-format", "json", "--state", store];
        let mut command = self.lab.command(&[&args[..], &with_tokens(self.lab)].concat());
        command.env("WHO", who).env("FAILPOINTS", self.plot.fail_points(&mut self.dice));
        if self.plot.blows.iter().any(|blow| blow.fault == Fault::ClockJump) {
            self.lab.set_clock_by_file(&mut command);
        }
        let daemon = self.lab.launch(&mut command);
        self.pids.push(daemon.pid());
        daemon
    }

    /// The one that leads, or else the first.
    pub async fn leader(&self) -> usize {
        usize::from(self.daemons.len() > 1 && self.daemons[1].leads().await)
    }

    pub async fn strike(&mut self, &Blow { fault, lasts, .. }: &Blow) {
        let (leader, lab, busiest) = (self.leader().await, self.lab, self.judge.notes().busiest);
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
                cable.pull(true);
                sleep(lasts).await;
                cable.pull(false);
            }
            Fault::ClockJump => lab.write("clock", format!("{:+}", self.dice.i32(-300_000..300_000))),
            Fault::Reload => lab.amend(json!({"priority": self.dice.u16(..)})),
            Fault::FreezeByReload => {
                let name = format!("now-{}", self.dice.u32(..));
                lab.edit(|fleet| fleet["freezes"].as_array_mut().unwrap().push(freeze(&name, "name")));
                self.judge.notes().frozen_since = Some(Instant::now());
                sleep(lasts + Duration::from_secs(3)).await;
                self.judge.notes().frozen_since = None;
                lab.edit(|fleet| {
                    fleet["freezes"].as_array_mut().unwrap().pop();
                    fleet["removed"] = json!([format!("freeze/{name}")]);
                });
            }
            Fault::KillSwitch => {
                // Through a standby, if there is one.
                let daemon = &self.daemons[self.daemons.len() - 1 - leader];
                give(daemon, "pause").await;
                self.judge.notes().paused_since = Some(Instant::now());
                sleep(lasts + Duration::from_secs(2)).await;
                self.judge.notes().paused_since = None;
                give(daemon, "resume").await;
            }
            Fault::SecondDaemon if self.rival.is_some() => return,
            Fault::SecondDaemon => {
                self.judge.notes().has_rival = true;
                self.rival = Some(self.launch("rival", "rival"));
            }
            // These count when they hit a request.
            Fault::ExpiredToken | Fault::HungPlugin => {
                if fault == Fault::HungPlugin {
                    lab.write(&format!("{}.hang", CLUSTERS[busiest]), "");
                }
                return lab.write(
                    &format!("{}.token", CLUSTERS[busiest]),
                    self.saboteurs[busiest].expire_tokens().to_string(),
                );
            }
            _ => return self.saboteurs[busiest].misbehave(fault, lasts).await,
        }
        self.judge.fire(fault);
    }
}

impl Drop for Stage<'_> {
    /// libfaketime leaves these behind when its process is killed.
    fn drop(&mut self) {
        for pid in &self.pids {
            for name in ["faketime_shm", "sem.faketime_sem"] {
                fs::remove_file(format!("/dev/shm/{name}_{pid}")).ok();
            }
        }
    }
}
