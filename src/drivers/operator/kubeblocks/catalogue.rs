//! Maps a version to a Cluster's configuration, and checks the result against KubeBlocks' catalogue.
//! KubeBlocks itself would accept nearly any version.

use regex::Regex;
use serde_json::Value;

use super::{
    api::{ClusterComponentSpec, ComponentVersion, KubeBlocksClusterVersion},
    observation::KubeBlocksObservation,
    plan::VersionConfig,
};
use crate::domain::types::{names::short_list, version::Version};

impl KubeBlocksClusterVersion {
    fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    fn entry_for(&self, component: &ClusterComponentSpec) -> Option<&Value> {
        self.spec.component_versions.iter().find(|entry| entry["componentDefRef"] == component.component_def_ref)
    }
}

impl ComponentVersion {
    fn is_available(&self) -> bool {
        self.status.phase == "Available" && !self.status.is_stale(&self.metadata)
    }

    /// The service versions of the releases that are compatible with a component definition.
    fn service_versions_for(&self, definition: &str) -> Vec<&str> {
        // A pattern is a prefix or a regular expression.
        let matches_definition = |pattern: &String| {
            definition.starts_with(pattern)
                || (pattern.contains(['^', '$', '*', '+', '?', '(', '[', '|', '\\'])
                    && Regex::new(pattern).is_ok_and(|regex| regex.is_match(definition)))
        };
        let is_compatible = |release: &String| {
            let mut rules = self.spec.compatibility_rules.iter();
            rules.any(|rule| rule.releases.contains(release) && rule.comp_defs.iter().any(matches_definition))
        };
        let compatible = self.spec.releases.iter().filter(|release| is_compatible(&release.name));
        compatible.map(|release| release.service_version.as_str()).collect()
    }
}

impl KubeBlocksObservation {
    fn cluster_version(&self, name: &str) -> Option<&KubeBlocksClusterVersion> {
        self.cluster_versions.iter().find(|version| version.name() == name)
    }

    /// The Cluster's configuration on `to`. For a ClusterVersion, `to` is its name or just the number in its name.
    pub fn config_for(&self, to: &Version) -> VersionConfig {
        if !self.uses_cluster_version() {
            let versions = self.selected_components().map(|component| (component.name.clone(), to.to_string()));
            return VersionConfig::ServiceVersions(versions.collect());
        }
        let current = Version::from(self.cluster.spec.cluster_version_ref.as_str());
        let is_full_name = self.cluster_version(to.as_str()).is_some() || !to.split_name().0.is_empty();
        VersionConfig::ClusterVersion(if is_full_name {
            to.to_string()
        } else {
            format!("{}{to}", current.split_name().0)
        })
    }

    /// The names of the components that differ between two configurations.
    pub fn changed_components(&self, from: &VersionConfig, to: &VersionConfig) -> Vec<String> {
        let differs = |component: &&ClusterComponentSpec| match (from, to) {
            (VersionConfig::ClusterVersion(from), VersionConfig::ClusterVersion(to)) => {
                let entry = |name| self.cluster_version(name).map(|version| version.entry_for(component));
                entry(from) != entry(to)
            }
            (VersionConfig::ServiceVersions(from), VersionConfig::ServiceVersions(to)) => {
                from.get(&component.name) != to.get(&component.name)
            }
            _ => true,
        };
        self.components.iter().filter(differs).map(|component| component.name.clone()).collect()
    }

    /// Why the Cluster must not be changed from one configuration to the other.
    pub fn invalid_change_reason(&self, from: &VersionConfig, to: &VersionConfig) -> Option<String> {
        match (from, to) {
            (VersionConfig::ClusterVersion(old), VersionConfig::ClusterVersion(new)) => {
                if let Some(problem) = self.cluster_version_problem(old, new) {
                    return Some(problem);
                }
                let unselected = self.changed_components(from, to).into_iter().find(|name| !self.is_selected(name))?;
                Some(format!("ClusterVersion {new} also changes component {unselected}; add it to `components`"))
            }
            (VersionConfig::ServiceVersions(old), VersionConfig::ServiceVersions(new)) => {
                if let Some((name, _)) = old.iter().find(|(_, version)| version.is_empty()) {
                    return Some(format!(
                        "the version of component {name} is not known, so a rollback would be impossible; set its serviceVersion"
                    ));
                }
                self.selected_components()
                    .filter(|component| old.get(&component.name) != new.get(&component.name))
                    .find_map(|component| self.service_version_problem(component, new.get(&component.name)?))
            }
            _ => None,
        }
    }

    fn cluster_version_problem(&self, old: &str, new: &str) -> Option<String> {
        let is_usable = |version: &&KubeBlocksClusterVersion| {
            version.status.phase == "Available"
                && version.spec.cluster_definition_ref == self.cluster.spec.cluster_definition_ref
        };
        let Some(wanted) = self.cluster_version(new).filter(is_usable) else {
            let usable = short_list(self.cluster_versions.iter().filter(is_usable).map(KubeBlocksClusterVersion::name));
            return Some(format!(
                "no ClusterVersion {new} is available for its ClusterDefinition; available: {usable}"
            ));
        };
        let Some(current) = self.cluster_version(old) else {
            return Some(format!(
                "its ClusterVersion {old:?} is not in the catalogue, so a rollback would be impossible"
            ));
        };
        let mut components = self.components.iter();
        let dropped = components
            .find(|component| current.entry_for(component).is_some() && wanted.entry_for(component).is_none())?;
        Some(format!("ClusterVersion {new} has no entry for component {}", dropped.name))
    }

    fn service_version_problem(&self, component: &ClusterComponentSpec, version: &str) -> Option<String> {
        let definition = &component.component_def;
        let available = self.component_versions.iter().filter(|entry| entry.is_available());
        let offered: Vec<_> = available.flat_map(|entry| entry.service_versions_for(definition)).collect();
        if offered.contains(&version) {
            return None;
        }
        let hint = if self.settings.components.is_none() && self.components.len() > 1 {
            "; to leave the component out, set `components`"
        } else {
            ""
        };
        Some(format!(
            "the catalogue has no {version} for component {} ({definition}); available: {}{hint}",
            component.name,
            short_list(offered.iter().rev())
        ))
    }
}
