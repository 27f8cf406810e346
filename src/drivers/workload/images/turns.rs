//! Each workload's turn in an attempt: whether it has been written to, and what its own driver wants next.

use serde::Deserialize;

use super::{
    assessment::WorkloadAssessment,
    observation::AppObservation,
    plan::{self, AppPlan, PlanPurpose, WorkloadPlan},
    workload::AppWorkload,
    writes::ImageWriteRecord,
};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::wait::{Reason, Wait},
        upgrade::{
            attempt::Progress,
            progress::{PodsByRevision, TargetState},
        },
    },
    drivers::{
        Action, AttemptContext,
        common::{container::PlanDirection, image},
        contract::SavedPlanError,
    },
};

/// Where a workload is in the attempt's current direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TurnState {
    /// The workload has its images already, and is only verified.
    Unchanged,
    /// The workload's images have yet to be written.
    Pending,
    Written,
}

/// One workload's part in an attempt.
pub struct Turn<'a> {
    pub workload: &'a AppWorkload,
    pub plan: WorkloadPlan,
    pub state: TurnState,
    /// The workload has joined the app since the attempt began, so preflight has not seen it.
    has_joined: bool,
}

impl AppPlan {
    pub fn of(context: &AttemptContext<'_>) -> Result<Self, SavedPlanError> {
        Self::deserialize(context.saved_plan).map_err(SavedPlanError::Unreadable)
    }
}

impl AppObservation {
    /// The turns in the order in which they are taken. A workload that is gone has none, and one that has joined the
    /// app goes last. An automatic rollback has turns only for the workloads that have moved.
    pub fn turns(&self, plan: &AppPlan, context: &AttemptContext<'_>) -> Result<Vec<Turn<'_>>, Wait> {
        let mut workloads: Vec<_> = self.workloads.iter().collect();
        workloads.sort_by_cached_key(|workload| {
            plan.workloads.iter().position(|entry| entry.id == workload.id).unwrap_or(usize::MAX)
        });
        if context.is_rollback {
            workloads.reverse();
        }
        let mut turns = Vec::new();
        for workload in workloads {
            let (own_plan, has_joined) = match plan.entry_for(workload) {
                Some(entry) => (entry.clone(), false),
                None if plan.purpose == PlanPurpose::Undo => continue,
                None => (self.plan_for_joined(workload, plan, context)?, true),
            };
            let mut turn = Turn { workload, plan: own_plan, state: TurnState::Unchanged, has_joined };
            if turn.is_written(context) {
                turn.state = TurnState::Written;
            } else if context.is_rollback && !turn.has_moved(context) {
                continue;
            } else if context.is_rollback || turn.plan.needs_write {
                turn.state = TurnState::Pending;
            }
            turns.push(turn);
        }
        Ok(turns)
    }

    /// The stored plan cannot change, so the plan of a workload that has joined is kept in its annotation.
    fn plan_for_joined(
        &self,
        workload: &AppWorkload,
        plan: &AppPlan,
        context: &AttemptContext<'_>,
    ) -> Result<WorkloadPlan, Wait> {
        if let Some(annotation) = workload.annotation.as_ref().filter(|upgrade| upgrade.attempt == *context.attempt) {
            return WorkloadPlan::new(workload, &annotation.plan, true);
        }
        let mut own_plan = WorkloadAssessment::new(workload, context.to, self.is_hop, None)?.plan;
        if !own_plan.needs_write {
            own_plan.images = plan.images_of(workload);
        }
        Ok(own_plan)
    }

    /// The pods of a workload that waits for its turn are neither the attempt's progress nor its crashes.
    pub fn pods_of_written_workloads(&self, context: &AttemptContext<'_>) -> Option<PodsByRevision> {
        let turns = self.turns(&AppPlan::of(context).ok()?, context).ok()?;
        let mut all = PodsByRevision { updated: Vec::new(), old: 0 };
        for turn in turns.iter().filter(|turn| turn.state == TurnState::Written && turn.workload.object.wants_pods()) {
            let pods = turn.workload.observation.pods(context)?;
            all.updated.extend(pods.updated);
            all.old += pods.old;
        }
        Some(all)
    }
}

impl Turn<'_> {
    fn record(&self, context: &AttemptContext<'_>, direction: PlanDirection) -> Option<ImageWriteRecord> {
        ImageWriteRecord::find(context.results, self.workload, direction)
    }

    /// Whether the observation is from after the write of the attempt's current direction.
    fn is_written(&self, context: &AttemptContext<'_>) -> bool {
        let workload = self.workload;
        let is_annotated = workload.annotation.as_ref().is_some_and(|annotation| {
            annotation.attempt == *context.attempt && annotation.is_rollback == context.is_rollback
        });
        let is_recorded = self.record(context, PlanDirection::of(context)).is_some_and(|record| {
            record.uid == workload.uid()
                && record.replaced_resource_version != workload.object.metadata().resource_version
        });
        let is_written_by_others = context.is_watch_only || (context.is_adopted && !self.has_joined);
        is_annotated || is_recorded || (is_written_by_others && self.plan.needs_write && !context.is_rollback)
    }

