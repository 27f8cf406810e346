//! The stored form of a run.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::is_default;
use crate::domain::{
    run::{
        BadRun, Direction, EarlierRuns, ForwardStatus, RemovedGuards, RollbackStatus, Run, RunPhase, RunRollback,
        RunState, WaveHops, WavePhase, WaveState,
    },
    spec::rollout::Capabilities,
    steering::Note,
    types::{
        names::{RolloutName, RunNumber, WaveName},
        version::Version,
        wait::{Reason, Wait},
    },
};

#[derive(Serialize, Deserialize)]
pub struct RunRecord {
    rollout: RolloutName,
    number: RunNumber,
    version: Version,
    driver: String,
    #[serde(default)]
    other_drivers: Vec<String>,
    #[serde(default)]
    nature: Capabilities,
    settings: String,
    #[serde(default)]
    edition: String,
    created_at: Timestamp,
    listed: bool,
    paused_in_file: Option<Timestamp>,
    paused: Option<Note>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    removed_guards: Option<RemovedGuardsRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    renamed_to: Option<RolloutName>,
    course: CourseRecord,
    #[serde(default, skip_serializing_if = "is_default")]
    rollback_to: Option<Version>,
    #[serde(default, skip_serializing_if = "is_default")]
    rollback_now: bool,
    /// It was halted or rolling back when it was aborted.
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
}

#[derive(Serialize, Deserialize)]
struct RemovedGuardsRecord {
    since: Timestamp,
    message: String,
}

#[derive(Serialize, Deserialize)]
enum CourseRecord {
    Forward,
    Aborted(Note),
    Back(Note),
}

#[derive(Serialize, Deserialize)]
struct BadRunRecord {
    number: RunNumber,
    version: Version,
    edition: String,
}

#[derive(Serialize, Deserialize)]
struct WaveRecord {
    name: WaveName,
    phase: WavePhase,
    wait: Option<Wait>,
    needs_approval: bool,
    approved: bool,
    #[serde(default)]
    lacks_canary: Option<bool>,
    waived: bool,
    opened_at: Option<Timestamp>,
    passed: bool,
    soak: Duration,
    #[serde(default)]
    has_begun_soak: bool,
    soaked: Duration,
    #[serde(default)]
    stops: StopsRecord,
}

#[derive(Default, Serialize, Deserialize)]
struct StopsRecord {
    at: Option<Version>,
    passed: Vec<Version>,
    waived: Vec<Version>,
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
            approved,
            lacks_canary,
            waived,
            opened_at,
            passed,
            soak,
            has_begun_soak,
            soaked,
            hops: stops,
        } = wave;
        let stops = {
            let WaveHops { current: at, passed, waived, untried, left_at } = stops;
            StopsRecord { at, passed, waived, untried, left_at }
        };
        let lacks_canary = Some(lacks_canary);
        Self {
            name,
            phase,
            wait,
            needs_approval,
            approved,
            lacks_canary,
            waived,
            opened_at,
            passed,
            soak,
            has_begun_soak,
            soaked,
            stops,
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
            approved,
            lacks_canary,
            waived,
            opened_at,
            passed,
            soak,
            has_begun_soak,
            soaked,
            stops,
        } = record;
        let stops = {
            let StopsRecord { at, passed, waived, untried, left_at } = stops;
            WaveHops { current: at, passed, waived, untried, left_at }
        };
        // A record of format 4 has these two only in its phase and its wait.
        let waits_for_canary = wait.as_ref().is_some_and(|wait| wait.reason == Reason::NoCanary);
        let lacks_canary = lacks_canary.unwrap_or(waits_for_canary && stops.untried.is_none());
        let has_begun_soak = has_begun_soak || phase == WavePhase::Soaking;
        Self {
            name,
            phase,
            wait,
            needs_approval,
            approved,
            lacks_canary,
            waived,
            opened_at,
            passed,
            soak,
            has_begun_soak,
            soaked,
            hops: stops,
        }
    }
}

