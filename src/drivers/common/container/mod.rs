//! The containers of a pod template whose images a workload driver sets.

mod admission;
mod blockers;
mod patches;
mod pin;
mod plan;
mod repositories;
mod settings;
mod versions;

pub(in crate::drivers) use self::settings::workload_driver;
pub use self::{
    plan::{ImageChange, ImagePlan, PlanDirection},
    repositories::containers_running,
    settings::ImageSettings,
};
use k8s_openapi::api::core::v1::{Container, PodSpec, PodTemplateSpec};
use kube::api::ObjectMeta;
use serde_json::json;

use super::{image, owners::field_manager};
use crate::domain::types::{image_digests::DigestPolicy, names::short_list, version::Version, wait::Wait};

const DEFAULT_CONTAINER_ANNOTATION: &str = "kubectl.kubernetes.io/default-container";

/// The driver's settings do not select a main container in the workload's template.
#[derive(Debug, thiserror::Error)]
pub enum ContainerError {
    #[error("{title} has no container {name}; set `container` to one of: {existing}")]
    NotFound { title: String, name: String, existing: String },
    #[error("{title} has several containers; set `container` to one of: {existing}")]
    Ambiguous { title: String, existing: String },
}

/// Every container and init container, with the name of its list in the pod spec and its index in that list.
fn all_containers(spec: Option<&PodSpec>) -> impl Iterator<Item = (&'static str, usize, &Container)> {
    let regular = spec.into_iter().flat_map(|spec| &spec.containers).enumerate();
    let init = spec.into_iter().flat_map(|spec| spec.init_containers.iter().flatten()).enumerate();
    let regular = regular.map(|(index, container)| ("containers", index, container));
    regular.chain(init.map(|(index, container)| ("initContainers", index, container)))
}

/// One container of a workload's pod template.
pub struct TemplateContainer {
    pub name: String,
    /// The image as it was written, before admission. While a hold keeps the old template, this is the failed image.
    pub image: String,
    /// The image in the template, after admission.
    admitted_image: String,
    /// Whether the image in the template has a digest.
    is_pinned: bool,
    /// With `pin`: the image that the unfinished attempt has replaced, which may differ only in its digest.
    replaced_image: Option<String>,
    /// Whether a hold has put the previous image back into the template.
    is_held_back: bool,
    /// The field manager of the image.
    pub manager: Option<String>,
    /// `containers` or `initContainers`.
    list: &'static str,
    index: usize,
}

impl TemplateContainer {
    fn new(workload: &ObjectMeta, list: &'static str, index: usize, container: &Container) -> Self {
        let image = container.image.clone().unwrap_or_default();
        let list_key = format!("f:{list}");
        let item_key = format!("k:{}", json!({"name": container.name}));
        let path = ["f:spec", "f:template", "f:spec", &list_key, &item_key, "f:image"];
        let cron_job_path = || [&["f:spec", "f:jobTemplate"], path.as_slice()].concat();
        Self {
            name: container.name.clone(),
            admitted_image: image.clone(),
            is_pinned: image::digest(&image).is_some(),
            image,
            replaced_image: None,
            is_held_back: false,
            manager: field_manager(workload, &path).or_else(|| field_manager(workload, &cron_job_path())),
            list,
            index,
        }
    }

    /// The image of the container with the same name in another pod spec.
    fn image_in<'a>(&self, spec: Option<&'a PodSpec>) -> Option<&'a str> {
        let (_, _, container) = all_containers(spec).find(|(_, _, container)| container.name == self.name)?;
        container.image.as_deref()
    }

    fn runs_same_image_as(&self, other: &Self) -> bool {
        self.has_same_repository_as(other) && image::version(&self.image) == image::version(&other.image)
    }

    fn has_same_repository_as(&self, other: &Self) -> bool {
        image::short_repository(&self.image) == image::short_repository(&other.image)
    }

    /// Whether the container has the image that `change` writes, or a form of that image which admission produced.
    fn has_written_image(&self, change: &ImageChange, direction: PlanDirection) -> bool {
        let written = change.written(direction);
        let replaced = change.replaced(direction);
        let keeps_replaced_repository = image::repository(&self.image) == image::repository(replaced)
            && image::repository(replaced) != image::repository(written);
        self.image == written
            || (self.image != replaced && image::is_equivalent(&self.image, written) && !keeps_replaced_repository)
    }
}

/// The containers that are upgraded together. The main container's image gives the workload's version.
pub struct ContainerGroup {
    pub main: TemplateContainer,
    others: Vec<TemplateContainer>,
    /// Containers that the fleet file does not mention, and that run another version from the main repository.
    left_behind: Vec<TemplateContainer>,
    /// The workload as messages name it.
    title: String,
    /// The setting `repository`.
    repository: Option<String>,
    /// The text that the setting `tag` has before and after the version.
    tag_affixes: Option<(String, String)>,
    /// The setting `unpin`.
    may_unpin: bool,
    /// The setting `pin`.
    pins_images: bool,
    /// Set by [`Self::use_digests`].
    digest_policy: Option<DigestPolicy>,
    /// Set by [`Self::check_digest_pinning`].
    lost_digest_blocker: Option<Wait>,
}

