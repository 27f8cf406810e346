//! The truth about one target: its pods, what happens to them, and what the new version does there.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use super::{FaultCounts, world::beginning};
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
const RESTART_TAKES: Duration = Duration::from_secs(8);
const CREATION_TAKES: Duration = Duration::from_secs(2);

/// `place` picks one of the pods that there are by then.
#[derive(Clone, Copy)]
pub enum Event {
    ScaleUp {
        starts_in: Duration,
    },
    ScaleDown,
    LoseNode {
        place: usize,
        starts_in: Duration,
    },
    Evict {
        id: u32,
        starts_in: Duration,
    },
    Restart {
        place: usize,
    },
    /// A restart that only a pod of the new version has.
    Crash {
        place: usize,
    },
    /// The controller finishes a rollout that was stuck.
    Finish,
}

/// A fault that is there for the first `bad_for` of each `period` of its span.
#[derive(Clone, Copy)]
pub struct Fault {
    pub span: Span,
    pub period: Duration,
    pub bad_for: Duration,
}

impl Fault {
    pub fn steady(span: Span) -> Self {
        let length = span.end.duration_since(span.start).unsigned_abs();
        Self { span, period: length, bad_for: length }
    }

    fn time_in_period(self, now: Timestamp) -> Duration {
        Duration::from_secs(now.duration_since(self.span.start).unsigned_abs().as_secs() % self.period.as_secs())
    }

    pub fn shows(self, now: Timestamp) -> bool {
        self.span.start <= now && now < self.span.end && self.time_in_period(now) < self.bad_for
    }

    pub fn next_change(self, now: Timestamp) -> Option<Timestamp> {
        if now < self.span.start {
            return Some(self.span.start);
        }
        let edge = if self.shows(now) { self.bad_for } else { self.period };
        (now < self.span.end).then(|| time_after(now, edge - self.time_in_period(now)).min(self.span.end))
    }
}

pub struct Pod {
    pub id: u32,
    pub is_new: bool,
    pub restarts: u32,
    /// By an autoscaler.
    is_added: bool,
    created_at: Timestamp,
    /// Its latest time of not being ready.
    pub unready: Span,
}

pub struct Workload {
    pub pods: Vec<Pod>,
    from: Version,
    to: Version,
    is_set_to_new: bool,
    events: BTreeMap<Timestamp, Vec<Event>>,
    last_id: u32,
    /// How long a pod takes to start in a rollout.
    starts_in: Duration,
    /// The pod that a rollout has replaced last.
    last_moved: Option<u32>,
    /// These three are the new version's doing.
    pub crash_loop: Option<Fault>,
    pub failing_check: Option<Fault>,
    pub stuck_until: Option<Timestamp>,
}

