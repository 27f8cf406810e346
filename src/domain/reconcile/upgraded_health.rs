//! Monitors an upgraded target: its incidents, its probation and its soak.

use std::time::Duration;

use super::{
    DecisionContext,
    decide::is_set_to_later_version,
    observed_time::{LastHealth, ObservedTime},
    preflight_result::PreflightResult,
};
use crate::domain::{
    admission::SoakSample,
    health::{Instance, InstanceState, PROBATION_PERIOD, TargetHealth},
    run::Probation,
    types::wait::{Reason, Wait},
    upgrade::{FollowUp, OnVersion, SoakRole, Upgrade, UpgradeEvent, attempt::AttemptKind},
};

/// The health of an upgraded target at one probe.
enum HealthObservation {
    Healthy,
    Fault(String),
    /// The wait, if there is one, says why the health is unknown.
    Unknown(Option<Wait>),
}

pub(super) fn is_on_probation(on_version: &OnVersion, probation: Probation) -> bool {
    on_version.soak_role != SoakRole::Excused
        && match probation {
            Probation::None => false,
            Probation::Recent => !on_version.health.has_passed_probation(),
            Probation::All => true,
        }
}

/// Combines the target's instances, its driver's report and its checks into one observation.
fn read_health(
    upgrade: &Upgrade,
    health: &mut TargetHealth,
    context: DecisionContext<'_>,
    elapsed: Duration,
) -> HealthObservation {
    let DecisionContext { rollout, preflight, now, .. } = context;
    let PreflightResult { status, blockers, unhealthy, progressing, awaited_check, is_unchanged, .. } = preflight;
    if status.is_none() && !is_unchanged {
        return HealthObservation::Unknown(blockers.first().cloned());
    }
    // A target that someone has set to a later version says nothing about this run's version.
    if status.as_ref().is_some_and(|status| is_set_to_later_version(upgrade, status)) {
        health.incident = None;
        return HealthObservation::Unknown(None);
    }

    // A check whose workload is rolling out is timed like a starting pod, and becomes a fault after `failAfter`.
    let rolling_checks: Vec<_> = progressing
        .iter()
        .enumerate()
        .map(|(index, wait)| Instance {
            id: format!("check {index}"),
            name: String::new(),
            restarts: 0,
            state: InstanceState::Starting(wait.message.clone()),
        })
        .collect();
    let instances = status.as_ref().and_then(|status| status.instances.as_deref());
    let driver_problem = status.as_ref().and_then(|status| status.unhealthy.as_ref());
    let instance_fault = health.find_instance_fault(instances, &rolling_checks, &rollout.policy, elapsed, now);
    // If the driver reads instances, they alone decide whether the target itself has a fault.
    let target_problem = if instances.is_none() { driver_problem } else { None };
    let mut problems = target_problem.into_iter().chain(unhealthy);
    let other_fault = problems.find(|wait| !wait.reason.is_unknown()).map(|wait| wait.message.clone());
    if let Some(cause) = instance_fault.or(other_fault) {
        return HealthObservation::Fault(cause);
    }

    let unread = blockers.iter().chain(driver_problem).chain(unhealthy).find(|wait| wait.reason.is_unknown());
    if let Some(wait) = unread.or(awaited_check.as_ref()) {
        return HealthObservation::Unknown(Some(wait.clone()));
    }
    if let Some(instances) = instances
        && !instances.iter().any(Instance::is_ready)
    {
        let reason = instances.iter().find_map(Instance::unready_reason).unwrap_or("it has no pods");
        return HealthObservation::Unknown(Some(Wait::new(
            Reason::InProgress,
            format!("the target's health is unknown: {reason}"),
        )));
    }
    match status {
        Some(status) if !status.is_on_version() => {
            let message =
                format!("the target's health is unknown while some of its pods or nodes run {}", status.running);
            HealthObservation::Unknown(Some(Wait::new(Reason::InProgress, message)))
        }
        Some(_) | None => HealthObservation::Healthy,
    }
}

