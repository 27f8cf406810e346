//! Cleanup after an attempt on a Deployment or a DaemonSet.

use serde_json::{Value, json};

use super::{kinds::Rolling, observation::RollingObservation};
use crate::{
    drivers::{
        AttemptContext,
        common::{annotations::REMOVE_ANNOTATIONS, container::ImagePlan, owners},
    },
    k8s::write::Write,
};

impl<K: Rolling> RollingObservation<K> {
    /// The next cleanup write, or `None` when cleanup is complete.
    pub(super) fn next_cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<Write> {
        let plan = context.parse_saved_plan::<ImagePlan>(self.object.meta().uid.as_deref(), &self.title).ok()?;
        if failed && let Some(write) = self.apply_hold(context, plan) {
            return Some(write);
        }
        if let Some(write) = self.containers.record_admission(self.object.as_ref()) {
            return Some(write);
        }
        if let Some(write) = self.release_hold(context) {
            return Some(write);
        }
        let (body, description) =
            self.annotations_patch(context, failed).or_else(|| owners::release_fields_patch(self.object.meta()))?;
        Some(Write::patch(self.object.as_ref(), body, description))
    }

    fn annotations_patch(&self, context: &AttemptContext<'_>, failed: bool) -> Option<(Value, String)> {
        // Only the upgrade annotation distinguishes fleetup's hold from a user's pause, so the annotation has to stay.
        if self.is_held() {
            return None;
        }
        self.annotations
            .cleanup_patch(&self.containers.main.name, context, failed)
            .or_else(|| self.manual_rollback_patch(context))
    }

    /// Removes the upgrade annotation after a manual rollback. Such a rollback counts as a failure of `context.to`,
    /// but leaves nothing to undo once every pod is replaced.
    fn manual_rollback_patch(&self, context: &AttemptContext<'_>) -> Option<(Value, String)> {
        if self.pods.iter().any(|pod| !self.is_updated(pod)) {
            return None;
        }
        let mut annotations = self.annotations.clone();
        annotations.upgrade.take_if(|upgrade| {
            upgrade.is_owned_by(context) && !self.containers.has_version(&upgrade.plan.main.image, context.to)
        })?;
        Some((json!({"metadata": {"annotations": annotations.merge_patch()}}), REMOVE_ANNOTATIONS.into()))
    }
}
