//! The fleet file as it is written. The comments on keys become the descriptions in its JSON Schema.

pub mod calendar;
pub mod mixed;
pub mod notifications;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use self::calendar::{FreezeEntry, LimitEntry, WindowEntry};
use super::{
    scalars::{Parsed, choice, not_blank, or_empty},
    text::SelectorText,
};
use crate::{
    checks::CheckSpec,
    domain::{quota::Quota, version::Version},
    drivers::DriverSpec,
};

/// A fleet of Kubernetes clusters, and the versions that it should run.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct FleetFile {
    #[expect(dead_code, reason = "there is one version, and reading it refuses any other")]
    pub api_version: Option<ApiVersion>,
    #[serde(default, deserialize_with = "or_empty")]
    pub clusters: Vec<ClusterEntry>,
    /// More clusters, looked up again at each probe interval.
    #[serde(default, deserialize_with = "or_empty")]
    pub discovery: Vec<DiscoveryEntry>,
    /// With none, it is always open. With any, a cluster that none selects waits.
    #[serde(default, deserialize_with = "not_blank")]
    pub windows: Option<Vec<WindowEntry>>,
    #[serde(default, deserialize_with = "or_empty")]
    pub freezes: Vec<FreezeEntry>,
    #[serde(default, deserialize_with = "or_empty")]
    pub limits: Vec<LimitEntry>,
    #[serde(default, deserialize_with = "or_empty")]
    pub rollouts: Vec<RolloutEntry>,
    #[serde(default, deserialize_with = "or_empty")]
    pub notifications: Vec<notifications::Receiver>,
}

#[derive(Debug, Deserialize, JsonSchema)]
pub enum ApiVersion {
    #[serde(rename = "fleetup/v1")]
    V1,
}

