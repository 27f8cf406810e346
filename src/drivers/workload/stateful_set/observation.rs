//! A StatefulSet and its pods, as read.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use k8s_openapi::api::{
    apps::v1::{StatefulSet, StatefulSetUpdateStrategy},
    core::v1::Pod,
};
use kube::ResourceExt;

use super::{StatefulSetDriver, StatefulSetPlan};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        types::version::Version,
    },
    drivers::common::{
        annotations::{Annotations, Hold, field_manager},
        container::{ContainerGroup, ImagePlan},
        disruption_budgets::DisruptionBudgets,
        image, refused_pods,
    },
    k8s::resources::pods,
};

/// Above every ordinal, so that a pod which is lost or added gets the old revision.
pub const HOLDING_PARTITION: i64 = 1_000_000;

pub struct StatefulSetObservation {
    pub set: Arc<StatefulSet>,
    /// `StatefulSet shop/cart`, for messages.
    pub title: String,
    /// Under a hold its image is the failed one, even where the template has the old one again.
    pub containers: ContainerGroup,
    pub strategy: StatefulSetUpdateStrategy,
    pub ordinals: Range<i64>,
    /// By ordinal, and only those that the set owns.
    pub pods: BTreeMap<i64, Arc<Pod>>,
    pub budgets: DisruptionBudgets,
    /// Why its controller cannot create a pod.
    pub pod_creation_error: Option<String>,
    pub annotations: Annotations<StatefulSetPlan>,
    /// Our hold, while the strategy and the image are as it left them.
    pub hold: Option<Hold>,
}

pub fn revision(pod: &Pod) -> Option<&String> {
    pod.labels().get("controller-revision-hash")
}

/// The first position that the controller updates by itself, or `None` under `OnDelete`.
pub fn partition(strategy: &StatefulSetUpdateStrategy) -> Option<i64> {
    let partition = strategy.rolling_update.as_ref().and_then(|rolling| rolling.partition).unwrap_or(0);
    (strategy.type_.as_deref() != Some("OnDelete")).then_some(partition.into())
}

impl StatefulSetObservation {
    /// It has no pods and no budgets yet.
    pub fn new(driver: &StatefulSetDriver, set: Arc<StatefulSet>, to: &Version) -> Result<Self, String> {
        let title = driver.here().title("StatefulSet");
        let spec = set.spec.as_ref().ok_or(format!("{title} has no spec"))?;
        let strategy = spec.update_strategy.clone().unwrap_or_default();
        if let Some(other) = strategy.type_.as_deref().filter(|kind| !matches!(*kind, "RollingUpdate" | "OnDelete")) {
            return Err(format!(
                "{title} has the update strategy {other}; only RollingUpdate and OnDelete are supported"
            ));
        }

        let marks =
            Annotations::<StatefulSetPlan>::read(&set.metadata).map_err(|problem| format!("{title}: {problem}"))?;
        let written = marks.upgrade.as_ref().and_then(|mark| Some((&mark.saved.images, mark.wrote_previous_images()?)));
        let mut slot = ContainerGroup::find(&set.metadata, &spec.template, driver.images(), to, written, &title)?;
        let mut hold = None;
        if let Some(mark) = marks.upgrade.as_ref().filter(|mark| mark.saved.images.main.container == slot.main.name) {
            match (&mark.hold, partition(&strategy)) {
                (Some(Hold::Partition), Some(HOLDING_PARTITION))
                    if slot.has_planned_images(&mark.saved.images, false) =>
                {
                    hold.clone_from(&mark.hold);
                }
                (Some(Hold::OldTemplate { .. }), None) if slot.has_planned_images(&mark.saved.images, true) => {
                    hold.clone_from(&mark.hold);
                    slot.use_failed_images(&mark.saved.images);
                }
                _ => {}
            }
        }
        let first = i64::from(spec.ordinals.as_ref().and_then(|ordinals| ordinals.start).unwrap_or(0));
        Ok(Self {
            containers: slot,
            strategy,
            ordinals: first..first + i64::from(spec.replicas.unwrap_or(1)),
            pods: BTreeMap::new(),
            budgets: DisruptionBudgets(Vec::new()),
            pod_creation_error: None,
            annotations: marks,
            hold,
            title,
            set,
        })
    }

    pub fn set_pods(&mut self, selected: &[Arc<Pod>]) {
        let ordinal = |pod: &Pod| {
            let owned = pod.owner_references().iter().any(|owner| Some(&owner.uid) == self.set.metadata.uid.as_ref());
            pod.name_any().rsplit_once('-').filter(|_| owned)?.1.parse().ok()
        };
        self.pods = selected.iter().filter_map(|pod| Some((ordinal(pod)?, pod.clone()))).collect();
    }

    pub fn missing_ordinal(&self) -> Option<i64> {
        self.ordinals.clone().find(|ordinal| !self.pods.contains_key(ordinal))
    }

