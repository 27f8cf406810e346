//! The objects of a rendered chart. Only their names and a few facts are kept, because a manifest holds Secrets.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use serde_json::Value;

use crate::schema::yaml::untyped_options;

const FLUX_NAME_LABEL: &str = "helm.toolkit.fluxcd.io/name";
const FLUX_NAMESPACE_LABEL: &str = "helm.toolkit.fluxcd.io/namespace";

/// The parser's message is left out, because it may quote a Secret.
#[derive(Debug, thiserror::Error)]
#[error("the rendered chart is not valid YAML, at line {line}")]
pub struct ChartManifestError {
    line: u64,
}

/// One object of a rendered chart.
#[derive(Clone, Debug)]
pub struct ManifestObject {
    pub api_version: String,
    pub kind: String,
    /// The release's namespace unless the object names another, also for a cluster-scoped kind.
    pub namespace: String,
    pub name: String,
    /// Changes when the object does. It is never stored.
    hash: u64,
    /// The images of the pod template, by container.
    pub images: BTreeMap<String, String>,
    /// Whether the workload's controller would leave some pods on their old template.
    pub leaves_old_pods: bool,
    /// The kind and the name of the role that a binding grants.
    pub role_ref: Option<(String, String)>,
    /// The HelmRelease through which Flux has installed the object, as `namespace/name`.
    pub flux_owner: Option<String>,
}

/// Parses YAML documents as leniently as Helm does, which accepts a key that occurs twice.
pub fn parse_documents(yaml: &str) -> Result<Vec<Value>, ChartManifestError> {
    let mut options = untyped_options();
    options.duplicate_keys = serde_saphyr::DuplicateKeyPolicy::LastWins;
    serde_saphyr::from_multiple_with_options(yaml, options)
        .map_err(|error| ChartManifestError { line: error.location().map_or(0, |location| location.line()) })
}

/// The objects in a manifest, with each `List` replaced by its items.
pub fn parse_objects(yaml: &str) -> Result<Vec<Value>, ChartManifestError> {
    let mut objects = Vec::new();
    for mut document in parse_documents(yaml)? {
        let Some(kind) = document["kind"].as_str() else { continue };
        if kind.ends_with("List") && document["items"].is_array() {
            objects.extend(document["items"].as_array_mut().map(std::mem::take).unwrap_or_default());
        } else {
            objects.push(document);
        }
    }
    Ok(objects)
}

pub fn parse(yaml: &str, release_namespace: &str) -> Result<Vec<ManifestObject>, ChartManifestError> {
    Ok(parse_objects(yaml)?.iter().map(|object| ManifestObject::new(object, release_namespace)).collect())
}

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(String::from)
}

impl ManifestObject {
    fn new(object: &Value, release_namespace: &str) -> Self {
        let metadata = &object["metadata"];
        let spec = &object["spec"];
        let mut images = BTreeMap::new();
        for list in ["containers", "initContainers"] {
            for container in spec["template"]["spec"][list].as_array().into_iter().flatten() {
                images.extend(text(&container["name"]).zip(text(&container["image"])));
            }
        }
        let strategy = &spec["updateStrategy"];
        let has_partition = strategy["rollingUpdate"]["partition"].as_u64().is_some_and(|partition| partition > 0);
        let flux_label = |key: &str| text(&metadata["labels"][key]);
        let mut hasher = DefaultHasher::new();
        object.hash(&mut hasher);
        Self {
            api_version: text(&object["apiVersion"]).unwrap_or_default(),
            kind: text(&object["kind"]).unwrap_or_default(),
            namespace: text(&metadata["namespace"]).unwrap_or_else(|| release_namespace.to_owned()),
            name: text(&metadata["name"]).unwrap_or_default(),
            hash: hasher.finish(),
            images,
            leaves_old_pods: strategy["type"] == "OnDelete" || has_partition || spec["paused"] == true,
            role_ref: text(&object["roleRef"]["kind"]).zip(text(&object["roleRef"]["name"])),
            flux_owner: flux_label(FLUX_NAME_LABEL)
                .map(|name| format!("{}/{name}", flux_label(FLUX_NAMESPACE_LABEL).unwrap_or_default())),
        }
    }

    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    pub fn is_kind(&self, group: &str, kind: &str) -> bool {
        self.group() == group && self.kind == kind
    }

    pub fn is_workload(&self) -> bool {
        ["Deployment", "StatefulSet", "DaemonSet"].iter().any(|kind| self.is_kind("apps", kind))
    }

    /// Whether both are the same object in a cluster, whatever their API versions and their content.
    pub fn is_same_object(&self, other: &Self) -> bool {
        self.is_kind(other.group(), &other.kind) && self.namespace == other.namespace && self.name == other.name
    }

    /// Such as `Deployment cart`, or `Role kube-system/cart` outside the release's namespace.
    pub fn title(&self, release_namespace: &str) -> String {
        if self.namespace == release_namespace {
            format!("{} {}", self.kind, self.name)
        } else {
            format!("{} {}/{}", self.kind, self.namespace, self.name)
        }
    }
}

/// One line for each object that differs between two manifests, such as `change Deployment cart`.
pub fn describe_changes(before: &[ManifestObject], after: &[ManifestObject], release_namespace: &str) -> Vec<String> {
    let mut changes = Vec::new();
    for object in after {
        match before.iter().find(|old| old.is_same_object(object)) {
            None => changes.push(format!("add {}", object.title(release_namespace))),
            Some(old) if old.hash != object.hash => changes.push(format!("change {}", object.title(release_namespace))),
            Some(_) => {}
        }
    }
    for old in before.iter().filter(|old| !after.iter().any(|object| object.is_same_object(old))) {
        changes.push(format!("delete {}", old.title(release_namespace)));
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEFORE: &str = "---
# Source: cart/templates/empty.yaml
---
apiVersion: v1
kind: ConfigMap
metadata: {name: ports, labels: {app: cart, app: cart}}
data: {9000: shop/cart, on: \"yes\"}
---
apiVersion: v1
kind: List
items:
  - {apiVersion: apps/v1, kind: Deployment, metadata: {name: cart}, spec: {replicas: 1}}
  - {apiVersion: v1, kind: Service, metadata: {name: cart, namespace: edge}}
";

    #[test]
    fn a_manifest_may_have_lists_empty_documents_numeric_keys_and_repeated_keys() {
        let titles: Vec<_> = parse(BEFORE, "shop").unwrap().iter().map(|object| object.title("shop")).collect();
        assert_eq!(titles, ["ConfigMap ports", "Deployment cart", "Service edge/cart"]);
    }

    #[test]
    fn changes_name_the_objects_and_not_their_content() {
        let after = BEFORE.replace("replicas: 1", "replicas: 2").replace("kind: Service", "kind: Secret");
        assert_eq!(
            describe_changes(&parse(BEFORE, "shop").unwrap(), &parse(&after, "shop").unwrap(), "shop"),
            ["change Deployment cart", "add Secret edge/cart", "delete Service edge/cart"]
        );
    }
}
