//! Reads workloads that Helm, Flux or Argo CD updates, and tells whether they have rolled out and are healthy.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    core::v1::{Pod, PodSpec},
};
use kube::{ResourceExt, core::Selector};

use crate::{
    domain::{
        health::{Instance, InstanceState},
        types::{
            names::short_hash,
            wait::{Reason, Wait},
        },
        upgrade::{attempt::Progress, progress::PodsByRevision},
    },
    drivers::{
        common::{
            pod_creation,
            workload_pods::{self, REVISION_LABEL, TEMPLATE_HASH_LABEL},
        },
        workload::rolling::kinds::{Rolling, RollingState},
    },
    k8s::{
        error::ApiError,
        read::{Filter, Reader},
        resources::pods,
        write::Write,
    },
};

const DEPLOYMENT_REVISION_ANNOTATION: &str = "deployment.kubernetes.io/revision";
/// Up to this age, a pod that is not ready may simply be starting.
const MAX_STARTING_POD_AGE: SignedDuration = SignedDuration::from_mins(5);

/// One Deployment, StatefulSet or DaemonSet, with its pods.
#[derive(Default)]
pub struct Workload {
    /// Such as `Deployment shop/cart`.
    pub title: String,
    pub is_missing: bool,
    /// Whether the status is older than the spec.
    pub is_stale: bool,
    pub is_stateful_set: bool,
    pub desired: i32,
    available: i32,
    /// Whether the status counts pods of an earlier template.
    counts_old_pods: bool,
    pub updated_pods: Vec<Arc<Pod>>,
    pub old_pods: Vec<Arc<Pod>>,
    /// Why the controller does not replace every old pod. In a message, the text follows the title.
    pub halt_reason: Option<&'static str>,
    pod_creation_error: Option<String>,
    pub template: Option<PodSpec>,
}

impl Workload {
    pub async fn read(
        kind: &str,
        namespace: &str,
        name: &str,
        is_during_attempt: bool,
        reader: &mut Reader,
    ) -> Result<Self, ApiError> {
        let found = match kind {
            "Deployment" => Self::read_deployment(namespace, name, reader).await?,
            "DaemonSet" => Self::read_daemon_set(namespace, name, is_during_attempt, reader).await?,
            _ => Self::read_stateful_set(namespace, name, is_during_attempt, reader).await?,
        };
        let workload = found.unwrap_or(Self { is_missing: true, ..Self::default() });
        Ok(Self { title: format!("{kind} {namespace}/{name}"), ..workload })
    }

    /// Every pod counts as updated if the status says so, and otherwise as old.
    async fn read_rolling<K: Rolling>(object: &K, reader: &mut Reader) -> Result<(Self, RollingState), ApiError> {
        let state = object.rolling_state();
        let mut own_pods = pods::selected(reader, &object.namespace().unwrap_or_default(), &state.selector).await?;
        own_pods.retain(|pod| object.owns(pod) && !pods::is_terminating(pod) && !pods::has_ended(pod));
        let is_stale = state.observed_generation.is_none() || state.observed_generation < object.meta().generation;
        let counts_old_pods = state.updated < state.existing;
        let are_all_updated =
            !is_stale && !counts_old_pods && usize::try_from(state.updated).is_ok_and(|count| count >= own_pods.len());
        let (updated_pods, old_pods) = if are_all_updated { (own_pods, Vec::new()) } else { (Vec::new(), own_pods) };
        let workload = Self {
            is_stale,
            desired: state.desired,
            available: state.available,
            counts_old_pods,
            updated_pods,
            old_pods,
            halt_reason: state.halt_reason,
            pod_creation_error: state.pod_creation_error.clone(),
            template: state.template.spec.clone(),
            ..Self::default()
        };
        Ok((workload, state))
    }

    fn mark_updated(&mut self, label: &str, value: Option<&String>) {
        if !self.is_stale && value.is_some() {
            self.updated_pods.extend(self.old_pods.extract_if(.., |pod| pod.labels().get(label) == value));
        }
    }

    async fn read_deployment(namespace: &str, name: &str, reader: &mut Reader) -> Result<Option<Self>, ApiError> {
        let Some(deployment) = reader.get::<Deployment>(namespace, name).await? else { return Ok(None) };
        let (mut workload, state) = Self::read_rolling(deployment.as_ref(), reader).await?;
        if !workload.old_pods.is_empty() {
            let filter = Filter::Labels(Selector::try_from(state.selector).unwrap_or_default().to_string());
            let replica_sets = reader.list::<ReplicaSet>(namespace, filter).await?;
            let revision = deployment.annotations().get(DEPLOYMENT_REVISION_ANNOTATION);
            let newest = replica_sets.iter().find(|set| {
                workload_pods::is_owned_by(set.as_ref(), &deployment.metadata)
                    && set.annotations().get(DEPLOYMENT_REVISION_ANNOTATION) == revision
            });
            workload.mark_updated(TEMPLATE_HASH_LABEL, newest.and_then(|set| set.labels().get(TEMPLATE_HASH_LABEL)));
        }
        Ok(Some(workload))
    }

