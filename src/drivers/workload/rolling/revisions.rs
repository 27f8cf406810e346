//! The templates that pods were made from. Admission rewrites the images in pods, and leaves their revision alone.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::{
    apps::v1::ReplicaSet,
    core::v1::{Pod, PodSpec},
};
use kube::{Api, ResourceExt, api::ListParams, core::Selector};

use super::kinds::{Rolling, RollingState};
use crate::k8s::{
    error::{ApiError, ErrorKind},
    read::Reader,
};

/// By the hash of their template. `None` where that could not be read.
#[derive(Clone, Default)]
pub struct Revisions {
    owner: Option<String>,
    templates: BTreeMap<String, Option<Arc<PodSpec>>>,
}

fn hash(labels: &BTreeMap<String, String>) -> Option<&String> {
    labels.get("pod-template-hash").or(labels.get("controller-revision-hash"))
}

impl Revisions {
    pub async fn read<K: Rolling>(
        workload: &K,
        shape: &RollingState,
        pods: &[Arc<Pod>],
        reader: &mut Reader,
    ) -> Result<Self, ApiError> {
        if !K::HAS_REPLICA_SETS {
            return Ok(Self::of_daemon_set(workload, shape, pods));
        }
        let hashes = || pods.iter().filter_map(|pod| hash(pod.labels()));
        // A ReplicaSet's template never changes, so only a new hash is worth a request.
        let known = reader.cached_external::<Self>().filter(|known| known.owner == workload.uid());
        if let Some(known) = known.filter(|known| hashes().all(|hash| known.templates.contains_key(hash))) {
            return Ok(known);
        }
        let mut templates: BTreeMap<_, _> = hashes().map(|hash| (hash.clone(), None)).collect();
        let api = Api::<ReplicaSet>::namespaced(reader.client().kube(), &workload.namespace().unwrap_or_default());
        let query = ListParams::default().labels_from(&Selector::try_from(shape.selector.clone()).unwrap_or_default());
        let sets = match reader.client().call("list", "replicasets", api.list(&query)).await {
            Ok(sets) => sets.items,
            Err(error) if matches!(error.kind, ErrorKind::Forbidden | ErrorKind::NotFound) => Vec::new(),
            Err(error) => return Err(error),
        };
        for set in sets {
            let is_own = set.owner_references().iter().any(|owner| Some(&owner.uid) == workload.meta().uid.as_ref());
            if let Some(slot) = hash(set.labels()).and_then(|hash| templates.get_mut(hash)).filter(|_| is_own) {
                *slot = set.spec.and_then(|spec| spec.template?.spec).map(Arc::new);
            }
        }
        let revisions = Self { owner: workload.uid(), templates };
        reader.cache_external(revisions.clone());
        Ok(revisions)
    }

    /// Only the present template is known: a pod has the number that the DaemonSet had when it was made.
    fn of_daemon_set(workload: &impl Rolling, shape: &RollingState, pods: &[Arc<Pod>]) -> Self {
        let generation = workload.annotations().get("deprecated.daemonset.template.generation");
        let current =
            pods.iter().find(|pod| generation.is_some() && pod.labels().get("pod-template-generation") == generation);
        let template = current
            .and_then(|pod| hash(pod.labels()))
            .map(|hash| (hash.clone(), shape.template.spec.clone().map(Arc::new)));
        Self { owner: workload.uid(), templates: template.into_iter().collect() }
    }

    /// The template's spec where that is known, or else the pod's own.
    pub fn spec_of<'a>(&'a self, pod: &'a Pod) -> Option<&'a PodSpec> {
        let template = hash(pod.labels()).and_then(|hash| self.templates.get(hash)?.as_deref());
        template.or(pod.spec.as_ref())
    }
}
