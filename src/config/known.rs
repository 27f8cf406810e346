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
    discovery::hub::{Query, Registered},
    domain::spec::edit::FleetSummary,
    metrics::daemon::DaemonMetrics,
    store::{Location, Store},
};

/// What each discovery entry last found. The store keeps it, so that a source which is down loses no cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listings {
    /// By [`Query::key`].
    pub hubs: BTreeMap<String, Vec<Registered>>,
    /// By the entry's `path`.
    pub kubeconfigs: BTreeMap<String, Vec<Contexts>>,
}

/// The contexts of kubeconfig files that are read as one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contexts {
    pub files: Vec<PathBuf>,
    pub names: Vec<String>,
}

/// What a hub said when it was last asked.
pub type HubAnswer = Result<Vec<Registered>, String>;

#[derive(Clone, Default)]
pub struct Known {
    pub listings: Arc<Listings>,
    pub in_force: Option<Arc<FleetSummary>>,
    /// By [`Query::key`]. It has only what this process has heard.
    pub answers: HashMap<String, HubAnswer>,
}

impl Known {
    /// A store that cannot be read knows nothing. Whoever goes on to use it reports why.
    pub async fn stored(location: &Location) -> Self {
        let read = async {
            let mut store = Store::open_to_read(location).await.ok()?;
            let (listings, baselines) = (store.listings().await.ok()?, store.baselines().await.ok()?);
            store.close().await.ok();
            Some(Self { listings: Arc::new(listings), in_force: baselines.in_force, answers: HashMap::new() })
        };
        read.await.unwrap_or_default()
    }

    pub fn of(fleet: &Fleet) -> Self {
        Self { listings: fleet.listings.clone(), in_force: Some(fleet.summary.clone()), answers: HashMap::new() }
    }

    pub async fn ask_hubs(&mut self, queries: &[Query], metrics: &DaemonMetrics) {
        let answers = join_all(queries.iter().map(|query| query.ask(metrics))).await;
        self.answers.extend(queries.iter().map(Query::key).zip(answers));
    }
}
