//! The JSON of a cluster's recent changes, and how to undo each. Fields may be added, but never renamed or removed.

use std::{collections::HashSet, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    history::{AttemptSummary, HistoryList, HistoryQuery},
    period::optional_bound,
};
use crate::domain::{
    events::state::State,
    steering::{Command, Flags, Verb},
    types::names::UpgradeId,
    upgrade::attempt::AttemptOutcome,
};

const DEFAULT_PERIOD: Duration = Duration::from_hours(24);
const MAX_CHANGES: u32 = 200;

/// The cluster and the period of a request for changes.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ChangesQuery {
    pub cluster: String,
    /// Default: 24 hours ago.
    #[serde(default, deserialize_with = "optional_bound")]
    pub since: Option<Timestamp>,
}

/// What fleetup has changed in one cluster.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct ClusterChanges {
    pub since: Timestamp,
    /// The latest 200 at most, newest first.
    pub changes: Vec<ClusterChange>,
}

/// An attempt, and how to undo it.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterChange {
    #[serde(flatten)]
    pub attempt: AttemptSummary,
    /// The command that takes the target back to `from`, quoted for a shell.
    pub undo: Option<String>,
    /// Why there is no such command.
    pub no_undo: Option<String>,
}

impl ChangesQuery {
    /// The query for the attempts that [`ClusterChanges::of`] takes.
    pub fn history_query(&self, now: Timestamp) -> HistoryQuery {
        HistoryQuery {
            cluster: Some(self.cluster.clone()),
            since: self.since.or(now.checked_sub(DEFAULT_PERIOD).ok()),
            only: Some(HistoryList::Attempts),
            limit: Some(MAX_CHANGES),
            ..HistoryQuery::default()
        }
    }
}

impl ClusterChanges {
    pub fn of(query: &HistoryQuery, attempts: Vec<AttemptSummary>, state: &State, now: Timestamp) -> Self {
        let mut later_targets = HashSet::new();
        let change = |attempt: AttemptSummary| {
            // Only the latest change has a record of exactly what it replaced, such as the image's repository.
            let undo = if later_targets.insert(attempt.upgrade.clone()) {
                undo_command(&attempt, state, now)
            } else {
                Err("a later attempt has followed it; `fleetup rollback --to` goes to an earlier version".to_owned())
            };
            ClusterChange { attempt, no_undo: undo.clone().err(), undo: undo.ok() }
        };
        Self { since: query.since.unwrap_or(now), changes: attempts.into_iter().rev().map(change).collect() }
    }
}

/// The command is tried against the state, so that only one which would be accepted is offered.
fn undo_command(attempt: &AttemptSummary, state: &State, now: Timestamp) -> Result<String, String> {
    if attempt.is_rollback {
        return Err("this is a rollback".to_owned());
    }
    if attempt.result == Some(AttemptOutcome::RolledBack) {
        return Err("it has been rolled back".to_owned());
    }
    if attempt.from == attempt.to {
        return Err("the version stayed the same; if the driver's settings were edited, revert that edit".to_owned());
    }
    let UpgradeId { rollout, cluster, target } = &attempt.upgrade;
    let flags = Flags {
        cluster: Some(cluster.to_string()),
        target: Some(target.to_string()),
        to: Some(attempt.from.to_string()),
        now: true,
        ..Flags::default()
    };
    let command = Command::new(Verb::Rollback, Some(rollout.as_str()), flags, "", now);
    command.plan(state).map_err(|refusal| format!("`fleetup rollback` would answer \"{refusal}\""))?;
    let [rollout, cluster, target, to] = [rollout.as_str(), cluster.as_str(), target.as_str(), attempt.from.as_str()];
    let words = ["fleetup", "rollback", rollout, "--cluster", cluster, "--target", target, "--to", to, "--now"];
    shlex::try_join(words).map_err(|error| error.to_string())
}
