//! What the driver `command` has read, and the status and the next action that follow from that.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::{CommandDriver, running};
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{VersionChange, attempt::Progress, orphan::OrphanEvidence},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Observation,
        common::{annotations::Annotations, nodes::Nodes, program},
    },
    k8s::{
        SYSTEM_NAMESPACE,
        write::{ObjectAddress, Write},
    },
};

/// The version that the target reports.
pub(super) enum ReportedVersion {
    Kubernetes {
        server: Version,
        nodes: Nodes,
    },
    /// What `running` has printed, or why the version is unknown.
    Printed(Result<Version, Wait>),
}

/// The version that the target reports, and fleetup's annotations in its cluster.
pub(super) struct CommandObservation {
    pub settings: CommandDriver,
    pub reported: ReportedVersion,
    pub config_map: Option<Arc<ConfigMap>>,
    pub annotations: Annotations<Value>,
}

/// The saved plan of an attempt that returns to an earlier version. Versions such as commit hashes do not show that.
fn rollback_plan() -> Value {
    json!({"program": "rollback"})
}

impl CommandObservation {
    fn has_no_nodes(&self) -> bool {
        let ReportedVersion::Kubernetes { nodes, .. } = &self.reported else { return false };
        self.settings.upgrades_nodes() && nodes.versions().next().is_none()
    }

    /// Why the target does not count as being on `to` yet.
    fn why_not_on_version(&self, to: &Version) -> Option<String> {
        match &self.reported {
            ReportedVersion::Kubernetes { server, .. } if !to.is_met_by(server) => {
                Some(format!("the API server reports {server}"))
            }
            ReportedVersion::Kubernetes { nodes, .. } => {
                nodes.outdated_reason(to).or_else(|| self.has_no_nodes().then(|| "the cluster has no nodes".into()))
            }
            ReportedVersion::Printed(Ok(printed)) if running::is_same(printed, to) => None,
            ReportedVersion::Printed(Ok(printed)) => Some(format!("`running` prints {printed}, and not {to}")),
            ReportedVersion::Printed(Err(unknown)) => Some(unknown.message.clone()),
        }
    }

    /// The action for an attempt whose next step depends on a version that is unknown.
    fn await_version(&self) -> Option<Action> {
        let ReportedVersion::Printed(Err(unknown)) = &self.reported else { return None };
        Some(Action::AwaitReading(unknown.clone()))
    }

    /// The version that the target reports, if that version is later than `to`.
    fn later_version(&self, to: &Version) -> Option<&Version> {
        match &self.reported {
            ReportedVersion::Kubernetes { server, .. } => server.with_precision_of(to).is_after(to).then_some(server),
            ReportedVersion::Printed(printed) => printed.as_ref().ok().filter(|printed| printed.is_after(to)),
        }
    }

    /// Applies a merge patch to the ConfigMap, or creates the ConfigMap from the patch.
    fn write_config_map(&self, patch: Value, description: String) -> Write {
        if let Some(config_map) = &self.config_map {
            return Write::merge(config_map.as_ref(), patch, description);
        }
        // Merging into an empty object drops the nulls, which a create does not accept.
        let mut body = json!({});
        json_patch::merge(&mut body, &patch);
        let address = ObjectAddress::new::<ConfigMap>(SYSTEM_NAMESPACE, &self.settings.config_map_name());
        Write::create(address, body, description)
    }

    fn done(&self) -> Action {
        match &self.reported {
            ReportedVersion::Kubernetes { nodes, .. } => Action::done(nodes.instances()),
            ReportedVersion::Printed(_) => Action::done(Vec::new()),
        }
    }

