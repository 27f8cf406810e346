//! The status of a Cluster API Cluster outside an attempt.

use kube::ResourceExt;

use super::{object::ClusterApiObject, observation::ClusterApiObservation};
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::VersionChange,
    },
    drivers::common::{
        nodes::{self, version_as_written},
        owners::field_manager,
    },
};

impl ClusterApiObservation {
    pub fn target_status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        if let Some(message) = self.wrong_cluster_reason() {
            return Err(Wait::new(Reason::Invalid, message));
        }
        let first_object = self.first_object();
        let Some(set_to) = first_object.version() else {
            return Err(Wait::new(Reason::Invalid, format!("{} has no version", first_object.title())));
        };
        let position = self.position(to);
        let stale = self
            .stale_objects()
            .find_map(|object| object.incomplete_reconcile().or(object.stale_reason()))
            .map(|message| Wait::new(Reason::StaleStatus, message));
        let mut problem = self.failure(to);
        // In the middle of an upgrade, children that are not ready are expected.
        if problem.is_none() && matches!(position, VersionPosition::OtherVersion | VersionPosition::OnVersion) {
            problem = self.children().find_map(ClusterApiObject::not_ready_reason).or_else(|| self.topology_wait());
        }
        let problem = problem.map(|message| Wait::new(Reason::Unhealthy, message));
        let pause = if position == VersionPosition::OnVersion { None } else { self.paused_reason() };
        let node_status = self.nodes.target_status(position, &set_to, to, last_change);
        let version_path: &[&str] =
            if self.has_topology() { &["f:spec", "f:topology", "f:version"] } else { &["f:spec", "f:version"] };
        Ok(TargetStatus {
            uid: self.cluster.object.uid().unwrap_or_default(),
            set_to: version_as_written(&set_to, to, last_change),
            saved_plan: nodes::saved_plan(Some(&self.action_towards(to))),
            set_by: field_manager(&first_object.object.metadata, version_path),
            blockers: pause.map(|message| Wait::new(Reason::Unhealthy, message)).into_iter().collect(),
            instances: stale.is_none().then(|| self.instances()),
            unhealthy: stale.or(problem).or(node_status.unhealthy.clone()),
            ..node_status
        })
    }

    fn position(&self, to: &Version) -> VersionPosition {
        if !self.first_object().is_set_to(to) {
            return VersionPosition::OtherVersion;
        }
        let are_children_set = self.children().all(|child| child.is_set_to(to));
        if are_children_set && self.nodes.all_run_version(to) {
            return VersionPosition::OnVersion;
        }
        let is_rolling = self.failure(to).is_none()
            && (self.stale_objects().any(|object| object.is_set_to(to))
                || self.unfinished_reason(to).is_some()
                || self.topology_wait().is_some()
                || (self.has_topology() && !are_children_set));
        if is_rolling { VersionPosition::Moving { since: None } } else { VersionPosition::Partway { since: None } }
    }
}
