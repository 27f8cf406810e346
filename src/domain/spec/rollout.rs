//! What the fleet file asks of a rollout, with every default filled in.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::{
    schedule::Schedule,
    types::{
        int_or_percent::IntOrPercent,
        names::{RolloutName, UpgradeId, WaveName},
        version::Version,
        wait::Wait,
    },
};

pub const DEFAULT_DEFER_AFTER: Duration = Duration::from_mins(30);

/// The wave of a rollout that lists none.
pub const DEFAULT_WAVE_NAME: &str = "all";

#[derive(Clone, Debug, PartialEq)]
pub struct RolloutSpec {
    pub name: RolloutName,
    pub version: Version,
    /// The stops on the way, in rising order.
    pub via: Vec<Version>,
    /// Only targets on this version or minor are moved.
    pub from: Option<Version>,
    pub after: Vec<RolloutName>,
    pub upgrade_at: Option<Timestamp>,
    pub start_within: Option<Duration>,
    pub paused: bool,
    pub allow_downgrade: bool,
    pub defer_after: Duration,
    /// How many incidents a target on probation may have.
    pub failure_limit: u32,
    pub policy: AttemptPolicy,
    /// A hash of the driver's identity: the settings that say which target is upgraded, and what it gets.
    pub settings_hash: String,
    /// A hash of all the driver's settings. Stores of earlier releases have this in place of the identity.
    pub all_settings_hash: Option<String>,
    /// Like the version, a change of it starts a new run.
    pub run_key: String,
    /// Its driver has a selector, so each member stands for the targets that match in its cluster.
    pub has_target_selector: bool,
    pub waves: Vec<WaveSpec>,
    /// Each distinct set of windows and freezes among its members.
    pub schedules: Vec<Arc<Schedule>>,
    /// What `hours` leaves out, and why.
    pub exempt: Option<String>,
    /// Why it may lack clusters: a discovery that could bring some has never been listed.
    pub pending_discovery: Option<Wait>,
    /// With `overrides`: the rules of each, and then the rollout's own. `via` above then has the stops of them all.
    pub variants: Vec<Arc<RolloutSpec>>,
}

impl RolloutSpec {
    /// Whether a stored hash stands for the same target, so that what was proven and approved under it still counts.
    pub fn has_identity(&self, stored: &str) -> bool {
        stored == self.settings_hash || self.all_settings_hash.as_deref() == Some(stored)
    }

    /// Those that this member moves by.
    pub fn for_member(self: &Arc<Self>, member: &Member) -> &Arc<Self> {
        self.variants.get(member.variant).unwrap_or(self)
    }
}

/// The rules that an attempt keeps from its start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptPolicy {
    pub driver: String,
    #[serde(default)]
    pub nature: Capabilities,
    pub progress_deadline: Duration,
    pub stable_for: Duration,
    pub faulty_for: Duration,
    pub auto_rollback: bool,
    /// See [`AttemptPolicy::fail_after`].
    #[serde(default)]
    pub fail_after: Option<Duration>,
    #[serde(default = "default_restart_tolerance")]
    pub restart_tolerance: IntOrPercent,
}

pub const DEFAULT_RESTART_TOLERANCE: IntOrPercent = IntOrPercent::Percent(10);
pub const DEFAULT_FAILURE_LIMIT: u32 = 2;
const LONGEST_DEFAULT_FAIL_AFTER: Duration = Duration::from_mins(10);

fn default_restart_tolerance() -> IntOrPercent {
    DEFAULT_RESTART_TOLERANCE
}

impl AttemptPolicy {
    /// How long an incident may last on probation, and how long a pod or node may take to start.
    pub fn fail_after(&self) -> Duration {
        self.fail_after.unwrap_or(self.progress_deadline.min(LONGEST_DEFAULT_FAIL_AFTER))
    }

    /// The pause before the next probe of a target that succeeded `age` ago. Pauses double, so that a version which
    /// goes bad at once is seen before the next cluster is through. `stableFor: 0s` asks for no such care.
    pub fn probe_delay_after_success(&self, age: Duration) -> Option<Duration> {
        (!self.stable_for.is_zero()).then(|| age.max(self.stable_for / 2).max(Duration::from_millis(500)))
    }
}

/// What a driver can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities {
    pub reversible: bool,
    /// fleetup moves each part itself, so a pause stops the target. Any other goes on by itself.
    pub pausable: bool,
    /// It upgrades the cluster itself, which cannot leave out a minor.
    pub whole_cluster: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self { reversible: true, pausable: true, whole_cluster: false }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct WaveSpec {
    pub name: WaveName,
    pub max_concurrent: IntOrPercent,
    pub max_failures: IntOrPercent,
    pub max_deferred: IntOrPercent,
    pub approval: bool,
    pub soak: Duration,
}

/// A target that a rollout selects. Members of a wave start in the order in which they are listed.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub id: UpgradeId,
    /// An index into [`RolloutSpec::waves`], unless no wave selects it.
    pub wave: Option<usize>,
    /// An index into [`RolloutSpec::schedules`].
    pub schedule: usize,
    /// An index into [`RolloutSpec::variants`], if there are any.
    pub variant: usize,
}
