//! The inputs to loading a fleet, other than its files.

use std::{collections::HashMap, sync::Arc};

use futures::future::join_all;

use super::fleet::{Cluster, Fleet};
use crate::{
    discovery::{
        cache::DiscoveryCache,
        hub::{HubQuery, HubResult},
    },
    domain::{follow::Choices, spec::edit::FleetSpecSummary},
    metrics::daemon::DaemonMetrics,
    store::{Location, Store, StoreError},
};

/// The results of discovery and of `follow`, and the fleet in force. They are gathered first, so that loading needs no network.
#[derive(Clone, Default)]
pub struct LoadContext {
    pub discovery_cache: Arc<DiscoveryCache>,
    /// The summary of the fleet that is in force, if there is one.
    pub in_force: Option<Arc<FleetSpecSummary>>,
    /// The clusters of the fleet that this process has in force.
    pub known_clusters: Vec<Arc<Cluster>>,
    /// The latest result that this process has received from each hub, by [`HubQuery::key`].
    pub hub_results: HashMap<String, HubResult>,
    pub choices: Choices,
}

impl LoadContext {
    /// Returns an empty context if the store cannot be read. The code that next uses the store reports the error.
    pub async fn from_store(location: &Location) -> Self {
        Self::try_from_store(location).await.unwrap_or_default()
    }

    async fn try_from_store(location: &Location) -> Result<Self, StoreError> {
        let mut store = Store::open_to_read(location).await?;
        let discovery_cache = Arc::new(store.discovery_cache().await?);
        let in_force = store.baselines().await?.in_force;
        let choices = store.choices().await?;
        _ = store.close().await;
        Ok(Self { discovery_cache, in_force, choices, ..Self::default() })
    }

    /// The context for reloading `fleet`, which is in force.
    pub fn from_fleet(fleet: &Fleet) -> Self {
        Self {
            discovery_cache: fleet.discovery_cache.clone(),
            in_force: Some(fleet.summary.clone()),
            known_clusters: fleet.clusters.clone(),
            hub_results: HashMap::new(),
            choices: fleet.spec.choices(),
        }
    }

    /// Queries all hubs concurrently, and keeps their results.
    pub async fn query_hubs(&mut self, queries: &[HubQuery], metrics: &DaemonMetrics) {
        let results = join_all(queries.iter().map(|query| query.list_clusters(metrics))).await;
        self.hub_results.extend(queries.iter().map(HubQuery::key).zip(results));
    }
}
