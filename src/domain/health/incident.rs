//! The incidents of an upgraded target: when one begins, and when it is over.

use std::time::Duration;

use jiff::Timestamp;

use super::{Part, PartState, PartTracker};
use crate::domain::{
    spec::rollout::Terms,
    types::{
        int_or_percent::Quota,
        wait::{Reason, Wait, one_line},
    },
};

/// A target is on probation until it has been well for this long, or its wave has passed.
pub const PROBATION: Duration = Duration::from_hours(1);

/// What is known of an upgraded target's health. All its clocks count observed time only.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    pub parts: PartTracker,
    pub incident: Option<Incident>,
    /// How many incidents have begun on probation.
    pub incidents: u32,
    /// Since its success or its last incident, in steps. It stays at [`PROBATION`] once it is there.
    pub well_for: Duration,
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
fn tolerated_restarts(tolerance: Quota, pods: usize) -> usize {
    match tolerance {
        Quota::Percent(percent) if percent > 0 && pods >= 2 => tolerance.of(pods).max(1),
        Quota::Percent(_) | Quota::Count(_) => tolerance.of(pods),
    }
}

impl Health {
    pub fn new(parts: PartTracker) -> Self {
        Self { parts, ..Self::default() }
    }

    pub fn has_served_probation(&self) -> bool {
        self.well_for >= PROBATION
    }

    /// What is wrong with the target's parts, apart from churn. `parts` is `None` if they were not read, and `others`
    /// stand for checks that wait for pods of their own.
    pub fn fault_of(
        &mut self,
        parts: Option<&[Part]>,
        others: &[Part],
        terms: &Terms,
        elapsed: Duration,
        now: Timestamp,
    ) -> Option<String> {
        let restarted = parts.and_then(|parts| {
            self.parts.new_restarts(parts, tolerated_restarts(terms.restart_tolerance, parts.len()), now)
        });
        let parts = parts.unwrap_or_default();
        let all = [parts, others].concat();
        // Clocks that have run out stand still, or each probe would be a change to store.
        let has_run_out = self.incident.as_ref().is_some_and(|incident| incident.lasted >= terms.fail_after());
        let longest = self.parts.longest_unready(&all, if has_run_out { Duration::ZERO } else { elapsed });
        let overdue = longest.filter(|(_, lasted)| *lasted >= terms.fail_after()).and_then(|(part, _)| part.problem());

        let failing = parts.iter().find(|part| matches!(part.state, PartState::Failing(_))).and_then(Part::problem);
        if let Some(why) = failing {
            return Some(why.to_owned());
        }
        if parts.len() >= 2 && !parts.iter().any(Part::is_ready) {
            let why = parts.iter().find_map(Part::problem).unwrap_or_default();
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
        terms: &Terms,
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
            self.incidents += 1;
        }
        if !self.has_served_probation() {
            self.well_for = Duration::ZERO;
        }
    }

    /// Takes an observation that found nothing wrong. An incident ends after `stableFor` of those.
    pub fn observe_health(&mut self, elapsed: Duration, terms: &Terms) {
        let Some(incident) = &mut self.incident else { return };
        let recovering_for = incident.recovering_for.map_or(Duration::ZERO, |earlier| earlier + elapsed);
        incident.lasted = (incident.lasted + elapsed).min(terms.fail_after());
        incident.recovering_for = Some(recovering_for);
        if recovering_for >= terms.stable_for {
            self.incident = None;
        }
    }

    /// Why a target on probation has failed. Ask only after an observation that found a fault.
    pub fn verdict(&self, terms: &Terms, failure_limit: u32) -> Option<String> {
        let Incident { cause, lasted, .. } = self.incident.as_ref()?;
        if *lasted >= terms.fail_after() {
            let fail_after = humantime::format_duration(terms.fail_after());
            Some(format!("an incident has lasted {fail_after} (failAfter): {cause}"))
        } else if self.incidents > failure_limit {
            Some(format!("incident {} is over failureLimit ({failure_limit}): {cause}", self.incidents))
        } else {
            None
        }
    }
}
