//! Reads an object of any kind, and evaluates the user's expressions against it.

use std::{collections::BTreeMap, error::Error, sync::Arc};

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::api::{ApiResource, DynamicObject};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    ResourceDriver,
    expression::{CelScope, ExpressionError},
    field::{VersionField, VersionFieldError},
};
use crate::{
    domain::{
        health::Instance,
        types::{
            names::{short_hash, short_list},
            version::Version,
        },
    },
    drivers::{
        ObserveContext,
        common::{
            annotations::Annotations,
            error::{ObserveError, TargetError},
            owners::field_manager,
        },
    },
    k8s::{connect::kubeconfig::Endpoint, error::ApiError, read::Reader, resources::pods},
    schema::text::Text,
};

/// Why the driver `resource` cannot upgrade the object that its settings name.
#[derive(Debug, thiserror::Error)]
enum ResourceError {
    #[error("{source}. That API version has: {served}")]
    UnknownKind { source: TargetError, served: String },
    #[error("{title} has no field {path}: {source}")]
    UnreadableField { title: String, path: String, source: VersionFieldError },
    #[error("the fleet has no cluster {0}; set `management` to a cluster of the fleet")]
    UnknownManagementCluster(Text),
    #[error("in {management}, {source}")]
    InManagementCluster { management: Text, source: Box<dyn Error + Send + Sync> },
}

/// The stored plan of an attempt: the field's text before and after the upgrade.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResourcePlan {
    pub previous: String,
    pub value: String,
    /// A hash of the object's status at the time of the start write. Set only in the upgrade annotation.
    #[serde(rename = "status", default, skip_serializing_if = "Option::is_none")]
    pub status_hash: Option<String>,
}

/// One read of the object and its pods.
pub struct ResourceObservation {
    pub settings: ResourceDriver,
    /// The management cluster that has the object, if there is one.
    pub management: Option<Endpoint>,
    pub resource: ApiResource,
    pub object: Arc<DynamicObject>,
    /// The object as messages name it.
    pub title: String,
    pub field: VersionField,
    /// The field's text in the object.
    pub current_value: String,
    /// The field's text for the version of this hop.
    pub wanted_value: String,
    pub scope: CelScope,
    /// The pods that `podLabel` finds.
    pub pods: Vec<Instance>,
    pub annotations: Annotations<ResourcePlan>,
}

/// The results of the expressions `running`, `ready` and `done` for one version.
pub struct Evaluation {
    pub running: Version,
    pub is_ready: bool,
    /// True only if the object also runs the version and is ready.
    pub is_done: bool,
}

/// The `observedGeneration` of a status or a condition. Some controllers write it as a string.
pub fn observed_generation(holder: &Value) -> Option<i64> {
    holder["observedGeneration"].as_i64().or_else(|| holder["observedGeneration"].as_str()?.parse().ok())
}

/// The object as the expressions see it. If only the conditions have an `observedGeneration`, the conditions about an
/// earlier spec are removed.
fn without_old_conditions(object: &DynamicObject) -> Value {
    let mut value = json!(object);
    if observed_generation(&value["status"]).is_none()
        && let Some(Value::Array(conditions)) = value.pointer_mut("/status/conditions")
    {
        conditions.retain(|condition| {
            observed_generation(condition).is_none_or(|observed| Some(observed) >= object.metadata.generation)
        });
    }
    value
}

/// Finds the settings' kind among the kinds that the cluster serves.
async fn discover_kind(settings: &ResourceDriver, reader: &mut Reader) -> Result<ApiResource, ObserveError> {
    let kinds = reader.discover(&settings.api_version).await?;
    let Some((resource, is_namespaced)) = kinds.iter().find(|(resource, _)| resource.kind == *settings.kind) else {
        return Err(ObserveError::invalid(ResourceError::UnknownKind {
            source: TargetError::kind_not_served(&settings.kind, &settings.api_version),
            served: short_list(kinds.iter().map(|(resource, _)| &resource.kind)),
        }));
    };
    settings.object_ref().check_scope(&settings.kind, *is_namespaced)?;
    Ok(resource.clone())
}

async fn read_pods(settings: &ResourceDriver, reader: &mut Reader) -> Result<Vec<Arc<Pod>>, ApiError> {
    let Some(label) = &settings.pod_label else { return Ok(Vec::new()) };
    let target = settings.object_ref();
    let labels = BTreeMap::from([(label.to_string(), target.name().to_owned())]);
    pods::selected(reader, target.namespace(), &LabelSelector { match_labels: Some(labels), match_expressions: None })
        .await
}

impl ResourceObservation {
    /// Reads from the management cluster if the settings name one, and otherwise from the upgrade's own cluster.
    pub async fn read(settings: &ResourceDriver, context: &mut ObserveContext<'_>) -> Result<Self, ObserveError> {
        let reader = &mut *context.clients.kubernetes;
        let to = context.to;
        let Some(name) = &settings.management else { return Self::read_from(settings, reader, to).await };
        let Some(endpoint) = context.management else {
            return Err(ObserveError::invalid(ResourceError::UnknownManagementCluster(name.clone())));
        };
        let read = async { Self::read_from(settings, reader.peer(endpoint).await?, to).await };
        match Box::pin(read).await {
            Ok(observation) => Ok(Self { management: Some(endpoint.clone()), ..observation }),
            Err(ObserveError::Api(error)) => Err(error.in_management_cluster(name).into()),
            Err(ObserveError::InvalidTarget(source)) => {
                Err(ObserveError::invalid(ResourceError::InManagementCluster { management: name.clone(), source }))
            }
        }
    }

