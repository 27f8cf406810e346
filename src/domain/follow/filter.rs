//! Which of a source's tags are versions, and which of those a `follow` wants.

use std::{
    cmp::{Ordering, Reverse},
    collections::{BTreeSet, HashMap, HashSet},
};

use super::{Listing, Release};
use crate::domain::types::version::{PRE_RELEASES, Version, VersionNumbers, VersionRange};

/// For each `follow`, this many of the highest versions in its range are kept, and as many in any range.
const MAX_KEPT_VERSIONS: usize = 1000;
/// For each `follow`, this many of the highest tags with another suffix are kept, to explain why they are not taken.
const MAX_KEPT_OTHER_TAGS: usize = 20;

/// The keys of `follow` that select versions.
#[derive(Clone, Debug, PartialEq)]
pub struct ReleaseFilter {
    pub range: VersionRange,
    /// The text before the version in each tag. It is not part of the version.
    pub prefix: String,
    /// The text after the numbers. `None` allows only build metadata, which starts with `+`.
    pub suffix: Option<glob::Pattern>,
    pub allows_prereleases: bool,
}

/// A tag that has the form of a version.
pub(super) struct ParsedTag {
    pub version: Version,
    pub numbers: VersionNumbers,
    number_count: usize,
    pub is_prerelease: bool,
    /// What follows the numbers and the pre-release label.
    pub suffix: String,
}

impl ParsedTag {
    /// A tag needs two numbers or more, because a single one may be a date, a build or a commit hash.
    fn parse(text: &str) -> Option<Self> {
        let version = Version::from(text);
        let unprefixed = text.strip_prefix('v').unwrap_or(text);
        let length = unprefixed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unprefixed.len());
        let (numbers, rest) = unprefixed.split_at(unprefixed[..length].trim_end_matches('.').len());
        let number_count = numbers.split('.').count();
        if number_count < 2 || !version.is_safe_to_interpolate() || version.is_wildcard() {
            return None;
        }
        let after_label = strip_prerelease_label(rest);
        // The label may also follow a variant, as in `1.0.3-alpine-rc1`. Build metadata has no label.
        let mut parts = rest.split('+').next().unwrap_or_default().split('-');
        let has_label = parts.any(|part| strip_prerelease_label(part) == Some(""));
        Some(Self {
            numbers: version.numbers()?,
            version,
            number_count,
            is_prerelease: after_label.is_some() || has_label,
            suffix: after_label.unwrap_or(rest).to_owned(),
        })
    }

    /// Later versions first. Of `v1.2.3` and `1.2.3`, neither comes first.
    pub fn newest_first(&self, other: &Self) -> Ordering {
        // Builds are compared number by number. `Version::order` cannot sort, because some versions have no order.
        let key = |tag: &Self| {
            let words = tag.version.as_str().split(|c: char| !c.is_ascii_digit());
            let label = PRE_RELEASES.iter().filter(|label| tag.version.as_str().contains(**label)).min();
            (label.filter(|_| tag.is_prerelease), words.filter_map(|word| word.parse().ok()).collect::<Vec<u64>>())
        };
        let by_release = other.numbers.cmp(&self.numbers).then(self.is_prerelease.cmp(&other.is_prerelease));
        by_release.then_with(|| key(other).cmp(&key(self)))
    }
}

/// The text after a label such as `-rc.1`, or `None` if `text` starts with no such label.
fn strip_prerelease_label(text: &str) -> Option<&str> {
    let text = text.strip_prefix(['-', '.', '_']).unwrap_or(text);
    let (word, rest) = text.split_at(text.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(text.len()));
    if !PRE_RELEASES.iter().any(|label| label.eq_ignore_ascii_case(word)) {
        return None;
    }
    let is_dashed_number = |rest: &&str| rest.starts_with(|c: char| c.is_ascii_digit());
    let rest = rest.strip_prefix('-').filter(is_dashed_number).unwrap_or(rest);
    Some(rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.'))
}

impl ReleaseFilter {
    pub(super) fn parse(&self, release: &Release) -> Option<ParsedTag> {
        let mut tag = ParsedTag::parse(release.tag.strip_prefix(&self.prefix)?)?;
        tag.is_prerelease |= release.is_prerelease;
        Some(tag)
    }

    pub(super) fn has_suffix(&self, tag: &ParsedTag) -> bool {
        match &self.suffix {
            None => tag.suffix.is_empty() || tag.suffix.starts_with('+'),
            Some(pattern) => pattern.matches(&tag.suffix) || pattern.matches(tag.suffix.trim_start_matches(['-', '+'])),
        }
    }

    /// Why the filter does not want a tag that has the right suffix.
    pub(super) fn objection(&self, tag: &ParsedTag) -> Option<String> {
        if !self.range.contains_numbers(tag.numbers) {
            return Some(format!("is outside the range {}", self.range));
        }
        (tag.is_prerelease && !self.allows_prereleases).then(|| "is a pre-release".to_owned())
    }

    /// Whether the version has the form that this filter's versions have, whatever its numbers are.
    pub fn has_form_of(&self, version: &Version) -> bool {
        ParsedTag::parse(version.as_str()).is_some_and(|tag| self.has_suffix(&tag))
    }

    /// Whether the filter would let this version be chosen.
    pub fn allows(&self, version: &Version) -> bool {
        let tag = ParsedTag::parse(version.without_digest().as_str());
        tag.is_some_and(|tag| self.has_suffix(&tag) && self.objection(&tag).is_none())
    }

    /// The tags that are versions, newest first, each with its item of `releases`.
    ///
    /// A tag such as `1.17` is left out if its major version has tags such as `1.17.2`, because it then moves from one
    /// release to the next.
    pub(super) fn versions<'a, T>(
        &self,
        releases: &'a [T],
        release_of: impl Fn(&T) -> &Release,
    ) -> Vec<(ParsedTag, &'a T)> {
        let mut tags: Vec<_> = releases.iter().filter_map(|item| Some((self.parse(release_of(item))?, item))).collect();
        let with_patch = tags.iter().filter(|(tag, _)| tag.number_count > 2 && self.has_suffix(tag));
        let majors_with_patch: HashSet<_> = with_patch.map(|(tag, _)| tag.numbers[0]).collect();
        tags.retain(|(tag, _)| tag.number_count > 2 || !majors_with_patch.contains(&tag.numbers[0]));
        tags.sort_by(|(a, _), (b, _)| a.newest_first(b));
        tags
    }

    /// The newest tags that the filter wants.
    pub fn newest_tags<'a>(&self, releases: &'a [Release], count: usize) -> Vec<&'a str> {
        let versions = self.versions(releases, |release| release).into_iter();
        let wanted = versions.filter(|(tag, _)| self.has_suffix(tag) && self.objection(tag).is_none());
        wanted.take(count).map(|(_, release)| release.tag.as_str()).collect()
    }
}

