//! Driver `kubeblocks`. It asks for an upgrade with an OpsRequest, in whichever generation of the API is there.

mod api;
mod catalogue;
mod next;
mod observation;
mod status;

use std::time::Duration;

use async_trait::async_trait;
use serde_json::{Value, json};

use self::{api::Generation, observation::View};
use crate::{
    domain::{
        reconcile::target_status::Survey,
        spec::rollout::Nature,
        types::{version::Version, wait::Wait},
        upgrade::{Move, attempt::Progress},
    },
    drivers::{
        Chore, Driver, Focus, Goal, Observation, Step, Target,
        common::{
            owners,
            target_ref::{Place, namespaced_driver},
        },
        or_unfit,
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::text::{Mistake, Text},
};

namespaced_driver! {
    pub struct KubeBlocksDriver {
        /// The components and shardings to upgrade, by name. Default: all.
        #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "crate::schema::scalars::not_blank")]
        components: Option<Vec<Text>>,
    }
}

impl KubeBlocksDriver {
    fn permissions_in(&self, generation: Generation) -> Vec<Permission> {
        let (namespace, follow) = (self.here().namespace(), &["list", "watch"][..]);
        let patch = if generation == Generation::V07 { &["patch"][..] } else { &[] };
        let own = self.here().permissions(&[follow, patch].concat(), api::APPS, "clusters");
        let requests = Permission::each(
            &["list", "watch", "create", "patch", "delete"],
            &generation.requests().group,
            "opsrequests",
            namespace,
        );
        let others = [
            ("clusterversions", "", generation != Generation::V1),
            ("componentversions", "", generation != Generation::V07),
            ("components", namespace, generation != Generation::V07),
        ];
        let others = others
            .into_iter()
            .filter(|(.., is_read)| *is_read)
            .flat_map(|(resource, namespace, _)| Permission::each(follow, api::APPS, resource, namespace));
        own.into_iter().chain(requests).chain(others).collect()
    }
}

#[async_trait(?Send)]
impl Driver for KubeBlocksDriver {
    fn validate(&self, _: &Version) -> Result<(), Mistake> {
        self.here().validate()?;
        if self.components.as_ref().is_some_and(Vec::is_empty) {
            return Err(Mistake::at("components", "this list is empty; fill it, or take the key out for all"));
        }
        self.components.iter().flatten().try_for_each(|name| name.require_name("components"))
    }

    fn target(&self) -> Target {
        self.here().target(&Generation::V1.apps("Cluster").api_version, "Cluster")
    }

    fn place(&self) -> Option<Place<'_>> {
        Some(self.here())
    }

    fn api_versions(&self) -> Vec<String> {
        [Generation::V1, Generation::V09].map(|generation| generation.apps("Cluster").api_version).into()
    }

    fn identity(&self) -> Value {
        let Self { namespace, name, selector, components } = self;
        json!({"namespace": namespace, "name": name, "selector": selector, "components": components})
    }

    fn permissions(&self) -> Vec<Permission> {
        [Generation::V07, Generation::V09, Generation::V1]
            .into_iter()
            .flat_map(|generation| self.permissions_in(generation))
            .collect()
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_mins(20)
    }

    fn nature(&self) -> Nature {
        Nature { pausable: false, ..Nature::default() }
    }

    async fn observe(&self, context: &mut Focus<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        Ok(or_unfit(View::read(self, reader).await?))
    }
}

impl Observation for View {
    fn survey(&self, to: &Version, last_move: Option<&Move>) -> Result<Survey, Wait> {
        status::survey(self, to, last_move)
    }

    fn next(&self, goal: &Goal<'_>) -> (Step, Progress) {
        next::next(self, goal)
    }

    fn state(&self) -> Option<String> {
        Some(self.cluster.status.phase.clone()).filter(|phase| !phase.is_empty())
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(&self.cluster.metadata, &self.title)
    }

    fn permissions(&self) -> Option<Vec<Permission>> {
        Some(self.settings.permissions_in(self.generation))
    }

    fn tidy(&self, goal: &Goal<'_>, failed: bool) -> Option<Chore> {
        next::retract(self, goal).or_else(|| next::mark(self, goal, failed)).map(Chore::write)
    }
}
