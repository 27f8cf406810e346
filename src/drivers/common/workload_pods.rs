//! What the workload drivers derive from a workload's pods. [`pods`] lists the pods and interprets each pod's status.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ObjectMeta};

use super::pod_creation;
use crate::{
    domain::{
        health::{Instance, InstanceState},
        upgrade::{attempt::Progress, progress::PodsByRevision},
    },
    k8s::resources::pods,
};

/// The label that holds the revision of a StatefulSet's or a DaemonSet's pod.
pub const REVISION_LABEL: &str = "controller-revision-hash";
/// The label that holds the template hash of a Deployment's pod or ReplicaSet.
pub const TEMPLATE_HASH_LABEL: &str = "pod-template-hash";

/// Whether `object`, such as a pod or a ReplicaSet, has an owner reference to `owner`.
pub fn is_owned_by(object: &impl ResourceExt, owner: &ObjectMeta) -> bool {
    object.owner_references().iter().any(|reference| Some(&reference.uid) == owner.uid.as_ref())
}

/// The instances of a workload that should have `desired` pods. Each missing pod carries the `creation_error`.
pub fn instances<'a>(
    existing: impl IntoIterator<Item = &'a Arc<Pod>>,
    desired: i32,
    creation_error: Option<&str>,
) -> Vec<Instance> {
    let mut instances = pods::instances(existing, desired);
    for instance in &mut instances {
        if let InstanceState::Missing(message) = &mut instance.state {
            *message = pod_creation::append_error(std::mem::take(message), creation_error);
        }
    }
    instances
}

/// Splits the pods into updated and old pods.
pub fn by_revision<'a>(
    all: impl IntoIterator<Item = &'a Arc<Pod>>,
    is_updated: impl Fn(&Pod) -> bool,
) -> PodsByRevision {
    let (updated, old): (Vec<_>, Vec<_>) = all.into_iter().partition(|pod| is_updated(pod));
    PodsByRevision { updated: pods::instances(updated, 0), old: old.len() }
}

/// Counts the updated pods that are ready, out of `total`.
pub fn progress<'a>(updated: impl IntoIterator<Item = &'a Arc<Pod>>, total: u32) -> Progress {
    let ready = updated.into_iter().filter(|pod| pods::is_ready(pod)).count();
    Progress { done: u32::try_from(ready).unwrap_or(total).min(total), total }
}
