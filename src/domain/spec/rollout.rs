//! The spec of a rollout, with every default filled in.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::after::EarlierRollout;
use crate::domain::{
    follow::FollowSpec,
    run::ApproverRule,
    schedule::Schedule,
    types::{
        int_or_percent::IntOrPercent,
        names::{ClusterName, RolloutName, UpgradeId, WaveName},
        version::{Version, VersionRange},
        wait::Wait,
    },
};

pub const DEFAULT_DEFER_AFTER: Duration = Duration::from_mins(30);

/// The name of the single wave of a rollout that lists no waves.
pub const DEFAULT_WAVE_NAME: &str = "all";

/// One rollout of the fleet file.
#[derive(Clone, Debug, PartialEq)]
pub struct RolloutSpec {
    pub name: RolloutName,
    /// [`Version::unchosen`] until a `follow` has made its first choice.
    pub version: Version,
    /// Whether `version` comes from a `follow`.
    pub is_followed: bool,
    /// The `follow` of the rollout, and that of each override which has its own.
    pub follows: Vec<FollowSpec>,
    /// The versions that must not be installed.
    pub blocked: Vec<VersionRange>,
    /// The hops before `version`, in ascending order.
    pub via: Vec<Version>,
    /// Only targets on this version or minor version are upgraded.
    pub from: Option<Version>,
    pub after: Vec<EarlierRollout>,
    pub upgrade_at: Option<Timestamp>,
    pub start_within: Option<Duration>,
    pub paused: bool,
    pub allow_downgrade: bool,
    pub defer_after: Duration,
    /// How many incidents a target on probation may have.
    pub failure_limit: u32,
    /// How many attempts, of any rollout, a cluster may have in flight while one of them is of this rollout.
    pub max_concurrent_per_cluster: usize,
    pub policy: AttemptPolicy,
    /// A hash of the driver's identity: the settings that say which target is upgraded, and what is installed on it.
    pub settings_hash: String,
    /// A hash of all the driver's settings. Stores of earlier releases have this hash in place of `settings_hash`.
    pub all_settings_hash: Option<String>,
    /// A change of this key starts a new run, as a change of the version does.
    pub run_key: String,
    /// Whether the driver has a selector. Each member is then a placeholder for the matching targets in its cluster.
    pub has_target_selector: bool,
    pub waves: Vec<WaveSpec>,
    /// Each distinct set of windows and freezes among the rollout's members.
    pub schedules: Vec<Arc<Schedule>>,
    /// Describes the guards that are left out of `schedules` because the rollout is exempt, and the reason.
    pub exempt: Option<String>,
    /// Set while the rollout may lack clusters, because a discovery that could add some has never been listed.
    pub pending_discovery: Option<Wait>,
    /// The clusters that read one value in Git, so that an upgrade of one moves all.
    pub value_groups: Vec<BTreeSet<ClusterName>>,
    /// Empty without `overrides`. Otherwise the spec of each override, followed by the rollout's own spec; `via` above
    /// then has the hops of all variants.
    pub variants: Vec<Arc<RolloutSpec>>,
}

impl RolloutSpec {
    /// Whether a stored hash identifies the same target, so that the soak and approvals recorded under that hash still
    /// count.
    pub fn has_identity(&self, stored: &str) -> bool {
        stored == self.settings_hash || self.all_settings_hash.as_deref() == Some(stored)
    }

    pub fn is_blocked(&self, version: &Version) -> bool {
        self.blocked.iter().any(|range| range.contains(version))
    }

    /// The clusters that read the same value in Git as this cluster, which is among them.
    pub fn value_group(&self, cluster: &ClusterName) -> Option<&BTreeSet<ClusterName>> {
        self.value_groups.iter().find(|group| group.contains(cluster))
    }

    /// Whether the rollout has had no version at all so far.
    pub fn awaits_first_version(&self) -> bool {
        self.version.is_unchosen() && self.follows.iter().all(|follow| follow.in_force.is_none())
    }

    /// The version of each of [`Self::variants`] that has one.
    pub fn variant_versions(&self) -> Vec<Version> {
        self.variants.iter().map(|variant| &variant.version).filter(|version| !version.is_unchosen()).cloned().collect()
    }

    /// The spec that applies to this member: that of its override, or the rollout's own.
    pub fn for_member(self: &Arc<Self>, member: &Member) -> &Arc<Self> {
        self.variants.get(member.variant).unwrap_or(self)
    }
}

/// The deadlines and rollback settings of an attempt. An attempt keeps the policy that it started with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptPolicy {
    pub driver: String,
    #[serde(default, rename = "nature")]
    pub capabilities: Capabilities,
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
const MAX_DEFAULT_FAIL_AFTER: Duration = Duration::from_mins(10);

fn default_restart_tolerance() -> IntOrPercent {
    DEFAULT_RESTART_TOLERANCE
}

impl AttemptPolicy {
    /// How long an incident may last on probation, and how long a pod or node may take to start.
    pub fn fail_after(&self) -> Duration {
        self.fail_after.unwrap_or(self.progress_deadline.min(MAX_DEFAULT_FAIL_AFTER))
    }

    /// The delay before the next probe of a target that succeeded `age` ago. The delays double, so that a version which
    /// fails at once is noticed before the next cluster has been upgraded. `stableFor: 0s` turns these probes off.
    pub fn probe_delay_after_success(&self, age: Duration) -> Option<Duration> {
        if self.stable_for.is_zero() {
            return None;
        }
        Some(age.max(self.stable_for / 2).max(Duration::from_millis(500)))
    }
}

/// The capabilities of a driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities {
    /// The driver can roll a target back.
    pub reversible: bool,
    /// fleetup upgrades each instance itself, so a pause stops the upgrade. Other targets continue by themselves.
    pub pausable: bool,
    /// The driver upgrades the cluster itself, and such an upgrade cannot skip a minor version.
    pub whole_cluster: bool,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self { reversible: true, pausable: true, whole_cluster: false }
    }
}

/// One wave of a rollout.
#[derive(Clone, Debug, PartialEq)]
pub struct WaveSpec {
    pub name: WaveName,
    pub max_concurrent: IntOrPercent,
    pub max_failures: IntOrPercent,
    pub max_deferred: IntOrPercent,
    pub approval: bool,
    pub approvers: ApproverRule,
    pub soak: Duration,
}

/// A target that a rollout selects. Members of a wave start in the order in which they are listed.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub id: UpgradeId,
    /// An index into [`RolloutSpec::waves`]. `None` if no wave selects the member.
    pub wave: Option<usize>,
    /// An index into [`RolloutSpec::schedules`].
    pub schedule: usize,
    /// An index into [`RolloutSpec::variants`], if the rollout has variants.
    pub variant: usize,
}
