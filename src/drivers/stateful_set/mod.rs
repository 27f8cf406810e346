//! Driver `statefulSet`.
//!
//! The controller's own rolling update deletes pods past their disruption budget. So the set is switched to
//! `OnDelete` together with the new image, and its pods are evicted one at a time.

mod next;
mod survey;
#[cfg(test)]
mod tests;
mod view;

use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetUpdateStrategy};
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::view::View;
use super::{Chore, Driver, Focus, Goal, Observation, Step, Target, Unfit, budgets::Budgets, image};
use crate::{
    config::text::{Mistake, Text},
    domain::{attempt::Progress, names::some_of, survey::Survey, upgrade::Move, version::Version, wait::Wait},
    k8s::{
        access::Permission,
        error::ApiError,
        pods,
        reader::{Filter, Reader},
    },
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct StatefulSetDriver {
    namespace: Text,
    name: Text,
    /// The container whose image changes. It may be left out when there is only one.
    container: Option<Text>,
    /// Moves the image to this repository, too.
    repository: Option<Text>,
}

/// The plan and its undo.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Saved {
    container: String,
    previous_image: String,
    image: String,
    strategy: StatefulSetUpdateStrategy,
    /// The revisions of the pods from before the upgrade, which a rollback leaves alone.
    revisions: Vec<String>,
    /// The UIDs of the pods that were not ready, which a repair replaces first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    unready: Vec<String>,
}

#[async_trait(?Send)]
impl Driver for StatefulSetDriver {
    fn validate(&self, to: &Version) -> Result<(), Mistake> {
        self.namespace.require_name("namespace")?;
        self.name.require_name("name")?;
        self.container.iter().try_for_each(|container| container.require_name("container"))?;
        if let Some(repository) = self.repository.as_ref().filter(|text| !image::is_repository(&text.sample())) {
            return Err(Mistake::at(
                "repository",
                format!("{repository:?} is not an image repository; leave out any tag, digest or https://"),
            ));
        }
        if !image::is_tag(to.as_str()) {
            return Err(Mistake::of_version(format!(
                "{:?} cannot be an image tag, which has only letters, digits, `_`, `.` and `-`",
                to.as_str()
            )));
        }
        Ok(())
    }

    fn target(&self) -> Target {
        Target {
            api_version: "apps/v1",
            kind: "StatefulSet",
            namespace: self.namespace.to_string(),
            name: self.name.to_string(),
        }
    }

    fn permissions(&self) -> Vec<Permission> {
        let namespace = &self.namespace;
        let on_set = Permission::each(&["list", "watch", "patch"], "apps", "statefulsets", namespace);
        let mut needed: Vec<_> = Permission::on(&self.name, on_set).collect();
        needed.extend(Permission::each(&["list", "watch", "delete"], "", "pods", namespace));
        needed.extend(Permission::each(&["create"], "", "pods/eviction", namespace));
        needed.extend(Permission::each(&["list", "watch"], "policy", "poddisruptionbudgets", namespace));
        needed
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_mins(10)
    }

    async fn observe(&self, reader: &mut Reader, _: &Focus<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let namespace = &self.namespace;
        let Some(set) = reader.get::<StatefulSet>(namespace, &self.name).await? else {
            let others = reader.list::<StatefulSet>(namespace, Filter::All).await.ok();
            let hint =
                others.map(|sets| format!("; the namespace has: {}", some_of(sets.iter().map(|set| set.name_any()))));
            return Ok(Box::new(Unfit(format!(
                "there is no StatefulSet {namespace}/{}{}",
                self.name,
                hint.unwrap_or_default()
            ))));
        };
        let selector = set.spec.as_ref().map(|spec| spec.selector.clone()).unwrap_or_default();
        let budgets = Budgets(reader.list(namespace, Filter::All).await?);
        // Last, so that what an eviction rests on is the freshest.
        let pods = pods::selected(reader, namespace, &selector).await?;
        Ok(match View::new(self, set, pods, budgets) {
            Ok(view) => Box::new(view),
            Err(why) => Box::new(Unfit(why)),
        })
    }
}

impl Observation for View {
    fn survey(&self, to: &Version, last_move: Option<&Move>) -> Result<Survey, Wait> {
        survey::survey(self, to, last_move)
    }

    fn next(&self, goal: &Goal<'_>) -> (Step, Progress) {
        next::next(self, goal)
    }

    fn lap(&self) -> Option<&str> {
        self.update_revision().map(String::as_str)
    }

    fn tidy(&self, goal: &Goal<'_>, failed: bool) -> Option<Chore> {
        next::tidy(self, goal, failed).map(Chore::Write)
    }
}
