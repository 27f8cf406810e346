//! Reads a StatefulSet with its pods and budgets, and tells which pods are updated and ready.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use k8s_openapi::{
    api::{
        apps::v1::{StatefulSet, StatefulSetUpdateStrategy},
        core::v1::Pod,
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::ResourceExt;

use super::{StatefulSetDriver, StatefulSetPlan};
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
            disruption_budgets::DisruptionBudgets,
            error::ObserveError,
            image,
            owners::field_manager,
            pod_creation,
            workload_pods::{self, REVISION_LABEL},
        },
    },
    k8s::{read::Filter, resources::pods},
};

/// A partition above every ordinal, so that a pod which is deleted or added gets the old revision.
pub const HOLDING_PARTITION: i64 = 1_000_000;

/// Why the driver cannot upgrade a StatefulSet.
#[derive(Debug, thiserror::Error)]
enum StatefulSetError {
    #[error("{title} has no spec")]
    NoSpec { title: String },
    #[error("{title} has the update strategy {strategy}; only RollingUpdate and OnDelete are supported")]
    UnsupportedStrategy { title: String, strategy: String },
}

/// One read of a StatefulSet, its pods and its namespace's disruption budgets.
pub struct StatefulSetObservation {
    pub set: Arc<StatefulSet>,
    /// The StatefulSet as messages name it, such as `StatefulSet shop/cart`.
    pub title: String,
    /// Under a hold these have the failed images, even if the template has the old images again.
    pub containers: ContainerGroup,
    pub strategy: StatefulSetUpdateStrategy,
    /// The ordinals that the spec asks for.
    pub ordinals: Range<i64>,
    /// The pods that the StatefulSet owns, by ordinal.
    pub pods: BTreeMap<i64, Arc<Pod>>,
    pub budgets: DisruptionBudgets,
    /// Why the controller cannot create a pod.
    pod_creation_error: Option<String>,
    pub annotations: Annotations<StatefulSetPlan>,
    /// fleetup's hold, as long as the strategy and the images are as the hold left them.
    pub hold: Option<Hold>,
}

pub fn revision(pod: &Pod) -> Option<&String> {
    pod.labels().get(REVISION_LABEL)
}

/// The index of the first pod that the controller updates by itself, or `None` under `OnDelete`.
pub fn partition(strategy: &StatefulSetUpdateStrategy) -> Option<i64> {
    let partition = strategy.rolling_update.as_ref().and_then(|rolling| rolling.partition).unwrap_or(0);
    (strategy.type_.as_deref() != Some("OnDelete")).then_some(partition.into())
}

impl StatefulSetObservation {
    pub async fn read(driver: &StatefulSetDriver, context: &mut ObserveContext<'_>) -> Result<Self, ObserveError> {
        let set = driver.object_ref().find::<StatefulSet>(context.clients.kubernetes).await?;
        let selector = set.spec.as_ref().map(|spec| spec.selector.clone()).unwrap_or_default();
        Self::read_pods(set, driver.object_ref().title("StatefulSet"), driver.image_settings(), &selector, context)
            .await
    }

    /// Completes the read of `set`. `selector` may also match the pods of other workloads, which then share one list.
    pub async fn read_pods(
        set: Arc<StatefulSet>,
        title: String,
        settings: ImageSettings<'_>,
        selector: &LabelSelector,
        context: &mut ObserveContext<'_>,
    ) -> Result<Self, ObserveError> {
        let reader = &mut *context.clients.kubernetes;
        let is_during_attempt = context.timers.is_some();
        let namespace = set.namespace().unwrap_or_default();
        let mut observation = Self::new(set.clone(), title, settings, context.to)?;
        // Most reads are of an upgraded StatefulSet, which has no pod to evict and so needs no budgets.
        // With `pin`, that also depends on the digests, which are supplied after the read.
        if !observation.reports_version(context.to) || settings.pin {
            observation.budgets = DisruptionBudgets(reader.list(&namespace, Filter::All).await?);
        }
        if !is_during_attempt {
            observation.containers.check_digest_pinning(set.as_ref(), context.to, reader.client()).await?;
        }
        // The pods are read last, so that an eviction is decided on the freshest data.
        observation.set_pods(&pods::selected(reader, &namespace, selector).await?);
        if observation.missing_ordinal().is_some() {
            let pods: Vec<_> = observation.pods.values().cloned().collect();
            let error = pod_creation::read_error(set.as_ref(), &pods, is_during_attempt, reader.client());
            observation.pod_creation_error = Box::pin(error).await;
        }
        Ok(observation)
    }

