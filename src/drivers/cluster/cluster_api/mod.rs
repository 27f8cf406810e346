//! Driver `clusterApi`. It writes to the management cluster, and believes the member's own nodes.

mod object;
mod observation;

use std::time::Duration;

use async_trait::async_trait;
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::{object::ClusterApiObject, observation::ClusterApiObservation};
use crate::{
    discovery::hub::CLUSTER_API_VERSIONS,
    domain::{
        spec::rollout::Capabilities,
        types::{names::short_list, version::Version},
    },
    drivers::{
        Driver, ManagementAccess, Observation, ObserveContext, TargetObject,
        common::{
            nodes::{self, Nodes},
            target_ref::not_served,
        },
        or_invalid,
    },
    k8s::{
        connect::kubeconfig::Endpoint,
        error::ApiError,
        rbac::Permission,
        read::{Filter, Reader},
    },
    schema::text::{FieldError, Text},
};

const GROUP: &str = "cluster.x-k8s.io";
const CONTROL_PLANE_GROUP: &str = "controlplane.cluster.x-k8s.io";
const KUBEADM: &str = "KubeadmControlPlane";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ClusterApiDriver {
    /// The management cluster, by its name in the fleet.
    management: Text,
    /// Of the Cluster object there.
    namespace: Text,
    name: Text,
}

impl ClusterApiDriver {
    async fn parts(
        &self,
        hub: &mut Reader,
        version: &str,
        kind: &str,
        filter: Filter,
    ) -> Result<Option<Vec<ClusterApiObject>>, ApiError> {
        let Some(resource) = hub.kind(version, kind).await? else { return Ok(None) };
        let all = hub.list_any(&resource, &self.namespace, filter).await?;
        Ok(Some(all.into_iter().map(|object| ClusterApiObject { resource: resource.clone(), object }).collect()))
    }

    async fn read(
        &self,
        reader: &mut Reader,
        management: &Endpoint,
    ) -> Result<Result<ClusterApiObservation, String>, ApiError> {
        let nodes = Nodes::read(reader).await?;
        let hub = reader.peer(management).await?;
        let version = if hub.kind(CLUSTER_API_VERSIONS[0], "Cluster").await?.is_some() {
            CLUSTER_API_VERSIONS[0]
        } else {
            CLUSTER_API_VERSIONS[1]
        };
        let Some(mut found) = self.parts(hub, version, "Cluster", Filter::Name(self.name.to_string())).await? else {
            return Ok(Err(format!("{}: {}", self.management, not_served("Cluster", GROUP))));
        };
        let Some(cluster) = found.pop() else {
            let all = self.parts(hub, version, "Cluster", Filter::All).await?.unwrap_or_default();
            let known = short_list(all.iter().map(|it| it.object.name_any()));
            return Ok(Err(format!(
                "{} has no Cluster {}/{}; there are: {known}",
                self.management, self.namespace, self.name
            )));
        };
        let reference = &cluster.spec()["controlPlaneRef"];
        let control_plane = match reference["name"].as_str().filter(|_| reference["kind"] == KUBEADM) {
            Some(name) => {
                let version = version.replace(GROUP, CONTROL_PLANE_GROUP);
                let found = self.parts(hub, &version, KUBEADM, Filter::Name(name.into())).await?;
                let Some(found) = found.unwrap_or_default().pop() else {
                    return Ok(Err(format!("{} has no {KUBEADM} {}/{name}", self.management, self.namespace)));
                };
                Some(found)
            }
            None if cluster.version().is_some() => None,
            None => {
                let kind = &reference["kind"];
                return Ok(Err(format!(
                    "its control plane is a {kind}, and with no topology only a {KUBEADM} can be driven"
                )));
            }
        };
        let mut children = async |kind| {
            let filter = Filter::Labels(format!("{GROUP}/cluster-name={}", self.name));
            self.parts(hub, version, kind, filter).await.map(Option::unwrap_or_default)
        };
        let mut workers = children("MachineDeployment").await?;
        workers.extend(children("MachinePool").await?);
        let machines = children("Machine").await?;
        Ok(Ok(ClusterApiObservation {
            management: management.clone(),
            cluster,
            control_plane,
            workers,
            machines,
            nodes,
        }))
    }
}

#[async_trait(?Send)]
impl Driver for ClusterApiDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        self.namespace.validate_name("namespace")?;
        self.name.validate_name("name")?;
        to.has_patch_number().then_some(()).ok_or_else(|| {
            FieldError::in_version(format!("Cluster API needs a whole version, such as 1.33.4, and not {to}"))
        })
    }

    fn target(&self) -> TargetObject {
        nodes::target()
    }

    fn identity(&self) -> Value {
        let Self { management, namespace, name } = self;
        json!({"management": management, "namespace": namespace, "name": name})
    }

    fn permissions(&self) -> Vec<Permission> {
        nodes::permissions()
    }

    fn management(&self) -> Option<ManagementAccess<'_>> {
        let driven = [
            (GROUP, "clusters"),
            (GROUP, "machinedeployments"),
            (GROUP, "machinepools"),
            (CONTROL_PLANE_GROUP, "kubeadmcontrolplanes"),
        ];
        let driven = driven
            .map(|(group, plural)| Permission::for_verbs(&["list", "watch", "patch"], group, plural, &self.namespace));
        let read = Permission::for_verbs(&["list", "watch"], GROUP, "machines", &self.namespace);
        Some(ManagementAccess { cluster: &self.management, permissions: [driven.concat(), read].concat() })
    }

    /// One machine has to come up, and another be drained.
    fn default_deadline(&self) -> Duration {
        Duration::from_mins(45)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: false, pausable: false, whole_cluster: true }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        Ok(or_invalid(match context.management {
            Some(management) => self.read(reader, management).await?,
            None => Err(format!("the fleet has no cluster {}", self.management)),
        }))
    }
}
