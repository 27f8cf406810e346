//! The fleet file as it is written. The comments on keys become the descriptions in its JSON Schema.

pub mod calendar;
pub mod mixed;
pub mod notifications;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use self::calendar::{FreezeEntry, LimitEntry, Names, WindowEntry};
use crate::{
    checks::CheckSpec,
    domain::types::{int_or_percent::IntOrPercent, version::Version},
    drivers::DriverSpec,
    schema::{
        scalars::{Parsed, choice, not_blank, or_empty},
        text::SelectorText,
    },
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
    pub freezes: Option<Vec<FreezeEntry>>,
    pub limits: Option<Vec<LimitEntry>>,
    /// Guards that this edit is meant to take out, such as `freeze/sale`. Without that, their rollouts are paused.
    #[serde(default, deserialize_with = "or_empty")]
    pub removed: Vec<String>,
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
    /// Whether it is rebuilt from time to time, so that a cluster which was never seen may take its place.
    #[serde(default, deserialize_with = "or_empty")]
    pub ephemeral: bool,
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
    /// Whether they are rebuilt from time to time, so that a cluster which was never seen may take the place of one.
    #[serde(default, deserialize_with = "or_empty")]
    pub ephemeral: bool,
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
    pub restart_tolerance: Option<Parsed<IntOrPercent>>,
    /// Default: manual, since an old version may not read the new one's data.
    pub rollback: Option<Rollback>,
    /// Upgrades in flight at once. Default: 1.
    pub max_concurrent: Option<Parsed<IntOrPercent>>,
    /// Failures that do not yet halt the run. Default: 0.
    pub max_failures: Option<Parsed<IntOrPercent>>,
    /// Clusters that may be left behind, to catch up later. Default: 0.
    pub max_deferred: Option<Parsed<IntOrPercent>>,
    /// How long an unreachable or unhealthy cluster is waited for. Default: 30m.
    pub defer_after: Option<Parsed<Duration>>,
    pub checks: Option<Vec<CheckSpec>>,
    /// A cluster joins the first that selects it. Default: one wave of all.
    #[serde(default, deserialize_with = "not_blank")]
    pub waves: Option<Vec<WaveEntry>>,
    /// For a mixed fleet. The first that selects a cluster wins, and replaces whole keys.
    pub overrides: Option<Vec<mixed::Override>>,
    /// Findings of the preflight for Kubernetes that are not to hold a start.
    #[serde(default, deserialize_with = "or_empty")]
    pub waive: Vec<mixed::WaiverEntry>,
    /// As the fleet's `removed`, for this rollout alone.
    #[serde(default, deserialize_with = "or_empty")]
    pub removed: Vec<String>,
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
    pub max_concurrent: Option<Parsed<IntOrPercent>>,
    /// Default: the rollout's.
    pub max_failures: Option<Parsed<IntOrPercent>>,
    /// Default: the rollout's.
    pub max_deferred: Option<Parsed<IntOrPercent>>,
    /// Whether earlier waves may take all its clusters. Default: false.
    #[serde(default, deserialize_with = "or_empty")]
    pub allow_empty: bool,
}

/// Lets one version of this rollout through windows, freezes, limits and soaks.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exempt {
    /// These count as always open.
    pub windows: Option<Names>,
    pub freezes: Option<Names>,
    pub limits: Option<Names>,
    /// No wave soaks for longer than this.
    #[serde(default, deserialize_with = "not_blank")]
    pub soak: Option<Parsed<Duration>>,
    /// The version that it is for. It is required, so that the exemption does not pass on to the next.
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