impl ContainerGroup {
    /// Selects the containers to upgrade. The templates in `settings` must have been filled in for `to`.
    /// `last_write` is the plan in the workload's upgrade annotation, with the direction in which it was last written.
    pub fn find(
        metadata: &ObjectMeta,
        template: &PodTemplateSpec,
        settings: ImageSettings<'_>,
        to: &Version,
        last_write: Option<(&ImagePlan, PlanDirection)>,
        title: &str,
    ) -> Result<Self, ContainerError> {
        let admitted = admission::recorded_images(metadata);
        let mut all = Vec::new();
        for (list, index, container) in all_containers(template.spec.as_ref()) {
            let mut container = TemplateContainer::new(metadata, list, index, container);
            container.restore_image_from_record(&admitted);
            if let Some((plan, direction)) = last_write
                && let Some(change) = plan.change_for(&container.name)
            {
                container.restore_image_from_plan(change, direction);
                container.replaced_image = settings.pin.then(|| change.replaced(direction).to_owned());
            }
            all.push(container);
        }

        let title = title.to_owned();
        let existing = short_list(all.iter().map(|container| &container.name));
        let names = settings.names();
        if let Some(name) = names.iter().find(|name| all.iter().all(|container| container.name != **name)) {
            return Err(ContainerError::NotFound { title, name: (*name).to_owned(), existing });
        }
        let main_index = match names.first() {
            Some(name) => all.iter().position(|container| container.name == *name),
            None => default_main_index(&all, template),
        };
        let Some(main_index) = main_index else { return Err(ContainerError::Ambiguous { title, existing }) };
        let main = all.remove(main_index);

        let is_upgraded = |container: &TemplateContainer| {
            if names.is_empty() {
                container.runs_same_image_as(&main)
            } else {
                names.contains(&container.name.as_str())
            }
        };
        let (others, mut left_behind): (Vec<_>, Vec<_>) = all.into_iter().partition(is_upgraded);
        left_behind.retain(|container| names.is_empty() && container.has_same_repository_as(&main));
        Ok(Self {
            main,
            others,
            left_behind,
            title,
            repository: settings.repository.map(String::from),
            tag_affixes: settings.tag_affixes(to),
            may_unpin: settings.unpin,
            pins_images: settings.pin,
            digest_policy: None,
            lost_digest_blocker: None,
        })
    }

    fn containers(&self) -> impl Iterator<Item = &TemplateContainer> {
        [&self.main].into_iter().chain(&self.others)
    }

    /// Treats the containers as having the failed images, after a hold has put the old images back into the template.
    pub fn use_failed_images(&mut self, plan: &ImagePlan) {
        for container in [&mut self.main].into_iter().chain(&mut self.others) {
            if let Some(change) = plan.change_for(&container.name) {
                container.image.clone_from(&change.image);
                container.admitted_image.clone_from(&change.image);
                container.is_held_back = true;
            }
        }
    }

    /// The main container's image in a pod, or in the template of a revision.
    pub fn image_in<'a>(&self, spec: Option<&'a PodSpec>) -> Option<&'a str> {
        self.main.image_in(spec)
    }

    /// Whether a pod with this spec runs the template's images.
    pub fn matches_template(&self, spec: Option<&PodSpec>) -> bool {
        // `None` if the pod has no such container.
        let matches = |container: &TemplateContainer| {
            let found = container.image_in(spec)?;
            // A template without a digest accepts any digest, but not the one that a rollback has just removed.
            if found != container.admitted_image && container.replaced_image.as_deref() == Some(found) {
                return Some(false);
            }
            Some(
                image::is_equivalent(found, &container.admitted_image) || image::is_equivalent(found, &container.image),
            )
        };
        matches(&self.main) == Some(true) && self.others.iter().all(|container| matches(container) != Some(false))
    }

    /// Whether `image` is exactly the main container's image in the template, or its old or new image in `plan`.
    pub fn is_known_image(&self, image: &str, plan: Option<&ImagePlan>) -> bool {
        image == self.main.admitted_image
            || plan.is_some_and(|plan| plan.main.image == image || plan.main.previous_image == image)
    }

    /// Whether the template has the images that `plan` writes in this direction.
    pub fn has_planned_images(&self, plan: &ImagePlan, direction: PlanDirection) -> bool {
        // `None` if the plan does not change the container.
        let has_image = |container: &TemplateContainer| {
            plan.change_for(&container.name).map(|change| container.has_written_image(change, direction))
        };
        has_image(&self.main) == Some(true) && self.others.iter().all(|container| has_image(container) != Some(false))
    }

    /// Whether `plan` is the upgrade of the main container that led to the template's images.
    pub fn is_result_of(&self, plan: &ImagePlan) -> bool {
        plan.main.container == self.main.name && self.has_planned_images(plan, PlanDirection::Forward)
    }
}

/// The main container when the settings name none: the first container, if the others in its list run the same image.
/// Otherwise it is kubectl's default container.
fn default_main_index(all: &[TemplateContainer], template: &PodTemplateSpec) -> Option<usize> {
    let first = all.first()?;
    if all.iter().all(|container| container.list != first.list || container.runs_same_image_as(first)) {
        return Some(0);
    }
    let default_name = template.metadata.as_ref()?.annotations.as_ref()?.get(DEFAULT_CONTAINER_ANNOTATION)?;
    all.iter().position(|container| container.name == *default_name)
}
