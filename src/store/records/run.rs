//! The stored form of a run.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::is_default;
use crate::domain::{
    follow::FollowState,
    run::{
        Approval, ApproverRule, BadRun, Direction, EarlierRuns, ForwardStatus, RemovedGuards, RollbackStatus, Run,
        RunPhase, RunRollback, RunState, WaveHops, WavePhase, WaveState,
    },
    spec::rollout::Capabilities,
    steering::Note,
    types::{
        image_digests::ImageDigests,
        names::{RolloutName, RunNumber, WaveName},
        version::Version,
        wait::{Reason, Wait},
    },
};

/// The `body` of a row in the table `runs`.
#[derive(Serialize, Deserialize)]
pub struct RunRecord {
    rollout: RolloutName,
    number: RunNumber,
    version: Version,
    #[serde(default, skip_serializing_if = "is_default")]
    versions: Vec<Version>,
    #[serde(default, skip_serializing_if = "is_default")]
    failed_versions: Vec<Version>,
    driver: String,
    #[serde(default)]
    other_drivers: Vec<String>,
    #[serde(rename = "nature", default)]
    capabilities: Capabilities,
    #[serde(rename = "settings")]
    settings_hash: String,
    #[serde(rename = "edition", default)]
    run_key: String,
    created_at: Timestamp,
    listed: bool,
    paused_in_file: Option<Timestamp>,
    paused: Option<Note>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    removed_guards: Option<RemovedGuardsRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    renamed_to: Option<RolloutName>,
    #[serde(rename = "course")]
    direction: DirectionRecord,
    #[serde(default, skip_serializing_if = "is_default")]
    rollback_to: Option<Version>,
    #[serde(rename = "rollback_now", default, skip_serializing_if = "is_default")]
    rollback_ignores_schedule: bool,
    /// Whether the run was halted or rolling back when it was aborted.
    #[serde(default, skip_serializing_if = "is_default")]
    aborted_as_bad: bool,
    exempt: Option<String>,
    phase: RunPhase,
    wait: Option<Wait>,
    #[serde(default)]
    has_completed: bool,
    waves: Vec<WaveRecord>,
    #[serde(default)]
    bad_runs: Vec<BadRunRecord>,
    #[serde(default)]
    unfinished_runs: Vec<RunNumber>,
    #[serde(default, skip_serializing_if = "is_default")]
    digests: ImageDigests,
    #[serde(default, skip_serializing_if = "is_default")]
    earlier_digests: ImageDigests,
    #[serde(default, skip_serializing_if = "is_default")]
    follows: Vec<FollowState>,
    #[serde(default, skip_serializing_if = "is_default")]
    blocked: Option<Wait>,
    #[serde(default, skip_serializing_if = "is_default")]
    may_follow_on: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    commit: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    was_halted: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    has_open_problems: bool,
}

#[derive(Serialize, Deserialize)]
struct RemovedGuardsRecord {
    since: Timestamp,
    message: String,
}

#[derive(Serialize, Deserialize)]
enum DirectionRecord {
    Forward,
    Aborted(Note),
    #[serde(rename = "Back")]
    RollingBack(Note),
}

#[derive(Serialize, Deserialize)]
struct BadRunRecord {
    number: RunNumber,
    version: Version,
    #[serde(rename = "edition")]
    run_key: String,
    #[serde(default, skip_serializing_if = "is_default")]
    failed_versions: Option<Vec<Version>>,
}

#[derive(Serialize, Deserialize)]
struct WaveRecord {
    name: WaveName,
    phase: WavePhase,
    wait: Option<Wait>,
    needs_approval: bool,
    #[serde(default, skip_serializing_if = "super::is_default")]
    approvers: ApproverRule,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    approvals: Vec<Approval>,
    approved: bool,
    #[serde(default)]
    lacks_canary: Option<bool>,
    #[serde(rename = "waived")]
    approved_without_canary: bool,
    opened_at: Option<Timestamp>,
    passed: bool,
    soak: Duration,
    #[serde(default)]
    has_begun_soak: bool,
    soaked: Duration,
    #[serde(rename = "stops", default)]
    hops: HopsRecord,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    size_at_halt: Option<usize>,
}

