//! The fault campaign: the real binary upgrades a small fleet while all around it fails, and the clusters judge.
//!
//! A seed fixes the fleet, the faults, their order and their moments. How threads interleave is up to the machine.

mod judge;
pub mod plot;
mod saboteur;
mod stage;

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use fastrand::Rng;
use fleetup::sim::{
    remote::{items, text},
    workload,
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
    judge::InvariantChecker,
    plot::{ACTORS, CLUSTERS, Fault, NEW, OLD, Scenario},
    saboteur::FaultInjector,
    stage::ScenarioRunner,
};
use super::{
    WAIT_TIMEOUT,
    cable::TcpProxy,
    lab::Daemon,
    member::{Backend, Member},
    postgres::Database,
    wait_until,
};

#[derive(Default)]
pub struct Report {
    pub runs: u32,
    /// Each with its seed.
    pub violations: Vec<String>,
    pub fired: BTreeMap<String, u32>,
    /// Those of the runs that broke a promise.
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
        other.fired.into_iter().for_each(|(fault, count)| *self.fired.entry(fault).or_default() += count);
        let (runs, broken) = (self.runs + other.runs, [self.violations, other.violations].concat());
        Self { runs, violations: broken, logs: self.logs + &other.logs, fired: self.fired }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} runs, {} promises broken", self.runs, self.violations.len())?;
        self.fired.iter().try_for_each(|(fault, count)| writeln!(f, "{count:>7} {fault}"))?;
        self.violations.iter().try_for_each(|broken| writeln!(f, "{broken}"))
    }
}

pub async fn run_campaign(backend: Backend, plots: impl IntoIterator<Item = Scenario>, at_once: usize) -> Report {
    // Each on a thread of its own, or its clusters would be as slow as all of them together.
    let alone = move |plot| Builder::new_current_thread().enable_all().build().unwrap().block_on(play(backend, plot));
    let runs = stream::iter(plots)
        .map(async |plot| spawn_blocking(move || alone(plot)).await.unwrap())
        .buffer_unordered(at_once);
    runs.fold(Report::default(), async |all, one| all.merge(one)).await
}

async fn populate(backend: Backend, plot: &Scenario, name: &str) -> Member {
    let member = Member::running(backend, name, OLD).await;
    if plot.has_budgets {
        member.create("apis/policy/v1/poddisruptionbudgets", workload::disruption_budget("cart", 1)).await;
    }
    member.inject(|faults| {
        (faults.pod_start_ms, faults.pod_stop_ms) = (300, 50);
        faults.crashing.extend((plot.crashing_cluster == Some(name)).then(|| NEW.into()));
    });
    member
}

fn phases(status: &Value) -> Vec<&str> {
    items(&status["rollouts"][0]["upgrades"])
        .filter(|it| it["cluster"] != "frozen")
        .map(|it| text(&it["phase"]))
        .collect()
}

fn is_moving(status: &Value) -> bool {
    phases(status).iter().any(|phase| ["Upgrading", "RollingBack"].contains(phase))
}

async fn status_of(daemon: &Daemon<'_>) -> Value {
    timeout(Duration::from_secs(2), daemon.status()).await.unwrap_or_default()
}

/// The status, once nothing more will happen.
async fn at_rest(stage: &ScenarioRunner<'_>) -> Option<Value> {
    let daemon = &stage.daemons[stage.leader().await];
    let status = status_of(daemon).await;
    stage.checker.check_waits_have_reasons(&status);
    if status["paused"].is_object() {
        // It has come upon the rival's work. A person would look, and then let it go on.
        stage::send_command(daemon, "resume").await;
    }
    let is_parked =
        items(&status["rollouts"][0]["upgrades"]).any(|it| it["phase"] == "Upgrading" && it["reason"] == "Halted");
    if is_parked && !stage.lab.read("fleet.yaml").contains("maxFailures") {
        // It was paused when another failed, and only a person can let it go on.
        stage.lab.patch_rollout(json!({"maxFailures": 1}));
    }
    let ends = ["Upgraded", "UpToDate", "RolledBack", "Failed"];
    let is_halted = status["rollouts"][0]["phase"] == "Halted" && !stage.lab.read("fleet.yaml").contains("maxFailures");
    let has_ended =
        phases(&status).iter().filter(|phase| ends.contains(phase)).count() == 4 || (is_halted && !is_moving(&status));
    let is_rival_still = match &stage.second_daemon {
        Some(rival) => Some(status_of(rival).await).is_some_and(|it| {
            let is_halted = it["rollouts"][0]["phase"] == "Halted" || it["paused"].is_object();
            // What the rival has done shows only at the next probe.
            let is_news =
                |(theirs, ours): (&str, &str)| ["Upgraded", "RolledBack"].contains(&theirs) && ours == "Pending";
            !phases(&it).is_empty()
                && !phases(&it).into_iter().zip(phases(&status)).any(is_news)
                && !is_moving(&it)
                && (is_halted
                    || stage.scenario.crashing_cluster.is_none()
                    || stage.lab.read("fleet.yaml").contains("maxFailures"))
        }),
        None => true,
    };
    (has_ended && is_rival_still).then_some(status)
}

