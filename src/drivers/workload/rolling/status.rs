//! The status of a Deployment or a DaemonSet outside an attempt, and the plan for upgrading it.

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::json;

use super::{kinds::Rolling, observation::RollingObservation};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::VersionChange,
    },
    drivers::common::{container::ImagePlan, image, workload_pods},
};

/// Up to this age, a pod that is not ready may simply be starting.
const MAX_STARTING_POD_AGE: SignedDuration = SignedDuration::from_mins(5);

impl<K: Rolling> RollingObservation<K> {
    pub(super) fn target_status(&self, to: &Version, last_change: Option<&VersionChange>) -> TargetStatus {
        let containers = &self.containers;
        let main = &containers.main;
        let failure = self.annotations.failed.get(&main.name);
        let known_versions = [Some(to), last_change.map(|last| &last.to), failure.map(|failure| &failure.version)];
        let known_versions: Vec<_> = known_versions.into_iter().flatten().collect();
        let version_of = |image: &str| containers.version(image, &known_versions);
        let outdated_image = containers.first_outdated_image(to);
        let is_template_updated = outdated_image.is_none();
        let set_to = version_of(outdated_image.unwrap_or(&main.image));

        // The plan that led to the template's images is in the annotation until cleanup, and in the store after that.
        let unfinished = self.annotations.upgrade.as_ref().filter(|upgrade| containers.is_result_of(&upgrade.plan));
        let stored_plan = last_change.and_then(|last| ImagePlan::deserialize(&*last.saved_plan).ok());
        let last_plan = unfinished
            .map(|upgrade| &upgrade.plan)
            .or(stored_plan.as_ref())
            .filter(|plan| containers.is_result_of(plan));

        let old_image = self.pods.iter().find_map(|pod| self.old_image_of(pod, last_plan));
        let undoes_unfinished = unfinished.is_some_and(|upgrade| containers.is_undone_by(&upgrade.plan, to));
        let undoes_failure = failure.is_some_and(|failure| failure.version == set_to && failure.from == *to);
        let previous_image = match unfinished {
            // A rollback from a later version must return to the image of the held pods, and not to the failed image.
            Some(upgrade) if !undoes_unfinished && !upgrade.is_rollback && old_image.is_some() => {
                &upgrade.plan.main.previous_image
            }
            _ if !is_template_updated => &main.image,
            Some(upgrade) => &upgrade.plan.main.previous_image,
            None => old_image.unwrap_or(&main.image),
        };
        let from = if previous_image == main.image { set_to.clone() } else { version_of(previous_image) };

        let creation_times = self.updated_pods().filter_map(|pod| pod.creation_timestamp()).map(|time| time.0);
        let since = unfinished.map(|upgrade| upgrade.started_at).or_else(|| creation_times.min());
        let position = if !is_template_updated {
            VersionPosition::OtherVersion
        } else if self.has_old_template {
            VersionPosition::Partway { since }
        } else if old_image.is_none() {
            VersionPosition::OnVersion
        } else if self.state.halt_reason.is_some() {
            VersionPosition::Partway { since }
        } else {
            VersionPosition::Moving { since }
        };

        let pod_versions =
            self.pods.iter().map(|pod| version_of(self.old_image_of(pod, last_plan).unwrap_or(&main.image)));
        let instances =
            workload_pods::instances(&self.pods, self.state.desired, self.state.pod_creation_error.as_deref());
        TargetStatus {
            uid: self.object.uid().unwrap_or_default(),
            running: version_of(old_image.unwrap_or(&main.image)),
            versions: pod_versions.chain(containers.other_versions(&known_versions)).collect(),
            instances: Some(instances),
            set_to,
            set_by: main.manager.clone(),
            is_previous_version: undoes_unfinished || undoes_failure,
            blockers: self.halt_blocker().into_iter().chain(containers.blockers(to, last_plan)).collect(),
            held: self.held_change(),
            unhealthy: self.unhealthy(position),
            failure_annotation: failure.cloned(),
            saved_plan: json!(containers.plan(to, previous_image, last_plan)),
            rollback_plan: containers.rollback_plan(to, last_plan).map(|plan| json!(plan)),
            ..TargetStatus::healthy(position, &from)
        }
    }

    /// The main container's image in a pod that is not updated.
    fn old_image_of<'a>(&'a self, pod: &'a Pod, last_plan: Option<&'a ImagePlan>) -> Option<&'a str> {
        if self.is_updated(pod) {
            return None;
        }
        let image = self.image_of(pod)?;
        match last_plan {
            // An image whose tag admission removed shows no version, so the plan's previous image stands in for it.
            Some(plan) if image::tag(image).is_none() => Some(&plan.main.previous_image),
            _ => Some(image),
        }
    }

    fn unhealthy(&self, position: VersionPosition) -> Option<Wait> {
        let is_only_scaling_up = self.is_only_scaling_up(position == VersionPosition::OnVersion);
        let mut message = if is_only_scaling_up { None } else { self.not_ready_reason() };
        if message.is_none() && position != VersionPosition::OtherVersion {
            message = self.swapped_image(None);
        }
        let reason = if self.is_stale() { Reason::StaleStatus } else { Reason::Unhealthy };
        message.map(|message| Wait::new(reason, message))
    }

    /// Whether the only unready pods are a minority of young pods that are starting, as after scaling up.
    fn is_only_scaling_up(&self, is_on_version: bool) -> bool {
        let is_young = |pod: &Pod| {
            pod.creation_timestamp()
                .is_some_and(|created| self.read_at.duration_since(created.0) < MAX_STARTING_POD_AGE)
        };
        if self.is_stale() || self.state.updated < self.state.existing {
            return false;
        }
        // The last pods of a rolling update look like a scale-up, but they have not yet shown that the version works.
        if is_on_version && (self.annotations.upgrade.is_some() || self.pods.iter().all(|pod| is_young(pod))) {
            return false;
        }
        let is_starting = |instance: &Instance| {
            matches!(instance.state, InstanceState::Starting(_))
                && instance.restarts == 0
                && self.pods.iter().any(|pod| pod.metadata.uid.as_ref() == Some(&instance.id) && is_young(pod))
        };
        let instances = self.available_instances();
        let unready: Vec<_> = instances.iter().filter(|instance| !instance.is_ready()).collect();
        unready.len() * 2 < instances.len() && unready.into_iter().all(is_starting)
    }
}
