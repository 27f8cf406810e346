//! The model of one target: its pods, the events that happen to them, and the faults of the new version.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use super::{FaultCounts, world::start_time};
use crate::domain::{
    health::{Instance, InstanceState},
    reconcile::target_status::{TargetStatus, VersionPosition},
    schedule::{time_after, window::Span},
    types::{
        version::Version,
        wait::{Reason, Wait},
    },
};

/// Kubernetes marks a node as lost after 40 s, and evicts its pods 5 minutes later.
const EVICTION_DELAY: Duration = Duration::from_secs(340);
const RESTART_DURATION: Duration = Duration::from_secs(8);
const POD_CREATION_DELAY: Duration = Duration::from_secs(2);

/// Something that happens to a workload's pods. `pod_index` picks a pod, modulo the number of pods at that time.
#[derive(Clone, Copy)]
pub enum WorkloadEvent {
    ScaleUp {
        starts_in: Duration,
    },
    ScaleDown,
    LoseNode {
        pod_index: usize,
        starts_in: Duration,
    },
    Evict {
        id: u32,
        starts_in: Duration,
    },
    Restart {
        pod_index: usize,
    },
    /// A restart that happens only to a pod of the new version.
    Crash {
        pod_index: usize,
    },
    /// The controller finishes a rollout that was stuck.
    Finish,
}

/// A fault that is active for the first `bad_for` of each `period` of its span.
#[derive(Clone, Copy)]
pub struct PeriodicFault {
    pub span: Span,
    pub period: Duration,
    pub bad_for: Duration,
}

impl PeriodicFault {
    /// A fault that is active for the whole span.
    pub fn steady(span: Span) -> Self {
        let length = span.end.duration_since(span.start).unsigned_abs();
        Self { span, period: length, bad_for: length }
    }

    fn time_in_period(self, now: Timestamp) -> Duration {
        Duration::from_secs(now.duration_since(self.span.start).unsigned_abs().as_secs() % self.period.as_secs())
    }

    pub fn is_active(self, now: Timestamp) -> bool {
        self.span.start <= now && now < self.span.end && self.time_in_period(now) < self.bad_for
    }

    pub fn next_change(self, now: Timestamp) -> Option<Timestamp> {
        if now < self.span.start {
            return Some(self.span.start);
        }
        let edge = if self.is_active(now) { self.bad_for } else { self.period };
        (now < self.span.end).then(|| time_after(now, edge - self.time_in_period(now)).min(self.span.end))
    }
}

/// One pod of a [`ModelWorkload`].
pub struct ModelPod {
    pub id: u32,
    /// The pod runs the new version.
    pub is_new: bool,
    pub restarts: u32,
    /// An autoscaler has added the pod.
    is_autoscaled: bool,
    created_at: Timestamp,
    /// The latest period in which the pod is not ready.
    pub unready: Span,
}

/// The true state of one target.
pub struct ModelWorkload {
    pub pods: Vec<ModelPod>,
    from: Version,
    to: Version,
    is_set_to_new: bool,
    events: BTreeMap<Timestamp, Vec<WorkloadEvent>>,
    last_id: u32,
    /// How long a pod takes to start in a rollout.
    starts_in: Duration,
    /// The pod that a rollout has replaced last.
    last_moved: Option<u32>,
    // The fields below are faults that only the new version has.
    pub crash_loop: Option<PeriodicFault>,
    pub failing_check: Option<PeriodicFault>,
    pub stuck_until: Option<Timestamp>,
}

impl ModelWorkload {
    pub fn new(from: &str, to: &str, pods: u32, starts_in: Duration) -> Self {
        let unready = Span { start: start_time(), end: start_time() };
        let pod = |id| ModelPod {
            id,
            is_new: from == to,
            restarts: 0,
            is_autoscaled: false,
            created_at: start_time(),
            unready,
        };
        Self {
            pods: (1..=pods).map(pod).collect(),
            from: from.into(),
            to: to.into(),
            is_set_to_new: from == to,
            events: BTreeMap::new(),
            last_id: pods,
            starts_in,
            last_moved: None,
            crash_loop: None,
            failing_check: None,
            stuck_until: None,
        }
    }

    pub fn schedule(&mut self, at: Timestamp, event: WorkloadEvent) {
        self.events.entry(at).or_default().push(event);
    }

    fn new_pod(&mut self, is_new: bool, is_autoscaled: bool, starts_in: Duration, now: Timestamp) -> ModelPod {
        self.last_id += 1;
        let created_at = time_after(now, POD_CREATION_DELAY);
        let ready_at = time_after(created_at, starts_in);
        let end = match self.stuck_until {
            Some(until) if is_new => until.max(ready_at),
            Some(_) | None => ready_at,
        };
        ModelPod { id: self.last_id, is_new, restarts: 0, is_autoscaled, created_at, unready: Span { start: now, end } }
    }

    fn make_unready(&mut self, pod_index: usize, length: Duration, now: Timestamp) {
        let unready = &mut self.pods[pod_index].unready;
        if unready.end <= now {
            unready.start = now;
        }
        unready.end = unready.end.max(time_after(now, length));
    }

    fn restart(&mut self, pod_index: usize, now: Timestamp) {
        if now < self.pods[pod_index].created_at {
            return;
        }
        self.pods[pod_index].restarts += 1;
        self.make_unready(pod_index, RESTART_DURATION, now);
    }

    /// Applies every event that is due by `now`.
    pub fn advance(&mut self, now: Timestamp, fault_counts: &mut FaultCounts) {
        while let Some(entry) = self.events.first_entry().filter(|entry| *entry.key() <= now) {
            let (at, events) = entry.remove_entry();
            for event in events {
                self.apply(event, at, fault_counts);
            }
        }
    }