/// Drops the tags that are of no use to any of the filters, so that a large repository stays small in the store.
pub fn narrow_listing(listing: &mut Listing, filters: &[ReleaseFilter]) {
    let mut kept = BTreeSet::new();
    for filter in filters {
        let (own, others): (Vec<_>, Vec<_>) = filter
            .versions(&listing.releases, |release| release)
            .into_iter()
            .partition(|(tag, _)| filter.has_suffix(tag));
        let wanted = own.iter().filter(|(tag, _)| filter.objection(tag).is_none()).take(MAX_KEPT_VERSIONS);
        let highest = own.iter().take(MAX_KEPT_VERSIONS).chain(others.iter().take(MAX_KEPT_OTHER_TAGS));
        kept.extend(wanted.chain(highest).map(|(tag, release)| (Reverse(tag.numbers), release.tag.clone())));
    }
    let by_tag: HashMap<_, _> = listing.releases.iter().map(|release| (release.tag.as_str(), release)).collect();
    listing.releases = kept.iter().filter_map(|(_, tag)| by_tag.get(tag.as_str()).copied().cloned()).collect();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures::{listing, release_filter};

    #[track_caller]
    fn assert_wanted(filter: &ReleaseFilter, tags: &str, expected: &str) {
        assert_eq!(filter.newest_tags(&listing(tags).releases, 99).join(" "), expected);
    }

    fn with_suffix(suffix: &str) -> ReleaseFilter {
        ReleaseFilter { suffix: Some(suffix.parse().unwrap()), ..release_filter("*") }
    }

    #[test]
    fn only_releases_are_wanted_and_the_newest_comes_first() {
        let tags = "1.9.0 latest 1.10.0 1.11 1 20261229 1234567 sha256-ab12.sig 1.12.0-rc.1 1.12.0-alpine 1.x 1.13.0@x";
        assert_wanted(&release_filter("*"), tags, "1.10.0 1.9.0");
        assert_wanted(&release_filter("*"), "9.6 9.6.24 17.2 17.10", "17.10 17.2 9.6.24");
        assert_wanted(
            &release_filter("*"),
            "v1.33.4+k3s2 v1.33.4+k3s10 v1.33.5-rc1+k3s1",
            "v1.33.4+k3s10 v1.33.4+k3s2",
        );
    }

    #[test]
    fn a_suffix_selects_one_variant() {
        let tags = "1.1.0 1.1.0-alpine 1.2.0-alpine3.20 1.2.0-rc.1-alpine 1.2.1-alpine-rc1 1.3.0-gke.100 1.3.0-gke.20";
        assert_wanted(&with_suffix("-alpine"), tags, "1.1.0-alpine");
        assert_wanted(&with_suffix("alpine*"), tags, "1.2.0-alpine3.20 1.1.0-alpine");
        assert_wanted(&with_suffix("-gke.*"), tags, "1.3.0-gke.100 1.3.0-gke.20");
        let with_prereleases = ReleaseFilter { allows_prereleases: true, ..with_suffix("-alpine") };
        assert_wanted(&with_prereleases, tags, "1.2.0-rc.1-alpine 1.1.0-alpine");
    }

    #[test]
    fn a_prerelease_comes_before_its_release() {
        let filter = ReleaseFilter { allows_prereleases: true, ..release_filter("*") };
        let tags = "1.0.0-rc.2 1.0.0 1.0.0-beta.11 1.0.0-rc.10 1.0.0-alpha.12";
        assert_wanted(&filter, tags, "1.0.0 1.0.0-rc.10 1.0.0-rc.2 1.0.0-beta.11 1.0.0-alpha.12");
    }

    #[test]
    fn a_prefix_selects_one_product_of_a_repository() {
        let filter = ReleaseFilter { prefix: "controller-v".into(), ..release_filter("*") };
        assert_wanted(&filter, "controller-v1.2.3 helm-chart-4.1.0 v2.0.0", "controller-v1.2.3");
        assert_wanted(&release_filter("*"), "controller-v1.2.3 helm-chart-4.1.0 v2.0.0", "v2.0.0");
    }

    #[test]
    fn a_large_repository_is_narrowed_without_losing_an_old_range() {
        let tags: Vec<_> = (0..20_000).map(|number| format!("1.{}.{}", number / 10, number % 10)).collect();
        let mut listing = listing(&tags.join(" "));
        narrow_listing(&mut listing, &[release_filter("~1.2")]);
        assert_eq!(listing.releases.len(), MAX_KEPT_VERSIONS + 10);
        assert_eq!(release_filter("~1.2").newest_tags(&listing.releases, 1), ["1.2.9"]);
    }
}
