//! The JSON of a rollout's `follow`, in the status.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::{
    events::state::State,
    follow::{FollowState, PassedOver},
    types::version::Version,
};

/// What one `follow` of a rollout has chosen, and what it will take next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct FollowStatus {
    /// The override's selector. Empty for the rollout's own `follow`.
    pub selector: String,
    pub source: String,
    pub range: String,
    /// Null until the first choice.
    pub chosen: Option<Version>,
    /// The hops on the way to `chosen`.
    pub via: Vec<Version>,
    /// The version that the next run would take.
    pub next: Option<Version>,
    /// Why `next` has not been taken yet, or why there is none.
    pub message: String,
    /// The newest of the later versions that may not be taken.
    pub passed_over: Vec<PassedOverStatus>,
    /// When the source was last read to its end.
    pub last_read: Option<Timestamp>,
    /// Set if the latest read has failed.
    pub error: Option<String>,
}

/// A later version that `follow` may not take.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct PassedOverStatus {
    pub version: Version,
    /// Completes a sentence that starts with the version, as in "is blocked".
    pub reason: String,
}

impl FollowStatus {
    pub fn of(follow: &FollowState, state: &State) -> Self {
        let source = state.sources.get(&follow.source);
        let passed_over = follow.passed_over.iter().cloned();
        Self {
            selector: follow.selector.clone(),
            source: follow.source_name.clone(),
            range: follow.range.clone(),
            chosen: follow.chosen.as_ref().map(|choice| choice.version.clone()),
            via: follow.chosen.as_ref().map(|choice| choice.via.clone()).unwrap_or_default(),
            next: follow.next.clone(),
            message: follow.message.clone(),
            passed_over: passed_over
                .map(|PassedOver { version, reason }| PassedOverStatus { version, reason })
                .collect(),
            last_read: source.and_then(|source| source.read_at),
            error: source.and_then(|source| source.error.clone()),
        }
    }
}