async fn play(backend: Backend, plot: Scenario) -> Report {
    let mut dice = Rng::with_seed(!plot.seed);
    let members = join_all(CLUSTERS.map(|name| populate(backend, &plot, name))).await;
    let pods = join_all(members.iter().map(Member::log_pods)).await;
    let (judge, requests) = (
        Arc::new(InvariantChecker { members, crashing_cluster: plot.crashing_cluster, state: Default::default() }),
        watch::Sender::new(0),
    );
    let saboteurs =
        join_all((0..CLUSTERS.len()).map(|at| FaultInjector::start(at, judge.clone(), requests.clone(), dice.fork())))
            .await;
    let (lab, mut stores) = (stage::create_env(&judge, &saboteurs), vec![("ours".to_owned(), None)]);
    if plot.uses_postgres {
        let database = Database::create().await;
        let cables = join_all([(); 2].map(|()| TcpProxy::start(database.port))).await;
        stores = cables.into_iter().map(|cable| (database.url_through(cable.port), Some(cable))).collect();
    }
    let mut stage = ScenarioRunner {
        scenario: &plot,
        lab: &lab,
        checker: &judge,
        injectors: &saboteurs,
        stores: &stores,
        daemons: Vec::new(),
        second_daemon: None,
        rng: dice,
        pids: Vec::new(),
    };
    stage.daemons = stores.iter().map(|(store, _)| stage.launch("ours", store)).collect();

    for blow in &plot.faults {
        let due = *requests.borrow() + blow.after_requests;
        timeout(WAIT_TIMEOUT, requests.subscribe().wait_for(|count| *count >= due)).await.ok();
        // A fault that falls after the end would prove nothing.
        if judge.is_rollout_over().await {
            break;
        }
        stage.inject(blow).await;
    }
    let deadline = Instant::now() + 2 * WAIT_TIMEOUT;
    while at_rest(&stage).await.is_none() && Instant::now() < deadline && judge.state().violations.is_empty() {
        sleep(Duration::from_millis(250)).await;
    }
    if judge.state().violations.is_empty() {
        judge.require(Instant::now() < deadline, "it does not come to rest");
        let (mut attempts, mut counted) = (Vec::new(), 0.0);
        let total = async |daemon: &Daemon<'_>| daemon.metric("upgrades_total", &[]).await;
        wait_until(async || total(&stage.daemons[stage.leader().await]).await, Option::is_some).await;
        let leader = &stage.daemons[stage.leader().await];
        for daemon in [leader].into_iter().chain(&stage.second_daemon) {
            counted += wait_until(async || total(daemon).await, Option::is_some).await.unwrap();
            let history: Value = serde_json::from_str(&daemon.text("/api/v1/history?only=attempts").await).unwrap();
            attempts.extend(items(&history["attempts"]).cloned());
        }
        let status = wait_until(async || leader.status().await, |status| status["rollouts"].is_array()).await;
        judge
            .check_final_state(&join_all(pods.iter().map(|log| log.history())).await, &status, &attempts, counted)
            .await;
    }
    drop(stage);

    let (log, mut notes) = (lab.read("daemon.log"), std::mem::take(&mut *judge.state()));
    for line in log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        if line["panicked"] == true {
            *notes.fired.entry(format!("Panic in {}", text(&line["actor"]))).or_default() += 1;
        }
        notes.violations.extend(line["panic"].as_str().filter(|panic| !panic.contains("failpoint")).map(String::from));
    }
    let hangs = lab.read("hangs").len().try_into().unwrap();
    notes.fired.extend((hangs > 0).then(|| (format!("{:?}", Fault::HungPlugin), hangs)));
    let logs = if notes.violations.is_empty() { String::new() } else { format!("{plot:?}\n{log}\n") };
    let broken = notes.violations.iter().map(|promise| format!("seed {}: {promise}", plot.seed)).collect();
    Report { runs: 1, violations: broken, fired: notes.fired, logs }
}
