//! The StatefulSet controller: ordered creation, `RollingUpdate` with a partition, and `OnDelete`.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use futures::FutureExt;
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{Pod, PodTemplateSpec},
};
use kube::{Api, Client, Resource, ResourceExt, api::PostParams};
use serde_json::json;

use super::{PendingRequest, delete, is_owned_by, update_status};
use crate::{domain::types::names::short_hash, k8s::resources::pods};

const REVISION_LABEL: &str = "controller-revision-hash";

/// The stand-in controller of StatefulSets.
#[derive(Default)]
pub struct StatefulSetController {
    /// The pod template of each revision. A pod below the partition is recreated from an earlier revision.
    templates: HashMap<String, PodTemplateSpec>,
}

impl StatefulSetController {
    pub fn reconcile(&mut self, client: &Client, set: &StatefulSet, all_pods: &[Arc<Pod>]) -> Vec<PendingRequest> {
        let Some(spec) = &set.spec else { return Vec::new() };
        let ordinal = |pod: &Pod| pod.name_any().rsplit_once('-')?.1.parse::<i32>().ok();
        let owned = all_pods.iter().filter(|pod| is_owned_by(pod, set));
        let owned: BTreeMap<_, _> = owned.filter_map(|pod| Some((ordinal(pod)?, pod.as_ref()))).collect();
        let known = self.templates.iter().find(|(_, template)| **template == spec.template);
        let update = known
            .map(|(revision, _)| revision.clone())
            .filter(|revision| revision.starts_with(&set.name_any()))
            .unwrap_or_else(|| {
                let revision = format!("{}-{}", set.name_any(), short_hash(&json!(spec.template).to_string()));
                self.templates.insert(revision.clone(), spec.template.clone());
                revision
            });
        let is_updated = |pod: &Pod| pod.labels().get(REVISION_LABEL) == Some(&update);

        let strategy = spec.update_strategy.clone().unwrap_or_default();
        let is_rolling = strategy.type_.as_deref() != Some("OnDelete");
        let partition = strategy.rolling_update.and_then(|rolling| rolling.partition).unwrap_or(0);
        let replicas = spec.replicas.unwrap_or(1);
        let first_down = (0..replicas).find(|ordinal| !owned.get(ordinal).is_some_and(|pod| pods::is_ready(pod)));
        // As before Kubernetes 1.37, the current revision does not advance under OnDelete.
        let is_complete = is_rolling && first_down.is_none() && owned.values().all(|pod| is_updated(pod));
        let current = set.status.as_ref().and_then(|status| status.current_revision.as_ref());
        let current = if is_complete { &update } else { current.unwrap_or(&update) };

        let step = match first_down {
            Some(ordinal) if owned.contains_key(&ordinal) => None,
            Some(ordinal) => self.create(client, set, ordinal, if ordinal < partition { current } else { &update }),
            None => {
                let must_delete =
                    |ordinal, pod| ordinal >= replicas || (is_rolling && ordinal >= partition && !is_updated(pod));
                let next = owned.iter().rev().find(|(ordinal, pod)| must_delete(**ordinal, pod));
                next.filter(|(_, pod)| !pods::is_terminating(pod)).map(|(_, pod)| delete(client, pod, None))
            }
        };
        let ready = owned.values().filter(|pod| pods::is_ready(pod)).count();
        let status = json!({
            "observedGeneration": set.metadata.generation,
            "replicas": owned.len(),
            "readyReplicas": ready,
            "availableReplicas": ready,
            "updatedReplicas": owned.values().filter(|pod| is_updated(pod)).count(),
            "currentRevision": current,
            "updateRevision": update,
        });
        step.into_iter().chain(update_status(client, set, &json!(set.status), status)).collect()
    }

    fn create(&self, client: &Client, set: &StatefulSet, ordinal: i32, revision: &str) -> Option<PendingRequest> {
        let PodTemplateSpec { metadata, spec } = self.templates.get(revision)?.clone();
        let mut pod = Pod { metadata: metadata.unwrap_or_default(), spec, status: None };
        pod.metadata.name = Some(format!("{}-{ordinal}", set.name_any()));
        pod.owner_references_mut().extend(set.controller_owner_ref(&()));
        pod.labels_mut().insert(REVISION_LABEL.into(), revision.into());
        let api = Api::namespaced(client.clone(), &set.namespace()?);
        Some(async move { api.create(&PostParams::default(), &pod).await.map(drop) }.boxed())
    }
}
