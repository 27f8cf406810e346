//! The versions that a KubeBlocks Cluster's spec sets, and the stored plan for changing them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::api::OpsRequest;

/// The versions in a Cluster's spec.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum VersionConfig {
    /// The name of a ClusterVersion.
    ClusterVersion(String),
    /// The `serviceVersion` of each component, by component name.
    ServiceVersions(BTreeMap<String, String>),
}

/// The stored plan of an attempt on a KubeBlocks Cluster, with what a rollback needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KubeBlocksPlan {
    pub previous: VersionConfig,
    pub wanted: VersionConfig,
    /// The names of the components whose version changes.
    pub changed: Vec<String>,
    /// The name of someone else's OpsRequest, which was in progress and which the attempt follows.
    pub adopted: Option<String>,
}

impl VersionConfig {
    /// Whether the request asks for at least one of these versions, and for no version that contradicts them.
    pub fn is_requested_by(&self, request: &OpsRequest) -> bool {
        let blank = self.blank();
        self.after(request) == *self && blank.after(request) != blank
    }

    fn blank(&self) -> Self {
        match self {
            Self::ClusterVersion(_) => Self::ClusterVersion(String::new()),
            Self::ServiceVersions(versions) => {
                Self::ServiceVersions(versions.keys().map(|name| (name.clone(), String::new())).collect())
            }
        }
    }

    /// This configuration with the versions that the request asks for.
    pub fn after(&self, request: &OpsRequest) -> Self {
        let upgrade = &request.spec.upgrade;
        self.overridden(&upgrade.cluster_version_ref, |name| {
            let component = upgrade.components.iter().find(|component| component.component_name == name)?;
            Some(&component.service_version)
        })
    }

    /// This configuration with the versions that the Cluster had before the request.
    pub fn before(&self, request: &OpsRequest) -> Self {
        let last = &request.status.last_configuration;
        self.overridden(&last.cluster_version_ref, |name| {
            last.components.get(name).map(|component| &component.service_version)
        })
    }

    /// Replaces each version for which a version that is not empty is given.
    fn overridden<'a>(&'a self, cluster_version: &str, service_version: impl Fn(&str) -> Option<&'a String>) -> Self {
        match self {
            Self::ClusterVersion(_) if cluster_version.is_empty() => self.clone(),
            Self::ClusterVersion(_) => Self::ClusterVersion(cluster_version.into()),
            Self::ServiceVersions(versions) => {
                let mut result = BTreeMap::new();
                for (name, current) in versions {
                    let version = service_version(name).filter(|version| !version.is_empty()).unwrap_or(current);
                    result.insert(name.clone(), version.clone());
                }
                Self::ServiceVersions(result)
            }
        }
    }
}
