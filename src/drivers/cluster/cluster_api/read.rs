//! Reads a Cluster and its children from the management cluster, and the nodes from the workload cluster.

use kube::ResourceExt;

use super::{
    CONTROL_PLANE_GROUP, ClusterApiDriver, GROUP, KUBEADM_CONTROL_PLANE, object::ClusterApiObject,
    observation::ClusterApiObservation,
};
use crate::{
    discovery::hub::CLUSTER_API_VERSIONS,
    domain::types::names::short_list,
    drivers::{
        ObserveContext,
        common::{
            error::{ObserveError, TargetError},
            nodes::Nodes,
        },
    },
    k8s::{
        error::ApiError,
        read::{Filter, Reader},
    },
    schema::text::Text,
};

/// Why the driver cannot upgrade the Cluster that its settings name. `management` is the management cluster's name.
#[derive(Debug, thiserror::Error)]
enum ClusterApiError {
    #[error("the fleet has no cluster {management}; set `management` to a cluster of the fleet")]
    UnknownManagementCluster { management: Text },
    #[error("{management}: {source}")]
    NotInstalled { management: Text, source: TargetError },
    #[error("{management} has no Cluster {namespace}/{name}; there are: {existing}")]
    ClusterNotFound { management: Text, namespace: Text, name: Text, existing: String },
    #[error("{management} has no {KUBEADM_CONTROL_PLANE} {namespace}/{name}")]
    ControlPlaneNotFound { management: Text, namespace: Text, name: String },
    #[error("the control plane is a {kind}; without a topology, fleetup can upgrade only a {KUBEADM_CONTROL_PLANE}")]
    UnsupportedControlPlane { kind: String },
}

impl From<ClusterApiError> for ObserveError {
    fn from(error: ClusterApiError) -> Self {
        Self::invalid(error)
    }
}

impl ClusterApiDriver {
    pub(super) async fn read(&self, context: &mut ObserveContext<'_>) -> Result<ClusterApiObservation, ObserveError> {
        let Some(endpoint) = context.management else {
            return Err(ClusterApiError::UnknownManagementCluster { management: self.management.clone() }.into());
        };
        let reader = &mut *context.clients.kubernetes;
        let nodes = Nodes::read(reader).await?;
        let management = reader.peer(endpoint).await?;
        let [preferred, fallback] = CLUSTER_API_VERSIONS;
        let api_version = if management.kind(preferred, "Cluster").await?.is_some() { preferred } else { fallback };
        let cluster = self.read_cluster(management, api_version).await?;
        let control_plane = self.read_control_plane(management, api_version, &cluster).await?;
        let mut list_children = async |kind| {
            let filter = Filter::Labels(format!("{GROUP}/cluster-name={}", self.name));
            self.list(management, api_version, kind, filter).await.map(Option::unwrap_or_default)
        };
        let mut workers = list_children("MachineDeployment").await?;
        workers.extend(list_children("MachinePool").await?);
        let machines = list_children("Machine").await?;
        Ok(ClusterApiObservation { management: endpoint.clone(), cluster, control_plane, workers, machines, nodes })
    }

    /// Lists objects in the Cluster's namespace. `None` if the management cluster does not serve the kind.
    async fn list(
        &self,
        management: &mut Reader,
        api_version: &str,
        kind: &str,
        filter: Filter,
    ) -> Result<Option<Vec<ClusterApiObject>>, ApiError> {
        let Some(resource) = management.kind(api_version, kind).await? else { return Ok(None) };
        let objects = management.list_any(&resource, &self.namespace, filter).await?;
        Ok(Some(objects.into_iter().map(|object| ClusterApiObject { resource: resource.clone(), object }).collect()))
    }

    async fn read_cluster(&self, management: &mut Reader, api_version: &str) -> Result<ClusterApiObject, ObserveError> {
        let Some(mut found) =
            self.list(management, api_version, "Cluster", Filter::Name(self.name.to_string())).await?
        else {
            let source = TargetError::kind_not_served("Cluster", GROUP);
            return Err(ClusterApiError::NotInstalled { management: self.management.clone(), source }.into());
        };
        if let Some(cluster) = found.pop() {
            return Ok(cluster);
        }
        let others = self.list(management, api_version, "Cluster", Filter::All).await?.unwrap_or_default();
        let error = ClusterApiError::ClusterNotFound {
            management: self.management.clone(),
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            existing: short_list(others.iter().map(|other| other.object.name_any())),
        };
        Err(error.into())
    }

    /// The Cluster's KubeadmControlPlane. `None` for another kind of control plane, which needs a topology.
    async fn read_control_plane(
        &self,
        management: &mut Reader,
        api_version: &str,
        cluster: &ClusterApiObject,
    ) -> Result<Option<ClusterApiObject>, ObserveError> {
        let reference = &cluster.spec()["controlPlaneRef"];
        let name = match reference["name"].as_str() {
            Some(name) if reference["kind"] == KUBEADM_CONTROL_PLANE => name.to_owned(),
            _ if cluster.version().is_some() => return Ok(None),
            _ => return Err(ClusterApiError::UnsupportedControlPlane { kind: reference["kind"].to_string() }.into()),
        };
        let api_version = api_version.replace(GROUP, CONTROL_PLANE_GROUP);
        let found = self.list(management, &api_version, KUBEADM_CONTROL_PLANE, Filter::Name(name.clone())).await?;
        let control_plane = found.unwrap_or_default().pop().ok_or_else(|| ClusterApiError::ControlPlaneNotFound {
            management: self.management.clone(),
            namespace: self.namespace.clone(),
            name,
        })?;
        Ok(Some(control_plane))
    }
}
