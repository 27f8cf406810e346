//! A Deployment or a DaemonSet with its pods, and what follows from them.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    kinds::{Rolling, RollingState},
    revisions::Revisions,
};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{
            VersionChange,
            attempt::Progress,
            orphan::OrphanEvidence,
            progress::{PodsByRevision, TargetState},
        },
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Observation, ObserveContext,
        common::{
            annotations::{Annotations, Hold},
            container::{ContainerGroup, ImagePlan, ImageSettings},
            image, owners, refused_pods,
            target_ref::TargetRef,
        },
    },
    k8s::{error::ApiError, resources::pods, write::Write},
};

/// Up to this age, a pod that is not ready may simply be starting.
const YOUNG: SignedDuration = SignedDuration::from_mins(5);

pub struct RollingObservation<K> {
    pub(super) object: Arc<K>,
    pub(super) title: String,
    pub(super) state: RollingState,
    /// Its image is the failed one, where our hold has put the old one back into the template.
    pub(super) containers: ContainerGroup,
    pub(super) has_old_template: bool,
    /// Its own, but for those that have ended or are ending.
    pub(super) pods: Vec<Arc<Pod>>,
    pub(super) annotations: Annotations<ImagePlan>,
    revisions: Revisions,
    read_at: Timestamp,
}

