//! The keys for fleets of mixed distributions: hubs to discover them in, `overrides` and `waive`.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::LabelsSchema;
use crate::{
    checks::CheckSpec,
    config::waiver::Concern,
    domain::types::version::Version,
    drivers::DriverSpec,
    schema::{
        scalars::{Parsed, choice, not_blank, or_empty},
        text::SelectorText,
    },
};

choice!(Concern, "finding");

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct HubDiscovery {
    /// The hub's context.
    pub context: String,
    /// Default: the files that kubectl would read.
    pub kubeconfig: Option<PathBuf>,
    /// Default: all for Cluster API, and `argocd` for Argo CD.
    #[serde(default, deserialize_with = "not_blank")]
    pub namespace: Option<String>,
    /// Only those with these labels in the hub.
    #[serde(default, deserialize_with = "not_blank")]
    pub selector: Option<SelectorText>,
    /// Whether they are rebuilt from time to time, so that a cluster which was never seen may take the place of one.
    #[serde(default, deserialize_with = "or_empty")]
    pub ephemeral: bool,
    /// Labels for every cluster found. They win over those in the hub.
    #[serde(default, deserialize_with = "or_empty")]
    #[schemars(with = "Option<LabelsSchema>")]
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Override {
    pub selector: SelectorText,
    #[serde(default, deserialize_with = "not_blank")]
    pub driver: Option<DriverSpec>,
    #[serde(default, deserialize_with = "not_blank")]
    pub version: Option<Parsed<Version>>,
    #[serde(default, deserialize_with = "not_blank")]
    pub via: Option<Vec<Parsed<Version>>>,
    #[serde(default, deserialize_with = "not_blank")]
    pub checks: Option<Vec<CheckSpec>>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct WaiverEntry {
    pub finding: Parsed<Concern>,
    /// Which clusters. Default: all.
    #[serde(default, deserialize_with = "not_blank")]
    pub selector: Option<SelectorText>,
    /// The nodes, budgets or APIs that it is for, as the finding names them. Default: any.
    #[serde(default, deserialize_with = "not_blank")]
    pub only: Option<Vec<String>>,
    /// The version that it is for. It is required unless there is `only`.
    #[serde(default, deserialize_with = "not_blank")]
    pub version: Option<Parsed<Version>>,
    /// For the history.
    pub reason: String,
}
