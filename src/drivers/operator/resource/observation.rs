//! Any object, and what the user's expressions say about it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ResourceDriver, expression::CelScope, field::FieldPath};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            names::{short_hash, short_list},
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{VersionChange, attempt::Progress, orphan::OrphanEvidence, progress::TargetState},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Observation,
        common::{
            annotations::{Annotations, field_manager},
            owners,
            target_ref::{not_served, scope_mistake},
        },
    },
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, Reader},
        resources::pods,
        write::Write,
    },
};

/// The plan and its undo: the field's text after and before.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct ResourcePlan {
    previous: String,
    value: String,
    /// Only in the mark: a hash of the status that the write found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    status: Option<String>,
}

pub struct ResourceObservation {
    settings: ResourceDriver,
    resource: ApiResource,
    object: Arc<DynamicObject>,
    title: String,
    field: FieldPath,
    /// The field's text now, and as this hop wants it.
    found: String,
    wanted: String,
    scope: CelScope,
    /// Those that `podLabel` finds.
    pods: Vec<Instance>,
    annotations: Annotations<ResourcePlan>,
}

/// What the expressions say, towards one version.
struct Evaluation {
    running: Version,
    is_ready: bool,
    is_done: bool,
}

fn seen(holder: &Value) -> Option<i64> {
    holder["observedGeneration"].as_i64().or_else(|| holder["observedGeneration"].as_str()?.parse().ok())
}

/// Where only its conditions say what they describe, those about an earlier spec must not count.
fn without_old_conditions(object: &DynamicObject) -> Value {
    let mut value = json!(object);
    if seen(&value["status"]).is_none()
        && let Some(Value::Array(conditions)) = value.pointer_mut("/status/conditions")
    {
        conditions.retain(|condition| seen(condition).is_none() || seen(condition) >= object.metadata.generation);
    }
    value
}

impl ResourceObservation {
    pub async fn read(
        settings: &ResourceDriver,
        reader: &mut Reader,
        to: &Version,
    ) -> Result<Result<Self, String>, ApiError> {
        let (place, kinds) = (settings.here(), reader.discover(&settings.api_version).await?);
        let resource = match kinds.iter().find(|(resource, _)| resource.kind == *settings.kind) {
            Some((resource, is_namespaced)) if *is_namespaced == place.namespace.is_some() => resource.clone(),
            Some((_, is_namespaced)) => return Ok(Err(scope_mistake(&settings.kind, *is_namespaced))),
            None => {
                let known = short_list(kinds.iter().map(|(resource, _)| &resource.kind));
                return Ok(Err(format!(
                    "{}. That version has: {known}",
                    not_served(&settings.kind, &settings.api_version)
                )));
            }
        };
        let found = place.find_dynamic(&resource, reader).await?;
        let pods = match &settings.pod_label {
            Some(label) => {
                reader.list::<Pod>(place.namespace(), Filter::Labels(format!("{label}={}", place.name()))).await?
            }
            None => Vec::new(),
        };
        Ok(found.and_then(|object| {
            let (title, field) = (place.title(&settings.kind), FieldPath::parse(&settings.field)?);
            Ok(Self {
                found: field
                    .read(&object.data)
                    .map_err(|why| format!("{title} has no field {}: {why}", settings.field))?
                    .into(),
                wanted: settings.value.as_deref().unwrap_or(to.as_str()).into(),
                scope: CelScope::new(&without_old_conditions(&object), &json!(pods)),
                pods: pods::instances(&pods, 0),
                annotations: Annotations::read(&object.metadata).map_err(|why| format!("{title}: {why}"))?,
                settings: settings.clone(),
                resource,
                object,
                title,
                field,
            })
        }))
    }

    fn status_hash(&self) -> String {
        short_hash(&self.object.data["status"].to_string())
    }

