//! Versions as vendors write them: their order, and the stream of a move between two.

mod parts;

use std::{cmp::Ordering, fmt};

use serde::{Deserialize, Serialize};

use self::parts::{ParsedVersion, date_order, variants_in_name, variants_in_other_tag};

/// A version as written. Equality is of the text, because an image tag matches exactly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version(String);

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

    /// It has nothing that a URL, a query or a command line could take for syntax, `+` aside.
    pub fn is_safe_to_interpolate(&self) -> bool {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-+".contains(c);
        self.0.starts_with(|c: char| c.is_ascii_alphanumeric()) && self.0.len() <= 128 && self.0.chars().all(is_plain)
    }

    /// The digest of an image that is written after it, as in `1.1.0@sha256:…`.
    pub fn digest(&self) -> Option<&str> {
        self.0.split_once('@').map(|(_, digest)| digest)
    }

    pub fn without_digest(&self) -> Self {
        self.0.split('@').next().unwrap_or_default().into()
    }

    /// Whether it stands for several versions, as `1.33.x` does.
    pub fn is_wildcard(&self) -> bool {
        let core = self.0.trim_start_matches('v').split(['-', '+', '@']).next().unwrap_or_default();
        let is_wild = |part: &str| part.is_empty() || part.eq_ignore_ascii_case("x");
        core.split('.').any(is_wild) && core.split('.').all(|part| is_wild(part) || part.parse::<u64>().is_ok())
    }

    /// The words that tell one build of a release from another, such as `alpine` in `1.2.3-alpine3.20`.
    pub fn variants(&self) -> Vec<String> {
        let (name, number) = self.split_name();
        match ParsedVersion::parse(number) {
            Some(parts) => [variants_in_name(name), parts.variants()].concat(),
            None => variants_in_other_tag(self.without_digest().as_str()),
        }
    }

    /// Whether a move to `to` drops a variant. One that `to` has in its place is a choice, and no loss.
    pub fn loses_variant_to(&self, to: &Self) -> bool {
        to.variants().len() < self.variants().len()
    }

    /// `None` where there is no order: commit hashes, or two variants of one release.
    pub fn order(&self, other: &Self) -> Option<Ordering> {
        date_order(&self.0, &other.0).or_else(|| self.parts_with(other).and_then(|(own, other)| own.order(&other)))
    }

    /// Whether what was written for this version holds for the other: it is the same, or a vendor's build of it.
    pub fn matches_build(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|it| it.as_str().trim_start_matches('v'));
        let is_build = |rest: &str| ["+", "@", "-gke.", "-eks-"].iter().any(|start| rest.starts_with(start));
        other.strip_prefix(own).is_some_and(|rest| rest.is_empty() || is_build(rest))
    }

    pub fn is_after(&self, other: &Self) -> bool {
        self.order(other) == Some(Ordering::Greater)
    }

    /// `1.3` takes in `v1.3.7` and `1.3.7-alpine`, but not `1.30`.
    pub fn is_prefix_of(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|version| version.0.trim_start_matches('v'));
        other.strip_prefix(own).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '-', '+', '@']))
    }

    /// Whether a Kubernetes that reports `found` is on this version. A release candidate is not on its release.
    pub fn is_met_by(&self, found: &Self) -> bool {
        self.is_prefix_of(found) && !self.is_after(found)
    }

    /// In as few parts as `other` is written in: `v1.32.4-eks-49a6c0` is `1.32` beside `1.33`.
    pub fn with_precision_of(&self, other: &Self) -> Self {
        let whole = self.with_v_prefix_of(other);
        let numbers = whole.0.split(['-', '+']).next().unwrap_or_default().split('.');
        let cut = Self(numbers.take(other.0.split('.').count()).collect::<Vec<_>>().join("."));
        if other.0.contains(['-', '+']) || !cut.is_met_by(self) { whole } else { cut }
    }

    /// Whether it has a major, a minor and a patch number.
    pub fn has_patch_number(&self) -> bool {
        self.major_minor().is_some() && self.0.split(['-', '+']).next().is_some_and(|it| it.split('.').count() == 3)
    }

    /// With a leading `v` if `other` has one, and without if not.
    pub fn with_v_prefix_of(&self, other: &Self) -> Self {
        Self(format!("{}{}", if other.0.starts_with('v') { "v" } else { "" }, self.0.trim_start_matches('v')))
    }

    /// The major and the minor number.
    pub fn major_minor(&self) -> Option<(u64, u64)> {
        ParsedVersion::parse(&self.0).map(|parts| (parts.numbers[0], parts.numbers[1]))
    }

    /// Whether a move to `to` leaves out a minor release, as far as the numbers tell.
    pub fn skips_minor_to(&self, to: &Self) -> bool {
        self.major_minor().zip(to.major_minor()).is_some_and(|((major, minor), to)| {
            to > (major, minor.saturating_add(1)) && to != (major.saturating_add(1), 0)
        })
    }

    pub fn stream_to(&self, to: &Self) -> Stream {
        match self.parts_with(to) {
            Some((a, b)) if a.numbers[0] != b.numbers[0] => Stream::X,
            Some((a, b)) if a.numbers[1] != b.numbers[1] => Stream::Y,
            Some(_) => Stream::Z,
            None => Stream::Unknown,
        }
    }

    /// Splits `postgresql-14.8.0` into its name, with the dash, and its number. A plain version has no name.
    pub fn split_name(&self) -> (&str, &str) {
        let is_number = |at: &usize| self.0[*at..].contains('.') && ParsedVersion::parse(&self.0[*at..]).is_some();
        let mut starts = [0].into_iter().chain(self.0.match_indices('-').map(|(at, _)| at + 1));
        self.0.split_at(starts.find(is_number).filter(|_| ParsedVersion::parse(&self.0).is_none()).unwrap_or(0))
    }

    /// Two versions can be compared only under the same name.
    fn parts_with(&self, other: &Self) -> Option<(ParsedVersion, ParsedVersion)> {
        let ((name, own), (other_name, other)) = (self.split_name(), other.split_name());
        ParsedVersion::parse(own).zip(ParsedVersion::parse(other)).filter(|_| name == other_name)
    }

    /// The same but for a leading `v`.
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

