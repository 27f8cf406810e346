//! The driver `resource`. It sets one field of any object, and judges the result by the user's CEL expressions.

mod expression;
mod field;
mod next;
mod observation;
mod status;

use std::time::Duration;

use async_trait::async_trait;
use kube::api::{ApiResource, GroupVersionKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::{field::VersionField, observation::ResourceObservation};
use crate::{
    domain::{
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{
            names::{is_label_key, is_object_name},
            version::Version,
            wait::Wait,
        },
        upgrade::{VersionChange, attempt::Progress, orphan::OrphanEvidence},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, ManagementAccess, Observation, ObserveContext, TargetObject,
        common::{error::into_observation, owners, target_ref::TargetRef},
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::{
        scalars::{not_blank, or_empty},
        text::{FieldError, SelectorText, TemplateMode, Text},
    },
};

/// The settings of the driver `resource`. In the expressions, `self` is the object, `to` is the version, and `pods`
/// are the pods that `podLabel` finds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ResourceDriver {
    /// The cluster that has the object, by its name in the fleet. Default: the cluster that is being upgraded.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "not_blank")]
    management: Option<Text>,
    /// The object's apiVersion, as in a manifest.
    api_version: Text,
    /// The object's kind.
    kind: Text,
    /// Omit this for a cluster-scoped kind. With a selector, `"*"` stands for all namespaces.
    namespace: Option<Text>,
    /// The object's name.
    name: Option<Text>,
    /// In place of `name`: each object with these labels is a target.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "not_blank")]
    selector: Option<SelectorText>,
    /// The field that holds the version, such as `spec.chart.spec.version` or `spec.sources[0].targetRevision`.
    field: Text,
    /// The text to write into the field, with `{{ to }}` in it. Default: the version.
    value: Option<Text>,
    /// CEL: the version that is running.
    running: Text,
    /// CEL: whether the object is healthy.
    ready: Text,
    /// CEL: whether the upgrade has finished.
    done: Text,
    /// CEL: whether the upgrade has failed.
    failed: Text,
    /// CEL: whether the status describes the current spec, for an object without observedGeneration.
    observed: Option<Text>,
    /// The label on the object's pods that holds the object's name.
    pod_label: Option<Text>,
    /// Conditions that must be true for an upgrade to start.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    requires: Vec<CelRequirement>,
    /// Extra changes that make the object's controller retry a failed version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    on_retry: Option<OnRetry>,
}

/// A condition that must be true for an upgrade to start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Requirement")]
struct CelRequirement {
    /// CEL: whether the upgrade may start.
    rule: Text,
    /// Tells the user what to do if the rule is false.
    message: Text,
}

/// Changes that are added to the start write when the controller has given up on a version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct OnRetry {
    /// Annotations that each get the same new value.
    annotations: Vec<Text>,
    /// A merge patch. It is applied in an upgrade, and not in a rollback.
    patch: Map<String, Value>,
}

impl ResourceDriver {
    fn object_ref(&self) -> TargetRef<'_> {
        TargetRef { namespace: self.namespace.as_ref(), name: self.name.as_ref(), selector: self.selector.as_ref() }
    }

    fn permissions_on(&self, resource: &ApiResource) -> Vec<Permission> {
        let target = self.object_ref();
        let mut permissions = target.permissions(&["list", "watch", "patch"], &resource.group, &resource.plural);
        if self.pod_label.is_some() {
            permissions.extend(Permission::for_verbs(&["list", "watch"], "", "pods", target.namespace()));
        }
        permissions
    }
}

#[async_trait(?Send)]
impl Driver for ResourceDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        self.object_ref().validate()?;
        if self.management.as_ref().is_some_and(|name| name.is_empty()) {
            return Err(FieldError::at("management", "name a cluster of the fleet, or remove the key"));
        }
        if !self.api_version.sample().splitn(2, '/').all(is_object_name) {
            return Err(FieldError::at(
                "apiVersion",
                "write the apiVersion as in a manifest, such as helm.toolkit.fluxcd.io/v2",
            ));
        }
        if self.kind.is_empty() || !self.kind.sample().chars().all(|c| c.is_ascii_alphanumeric()) {
            return Err(FieldError::at("kind", "write the kind as in a manifest, such as HelmRelease"));
        }
        VersionField::parse(&self.field.sample()).map_err(|error| FieldError::at("field", error.to_string()))?;
        if self.value.as_ref().is_some_and(|value| !value.sample_with(to.as_str()).contains(to.as_str())) {
            return Err(FieldError::at("value", "the value would be the same for every version; put `{{ to }}` in it"));
        }
        if self.pod_label.as_ref().is_some_and(|label| !is_label_key(&label.sample()) || self.namespace.is_none()) {
            return Err(FieldError::at("podLabel", "`podLabel` must be the key of a label, and needs a `namespace`"));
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
        let mut expressions =
            vec![("running", &self.running), ("ready", &self.ready), ("done", &self.done), ("failed", &self.failed)];
        expressions.extend(self.observed.as_ref().map(|source| ("observed", source)));
        expressions.extend(self.requires.iter().map(|requirement| ("requires", &requirement.rule)));
        for (key, source) in expressions {
            expression::check(&source.sample(), self.pod_label.is_some())
                .map_err(|error| FieldError::at(key, error.to_string()))?;
        }
        Ok(())
    }

    fn target(&self) -> TargetObject {
        self.object_ref().target(&self.api_version, &self.kind)
    }

    fn target_ref(&self) -> Option<TargetRef<'_>> {
        Some(self.object_ref())
    }

    fn identity(&self) -> Value {
        let Self {
            management,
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
            on_retry,
        } = self;
        let retry_patch = on_retry.as_ref().map(|retry| &retry.patch).filter(|patch| !patch.is_empty());
        json!({
            "apiVersion": api_version, "kind": kind, "namespace": namespace, "name": name, "selector": selector,
            "field": field, "value": value, "running": running, "ready": ready, "done": done, "failed": failed,
            "observed": observed, "podLabel": pod_label, "onRetryPatch": retry_patch, "management": management,
        })
    }

    /// `onRetry.patch` may set a URL.
    fn template_mode(&self, key: &str) -> TemplateMode {
        if key == "url" { TemplateMode::Url } else { TemplateMode::Text }
    }

    /// Without a cluster, the kind's plural is guessed by the usual rules.
    fn permissions(&self) -> Vec<Permission> {
        let (group, version) = self.api_version.split_once('/').unwrap_or(("", &self.api_version));
        self.permissions_on(&ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &self.kind)))
    }

    fn management(&self) -> Option<ManagementAccess<'_>> {
        Some(ManagementAccess { cluster: self.management.as_deref()?, permissions: Vec::new(), has_target: true })
    }

    /// The driver sees no progress until the upgrade is done, so the deadline has to cover the whole upgrade.
    fn default_deadline(&self) -> Duration {
        Duration::from_mins(30)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: true, pausable: false, whole_cluster: false }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        into_observation(ResourceObservation::read(self, context).await)
    }
}

impl Observation for ResourceObservation {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        self.target_status(to, last_change)
    }

    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        self.annotations.orphan()
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        self.next_action(context)
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(&self.object.metadata, &self.title)
    }

    fn permissions(&self) -> Option<Vec<Permission>> {
        Some(self.settings.permissions_on(&self.resource))
    }

    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        self.next_cleanup(context, failed).map(CleanupAction::write)
    }
}
