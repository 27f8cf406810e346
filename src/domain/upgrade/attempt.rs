//! An attempt: one try at moving one target. It carries all that it needs to be resumed.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::domain::{
    health::InstanceTracker,
    spec::rollout::AttemptPolicy,
    types::{
        names::AttemptId,
        step::StepProgress,
        version::{Stream, Version},
        wait::Wait,
    },
    upgrade::progress::ProgressClocks,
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
    /// The connection, driver settings and checks that it began with.
    pub job: Arc<Value>,
    /// The driver's plan and its undo.
    pub saved_plan: Arc<Value>,
    /// Unready parts may be replaced, rather than waited for.
    pub repair: bool,
    /// The driver's program runs again, whatever the versions say.
    pub rerun: bool,
    pub started_at: Timestamp,
    pub stage: AttemptStage,
    pub opening_write: OpeningWrite,
    /// Something was written ahead of the opening write, and has to be put back if that never comes.
    pub prepared: bool,
    /// Someone else set the target moving.
    pub adopted: bool,
    pub steps: StepProgress,
    pub progress: Progress,
    /// Of its present stage.
    pub checkpoint: Option<Arc<Checkpoint>>,
    /// Of the driver's program, in the present direction.
    pub launch: Option<ProgramLaunch>,
    pub results: EffectResults,
    /// The write last intended, in words.
    pub last_write: Option<String>,
    pub fault: Option<Wait>,
    /// Its final outcome so far: a success that goes bad on probation is a failure.
    pub result: Option<AttemptOutcome>,
    pub completed_at: Option<Timestamp>,
}

/// What a driver's effects have returned, such as a revision or a pull request's number, under keys of the driver's.
pub type EffectResults = BTreeMap<String, Value>;

/// The time that an attempt's clocks have counted, so that a restart or a failover loses little of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// When the target was last seen.
    pub at: Timestamp,
    pub clocks: ProgressClocks,
    /// For how long each of the conditions has lasted that the driver times.
    pub timed: BTreeMap<String, Duration>,
}

/// It is stored before the program starts, which therefore never does twice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramLaunch {
    pub at: Timestamp,
    /// `None` while it runs, and for good if its machine or container ended meanwhile.
    pub exit: Option<ProgramExit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramExit {
    pub failure: Option<String>,
    /// The end of it.
    pub output: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttemptKind {
    Upgrade,
    /// Back to the recorded previous version, because the fleet file asks for it again.
    Revert,
    /// Back to it because a person asks.
    Recall,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttemptStage {
    Forward,
    /// The automatic rollback.
    Back,
    /// It has failed, and the target still moves: keep its slot and its Lease, and write nothing.
    Overdue,
    /// It failed, and then seemed to finish by itself: watch that hold, and write nothing.
    Recheck,
    /// The outcome is known; what was changed along the way is being put back.
    Tidying(AttemptOutcome),
    /// It will not open after all; what was prepared is being put back.
    Withdrawing,
    Ended,
}

/// How far the write that opens a stage has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OpeningWrite {
    Unsent,
    /// It may or may not have landed; only a read can tell.
    Sent,
    Landed,
}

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

/// What the Upgrader tells its Cluster.
#[derive(Clone, Debug, PartialEq)]
pub enum AttemptReport {
    Waiting(Wait),
    /// A target that has failed by its deadline has been seen to move on.
    StillMoving(Wait),
    Progressed(Progress),
    Checkpointed(Arc<Checkpoint>),
    StepsProgressed(StepProgress),
    DriverState(Option<String>),
    /// The next write comes ahead of the opening one.
    Preparing,
    /// A write is about to be sent.
    WriteIntended(String),
    /// An effect has returned a result that its driver needs later.
    EffectResult {
        key: String,
        value: Value,
    },
    WriteLanded,
    Launched,
    Exited(ProgramExit),
    /// The stage's goal was observed, and has held.
    Succeeded,
    /// A fault or a missed deadline, confirmed by a fresh read.
    Fault(Wait),
    /// The target is no longer as this attempt left it, so nothing is rolled back.
    ChangedExternally(Wait),
    Ended(AttemptEnd),
    Withdrawing(Wait),
    /// The opening write never landed, so this was no attempt.
    Withdrawn(Wait),
}

/// How an attempt leaves its target.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AttemptEnd {
    pub running: Option<Version>,
    pub held: Option<String>,
    pub alerts: Option<Vec<String>>,
    /// It failed, and nothing can stop the target.
    pub is_moving: bool,
    /// With the restarts so far, which are no news to the next probe.
    pub instances: InstanceTracker,
}

impl Attempt {
    pub fn stream(&self) -> Stream {
        self.from.stream_to(&self.to)
    }

    /// The move that its result is a verdict on: for a recall, the one that it takes back.
    pub fn judged_versions(&self) -> (&Version, &Version) {
        if self.kind == AttemptKind::Recall { (&self.to, &self.from) } else { (&self.from, &self.to) }
    }

    pub fn duration(&self) -> Option<Duration> {
        // An adopted attempt starts on the cluster's clock, which may be ahead of ours.
        Some(self.completed_at?.duration_since(self.started_at).try_into().unwrap_or_default())
    }

    /// Nothing in the cluster is known to have changed yet.
    pub fn is_starting(&self) -> bool {
        self.stage == AttemptStage::Forward && self.opening_write != OpeningWrite::Landed
    }

    /// Begins the automatic rollback.
    pub fn begin_rollback(&mut self) {
        self.stage = AttemptStage::Back;
        self.opening_write = OpeningWrite::Unsent;
        self.progress = Progress::default();
        self.launch = None;
    }

    pub(super) fn reach(&mut self) {
        if self.stage == AttemptStage::Overdue {
            self.stage = AttemptStage::Recheck;
            return;
        }
        self.stage = AttemptStage::Tidying(match (self.stage, self.kind) {
            (AttemptStage::Back, _) | (_, AttemptKind::Revert | AttemptKind::Recall) => AttemptOutcome::RolledBack,
            _ => AttemptOutcome::Succeeded,
        });
    }

    pub(super) fn fail(&mut self, fault: Wait, may_roll_back: bool) {
        let landed = self.opening_write == OpeningWrite::Landed;
        if matches!(self.stage, AttemptStage::Recheck | AttemptStage::Overdue) {
            self.stage = AttemptStage::Tidying(AttemptOutcome::Failed);
        } else if let (AttemptStage::Back, Some(first)) = (self.stage, &self.fault) {
            let message = format!("{}; the rollback began after {first}", fault.message);
            self.fault = Some(Wait::new(fault.reason, message));
            self.stage = AttemptStage::Tidying(AttemptOutcome::RollbackFailed);
        } else {
            self.fault = Some(fault);
            if self.kind != AttemptKind::Upgrade {
                self.stage = AttemptStage::Tidying(AttemptOutcome::RollbackFailed);
            } else if may_roll_back && landed && self.policy.auto_rollback {
                self.begin_rollback();
            } else {
                self.stage = AttemptStage::Tidying(AttemptOutcome::Failed);
            }
        }
    }
}
