//! The templates that a workload's pods were created from.
//!
//! Admission may rewrite the images in a pod, but leaves the pod's revision alone. So the template of that revision
//! shows the pod's version more reliably than the pod does.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::{
    apps::v1::ReplicaSet,
    core::v1::{Pod, PodSpec},
};
use kube::{Api, ResourceExt, api::ListParams, core::Selector};

use super::kinds::{Rolling, RollingState};
use crate::{
    drivers::common::workload_pods::{self, REVISION_LABEL, TEMPLATE_HASH_LABEL},
    k8s::{
        error::{ApiError, ErrorKind},
        read::{Filter, Reader},
    },
};

/// The pod templates of one workload's revisions.
#[derive(Clone, Default)]
pub struct Revisions {
    /// By revision hash. `None` for a template that could not be read.
    templates: BTreeMap<String, Option<Arc<PodSpec>>>,
}

/// The revisions that a reader has read, by the UID of their workload.
#[derive(Clone, Default)]
struct RevisionCache(BTreeMap<Option<String>, Revisions>);

fn revision_hash(labels: &BTreeMap<String, String>) -> Option<&String> {
    labels.get(TEMPLATE_HASH_LABEL).or(labels.get(REVISION_LABEL))
}

/// The list is not watched, because a watch would only cost a request.
async fn list_replica_sets(
    namespace: &str,
    selector: &Selector,
    reader: &mut Reader,
) -> Result<Vec<Arc<ReplicaSet>>, ApiError> {
    if let Some(shared) = reader.list_shared(namespace, &Filter::Labels(selector.to_string())).await? {
        return Ok(shared);
    }
    let api = Api::<ReplicaSet>::namespaced(reader.client().kube(), namespace);
    let list =
        reader.client().call("list", "replicasets", api.list(&ListParams::default().labels_from(selector))).await?;
    Ok(list.items.into_iter().map(Arc::new).collect())
}

impl Revisions {
    pub async fn read<K: Rolling>(
        workload: &K,
        state: &RollingState,
        pods: &[Arc<Pod>],
        reader: &mut Reader,
    ) -> Result<Self, ApiError> {
        if !K::HAS_REPLICA_SETS {
            return Ok(Self::of_daemon_set(workload, state, pods));
        }
        let hashes = || pods.iter().filter_map(|pod| revision_hash(pod.labels()));
        // A ReplicaSet's template never changes, so only a new hash needs a request.
        let mut cache = reader.cached_external::<RevisionCache>().unwrap_or_default();
        if let Some(cached) = cache.0.remove(&workload.uid())
            && hashes().all(|hash| cached.templates.contains_key(hash))
        {
            return Ok(cached);
        }
        let mut templates: BTreeMap<_, _> = hashes().map(|hash| (hash.clone(), None)).collect();
        let selector = Selector::try_from(state.selector.clone()).unwrap_or_default();
        let replica_sets = match list_replica_sets(&workload.namespace().unwrap_or_default(), &selector, reader).await {
            Ok(list) => list,
            Err(error) if matches!(error.kind, ErrorKind::Forbidden | ErrorKind::NotFound) => Vec::new(),
            Err(error) => return Err(error),
        };
        for replica_set in replica_sets {
            if workload_pods::is_owned_by(replica_set.as_ref(), workload.meta())
                && let Some(template) = revision_hash(replica_set.labels()).and_then(|hash| templates.get_mut(hash))
            {
                *template =
                    replica_set.spec.as_ref().and_then(|spec| spec.template.as_ref()?.spec.clone()).map(Arc::new);
            }
        }
        let revisions = Self { templates };
        cache.0.insert(workload.uid(), revisions.clone());
        reader.cache_external(cache);
        Ok(revisions)
    }

    /// Only a DaemonSet's current template is known. Its pods are labelled with the template's current generation.
    fn of_daemon_set(workload: &impl Rolling, state: &RollingState, pods: &[Arc<Pod>]) -> Self {
        let generation = workload.annotations().get("deprecated.daemonset.template.generation");
        let current_pod =
            pods.iter().find(|pod| generation.is_some() && pod.labels().get("pod-template-generation") == generation);
        let mut templates = BTreeMap::new();
        if let Some(hash) = current_pod.and_then(|pod| revision_hash(pod.labels())) {
            templates.insert(hash.clone(), state.template.spec.clone().map(Arc::new));
        }
        Self { templates }
    }

    /// The spec in the pod's template if that is known, or else the pod's own spec.
    pub fn spec_of<'a>(&'a self, pod: &'a Pod) -> Option<&'a PodSpec> {
        let template = revision_hash(pod.labels()).and_then(|hash| self.templates.get(hash)?.as_deref());
        template.or(pod.spec.as_ref())
    }
}
