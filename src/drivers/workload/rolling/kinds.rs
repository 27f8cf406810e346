//! One interface to Deployments and DaemonSets.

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
    drivers::common::{
        pod_creation,
        workload_pods::{self, TEMPLATE_HASH_LABEL},
    },
    k8s::{rbac::Permission, read::Object},
};

/// The fields of a Deployment's or a DaemonSet's spec and status that the driver uses.
pub struct RollingState {
    pub selector: LabelSelector,
    pub template: PodTemplateSpec,
    pub observed_generation: Option<i64>,
    pub desired: i32,
    pub updated: i32,
    pub available: i32,
    /// The number of pods, including the pods of earlier templates.
    pub existing: i32,
    /// Why the controller would replace no pod. In a message, the text follows the workload's name.
    pub halt_reason: Option<&'static str>,
    /// A DaemonSet's update strategy, as a patch that restores it. `None` for a Deployment.
    pub update_strategy: Option<Value>,
    /// The message of a Deployment's `ProgressDeadlineExceeded` condition.
    pub progress_timeout: Option<String>,
    /// Why the controller cannot create a pod.
    pub pod_creation_error: Option<String>,
}

/// A workload kind whose own controller replaces the pods: Deployment or DaemonSet.
pub trait Rolling: Object {
    /// False for a kind that owns its pods directly, and has no condition for a pod that cannot be created.
    const HAS_REPLICA_SETS: bool;

    fn optional_permissions(namespace: &str) -> Vec<Permission>;

    fn rolling_state(&self) -> RollingState;

    /// The selector alone does not prove ownership: it may also match the pods of a canary, for example.
    fn owns(&self, pod: &Pod) -> bool;
}

impl Rolling for Deployment {
    const HAS_REPLICA_SETS: bool = true;

    fn optional_permissions(namespace: &str) -> Vec<Permission> {
        Permission::optional(Permission::for_verbs(&["list"], "apps", "replicasets", namespace))
    }

    fn rolling_state(&self) -> RollingState {
        let spec = self.spec.clone().unwrap_or_default();
        let status = self.status.clone().unwrap_or_default();
        let conditions = status.conditions.unwrap_or_default();
        let timeout =
            conditions.iter().find(|condition| condition.reason.as_deref() == Some("ProgressDeadlineExceeded"));
        let replica_failure =
            conditions.iter().find(|condition| condition.type_ == "ReplicaFailure" && condition.status == "True");
        RollingState {
            selector: spec.selector,
            template: spec.template,
            observed_generation: status.observed_generation,
            desired: spec.replicas.unwrap_or(1),
            updated: status.updated_replicas.unwrap_or(0),
            available: status.available_replicas.unwrap_or(0),
            existing: status.replicas.unwrap_or(0),
            halt_reason: (spec.paused == Some(true)).then_some("is paused; run `kubectl rollout resume`"),
            update_strategy: None,
            progress_timeout: timeout.map(|condition| condition.message.clone().unwrap_or_default()),
            pod_creation_error: replica_failure.and_then(|condition| condition.message.clone()),
        }
    }

    fn owns(&self, pod: &Pod) -> bool {
        // A ReplicaSet is named `DEPLOYMENT-HASH`, where a very long Deployment name is truncated.
        let suffix = pod.labels().get(TEMPLATE_HASH_LABEL).map(|hash| format!("-{hash}")).unwrap_or_default();
        let is_own_name =
            |prefix: &str| prefix == self.name_any() || (prefix.len() > 200 && self.name_any().starts_with(prefix));
        pod.owner_references()
            .iter()
            .any(|owner| owner.kind == "ReplicaSet" && owner.name.strip_suffix(&suffix).is_some_and(is_own_name))
    }
}

impl Rolling for DaemonSet {
    const HAS_REPLICA_SETS: bool = false;

    fn optional_permissions(namespace: &str) -> Vec<Permission> {
        pod_creation::permissions(namespace)
    }

    fn rolling_state(&self) -> RollingState {
        let spec = self.spec.clone().unwrap_or_default();
        let status = self.status.clone().unwrap_or_default();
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
                .then_some("has the update strategy OnDelete, so its controller replaces no pod; use RollingUpdate"),
            update_strategy: Some(json!({"type": "RollingUpdate", "rollingUpdate": strategy.rolling_update})),
            progress_timeout: None,
            pod_creation_error: None,
        }
    }

    fn owns(&self, pod: &Pod) -> bool {
        workload_pods::is_owned_by(pod, &self.metadata)
    }
}
