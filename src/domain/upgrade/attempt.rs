//! An attempt: one try at moving one target. It carries all that it needs to be resumed.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::domain::{
    health::PartTracker,
    spec::rollout::Terms,
    types::{
        names::AttemptId,
        step::Detail,
        version::{Stream, Version},
        wait::Wait,
    },
    upgrade::progress::Clocks,
};

/// One try at one hop of an upgrade.
#[derive(Clone, Debug, PartialEq)]
pub struct Attempt {
    pub id: AttemptId,
    pub kind: Kind,
    pub from: Version,
    pub to: Version,
    pub target_uid: String,
    pub terms: Terms,
    /// The connection, driver settings and checks that it began with.
    pub job: Arc<Value>,
    /// The driver's plan and its undo.
    pub saved: Arc<Value>,
    /// Unready parts may be replaced, rather than waited for.
    pub repair: bool,
    /// The driver's program runs again, whatever the versions say.
    pub rerun: bool,
    pub started_at: Timestamp,
    pub stage: Stage,
    pub opening: Opening,
    /// Something was written ahead of the opening write, and has to be put back if that never comes.
    pub prepared: bool,
    /// Someone else set the target moving.
    pub adopted: bool,
    pub detail: Detail,
    pub progress: Progress,
    /// Of its present stage.
    pub checkpoint: Option<Arc<Checkpoint>>,
    /// Of the driver's program, in the present direction.
    pub launch: Option<Launch>,
    pub results: EffectResults,
    /// The write last intended, in words.
    pub last_write: Option<String>,
    pub fault: Option<Wait>,
    /// Its final outcome so far: a success that goes bad on probation is a failure.
    pub result: Option<Outcome>,
    pub completed_at: Option<Timestamp>,
}

/// What a driver's effects have returned, such as a revision or a pull request's number, under keys of the driver's.
pub type EffectResults = BTreeMap<String, Value>;

/// The time that an attempt's clocks have counted, so that a restart or a failover loses little of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// When the target was last seen.
    pub at: Timestamp,
    pub clocks: Clocks,
    /// For how long each of the conditions has lasted that the driver times.
    pub timed: BTreeMap<String, Duration>,
}

/// It is stored before the program starts, which therefore never does twice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub at: Timestamp,
    /// `None` while it runs, and for good if its machine or container ended meanwhile.
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    pub failure: Option<String>,
    /// The end of it.
    pub output: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Upgrade,
    /// Back to the recorded previous version, because the fleet file asks for it again.
    Revert,
    /// Back to it because a person asks.
    Recall,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Forward,
    /// The automatic rollback.
    Back,
    /// It has failed, and the target still moves: keep its slot and its Lease, and write nothing.
    Overdue,
    /// It failed, and then seemed to finish by itself: watch that hold, and write nothing.
    Recheck,
    /// The outcome is known; what was changed along the way is being put back.
    Tidying(Outcome),
    /// It will not open after all; what was prepared is being put back.
    Withdrawing,
    Ended,
}

/// How far the write that opens a stage has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Opening {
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
pub enum Outcome {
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
pub enum Report {
    Waiting(Wait),
    /// A target that has failed by its deadline has been seen to move on.
    StillMoving(Wait),
    Progressed(Progress),
    Counted(Arc<Checkpoint>),
    Detailed(Detail),
    State(Option<String>),
    /// The next write comes ahead of the opening one.
    Preparing,
    /// A write is about to be sent.
    Intent(String),
    /// An effect has returned a result that its driver needs later.
    EffectResult {
        key: String,
        value: Value,
    },
    Landed,
    Launched,
    Exited(Exit),
    /// The stage's goal was observed, and has held.
    Reached,
    /// A fault or a missed deadline, confirmed by a fresh read.
    Fault(Wait),
    /// The target is no longer as this attempt left it, so nothing is rolled back.
    Lost(Wait),
    Ended(Ending),
    Withdrawing(Wait),
    /// The opening write never landed, so this was no attempt.
    Withdrawn(Wait),
}

/// How an attempt leaves its target.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ending {
    pub running: Option<Version>,
    pub held: Option<String>,
    pub alerts: Option<Vec<String>>,
    /// It failed, and nothing can stop the target.
    pub is_moving: bool,
    /// With the restarts so far, which are no news to the next probe.
    pub parts: PartTracker,
}

impl Attempt {
    pub fn stream(&self) -> Stream {
        self.from.stream_to(&self.to)
    }

    /// The move that its result is a verdict on: for a recall, the one that it takes back.
    pub fn judged(&self) -> (&Version, &Version) {
        if self.kind == Kind::Recall { (&self.to, &self.from) } else { (&self.from, &self.to) }
    }

    pub fn duration(&self) -> Option<Duration> {
        // An adopted attempt starts on the cluster's clock, which may be ahead of ours.
        Some(self.completed_at?.duration_since(self.started_at).try_into().unwrap_or_default())
    }

    /// Nothing in the cluster is known to have changed yet.
    pub fn is_starting(&self) -> bool {
        self.stage == Stage::Forward && self.opening != Opening::Landed
    }

    /// Begins the automatic rollback.
    pub fn turn_back(&mut self) {
        self.stage = Stage::Back;
        self.opening = Opening::Unsent;
        self.progress = Progress::default();
        self.launch = None;
    }

    pub(super) fn reach(&mut self) {
        if self.stage == Stage::Overdue {
            self.stage = Stage::Recheck;
            return;
        }
        self.stage = Stage::Tidying(match (self.stage, self.kind) {
            (Stage::Back, _) | (_, Kind::Revert | Kind::Recall) => Outcome::RolledBack,
            _ => Outcome::Succeeded,
        });
    }

    pub(super) fn fail(&mut self, fault: Wait, may_roll_back: bool) {
        let landed = self.opening == Opening::Landed;
        if matches!(self.stage, Stage::Recheck | Stage::Overdue) {
            self.stage = Stage::Tidying(Outcome::Failed);
        } else if let (Stage::Back, Some(first)) = (self.stage, &self.fault) {
            let message = format!("{}; the rollback began after {first}", fault.message);
            self.fault = Some(Wait::new(fault.reason, message));
            self.stage = Stage::Tidying(Outcome::RollbackFailed);
        } else {
            self.fault = Some(fault);
            if self.kind != Kind::Upgrade {
                self.stage = Stage::Tidying(Outcome::RollbackFailed);
            } else if may_roll_back && landed && self.terms.auto_rollback {
                self.turn_back();
            } else {
                self.stage = Stage::Tidying(Outcome::Failed);
            }
        }
    }
}
