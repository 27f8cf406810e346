//! What loading needs beside the files: what discovery last found, and which fleet is in force.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
};

use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::fleet::Fleet;
use crate::{
    discovery::hub::{HubCluster, HubQuery},
    domain::spec::edit::FleetSpecSummary,
    metrics::daemon::DaemonMetrics,
    store::{Location, Store},
};

/// What each discovery entry last found. The store keeps it, so that a source which is down loses no cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DiscoveryCache {
    /// By [`HubQuery::key`].
    pub hubs: BTreeMap<String, Vec<HubCluster>>,
    /// By the entry's `path`.
    pub kubeconfigs: BTreeMap<String, Vec<KubeconfigContexts>>,
}

/// The contexts of kubeconfig files that are read as one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KubeconfigContexts {
    pub files: Vec<PathBuf>,
    pub names: Vec<String>,
}

/// What a hub said when it was last asked.
pub type HubResult = Result<Vec<HubCluster>, String>;

#[derive(Clone, Default)]
pub struct LoadContext {
    pub discovery_cache: Arc<DiscoveryCache>,
    pub in_force: Option<Arc<FleetSpecSummary>>,
    /// By [`HubQuery::key`]. It has only what this process has heard.
    pub hub_results: HashMap<String, HubResult>,
}

impl LoadContext {
    /// A store that cannot be read knows nothing. Whoever goes on to use it reports why.
    pub async fn from_store(location: &Location) -> Self {
        let read = async {
            let mut store = Store::open_to_read(location).await.ok()?;
            let (listings, baselines) = (store.discovery_cache().await.ok()?, store.baselines().await.ok()?);
            store.close().await.ok();
            Some(Self {
                discovery_cache: Arc::new(listings),
                in_force: baselines.in_force,
                hub_results: HashMap::new(),
            })
        };
        read.await.unwrap_or_default()
    }

    pub fn from_fleet(fleet: &Fleet) -> Self {
        Self {
            discovery_cache: fleet.discovery_cache.clone(),
            in_force: Some(fleet.summary.clone()),
            hub_results: HashMap::new(),
        }
    }

    pub async fn query_hubs(&mut self, queries: &[HubQuery], metrics: &DaemonMetrics) {
        let answers = join_all(queries.iter().map(|query| query.list_clusters(metrics))).await;
        self.hub_results.extend(queries.iter().map(HubQuery::key).zip(answers));
    }
}