    async fn read_from(settings: &ResourceDriver, reader: &mut Reader, to: &Version) -> Result<Self, ObserveError> {
        let target = settings.object_ref();
        let resource = discover_kind(settings, reader).await?;
        let found = target.find_dynamic(&resource, reader).await;
        if let Err(ObserveError::Api(error)) = found {
            return Err(error.into());
        }
        // A failure to list the pods is reported ahead of a missing object.
        let pods = read_pods(settings, reader).await?;
        let object = found?;
        let title = target.title(&settings.kind);
        let field = VersionField::parse(&settings.field).map_err(ObserveError::invalid)?;
        let current_value = field.read(&object.data).map_err(|source| {
            let path = settings.field.to_string();
            ObserveError::invalid(ResourceError::UnreadableField { title: title.clone(), path, source })
        })?;
        Ok(Self {
            current_value: current_value.into(),
            wanted_value: settings.value.as_deref().unwrap_or(to.as_str()).into(),
            scope: CelScope::new(&without_old_conditions(&object), &json!(pods)),
            pods: pods::instances(&pods, 0),
            annotations: Annotations::of_target(&object.metadata, &title)?,
            settings: settings.clone(),
            management: None,
            resource,
            object,
            title,
            field,
        })
    }

    pub fn status_hash(&self) -> String {
        short_hash(&self.object.data["status"].to_string())
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Value> {
        self.object.data["status"]["conditions"].as_array().into_iter().flatten()
    }

    /// Why the status does not describe the current spec. The status is fresh only if `observedGeneration` and the
    /// expression `observed` both agree. Without either, it has to have changed since the start write.
    pub fn stale_reason(&self, to: &Version) -> Option<String> {
        let generation = self.object.metadata.generation.unwrap_or_default();
        let observed = observed_generation(&self.object.data["status"])
            .or_else(|| self.conditions().filter_map(observed_generation).max());
        let is_unchanged_since_start = observed.is_none()
            && self.settings.observed.is_none()
            && self
                .annotations
                .upgrade
                .as_ref()
                .is_some_and(|upgrade| upgrade.plan.status_hash == Some(self.status_hash()));
        let by_expression = match &self.settings.observed {
            Some(expression) => self.scope.evaluate_bool("observed", expression, to),
            None => Ok(true),
        };
        match by_expression {
            Ok(true) if !is_unchanged_since_start && observed.is_none_or(|observed| observed >= generation) => None,
            Ok(_) => Some(format!("{}: its controller has not yet seen the latest change", self.title)),
            Err(error) => Some(format!("{}: {error}", self.title)),
        }
    }

    pub fn evaluate(&self, to: &Version) -> Result<Evaluation, ExpressionError> {
        let running = self.scope.evaluate_string("running", &self.settings.running, to)?;
        // Some controllers, such as Flux, add their own build metadata to a chart's version.
        let expects_build = self.current_value.contains('+') || to.as_str().contains('+');
        let running = if expects_build { &running } else { running.split('+').next().unwrap_or_default() };
        // `running` may give the field's whole text, such as an image, in place of the bare version.
        let running = self.version_in(running, to).unwrap_or(running.into());
        let is_ready = self.scope.evaluate_bool("ready", &self.settings.ready, to)?;
        let is_done = running == *to && is_ready && self.evaluate_done(to)?;
        Ok(Evaluation { running, is_ready, is_done })
    }

    pub fn evaluate_done(&self, to: &Version) -> Result<bool, ExpressionError> {
        self.scope.evaluate_bool("done", &self.settings.done, to)
    }

    pub fn evaluate_failed(&self, to: &Version) -> Result<bool, ExpressionError> {
        self.scope.evaluate_bool("failed", &self.settings.failed, to)
    }

    /// Whether the expression `failed` can be evaluated, and is true.
    pub fn has_failed(&self, to: &Version) -> bool {
        matches!(self.evaluate_failed(to), Ok(true))
    }

    /// The version in `text`, if `text` has the same prefix and suffix around the version as the setting `value`.
    pub fn version_in(&self, text: &str, to: &Version) -> Option<Version> {
        let (prefix, suffix) = self.wanted_value.rsplit_once(to.as_str())?;
        let version = text.strip_prefix(prefix)?.strip_suffix(suffix)?;
        Some(if to.is_same(version) { to.clone() } else { version.into() })
    }

    /// The field manager that last set the version field.
    pub fn version_manager(&self) -> Option<String> {
        let path = self.field.managed_fields_path();
        field_manager(&self.object.metadata, &path.iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// `: MESSAGE` from a conventional condition that says why the object is not ready, or else an empty string.
    pub fn not_ready_detail(&self) -> String {
        self.conditions()
            .filter(|condition| {
                (condition["type"] == "Ready" && condition["status"] != "True") || condition["type"] == "NotReady"
            })
            .find_map(|condition| condition["message"].as_str())
            .map(|message| format!(": {message}"))
            .unwrap_or_default()
    }
}
