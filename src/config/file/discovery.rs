//! `discovery` in the fleet file.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::LabelsSchema;
use crate::schema::{
    scalars::{not_blank, or_empty},
    text::SelectorText,
};

/// One source of clusters.
#[derive(Debug, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase")]
pub enum DiscoveryEntry {
    /// Adds a cluster for each context in kubeconfig files.
    Kubeconfig(KubeconfigDiscovery),
    /// Adds each Cluster of a Cluster API management cluster.
    ClusterApi(HubDiscovery),
    /// Adds each cluster that Argo CD has a Secret for.
    ArgoCd(HubDiscovery),
}

/// Discovery of clusters in kubeconfig files.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct KubeconfigDiscovery {
    /// A kubeconfig file, or a glob of files. Default: the files that kubectl would read.
    #[serde(default, deserialize_with = "not_blank")]
    pub path: Option<String>,
    /// A regular expression that must match the whole name of a context. Named groups become labels.
    /// Default: all contexts.
    #[serde(default, deserialize_with = "not_blank")]
    pub contexts: Option<String>,
    /// Whether these clusters are rebuilt from time to time, so that a new cluster under a known name is accepted.
    /// Default: false.
    #[serde(default, deserialize_with = "or_empty")]
    pub ephemeral: bool,
    /// Labels to add to every discovered cluster.
    #[serde(default, deserialize_with = "or_empty")]
    #[schemars(with = "Option<LabelsSchema>")]
    pub labels: BTreeMap<String, String>,
}

/// Discovery of the clusters that are registered in a hub: a cluster that runs Cluster API or Argo CD.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct HubDiscovery {
    /// The hub's context in the kubeconfig.
    pub context: String,
    /// The kubeconfig file that has the hub's context. Default: the files that kubectl would read.
    pub kubeconfig: Option<PathBuf>,
    /// The hub's namespace to list clusters in. Default: all namespaces for Cluster API, and `argocd` for Argo CD.
    #[serde(default, deserialize_with = "not_blank")]
    pub namespace: Option<String>,
    /// Adds only the clusters whose labels in the hub match this selector. Default: all clusters.
    #[serde(default, deserialize_with = "not_blank")]
    pub selector: Option<SelectorText>,
    /// Whether these clusters are rebuilt from time to time, so that a new cluster under a known name is accepted.
    /// Default: false.
    #[serde(default, deserialize_with = "or_empty")]
    pub ephemeral: bool,
    /// Labels to add to every discovered cluster. They override the cluster's labels in the hub.
    #[serde(default, deserialize_with = "or_empty")]
    #[schemars(with = "Option<LabelsSchema>")]
    pub labels: BTreeMap<String, String>,
}