#[cfg(test)]
mod tests {
    use super::*;

    fn order(a: &str, b: &str) -> Option<Ordering> {
        Version::from(a).order(&b.into())
    }

    #[test]
    fn later_versions_follow_earlier_ones() {
        for (earlier, later) in [
            ("1.9.0", "v1.10.0"),
            ("1.3", "1.30"),
            ("16", "17"),
            ("1.30.2+k3s1", "1.30.2+k3s2"),
            ("v1.30.2+rke2r9", "v1.30.2+rke2r10"),
            ("1.30.2-gke.1234000", "1.30.2-gke.1500000"),
            ("1.2.0-rc.1", "1.2.0"),
            ("1.2.0-rc.2", "1.2.0-rc.10"),
            ("1.2.0-beta.3", "1.2.0-rc.1"),
            ("1.2.0-rc.1", "1.2.0-alpine"),
            ("17beta1", "17"),
            ("4.19.0-0.nightly-2026", "4.19.0"),
            ("7.4.1.1", "7.4.1.2"),
            ("v2.1.0-40-g0c77d1e", "v2.1.0-150-gfe12ab3"),
            ("v2.1.0", "v2.1.0-40-g0c77d1e"),
            ("v2.1.0-rc.1-4-gfe12ab3", "v2.1.0-rc.1-12-g0c77d1e"),
            ("RELEASE.2024-12-18T13-15-44Z", "RELEASE.2026-06-01T10-00-00Z"),
            ("RELEASE.2026-06-01T09-00-00Z", "RELEASE.2026-06-01T10-00-00Z"),
            ("20261130", "20261201"),
            ("main-20261130-fe12ab3", "main-20261201-0c77d1e"),
            ("1.2.3-20261130", "1.2.3-20261201"),
            ("2026.06.01.9", "2026.06.01.10"),
            ("1.1.0@sha256:ff", "1.2.0@sha256:00"),
        ] {
            assert_eq!(order(earlier, later), Some(Ordering::Less), "{earlier} {later}");
            assert_eq!(order(later, earlier), Some(Ordering::Greater), "{earlier} {later}");
        }
    }

