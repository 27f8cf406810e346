//! The Validator: whether. It runs preflight and its cluster's checks, and serves their latest results.

use std::{rc::Rc, time::Duration};

use actix::{Actor, ActorFutureExt, Context, Handler, Message, ResponseActFuture, WrapFuture};
use tokio::time::Instant;

use crate::{
    checks::{
        CheckSpec,
        runner::{CheckResult, CheckState, ResultSignal, ScopeHandle},
    },
    k8s::client::Client,
    preflight::{self, ClusterChecks, Leases, PreflightReport, PreflightRequest},
};

/// For an attempt, the pause between two runs of a check that passes, and of one that does not.
const PAUSE_AFTER_PASS: Duration = Duration::from_secs(5);
const PAUSE_AFTER_PROBLEM: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Validator {
    /// They know for how long each foreign Lease has stood unchanged.
    leases: Leases,
    /// `None` for a cluster with no checks.
    checks: Option<Rc<ClusterChecks>>,
}

#[derive(Message)]
#[rtype("PreflightReport")]
pub struct RunPreflight(pub PreflightRequest);

/// An attempt asks for the results of these checks. Those that are due are started.
#[derive(Message)]
#[rtype("CheckResults")]
pub struct ReadChecks {
    pub client: Client,
    pub specs: Vec<CheckSpec>,
    /// Runs that started earlier do not count.
    pub since: Instant,
    /// Nor does a result after which the check was not run for this long.
    pub max_pause: Duration,
    /// A check whose last run ended before this is run again at once. Its result is served meanwhile.
    pub refresh_before: Option<Instant>,
    /// While it lasts, the checks that can be watched are not run again.
    pub watch_in: Option<ScopeHandle>,
}

pub struct CheckResults {
    /// One for each check. Where there is none, a run is under way.
    pub results: Vec<Option<CheckResult>>,
    pub signal: ResultSignal,
    /// When to ask again, so that the next run starts.
    pub next_run_at: Option<Instant>,
}

fn sightings(leases: &Leases) -> Leases {
    leases
        .iter()
        .filter(|(_, lease)| lease.has_other_holder())
        .map(|(id, lease)| (id.clone(), lease.observer()))
        .collect()
}

fn next_run_at(state: &CheckState) -> Option<Instant> {
    if state.running_since.is_some() || state.watched_result().is_some() {
        return None;
    }
    let last = state.latest.as_ref()?;
    let has_passed = last.reading.wait_for_component("").is_none();
    Some(last.ended_at + if has_passed { PAUSE_AFTER_PASS } else { PAUSE_AFTER_PROBLEM })
}

impl Actor for Validator {
    type Context = Context<Self>;
}

impl Handler<RunPreflight> for Validator {
    type Result = ResponseActFuture<Self, PreflightReport>;

    fn handle(&mut self, RunPreflight(brief): RunPreflight, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("validator");
        if brief.has_checks() {
            self.checks.get_or_insert_default();
        } else if !brief.has_attempt() {
            self.checks = None;
        }
        let (leases, checks) = (sightings(&self.leases), self.checks.clone());
        let inspect = async move { preflight::run(brief, leases, checks.as_deref()).await };
        Box::pin(inspect.into_actor(self).map(|inspection, this, _| {
            this.leases = sightings(&inspection.leases);
            inspection
        }))
    }
}

impl Handler<ReadChecks> for Validator {
    type Result = ResponseActFuture<Self, CheckResults>;

    fn handle(&mut self, request: ReadChecks, _: &mut Context<Self>) -> Self::Result {
        let ReadChecks { client, specs, since, max_pause, refresh_before, watch_in } = request;
        let checks = self.checks.get_or_insert_default().clone();
        let read = async move {
            let runner = &checks.runner;
            let usable = |state: &CheckState| {
                state.watched_result().or(state.current_result(since, max_pause, Instant::now())).cloned()
            };
            let start_due = || {
                for spec in &specs {
                    let state = runner.state(spec, &client);
                    let is_outdated =
                        usable(&state).is_none_or(|last| refresh_before.is_some_and(|at| last.ended_at < at));
                    if is_outdated || next_run_at(&state).is_some_and(|at| at <= Instant::now()) {
                        runner.start(spec, &client, watch_in.as_ref());
                    }
                    runner.keep_for_attempt(spec, &client);
                }
            };
            start_due();
            runner.wait_briefly().await;
            // A run that has ended meanwhile may have started too early to count.
            start_due();
            let states: Vec<_> = specs.iter().map(|spec| runner.state(spec, &client)).collect();
            CheckResults {
                results: states.iter().map(usable).collect(),
                signal: runner.signal(),
                next_run_at: states.iter().filter_map(next_run_at).min(),
            }
        };
        Box::pin(read.into_actor(self))
    }
}
