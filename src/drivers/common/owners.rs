//! The other managers of an object: who last set a field, and who is likely to revert fleetup's change.

use kube::api::ObjectMeta;
use serde_json::{Value, json};

use crate::k8s::MANAGER;

/// The field manager that last set the field at `path`. The path is in the notation of `managedFields`.
pub fn field_manager(metadata: &ObjectMeta, path: &[&str]) -> Option<String> {
    let owners = metadata.managed_fields.iter().flatten().filter(|entry| {
        entry.fields_v1.as_ref().and_then(|fields| path.iter().try_fold(&fields.0, |node, key| node.get(key))).is_some()
    });
    owners.max_by_key(|entry| entry.time.as_ref().map(|time| time.0))?.manager.clone()
}

/// The body and the description of a patch that removes fleetup from `managedFields`. `None` if fleetup manages no
/// field, or nobody uses server-side apply on the object.
///
/// Helm 4 and `kubectl apply --server-side` refuse to change a field that another manager has set.
pub fn release_fields_patch(metadata: &ObjectMeta) -> Option<(Value, String)> {
    let entries = metadata.managed_fields.iter().flatten();
    let (own, others): (Vec<_>, Vec<_>) = entries.partition(|entry| entry.manager.as_deref() == Some(MANAGER));
    if own.is_empty() {
        return None;
    }
    let applier =
        others.iter().find(|entry| entry.operation.as_deref() == Some("Apply") && entry.subresource.is_none())?;
    let description = format!("hand the fields that fleetup has set back to {}", applier.manager.as_deref()?);
    Some((json!({"metadata": {"managedFields": others}}), description))
}

/// A warning if an operator, a GitOps tool or Helm manages the object, and so may revert the upgrade.
pub fn warnings(metadata: &ObjectMeta, title: &str) -> Vec<String> {
    match other_manager(metadata) {
        Some((manager, advice)) => vec![format!("{manager} manages {title}, and may put the version back; {advice}")],
        None => Vec::new(),
    }
}

/// The name of the tool that manages the object, and advice for the user.
fn other_manager(metadata: &ObjectMeta) -> Option<(String, String)> {
    if let Some(owner) = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true)) {
        let advice = match owner.kind.as_str() {
            "BookkeeperCluster" => "use the driver `bookkeeper`",
            _ if owner.api_version.contains(".kubeblocks.io/") => "use the driver `kubeblocks`",
            _ => "use the driver `resource` on the owner",
        };
        return Some((format!("its owner, {} {},", owner.kind, owner.name), advice.to_owned()));
    }
    let key = |key: &str| [&metadata.labels, &metadata.annotations].into_iter().flatten().find_map(|map| map.get(key));
    let has_argo_fields =
        metadata.managed_fields.iter().flatten().any(|entry| entry.manager.as_deref() == Some("argocd-controller"));
    let application = key("argocd.argoproj.io/tracking-id").or(key("argocd.argoproj.io/instance"));
    if has_argo_fields || application.is_some() {
        // A tracking ID is `NAME:…`, or `NAMESPACE_NAME:…` for an Application outside Argo CD's own namespace.
        let id = application.and_then(|id| id.split(':').next()).unwrap_or("APPLICATION");
        let (namespace, name) = id.split_once('_').unwrap_or(("argocd", id));
        return Some(("Argo CD".to_owned(), git_advice("FIELD", "argoCd", namespace, name)));
    }
    for (group, field, kind) in
        [("helm", "spec.chart.spec.version", "helmRelease"), ("kustomize", "FIELD", "kustomization")]
    {
        if let Some(name) = key(&format!("{group}.toolkit.fluxcd.io/name")) {
            let namespace = key(&format!("{group}.toolkit.fluxcd.io/namespace")).map_or("NAMESPACE", String::as_str);
            return Some(("Flux".to_owned(), git_advice(field, kind, namespace, name)));
        }
    }
    let release = metadata.annotations.as_ref()?.get("meta.helm.sh/release-name")?;
    Some((format!("Helm, as release {release},"), "set the version in the release's values too".to_owned()))
}

fn git_advice(field: &str, kind: &str, namespace: &str, name: &str) -> String {
    let verify = format!("verify: {{{kind}: {{namespace: {namespace}, name: {name}}}}}");
    format!(
        "change the version in Git instead, with `driver: {{git: {{repo: URL, file: PATH, field: {field}, {verify}}}}}`"
    )
}
