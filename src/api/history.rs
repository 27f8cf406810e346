//! The JSON of `history` and of the event log. Fields may be added, but never renamed or removed.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{grounds::AttemptGrounds, hooks::HookStatus, period::optional_bound, status::reason_and_message};
use crate::domain::{
    events::change::{Event, VersionSeen},
    types::{
        names::{AttemptId, RunNumber, UpgradeId},
        version::{Stream, Version},
    },
    upgrade::{
        Upgrade,
        attempt::{AttemptKind, AttemptOutcome},
    },
};

/// The number of entries on a page: 50 by default, and at most 10,000.
pub fn page_size(limit: Option<u32>) -> u16 {
    limit.map_or(50, |limit| u16::try_from(limit).unwrap_or(u16::MAX).clamp(1, 10_000))
}

/// One of the three lists of the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[schema(as = Log)]
pub enum HistoryList {
    Attempts,
    Versions,
    Events,
}

/// The latest attempts, versions and events, each oldest first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct History {
    pub attempts: Vec<AttemptSummary>,
    pub versions: Vec<VersionSeen>,
    pub events: Vec<Event>,
    /// When `only` is given: the value of `before` for the next page, if there is one.
    pub next: Option<i64>,
}

/// The filters and the page of a history request.
#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    pub cluster: Option<String>,
    pub rollout: Option<String>,
    /// RFC 3339, or a date in UTC. An attempt counts if it was in flight at any time from then on.
    #[serde(default, deserialize_with = "optional_bound")]
    pub since: Option<Timestamp>,
    #[serde(default, deserialize_with = "optional_bound")]
    pub until: Option<Timestamp>,
    /// The most entries in each list: up to 10,000, and 50 by default.
    pub limit: Option<u32>,
    /// Returns only this list, and leaves the other two empty.
    #[param(inline)]
    pub only: Option<HistoryList>,
    /// The `next` of the previous page. Requires `only`.
    pub before: Option<i64>,
}

/// The filters and the page of an events request.
#[derive(Clone, Debug, Default, Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EventQuery {
    pub cluster: Option<String>,
    pub rollout: Option<String>,
    /// Only events of this kind, such as `Failed` or `Write`.
    pub kind: Option<String>,
    /// The most events to return: up to 10,000, and 50 by default.
    pub limit: Option<u32>,
    /// The `next` of the previous page.
    pub before: Option<i64>,
}

/// One page of the event log.
#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct EventPage {
    /// The events, newest first.
    pub events: Vec<NumberedEvent>,
    /// The value of `before` for the next page, if there is one.
    pub next: Option<i64>,
}

/// An event with its sequence number.
#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct NumberedEvent {
    pub seq: i64,
    #[serde(flatten)]
    pub event: Event,
}

/// One attempt to upgrade or roll back a target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttemptSummary {
    pub id: AttemptId,
    #[serde(flatten)]
    pub upgrade: UpgradeId,
    pub run: RunNumber,
    pub driver: String,
    pub from: Version,
    pub to: Version,
    pub stream: Stream,
    pub result: Option<AttemptOutcome>,
    pub reason: String,
    pub message: String,
    pub started_at: Timestamp,
    pub completed_at: Option<Timestamp>,
    /// The attempt set out to restore an earlier version. An upgrade that was rolled back says so in `result`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_rollback: bool,
    /// Missing for an attempt from before these were recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grounds: Option<AttemptGrounds>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<HookStatus>,
}

impl AttemptSummary {
    /// Summarizes the upgrade's latest attempt, if there is one.
    pub fn of(upgrade: &Upgrade) -> Option<Self> {
        let attempt = upgrade.attempt()?;
        let (reason, message) = reason_and_message(attempt.fault.as_ref());
        Some(Self {
            id: attempt.id.clone(),
            upgrade: upgrade.id.clone(),
            run: upgrade.run,
            driver: attempt.policy.driver.clone(),
            from: attempt.from.clone(),
            to: attempt.to.clone(),
            stream: attempt.stream(),
            result: attempt.result,
            reason,
            message,
            started_at: attempt.started_at,
            completed_at: attempt.completed_at,
            is_rollback: attempt.kind != AttemptKind::Upgrade,
            grounds: attempt.grounds.as_deref().map(AttemptGrounds::of),
            hooks: attempt.hooks.list.iter().map(HookStatus::of).collect(),
        })
    }
}
