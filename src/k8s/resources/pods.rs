//! Lists a workload's pods, and interprets their status.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodCondition, Probe},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::{ResourceExt, core::Selector};

use crate::{
    domain::health::{Instance, InstanceState},
    k8s::{
        error::ApiError,
        read::{Filter, Reader},
    },
};

/// The kubelet backs off from a container that exits again within this long.
const CRASH_LOOP_WINDOW: SignedDuration = SignedDuration::from_mins(10);
/// After a failed liveness probe, the kubelet may report the pod unready only once the next container has started.
const RESTART_REPORT_LAG: SignedDuration = SignedDuration::from_secs(5);
/// Limits the memory that a huge `replicas` can take.
const MAX_MISSING_PODS: usize = 10_000;

const FAULTY_WAITING_REASONS: [&str; 8] = [
    "CrashLoopBackOff",
    "ImagePullBackOff",
    "ErrImagePull",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
    "RunContainerError",
];

/// The pods that a workload's selector matches.
pub async fn selected(
    reader: &mut Reader,
    namespace: &str,
    selector: &LabelSelector,
) -> Result<Vec<Arc<Pod>>, ApiError> {
    let selector =
        Selector::try_from(selector.clone()).map_err(|error| ApiError::unavailable("read a pod selector", error))?;
    let filter = if selector.selects_all() { Filter::All } else { Filter::Labels(selector.to_string()) };
    reader.list(namespace, filter).await
}

pub fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

pub fn is_terminating(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

/// Whether the pod will never run again. Such a pod may remain, as after an eviction by the kubelet.
pub fn has_ended(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")))
}

/// A terminating pod can still say Ready, but counts as unready.
pub fn is_ready(pod: &Pod) -> bool {
    !is_terminating(pod) && condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

/// When a ready pod became ready.
pub fn ready_since(pod: &Pod) -> Option<Timestamp> {
    Some(condition(pod, "Ready")?.last_transition_time.as_ref()?.0)
}

/// The statuses of all containers, including init containers and sidecars.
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
            .filter(|reason| FAULTY_WAITING_REASONS.contains(reason));
        let crashed = state.terminated.as_ref().filter(|ended| ended.exit_code != 0);
        let reason = waiting.or(crashed.map(|ended| ended.reason.as_deref().unwrap_or("Error")))?;
        Some(format!("pod {name}: container {} ({}) is in {reason}", container.name, container.image))
    });
    let failed = pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Failed"));
    of_container.or_else(|| failed.then(|| format!("pod {name} has failed")))
}

/// Like [`fault`], but a single exit of a container does not count, because the kubelet restarts it at once.
pub fn lasting_fault(pod: &Pod) -> Option<String> {
    let is_lasting = |container: &ContainerStatus| {
        let waiting = container.state.as_ref().and_then(|state| state.waiting.as_ref()?.reason.as_deref());
        waiting.is_some_and(|reason| FAULTY_WAITING_REASONS.contains(&reason)) || has_exited_again(container)
    };
    if container_statuses(pod).any(is_lasting) { fault(pod) } else { None }
}

fn exit(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.as_ref()?.terminated.as_ref()
}

fn previous_exit(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.last_state.as_ref()?.terminated.as_ref()
}

fn has_exited_again(container: &ContainerStatus) -> bool {
    let time = |exit: &ContainerStateTerminated| exit.finished_at.as_ref().map(|time| time.0);
    let last = exit(container).filter(|exit| exit.exit_code != 0).and_then(time);
    let previous = previous_exit(container).and_then(time);
    last.zip(previous).is_some_and(|(last, previous)| last.duration_since(previous) < CRASH_LOOP_WINDOW)
}

/// Whether the pod's containers were ready after the last of them started, and no longer are.
/// When a node is lost, only the condition `Ready` turns false, so that does not count.
fn has_lost_readiness(pod: &Pod) -> bool {
    let unready = condition(pod, "ContainersReady").filter(|ready| ready.status == "False");
    let Some(since) = unready.and_then(|ready| ready.last_transition_time.as_ref()) else { return false };
    let was_ready = |container: &ContainerStatus| {
        let started = container.state.as_ref().and_then(|state| state.running.as_ref()?.started_at.as_ref());
        let lag = if container.restart_count > 0 { RESTART_REPORT_LAG } else { SignedDuration::ZERO };
        started.is_some_and(|started| since.0.duration_since(started.0) > lag)
    };
    let containers = pod.status.as_ref().and_then(|status| status.container_statuses.as_deref()).unwrap_or_default();
    !containers.is_empty() && containers.iter().all(was_ready)
}

