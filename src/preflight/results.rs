//! The checks' part of a probe: which to run, and which of their results count for each target.

use std::{cell::RefCell, collections::HashMap, time::Duration};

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
};

/// A start or a verdict needs results that ended at most this long before it was first due.
const MAX_RESULT_AGE: Duration = Duration::from_secs(5);
/// The probe before a start often follows another at once, and does not repeat a check that passed this lately.
const REUSE_PASS_FOR: Duration = Duration::from_secs(1);
/// Added to two probe intervals, it is how long an upgraded target's check may go without a run.
const SOAK_SLACK: Duration = Duration::from_secs(60);

/// What the Validator keeps for a cluster that has checks.
#[derive(Default)]
pub struct ClusterChecks {
    pub runner: CheckRunner,
    periods: RefCell<HashMap<UpgradeId, CheckPeriod>>,
}

/// Why a probe is made, as far as its checks care.
#[derive(Default)]
pub struct ProbeContext {
    pub probe_interval: Duration,
    /// A check's result has caused it, so it does not run them all again.
    pub is_for_result: bool,
    /// The upgrades that the last probe left waiting for a result.
    pub awaiting: Vec<UpgradeId>,
    /// It waits for every result, since no other probe will follow.
    pub is_only_probe: bool,
}

/// When this changes for a target, earlier results no longer count for it.
#[derive(Clone, PartialEq)]
pub(super) struct CheckPhase {
    when: When,
    run: RunNumber,
    hop: Version,
}

#[derive(Clone)]
struct CheckPeriod {
    phase: CheckPhase,
    since: Instant,
    /// The time at which results have to be recent. It stands still while one is awaited, so that those which are in
    /// do not expire meanwhile.
    due_at: Instant,
}

/// One target's checks, with their templates filled in.
pub(super) struct TargetChecks {
    pub id: UpgradeId,
    pub specs: Vec<CheckSpec>,
    /// `None` while an attempt is in flight: its Upgrader asks for itself.
    pub phase: Option<CheckPhase>,
}

impl CheckPhase {
    pub fn of(upgrade: &Upgrade, finding: &PreflightResult, hop: &Version) -> Option<Self> {
        if upgrade.in_flight().is_some() {
            return None;
        }
        // A target that is found at a stop has not been upgraded, and is about to be.
        let is_found_at_stop = !finding.remaining_hops.is_empty()
            && !upgrade.has_changed_version()
            && !upgrade.has_failure()
            && finding
                .status
                .as_ref()
                .and_then(|it| it.failure_annotation.as_ref())
                .is_none_or(|mark| mark.version != *hop);
        let when = match &finding.status {
            _ if upgrade.arrived().is_some() || upgrade.rollback().is_some() => When::Soak,
            Some(survey) if survey.has_arrived() && !is_found_at_stop => When::After,
            _ => When::Before,
        };
        Some(Self { when, run: upgrade.run, hop: hop.clone() })
    }
}

impl CheckPeriod {
    fn usable<'a>(&self, state: &'a CheckState, occasion: &ProbeContext) -> Option<&'a CheckResult> {
        if self.phase.when == When::Soak {
            let max_pause = occasion.probe_interval.saturating_mul(2).saturating_add(SOAK_SLACK);
            state.current_result(self.since, max_pause, self.due_at)
        } else {
            state
                .result_since(self.since)
                .filter(|result| self.due_at.duration_since(result.ended_at) <= MAX_RESULT_AGE)
        }
    }

    fn report(&self, spec: &CheckSpec, state: &CheckState, occasion: &ProbeContext, finding: &mut PreflightResult) {
        let usable = self.usable(state, occasion);
        if usable.is_none() {
            finding.awaited_check.get_or_insert_with(|| running_wait(spec));
        }
        // An old failure holds a start until a newer result is in. It says nothing about how an upgraded target is now.
        let is_soak = self.phase.when == When::Soak;
        let Some(result) = (if is_soak { usable } else { state.result_since(self.since) }) else { return };
        let blocker = result.reading.wait_for_component(spec.check().name());
        if is_soak && result.reading.failing.is_empty() && result.reading.unknown.is_none() {
            finding.progressing.extend(blocker);
        } else {
            finding.unhealthy.extend(blocker);
        }
    }
}

