//! The fault campaign: the real binary upgrades a small fleet under injected faults, while safety invariants are
//! checked.
//!
//! A seed fixes the fleet, the faults, their order and their timing. How threads interleave is up to the machine.

pub mod driver;
mod fault_injector;
mod invariants;
mod runner;
pub mod scenario;
mod stateful_set;

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use fastrand::Rng;
use fleetup::sim::{
    kinds,
    remote::{self, items, text},
};
use futures::{StreamExt, future::join_all, stream};
use serde_json::{Value, json};
use strum::IntoEnumIterator;
use tokio::{
    runtime::Builder,
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use self::{
    driver::Driver,
    fault_injector::FaultInjector,
    invariants::InvariantChecker,
    runner::ScenarioRunner,
    scenario::{ACTORS, CLUSTERS, Fault, Guard, Scenario},
};
use super::{
    WAIT_TIMEOUT,
    member::{Backend, Member},
    postgres::Database,
    tcp_proxy::TcpProxy,
    test_env::Daemon,
    wait_until,
};

/// The combined result of some scenarios.
#[derive(Default)]
pub struct Report {
    pub runs: u32,
    /// Each violated invariant, with the seed of its scenario.
    pub violations: Vec<String>,
    /// How often each kind of fault has hit something.
    pub fired: BTreeMap<String, u32>,
    /// The daemon logs of the scenarios that violated an invariant.
    pub logs: String,
}

impl Report {
    /// The kinds of fault that never hit anything.
    pub fn unfired_faults(&self) -> Vec<String> {
        let kinds =
            Fault::iter().map(|fault| format!("{fault:?}")).chain(ACTORS.map(|(actor, _)| format!("Panic in {actor}")));
        kinds.filter(|kind| !self.fired.contains_key(kind)).collect()
    }

    pub fn merge(mut self, other: Self) -> Self {
        for (fault, count) in other.fired {
            *self.fired.entry(fault).or_default() += count;
        }
        self.runs += other.runs;
        self.violations.extend(other.violations);
        self.logs += &other.logs;
        self
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} runs, {} invariants violated", self.runs, self.violations.len())?;
        for (fault, count) in &self.fired {
            writeln!(f, "{count:>7} {fault}")?;
        }
        for violation in &self.violations {
            writeln!(f, "{violation}")?;
        }
        Ok(())
    }
}

/// Runs the scenarios, `concurrency` at a time.
pub async fn run_campaign(
    backend: Backend,
    scenarios: impl IntoIterator<Item = Scenario>,
    concurrency: usize,
) -> Report {
    // Each scenario gets its own thread, or its clusters would be as slow as those of all scenarios together.
    let run_on_own_runtime = move |scenario| {
        Builder::new_current_thread().enable_all().build().unwrap().block_on(run_scenario(backend, scenario))
    };
    let runs = stream::iter(scenarios)
        .map(async |scenario| spawn_blocking(move || run_on_own_runtime(scenario)).await.unwrap())
        .buffer_unordered(concurrency);
    runs.fold(Report::default(), async |total, report| total.merge(report)).await
}

async fn start_member(backend: Backend, scenario: &Scenario, name: &str) -> Member {
    let driver = scenario.driver;
    let member = if driver == Driver::StatefulSet && !scenario.has_budgets {
        Member::running(backend, name, driver.old_version()).await
    } else {
        let member = Member::empty(backend, name).await;
        driver.install(&member).await;
        member
    };
    if driver == Driver::EmbeddedCluster {
        // Two clusters with the fixture's id would be one target.
        let installations = member.remote(kinds::INSTALLATION);
        let first = installations.list().await.unwrap().remove(0);
        installations.patch(remote::name(&first), json!({"spec": {"clusterID": name}})).await.unwrap();
    }
    member.inject(|faults| {
        // Two steps overlap only if the first is still under way when a busy daemon takes the second.
        let needs_overlap = matches!(scenario.disabled_guard, Some(Guard::OnePodAtATime | Guard::MaxConcurrent));
        faults.pod_start_ms = if needs_overlap { 3000 } else { 300 };
        faults.pod_stop_ms = 50;
    });
    if scenario.crashing_cluster == Some(name) {
        driver.make_faulty(&member);
    }
    member
}

