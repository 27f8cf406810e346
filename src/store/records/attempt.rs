//! The stored form of an attempt.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::is_default;
use crate::domain::{
    hooks::AttemptHooks,
    spec::rollout::AttemptPolicy,
    types::{json_text::JsonText, names::AttemptId, step::StepProgress, version::Version, wait::Wait},
    upgrade::{
        attempt::{
            Attempt, AttemptKind, AttemptOutcome, AttemptStage, Checkpoint, EffectResults, ProgramLaunch, Progress,
            StartWrite,
        },
        grounds::StartGrounds,
    },
};

/// An [`Attempt`] as it is stored inside its upgrade's record.
#[derive(Serialize, Deserialize)]
pub(super) struct AttemptRecord {
    id: AttemptId,
    kind: AttemptKind,
    from: Version,
    to: Version,
    target_uid: String,
    #[serde(rename = "terms")]
    policy: AttemptPolicy,
    job: JsonText,
    #[serde(rename = "saved")]
    saved_plan: Arc<Value>,
    repair: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    rerun: bool,
    started_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    grounds: Option<Arc<StartGrounds>>,
    pub stage: AttemptStage,
    /// Whether the attempt's slot is [`crate::domain::upgrade::SlotState::WaveSlotOnly`].
    pub parked: bool,
    #[serde(rename = "opening")]
    start_write: StartWrite,
    #[serde(default)]
    prepared: bool,
    #[serde(default)]
    adopted: bool,
    #[serde(rename = "detail", default)]
    steps: StepProgress,
    progress: Progress,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    checkpoint: Option<Arc<Checkpoint>>,
    #[serde(default)]
    launch: Option<ProgramLaunch>,
    #[serde(default, skip_serializing_if = "is_default")]
    results: EffectResults,
    #[serde(default, skip_serializing_if = "is_default")]
    hooks: AttemptHooks,
    last_write: Option<String>,
    fault: Option<Wait>,
    result: Option<AttemptOutcome>,
    completed_at: Option<Timestamp>,
}

impl AttemptRecord {
    pub fn new(attempt: Attempt, parked: bool) -> Self {
        let Attempt {
            id,
            kind,
            from,
            to,
            target_uid,
            policy,
            job,
            saved_plan,
            repair,
            rerun,
            started_at,
            grounds,
            stage,
            start_write,
            prepared,
            adopted,
            steps,
            progress,
            checkpoint,
            launch,
            results,
            hooks,
            last_write,
            fault,
            result,
            completed_at,
        } = attempt;
        Self {
            id,
            kind,
            from,
            to,
            target_uid,
            policy,
            job,
            saved_plan,
            repair,
            rerun,
            started_at,
            grounds,
            stage,
            parked,
            start_write,
            prepared,
            adopted,
            steps,
            progress,
            checkpoint,
            launch,
            results,
            hooks,
            last_write,
            fault,
            result,
            completed_at,
        }
    }
}

impl From<AttemptRecord> for Attempt {
    fn from(record: AttemptRecord) -> Self {
        let AttemptRecord {
            id,
            kind,
            from,
            to,
            target_uid,
            policy,
            job,
            saved_plan,
            repair,
            rerun,
            started_at,
            grounds,
            stage,
            parked: _,
            start_write,
            prepared,
            adopted,
            steps,
            progress,
            checkpoint,
            launch,
            results,
            hooks,
            last_write,
            fault,
            result,
            completed_at,
        } = record;
        Self {
            id,
            kind,
            from,
            to,
            target_uid,
            policy,
            job,
            saved_plan,
            repair,
            rerun,
            started_at,
            grounds,
            stage,
            start_write,
            prepared,
            adopted,
            steps,
            progress,
            checkpoint,
            launch,
            results,
            hooks,
            last_write,
            fault,
            result,
            completed_at,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::fixtures::upgrading;

    #[test]
    fn effect_results_are_stored_and_a_row_without_them_still_opens() {
        let mut attempt = upgrading("a").attempt().unwrap().clone();
        let reopen = |row: Value| Attempt::from(AttemptRecord::deserialize(row).unwrap());
        let row = json!(AttemptRecord::new(attempt.clone(), false));
        assert_eq!(row.get("results"), None);
        assert_eq!(reopen(row), attempt);
        attempt.results.insert("pullRequest".into(), json!(7));
        assert_eq!(reopen(json!(AttemptRecord::new(attempt.clone(), false))), attempt);
    }
}
