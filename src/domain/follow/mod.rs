//! `follow`: a rollout takes its versions from a release source.
//!
//! | Question | Module |
//! |---|---|
//! | What has a source listed, and since when? | `source` |
//! | Which tags are versions that this `follow` wants? | `filter` |
//! | Which version is the newest that may be taken? | `candidates` |
//! | Which hops lead there? | `hops` |
//! | When does a new run start? | `admission/follow.rs` |

mod candidates;
mod filter;
mod hops;
mod source;

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{
    candidates::{Candidates, NewestChoice, PassedOver},
    filter::{ReleaseFilter, narrow_listing},
    hops::{HopRule, UpdateGraph},
    source::{Listing, ReadFailure, Release, SeenRelease, SourceState},
};
use super::types::{
    names::{RolloutName, SourceId},
    version::Version,
};

/// The `follow` of a rollout, or of one of its overrides.
#[derive(Clone, Debug, PartialEq)]
pub struct FollowSpec {
    /// The override's selector. Empty for the rollout's own `follow`.
    pub selector: String,
    pub source: SourceId,
    /// The source as messages name it.
    pub source_name: String,
    pub filter: ReleaseFilter,
    pub min_age: Duration,
    pub every: Duration,
    pub hop_rule: HopRule,
    /// The hops that the fleet file lists under `via`.
    pub written_via: Vec<Version>,
    /// The values of [`Member::variant`](super::spec::rollout::Member::variant) that take their version from here.
    pub variants: Vec<usize>,
    /// The choice that the rollout's spec was built with.
    pub in_force: Option<Choice>,
}

/// A version that `follow` has chosen, and the hops on the way to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub version: Version,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub via: Vec<Version>,
}

/// The choice of each `follow` that has one, by rollout and [`FollowSpec::selector`].
pub type Choices = BTreeMap<(RolloutName, String), Choice>;

/// What a run records about one `follow`. The next run inherits it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FollowState {
    /// See [`FollowSpec::selector`].
    pub selector: String,
    pub source: SourceId,
    pub source_name: String,
    pub range: String,
    pub every: Duration,
    /// Differs from the run's own version only until the fleet has been loaded with this choice.
    pub chosen: Option<Choice>,
    /// The version that the next run would take.
    pub next: Option<Version>,
    /// Why `next` has not been taken yet, or why there is none.
    pub message: String,
    /// The newest of the later versions that may not be taken.
    pub passed_over: Vec<PassedOver>,
    /// The versions that have failed. They are never chosen again.
    pub failed: Vec<Version>,
    /// The chosen version, if the source has marked it as a pre-release since. Publishers do that to a bad release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub demoted: Option<Version>,
}

impl FollowState {
    /// The state under `spec`, which may have been edited since `earlier`.
    pub fn new(spec: &FollowSpec, earlier: Option<&Self>) -> Self {
        Self {
            selector: spec.selector.clone(),
            source: spec.source.clone(),
            source_name: spec.source_name.clone(),
            range: spec.filter.range.to_string(),
            every: spec.every,
            chosen: spec.in_force.clone(),
            next: earlier.and_then(|earlier| earlier.next.clone()),
            message: earlier.map(|earlier| earlier.message.clone()).unwrap_or_default(),
            passed_over: earlier.map(|earlier| earlier.passed_over.clone()).unwrap_or_default(),
            failed: earlier.map(|earlier| earlier.failed.clone()).unwrap_or_default(),
            demoted: earlier.and_then(|earlier| earlier.demoted.clone()),
        }
    }
}

impl FollowSpec {
    /// This `follow` among the states of a run. An override whose selector was edited is known by its source.
    pub fn state_among<'a>(&self, states: &'a [FollowState], all: &[Self]) -> Option<&'a FollowState> {
        let is_renamed = |state: &&FollowState| {
            let is_override = !state.selector.is_empty() && !self.selector.is_empty();
            is_override && state.source == self.source && all.iter().all(|other| other.selector != state.selector)
        };
        states.iter().find(|state| state.selector == self.selector).or_else(|| states.iter().find(is_renamed))
    }
}
