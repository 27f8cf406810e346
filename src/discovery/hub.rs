//! Lists the clusters of a hub: a Cluster API management cluster, or a cluster that runs Argo CD.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    domain::types::names::Labels,
    k8s::{
        connect::{
            hub_secret::{HubKind, HubSecret, field},
            kubeconfig::Endpoint,
        },
        connection::Connection,
        error::ApiError,
        read::{Filter, Reader},
    },
    metrics::daemon::DaemonMetrics,
};

/// The supported versions of Cluster API, in order of preference.
pub const CLUSTER_API_VERSIONS: [&str; 2] = ["cluster.x-k8s.io/v1beta2", "cluster.x-k8s.io/v1beta1"];

/// The address under which Argo CD registers its own cluster. From outside, it leads to no cluster or the wrong one.
const IN_CLUSTER_SERVER: &str = "https://kubernetes.default.svc";

/// A request for the clusters of one hub.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HubQuery {
    pub kind: HubKind,
    pub hub: Endpoint,
    /// `None` means all namespaces for Cluster API, and `argocd` for Argo CD.
    pub namespace: Option<String>,
}

/// A cluster that is registered in a hub.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HubCluster {
    pub name: String,
    pub labels: Labels,
    /// The Secret in the hub that has the cluster's credentials.
    pub secret: HubSecret,
}

/// The result of a [`HubQuery`].
pub type HubResult = Result<Vec<HubCluster>, HubError>;

/// Why a hub's clusters could not be listed. Each cause is worth a retry.
#[derive(Clone, Debug, thiserror::Error)]
pub enum HubError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("the hub has no kind Cluster in {}", CLUSTER_API_VERSIONS.join(" or "))]
    ClusterApiMissing,
}

/// Errors are compared by their messages, because the fleet is reloaded whenever the message for a hub changes.
impl PartialEq for HubError {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

impl HubQuery {
    /// The key under which this query's result is cached in the store.
    pub fn key(&self) -> String {
        json!([self.kind, self.hub.address(), self.namespace]).to_string()
    }

    pub async fn list_clusters(&self, metrics: &DaemonMetrics) -> HubResult {
        let client = Connection::new(self.hub.clone(), metrics.clone()).client().await?;
        let mut reader = Reader::new(client);
        match self.kind {
            HubKind::ClusterApi => self.list_cluster_api_clusters(&mut reader).await,
            HubKind::ArgoCd => self.list_argo_cd_clusters(&mut reader).await,
        }
    }

    /// `object` is the Cluster or the Secret that registers the cluster in the hub.
    fn hub_cluster(&self, object: &impl ResourceExt, name: String, secret_name: String) -> HubCluster {
        let namespace = object.namespace().unwrap_or_default();
        let mut labels = object.labels().clone();
        labels.insert("fleetup.io/namespace".into(), namespace.clone());
        let secret =
            HubSecret { kind: self.kind, namespace, name: secret_name, plugins: Vec::new(), object: object.uid() };
        HubCluster { name, labels, secret }
    }

    async fn list_cluster_api_clusters(&self, reader: &mut Reader) -> HubResult {
        for version in CLUSTER_API_VERSIONS {
            let Some(kind) = reader.kind(version, "Cluster").await? else { continue };
            let mut clusters = Vec::new();
            for object in reader.list_any(&kind, self.namespace.as_deref().unwrap_or_default(), Filter::All).await? {
                if object.metadata.deletion_timestamp.is_none() {
                    clusters.push(self.hub_cluster(&*object, object.name_any(), object.name_any() + "-kubeconfig"));
                }
            }
            return Ok(clusters);
        }
        Err(HubError::ClusterApiMissing)
    }

    async fn list_argo_cd_clusters(&self, reader: &mut Reader) -> HubResult {
        let filter = Filter::Labels("argocd.argoproj.io/secret-type=cluster".into());
        let mut clusters = Vec::new();
        for secret in reader.list::<Secret>(self.namespace.as_deref().unwrap_or("argocd"), filter).await? {
            if field(&secret, "server").starts_with(IN_CLUSTER_SERVER) {
                continue;
            }
            let name = field(&secret, "name");
            let name = if name.is_empty() { secret.name_any() } else { name };
            clusters.push(self.hub_cluster(&*secret, name, secret.name_any()));
        }
        Ok(clusters)
    }
}