impl<K: Rolling> RollingObservation<K> {
    pub async fn read(
        place: TargetRef<'_>,
        settings: ImageSettings<'_>,
        context: &mut ObserveContext<'_>,
    ) -> Result<Result<Self, String>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        let object = match place.find::<K>(reader).await? {
            Ok(object) => object,
            Err(why) => return Ok(Err(why)),
        };
        let (title, shape) = (place.title(&K::kind(&())), object.shape());
        let mut pods = pods::selected(reader, place.namespace(), &shape.selector).await?;
        pods.retain(|pod| object.owns(pod) && !pods::is_terminating(pod) && !pods::has_ended(pod));
        let mut view = match Self::new(object, title, shape, pods, settings, context.to) {
            Ok(view) => view,
            Err(why) => return Ok(Err(why)),
        };
        let plan = view.annotations.upgrade.as_ref().map(|mark| &mark.saved);
        let is_explained =
            |pod: &Arc<Pod>| view.image_of(pod).is_some_and(|found| view.containers.is_known_image(found, plan));
        if !view.is_counted_as_updated() && !view.pods.iter().all(is_explained) {
            view.revisions = Box::pin(Revisions::read(view.object.as_ref(), &view.state, &view.pods, reader)).await?;
        }
        if !K::HAS_REPLICA_SETS && view.awaits_pod() {
            let cause =
                refused_pods::cause(view.object.as_ref(), &view.pods, context.timers.is_some(), reader.client());
            view.state.pod_creation_error = Box::pin(cause).await;
        }
        if context.timers.is_none() {
            view.containers.check_digest_pinning(view.object.as_ref(), context.to, reader.client()).await?;
        }
        Ok(Ok(view))
    }

    fn new(
        object: Arc<K>,
        title: String,
        shape: RollingState,
        pods: Vec<Arc<Pod>>,
        settings: ImageSettings<'_>,
        to: &Version,
    ) -> Result<Self, String> {
        let marks = Annotations::<ImagePlan>::read(object.meta()).map_err(|problem| format!("{title}: {problem}"))?;
        let written = marks.upgrade.as_ref().and_then(|mark| Some((&mark.saved, mark.wrote_previous_images()?)));
        let mut slot = ContainerGroup::find(object.meta(), &shape.template, settings, to, written, &title)?;
        let mut has_old_template = false;
        if let Some(mark) = &marks.upgrade
            && matches!(mark.hold, Some(Hold::OldTemplate { .. }))
            && shape.halt_reason.is_some()
            && slot.main.name == mark.saved.main.container
            && slot.has_planned_images(&mark.saved, true)
        {
            has_old_template = true;
            slot.use_failed_images(&mark.saved);
        }
        let (revisions, read_at) = (Revisions::default(), Timestamp::now());
        Ok(Self {
            object,
            title,
            state: shape,
            containers: slot,
            has_old_template,
            pods,
            annotations: marks,
            revisions,
            read_at,
        })
    }

    fn image_of<'a>(&'a self, pod: &'a Pod) -> Option<&'a str> {
        self.containers.image_in(self.revisions.spec_of(pod))
    }

    /// Whether its controller has a pod to create, and no other to wait for.
    fn awaits_pod(&self) -> bool {
        let is_short = usize::try_from(self.state.desired).is_ok_and(|desired| self.pods.len() < desired);
        let is_due = self.state.updated < self.state.desired && self.state.halt_reason.is_none();
        is_short || (is_due && self.pods.iter().all(|pod| pods::is_ready(pod)))
    }

    fn is_stale(&self) -> bool {
        self.state.observed_generation.is_none() || self.state.observed_generation < self.object.meta().generation
    }

    fn is_counted_as_updated(&self) -> bool {
        let is_all = !self.is_stale()
            && !self.has_old_template
            && self.state.updated >= self.state.existing.max(self.state.desired);
        is_all && usize::try_from(self.state.updated).is_ok_and(|count| count >= self.pods.len())
    }

    pub(super) fn is_updated(&self, pod: &Pod) -> bool {
        self.is_counted_as_updated() || self.containers.matches_template(self.revisions.spec_of(pod))
    }

    /// Why it is not at rest, by the rules of `kubectl rollout status` and by its pods.
    fn not_ready_reason(&self) -> Option<String> {
        let RollingState { desired, updated, available, existing, .. } = self.state;
        let ready = self.pods.iter().filter(|pod| pods::is_ready(pod)).count();
        let unready = self.pods.iter().find(|pod| !pods::is_ready(pod));
        let why = match unready {
            _ if self.is_stale() => "its controller has not yet seen the latest change".into(),
            _ if desired == 0 => "it should have no pod, so none can prove a version".into(),
            Some(pod) => pods::not_ready_reason(pod),
            None if updated < desired.max(existing) && !self.is_held() => {
                format!("{updated} of {} pods are updated", desired.max(existing))
            }
            None if available < desired || usize::try_from(desired).is_ok_and(|desired| ready < desired) => {
                format!("{available} of {desired} pods are available")
            }
            None => return None,
        };
        Some(refused_pods::with_cause(format!("{}: {why}", self.title), self.state.pod_creation_error.as_deref()))
    }

    /// Its parts, where a pod is ready only once the controller counts it as available, as after `minReadySeconds`.
    fn available_instances(&self) -> Vec<Instance> {
        let mut oldest_first: Vec<_> = self.pods.iter().collect();
        oldest_first.sort_by_key(|pod| pods::ready_since(pod));
        let mut parts = pods::instances(oldest_first, self.state.desired);
        let available = usize::try_from(self.state.available).unwrap_or(0);
        for part in parts.iter_mut().filter(|part| part.is_ready()).skip(available) {
            part.state = InstanceState::Starting(format!("{} is not available yet", part.name));
        }
        refused_pods::explain(parts, self.state.pod_creation_error.as_deref())
    }

    /// Whether all that keeps it from rest is a minority of young pods that are starting, as after scaling up.
    fn is_only_growing(&self, has_arrived: bool) -> bool {
        let is_young = |pod: &Pod| pod.creation_timestamp().is_some_and(|at| self.read_at.duration_since(at.0) < YOUNG);
        if self.is_stale() || self.state.updated < self.state.existing {
            return false;
        }
        // The last pods of a rollout look the same, and have yet to prove the version.
        if has_arrived && (self.annotations.upgrade.is_some() || self.pods.iter().all(|pod| is_young(pod))) {
            return false;
        }
        let is_starting = |part: &Instance| {
            matches!(part.state, InstanceState::Starting(_))
                && part.restarts == 0
                && self.pods.iter().any(|pod| pod.metadata.uid.as_ref() == Some(&part.id) && is_young(pod))
        };
        let parts = self.available_instances();
        let unready: Vec<_> = parts.iter().filter(|part| !part.is_ready()).collect();
        unready.len() * 2 < parts.len() && unready.into_iter().all(is_starting)
    }

    /// By its pods and by its controller's count, which has to be up to date.
    pub(super) fn has_old_pods(&self) -> bool {
        self.is_stale() || self.state.updated < self.state.existing || !self.pods.iter().all(|pod| self.is_updated(pod))
    }

    fn swapped_image(&self, written: Option<(&ImagePlan, bool)>) -> Option<String> {
        self.pods.iter().filter(|pod| self.is_updated(pod)).find_map(|pod| self.containers.swapped_image(pod, written))
    }

    fn follow(&self, goal: &AttemptContext<'_>, saved: &ImagePlan) -> Action {
        let why = self.not_ready_reason().unwrap_or_else(|| format!("{}: an old pod is left", self.title));
        if self.is_stale() {
            return Action::Report(TargetState::Stale(why));
        }
        if let Some(why) = self.swapped_image(Some((saved, goal.is_rollback))) {
            return Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, why)));
        }
        if let Some(fault) =
            self.pods.iter().filter(|pod| self.is_updated(pod)).find_map(|pod| pods::lasting_fault(pod))
        {
            return Action::faulty(Reason::PodFaulty, format!("{}: {fault}", self.title));
        }
        // The controller's time-out lingers from the failure that a rollback or a retry follows.
        let is_retry =
            self.annotations.failed.get(&self.containers.main.name).is_some_and(|mark| mark.version == *goal.to);
        if let Some(said) = &self.state.progress_timeout
            && !(goal.is_rollback || goal.is_repair || is_retry)
            && self.not_ready_reason().is_some()
        {
            return Action::faulty(Reason::ProgressDeadlineExceeded, format!("{why}; its controller says: {said}"));
        }
        if self.state.desired > 0 && !self.has_old_template && !self.has_old_pods() {
            return Action::done(self.available_instances());
        }
        Action::working(self.standstill().map_or(why, |wait| wait.message))
    }

    /// A rollback that a person asked for is a failure of `goal.to`, but leaves nothing to undo once it is through.
    fn after_recall(&self, goal: &AttemptContext<'_>) -> Option<(Value, String)> {
        if self.pods.iter().any(|pod| !self.is_updated(pod)) {
            return None;
        }
        let mut marks = self.annotations.clone();
        marks
            .upgrade
            .take_if(|mark| mark.is_owned_by(goal) && !self.containers.has_version(&mark.saved.main.image, goal.to))?;
        Some((json!({"metadata": {"annotations": marks.merge_patch()}}), "remove fleetup's marks".into()))
    }

    /// Why its controller would replace no pod, unless the opening write mends that.
    fn standstill(&self) -> Option<Wait> {
        let cause = self.state.halt_reason?;
        if !self.is_held() {
            return Some(Wait::new(Reason::Invalid, format!("{}: {cause}", self.title)));
        }
        // Lifting the hold for this container would spread another container's failed image.
        let other = &self.annotations.upgrade.as_ref()?.saved.main.container;
        let message =
            format!("{} is held after a failed upgrade of container {other}; retry that or go back first", self.title);
        (*other != self.containers.main.name).then(|| Wait::new(Reason::Unhealthy, message))
    }
}

