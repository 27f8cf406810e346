//! Reads the workloads in a revision's manifest, and tells whether they have rolled out and are healthy.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    batch::v1::Job,
    core::v1::{Pod, PodSpec},
};
use kube::{ResourceExt, core::Selector};

use super::{manifest::ManifestObject, release::Revision};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        types::names::short_hash,
        upgrade::{attempt::Progress, progress::PodsByRevision},
    },
    drivers::{
        common::{
            image, pod_creation,
            workload_pods::{self, REVISION_LABEL, TEMPLATE_HASH_LABEL},
        },
        workload::rolling::kinds::{Rolling, RollingState},
    },
    k8s::{
        error::ApiError,
        read::{Filter, Reader},
        resources::pods,
    },
};

const DEPLOYMENT_REVISION_ANNOTATION: &str = "deployment.kubernetes.io/revision";
/// Up to this age, a pod that is not ready may simply be starting.
const MAX_STARTING_POD_AGE: SignedDuration = SignedDuration::from_mins(5);

/// One Deployment, StatefulSet or DaemonSet of a release, with its pods.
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
    template: Option<PodSpec>,
}

impl Workload {
    async fn read(object: &ManifestObject, is_during_attempt: bool, reader: &mut Reader) -> Result<Self, ApiError> {
        let ManifestObject { kind, namespace, name, .. } = object;
        let found = match kind.as_str() {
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
    pub fn is_only_scaling_up(&self) -> bool {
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

    /// An image of the `earlier` manifest that the template or an updated pod has in place of the `wanted` one.
    /// Admission may rewrite images in many ways, so no other difference counts.
    fn earlier_image(&self, wanted: &ManifestObject, earlier: &ManifestObject) -> Option<String> {
        let specs = self.template.iter().chain(self.updated_pods.iter().filter_map(|pod| pod.spec.as_ref()));
        for container in specs.flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten())) {
            if let Some(found) = &container.image
                && let Some(wanted) = wanted.images.get(&container.name)
                && let Some(earlier) = earlier.images.get(&container.name)
                && image::is_equivalent(found, earlier)
                && !image::is_equivalent(found, wanted)
            {
                return Some(format!("{} runs {found}, and the chart has {wanted}", self.title));
            }
        }
        None
    }
}

/// The state of a Job that is an ordinary object of the chart, and not a hook.
pub enum ChartJobState {
    Running(String),
    Failed(String),
}

/// All workloads of one revision.
pub struct Workloads {
    pub all: Vec<Workload>,
    /// Changes when a pod template does.
    pub templates_hash: String,
    /// The Jobs that have not succeeded. They are read only during an attempt.
    pub jobs: Vec<ChartJobState>,
}

impl Workloads {
    pub async fn read(revision: &Revision, is_during_attempt: bool, reader: &mut Reader) -> Result<Self, ApiError> {
        let mut all = Vec::new();
        let mut jobs = Vec::new();
        for object in &revision.objects {
            if object.is_workload() {
                all.push(Workload::read(object, is_during_attempt, reader).await?);
            } else if is_during_attempt && object.is_kind("batch", "Job") {
                // A finished Job may have been deleted already.
                jobs.extend(reader.get::<Job>(&object.namespace, &object.name).await?.and_then(|job| job_state(&job)));
            }
        }
        let templates: Vec<_> = all.iter().map(|workload| &workload.template).collect();
        Ok(Self { templates_hash: short_hash(&format!("{} {templates:?}", revision.number)), all, jobs })
    }

    pub fn instances(&self) -> Vec<Instance> {
        self.all.iter().flat_map(Workload::instances).collect()
    }

    pub fn are_rolled_out(&self) -> bool {
        self.all.iter().all(Workload::is_rolled_out)
    }

    /// Whether the release has workloads, and all are scaled to 0.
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

    /// A message if a workload of `revision` is back on an image of `earlier`, as after `kubectl rollout undo`.
    pub fn reverted_image(&self, revision: &Revision, earlier: &Revision) -> Option<String> {
        let wanted = revision.objects.iter().filter(|object| object.is_workload());
        self.all.iter().zip(wanted).find_map(|(workload, wanted)| {
            workload.earlier_image(wanted, earlier.objects.iter().find(|object| object.is_same_object(wanted))?)
        })
    }
}

fn job_state(job: &Job) -> Option<ChartJobState> {
    let title = format!("Job {}/{}", job.namespace().unwrap_or_default(), job.name_any());
    let conditions = job.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    let condition = |kind| conditions.iter().find(|condition| condition.type_ == kind && condition.status == "True");
    if let Some(failed) = condition("Failed") {
        return Some(ChartJobState::Failed(format!(
            "{title} has failed: {}",
            failed.message.as_deref().unwrap_or_default()
        )));
    }
    let is_suspended = job.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true));
    if is_suspended || condition("Complete").is_some() {
        return None;
    }
    Some(ChartJobState::Running(format!("{title} has not completed")))
}
