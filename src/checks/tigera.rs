//! Check `tigera`: Calico's health, as its operator reports it.

use async_trait::async_trait;
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Check, CheckSettings, When, unknown};
use crate::{
    domain::{health::CheckReading, types::names::short_list},
    k8s::{
        error::{ApiError, ErrorKind},
        rbac::Permission,
        read::{Filter, Reader, if_served},
        resources::custom::{Conditions, custom_resource, parts},
    },
    schema::{
        scalars::or_empty,
        text::{FieldError, Text},
    },
};

custom_resource!(TigeraStatus("operator.tigera.io", "v1", "tigerastatuses") { status: Status });
custom_resource!(Installation("operator.tigera.io", "v1", "installations") {});

parts! {
    Status { conditions: Conditions }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct TigeraCheck {
    /// The component's name in `why` and in metrics. Default: `tigera`.
    name: Option<Text>,
    /// TigeraStatus objects, by name. Default: all that there are.
    #[serde(default, deserialize_with = "or_empty")]
    components: Vec<Text>,
    /// When the check gates an upgrade. Default: always.
    when: Option<Vec<When>>,
}

impl TigeraCheck {
    async fn try_read(&self, reader: &mut Reader) -> Result<CheckReading, ApiError> {
        let mut all = if_served(reader.list::<TigeraStatus>("", Filter::All).await)?.unwrap_or_default();
        let missing = self.components.iter().find(|name| all.iter().all(|it| it.name_any() != ***name));
        if missing.is_some() || all.is_empty() {
            let (name, known) = (missing.map_or("at all", |name| name), short_list(all.iter().map(|it| it.name_any())));
            return Ok(unknown(format!("there is no TigeraStatus {name}; there are: {known}")));
        }
        all.retain(|it| self.components.is_empty() || self.components.iter().any(|name| **name == it.name_any()));
        let mut reading = CheckReading::default();
        for object in all {
            let (name, conditions) = (object.name_any(), &object.status.conditions);
            let available = conditions.get("Available").filter(|it| it.status != "Unknown");
            // `Available` can stay true beside the other two, so it comes last.
            if let Some(degraded) = conditions.if_true("Degraded") {
                reading.failing.push(format!("{name} has {degraded}"));
            } else if let Some(moving) = conditions.if_true("Progressing").or(conditions.if_false("Available")) {
                reading.progressing.push(format!("{name} has {moving}"));
            } else if available.is_none() {
                reading.merge(unknown(format!("TigeraStatus {name} does not say whether it is available")));
            } else if name == "calico" && is_behind(available.and_then(|it| it.observed_generation), reader).await? {
                let lag = "calico: the operator has not yet seen the latest change to its Installation".to_owned();
                reading.merge(CheckReading {
                    progressing: vec![lag.clone()],
                    stale: vec![lag],
                    ..CheckReading::default()
                });
            }
        }
        Ok(reading)
    }
}

/// The status has no heartbeat; this is the one sign that it is out of date. The permission for it is optional.
async fn is_behind(observed: Option<i64>, reader: &mut Reader) -> Result<bool, ApiError> {
    match reader.get::<Installation>("", "default").await {
        Err(error) if matches!(error.kind, ErrorKind::Forbidden | ErrorKind::NotFound) => Ok(false),
        read => Ok(read?.is_some_and(|it| observed.is_some() && observed < it.metadata.generation)),
    }
}

impl CheckSettings for TigeraCheck {
    fn name_mut(&mut self) -> &mut Option<Text> {
        &mut self.name
    }

    fn when(&self) -> Option<&[When]> {
        self.when.as_deref()
    }
}

#[async_trait(?Send)]
impl Check for TigeraCheck {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("tigera")
    }

    fn validate(&self) -> Result<(), FieldError> {
        self.components.iter().try_for_each(|name| name.validate_name("components"))
    }

    fn permissions(&self) -> Vec<Permission> {
        let read = |resource| Permission::for_verbs(&["list", "watch"], "operator.tigera.io", resource, "");
        [read("tigerastatuses"), Permission::optional(Permission::on_object("default", read("installations")))].concat()
    }

    fn is_watchable(&self) -> bool {
        true
    }

    async fn read(&self, reader: &mut Reader) -> CheckReading {
        self.try_read(reader).await.unwrap_or_else(|error| CheckReading::unknown(error.wait()))
    }
}