impl<K: Rolling> Observation for RollingObservation<K> {
    fn status(&self, to: &Version, last_move: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let (slot, main) = (&self.containers, &self.containers.main);
        let failed = self.annotations.failed.get(&main.name);
        let known: Vec<_> =
            [Some(to), last_move.map(|it| &it.to), failed.map(|it| &it.version)].into_iter().flatten().collect();
        let version = |image: &str| slot.version(image, &known);
        let to_leave = slot.first_outdated_image(to);
        let (is_set, set_to) = (to_leave.is_none(), version(to_leave.unwrap_or(&main.image)));
        let is_current = |plan: &&ImagePlan| plan.main.container == main.name && slot.has_planned_images(plan, false);
        let unfinished = self.annotations.upgrade.as_ref().filter(|mark| is_current(&&mark.saved));
        let recorded = last_move.and_then(|last| ImagePlan::deserialize(&*last.saved_plan).ok());
        let earlier = unfinished.map(|mark| &mark.saved).or(recorded.as_ref()).filter(is_current);
        // An image that admission has left with no tag shows no version.
        let old_image_of = |pod| match (self.image_of(pod).filter(|_| !self.is_updated(pod))?, earlier) {
            (found, Some(plan)) if image::tag(found).is_none() => Some(plan.main.previous_image.as_str()),
            (found, _) => Some(found),
        };
        let old_image = self.pods.iter().find_map(|pod| old_image_of(pod));
        let returns = unfinished.is_some_and(|mark| slot.is_wanted(&mark.saved.main.previous_image, to));
        let previous_image = match unfinished {
            // The way back from a later version leads to the pods that were held, and not to the failed image.
            Some(mark) if !returns && !mark.back && old_image.is_some() => &mark.saved.main.previous_image,
            _ if !is_set => &main.image,
            Some(mark) => &mark.saved.main.previous_image,
            None => old_image.unwrap_or(&main.image),
        };
        let created = self.pods.iter().filter(|pod| self.is_updated(pod)).filter_map(|pod| pod.creation_timestamp());
        let since = unfinished.map(|mark| mark.started_at).or_else(|| created.map(|time| time.0).min());
        let position = match old_image {
            _ if !is_set => VersionPosition::OtherVersion,
            _ if self.has_old_template => VersionPosition::Partway { since },
            None => VersionPosition::Arrived,
            Some(_) if self.state.halt_reason.is_some() => VersionPosition::Partway { since },
            Some(_) => VersionPosition::Moving { since },
        };
        let from = if previous_image == main.image { set_to.clone() } else { version(previous_image) };
        let unrest =
            if self.is_only_growing(position == VersionPosition::Arrived) { None } else { self.not_ready_reason() };
        let versions = self.pods.iter().map(|pod| version(old_image_of(pod).unwrap_or(&main.image)));
        let unrest = unrest.or_else(|| if is_set { self.swapped_image(None) } else { None });
        Ok(TargetStatus {
            uid: self.object.uid().unwrap_or_default(),
            running: version(old_image.unwrap_or(&main.image)),
            versions: versions.chain(slot.other_versions(&known)).collect(),
            instances: Some(refused_pods::explain(
                pods::instances(&self.pods, self.state.desired),
                self.state.pod_creation_error.as_deref(),
            )),
            set_by: main.manager.clone(),
            is_previous_version: returns || failed.is_some_and(|mark| mark.version == set_to && mark.from == *to),
            blockers: self.standstill().into_iter().chain(slot.blockers(to, earlier)).collect(),
            held: self.held(),
            unhealthy: unrest
                .map(|why| Wait::new(if self.is_stale() { Reason::StaleStatus } else { Reason::Unhealthy }, why)),
            failure_annotation: failed.cloned(),
            saved_plan: json!(slot.plan(to, previous_image, earlier)),
            rollback_plan: slot.rollback_plan(to, earlier).map(|plan| json!(plan)),
            set_to,
            ..TargetStatus::healthy(position, &from)
        })
    }

    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        self.annotations.orphan()
    }

    fn next(&self, goal: &AttemptContext<'_>) -> (Action, Progress) {
        let (slot, total) = (&self.containers, self.state.desired.unsigned_abs());
        let saved: ImagePlan = match goal.plan(self.object.meta().uid.as_deref(), &self.title) {
            Ok(saved) => saved,
            Err(why) => return (Action::gone(why), Progress::default()),
        };
        let step = match goal.has_started || self.annotations.records_start_of(goal) {
            true if slot.has_planned_images(&saved, goal.is_rollback) => {
                let done = self.pods.iter().filter(|pod| self.is_updated(pod) && pods::is_ready(pod)).count();
                return (
                    self.follow(goal, &saved),
                    Progress { done: u32::try_from(done).unwrap_or(total).min(total), total },
                );
            }
            false
                if !goal.is_rollback
                    || slot.has_planned_images(&saved, false)
                    || slot.has_planned_images(&saved, true) =>
            {
                let annotations = self.annotations.start_patch(&slot.main.name, goal, saved.clone());
                let mut body = json!({"metadata": {"annotations": annotations}, "spec": self.lifting()});
                body["spec"]["template"] = slot.template_patch(&saved, goal.is_rollback);
                Action::start(Write::patch(self.object.as_ref(), body, saved.describe(goal.is_rollback)))
            }
            _ => slot.reverted(&saved, goal.is_rollback),
        };
        (step, Progress { done: 0, total })
    }

    fn pods(&self) -> Option<PodsByRevision> {
        let (updated, old): (Vec<_>, Vec<_>) = self.pods.iter().partition(|pod| self.is_updated(pod));
        Some(PodsByRevision { updated: pods::instances(updated, 0), old: old.len() })
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(self.object.meta(), &self.title).into_iter().chain(self.containers.warnings()).collect()
    }

    fn cleanup(&self, goal: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        let saved = goal.plan::<ImagePlan>(self.object.meta().uid.as_deref(), &self.title).ok()?;
        let hold = if failed { self.hold(goal, saved) } else { None };
        if let Some(write) =
            hold.or_else(|| self.containers.record_admission(self.object.as_ref())).or_else(|| self.release(goal))
        {
            return Some(CleanupAction::write(write));
        }
        let closing = || {
            self.annotations.cleanup_patch(&self.containers.main.name, goal, failed).or_else(|| self.after_recall(goal))
        };
        // The mark is all that tells our hold from a user's pause.
        let closing = if self.is_held() { None } else { closing() };
        let (body, description) = closing.or_else(|| owners::release_fields_patch(self.object.meta()))?;
        Some(CleanupAction::write(Write::patch(self.object.as_ref(), body, description)))
    }
}
