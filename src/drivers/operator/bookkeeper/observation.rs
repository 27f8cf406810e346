//! Reads a BookkeeperCluster, and derives its operator's state from its conditions.

use std::sync::Arc;

use super::KIND;
use crate::{
    domain::health::{Instance, InstanceState},
    drivers::common::{annotations::Annotations, error::ObserveError, owners::field_manager, target_ref::TargetRef},
    k8s::{
        read::Reader,
        resources::custom::{Conditions, ResourceCondition, custom_resource, nested_objects},
    },
};

custom_resource!(
    /// The operator's custom resource, with only the fields that the driver reads.
    BookkeeperCluster("bookkeeper.pravega.io", "v1alpha1", "bookkeeperclusters") { spec: BookkeeperSpec, status: BookkeeperStatus }
);

nested_objects! {
    /// The `spec` of a BookkeeperCluster.
    BookkeeperSpec { version: String }
    /// The `status` of a BookkeeperCluster.
    BookkeeperStatus { current_version: String, version_history: Vec<String>, replicas: u32, ready_replicas: u32, conditions: Conditions }
}

/// One read of a BookkeeperCluster.
pub struct BookkeeperObservation {
    pub cluster: Arc<BookkeeperCluster>,
    /// The BookkeeperCluster as messages name it.
    pub title: String,
    pub annotations: Annotations<()>,
}

/// The operator's state machine. A failed state holds the condition `Error`.
#[derive(Clone, Copy)]
pub enum OperatorState<'a> {
    Idle,
    Upgrading,
    UpgradeFailed(&'a ResourceCondition),
    RollingBack,
    RollbackFailed(&'a ResourceCondition),
}

impl BookkeeperObservation {
    pub async fn read(target: TargetRef<'_>, reader: &mut Reader) -> Result<Self, ObserveError> {
        let cluster = target.find::<BookkeeperCluster>(reader).await?;
        let annotations = Annotations::parse(&cluster.metadata).map_err(ObserveError::invalid)?;
        Ok(Self { cluster, title: target.title(KIND), annotations })
    }

    pub fn operator_state(&self) -> OperatorState<'_> {
        let conditions = &self.cluster.status.conditions;
        match conditions.if_true("Error") {
            Some(error) if error.reason == "RollbackFailed" => OperatorState::RollbackFailed(error),
            // The upgrade's `Error` condition stays for as long as a rollback lasts.
            _ if conditions.is_true("RollbackInProgress") => OperatorState::RollingBack,
            Some(error) => OperatorState::UpgradeFailed(error),
            None if conditions.is_true("Upgrading") => OperatorState::Upgrading,
            None => OperatorState::Idle,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.cluster.status.conditions.is_true("PodsReady")
    }

    /// Whether the spec asks for a version that the operator has not started to roll out.
    pub fn is_pending(&self) -> bool {
        matches!(self.operator_state(), OperatorState::Idle)
            && self.cluster.spec.version != self.cluster.status.current_version
    }

    /// The only version that the operator rolls back to.
    pub fn rollback_version(&self) -> &str {
        self.cluster.status.version_history.last().unwrap_or(&self.cluster.status.current_version)
    }

    /// Explains that the operator does not downgrade after a successful upgrade.
    pub fn no_rollback_message(&self) -> String {
        format!(
            "{} runs {}, and its operator goes back only from a failed upgrade",
            self.title, self.cluster.status.current_version
        )
    }

    pub fn not_ready_reason(&self) -> Option<String> {
        let status = &self.cluster.status;
        let reason = match self.operator_state() {
            OperatorState::UpgradeFailed(error) | OperatorState::RollbackFailed(error) => error.to_string(),
            OperatorState::Upgrading => format!("its operator is upgrading it to {}", self.cluster.spec.version),
            OperatorState::RollingBack => format!("its operator is rolling it back to {}", self.rollback_version()),
            OperatorState::Idle if !self.is_ready() => {
                format!("{} of {} pods are ready", status.ready_replicas, status.replicas)
            }
            OperatorState::Idle if self.is_pending() => {
                format!("its operator has not started the upgrade to {}", self.cluster.spec.version)
            }
            OperatorState::Idle => return None,
        };
        Some(format!("{}: {reason}", self.title))
    }

    /// The field manager that last set `spec.version`.
    pub fn version_manager(&self) -> Option<String> {
        field_manager(&self.cluster.metadata, &["f:spec", "f:version"])
    }

    /// One instance for the whole BookkeeperCluster. The operator only counts its ready pods, so a pod that is down
    /// looks the same as a pod that was just added.
    pub fn instances(&self) -> Vec<Instance> {
        let status = &self.cluster.status;
        let is_down = status.replicas > 0 && status.ready_replicas == 0 && !self.is_ready();
        let state = match self.not_ready_reason() {
            None => InstanceState::Ready,
            Some(reason) if is_down || status.conditions.is_true("Error") => InstanceState::Failing(reason),
            Some(reason) => InstanceState::Starting(reason),
        };
        vec![Instance::named(&self.title, state)]
    }
}
