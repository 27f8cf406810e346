//! The status of a KubeBlocks Cluster outside an attempt, and the plan for upgrading it.

use serde::Deserialize;
use serde_json::json;

use super::{
    FAILURE_KEY,
    observation::KubeBlocksObservation,
    plan::{KubeBlocksPlan, VersionConfig},
};
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::VersionChange,
    },
    drivers::common::annotations::Annotations,
};

/// KubeBlocks' own list of the requests on a Cluster that are running or queued.
const QUEUE_ANNOTATION: &str = "kubeblocks.io/ops-request";

/// The versions in `config`, starting with the oldest version other than `to`.
/// A ClusterVersion is written the way `to` is: as its full name, or as the number in its name.
fn versions_in(config: &VersionConfig, to: &Version, wanted: &VersionConfig) -> Vec<Version> {
    let mut versions: Vec<Version> = match config {
        VersionConfig::ClusterVersion(name) if *wanted == VersionConfig::ClusterVersion(to.to_string()) => {
            vec![name.as_str().into()]
        }
        VersionConfig::ClusterVersion(name) => vec![Version::from(name.as_str()).split_name().1.into()],
        VersionConfig::ServiceVersions(by_component) => {
            by_component.values().map(|version| version.as_str().into()).collect()
        }
    };
    let is_oldest =
        |version: &Version| version != to && !versions.iter().any(|other| other != to && version.is_after(other));
    let oldest = versions.iter().position(is_oldest);
    versions.rotate_left(oldest.unwrap_or(0));
    versions
}

impl KubeBlocksObservation {
    pub fn target_status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let current = self.current_config();
        let last_plan = last_change
            .and_then(|last| KubeBlocksPlan::deserialize(&*last.saved_plan).ok())
            .filter(|plan| plan.wanted == current);
        let wanted = match &last_plan {
            // A rollback restores each component's own previous version.
            Some(plan) if last_change.is_some_and(|last| last.from == *to) => plan.previous.clone(),
            _ => self.config_for(to),
        };
        let is_set = current == wanted;
        let newest_active = self.requests.iter().rev().find(|request| !request.has_ended());
        let in_progress = newest_active.filter(|request| current.after(request) == wanted);
        let unfinished = if is_set { in_progress.or(self.failed_request()) } else { in_progress };
        let previous = match (unfinished, last_plan) {
            (Some(_), Some(plan)) if is_set => plan.previous,
            (Some(request), _) => current.before(request),
            (None, _) => current.clone(),
        };
        let position = if let Some(request) = in_progress {
            VersionPosition::Moving { since: request.metadata.creation_timestamp.as_ref().map(|time| time.0) }
        } else if !is_set {
            VersionPosition::OtherVersion
        } else if unfinished.is_some() && self.unconfirmed_reason().is_some() {
            VersionPosition::Partway { since: None }
        } else {
            VersionPosition::OnVersion
        };
        let oldest_in = |config| {
            let oldest = versions_in(config, to, &wanted).into_iter().next();
            oldest.ok_or_else(|| Wait::new(Reason::Invalid, format!("{} has no component", self.title)))
        };
        let from = oldest_in(&previous)?;
        let set_to = oldest_in(&current)?;

        let mut blockers = Vec::new();
        if let Some(reason) = self.invalid_change_reason(&previous, &wanted) {
            blockers.push(Wait::new(Reason::Invalid, format!("{}: {reason}", self.title)));
        }
        // Not even a repair can start on a Cluster that is not up.
        let is_offline = matches!(self.cluster.status.phase.as_str(), "Creating" | "Stopping" | "Stopped" | "Deleting");
        let not_ready = self.not_ready_wait(position);
        if is_offline {
            blockers.extend(not_ready.clone());
        }
        let mut newest_first = self.requests.iter().rev();
        let failure = newest_first
            .find_map(|request| Annotations::<()>::parse(&request.metadata).ok()?.failed.remove(FAILURE_KEY));
        let plan = KubeBlocksPlan {
            changed: self.changed_components(&previous, &wanted),
            adopted: in_progress.map(|request| request.name().into()),
            previous,
            wanted,
        };
        Ok(TargetStatus {
            uid: self.cluster.metadata.uid.clone().unwrap_or_default(),
            versions: versions_in(&plan.previous, to, &plan.wanted),
            instances: (!self.is_stale()).then(|| self.instances()),
            set_to,
            blockers,
            unhealthy: if !is_offline || position == VersionPosition::OnVersion { not_ready } else { None },
            failure_annotation: failure,
            saved_plan: json!(plan),
            ..TargetStatus::healthy(position, &from)
        })
    }

    /// An upgrade may be what repairs the Cluster, so it can start from the phases `Abnormal` and `Failed` too.
    /// After the upgrade, only `Running` is healthy.
    fn not_ready_wait(&self, position: VersionPosition) -> Option<Wait> {
        let wait = |reason, message: &str| Some(Wait::new(reason, format!("{}: {message}", self.title)));
        let phase = self.cluster.status.phase.as_str();
        if self.is_stale() {
            return wait(Reason::StaleStatus, "its controller has not yet seen the latest change");
        }
        if position == VersionPosition::OnVersion && phase == "Running" {
            return wait(Reason::Unhealthy, &self.unconfirmed_reason()?);
        }
        if position == VersionPosition::OnVersion || !matches!(phase, "Running" | "Abnormal" | "Failed") {
            return wait(Reason::Unhealthy, &format!("it is {phase}"));
        }
        let queue =
            self.cluster.metadata.annotations.as_ref().and_then(|annotations| annotations.get(QUEUE_ANNOTATION));
        let queue = queue.map(String::as_str).filter(|queue| !matches!(*queue, "" | "[]" | "null"));
        let other = self.active_request().map(|request| request.name()).or(queue)?;
        wait(Reason::Unhealthy, &format!("another request has to end first: {other}"))
    }
}
