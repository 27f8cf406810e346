//! The fleet file as it is written. Doc comments on keys become the descriptions in its JSON Schema, which users read
//! in their editors.

pub mod after;
pub mod approval;
pub mod calendar;
pub mod discovery;
pub mod follow;
pub mod hooks;
pub mod notifications;
pub mod rollout;

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use self::{
    calendar::{FreezeEntry, LimitEntry, WindowEntry},
    discovery::DiscoveryEntry,
    follow::EndOfLifeEntry,
    rollout::RolloutEntry,
};
use crate::schema::scalars::{not_blank, or_empty};

/// A fleet of Kubernetes clusters, and the versions that it should run.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct FleetFile {
    /// The version of this file's format.
    #[expect(dead_code, reason = "there is only one version, and parsing refuses any other")]
    pub api_version: Option<ApiVersion>,
    /// The clusters of the fleet, each with a name and a kubeconfig context.
    #[serde(default, deserialize_with = "or_empty")]
    pub clusters: Vec<ClusterEntry>,
    /// Where to find more clusters. Discovery runs again at each probe interval.
    #[serde(default, deserialize_with = "or_empty")]
    pub discovery: Vec<DiscoveryEntry>,
    /// When upgrades may start. With no windows, they may start at any time.
    /// Once there is a window, a cluster that no window selects waits.
    #[serde(default, deserialize_with = "not_blank")]
    pub windows: Option<Vec<WindowEntry>>,
    /// Periods in which no upgrade may start, even in an open window.
    pub freezes: Option<Vec<FreezeEntry>>,
    /// Limits on how many upgrades may be in flight at once, across all rollouts.
    pub limits: Option<Vec<LimitEntry>>,
    /// The guards that this edit removes on purpose, such as `freeze/sale`.
    /// Removing a guard without listing it here pauses the rollouts that it guarded.
    #[serde(default, deserialize_with = "or_empty")]
    pub removed: Vec<String>,
    /// What to upgrade, to which version, and in which order of clusters.
    #[serde(default, deserialize_with = "or_empty")]
    pub rollouts: Vec<RolloutEntry>,
    /// The webhooks and Slack channels that are sent notifications.
    #[serde(default, deserialize_with = "or_empty")]
    pub notifications: Vec<notifications::Receiver>,
    /// Where the inventory gets newer end-of-life dates. Default: the built-in dates, and no request.
    pub end_of_life: Option<EndOfLifeEntry>,
}

/// The version of the fleet file's format.
#[derive(Debug, Deserialize, JsonSchema)]
pub enum ApiVersion {
    #[serde(rename = "fleetup/v1")]
    V1,
}

/// Kubernetes-style labels. A value such as `1` or `true` is read as text.
#[derive(JsonSchema)]
#[schemars(inline, extend("additionalProperties" = {"type": ["string", "number", "boolean"]}))]
struct LabelsSchema {}

/// A cluster that is listed by name.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ClusterEntry {
    /// The cluster's name, which must be unique in the fleet. It is also the value of the label `name`.
    pub name: String,
    /// The kubeconfig file that has the cluster's context. Default: the files that kubectl would read.
    pub kubeconfig: Option<PathBuf>,
    /// The cluster's context in the kubeconfig. Default: the cluster's name.
    pub context: Option<String>,
    /// Whether the cluster is rebuilt from time to time, so that a new cluster behind its context is accepted.
    /// Default: false.
    #[serde(default, deserialize_with = "or_empty")]
    pub ephemeral: bool,
    /// Labels for selectors and templates. A value such as `1` or `true` is read as text.
    #[serde(default, deserialize_with = "or_empty")]
    #[schemars(with = "Option<LabelsSchema>")]
    pub labels: BTreeMap<String, String>,
}
