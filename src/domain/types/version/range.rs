//! Ranges of versions, such as `~1.17` and `>=1.17.5 <1.17.7`.
//!
//! A range looks only at a version's numbers, so `1.17.2` includes `v1.17.2-alpine`. The crate `semver` does not fit:
//! it reads a bare `1.17.2` as `^1.17.2`, and knows neither a fourth number nor a leading zero.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Version, VersionNumbers};

const LOWEST: VersionNumbers = [0; 4];
const HIGHEST: VersionNumbers = [u64::MAX; 4];
/// Longer operators come first, so that `>=` is not read as `>`.
const OPERATORS: [&str; 7] = [">=", "<=", ">", "<", "=", "~", "^"];

/// A set of versions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct VersionRange {
    text: String,
    /// One for each alternative. Empty if `text` is one build, such as `1.33.4+k3s1` or a commit hash.
    intervals: Vec<Interval>,
}

/// The versions from `low` up to, and without, `high`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Interval {
    low: VersionNumbers,
    high: VersionNumbers,
}

/// Why a text is not a range. Each variant holds the text.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RangeError {
    #[error("{0:?} is not a version or a range; write it as in \"1.17.2\", \"~1.17\", \">=1.17.5 <1.18\" or \"*\"")]
    Syntax(String),
    #[error("no version is in the range {0:?}; to join two ranges, put `||` between them")]
    Empty(String),
}

impl VersionRange {
    pub fn contains(&self, version: &Version) -> bool {
        let written = Version::from(self.text.as_str());
        if self.is_one_build() {
            return written.matches_build(version);
        }
        written.matches_build(version) || version.numbers().is_some_and(|numbers| self.contains_numbers(numbers))
    }

    pub fn contains_numbers(&self, numbers: VersionNumbers) -> bool {
        self.intervals.iter().any(|interval| interval.low <= numbers && numbers < interval.high)
    }

    /// Whether every version of `other` is in this range.
    pub fn covers(&self, other: &Self) -> bool {
        if other.is_one_build() {
            return self.contains(&other.text.as_str().into());
        }
        let is_covered =
            |inner: &Interval| self.intervals.iter().any(|outer| outer.low <= inner.low && inner.high <= outer.high);
        other.intervals.iter().all(is_covered)
    }

    pub fn is_one_build(&self) -> bool {
        self.intervals.is_empty()
    }

    /// The lowest version in the range.
    pub fn lowest(&self) -> Version {
        let [major, minor, patch, _] = self.intervals.iter().map(|interval| interval.low).min().unwrap_or(LOWEST);
        format!("{major}.{minor}.{patch}").as_str().into()
    }
}

impl FromStr for VersionRange {
    type Err = RangeError;

    fn from_str(text: &str) -> Result<Self, RangeError> {
        let text = text.trim().to_owned();
        let Some(intervals) = text.split("||").map(parse_alternative).collect::<Option<Vec<_>>>() else {
            let build = Version::from(text.as_str());
            let is_mistyped_number = text.chars().all(|c| c.is_ascii_digit() || c == '.');
            if !build.without_digest().is_safe_to_interpolate() || build.is_wildcard() || is_mistyped_number {
                return Err(RangeError::Syntax(text));
            }
            return Ok(Self { text, intervals: Vec::new() });
        };
        if intervals.iter().any(|interval| interval.low >= interval.high) {
            return Err(RangeError::Empty(text));
        }
        Ok(Self { text, intervals })
    }
}

/// Parses comparisons that must all hold, separated by spaces or commas.
fn parse_alternative(text: &str) -> Option<Interval> {
    let mut words = text.split([' ', ',']).filter(|word| !word.is_empty()).peekable();
    words.peek()?;
    let mut result = Interval { low: LOWEST, high: HIGHEST };
    while let Some(word) = words.next() {
        let operator = OPERATORS.into_iter().find(|operator| word.starts_with(operator)).unwrap_or_default();
        let version = if word == operator { words.next()? } else { &word[operator.len()..] };
        let interval = compare(operator, &parse_numbers(version)?);
        result = Interval { low: result.low.max(interval.low), high: result.high.min(interval.high) };
    }
    Some(result)
}

/// The numbers before the first wildcard: `v1.17.x` gives 1 and 17.
fn parse_numbers(text: &str) -> Option<Vec<u64>> {
    let is_wildcard = |part: &&str| ["*", "x", "X"].contains(part);
    let parts: Vec<_> = text.strip_prefix('v').unwrap_or(text).split('.').collect();
    let (numbers, wildcards) = parts.split_at(parts.iter().position(is_wildcard).unwrap_or(parts.len()));
    if parts.len() > LOWEST.len() || !wildcards.iter().all(is_wildcard) {
        return None;
    }
    numbers.iter().map(|part| if part.starts_with('+') { None } else { part.parse().ok() }).collect()
}

