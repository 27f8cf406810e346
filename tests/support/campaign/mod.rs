//! The fault campaign: the real binary upgrades a small fleet under injected faults, while safety invariants are
//! checked.
//!
//! A seed fixes the fleet, the faults, their order and their timing. How threads interleave is up to the machine.

pub mod driver;
mod ending;
mod fault_injector;
mod fleet;
pub mod guard;
mod invariants;
mod people;
mod pinning;
mod programs;
pub mod report;
mod repository;
mod runner;
pub mod scenario;
mod services;
mod stateful_set;

use std::sync::Arc;

use fastrand::Rng;
use fleetup::sim::remote::text;
use futures::{StreamExt, future::join_all, stream};
use serde_json::Value;
use tokio::{runtime::Builder, sync::watch, task::spawn_blocking, time::timeout};

use self::{
    driver::Driver,
    fault_injector::FaultInjector,
    invariants::InvariantChecker,
    people::People,
    report::Report,
    runner::{Replica, ScenarioRunner},
    scenario::{CLUSTERS, Fault, Scenario},
    services::Services,
};
use super::{
    Task, WAIT_TIMEOUT,
    member::{Backend, Member},
    postgres::Database,
    replicas::write_token_settings,
    tcp_proxy::TcpProxy,
    test_env::TestEnv,
};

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
    let run = async |scenario: Scenario| {
        let title = scenario.title();
        let report = spawn_blocking(move || run_on_own_runtime(scenario)).await.unwrap_or_else(|panic| Report {
            runs: 1,
            violations: vec![format!("{title}: the scenario itself has failed: {panic}")],
            ..Report::default()
        });
        // A long campaign shows what it finds before it ends.
        eprintln!("{title}: {:?}", report.violations);
        report
    };
    let runs = stream::iter(scenarios).map(run).buffer_unordered(concurrency);
    runs.fold(Report::default(), async |total, report| total.merge(report)).await
}

async fn replicas_of(scenario: &Scenario) -> Vec<Replica> {
    if !scenario.uses_postgres {
        return vec![Replica::new("ours", "ours".into(), None)];
    }
    let database = Database::create().await;
    let proxies = join_all([(); 2].map(|()| TcpProxy::start(database.port))).await;
    proxies.into_iter().map(|proxy| Replica::new("ours", database.url_through(proxy.port), Some(proxy))).collect()
}

/// Injects the scenario's faults one after another, and returns how many came before the end of the rollout.
async fn inject_faults(runner: &mut ScenarioRunner<'_>, requests: &watch::Sender<u64>) -> usize {
    let (scenario, checker) = (runner.scenario, runner.checker);
    for (number, fault) in scenario.faults.iter().enumerate() {
        let mut counts = requests.subscribe();
        timeout(WAIT_TIMEOUT, counts.wait_for(|_| checker.state().started.len() >= fault.after_starts)).await.ok();
        let due = *requests.borrow() + fault.after_requests;
        timeout(WAIT_TIMEOUT, counts.wait_for(|count| *count >= due)).await.ok();
        // A fault after the end of the rollout would prove nothing.
        if checker.is_rollout_over() && fault.fault != Fault::ReplaceBinary {
            return number;
        }
        if let Some(git) = &runner.services.git {
            git.commit_as_colleague(number);
        }
        if let Some(registry) = runner.services.pinned_registry() {
            registry.push_again(checker).await;
        }
        runner.inject(fault).await;
    }
    scenario.faults.len()
}

async fn run_scenario(backend: Backend, scenario: Scenario) -> Report {
    let mut rng = Rng::with_seed(!scenario.seed);
    let mut env = TestEnv::empty();
    let members = join_all(CLUSTERS.map(|name| fleet::start_member(backend, &scenario, name))).await;
    let pod_logs = join_all(members.iter().map(Member::log_pods)).await;
    let checker = Arc::new(InvariantChecker { scenario, members, folder: env.path(""), state: Default::default() });
    let scenario = &checker.scenario;
    let requests = watch::Sender::new(0);
    let injectors = join_all(
        (0..CLUSTERS.len()).map(|index| FaultInjector::start(index, checker.clone(), requests.clone(), rng.fork())),
    )
    .await;
    let services = Services::start(&checker).await;
    let replicas = replicas_of(scenario).await;

    fleet::add_clusters(&mut env, &checker.members, &injectors);
    let _hanging = scenario.is_untidy.then(|| fleet::add_hanging_cluster(&mut env, &checker.members[0]));
    fleet::write_fleet(&mut env, scenario, &services.rollout_keys());
    write_token_settings(&env);
    let people = services.provider.as_ref().map(|(issuer, proxy)| {
        let daemon_url = format!("http://{}", replicas[0].address);
        env.write("settings.toml", env.read("settings.toml") + &people::settings(&proxy.url, &daemon_url));
        Task::spawn(People { checker: checker.clone(), issuer: issuer.clone(), daemon_url }.run())
    });
    let mut runner = ScenarioRunner {
        scenario,
        env: &env,
        checker: &checker,
        injectors: &injectors,
        services: &services,
        replicas: &replicas,
        daemons: Vec::new(),
        second_daemon: None,
        released_binary: scenario.released_binary.as_deref(),
        rng,
        pids: Vec::new(),
    };
    runner.daemons = replicas.iter().map(|replica| runner.start_daemon(replica)).collect();

    let injected = inject_faults(&mut runner, &requests).await;
    runner.wait_for_end().await;
    if !runner.has_violation() {
        runner.check_results().await;
        checker.check_launches(&env);
        if scenario.driver == Driver::StatefulSet {
            checker.check_final_stateful_sets(&join_all(pod_logs.iter().map(|log| log.history())).await).await;
        }
        if let Some(git) = &services.git {
            git.check_history(&checker, injected);
        }
        if let Some(registry) = services.pinned_registry() {
            registry.check_digests(&checker).await;
        }
    }
    if !runner.has_violation() && scenario.driver.has_pods() && scenario.crashing_cluster != Some("canary") {
        runner.check_late_failure().await;
    }
    drop((people, runner));
    report_of(&checker, &env)
}

/// Adds what the logs show to what the checker has recorded.
fn report_of(checker: &InvariantChecker, env: &TestEnv) -> Report {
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
    for (fault, file) in [(Fault::HungPlugin, "hangs"), (Fault::KillProgram, programs::KILL_LOG)] {
        let count = env.read(file).lines().count().try_into().unwrap();
        if count > 0 {
            recorded.fired.insert(format!("{fault:?}"), count);
        }
    }
    let scenario = &checker.scenario;
    if !recorded.violations.is_empty() {
        eprintln!("{scenario:?}\n{log}");
    }
    let violations = recorded.violations.iter().map(|violation| format!("{}: {violation}", scenario.title())).collect();
    Report { runs: 1, violations, fired: recorded.fired }
}
