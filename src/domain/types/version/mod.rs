//! Versions as vendors write them: their order, and the stream of an upgrade between two versions.

mod parse;
mod range;
#[cfg(test)]
mod tests;

use std::{cmp::Ordering, fmt};

use serde::{Deserialize, Serialize};

use self::parse::{ParsedVersion, date_order, variants_in_name, variants_in_other_tag};
pub use self::{
    parse::PRE_RELEASES,
    range::{RangeError, VersionRange},
};

/// The numbers that a version starts with, filled up with zeros.
pub type VersionNumbers = [u64; 4];

/// Stands where a version has its digest, to say that the image has none.
const UNPINNED: &str = "unpinned";

/// A version as written. Equality compares the text, because an image tag must match exactly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version(String);

/// The first number of `X.Y.Z` that an upgrade changes.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    strum::VariantNames,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::EnumIter,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Stream {
    X,
    Y,
    Z,
    Unknown,
}

impl Version {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Stands for the version of a rollout whose `follow` has not chosen one yet.
    pub fn unchosen() -> Self {
        Self(String::new())
    }

    pub fn is_unchosen(&self) -> bool {
        self.0.is_empty()
    }

    /// The numbers after any name: 14, 8 and 0 for `postgresql-14.8.0`.
    pub fn numbers(&self) -> Option<VersionNumbers> {
        ParsedVersion::parse(self.split_name().1).map(|parsed| parsed.numbers)
    }

    pub fn is_prerelease(&self) -> bool {
        ParsedVersion::parse(self.split_name().1).is_some_and(|parsed| parsed.pre_release)
    }

    /// Whether the version is free of characters that a URL, a query or a command line could take for syntax. The only
    /// exception is `+`, which the caller has to escape.
    pub fn is_safe_to_interpolate(&self) -> bool {
        let is_safe = |c: char| c.is_ascii_alphanumeric() || "._-+".contains(c);
        self.0.starts_with(|c: char| c.is_ascii_alphanumeric()) && self.0.len() <= 128 && self.0.chars().all(is_safe)
    }

    /// The image digest after the version, as in `1.1.0@sha256:…`.
    pub fn digest(&self) -> Option<&str> {
        self.0.split_once('@').map(|(_, digest)| digest)
    }

    /// Like [`Self::digest`], but `None` for `1.1.0@unpinned`.
    pub fn image_digest(&self) -> Option<&str> {
        self.digest().filter(|digest| *digest != UNPINNED)
    }

    /// The version of one build of this tag: `1.1.0@sha256:…`, or `1.1.0@unpinned` for the image with no digest.
    pub fn with_image_digest(&self, digest: Option<&str>) -> Self {
        Self(format!("{}@{}", self.without_digest(), digest.unwrap_or(UNPINNED)))
    }

    pub fn without_digest(&self) -> Self {
        self.0.split('@').next().unwrap_or_default().into()
    }

    /// Whether the text is a pattern for several versions, such as `1.33.x`.
    pub fn is_wildcard(&self) -> bool {
        let core = self.0.trim_start_matches('v').split(['-', '+', '@']).next().unwrap_or_default();
        let is_wild = |part: &str| part.is_empty() || part.eq_ignore_ascii_case("x");
        core.split('.').any(is_wild) && core.split('.').all(|part| is_wild(part) || part.parse::<u64>().is_ok())
    }

    /// The words that tell one build of a release from another, such as `alpine` in `1.2.3-alpine3.20`.
    pub fn variants(&self) -> Vec<String> {
        let (name, number) = self.split_name();
        match ParsedVersion::parse(number) {
            Some(parsed) => [variants_in_name(name), parsed.variants()].concat(),
            None => variants_in_other_tag(self.without_digest().as_str()),
        }
    }

    /// Whether an upgrade to `to` drops a variant. Replacing one variant with another is a choice, not a loss.
    pub fn loses_variant_to(&self, to: &Self) -> bool {
        to.variants().len() < self.variants().len()
    }

    /// `None` if the versions have no order, as with commit hashes or two variants of one release.
    pub fn order(&self, other: &Self) -> Option<Ordering> {
        date_order(&self.0, &other.0).or_else(|| self.parse_both(other).and_then(|(own, other)| own.order(&other)))
    }

