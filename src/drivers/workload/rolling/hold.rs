//! Holding the old pods of a failed Deployment or DaemonSet, and lifting that hold.

use serde_json::{Value, json};

use super::{kinds::Rolling, observation::RollingObservation};
use crate::{
    domain::reconcile::target_status::HeldChange,
    drivers::{
        AttemptContext,
        common::{
            annotations::{Hold, UPGRADE_ANNOTATION},
            container::ImagePlan,
        },
    },
    k8s::write::Write,
};

impl<K: Rolling> RollingObservation<K> {
    /// The hold that our mark records, whether or not someone has lifted it.
    fn recorded_hold(&self) -> Option<&Hold> {
        self.annotations.upgrade.as_ref()?.hold.as_ref().filter(|hold| **hold != Hold::Lifted)
    }

    /// Whether it is our hold that keeps its controller from replacing pods.
    pub(super) fn is_held(&self) -> bool {
        self.recorded_hold().is_some() && self.state.halt_reason.is_some()
    }

    /// The part of a patch's spec that lifts our hold. It is empty if there is none.
    pub(super) fn lifting(&self) -> Value {
        match self.recorded_hold() {
            Some(Hold::Paused) if self.is_held() => json!({"paused": null}),
            Some(Hold::OldTemplate { strategy }) if self.is_held() => json!({"updateStrategy": strategy}),
            _ => json!({}),
        }
    }

    fn is_releasable(&self) -> bool {
        !self.is_held() || (!self.has_old_template && !self.has_old_pods())
    }

    pub(super) fn held(&self) -> Option<HeldChange> {
        let saved = &self.annotations.upgrade.as_ref()?.saved.main;
        if saved.container != self.containers.main.name {
            return None;
        }
        let title = &self.title;
        let message = match self.recorded_hold()? {
            _ if !self.is_held() => format!("{title} still has the annotation {UPGRADE_ANNOTATION}"),
            Hold::Paused => format!(
                "{title} is paused, so that its old pods stay; its controller may still scale the ReplicaSet of {}",
                saved.image
            ),
            _ if self.has_old_template => format!(
                "{title} is held on OnDelete with its old template; a pod that is deleted comes back on {}",
                saved.previous_image
            ),
            _ => format!(
                "{title} is left on OnDelete; a pod that is deleted comes back on {}",
                self.containers.main.image
            ),
        };
        Some(HeldChange { message, releasable: self.is_releasable() })
    }

    /// The write that marks the failure and stops its controller, if there is an old pod to keep.
    pub(super) fn hold(&self, goal: &AttemptContext<'_>, saved: ImagePlan) -> Option<Write> {
        let slot = &self.containers;
        if self.state.halt_reason.is_some() || self.pods.iter().all(|pod| self.is_updated(pod)) {
            return None;
        }
        let mut marks = self.annotations.for_hold(&slot.main.name, goal, saved)?;
        let mark = marks.upgrade.as_mut()?;
        if !slot.has_planned_images(&mark.saved, false) || !slot.has_version(&slot.main.image, goal.to) {
            return None;
        }
        let (mut fields, description) = if let Some(strategy) = &self.state.update_strategy {
            mark.hold = Some(Hold::OldTemplate { strategy: Some(strategy.clone()) });
            let on_delete = ("/spec/updateStrategy".to_owned(), json!({"type": "OnDelete"}));
            let fields = [vec![on_delete], slot.previous_image_fields(&mark.saved)].concat();
            (fields, "hold its old pods with OnDelete and the old template")
        } else {
            mark.hold = Some(Hold::Paused);
            (vec![("/spec/paused".to_owned(), json!(true))], "pause it, to hold its old pods")
        };
        fields.extend(marks.json_patch_fields(self.object.meta()));
        Some(Write::set_fields(self.object.as_ref(), fields, description.to_owned()))
    }

    /// The write that ends a hold which someone has lifted, or which no longer keeps any pod.
    pub(super) fn release(&self, goal: &AttemptContext<'_>) -> Option<Write> {
        if self.recorded_hold().is_none() || !self.is_releasable() {
            return None;
        }
        let mut marks = self.annotations.clone();
        marks.upgrade.as_mut().filter(|mark| mark.is_owned_by(goal))?.hold = Some(Hold::Lifted);
        let body = json!({"metadata": {"annotations": marks.merge_patch()}, "spec": self.lifting()});
        Some(Write::patch(self.object.as_ref(), body, "lift fleetup's hold".into()))
    }
}
