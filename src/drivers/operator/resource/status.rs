//! The status of the driver `resource`'s object outside an attempt, and the plan for upgrading it.

use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    expression::ExpressionError,
    observation::{ResourceObservation, ResourcePlan},
};
use crate::domain::{
    health::{Instance, InstanceState},
    reconcile::target_status::{TargetStatus, VersionPosition},
    types::{
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::VersionChange,
};

impl ResourceObservation {
    pub fn target_status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let evaluation = self.evaluate(to).map_err(|error| self.unknown(&error))?;
        let running = &evaluation.running;
        let upgrade = self.annotations.upgrade.as_ref();
        let unfinished = upgrade.filter(|upgrade| !upgrade.is_rollback && upgrade.plan.value == self.current_value);
        // A rollback restores the field's previous text exactly.
        let rollback_value = last_change
            .filter(|last| last.from == *to)
            .and_then(|last| ResourcePlan::deserialize(&*last.saved_plan).ok())
            .filter(|plan| plan.value == self.current_value)
            .map(|plan| plan.previous);
        let is_rollback = rollback_value.is_some();
        let value = rollback_value.unwrap_or(self.wanted_value.clone());
        let is_set = self.current_value == value;
        let set_to =
            self.version_in(&self.current_value, to).filter(Version::is_safe_to_interpolate).unwrap_or(running.clone());
        let position = if !is_set {
            VersionPosition::OtherVersion
        } else if running == to {
            VersionPosition::OnVersion
        } else {
            VersionPosition::Moving { since: unfinished.map(|upgrade| upgrade.started_at) }
        };
        let previous = match unfinished {
            _ if !is_set => self.current_value.clone(),
            Some(upgrade) => upgrade.plan.previous.clone(),
            None => self.wanted_value.replace(to.as_str(), running.as_str()),
        };
        let is_settled = if is_set { evaluation.is_done } else { set_to == *running };
        let not_ready = if evaluation.is_ready && is_settled {
            None
        } else {
            Some(Wait::new(Reason::Unhealthy, format!("{} is not ready{}", self.title, self.not_ready_detail())))
        };
        let stale = self.stale_reason(to).map(|message| Wait::new(Reason::StaleStatus, message));
        Ok(TargetStatus {
            uid: self.object.uid().unwrap_or_default(),
            from: if is_set { running.clone() } else { set_to.clone() },
            instances: stale.is_none().then(|| self.instances(not_ready.as_ref(), to)),
            set_by: self.version_manager(),
            is_previous_version: unfinished.is_some_and(|upgrade| upgrade.plan.previous == value),
            unhealthy: stale.or(not_ready),
            blockers: self.blockers(to, !is_set && !is_rollback),
            failure_annotation: self.annotations.failed.get(&*self.settings.field).cloned(),
            saved_plan: json!(ResourcePlan { previous, value, status_hash: None }),
            set_to,
            ..TargetStatus::healthy(position, running)
        })
    }

    fn unknown(&self, error: &ExpressionError) -> Wait {
        Wait::new(Reason::CheckUnknown, format!("{}: {error}", self.title))
    }

    /// `is_new_value` says that the upgrade would write text that the field has not had before.
    fn blockers(&self, to: &Version, is_new_value: bool) -> Vec<Wait> {
        let mut blockers = Vec::new();
        // An attempt keeps its settings, so a broken `failed` could not be fixed after the start write.
        if let Err(error) = self.evaluate_failed(to) {
            blockers.push(self.unknown(&error));
        }
        if is_new_value && !self.changes_only_version(to) {
            let message = format!(
                "{} has {} in {}, and {} would change more than the version; make `value` match the field's text",
                self.title, self.current_value, self.settings.field, self.wanted_value
            );
            blockers.push(Wait::new(Reason::Invalid, message));
        }
        for requirement in &self.settings.requires {
            match self.scope.evaluate_bool("requires", &requirement.rule, to) {
                Ok(true) => {}
                Ok(false) => {
                    blockers.push(Wait::new(Reason::Invalid, format!("{}: {}", self.title, requirement.message)))
                }
                Err(error) => blockers.push(self.unknown(&error)),
            }
        }
        blockers
    }

    /// Whether the field's current and wanted text differ only in the version.
    fn changes_only_version(&self, to: &Version) -> bool {
        match self.version_in(&self.current_value, to) {
            Some(version) if self.settings.value.is_some() && !version.is_safe_to_interpolate() => false,
            Some(version) => !version.loses_variant_to(to),
            None => false,
        }
    }

    /// The object's pods, and one instance for the object itself. `not_ready` comes from the user's expressions.
    fn instances(&self, not_ready: Option<&Wait>, to: &Version) -> Vec<Instance> {
        let state = match not_ready {
            None => InstanceState::Ready,
            Some(wait) if self.is_reconciling() && !self.has_failed(to) => {
                InstanceState::Starting(wait.message.clone())
            }
            Some(wait) => InstanceState::Failing(wait.message.clone()),
        };
        self.pods.iter().cloned().chain([Instance::named(&self.title, state)]).collect()
    }

    /// Whether the controller is still working, judged by the conventional conditions or by a pod that is starting.
    fn is_reconciling(&self) -> bool {
        let shows_progress = |condition: &Value| match condition["type"].as_str() {
            Some("Reconciling" | "Progressing") => condition["status"] == "True",
            Some("Ready") => condition["status"] == "Unknown",
            _ => false,
        };
        // Flux keeps reporting `Reconciling` after a failure.
        let has_error =
            self.conditions().any(|condition| condition["type"] == "Ready" && condition["status"] == "False");
        (self.conditions().any(shows_progress) && !has_error)
            || self.object.data["status"]["health"]["status"] == "Progressing"
            || self.pods.iter().any(|pod| matches!(pod.state, InstanceState::Starting(_)))
    }
}