    fn next_action(&self, from: &Version, to: &Version, context: &AttemptContext<'_>) -> Action {
        // A rollback and a rerun launch the program even if the target already reports the version, or reports none.
        let must_launch = context.is_rollback || context.is_rerun;
        let only_watches = match context.launch {
            Some(launch) => context.is_watch_only && launch.exit.is_some(),
            None => context.is_watch_only || (context.is_adopted && !must_launch),
        };
        let why_not_on_version = self.why_not_on_version(to);
        if only_watches {
            return self.await_version().or(why_not_on_version.map(Action::working)).unwrap_or_else(|| self.done());
        }
        let goes_back = context.is_rollback || from.is_after(to) || *context.saved_plan == rollback_plan();
        let program = match self.settings.program(from, to, goes_back) {
            Ok(program) => program,
            Err(invalid) => return Action::TargetGone(invalid),
        };
        if let Some(launch) = context.launch {
            if launch.exit.as_ref().is_some_and(|exit| exit.failure.is_none())
                && let Some(action) = self.await_version()
            {
                return action;
            }
            return program::follow(
                &program,
                launch,
                context.presence,
                context.launch_followed_for,
                to,
                why_not_on_version,
            )
            .unwrap_or_else(|| self.done());
        }
        if !context.has_started && !self.annotations.records_start_of(context) {
            let annotations = self.annotations.start_patch(self.settings.annotation_key(), context, Value::Null);
            let description = format!("mark the move to {to} in ConfigMap {}", self.settings.config_map_name());
            return Action::start(
                self.write_config_map(json!({"metadata": {"annotations": annotations}}), description),
            );
        }
        if !must_launch && let Some(action) = self.await_version() {
            return action;
        }
        if why_not_on_version.is_none() && !must_launch {
            return self.done();
        }
        let is_upgrade = !context.is_rollback && to.is_after(from);
        if is_upgrade && let Some(later) = self.later_version(to) {
            let title =
                self.settings.running_target_name().map_or("the cluster".into(), |name| format!("command/{name}"));
            return Action::reverted(None, later.as_str(), &title);
        }
        Action::Launch(program)
    }

    fn printed_status(&self, printed: &Version, to: &Version, last_change: Option<&VersionChange>) -> TargetStatus {
        let version = running::as_written(printed, to, last_change);
        let position = if version == *to { VersionPosition::OnVersion } else { VersionPosition::OtherVersion };
        let undoes_last_change = last_change.is_some_and(|last| last.from == *to && last.to == version);
        let goes_back = undoes_last_change && self.settings.rollback.is_some() && !to.is_after(&version);
        TargetStatus {
            versions: vec![version.clone()],
            saved_plan: if goes_back { rollback_plan() } else { Value::Null },
            rollback_plan: Some(rollback_plan()),
            ..TargetStatus::healthy(position, &version)
        }
    }
}

impl Observation for CommandObservation {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        if self.has_no_nodes() {
            return Err(Wait::new(Reason::Invalid, "no node reports a version; set `verify: controlPlane`"));
        }
        let status = match &self.reported {
            ReportedVersion::Kubernetes { server, nodes } => {
                let position = match (to.is_met_by(server), nodes.all_run_version(to)) {
                    (true, true) => VersionPosition::OnVersion,
                    (true, false) => VersionPosition::Partway { since: None },
                    (false, _) => VersionPosition::OtherVersion,
                };
                nodes.target_status(position, server, to, last_change)
            }
            ReportedVersion::Printed(Ok(printed)) => self.printed_status(printed, to, last_change),
            ReportedVersion::Printed(Err(unknown)) => return Err(unknown.clone()),
        };
        let failure_annotation = self.annotations.failed.get(self.settings.annotation_key()).cloned();
        Ok(TargetStatus { failure_annotation, ..status })
    }

    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        self.annotations.orphan()
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let (from, to) = if context.is_rollback { (context.to, context.from) } else { (context.from, context.to) };
        let progress = match &self.reported {
            ReportedVersion::Kubernetes { server, nodes } => {
                let nodes = nodes.progress(to);
                // The API server counts as one more instance.
                Progress { done: nodes.done + u32::from(to.is_met_by(server)), total: nodes.total + 1 }
            }
            ReportedVersion::Printed(_) => {
                Progress { done: u32::from(self.why_not_on_version(to).is_none()), total: 1 }
            }
        };
        (self.next_action(from, to, context), progress)
    }

    fn warnings(&self) -> Vec<String> {
        match &self.reported {
            ReportedVersion::Kubernetes { nodes, .. } => nodes.exclusion_warnings.clone(),
            ReportedVersion::Printed(_) => Vec::new(),
        }
    }

    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        let (patch, description) = self.annotations.cleanup_patch(self.settings.annotation_key(), context, failed)?;
        Some(CleanupAction::write(self.write_config_map(patch, description)))
    }
}
