//! The CRDs in a chart's `crds` folder, which Helm installs once and never upgrades.

use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionSpec,
};
use kube::api::{ApiResource, DynamicObject};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::{
    cli,
    inputs::{ChartInputs, HelmCommands},
    manifest,
};
use crate::{
    clients::Clients,
    domain::types::wait::{Reason, Wait},
    drivers::Effect,
    k8s::{
        error::ApiError,
        read::{Filter, Reader},
        write::{ObjectAddress, Write},
    },
};

/// One CRD of a chart.
pub struct ChartCrd {
    pub name: String,
    object: Value,
}

fn resource() -> ApiResource {
    ApiResource::erase::<CustomResourceDefinition>(&())
}

/// The CRDs of the chart and of its enabled subcharts. `kube_version` has to satisfy the chart's `kubeVersion`.
pub async fn render(
    commands: &HelmCommands,
    inputs: &ChartInputs,
    kube_version: &str,
) -> Result<Vec<Arc<ChartCrd>>, Wait> {
    let Some(chart) = inputs.chart.crds_file() else { return Ok(Vec::new()) };
    let program = commands.template(chart, &inputs.values_files, &["--include-crds", "--kube-version", kube_version]);
    let yaml = cli::run("render the chart's CRDs", &program).await?;
    let invalid = |cause: String| Wait::new(Reason::Invalid, format!("cannot read the chart's CRDs: {cause}"));
    let parsed = spawn_blocking(move || manifest::parse_objects(&String::from_utf8_lossy(&yaml))).await;
    let objects = parsed.map_err(|error| invalid(error.to_string()))?.map_err(|error| invalid(error.to_string()))?;
    let mut crds = Vec::new();
    for object in objects.into_iter().filter(|object| object["kind"] == "CustomResourceDefinition") {
        let name = object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        crds.push(Arc::new(ChartCrd { name, object }));
    }
    Ok(crds)
}

impl ChartCrd {
    /// The plural, and whether the kind is namespaced, if this CRD defines the kind.
    pub fn defines(&self, group: &str, kind: &str) -> Option<(String, bool)> {
        let spec = &self.object["spec"];
        if spec["group"] != group || spec["names"]["kind"] != kind {
            return None;
        }
        Some((spec["names"]["plural"].as_str()?.to_owned(), spec["scope"] == "Namespaced"))
    }
}

/// A chart's CRD, and the cluster's CRD of the same name.
pub struct ComparedCrd {
    pub crd: Arc<ChartCrd>,
    installed: Option<Arc<DynamicObject>>,
}

impl ComparedCrd {
    pub async fn read_all(crds: &[Arc<ChartCrd>], reader: &mut Reader) -> Result<Vec<Self>, ApiError> {
        let mut compared = Vec::new();
        for crd in crds {
            let installed = reader.list_any(&resource(), "", Filter::Name(crd.name.clone())).await?.pop();
            compared.push(Self { crd: crd.clone(), installed });
        }
        Ok(compared)
    }

    pub fn is_new(&self) -> bool {
        self.installed.is_none()
    }

    pub fn differs(&self) -> bool {
        self.installed.as_ref().is_none_or(|installed| !is_same_spec(&self.crd.object["spec"], &installed.data["spec"]))
    }

    /// Whether the API server serves the kind, so that Helm can create objects of it.
    pub fn is_established(&self) -> bool {
        let conditions =
            self.installed.as_ref().and_then(|installed| installed.data["status"]["conditions"].as_array());
        conditions.into_iter().flatten().any(|found| found["type"] == "Established" && found["status"] == "True")
    }

