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

/// On a pool that fleetup has paused: the release that its nodes were left on.
const PAUSED: &str = "fleetup.io/paused";
const RELEASE: &str = "machineconfiguration.openshift.io/release-image-version";
const REQUIRED: &str = "operator.machineconfiguration.openshift.io/required-for-upgrade";

#[derive(Default)]
pub struct Pools {
    all: Vec<Arc<MachineConfigPool>>,
    /// By the name of a rendered config. `None` if they were not read, or the cluster has no such kind.
    releases: Option<HashMap<String, Version>>,
}

impl Pools {
    pub async fn read(reader: &mut Reader, with_releases: bool) -> Result<Self, ApiError> {
        let mut pools = Self { all: reader.list("", Filter::All).await?, releases: None };
        if with_releases {
            // A rendered config holds every file of a node, so only the metadata is read.
            let configs = if_served(reader.list::<PartialObjectMeta<MachineConfig>>("", Filter::All).await)?;
            let release = |config: Arc<PartialObjectMeta<_>>| {
                Some((config.name_any(), config.annotations().get(RELEASE)?.as_str().into()))
            };
            pools.releases = configs.map(|all| all.into_iter().filter_map(release).collect());
        }
        Ok(pools)
    }

    pub fn iter(&self) -> impl Iterator<Item = &MachineConfigPool> {
        self.all.iter().map(Arc::as_ref)
    }

    pub fn any_rolling(&self) -> bool {
        self.iter().any(|pool| pool.is_outdated() && !pool.spec.paused)
    }

    /// Until its new config is rendered, a pool calls itself updated; so the config's release counts.
    pub fn has_release(&self, pool: &MachineConfigPool, to: &Version) -> bool {
        let is_empty = pool.status.machine_count == 0 && !pool.is_stale();
        // A new pool has no config until its first rollout ends. That is no upgrade, though it is not settled either.
        let is_new = pool.status.configuration.name.is_empty() && !pool.spec.paused;
        is_empty || is_new || self.is_of(&pool.status.configuration.name, to).unwrap_or(!pool.is_outdated())
    }

    fn is_of(&self, config: &str, release: &Version) -> Option<bool> {
        self.releases.as_ref().map(|releases| releases.get(config) == Some(release))
    }

    pub fn nodes_done(&self, pool: &MachineConfigPool, to: &Version) -> u32 {
        let is_rendered = self.is_of(&pool.spec.configuration.name, to).unwrap_or(pool.is_outdated());
        if is_rendered && !pool.is_stale() { pool.status.updated_machine_count } else { 0 }
    }
}

impl MachineConfigPool {
    pub fn is_control_plane(&self) -> bool {
        self.labels().contains_key(REQUIRED) || self.name_any() == "master"
    }

    pub fn is_stale(&self) -> bool {
        self.status.observed_generation < self.metadata.generation.unwrap_or_default()
    }

    /// Its nodes have a config to move to.
    pub fn is_outdated(&self) -> bool {
        self.spec.configuration.name != self.status.configuration.name
    }

    pub fn is_settled(&self) -> bool {
        let status = &self.status;
        let is_whole = [status.updated_machine_count, status.ready_machine_count] == [status.machine_count; 2];
        is_whole && status.conditions.is_true("Updated") && !self.is_outdated() && !self.is_stale()
    }

    pub fn degradation(&self) -> Option<String> {
        let condition = ["NodeDegraded", "RenderDegraded", "Degraded"]
            .into_iter()
            .find_map(|kind| self.status.conditions.if_true(kind))?;
        Some(format!("pool {} has {condition}", self.name_any()))
    }

    pub fn summary(&self) -> String {
        let (name, status) = (self.name_any(), &self.status);
        format!("pool {name} has {} of {} nodes updated and ready", status.ready_machine_count, status.machine_count)
    }

    pub fn has_pause_annotation(&self) -> bool {
        self.annotations().contains_key(PAUSED)
    }

    /// The release that its nodes were left on, if it is fleetup that holds them there.
    pub fn held_version(&self) -> Option<Version> {
        self.annotations().get(PAUSED).filter(|_| self.spec.paused).map(|version| version.as_str().into())
    }

    /// One patch pauses and marks, so no crash can leave a pause that is not known as ours.
    pub fn pause(&self, on: &Version) -> Write {
        let body = json!({"metadata": {"annotations": {PAUSED: on}}, "spec": {"paused": true}});
        Write::merge(self, body, format!("pause pool {}", self.name_any()))
    }

    pub fn unpause(&self) -> Write {
        let body = json!({"metadata": {"annotations": {PAUSED: null}}, "spec": {"paused": false}});
        Write::merge(self, body, format!("unpause pool {}", self.name_any()))
    }
}
