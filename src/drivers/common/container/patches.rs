//! Plans the image changes of an upgrade or a rollback, and turns a plan into a patch.

use serde_json::{Value, json};

use super::{ContainerGroup, ImageChange, ImagePlan, PlanDirection, TemplateContainer};
use crate::{
    domain::{
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::progress::TargetState,
    },
    drivers::Action,
    k8s::MANAGER,
};

impl ContainerGroup {
    /// The plan for an upgrade to `to`. A rollback gives the main container `previous_image`.
    /// `last_plan` is the plan that led to the template's current images.
    pub fn plan(&self, to: &Version, previous_image: &str, last_plan: Option<&ImagePlan>) -> ImagePlan {
        let change = |container: &TemplateContainer, previous_image: &str| ImageChange {
            container: container.name.clone(),
            previous_image: previous_image.to_owned(),
            image: self.image_for(container, to, last_plan),
        };
        let change_other = |container: &TemplateContainer| {
            if previous_image == self.main.image {
                return change(container, &container.image);
            }
            // The template is partway through an upgrade, so a rollback has to reach the images from before that.
            match last_plan.and_then(|plan| plan.change_for(&container.name)) {
                Some(last_change) => change(container, &last_change.previous_image),
                None if container.runs_same_image_as(&self.main) => change(container, previous_image),
                None => change(container, &container.image),
            }
        };
        ImagePlan { main: change(&self.main, previous_image), others: self.others.iter().map(change_other).collect() }
    }

    /// The plan that restores the exact images from before `last_plan`, if `to` is the version that `last_plan` left.
    pub fn rollback_plan(&self, to: &Version, last_plan: Option<&ImagePlan>) -> Option<ImagePlan> {
        let last_plan = last_plan?;
        let replaced = &last_plan.changes().find(|change| change.previous_image != change.image)?.previous_image;
        if !self.has_version(replaced, to) || self.has_version(&last_plan.main.image, to) {
            return None;
        }
        let change = |container: &TemplateContainer| ImageChange {
            container: container.name.clone(),
            previous_image: container.image.clone(),
            image: last_plan.change_for(&container.name).map_or(&container.image, |last| &last.previous_image).clone(),
        };
        Some(ImagePlan { main: change(&self.main), others: self.others.iter().map(change).collect() })
    }

    /// Each container that `plan` changes, with the image to write in this direction.
    fn planned_images<'a>(
        &'a self,
        plan: &'a ImagePlan,
        direction: PlanDirection,
    ) -> impl Iterator<Item = (&'a TemplateContainer, &'a str)> {
        self.containers()
            .filter_map(move |container| Some((container, plan.change_for(&container.name)?.written(direction))))
    }

    /// The `spec.template` of a strategic merge patch that writes the plan's images.
    pub fn template_patch(&self, plan: &ImagePlan, direction: PlanDirection) -> Value {
        let mut spec = serde_json::Map::new();
        for (container, image) in self.planned_images(plan, direction) {
            if let Value::Array(items) = spec.entry(container.list).or_insert(json!([])) {
                items.push(json!({"name": container.name, "image": image}));
            }
        }
        json!({"spec": spec})
    }

    /// The JSON pointers and values of a JSON patch that restores the plan's previous images.
    pub fn previous_image_fields(&self, plan: &ImagePlan) -> Vec<(String, Value)> {
        self.planned_images(plan, PlanDirection::Rollback)
            .map(|(container, image)| {
                (format!("/spec/template/spec/{}/{}/image", container.list, container.index), json!(image))
            })
            .collect()
    }

    /// Reports who changed the template, which no longer has the images that were written in this direction.
    pub fn report_reverted(&self, plan: &ImagePlan, direction: PlanDirection) -> Action {
        let is_changed = |container: &&TemplateContainer| {
            plan.change_for(&container.name).is_some_and(|change| !container.has_written_image(change, direction))
        };
        let TemplateContainer { admitted_image, manager, .. } =
            self.containers().find(is_changed).unwrap_or(&self.main);
        if manager.as_deref() != Some(MANAGER) {
            return Action::reverted(manager.clone(), &format!("the image to {admitted_image}"), &self.title);
        }
        let message =
            format!("admission has changed the image that fleetup wrote to {} into {admitted_image}", self.title);
        Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, message)))
    }
}
