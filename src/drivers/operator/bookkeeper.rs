//! Driver `bookkeeper`. It sets `spec.version`, and leaves the pods and the StatefulSet to the operator.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    domain::{
        health::{Instance, InstanceState},
        reconcile::target_status::{TargetStatus, VersionPosition},
        spec::rollout::Capabilities,
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{VersionChange, attempt::Progress, progress::TargetState},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, Observation, ObserveContext, TargetObject,
        common::{
            annotations::{Annotations, field_manager},
            owners,
            target_ref::{TargetRef, namespaced_driver},
        },
        or_invalid,
    },
    k8s::{
        error::ApiError,
        rbac::Permission,
        resources::custom::{Condition, Conditions, custom_resource, parts},
        write::Write,
    },
    schema::text::FieldError,
};

const KIND: &str = "BookkeeperCluster";
/// What a failed version is recorded under.
const PART: &str = "version";

custom_resource!(BookkeeperCluster("bookkeeper.pravega.io", "v1alpha1", "bookkeeperclusters") { spec: Spec, status: Status });

parts! {
    Spec { version: String }
    Status { current_version: String, version_history: Vec<String>, replicas: u32, ready_replicas: u32, conditions: Conditions }
}

namespaced_driver! {
    pub struct BookkeeperDriver {}
}

#[async_trait(?Send)]
impl Driver for BookkeeperDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        self.here().validate()?;
        if to.major_minor().is_none()
            || to.as_str().split('-').next().is_some_and(|number| number.split('.').count() < 3)
        {
            return Err(FieldError::in_version(format!(
                "the operator takes only versions that start as x.y.z, and {to} does not"
            )));
        }
        Ok(())
    }

    fn target(&self) -> TargetObject {
        self.here().target("bookkeeper.pravega.io/v1alpha1", KIND)
    }

    fn target_ref(&self) -> Option<TargetRef<'_>> {
        Some(self.here())
    }

    fn identity(&self) -> Value {
        let Self { namespace, name, selector } = self;
        json!({"namespace": namespace, "name": name, "selector": selector})
    }

    fn permissions(&self) -> Vec<Permission> {
        self.here().permissions(&["list", "watch", "patch"], "bookkeeper.pravega.io", "bookkeeperclusters")
    }

    /// Longer than the operator's own, since only its verdict opens the way back.
    fn default_deadline(&self) -> Duration {
        Duration::from_mins(15)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { pausable: false, ..Capabilities::default() }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        let title = self.here().title(KIND);
        let found = self.here().find::<BookkeeperCluster>(reader).await?;
        Ok(or_invalid(found.and_then(|cluster| {
            Ok(BookkeeperObservation { annotations: Annotations::read(&cluster.metadata)?, cluster, title })
        })))
    }
}

struct BookkeeperObservation {
    cluster: Arc<BookkeeperCluster>,
    title: String,
    annotations: Annotations<()>,
}