/// The phases of all upgrades, except in the frozen cluster.
fn phases(status: &Value) -> Vec<&str> {
    items(&status["rollouts"][0]["upgrades"])
        .filter(|upgrade| upgrade["cluster"] != "frozen")
        .map(|upgrade| text(&upgrade["phase"]))
        .collect()
}

fn is_moving(status: &Value) -> bool {
    phases(status).iter().any(|phase| ["Upgrading", "RollingBack"].contains(phase))
}

async fn status_of(daemon: &Daemon<'_>) -> Value {
    timeout(Duration::from_secs(2), daemon.status()).await.unwrap_or_default()
}

/// Returns the status if the rollout has ended. Until then, gives the commands that a person would give.
async fn status_if_ended(runner: &ScenarioRunner<'_>) -> Option<Value> {
    let daemon = &runner.daemons[runner.leader().await];
    let status = status_of(daemon).await;
    runner.checker.check_status(&status).await;
    if status["paused"].is_object() {
        // The daemon has found the second daemon's work and paused. A person would inspect the fleet, and then resume.
        runner::send_command(daemon, "resume").await;
    }
    let is_halted_mid_upgrade = items(&status["rollouts"][0]["upgrades"])
        .any(|upgrade| upgrade["phase"] == "Upgrading" && upgrade["reason"] == "Halted");
    if is_halted_mid_upgrade && !allows_a_failure(runner) {
        // The upgrade was paused when another upgrade failed, and only a person can let it continue.
        runner.env.patch_rollout(json!({"maxFailures": 1}));
    }
    let final_phases = ["Upgraded", "UpToDate", "RolledBack", "Failed"];
    let is_halted = status["rollouts"][0]["phase"] == "Halted" && !allows_a_failure(runner);
    let has_ended = phases(&status).iter().filter(|phase| final_phases.contains(phase)).count() == 4
        || (is_halted && !is_moving(&status));
    let is_second_done = is_second_daemon_done(runner, &status).await;
    if has_ended && is_second_done { Some(status) } else { None }
}

/// Whether [`status_if_ended`] has raised `maxFailures`.
fn allows_a_failure(runner: &ScenarioRunner<'_>) -> bool {
    runner.env.read("fleet.yaml").contains("maxFailures")
}

/// Whether the second daemon, if there is one, has finished, and the first daemon has noticed all its work.
async fn is_second_daemon_done(runner: &ScenarioRunner<'_>, first_status: &Value) -> bool {
    let Some(second_daemon) = &runner.second_daemon else { return true };
    let status = status_of(second_daemon).await;
    let is_halted = status["rollouts"][0]["phase"] == "Halted" || status["paused"].is_object();
    // The first daemon notices the work of the second daemon only at its next probe.
    let is_unnoticed =
        |(second, first): (&str, &str)| ["Upgraded", "RolledBack"].contains(&second) && first == "Pending";
    !phases(&status).is_empty()
        && !phases(&status).into_iter().zip(phases(first_status)).any(is_unnoticed)
        && !is_moving(&status)
        && (is_halted || runner.scenario.crashing_cluster.is_none() || allows_a_failure(runner))
}