    /// Whether this attempt has written to the workload, or the workload has new images from an earlier attempt.
    pub fn has_moved(&self, context: &AttemptContext<'_>) -> bool {
        let workload = self.workload;
        let mut records = [PlanDirection::Forward, PlanDirection::Rollback]
            .into_iter()
            .filter_map(|direction| self.record(context, direction));
        let has_new_images = plan::previous_version(workload, &self.plan.images, context.to).is_some()
            && workload.containers().has_planned_images(&self.plan.images, PlanDirection::Forward);
        workload.annotation.as_ref().is_some_and(|annotation| annotation.attempt == *context.attempt)
            || records.any(|record| record.uid == workload.uid())
            || has_new_images
    }

    /// Calls `ask` with the context that the workload's own driver would have.
    pub fn with_context<T>(&self, context: &AttemptContext<'_>, ask: impl FnOnce(&AttemptContext<'_>) -> T) -> T {
        ask(&AttemptContext {
            target_uid: &self.plan.uid,
            saved_plan: &self.plan.saved_plan(),
            has_started: self.state == TurnState::Written,
            ..*context
        })
    }

    /// The workload's status relative to the version that the plan gives it.
    pub fn status(&self, context: &AttemptContext<'_>) -> Result<TargetStatus, Wait> {
        let version = self.workload.containers().version(&self.plan.images.main.image, &[context.to]);
        self.workload.status(&version, None)
    }

    /// The workload's next action. That of a pending workload is its start write, unless someone else has changed it.
    pub fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        if self.state == TurnState::Unchanged {
            return (self.verify(context), Progress::default());
        }
        let (action, progress) = self.with_context(context, |context| self.workload.observation.next(context));
        let action = match action {
            Action::Start(_) if context.has_started && !context.is_rollback => {
                self.outside_change(context).unwrap_or(action)
            }
            Action::Report(TargetState::Working(_)) if !self.workload.object.wants_pods() => Action::done(Vec::new()),
            Action::Report(TargetState::Done { instances }) => Action::done(self.workload.name_missing_pods(instances)),
            other => other,
        };
        (action, progress)
    }

    /// The state of a workload that the attempt does not write to.
    fn verify(&self, context: &AttemptContext<'_>) -> Action {
        let containers = self.workload.containers();
        if !containers.has_planned_images(&self.plan.images, PlanDirection::Forward) {
            return containers.report_reverted(&self.plan.images, PlanDirection::Forward);
        }
        let status = match self.status(context) {
            Ok(status) => status,
            Err(wait) => return Action::TargetGone(wait),
        };
        match (status.unhealthy, status.position) {
            (Some(wait), _) if wait.reason.is_unknown() => Action::Report(TargetState::Stale(wait.message)),
            (_, VersionPosition::Partway { .. } | VersionPosition::Moving { .. }) => {
                Action::working(format!("{}: a pod still runs {}", self.workload.title, status.running))
            }
            _ => Action::done(status.instances.unwrap_or_default()),
        }
    }

    /// Reports a change that someone else has made to a pending workload, and that its write would overwrite.
    fn outside_change(&self, context: &AttemptContext<'_>) -> Option<Action> {
        let workload = self.workload;
        let containers = workload.containers();
        if containers.has_planned_images(&self.plan.images, PlanDirection::Forward) {
            return None;
        }
        if self.record(context, PlanDirection::Forward).is_some_and(|record| record.uid != workload.uid()) {
            let message = format!(
                "{} was deleted and created again with the image {}; fleetup will not overwrite it, so change it at its source",
                workload.title, containers.main.image
            );
            return Some(Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, message))));
        }
        (workload.images() != self.plan.found)
            .then(|| containers.report_reverted(&self.plan.images, PlanDirection::Rollback))
    }

    /// Why a pending workload must not get a new version now. Preflight's verdict may be hours old.
    pub fn start_blocker(&self, context: &AttemptContext<'_>) -> Option<Wait> {
        let status = match self.status(context) {
            Ok(status) => status,
            Err(wait) => return Some(wait),
        };
        let unseen = if self.has_joined { self.blocker_of_joined(&status, context) } else { None };
        let unhealthy = status.unhealthy.filter(|_| !context.is_repair);
        status.blockers.into_iter().next().or(unseen).or(unhealthy)
    }

    /// The rules that only preflight can apply in full, because they need the fleet file or a dry run.
    fn blocker_of_joined(&self, status: &TargetStatus, context: &AttemptContext<'_>) -> Option<Wait> {
        if status.position != VersionPosition::OtherVersion {
            return None;
        }
        let loses_digest =
            self.plan.images.changes().any(|change| {
                image::digest(&change.previous_image).is_some() && image::digest(&change.image).is_none()
            });
        let problem = if status.set_to.is_after(context.to) && !context.from.is_after(context.to) {
            format!("runs {}, which is later than {}", status.set_to, context.to)
        } else if loses_digest && !self.workload.may_unpin {
            "would lose the digest of its image".to_owned()
        } else {
            return self.workload.owner_blocker();
        };
        let message = format!(
            "{} has joined the app during the upgrade, and {problem}; set its image yourself, or take its labels away",
            self.workload.title
        );
        Some(Wait::new(Reason::Invalid, message))
    }

    /// Why the workload is broken, which is more than having a pod that is starting.
    pub fn outage(&self, context: &AttemptContext<'_>) -> Option<String> {
        let instances = self.status(context).ok()?.instances?;
        let failing = instances.iter().find(|instance| matches!(instance.state, InstanceState::Failing(_)));
        let unready = if instances.iter().any(Instance::is_ready) { None } else { instances.first() };
        failing.or(unready)?.unready_reason().map(String::from)
    }
}
