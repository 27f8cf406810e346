//! The last results of discovery. The store keeps them as JSON, so the field names here must not change.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::hub::HubCluster;

/// The last successful result of each discovery entry, so that a source which is down loses no clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DiscoveryCache {
    /// The clusters of each hub, by [`super::hub::HubQuery::key`].
    pub hubs: BTreeMap<String, Vec<HubCluster>>,
    /// The contexts of each search, by [`super::kubeconfig_files::KubeconfigSearch::key`].
    pub kubeconfigs: BTreeMap<String, Vec<KubeconfigContexts>>,
}

/// The names of the contexts in one kubeconfig, which may be merged from several files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KubeconfigContexts {
    pub files: Vec<PathBuf>,
    pub names: Vec<String>,
}
