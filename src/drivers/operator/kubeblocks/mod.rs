//! The driver `kubeblocks`. It upgrades a database with an OpsRequest, in the API generation that the cluster serves.

mod api;
mod catalogue;
mod cleanup;
mod next;
mod observation;
mod plan;
mod status;

use std::time::Duration;

use async_trait::async_trait;
use serde_json::{Value, json};

use self::{api::ApiGeneration, observation::KubeBlocksObservation};
use crate::{
    domain::{
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{version::Version, wait::Wait},
        upgrade::{VersionChange, attempt::Progress},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, Observation, ObserveContext, TargetObject,
        common::{
            error::into_observation,
            owners,
            target_ref::{TargetRef, namespaced_driver},
        },
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::text::{FieldError, Text},
};

/// The key under which the annotation `fleetup.io/failed` records a failed version.
const FAILURE_KEY: &str = "version";

namespaced_driver! {
    /// The settings of the driver `kubeblocks`.
    pub struct KubeBlocksDriver {
        /// The components and shardings to upgrade, by name. Default: all.
        #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::schema::scalars::not_blank")]
        components: Option<Vec<Text>>,
    }
}

impl KubeBlocksDriver {
    fn permissions_in(&self, generation: ApiGeneration) -> Vec<Permission> {
        const READ: &[&str] = &["list", "watch"];
        let target = self.object_ref();
        let cluster_verbs = if generation == ApiGeneration::V07 { &["list", "watch", "patch"] } else { READ };
        let mut permissions = target.permissions(cluster_verbs, api::APPS_GROUP, "clusters");
        permissions.extend(Permission::for_verbs(
            &["list", "watch", "create", "patch", "delete"],
            &generation.ops_requests().group,
            "opsrequests",
            target.namespace(),
        ));
        if generation != ApiGeneration::V1 {
            permissions.extend(Permission::for_verbs(READ, api::APPS_GROUP, "clusterversions", ""));
        }
        if generation != ApiGeneration::V07 {
            permissions.extend(Permission::for_verbs(READ, api::APPS_GROUP, "componentversions", ""));
            permissions.extend(Permission::for_verbs(READ, api::APPS_GROUP, "components", target.namespace()));
        }
        permissions
    }
}

#[async_trait(?Send)]
impl Driver for KubeBlocksDriver {
    fn validate(&self, _: &Version) -> Result<(), FieldError> {
        self.object_ref().validate()?;
        if self.components.as_ref().is_some_and(Vec::is_empty) {
            return Err(FieldError::at(
                "components",
                "the list is empty; name components, or remove `components` to upgrade all",
            ));
        }
        for name in self.components.iter().flatten() {
            name.validate_name("components")?;
        }
        Ok(())
    }

    fn target(&self) -> TargetObject {
        self.object_ref().target(&ApiGeneration::V1.apps("Cluster").api_version, "Cluster")
    }

    fn target_ref(&self) -> Option<TargetRef<'_>> {
        Some(self.object_ref())
    }

    fn api_versions(&self) -> Vec<String> {
        [ApiGeneration::V1, ApiGeneration::V09].map(|generation| generation.apps("Cluster").api_version).into()
    }

    fn identity(&self) -> Value {
        let Self { namespace, name, selector, components } = self;
        json!({"namespace": namespace, "name": name, "selector": selector, "components": components})
    }

    fn permissions(&self) -> Vec<Permission> {
        [ApiGeneration::V07, ApiGeneration::V09, ApiGeneration::V1]
            .into_iter()
            .flat_map(|generation| self.permissions_in(generation))
            .collect()
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_mins(20)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: true, pausable: false, whole_cluster: false }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        into_observation(KubeBlocksObservation::read(self, context.clients.kubernetes).await)
    }
}

impl Observation for KubeBlocksObservation {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        self.target_status(to, last_change)
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        self.next_action(context)
    }

    fn driver_state(&self) -> Option<String> {
        Some(self.cluster.status.phase.clone()).filter(|phase| !phase.is_empty())
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(&self.cluster.metadata, &self.title)
    }

    fn permissions(&self) -> Option<Vec<Permission>> {
        Some(self.settings.permissions_in(self.generation))
    }

    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        self.delete_waiting_request(context)
            .or_else(|| self.update_failure_annotation(context, failed))
            .map(CleanupAction::write)
    }
}