async fn run_scenario(backend: Backend, scenario: Scenario) -> Report {
    let mut rng = Rng::with_seed(!scenario.seed);
    let members = join_all(CLUSTERS.map(|name| start_member(backend, &scenario, name))).await;
    let pod_logs = join_all(members.iter().map(Member::log_pods)).await;
    let Scenario { driver, crashing_cluster, .. } = scenario;
    let checker = Arc::new(InvariantChecker { driver, members, crashing_cluster, state: Default::default() });
    let requests = watch::Sender::new(0);
    let injectors = join_all(
        (0..CLUSTERS.len()).map(|index| FaultInjector::start(index, checker.clone(), requests.clone(), rng.fork())),
    )
    .await;
    let env = runner::create_env(&checker, &injectors, &scenario);
    let mut stores = vec![("ours".to_owned(), None)];
    if scenario.uses_postgres {
        let database = Database::create().await;
        let proxies = join_all([(); 2].map(|()| TcpProxy::start(database.port))).await;
        stores = proxies.into_iter().map(|proxy| (database.url_through(proxy.port), Some(proxy))).collect();
    }
    let mut runner = ScenarioRunner {
        scenario: &scenario,
        env: &env,
        checker: &checker,
        injectors: &injectors,
        stores: &stores,
        daemons: Vec::new(),
        second_daemon: None,
        rng,
        pids: Vec::new(),
    };
    runner.daemons = stores.iter().map(|(store, _)| runner.start_daemon("ours", store)).collect();

    for fault in &scenario.faults {
        let due = *requests.borrow() + fault.after_requests;
        timeout(WAIT_TIMEOUT, requests.subscribe().wait_for(|count| *count >= due)).await.ok();
        // A fault after the end of the rollout would prove nothing.
        if checker.is_rollout_over() {
            break;
        }
        runner.inject(fault).await;
    }
    let deadline = Instant::now() + 2 * WAIT_TIMEOUT;
    while status_if_ended(&runner).await.is_none() && Instant::now() < deadline && checker.state().violations.is_empty()
    {
        sleep(Duration::from_millis(250)).await;
    }
    if checker.state().violations.is_empty() {
        checker.require(Instant::now() < deadline, "the rollout does not end");
        let mut attempts = Vec::new();
        let mut counted = 0.0;
        let total = async |daemon: &Daemon<'_>| daemon.metric("upgrades_total", &[]).await;
        wait_until(async || total(&runner.daemons[runner.leader().await]).await, Option::is_some).await;
        let leader = &runner.daemons[runner.leader().await];
        for daemon in [leader].into_iter().chain(&runner.second_daemon) {
            counted += wait_until(async || total(daemon).await, Option::is_some).await.unwrap();
            let history: Value = serde_json::from_str(&daemon.text("/api/v1/history?only=attempts").await).unwrap();
            attempts.extend(items(&history["attempts"]).cloned());
        }
        let status = wait_until(async || leader.status().await, |status| status["rollouts"].is_array()).await;
        checker.check_final_state(&status, &attempts, counted).await;
        if driver == Driver::StatefulSet {
            checker.check_final_stateful_sets(&join_all(pod_logs.iter().map(|log| log.history())).await).await;
        }
        if scenario.has_hooks {
            checker.check_hooks(&env.read("hooks"));
        }
    }
    drop(runner);

    let log = env.read("daemon.log");
    let mut recorded = std::mem::take(&mut *checker.state());
    for line in log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        if line["panicked"] == true {
            *recorded.fired.entry(format!("Panic in {}", text(&line["actor"]))).or_default() += 1;
        }
        if let Some(panic) = line["panic"].as_str()
            && !panic.contains("failpoint")
        {
            recorded.violations.push(panic.to_owned());
        }
    }
    let hangs = env.read("hangs").len().try_into().unwrap();
    if hangs > 0 {
        recorded.fired.insert(format!("{:?}", Fault::HungPlugin), hangs);
    }
    let logs = if recorded.violations.is_empty() { String::new() } else { format!("{scenario:?}\n{log}\n") };
    let violations = recorded
        .violations
        .iter()
        .map(|violation| format!("seed {}, {driver:?}: {violation}", scenario.seed))
        .collect();
    Report { runs: 1, violations, fired: recorded.fired, logs }
}
