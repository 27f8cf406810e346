//! Reads a Deployment or a DaemonSet with its pods, and tells which pods are updated and ready.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::ResourceExt;

use super::{
    kinds::{Rolling, RollingState},
    revisions::Revisions,
};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        types::version::Version,
    },
    drivers::{
        ObserveContext,
        common::{
            annotations::{Annotations, Hold},
            container::{ContainerGroup, ImagePlan, ImageSettings, PlanDirection},
            error::ObserveError,
            pod_creation,
            target_ref::TargetRef,
            workload_pods,
        },
    },
    k8s::resources::pods,
};

/// One read of a Deployment or a DaemonSet and its pods.
pub struct RollingObservation<K> {
    pub(super) object: Arc<K>,
    /// The workload as messages name it, such as `Deployment shop/cart`.
    pub(super) title: String,
    pub(super) state: RollingState,
    /// While `has_old_template` is true, these have the failed images and not the template's.
    pub containers: ContainerGroup,
    /// Whether fleetup's hold has put the previous images back into the template.
    pub(super) has_old_template: bool,
    /// The pods that the workload owns, except pods that have ended or are terminating.
    pub(super) pods: Vec<Arc<Pod>>,
    pub(super) annotations: Annotations<ImagePlan>,
    pub(super) read_at: Timestamp,
    revisions: Revisions,
}

impl<K: Rolling> RollingObservation<K> {
    pub async fn read(
        target: TargetRef<'_>,
        settings: ImageSettings<'_>,
        context: &mut ObserveContext<'_>,
    ) -> Result<Self, ObserveError> {
        let object = target.find::<K>(context.clients.kubernetes).await?;
        let selector = object.rolling_state().selector;
        Self::read_pods(object, target.title(&K::kind(&())), settings, &selector, context).await
    }

    /// Completes the read of `object`. `selector` may also match the pods of other workloads, which then share one list.
    pub async fn read_pods(
        object: Arc<K>,
        title: String,
        settings: ImageSettings<'_>,
        selector: &LabelSelector,
        context: &mut ObserveContext<'_>,
    ) -> Result<Self, ObserveError> {
        let reader = &mut *context.clients.kubernetes;
        let is_during_attempt = context.timers.is_some();
        let state = object.rolling_state();
        let mut pods = pods::selected(reader, &object.namespace().unwrap_or_default(), selector).await?;
        pods.retain(|pod| object.owns(pod) && !pods::is_terminating(pod) && !pods::has_ended(pod));
        let mut observation = Self::new(object, title, state, pods, settings, context.to)?;

        let workload = observation.object.as_ref();
        if observation.needs_revisions() {
            observation.revisions =
                Box::pin(Revisions::read(workload, &observation.state, &observation.pods, reader)).await?;
        }
        if !K::HAS_REPLICA_SETS && observation.is_waiting_for_pod_creation() {
            let error = pod_creation::read_error(workload, &observation.pods, is_during_attempt, reader.client());
            observation.state.pod_creation_error = Box::pin(error).await;
        }
        if !is_during_attempt {
            observation.containers.check_digest_pinning(workload, context.to, reader.client()).await?;
        }
        Ok(observation)
    }

    fn new(
        object: Arc<K>,
        title: String,
        state: RollingState,
        pods: Vec<Arc<Pod>>,
        settings: ImageSettings<'_>,
        to: &Version,
    ) -> Result<Self, ObserveError> {
        let annotations = Annotations::<ImagePlan>::of_target(object.meta(), &title)?;
        let upgrade = annotations.upgrade.as_ref();
        let last_write = upgrade.and_then(|upgrade| Some((&upgrade.plan, PlanDirection::last_written(upgrade)?)));
        let mut containers = ContainerGroup::find(object.meta(), &state.template, settings, to, last_write, &title)
            .map_err(ObserveError::invalid)?;
        let mut has_old_template = false;
        if let Some(upgrade) = upgrade
            && matches!(upgrade.hold, Some(Hold::OldTemplate { .. }))
            && state.halt_reason.is_some()
            && containers.main.name == upgrade.plan.main.container
            && containers.has_planned_images(&upgrade.plan, PlanDirection::Rollback)
        {
            has_old_template = true;
            containers.use_failed_images(&upgrade.plan);
        }
        Ok(Self {
            object,
            title,
            state,
            containers,
            has_old_template,
            pods,
            annotations,
            read_at: Timestamp::now(),
            revisions: Revisions::default(),
        })
    }