/// YAML would make a number of `1` and a boolean of `true`; they are read as text.
#[derive(JsonSchema)]
#[schemars(inline, extend("additionalProperties" = {"type": ["string", "number", "boolean"]}))]
struct LabelsSchema {}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ClusterEntry {
    /// Unique in the fleet; also the value of the label `name`.
    pub name: String,
    /// Default: the files that kubectl would read.
    pub kubeconfig: Option<PathBuf>,
    /// Default: the name.
    pub context: Option<String>,
    #[serde(default, deserialize_with = "or_empty")]
    #[schemars(with = "Option<LabelsSchema>")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase")]
pub enum DiscoveryEntry {
    /// A cluster for each context.
    Kubeconfig(KubeconfigDiscovery),
    /// The Clusters of a Cluster API management cluster.
    ClusterApi(mixed::HubDiscovery),
    /// The clusters that Argo CD has Secrets for.
    ArgoCd(mixed::HubDiscovery),
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct KubeconfigDiscovery {
    /// A file or a glob. Default: the files that kubectl would read.
    #[serde(default, deserialize_with = "not_blank")]
    pub path: Option<String>,
    /// A regular expression for the whole name of a context. Named groups become labels.
    #[serde(default, deserialize_with = "not_blank")]
    pub contexts: Option<String>,
    /// Labels for every cluster found.
    #[serde(default, deserialize_with = "or_empty")]
    #[schemars(with = "Option<LabelsSchema>")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct RolloutEntry {
    pub name: String,
    /// Any change starts a new run.
    pub version: Parsed<Version>,
    /// Versions to stop at on the way, in rising order. Each cluster takes those that it has not passed.
    #[serde(default, deserialize_with = "not_blank")]
    pub via: Option<Vec<Parsed<Version>>>,
    /// Which clusters. Default: all.
    #[serde(default, deserialize_with = "not_blank")]
    pub selector: Option<SelectorText>,
    /// Only targets that are now on this version or minor.
    #[serde(default, deserialize_with = "not_blank")]
    pub from: Option<Parsed<Version>>,
    /// Rollouts that have to pass their last wave first.
    #[serde(default, deserialize_with = "not_blank")]
    pub after: Option<Vec<String>>,
    /// The higher gets a contested slot first. Default: 0.
    pub priority: Option<i32>,
    pub exempt: Option<Exempt>,
    pub driver: DriverSpec,
    /// Nothing starts before this time.
    #[serde(default, deserialize_with = "not_blank")]
    pub upgrade_at: Option<Parsed<Timestamp>>,
    /// An upgrade that has not started this long after `upgradeAt` fails with WindowBreached.
    pub start_within: Option<Parsed<Duration>>,
    /// Lets nothing start, and stops an upgrade before its next pod.
    #[serde(default, deserialize_with = "not_blank")]
    pub paused: Option<bool>,
    /// Also moves targets that are on a later version. Default: false.
    pub allow_downgrade: Option<bool>,
    /// The longest time without progress. Default: the driver's.
    pub progress_deadline: Option<Parsed<Duration>>,
    /// How long success must hold before it counts. Default: 30s.
    pub stable_for: Option<Parsed<Duration>>,
    /// How long a new pod must look broken before the upgrade fails. Default: 20s.
    pub faulty_for: Option<Parsed<Duration>>,
    /// How long one incident may last before it fails a target on probation. Default: `progressDeadline`, at most 10m.
    pub fail_after: Option<Parsed<Duration>>,
    /// How many incidents a target on probation may have. One more fails it. Default: 2.
    pub failure_limit: Option<u32>,
    /// How many of an upgraded target's pods may restart once within 24 hours without an incident. Default: 10%.
    pub restart_tolerance: Option<Parsed<Quota>>,
    /// Default: manual, since an old version may not read the new one's data.
    pub rollback: Option<Rollback>,
    /// Upgrades in flight at once. Default: 1.
    pub max_concurrent: Option<Parsed<Quota>>,
    /// Failures that do not yet halt the run. Default: 0.
    pub max_failures: Option<Parsed<Quota>>,
    /// Clusters that may be left behind, to catch up later. Default: 0.
    pub max_deferred: Option<Parsed<Quota>>,
    /// How long an unreachable or unhealthy cluster is waited for. Default: 30m.
    pub defer_after: Option<Parsed<Duration>>,
    #[serde(default, deserialize_with = "or_empty")]
    pub checks: Vec<CheckSpec>,
    /// A cluster joins the first that selects it. Default: one wave of all.
    #[serde(default, deserialize_with = "not_blank")]
    pub waves: Option<Vec<WaveEntry>>,
    /// For a mixed fleet. The first that selects a cluster wins, and replaces whole keys.
    #[serde(default, deserialize_with = "or_empty")]
    pub overrides: Vec<mixed::Override>,
    /// Findings of the preflight for Kubernetes that are not to hold a start.
    #[serde(default, deserialize_with = "or_empty")]
    pub waive: Vec<mixed::WaiverEntry>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct WaveEntry {
    pub name: String,
    /// Default: all that are left.
    #[serde(default, deserialize_with = "not_blank")]
    pub selector: Option<SelectorText>,
    /// Whether it waits for `fleetup approve` before it starts. Default: false.
    #[serde(default, deserialize_with = "not_blank")]
    pub approval: Option<bool>,
    /// How long its clusters must be seen healthy before the next wave starts.
    #[serde(default, deserialize_with = "not_blank")]
    pub soak: Option<Parsed<Duration>>,
    /// Default: the rollout's.
    pub max_concurrent: Option<Parsed<Quota>>,
    /// Default: the rollout's.
    pub max_failures: Option<Parsed<Quota>>,
    /// Default: the rollout's.
    pub max_deferred: Option<Parsed<Quota>>,
}

/// Lets this rollout through windows and freezes, by name.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exempt {
    /// These count as always open.
    #[serde(default, deserialize_with = "or_empty")]
    pub windows: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub freezes: Vec<String>,
    /// The version that it is for, so that it does not pass on to the next. Default: any.
    #[serde(default, deserialize_with = "not_blank")]
    pub version: Option<Parsed<Version>>,
    /// For the history.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema, strum::EnumString, strum::VariantNames)]
#[serde(from = "Parsed<Rollback>")]
#[strum(serialize_all = "camelCase", ascii_case_insensitive)]
pub enum Rollback {
    Auto,
    Manual,
}
choice!(Rollback, "rollback mode");
