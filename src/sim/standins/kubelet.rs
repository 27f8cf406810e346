//! A kubelet with no containers: it sets pods' statuses, and finishes their deletion.
//!
//! A Job's pod succeeds at once. It fails if its image's tag is `crashing`, and runs for as long as the tag is `hanging`.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{PendingRequest, delete, set_status};
use crate::{k8s::resources::pods, sim::Faults};

/// The time from a container's exit to its restart, outside a crash loop.
const RESTART_DELAY: Duration = Duration::from_millis(200);
/// A readiness probe has to pass and then fail, so a container that loses readiness has run for at least this long.
const PROBE_TIME: SignedDuration = SignedDuration::from_secs(10);

/// The stand-in kubelet.
#[derive(Default)]
pub struct Kubelet {
    /// The pods of the last reconcile, by UID.
    tracked: HashMap<Option<String>, TrackedPod>,
}

#[derive(Clone, Copy)]
struct TrackedPod {
    created: Instant,
    /// The pod's state and its restart count.
    state: (SimPodState, i32),
    changed: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SimPodState {
    Pending,
    Ready,
    /// Running, and not ready.
    Unready,
    Exited,
    CrashLoop,
    /// A Job's pod has exited with 0.
    Succeeded,
    /// A Job's pod has exited with 1, and is not restarted.
    Failed,
    Terminating,
}

impl Kubelet {
    /// Returns the writes to send now, and the time at which the next pod is due to change.
    pub fn reconcile(
        &mut self,
        client: &Client,
        all_pods: &[Arc<Pod>],
        faults: &Faults,
    ) -> (Vec<PendingRequest>, Option<Instant>) {
        let now = Instant::now();
        let known = std::mem::take(&mut self.tracked);
        let mut requests = Vec::new();
        let mut due_times = Vec::new();
        for pod in all_pods {
            let state = (state(pod), restart_count(pod));
            let mut tracked =
                known.get(&pod.uid()).copied().unwrap_or(TrackedPod { created: now, state, changed: now });
            if tracked.state != state {
                tracked.state = state;
                tracked.changed = now;
            }
            self.tracked.insert(pod.uid(), tracked);
            let mut has_passed = |due: Instant| {
                if now < due {
                    due_times.push(due);
                }
                now >= due
            };
            if state.0 == SimPodState::Terminating {
                if has_passed(tracked.changed + millis(faults.pod_stop_ms)) {
                    requests.push(delete(client, pod, Some(0)));
                }
                continue;
            }
            let next = next_state(pod, tracked, faults, has_passed);
            if next != state.0 {
                requests.push(set_status(client, pod.as_ref(), status(pod, state.0, next)));
            }
        }
        (requests, due_times.into_iter().min())
    }
}

fn millis(count: u32) -> Duration {
    Duration::from_millis(count.into())
}

fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.iter().flat_map(|spec| &spec.containers)
}

fn tag_and_digest(image: &str) -> impl Iterator<Item = &str> {
    let mut parts = image.split('@');
    parts.next().and_then(|name| name.rsplit(':').next()).into_iter().chain(parts)
}

fn restart_count(pod: &Pod) -> i32 {
    pods::container_statuses(pod).next().map_or(0, |container| container.restart_count)
}

fn is_job_pod(pod: &Pod) -> bool {
    pod.owner_references().iter().any(|owner| owner.kind == "Job")
}

fn state(pod: &Pod) -> SimPodState {
    let has_exited = pods::container_statuses(pod)
        .any(|container| container.state.as_ref().is_some_and(|state| state.terminated.is_some()));
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    match pods::condition(pod, "Ready") {
        _ if pods::is_terminating(pod) => SimPodState::Terminating,
        _ if phase == Some("Succeeded") => SimPodState::Succeeded,
        _ if phase == Some("Failed") && is_job_pod(pod) => SimPodState::Failed,
        None => SimPodState::Pending,
        Some(ready) if ready.status == "True" => SimPodState::Ready,
        Some(_) if has_exited => SimPodState::Exited,
        Some(_) if pods::fault(pod).is_some() => SimPodState::CrashLoop,
        Some(_) => SimPodState::Unready,
    }
}

