//! What a release source has listed, and when fleetup first saw each release.
//!
//! Sources have no publishing time that can be trusted, so a release's age is counted from that moment.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::UpdateGraph;
use crate::domain::{
    schedule::time_after,
    types::{names::SourceId, version::Version, wait::one_line},
};

/// How many releases are remembered after their source has stopped listing them.
const MAX_UNLISTED_RELEASES: usize = 1000;

/// One tag, chart version or release, as its source lists it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub tag: String,
    /// The source marks the release as a pre-release, whatever its tag says.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_prerelease: bool,
    /// `None` if the source has no digests, or was not asked for this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
}

/// The result of reading a source to its end.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub releases: Vec<Release>,
    /// The source names only its current release, so the earlier releases that it has named still count.
    pub is_channel: bool,
    pub graph: Option<Arc<UpdateGraph>>,
}

/// Why a source could not be read.
#[derive(Clone, Debug)]
pub struct ReadFailure {
    pub message: String,
    /// How long the source has asked to be left alone.
    pub retry_after: Option<Duration>,
}

/// A release, with its history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeenRelease {
    #[serde(flatten)]
    pub release: Release,
    /// When the tag was first seen with its present digest, moved on by any time for which it was withdrawn.
    pub first_seen: Timestamp,
    /// The tag has had another digest before.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_moved: bool,
    /// Since when the source has not listed the release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub withdrawn_at: Option<Timestamp>,
}

/// The stored facts about one source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceState {
    pub id: SourceId,
    /// When the source was last read to its end.
    pub read_at: Option<Timestamp>,
    /// Set if the latest read has failed.
    pub error: Option<String>,
    /// The source has asked not to be read before this time. It is stored, so that a restart keeps the rate limit.
    pub retry_at: Option<Timestamp>,
    pub releases: Vec<SeenRelease>,
}

impl Release {
    pub fn new(tag: &str) -> Self {
        Self { tag: tag.to_owned(), ..Self::default() }
    }
}

impl SourceState {
    pub fn new(id: SourceId) -> Self {
        Self { id, read_at: None, error: None, retry_at: None, releases: Vec::new() }
    }

    /// A failed read changes no release.
    pub fn record_failure(&mut self, failure: &ReadFailure, now: Timestamp) {
        self.error = Some(one_line(&failure.message));
        self.retry_at = failure.retry_after.map(|delay| time_after(now, delay));
    }

    pub fn record_listing(&mut self, listing: &Listing, now: Timestamp) {
        self.read_at = Some(now);
        self.error = None;
        self.retry_at = None;
        let earlier = std::mem::take(&mut self.releases);
        let mut unlisted: HashMap<_, _> = earlier.iter().map(|seen| (seen.release.tag.as_str(), seen)).collect();
        for release in &listing.releases {
            let known = unlisted.remove(release.tag.as_str());
            self.releases.push(SeenRelease::after(known, release, now));
        }
        let head = listing.releases.first().filter(|_| listing.is_channel).map(|head| Version::from(head.tag.as_str()));
        let kept = earlier.iter().filter(|seen| unlisted.contains_key(seen.release.tag.as_str()));
        for seen in kept.take(MAX_UNLISTED_RELEASES) {
            // A channel that goes back withdraws the later releases.
            let is_before_head = head.as_ref().is_some_and(|head| head.is_after(&seen.release.tag.as_str().into()));
            let withdrawn_at = seen.withdrawn_at.or((!is_before_head).then_some(now));
            self.releases.push(SeenRelease { withdrawn_at, ..seen.clone() });
        }
    }
}

impl SeenRelease {
    pub fn is_withdrawn(&self) -> bool {
        self.withdrawn_at.is_some()
    }

    fn after(known: Option<&Self>, release: &Release, now: Timestamp) -> Self {
        let mut seen = Self { release: release.clone(), first_seen: now, has_moved: false, withdrawn_at: None };
        let Some(known) = known else { return seen };
        match (&known.release.digest, &release.digest) {
            (Some(old), Some(new)) if old != new => seen.has_moved = true,
            (old, new) => {
                seen.release.digest = new.as_ref().or(old.as_ref()).cloned();
                let absence = known.withdrawn_at.and_then(|since| now.duration_since(since).try_into().ok());
                seen.first_seen = time_after(known.first_seen, absence.unwrap_or_default());
                seen.has_moved = known.has_moved;
            }
        }
        seen
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures::{at, listing};

    fn summary(source: &SourceState) -> Vec<String> {
        let line = |seen: &SeenRelease| {
            let age = seen.first_seen.duration_since(at(0)).as_secs();
            format!("{} at {age}{}", seen.release.tag, if seen.is_withdrawn() { " withdrawn" } else { "" })
        };
        source.releases.iter().map(line).collect()
    }

    #[test]
    fn a_release_that_is_lost_and_comes_back_has_not_aged_meanwhile() {
        let mut source = SourceState::new("s".into());
        source.record_listing(&listing("1.1.0 1.0.0"), at(1));
        source.record_listing(&listing("1.0.0"), at(2));
        assert_eq!(summary(&source), ["1.0.0 at 1", "1.1.0 at 1 withdrawn"]);
        source.record_listing(&listing("1.2.0 1.1.0 1.0.0"), at(3));
        assert_eq!(summary(&source), ["1.2.0 at 3", "1.1.0 at 2", "1.0.0 at 1"]);
    }

    #[test]
    fn a_tag_with_another_digest_is_new_again() {
        let mut source = SourceState::new("s".into());
        for (second, digest, expected) in [(1, None, 1), (2, Some("a"), 1), (3, None, 1), (4, Some("b"), 4)] {
            let releases = vec![Release { digest: digest.map(String::from), ..Release::new("1.0.0") }];
            source.record_listing(&Listing { releases, ..Listing::default() }, at(second));
            assert_eq!(source.releases[0].first_seen, at(expected));
        }
        assert!(source.releases[0].has_moved);
    }

    #[test]
    fn a_channel_keeps_its_earlier_releases_unless_it_goes_back() {
        let mut source = SourceState::new("s".into());
        for (second, head) in [(1, "1.0.0"), (2, "1.1.0"), (3, "1.0.0"), (4, "1.2.0")] {
            source.record_listing(&Listing { is_channel: true, ..listing(head) }, at(second));
        }
        assert_eq!(summary(&source), ["1.2.0 at 4", "1.0.0 at 1", "1.1.0 at 2 withdrawn"]);
    }
}
