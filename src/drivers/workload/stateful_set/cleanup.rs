//! Cleanup after an attempt on a StatefulSet: restoring its update strategy, and updating the annotations.

use k8s_openapi::api::apps::v1::StatefulSetUpdateStrategy;
use serde_json::{Value, json};

use super::{StatefulSetPlan, observation::StatefulSetObservation};
use crate::{
    drivers::{
        AttemptContext,
        common::{annotations::cleanup_description, owners},
    },
    k8s::write::Write,
};

impl StatefulSetObservation {
    /// The next cleanup write, or `None` when cleanup is complete.
    pub fn next_cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<Write> {
        let plan = context.parse_saved_plan::<StatefulSetPlan>(self.set.metadata.uid.as_deref(), &self.title).ok()?;
        if failed && let Some(write) = self.apply_hold(context, plan) {
            return Some(write);
        }
        if let Some(write) = self.containers.record_admission(self.set.as_ref()) {
            return Some(write);
        }
        let mut annotations = self.annotations.clone();
        annotations.set_failed(&self.containers.main.name, context, failed);
        let mut strategy_to_restore = None;
        if self.hold.is_none() && annotations.upgrade.as_ref().is_some_and(|upgrade| upgrade.is_owned_by(context)) {
            let original = self.original_strategy();
            if !original.is_some_and(|strategy| self.would_replace_pods(strategy)) {
                strategy_to_restore = original;
                annotations.upgrade = None;
            }
        }
        if annotations == self.annotations {
            let (body, description) = owners::release_fields_patch(&self.set.metadata)?;
            return Some(Write::patch(self.set.as_ref(), body, description));
        }
        let mut body = json!({"metadata": {"annotations": annotations.merge_patch()}});
        let description = match strategy_to_restore {
            Some(strategy) => {
                body["spec"] = json!({"updateStrategy": strategy_patch(strategy, &self.strategy)});
                "put the update strategy back".to_owned()
            }
            None => cleanup_description(context, failed),
        };
        Some(Write::patch(self.set.as_ref(), body, description))
    }

    /// The write that restores the user's strategy before the attempt has ended, unless that could replace a pod.
    /// The upgrade annotation stays, for a rollback.
    pub fn restore_strategy(&self) -> Option<Write> {
        let original = self.original_strategy().filter(|original| !self.would_replace_pods(original))?;
        let body = json!({"spec": {"updateStrategy": strategy_patch(original, &self.strategy)}});
        Some(Write::patch(self.set.as_ref(), body, "put the update strategy back".to_owned()))
    }
}

/// The patch from the `current` strategy to the `original`. It removes a partition that the original does not have.
fn strategy_patch(original: &StatefulSetUpdateStrategy, current: &StatefulSetUpdateStrategy) -> Value {
    let mut patch = json!(original);
    if current.rolling_update.is_some() {
        match &original.rolling_update {
            Some(rolling) => patch["rollingUpdate"]["partition"] = json!(rolling.partition),
            None => patch["rollingUpdate"] = Value::Null,
        }
    }
    patch
}
