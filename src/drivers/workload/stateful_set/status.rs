//! The status of a StatefulSet outside an attempt, and the plan for upgrading it.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::json;

use super::{
    StatefulSetPlan,
    observation::{StatefulSetObservation, revision},
};
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::VersionChange,
    },
    drivers::common::{container::ImagePlan, image, workload_pods::REVISION_LABEL},
    k8s::{resources::pods, write::Write},
};

/// The labels that differ between the pods of one StatefulSet.
const PER_POD_LABELS: [&str; 3] =
    ["statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index", REVISION_LABEL];

impl StatefulSetObservation {
    /// The pods that an upgrade to `to` would replace, each with its ordinal.
    fn outdated_pods(&self, to: &Version) -> Vec<(i64, &Pod)> {
        let is_template_updated = self.containers.first_outdated_image(to).is_none();
        let has_wanted_image = |pod: &Pod| {
            self.containers.matches_template(pod.spec.as_ref())
                && self.image_of(pod).is_some_and(|image| self.containers.is_wanted(image, to))
        };
        // Admission webhooks rewrite the images in pods, so the revision is checked before the image.
        let is_upgraded = |pod: &Pod| is_template_updated && (self.is_updated(pod) || has_wanted_image(pod));
        self.pods.iter().map(|(ordinal, pod)| (*ordinal, pod.as_ref())).filter(|(_, pod)| !is_upgraded(pod)).collect()
    }

    /// The evictions for preflight to dry-run. Admission cannot tell pods with the same labels and annotations apart,
    /// so one eviction stands for each such group.
    pub fn sample_evictions(&self, to: &Version) -> Vec<Write> {
        let mut groups = BTreeMap::new();
        for (_, pod) in self.outdated_pods(to).into_iter().filter(|(_, pod)| pods::is_ready(pod)) {
            let labels: Vec<_> =
                pod.labels().iter().filter(|(key, _)| !PER_POD_LABELS.contains(&key.as_str())).collect();
            groups.insert((labels, pod.annotations()), pod);
        }
        groups.into_values().map(|pod| Write::evict(pod, format!("evict pod {}", pod.name_any()))).collect()
    }

    pub fn target_status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let uid = self.set.uid().ok_or_else(|| Wait::new(Reason::Invalid, format!("{} has no UID", self.title)))?;
        let containers = &self.containers;
        let main = &containers.main;
        let outdated_pods = self.outdated_pods(to);
        let failure = self.annotations.failed.get(&main.name);
        let known_versions = [Some(to), last_change.map(|last| &last.to), failure.map(|failure| &failure.version)];
        let known_versions: Vec<_> = known_versions.into_iter().flatten().collect();
        let version_of = |image: &str| containers.version(image, &known_versions);
        let outdated_image = containers.first_outdated_image(to);
        let is_template_updated = outdated_image.is_none();
        let set_to = version_of(outdated_image.unwrap_or(&main.image));

        // The plan that led to the template's images is in the annotation until cleanup, and in the store after that.
        let unfinished =
            self.annotations.upgrade.as_ref().filter(|upgrade| containers.is_result_of(&upgrade.plan.images));
        let unfinished_plan = unfinished.map(|upgrade| &upgrade.plan.images);
        let stored_plan = last_change.and_then(|last| ImagePlan::deserialize(&*last.saved_plan).ok());
        let last_plan = unfinished_plan.or(stored_plan.as_ref()).filter(|plan| containers.is_result_of(plan));

        let undoes_unfinished = unfinished_plan.is_some_and(|plan| containers.is_undone_by(plan, to));
        let undoes_failure = failure.is_some_and(|failure| failure.version == set_to && failure.from == *to);
        let previous_image = match unfinished_plan {
            Some(plan) if !undoes_unfinished => plan.main.previous_image.as_str(),
            _ if is_template_updated => {
                outdated_pods.first().and_then(|(_, pod)| self.image_of(pod)).unwrap_or(&main.image)
            }
            _ => &main.image,
        };
        let from = if previous_image == main.image { set_to.clone() } else { version_of(previous_image) };

        let creation_times = self.updated_pods().filter_map(|pod| pod.creation_timestamp()).map(|time| time.0);
        let since = unfinished.map(|upgrade| upgrade.started_at).or_else(|| creation_times.min());
        let position = if !is_template_updated {
            VersionPosition::OtherVersion
        } else if self.hold.is_some() {
            VersionPosition::Partway { since }
        } else if outdated_pods.is_empty() {
            VersionPosition::OnVersion
        } else if outdated_pods.iter().all(|(ordinal, _)| self.controller_replaces(*ordinal, &self.strategy)) {
            VersionPosition::Moving { since }
        } else {
            VersionPosition::Partway { since }
        };