    #[test]
    fn flavours_and_hashes_have_no_order() {
        for (a, b) in [
            ("1.2.0-alpine", "1.2.0"),
            ("1.30.2-eks-1234567", "1.30.2-eks-7654321"),
            ("3fa9c1d", "1.0.0"),
            ("1234567", "7654321"),
            ("12ec345", "13ec345"),
            ("2027.3.9-93a4127", "2027.3.9-15a9033"),
            ("2027.3.9-9304127", "2027.3.9-1509033"),
            ("2027.3.9.93a4127", "2027.3.9.15a9033"),
            ("1.4.0-g8812345", "1.4.0-g2204567"),
            ("1.4.0-dev-93a4127", "1.4.0-dev-15a9033"),
            ("1.4.0+sha.9304127", "1.4.0+sha.1509033"),
            ("v2.1.0-40-gfe12ab3", "v2.1.0-40-g0c77d1e"),
            ("main-20261201-fe12ab3", "main-20261201-0c77d1e"),
            ("main-20261130", "next-20261201"),
            ("latest", "1.0"),
            ("", "1"),
        ] {
            assert_eq!(order(a, b), None, "{a} {b}");
        }
    }

    #[test]
    fn a_variant_is_a_word_that_is_no_stage_and_no_hash() {
        for (version, variant) in [
            ("1.2.3-alpine3.20", "alpine"),
            ("17.5-standard-trixie", "standard trixie"),
            ("1.2.3-rc.1-bookworm", "bookworm"),
            ("7.4.1-debian-12-r3", "debian"),
            ("distroless-1.2.3", "distroless"),
            ("stable-alpine", "alpine"),
            ("RELEASE.2026-06-01T10-00-00Z-cpuv1", "cpuv"),
            ("RELEASE.2026-06-01T10-00-00Z", ""),
            ("main-20261130-fe12ab3", ""),
            ("1.2.3", ""),
            ("1.2.3-rc.1", ""),
            ("1.2.3-r3", ""),
            ("6.1.2.Final", ""),
            ("v2.1.0-150-gfe12ab3", ""),
            ("latest", ""),
        ] {
            assert_eq!(Version::from(version).variants().join(" "), variant, "{version}");
        }
    }

    #[test]
    fn a_wildcard_is_told_from_a_version_with_an_x() {
        assert!(
            ["1.33.x", "v1.X", "1.x.x", "1.33.", "1.33.x-alpine"].iter().all(|it| Version::from(*it).is_wildcard())
        );
        assert!(!["1.33", "1.33.0-x", "linux.x", "8u412"].iter().any(|it| Version::from(*it).is_wildcard()));
    }

    #[test]
    fn a_kubernetes_version_is_met_to_the_precision_that_it_is_written_in() {
        for (wanted, found, is_met) in [
            ("1.33", "v1.33.4-eks-49a6c0", true),
            ("1.33.4", "v1.33.4-gke.1001", true),
            ("v1.33.4+k3s1", "v1.33.4+k3s1", true),
            ("v1.33.4+k3s1", "v1.33.4+k3s10", false),
            ("1.33.4", "v1.33.4-rc1+k3s1", false),
            ("1.3", "v1.33.4", false),
            ("1.33.4", "", false),
        ] {
            assert_eq!(Version::from(wanted).is_met_by(&found.into()), is_met, "{wanted} {found}");
        }
    }

    #[test]
    fn the_stream_is_the_first_part_that_differs() {
        for (from, to, stream) in [
            ("1.2.3", "2.0.0", Stream::X),
            ("v1.2.3", "1.3", Stream::Y),
            ("1.2.3", "1.2.4-alpine", Stream::Z),
            ("1.2.3+k3s1", "1.2.3+k3s2", Stream::Z),
            ("1.2.3", "3fa9c1d", Stream::Unknown),
        ] {
            assert_eq!(Version::from(from).stream_to(&to.into()), stream, "{from} {to}");
        }
    }
}
