//! Reads what runs in each cluster. It needs no rollout, and only lists.

mod built_in_dates;
mod end_of_life;
mod helm;
mod list;
mod nodes;
mod operators;
mod workloads;

use std::{collections::HashMap, sync::Arc};

use futures::{Stream, StreamExt, stream};
use jiff::Timestamp;

pub use self::end_of_life::EndOfLifeDates;
use crate::{
    api::inventory::{ClusterInventory, InventoryComponent, InventoryRecord, UnreadKind},
    config::fleet::Cluster,
    domain::types::{names::ClusterName, wait::one_line},
    k8s::{
        client::Client,
        connection::Connection,
        error::{ApiError, ErrorKind},
        rbac::Permission,
    },
    metrics::daemon::DaemonMetrics,
};

/// The most clusters that are read at once.
const MAX_CONCURRENT_CLUSTERS: usize = 96;

/// The permissions that the inventory needs. Helm keeps its releases in Secrets.
pub fn permissions(reads_secrets: bool) -> Vec<Permission> {
    let mut resources = vec![("", "nodes")];
    resources.extend(workloads::KINDS.iter().map(|kind| (kind.group, kind.plural)));
    resources.extend(operators::KINDS.iter().map(|kind| (kind.group, kind.plural)));
    if reads_secrets {
        resources.push(("", "secrets"));
    }
    resources.into_iter().flat_map(|(group, plural)| Permission::for_verbs(&["list"], group, plural, "")).collect()
}

/// What was last seen in each cluster.
#[derive(Default)]
pub struct EarlierInventory(HashMap<ClusterName, InventoryRecord>);

impl EarlierInventory {
    /// Of two records of a cluster, the one that was seen later stays.
    pub fn add(&mut self, records: impl IntoIterator<Item = InventoryRecord>) {
        for record in records {
            let ClusterInventory { name, last_seen, .. } = &record.inventory;
            if self.0.get(name).is_none_or(|known| known.inventory.last_seen <= *last_seen) {
                self.0.insert(name.clone(), record);
            }
        }
    }

    /// Removes and returns the cluster's inventory, with the labels that the cluster has now.
    pub fn take(&mut self, cluster: &Cluster) -> ClusterInventory {
        let record = self.0.remove(&cluster.name).filter(|record| record.address == cluster.endpoint.address());
        let inventory =
            record.map_or_else(|| ClusterInventory::never_seen(cluster.name.clone()), |record| record.inventory);
        ClusterInventory { labels: cluster.labels.as_ref().clone(), ..inventory }
    }

    /// The records that have not been taken.
    pub fn into_rest(self) -> impl Iterator<Item = InventoryRecord> {
        self.0.into_values()
    }
}

/// Reads the clusters, and yields them as they finish. A cluster that does not answer keeps its earlier inventory.
pub fn read_clusters<'a>(
    clusters: &'a [Arc<Cluster>],
    earlier: &'a mut EarlierInventory,
    dates: &'a EndOfLifeDates,
    metrics: &'a DaemonMetrics,
) -> impl Stream<Item = InventoryRecord> + 'a {
    let reads = stream::iter(clusters).map(async move |cluster| (cluster, read_cluster(cluster, metrics).await));
    reads.buffer_unordered(MAX_CONCURRENT_CLUSTERS).map(move |(cluster, result)| {
        let last = earlier.take(cluster);
        let mut inventory = match result {
            Ok(inventory) => inventory,
            Err(error) => ClusterInventory { reachable: false, message: one_line(&error.to_string()), ..last },
        };
        dates.apply(&mut inventory);
        InventoryRecord { address: cluster.endpoint.address(), inventory }
    })
}

/// The inventory of a cluster while it is being read.
struct ClusterRead {
    client: Client,
    inventory: ClusterInventory,
}

impl ClusterRead {
    /// Returns what was read of one kind, or notes that the kind is missing.
    fn keep<T>(&mut self, kind: &str, result: Result<T, ApiError>) -> Option<T> {
        let error = match result {
            Ok(found) => return Some(found),
            Err(error) => error,
        };
        let forbidden = error.kind == ErrorKind::Forbidden;
        self.inventory.unread.push(UnreadKind {
            kind: kind.to_owned(),
            forbidden,
            message: one_line(&error.to_string()),
        });
        None
    }

    /// Fails if the cluster has stopped answering, so that a read which is cut off does not replace a whole one.
    async fn add_components(
        &mut self,
        kind: &str,
        result: Result<Vec<InventoryComponent>, ApiError>,
    ) -> Result<(), ApiError> {
        if result.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable) {
            self.client.server_version().await?;
        }
        let components = self.keep(kind, result).unwrap_or_default();
        self.inventory.components.extend(components);
        Ok(())
    }
}

async fn read_cluster(cluster: &Cluster, metrics: &DaemonMetrics) -> Result<ClusterInventory, ApiError> {
    let client = Connection::new(cluster.endpoint.clone(), metrics.clone()).client().await?;
    let kubernetes = client.server_version().await?;
    // Anyone may read the version, so only this request shows that the credentials are accepted.
    let groups = client.call("get", "the API groups", client.kube().list_api_groups()).await?.groups;
    let inventory = ClusterInventory {
        labels: cluster.labels.as_ref().clone(),
        reachable: true,
        message: String::new(),
        last_seen: Some(Timestamp::now()),
        ..ClusterInventory::never_seen(cluster.name.clone())
    };
    let mut read = ClusterRead { client: client.clone(), inventory };
    let nodes = read.keep("nodes", nodes::read(&client).await);
    for kind in &workloads::KINDS {
        read.add_components(kind.plural, workloads::read(&client, kind).await).await?;
    }
    read.add_components("Helm releases", helm::read(&client).await).await?;
    for kind in &operators::KINDS {
        if let Some(group) = groups.iter().find(|group| group.name == kind.group) {
            let name = format!("{}.{}", kind.plural, kind.group);
            read.add_components(&name, operators::read(&client, kind, group).await).await?;
        }
    }

    let mut inventory = read.inventory;
    let openshift = inventory.components.iter().find(|component| component.kind == operators::OPENSHIFT.name);
    let may_be_openshift = inventory.unread.iter().any(|unread| unread.kind.ends_with(operators::OPENSHIFT.group));
    inventory.distribution_version = openshift.map(|component| component.version.clone());
    let distribution = if openshift.is_some() || may_be_openshift {
        "openshift"
    } else {
        nodes::distribution(&kubernetes, nodes.as_ref())
    };
    inventory.distribution = distribution.to_owned();
    inventory.kubelets = nodes.map(|nodes| nodes.kubelets).unwrap_or_default();
    inventory.kubernetes = Some(kubernetes);
    inventory.components.sort_by(|a, b| a.key().cmp(&b.key()));
    Ok(inventory)
}
