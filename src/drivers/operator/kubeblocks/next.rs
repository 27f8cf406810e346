//! The next action of an attempt on a KubeBlocks Cluster: create an OpsRequest, then follow it.

use serde_json::json;

use super::{
    FAILURE_KEY,
    api::{ApiGeneration, OpsRequest, ProgressDetail, metadata_only},
    observation::KubeBlocksObservation,
    plan::{KubeBlocksPlan, VersionConfig},
};
use crate::{
    domain::{
        types::{
            names::short_hash,
            wait::{Reason, Wait},
        },
        upgrade::{attempt::Progress, progress::TargetState},
    },
    drivers::{Action, AttemptContext, common::annotations::Annotations},
    k8s::write::{ObjectAddress, Write},
};

impl KubeBlocksObservation {
    /// The name of the attempt's request. It is derived from the stored attempt, so that after a restart the driver
    /// finds the same request and does not create a second request.
    pub fn request_name(&self, context: &AttemptContext<'_>, is_rollback: bool) -> String {
        let cluster = self.settings.object_ref().name();
        let prefix = cluster[..cluster.floor_char_boundary(40)].trim_end_matches(['.', '-']);
        format!(
            "{prefix}-{}-{}",
            if is_rollback { "rollback" } else { "upgrade" },
            short_hash(context.attempt.as_str())
        )
    }

    /// The request that the attempt has created in its current direction, or else the request that it has adopted.
    fn request_of(&self, context: &AttemptContext<'_>, plan: &KubeBlocksPlan) -> Option<&OpsRequest> {
        let created = self.request_named(&self.request_name(context, context.is_rollback));
        if created.is_some() || context.is_rollback || !context.has_started {
            return created;
        }
        self.request_named(plan.adopted.as_deref()?)
    }

    pub fn next_action(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let plan: KubeBlocksPlan = match context.parse_saved_plan(self.cluster.metadata.uid.as_deref(), &self.title) {
            Ok(plan) => plan,
            Err(error) => return (Action::gone(error), Progress::default()),
        };
        let replaced = if context.is_rollback { &plan.wanted } else { &plan.previous };
        let wanted = if context.is_rollback { &plan.previous } else { &plan.wanted };
        let request = self.request_of(context, &plan);
        let current = self.current_config();
        let is_set = current == *wanted;
        // A rollback must not overwrite someone else's versions. If the spec already has the previous versions, a
        // rollback needs a request only to get past an active request.
        let may_start =
            !context.is_rollback || if is_set { self.active_request().is_some() } else { current == *replaced };
        let action = match request {
            Some(request) if !request.has_ended() => self.follow(context, request, &plan.changed),
            // A failed request leaves its versions in the spec, and the pods may still come up on those versions.
            Some(request) if request.status.phase != "Succeed" && !(context.is_watch_only && is_set) => {
                report_failure(request)
            }
            None if !context.has_started && may_start => self.start(context, replaced, wanted),
            _ if is_set => self.confirm(),
            _ => Action::reverted(None, "another version", &self.title),
        };
        let components = self.component_progress(request, &plan.changed);
        let total = components.iter().map(|(_, progress)| progress.total).sum();
        let done = if matches!(action, Action::Report(TargetState::Done { .. })) {
            total
        } else {
            components.iter().map(|(_, progress)| progress.done).sum()
        };
        (action, Progress { done, total })
    }

    fn start(&self, context: &AttemptContext<'_>, replaced: &VersionConfig, wanted: &VersionConfig) -> Action {
        if context.is_rollback
            && let Some(write) = self.delete_waiting_request(context)
        {
            return Action::prepare(write);
        }
        let is_busy = self.active_request().is_some() || self.cluster.status.phase == "Updating";
        let must_force = is_busy && (context.is_rollback || context.is_repair);
        let upgrade = match wanted {
            // 0.7 and 0.8 cannot force a request past a stuck request, so the driver edits the Cluster as a
            // request would.
            VersionConfig::ClusterVersion(name) if must_force && self.generation == ApiGeneration::V07 => {
                return Action::start(Write::merge_dynamic(
                    &self.generation.apps("Cluster"),
                    &metadata_only(&self.cluster.metadata),
                    json!({"spec": {"clusterVersionRef": name}}),
                    format!("set clusterVersionRef to {name}"),
                ));
            }
            VersionConfig::ClusterVersion(name) => json!({"clusterVersionRef": name}),
            VersionConfig::ServiceVersions(versions) => {
                let changed = self.changed_components(replaced, wanted);
                let components: Vec<_> = versions
                    .iter()
                    .filter(|(name, _)| changed.is_empty() || changed.contains(name))
                    .map(|(name, version)| json!({"componentName": name, "serviceVersion": version}))
                    .collect();
                json!({"components": components})
            }
        };
        let target = self.settings.object_ref();
        let cluster_key = if self.generation == ApiGeneration::V07 { "clusterRef" } else { "clusterName" };
        let mut body = json!({"spec": {cluster_key: target.name(), "type": "Upgrade", "upgrade": upgrade}});
        let mut annotations = Annotations::<()> { upgrade: None, failed: Default::default() };
        annotations.set_failed(FAILURE_KEY, context, context.is_rollback);
        // The merge drops the fields that are null.
        json_patch::merge(
            &mut body,
            &json!({"metadata": {"annotations": annotations.merge_patch()}, "spec": {"force": must_force.then_some(true)}}),
        );
        let name = self.request_name(context, context.is_rollback);
        let description = format!("create OpsRequest {name}");
        let address =
            ObjectAddress { resource: self.generation.ops_requests(), namespace: target.namespace().into(), name };
        Action::start(Write::create(address, body, description))
    }