/// The operator's state machine.
#[derive(Clone, Copy)]
enum OperatorState<'a> {
    Idle,
    Upgrading,
    UpgradeFailed(&'a Condition),
    RollingBack,
    RollbackFailed(&'a Condition),
}

impl BookkeeperObservation {
    fn operator_state(&self) -> OperatorState<'_> {
        let conditions = &self.cluster.status.conditions;
        match conditions.if_true("Error") {
            Some(error) if error.reason == "RollbackFailed" => OperatorState::RollbackFailed(error),
            // The error stays for as long as a rollback lasts.
            _ if conditions.is_true("RollbackInProgress") => OperatorState::RollingBack,
            Some(error) => OperatorState::UpgradeFailed(error),
            None if conditions.is_true("Upgrading") => OperatorState::Upgrading,
            None => OperatorState::Idle,
        }
    }

    fn is_ready(&self) -> bool {
        self.cluster.status.conditions.is_true("PodsReady")
    }

    /// The spec asks for a version that the operator has not begun on.
    fn is_pending(&self) -> bool {
        matches!(self.operator_state(), OperatorState::Idle)
            && self.cluster.spec.version != self.cluster.status.current_version
    }

    /// The one version that the operator rolls back to.
    fn rollback_version(&self) -> &str {
        self.cluster.status.version_history.last().unwrap_or(&self.cluster.status.current_version)
    }

    fn not_ready_reason(&self) -> Option<String> {
        let status = &self.cluster.status;
        let why = match self.operator_state() {
            OperatorState::UpgradeFailed(error) | OperatorState::RollbackFailed(error) => error.to_string(),
            OperatorState::Upgrading => format!("its operator is upgrading it to {}", self.cluster.spec.version),
            OperatorState::RollingBack => format!("its operator is rolling it back to {}", self.rollback_version()),
            OperatorState::Idle if !self.is_ready() => {
                format!("{} of {} pods are ready", status.ready_replicas, status.replicas)
            }
            OperatorState::Idle if self.is_pending() => {
                format!("its operator has not begun on {}", self.cluster.spec.version)
            }
            OperatorState::Idle => return None,
        };
        Some(format!("{}: {why}", self.title))
    }

    fn set(&self, version: &str, marks: &Annotations<()>) -> Write {
        let mut body = json!({"spec": {"version": version}});
        if *marks != self.annotations {
            body["metadata"] = json!({"annotations": marks.merge_patch()});
        }
        Write::merge(self.cluster.as_ref(), body, format!("set spec.version to {version}"))
    }

    fn manager(&self) -> Option<String> {
        field_manager(&self.cluster.metadata, &["f:spec", "f:version"])
    }

    /// The operator only counts its ready pods, so a pod that is down looks like one that was added.
    fn instances(&self) -> Vec<Instance> {
        let status = &self.cluster.status;
        let is_down = status.replicas > 0 && status.ready_replicas == 0 && !self.is_ready();
        let state = match self.not_ready_reason() {
            None => InstanceState::Ready,
            Some(why) if is_down || status.conditions.is_true("Error") => InstanceState::Failing(why),
            Some(why) => InstanceState::Starting(why),
        };
        vec![Instance::named(&self.title, state)]
    }

    fn open_way_back(&self, goal: &AttemptContext<'_>) -> Action {
        let mut marks = self.annotations.clone();
        marks.set_failed(PART, goal, true);
        match self.operator_state() {
            OperatorState::Upgrading => Action::AwaitPreparation(Wait::new(
                Reason::InProgress,
                format!("{}: its operator takes a rollback only once it has given up", self.title),
            )),
            OperatorState::Idle if !self.is_pending() => {
                Action::TargetGone(Wait::new(Reason::Refused, self.no_way_back()))
            }
            _ => Action::start(self.set(goal.from.as_str(), &marks)),
        }
    }

    fn no_way_back(&self) -> String {
        format!(
            "{} runs {}, and its operator goes back only from a failed upgrade",
            self.title, self.cluster.status.current_version
        )
    }

    fn follow(&self, wanted: &str) -> Action {
        let Some(why) = self.not_ready_reason() else { return Action::done(self.instances()) };
        match self.operator_state() {
            OperatorState::RollbackFailed(_) => Action::faulty(Reason::OperatorFailed, why),
            OperatorState::UpgradeFailed(_) if wanted != self.rollback_version() => {
                Action::faulty(Reason::OperatorFailed, why)
            }
            // There is no observedGeneration, but an operator that runs would have begun.
            OperatorState::Idle if self.is_pending() && self.is_ready() => Action::AwaitPickup(TargetState::Stale(why)),
            OperatorState::Idle if self.is_pending() => {
                Action::AwaitPickup(TargetState::Working(Wait::new(Reason::InProgress, why)))
            }
            OperatorState::Idle if self.cluster.status.ready_replicas > 0 => Action::done(self.instances()),
            _ => Action::working(why),
        }
    }
}