    /// Why the status says nothing about the present spec. Each sign that there is must agree.
    fn staleness(&self, to: &Version) -> Option<String> {
        let (status, generation) = (&self.object.data["status"], self.object.metadata.generation.unwrap_or_default());
        let observed = seen(status).or_else(|| status["conditions"].as_array()?.iter().filter_map(seen).max());
        let mark = self.annotations.upgrade.as_ref().filter(|_| observed.is_none() && self.settings.observed.is_none());
        let is_unchanged = mark.is_some_and(|mark| mark.saved.status == Some(self.status_hash()));
        let by_user = self
            .settings
            .observed
            .as_ref()
            .map_or(Ok(true), |source| self.scope.truth("observed", source, to.as_str()));
        match by_user {
            Ok(true) if !is_unchanged && observed.is_none_or(|observed| observed >= generation) => None,
            Ok(_) => Some(format!("{}: its controller has not yet seen the latest change", self.title)),
            Err(why) => Some(format!("{}: {why}", self.title)),
        }
    }

    fn verdict(&self, to: &Version) -> Result<Evaluation, String> {
        let (settings, scope) = (&self.settings, &self.scope);
        let running = scope.text("running", &settings.running, to.as_str())?;
        // Flux, for one, adds build metadata of its own to a chart's version.
        let has_build = self.found.contains('+') || to.as_str().contains('+');
        let running = if has_build { &running } else { running.split('+').next().unwrap_or_default() };
        // It may be easier to name the whole of what the field held.
        let running = self.version_in(running, to).unwrap_or(running.into());
        let is_ready = scope.truth("ready", &settings.ready, to.as_str())?;
        Ok(Evaluation {
            is_done: running == *to && is_ready && scope.truth("done", &settings.done, to.as_str())?,
            running,
            is_ready,
        })
    }

    /// The version in a text that has the shape of `value`.
    fn version_in(&self, text: &str, to: &Version) -> Option<Version> {
        let (before, after) = self.wanted.rsplit_once(to.as_str())?;
        let version = text.strip_prefix(before)?.strip_suffix(after)?;
        Some(if to.is_same(version) { to.clone() } else { version.into() })
    }

    /// Whether writing `value` would change more of the field than its version.
    fn other_shape(&self, to: &Version) -> Option<String> {
        let is_alike = match self.version_in(&self.found, to) {
            Some(version) if self.settings.value.is_some() && !version.is_safe_to_interpolate() => false,
            Some(version) => !version.loses_variant_to(to),
            None => false,
        };
        let (title, field, found, wanted) = (&self.title, &self.settings.field, &self.found, &self.wanted);
        (!is_alike).then(|| {
            format!(
                "{title} has {found} in {field}, and {wanted} would change more than the version; make `value` fit it"
            )
        })
    }

    /// `is_new` is whether the field would get a text that it has not had before.
    fn blockers(&self, to: &Version, is_new: bool) -> Vec<Wait> {
        let unknown = |why| Wait::new(Reason::CheckUnknown, format!("{}: {why}", self.title));
        // After the write it would be too late to mend, since an attempt keeps its settings.
        let mut waits: Vec<_> =
            self.scope.truth("failed", &self.settings.failed, to.as_str()).err().map(unknown).into_iter().collect();
        waits.extend(self.other_shape(to).filter(|_| is_new).map(|why| Wait::new(Reason::Invalid, why)));
        for requirement in &self.settings.requires {
            match self.scope.truth("requires", &requirement.rule, to.as_str()) {
                Ok(true) => {}
                Ok(false) => waits.push(Wait::new(Reason::Invalid, format!("{}: {}", self.title, requirement.message))),
                Err(why) => waits.push(unknown(why)),
            }
        }
        waits
    }

    /// Adds `onRetry` to the opening write, if the controller has given up on the version that it leads to.
    fn ask_to_retry(&self, body: &mut Value, goal: &AttemptContext<'_>) {
        let to = if goal.is_rollback { goal.from } else { goal.to };
        let has_failed = self.scope.truth("failed", &self.settings.failed, to.as_str()) == Ok(true);
        let Some(retry) = self.settings.on_retry.as_ref().filter(|_| has_failed) else { return };
        for key in &retry.annotations {
            body["metadata"]["annotations"][&**key] = format!("{}-{to}", goal.attempt).into();
        }
        if !goal.is_rollback {
            json_patch::merge(body, &json!(retry.patch));
        }
    }

