//! The text around the version in the value, such as the repository of an image.

use crate::domain::types::version::Version;

/// The setting `value`, split at its `{{ to }}`.
#[derive(Clone, Debug, Default)]
pub struct ValueFormat {
    prefix: String,
    suffix: String,
}

impl ValueFormat {
    /// `value` has been filled in for `to`.
    pub fn new(value: Option<&str>, to: &Version) -> Self {
        let (prefix, suffix) = value.and_then(|value| value.rsplit_once(to.as_str())).unwrap_or_default();
        Self { prefix: prefix.to_owned(), suffix: suffix.to_owned() }
    }

    pub fn value_for(&self, version: &Version) -> String {
        format!("{}{version}{}", self.prefix, self.suffix)
    }

    /// `None` for a value in another format, or with a range or a digest, which an edit would drop.
    pub fn version_in(&self, value: &str) -> Option<Version> {
        let version = Version::from(value.strip_prefix(&self.prefix)?.strip_suffix(&self.suffix)?);
        Some(version)
            .filter(|version| version.is_safe_to_interpolate() && !version.is_wildcard() && version.digest().is_none())
    }

    /// The version that an image's tag or a chart's version stands for. Flux may add build metadata to a chart's.
    pub fn version_in_tag(&self, tag: &str, in_git: &Version) -> Version {
        let tag_prefix = self.prefix.rsplit(':').next().unwrap_or_default();
        let version = tag.strip_prefix(tag_prefix).and_then(|rest| rest.strip_suffix(&self.suffix)).unwrap_or(tag);
        if in_git.as_str().contains('+') {
            version.into()
        } else {
            version.split('+').next().unwrap_or_default().into()
        }
    }
}
