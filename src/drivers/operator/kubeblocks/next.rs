//! The next step of an attempt on a KubeBlocks Cluster.

use serde_json::json;

use super::{
    api::{ApiGeneration, OpsRequest, ProgressDetail},
    observation::{KubeBlocksObservation, KubeBlocksPlan, VersionConfig},
};
use crate::{
    domain::{
        types::{
            names::short_hash,
            wait::{Reason, Wait},
        },
        upgrade::{attempt::Progress, progress::TargetState},
    },
    drivers::{Action, AttemptContext, common::annotations::Annotations},
    k8s::write::{ObjectAddress, Write},
};

/// What a failed version is recorded under.
pub const PART: &str = "version";

/// It follows from the stored attempt, so a restart finds the same request and makes no second one.
fn name(view: &KubeBlocksObservation, goal: &AttemptContext<'_>, back: bool) -> String {
    let cluster = view.settings.here().name();
    let stem = cluster[..cluster.floor_char_boundary(40)].trim_end_matches(['.', '-']);
    format!("{stem}-{}-{}", if back { "rollback" } else { "upgrade" }, short_hash(goal.attempt.as_str()))
}

fn find<'a>(view: &'a KubeBlocksObservation, name: &str) -> Option<&'a OpsRequest> {
    view.requests.iter().find(|request| request.name() == name)
}

/// The resource as a write needs it.
fn handle(metadata: &kube::api::ObjectMeta) -> kube::api::DynamicObject {
    kube::api::DynamicObject { types: None, metadata: metadata.clone(), data: json!({}) }
}

pub fn next(view: &KubeBlocksObservation, goal: &AttemptContext<'_>) -> (Action, Progress) {
    let saved: KubeBlocksPlan = match goal.plan(view.cluster.metadata.uid.as_deref(), &view.title) {
        Ok(saved) => saved,
        Err(why) => return (Action::gone(why), Progress::default()),
    };
    let (leaving, wanted) =
        if goal.is_rollback { (&saved.wanted, &saved.previous) } else { (&saved.previous, &saved.wanted) };
    let adopted = saved.adopted.clone().filter(|_| !goal.is_rollback);
    let request =
        find(view, &name(view, goal, goal.is_rollback)).or_else(|| find(view, &adopted.filter(|_| goal.has_started)?));
    let (now, is_busy) = (view.configuration(), view.requests.iter().any(|request| !request.has_ended()));
    let step = match request {
        Some(request) if !request.has_ended() => follow(view, goal, request, &saved.changed),
        // A failed request leaves its version in the spec, and the pods may yet come up on it.
        Some(request) if request.status.phase != "Succeed" && !(goal.is_watch_only && now == *wanted) => {
            failure(request)
        }
        None if !goal.has_started
            && (now == *leaving || now == *wanted)
            && (now != *wanted || is_busy || !goal.is_rollback) =>
        {
            open(view, goal, leaving, wanted)
        }
        None if !goal.has_started && !goal.is_rollback => open(view, goal, leaving, wanted),
        _ if now == *wanted => confirm(view),
        _ => Action::reverted(None, "another version", &view.title),
    };
    let parts = parts(view, request, &saved.changed);
    let total = parts.iter().map(|(_, part)| part.total).sum();
    let done = if matches!(step, Action::Report(TargetState::Done { .. })) {
        total
    } else {
        parts.iter().map(|(_, part)| part.done).sum()
    };
    (step, Progress { done, total })
}

fn open(
    view: &KubeBlocksObservation,
    goal: &AttemptContext<'_>,
    leaving: &VersionConfig,
    wanted: &VersionConfig,
) -> Action {
    if let Some(write) = retract(view, goal).filter(|_| goal.is_rollback) {
        return Action::prepare(write);
    }
    let is_busy = view.requests.iter().any(|request| !request.has_ended()) || view.cluster.status.phase == "Updating";
    let forces = is_busy && (goal.is_rollback || goal.is_repair);
    let upgrade = match (leaving, wanted) {
        // These releases cannot force a request past a stuck one, so this makes the change that the request would.
        (_, VersionConfig::ClusterVersion(name)) if forces && view.generation == ApiGeneration::V07 => {
            let (body, description) =
                (json!({"spec": {"clusterVersionRef": name}}), format!("set clusterVersionRef to {name}"));
            return Action::start(Write::merge_dynamic(
                &view.generation.apps("Cluster"),
                &handle(&view.cluster.metadata),
                body,
                description,
            ));
        }
        (_, VersionConfig::ClusterVersion(name)) => json!({"clusterVersionRef": name}),
        (leaving, VersionConfig::ServiceVersions(all)) => {
            let changed = view.changes(leaving, wanted);
            let moving = all.iter().filter(|(name, _)| changed.is_empty() || changed.contains(name));
            json!({"components": moving.map(|(name, version)| json!({"componentName": name, "serviceVersion": version})).collect::<Vec<_>>()})
        }
    };
    let (place, name) = (view.settings.here(), name(view, goal, goal.is_rollback));
    let key = if view.generation == ApiGeneration::V07 { "clusterRef" } else { "clusterName" };
    let mut body = json!({"spec": {key: place.name(), "type": "Upgrade", "upgrade": upgrade}});
    let mut marks = Annotations::<()> { upgrade: None, failed: Default::default() };
    marks.set_failed(PART, goal, goal.is_rollback);
    json_patch::merge(
        &mut body,
        &json!({"metadata": {"annotations": marks.merge_patch()}, "spec": {"force": forces.then_some(true)}}),
    );
    let description = format!("create OpsRequest {name}");
    Action::start(Write::create(
        ObjectAddress { resource: view.generation.requests(), namespace: place.namespace().into(), name },
        body,
        description,
    ))
}

