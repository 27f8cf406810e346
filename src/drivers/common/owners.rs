//! Who else manages an object, and is likely to undo a change to it.

use kube::api::ObjectMeta;
use serde_json::{Value, json};

use crate::k8s::MANAGER;

/// The body of a patch that makes fleetup the manager of no field, and what it does.
///
/// Helm 4 and `kubectl apply --server-side` refuse to change a field that another manager has set.
pub fn release_fields_patch(metadata: &ObjectMeta) -> Option<(Value, String)> {
    let entries = metadata.managed_fields.iter().flatten();
    let (ours, others): (Vec<_>, Vec<_>) = entries.partition(|entry| entry.manager.as_deref() == Some(MANAGER));
    let applier =
        others.iter().find(|entry| entry.operation.as_deref() == Some("Apply") && entry.subresource.is_none())?;
    let description = format!("leave the fields that fleetup has set to {}", applier.manager.as_deref()?);
    (!ours.is_empty()).then(|| (json!({"metadata": {"managedFields": others}}), description))
}

pub fn warnings(metadata: &ObjectMeta, title: &str) -> Vec<String> {
    let has =
        |key: &str| [&metadata.labels, &metadata.annotations].into_iter().flatten().any(|map| map.contains_key(key));
    let by_argo =
        metadata.managed_fields.iter().flatten().any(|entry| entry.manager.as_deref() == Some("argocd-controller"));
    let owner = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    let by_owner = owner.map(|owner| {
        let advice = match owner.kind.as_str() {
            "BookkeeperCluster" => "use the driver `bookkeeper`",
            _ if owner.api_version.contains(".kubeblocks.io/") => "use the driver `kubeblocks`",
            _ => "use the driver `resource` on that",
        };
        (format!("its owner, {} {},", owner.kind, owner.name), advice)
    });
    let by_gitops = if by_argo || has("argocd.argoproj.io/tracking-id") || has("argocd.argoproj.io/instance") {
        Some(("Argo CD", "use the driver `resource` on its Application"))
    } else if has("helm.toolkit.fluxcd.io/name") {
        Some(("Flux", "use the driver `resource` on its HelmRelease"))
    } else {
        has("kustomize.toolkit.fluxcd.io/name")
            .then_some(("Flux", "take the version out of Git, or use the driver `resource` on its source"))
    };
    let release = metadata.annotations.as_ref().and_then(|annotations| annotations.get("meta.helm.sh/release-name"));
    let by_helm = release.map(|name| (format!("Helm, as release {name},"), "set the version in its values too"));
    let manager = by_owner.or(by_gitops.map(|(who, advice)| (who.to_owned(), advice))).or(by_helm);
    manager
        .map(|(who, advice)| format!("{who} manages {title}, and may put the version back; {advice}"))
        .into_iter()
        .collect()
}
