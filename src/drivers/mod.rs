//! The drivers, and their registry. A driver observes one kind of target, and says what should happen next.
//!
//! The Upgrader handles deadlines, storing, retries, the Lease, `stableFor`, Events and metrics for all drivers. To add
//! a driver, implement [`Driver`] in a folder of its own, and add a line to `drivers!` below.

pub mod cluster;
pub mod common;
mod contract;
mod effect;
pub mod git;
pub mod operator;
mod target;
#[cfg(test)]
mod tests;
pub mod workload;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::contract::{InvalidTarget, or_invalid};
pub use self::{
    contract::{
        Action, AttemptContext, CleanupAction, Driver, ManagementAccess, Observation, ObserveContext, ReviewEffect,
        SharedValue,
    },
    effect::Effect,
    target::TargetObject,
};
use crate::{domain::types::version::Version, schema::text::FieldError};

/// Declares [`DriverSpec`], with one variant for each driver. A variant's name is the driver's key in the fleet file.
macro_rules! drivers {
    ($($(#[$doc:meta])* $variant:ident($driver:ty)),* $(,)?) => {
        /// What to upgrade, and how.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
        #[serde(rename_all = "camelCase")]
        #[strum(serialize_all = "camelCase")]
        pub enum DriverSpec {
            $($(#[$doc])* $variant($driver)),*
        }

        impl DriverSpec {
            pub fn driver(&self) -> &dyn Driver {
                match self {
                    $(Self::$variant(driver) => driver.as_driver()),*
                }
            }

            pub fn driver_mut(&mut self) -> &mut dyn Driver {
                match self {
                    $(Self::$variant(driver) => driver.as_driver_mut()),*
                }
            }
        }
    };
}

drivers! {
    /// Replaces a StatefulSet's pods one at a time, by eviction.
    StatefulSet(workload::stateful_set::StatefulSetDriver),
    /// Sets a Deployment's image, and follows its controller.
    Deployment(workload::rolling::DeploymentDriver),
    /// Sets a DaemonSet's image, and follows its controller.
    DaemonSet(workload::rolling::DaemonSetDriver),
    /// Upgrades a Helm release to a chart version, by running `helm`.
    Helm(Box<workload::helm::HelmDriver>),
    /// Sets the images of all workloads of one app, one workload after another.
    Images(workload::images::ImagesDriver),
    /// Upgrades a KubeBlocks database, with an OpsRequest.
    Kubeblocks(operator::kubeblocks::KubeBlocksDriver),
    /// Upgrades a Replicated Embedded Cluster, with a new Installation.
    EmbeddedCluster(operator::embedded_cluster::EmbeddedClusterDriver),
    /// Upgrades a BookkeeperCluster, through its operator.
    Bookkeeper(operator::bookkeeper::BookkeeperDriver),
    /// Sets a field of any object, and judges it by CEL expressions.
    Resource(Box<operator::resource::ResourceDriver>),
    /// Changes a value in a Git repository, and follows Flux or Argo CD as it applies the change.
    Git(Box<git::GitDriver>),
    /// Upgrades an OpenShift cluster, through its ClusterVersion.
    Openshift(cluster::openshift::OpenShiftDriver),
    /// Upgrades Kubernetes through Cluster API.
    ClusterApi(cluster::cluster_api::ClusterApiDriver),
    /// Upgrades k3s or RKE2, with Plans for system-upgrade-controller.
    SystemUpgrade(cluster::system_upgrade::SystemUpgradeDriver),
    /// Upgrades Kubernetes, or anything else, with any program, and verifies the result.
    Command(cluster::command::CommandDriver),
}

impl DriverSpec {
    /// See [`Driver::validate`].
    pub fn validate(&self, to: &Version) -> Result<(), FieldError> {
        if to.digest().is_some() && !self.driver().accepts_digest() {
            let kind: &str = self.into();
            return Err(FieldError::in_version(format!(
                "the driver `{kind}` takes no digest; write the version alone"
            )));
        }
        self.driver().validate(to)
    }

    /// The name of the management cluster that has the target's object. `None` if the upgrade's own cluster has it.
    pub fn cluster_of_target(&self) -> Option<&str> {
        self.driver().management().filter(|management| management.has_target).map(|management| management.cluster)
    }

    /// The driver's name and its [`Driver::identity`]. Unset keys are left out, so that a new key changes no identity.
    pub fn identity(&self) -> Value {
        let mut keys = self.driver().identity();
        if let Value::Object(keys) = &mut keys {
            keys.retain(|_, value| !matches!(value, Value::Null | Value::Bool(false)) && *value != json!([]));
        }
        json!([<&str>::from(self), keys])
    }
}

/// Lets `drivers!` treat a boxed driver like any other. A driver with large settings is boxed to keep the enum small.
trait AsDriver: Driver + Sized {
    fn as_driver(&self) -> &dyn Driver {
        self
    }

    fn as_driver_mut(&mut self) -> &mut dyn Driver {
        self
    }
}

impl<D: Driver> AsDriver for D {}