    fn apply(&mut self, event: WorkloadEvent, now: Timestamp, fault_counts: &mut FaultCounts) {
        let count = self.pods.len();
        match event {
            WorkloadEvent::ScaleUp { starts_in } => {
                fault_counts.add("pods added by an autoscaler");
                let pod = self.new_pod(self.is_set_to_new, true, starts_in, now);
                self.pods.push(pod);
            }
            WorkloadEvent::ScaleDown => {
                if let Some(pod_index) = self.pods.iter().position(|pod| pod.is_autoscaled) {
                    fault_counts.add("pods removed by an autoscaler");
                    self.pods.remove(pod_index);
                }
            }
            WorkloadEvent::LoseNode { pod_index, starts_in } => {
                fault_counts.add("nodes lost");
                self.make_unready(pod_index % count, EVICTION_DELAY, now);
                self.schedule(
                    time_after(now, EVICTION_DELAY),
                    WorkloadEvent::Evict { id: self.pods[pod_index % count].id, starts_in },
                );
            }
            WorkloadEvent::Evict { id, starts_in } => {
                if let Some(pod_index) = self.pods.iter().position(|pod| pod.id == id) {
                    let ModelPod { is_new, is_autoscaled, .. } = self.pods[pod_index];
                    self.pods[pod_index] = self.new_pod(is_new, is_autoscaled, starts_in, now);
                }
            }
            WorkloadEvent::Restart { pod_index } => {
                fault_counts.add("single restarts of a container");
                self.restart(pod_index % count, now);
            }
            WorkloadEvent::Crash { pod_index } => {
                if self.pods[pod_index % count].is_new {
                    fault_counts.add("crashes of a pod that is ready in between");
                    self.restart(pod_index % count, now);
                }
            }
            WorkloadEvent::Finish => self.finish(),
        }
    }

    /// Puts every pod on the version that the target is set to.
    pub fn finish(&mut self) {
        for pod in &mut self.pods {
            pod.is_new = self.is_set_to_new;
        }
    }

    /// The next time at which a probe may find the workload changed.
    pub fn next_change(&self, now: Timestamp) -> Option<Timestamp> {
        let ready = self.pods.iter().map(|pod| pod.unready.end).filter(|end| *end > now);
        let faults =
            [self.crash_loop, self.failing_check].into_iter().flatten().filter_map(|fault| fault.next_change(now));
        self.events.keys().next().copied().into_iter().chain(ready).chain(faults).min()
    }

    pub fn set_version(&mut self, is_new: bool) {
        self.is_set_to_new = is_new;
        self.last_moved = None;
    }

    pub fn is_updated(&self, pod: &ModelPod) -> bool {
        pod.is_new == self.is_set_to_new
    }

    /// How many pods are not on the version that the target is set to.
    pub fn old_pods(&self) -> usize {
        self.pods.iter().filter(|pod| !self.is_updated(pod)).count()
    }

    /// Replaces one old pod, if the pod that was replaced last is ready.
    pub fn replace_next_pod(&mut self, now: Timestamp) {
        if self.pods.iter().any(|pod| Some(pod.id) == self.last_moved && !self.is_ready(pod, now)) {
            return;
        }
        if let Some(pod_index) = self.pods.iter().position(|pod| !self.is_updated(pod)) {
            self.pods[pod_index] =
                self.new_pod(self.is_set_to_new, self.pods[pod_index].is_autoscaled, self.starts_in, now);
            self.last_moved = Some(self.last_id);
        }
    }

    pub fn is_crash_looping(&self, pod: &ModelPod, now: Timestamp) -> bool {
        pod.is_new && self.crash_loop.is_some_and(|fault| fault.is_active(now))
    }

    pub fn is_ready(&self, pod: &ModelPod, now: Timestamp) -> bool {
        pod.unready.end <= now && !self.is_crash_looping(pod, now)
    }

    pub fn fails_check(&self, now: Timestamp) -> bool {
        self.failing_check.is_some_and(|fault| fault.is_active(now)) && self.pods.iter().any(|pod| pod.is_new)
    }

    /// The pod, as a driver would report it.
    pub fn instance(&self, pod: &ModelPod, now: Timestamp) -> Instance {
        let state = if now < pod.created_at {
            InstanceState::Missing("a pod is missing".into())
        } else if self.is_crash_looping(pod, now) {
            InstanceState::Failing("a pod is in a crash loop".into())
        } else if now < pod.unready.end {
            InstanceState::Starting("a pod is not ready".into())
        } else {
            InstanceState::Ready
        };
        let id = if now < pod.created_at { "missing".into() } else { pod.id.to_string() };
        Instance { id, name: "a pod".into(), restarts: pod.restarts, state }
    }

    pub fn instances(&self, now: Timestamp) -> Vec<Instance> {
        self.pods.iter().map(|pod| self.instance(pod, now)).collect()
    }

    /// The target's status towards `wanted`, as a driver would report it.
    pub fn status(&self, wanted: &Version, now: Timestamp) -> TargetStatus {
        let set_to = if self.is_set_to_new { &self.to } else { &self.from };
        let position = if set_to != wanted {
            VersionPosition::OtherVersion
        } else if self.old_pods() > 0 {
            VersionPosition::Partway { since: None }
        } else {
            VersionPosition::OnVersion
        };
        // A driver lets an upgrade start while an autoscaler's pods are starting.
        let is_unhealthy =
            |pod: &ModelPod| self.is_crash_looping(pod, now) || (!pod.is_autoscaled && now < pod.unready.end);
        let unhealthy = self.pods.iter().any(is_unhealthy).then(|| Wait::new(Reason::Unhealthy, "unready"));
        TargetStatus { instances: Some(self.instances(now)), unhealthy, ..TargetStatus::healthy(position, set_to) }
    }
}
