//! An attempt is one try at upgrading or rolling back one target. It holds all the data that is needed to resume it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    domain::{
        health::InstanceTracker,
        hooks::{AttemptHooks, HookMoment, HookState},
        schedule::ScheduleStatus,
        spec::rollout::AttemptPolicy,
        types::{
            json_text::JsonText,
            names::AttemptId,
            step::StepProgress,
            version::{Stream, Version},
            wait::{Reason, Wait, one_line},
        },
        upgrade::{grounds::StartGrounds, progress::ProgressClocks},
    },
    util::redact,
};

/// One try at one hop of an upgrade.
#[derive(Clone, Debug, PartialEq)]
pub struct Attempt {
    pub id: AttemptId,
    pub kind: AttemptKind,
    pub from: Version,
    pub to: Version,
    pub target_uid: String,
    pub policy: AttemptPolicy,
    /// The connection, driver settings and checks that the attempt started with.
    pub job: JsonText,
    /// The driver's plan, including how to undo it.
    pub saved_plan: Arc<Value>,
    /// Unready instances may be replaced instead of waited for.
    pub repair: bool,
    /// The driver's program runs again, even if the target reports the wanted version.
    pub rerun: bool,
    pub started_at: Timestamp,
    /// `None` for an attempt that an earlier release has started.
    pub grounds: Option<Arc<StartGrounds>>,
    pub stage: AttemptStage,
    pub start_write: StartWrite,
    /// A write was sent ahead of the start write, and has to be undone if the start write is never sent.
    pub prepared: bool,
    /// Someone other than fleetup started the change, and this attempt only follows it.
    pub adopted: bool,
    pub steps: StepProgress,
    pub progress: Progress,
    /// The checkpoint of the current stage.
    pub checkpoint: Option<Arc<Checkpoint>>,
    /// The launch of the driver's program for the current direction, upgrade or rollback.
    pub launch: Option<ProgramLaunch>,
    pub results: EffectResults,
    pub hooks: AttemptHooks,
    /// The description of the last write that the attempt intended to send.
    pub last_write: Option<String>,
    pub fault: Option<Wait>,
    /// The latest outcome. A success that fails on probation becomes a failure.
    pub result: Option<AttemptOutcome>,
    pub completed_at: Option<Timestamp>,
}

/// The values that a driver's effects have returned, such as a revision or a pull request's number. The driver chooses
/// the keys.
pub type EffectResults = BTreeMap<String, Value>;

/// A stored copy of an attempt's clocks, so that a restart or a failover loses little counted time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// When the target was last observed.
    pub at: Timestamp,
    pub clocks: ProgressClocks,
    /// For how long each condition that the driver times has lasted.
    pub timed: BTreeMap<String, Duration>,
}

/// A launch of the driver's program. The launch is stored before the program starts, so the program never starts twice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramLaunch {
    pub at: Timestamp,
    /// Which program this is, for a driver that launches several in one direction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    /// `None` while the program runs, and permanently if its machine or container stopped meanwhile.
    pub exit: Option<ProgramExit>,
}

/// How the driver's program ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramExit {
    /// Why the program failed. `None` if it succeeded.
    pub failure: Option<String>,
    /// The last part of the program's output.
    pub output: String,
    /// Set if stdout was captured separately. `output` then has only stderr.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdout: Option<CapturedOutput>,
}

/// A program's stdout or a pod's log: redacted, limited, and less its last newline.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CapturedOutput {
    pub text: String,
    /// Why `text` is not the whole output. `None` if it is.
    pub gap: Option<String>,
}

impl CapturedOutput {
    const MAX_BYTES: usize = 4096;

    /// `bytes` is the output, or more of its end than can be kept.
    pub fn new(bytes: &[u8], secrets: &[&str]) -> Self {
        let bytes = bytes.strip_suffix(b"\n").unwrap_or(bytes);
        let text = String::from_utf8_lossy(bytes).replace('\0', " ");
        let is_text = text.as_bytes() == bytes;
        let text = redact::hide_secrets(&text, secrets.iter().copied());
        let gap = if bytes.len().max(text.len()) > Self::MAX_BYTES {
            Some(format!("the output is over the limit of {} bytes", Self::MAX_BYTES))
        } else {
            (!is_text).then(|| "the output is not UTF-8 text".to_owned())
        };
        let start = text.ceil_char_boundary(text.len().saturating_sub(Self::MAX_BYTES));
        Self { text: text[start..].to_owned(), gap }
    }