#[derive(Default, Serialize, Deserialize)]
struct HopsRecord {
    #[serde(rename = "at")]
    current: Option<Version>,
    passed: Vec<Version>,
    #[serde(rename = "waived")]
    approved_without_canary: Vec<Version>,
    untried: Option<Version>,
    left_at: Option<Timestamp>,
}

impl From<WaveState> for WaveRecord {
    fn from(wave: WaveState) -> Self {
        let WaveState {
            name,
            phase,
            wait,
            needs_approval,
            approvers,
            approvals,
            approved,
            lacks_canary,
            approved_without_canary,
            opened_at,
            passed,
            soak,
            has_begun_soak,
            soaked,
            hops,
            size_at_halt,
        } = wave;
        let hops = {
            let WaveHops { current, passed, approved_without_canary, untried, left_at } = hops;
            HopsRecord { current, passed, approved_without_canary, untried, left_at }
        };
        let lacks_canary = Some(lacks_canary);
        Self {
            name,
            phase,
            wait,
            needs_approval,
            approvers,
            approvals,
            approved,
            lacks_canary,
            approved_without_canary,
            opened_at,
            passed,
            soak,
            has_begun_soak,
            soaked,
            hops,
            size_at_halt,
        }
    }
}

impl From<WaveRecord> for WaveState {
    fn from(record: WaveRecord) -> Self {
        let WaveRecord {
            name,
            phase,
            wait,
            needs_approval,
            approvers,
            approvals,
            approved,
            lacks_canary,
            approved_without_canary,
            opened_at,
            passed,
            soak,
            has_begun_soak,
            soaked,
            hops,
            size_at_halt,
        } = record;
        let hops = {
            let HopsRecord { current, passed, approved_without_canary, untried, left_at } = hops;
            WaveHops { current, passed, approved_without_canary, untried, left_at }
        };
        // A record of format 4 lacks `lacks_canary` and `has_begun_soak`, so they are derived from its wait and phase.
        let waits_for_canary = wait.as_ref().is_some_and(|wait| wait.reason == Reason::NoCanary);
        let lacks_canary = lacks_canary.unwrap_or(waits_for_canary && hops.untried.is_none());
        let has_begun_soak = has_begun_soak || phase == WavePhase::Soaking;
        Self {
            name,
            phase,
            wait,
            needs_approval,
            approvers,
            approvals,
            approved,
            lacks_canary,
            approved_without_canary,
            opened_at,
            passed,
            soak,
            has_begun_soak,
            soaked,
            hops,
            size_at_halt,
        }
    }
}

impl From<&Run> for RunRecord {
    fn from(run: &Run) -> Self {
        let (direction, rollback_to, rollback_ignores_schedule) = match run.direction() {
            Direction::Forward => (DirectionRecord::Forward, None, false),
            Direction::Aborted(note) => (DirectionRecord::Aborted(note), None, false),
            Direction::RollingBack(RunRollback { note, to, ignores_schedule }) => {
                (DirectionRecord::RollingBack(note), to, ignores_schedule)
            }
        };
        let EarlierRuns { bad, unfinished, digests: earlier_digests } = run.earlier.clone();
        Self {
            rollout: run.rollout.clone(),
            number: run.number,
            version: run.version.clone(),
            versions: run.versions.clone(),
            failed_versions: run.failed_versions.clone(),
            driver: run.driver.clone(),
            other_drivers: run.other_drivers.clone(),
            capabilities: run.capabilities,
            settings_hash: run.settings_hash.clone(),
            run_key: run.run_key.clone(),
            created_at: run.created_at,
            listed: run.listed,
            paused_in_file: run.paused_in_file,
            paused: run.paused.clone(),
            removed_guards: run
                .removed_guards
                .clone()
                .map(|RemovedGuards { since, message }| RemovedGuardsRecord { since, message }),
            renamed_to: run.renamed_to.clone(),
            direction,
            rollback_to,
            rollback_ignores_schedule,
            aborted_as_bad: matches!(run.state(), RunState::Aborted { is_bad: true, .. }),
            exempt: run.exempt.clone(),
            phase: run.phase(),
            wait: run.wait(),
            has_completed: run.has_completed,
            waves: run.waves.iter().cloned().map(WaveRecord::from).collect(),
            bad_runs: bad
                .into_iter()
                .map(|BadRun { number, version, run_key, failed_versions }| BadRunRecord {
                    number,
                    version,
                    run_key,
                    failed_versions,
                })
                .collect(),
            unfinished_runs: unfinished,
            digests: run.digests.clone(),
            earlier_digests,
            follows: run.follows.clone(),
            blocked: run.blocked.clone(),
            may_follow_on: run.may_follow_on,
            commit: run.commit.clone(),
            was_halted: run.was_halted,
            has_open_problems: run.has_open_problems,
        }
    }
}