    async fn read_daemon_set(
        namespace: &str,
        name: &str,
        is_during_attempt: bool,
        reader: &mut Reader,
    ) -> Result<Option<Self>, ApiError> {
        let Some(set) = reader.get::<DaemonSet>(namespace, name).await? else { return Ok(None) };
        let (mut workload, _) = Self::read_rolling(set.as_ref(), reader).await?;
        workload
            .mark_updated("pod-template-generation", set.annotations().get("deprecated.daemonset.template.generation"));
        workload.read_pod_creation_error(set.as_ref(), is_during_attempt, reader).await;
        Ok(Some(workload))
    }

    async fn read_stateful_set(
        namespace: &str,
        name: &str,
        is_during_attempt: bool,
        reader: &mut Reader,
    ) -> Result<Option<Self>, ApiError> {
        let Some(set) = reader.get::<StatefulSet>(namespace, name).await? else { return Ok(None) };
        let spec = set.spec.clone().unwrap_or_default();
        let status = set.status.clone().unwrap_or_default();
        let mut own_pods = pods::selected(reader, namespace, &spec.selector).await?;
        own_pods.retain(|pod| workload_pods::is_owned_by(pod.as_ref(), &set.metadata));
        let strategy = spec.update_strategy.unwrap_or_default();
        let halt_reason = if strategy.type_.as_deref() == Some("OnDelete") {
            Some("has the update strategy OnDelete, so its controller replaces no pod; delete its old pods")
        } else if strategy.rolling_update.and_then(|rolling| rolling.partition).is_some_and(|partition| partition > 0) {
            Some("has a partition, so its controller leaves some pods as they are; set the partition to 0")
        } else {
            None
        };
        let mut workload = Self {
            is_stale: status.observed_generation.is_none() || status.observed_generation < set.metadata.generation,
            is_stateful_set: true,
            desired: spec.replicas.unwrap_or(1),
            available: status.available_replicas.unwrap_or(0),
            old_pods: own_pods,
            halt_reason,
            template: spec.template.spec,
            ..Self::default()
        };
        workload.mark_updated(REVISION_LABEL, status.update_revision.as_ref());
        workload.read_pod_creation_error(set.as_ref(), is_during_attempt, reader).await;
        Ok(Some(workload))
    }

    async fn read_pod_creation_error(&mut self, object: &impl ResourceExt, is_during_attempt: bool, reader: &Reader) {
        let own_pods: Vec<_> = self.pods().cloned().collect();
        if usize::try_from(self.desired).is_ok_and(|desired| own_pods.len() < desired) {
            let error = pod_creation::read_error(object, &own_pods, is_during_attempt, reader.client());
            self.pod_creation_error = error.await;
        }
    }

    fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.updated_pods.iter().chain(&self.old_pods)
    }

    pub fn is_rolled_out(&self) -> bool {
        !self.is_missing && !self.is_stale && !self.counts_old_pods && self.old_pods.is_empty()
    }

    /// The instances, where a pod is ready only once the controller counts it as available (after `minReadySeconds`).
    fn instances(&self) -> Vec<Instance> {
        if self.is_missing {
            return vec![Instance::named(&self.title, InstanceState::Missing(format!("there is no {}", self.title)))];
        }
        let mut oldest_first: Vec<_> = self.pods().collect();
        oldest_first.sort_by_key(|pod| pods::ready_since(pod));
        let mut instances = workload_pods::instances(oldest_first, self.desired, self.pod_creation_error.as_deref());
        let available = usize::try_from(self.available).unwrap_or(0);
        for instance in instances.iter_mut().filter(|instance| instance.is_ready()).skip(available) {
            instance.state = InstanceState::Starting(format!("{} is not available yet", instance.name));
        }
        for instance in &mut instances {
            if let InstanceState::Missing(message) = &mut instance.state {
                // Every workload gives its missing pods the same IDs.
                instance.id = format!("{} {}", self.title, instance.id);
                *message = format!("{}: {message}", self.title);
            }
        }
        instances
    }

    /// Why the workload is not fully rolled out and ready.
    pub fn not_ready_reason(&self) -> Option<String> {
        let title = &self.title;
        if self.is_stale {
            return Some(format!("{title}: its controller has not yet seen the latest change"));
        }
        let instances = self.instances();
        if let Some(instance) = instances.iter().find(|instance| !instance.is_ready()) {
            let reason = instance.unready_reason().unwrap_or_default();
            let has_title = matches!(instance.state, InstanceState::Missing(_));
            return Some(if has_title { reason.to_owned() } else { format!("{title}: {reason}") });
        }
        if self.is_rolled_out() {
            return None;
        }
        Some(match self.halt_reason {
            Some(halt_reason) => format!("{title} {halt_reason}"),
            None => {
                let message = format!("{title}: {} of {} pods are updated", self.updated_pods.len(), self.desired);
                pod_creation::append_error(message, self.pod_creation_error.as_deref())
            }
        })
    }

    /// Whether the only unready pods are a minority of young pods that are starting, as after scaling up.
    fn is_only_scaling_up(&self) -> bool {
        let is_young = |pod: &Pod| {
            pod.creation_timestamp().is_some_and(|at| Timestamp::now().duration_since(at.0) < MAX_STARTING_POD_AGE)
        };
        let is_starting = |instance: &Instance| {
            matches!(instance.state, InstanceState::Starting(_))
                && instance.restarts == 0
                && self.pods().any(|pod| pod.metadata.uid.as_ref() == Some(&instance.id) && is_young(pod))
        };
        let instances = self.instances();
        let unready: Vec<_> = instances.iter().filter(|instance| !instance.is_ready()).collect();
        !self.is_stale && unready.len() * 2 < instances.len() && unready.into_iter().all(is_starting)
    }
}

/// All workloads of one target.
#[derive(Default)]
pub struct Workloads {
    pub all: Vec<Workload>,
    /// Changes when a pod template does.
    pub templates_hash: String,
}

impl Workloads {
    /// Progress counts from zero again when `revision` changes, or a pod template does.
    pub fn new(all: Vec<Workload>, revision: u32) -> Self {
        let templates: Vec<_> = all.iter().map(|workload| &workload.template).collect();
        Self { templates_hash: short_hash(&format!("{revision} {templates:?}")), all }
    }

    /// The first workload that is not rolled out and ready. The last pods of a rollout look like a scale-up, but have
    /// not yet shown that the version works, so a scale-up is tolerated only before an upgrade.
    pub fn problem(&self, is_before_upgrade: bool) -> Option<Wait> {
        let is_tolerated = |workload: &Workload| {
            let is_at_rest = workload.is_rolled_out() || workload.halt_reason.is_some();
            is_before_upgrade && is_at_rest && workload.is_only_scaling_up()
        };
        self.all.iter().filter(|workload| !is_tolerated(workload)).find_map(|workload| {
            let reason = if workload.is_stale { Reason::StaleStatus } else { Reason::Unhealthy };
            Some(Wait::new(reason, workload.not_ready_reason()?))
        })
    }

    pub fn pod_fault(&self) -> Option<String> {
        self.all.iter().find_map(|workload| {
            let fault = workload.updated_pods.iter().find_map(|pod| pods::lasting_fault(pod))?;
            Some(format!("{}: {fault}", workload.title))
        })
    }

    /// The StatefulSet controller waits for a broken pod to turn ready, and so never replaces it.
    pub fn stuck_pod_deletion(&self) -> Option<Write> {
        let mut old_pods = self.all.iter().filter(|set| set.is_stateful_set).flat_map(|set| &set.old_pods);
        let pod = old_pods.find(|pod| !pods::is_ready(pod) && !pods::is_terminating(pod))?;
        Some(Write::delete(pod.as_ref(), format!("delete pod {}, which is not ready", pod.name_any())))
    }

    pub fn instances(&self) -> Vec<Instance> {
        self.all.iter().flat_map(Workload::instances).collect()
    }

    pub fn are_rolled_out(&self) -> bool {
        self.all.iter().all(Workload::is_rolled_out)
    }

    /// Whether there are workloads, and all are scaled to 0.
    pub fn have_no_pods(&self) -> bool {
        !self.all.is_empty() && self.all.iter().all(|workload| !workload.is_missing && workload.desired == 0)
    }

    pub fn pods_by_revision(&self) -> PodsByRevision {
        PodsByRevision {
            updated: pods::instances(self.all.iter().flat_map(|workload| &workload.updated_pods), 0),
            old: self.all.iter().map(|workload| workload.old_pods.len()).sum(),
        }
    }

    pub fn progress(&self) -> Progress {
        let total = self.all.iter().fold(0, |sum: u32, workload| sum.saturating_add(workload.desired.unsigned_abs()));
        workload_pods::progress(self.all.iter().flat_map(|workload| &workload.updated_pods), total)
    }
}
