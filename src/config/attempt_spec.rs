//! A rollout's driver and checks for one cluster, with their templates filled in.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    checks::CheckSpec,
    domain::types::{
        cluster_identity::ClusterIdentity,
        image_digests::DigestPolicy,
        template::{self, TemplateValues},
        wait::{Reason, Wait},
    },
    drivers::{Driver, DriverSpec, ManagementAccess},
    hooks::LoadedHooks,
    k8s::{connect::kubeconfig::Endpoint, rbac::Permission, resources::admission},
    schema::text::{FieldError, TemplateMode},
};

/// The settings that are stored with an attempt, so that the attempt does not need the fleet file again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttemptSpec {
    pub endpoint: Endpoint,
    /// The cluster that the endpoint led to in preflight.
    #[serde(default)]
    pub identity: Option<ClusterIdentity>,
    /// The driver's management cluster, if it has one.
    #[serde(default)]
    pub management: Option<Endpoint>,
    pub driver: DriverSpec,
    pub checks: Vec<CheckSpec>,
    #[serde(default, skip_serializing_if = "LoadedHooks::is_empty")]
    pub hooks: LoadedHooks,
    /// Set for a driver with `pin: true`, so that the attempt needs neither its run nor a registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digests: Option<DigestPolicy>,
}

impl AttemptSpec {
    /// The name and the endpoint of the management cluster that has the target's object, if there is one.
    pub fn cluster_of_target(&self) -> Option<(&str, &Endpoint)> {
        self.driver.cluster_of_target().zip(self.management.as_ref())
    }

    /// Every permission that the attempt needs in its own cluster, except for its hooks. `discovered` replaces the
    /// driver's own list, if an observation gave one.
    pub fn permissions(&self, discovered: Option<Vec<Permission>>) -> Vec<Permission> {
        let driver = self.driver.driver();
        let mut permissions = Vec::new();
        if self.driver.cluster_of_target().is_none() {
            permissions.extend(target_permissions(driver, discovered));
        }
        permissions.extend(self.checks.iter().flat_map(|spec| spec.check().permissions()));
        permissions.extend(Permission::identity());
        if driver.capabilities().whole_cluster {
            permissions.extend(kubernetes_preflight_permissions(driver));
        }
        permissions
    }

    /// The name of the driver's management cluster, and every permission that the attempt needs there.
    pub fn management_permissions(&self, discovered: Option<Vec<Permission>>) -> Option<(&str, Vec<Permission>)> {
        let driver = self.driver.driver();
        let ManagementAccess { cluster, mut permissions, has_target } = driver.management()?;
        if has_target {
            permissions.extend(target_permissions(driver, discovered));
        }
        permissions.extend(Permission::identity());
        Some((cluster, permissions))
    }
}

/// The permissions for the target itself, its Lease and its Events.
fn target_permissions(driver: &dyn Driver, discovered: Option<Vec<Permission>>) -> Vec<Permission> {
    let mut permissions = discovered.unwrap_or_else(|| driver.permissions());
    permissions.extend(driver.target().permissions());
    permissions
}

/// The permissions that the Kubernetes preflight uses. A concern whose permission is missing is unknown, and can be
/// waived.
fn kubernetes_preflight_permissions(driver: &dyn Driver) -> Vec<Permission> {
    let mut permissions = vec![
        Permission::for_verbs(&["list"], "", "nodes", ""),
        Permission::for_verbs(&["list"], "policy", "poddisruptionbudgets", ""),
        Permission::for_verbs(&["get"], "", "/metrics", ""),
    ];
    // These show what admission and overlapping disruption budgets would do to a drain.
    if driver.respects_disruption_budgets() {
        for (_, plural) in admission::KINDS {
            permissions.push(Permission::for_verbs(&["list"], admission::GROUP, plural, ""));
        }
        permissions.push(Permission::for_verbs(&["list"], "", "pods", ""));
        permissions.push(Permission::for_verbs(&["create"], "", "pods/eviction", ""));
    }
    Permission::optional(permissions.concat())
}

/// Fills in the templates of every string in `value`. `key` is the innermost key that holds it.
fn fill(
    key: &str,
    value: &mut Value,
    values: TemplateValues<'_>,
    mode_of: &dyn Fn(&str) -> TemplateMode,
) -> Result<(), Wait> {
    match value {
        Value::String(text) => {
            let rendered = match mode_of(key) {
                TemplateMode::Text => template::render(text, values, "+"),
                TemplateMode::Url => template::render(text, values, "%2B"),
                TemplateMode::KeepVersions => template::render_cluster(text, values),
            };
            *text = rendered.map_err(invalid)?;
        }
        Value::Array(items) => {
            for item in items {
                fill(key, item, values, mode_of)?;
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                fill(key, field, values, mode_of)?;
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
    Ok(())
}

fn render<T>(spec: &T, values: TemplateValues<'_>, mode_of: &dyn Fn(&str) -> TemplateMode) -> Result<T, Wait>
where
    T: Serialize + DeserializeOwned,
{
    let mut value = json!(spec);
    fill("", &mut value, values, mode_of)?;
    T::deserialize(&value).map_err(invalid)
}

fn invalid(error: impl ToString) -> Wait {
    Wait::new(Reason::Invalid, error.to_string())
}

fn invalid_field(error: FieldError) -> Wait {
    invalid(format!("{}: {}", error.key.unwrap_or("version"), error.message))
}

/// The driver's settings for one cluster and version, validated again with the values filled in.
pub fn render_driver(spec: &DriverSpec, values: TemplateValues<'_>) -> Result<DriverSpec, Wait> {
    let rendered = render(spec, values, &|key| spec.driver().template_mode(key))?;
    rendered.validate(values.to).map_err(invalid_field)?;
    Ok(rendered)
}

/// The check's settings for one cluster and version, validated again with the values filled in.
pub fn render_check(spec: &CheckSpec, values: TemplateValues<'_>) -> Result<CheckSpec, Wait> {
    let rendered = render(spec, values, &|key| spec.check().template_mode(key))?;
    rendered.check().validate().map_err(invalid_field)?;
    Ok(rendered)
}
