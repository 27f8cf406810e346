//! The contract between a driver and the rest of fleetup: the traits that a driver implements, and their types.

use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::ObjectReference;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{common::target_ref::TargetRef, effect::Effect};
use crate::{
    clients::Clients,
    domain::{
        health::Instance,
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{
            names::{AttemptId, RolloutName, RunNumber, StoreId, TargetName, is_object_name, short_hash},
            step::{Step, StepProgress},
            stopwatch::ConditionTimers,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{
            VersionChange,
            attempt::{Attempt, AttemptStage, EffectResults, OpeningWrite, ProgramLaunch, Progress},
            orphan::OrphanEvidence,
            progress::{PodsByRevision, TargetState},
        },
    },
    exec::{Program, ProgramPresence},
    k8s::{
        SYSTEM_NAMESPACE, connect::kubeconfig::Endpoint, error::ApiError, lease::TargetLease, rbac::Permission,
        read::Reader, write::Write,
    },
    schema::{
        paths::PathResolver,
        text::{FieldError, TemplateMode},
    },
};

/// Another cluster of the fleet, through which a driver works.
pub struct ManagementAccess<'a> {
    pub cluster: &'a str,
    pub permissions: Vec<Permission>,
}

/// A driver is its settings from the fleet file.
#[async_trait(?Send)]
pub trait Driver {
    /// Finds what is wrong without a cluster. Templates may or may not have been filled in.
    fn validate(&self, to: &Version) -> Result<(), FieldError>;

    /// Whether its version may be written with the digest of an image.
    fn accepts_digest(&self) -> bool {
        false
    }

    /// Makes the paths in the settings absolute.
    fn resolve_paths(&mut self, _: &PathResolver<'_>) {}

    /// How to fill in the templates in the text under this key, at any depth of the settings.
    fn template_mode(&self, _key: &str) -> TemplateMode {
        TemplateMode::Text
    }

    fn target(&self) -> TargetObject;

    /// A JSON object of the settings that say which target is upgraded, what it gets, and how it is judged.
    ///
    /// A change to these sends the run through its waves again, with their soak and approvals. So leave out deadlines
    /// and other keys that only say how to get there. Destructure `self`, so that a new key cannot be forgotten.
    fn identity(&self) -> Value;

    /// For a driver with `namespace`, `name` and `selector`.
    fn target_ref(&self) -> Option<TargetRef<'_>> {
        None
    }

    /// The versions in which its kind may be served, the best first. Default: that of its target.
    fn api_versions(&self) -> Vec<String> {
        vec![self.target().api_version]
    }

    /// Text whose change starts a new run, as the version's does.
    fn run_key(&self) -> String {
        String::new()
    }

    /// As far as can be told without a cluster.
    fn permissions(&self) -> Vec<Permission>;

    fn management(&self) -> Option<ManagementAccess<'_>> {
        None
    }

    /// For a driver of Kubernetes itself: whether a disruption budget can stop its drains for good.
    fn respects_disruption_budgets(&self) -> bool {
        true
    }

    fn default_deadline(&self) -> Duration;

    /// The longest time without progress in one part of an attempt. `usual` is the rollout's.
    fn step_deadline(&self, _: Step, usual: Duration) -> Duration {
        usual
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// The optional key without which the driver cannot roll back, for the message that refuses `rollback: auto`.
    fn rollback_key(&self) -> Option<&'static str> {
        None
    }

    /// Text that stays the same only while the target does, if one read can give that. It makes probes cheap.
    async fn fingerprint(&self, _: &mut Reader) -> Option<String> {
        None
    }

    /// Reads the target. It must change nothing: `plan` calls it too.
    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError>;
}

/// What a read is for, so that a driver reads no more than it needs.
pub struct ObserveContext<'a> {
    pub clients: Clients<'a>,
    /// The version that this hop ends on, and the one that the last hop does.
    pub to: &'a Version,
    pub final_version: &'a Version,
    /// Set while an attempt is followed: the times of what [`Observation::timed_conditions`] has named.
    pub timers: Option<&'a ConditionTimers>,
    /// See [`Driver::management`].
    pub management: Option<&'a Endpoint>,
    /// The attempt's [`AttemptContext::results`], such as a pull request to read. `None` if the read is for no attempt.
    pub results: Option<&'a EffectResults>,
}

/// What a driver read. Everything that follows from it is a pure function.
pub trait Observation {
    /// Where the target stands towards `to`; an error if the settings do not fit it.
    fn status(&self, to: &Version, last_move: Option<&VersionChange>) -> Result<TargetStatus, Wait>;

    fn next(&self, goal: &AttemptContext<'_>) -> (Action, Progress);

    /// The mark of an attempt that has not been wound up, for a driver that leaves one.
    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        None
    }

