//! What a move would lose or leave behind without a word.

use super::{ContainerGroup, ImagePlan, TemplateContainer};
use crate::{
    domain::types::{
        version::Version,
        wait::{Reason, Wait},
    },
    drivers::common::image,
};

impl ContainerGroup {
    /// A variant or a digest that a move to `to` would lose.
    pub fn blockers(&self, to: &Version, earlier: Option<&ImagePlan>) -> Vec<Wait> {
        if self.rollback_plan(to, earlier).is_some() {
            return Vec::new();
        }
        let renamed: Vec<_> = self.containers().filter(|it| self.known_image(it, to, earlier).is_none()).collect();
        let mut problems: Vec<_> = renamed.iter().find_map(|it| self.lost_variant(it, to)).into_iter().collect();
        if to.digest().is_some()
            && let Some(TemplateContainer { name, .. }) =
                self.others.iter().find(|it| !it.has_same_repository_as(&self.main))
        {
            problems
                .push(format!("container {name} of {} runs another repository, which has other digests", self.title));
        }
        let lost_pin = self.lost_digest_blocker.clone().filter(|_| renamed.iter().any(|it| it.is_pinned));
        problems.into_iter().map(|problem| Wait::new(Reason::Invalid, problem)).chain(lost_pin).collect()
    }

    fn lost_variant(&self, container: &TemplateContainer, to: &Version) -> Option<String> {
        let (title, TemplateContainer { name, image, .. }) = (&self.title, container);
        if self.tag_affixes.is_none() && image::version(image).loses_variant_to(to) {
            return Some(format!(
                "{title} runs {image}, and {to} would lose that variant; add it to the version, or set `tag`, as in \"{{{{ to }}}}-alpine\""
            ));
        }
        let (own, tag) = (image::version(image).variants(), self.tag_for(to));
        let is_shared = own == image::version(&self.main.image).variants();
        if own.is_empty() || is_shared || own == Version::from(tag.as_str()).variants() {
            return None;
        }
        Some(format!(
            "container {name} of {title} runs {image}, and the tag {tag} would lose its own variant; give it a rollout of its own"
        ))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.left_behind.iter().map(|TemplateContainer { name, image, .. }| {
            format!(
                "container {name} of {} stays on {image}; list it in `containers` to move it, or set `container` to leave it",
                self.title
            )
        })
    }
}
