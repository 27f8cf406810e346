//! Blockers and warnings for an upgrade that would silently drop an image's variant or digest, or skip a container.

use super::{ContainerGroup, ImagePlan, TemplateContainer};
use crate::{
    domain::types::{
        version::Version,
        wait::{Reason, Wait},
    },
    drivers::common::image,
};

impl ContainerGroup {
    /// Blocks an upgrade to `to` that would drop a variant (such as `-alpine`) or a digest, or use the wrong digest.
    pub fn blockers(&self, to: &Version, last_plan: Option<&ImagePlan>) -> Vec<Wait> {
        let mut blockers = Vec::new();
        if self.rollback_plan(to, last_plan).is_some() {
            return blockers;
        }
        let changed: Vec<_> =
            self.containers().filter(|container| self.reusable_image(container, to, last_plan).is_none()).collect();
        if let Some(message) = changed.iter().find_map(|container| self.lost_variant(container, to)) {
            blockers.push(Wait::new(Reason::Invalid, message));
        }
        if to.image_digest().is_some()
            && let Some(other) = self.others.iter().find(|container| !container.has_same_repository_as(&self.main))
        {
            let message = format!(
                "container {} of {} runs another repository, which has other digests; write the version without a digest, or give the container its own rollout",
                other.name, self.title
            );
            blockers.push(Wait::new(Reason::Invalid, message));
        }
        if changed.iter().any(|container| container.is_pinned) {
            blockers.extend(self.lost_digest_blocker.clone());
        }
        blockers.extend(self.unknown_digest_blocker(&changed, to));
        blockers
    }

    fn lost_variant(&self, container: &TemplateContainer, to: &Version) -> Option<String> {
        let title = &self.title;
        let TemplateContainer { name, image, .. } = container;
        if self.tag_affixes.is_none() && image::version(image).loses_variant_to(to) {
            return Some(format!(
                "{title} runs {image}, and {to} would lose that variant; add the variant to the version, or set `tag`, as in \"{{{{ to }}}}-alpine\""
            ));
        }
        let variants = image::version(image).variants();
        let tag = self.tag_for(to);
        let is_same_as_main = variants == image::version(&self.main.image).variants();
        if variants.is_empty() || is_same_as_main || variants == Version::from(tag.as_str()).variants() {
            return None;
        }
        Some(format!(
            "container {name} of {title} runs {image}, and the tag {tag} would lose its own variant; give the container its own rollout"
        ))
    }

    /// One warning for each container from the main repository that the upgrade would skip.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.left_behind.iter().map(|TemplateContainer { name, image, .. }| {
            format!(
                "container {name} of {} stays on {image}; list it in `containers` to upgrade it, or set `container` to leave it",
                self.title
            )
        })
    }
}
