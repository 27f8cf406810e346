//! The checks' part of a preflight: which checks to run, and which of their results count for each target.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tokio::time::Instant;

use super::{PreflightReport, PreflightRequest};
use crate::{
    checks::{
        CheckSpec, When,
        runner::{CheckResult, CheckRunner, CheckState, running_wait},
    },
    domain::{
        health::CheckReading,
        reconcile::preflight_result::PreflightResult,
        types::{
            names::{RunNumber, UpgradeId},
            version::Version,
        },
        upgrade::Upgrade,
    },
    k8s::client::Client,
};

/// A start or a success needs check results that ended at most this long before it was first due.
const MAX_RESULT_AGE: Duration = Duration::from_secs(5);
/// The probe before a start often follows another probe at once, and does not repeat a check that passed this recently.
const REUSE_PASS_FOR: Duration = Duration::from_secs(1);
/// An upgraded target's check may go without a run for two probe intervals plus this time.
const SOAK_SLACK: Duration = Duration::from_secs(60);

/// The state that the Validator keeps between probes for a cluster that has checks.
#[derive(Default)]
pub struct ClusterChecks {
    pub runner: CheckRunner,
    periods: RefCell<CheckPeriods>,
    /// [`CheckRunner::change_count`] at the last probe that covered every target.
    known_changes: Cell<u64>,
}

/// Why a probe takes place, as far as that matters to its checks.
#[derive(Default)]
pub struct ProbeContext {
    pub probe_interval: Duration,
    /// A check's result caused this probe, so the probe does not run all the checks again.
    pub is_for_result: bool,
    /// The upgrades that the last probe left waiting for a result.
    pub awaiting: BTreeSet<UpgradeId>,
    /// No other probe will follow, so this probe waits for every result.
    pub is_only_probe: bool,
    /// The credentials cannot write, so no permission is tested, and no refused dry run counts.
    pub is_read_only: bool,
}

/// The point of a target's upgrade that its checks are run for. When the phase changes, earlier results no longer
/// count.
#[derive(Clone, PartialEq)]
pub(super) struct CheckPhase {
    when: When,
    run: RunNumber,
    hop: Version,
}

/// The time that a target has spent in one phase. Only runs that started after `since` count.
#[derive(Clone)]
struct CheckPeriod {
    phase: CheckPhase,
    since: Instant,
    /// The time at which results have to be recent. It stands still while any result is awaited, so that the results
    /// that have arrived do not expire meanwhile.
    due_at: Instant,
}

/// The periods are boxed, because a map has room for several values, and most clusters have one.
type CheckPeriods = HashMap<UpgradeId, Box<CheckPeriod>>;

/// One target's checks, with their templates filled in.
pub(super) struct TargetChecks {
    pub id: UpgradeId,
    pub specs: Vec<CheckSpec>,
    /// `None` while an attempt is in flight, because the Upgrader then asks for the results itself.
    pub phase: Option<CheckPhase>,
}

impl CheckPhase {
    pub fn of(upgrade: &Upgrade, result: &PreflightResult, hop: &Version) -> Option<Self> {
        if upgrade.in_flight().is_some() {
            return None;
        }
        // A target that is first found on a hop's version has not been upgraded by fleetup, and is about to be.
        let is_found_at_hop = !result.remaining_hops.is_empty()
            && !upgrade.has_changed_version()
            && !upgrade.has_failure()
            && result
                .status
                .as_ref()
                .and_then(|status| status.failure_annotation.as_ref())
                .is_none_or(|annotation| annotation.version != *hop);
        let when = match &result.status {
            _ if upgrade.on_version().is_some() || upgrade.rollback().is_some() => When::Soak,
            Some(status) if status.is_on_version() && !is_found_at_hop => When::After,
            _ => When::Before,
        };
        Some(Self { when, run: upgrade.run, hop: hop.clone() })
    }
}

impl CheckPeriod {
    /// The check's latest result, if it counts for this period.
    fn usable_result<'a>(&self, state: &'a CheckState, context: &ProbeContext) -> Option<&'a CheckResult> {
        if self.phase.when == When::Soak {
            let max_pause = context.probe_interval.saturating_mul(2).saturating_add(SOAK_SLACK);
            state.current_result(self.since, max_pause, self.due_at)
        } else {
            state
                .result_since(self.since)
                .filter(|check_result| self.due_at.duration_since(check_result.ended_at) <= MAX_RESULT_AGE)
        }
    }

    /// Adds one check's effect on the target to the target's preflight result.
    fn add_to_result(
        &self,
        spec: &CheckSpec,
        state: &CheckState,
        context: &ProbeContext,
        result: &mut PreflightResult,
    ) {
        let usable = self.usable_result(state, context);
        if usable.is_none() {
            result.awaited_check.get_or_insert_with(|| running_wait(spec));
            result.lacks_check_result |= state.result_since(self.since).is_none();
        }
        // An old failure holds a start until a newer result arrives, but says nothing about an upgraded target's health
        // now.
        let is_soak = self.phase.when == When::Soak;
        let Some(check_result) = (if is_soak { usable } else { state.result_since(self.since) }) else { return };
        let blocker = check_result.reading.wait_for_component(spec.check().name());
        if is_soak && check_result.reading.failing.is_empty() && check_result.reading.unknown.is_none() {
            result.progressing.extend(blocker);
        } else {
            result.unhealthy.extend(blocker);
        }
    }
}

