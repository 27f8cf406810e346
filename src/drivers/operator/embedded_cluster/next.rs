//! The next action of an attempt on an Embedded Cluster, and the cleanup after the attempt.

use kube::{ResourceExt, api::ApiResource};
use serde::Deserialize;
use serde_json::json;

use super::{
    installation::Installation,
    observation::{CONFIG_ANNOTATION, EmbeddedClusterObservation, InstallationPlan, planned_name},
};
use crate::{
    domain::{
        types::{
            step::Step,
            wait::{Reason, Wait},
        },
        upgrade::progress::TargetState,
    },
    drivers::{Action, AttemptContext, Driver},
    k8s::write::{ObjectAddress, Write},
};

impl EmbeddedClusterObservation {
    pub fn next_action(&self, context: &AttemptContext<'_>) -> Action {
        let reverted =
            |message: &str| Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, message)));
        let Some(installation) = self.installation_of(context) else {
            if context.has_started {
                return reverted("someone has deleted the Installation");
            }
            return match self.current().zip(planned_name(context)) {
                Some((current, name)) => Action::start(self.create_installation(current, context, &name)),
                None => Action::gone("the cluster has no Installation any more"),
            };
        };
        let name = installation.name_any();
        if self.current().is_none_or(|current| current.name_any() != name) {
            reverted(&format!("someone has replaced Installation {name} with a newer one"))
        } else if !installation.is_picked_up() {
            // An Installation that is never picked up could do harm later. `Working`, unlike `Stale`, has a deadline.
            let message = format!("the operator has not picked up Installation {name}");
            Action::AwaitPickup(TargetState::Working(Wait::new(Reason::StaleStatus, message)))
        } else if installation.is_installed() {
            Action::done(Vec::new())
        } else if installation.has_failed() {
            Action::faulty(Reason::OperatorFailed, installation.summary_with_reason())
        } else {
            Action::working(installation.summary_with_reason())
        }
    }

    /// Creates a copy of the current Installation with the new config.
    fn create_installation(&self, current: &Installation, context: &AttemptContext<'_>, name: &str) -> Write {
        let mut spec = current.spec.clone();
        spec["config"] = self.config_for(current, context.to);
        let metadata = json!({"labels": current.labels(), "annotations": {CONFIG_ANNOTATION: self.settings.run_key()}});
        Write::create(
            ObjectAddress::new::<Installation>("", name),
            json!({"metadata": metadata, "spec": spec}),
            format!("create Installation {name}"),
        )
    }

    /// The attempt is in the step `Request` until the operator picks up the Installation that fleetup created.
    pub fn current_step(&self, context: &AttemptContext<'_>) -> Step {
        let is_adopted = matches!(InstallationPlan::deserialize(context.saved_plan), Ok(InstallationPlan::Follow(_)));
        let is_picked_up = self.installation_of(context).is_some_and(Installation::is_picked_up);
        if is_adopted || is_picked_up { Step::Rollout } else { Step::Request }
    }

    /// Deletes the Installation that fleetup created, if the operator never picked it up.
    pub fn next_cleanup(&self, context: &AttemptContext<'_>) -> Option<Write> {
        let installation = self.installation_of(context)?;
        if installation.is_picked_up() || !installation.annotations().contains_key(CONFIG_ANNOTATION) {
            return None;
        }
        let name = installation.name_any();
        // Once the older Installations are `Obsolete`, deleting this one would leave the cluster with none.
        if !self.installations.iter().any(|other| other.name_any() < name && !other.is_obsolete()) {
            return None;
        }
        let description = format!("delete Installation {name}, which was not picked up");
        Some(Write::delete_if_unchanged(&ApiResource::erase::<Installation>(&()), installation, description))
    }
}