    /// Changes when the work begins anew, as after an unrelated edit of a pod template.
    fn lap(&self) -> Option<&str> {
        None
    }

    /// For a driver that can tell new pods from old, so that crashes and progress are seen in mid-upgrade.
    fn pods(&self) -> Option<PodsByRevision> {
        None
    }

    fn step_progress(&self, _: &AttemptContext<'_>) -> StepProgress {
        StepProgress::default()
    }

    /// The target's own word for how it stands. Each change of it is recorded.
    fn driver_state(&self) -> Option<String> {
        None
    }

    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Evictions that an upgrade to `to` would ask for. Preflight tries them as dry runs.
    fn evictions(&self, _to: &Version) -> Vec<Write> {
        Vec::new()
    }

    /// In place of the driver's, where they depend on what the cluster serves.
    fn permissions(&self) -> Option<Vec<Permission>> {
        None
    }

    /// Conditions for which it matters how long they have been seen to last.
    fn timed_conditions(&self) -> Vec<String> {
        Vec::new()
    }

    /// The next step in putting back what the attempt changed on its way, and in marking a failure. `None` when done.
    fn cleanup(&self, goal: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction>;
}

/// The target is not there, or is one that cannot be driven.
pub(super) struct InvalidTarget(pub String);

pub(super) fn or_invalid(view: Result<impl Observation + 'static, String>) -> Box<dyn Observation> {
    match view {
        Ok(view) => Box::new(view),
        Err(why) => Box::new(InvalidTarget(why)),
    }
}

impl Observation for InvalidTarget {
    fn status(&self, _: &Version, _: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        Err(Wait::new(Reason::Invalid, &self.0))
    }

    fn next(&self, _: &AttemptContext<'_>) -> (Action, Progress) {
        (Action::TargetGone(Wait::new(Reason::Invalid, &self.0)), Progress::default())
    }

    fn cleanup(&self, _: &AttemptContext<'_>, _: bool) -> Option<CleanupAction> {
        None
    }
}

/// What an attempt is after.
pub struct AttemptContext<'a> {
    pub store: &'a StoreId,
    pub rollout: &'a RolloutName,
    pub run: RunNumber,
    pub attempt: &'a AttemptId,
    pub started_at: jiff::Timestamp,
    pub target_uid: &'a str,
    pub from: &'a Version,
    pub to: &'a Version,
    /// From [`TargetStatus::saved_plan`].
    pub saved_plan: &'a Value,
    /// Back to where the attempt began.
    pub is_rollback: bool,
    /// The write that opens this direction is known to have landed.
    pub has_started: bool,
    pub is_repair: bool,
    /// Someone else set the target moving.
    pub is_adopted: bool,
    /// It has failed or was called off, and is only watched now.
    pub is_watch_only: bool,
    /// A person has retried a program that failed or was lost, so it runs again whatever the versions say.
    pub is_rerun: bool,
    pub launch: Option<&'a ProgramLaunch>,
    pub presence: ProgramPresence,
    /// What the attempt's effects have returned so far, in both directions. See [`Effect::result_key`].
    pub results: &'a EffectResults,
}

impl<'a> AttemptContext<'a> {
    /// The context of an attempt that has no program running.
    pub fn new(store: &'a StoreId, rollout: &'a RolloutName, run: RunNumber, attempt: &'a Attempt) -> Self {
        Self {
            store,
            rollout,
            run,
            attempt: &attempt.id,
            started_at: attempt.started_at,
            target_uid: &attempt.target_uid,
            from: &attempt.from,
            to: &attempt.to,
            saved_plan: &attempt.saved_plan,
            is_rollback: attempt.stage == AttemptStage::Back,
            has_started: attempt.opening_write == OpeningWrite::Landed,
            is_repair: attempt.repair,
            is_adopted: attempt.adopted,
            is_watch_only: matches!(attempt.stage, AttemptStage::Overdue | AttemptStage::Recheck),
            is_rerun: attempt.rerun,
            launch: attempt.launch.as_ref(),
            presence: ProgramPresence::Absent,
            results: &attempt.results,
        }
    }

    /// The driver's plan, if the object is still the one that it was made for.
    pub(super) fn plan<S: DeserializeOwned>(&self, uid: Option<&str>, title: &str) -> Result<S, String> {
        if uid != Some(self.target_uid) {
            return Err(format!("{title} was deleted and created again"));
        }
        S::deserialize(self.saved_plan).map_err(|error| format!("the stored plan cannot be read: {error}"))
    }
}

