//! An upgraded target: its incidents, its probation, its soak, and how soon it is probed again.

use std::time::Duration;

use super::{
    DecisionContext,
    decide::has_moved_on,
    observed_time::{LastSeen, ObservedTime},
    preflight_result::PreflightResult,
};
use crate::domain::{
    admission::SoakSample,
    health::{Instance, InstanceState, PROBATION_PERIOD, TargetHealth},
    run::Probation,
    types::wait::{Reason, Wait},
    upgrade::{Arrived, FollowUp, SoakRole, Upgrade, UpgradeEvent, attempt::AttemptKind},
};

/// A soak is probed about this many times, unless that is rarer than the probe interval.
const PROBES_PER_SOAK: u32 = 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
/// For a target in an incident, and one that has just been upgraded.
const SHORT_PAUSE: Duration = Duration::from_secs(1);

/// What one probe shows of an upgraded target.
enum HealthObservation {
    Well,
    Fault(String),
    Unknown(Option<Wait>),
}

pub(super) struct Observed {
    /// Set while its wave soaks.
    pub sample: Option<SoakSample>,
}

/// When an upgraded target has to be probed again.
#[derive(Default)]
pub(super) struct Pace {
    pub read_within: Option<Duration>,
    pub probe_within: Option<Duration>,
}

fn is_on_probation(arrived: &Arrived, probation: Probation) -> bool {
    arrived.soak_role != SoakRole::Excused
        && match probation {
            Probation::None => false,
            Probation::Recent => !arrived.health.has_passed_probation(),
            Probation::All => true,
        }
}

fn see(
    upgrade: &Upgrade,
    health: &mut TargetHealth,
    situation: DecisionContext<'_>,
    elapsed: Duration,
) -> HealthObservation {
    let DecisionContext { rollout: rules, preflight: finding, now, .. } = situation;
    let PreflightResult { status: survey, blockers, unhealthy, progressing, awaited_check, is_unchanged, .. } = finding;
    if survey.is_none() && !is_unchanged {
        return HealthObservation::Unknown(blockers.first().cloned());
    }
    // A target that someone has set to a later version says nothing about ours.
    if survey.as_ref().is_some_and(|survey| has_moved_on(upgrade, survey)) {
        health.incident = None;
        return HealthObservation::Unknown(None);
    }

    let rolling_checks: Vec<_> = (0..progressing.len())
        .zip(progressing)
        .map(|(place, wait)| Instance {
            id: format!("check {place}"),
            name: String::new(),
            restarts: 0,
            state: InstanceState::Starting(wait.message.clone()),
        })
        .collect();
    let parts = survey.as_ref().and_then(|survey| survey.instances.as_deref());
    let of_driver = survey.as_ref().and_then(|survey| survey.unhealthy.as_ref());
    let of_parts = health.find_instance_fault(parts, &rolling_checks, &rules.policy, elapsed, now);
    let mut definite = of_driver.into_iter().filter(|_| parts.is_none()).chain(unhealthy);
    let of_others = definite.find(|wait| !wait.reason.is_unknown()).map(|wait| wait.message.clone());
    if let Some(cause) = of_parts.or(of_others) {
        return HealthObservation::Fault(cause);
    }

    let unread = blockers.iter().chain(of_driver).chain(unhealthy).find(|wait| wait.reason.is_unknown());
    if let Some(wait) = unread.or(awaited_check.as_ref()) {
        return HealthObservation::Unknown(Some(wait.clone()));
    }
    if parts.is_some_and(|parts| !parts.iter().any(Instance::is_ready)) {
        let why = parts.into_iter().flatten().find_map(Instance::unready_reason).unwrap_or("it has no pods");
        return HealthObservation::Unknown(Some(Wait::new(
            Reason::InProgress,
            format!("its health is unknown: {why}"),
        )));
    }
    match survey {
        Some(survey) if !survey.has_arrived() => {
            let message = format!("its health is unknown while a part of it runs {}", survey.running);
            HealthObservation::Unknown(Some(Wait::new(Reason::InProgress, message)))
        }
        Some(_) | None => HealthObservation::Well,
    }
}