    fn manager(&self) -> Option<String> {
        field_manager(&self.object.metadata, &self.field.managed_path().iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn follow(&self, goal: &AttemptContext<'_>) -> Action {
        let to = if goal.is_rollback { goal.from } else { goal.to };
        if let Some(why) = self.staleness(to) {
            // Flux, for one, has seen a change and holds observedGeneration back for as long as it cannot apply it.
            let mut conditions = self.object.data["status"]["conditions"].as_array().into_iter().flatten();
            let is_at_work = conditions.any(|it| seen(it).is_some() && seen(it) >= self.object.metadata.generation);
            return if is_at_work {
                Action::working(format!("{} is not done{}", self.title, self.complaint()))
            } else {
                Action::Report(TargetState::Stale(why))
            };
        }
        let verdict = self.verdict(goal.to).and_then(|verdict| match goal.is_rollback {
            true => Ok(Evaluation {
                is_done: to.is_same(verdict.running.as_str())
                    && verdict.is_ready
                    && self.scope.truth("done", &self.settings.done, to.as_str())?,
                ..verdict
            }),
            false => Ok(verdict),
        });
        match (self.scope.truth("failed", &self.settings.failed, to.as_str()), verdict) {
            (Ok(true), _) => {
                Action::faulty(Reason::OperatorFailed, format!("{}: `failed` is true{}", self.title, self.complaint()))
            }
            (Err(why), _) | (_, Err(why)) => Action::Report(TargetState::Stale(format!("{}: {why}", self.title))),
            (_, Ok(verdict)) if verdict.is_done => Action::done(self.pods.clone()),
            (_, Ok(verdict)) => {
                Action::working(format!("{} runs {}, and is not done{}", self.title, verdict.running, self.complaint()))
            }
        }
    }

    /// Its pods, and the object itself, which is `unwell` by the user's expressions.
    fn parts(&self, unwell: Option<&Wait>, to: &Version) -> Vec<Instance> {
        let has_failed = || self.scope.truth("failed", &self.settings.failed, to.as_str()) == Ok(true);
        let state = match unwell {
            None => InstanceState::Ready,
            Some(wait) if self.is_reconciling() && !has_failed() => InstanceState::Starting(wait.message.clone()),
            Some(wait) => InstanceState::Failing(wait.message.clone()),
        };
        self.pods.iter().cloned().chain([Instance::named(&self.title, state)]).collect()
    }

    /// Whether its controller is at work, by the usual conditions or by a pod that is starting.
    fn is_reconciling(&self) -> bool {
        let says_so = |condition: &Value| match condition["type"].as_str() {
            Some("Reconciling" | "Progressing") => condition["status"] == "True",
            Some("Ready") => condition["status"] == "Unknown",
            _ => false,
        };
        let status = &self.object.data["status"];
        let conditions = || status["conditions"].as_array().into_iter().flatten();
        // Flux goes on reconciling after a failure.
        let has_error = conditions().any(|it| it["type"] == "Ready" && it["status"] == "False");
        (conditions().any(says_so) && !has_error)
            || status["health"]["status"] == "Progressing"
            || self.pods.iter().any(|pod| matches!(pod.state, InstanceState::Starting(_)))
    }

    /// The object's own words, where it follows the convention.
    fn complaint(&self) -> String {
        let conditions = self.object.data["status"]["conditions"].as_array().into_iter().flatten();
        let mut ready =
            conditions.filter(|it| (it["type"] == "Ready" && it["status"] != "True") || it["type"] == "NotReady");
        ready.find_map(|it| it["message"].as_str()).map(|message| format!(": {message}")).unwrap_or_default()
    }
}

impl Observation for ResourceObservation {
    fn status(&self, to: &Version, last_move: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let verdict =
            self.verdict(to).map_err(|why| Wait::new(Reason::CheckUnknown, format!("{}: {why}", self.title)))?;
        let unfinished = self.annotations.upgrade.as_ref().filter(|mark| !mark.back && mark.saved.value == self.found);
        let recorded = last_move
            .filter(|last| last.from == *to)
            .and_then(|last| ResourcePlan::deserialize(&*last.saved_plan).ok());
        // Going back restores the text exactly.
        let restored = recorded.filter(|saved| saved.value == self.found).map(|saved| saved.previous);
        let (is_restored, value) = (restored.is_some(), restored.unwrap_or(self.wanted.clone()));
        let (is_set, stale) = (self.found == value, self.staleness(to));
        let set_to =
            self.version_in(&self.found, to).filter(Version::is_safe_to_interpolate).unwrap_or(verdict.running.clone());
        let position = match is_set {
            false => VersionPosition::OtherVersion,
            true if verdict.running == *to => VersionPosition::Arrived,
            true => VersionPosition::Moving { since: unfinished.map(|mark| mark.started_at) },
        };
        let previous = match unfinished {
            _ if !is_set => self.found.clone(),
            Some(mark) => mark.saved.previous.clone(),
            None => self.wanted.replace(to.as_str(), verdict.running.as_str()),
        };
        let failed = self.annotations.failed.get(&*self.settings.field);
        let is_well = verdict.is_ready && (verdict.is_done || !is_set) && (is_set || set_to == verdict.running);
        let unwell = (!is_well)
            .then(|| Wait::new(Reason::Unhealthy, format!("{} is not ready{}", self.title, self.complaint())));
        Ok(TargetStatus {
            uid: self.object.uid().unwrap_or_default(),
            from: if is_set { verdict.running.clone() } else { set_to.clone() },
            instances: stale.is_none().then(|| self.parts(unwell.as_ref(), to)),
            set_by: self.manager(),
            is_previous_version: unfinished.is_some_and(|mark| mark.saved.previous == value),
            unhealthy: stale.map(|why| Wait::new(Reason::StaleStatus, why)).or(unwell),
            blockers: self.blockers(to, !is_set && !is_restored),
            failure_annotation: failed.cloned(),
            saved_plan: json!(ResourcePlan { previous, value, status: None }),
            set_to,
            ..TargetStatus::healthy(position, &verdict.running)
        })
    }

    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        self.annotations.orphan()
    }

    fn next(&self, goal: &AttemptContext<'_>) -> (Action, Progress) {
        let saved: ResourcePlan = match goal.plan(self.object.metadata.uid.as_deref(), &self.title) {
            Ok(saved) => saved,
            Err(why) => return (Action::gone(why), Progress::default()),
        };
        let (leaving, wanted) =
            if goal.is_rollback { (&saved.value, &saved.previous) } else { (&saved.previous, &saved.value) };
        let path = &self.settings.field;
        let step = match goal.has_started || self.annotations.records_start_of(goal) {
            true if self.found == *wanted => self.follow(goal),
            false if !goal.is_rollback || [leaving, wanted].contains(&&self.found) => {
                // A status that nothing has to change need not be waited for.
                let is_change = self.found != *wanted && self.staleness(goal.to).is_none();
                let mark = ResourcePlan { status: is_change.then(|| self.status_hash()), ..saved.clone() };
                let mut body = self.field.patch(&self.object.data, wanted);
                body["metadata"] = json!({"annotations": self.annotations.start_patch(path, goal, mark)});
                self.ask_to_retry(&mut body, goal);
                Action::start(Write::merge_dynamic(
                    &self.resource,
                    self.object.as_ref(),
                    body,
                    format!("set {path} to {wanted}"),
                ))
            }
            _ => Action::reverted(self.manager(), &format!("{path} to {}", self.found), &self.title),
        };
        let done = u32::from(matches!(step, Action::Report(TargetState::Done { .. })));
        (step, Progress { done, total: 1 })
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(&self.object.metadata, &self.title)
    }

    fn permissions(&self) -> Option<Vec<Permission>> {
        Some(self.settings.permissions_on(&self.resource))
    }

    fn cleanup(&self, goal: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        goal.plan::<ResourcePlan>(self.object.metadata.uid.as_deref(), &self.title).ok()?;
        let (body, description) = self
            .annotations
            .cleanup_patch(&self.settings.field, goal, failed)
            .or_else(|| owners::release_fields_patch(&self.object.metadata))?;
        Some(CleanupAction::write(Write::merge_dynamic(&self.resource, self.object.as_ref(), body, description)))
    }
}