    pub fn missing(cause: &str) -> Self {
        Self { text: String::new(), gap: Some(one_line(cause)) }
    }
}

/// The direction of an attempt, and who asked for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttemptKind {
    Upgrade,
    /// A rollback to the recorded previous version, because the fleet file asks for that version again.
    Revert,
    /// A rollback that a person has asked for.
    #[serde(rename = "Recall")]
    ManualRollback,
}

/// How far an attempt has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttemptStage {
    /// The target is being changed from `from` to `to`.
    Forward,
    /// The automatic rollback is changing the target back to `from`.
    #[serde(rename = "Back")]
    RollingBack,
    /// The attempt has failed, but the target is still changing. The attempt keeps its slot and Lease, and sends no
    /// writes.
    Overdue,
    /// The attempt failed, and the target then seemed to finish by itself. The attempt verifies that, and sends no
    /// writes.
    Recheck,
    /// The outcome is known, and temporary changes are being undone.
    #[serde(rename = "Tidying")]
    CleaningUp(AttemptOutcome),
    /// The attempt will not send its start write after all, and its preparations are being undone.
    Withdrawing,
    /// The attempt is over with this result, and waits only for its hooks. See [`super::closing`].
    Closing(AttemptOutcome),
    Ended,
}

/// The state of the start write, which is the write that starts an upgrade or a rollback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StartWrite {
    Unsent,
    /// The write may or may not have been applied. Only a read can tell.
    Sent,
    /// The write is known to have been applied.
    #[serde(rename = "Landed")]
    Applied,
}

/// The result of an attempt.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AttemptOutcome {
    Succeeded,
    Failed,
    RolledBack,
    RollbackFailed,
}

/// How many of a target's instances have been upgraded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub done: u32,
    pub total: u32,
}

impl Progress {
    pub fn ratio(self) -> f64 {
        f64::from(self.done) / f64::from(self.total.max(1))
    }
}

/// A report from the Upgrader to the Cluster actor about the attempt in flight.
#[derive(Clone, Debug, PartialEq)]
pub enum AttemptReport {
    Waiting(Wait),
    /// A target that has missed its deadline has made further progress.
    StillMoving(Wait),
    Progressed(Progress),
    Checkpointed(Arc<Checkpoint>),
    StepsProgressed(StepProgress),
    DriverState(Option<String>),
    /// Something that people should know, for the history and the status.
    Warning(String),
    /// The next write is a preparation, which comes before the start write.
    Preparing,
    /// A write is about to be sent.
    WriteIntended(String),
    /// An effect has returned a result that its driver needs later.
    EffectResult {
        key: String,
        value: Value,
    },
    /// The attempt's pull request has been merged, and the schedule has this status now.
    Merged(Box<ScheduleStatus>),
    /// The start write has been applied.
    WriteApplied,
    /// The driver's program is about to start.
    Launched {
        step: Option<String>,
    },
    Exited(ProgramExit),
    /// The hook with this name is about to start, or has ended.
    Hook(String, HookState),
    /// The target has reached the version of the current stage, and has stayed healthy for `stableFor`.
    Succeeded,
    /// A fault or a missed deadline, confirmed by a fresh read.
    Fault(Wait),
    /// Someone else has changed the target, so the attempt fails without a rollback.
    ChangedExternally(Wait),
    /// The cleanup is done.
    Ended(AttemptEnd),
    /// The attempt will not start after all, and has begun to undo its preparations.
    Withdrawing(Wait),
    /// The start write was never applied, so the attempt does not count.
    Withdrawn(Wait),
    /// The hooks of a closing attempt are done.
    Closed,
}

/// The state in which an attempt leaves its target.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AttemptEnd {
    pub running: Option<Version>,
    /// Describes a temporary change that could not be undone.
    pub held: Option<String>,
    /// The alerts that fired during the attempt. `None` if they could not be read.
    pub alerts: Option<Vec<String>>,
    /// The attempt has failed, but the target is still changing and cannot be stopped.
    pub is_moving: bool,
    /// Has the restart counts so far, so that the next probe does not take them for new restarts.
    pub instances: InstanceTracker,
}