    /// Whether `other` is this version or a vendor's build of it, so that rules for this version apply to `other`.
    pub fn matches_build(&self, other: &Self) -> bool {
        let own = self.0.trim_start_matches('v');
        let other = other.0.trim_start_matches('v');
        let is_build = |rest: &str| ["+", "@", "-gke.", "-eks-"].iter().any(|start| rest.starts_with(start));
        other.strip_prefix(own).is_some_and(|rest| rest.is_empty() || is_build(rest))
    }

    pub fn is_after(&self, other: &Self) -> bool {
        self.order(other) == Some(Ordering::Greater)
    }

    /// `1.3` is a prefix of `v1.3.7` and `1.3.7-alpine`, but not of `1.30`.
    pub fn is_prefix_of(&self, other: &Self) -> bool {
        let own = self.0.trim_start_matches('v');
        let other = other.0.trim_start_matches('v');
        other.strip_prefix(own).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '-', '+', '@']))
    }

    /// Whether a Kubernetes server that reports `found` is on this version. A release candidate does not meet its
    /// release.
    pub fn is_met_by(&self, found: &Self) -> bool {
        self.is_prefix_of(found) && !self.is_after(found)
    }

    /// This version with as many numbers as `other` has: `v1.32.4-eks-49a6c0` becomes `1.32` if `other` is `1.33`.
    pub fn with_precision_of(&self, other: &Self) -> Self {
        let full = self.with_v_prefix_of(other);
        let numbers = full.0.split(['-', '+']).next().unwrap_or_default().split('.');
        let cut = Self(numbers.take(other.0.split('.').count()).collect::<Vec<_>>().join("."));
        if other.0.contains(['-', '+']) || !cut.is_met_by(self) { full } else { cut }
    }

    /// Whether the version has a major, a minor and a patch number.
    pub fn has_patch_number(&self) -> bool {
        self.major_minor().is_some() && self.0.split(['-', '+']).next().is_some_and(|text| text.split('.').count() == 3)
    }

    /// This version with a leading `v` if `other` has one, and without a leading `v` otherwise.
    pub fn with_v_prefix_of(&self, other: &Self) -> Self {
        Self(format!("{}{}", if other.0.starts_with('v') { "v" } else { "" }, self.0.trim_start_matches('v')))
    }

    /// The major and the minor number.
    pub fn major_minor(&self) -> Option<(u64, u64)> {
        ParsedVersion::parse(&self.0).map(|parsed| (parsed.numbers[0], parsed.numbers[1]))
    }

    /// Whether an upgrade to `to` skips a minor release, judging by the numbers alone.
    pub fn skips_minor_to(&self, to: &Self) -> bool {
        let Some((major, minor)) = self.major_minor() else { return false };
        let next_minor = (major, minor.saturating_add(1));
        let next_major = (major.saturating_add(1), 0);
        to.major_minor().is_some_and(|to| to > next_minor && to != next_major)
    }

    pub fn stream_to(&self, to: &Self) -> Stream {
        match self.parse_both(to) {
            Some((a, b)) if a.numbers[0] != b.numbers[0] => Stream::X,
            Some((a, b)) if a.numbers[1] != b.numbers[1] => Stream::Y,
            Some(_) => Stream::Z,
            None => Stream::Unknown,
        }
    }

    /// Splits `postgresql-14.8.0` into its name, including the dash, and its number. The name is empty for `14.8.0`.
    pub fn split_name(&self) -> (&str, &str) {
        if ParsedVersion::parse(&self.0).is_some() {
            return ("", &self.0);
        }
        let is_number =
            |start: &usize| self.0[*start..].contains('.') && ParsedVersion::parse(&self.0[*start..]).is_some();
        let mut starts = self.0.match_indices('-').map(|(dash, _)| dash + 1);
        self.0.split_at(starts.find(is_number).unwrap_or(0))
    }

    /// Parses both versions. `None` if their names differ, because such versions cannot be compared.
    fn parse_both(&self, other: &Self) -> Option<(ParsedVersion, ParsedVersion)> {
        let (name, number) = self.split_name();
        let (other_name, other_number) = other.split_name();
        if name != other_name {
            return None;
        }
        ParsedVersion::parse(number).zip(ParsedVersion::parse(other_number))
    }

    /// Whether the two versions are equal, ignoring a leading `v`.
    pub fn is_same(&self, other: &str) -> bool {
        self.0.trim_start_matches('v') == other.trim_start_matches('v')
    }
}

impl From<&str> for Version {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
