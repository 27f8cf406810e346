//! The true health of one target as probes could see it, by the rules that the documentation gives.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use crate::{
    domain::{schedule::time_after, spec::rollout::RolloutSpec},
    testing::properties::workload::ModelWorkload,
};

const DAY: Duration = Duration::from_hours(24);
const HOUR: Duration = Duration::from_hours(1);

/// The outcome of a probe, apart from the state of the pods.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProbeOutcome {
    Unreachable,
    CheckRunning,
    CheckFails,
    CheckPasses,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ObservedHealth {
    Healthy,
    Faulty,
    Unknown,
}

/// The checker's record of one target. Where the documentation leaves room, each field gives the daemon the benefit of
/// the doubt.
#[derive(Default)]
pub struct TargetHistory {
    pub is_upgraded: bool,
    /// The target has shown anything that could count as a fault: during its attempt or, once upgraded, since then.
    pub has_shown_fault: bool,
    /// The longest time that the target can have soaked.
    pub max_soaked: Duration,
    has_been_healthy_for_an_hour: bool,
    /// Every probe since this time has found the target healthy, and the daemon has run throughout.
    pub healthy_since: Option<Timestamp>,
    /// Every probe since this time has found the target faulty, and the daemon has run throughout.
    pub faulty_since: Option<Timestamp>,
    /// Set while the target is certainly in an incident: the last time at which a probe found a fault.
    pub last_fault: Option<Timestamp>,
    unreachable_since: Option<Timestamp>,
    /// The target has been unreachable for `deferAfter`, so the soak may go on without it.
    pub may_be_left_out: bool,
    last_probe: Option<(Timestamp, ObservedHealth)>,
    /// The restart count of each pod. `None` until the target is first seen.
    restart_counts: Option<BTreeMap<u32, u32>>,
    /// The pod of each restart within 24 h, and when the restart was seen.
    restarts: Vec<(u32, Timestamp)>,
}

impl TargetHistory {
    /// A record that does not count the workload's restarts so far.
    pub fn starting_from(workload: &ModelWorkload) -> Self {
        let counts = workload.pods.iter().map(|pod| (pod.id, pod.restarts)).collect();
        Self { restart_counts: Some(counts), ..Self::default() }
    }

    pub fn upgraded(self) -> Self {
        Self { is_upgraded: true, ..self }
    }

    pub fn is_in_incident(&self) -> bool {
        self.last_fault.is_some()
    }

    /// Valid only while the target's wave is open and has not passed.
    pub fn is_on_probation(&self, has_wave_begun_soak: bool) -> bool {
        has_wave_begun_soak || !self.has_been_healthy_for_an_hour
    }

    pub fn daemon_restarted(&mut self) {
        self.last_probe = None;
        self.healthy_since = None;
        self.faulty_since = None;
    }

    pub fn observe(&mut self, workload: &ModelWorkload, outcome: ProbeOutcome, spec: &RolloutSpec, now: Timestamp) {
        if outcome == ProbeOutcome::Unreachable {
            let since = *self.unreachable_since.get_or_insert(now);
            self.may_be_left_out |= time_after(since, spec.defer_after) <= now;
            return self.record_health(ObservedHealth::Unknown, spec, now);
        }
        self.unreachable_since = None;
        let pods = &workload.pods;
        let is_faulty = self.has_too_many_restarts(workload, now)
            || outcome == ProbeOutcome::CheckFails
            || pods.iter().any(|pod| workload.is_crash_looping(pod, now))
            || pods.iter().all(|pod| !workload.is_ready(pod, now));
        let health = match outcome {
            _ if is_faulty => ObservedHealth::Faulty,
            ProbeOutcome::CheckRunning => ObservedHealth::Unknown,
            _ => ObservedHealth::Healthy,
        };
        self.record_health(health, spec, now);

        // The daemon may have seen the pod unready for less time, so an incident is allowed here but not required.
        let fail_after = spec.policy.progress_deadline.min(Duration::from_mins(10));
        if pods.iter().any(|pod| now < pod.unready.end && time_after(pod.unready.start, fail_after) <= now) {
            self.has_shown_fault = true;
            self.healthy_since = None;
        }
    }

    fn record_health(&mut self, health: ObservedHealth, spec: &RolloutSpec, now: Timestamp) {
        let earlier = self.last_probe.replace((now, health));
        if health != ObservedHealth::Healthy {
            self.healthy_since = None;
        }
        if health != ObservedHealth::Faulty {
            self.faulty_since = None;
        }
        match health {
            ObservedHealth::Faulty => {
                self.has_shown_fault = true;
                self.last_fault = Some(now);
                self.faulty_since.get_or_insert(now);
                // No soak here is as long as the 24 h that an incident can take back.
                self.max_soaked = Duration::ZERO;
            }
            ObservedHealth::Healthy => {
                self.healthy_since.get_or_insert(now);
                self.last_fault.take_if(|at| time_after(*at, spec.policy.stable_for) <= now);
                if let Some((then, ObservedHealth::Healthy)) = earlier {
                    self.max_soaked += now.duration_since(then).unsigned_abs();
                }
                self.has_been_healthy_for_an_hour |= self.max_soaked >= HOUR;
            }
            ObservedHealth::Unknown => {}
        }
    }

    /// New restarts are tolerated while, within 24 h, no pod has restarted twice, and at most one pod or a tenth of the
    /// pods has restarted.
    fn has_too_many_restarts(&mut self, workload: &ModelWorkload, now: Timestamp) -> bool {
        let restarted = workload.pods.iter().filter(|pod| pod.restarts > 0);
        let counts = restarted.clone().map(|pod| (pod.id, pod.restarts)).collect();
        let Some(earlier) = self.restart_counts.replace(counts) else { return false };
        self.restarts.retain(|(_, at)| now < time_after(*at, DAY));
        let mut has_new_restart = false;
        let mut has_repeated = false;
        for pod in restarted {
            let added = pod.restarts - earlier.get(&pod.id).copied().unwrap_or(0);
            if added > 0 {
                has_new_restart = true;
                has_repeated |= added > 1 || self.restarts.iter().any(|(id, _)| *id == pod.id);
                self.restarts.retain(|(id, _)| *id != pod.id);
                self.restarts.push((pod.id, now));
            }
        }
        has_repeated || (has_new_restart && self.restarts.len() > (workload.pods.len() / 10).max(1))
    }
}
