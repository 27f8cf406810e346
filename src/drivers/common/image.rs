//! Container image references: `[registry[:port]/]path[:tag][@digest]`.

use std::sync::LazyLock;

use regex::Regex;

use crate::domain::types::version::Version;

/// Splits an image into its repository, its tag and its digest.
fn split(image: &str) -> (&str, Option<&str>, Option<&str>) {
    let (named, digest) = image.split_once('@').map_or((image, None), |(named, digest)| (named, Some(digest)));
    // A colon before the last slash belongs to the registry's port.
    match named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
        Some((repository, tag)) => (repository, Some(tag), digest),
        None => (named, None, digest),
    }
}

pub fn repository(image: &str) -> &str {
    split(image).0
}

/// The repository without the `docker.io/` and `library/` that a container runtime adds by default.
pub fn short_repository(image: &str) -> &str {
    let name = repository(image);
    let name = name.strip_prefix("docker.io/").or(name.strip_prefix("index.docker.io/")).unwrap_or(name);
    name.strip_prefix("library/").unwrap_or(name)
}

pub fn digest(image: &str) -> Option<&str> {
    split(image).2
}

pub fn tag(image: &str) -> Option<&str> {
    split(image).1
}

/// Whether `found` is the image `written`, allowing for an added digest or another registry.
pub fn is_equivalent(found: &str, written: &str) -> bool {
    match digest(written) {
        Some(wanted) => digest(found) == Some(wanted),
        None => version(found) == version(written),
    }
}

/// The image's tag, or else its digest, or else `latest`.
pub fn version(image: &str) -> Version {
    let (_, tag, digest) = split(image);
    tag.or(digest).unwrap_or("latest").into()
}

pub fn is_digest(text: &str) -> bool {
    text.split_once(':').is_some_and(|(algorithm, hash)| algorithm.starts_with("sha") && is_tag(hash))
}

pub fn is_tag(text: &str) -> bool {
    static TAG: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("^(?-u)\\w[\\w.-]{0,127}$").expect("the pattern is a constant"));
    TAG.is_match(text)
}

pub fn is_repository(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:".contains(c);
    repository(text) == text && text.chars().all(allowed) && !text.split('/').any(str::is_empty)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repository_and_version_are_parsed_around_ports_and_digests() {
        for (image, expected) in [
            ("cart", ("cart", "latest")),
            ("registry.test:5000/cart", ("registry.test:5000/cart", "latest")),
            ("registry.test:5000/shop/cart:1.2@sha256:ab", ("registry.test:5000/shop/cart", "1.2")),
            ("cart@sha256:ab", ("cart", "sha256:ab")),
        ] {
            assert_eq!((repository(image), version(image).as_str()), expected);
        }
        assert!(
            is_repository("registry.test:5000/cart") && !is_repository("cart:1.2") && !is_repository("https://a/b")
        );
        assert!(is_tag("v1.2_a-b") && !is_tag("1.2+k3s1") && !is_tag("-1"));
    }
}
