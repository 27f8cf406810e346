//! The JSON of a plan for a proposed fleet file.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::status::Status;
use crate::domain::types::names::RolloutName;

/// One file of a proposed fleet.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ProposedFile {
    /// The file's path within the fleet's folder, or for a single file its name.
    pub name: String,
    pub text: String,
}

/// A fleet to plan.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct PlanRequest {
    pub files: Vec<ProposedFile>,
    /// The time to forecast from. Default: the present.
    pub now: Option<Timestamp>,
    /// How long one upgrade takes. Default: the mean in the history, or else 10 minutes.
    pub assume_seconds: Option<u32>,
}

/// What a proposed fleet would do, as far as the daemon's observations show.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProposedPlan {
    pub status: Status,
    /// There is a problem that waiting will not resolve.
    pub has_fatal_problem: bool,
    /// The mean duration of each rollout's successful attempts.
    #[schema(value_type = BTreeMap<String, u64>)]
    pub mean_seconds: BTreeMap<RolloutName, u64>,
    pub warnings: Vec<String>,
}
