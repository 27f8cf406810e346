//! Deployments and DaemonSets, in one shape.

use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment},
        core::v1::{Pod, PodTemplateSpec},
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    drivers::common::refused_pods,
    k8s::{rbac::Permission, read::Object},
};

pub struct RollingState {
    pub selector: LabelSelector,
    pub template: PodTemplateSpec,
    pub observed_generation: Option<i64>,
    pub desired: i32,
    pub updated: i32,
    pub available: i32,
    /// With those of earlier templates.
    pub existing: i32,
    /// Why its controller would replace no pod.
    pub halt_reason: Option<&'static str>,
    /// A DaemonSet's, as a patch that restores it.
    pub update_strategy: Option<Value>,
    /// Its controller's word that the rollout has stalled.
    pub progress_timeout: Option<String>,
    /// Why its controller cannot create a pod.
    pub pod_creation_error: Option<String>,
}

pub trait Rolling: Object {
    /// If not, its pods are its own, and it has no condition for one that it cannot create.
    const HAS_REPLICA_SETS: bool;

    fn optional_permissions(namespace: &str) -> Vec<Permission>;

    fn shape(&self) -> RollingState;

    /// Selectors may overlap, as a canary's does.
    fn owns(&self, pod: &Pod) -> bool;
}

impl Rolling for Deployment {
    const HAS_REPLICA_SETS: bool = true;

    fn optional_permissions(namespace: &str) -> Vec<Permission> {
        Permission::optional(Permission::for_verbs(&["list"], "apps", "replicasets", namespace))
    }

    fn shape(&self) -> RollingState {
        let (spec, status) = (self.spec.clone().unwrap_or_default(), self.status.clone().unwrap_or_default());
        let conditions = status.conditions.unwrap_or_default();
        let timeout = conditions.iter().find(|it| it.reason.as_deref() == Some("ProgressDeadlineExceeded"));
        let refusal = conditions.iter().find(|it| it.type_ == "ReplicaFailure" && it.status == "True");
        RollingState {
            selector: spec.selector,
            template: spec.template,
            observed_generation: status.observed_generation,
            desired: spec.replicas.unwrap_or(1),
            updated: status.updated_replicas.unwrap_or(0),
            available: status.available_replicas.unwrap_or(0),
            existing: status.replicas.unwrap_or(0),
            halt_reason: (spec.paused == Some(true)).then_some("it is paused; run `kubectl rollout resume`"),
            update_strategy: None,
            progress_timeout: timeout.map(|condition| condition.message.clone().unwrap_or_default()),
            pod_creation_error: refusal.and_then(|condition| condition.message.clone()),
        }
    }

    fn owns(&self, pod: &Pod) -> bool {
        // A ReplicaSet is named for its Deployment and its template, though a long name is cut.
        let hash = pod.labels().get("pod-template-hash").map(|hash| format!("-{hash}")).unwrap_or_default();
        let is_ours = |stem: &str| stem == self.name_any() || (stem.len() > 200 && self.name_any().starts_with(stem));
        pod.owner_references()
            .iter()
            .any(|owner| owner.kind == "ReplicaSet" && owner.name.strip_suffix(&hash).is_some_and(is_ours))
    }
}

impl Rolling for DaemonSet {
    const HAS_REPLICA_SETS: bool = false;

    fn optional_permissions(namespace: &str) -> Vec<Permission> {
        refused_pods::permissions(namespace)
    }

    fn shape(&self) -> RollingState {
        let (spec, status) = (self.spec.clone().unwrap_or_default(), self.status.clone().unwrap_or_default());
        let strategy = spec.update_strategy.unwrap_or_default();
        let is_on_delete = strategy.type_.as_deref() == Some("OnDelete");
        RollingState {
            selector: spec.selector,
            template: spec.template,
            observed_generation: status.observed_generation,
            desired: status.desired_number_scheduled,
            updated: status.updated_number_scheduled.unwrap_or(0),
            available: status.number_available.unwrap_or(0),
            existing: status.current_number_scheduled,
            halt_reason: is_on_delete
                .then_some("its strategy is OnDelete, so its controller replaces no pod; use RollingUpdate"),
            update_strategy: Some(json!({"type": "RollingUpdate", "rollingUpdate": strategy.rolling_update})),
            progress_timeout: None,
            pod_creation_error: None,
        }
    }

    fn owns(&self, pod: &Pod) -> bool {
        pod.owner_references().iter().any(|owner| Some(&owner.uid) == self.metadata.uid.as_ref())
    }
}
