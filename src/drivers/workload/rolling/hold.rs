//! Keeps the old pods of a Deployment or a DaemonSet running after a failed upgrade, and lifts that hold.

use serde_json::{Value, json};

use super::{kinds::Rolling, observation::RollingObservation};
use crate::{
    domain::{
        reconcile::target_status::HeldChange,
        types::wait::{Reason, Wait},
    },
    drivers::{
        AttemptContext,
        common::{
            annotations::{Hold, UPGRADE_ANNOTATION},
            container::{ImagePlan, PlanDirection},
        },
    },
    k8s::write::Write,
};

impl<K: Rolling> RollingObservation<K> {
    /// The hold in the upgrade annotation. A user may have resumed the workload since the hold was recorded.
    fn recorded_hold(&self) -> Option<&Hold> {
        self.annotations.upgrade.as_ref()?.hold.as_ref().filter(|hold| **hold != Hold::Lifted)
    }

    /// Whether fleetup's hold is what keeps the controller from replacing pods.
    pub(super) fn is_held(&self) -> bool {
        self.recorded_hold().is_some() && self.state.halt_reason.is_some()
    }

    /// Why the controller would replace no pod, unless the cause is a hold that the start write lifts.
    pub(super) fn halt_blocker(&self) -> Option<Wait> {
        let halt_reason = self.state.halt_reason?;
        if !self.is_held() {
            return Some(Wait::new(Reason::Invalid, format!("{} {halt_reason}", self.title)));
        }
        // Lifting the hold for this container would roll out another container's failed image.
        let held_container = &self.annotations.upgrade.as_ref()?.plan.main.container;
        if *held_container == self.containers.main.name {
            return None;
        }
        let message = format!(
            "{} is held after a failed upgrade of container {held_container}; retry that upgrade or roll it back first",
            self.title
        );
        Some(Wait::new(Reason::Unhealthy, message))
    }

    /// The `spec` of a patch that lifts fleetup's hold. Empty if there is no hold.
    pub(super) fn lift_hold_patch(&self) -> Value {
        match self.recorded_hold() {
            Some(Hold::Paused) if self.is_held() => json!({"paused": null}),
            Some(Hold::OldTemplate { strategy }) if self.is_held() => json!({"updateStrategy": strategy}),
            _ => json!({}),
        }
    }

    /// Whether lifting the hold would replace no pod.
    fn is_releasable(&self) -> bool {
        !self.is_held() || (!self.has_old_template && !self.has_old_pods())
    }

    /// Describes the hold for the target's status.
    pub(super) fn held_change(&self) -> Option<HeldChange> {
        let change = &self.annotations.upgrade.as_ref()?.plan.main;
        if change.container != self.containers.main.name {
            return None;
        }
        let title = &self.title;
        let message = match self.recorded_hold()? {
            _ if !self.is_held() => format!("{title} still has the annotation {UPGRADE_ANNOTATION}"),
            Hold::Paused => format!(
                "{title} is paused, so that its old pods stay; its controller may still scale the ReplicaSet of {}",
                change.image
            ),
            _ if self.has_old_template => format!(
                "{title} is held on OnDelete with its old template; a pod that is deleted comes back on {}",
                change.previous_image
            ),
            _ => format!(
                "{title} is left on OnDelete; a pod that is deleted comes back on {}",
                self.containers.main.image
            ),
        };
        Some(HeldChange { message, releasable: self.is_releasable() })
    }

    /// The write that records the failure and stops the controller, if there is an old pod to keep.
    pub(super) fn apply_hold(&self, context: &AttemptContext<'_>, plan: ImagePlan) -> Option<Write> {
        let containers = &self.containers;
        if self.state.halt_reason.is_some() || self.pods.iter().all(|pod| self.is_updated(pod)) {
            return None;
        }
        let mut annotations = self.annotations.for_hold(&containers.main.name, context, plan)?;
        let upgrade = annotations.upgrade.as_mut()?;
        if !containers.has_planned_images(&upgrade.plan, PlanDirection::Forward)
            || !containers.has_version(&containers.main.image, context.to)
        {
            return None;
        }
        // Only a DaemonSet has an update strategy here. It cannot be paused as a Deployment can.
        let (mut fields, description) = if let Some(strategy) = &self.state.update_strategy {
            upgrade.hold = Some(Hold::OldTemplate { strategy: Some(strategy.clone()) });
            let mut fields = vec![("/spec/updateStrategy".to_owned(), json!({"type": "OnDelete"}))];
            fields.extend(containers.previous_image_fields(&upgrade.plan));
            (fields, "hold the old pods with OnDelete and the old template")
        } else {
            upgrade.hold = Some(Hold::Paused);
            (vec![("/spec/paused".to_owned(), json!(true))], "pause the Deployment, to hold the old pods")
        };
        fields.extend(annotations.json_patch_fields(self.object.meta()));
        Some(Write::set_fields(self.object.as_ref(), fields, description.to_owned()))
    }

    /// The write that ends a hold which a user has lifted, or which no longer keeps any pod.
    pub(super) fn release_hold(&self, context: &AttemptContext<'_>) -> Option<Write> {
        if self.recorded_hold().is_none() || !self.is_releasable() {
            return None;
        }
        let mut annotations = self.annotations.clone();
        let upgrade = annotations.upgrade.as_mut().filter(|upgrade| upgrade.is_owned_by(context))?;
        upgrade.hold = Some(Hold::Lifted);
        let body = json!({"metadata": {"annotations": annotations.merge_patch()}, "spec": self.lift_hold_patch()});
        Some(Write::patch(self.object.as_ref(), body, "lift fleetup's hold".into()))
    }
}