    /// Reports the state of a request that has not ended.
    fn follow(&self, context: &AttemptContext<'_>, request: &OpsRequest, changed: &[String]) -> Action {
        let title = format!("OpsRequest {}", request.name());
        if request.status.phase.is_empty() {
            return Action::AwaitPickup(TargetState::Stale(format!("the controller has not seen {title}")));
        }
        if request.status.phase == "Pending" {
            return Action::AwaitPickup(TargetState::Working(Wait::new(
                Reason::InProgress,
                format!("{title} is queued"),
            )));
        }
        // With one pod failed and the others pending, a request never ends. But in a rollback or a repair, the failed
        // pod is left over from the earlier failure.
        if !context.is_rollback
            && !context.is_repair
            && let Some(failure) = failed_pod(request)
        {
            return Action::faulty(Reason::PodFaulty, format!("{title}: {failure}"));
        }
        let components = self.component_progress(Some(request), changed);
        let counts: Vec<_> =
            components.iter().map(|(name, progress)| format!("{name} {}/{}", progress.done, progress.total)).collect();
        Action::working(format!("{title} is running: {}", counts.join(", ")))
    }

    /// Reports the state of a Cluster whose spec has the wanted versions.
    fn confirm(&self) -> Action {
        if self.is_stale() {
            let message = format!("{}: its controller has not yet seen the latest change", self.title);
            return Action::Report(TargetState::Stale(message));
        }
        match self.cluster.status.phase.as_str() {
            // The Cluster's instance counts as starting until the Cluster and its Components are running.
            "Running" | "Updating" => Action::done(self.instances()),
            phase => Action::working(format!("{} is {phase}", self.title)),
        }
    }

    /// The progress of each changed component, or of all components if none changes.
    fn component_progress(&self, request: Option<&OpsRequest>, changed: &[String]) -> Vec<(&str, Progress)> {
        let count = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
        let mut progress = Vec::new();
        for component in
            self.components.iter().filter(|component| changed.is_empty() || changed.contains(&component.name))
        {
            let reported = request.and_then(|request| request.status.components.get(&component.name));
            let pods = reported.map(|reported| reported.progress_details.as_slice()).unwrap_or_default();
            let done = count(pods.iter().filter(|pod| pod.status == "Succeed").count());
            progress
                .push((component.name.as_str(), Progress { done, total: component.replicas.max(count(pods.len())) }));
        }
        progress
    }
}

/// A message about the first pod that the request reports as failed.
fn failed_pod(request: &OpsRequest) -> Option<String> {
    let mut details = request.status.components.values().flat_map(|component| &component.progress_details);
    let ProgressDetail { object_key, message, .. } = details.find(|detail| detail.status == "Failed")?;
    Some(format!("{object_key} has failed: {message}"))
}

/// Reports a request that has ended without success.
fn report_failure(request: &OpsRequest) -> Action {
    let conditions = &request.status.conditions;
    let rejection = conditions.if_false("Validated");
    let condition = rejection.or(conditions.get("Failed")).or(conditions.get("Aborted"));
    let reason = if rejection.is_some() { Reason::Refused } else { Reason::OperatorFailed };
    let cause =
        failed_pod(request).or(condition.map(ToString::to_string)).unwrap_or("its status gives no reason".into());
    Action::faulty(reason, format!("OpsRequest {} is {}: {cause}", request.name(), request.status.phase))
}
