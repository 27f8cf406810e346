//! Driver `embeddedCluster`. An upgrade is a new Installation, which only releases up to 1.7 act on.

mod installation;
mod observation;

use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::observation::EmbeddedClusterObservation;
use crate::{
    domain::{
        spec::rollout::Capabilities,
        types::{names::short_hash, step::Step, version::Version},
    },
    drivers::{Driver, Observation, ObserveContext, TargetObject, common::target_ref::not_served, or_invalid},
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, if_served},
    },
    schema::{
        scalars::{Parsed, or_empty},
        text::{FieldError, TemplateMode},
    },
};

const API_VERSION: &str = "embeddedcluster.replicated.com/v1beta1";
const PICKUP_DEADLINE: Duration = Duration::from_mins(5);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct EmbeddedClusterDriver {
    /// Merged over the current Installation's `spec.config`; null removes a key. A change to it starts a new run.
    #[serde(deserialize_with = "or_empty")]
    config: Map<String, Value>,
    /// How long the operator may take to pick a new Installation up, before it is deleted. Default: 5m.
    pickup_deadline: Option<Parsed<Duration>>,
}

#[async_trait(?Send)]
impl Driver for EmbeddedClusterDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        if self.config.contains_key("version") {
            return Err(FieldError::at("config", "the version is the rollout's; take it out of `config`"));
        }
        if self.pickup_deadline == Some(Parsed(Duration::ZERO)) {
            return Err(FieldError::at("pickupDeadline", "0 leaves no time at all"));
        }
        to.major_minor()
            .map(drop)
            .ok_or_else(|| FieldError::in_version(format!("{to} is not a release, such as 1.7.0+k8s-1.29")))
    }

    /// Each upgrade has an Installation of its own, so the target is whichever is the current one.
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

    fn step_deadline(&self, segment: Step, usual: Duration) -> Duration {
        if segment == Step::Request { self.pickup_deadline.map_or(PICKUP_DEADLINE, |Parsed(own)| own) } else { usual }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: false, pausable: false, whole_cluster: false }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        let all = if_served(reader.list("", Filter::All).await)?.ok_or_else(|| not_served("Installation", API_VERSION));
        Ok(or_invalid(all.map(|all| EmbeddedClusterObservation { settings: self.clone(), installations: all })))
    }
}
