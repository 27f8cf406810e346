//! A rollout's driver and checks, for one cluster.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    checks::CheckSpec,
    domain::types::{
        cluster_identity::Identity,
        template::{self, Values},
        wait::{Reason, Wait},
    },
    drivers::DriverSpec,
    k8s::{connect::kubeconfig::Endpoint, rbac::Permission},
    preflight::kubernetes,
    schema::text::Mistake,
};

/// What an attempt keeps, with every template filled in, so that it does not need the fleet file again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub endpoint: Endpoint,
    /// The cluster that the endpoint led to in preflight.
    #[serde(default)]
    pub identity: Option<Identity>,
    #[serde(default)]
    pub management: Option<Endpoint>,
    pub driver: DriverSpec,
    pub checks: Vec<CheckSpec>,
}

impl Job {
    /// `discovered` are the driver's, if a read has shown which it needs.
    pub fn permissions(&self, discovered: Option<Vec<Permission>>) -> Vec<Permission> {
        let driver = self.driver.driver();
        let checks = self.checks.iter().flat_map(|spec| spec.check().permissions());
        discovered
            .unwrap_or_else(|| driver.permissions())
            .into_iter()
            .chain(driver.target().permissions())
            .chain(checks)
            .chain(Permission::identity())
            .chain(driver.nature().whole_cluster.then(|| kubernetes::permissions(driver)).into_iter().flatten())
            .collect()
    }
}

fn fill(key: &str, value: &mut Value, values: Values<'_>) -> Result<(), String> {
    match value {
        // The driver `command` fills in the versions when it knows which way it goes.
        Value::String(text) if matches!(key, "upgrade" | "rollback") => *text = template::render_cluster(text, values)?,
        Value::String(text) => *text = template::render(text, values, if key == "url" { "%2B" } else { "+" })?,
        Value::Array(items) => items.iter_mut().try_for_each(|item| fill(key, item, values))?,
        Value::Object(fields) => fields.iter_mut().try_for_each(|(key, field)| fill(key, field, values))?,
        _ => {}
    }
    Ok(())
}

fn rendered<T>(spec: &T, values: Values<'_>, validate: impl Fn(&T) -> Result<(), Mistake>) -> Result<T, Wait>
where
    T: Serialize + for<'de> Deserialize<'de>,
{
    let invalid = |message: String| Wait::new(Reason::Invalid, message);
    let mut value = json!(spec);
    fill("", &mut value, values).map_err(invalid)?;
    let spec = serde_json::from_value(value).map_err(|error| invalid(error.to_string()))?;
    validate(&spec).map_err(|mistake| invalid(format!("{}: {}", mistake.key.unwrap_or("version"), mistake.message)))?;
    Ok(spec)
}

pub fn render_driver(spec: &DriverSpec, values: Values<'_>) -> Result<DriverSpec, Wait> {
    rendered(spec, values, |spec| spec.validate(values.to))
}

pub fn render_check(spec: &CheckSpec, values: Values<'_>) -> Result<CheckSpec, Wait> {
    rendered(spec, values, |spec| spec.check().validate())
}
