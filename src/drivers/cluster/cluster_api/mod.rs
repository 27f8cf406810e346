//! The driver `clusterApi`.
//! It writes to the management cluster, and verifies the result on the workload cluster's nodes.

mod next;
mod object;
mod observation;
mod read;
mod status;

use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::observation::ClusterApiObservation;
use crate::{
    domain::{
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{step::StepProgress, version::Version, wait::Wait},
        upgrade::{VersionChange, attempt::Progress},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, ManagementAccess, Observation, ObserveContext, TargetObject,
        common::{error::into_observation, nodes, owners},
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::text::{FieldError, Text},
};

const GROUP: &str = "cluster.x-k8s.io";
const CONTROL_PLANE_GROUP: &str = "controlplane.cluster.x-k8s.io";
const KUBEADM_CONTROL_PLANE: &str = "KubeadmControlPlane";

/// The settings of the driver `clusterApi`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ClusterApiDriver {
    /// The management cluster, by its name in the fleet.
    management: Text,
    /// The namespace of the Cluster object in the management cluster.
    namespace: Text,
    /// The name of the Cluster object.
    name: Text,
}

#[async_trait(?Send)]
impl Driver for ClusterApiDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        self.namespace.validate_name("namespace")?;
        self.name.validate_name("name")?;
        if !to.has_patch_number() {
            return Err(FieldError::in_version(format!(
                "Cluster API needs a whole version, such as 1.33.4, and not {to}"
            )));
        }
        Ok(())
    }

    fn target(&self) -> TargetObject {
        nodes::target()
    }

    fn identity(&self) -> Value {
        let Self { management, namespace, name } = self;
        json!({"management": management, "namespace": namespace, "name": name})
    }

    fn permissions(&self) -> Vec<Permission> {
        nodes::permissions()
    }

    fn management(&self) -> Option<ManagementAccess<'_>> {
        let patched = [
            (GROUP, "clusters"),
            (GROUP, "machinedeployments"),
            (GROUP, "machinepools"),
            (CONTROL_PLANE_GROUP, "kubeadmcontrolplanes"),
        ];
        let mut permissions = Vec::new();
        for (group, plural) in patched {
            permissions.extend(Permission::for_verbs(&["list", "watch", "patch"], group, plural, &self.namespace));
        }
        permissions.extend(Permission::for_verbs(&["list", "watch"], GROUP, "machines", &self.namespace));
        Some(ManagementAccess { cluster: &self.management, permissions, has_target: false })
    }

    /// Between two signs of progress, one machine has to boot and another has to be drained.
    fn default_deadline(&self) -> Duration {
        Duration::from_mins(45)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: false, pausable: false, whole_cluster: true }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        into_observation(self.read(context).await)
    }
}

impl Observation for ClusterApiObservation {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        self.target_status(to, last_change)
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        (self.next_action(context), self.nodes.progress(context.to))
    }

    fn step_progress(&self, _: &AttemptContext<'_>) -> StepProgress {
        let stalled = self.drains().filter(|drain| drain.message.contains("disruption budget"));
        StepProgress { stalled_drains: stalled.map(|drain| drain.node).collect(), ..StepProgress::default() }
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = owners::warnings(&self.cluster.object.metadata, &self.cluster.title());
        warnings.extend(self.paused_reason());
        warnings.extend(self.nodes.exclusion_warnings.clone());
        warnings
    }

    fn cleanup(&self, _: &AttemptContext<'_>, _: bool) -> Option<CleanupAction> {
        None
    }
}