fn compare(operator: &str, numbers: &[u64]) -> Interval {
    let mut low = LOWEST;
    low[..numbers.len()].copy_from_slice(numbers);
    // The first version that differs in one of the first `count` numbers.
    let after = |count: usize| {
        let count = count.min(numbers.len());
        let Some(last) = count.checked_sub(1) else { return HIGHEST };
        let mut high = LOWEST;
        high[..count].copy_from_slice(&numbers[..count]);
        high[last] = high[last].saturating_add(1);
        high
    };
    match operator {
        ">=" => Interval { low, high: HIGHEST },
        ">" => Interval { low: after(numbers.len()), high: HIGHEST },
        "<" => Interval { low: LOWEST, high: low },
        "<=" => Interval { low: LOWEST, high: after(numbers.len()) },
        "~" => Interval { low, high: after(2) },
        "^" => Interval { low, high: after(numbers.iter().take_while(|number| **number == 0).count() + 1) },
        _ => Interval { low, high: after(numbers.len()) },
    }
}

impl TryFrom<String> for VersionRange {
    type Error = RangeError;

    fn try_from(text: String) -> Result<Self, RangeError> {
        text.parse()
    }
}

impl From<VersionRange> for String {
    fn from(range: VersionRange) -> Self {
        range.text
    }
}

impl fmt::Display for VersionRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(text: &str) -> VersionRange {
        text.parse().unwrap()
    }

    #[test]
    fn a_range_has_the_versions_that_it_names() {
        for (text, inside, outside) in [
            ("*", "0.0.1 v99.1.0-alpine", "latest"),
            ("1.17.2", "1.17.2 v1.17.2 1.17.2-alpine 1.17.2+k3s1 1.17.2.1", "1.17.20 1.17.3 1.17"),
            ("1.20", "1.20.0 1.20.31", "1.2.0 1.21.0"),
            ("1.17.x", "1.17.9", "1.18.0"),
            ("~1.17", "1.17.0 1.17.10", "1.16.9 1.18.0-rc.1 1.170.0"),
            ("~1.17.3", "1.17.3 1.17.10", "1.17.2 1.18.0"),
            ("~1", "1.99.0", "2.0.0"),
            ("^1.2.3", "1.2.3 1.9.0", "1.2.2 2.0.0"),
            ("^0.2.3", "0.2.9", "0.3.0"),
            (">=1.17.5 <1.17.7", "1.17.5 1.17.6", "1.17.4 1.17.7"),
            (">= v1.2, <= 1.4", "1.2.0 1.4.99", "1.5.0"),
            (">1.2", "1.3.0", "1.2.9"),
            ("~1.2 || ~2024.01", "1.2.1 2024.01.5", "1.3.0"),
            ("1.33.4+k3s1", "v1.33.4+k3s1", "v1.33.4+k3s2 v1.33.4+k3s12"),
            ("fe12ab3", "fe12ab3", "fe12ab4"),
            ("1234567", "1234567", "1234568"),
            ("~14.8", "postgresql-14.8.1", "postgresql-14.9.0"),
        ] {
            for version in inside.split(' ') {
                assert!(range(text).contains(&version.into()), "{version} is in {text}");
            }
            for version in outside.split(' ') {
                assert!(!range(text).contains(&version.into()), "{version} is not in {text}");
            }
        }
    }

    #[test]
    fn a_mistyped_range_is_refused() {
        for text in ["", ">=", "1..2", "1.x.2", "1.2 - 1.4", "~>1.2", "=>1.2", ">=1.2.0-rc1", "1.2 ||", "1.2.3.4.5"] {
            assert_eq!(text.parse::<VersionRange>(), Err(RangeError::Syntax(text.into())));
        }
        for text in [">=2 <1", "1.17.2, 1.17.3"] {
            assert_eq!(text.parse::<VersionRange>(), Err(RangeError::Empty(text.into())));
        }
    }

    #[test]
    fn a_wider_range_covers_a_narrower_one() {
        assert!(range("~1.17").covers(&range("1.17.2")) && range("~1.17").covers(&range("1.17.2+k3s1")));
        assert!(!range("1.17.1").covers(&range("1.17.12")) && !range("1.17.2+k3s1").covers(&range("1.17.2")));
    }
}
