//! The status of Flux's HelmReleases and Kustomizations.

use std::sync::Arc;

use kube::{ResourceExt, api::DynamicObject};
use serde_json::Value;

use super::{CHART, Delivery, SyncState, VerifiedKind, if_readable, workloads::WorkloadRef};
use crate::{
    clients::git::CommitId,
    k8s::{
        error::ApiError,
        read::{Filter, Reader},
    },
};

pub const HELM_RELEASE: VerifiedKind =
    VerifiedKind { api_version: "helm.toolkit.fluxcd.io/v2", name: "HelmRelease", plural: "helmreleases" };
pub const KUSTOMIZATION: VerifiedKind =
    VerifiedKind { api_version: "kustomize.toolkit.fluxcd.io/v1", name: "Kustomization", plural: "kustomizations" };
pub const GIT_REPOSITORY: VerifiedKind =
    VerifiedKind { api_version: "source.toolkit.fluxcd.io/v1", name: "GitRepository", plural: "gitrepositories" };

/// With these reasons `Ready` is false only because something else is not ready yet.
const WAITING_REASONS: [&str; 4] = ["DependencyNotReady", "SourceNotReady", "ArtifactFailed", "Progressing"];
const RECONCILE_ANNOTATION: &str = "kustomize.toolkit.fluxcd.io/reconcile";

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn title(kind: VerifiedKind, object: &DynamicObject) -> String {
    format!("{} {}/{}", kind.name, object.namespace().unwrap_or_default(), object.name_any())
}

/// Flux holds the status's `observedGeneration` back while it works, so each condition's own generation counts.
fn sync_state(title: &str, object: &DynamicObject) -> SyncState {
    let status = &object.data["status"];
    let is_current = |holder: &Value| holder["observedGeneration"].as_i64() >= object.metadata.generation;
    let current = |kind: &str| {
        let condition = items(&status["conditions"]).find(|condition| condition["type"] == kind)?;
        is_current(if condition["observedGeneration"].is_null() { status } else { condition }).then_some(condition)
    };
    let describe = |condition: &Value| {
        let [reason, message] = ["reason", "message"].map(|key| condition[key].as_str().unwrap_or_default());
        format!("{title} is not ready ({reason}): {message}")
    };
    let is_waiting = |condition: &Value| WAITING_REASONS.iter().any(|reason| condition["reason"] == *reason);
    let failure =
        [("Stalled", "True"), ("Released", "False"), ("Ready", "False")].into_iter().find_map(|(kind, status)| {
            current(kind).filter(|condition| condition["status"] == status && !is_waiting(condition))
        });
    match (current("Ready"), failure) {
        (Some(ready), _) if ready["status"] == "True" && is_current(status) => SyncState::Ready,
        (_, Some(failure)) => SyncState::Failed(describe(failure)),
        (Some(ready), None) => SyncState::Reconciling(describe(ready)),
        (None, None) => SyncState::Stale(format!("{title}: its controller has not yet seen the latest change")),
    }
}

/// Adds the release's state, and its chart's version under the name `place`.
pub fn read_helm_release(release: &DynamicObject, place: &str, delivery: &mut Delivery) -> WorkloadRef {
    let (spec, status) = (&release.data["spec"], &release.data["status"]);
    let state = sync_state(&title(HELM_RELEASE, release), release);
    if state.severity() > delivery.state.severity() {
        delivery.state = state;
    }
    let was_deployed = |entry: &&Value| entry["status"] == "deployed" || entry["status"] == "superseded";
    let deployed = items(&status["history"]).find(was_deployed).and_then(|entry| entry["chartVersion"].as_str());
    delivery.versions.extend(deployed.map(|version| (place.to_owned(), version.to_owned())));
    if place == CHART {
        delivery.attempted_chart = status["lastAttemptedRevision"].as_str().map(String::from);
        delivery.checks_health = spec["upgrade"]["disableWait"] != true;
    }
    let namespace = release.namespace().unwrap_or_default();
    WorkloadRef::Labelled {
        labels: format!(
            "helm.toolkit.fluxcd.io/name={},helm.toolkit.fluxcd.io/namespace={namespace}",
            release.name_any()
        ),
        namespace: spec["targetNamespace"].as_str().map_or(namespace, String::from),
    }
}

/// The commit in a revision such as `main@sha1:HEX`.
fn commit_in(revision: &Value) -> Option<CommitId> {
    CommitId::parse(revision.as_str()?.rsplit([':', '/']).next()?)
}