impl ClusterChecks {
    /// Starts the runs that are due, and adds the latest results to the report of a probe that has read its targets.
    pub(super) async fn read(
        &self,
        request: &PreflightRequest,
        targets: &[TargetChecks],
        began_at: Instant,
        report: &mut PreflightReport,
    ) {
        let context = &request.context;
        let is_listed = |spec: &CheckSpec| targets.iter().any(|target| target.specs.contains(spec));
        if !request.is_partial {
            self.runner.retain(&request.cluster.endpoint, is_listed, request.has_attempt());
        }
        let client = match &request.client {
            Ok(client) => client,
            Err(unreachable) => {
                self.periods.take();
                for target in targets {
                    for spec in &target.specs {
                        add_reading(report, target, spec, Some(CheckReading::unknown(unreachable.clone())));
                    }
                }
                return;
            }
        };
        let periods = self.advance_periods(targets, request, began_at);
        self.start_due_runs(targets, &periods, context, client, true);
        if context.is_only_probe {
            self.runner.wait_for_all().await;
        } else {
            self.runner.wait_briefly().await;
            // A run that has ended meanwhile may have started too early to count.
            self.start_due_runs(targets, &periods, context, client, false);
        }
        for target in targets {
            for spec in &target.specs {
                let state = self.runner.state(spec, client);
                let period = periods.get(&target.id).filter(|period| spec.applies_at(period.phase.when));
                if let (Some(period), Some(result)) = (period, report.results.get_mut(&target.id)) {
                    period.add_to_result(spec, &state, context, result);
                }
                add_reading(report, target, spec, state.latest.map(|check_result| check_result.reading));
            }
        }
        for result in report.results.values_mut().filter(|result| !result.unhealthy.is_empty()) {
            result.awaited_check = None;
        }
        report.signal = Some(self.runner.signal());
        if request.is_partial {
            report.needs_complete_probe |= self.known_changes.get() != self.runner.change_count();
        } else {
            self.known_changes.set(self.runner.change_count());
        }
    }

    /// Starts each check that lacks a result that counts. `refresh` also starts the checks whose result is merely old.
    fn start_due_runs(
        &self,
        targets: &[TargetChecks],
        periods: &CheckPeriods,
        context: &ProbeContext,
        client: &Client,
        refresh: bool,
    ) {
        for target in targets {
            let is_before_start = target.phase.as_ref().is_some_and(|phase| phase.when == When::Before);
            for spec in &target.specs {
                let state = self.runner.state(spec, client);
                let period = periods.get(&target.id).filter(|period| spec.applies_at(period.phase.when));
                let is_needed = period.is_some_and(|period| period.usable_result(&state, context).is_none());
                let is_old = state.latest.is_none_or(|last| {
                    let age = last.ended_at.elapsed();
                    let has_just_passed =
                        is_before_start && age < REUSE_PASS_FOR && last.reading.wait_for_component("").is_none();
                    !has_just_passed && (!context.is_for_result || age > context.probe_interval)
                });
                if is_needed || (refresh && is_old) {
                    self.runner.start(spec, client, None);
                }
            }
        }
    }

    /// Starts a new period for each target whose phase has changed, and moves the others' `due_at` on.
    fn advance_periods(&self, targets: &[TargetChecks], request: &PreflightRequest, began_at: Instant) -> CheckPeriods {
        let context = &request.context;
        let now = Instant::now();
        let mut earlier = self.periods.take();
        let mut periods = HashMap::new();
        for target in targets {
            let known = earlier.remove(&target.id);
            let Some(phase) = &target.phase else { continue };
            let known = known.filter(|period| period.phase == *phase);
            let mut period =
                known.unwrap_or_else(|| Box::new(CheckPeriod { phase: phase.clone(), since: now, due_at: began_at }));
            // `due_at` stays, or the slow checks of two targets that stay unhealthy would restart each other forever.
            let is_same_request = context.is_for_result && phase.when == When::After;
            if !is_same_request && !context.awaiting.contains(&target.id) {
                period.due_at = began_at;
            }
            periods.insert(target.id.clone(), period);
        }
        let mut kept = if request.is_partial { earlier } else { HashMap::new() };
        kept.extend(periods.clone());
        self.periods.replace(kept);
        periods
    }
}

/// Adds a check's reading to its component. `None` means that the check's first run has not ended.
fn add_reading(report: &mut PreflightReport, target: &TargetChecks, spec: &CheckSpec, reading: Option<CheckReading>) {
    let component = report.components.entry(spec.check().name().to_owned()).or_default();
    match reading {
        Some(reading) => component.reading.merge(reading),
        None => component.is_pending = true,
    }
    component.used_by.push(target.id.clone());
}
