//! Image tags, and the digests that a run has pinned them to.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use super::version::Version;

/// The name under which container runtimes know Docker Hub.
pub const DOCKER_HUB: &str = "docker.io";

/// A tag in a repository. Every spelling of one image gives the same value: `nginx` is `docker.io/library/nginx`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ImageTag {
    /// The registry's host, with its port if the image names one.
    pub registry: String,
    /// The repository's path in the registry.
    pub path: String,
    pub tag: String,
}

impl ImageTag {
    /// Reads `repository` as a container runtime does.
    pub fn new(repository: &str, tag: &str) -> Self {
        let is_host = |part: &str| part == "localhost" || part.contains(['.', ':']) || part != part.to_lowercase();
        let (registry, path) = match repository.split_once('/') {
            Some(("index.docker.io", path)) => (DOCKER_HUB, path),
            Some((first, path)) if is_host(first) => (first, path),
            Some(_) | None => (DOCKER_HUB, repository),
        };
        let prefix = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        Self { registry: registry.to_lowercase(), path: format!("{prefix}{path}"), tag: tag.to_owned() }
    }
}

impl fmt::Display for ImageTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}:{}", self.registry, self.path, self.tag)
    }
}

/// A tag, with the digest that its registry gave for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedImage {
    #[serde(flatten)]
    pub image: ImageTag,
    pub digest: String,
}

impl fmt::Display for PinnedImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.image, self.digest)
    }
}

/// An image that a container should run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WantedImage {
    pub image: ImageTag,
    /// The container's digest, if the container already has the wanted repository and tag.
    pub current_digest: Option<String>,
}

/// Pinned images, oldest first. Each tag of a repository has one digest, which never changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageDigests(Arc<Vec<PinnedImage>>);

impl ImageDigests {
    pub fn iter(&self) -> impl Iterator<Item = &PinnedImage> {
        self.0.iter()
    }

    pub fn get(&self, image: &ImageTag) -> Option<&str> {
        self.iter().find(|pinned| pinned.image == *image).map(|pinned| pinned.digest.as_str())
    }

    /// Adds the image, unless its tag has a digest already.
    pub fn insert(&mut self, pinned: PinnedImage) {
        if self.get(&pinned.image).is_none() {
            Arc::make_mut(&mut self.0).push(pinned);
        }
    }

    /// Whether the tag is pinned in any repository.
    pub fn has_tag(&self, tag: &str) -> bool {
        self.iter().any(|pinned| pinned.image.tag == tag)
    }

    /// Whether the tag is pinned to this digest in any repository. A digest names the content, so the image is the same
    /// after an admission webhook has pointed it at a mirror.
    pub fn has_digest(&self, tag: &str, digest: Option<&str>) -> bool {
        self.iter().any(|pinned| pinned.image.tag == tag && Some(pinned.digest.as_str()) == digest)
    }

    /// Whether the registry has to be asked before the container can be given the image, or found to have it.
    pub fn needs_lookup(&self, WantedImage { image, current_digest }: &WantedImage) -> bool {
        self.get(image).is_none() && !self.has_digest(&image.tag, current_digest.as_deref())
    }

    /// Only the images that bear on these containers.
    pub fn narrowed_to(&self, wanted: &[WantedImage]) -> Self {
        let is_relevant = |pinned: &&PinnedImage| {
            wanted.iter().any(|WantedImage { image, current_digest }| {
                *image == pinned.image
                    || (image.tag == pinned.image.tag && current_digest.as_ref() == Some(&pinned.digest))
            })
        };
        Self(Arc::new(self.iter().filter(is_relevant).cloned().collect()))
    }

    /// These images followed by the `later` images, which win where both have a tag. Only the last `limit` are kept.
    pub fn followed_by(&self, later: &Self, limit: usize) -> Self {
        let kept = self.iter().filter(|pinned| later.get(&pinned.image).is_none());
        let mut images: Vec<_> = kept.chain(later.iter()).cloned().collect();
        images.drain(..images.len().saturating_sub(limit));
        Self(Arc::new(images))
    }
}

/// The digests that a driver with `pin: true` works with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DigestPolicy {
    /// The run's digests. A container is on the version `to` only with one of them.
    Upgrade { to: Version, digests: ImageDigests },
    /// The digests of this run and of earlier runs. They complete an image that has to be written, and a container that
    /// has the right tag needs none of them.
    Rollback(ImageDigests),
}

/// Why it is not known that an image which a target needs exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UnconfirmedImage {
    LookupRunning,
    Missing,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digests(images: &[(&str, &str, &str)]) -> ImageDigests {
        let mut digests = ImageDigests::default();
        for (repository, tag, digest) in images {
            digests.insert(PinnedImage { image: ImageTag::new(repository, tag), digest: (*digest).into() });
        }
        digests
    }

    #[test]
    fn repositories_are_read_as_a_container_runtime_reads_them() {
        for (repository, expected) in [
            ("nginx", "docker.io/library/nginx:1"),
            ("docker.io/nginx", "docker.io/library/nginx:1"),
            ("index.docker.io/library/nginx", "docker.io/library/nginx:1"),
            ("shop/cart", "docker.io/shop/cart:1"),
            ("docker.io/shop.eu/cart", "docker.io/shop.eu/cart:1"),
            ("localhost/cart", "localhost/cart:1"),
            ("Mirror/cart", "mirror/cart:1"),
            ("mirror:5000/shop/cart", "mirror:5000/shop/cart:1"),
            ("[::1]:5000/cart", "[::1]:5000/cart:1"),
        ] {
            assert_eq!(ImageTag::new(repository, "1").to_string(), expected);
        }
    }

    #[test]
    fn the_first_digest_of_a_tag_wins() {
        let digests = digests(&[("nginx", "1", "first"), ("docker.io/library/nginx", "1", "second")]);
        assert_eq!(digests.iter().map(ToString::to_string).collect::<Vec<_>>(), ["docker.io/library/nginx:1@first"]);
    }

    #[test]
    fn a_mirror_needs_its_own_lookup_unless_the_container_has_a_digest_of_the_run() {
        let digests = digests(&[("shop/cart", "1", "a")]);
        let needs_lookup = |repository, tag, digest: Option<&str>| {
            let current_digest = digest.map(String::from);
            digests.needs_lookup(&WantedImage { image: ImageTag::new(repository, tag), current_digest })
        };
        assert!(!needs_lookup("shop/cart", "1", None) && !needs_lookup("mirror.test/cart", "1", Some("a")));
        assert!(needs_lookup("mirror.test/cart", "1", None) && needs_lookup("mirror.test/cart", "1", Some("b")));
        assert!(needs_lookup("shop/cart", "2", Some("a")));
    }

    #[test]
    fn later_digests_replace_earlier_ones_and_the_oldest_are_dropped() {
        let earlier = digests(&[("cart", "1", "a"), ("cart", "2", "b"), ("cart", "3", "c")]);
        let all = earlier.followed_by(&digests(&[("cart", "2", "d")]), 2);
        assert_eq!(all, digests(&[("cart", "3", "c"), ("cart", "2", "d")]));
    }
}
