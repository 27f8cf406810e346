//! MachineConfigPools: whether their nodes have a release, and pausing them.

use std::{collections::HashMap, sync::Arc};

use kube::{ResourceExt, core::PartialObjectMeta};
use serde_json::json;

use super::api::{MachineConfig, MachineConfigPool};
use crate::{
    domain::types::version::Version,
    k8s::{
        error::ApiError,
        read::{Filter, Reader, if_served},
        write::Write,
    },
};

/// On a pool that fleetup has paused: the release that the pool's nodes were left on.
const PAUSED_ANNOTATION: &str = "fleetup.io/paused";
const RELEASE_ANNOTATION: &str = "machineconfiguration.openshift.io/release-image-version";
const REQUIRED_LABEL: &str = "operator.machineconfiguration.openshift.io/required-for-upgrade";

/// The cluster's MachineConfigPools.
#[derive(Default)]
pub struct Pools {
    all: Vec<Arc<MachineConfigPool>>,
    /// The release of each rendered MachineConfig, by name. `None` if the configs were not read, or are not served.
    releases: Option<HashMap<String, Version>>,
}

impl Pools {
    pub async fn read(reader: &mut Reader, with_releases: bool) -> Result<Self, ApiError> {
        let mut pools = Self { all: reader.list("", Filter::All).await?, releases: None };
        if with_releases {
            // A rendered config holds every file of a node, so only the metadata is read.
            let configs = if_served(reader.list::<PartialObjectMeta<MachineConfig>>("", Filter::All).await)?;
            let release = |config: Arc<PartialObjectMeta<_>>| {
                Some((config.name_any(), config.annotations().get(RELEASE_ANNOTATION)?.as_str().into()))
            };
            pools.releases = configs.map(|all| all.into_iter().filter_map(release).collect());
        }
        Ok(pools)
    }

    pub fn iter(&self) -> impl Iterator<Item = &MachineConfigPool> {
        self.all.iter().map(Arc::as_ref)
    }

    /// Whether any pool is rolling out a new config.
    pub fn is_any_rolling(&self) -> bool {
        self.iter().any(|pool| pool.is_outdated() && !pool.spec.paused)
    }

    /// Whether all the pool's nodes run `to`. A pool reports itself as updated until its new config is rendered, so
    /// the release of the pool's config decides.
    pub fn has_release(&self, pool: &MachineConfigPool, to: &Version) -> bool {
        let is_empty = pool.status.machine_count == 0 && !pool.is_stale();
        // A new pool has no config until its first rollout ends. That rollout is not an upgrade, though the pool is
        // not settled either.
        let is_new = pool.status.configuration.name.is_empty() && !pool.spec.paused;
        is_empty
            || is_new
            || self.config_has_release(&pool.status.configuration.name, to).unwrap_or(!pool.is_outdated())
    }

    /// `None` if the releases of the configs are not known.
    fn config_has_release(&self, config: &str, release: &Version) -> Option<bool> {
        self.releases.as_ref().map(|releases| releases.get(config) == Some(release))
    }

    pub fn updated_node_count(&self, pool: &MachineConfigPool, to: &Version) -> u32 {
        let is_rendered = self.config_has_release(&pool.spec.configuration.name, to).unwrap_or(pool.is_outdated());
        if is_rendered && !pool.is_stale() { pool.status.updated_machine_count } else { 0 }
    }
}

impl MachineConfigPool {
    pub fn is_control_plane(&self) -> bool {
        self.labels().contains_key(REQUIRED_LABEL) || self.name_any() == "master"
    }

    /// Whether the pool's status is older than its spec.
    pub fn is_stale(&self) -> bool {
        self.status.observed_generation < self.metadata.generation.unwrap_or_default()
    }

    /// Whether the pool has a new config that some of its nodes lack.
    pub fn is_outdated(&self) -> bool {
        self.spec.configuration.name != self.status.configuration.name
    }

    /// Whether every node of the pool is updated and ready.
    pub fn is_settled(&self) -> bool {
        let status = &self.status;
        status.updated_machine_count == status.machine_count
            && status.ready_machine_count == status.machine_count
            && status.conditions.is_true("Updated")
            && !self.is_outdated()
            && !self.is_stale()
    }

    pub fn degraded_reason(&self) -> Option<String> {
        let condition = ["NodeDegraded", "RenderDegraded", "Degraded"]
            .into_iter()
            .find_map(|kind| self.status.conditions.if_true(kind))?;
        Some(format!("pool {} has {condition}", self.name_any()))
    }

    pub fn summary(&self) -> String {
        let name = self.name_any();
        let status = &self.status;
        format!("pool {name} has {} of {} nodes updated and ready", status.ready_machine_count, status.machine_count)
    }

    pub fn has_pause_annotation(&self) -> bool {
        self.annotations().contains_key(PAUSED_ANNOTATION)
    }

    /// The release that the pool's nodes were left on, if fleetup has paused the pool.
    pub fn held_version(&self) -> Option<Version> {
        if !self.spec.paused {
            return None;
        }
        self.annotations().get(PAUSED_ANNOTATION).map(|version| version.as_str().into())
    }

    /// One patch pauses and annotates the pool, so a crash cannot leave a pause that fleetup would take for a user's.
    pub fn pause(&self, current: &Version) -> Write {
        let body = json!({"metadata": {"annotations": {PAUSED_ANNOTATION: current}}, "spec": {"paused": true}});
        Write::merge(self, body, format!("pause pool {}", self.name_any()))
    }

    pub fn unpause(&self) -> Write {
        let body = json!({"metadata": {"annotations": {PAUSED_ANNOTATION: null}}, "spec": {"paused": false}});
        Write::merge(self, body, format!("unpause pool {}", self.name_any()))
    }
}