#[derive(Debug)]
pub enum Action {
    /// A write ahead of the opening one. It is put back if that never comes.
    Prepare(Box<dyn Effect>),
    /// A wait for such writes to take effect.
    AwaitPreparation(Wait),
    /// The write that sets the target moving.
    Start(Box<dyn Effect>),
    /// The target's controller has not taken that write up. `tidy` takes it back if the window closes first.
    AwaitPickup(TargetState),
    /// A later write that sets more of the target moving, and so waits for the window again.
    Advance(Box<dyn Effect>),
    Write(Box<dyn Effect>),
    /// A part that has moved is up, but has crashed before. The write must wait until `proof` has held.
    WriteWhenStable {
        write: Box<dyn Effect>,
        fingerprint: String,
        wait: Wait,
    },
    /// Sets the target moving like a `Release`, and is never repeated.
    Launch(Program),
    /// That program is at work.
    AwaitProgram(Wait),
    Report(TargetState),
    /// The target is gone, and this tells nothing about the opening write.
    TargetGone(Wait),
}

impl Action {
    /// Whether it means that the opening write has landed.
    pub fn implies_started(&self) -> bool {
        !matches!(self, Self::Prepare(_) | Self::AwaitPreparation(_) | Self::Start(_) | Self::TargetGone(_))
    }

    pub(super) fn prepare(effect: impl Effect + 'static) -> Self {
        Self::Prepare(Box::new(effect))
    }

    pub(super) fn start(effect: impl Effect + 'static) -> Self {
        Self::Start(Box::new(effect))
    }

    pub(super) fn advance(effect: impl Effect + 'static) -> Self {
        Self::Advance(Box::new(effect))
    }

    pub(super) fn write(effect: impl Effect + 'static) -> Self {
        Self::Write(Box::new(effect))
    }

    pub(super) fn done(parts: Vec<Instance>) -> Self {
        Self::Report(TargetState::Done { instances: parts })
    }

    pub(super) fn faulty(reason: Reason, why: impl AsRef<str>) -> Self {
        Self::Report(TargetState::Faulty(Wait::new(reason, why)))
    }

    pub(super) fn gone(why: impl AsRef<str>) -> Self {
        Self::TargetGone(Wait::new(Reason::Invalid, why))
    }

    pub(super) fn reverted(manager: Option<String>, what: &str, title: &str) -> Self {
        let who = manager.map_or("someone else".into(), |manager| format!("field manager {manager}"));
        let message =
            format!("{who} set {what} on {title}; fleetup does not fight over it, so change it at its source");
        Self::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, message)))
    }

    pub(super) fn working(why: impl AsRef<str>) -> Self {
        Self::Report(TargetState::Working(Wait::new(Reason::InProgress, why)))
    }
}

#[derive(Debug)]
pub enum CleanupAction {
    Write(Box<dyn Effect>),
    Await(Wait),
}

impl CleanupAction {
    pub(super) fn write(effect: impl Effect + 'static) -> Self {
        Self::Write(Box::new(effect))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetObject {
    pub api_version: String,
    pub kind: String,
    /// Empty for an object of the whole cluster.
    pub namespace: String,
    pub name: String,
}

impl TargetObject {
    pub fn id(&self) -> TargetName {
        let parts = [&self.kind.to_lowercase(), &self.namespace, &self.name].map(String::clone);
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/").as_str().into()
    }

    pub fn lease(&self) -> TargetLease {
        let prefix = format!("fleetup-{}", self.kind.to_lowercase());
        let name = Some(format!("{prefix}-{}", self.name)).filter(|name| is_object_name(name));
        let namespace = if self.namespace.is_empty() { SYSTEM_NAMESPACE } else { &self.namespace };
        TargetLease::new(namespace, name.unwrap_or_else(|| format!("{prefix}-{}", short_hash(&self.name))))
    }

    /// For its Lease and its Events. If it stands for a selector, for those of whatever that finds.
    pub fn permissions(&self) -> Vec<Permission> {
        let namespace = if self.namespace == "*" { "" } else { &self.namespace };
        let events = Permission::for_verbs(
            &["create"],
            "events.k8s.io",
            "events",
            if self.namespace.is_empty() { "default" } else { namespace },
        );
        let widen =
            |needed: Permission| Permission { name: None, namespace: needed.namespace.replace('*', ""), ..needed };
        let lease =
            self.lease().permissions().into_iter().map(|needed| if self.name == "*" { widen(needed) } else { needed });
        lease.chain(Permission::optional(events)).collect()
    }

    pub fn reference(&self, uid: &str) -> ObjectReference {
        ObjectReference {
            api_version: Some(self.api_version.clone()),
            kind: Some(self.kind.clone()),
            namespace: Some(self.namespace.clone()).filter(|namespace| !namespace.is_empty()),
            name: Some(self.name.clone()),
            uid: Some(uid.to_owned()),
            ..ObjectReference::default()
        }
    }
}
