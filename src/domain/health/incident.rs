//! The incidents of an upgraded target: when an incident begins, when it ends, and when it fails the upgrade.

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

/// An upgraded target is on probation until it has been healthy for this long, or until its wave has passed. During
/// its wave's soak, a target is always on probation.
pub const PROBATION_PERIOD: Duration = Duration::from_hours(1);

/// The health of an upgraded target. All durations count observed time only.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TargetHealth {
    pub instances: InstanceTracker,
    pub incident: Option<Incident>,
    /// How many incidents have begun while the target was on probation.
    pub incident_count: u32,
    /// Healthy time since the upgrade or the last incident. It grows in coarse increments, and stays at
    /// [`PROBATION_PERIOD`] once it has reached that value.
    pub healthy_for: Duration,
}

/// A period in which a check fails, the driver finds the target unhealthy, or the target's containers restart.
#[derive(Clone, Debug, PartialEq)]
pub struct Incident {
    pub since: Timestamp,
    /// The most recently observed fault.
    pub cause: String,
    /// Capped at `failAfter`, so that a long incident does not cause a write to the store at each probe.
    pub lasted: Duration,
    /// For how long the target has been healthy again. `None` if the last observation found a fault.
    pub recovering_for: Option<Duration>,
}

impl Incident {
    /// The wait that shows this incident to users.
    pub fn wait(&self) -> Wait {
        match self.recovering_for {
            None => Wait::new(Reason::Unhealthy, &self.cause),
            Some(_) => Wait::new(
                Reason::Unhealthy,
                format!(
                    "the target is healthy again, and must stay healthy for stableFor; the incident was: {}",
                    self.cause
                ),
            ),
        }
    }
}

/// How many pods may restart. A percentage above zero allows at least one restart among two or more pods.
fn tolerated_restarts(tolerance: IntOrPercent, pods: usize) -> usize {
    match tolerance {
        IntOrPercent::Percent(percent) if percent > 0 && pods >= 2 => tolerance.resolve(pods).max(1),
        IntOrPercent::Percent(_) | IntOrPercent::Count(_) => tolerance.resolve(pods),
    }
}

impl TargetHealth {
    pub fn new(instances: InstanceTracker) -> Self {
        Self { instances, ..Self::default() }
    }

    pub fn has_passed_probation(&self) -> bool {
        self.healthy_for >= PROBATION_PERIOD
    }

    /// Records the target's instances, and describes their fault if they have one. Ordinary churn is no fault.
    /// `instances` is `None` if the instances were not read. `rolling_checks` has one placeholder instance for each
    /// check that waits for its own pods.
    pub fn find_instance_fault(
        &mut self,
        instances: Option<&[Instance]>,
        rolling_checks: &[Instance],
        policy: &AttemptPolicy,
        elapsed: Duration,
        now: Timestamp,
    ) -> Option<String> {
        let restarted = instances.and_then(|instances| {
            self.instances.observe_restarts(
                instances,
                tolerated_restarts(policy.restart_tolerance, instances.len()),
                now,
            )
        });
        let instances = instances.unwrap_or_default();
        let all = [instances, rolling_checks].concat();
        // The clocks stop once `failAfter` has run out. Otherwise each probe would cause a write to the store.
        let has_run_out = self.incident.as_ref().is_some_and(|incident| incident.lasted >= policy.fail_after());
        let longest = self.instances.observe_unready(&all, if has_run_out { Duration::ZERO } else { elapsed });
        let overdue = longest
            .filter(|(_, lasted)| *lasted >= policy.fail_after())
            .and_then(|(instance, _)| instance.unready_reason());

        let failing = instances
            .iter()
            .find(|instance| matches!(instance.state, InstanceState::Failing(_)))
            .and_then(Instance::unready_reason);
        if let Some(reason) = failing {
            return Some(reason.to_owned());
        }
        if instances.len() >= 2 && !instances.iter().any(Instance::is_ready) {
            let reason = instances.iter().find_map(Instance::unready_reason).unwrap_or_default();
            return Some(format!("none of the target's pods or nodes is ready: {reason}"));
        }
        let fail_after = humantime::format_duration(policy.fail_after());
        restarted.or(overdue.map(|reason| format!("{reason}, for over {fail_after}")))
    }

    /// Records an observation that found a fault, `elapsed` after the previous observation.
    pub fn observe_fault(
        &mut self,
        cause: &str,
        elapsed: Duration,
        is_on_probation: bool,
        policy: &AttemptPolicy,
        now: Timestamp,
    ) {
        let cause = one_line(cause);
        if let Some(incident) = &mut self.incident {
            incident.cause = cause;
            incident.lasted = (incident.lasted + elapsed).min(policy.fail_after());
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

    /// Records an observation that found no fault. An incident ends once the target has been healthy for `stableFor`.
    pub fn observe_healthy(&mut self, elapsed: Duration, policy: &AttemptPolicy) {
        let Some(incident) = &mut self.incident else { return };
        let recovering_for = incident.recovering_for.map_or(Duration::ZERO, |earlier| earlier + elapsed);
        incident.lasted = (incident.lasted + elapsed).min(policy.fail_after());
        incident.recovering_for = Some(recovering_for);
        if recovering_for >= policy.stable_for {
            self.incident = None;
        }
    }

    /// Why a target on probation has failed, if it has. Call this only after an observation that found a fault.
    pub fn probation_failure(&self, policy: &AttemptPolicy, failure_limit: u32) -> Option<String> {
        let Incident { cause, lasted, .. } = self.incident.as_ref()?;
        if *lasted >= policy.fail_after() {
            let fail_after = humantime::format_duration(policy.fail_after());
            Some(format!("an incident has lasted {fail_after} (failAfter): {cause}"))
        } else if self.incident_count > failure_limit {
            Some(format!("incident {} is over failureLimit ({failure_limit}): {cause}", self.incident_count))
        } else {
            None
        }
    }
}
