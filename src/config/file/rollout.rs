//! `rollouts` in the fleet file.

use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{after::AfterEntry, approval::ApprovalEntry, calendar::NamesOrAll, follow::FollowEntry, hooks::HookLists};
use crate::{
    checks::CheckSpec,
    config::waiver::Concern,
    domain::types::{
        int_or_percent::IntOrPercent,
        version::{Version, VersionRange},
    },
    drivers::DriverSpec,
    schema::{
        scalars::{Parsed, choice, not_blank, or_empty},
        text::SelectorText,
    },
};

/// An upgrade of a target to one version, across the selected clusters.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct RolloutEntry {
    /// The rollout's name, which must be unique in the fleet.
    pub name: String,
    /// The version to upgrade to. Any change to it starts a new run. Either `version` or `follow` is required.
    #[serde(default, deserialize_with = "not_blank")]
    pub version: Option<Parsed<Version>>,
    /// Takes each new version from a source, in place of `version`.
    #[serde(default, deserialize_with = "not_blank")]
    pub follow: Option<FollowEntry>,
    /// Versions and ranges that must not be installed. Blocking the version of a run halts that run at once.
    pub blocked: Option<Vec<Parsed<VersionRange>>>,
    /// Versions to upgrade through on the way, in ascending order. A cluster skips the versions that it has passed.
    #[serde(default, deserialize_with = "not_blank")]
    pub via: Option<Vec<Parsed<Version>>>,
    /// The clusters to upgrade. Default: all clusters.
    #[serde(default, deserialize_with = "not_blank")]
    pub selector: Option<SelectorText>,
    /// Upgrades only the targets that now run this version, or this minor version.
    #[serde(default, deserialize_with = "not_blank")]
    pub from: Option<Parsed<Version>>,
    /// The rollouts that must be done before this rollout starts: in the whole fleet, or in each cluster by itself.
    #[serde(default, deserialize_with = "not_blank")]
    pub after: Option<Vec<AfterEntry>>,
    /// When rollouts wait for the same slot, the rollout with the higher priority gets it. Default: 0.
    pub priority: Option<i32>,
    /// Exempts one version of this rollout from windows, freezes, limits or soaks.
    pub exempt: Option<Exempt>,
    /// The target to upgrade in each cluster, and how to upgrade it.
    pub driver: DriverSpec,
    /// No upgrade starts before this time.
    #[serde(default, deserialize_with = "not_blank")]
    pub upgrade_at: Option<Parsed<Timestamp>>,
    /// An upgrade that has not started this long after `upgradeAt` fails with WindowBreached.
    pub start_within: Option<Parsed<Duration>>,
    /// If true, no upgrade starts, and an upgrade in flight stops before its next pod. Default: false.
    #[serde(default, deserialize_with = "not_blank")]
    pub paused: Option<bool>,
    /// Whether to downgrade targets that run a later version. Default: false.
    pub allow_downgrade: Option<bool>,
    /// How long an upgrade may make no progress before it fails. The default depends on the driver.
    pub progress_deadline: Option<Parsed<Duration>>,
    /// How long a target must stay healthy on the new version before its upgrade succeeds. Default: 30s.
    pub stable_for: Option<Parsed<Duration>>,
    /// How long a new pod must look broken before the upgrade fails. Default: 20s.
    pub faulty_for: Option<Parsed<Duration>>,
    /// How long one incident may last before it fails a target on probation. Default: `progressDeadline`, at most 10m.
    pub fail_after: Option<Parsed<Duration>>,
    /// How many incidents a target on probation may have. The next incident fails its upgrade. Default: 2.
    pub failure_limit: Option<u32>,
    /// How many of an upgraded target's pods may restart once within 24 hours without an incident. Default: 10%.
    pub restart_tolerance: Option<Parsed<IntOrPercent>>,
    /// Whether a failed upgrade is rolled back automatically.
    /// Default: manual, because the old version may not be able to read the new version's data.
    pub rollback: Option<RollbackMode>,
    /// How many upgrades of a wave may be in flight at once. Default: 1.
    pub max_concurrent: Option<Parsed<IntOrPercent>>,
    /// How many targets of one cluster may be in flight at once, within `maxConcurrent`. Default: 1.
    pub max_concurrent_per_cluster: Option<usize>,
    /// How many upgrades of a wave may fail without halting the run. Default: 0.
    pub max_failures: Option<Parsed<IntOrPercent>>,
    /// How many clusters of a wave may be deferred, to catch up later. Default: 0.
    pub max_deferred: Option<Parsed<IntOrPercent>>,
    /// How long to wait for an unreachable or unhealthy cluster before it may be deferred. Default: 30m.
    pub defer_after: Option<Parsed<Duration>>,
    /// Health checks for each cluster, in addition to the target's own health.
    pub checks: Option<Vec<CheckSpec>>,
    /// Programs and Jobs that run before and after each attempt.
    pub hooks: Option<HookLists>,
    /// Groups of clusters that are upgraded in order. A cluster joins the first wave that selects it.
    /// Default: one wave with all clusters.
    #[serde(default, deserialize_with = "not_blank")]
    pub waves: Option<Vec<WaveEntry>>,
    /// Another driver, version, source, `via`, checks or hooks for some clusters. The first override that selects a cluster applies,
    /// and each key that it sets replaces the rollout's key as a whole.
    pub overrides: Option<Vec<Override>>,
    /// Findings of the preflight for a Kubernetes upgrade that should not block its start.
    #[serde(default, deserialize_with = "or_empty")]
    pub waive: Vec<WaiverEntry>,
    /// Like the top-level `removed`, but for this rollout only.
    #[serde(default, deserialize_with = "or_empty")]
    pub removed: Vec<String>,
}

