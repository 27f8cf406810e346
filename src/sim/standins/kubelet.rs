//! A kubelet with no containers: it sets pods' statuses, and finishes their deletion.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Action, delete, set_status};
use crate::{k8s::pods, sim::Faults};

#[derive(Default)]
pub struct Kubelet {
    /// When each pod was first seen, by its UID and whether it is terminating.
    since: HashMap<(Option<String>, bool), Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Ready,
    Hanging,
    Crashing,
}

impl Kubelet {
    /// What to do now, and when something will next be due.
    pub fn reconcile(&mut self, client: &Client, all: &[Arc<Pod>], faults: &Faults) -> (Vec<Action>, Option<Instant>) {
        let (now, known) = (Instant::now(), std::mem::take(&mut self.since));
        let (mut actions, mut dues) = (Vec::new(), Vec::new());
        for pod in all {
            let (terminating, life) = (pods::is_terminating(pod), life(pod));
            let key = (pod.uid(), terminating);
            let since = *self.since.entry(key.clone()).or_insert(known.get(&key).copied().unwrap_or(now));
            let due = since
                + Duration::from_millis(if terminating { faults.pod_stop_ms } else { faults.pod_start_ms }.into());
            if now < due && (terminating || life.is_none()) {
                dues.push(due);
            } else if terminating {
                actions.push(delete(client, pod, Some(0)));
            } else if let Some(next) = Some(fate(pod, life, faults)).filter(|next| Some(*next) != life) {
                actions.push(set_status(client, pod.as_ref(), status(pod, next)));
            }
        }
        (actions, dues.into_iter().min())
    }
}

fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.iter().flat_map(|spec| &spec.containers)
}

fn life(pod: &Pod) -> Option<Life> {
    pods::condition(pod, "Ready").map(|ready| match pods::fault(pod) {
        _ if ready.status == "True" => Life::Ready,
        Some(_) => Life::Crashing,
        None => Life::Hanging,
    })
}

fn fate(pod: &Pod, life: Option<Life>, faults: &Faults) -> Life {
    let tags =
        || containers(pod).filter_map(|container| container.image.as_ref()?.split('@').next()?.rsplit(':').next());
    if faults.broken_pods.contains(&pod.name_any()) {
        Life::Crashing
    } else if life == Some(Life::Ready) {
        Life::Ready
    } else if tags().any(|tag| faults.crashing.contains(tag)) {
        Life::Crashing
    } else if tags().any(|tag| faults.hanging.contains(tag)) {
        Life::Hanging
    } else {
        Life::Ready
    }
}

fn status(pod: &Pod, life: Life) -> Value {
    let (now, ready) = (format!("{:.0}", Timestamp::now()), life == Life::Ready);
    let state = match life {
        Life::Crashing => json!({"waiting": {"reason": "CrashLoopBackOff"}}),
        Life::Ready | Life::Hanging => json!({"running": {"startedAt": now}}),
    };
    let restarts =
        pods::container_statuses(pod).next().map_or(0, |it| it.restart_count) + i32::from(life == Life::Crashing);
    let condition =
        |kind| json!({"type": kind, "status": if ready { "True" } else { "False" }, "lastTransitionTime": now});
    let container = |Container { name, image, .. }: &Container| json!({"name": name, "image": image, "imageID": "", "ready": ready, "restartCount": restarts, "state": state});
    json!({
        "phase": "Running",
        "conditions": [condition("ContainersReady"), condition("Ready")],
        "containerStatuses": containers(pod).map(container).collect::<Vec<_>>(),
    })
}
