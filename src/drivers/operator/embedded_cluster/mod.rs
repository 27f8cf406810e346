//! The driver `embeddedCluster`. It upgrades by creating an Installation, which works only on releases up to 1.7.

mod installation;
mod next;
mod observation;
mod status;

use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::{installation::Installation, observation::EmbeddedClusterObservation};
use crate::{
    domain::{
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{
            names::short_hash,
            step::{Step, StepProgress},
            version::Version,
            wait::Wait,
        },
        upgrade::{VersionChange, attempt::Progress},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, Observation, ObserveContext, TargetObject,
        common::error::into_observation,
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::{
        scalars::{Parsed, or_empty},
        text::{FieldError, TemplateMode},
    },
};

const API_VERSION: &str = "embeddedcluster.replicated.com/v1beta1";
const DEFAULT_PICKUP_DEADLINE: Duration = Duration::from_mins(5);

/// The settings of the driver `embeddedCluster`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct EmbeddedClusterDriver {
    /// Merged over the current Installation's `spec.config`; null removes a key. A change here starts a new run.
    #[serde(deserialize_with = "or_empty")]
    config: Map<String, Value>,
    /// How long the operator may take to pick up a new Installation, before fleetup deletes it. Default: 5m.
    pickup_deadline: Option<Parsed<Duration>>,
}

#[async_trait(?Send)]
impl Driver for EmbeddedClusterDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        if self.config.contains_key("version") {
            return Err(FieldError::at("config", "the rollout sets the version; remove `version` from `config`"));
        }
        if self.pickup_deadline == Some(Parsed(Duration::ZERO)) {
            return Err(FieldError::at("pickupDeadline", "the duration must be longer than 0"));
        }
        if to.major_minor().is_none() {
            return Err(FieldError::in_version(format!(
                "{to} is not an Embedded Cluster release, such as 1.7.0+k8s-1.29"
            )));
        }
        Ok(())
    }

    /// Each upgrade creates a new Installation, so the target has a fixed name that stands for the current
    /// Installation.
    fn target(&self) -> TargetObject {
        TargetObject {
            api_version: API_VERSION.into(),
            kind: "Installation".into(),
            namespace: String::new(),
            name: "current".into(),
        }
    }

    fn run_key(&self) -> String {
        if self.config.is_empty() { String::new() } else { short_hash(&json!(self.config).to_string()) }
    }

    fn identity(&self) -> Value {
        let Self { config, pickup_deadline: _ } = self;
        json!({"config": config})
    }

    /// `config` may hold URLs.
    fn template_mode(&self, key: &str) -> TemplateMode {
        if key == "url" { TemplateMode::Url } else { TemplateMode::Text }
    }

    fn permissions(&self) -> Vec<Permission> {
        Permission::for_verbs(
            &["list", "watch", "create", "delete"],
            "embeddedcluster.replicated.com",
            "installations",
            "",
        )
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_hours(1)
    }

    fn step_deadline(&self, step: Step, rollout_deadline: Duration) -> Duration {
        if step == Step::Request {
            self.pickup_deadline.map_or(DEFAULT_PICKUP_DEADLINE, |Parsed(deadline)| deadline)
        } else {
            rollout_deadline
        }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: false, pausable: false, whole_cluster: false }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        into_observation(EmbeddedClusterObservation::read(self, context.clients.kubernetes).await)
    }
}

impl Observation for EmbeddedClusterObservation {
    fn status(&self, to: &Version, _: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        self.target_status(to)
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let done = self.installation_of(context).map_or(0, Installation::stage);
        (self.next_action(context), Progress { done, total: Installation::STAGE_COUNT })
    }

    fn step_progress(&self, context: &AttemptContext<'_>) -> StepProgress {
        StepProgress { step: Some(self.current_step(context)), ..StepProgress::default() }
    }

    fn driver_state(&self) -> Option<String> {
        self.current().map(Installation::summary)
    }

    fn cleanup(&self, context: &AttemptContext<'_>, _: bool) -> Option<CleanupAction> {
        self.next_cleanup(context).map(CleanupAction::write)
    }
}