/// A request that waits could start at any hour. One that runs cannot be stopped, and is left alone.
pub fn retract(view: &KubeBlocksObservation, goal: &AttemptContext<'_>) -> Option<Write> {
    let mut ours = [false, true].into_iter().filter_map(|back| find(view, &name(view, goal, back)));
    let request = ours.find(|request| request.is_waiting() && request.metadata.deletion_timestamp.is_none())?;
    let description = format!("delete OpsRequest {}, which has not started", request.name());
    Some(Write::delete_if_unchanged(&view.generation.requests(), &handle(&request.metadata), description))
}

/// A failed version is recorded on the requests, which stay.
pub fn mark(view: &KubeBlocksObservation, goal: &AttemptContext<'_>, failed: bool) -> Option<Write> {
    let skipped = if failed { view.requests.len().saturating_sub(1) } else { 0 };
    view.requests[skipped..].iter().find_map(|request| {
        let (body, description) = Annotations::<()>::read(&request.metadata).ok()?.cleanup_patch(PART, goal, failed)?;
        Some(Write::merge_dynamic(&view.generation.requests(), &handle(&request.metadata), body, description))
    })
}

fn failed_pod(request: &OpsRequest) -> Option<String> {
    let mut details = request.status.components.values().flat_map(|component| &component.progress_details);
    details
        .find(|detail| detail.status == "Failed")
        .map(|ProgressDetail { object_key, message, .. }| format!("{object_key} has failed: {message}"))
}

fn follow(view: &KubeBlocksObservation, goal: &AttemptContext<'_>, request: &OpsRequest, changed: &[String]) -> Action {
    let title = format!("OpsRequest {}", request.name());
    // With one pod failed and the rest pending, a request runs for ever. On the way back, that pod is the old failure.
    match (request.status.phase.as_str(), failed_pod(request).filter(|_| !goal.is_rollback && !goal.is_repair)) {
        ("", _) => Action::AwaitPickup(TargetState::Stale(format!("the controller has not seen {title}"))),
        ("Pending", _) => {
            Action::AwaitPickup(TargetState::Working(Wait::new(Reason::InProgress, format!("{title} is queued"))))
        }
        (_, Some(why)) => Action::faulty(Reason::PodFaulty, format!("{title}: {why}")),
        _ => {
            let each = parts(view, Some(request), changed)
                .into_iter()
                .map(|(name, part)| format!("{name} {}/{}", part.done, part.total));
            Action::working(format!("{title} is running: {}", each.collect::<Vec<_>>().join(", ")))
        }
    }
}

fn failure(request: &OpsRequest) -> Action {
    let conditions = &request.status.conditions;
    let said = conditions
        .if_false("Validated")
        .or(conditions.get("Failed"))
        .or(conditions.get("Aborted"))
        .map(ToString::to_string);
    let reason = if conditions.if_false("Validated").is_some() { Reason::Refused } else { Reason::OperatorFailed };
    let why = failed_pod(request).or(said).unwrap_or("it gives no reason".into());
    Action::faulty(reason, format!("OpsRequest {} is {}: {why}", request.name(), request.status.phase))
}

fn confirm(view: &KubeBlocksObservation) -> Action {
    match view.cluster.status.phase.as_str() {
        _ if view.is_stale() => Action::Report(TargetState::Stale(format!(
            "{}: its controller has not yet seen the latest change",
            view.title
        ))),
        // Its one part is starting until the Cluster and its Components are at rest.
        "Running" | "Updating" => Action::done(view.instances()),
        phase => Action::working(format!("{} is {phase}", view.title)),
    }
}

/// The progress of each component that changes; of all, if none does.
fn parts<'a>(
    view: &'a KubeBlocksObservation,
    request: Option<&OpsRequest>,
    changed: &[String],
) -> Vec<(&'a str, Progress)> {
    let tracked = view.components.iter().filter(|component| changed.is_empty() || changed.contains(&component.name));
    let part = |name: &str, replicas: u32| {
        let details = request
            .and_then(|it| it.status.components.get(name))
            .map(|it| it.progress_details.as_slice())
            .unwrap_or_default();
        let count = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
        Progress {
            done: count(details.iter().filter(|detail| detail.status == "Succeed").count()),
            total: replicas.max(count(details.len())),
        }
    };
    tracked.map(|component| (component.name.as_str(), part(&component.name, component.replicas))).collect()
}
