//! The start of a probe: reach the cluster, and make sure that it is the one that the entry stands for.

use std::time::Duration;

use crate::{
    config::fleet::Cluster,
    domain::types::{
        cluster_identity::{ClusterIdentity, IdentityHistory, ManagementCluster},
        wait::Wait,
    },
    k8s::{client::Client, connect::kubeconfig::Endpoint, connection::Connection},
};

/// Before a start, the identity has been read within this time. Another cluster may take over an address and its CA.
pub const MAX_IDENTITY_AGE: Duration = Duration::from_secs(10);

pub struct ConnectResult {
    /// Why there is none, if the cluster cannot be reached or is another.
    pub client: Result<Client, Wait>,
    pub server_version: Result<String, Wait>,
    pub identity: Option<ClusterIdentity>,
}

/// With a `known_version` the server is not asked for it. An identity that was read within `max_age` is not read again.
pub async fn connect(
    connection: &mut Connection,
    cluster: &Cluster,
    identities: &IdentityHistory,
    known_version: Option<String>,
    max_age: Duration,
) -> ConnectResult {
    connection.reload_kubeconfig_if_changed(identities.replacement.is_some()).await;
    let mut identity = None;
    let reached = async {
        let client = connection.client().await.map_err(|error| error.wait())?;
        let version = match known_version {
            Some(version) => version,
            None => client.server_version().await.map_err(|error| error.wait())?,
        };
        let found = identity.insert(client.identity(max_age).await.map_err(|error| error.wait())?);
        if let Some(known) = &identities.known {
            known.ensure_same(found, &format!("cluster {}", cluster.name))?;
        }
        Ok((client, version))
    };
    match reached.await {
        Ok((client, version)) => ConnectResult { client: Ok(client), server_version: Ok(version), identity },
        Err(wait) => ConnectResult { client: Err(Wait::clone(&wait)), server_version: Err(wait), identity },
    }
}

/// The management cluster `name`, unless that has turned into another since it was `known`.
pub(super) async fn verify_management_cluster(
    client: &Client,
    name: &str,
    endpoint: &Endpoint,
    known: Option<&ManagementCluster>,
) -> Result<ManagementCluster, Wait> {
    let peer = client.peer(endpoint).await.map_err(|error| error.wait())?;
    let identity = peer.identity(Duration::MAX).await.map_err(|error| error.wait())?;
    if let Some(known) = known.filter(|known| known.name == name) {
        known
            .identity
            .ensure_same(&identity, &format!("management cluster {name}"))
            .inspect_err(|_| client.forget_peer())?;
    }
    Ok(ManagementCluster { name: name.to_owned(), identity })
}
