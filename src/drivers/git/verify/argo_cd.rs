//! The status of an Argo CD Application. It has no `observedGeneration`, so other fields have to show that it is current.

use jiff::Timestamp;
use kube::{ResourceExt, api::DynamicObject};
use serde_json::Value;

use super::{CHART, Delivery, SyncState, VerifiedKind, workloads::WorkloadRef};
use crate::clients::git::CommitId;

pub const APPLICATION: VerifiedKind =
    VerifiedKind { api_version: "argoproj.io/v1alpha1", name: "Application", plural: "applications" };

const SKIP_ANNOTATION: &str = "argocd.argoproj.io/skip-reconcile";

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The list under `plural`, or else the one value under `singular`, as with `sources` and `source`.
fn one_or_many<'a>(holder: &'a Value, singular: &str, plural: &str) -> Vec<&'a Value> {
    match holder[plural].as_array().filter(|items| !items.is_empty()) {
        Some(items) => items.iter().collect(),
        None => holder.get(singular).into_iter().collect(),
    }
}

fn revisions(holder: &Value) -> Vec<&str> {
    one_or_many(holder, "revision", "revisions").into_iter().map(text).filter(|revision| !revision.is_empty()).collect()
}

fn target_revisions(holder: &Value) -> Vec<&str> {
    one_or_many(holder, "source", "sources").into_iter().map(|source| text(&source["targetRevision"])).collect()
}

fn sync_state(title: &str, spec: &Value, status: &Value) -> SyncState {
    let (sync, operation) = (&status["sync"], &status["operationState"]);
    let time = |value: &Value| text(value).parse::<Timestamp>().ok();
    let compared = target_revisions(&sync["comparedTo"]);
    if sync.is_null() || (!compared.is_empty() && compared != target_revisions(spec)) {
        return SyncState::Stale(format!("{title}: Argo CD has not yet seen the latest change"));
    }
    let phase = text(&operation["phase"]);
    let is_synced = sync["status"] == "Synced";
    // A failed hook leaves the Application synced. A failure for an earlier revision says nothing about this one.
    if ["Failed", "Error"].contains(&phase) && revisions(&operation["syncResult"]) == revisions(sync) {
        return SyncState::Failed(format!("the sync of {title} has failed: {}", text(&operation["message"])));
    }
    // Most errors mean that the repository cannot be read, which says nothing about the version.
    if let Some(error) = status["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|condition| text(&condition["type"]).ends_with("Error"))
    {
        return SyncState::Reconciling(format!("{title} has a {}: {}", text(&error["type"]), text(&error["message"])));
    }
    if ["Running", "Terminating"].contains(&phase) || !is_synced {
        return SyncState::Reconciling(format!(
            "{title} is {}, and its latest sync is {phase:?}",
            text(&sync["status"])
        ));
    }
    if time(&status["reconciledAt"]) < time(&operation["finishedAt"]) {
        return SyncState::Stale(format!("the health of {title} is older than its latest sync"));
    }
    let health = text(&status["health"]["status"]);
    let message = format!("{title} is {health} {}", text(&status["health"]["message"]));
    match health {
        "Healthy" => SyncState::Ready,
        "Degraded" => SyncState::Failed(message),
        _ => SyncState::Reconciling(message),
    }
}

/// Adds the Application's state, and returns its workloads.
pub fn read_application(application: &DynamicObject, delivery: &mut Delivery) -> Vec<WorkloadRef> {
    let (spec, status) = (&application.data["spec"], &application.data["status"]);
    let title = &delivery.title;
    delivery.state = sync_state(title, spec, status);
    delivery.checks_health = true;
    // A source with neither a chart nor a path supplies values files from anywhere in its repository.
    let git_sources = one_or_many(spec, "source", "sources").into_iter().filter(|source| source["chart"].is_null());
    delivery.source_paths = git_sources.map(|source| text(&source["path"]).to_owned()).collect();
    let automated = &spec["syncPolicy"]["automated"];
    if automated.is_null() || automated["enabled"] == false {
        delivery.switched_off = Some(format!("{title} has no automated sync"));
    } else if application.annotations().get(SKIP_ANNOTATION).is_some_and(|value| value == "true") {
        delivery.switched_off = Some(format!("{title} has the annotation {SKIP_ANNOTATION}"));
    }

    // `sync` names the revision that was compared, which has been applied only if nothing differs.
    let is_synced = status["sync"]["status"] == "Synced";
    let last_sync = status["history"].as_array().and_then(|history| history.last()).unwrap_or(&Value::Null);
    let (applied, applied_sources) = if is_synced { (&status["sync"], spec) } else { (last_sync, last_sync) };
    let attempted = revisions(if is_synced { &status["sync"] } else { &status["operationState"]["syncResult"] });
    let targets = target_revisions(applied_sources);
    for (index, revision) in revisions(applied).into_iter().enumerate() {
        let place = if index == 0 { CHART.to_owned() } else { format!("{CHART} {index}") };
        match CommitId::parse(revision) {
            // A Git source may follow a tag that is the version.
            Some(commit) => {
                delivery.applied.push(commit);
                delivery
                    .versions
                    .extend(targets.get(index).map(|target| (format!("source {index}"), (*target).to_owned())));
            }
            None => delivery.versions.push((place, revision.to_owned())),
        }
    }
    delivery.attempted = attempted.iter().copied().filter_map(CommitId::parse).collect();
    delivery.attempted_chart =
        attempted.into_iter().find(|revision| CommitId::parse(revision).is_none()).map(String::from);

    let resources =
        status["resources"].as_array().into_iter().flatten().filter(|resource| resource["requiresPruning"] != true);
    let workload = |resource: &Value| {
        let [group, kind, namespace, name] = ["group", "kind", "namespace", "name"].map(|key| text(&resource[key]));
        WorkloadRef::named(group, kind, namespace, name)
    };
    resources.filter_map(workload).collect()
}