impl Observation for BookkeeperObservation {
    fn status(&self, to: &Version, _: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let (spec, status, state) = (&self.cluster.spec, &self.cluster.status, self.operator_state());
        if status.current_version.is_empty() {
            return Err(Wait::new(
                Reason::StaleStatus,
                format!("{}: its operator has not reported a version", self.title),
            ));
        }
        let (set_to, current) = (Version::from(spec.version.as_str()), Version::from(status.current_version.as_str()));
        let returns = matches!(state, OperatorState::UpgradeFailed(_) | OperatorState::RollingBack)
            && to.as_str() == self.rollback_version();
        let position = match state {
            OperatorState::Idle if set_to == *to && current == *to => VersionPosition::Arrived,
            OperatorState::Idle | OperatorState::Upgrading if set_to == *to => {
                VersionPosition::Moving { since: status.conditions.since("Upgrading").filter(|_| !self.is_pending()) }
            }
            _ if set_to == *to => VersionPosition::Partway { since: None },
            _ => VersionPosition::OtherVersion,
        };
        let blocker = match state {
            OperatorState::RollbackFailed(_) => Some(Wait::new(
                Reason::RollbackFailed,
                format!("{} needs repair by hand", self.not_ready_reason().unwrap_or_default()),
            )),
            _ if returns => None,
            OperatorState::UpgradeFailed(_) => Some(Wait::new(
                Reason::Unhealthy,
                format!("{} has to go back to {} first", self.title, self.rollback_version()),
            )),
            OperatorState::Idle if current.is_after(to) => Some(Wait::new(Reason::Invalid, self.no_way_back())),
            // An edit now would wait, and start by itself at any hour.
            _ => self.not_ready_reason().map(|why| Wait::new(Reason::Unhealthy, why)),
        };
        Ok(TargetStatus {
            uid: self.cluster.uid().unwrap_or_default(),
            from: if returns { set_to.clone() } else { current.clone() },
            instances: Some(self.instances()),
            set_by: self.manager(),
            unhealthy: self
                .not_ready_reason()
                .map(|why| Wait::new(Reason::Unhealthy, why))
                .filter(|wait| blocker.as_ref() != Some(wait) || position == VersionPosition::Arrived),
            blockers: blocker.into_iter().collect(),
            failure_annotation: self.annotations.failed.get(PART).cloned(),
            set_to,
            is_previous_version: returns,
            ..TargetStatus::healthy(position, &current)
        })
    }

    fn next(&self, goal: &AttemptContext<'_>) -> (Action, Progress) {
        let (status, set_to) = (&self.cluster.status, self.cluster.spec.version.as_str());
        let wanted = if goal.is_rollback { goal.from } else { goal.to }.as_str();
        let step = match goal.plan::<()>(self.cluster.metadata.uid.as_deref(), &self.title) {
            Err(why) => Action::gone(why),
            Ok(()) if set_to == wanted => self.follow(wanted),
            Ok(()) if !goal.has_started && !goal.is_rollback => Action::start(self.set(wanted, &self.annotations)),
            Ok(()) if !goal.has_started && set_to == goal.to.as_str() => self.open_way_back(goal),
            Ok(()) => Action::reverted(self.manager(), &format!("the version to {set_to}"), &self.title),
        };
        // The operator writes its count of updated pods as the message.
        let moving = ["RollbackInProgress", "Upgrading"].into_iter().find_map(|kind| status.conditions.if_true(kind));
        let done = if matches!(step, Action::Report(TargetState::Done { .. })) {
            Some(status.replicas)
        } else {
            moving.and_then(|it| it.message.parse().ok())
        };
        (step, Progress { done: done.unwrap_or(0).min(status.replicas), total: status.replicas })
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(&self.cluster.metadata, &self.title)
    }

    fn cleanup(&self, goal: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        goal.plan::<()>(self.cluster.metadata.uid.as_deref(), &self.title).ok()?;
        if self.is_pending() && self.cluster.spec.version == goal.to.as_str() {
            return (!goal.is_adopted)
                .then(|| CleanupAction::write(self.set(&self.cluster.status.current_version, &self.annotations)));
        }
        // In any other state the operator's webhook refuses an edit, and its condition is the record.
        let (body, description) = self
            .annotations
            .cleanup_patch(PART, goal, failed)
            .filter(|_| matches!(self.operator_state(), OperatorState::Idle))?;
        Some(CleanupAction::write(Write::merge(self.cluster.as_ref(), body, description)))
    }
}