/// Takes a probe that comes `elapsed` after the last one. With `is_draining`, another upgrade moves the cluster's pods.
pub(super) fn observe(
    upgrade: &mut Upgrade,
    timer: &mut ObservedTime,
    situation: DecisionContext<'_>,
    elapsed: Duration,
    is_draining: bool,
) -> Observed {
    let DecisionContext { rollout: rules, admission: answer, now, .. } = situation;
    let Some(arrived) = upgrade.arrived() else { return Observed { sample: None } };
    let is_on_probation = is_on_probation(arrived, answer.probation);
    let mut health = arrived.health.clone();
    let mut weight = arrived.soak_role;
    let was = std::mem::take(&mut timer.last);
    let elapsed = if was == LastSeen::Unknown { Duration::ZERO } else { elapsed };

    let seen = if is_draining {
        health.instances.reset();
        HealthObservation::Unknown(Some(Wait::new(
            Reason::ClusterBusy,
            "its health is unknown while the cluster itself is upgraded",
        )))
    } else {
        see(upgrade, &mut health, situation, elapsed)
    };
    let mut verdict = None;
    let mut unknown = None;
    match seen {
        HealthObservation::Fault(cause) => {
            health.observe_fault(&cause, elapsed, is_on_probation, &rules.policy, now);
            if is_on_probation {
                verdict = health.probation_failure(&rules.policy, rules.failure_limit);
            }
            timer.last = LastSeen::InIncident;
        }
        HealthObservation::Well => {
            health.observe_healthy(elapsed, &rules.policy);
            timer.last = if health.incident.is_some() { LastSeen::InIncident } else { LastSeen::Well };
        }
        HealthObservation::Unknown(wait) => unknown = wait,
    }

    timer.credited = if was == LastSeen::Well && timer.last == LastSeen::Well { elapsed } else { Duration::ZERO };
    if answer.probation == Probation::Recent && timer.last != LastSeen::Unknown {
        let healthy = (timer.last == LastSeen::Well).then_some(timer.credited);
        timer.count_healthy_time(&mut health, healthy, PROBATION_PERIOD);
    }

    // Elsewhere the cluster's own status says that it is out of reach, and each outage would be a change to store.
    let needs_health = answer.probation == Probation::All || health.incident.is_some();
    let is_unreachable = unknown.as_ref().is_some_and(|wait| wait.reason == Reason::Unreachable);
    if weight == SoakRole::Counted && answer.defer && is_unreachable {
        weight = SoakRole::Deferred;
    } else if weight == SoakRole::Deferred && !is_unreachable && answer.probation != Probation::All {
        weight = SoakRole::Counted;
    }
    let mut waits: Vec<_> = health.incident.iter().map(|incident| incident.wait()).collect();
    waits.extend(unknown.filter(|wait| needs_health || wait.reason == Reason::IdentityChanged));
    upgrade.transition(UpgradeEvent::HealthObserved { health, soak_role: weight, waits }, now);

    if let Some(why) = verdict {
        let has_own_attempt = upgrade.attempt().is_some_and(|attempt| attempt.kind == AttemptKind::Upgrade);
        let todo = if rules.policy.auto_rollback && upgrade.has_changed_version() {
            Some(FollowUp::RollBack)
        } else {
            has_own_attempt.then_some(FollowUp::MarkFailed)
        };
        upgrade.transition(UpgradeEvent::FailedAfterSuccess(Wait::new(Reason::SoakFailed, why), todo), now);
    }
    let sample = match timer.last {
        LastSeen::Well => SoakSample::Healthy(timer.credited),
        LastSeen::InIncident => SoakSample::InIncident,
        LastSeen::Unknown => SoakSample::Unknown,
    };
    Observed { sample: answer.soak.map(|_| sample) }
}

pub(super) fn pace(
    upgrade: &Upgrade,
    timer: &ObservedTime,
    situation: DecisionContext<'_>,
    interval: Option<Duration>,
) -> Pace {
    let DecisionContext { rollout: rules, admission: answer, now, .. } = situation;
    let Some(arrived) = upgrade.arrived() else { return Pace::default() };
    let mut reads = Vec::new();
    if let Some(clock) = answer.soak {
        let usual =
            interval.map_or(clock.soak, |longest| longest.min(clock.soak / PROBES_PER_SOAK)).max(SHORTEST_PAUSE);
        let left = if clock.is_running { clock.remaining.saturating_sub(timer.credited) } else { clock.remaining };
        reads.push(if left.is_zero() || timer.last != LastSeen::Well { usual } else { left.min(usual) });
    }
    let Some(interval) = interval else { return Pace { read_within: reads.pop(), probe_within: None } };

    let soon = (rules.policy.stable_for / 3).min(rules.policy.fail_after() / 3).max(SHORT_PAUSE).min(interval);
    let has_just_recovered = answer.probation == Probation::Recent
        && timer.last == LastSeen::Well
        && arrived.health.incident_count > 0
        && arrived.health.healthy_for < rules.policy.fail_after().min(PROBATION_PERIOD);
    match &arrived.health.incident {
        Some(incident) if timer.last != LastSeen::Unknown && incident.lasted < rules.policy.fail_after() => {
            reads.push(soon)
        }
        Some(incident) if timer.last != LastSeen::Unknown && incident.recovering_for.is_some() => reads.push(soon),
        Some(_) => reads.push(interval),
        // A fault that comes and goes has to be seen at once each time, or clusters start in between.
        None if answer.has_queued_upgrades && has_just_recovered => reads.push(soon),
        // Between rare probes a pod could be ready and then unready again, and the two spells would be added up.
        None if arrived.health.instances.has_unready() => {
            reads.push((rules.policy.fail_after() / 10).max(SHORT_PAUSE).min(interval))
        }
        None => {}
    }
    let age =
        upgrade.attempt().and_then(|attempt| attempt.completed_at).map(|at| now.duration_since(at).unsigned_abs());
    let early = age.filter(|_| answer.has_queued_upgrades).and_then(|age| rules.policy.probe_delay_after_success(age));
    Pace { read_within: reads.into_iter().min(), probe_within: early.filter(|pause| *pause < interval) }
}
