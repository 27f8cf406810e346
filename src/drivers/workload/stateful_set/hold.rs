//! Keeps the old pods of a StatefulSet on their image after a failed upgrade.

use serde_json::json;

use super::{
    StatefulSetPlan,
    observation::{HOLDING_PARTITION, StatefulSetObservation, partition, revision},
};
use crate::{
    domain::reconcile::target_status::HeldChange,
    drivers::{
        AttemptContext,
        common::{
            annotations::{Hold, UPGRADE_ANNOTATION},
            container::PlanDirection,
        },
    },
    k8s::{resources::pods, write::Write},
};

impl StatefulSetObservation {
    /// The write that records the failure and makes deleted pods come back on the old image.
    /// `None` if there is no old pod to keep.
    pub fn apply_hold(&self, context: &AttemptContext<'_>, plan: StatefulSetPlan) -> Option<Write> {
        let containers = &self.containers;
        let main = &containers.main;
        let is_on_delete = partition(&self.strategy).is_none();
        let has_failed_before = self.annotations.records_failure_of(&main.name, context.to);
        // A user has set their own partition, or has restored the strategy since the failure.
        if !is_on_delete && (has_failed_before || !self.would_replace_pods(&self.strategy)) {
            return None;
        }
        let mut annotations = self.annotations.for_hold(&main.name, context, plan)?;
        let upgrade = annotations.upgrade.as_mut()?;
        if !containers.has_planned_images(&upgrade.plan.images, PlanDirection::Forward)
            || !containers.has_version(&main.image, context.to)
        {
            return None;
        }
        let running = self.pods.values().filter(|pod| !pods::is_terminating(pod));
        let old_pods: Vec<_> =
            running.filter(|pod| !self.is_updated(pod) && self.image_of(pod) != Some(&main.image)).collect();
        if old_pods.is_empty() || upgrade.plan.images.main.previous_image == main.image {
            return None;
        }
        // Below a partition, a deleted pod comes back on `currentRevision`. That revision does not advance under
        // OnDelete, so a partition works only if the old pods are on it.
        let fresh_status = self.update_revision().and(self.set.status.as_ref());
        let current_revision = fresh_status.and_then(|status| status.current_revision.as_ref());
        let can_use_partition =
            current_revision.is_some() && old_pods.iter().all(|pod| revision(pod) == current_revision);
        let strategy_path = "/spec/updateStrategy".to_owned();
        let (mut fields, description) = if can_use_partition {
            upgrade.hold = Some(Hold::Partition);
            let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"partition": HOLDING_PARTITION}});
            (vec![(strategy_path, strategy)], "hold the old pods with a partition")
        } else {
            upgrade.hold = Some(Hold::OldTemplate { strategy: None });
            let mut fields = vec![(strategy_path, json!({"type": "OnDelete"}))];
            fields.extend(containers.previous_image_fields(&upgrade.plan.images));
            (fields, "hold the old pods with OnDelete and the old template")
        };
        fields.extend(annotations.json_patch_fields(&self.set.metadata));
        Some(Write::set_fields(self.set.as_ref(), fields, description.to_owned()))
    }

    /// Describes the hold, strategy or annotation that fleetup has left on the StatefulSet, for the target's status.
    pub fn held_change(&self) -> Option<HeldChange> {
        let change = &self.annotations.upgrade.as_ref()?.plan.images.main;
        if change.container != self.containers.main.name {
            return None;
        }
        let title = &self.title;
        if let Some(hold) = &self.hold {
            let method = if *hold == Hold::Partition { "by a partition" } else { "on OnDelete with its old template" };
            let message =
                format!("{title} is held {method}; a pod that is deleted comes back on {}", change.previous_image);
            return Some(HeldChange { message, releasable: false });
        }
        let Some(original) = self.original_strategy() else {
            let message = format!("{title} still has the annotation {UPGRADE_ANNOTATION}");
            return Some(HeldChange { message, releasable: true });
        };
        let reason = format!("its own strategy would move its other pods to {}", self.containers.main.image);
        let message = if partition(&self.strategy).is_some() {
            format!("{title} is left with a partition, because {reason}")
        } else {
            format!("{title} is left on OnDelete, because {reason}; a pod that is deleted comes back on that image")
        };
        Some(HeldChange { message, releasable: !self.would_replace_pods(original) })
    }
}
