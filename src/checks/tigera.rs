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
        resources::custom::{Conditions, custom_resource, nested_objects},
    },
    schema::{
        scalars::or_empty,
        text::{FieldError, Text},
    },
};

custom_resource!(TigeraStatus("operator.tigera.io", "v1", "tigerastatuses") { status: TigeraConditions });
custom_resource!(TigeraInstallation("operator.tigera.io", "v1", "installations", kind = "Installation") {});

nested_objects! {
    TigeraConditions { conditions: Conditions }
}

/// Fails while a component of Calico is degraded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct TigeraCheck {
    /// The component's name in `fleetup why` and in metrics. Default: `tigera`.
    name: Option<Text>,
    /// TigeraStatus objects, by name. Default: all in the cluster.
    #[serde(default, deserialize_with = "or_empty")]
    components: Vec<Text>,
    /// When the check gates an upgrade. Default: always.
    when: Option<Vec<When>>,
}

impl TigeraCheck {
    async fn try_read(&self, reader: &mut Reader) -> Result<CheckReading, ApiError> {
        let mut statuses = if_served(reader.list::<TigeraStatus>("", Filter::All).await)?.unwrap_or_default();
        let missing = self.components.iter().find(|name| statuses.iter().all(|status| status.name_any() != ***name));
        if missing.is_some() || statuses.is_empty() {
            let name = missing.map_or("at all", |name| name);
            let known = short_list(statuses.iter().map(|status| status.name_any()));
            return Ok(unknown(format!("there is no TigeraStatus {name}; there are: {known}")));
        }
        statuses.retain(|status| {
            self.components.is_empty() || self.components.iter().any(|name| **name == status.name_any())
        });
        let mut reading = CheckReading::default();
        for object in statuses {
            let name = object.name_any();
            let conditions = &object.status.conditions;
            let available = conditions.get("Available").filter(|condition| condition.status != "Unknown");
            // `Available` can stay true beside `Degraded` or `Progressing`, so it is tested last.
            if let Some(degraded) = conditions.if_true("Degraded") {
                reading.failing.push(format!("{name} has {degraded}"));
            } else if let Some(progressing) = conditions.if_true("Progressing").or(conditions.if_false("Available")) {
                reading.progressing.push(format!("{name} has {progressing}"));
            } else if available.is_none() {
                reading.merge(unknown(format!("TigeraStatus {name} does not say whether it is available")));
            } else if name == "calico"
                && is_status_stale(available.and_then(|condition| condition.observed_generation), reader).await?
            {
                let message = "calico: the operator has not yet seen the latest change to its Installation".to_owned();
                reading.merge(CheckReading {
                    progressing: vec![message.clone()],
                    stale: vec![message],
                    ..CheckReading::default()
                });
            }
        }
        Ok(reading)
    }
}

/// A TigeraStatus has no heartbeat, so the Installation's generation is the only sign that the status is out of date.
/// The permission to read the Installation is optional.
async fn is_status_stale(observed_generation: Option<i64>, reader: &mut Reader) -> Result<bool, ApiError> {
    match reader.get::<TigeraInstallation>("", "default").await {
        Err(error) if matches!(error.kind, ErrorKind::Forbidden | ErrorKind::NotFound) => Ok(false),
        read => Ok(read?.is_some_and(|installation| {
            observed_generation.is_some() && observed_generation < installation.metadata.generation
        })),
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
