//! Finds the workloads that an object of Flux or Argo CD has applied.

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use kube::ResourceExt;

use super::VerifiedKind;
use crate::{
    domain::types::names::is_object_name,
    drivers::common::{
        image,
        managed_workloads::{Workload, Workloads},
    },
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, Object, Reader},
    },
};

pub const DEPLOYMENT: VerifiedKind = VerifiedKind { api_version: "apps/v1", name: "Deployment", plural: "deployments" };
pub const STATEFUL_SET: VerifiedKind =
    VerifiedKind { api_version: "apps/v1", name: "StatefulSet", plural: "statefulsets" };
pub const DAEMON_SET: VerifiedKind = VerifiedKind { api_version: "apps/v1", name: "DaemonSet", plural: "daemonsets" };
const KINDS: [VerifiedKind; 3] = [DEPLOYMENT, STATEFUL_SET, DAEMON_SET];

/// Each workload takes two or three watches during an attempt.
const MAX_WORKLOADS: usize = 100;

/// One workload, or the workloads with some labels.
pub enum WorkloadRef {
    Named { kind: &'static str, namespace: String, name: String },
    Labelled { namespace: String, labels: String },
}

impl WorkloadRef {
    /// `None` for any other kind. The names come from a status, and go into a URL.
    pub fn named(group: &str, kind: &str, namespace: &str, name: &str) -> Option<Self> {
        let kind = KINDS.iter().find(|known| (known.group(), known.name) == (group, kind))?.name;
        (is_object_name(namespace) && is_object_name(name)).then(|| Self::Named {
            kind,
            namespace: namespace.into(),
            name: name.into(),
        })
    }
}

/// The permissions to judge the pods behind an object of this kind. Only a workload's own namespace is known in advance.
pub fn permissions(kind: VerifiedKind, namespace: &str) -> Vec<Permission> {
    let read = |group, plural, namespace| Permission::for_verbs(&["list", "watch"], group, plural, namespace);
    if !KINDS.contains(&kind) {
        let plurals = KINDS.iter().map(|kind| kind.plural).chain(["replicasets"]);
        return Permission::optional(plurals.flat_map(|plural| read("apps", plural, "")).chain(read("", "pods", "")));
    }
    let mut permissions = read("", "pods", namespace);
    if kind == DEPLOYMENT {
        permissions.extend(read("apps", "replicasets", namespace));
    }
    if kind == STATEFUL_SET {
        permissions.extend(Permission::optional(Permission::for_verbs(&["delete"], "", "pods", namespace)));
    }
    permissions
}

async fn names<K: Object>(namespace: &str, labels: &str, reader: &mut Reader) -> Result<Vec<String>, ApiError> {
    let found = reader.list::<K>(namespace, Filter::Labels(labels.to_owned())).await?;
    Ok(found.iter().map(|object| object.name_any()).collect())
}

pub async fn read(refs: &[WorkloadRef], is_during_attempt: bool, reader: &mut Reader) -> Result<Workloads, ApiError> {
    let mut named = Vec::new();
    for reference in refs {
        match reference {
            WorkloadRef::Named { kind, namespace, name } => named.push((*kind, namespace, name.clone())),
            WorkloadRef::Labelled { namespace, labels } => {
                let found = [
                    names::<Deployment>(namespace, labels, reader).await?,
                    names::<StatefulSet>(namespace, labels, reader).await?,
                    names::<DaemonSet>(namespace, labels, reader).await?,
                ];
                for (kind, names) in KINDS.iter().zip(found) {
                    named.extend(names.into_iter().map(|name| (kind.name, namespace, name)));
                }
            }
        }
    }
    if named.len() > MAX_WORKLOADS {
        let cause = format!("there are over {MAX_WORKLOADS}; name a HelmRelease or a workload in `verify`");
        return Err(ApiError::refused("follow the workloads", cause));
    }
    let mut all = Vec::new();
    for (kind, namespace, name) in named {
        all.push(Workload::read(kind, namespace, &name, is_during_attempt, reader).await?);
    }
    Ok(Workloads::new(all, 0))
}

/// The tag of each container in the workloads' templates, or only of `container`, with a name for its place.
pub fn image_tags(workloads: &Workloads, container: Option<&str>) -> Vec<(String, String)> {
    let mut tags = Vec::new();
    for workload in &workloads.all {
        let containers =
            workload.template.iter().flat_map(|pod| pod.containers.iter().chain(pod.init_containers.iter().flatten()));
        for found in containers.filter(|found| container.is_none_or(|name| found.name == name)) {
            let tag = found.image.as_deref().and_then(image::tag);
            tags.extend(tag.map(|tag| (format!("{} {}", workload.title, found.name), tag.to_owned())));
        }
    }
    tags
}