    /// An observation that has no pods and no budgets yet.
    pub fn new(
        set: Arc<StatefulSet>,
        title: String,
        settings: ImageSettings<'_>,
        to: &Version,
    ) -> Result<Self, ObserveError> {
        let Some(spec) = &set.spec else { return Err(ObserveError::invalid(StatefulSetError::NoSpec { title })) };
        let strategy = spec.update_strategy.clone().unwrap_or_default();
        if let Some(other) = strategy.type_.as_deref().filter(|kind| !matches!(*kind, "RollingUpdate" | "OnDelete")) {
            return Err(ObserveError::invalid(StatefulSetError::UnsupportedStrategy {
                title,
                strategy: other.to_owned(),
            }));
        }

        let annotations = Annotations::<StatefulSetPlan>::of_target(&set.metadata, &title)?;
        let upgrade = annotations.upgrade.as_ref();
        let last_write =
            upgrade.and_then(|upgrade| Some((&upgrade.plan.images, PlanDirection::last_written(upgrade)?)));
        let mut containers = ContainerGroup::find(&set.metadata, &spec.template, settings, to, last_write, &title)
            .map_err(ObserveError::invalid)?;
        let mut hold = None;
        if let Some(upgrade) = upgrade.filter(|upgrade| upgrade.plan.images.main.container == containers.main.name) {
            let images = &upgrade.plan.images;
            match (&upgrade.hold, partition(&strategy)) {
                (Some(Hold::Partition), Some(HOLDING_PARTITION))
                    if containers.has_planned_images(images, PlanDirection::Forward) =>
                {
                    hold.clone_from(&upgrade.hold);
                }
                (Some(Hold::OldTemplate { .. }), None)
                    if containers.has_planned_images(images, PlanDirection::Rollback) =>
                {
                    hold.clone_from(&upgrade.hold);
                    containers.use_failed_images(images);
                }
                _ => {}
            }
        }
        let first_ordinal = i64::from(spec.ordinals.as_ref().and_then(|ordinals| ordinals.start).unwrap_or(0));
        Ok(Self {
            containers,
            strategy,
            ordinals: first_ordinal..first_ordinal + i64::from(spec.replicas.unwrap_or(1)),
            pods: BTreeMap::new(),
            budgets: DisruptionBudgets(Vec::new()),
            pod_creation_error: None,
            annotations,
            hold,
            title,
            set,
        })
    }

    /// Keeps the pods that the StatefulSet owns, out of the pods that its selector matches.
    pub fn set_pods(&mut self, selected: &[Arc<Pod>]) {
        let ordinal = |pod: &Pod| pod.name_any().rsplit_once('-')?.1.parse().ok();
        let owned = selected.iter().filter(|pod| workload_pods::is_owned_by(pod.as_ref(), &self.set.metadata));
        self.pods = owned.filter_map(|pod| Some((ordinal(pod)?, pod.clone()))).collect();
    }

    fn missing_ordinal(&self) -> Option<i64> {
        self.ordinals.clone().find(|ordinal| !self.pods.contains_key(ordinal))
    }