/// Adds the Kustomization's state and that of the HelmReleases in it, and returns their workloads.
pub async fn read_kustomization(
    object: &DynamicObject,
    reader: &mut Reader,
    delivery: &mut Delivery,
) -> Result<Vec<WorkloadRef>, ApiError> {
    let (spec, status) = (&object.data["spec"], &object.data["status"]);
    delivery.state = match sync_state(&delivery.title, object) {
        SyncState::Reconciling(message) if status["observedGeneration"].as_i64() >= object.metadata.generation => {
            SyncState::Rechecking(message)
        }
        state => state,
    };
    delivery
        .applied
        .extend(commit_in(&status["lastAppliedRevision"]).or(commit_in(&status["lastAppliedOriginRevision"])));
    delivery.attempted.extend(commit_in(&status["lastAttemptedRevision"]));
    delivery.has_single_source = true;
    delivery.source_paths.push(spec["path"].as_str().unwrap_or_default().to_owned());
    delivery.checks_health = spec["wait"] == true || items(&spec["healthChecks"]).next().is_some();

    let mut refs = Vec::new();
    for id in items(&status["inventory"]["entries"]).filter_map(|entry| entry["id"].as_str()) {
        let [namespace, name, group, kind] = id.split('_').collect::<Vec<_>>()[..] else { continue };
        refs.extend(WorkloadRef::named(group, kind, namespace, name));
        if (group, kind) != (HELM_RELEASE.group(), HELM_RELEASE.name) {
            continue;
        }
        match get(HELM_RELEASE, namespace, name, reader).await? {
            // A suspended release keeps its version, and its status says nothing about its health now.
            Some(release) if release.data["spec"]["suspend"] == true => {
                let state = delivery.state.clone();
                read_helm_release(&release, &title(HELM_RELEASE, &release), delivery);
                delivery.state = state;
            }
            Some(release) => refs.push(read_helm_release(&release, &title(HELM_RELEASE, &release), delivery)),
            None => delivery.unread_workloads = Some(format!("HelmRelease {namespace}/{name} cannot be read")),
        }
    }
    Ok(refs)
}

async fn get(
    kind: VerifiedKind,
    namespace: &str,
    name: &str,
    reader: &mut Reader,
) -> Result<Option<Arc<DynamicObject>>, ApiError> {
    let Some(resource) = reader.kind(kind.api_version, kind.name).await? else { return Ok(None) };
    let found = if_readable(reader.list_any(&resource, namespace, Filter::Name(name.to_owned())).await)?;
    Ok(found.and_then(|mut found| found.pop()))
}

/// Names whatever is suspended on the way from the repository to `object`: the object, its Kustomization, or the source.
pub async fn find_suspended(
    mut kind: VerifiedKind,
    mut object: Arc<DynamicObject>,
    reader: &mut Reader,
) -> Result<Option<String>, ApiError> {
    if kind != KUSTOMIZATION
        && object.annotations().get(RECONCILE_ANNOTATION).is_some_and(|value| value.eq_ignore_ascii_case("disabled"))
    {
        return Ok(Some(format!("{} has the annotation {RECONCILE_ANNOTATION}: disabled", title(kind, &object))));
    }
    // The longest way is from a workload, through its HelmRelease and its Kustomization, to the source.
    for _ in 0..4 {
        if object.data["spec"]["suspend"] == true {
            return Ok(Some(format!("{} is suspended", title(kind, &object))));
        }
        let Some((next_kind, namespace, name)) = supplier_of(kind, &object) else { break };
        let Some(next) = get(next_kind, &namespace, &name, reader).await? else { break };
        (kind, object) = (next_kind, next);
    }
    Ok(None)
}

/// The kind, the namespace and the name of the object that Flux takes this object's content from.
fn supplier_of(kind: VerifiedKind, object: &DynamicObject) -> Option<(VerifiedKind, String, String)> {
    if kind == KUSTOMIZATION {
        let source = Some(&object.data["spec"]["sourceRef"]).filter(|source| source["kind"] == GIT_REPOSITORY.name)?;
        let namespace = source["namespace"].as_str().map(String::from).or(object.namespace())?;
        return Some((GIT_REPOSITORY, namespace, source["name"].as_str()?.to_owned()));
    }
    let owner = |owner: VerifiedKind| {
        let label = |key: &str| object.labels().get(&format!("{}/{key}", owner.group())).cloned();
        Some((owner, label("namespace")?, label("name")?))
    };
    if kind == GIT_REPOSITORY { None } else { owner(HELM_RELEASE).or(owner(KUSTOMIZATION)) }
}
