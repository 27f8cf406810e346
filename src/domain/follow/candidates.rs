//! Finds the newest version that a `follow` may take, and says why any newer version may not be taken.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Choice, FollowSpec, HopRule, SeenRelease, SourceState, UpdateGraph,
    filter::ParsedTag,
    hops::{hops_by_minor, hops_in_graph},
};
use crate::domain::{
    schedule::time_after,
    types::version::{Version, VersionRange},
};

/// How many newer versions the status lists with their reasons.
const MAX_PASSED_OVER: usize = 8;
/// Each search of the update graph is costly, so only this many versions are tried.
const MAX_ROUTED_VERSIONS: usize = 30;

/// A later version that may not be taken.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PassedOver {
    pub version: Version,
    /// Completes a sentence that starts with the version, as in "is blocked".
    pub reason: String,
}

/// The versions of one source, as one `follow` sees them at one time.
pub struct Candidates<'a> {
    pub follow: &'a FollowSpec,
    pub source: &'a SourceState,
    pub graph: Option<&'a UpdateGraph>,
    pub blocked: &'a [VersionRange],
    pub failed: &'a [Version],
    /// The versions that the targets run now. Only the hops depend on them.
    pub running: &'a [Version],
    pub now: Timestamp,
}

/// The result of [`Candidates::newest`].
#[derive(Debug, Default)]
pub struct NewestChoice {
    pub choice: Option<Choice>,
    pub passed_over: Vec<PassedOver>,
    /// The first version that will be old enough, and when.
    pub maturing: Option<(Version, Timestamp)>,
}

impl Candidates<'_> {
    fn versions(&self) -> Vec<(ParsedTag, &SeenRelease)> {
        self.follow.filter.versions(&self.source.releases, |seen| &seen.release)
    }

    /// The newest version that may be taken. With `floor`, only later versions count.
    pub fn newest(&self, floor: Option<&Version>) -> NewestChoice {
        let filter = &self.follow.filter;
        let mut versions = self.versions();
        // A repository may have both `v1.2.3` and `1.2.3`, and the targets should keep their spelling.
        let has_v = |version: &Version| version.as_str().starts_with('v');
        let prefers_v = self.follow.in_force.as_ref().is_some_and(|choice| has_v(&choice.version));
        let spelling = |tag: &ParsedTag| has_v(&tag.version) != prefers_v;
        versions.sort_by(|(a, _), (b, _)| a.newest_first(b).then(spelling(a).cmp(&spelling(b))));
        let has_any_with_suffix = versions.iter().any(|(tag, _)| filter.has_suffix(tag));
        let floor_numbers = floor.and_then(Version::numbers);

        let mut newest = NewestChoice::default();
        let mut routed_count = 0;
        for (tag, seen) in versions.iter().take_while(|(tag, _)| Some(tag.numbers) >= floor_numbers) {
            let is_later = floor.is_none_or(|floor| tag.version.is_after(floor));
            if !is_later || (has_any_with_suffix && !filter.has_suffix(tag)) {
                continue;
            }
            let old_enough_at = self.old_enough_at(seen);
            let reason = if let Some(reason) = self.lasting_objection(tag, seen) {
                reason
            } else if old_enough_at > self.now {
                if newest.maturing.as_ref().is_none_or(|(_, at)| old_enough_at < *at) {
                    newest.maturing = Some((tag.version.clone(), old_enough_at));
                }
                format!("is younger than minAge until {old_enough_at:.0}")
            } else if routed_count == MAX_ROUTED_VERSIONS {
                break;
            } else if let Some(via) = self.hops(&tag.version, &[]) {
                newest.choice = Some(Choice { version: tag.version.clone(), via });
                break;
            } else {
                routed_count += 1;
                "has no recommended update path from the versions that the clusters run".to_owned()
            };
            // Of many versions with one reason, such as the range, the newest is enough.
            if newest.passed_over.len() < MAX_PASSED_OVER
                && (reason == "is blocked" || newest.passed_over.iter().all(|other| other.reason != reason))
            {
                newest.passed_over.push(PassedOver { version: tag.version.clone(), reason });
            }
        }
        newest
    }

    fn old_enough_at(&self, seen: &SeenRelease) -> Timestamp {
        if self.follow.min_age.is_zero() { Timestamp::MIN } else { time_after(seen.first_seen, self.follow.min_age) }
    }

    /// Why a version may not be taken, however old it gets.
    fn lasting_objection(&self, tag: &ParsedTag, seen: &SeenRelease) -> Option<String> {
        let filter = &self.follow.filter;
        if !filter.has_suffix(tag) {
            return Some(match tag.suffix.as_str() {
                "" => "lacks the `suffix`".to_owned(),
                suffix => format!("has the suffix {suffix}, which `suffix` does not name"),
            });
        }
        if let Some(objection) = filter.objection(tag) {
            return Some(objection);
        }
        if let Some(objection) = self.objection_to_version(&tag.version) {
            return Some(objection.to_owned());
        }
        seen.is_withdrawn().then(|| "is no longer listed by the source".to_owned())
    }

    fn objection_to_version(&self, version: &Version) -> Option<&'static str> {
        if self.blocked.iter().any(|range| range.contains(version)) {
            return Some("is blocked");
        }
        self.failed.iter().any(|failed| failed.is_same(version.as_str())).then_some("has failed before")
    }

    /// The source's record of this version.
    pub fn find(&self, version: &Version) -> Option<&SeenRelease> {
        let tag = format!("{}{}", self.follow.filter.prefix, version.without_digest());
        self.source.releases.iter().find(|seen| seen.release.tag == tag)
    }

    /// The hops to `to`, which keep those of `current` where they can. `None` if the targets cannot get there.
    pub fn hops(&self, to: &Version, current: &[Version]) -> Option<Vec<Version>> {
        let written: Vec<_> = self.follow.written_via.iter().filter(|hop| to.is_after(hop)).cloned().collect();
        match (self.follow.hop_rule, self.graph) {
            (HopRule::Written, _) => Some(written),
            (HopRule::Calculated, Some(graph)) => {
                let is_usable = |hop: &Version| self.objection_to_version(hop).is_none();
                if current.iter().all(is_usable) && graph.leads_all(self.running, current, to) {
                    return Some(current.to_vec());
                }
                hops_in_graph(graph, self.running, to, &self.usable_hops())
            }
            (HopRule::Calculated, None) => {
                let (good, bad): (Vec<_>, Vec<_>) =
                    current.iter().cloned().partition(|hop| self.objection_to_version(hop).is_none());
                // A blocked hop with no replacement stays, and so keeps the run halted.
                let preferred = [written.clone(), good, self.usable_hops(), bad].concat();
                Some(hops_by_minor(self.running, to, &[written.as_slice(), current].concat(), &preferred))
            }
        }
    }

    /// The versions that may serve as hops, newest first. They need not be in the range.
    fn usable_hops(&self) -> Vec<Version> {
        let filter = &self.follow.filter;
        let is_usable = |(tag, seen): &(ParsedTag, &SeenRelease)| {
            filter.has_suffix(tag)
                && (filter.allows_prereleases || !tag.is_prerelease)
                && !seen.is_withdrawn()
                && self.old_enough_at(seen) <= self.now
                && self.objection_to_version(&tag.version).is_none()
        };
        self.versions().into_iter().filter(is_usable).map(|(tag, _)| tag.version).collect()
    }
}