fn next_state(
    pod: &Pod,
    tracked: TrackedPod,
    faults: &Faults,
    mut has_passed: impl FnMut(Instant) -> bool,
) -> SimPodState {
    let (state, restarts) = tracked.state;
    let name = pod.name_any();
    let tags = || containers(pod).filter_map(|container| container.image.as_deref()).flat_map(tag_and_digest);
    let time_in = |by_tag: &BTreeMap<String, u32>| tags().find_map(|tag| by_tag.get(tag)).copied().map(millis);
    if state == SimPodState::Pending && !has_passed(tracked.created + millis(faults.pod_start_ms)) {
        return state;
    }
    if is_job_pod(pod) {
        let is_restarted = pod.spec.as_ref().is_some_and(|spec| spec.restart_policy.as_deref() == Some("OnFailure"));
        return match state {
            SimPodState::Succeeded | SimPodState::Failed => state,
            _ if tags().any(|tag| faults.hanging.contains(tag)) => SimPodState::Unready,
            _ if !tags().any(|tag| faults.crashing.contains(tag)) => SimPodState::Succeeded,
            _ if is_restarted => SimPodState::CrashLoop,
            _ => SimPodState::Failed,
        };
    }
    let is_due_to_crash = time_in(&faults.crashing_after_ms).is_some_and(|delay| has_passed(tracked.created + delay));
    if is_due_to_crash || faults.broken_pods.contains(&name) {
        return SimPodState::CrashLoop;
    }
    if state == SimPodState::Ready {
        let needs_restart = faults.pod_restarts.get(&name).is_some_and(|count| i64::from(*count) > restarts.into());
        if needs_restart || time_in(&faults.crash_every_ms).is_some_and(|period| has_passed(tracked.changed + period)) {
            return SimPodState::Exited;
        }
        return if faults.unready_pods.contains(&name) { SimPodState::Unready } else { SimPodState::Ready };
    }
    if state == SimPodState::Exited && !has_passed(tracked.changed + RESTART_DELAY) {
        state
    } else if tags().any(|tag| faults.crashing.contains(tag)) {
        SimPodState::CrashLoop
    } else if tags().any(|tag| faults.hanging.contains(tag)) || faults.unready_pods.contains(&name) {
        SimPodState::Unready
    } else {
        SimPodState::Ready
    }
}

/// The status of a pod that goes from one state to another, as a merge patch.
fn status(pod: &Pod, from: SimPodState, to: SimPodState) -> Value {
    let text = |time: Timestamp| format!("{time:.0}");
    let now = Timestamp::now();
    let before = json!(pods::container_statuses(pod).next());
    let exit = json!({"terminated": {"exitCode": 1, "reason": "Error", "finishedAt": text(now)}});
    let state = match (from, to) {
        (_, SimPodState::CrashLoop) => json!({"waiting": {"reason": "CrashLoopBackOff"}}),
        (_, SimPodState::Exited | SimPodState::Failed) => exit.clone(),
        (_, SimPodState::Succeeded) => {
            json!({"terminated": {"exitCode": 0, "reason": "Completed", "finishedAt": text(now)}})
        }
        (SimPodState::Ready, _) => json!({"running": {"startedAt": text(now - PROBE_TIME)}}),
        (SimPodState::Unready, _) => before["state"].clone(),
        _ => json!({"running": {"startedAt": text(now)}}),
    };
    let last_state = match (from, to) {
        (_, SimPodState::CrashLoop) => exit,
        (SimPodState::Exited, _) => before["state"].clone(),
        _ => before["lastState"].clone(),
    };
    // The first restart is immediate, so a container in a crash loop has restarted.
    let has_restarted = to == SimPodState::CrashLoop || matches!(from, SimPodState::Exited | SimPodState::CrashLoop);
    let restarts = restart_count(pod) + i32::from(has_restarted);
    let ready = to == SimPodState::Ready;
    let stays_unready = !ready && from != SimPodState::Ready;
    let since = match pods::condition(pod, "Ready").and_then(|condition| condition.last_transition_time.as_ref()) {
        Some(time) if stays_unready => time.0,
        _ => now,
    };
    let condition =
        |kind| json!({"type": kind, "status": if ready { "True" } else { "False" }, "lastTransitionTime": text(since)});
    let container = |Container { name, image, .. }: &Container| {
        json!({
            "name": name, "image": image, "imageID": "", "ready": ready,
            "restartCount": restarts, "state": state, "lastState": last_state,
        })
    };
    let phase = match to {
        SimPodState::Succeeded => "Succeeded",
        SimPodState::Failed => "Failed",
        _ => "Running",
    };
    json!({
        "phase": phase,
        "conditions": [condition("ContainersReady"), condition("Ready")],
        "containerStatuses": containers(pod).map(container).collect::<Vec<_>>(),
    })
}