/// A group of a rollout's clusters that is upgraded before the next group starts.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct WaveEntry {
    /// The wave's name, which must be unique in the rollout.
    pub name: String,
    /// The clusters of this wave. Default: all clusters that no earlier wave selects.
    #[serde(default, deserialize_with = "not_blank")]
    pub selector: Option<SelectorText>,
    /// Whether the wave waits for `fleetup approve` before it starts, or by whom. Default: false.
    #[serde(default, deserialize_with = "not_blank")]
    pub approval: Option<ApprovalEntry>,
    /// How long the wave's clusters must be observed healthy before the next wave starts. Default: 0s.
    #[serde(default, deserialize_with = "not_blank")]
    pub soak: Option<Parsed<Duration>>,
    /// How many of the wave's upgrades may be in flight at once. Default: the rollout's `maxConcurrent`.
    pub max_concurrent: Option<Parsed<IntOrPercent>>,
    /// How many of the wave's upgrades may fail without halting the run. Default: the rollout's `maxFailures`.
    pub max_failures: Option<Parsed<IntOrPercent>>,
    /// How many of the wave's clusters may be deferred, to catch up later. Default: the rollout's `maxDeferred`.
    pub max_deferred: Option<Parsed<IntOrPercent>>,
    /// Whether the wave may be empty because earlier waves take all its clusters. Default: false.
    #[serde(default, deserialize_with = "or_empty")]
    pub allow_empty: bool,
}

/// Exempts one version of a rollout from windows, freezes, limits or soaks.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exempt {
    /// The windows that count as always open: a list of names, or `all`.
    pub windows: Option<NamesOrAll>,
    /// The freezes that do not apply: a list of names, or `all`.
    pub freezes: Option<NamesOrAll>,
    /// The limits that do not apply: a list of names, or `all`.
    pub limits: Option<NamesOrAll>,
    /// No wave soaks for longer than this.
    #[serde(default, deserialize_with = "not_blank")]
    pub soak: Option<Parsed<Duration>>,
    /// The version that is exempt. It is required, so that the exemption does not carry over to the next version.
    #[serde(default, deserialize_with = "not_blank")]
    pub version: Option<Parsed<Version>>,
    /// Why the exemption is needed. It is recorded in the history.
    pub reason: String,
}

/// Settings that replace the rollout's own in some of its clusters.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Override {
    /// The clusters that this override applies to.
    pub selector: SelectorText,
    /// Replaces the rollout's `driver`.
    #[serde(default, deserialize_with = "not_blank")]
    pub driver: Option<DriverSpec>,
    /// Replaces the rollout's `version` or `follow`.
    #[serde(default, deserialize_with = "not_blank")]
    pub version: Option<Parsed<Version>>,
    /// Replaces the rollout's `version` or `follow` with a source of its own.
    #[serde(default, deserialize_with = "not_blank")]
    pub follow: Option<FollowEntry>,
    /// Replaces the rollout's `via`.
    #[serde(default, deserialize_with = "not_blank")]
    pub via: Option<Vec<Parsed<Version>>>,
    /// Replaces the rollout's `checks`.
    #[serde(default, deserialize_with = "not_blank")]
    pub checks: Option<Vec<CheckSpec>>,
    /// Replaces the rollout's `hooks`, with all three lists.
    pub hooks: Option<HookLists>,
}

/// A finding of the preflight for a Kubernetes upgrade that should not block its start.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct WaiverEntry {
    /// The kind of finding to waive.
    pub finding: Parsed<Concern>,
    /// The clusters in which the finding is waived. Default: all clusters.
    #[serde(default, deserialize_with = "not_blank")]
    pub selector: Option<SelectorText>,
    /// Waives the finding only for these nodes, budgets or APIs, named as in the finding. Default: any.
    #[serde(default, deserialize_with = "not_blank")]
    pub only: Option<Vec<String>>,
    /// The version that the waiver applies to. It is required unless `only` is set.
    #[serde(default, deserialize_with = "not_blank")]
    pub version: Option<Parsed<Version>>,
    /// Why the finding is acceptable. It is recorded in the history.
    pub reason: String,
}

choice!(Concern, "finding");

/// Whether a failed upgrade is rolled back automatically, or only by `fleetup rollback`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema, strum::EnumString, strum::VariantNames)]
#[serde(from = "Parsed<RollbackMode>")]
#[schemars(rename = "Rollback")]
#[strum(serialize_all = "camelCase", ascii_case_insensitive)]
pub enum RollbackMode {
    Auto,
    Manual,
}

choice!(RollbackMode, "rollback mode");
