//! The incidents of an upgraded target: when one begins, and when it is over.

use std::time::Duration;

use jiff::Timestamp;

use super::{Instance, InstanceState, InstanceTracker};
use crate::domain::{
    spec::rollout::AttemptPolicy,
    types::{
        int_or_percent::IntOrPercent,
        wait::{Reason, Wait, one_line},
    },
};

/// A target is on probation until it has been well for this long, or its wave has passed.
pub const PROBATION_PERIOD: Duration = Duration::from_hours(1);

/// What is known of an upgraded target's health. All its clocks count observed time only.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TargetHealth {
    pub instances: InstanceTracker,
    pub incident: Option<Incident>,
    /// How many incidents have begun on probation.
    pub incident_count: u32,
    /// Since its success or its last incident, in steps. It stays at [`PROBATION_PERIOD`] once it is there.
    pub healthy_for: Duration,
}

/// A spell in which a check fails, the driver finds the target unhealthy, or its containers restart.
#[derive(Clone, Debug, PartialEq)]
pub struct Incident {
    pub since: Timestamp,
    /// What was last seen to be wrong.
    pub cause: String,
    /// Up to `failAfter`, so that a long incident is no change to store at each probe.
    pub lasted: Duration,
    /// For how long the target has been well again, if it was at the last observation.
    pub recovering_for: Option<Duration>,
}

impl Incident {
    pub fn wait(&self) -> Wait {
        match self.recovering_for {
            None => Wait::new(Reason::Unhealthy, &self.cause),
            Some(_) => Wait::new(
                Reason::Unhealthy,
                format!("it is well again, and must stay so for stableFor after: {}", self.cause),
            ),
        }
    }
}

/// At least one of two or more pods may restart, unless the tolerance is none at all.
fn tolerated_restarts(tolerance: IntOrPercent, pods: usize) -> usize {
    match tolerance {
        IntOrPercent::Percent(percent) if percent > 0 && pods >= 2 => tolerance.resolve(pods).max(1),
        IntOrPercent::Percent(_) | IntOrPercent::Count(_) => tolerance.resolve(pods),
    }
}

impl TargetHealth {
    pub fn new(parts: InstanceTracker) -> Self {
        Self { instances: parts, ..Self::default() }
    }

    pub fn has_passed_probation(&self) -> bool {
        self.healthy_for >= PROBATION_PERIOD
    }

    /// What is wrong with the target's parts, apart from churn. `parts` is `None` if they were not read, and `others`
    /// stand for checks that wait for pods of their own.
    pub fn find_instance_fault(
        &mut self,
        parts: Option<&[Instance]>,
        others: &[Instance],
        terms: &AttemptPolicy,
        elapsed: Duration,
        now: Timestamp,
    ) -> Option<String> {
        let restarted = parts.and_then(|parts| {
            self.instances.observe_restarts(parts, tolerated_restarts(terms.restart_tolerance, parts.len()), now)
        });
        let parts = parts.unwrap_or_default();
        let all = [parts, others].concat();
        // Clocks that have run out stand still, or each probe would be a change to store.
        let has_run_out = self.incident.as_ref().is_some_and(|incident| incident.lasted >= terms.fail_after());
        let longest = self.instances.observe_unready(&all, if has_run_out { Duration::ZERO } else { elapsed });
        let overdue =
            longest.filter(|(_, lasted)| *lasted >= terms.fail_after()).and_then(|(part, _)| part.unready_reason());

        let failing = parts
            .iter()
            .find(|part| matches!(part.state, InstanceState::Failing(_)))
            .and_then(Instance::unready_reason);
        if let Some(why) = failing {
            return Some(why.to_owned());
        }
        if parts.len() >= 2 && !parts.iter().any(Instance::is_ready) {
            let why = parts.iter().find_map(Instance::unready_reason).unwrap_or_default();
            return Some(format!("none of its pods or nodes is ready: {why}"));
        }
        let fail_after = humantime::format_duration(terms.fail_after());
        restarted.or(overdue.map(|why| format!("{why}, for over {fail_after}")))
    }

    /// Takes an observation that found this wrong, `elapsed` after the last one.
    pub fn observe_fault(
        &mut self,
        cause: &str,
        elapsed: Duration,
        is_on_probation: bool,
        terms: &AttemptPolicy,
        now: Timestamp,
    ) {
        let cause = one_line(cause);
        if let Some(incident) = &mut self.incident {
            incident.cause = cause;
            incident.lasted = (incident.lasted + elapsed).min(terms.fail_after());
            incident.recovering_for = None;
            return;
        }
        self.incident = Some(Incident { since: now, cause, lasted: Duration::ZERO, recovering_for: None });
        if is_on_probation {
            self.incident_count += 1;
        }
        if !self.has_passed_probation() {
            self.healthy_for = Duration::ZERO;
        }
    }

    /// Takes an observation that found nothing wrong. An incident ends after `stableFor` of those.
    pub fn observe_healthy(&mut self, elapsed: Duration, terms: &AttemptPolicy) {
        let Some(incident) = &mut self.incident else { return };
        let recovering_for = incident.recovering_for.map_or(Duration::ZERO, |earlier| earlier + elapsed);
        incident.lasted = (incident.lasted + elapsed).min(terms.fail_after());
        incident.recovering_for = Some(recovering_for);
        if recovering_for >= terms.stable_for {
            self.incident = None;
        }
    }

    /// Why a target on probation has failed. Ask only after an observation that found a fault.
    pub fn probation_failure(&self, terms: &AttemptPolicy, failure_limit: u32) -> Option<String> {
        let Incident { cause, lasted, .. } = self.incident.as_ref()?;
        if *lasted >= terms.fail_after() {
            let fail_after = humantime::format_duration(terms.fail_after());
            Some(format!("an incident has lasted {fail_after} (failAfter): {cause}"))
        } else if self.incident_count > failure_limit {
            Some(format!("incident {} is over failureLimit ({failure_limit}): {cause}", self.incident_count))
        } else {
            None
        }
    }
}
