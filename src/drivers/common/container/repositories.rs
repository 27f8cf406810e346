//! Selects containers by the repository of their image.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::api::ObjectMeta;

use super::{ContainerGroup, ImageChange, ImagePlan, PlanDirection, TemplateContainer, admission, all_containers};
use crate::{
    drivers::common::{annotations::Annotations, image},
    schema::text::Text,
};

/// The name of each container and init container that runs one of `repositories`, with that repository.
/// A container also counts if admission has moved the image that fleetup wrote to another registry.
pub fn containers_running<'a>(
    metadata: &ObjectMeta,
    template: &PodTemplateSpec,
    repositories: &'a [Text],
) -> Vec<(Text, &'a Text)> {
    let recorded = admission::recorded_images(metadata);
    let upgrade = Annotations::<ImagePlan>::parse(metadata).ok().and_then(|annotations| annotations.upgrade);
    let mut found = Vec::new();
    for (list, index, container) in all_containers(template.spec.as_ref()) {
        let mut container = TemplateContainer::new(metadata, list, index, container);
        container.restore_image_from_record(&recorded);
        if let Some(upgrade) = &upgrade
            && let Some(direction) = PlanDirection::last_written(upgrade)
            && let Some(change) = upgrade.plan.change_for(&container.name)
        {
            container.restore_image_from_plan(change, direction);
        }
        let running = [&container.image, &container.admitted_image].map(|image| image::short_repository(image));
        if let Some(repository) = repositories.iter().find(|listed| running.contains(&image::short_repository(listed)))
        {
            found.push((container.name.into(), repository));
        }
    }
    found
}

impl ContainerGroup {
    /// The plan that leaves every container on its current image.
    pub fn current_images(&self) -> ImagePlan {
        let keep = |container: &TemplateContainer| ImageChange {
            container: container.name.clone(),
            previous_image: container.image.clone(),
            image: container.image.clone(),
        };
        ImagePlan { main: keep(&self.main), others: self.others.iter().map(keep).collect() }
    }
}