impl Workload {
    pub fn new(from: &str, to: &str, pods: u32, starts_in: Duration) -> Self {
        let unready = Span { start: beginning(), end: beginning() };
        let pod = |id| Pod { id, is_new: from == to, restarts: 0, is_added: false, created_at: beginning(), unready };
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

    pub fn schedule(&mut self, at: Timestamp, event: Event) {
        self.events.entry(at).or_default().push(event);
    }

    fn new_pod(&mut self, is_new: bool, is_added: bool, starts_in: Duration, now: Timestamp) -> Pod {
        self.last_id += 1;
        let created_at = time_after(now, CREATION_TAKES);
        let ready_at = time_after(created_at, starts_in);
        let end = self.stuck_until.filter(|_| is_new).map_or(ready_at, |until| until.max(ready_at));
        Pod { id: self.last_id, is_new, restarts: 0, is_added, created_at, unready: Span { start: now, end } }
    }

    fn make_unready(&mut self, place: usize, length: Duration, now: Timestamp) {
        let unready = &mut self.pods[place].unready;
        if unready.end <= now {
            unready.start = now;
        }
        unready.end = unready.end.max(time_after(now, length));
    }

    fn restart(&mut self, place: usize, now: Timestamp) {
        if now < self.pods[place].created_at {
            return;
        }
        self.pods[place].restarts += 1;
        self.make_unready(place, RESTART_TAKES, now);
    }

    /// Lets all happen that is due by `now`.
    pub fn advance(&mut self, now: Timestamp, fired: &mut FaultCounts) {
        while let Some(entry) = self.events.first_entry().filter(|entry| *entry.key() <= now) {
            let (at, events) = entry.remove_entry();
            for event in events {
                self.apply(event, at, fired);
            }
        }
    }

    fn apply(&mut self, event: Event, now: Timestamp, fired: &mut FaultCounts) {
        let count = self.pods.len();
        match event {
            Event::ScaleUp { starts_in } => {
                fired.add("pods added by an autoscaler");
                let pod = self.new_pod(self.is_set_to_new, true, starts_in, now);
                self.pods.push(pod);
            }
            Event::ScaleDown => {
                if let Some(place) = self.pods.iter().position(|pod| pod.is_added) {
                    fired.add("pods removed by an autoscaler");
                    self.pods.remove(place);
                }
            }
            Event::LoseNode { place, starts_in } => {
                fired.add("nodes lost");
                self.make_unready(place % count, EVICTION_DELAY, now);
                self.schedule(
                    time_after(now, EVICTION_DELAY),
                    Event::Evict { id: self.pods[place % count].id, starts_in },
                );
            }
            Event::Evict { id, starts_in } => {
                if let Some(place) = self.pods.iter().position(|pod| pod.id == id) {
                    let Pod { is_new, is_added, .. } = self.pods[place];
                    self.pods[place] = self.new_pod(is_new, is_added, starts_in, now);
                }
            }
            Event::Restart { place } => {
                fired.add("single restarts of a container");
                self.restart(place % count, now);
            }
            Event::Crash { place } => {
                if self.pods[place % count].is_new {
                    fired.add("crashes of a pod that is ready in between");
                    self.restart(place % count, now);
                }
            }
            Event::Finish => self.finish(),
        }
    }

    /// Puts every pod on the version that the target is set to.
    pub fn finish(&mut self) {
        for pod in &mut self.pods {
            pod.is_new = self.is_set_to_new;
        }
    }

    /// The next time at which a probe may find something else.
    pub fn next_change(&self, now: Timestamp) -> Option<Timestamp> {
        let ready = self.pods.iter().map(|pod| pod.unready.end).filter(|end| *end > now);
        let faults = [self.crash_loop, self.failing_check].into_iter().flatten().filter_map(|it| it.next_change(now));
        self.events.keys().next().copied().into_iter().chain(ready).chain(faults).min()
    }

    pub fn set_version(&mut self, is_new: bool) {
        self.is_set_to_new = is_new;
        self.last_moved = None;
    }

    pub fn is_updated(&self, pod: &Pod) -> bool {
        pod.is_new == self.is_set_to_new
    }

    pub fn old_pods(&self) -> usize {
        self.pods.iter().filter(|pod| !self.is_updated(pod)).count()
    }

    /// Replaces one old pod, if the one before it is ready.
    pub fn roll(&mut self, now: Timestamp) {
        if self.pods.iter().any(|pod| Some(pod.id) == self.last_moved && !self.is_ready(pod, now)) {
            return;
        }
        if let Some(place) = self.pods.iter().position(|pod| !self.is_updated(pod)) {
            self.pods[place] = self.new_pod(self.is_set_to_new, self.pods[place].is_added, self.starts_in, now);
            self.last_moved = Some(self.last_id);
        }
    }

    pub fn is_crash_looping(&self, pod: &Pod, now: Timestamp) -> bool {
        pod.is_new && self.crash_loop.is_some_and(|fault| fault.shows(now))
    }

    pub fn is_ready(&self, pod: &Pod, now: Timestamp) -> bool {
        pod.unready.end <= now && !self.is_crash_looping(pod, now)
    }

    pub fn fails_check(&self, now: Timestamp) -> bool {
        self.failing_check.is_some_and(|fault| fault.shows(now)) && self.pods.iter().any(|pod| pod.is_new)
    }

    /// As a driver would report the pod.
    pub fn part(&self, pod: &Pod, now: Timestamp) -> Instance {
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

    pub fn parts(&self, now: Timestamp) -> Vec<Instance> {
        self.pods.iter().map(|pod| self.part(pod, now)).collect()
    }

    pub fn survey(&self, goal: &Version, now: Timestamp) -> TargetStatus {
        let set_to = if self.is_set_to_new { &self.to } else { &self.from };
        let position = if set_to != goal {
            VersionPosition::OtherVersion
        } else if self.old_pods() > 0 {
            VersionPosition::Partway { since: None }
        } else {
            VersionPosition::Arrived
        };
        // A driver lets an upgrade start while an autoscaler's pods are starting.
        let is_ill = |pod: &Pod| self.is_crash_looping(pod, now) || (!pod.is_added && now < pod.unready.end);
        let unhealthy = self.pods.iter().any(is_ill).then(|| Wait::new(Reason::Unhealthy, "unready"));
        TargetStatus { instances: Some(self.parts(now)), unhealthy, ..TargetStatus::healthy(position, set_to) }
    }
}