    pub fn image_of<'a>(&self, pod: &'a Pod) -> Option<&'a str> {
        self.containers.image_in(pod.spec.as_ref())
    }

    pub fn replicas(&self) -> i32 {
        self.set.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1)
    }

    /// The revision that new pods get, once the controller has seen the present spec.
    pub fn update_revision(&self) -> Option<&String> {
        let status = self.set.status.as_ref()?;
        status.update_revision.as_ref().filter(|_| status.observed_generation >= self.set.metadata.generation)
    }

    /// By its spec and its status, whatever its pods say.
    pub fn claims_to_run(&self, version: &Version) -> bool {
        let updated = self.set.status.as_ref().and_then(|status| status.updated_replicas);
        // The patch that ends an attempt leaves the status stale, and nothing is evicted until that has caught up.
        self.containers.first_outdated_image(version).is_none()
            && (self.update_revision().is_some() || self.annotations.upgrade.is_none())
            && self.hold.is_none()
            && updated == Some(self.replicas())
    }

    pub fn is_updated(&self, pod: &Pod) -> bool {
        if matches!(self.hold, Some(Hold::OldTemplate { .. })) {
            // The template's revision is the old one, so the failed pods are known by their image, if that has a tag.
            let is_old = |hash: &String| {
                let was_there =
                    self.annotations.upgrade.as_ref().is_some_and(|mark| mark.saved.revisions.contains(hash));
                was_there || self.update_revision() == Some(hash)
            };
            let has_tag = self.image_of(pod).and_then(image::tag).is_some();
            return self.containers.matches_template(pod.spec.as_ref())
                || !(has_tag || revision(pod).is_none_or(is_old));
        }
        self.update_revision().is_some_and(|wanted| revision(pod) == Some(wanted))
    }

    pub fn swapped_image(&self, written: Option<(&ImagePlan, bool)>) -> Option<String> {
        self.pods
            .values()
            .filter(|pod| self.is_updated(pod))
            .find_map(|pod| self.containers.swapped_image(pod, written))
    }

    pub fn controller_replaces(&self, ordinal: i64, strategy: &StatefulSetUpdateStrategy) -> bool {
        partition(strategy).is_some_and(|partition| ordinal - self.ordinals.start >= partition)
    }

    /// Whether going back to `strategy` could make the controller replace a pod.
    pub fn would_replace_pods(&self, strategy: &StatefulSetUpdateStrategy) -> bool {
        self.pods.iter().any(|(ordinal, pod)| self.controller_replaces(*ordinal, strategy) && !self.is_updated(pod))
    }

    /// The strategy that we replaced, while ours is still in force.
    pub fn original_strategy(&self) -> Option<&StatefulSetUpdateStrategy> {
        let found = &self.annotations.upgrade.as_ref()?.saved.strategy;
        let present = partition(&self.strategy);
        (matches!(present, None | Some(HOLDING_PARTITION)) && present != partition(found)).then_some(found)
    }

    /// Without the pods that are being scaled away.
    pub fn instances(&self) -> Vec<Instance> {
        let wanted = self.pods.iter().filter(|(ordinal, _)| self.ordinals.contains(ordinal));
        refused_pods::explain(
            pods::instances(wanted.map(|(_, pod)| pod), self.replicas()),
            self.pod_creation_error.as_deref(),
        )
    }

    /// The same, where the pod that turned ready last is still starting until `minReadySeconds` has passed.
    pub fn available_instances(&self) -> Vec<Instance> {
        let mut parts = self.instances();
        if let Some(why) = self.min_ready_wait() {
            let newest = self.pods.values().filter(|pod| pods::is_ready(pod)).max_by_key(|pod| pods::ready_since(pod));
            let id = newest.and_then(|pod| pod.uid());
            if let Some(part) = parts.iter_mut().find(|part| Some(&part.id) == id.as_ref()) {
                part.state = InstanceState::Starting(why);
            }
        }
        parts
    }

    /// Why the set cannot spare a pod now.
    pub fn not_ready_reason(&self) -> Option<String> {
        let name = self.set.name_any();
        if self.update_revision().is_none() {
            return Some("its controller has not yet seen the latest change".into());
        }
        if self.ordinals.is_empty() {
            return Some("it is scaled to 0, so no pod can prove a version".into());
        }
        let unready = self.pods.iter().rev().find_map(|(ordinal, pod)| match self.ordinals.contains(ordinal) {
            true => (!pods::is_ready(pod)).then(|| pods::not_ready_reason(pod)),
            false => Some(format!("pod {name}-{ordinal} is being scaled away")),
        });
        let missing = self.missing_ordinal().map(|ordinal| format!("pod {name}-{ordinal} does not exist yet"));
        let missing = missing.map(|why| refused_pods::with_cause(why, self.pod_creation_error.as_deref()));
        unready.or(missing).or_else(|| self.min_ready_wait())
    }

    /// `minReadySeconds` is on the cluster's clock, so the controller's count decides, once it covers every updated pod.
    fn min_ready_wait(&self) -> Option<String> {
        let seconds = self.set.spec.as_ref()?.min_ready_seconds.filter(|seconds| *seconds > 0)?;
        let status = self.set.status.as_ref()?;
        let updated = self.pods.values().filter(|pod| self.is_updated(pod)).count();
        let counted = usize::try_from(status.updated_replicas.unwrap_or(0)).is_ok_and(|count| count >= updated);
        (!counted || status.available_replicas.unwrap_or(0) < self.replicas())
            .then(|| format!("not every pod has been ready for minReadySeconds ({seconds})"))
    }

    pub fn strategy_manager(&self) -> Option<String> {
        field_manager(&self.set.metadata, &["f:spec", "f:updateStrategy", "f:type"])
    }
}