    /// Whether a pod has an unknown image, so that only the pod's template can tell whether the pod is updated.
    fn needs_revisions(&self) -> bool {
        let plan = self.annotations.upgrade.as_ref().map(|upgrade| &upgrade.plan);
        let has_known_image =
            |pod: &Arc<Pod>| self.image_of(pod).is_some_and(|image| self.containers.is_known_image(image, plan));
        !self.status_counts_all_as_updated() && !self.pods.iter().all(has_known_image)
    }

    /// Whether the controller has a pod to create, and no other pod to wait for.
    fn is_waiting_for_pod_creation(&self) -> bool {
        let lacks_pods = usize::try_from(self.state.desired).is_ok_and(|desired| self.pods.len() < desired);
        let has_pods_to_replace = self.state.updated < self.state.desired && self.state.halt_reason.is_none();
        lacks_pods || (has_pods_to_replace && self.pods.iter().all(|pod| pods::is_ready(pod)))
    }

    /// The main container's image in the pod's template if that was read, or else in the pod.
    pub(super) fn image_of<'a>(&'a self, pod: &'a Pod) -> Option<&'a str> {
        self.containers.image_in(self.revisions.spec_of(pod))
    }

    /// Whether the workload's status is older than its spec.
    pub(super) fn is_stale(&self) -> bool {
        self.state.observed_generation.is_none() || self.state.observed_generation < self.object.meta().generation
    }

    fn status_counts_all_as_updated(&self) -> bool {
        !self.is_stale()
            && !self.has_old_template
            && self.state.updated >= self.state.existing.max(self.state.desired)
            && usize::try_from(self.state.updated).is_ok_and(|updated| updated >= self.pods.len())
    }

    pub(super) fn is_updated(&self, pod: &Pod) -> bool {
        self.status_counts_all_as_updated() || self.containers.matches_template(self.revisions.spec_of(pod))
    }

    pub(super) fn updated_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.iter().filter(|pod| self.is_updated(pod))
    }

    /// False only if both the pods and an up-to-date status show that every pod is updated.
    pub(super) fn has_old_pods(&self) -> bool {
        self.is_stale() || self.state.updated < self.state.existing || !self.pods.iter().all(|pod| self.is_updated(pod))
    }

    /// Why the workload is not fully rolled out and ready, by the rules of `kubectl rollout status` and by its pods.
    pub(super) fn not_ready_reason(&self) -> Option<String> {
        let RollingState { desired, updated, available, existing, .. } = self.state;
        let ready = self.pods.iter().filter(|pod| pods::is_ready(pod)).count();
        let reason = if self.is_stale() {
            "its controller has not yet seen the latest change".into()
        } else if desired == 0 {
            "it has 0 desired pods, so no pod can verify a version".into()
        } else if let Some(pod) = self.pods.iter().find(|pod| !pods::is_ready(pod)) {
            pods::not_ready_reason(pod)
        } else if updated < desired.max(existing) && !self.is_held() {
            format!("{updated} of {} pods are updated", desired.max(existing))
        } else if available < desired {
            format!("{available} of {desired} pods are available")
        } else if usize::try_from(desired).is_ok_and(|desired| ready < desired) {
            format!("{ready} of {desired} pods are ready")
        } else {
            return None;
        };
        Some(pod_creation::append_error(format!("{}: {reason}", self.title), self.state.pod_creation_error.as_deref()))
    }

    /// The instances, where a pod is ready only once the controller counts it as available (after `minReadySeconds`).
    pub(super) fn available_instances(&self) -> Vec<Instance> {
        let mut oldest_first: Vec<_> = self.pods.iter().collect();
        oldest_first.sort_by_key(|pod| pods::ready_since(pod));
        let mut instances =
            workload_pods::instances(oldest_first, self.state.desired, self.state.pod_creation_error.as_deref());
        let available = usize::try_from(self.state.available).unwrap_or(0);
        for instance in instances.iter_mut().filter(|instance| instance.is_ready()).skip(available) {
            instance.state = InstanceState::Starting(format!("{} is not available yet", instance.name));
        }
        instances
    }

    /// A message if admission gave an updated pod another image than the template's.
    pub(super) fn swapped_image(&self, last_write: Option<(&ImagePlan, PlanDirection)>) -> Option<String> {
        self.updated_pods().find_map(|pod| self.containers.swapped_image(pod, last_write))
    }
}