/// Updates an upgraded target's health from a probe that comes `elapsed` after the previous probe, and fails the
/// upgrade if its probation has failed. `is_draining` says that an upgrade of the whole cluster is evicting pods.
/// Returns a sample if the target's wave is soaking.
pub(super) fn observe(
    upgrade: &mut Upgrade,
    observed_time: &mut ObservedTime,
    context: DecisionContext<'_>,
    elapsed: Duration,
    is_draining: bool,
) -> Option<SoakSample> {
    let DecisionContext { rollout, admission, now, .. } = context;
    let on_version = upgrade.on_version()?;
    let is_on_probation = is_on_probation(on_version, admission.probation);
    let mut health = on_version.health.clone();
    let mut soak_role = on_version.soak_role;
    let previous = std::mem::take(&mut observed_time.last_health);
    let elapsed = if previous == LastHealth::Unknown { Duration::ZERO } else { elapsed };

    let observation = if is_draining {
        health.instances.reset();
        HealthObservation::Unknown(Some(Wait::new(
            Reason::ClusterBusy,
            "the target's health is unknown while the cluster itself is upgraded",
        )))
    } else {
        read_health(upgrade, &mut health, context, elapsed)
    };
    let mut failure = None;
    let mut unknown = None;
    match observation {
        HealthObservation::Fault(cause) => {
            health.observe_fault(&cause, elapsed, is_on_probation, &rollout.policy, now);
            if is_on_probation {
                failure = health.probation_failure(&rollout.policy, rollout.failure_limit);
            }
            observed_time.last_health = LastHealth::InIncident;
        }
        HealthObservation::Healthy => {
            health.observe_healthy(elapsed, &rollout.policy);
            observed_time.last_health =
                if health.incident.is_some() { LastHealth::InIncident } else { LastHealth::Healthy };
        }
        HealthObservation::Unknown(wait) => unknown = wait,
    }

    observed_time.soak_credit = if previous == LastHealth::Healthy && observed_time.last_health == LastHealth::Healthy {
        elapsed
    } else {
        Duration::ZERO
    };
    if admission.probation == Probation::Recent && observed_time.last_health != LastHealth::Unknown {
        let healthy = (observed_time.last_health == LastHealth::Healthy).then_some(observed_time.soak_credit);
        observed_time.count_healthy_time(&mut health, healthy, PROBATION_PERIOD);
    }

    // Record an unknown health only while the run needs to know it. At other times the cluster's status shows an
    // outage, and each outage would cause a write for every upgrade.
    let needs_health =
        admission.probation == Probation::All || health.incident.is_some() || admission.is_awaited_in_cluster;
    let is_unreachable = unknown.as_ref().is_some_and(|wait| wait.reason == Reason::Unreachable);
    if soak_role == SoakRole::Counted && admission.defer && is_unreachable && health.incident.is_none() {
        soak_role = SoakRole::Deferred;
    } else if soak_role == SoakRole::Deferred && !is_unreachable && admission.probation != Probation::All {
        soak_role = SoakRole::Counted;
    }
    let mut waits: Vec<_> = health.incident.iter().map(|incident| incident.wait()).collect();
    let needs_person = |wait: &Wait| matches!(wait.reason, Reason::IdentityChanged | Reason::Forbidden);
    let is_shown = |wait: &Wait| needs_health || soak_role == SoakRole::Deferred || needs_person(wait);
    waits.extend(unknown.filter(is_shown));
    upgrade.transition(UpgradeEvent::HealthObserved { health, soak_role, waits }, now);

    if let Some(reason) = failure {
        let has_own_attempt = upgrade.attempt().is_some_and(|attempt| attempt.kind == AttemptKind::Upgrade);
        let follow_up = if rollout.policy.auto_rollback && upgrade.has_changed_version() {
            Some(FollowUp::RollBack)
        } else {
            has_own_attempt.then_some(FollowUp::MarkFailed)
        };
        upgrade.transition(UpgradeEvent::FailedAfterSuccess(Wait::new(Reason::SoakFailed, reason), follow_up), now);
    }
    let sample = match observed_time.last_health {
        LastHealth::Healthy => SoakSample::Healthy(observed_time.soak_credit),
        LastHealth::InIncident => SoakSample::InIncident,
        LastHealth::Unknown => SoakSample::Unknown,
    };
    admission.soak.is_some().then_some(sample)
}
