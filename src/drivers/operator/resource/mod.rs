//! Driver `resource`: it sets one field of any object, and judges the result by the user's expressions.

mod expression;
mod field;
mod observation;

use std::time::Duration;

use async_trait::async_trait;
use kube::api::{ApiResource, GroupVersionKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::{field::FieldPath, observation::ResourceObservation};
use crate::{
    domain::{
        spec::rollout::Capabilities,
        types::{
            names::{is_label_key, is_object_name},
            version::Version,
        },
    },
    drivers::{Driver, Observation, ObserveContext, TargetObject, common::target_ref::TargetRef, or_invalid},
    k8s::{error::ApiError, rbac::Permission},
    schema::{
        scalars::{not_blank, or_empty},
        text::{FieldError, SelectorText, TemplateMode, Text},
    },
};

/// In the expressions, `self` is the object, `to` the version, and `pods` those that `podLabel` finds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ResourceDriver {
    api_version: Text,
    kind: Text,
    /// Left out for a kind that is in none. With a selector, `"*"` stands for all.
    namespace: Option<Text>,
    name: Option<Text>,
    /// In place of `name`: each object with these labels is a target.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "not_blank")]
    selector: Option<SelectorText>,
    /// The field that holds the version, such as `spec.chart.spec.version` or `spec.sources[0].targetRevision`.
    field: Text,
    /// What to write there, with `{{ to }}` in it. Default: the version.
    value: Option<Text>,
    /// CEL: the version that runs.
    running: Text,
    /// CEL: whether it is healthy.
    ready: Text,
    /// CEL: whether the upgrade has finished.
    done: Text,
    /// CEL: whether the upgrade has failed.
    failed: Text,
    /// CEL: whether the status describes the present spec, where no observedGeneration says so.
    observed: Option<Text>,
    /// The label whose value, on the object's pods, is its name.
    pod_label: Option<Text>,
    /// What has to hold for an upgrade to start.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    requires: Vec<CelRequirement>,
    /// What makes its controller try a version again that has failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    on_retry: Option<OnRetry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Requirement")]
struct CelRequirement {
    /// CEL.
    rule: Text,
    /// What to do if it is false.
    message: Text,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct OnRetry {
    /// Annotations that each get the same new value.
    annotations: Vec<Text>,
    /// A merge patch, for the way forward.
    patch: Map<String, Value>,
}

impl ResourceDriver {
    fn here(&self) -> TargetRef<'_> {
        TargetRef { namespace: self.namespace.as_ref(), name: self.name.as_ref(), selector: self.selector.as_ref() }
    }

    fn permissions_on(&self, resource: &ApiResource) -> Vec<Permission> {
        let pods = self
            .pod_label
            .iter()
            .flat_map(|_| Permission::for_verbs(&["list", "watch"], "", "pods", self.here().namespace()));
        self.here()
            .permissions(&["list", "watch", "patch"], &resource.group, &resource.plural)
            .into_iter()
            .chain(pods)
            .collect()
    }
}

#[async_trait(?Send)]
impl Driver for ResourceDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        self.here().validate()?;
        if !self.api_version.sample().splitn(2, '/').all(is_object_name) {
            return Err(FieldError::at("apiVersion", "write it as in a manifest, such as helm.toolkit.fluxcd.io/v2"));
        }
        if self.kind.is_empty() || !self.kind.sample().chars().all(|c| c.is_ascii_alphanumeric()) {
            return Err(FieldError::at("kind", "write it as in a manifest, such as HelmRelease"));
        }
        FieldPath::parse(&self.field.sample()).map_err(|why| FieldError::at("field", why))?;
        if self.value.as_ref().is_some_and(|value| !value.sample_with(to.as_str()).contains(to.as_str())) {
            return Err(FieldError::at("value", "this would be the same for every version; put `{{ to }}` in it"));
        }
        if self.pod_label.as_ref().is_some_and(|label| !is_label_key(&label.sample()) || self.namespace.is_none()) {
            return Err(FieldError::at("podLabel", "this needs the key of a label, and a `namespace`"));
        }
        if let Some(OnRetry { annotations, patch }) = &self.on_retry
            && (!annotations.iter().all(|key| is_label_key(&key.sample()))
                || ["metadata", "status"].iter().any(|key| patch.contains_key(*key)))
        {
            return Err(FieldError::at(
                "onRetry",
                "list keys in `annotations`, and keep `metadata` and `status` out of `patch`",
            ));
        }
        let required =
            [("running", &self.running), ("ready", &self.ready), ("done", &self.done), ("failed", &self.failed)];
        let rules = self.requires.iter().map(|it| ("requires", &it.rule));
        required.into_iter().chain(self.observed.as_ref().map(|source| ("observed", source))).chain(rules).try_for_each(
            |(key, source)| {
                expression::check(&source.sample(), self.pod_label.is_some()).map_err(|why| FieldError::at(key, why))
            },
        )
    }

    fn target(&self) -> TargetObject {
        self.here().target(&self.api_version, &self.kind)
    }

    fn target_ref(&self) -> Option<TargetRef<'_>> {
        Some(self.here())
    }

    /// Without a cluster, the plural is a guess by the usual rules.
    fn identity(&self) -> Value {
        let Self {
            api_version,
            kind,
            namespace,
            name,
            selector,
            field,
            value,
            running,
            ready,
            done,
            failed,
            observed,
            pod_label,
            requires: _,
            on_retry: _,
        } = self;
        json!({
            "apiVersion": api_version, "kind": kind, "namespace": namespace, "name": name, "selector": selector,
            "field": field, "value": value, "running": running, "ready": ready, "done": done, "failed": failed,
            "observed": observed, "podLabel": pod_label,
        })
    }

    /// `onRetry.patch` may set a URL.
    fn template_mode(&self, key: &str) -> TemplateMode {
        if key == "url" { TemplateMode::Url } else { TemplateMode::Text }
    }

    fn permissions(&self) -> Vec<Permission> {
        let (group, version) = self.api_version.split_once('/').unwrap_or(("", &self.api_version));
        self.permissions_on(&ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &self.kind)))
    }

    /// It has no parts whose progress could be seen.
    fn default_deadline(&self) -> Duration {
        Duration::from_mins(30)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { pausable: false, ..Capabilities::default() }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        Ok(or_invalid(ResourceObservation::read(self, reader, context.to).await?))
    }
}