/// The pod's restarts, including those that the kubelet is about to make.
fn crashes(pod: &Pod) -> u32 {
    let Some(status) = &pod.status else { return 0 };
    let count = |container: &ContainerStatus, may_complete: bool| {
        let has_exited = exit(container).is_some_and(|exit| exit.exit_code != 0 || !may_complete);
        let is_waiting = container.state.as_ref().is_some_and(|state| state.waiting.is_some());
        let is_due = has_exited || (is_waiting && previous_exit(container).is_some());
        container.restart_count.unsigned_abs() + u32::from(is_due)
    };
    let init = status.init_container_statuses.iter().flatten().map(|container| count(container, true));
    let main = status.container_statuses.iter().flatten().map(|container| count(container, false));
    init.chain(main).fold(0, u32::saturating_add)
}

/// The pod as an instance of its target. `None` if the pod has ended or is terminating.
pub fn instance(pod: &Pod) -> Option<Instance> {
    if is_terminating(pod) || has_ended(pod) {
        return None;
    }
    let name = format!("pod {}", pod.name_any());
    let is_disrupted = condition(pod, "DisruptionTarget").is_some_and(|condition| condition.status == "True");
    let state = if is_ready(pod) {
        InstanceState::Ready
    } else if is_disrupted {
        InstanceState::Starting(format!("{name} is being removed from its node"))
    } else if let Some(fault) = lasting_fault(pod) {
        InstanceState::Failing(fault)
    } else if has_lost_readiness(pod) {
        InstanceState::Failing(format!("{name} was ready, and no longer is"))
    } else {
        InstanceState::Starting(not_ready_reason(pod))
    };
    // The kubelet stops the containers of a pod that it removes, which is no crash.
    let restarts = if is_disrupted { u32::try_from(restarts(pod)).unwrap_or(u32::MAX) } else { crashes(pod) };
    Some(Instance { id: pod.uid().unwrap_or(name.clone()), name, restarts, state })
}

/// The instances of a workload that should have `desired` pods.
pub fn instances<'a>(pods: impl IntoIterator<Item = &'a Arc<Pod>>, desired: i32) -> Vec<Instance> {
    let mut instances: Vec<_> = pods.into_iter().filter_map(|pod| instance(pod)).collect();
    let message = format!("only {} of {desired} pods exist", instances.len());
    let missing = usize::try_from(desired).unwrap_or(0).saturating_sub(instances.len());
    for index in 0..missing.min(MAX_MISSING_PODS) {
        let state = InstanceState::Missing(message.clone());
        instances.push(Instance { id: format!("missing-{index}"), name: "a missing pod".into(), restarts: 0, state });
    }
    instances
}

/// Why a pod is not ready, as far as its status says.
pub fn not_ready_reason(pod: &Pod) -> String {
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

/// Whether the pod is running, and has been unready for longer than its probes can explain.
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

/// Text that changes whenever the pod is replaced, restarts, or loses and regains readiness.
pub fn fingerprint(pod: &Pod) -> String {
    serde_json::json!([pod.uid(), restarts(pod), condition(pod, "Ready").map(|ready| &ready.last_transition_time)])
        .to_string()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn time(second: i64) -> String {
        Timestamp::from_second(second).unwrap().to_string()
    }

    /// The state and the restarts of a pod that has been unready since second 1000.
    fn unready(containers_ready: &str, container: Value) -> (&'static str, u32) {
        let condition = |kind, status| json!({"type": kind, "status": status, "lastTransitionTime": time(1000)});
        let conditions = [condition("Ready", "False"), condition("ContainersReady", containers_ready)];
        let pod = json!({"status": {"conditions": conditions, "containerStatuses": [container]}});
        let instance = instance(&serde_json::from_value(pod).unwrap()).unwrap();
        (if matches!(instance.state, InstanceState::Failing(_)) { "failing" } else { "starting" }, instance.restarts)
    }

    #[test]
    fn a_pod_that_lost_readiness_is_failing_unless_it_restarted_or_lost_its_node() {
        let running =
            |since, restarts| json!({"restartCount": restarts, "state": {"running": {"startedAt": time(since)}}});
        assert_eq!(unready("False", running(1002, 0)), ("starting", 0));
        assert_eq!(unready("False", running(999, 1)), ("starting", 1));
        assert_eq!(unready("True", running(10, 0)), ("starting", 0));
        assert_eq!(unready("False", running(10, 0)), ("failing", 0));
    }

    #[test]
    fn one_crash_counts_at_once_and_only_a_loop_is_failing() {
        let exit = |at| json!({"terminated": {"exitCode": 1, "finishedAt": time(at)}});
        let again = |state, previous| json!({"restartCount": 1, "state": state, "lastState": exit(previous)});
        assert_eq!(unready("False", json!({"state": exit(1000)})), ("starting", 1));
        assert_eq!(unready("False", again(exit(1000), 10)), ("starting", 2));
        assert_eq!(unready("False", again(exit(1000), 990)), ("failing", 2));
        assert_eq!(unready("False", again(json!({"waiting": {"reason": "CrashLoopBackOff"}}), 990)), ("failing", 2));
    }
}
