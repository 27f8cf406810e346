//! Driver `kubeblocks`. It asks for an upgrade with an OpsRequest, in whichever generation of the API is there.

mod api;
mod catalogue;
mod next;
mod observation;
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
            owners,
            target_ref::{TargetRef, namespaced_driver},
        },
        or_invalid,
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::text::{FieldError, Text},
};

namespaced_driver! {
    pub struct KubeBlocksDriver {
        /// The components and shardings to upgrade, by name. Default: all.
        #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::schema::scalars::not_blank")]
        components: Option<Vec<Text>>,
    }
}

impl KubeBlocksDriver {
    fn permissions_in(&self, generation: ApiGeneration) -> Vec<Permission> {
        let (namespace, follow) = (self.here().namespace(), &["list", "watch"][..]);
        let patch = if generation == ApiGeneration::V07 { &["patch"][..] } else { &[] };
        let own = self.here().permissions(&[follow, patch].concat(), api::APPS, "clusters");
        let requests = Permission::for_verbs(
            &["list", "watch", "create", "patch", "delete"],
            &generation.requests().group,
            "opsrequests",
            namespace,
        );
        let others = [
            ("clusterversions", "", generation != ApiGeneration::V1),
            ("componentversions", "", generation != ApiGeneration::V07),
            ("components", namespace, generation != ApiGeneration::V07),
        ];
        let others = others
            .into_iter()
            .filter(|(.., is_read)| *is_read)
            .flat_map(|(resource, namespace, _)| Permission::for_verbs(follow, api::APPS, resource, namespace));
        own.into_iter().chain(requests).chain(others).collect()
    }
}

#[async_trait(?Send)]
impl Driver for KubeBlocksDriver {
    fn validate(&self, _: &Version) -> Result<(), FieldError> {
        self.here().validate()?;
        if self.components.as_ref().is_some_and(Vec::is_empty) {
            return Err(FieldError::at("components", "this list is empty; fill it, or take the key out for all"));
        }
        self.components.iter().flatten().try_for_each(|name| name.validate_name("components"))
    }

    fn target(&self) -> TargetObject {
        self.here().target(&ApiGeneration::V1.apps("Cluster").api_version, "Cluster")
    }

    fn target_ref(&self) -> Option<TargetRef<'_>> {
        Some(self.here())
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
        Capabilities { pausable: false, ..Capabilities::default() }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        Ok(or_invalid(KubeBlocksObservation::read(self, reader).await?))
    }
}

impl Observation for KubeBlocksObservation {
    fn status(&self, to: &Version, last_move: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        status::survey(self, to, last_move)
    }

    fn next(&self, goal: &AttemptContext<'_>) -> (Action, Progress) {
        next::next(self, goal)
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

    fn cleanup(&self, goal: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        next::retract(self, goal).or_else(|| next::mark(self, goal, failed)).map(CleanupAction::write)
    }
}
