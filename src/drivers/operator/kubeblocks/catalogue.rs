//! From a version to a configuration, by the catalogue. KubeBlocks itself would take nearly anything.

use regex::Regex;
use serde_json::Value;

use super::{
    api::{ClusterVersion, ComponentSpec},
    observation::{KubeBlocksObservation, VersionConfig},
};
use crate::domain::types::{names::short_list, version::Version};

impl ClusterVersion {
    fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    fn entry(&self, component: &ComponentSpec) -> Option<&Value> {
        self.spec.component_versions.iter().find(|entry| entry["componentDefRef"] == component.component_def_ref)
    }
}

impl KubeBlocksObservation {
    fn cluster_version(&self, name: &str) -> Option<&ClusterVersion> {
        self.cluster_versions.iter().find(|version| version.name() == name)
    }

    /// What the Cluster has once it is on `to`. A ClusterVersion may be given by name, or by the number in its name.
    pub fn configuration_for(&self, to: &Version) -> VersionConfig {
        if !self.has_cluster_version() {
            return VersionConfig::ServiceVersions(
                self.selected().map(|it| (it.name.clone(), to.to_string())).collect(),
            );
        }
        let current = Version::from(self.cluster.spec.cluster_version_ref.as_str());
        let is_named = self.cluster_version(to.as_str()).is_some() || !to.split_name().0.is_empty();
        VersionConfig::ClusterVersion(if is_named { to.to_string() } else { format!("{}{to}", current.split_name().0) })
    }

    /// The components that a move changes.
    pub fn changes(&self, from: &VersionConfig, to: &VersionConfig) -> Vec<String> {
        let differs = |component: &&ComponentSpec| match (from, to) {
            (VersionConfig::ClusterVersion(from), VersionConfig::ClusterVersion(to)) => {
                let entry = |name| self.cluster_version(name).map(|version| version.entry(component));
                entry(from) != entry(to)
            }
            (VersionConfig::ServiceVersions(from), VersionConfig::ServiceVersions(to)) => {
                from.get(&component.name) != to.get(&component.name)
            }
            _ => true,
        };
        self.components.iter().filter(differs).map(|component| component.name.clone()).collect()
    }

    /// Why the Cluster should not be moved like this.
    pub fn objection(&self, from: &VersionConfig, to: &VersionConfig) -> Option<String> {
        match (from, to) {
            (VersionConfig::ClusterVersion(old), VersionConfig::ClusterVersion(new)) => {
                let unlisted = self.changes(from, to).into_iter().find(|name| !self.is_selected(name));
                self.cluster_version_objection(old, new).or(unlisted
                    .map(|name| format!("ClusterVersion {new} also changes component {name}; add it to `components`")))
            }
            (VersionConfig::ServiceVersions(old), VersionConfig::ServiceVersions(new)) => {
                if let Some((name, _)) = old.iter().find(|(_, version)| version.is_empty()) {
                    return Some(format!(
                        "the version of component {name} is not known, so there would be no way back; set its serviceVersion"
                    ));
                }
                let mut moving = self.selected().filter(|it| old.get(&it.name) != new.get(&it.name));
                moving.find_map(|component| self.service_version_objection(component, new.get(&component.name)?))
            }
            _ => None,
        }
    }

    fn cluster_version_objection(&self, old: &str, new: &str) -> Option<String> {
        let is_usable = |it: &&ClusterVersion| {
            it.status.phase == "Available" && it.spec.cluster_definition_ref == self.cluster.spec.cluster_definition_ref
        };
        let Some(wanted) = self.cluster_version(new).filter(is_usable) else {
            let known = short_list(self.cluster_versions.iter().filter(is_usable).map(ClusterVersion::name));
            return Some(format!("no ClusterVersion {new} is available for its definition, but: {known}"));
        };
        let Some(current) = self.cluster_version(old) else {
            return Some(format!("its ClusterVersion {old:?} is not in the catalogue, so there would be no way back"));
        };
        let dropped = self.components.iter().find(|it| current.entry(it).is_some() && wanted.entry(it).is_none())?;
        Some(format!("ClusterVersion {new} has nothing for component {}", dropped.name))
    }

    fn service_version_objection(&self, component: &ComponentSpec, version: &str) -> Option<String> {
        let definition = &component.component_def;
        let fits = |pattern: &String| {
            definition.starts_with(pattern)
                || (pattern.contains(['^', '$', '*', '+', '?', '(', '[', '|', '\\'])
                    && Regex::new(pattern).is_ok_and(|it| it.is_match(definition)))
        };
        let usable = self
            .component_versions
            .iter()
            .filter(|it| it.status.phase == "Available" && !it.status.is_stale(&it.metadata));
        let offered = usable.flat_map(|it| {
            let is_compatible = |name: &String| {
                it.spec
                    .compatibility_rules
                    .iter()
                    .any(|rule| rule.releases.contains(name) && rule.comp_defs.iter().any(fits))
            };
            it.spec
                .releases
                .iter()
                .filter(move |release| is_compatible(&release.name))
                .map(|release| release.service_version.as_str())
        });
        let offered: Vec<_> = offered.collect();
        let hint = if self.settings.components.is_none() && self.components.len() > 1 {
            "; to leave it out, set `components`"
        } else {
            ""
        };
        (!offered.contains(&version)).then(|| {
            format!(
                "the catalogue has no {version} for component {} ({definition}), but: {}{hint}",
                component.name,
                short_list(offered.iter().rev())
            )
        })
    }
}
