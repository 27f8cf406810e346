//! The status of an Embedded Cluster outside an attempt, and what blocks an upgrade.

use kube::ResourceExt;
use serde_json::json;

use super::{
    installation::{Installation, kubernetes_version, without_empty_values},
    observation::{CONFIG_ANNOTATION, EmbeddedClusterObservation, InstallationPlan},
};
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
    },
    drivers::Driver,
};

/// From this release on, creating an Installation starts no upgrade, and stops the operator.
const FIRST_UNSUPPORTED_RELEASE: (u64, u64) = (1, 8);

impl EmbeddedClusterObservation {
    pub fn target_status(&self, to: &Version) -> Result<TargetStatus, Wait> {
        let current =
            self.current().ok_or_else(|| Wait::new(Reason::NotInstalled, "the cluster has no Installation yet"))?;
        let running = self.running_version(current);
        let position = if !self.has_wanted_config(current, to) {
            VersionPosition::OtherVersion
        } else if current.is_installed() {
            VersionPosition::OnVersion
        } else if current.has_failed() {
            VersionPosition::Partway { since: None }
        } else {
            VersionPosition::Moving { since: current.creation_timestamp().map(|time| time.0) }
        };
        let plan = match position {
            VersionPosition::Moving { .. } | VersionPosition::OnVersion => InstallationPlan::Follow(current.name_any()),
            _ => {
                InstallationPlan::CreateAfter(self.installations.last().map(|last| last.name_any()).unwrap_or_default())
            }
        };
        let blocker = if position == VersionPosition::OnVersion { None } else { blocker(current, &running, to) };
        let as_written = |version: Version| if to.is_same(version.as_str()) { to.clone() } else { version };
        Ok(TargetStatus {
            uid: current.spec["clusterID"].as_str().unwrap_or_default().into(),
            set_to: as_written(current.version()),
            blockers: blocker.into_iter().collect(),
            unhealthy: current.has_failed().then(|| Wait::new(Reason::Unhealthy, current.summary_with_reason())),
            saved_plan: json!(plan),
            ..TargetStatus::healthy(position, &as_written(running))
        })
    }

    /// An Installation that failed or is in progress may have changed nothing. So its version counts as running only
    /// if no earlier Installation has another version.
    fn running_version(&self, current: &Installation) -> Version {
        if current.is_installed() {
            return current.version();
        }
        let earlier =
            self.installations.iter().rev().filter(|installation| installation.name_any() < current.name_any());
        earlier
            .map(|installation| installation.version())
            .find(|version| *version != current.version())
            .unwrap_or(current.version())
    }

    fn has_wanted_config(&self, current: &Installation, to: &Version) -> bool {
        let is_created_from_settings = current.annotations().get(CONFIG_ANNOTATION) == Some(&self.settings.run_key())
            && to.is_same(current.version().as_str());
        is_created_from_settings
            || without_empty_values(&self.config_for(current, to)) == without_empty_values(&current.spec["config"])
    }
}

fn blocker(current: &Installation, running: &Version, to: &Version) -> Option<Wait> {
    if let Some(message) = unsupported_reason(current, running, to) {
        return Some(Wait::new(Reason::Invalid, message));
    }
    let is_in_progress = !current.is_installed() && !current.has_failed();
    is_in_progress.then(|| Wait::new(Reason::Unhealthy, format!("another upgrade is under way: {}", current.summary())))
}

/// Why a new Installation cannot upgrade this cluster to `to`.
fn unsupported_reason(current: &Installation, running: &Version, to: &Version) -> Option<String> {
    // An Installation that was picked up may have replaced the operator, whether or not it succeeded.
    let operator_release = if !current.is_picked_up() || running.is_after(&current.version()) {
        running.clone()
    } else {
        current.version()
    };
    if kubernetes_version(&operator_release).is_some() && kubernetes_version(to).is_none() {
        return Some(format!("{to} names no Kubernetes minor; write the release in full, like {operator_release}"));
    }
    if operator_release.major_minor().is_none_or(|minor| minor >= FIRST_UNSUPPORTED_RELEASE) {
        return Some(format!(
            "the cluster runs {operator_release}, where a new Installation would stop the operator; upgrade the cluster in its admin console, and fleetup will follow"
        ));
    }
    if !current.spec["configSecret"].is_null() {
        return Some("the cluster's config is in a Secret, which overrides the config of a new Installation".into());
    }
    if current.spec["clusterID"].as_str().is_none_or(str::is_empty) {
        return Some("the current Installation has no clusterID, so the operator would do nothing".into());
    }
    let from = kubernetes_version(running)?;
    let to = kubernetes_version(to)?;
    (from.is_after(&to) || from.skips_minor_to(&to))
        .then(|| format!("Kubernetes cannot go from {from} to {to}; it goes up one minor at a time, so use `via`"))
}
