//! The Validator runs preflight and the checks of one cluster, and serves their latest results.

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

/// During an attempt, the delay before a check that has passed runs again.
const RERUN_AFTER_PASS: Duration = Duration::from_secs(5);
/// During an attempt, the delay before a check that has not passed runs again.
const RERUN_AFTER_PROBLEM: Duration = Duration::from_secs(2);

/// The actor that runs one cluster's preflight and checks.
#[derive(Default)]
pub struct Validator {
    /// The target Leases that other holders have. Each records for how long it has been seen unchanged.
    leases: Leases,
    /// `None` for a cluster with no checks.
    checks: Option<Rc<ClusterChecks>>,
}

/// Runs preflight on the cluster's targets.
#[derive(Message)]
#[rtype("PreflightReport")]
pub struct RunPreflight(pub PreflightRequest);

/// Asks for the results of an attempt's checks, and starts the checks that are due.
#[derive(Message)]
#[rtype("CheckResults")]
pub struct ReadChecks {
    pub client: Client,
    pub specs: Vec<CheckSpec>,
    /// Check runs that started before this time do not count.
    pub since: Instant,
    /// A result does not count if the check has not run for this long since.
    pub max_pause: Duration,
    /// A check whose last run ended before this time runs again at once. Its last result is served meanwhile.
    pub refresh_before: Option<Instant>,
    /// While this scope lasts, checks that support a watch are watched and not run again.
    pub watch_in: Option<ScopeHandle>,
}

/// The reply to [`ReadChecks`].
pub struct CheckResults {
    /// One result for each check. `None` means that the check is still running.
    pub results: Vec<Option<CheckResult>>,
    /// Fires when a new result arrives.
    pub signal: ResultSignal,
    /// When to send [`ReadChecks`] again, so that the next check run starts.
    pub next_run_at: Option<Instant>,
}

fn leases_held_by_others(leases: &Leases) -> Leases {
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
    Some(last.ended_at + if has_passed { RERUN_AFTER_PASS } else { RERUN_AFTER_PROBLEM })
}

impl Actor for Validator {
    type Context = Context<Self>;
}

impl Handler<RunPreflight> for Validator {
    type Result = ResponseActFuture<Self, PreflightReport>;

    fn handle(&mut self, RunPreflight(request): RunPreflight, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("validator");
        if request.has_checks() {
            self.checks.get_or_insert_default();
        } else if !request.has_attempt() && !request.is_partial {
            self.checks = None;
        }
        let leases = leases_held_by_others(&self.leases);
        let checks = self.checks.clone();
        let preflight = async move { preflight::run(request, leases, checks.as_deref()).await };
        Box::pin(preflight.into_actor(self).map(|report, this, _| {
            this.leases = leases_held_by_others(&report.leases);
            report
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
            let usable_result = |state: &CheckState| {
                state.watched_result().or(state.current_result(since, max_pause, Instant::now())).cloned()
            };
            let start_due_checks = || {
                for spec in &specs {
                    let state = runner.state(spec, &client);
                    let is_outdated =
                        usable_result(&state).is_none_or(|last| refresh_before.is_some_and(|at| last.ended_at < at));
                    if is_outdated || next_run_at(&state).is_some_and(|at| at <= Instant::now()) {
                        runner.start(spec, &client, watch_in.as_ref());
                    }
                    runner.keep_for_attempt(spec, &client);
                }
            };
            start_due_checks();
            runner.wait_briefly().await;
            // A run that has ended meanwhile may have started too early to count.
            start_due_checks();
            let states: Vec<_> = specs.iter().map(|spec| runner.state(spec, &client)).collect();
            CheckResults {
                results: states.iter().map(usable_result).collect(),
                signal: runner.signal(),
                next_run_at: states.iter().filter_map(next_run_at).min(),
            }
        };
        Box::pin(read.into_actor(self))
    }
}
