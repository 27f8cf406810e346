//! Who else manages an object, and is likely to undo a change to it.

use kube::api::ObjectMeta;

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
    let manager = by_owner.or(by_gitops.map(|(who, advice)| (who.to_owned(), advice)));
    manager
        .map(|(who, advice)| format!("{who} manages {title}, and may put the version back; {advice}"))
        .into_iter()
        .collect()
}