impl Attempt {
    pub fn stream(&self) -> Stream {
        self.from.stream_to(&self.to)
    }

    /// The upgrade, as `(from, to)`, that the result is recorded for. For a manual rollback that is the upgrade being
    /// undone.
    pub fn judged_versions(&self) -> (&Version, &Version) {
        if self.kind == AttemptKind::ManualRollback { (&self.to, &self.from) } else { (&self.from, &self.to) }
    }

    pub fn duration(&self) -> Option<Duration> {
        // An adopted attempt has a start time from the cluster's clock, which may be ahead of the daemon's clock.
        Some(self.completed_at?.duration_since(self.started_at).try_into().unwrap_or_default())
    }

    /// Whether nothing in the cluster is known to have changed yet.
    pub fn is_starting(&self) -> bool {
        self.stage == AttemptStage::Forward && self.start_write != StartWrite::Applied
    }

    /// Whether `before` hooks have begun, and no write has. Such an attempt waits only for a limited time.
    pub fn is_in_before_hooks(&self) -> bool {
        self.is_starting() && self.start_write == StartWrite::Unsent && self.hooks.has_begun(HookMoment::Before)
    }

    /// Begins the automatic rollback.
    pub fn begin_rollback(&mut self) {
        self.stage = AttemptStage::RollingBack;
        self.start_write = StartWrite::Unsent;
        self.progress = Progress::default();
        self.launch = None;
    }

    /// Moves to the stage that follows a success of the current stage.
    pub(super) fn succeed(&mut self) {
        if self.stage == AttemptStage::Overdue {
            // A target that finishes late has missed its `after` hooks, and only a retry runs them.
            let is_verified = self.hooks.has_passed(HookMoment::After);
            self.stage =
                if is_verified { AttemptStage::Recheck } else { AttemptStage::CleaningUp(AttemptOutcome::Failed) };
            return;
        }
        self.stage = AttemptStage::CleaningUp(match (self.stage, self.kind) {
            (AttemptStage::RollingBack, _) | (_, AttemptKind::Revert | AttemptKind::ManualRollback) => {
                AttemptOutcome::RolledBack
            }
            _ => AttemptOutcome::Succeeded,
        });
    }

    /// Stores a hook's state. A `before` or `after` hook that fails, fails the attempt.
    pub(super) fn record_hook(&mut self, name: &str, state: HookState) {
        let Some(hook) = self.hooks.list.iter_mut().find(|hook| hook.name == name) else { return };
        hook.state = state;
        let is_after = hook.moment == HookMoment::After;
        if self.stage != AttemptStage::Forward {
            return;
        }
        if is_after {
            // `stableFor` begins again after these hooks, also if the daemon restarts.
            self.checkpoint = None;
        }
        if let Some(failure) = hook.failure().cloned()
            && !self.hooks.is_advisory
        {
            // A lost outcome says nothing about the version, so a person decides.
            let may_roll_back = is_after && failure.reason == Reason::HookFailed;
            self.fail(failure, may_roll_back);
        }
    }

    /// Moves to the stage that follows a fault: the automatic rollback if that is allowed, or else the cleanup.
    pub(super) fn fail(&mut self, fault: Wait, may_roll_back: bool) {
        let is_applied = self.start_write == StartWrite::Applied;
        if matches!(self.stage, AttemptStage::Recheck | AttemptStage::Overdue) {
            self.stage = AttemptStage::CleaningUp(AttemptOutcome::Failed);
        } else if let (AttemptStage::RollingBack, Some(first_fault)) = (self.stage, &self.fault) {
            let message = format!("{}; the rollback began after {first_fault}", fault.message);
            self.fault = Some(Wait::new(fault.reason, message));
            self.stage = AttemptStage::CleaningUp(AttemptOutcome::RollbackFailed);
        } else {
            self.fault = Some(fault);
            if self.kind != AttemptKind::Upgrade {
                self.stage = AttemptStage::CleaningUp(AttemptOutcome::RollbackFailed);
            } else if may_roll_back && is_applied && self.policy.auto_rollback {
                self.begin_rollback();
            } else {
                self.stage = AttemptStage::CleaningUp(AttemptOutcome::Failed);
            }
        }
    }
}