    /// Creates the CRD, or merges it into the cluster's, which keeps an injected `caBundle`.
    pub fn apply(&self) -> ApplyCrd {
        let ChartCrd { name, object } = self.crd.as_ref();
        let mut body = json!({"metadata": {}, "spec": object["spec"]});
        for key in ["labels", "annotations"] {
            if object["metadata"][key].is_object() {
                body["metadata"][key] = object["metadata"][key].clone();
            }
        }
        let write = match &self.installed {
            Some(installed) => {
                Write::merge_dynamic(&resource(), installed.as_ref(), body, format!("update CRD {name}"))
            }
            None => {
                let address = ObjectAddress { resource: resource(), namespace: String::new(), name: name.clone() };
                Write::create(address, body, format!("create CRD {name}"))
            }
        };
        ApplyCrd { write, result_key: self.result_key() }
    }

    /// The key under which an attempt records that it has applied this CRD.
    pub fn result_key(&self) -> String {
        format!("crd/{}", self.crd.name)
    }
}

/// Applies a CRD once in an attempt, even if admission changes what was written.
#[derive(Debug)]
pub struct ApplyCrd {
    write: Write,
    result_key: String,
}

#[async_trait(?Send)]
impl Effect for ApplyCrd {
    fn description(&self) -> &str {
        &self.write.description
    }

    fn idempotency_key(&self) -> String {
        self.write.idempotency_key()
    }

    async fn send(&self, clients: &Clients<'_>) -> Result<Value, ApiError> {
        self.write.send(clients.kubernetes.client()).await?;
        Ok(Value::Bool(true))
    }

    fn result_key(&self) -> Option<&str> {
        Some(&self.result_key)
    }

    fn as_kubernetes_write(&self) -> Option<&Write> {
        Some(&self.write)
    }
}

/// The API server adds defaults to everything but `versions`, so elsewhere only the chart's fields are compared.
fn is_same_spec(wanted: &Value, installed: &Value) -> bool {
    let (Some(wanted), Some(installed)) = (normalize(wanted), normalize(installed)) else { return false };
    let mut merged = installed.clone();
    json_patch::merge(&mut merged, &wanted);
    merged == installed
}

/// The spec as the API server would store it: without unknown fields and zero values.
fn normalize(spec: &Value) -> Option<Value> {
    let mut spec = json!(CustomResourceDefinitionSpec::deserialize(spec).ok()?);
    remove_zero_values(&mut spec);
    Some(spec)
}

fn remove_zero_values(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            // Within a schema these are data, in which `false` and `0` have a meaning.
            let is_data = |key: &str| ["default", "minimum", "maximum", "enum"].contains(&key);
            let zero_values = [json!(null), json!(false), json!(""), json!([]), json!(0)];
            fields.retain(|key, field| is_data(key) || !zero_values.contains(field));
            fields.retain(|key, field| key != "properties" || *field != json!({}));
            fields.values_mut().for_each(remove_zero_values);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_zero_values),
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(properties: Value, extra: Value) -> Value {
        let schema = json!({"openAPIV3Schema": {"type": "object", "properties": properties}});
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema});
        let mut spec = json!({"group": "shop.test", "scope": "Namespaced", "names": {"kind": "Cart", "plural": "carts"}, "versions": [version]});
        json_patch::merge(&mut spec, &extra);
        spec
    }

    #[test]
    fn the_servers_defaults_are_no_change_but_a_removed_or_altered_field_is() {
        let size = json!({"type": "integer", "minimum": 1});
        let defaults = json!({"conversion": {"strategy": "None"}, "names": {"listKind": "CartList"}});
        let installed = spec(json!({"size": size, "note": {"type": "string"}}), defaults);
        let written_size = json!({"type": "integer", "minimum": 1.0, "nullable": false});
        let same = json!({"size": written_size, "note": {"type": "string", "required": []}});
        assert!(is_same_spec(&spec(same, json!({"preserveUnknownFields": false})), &installed));
        assert!(!is_same_spec(&spec(json!({"size": size}), json!({})), &installed));
        let altered = json!({"size": {"type": "integer", "minimum": 0}, "note": {"type": "string"}});
        assert!(!is_same_spec(&spec(altered, json!({})), &installed));
    }
}