impl From<&Run> for RunRecord {
    fn from(run: &Run) -> Self {
        let (course, rollback_to, rollback_now) = match run.direction() {
            Direction::Forward => (CourseRecord::Forward, None, false),
            Direction::Aborted(note) => (CourseRecord::Aborted(note), None, false),
            Direction::RollingBack(RunRollback { note, to, ignores_schedule: is_now }) => {
                (CourseRecord::Back(note), to, is_now)
            }
        };
        let EarlierRuns { bad, unfinished } = run.earlier.clone();
        Self {
            rollout: run.rollout.clone(),
            number: run.number,
            version: run.version.clone(),
            driver: run.driver.clone(),
            other_drivers: run.other_drivers.clone(),
            nature: run.capabilities,
            settings: run.settings_hash.clone(),
            edition: run.run_key.clone(),
            created_at: run.created_at,
            listed: run.listed,
            paused_in_file: run.paused_in_file,
            paused: run.paused.clone(),
            removed_guards: run
                .removed_guards
                .clone()
                .map(|RemovedGuards { since, message }| RemovedGuardsRecord { since, message }),
            renamed_to: run.renamed_to.clone(),
            course,
            rollback_to,
            rollback_now,
            aborted_as_bad: matches!(run.state(), RunState::Aborted { is_bad: true, .. }),
            exempt: run.exempt.clone(),
            phase: run.phase(),
            wait: run.wait(),
            has_completed: run.has_completed,
            waves: run.waves.iter().cloned().map(WaveRecord::from).collect(),
            bad_runs: bad
                .into_iter()
                .map(|BadRun { number, version, run_key: edition }| BadRunRecord { number, version, edition })
                .collect(),
            unfinished_runs: unfinished,
        }
    }
}

fn forward_state(phase: RunPhase, wait: Option<Wait>) -> RunState {
    RunState::Forward(match (phase, wait) {
        (RunPhase::Superseded, _) => return RunState::Superseded,
        (RunPhase::Halted, Some(wait)) if wait.reason == Reason::FailedBefore => return RunState::FailedBefore(wait),
        (RunPhase::Halted, Some(wait)) => ForwardStatus::Halted(wait),
        (RunPhase::Paused, Some(wait)) => ForwardStatus::Paused(wait),
        (RunPhase::Completed, wait) => ForwardStatus::Completed(wait),
        (RunPhase::Incomplete, wait) => ForwardStatus::Incomplete(wait),
        (_, wait) => ForwardStatus::Progressing(wait),
    })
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
        let state = match record.course {
            CourseRecord::Forward => forward_state(record.phase, record.wait),
            CourseRecord::Aborted(note) => RunState::Aborted { note, is_bad: record.aborted_as_bad },
            CourseRecord::Back(note) => RunState::RollingBack(
                RunRollback { note, to: record.rollback_to, ignores_schedule: record.rollback_now },
                rollback_status(record.phase, record.wait),
            ),
        };
        let mut run = Self::first(record.rollout, record.version, record.created_at);
        run.number = record.number;
        run.driver = record.driver;
        run.other_drivers = record.other_drivers;
        run.capabilities = record.nature;
        run.settings_hash = record.settings;
        run.run_key = record.edition;
        run.listed = record.listed;
        run.paused_in_file = record.paused_in_file;
        run.paused = record.paused;
        run.removed_guards =
            record.removed_guards.map(|RemovedGuardsRecord { since, message }| RemovedGuards { since, message });
        run.renamed_to = record.renamed_to;
        run.exempt = record.exempt;
        run.has_completed = record.has_completed || record.phase == RunPhase::Completed;
        run.waves = record.waves.into_iter().map(WaveState::from).collect();
        let bad = record.bad_runs.into_iter().map(|BadRunRecord { number, version, edition }| BadRun {
            number,
            version,
            run_key: edition,
        });
        run.earlier = EarlierRuns { bad: bad.collect(), unfinished: record.unfinished_runs };
        run.restored(state)
    }
}
