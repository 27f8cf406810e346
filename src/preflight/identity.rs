//! The start of a probe: connect to the cluster, and make sure that it is still the cluster that fleetup knows by this
//! name.

use std::time::Duration;

use crate::{
    config::fleet::Cluster,
    domain::types::{
        cluster_identity::{ClusterIdentity, IdentityHistory, ManagementCluster},
        wait::Wait,
    },
    k8s::{client::Client, connect::kubeconfig::Endpoint, connection::Connection},
};

/// A start needs an identity that was read within this time, since another cluster may take over an address and its CA.
pub const MAX_IDENTITY_AGE: Duration = Duration::from_secs(10);

/// The result of connecting to a cluster.
pub struct ConnectResult {
    /// The cluster's client. An error if the cluster cannot be reached, or has been replaced by another.
    pub client: Result<Client, Wait>,
    pub server_version: Result<String, Wait>,
    /// The identity that was read, even if it is not the known identity.
    pub identity: Option<ClusterIdentity>,
}

/// Connects, and verifies the cluster's identity. With a `known_version` the server is not asked for its version. An
/// identity that was read within `max_age` is not read again.
pub async fn connect(
    connection: &mut Connection,
    cluster: &Cluster,
    identities: &IdentityHistory,
    known_version: Option<String>,
    max_age: Duration,
) -> ConnectResult {
    connection.reload_kubeconfig_if_changed(identities.replacement.is_some()).await;
    let mut identity = None;
    let connected = async {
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
    match connected.await {
        Ok((client, version)) => ConnectResult { client: Ok(client), server_version: Ok(version), identity },
        Err(wait) => ConnectResult { client: Err(Wait::clone(&wait)), server_version: Err(wait), identity },
    }
}

/// Reads the identity of the management cluster `name`. An error if the cluster has been replaced since it was `known`.
pub async fn verify_management_cluster(
    client: &Client,
    name: &str,
    endpoint: &Endpoint,
    known: Option<&ManagementCluster>,
) -> Result<ManagementCluster, Wait> {
    let peer = client.peer(endpoint).await.map_err(|error| error.in_management_cluster(name).wait())?;
    let identity = peer.identity(Duration::MAX).await.map_err(|error| error.in_management_cluster(name).wait())?;
    if let Some(known) = known.filter(|known| known.name == name) {
        known
            .identity
            .ensure_same(&identity, &format!("management cluster {name}"))
            .inspect_err(|_| client.forget_peer(endpoint))?;
    }
    Ok(ManagementCluster { name: name.to_owned(), identity })
}
