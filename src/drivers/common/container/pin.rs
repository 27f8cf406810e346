//! The setting `pin`: which images need a digest, and how the run's digests change what is wanted and written.

use super::{ContainerGroup, TemplateContainer};
use crate::{
    domain::types::{
        image_digests::{DigestPolicy, ImageDigests, ImageTag, WantedImage},
        version::Version,
        wait::{Reason, Wait},
    },
    drivers::common::image,
};

/// Whether the version leaves the digest open. A version that names its own digest is written as it is.
fn is_plain_tag(version: &Version) -> bool {
    version.digest().is_none() && !image::is_digest(version.as_str())
}

impl ContainerGroup {
    /// See [`crate::drivers::Observation::images_to_pin`].
    pub fn images_to_pin(&self, to: &Version) -> Option<Vec<WantedImage>> {
        if !self.pins_images {
            return None;
        }
        if !is_plain_tag(to) {
            return Some(Vec::new());
        }
        let wanted = |container: &TemplateContainer| {
            let has_tag = self.has_wanted_name(container, &container.image, to);
            let current_digest = image::digest(&container.image).filter(|_| has_tag).map(String::from);
            WantedImage { image: self.image_tag_for(container, to), current_digest }
        };
        Some(self.containers().map(wanted).collect())
    }

    /// See [`crate::drivers::Observation::use_digests`].
    pub fn use_digests(&mut self, policy: &DigestPolicy) {
        self.digest_policy = Some(policy.clone());
    }

    fn image_tag_for(&self, container: &TemplateContainer, to: &Version) -> ImageTag {
        ImageTag::new(self.wanted_repository(container), &self.tag_for(to))
    }

    /// The digests of which a container needs one to be on `to`. `None` if any digest, or none, will do.
    fn required_digests(&self, to: &Version) -> Option<&ImageDigests> {
        match &self.digest_policy {
            Some(DigestPolicy::Upgrade { to: version, digests }) if version == to && is_plain_tag(to) => Some(digests),
            Some(_) | None => None,
        }
    }

    pub(super) fn has_required_digest(&self, image: &str, to: &Version) -> bool {
        self.required_digests(to).is_none_or(|digests| digests.has_digest(&self.tag_for(to), image::digest(image)))
    }

    /// The digest to write into `container` for `to`.
    pub(super) fn digest_for<'a>(&'a self, container: &TemplateContainer, to: &'a Version) -> Option<&'a str> {
        if !is_plain_tag(to) {
            return to.image_digest();
        }
        let (DigestPolicy::Upgrade { digests, .. } | DigestPolicy::Rollback(digests)) = self.digest_policy.as_ref()?;
        digests.get(&self.image_tag_for(container, to))
    }

    /// The version of an image that has the tag of `to`, but not the run's digest. It has to differ from `to`, or the
    /// upgrade could not be rolled back.
    pub(super) fn version_of_other_build(&self, image: &str, to: &Version) -> Option<Version> {
        let is_pinned_by_run = self.required_digests(to)?.has_tag(&self.tag_for(to));
        let is_other_build = is_pinned_by_run && self.has_version(image, to) && !self.has_required_digest(image, to);
        is_other_build.then(|| to.with_image_digest(image::digest(image)))
    }

    /// Blocks a rollback that would drop the digest of a `changed` container, because no run has stored one for `to`.
    pub(super) fn unknown_digest_blocker(&self, changed: &[&TemplateContainer], to: &Version) -> Option<Wait> {
        if !matches!(self.digest_policy, Some(DigestPolicy::Rollback(_))) || self.may_unpin || !is_plain_tag(to) {
            return None;
        }
        let container =
            changed.iter().find(|container| container.is_pinned && self.digest_for(container, to).is_none())?;
        let message = format!(
            "{} runs {}, and no run has stored a digest for {}; set `unpin: true` to roll back to the tag alone, or put {to} into the fleet file",
            self.title,
            container.admitted_image,
            self.image_tag_for(container, to)
        );
        Some(Wait::new(Reason::Invalid, message))
    }
}
