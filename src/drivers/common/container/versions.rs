//! Converts between versions and images, following the settings `tag` and `repository`.

use super::{ContainerGroup, ImageChange, ImagePlan, TemplateContainer};
use crate::{domain::types::version::Version, drivers::common::image};

impl ContainerGroup {
    /// The version in an image's tag, without the text that the setting `tag` adds around the version.
    pub(super) fn tag_version(&self, image: &str) -> Version {
        let tag = image::version(image);
        let bare = self
            .tag_affixes
            .as_ref()
            .and_then(|(prefix, suffix)| tag.as_str().strip_prefix(prefix)?.strip_suffix(suffix));
        bare.filter(|bare| !bare.is_empty()).map_or_else(|| tag.clone(), Version::from)
    }

    /// The tag to write for `to`.
    pub(super) fn tag_for(&self, to: &Version) -> String {
        let (prefix, suffix) = self.tag_affixes.clone().unwrap_or_default();
        format!("{prefix}{}{suffix}", to.without_digest())
    }

    /// Whether the image has this version, including the version's digest if it has one.
    pub fn has_version(&self, image: &str, version: &Version) -> bool {
        match version.digest() {
            Some(_) => {
                image::digest(image) == version.image_digest() && self.tag_version(image) == version.without_digest()
            }
            None => self.tag_version(image) == *version,
        }
    }

    /// An image's version, with or without its digest as in the matching `known` version.
    /// The first of `known` is the version to upgrade to, whose form is used if none matches.
    pub fn version(&self, image: &str, known: &[&Version]) -> Version {
        if let Some(version) = known.first().and_then(|to| self.version_of_other_build(image, to)) {
            return version;
        }
        if let Some(version) = known.iter().find(|version| self.has_version(image, version)) {
            return Version::clone(version);
        }
        let wants_digest = known.first().is_some_and(|to| to.digest().is_some()) && image::tag(image).is_some();
        match image::digest(image) {
            Some(digest) if wants_digest => format!("{}@{digest}", self.tag_version(image)).as_str().into(),
            _ => self.tag_version(image),
        }
    }

    /// The versions of the other containers, where they differ from the main container's version.
    pub fn other_versions(&self, known: &[&Version]) -> Vec<Version> {
        let main_version = self.version(&self.main.image, known);
        let versions = self.others.iter().map(|container| self.version(&container.image, known));
        versions.filter(|version| *version != main_version).collect()
    }

    /// The setting `repository`, which applies only to containers that share the main container's repository.
    fn repository_for(&self, container: &TemplateContainer) -> Option<&str> {
        if container.has_same_repository_as(&self.main) { self.repository.as_deref() } else { None }
    }

    /// The repository that `container` should have.
    pub(super) fn wanted_repository<'a>(&'a self, container: &'a TemplateContainer) -> &'a str {
        self.repository_for(container).unwrap_or(image::repository(&container.image))
    }

    /// Whether `image` is right for `container` on `to`, including the digest that `pin` has looked up.
    pub(super) fn is_wanted_for(&self, container: &TemplateContainer, image: &str, to: &Version) -> bool {
        self.has_wanted_name(container, image, to) && self.has_required_digest(image, to)
    }

    /// Whether `image` has the version, the tag and the repository that `container` should have on `to`.
    pub(super) fn has_wanted_name(&self, container: &TemplateContainer, image: &str, to: &Version) -> bool {
        let has_tag = self.tag_affixes.is_none() || image::tag(image).is_none_or(|tag| tag == self.tag_for(to));
        let has_repository = self.repository_for(container).is_none_or(|wanted| image::repository(image) == wanted);
        self.has_version(image, to) && has_tag && has_repository
    }

    /// Whether `image` is right for the main container on `to`.
    pub fn is_wanted(&self, image: &str, to: &Version) -> bool {
        self.is_wanted_for(&self.main, image, to)
    }

    /// Whether an upgrade to `to` goes back to the main container's image from before `plan`, or at least to its tag.
    pub fn is_undone_by(&self, plan: &ImagePlan, to: &Version) -> bool {
        let has_name = |image| self.has_wanted_name(&self.main, image, to);
        let ImageChange { previous_image, image, .. } = &plan.main;
        self.is_wanted(previous_image, to) || (has_name(previous_image) && !has_name(image))
    }

    /// The first image in the template that an upgrade to `to` has to change.
    pub fn first_outdated_image(&self, to: &Version) -> Option<&str> {
        let outdated = self.containers().find(|container| !self.is_wanted_for(container, &container.image, to))?;
        Some(&outdated.image)
    }

    /// An image for `to` that can be reused with its digest: the current image, or the image before `last_plan`.
    pub(super) fn reusable_image<'a>(
        &self,
        container: &'a TemplateContainer,
        to: &Version,
        last_plan: Option<&'a ImagePlan>,
    ) -> Option<&'a str> {
        let last_change = last_plan.and_then(|plan| plan.change_for(&container.name));
        let candidates = [Some(container.image.as_str()), last_change.map(|change| change.previous_image.as_str())];
        candidates.into_iter().flatten().find(|image| self.is_wanted_for(container, image, to))
    }

    /// The image to write into `container` for `to`.
    pub(super) fn image_for(
        &self,
        container: &TemplateContainer,
        to: &Version,
        last_plan: Option<&ImagePlan>,
    ) -> String {
        if let Some(image) = self.reusable_image(container, to, last_plan) {
            return image.to_owned();
        }
        let repository = self.wanted_repository(container);
        if image::is_digest(to.as_str()) {
            return format!("{repository}@{to}");
        }
        let digest = self.digest_for(container, to).map(|digest| format!("@{digest}")).unwrap_or_default();
        format!("{repository}:{}{digest}", self.tag_for(to))
    }
}
