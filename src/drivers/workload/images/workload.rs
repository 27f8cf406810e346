//! One workload of an app.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::Value;

use super::{
    ImagesDriver,
    kinds::{AppKind, AppObject, WorkloadObservation},
};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        reconcile::target_status::{FailureAnnotation, TargetStatus},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::VersionChange,
    },
    drivers::{
        ObserveContext,
        common::{
            annotations::{Annotations, UpgradeAnnotation},
            container::ContainerGroup,
            error::ObserveError,
        },
    },
    schema::text::Text,
};

/// A workload that the selector finds and that runs one of the repositories.
pub struct AppWorkload {
    pub object: AppObject,
    /// Such as `deployment/api`.
    pub id: String,
    /// The workload as messages name it, such as `Deployment shop/api`.
    pub title: String,
    pub observation: Box<dyn WorkloadObservation>,
    /// The annotation of an unfinished upgrade, unless that upgrade is of a container from another repository.
    pub annotation: Option<UpgradeAnnotation<Value>>,
    pub failure: Option<FailureAnnotation>,
    /// The setting `unpin`.
    pub may_unpin: bool,
}

impl AppWorkload {
    /// `containers` are those to upgrade, and `pods` selects the pods of the whole app.
    pub async fn read(
        object: AppObject,
        containers: &[Text],
        pods: &LabelSelector,
        driver: &ImagesDriver,
        context: &mut ObserveContext<'_>,
    ) -> Result<Self, ObserveError> {
        let title = format!("{} {}/{}", object.kind(), driver.namespace, object.name());
        let settings = driver.image_settings(Some(containers));
        let observation = Box::pin(object.observe(title.clone(), settings, pods, context)).await?;
        let Annotations { upgrade, mut failed } = Annotations::<Value>::of_target(object.metadata(), &title)?;
        let annotation = upgrade.filter(|upgrade| containers.iter().any(|name| upgrade.plan["container"] == **name));
        let failure = failed.remove(&observation.containers().main.name);
        Ok(Self { id: object.id(), object, title, observation, annotation, failure, may_unpin: driver.unpin })
    }

    pub fn uid(&self) -> &str {
        self.object.metadata().uid.as_deref().unwrap_or_default()
    }

    pub fn containers(&self) -> &ContainerGroup {
        self.observation.containers()
    }

    /// The current images of the containers that are upgraded.
    pub fn images(&self) -> Vec<String> {
        self.containers().current_images().changes().map(|change| change.image.clone()).collect()
    }

    /// Whether an entry of the setting `order` names this workload.
    pub fn is_named(&self, entry: &str) -> bool {
        match entry.split_once('/') {
            Some((kind, name)) => kind.parse::<AppKind>() == Ok(self.object.kind()) && name == self.object.name(),
            None => entry == self.object.name(),
        }
    }

    /// The status that the workload's own driver gives it, adapted to a workload among others.
    pub fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let mut status = self.observation.status(to, last_change)?;
        if !self.object.wants_pods() {
            // The other workloads verify the version.
            status.unhealthy.take_if(|wait| !wait.reason.is_unknown());
        }
        status.instances = status.instances.map(|instances| self.name_missing_pods(instances));
        Ok(status)
    }

    /// Every workload numbers its missing pods from zero, and their messages name no workload.
    pub fn name_missing_pods(&self, mut instances: Vec<Instance>) -> Vec<Instance> {
        for instance in &mut instances {
            if let InstanceState::Missing(message) = &mut instance.state {
                *message = format!("{}: {message}", self.title);
                instance.id = format!("{} {}", self.id, instance.id);
            }
        }
        instances
    }

    /// Nobody has named this workload, and a controller that reverts it would stop the app half-way.
    pub fn owner_blocker(&self) -> Option<Wait> {
        let mut owners = self.object.metadata().owner_references.iter().flatten();
        let owner = owners.find(|owner| owner.controller == Some(true))?;
        let message = format!(
            "{} is controlled by {} {}, which would put its image back; leave it out of the selector, and use the driver `resource` on the owner",
            self.title, owner.kind, owner.name
        );
        Some(Wait::new(Reason::Invalid, message))
    }
}