fn forward_state(phase: RunPhase, wait: Option<Wait>) -> RunState {
    match (phase, wait) {
        (RunPhase::Superseded, _) => RunState::Superseded,
        (RunPhase::Halted, Some(wait)) if wait.reason == Reason::FailedBefore => RunState::FailedBefore(wait),
        (RunPhase::Halted, Some(wait)) => RunState::Forward(ForwardStatus::Halted(wait)),
        (RunPhase::Paused, Some(wait)) => RunState::Forward(ForwardStatus::Paused(wait)),
        (RunPhase::Completed, wait) => RunState::Forward(ForwardStatus::Completed(wait)),
        (RunPhase::Incomplete, wait) => RunState::Forward(ForwardStatus::Incomplete(wait)),
        (_, wait) => RunState::Forward(ForwardStatus::Progressing(wait)),
    }
}

fn rollback_status(phase: RunPhase, wait: Option<Wait>) -> RollbackStatus {
    match (phase, wait) {
        (RunPhase::Halted, Some(wait)) => RollbackStatus::Halted(wait),
        (RunPhase::Incomplete, _) => RollbackStatus::Partial,
        (RunPhase::RolledBack, _) => RollbackStatus::Done,
        _ => RollbackStatus::Running,
    }
}

impl From<RunRecord> for Run {
    fn from(record: RunRecord) -> Self {
        let state = match record.direction {
            DirectionRecord::Forward => forward_state(record.phase, record.wait),
            DirectionRecord::Aborted(note) => RunState::Aborted { note, is_bad: record.aborted_as_bad },
            DirectionRecord::RollingBack(note) => RunState::RollingBack(
                RunRollback { note, to: record.rollback_to, ignores_schedule: record.rollback_ignores_schedule },
                rollback_status(record.phase, record.wait),
            ),
        };
        let mut run = Self::first(record.rollout, record.version, record.created_at);
        run.number = record.number;
        run.versions = record.versions;
        run.failed_versions = record.failed_versions;
        run.driver = record.driver;
        run.other_drivers = record.other_drivers;
        run.capabilities = record.capabilities;
        run.settings_hash = record.settings_hash;
        run.run_key = record.run_key;
        run.listed = record.listed;
        run.paused_in_file = record.paused_in_file;
        run.paused = record.paused;
        run.removed_guards =
            record.removed_guards.map(|RemovedGuardsRecord { since, message }| RemovedGuards { since, message });
        run.renamed_to = record.renamed_to;
        run.exempt = record.exempt;
        run.digests = record.digests;
        run.follows = record.follows;
        run.blocked = record.blocked;
        run.may_follow_on = record.may_follow_on;
        run.commit = record.commit;
        run.was_halted = record.was_halted;
        run.has_open_problems = record.has_open_problems;
        run.has_completed = record.has_completed || record.phase == RunPhase::Completed;
        run.waves = record.waves.into_iter().map(WaveState::from).collect();
        let bad = record.bad_runs.into_iter().map(|BadRunRecord { number, version, run_key, failed_versions }| {
            BadRun { number, version, run_key, failed_versions }
        });
        run.earlier =
            EarlierRuns { bad: bad.collect(), unfinished: record.unfinished_runs, digests: record.earlier_digests };
        run.restored(state)
    }
}