    /// The main container's image in the pod.
    pub fn image_of<'a>(&self, pod: &'a Pod) -> Option<&'a str> {
        self.containers.image_in(pod.spec.as_ref())
    }

    pub fn replicas(&self) -> i32 {
        self.set.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1)
    }

    /// The revision that new pods get. `None` until the controller has seen the current spec.
    pub fn update_revision(&self) -> Option<&String> {
        let status = self.set.status.as_ref()?;
        if status.observed_generation >= self.set.metadata.generation { status.update_revision.as_ref() } else { None }
    }

    /// Whether the spec and the status say that every pod runs `version`. The pods themselves are not checked.
    fn reports_version(&self, version: &Version) -> bool {
        let updated = self.set.status.as_ref().and_then(|status| status.updated_replicas);
        // The cleanup patch leaves the status stale. That is harmless: nothing is evicted until the status catches up.
        self.containers.first_outdated_image(version).is_none()
            && (self.update_revision().is_some() || self.annotations.upgrade.is_none())
            && self.hold.is_none()
            && updated == Some(self.replicas())
    }

    /// Whether the pod runs the template's images or, under a hold, the failed images.
    pub fn is_updated(&self, pod: &Pod) -> bool {
        if !matches!(self.hold, Some(Hold::OldTemplate { .. })) {
            return self.update_revision().is_some_and(|wanted| revision(pod) == Some(wanted));
        }
        // The hold has made the old revision the template's revision. So a failed pod is recognized by its image or,
        // if admission removed the image's tag, by a revision that is not an old one.
        let is_old_revision = |hash: &String| {
            let predates_upgrade =
                self.annotations.upgrade.as_ref().is_some_and(|upgrade| upgrade.plan.revisions.contains(hash));
            predates_upgrade || self.update_revision() == Some(hash)
        };
        let has_tag = self.image_of(pod).and_then(image::tag).is_some();
        self.containers.matches_template(pod.spec.as_ref())
            || (!has_tag && revision(pod).is_some_and(|hash| !is_old_revision(hash)))
    }

    pub fn updated_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.values().filter(|pod| self.is_updated(pod))
    }

    /// A message if admission gave an updated pod another image than the template's.
    pub fn swapped_image(&self, last_write: Option<(&ImagePlan, PlanDirection)>) -> Option<String> {
        self.updated_pods().find_map(|pod| self.containers.swapped_image(pod, last_write))
    }

    /// Whether the controller replaces the pod with this ordinal by itself under `strategy`.
    pub fn controller_replaces(&self, ordinal: i64, strategy: &StatefulSetUpdateStrategy) -> bool {
        partition(strategy).is_some_and(|partition| ordinal - self.ordinals.start >= partition)
    }

    /// Whether setting `strategy` could make the controller replace a pod.
    pub fn would_replace_pods(&self, strategy: &StatefulSetUpdateStrategy) -> bool {
        self.pods.iter().any(|(ordinal, pod)| self.controller_replaces(*ordinal, strategy) && !self.is_updated(pod))
    }

    /// The user's strategy, as long as fleetup's `OnDelete` or holding partition stands in its place.
    pub fn original_strategy(&self) -> Option<&StatefulSetUpdateStrategy> {
        let original = &self.annotations.upgrade.as_ref()?.plan.strategy;
        let current = partition(&self.strategy);
        (matches!(current, None | Some(HOLDING_PARTITION)) && current != partition(original)).then_some(original)
    }

    /// The instances, without the pods that a scale-down is removing.
    pub fn instances(&self) -> Vec<Instance> {
        let wanted = self.pods.iter().filter(|(ordinal, _)| self.ordinals.contains(ordinal)).map(|(_, pod)| pod);
        workload_pods::instances(wanted, self.replicas(), self.pod_creation_error.as_deref())
    }

    /// The instances, where the pod that turned ready last counts as starting until `minReadySeconds` has passed.
    pub fn available_instances(&self) -> Vec<Instance> {
        let mut instances = self.instances();
        if let Some(message) = self.min_ready_wait() {
            let newest = self.pods.values().filter(|pod| pods::is_ready(pod)).max_by_key(|pod| pods::ready_since(pod));
            let uid = newest.and_then(|pod| pod.uid());
            if let Some(instance) = instances.iter_mut().find(|instance| Some(&instance.id) == uid.as_ref()) {
                instance.state = InstanceState::Starting(message);
            }
        }
        instances
    }

    /// Why the StatefulSet is not fully ready, and so cannot spare a pod. Callers put the title before the text.
    pub fn not_ready_reason(&self) -> Option<String> {
        let name = self.set.name_any();
        if self.update_revision().is_none() {
            return Some("its controller has not yet seen the latest change".into());
        }
        if self.ordinals.is_empty() {
            return Some("it is scaled to 0, so no pod can verify a version".into());
        }
        for (ordinal, pod) in self.pods.iter().rev() {
            if !self.ordinals.contains(ordinal) {
                return Some(format!("pod {name}-{ordinal} is being removed by a scale-down"));
            }
            if !pods::is_ready(pod) {
                return Some(pods::not_ready_reason(pod));
            }
        }
        if let Some(ordinal) = self.missing_ordinal() {
            let message = format!("pod {name}-{ordinal} does not exist yet");
            return Some(pod_creation::append_error(message, self.pod_creation_error.as_deref()));
        }
        self.min_ready_wait()
    }

    /// A message until every pod has been ready for `minReadySeconds`. That time runs on the cluster's clock, so the
    /// controller's count of available pods decides, once the status includes every updated pod.
    fn min_ready_wait(&self) -> Option<String> {
        let seconds = self.set.spec.as_ref()?.min_ready_seconds.filter(|seconds| *seconds > 0)?;
        let status = self.set.status.as_ref()?;
        let updated = self.updated_pods().count();
        let is_count_current =
            usize::try_from(status.updated_replicas.unwrap_or(0)).is_ok_and(|count| count >= updated);
        (!is_count_current || status.available_replicas.unwrap_or(0) < self.replicas())
            .then(|| format!("not every pod has been ready for minReadySeconds ({seconds})"))
    }

    /// The field manager that last set the update strategy.
    pub fn strategy_manager(&self) -> Option<String> {
        field_manager(&self.set.metadata, &["f:spec", "f:updateStrategy", "f:type"])
    }
}
