//! What a pod's status says about it.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::core::v1::{ContainerStatus, Pod, PodCondition, Probe},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::{ResourceExt, core::Selector};

use super::{
    error::ApiError,
    reader::{Filter, Reader},
};

const FAULTY_WAITS: [&str; 8] = [
    "CrashLoopBackOff",
    "ImagePullBackOff",
    "ErrImagePull",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
    "RunContainerError",
];

pub async fn selected(
    reader: &mut Reader,
    namespace: &str,
    selector: &LabelSelector,
) -> Result<Vec<Arc<Pod>>, ApiError> {
    let selector =
        Selector::try_from(selector.clone()).map_err(|error| ApiError::unavailable("read a pod selector", error))?;
    reader.list(namespace, Filter::Labels(selector.to_string())).await
}

pub fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

pub fn is_terminating(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

/// Such a pod stays around, as after an eviction by the kubelet, and will never run again.
pub fn has_ended(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")))
}

/// A terminating pod can still say Ready, but is as good as down.
pub fn is_ready(pod: &Pod) -> bool {
    !is_terminating(pod) && condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

/// Init containers and sidecars too.
pub fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses).flatten())
}

/// What is wrong with a pod that is not merely slow.
pub fn fault(pod: &Pod) -> Option<String> {
    if is_ready(pod) || is_terminating(pod) {
        return None;
    }
    let name = pod.name_any();
    let of_container = container_statuses(pod).find_map(|container| {
        let state = container.state.as_ref()?;
        let waiting = state
            .waiting
            .as_ref()
            .and_then(|waiting| waiting.reason.as_deref())
            .filter(|reason| FAULTY_WAITS.contains(reason));
        let crashed = state.terminated.as_ref().filter(|ended| ended.exit_code != 0);
        let reason = waiting.or(crashed.map(|ended| ended.reason.as_deref().unwrap_or("Error")))?;
        Some(format!("pod {name}: container {} ({}) is in {reason}", container.name, container.image))
    });
    let failed = pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Failed"));
    of_container.or_else(|| failed.then(|| format!("pod {name} has failed")))
}

/// Why a pod is not ready, as far as it tells.
pub fn delay(pod: &Pod) -> String {
    let name = pod.name_any();
    if is_terminating(pod) {
        return format!("pod {name} is terminating");
    }
    fault(pod).unwrap_or_else(|| match condition(pod, "PodScheduled").filter(|scheduled| scheduled.status == "False") {
        Some(scheduled) => {
            format!("pod {name} cannot be scheduled: {}", scheduled.message.as_deref().unwrap_or_default())
        }
        None => format!("pod {name} is not ready"),
    })
}

/// Running, and unready for longer than its probes can explain.
pub fn is_overdue(pod: &Pod, now: Timestamp) -> bool {
    let seconds = |probe: &Option<Probe>| {
        probe.as_ref().map_or(0, |probe| {
            let field = |value: Option<i32>, default| i64::from(value.unwrap_or(default));
            let round = field(probe.period_seconds, 10) + field(probe.timeout_seconds, 1);
            field(probe.failure_threshold, 3)
                .saturating_mul(round)
                .saturating_add(field(probe.initial_delay_seconds, 0))
        })
    };
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let grace =
        containers.map(|c| seconds(&c.startup_probe).saturating_add(seconds(&c.readiness_probe))).fold(60, i64::max);
    let running = pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running"));
    let unready_since = condition(pod, "ContainersReady")
        .filter(|ready| ready.status == "False")
        .and_then(|ready| ready.last_transition_time.as_ref());
    running
        && !is_terminating(pod)
        && unready_since.is_some_and(|since| now.duration_since(since.0) > SignedDuration::from_secs(grace))
}

pub fn restarts(pod: &Pod) -> i64 {
    container_statuses(pod).map(|container| i64::from(container.restart_count)).sum()
}

/// Changes whenever the pod is replaced, restarts, or loses and regains readiness.
pub fn life(pod: &Pod) -> String {
    serde_json::json!([pod.uid(), restarts(pod), condition(pod, "Ready").map(|ready| &ready.last_transition_time)])
        .to_string()
}
