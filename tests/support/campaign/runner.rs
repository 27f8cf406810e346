//! Runs the daemons of one scenario, and injects the scenario's faults.

use std::{fs, sync::Arc, time::Instant};

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::{Duration, sleep};

use super::{
    fault_injector::FaultInjector,
    fleet::freeze,
    guard::Guard,
    invariants::InvariantChecker,
    programs,
    scenario::{CLUSTERS, Fault, Scenario, ScheduledFault},
    services::Services,
};
use crate::support::{
    forge,
    programs::free_port,
    replicas::TOKEN,
    tcp_proxy::TcpProxy,
    test_env::{Daemon, TestEnv, http_client},
    wait_until,
};

/// What one daemon is started with, each time that it starts.
pub struct Replica {
    /// The name in the daemon's tokens, by which the checker tells the stores apart.
    identity: &'static str,
    state: String,
    pub address: String,
    database_proxy: Option<TcpProxy>,
}

impl Replica {
    pub fn new(identity: &'static str, state: String, database_proxy: Option<TcpProxy>) -> Self {
        Self { identity, state, address: format!("127.0.0.1:{}", free_port()), database_proxy }
    }
}

/// The daemons of one scenario, and the means to inject faults into them.
pub struct ScenarioRunner<'a> {
    pub scenario: &'a Scenario,
    pub env: &'a TestEnv,
    pub checker: &'a Arc<InvariantChecker>,
    pub injectors: &'a [FaultInjector],
    pub services: &'a Services,
    pub replicas: &'a [Replica],
    pub daemons: Vec<Daemon<'a>>,
    pub second_daemon: Option<Daemon<'a>>,
    /// The binary to start in place of this build.
    pub released_binary: Option<&'a str>,
    pub rng: Rng,
    pub pids: Vec<u32>,
}

/// Sends a steering command once, and returns whether the daemon has accepted it.
pub async fn try_command(daemon: &Daemon<'_>, path: &str, flags: &Value) -> bool {
    let request = http_client().post(format!("http://{}/api/v1/{path}", daemon.address)).bearer_auth(TOKEN);
    request.json(flags).send().await.is_ok_and(|response| response.status().is_success())
}

/// Sends `pause` or `resume` for the whole fleet, and retries until the daemon accepts the command.
pub async fn send_command(daemon: &Daemon<'_>, verb: &str) {
    wait_until(async || try_command(daemon, verb, &json!({})).await, |is_accepted| *is_accepted).await;
}

impl<'a> ScenarioRunner<'a> {
    pub fn start_daemon(&mut self, replica: &Replica) -> Daemon<'a> {
        let args =
            format!("run --probe-interval 3s --log-format json --settings settings.toml --state {}", replica.state);
        let args: Vec<_> = args.split(' ').collect();
        let mut command = match self.released_binary {
            Some(binary) => self.env.command_of(binary, &args),
            None => self.env.command(&args),
        };
        command.env("WHO", replica.identity).env("FAILPOINTS", self.scenario.fail_points(&mut self.rng));
        command.env("FLEETUP_LISTEN", &replica.address).env("FORGE_TOKEN", forge::TOKEN);
        if self.scenario.has_fault(Fault::ClockJump) {
            self.env.set_clock_by_file(&mut command);
        }
        let mut daemon = self.env.spawn_with_log(&mut command, replica.address.clone());
        daemon.use_token(TOKEN);
        self.pids.push(daemon.pid());
        daemon
    }

    /// Ends a daemon with this signal, and starts it again.
    async fn restart(&mut self, index: usize, signal: &str) {
        let daemon = self.daemons.remove(index);
        daemon.signal(signal).await;
        daemon.exit_code().await;
        if self.scenario.disabled_guard == Some(Guard::DurableStore) {
            fs::remove_dir_all(self.env.path("ours")).unwrap();
        }
        let next = self.start_daemon(&self.replicas[index]);
        self.daemons.insert(index, next);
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
            Fault::Kill => self.restart(leader, "KILL").await,
            Fault::ReplaceBinary => {
                self.released_binary = None;
                // The standby goes first, as the manual says.
                if self.daemons.len() > 1 {
                    self.restart(1 - leader, "TERM").await;
                }
                let signal = if self.rng.bool() { "TERM" } else { "KILL" };
                self.restart(leader, signal).await;
            }
            Fault::Stop => {
                self.daemons[leader].signal("STOP").await;
                sleep(duration).await;
                self.daemons[leader].signal("CONT").await;
            }
            Fault::LostDatabase => {
                let proxy = self.replicas[leader].database_proxy.as_ref().unwrap();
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
                sleep(duration + 2 * self.checker.max_write_delay()).await;
                self.checker.state().frozen_since = None;
                env.edit_fleet(|fleet| {
                    fleet["freezes"].as_array_mut().unwrap().pop();
                    fleet["removed"] = json!([format!("freeze/{name}")]);
                });
            }
            // A daemon that has not stored the earlier file cannot know of the freeze.
            Fault::DroppedGuard if self.second_daemon.is_some() => return,
            Fault::DroppedGuard if self.scenario.disabled_guard == Some(Guard::PauseOnLostFreeze) => env.unfreeze(),
            Fault::DroppedGuard => {
                let mut guarded = env.read("fleet.yaml");
                // A jump moves only the daemon's clock, and not the file's date, which is all that shows a revert.
                if self.scenario.has_fault(Fault::ClockJump) {
                    guarded += &format!("\n{}", " ".repeat(self.rng.usize(1..1000)));
                }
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
                sleep(duration + self.checker.max_write_delay() + Duration::from_millis(500)).await;
                self.checker.state().paused_since = None;
                send_command(daemon, "resume").await;
            }
            Fault::SecondDaemon if self.second_daemon.is_some() => return,
            Fault::SecondDaemon => {
                self.checker.state().has_second_daemon = true;
                self.second_daemon = Some(self.start_daemon(&Replica::new("rival", "rival".into(), None)));
            }
            // The remaining faults are counted when they hit something.
            Fault::KillProgram => return programs::kill_next(env, &mut self.rng),
            Fault::ServiceHang | Fault::ServiceError | Fault::ServiceLostAnswer => {
                return self.services.faults.inject(fault, duration, &mut self.rng).await;
            }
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