        let is_cleaned_up = unfinished.is_none() && last_plan.is_some();
        let old_images: Vec<_> =
            self.pods.values().map(|pod| self.old_image_of(pod, last_plan, is_cleaned_up)).collect();
        let first_old_image = old_images.iter().copied().flatten().next();
        let pod_versions = old_images.iter().map(|image| version_of(image.unwrap_or(&main.image)));

        let budget_blocker =
            outdated_pods.iter().find_map(|(_, pod)| self.budgets.permanent_blocker(pod, self.replicas()));
        let mut unhealthy = self.not_ready_wait();
        if unhealthy.is_none() && budget_blocker.is_none() {
            let refusal = outdated_pods.iter().find_map(|(_, pod)| self.budgets.current_blocker(pod));
            unhealthy = refusal.map(|refusal| Wait::new(Reason::Unhealthy, refusal.message));
        }
        if unhealthy.is_none() && is_template_updated {
            unhealthy = self.swapped_image(None).map(|message| Wait::new(Reason::Unhealthy, message));
        }
        let blockers =
            budget_blocker.into_iter().chain(self.other_container_blocker()).chain(containers.blockers(to, last_plan));

        // A rollback keeps the pods on these revisions, so the revision of an unfinished upgrade must not
        // be among them.
        let old_revisions: BTreeSet<_> = outdated_pods
            .iter()
            .filter(|(_, pod)| unfinished.is_none() || !self.is_updated(pod))
            .filter_map(|(_, pod)| revision(pod).cloned())
            .collect();
        let plan_with = |images| {
            json!(StatefulSetPlan {
                images,
                strategy: self.original_strategy().unwrap_or(&self.strategy).clone(),
                revisions: old_revisions.iter().cloned().collect(),
                unready: self.pods.values().filter(|pod| !pods::is_ready(pod)).filter_map(|pod| pod.uid()).collect(),
            })
        };
        Ok(TargetStatus {
            uid,
            running: version_of(first_old_image.unwrap_or(&main.image)),
            versions: pod_versions.chain(containers.other_versions(&known_versions)).collect(),
            instances: Some(self.instances()),
            set_to,
            set_by: main.manager.clone(),
            is_previous_version: undoes_unfinished || undoes_failure,
            blockers: blockers.collect(),
            unhealthy,
            failure_annotation: failure.cloned(),
            held: self.held_change(),
            saved_plan: plan_with(containers.plan(to, previous_image, last_plan)),
            rollback_plan: containers.rollback_plan(to, last_plan).map(plan_with),
            ..TargetStatus::healthy(position, &from)
        })
    }

    /// The main container's image in a pod that is not updated.
    /// `is_cleaned_up` says that `last_plan`'s attempt has ended.
    fn old_image_of<'a>(&self, pod: &'a Pod, last_plan: Option<&'a ImagePlan>, is_cleaned_up: bool) -> Option<&'a str> {
        // The cleanup patch leaves the status stale for a moment. It does not change the template, so the stale
        // `updateRevision` still holds.
        let last_revision = self.set.status.as_ref().and_then(|status| status.update_revision.as_ref());
        if self.is_updated(pod) || (is_cleaned_up && revision(pod) == last_revision) {
            return None;
        }
        let image = self.image_of(pod)?;
        match last_plan {
            // An image whose tag admission removed shows no version, so the plan's previous image stands in for it.
            Some(plan) if image::tag(image).is_none() => Some(&plan.main.previous_image),
            _ => Some(image),
        }
    }

    fn not_ready_wait(&self) -> Option<Wait> {
        let reason = if self.update_revision().is_some() { Reason::Unhealthy } else { Reason::StaleStatus };
        Some(Wait::new(reason, format!("{}: {}", self.title, self.not_ready_reason()?)))
    }

    /// Replacing pods for this container would also roll out another container's failed image.
    fn other_container_blocker(&self) -> Option<Wait> {
        let other = &self.annotations.upgrade.as_ref()?.plan.images.main.container;
        if *other == self.containers.main.name {
            return None;
        }
        let message = format!(
            "{} has an unfinished upgrade of container {other}; finish that upgrade or roll it back first",
            self.title
        );
        Some(Wait::new(Reason::Unhealthy, message))
    }
}