impl ClusterChecks {
    /// Starts the runs that are due, and adds the latest results to a probe that began at `began` and has read its targets.
    pub(super) async fn read(
        &self,
        brief: &PreflightRequest,
        targets: &[TargetChecks],
        began: Instant,
        inspection: &mut PreflightReport,
    ) {
        let occasion = &brief.occasion;
        let is_listed = |spec: &CheckSpec| targets.iter().any(|target| target.specs.contains(spec));
        self.runner.retain(&brief.cluster.endpoint, is_listed, brief.has_attempt());
        let client = match &brief.client {
            Ok(client) => client,
            Err(unreachable) => {
                self.periods.take();
                for target in targets {
                    for spec in &target.specs {
                        add_reading(inspection, target, spec, Some(CheckReading::unknown(unreachable.clone())));
                    }
                }
                return;
            }
        };
        let periods = self.advance_periods(targets, occasion, began);
        let start_due = |is_refresh: bool| {
            for target in targets {
                for spec in &target.specs {
                    let state = self.runner.state(spec, client);
                    let period = periods.get(&target.id).filter(|period| spec.applies(period.phase.when));
                    let is_needed = period.is_some_and(|period| period.usable(&state, occasion).is_none());
                    let is_before = target.phase.as_ref().is_some_and(|moment| moment.when == When::Before);
                    let is_old = state.latest.is_none_or(|last| {
                        let age = last.ended_at.elapsed();
                        let has_just_passed =
                            is_before && age < REUSE_PASS_FOR && last.reading.wait_for_component("").is_none();
                        !has_just_passed && (!occasion.is_for_result || age > occasion.probe_interval)
                    });
                    if is_needed || (is_refresh && is_old) {
                        self.runner.start(spec, client, None);
                    }
                }
            }
        };
        start_due(true);
        if occasion.is_only_probe {
            self.runner.wait_for_all().await;
        } else {
            self.runner.wait_briefly().await;
            // A run that has ended meanwhile may have started too early to count.
            start_due(false);
        }
        for target in targets {
            for spec in &target.specs {
                let state = self.runner.state(spec, client);
                let period = periods.get(&target.id).filter(|period| spec.applies(period.phase.when));
                if let (Some(period), Some(finding)) = (period, inspection.results.get_mut(&target.id)) {
                    period.report(spec, &state, occasion, finding);
                }
                add_reading(inspection, target, spec, state.latest.map(|result| result.reading));
            }
        }
        for finding in inspection.results.values_mut().filter(|finding| !finding.unhealthy.is_empty()) {
            finding.awaited_check = None;
        }
        inspection.signal = Some(self.runner.signal());
    }

    fn advance_periods(
        &self,
        targets: &[TargetChecks],
        occasion: &ProbeContext,
        began: Instant,
    ) -> HashMap<UpgradeId, CheckPeriod> {
        let now = Instant::now();
        let mut earlier = self.periods.take();
        let mut periods = HashMap::new();
        for target in targets {
            let Some(moment) = &target.phase else { continue };
            let known = earlier.remove(&target.id).filter(|period| period.phase == *moment);
            let mut period = known.unwrap_or_else(|| CheckPeriod { phase: moment.clone(), since: now, due_at: began });
            // Otherwise the slow checks of two targets that stay unwell would start each other for ever.
            let is_same_question = occasion.is_for_result && moment.when == When::After;
            if !is_same_question && !occasion.awaiting.contains(&target.id) {
                period.due_at = began;
            }
            periods.insert(target.id.clone(), period);
        }
        self.periods.replace(periods.clone());
        periods
    }
}

fn add_reading(
    inspection: &mut PreflightReport,
    target: &TargetChecks,
    spec: &CheckSpec,
    reading: Option<CheckReading>,
) {
    let component = inspection.components.entry(spec.check().name().to_owned()).or_default();
    match reading {
        Some(reading) => component.reading.merge(reading),
        None => component.is_pending = true,
    }
    component.used_by.push(target.id.clone());
}
