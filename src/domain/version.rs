//! Versions as vendors write them: their order, and the stream of a move between two.

use std::{cmp::Ordering, fmt};

use serde::{Deserialize, Serialize};

/// A version as written. Equality is of the text, because an image tag matches exactly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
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
    utoipa::ToSchema,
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
    pub fn is_plain(&self) -> bool {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-+".contains(c);
        self.0.starts_with(|c: char| c.is_ascii_alphanumeric()) && self.0.len() <= 128 && self.0.chars().all(is_plain)
    }

    /// `None` where there is no order: commit hashes, or two flavours of one release.
    pub fn order(&self, other: &Self) -> Option<Ordering> {
        let (a, b) = self.parts_with(other)?;
        let release = a.numbers.cmp(&b.numbers).then_with(|| match (a.pre_release, b.pre_release) {
            (true, true) => a.suffix.cmp(&b.suffix),
            (a, b) => b.cmp(&a),
        });
        if release.is_ne() { Some(release) } else { build_order(&a.suffix, &b.suffix) }
    }

    /// Whether what was written for this version holds for the other: it is the same, or a vendor's build of it.
    pub fn stands_for(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|it| it.as_str().trim_start_matches('v'));
        let is_build = |rest: &str| ["+", "-gke.", "-eks-"].iter().any(|start| rest.starts_with(start));
        other.strip_prefix(own).is_some_and(|rest| rest.is_empty() || is_build(rest))
    }

    pub fn is_after(&self, other: &Self) -> bool {
        self.order(other) == Some(Ordering::Greater)
    }

    /// `1.3` takes in `v1.3.7` and `1.3.7-alpine`, but not `1.30`.
    pub fn takes_in(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|version| version.0.trim_start_matches('v'));
        other.strip_prefix(own).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '-', '+']))
    }

    /// Whether a Kubernetes that reports `found` is on this version. A release candidate is not on its release.
    pub fn is_met_by(&self, found: &Self) -> bool {
        self.takes_in(found) && !self.is_after(found)
    }

    /// In as few parts as `other` is written in: `v1.32.4-eks-49a6c0` is `1.32` beside `1.33`.
    pub fn cut_like(&self, other: &Self) -> Self {
        let whole = self.spelled_like(other);
        let numbers = whole.0.split(['-', '+']).next().unwrap_or_default().split('.');
        let cut = Self(numbers.take(other.0.split('.').count()).collect::<Vec<_>>().join("."));
        if other.0.contains(['-', '+']) || !cut.is_met_by(self) { whole } else { cut }
    }

    /// Whether it has a major, a minor and a patch number.
    pub fn is_whole(&self) -> bool {
        self.minor().is_some() && self.0.split(['-', '+']).next().is_some_and(|it| it.split('.').count() == 3)
    }

    /// With a leading `v` if `other` has one, and without if not.
    pub fn spelled_like(&self, other: &Self) -> Self {
        Self(format!("{}{}", if other.0.starts_with('v') { "v" } else { "" }, self.0.trim_start_matches('v')))
    }

    /// The major and the minor number.
    pub fn minor(&self) -> Option<(u64, u64)> {
        Parts::parse(&self.0).map(|parts| (parts.numbers[0], parts.numbers[1]))
    }

    /// Whether a move to `to` leaves out a minor release, as far as the numbers tell.
    pub fn jumps_to(&self, to: &Self) -> bool {
        self.minor().zip(to.minor()).is_some_and(|((major, minor), to)| {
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
        let is_number = |at: &usize| self.0[*at..].contains('.') && Parts::parse(&self.0[*at..]).is_some();
        let mut starts = [0].into_iter().chain(self.0.match_indices('-').map(|(at, _)| at + 1));
        self.0.split_at(starts.find(is_number).filter(|_| Parts::parse(&self.0).is_none()).unwrap_or(0))
    }

    /// Two versions can be compared only under the same name.
    fn parts_with(&self, other: &Self) -> Option<(Parts, Parts)> {
        let ((name, own), (other_name, other)) = (self.split_name(), other.split_name());
        Parts::parse(own).zip(Parts::parse(other)).filter(|_| name == other_name)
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

struct Parts {
    numbers: [u64; 4],
    pre_release: bool,
    suffix: Vec<Token>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Token {
    Number(u64),
    Word(String),
}

const PRE_RELEASES: [&str; 10] = ["alpha", "beta", "rc", "pre", "preview", "dev", "snapshot", "nightly", "ec", "m"];

/// Git abbreviates a commit to seven characters, which are sometimes all digits.
const HASH_LENGTH: usize = 7;

impl Parts {
    fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix(['v', 'V']).unwrap_or(text);
        let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let (core, rest) = text.split_at(end);
        let looks_like_hash = text.len() >= HASH_LENGTH && text.chars().all(|c| c.is_ascii_hexdigit());
        if looks_like_hash || (!core.contains('.') && core.len() >= HASH_LENGTH) {
            return None;
        }
        let mut numbers = [0; 4];
        for (index, part) in core.trim_end_matches('.').split('.').enumerate() {
            *numbers.get_mut(index)? = part.parse().ok()?;
        }
        let suffix = tokens(rest);
        let first_word = suffix.iter().find(|token| **token != Token::Number(0));
        let pre_release = !rest.starts_with('+')
            && matches!(first_word, Some(Token::Word(word)) if PRE_RELEASES.contains(&word.as_str()));
        let delimited = rest.is_empty() || rest.starts_with(['-', '+', '_']);
        (delimited || pre_release || core.contains('.')).then_some(Self { numbers, pre_release, suffix })
    }
}

fn tokens(text: &str) -> Vec<Token> {
    text.split(|c: char| !c.is_ascii_alphanumeric())
        .flat_map(|word| word.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()))
        .map(|chunk| String::from_utf8_lossy(chunk).to_ascii_lowercase())
        .map(|chunk| chunk.parse().map_or(Token::Word(chunk), Token::Number))
        .collect()
}

/// Builds are ordered by their numbers, if the words around them are the same.
fn build_order(a: &[Token], b: &[Token]) -> Option<Ordering> {
    if a == b {
        return Some(Ordering::Equal);
    }
    let alike = |pair| matches!(pair, (&Token::Number(_), &Token::Number(_))) || pair.0 == pair.1;
    // What follows `eks` is a commit hash.
    let hashed = matches!(a.first(), Some(Token::Word(word)) if word == "eks");
    (a.len() == b.len() && a.iter().zip(b).all(alike) && !hashed).then(|| a.cmp(b))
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
            ("latest", "1.0"),
            ("", "1"),
        ] {
            assert_eq!(order(a, b), None, "{a} {b}");
        }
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
