//! Clusters that a hub knows of, and the Secrets there that lead to them.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use crate::k8s::connect::hub_secret::{HubKind, HubSecret};
use crate::{
    domain::types::names::Labels,
    k8s::{
        connect::{hub_secret::field, kubeconfig::Endpoint},
        connection::Connection,
        read::{Filter, Reader},
    },
    metrics::daemon::DaemonMetrics,
};

/// The best first.
pub const CLUSTER_API_VERSIONS: [&str; 2] = ["cluster.x-k8s.io/v1beta2", "cluster.x-k8s.io/v1beta1"];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HubQuery {
    pub kind: HubKind,
    pub hub: Endpoint,
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HubCluster {
    pub name: String,
    pub labels: Labels,
    pub secret: HubSecret,
}

impl HubQuery {
    /// The name under which what it finds is stored.
    pub fn key(&self) -> String {
        json!([self.kind, self.hub.address(), self.namespace]).to_string()
    }

    pub async fn list_clusters(&self, metrics: &DaemonMetrics) -> Result<Vec<HubCluster>, String> {
        let client = Connection::new(self.hub.clone(), metrics.clone()).client().await;
        let mut reader = Reader::new(client.map_err(|error| error.to_string())?);
        match self.kind {
            HubKind::ClusterApi => self.of_cluster_api(&mut reader).await,
            HubKind::ArgoCd => self.of_argo_cd(&mut reader).await,
        }
        .map_err(|error| error.to_string())
    }

    fn registered(&self, object: &impl ResourceExt, name: String, secret: String) -> HubCluster {
        let (namespace, mut labels) = (object.namespace().unwrap_or_default(), object.labels().clone());
        labels.insert("fleetup.io/namespace".into(), namespace.clone());
        HubCluster {
            name,
            labels,
            secret: HubSecret { kind: self.kind, namespace, name: secret, plugins: Vec::new(), object: object.uid() },
        }
    }

    async fn of_cluster_api(&self, reader: &mut Reader) -> anyhow::Result<Vec<HubCluster>> {
        for version in CLUSTER_API_VERSIONS {
            let Some(kind) = reader.kind(version, "Cluster").await? else { continue };
            let all = reader.list_any(&kind, self.namespace.as_deref().unwrap_or_default(), Filter::All).await?;
            let alive = all.iter().filter(|it| it.metadata.deletion_timestamp.is_none());
            return Ok(alive.map(|it| self.registered(&**it, it.name_any(), it.name_any() + "-kubeconfig")).collect());
        }
        anyhow::bail!("the hub has no kind Cluster in {}", CLUSTER_API_VERSIONS.join(" or "))
    }

    async fn of_argo_cd(&self, reader: &mut Reader) -> anyhow::Result<Vec<HubCluster>> {
        let filter = Filter::Labels("argocd.argoproj.io/secret-type=cluster".into());
        let all = reader.list::<Secret>(self.namespace.as_deref().unwrap_or("argocd"), filter).await?;
        // From outside, that address is no cluster, or the wrong one.
        let outside = all.iter().filter(|it| !field(it, "server").starts_with("https://kubernetes.default.svc"));
        let name = |it: &Secret| Some(field(it, "name")).filter(|name| !name.is_empty()).unwrap_or(it.name_any());
        Ok(outside.map(|it| self.registered(&**it, name(it), it.name_any())).collect())
    }
}
