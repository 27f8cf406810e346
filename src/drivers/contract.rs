//! The contract between a driver and the rest of fleetup: the traits that a driver implements, and their types.

use std::{fmt::Display, time::Duration};

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{common::target_ref::TargetRef, effect::Effect, target::TargetObject};
use crate::{
    clients::Clients,
    domain::{
        admission::{ReviewMember, ReviewStatus},
        health::Instance,
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{
            condition_timers::ConditionTimers,
            image_digests::{DigestPolicy, WantedImage},
            names::{AttemptId, ClusterName, RolloutName, RunNumber, StoreId, UpgradeId},
            step::{Step, StepProgress},
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{
            VersionChange,
            attempt::{Attempt, AttemptStage, EffectResults, ProgramLaunch, Progress, StartWrite},
            orphan::OrphanEvidence,
            progress::{PodsByRevision, TargetState},
        },
    },
    exec::{Program, ProgramPresence},
    k8s::{connect::kubeconfig::Endpoint, error::ApiError, rbac::Permission, read::Reader, write::Write},
    schema::{
        paths::PathResolver,
        text::{FieldError, TemplateMode},
        yaml_field::DocumentChoice,
    },
};

/// The management cluster through which a driver works, and the permissions that the driver needs there.
pub struct ManagementAccess<'a> {
    /// The cluster's name in the fleet file.
    pub cluster: &'a str,
    pub permissions: Vec<Permission>,
    /// The target is an object in the management cluster. So are its Lease and its Events, and the driver's own
    /// permissions and its selector apply there.
    pub has_target: bool,
}

/// One way to upgrade a target. The type that implements this holds the driver's settings from the fleet file.
#[async_trait(?Send)]
pub trait Driver {
    /// Finds the errors in the settings that show without a cluster. Templates may or may not have been filled in.
    fn validate(&self, to: &Version) -> Result<(), FieldError>;

    /// Whether the rollout's version may include an image digest.
    fn accepts_digest(&self) -> bool {
        false
    }

    /// Makes the paths in the settings absolute.
    fn resolve_paths(&mut self, _: &PathResolver<'_>) {}

    /// How to fill in the templates in the text under this key, at any depth of the settings.
    fn template_mode(&self, _key: &str) -> TemplateMode {
        TemplateMode::Text
    }

    /// The object that stands for the target. It names the target, its Lease and its Events.
    fn target(&self) -> TargetObject;

    /// A JSON object of the settings that say which target is upgraded, what is written, and how success is judged.
    ///
    /// A change to these settings restarts the run's waves, with their soak and approvals. So leave out deadlines and
    /// other keys that only tune the upgrade. Destructure `self`, so that a new key cannot be forgotten.
    fn identity(&self) -> Value;

    /// `Some` for a driver that has the keys `namespace`, `name` and `selector`.
    fn target_ref(&self) -> Option<TargetRef<'_>> {
        None
    }

    /// The API versions in which the target's kind may be served, the preferred version first.
    fn api_versions(&self) -> Vec<String> {
        vec![self.target().api_version]
    }

    /// Text that starts a new run when it changes, as a change of the version does.
    fn run_key(&self) -> String {
        String::new()
    }

    /// `Some` for a driver that writes a value which several clusters may read.
    fn shared_value(&self) -> Option<SharedValue> {
        None
    }

    /// The permissions that the driver needs, as far as they are known without a cluster.
    fn permissions(&self) -> Vec<Permission>;

    /// Whether `fleetup rbac` has to call [`Self::rendered_permissions`].
    fn has_rendered_permissions(&self) -> bool {
        false
    }

    /// More permissions, which depend on what an upgrade to `to` would install. The reader is `None` if the cluster
    /// cannot be reached.
    async fn rendered_permissions(&self, _to: &Version, _: Option<&mut Reader>) -> Result<Vec<Permission>, Wait> {
        Ok(Vec::new())
    }

    /// `Some` for a driver that works through another cluster of the fleet.
    fn management(&self) -> Option<ManagementAccess<'_>> {
        None
    }

    /// For a driver of Kubernetes itself: whether a disruption budget can block its drains indefinitely.
    fn respects_disruption_budgets(&self) -> bool {
        true
    }

    /// How long after the start write the target may begin to change, where fleetup can no longer prevent that.
    /// Windows and freezes leave room for it.
    fn sync_delay(&self) -> Duration {
        Duration::ZERO
    }

    /// The `progressDeadline` of a rollout that sets none.
    fn default_deadline(&self) -> Duration;

    /// The longest time without progress in one step of an attempt, such as the control plane or the workers.
    fn step_deadline(&self, _: Step, rollout_deadline: Duration) -> Duration {
        rollout_deadline
    }

    /// Whether the driver can roll back, can pause half-way, and upgrades the whole cluster.
    ///
    /// There is no default, because fleetup promises a rollback or a pause to users on the strength of this answer.
    fn capabilities(&self) -> Capabilities;

    /// The optional key without which the driver cannot roll back, for the message that refuses `rollback: auto`.
    fn rollback_key(&self) -> Option<&'static str> {
        None
    }

    /// Text that changes whenever the target does, if a single read can give that. A routine probe skips `observe`
    /// while the text stays the same.
    async fn fingerprint(&self, _: &mut Reader) -> Option<String> {
        None
    }

    /// Reads the target. It must change nothing: `plan` calls it too.
    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError>;
}

/// The input of [`Driver::observe`]: the clients to read with, and the purpose of the read, so that a driver reads no
/// more than it needs.
pub struct ObserveContext<'a> {
    pub clients: Clients<'a>,
    /// The version that the current hop ends on.
    pub to: &'a Version,
    /// The version that the last hop ends on.
    pub final_version: &'a Version,
    /// Whether this is the preflight of an upgrade or a rollback that waits to start.
    pub is_waiting: bool,
    /// The attempt that the Upgrader is running.
    pub attempt: Option<&'a Attempt>,
    /// `to` is the version that a requested rollback returns to, and not a version on the upgrade path.
    pub is_rollback: bool,
    /// How long each of [`Observation::timed_conditions`] has lasted. `Some` only while the Upgrader runs an attempt.
    pub timers: Option<&'a ConditionTimers>,
    /// The endpoint of the cluster that [`Driver::management`] names.
    pub management: Option<&'a Endpoint>,
    /// The attempt's [`AttemptContext::results`], such as a pull request to read. `None` in preflight.
    pub results: Option<&'a EffectResults>,
    /// This daemon has launched the attempt's program, and the program has not exited.
    pub is_program_running: bool,
}

/// What a driver has read. Every method is a pure function of that data.
pub trait Observation {
    /// The target's status relative to `to`. An error if the settings do not fit the target.
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait>;

    /// The attempt's next action, and how much of the target is done.
    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress);

    /// `Some` while the attempt's change has yet to pass a pull request: the attempts that share it, if it exists.
    /// [`Self::next`] then gets [`AttemptContext::review`].
    fn review_members(&self, _: &AttemptContext<'_>) -> Option<Vec<ReviewMember>> {
        None
    }

    /// `Some` for a driver with `pin: true`: the images of an upgrade to `to`, from any number of repositories.
    /// Preflight gets their digests from the run, and passes them to [`Self::use_digests`].
    fn images_to_pin(&self, _to: &Version) -> Option<Vec<WantedImage>> {
        None
    }

    /// Takes the digests with which [`Self::status`] judges the target and makes its plan. An attempt gets the
    /// digests that its preflight had.
    fn use_digests(&mut self, _: &DigestPolicy) {}

    /// The annotation of an unfinished attempt, for a driver that writes such annotations.
    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        None
    }

    /// Changes when the work starts over, as after an unrelated edit of a pod template. Progress then counts from zero.
    fn progress_epoch(&self) -> Option<&str> {
        None
    }

    /// The new and the old pods, for a driver that can tell them apart, so that crashes and progress show in
    /// mid-upgrade.
    fn pods(&self, _: &AttemptContext<'_>) -> Option<PodsByRevision> {
        None
    }

    /// Which step the attempt is in, and how long the finished steps took.
    fn step_progress(&self, _: &AttemptContext<'_>) -> StepProgress {
        StepProgress::default()
    }

    /// The state that the target itself reports, such as an operator's phase. Each change is recorded in the history.
    fn driver_state(&self) -> Option<String> {
        None
    }

    /// Facts about the target that the user should know, and that block nothing.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// What the upgrade would do, for `fleetup plan`, such as `change Deployment cart`. No line may hold a secret.
    fn planned_changes(&self) -> Vec<String> {
        Vec::new()
    }

    /// The evictions that an upgrade to `to` would ask for. Preflight tries them as dry runs.
    fn evictions(&self, _to: &Version) -> Vec<Write> {
        Vec::new()
    }

    /// Replaces [`Driver::permissions`], for permissions that depend on which APIs the cluster serves.
    fn permissions(&self) -> Option<Vec<Permission>> {
        None
    }

    /// The names of the conditions that hold now and whose duration matters. See [`ObserveContext::timers`].
    fn timed_conditions(&self) -> Vec<String> {
        Vec::new()
    }

    /// The next action that undoes the attempt's temporary changes or records its failure. `None` when none is left.
    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction>;
}

/// The observation of a target that is missing, or that the driver cannot upgrade. It holds the message.
pub(super) struct InvalidTarget(pub String);

/// Boxes an observation, and turns an error into an [`InvalidTarget`].
pub(super) fn or_invalid(observation: Result<impl Observation + 'static, impl Display>) -> Box<dyn Observation> {
    match observation {
        Ok(observation) => Box::new(observation),
        Err(error) => Box::new(InvalidTarget(error.to_string())),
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

/// What a driver knows of the attempt when it chooses an action.
pub struct AttemptContext<'a> {
    pub store: &'a StoreId,
    pub rollout: &'a RolloutName,
    pub cluster: &'a ClusterName,
    pub run: RunNumber,
    pub attempt: &'a AttemptId,
    pub started_at: jiff::Timestamp,
    /// The UID that the target had when the attempt began.
    pub target_uid: &'a str,
    pub from: &'a Version,
    pub to: &'a Version,
    /// From [`TargetStatus::saved_plan`].
    pub saved_plan: &'a Value,
    /// The attempt is in its automatic rollback, from `to` back to `from`.
    pub is_rollback: bool,
    /// The [`Action::Start`] write of the current direction is known to have landed.
    pub has_started: bool,
    /// Unready instances may be replaced instead of waited for.
    pub is_repair: bool,
    /// Someone else started the upgrade, and fleetup follows it.
    pub is_adopted: bool,
    /// The attempt has failed or was cancelled, so the target is watched and no longer written to.
    pub is_watch_only: bool,
    /// A user has retried a program that failed or was lost, so the program runs again whatever the versions say.
    pub is_rerun: bool,
    /// The program that was last launched in the current direction. See [`super::common::program::follow`].
    pub launch: Option<&'a ProgramLaunch>,
    pub presence: ProgramPresence,
    /// For how long this daemon has followed `launch`. The launch is at least this old, whatever the wall clock says.
    pub launch_followed_for: Duration,
    /// What the attempt's effects have returned so far, in both directions. See [`Effect::result_key`].
    pub results: &'a EffectResults,
    /// See [`Observation::review_members`].
    pub review: Option<&'a ReviewStatus>,
}

impl<'a> AttemptContext<'a> {
    /// The context of an attempt that has no program running.
    pub fn new(store: &'a StoreId, id: &'a UpgradeId, run: RunNumber, attempt: &'a Attempt) -> Self {
        Self {
            store,
            rollout: &id.rollout,
            cluster: &id.cluster,
            run,
            attempt: &attempt.id,
            started_at: attempt.started_at,
            target_uid: &attempt.target_uid,
            from: &attempt.from,
            to: &attempt.to,
            saved_plan: &attempt.saved_plan,
            is_rollback: attempt.stage == AttemptStage::RollingBack,
            has_started: attempt.start_write == StartWrite::Applied,
            is_repair: attempt.repair,
            is_adopted: attempt.adopted,
            is_watch_only: matches!(attempt.stage, AttemptStage::Overdue | AttemptStage::Recheck),
            is_rerun: attempt.rerun,
            launch: attempt.launch.as_ref(),
            presence: ProgramPresence::Absent,
            launch_followed_for: Duration::ZERO,
            results: &attempt.results,
            review: None,
        }
    }

    /// The driver's saved plan, if `uid` is still the object that the plan was made for.
    pub(super) fn parse_saved_plan<S: DeserializeOwned>(
        &self,
        uid: Option<&str>,
        title: &str,
    ) -> Result<S, SavedPlanError> {
        if uid != Some(self.target_uid) {
            return Err(SavedPlanError::TargetReplaced { title: title.to_owned() });
        }
        S::deserialize(self.saved_plan).map_err(SavedPlanError::Unreadable)
    }
}

/// Why the plan that an attempt has saved cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum SavedPlanError {
    #[error("{title} was deleted and created again")]
    TargetReplaced { title: String },
    #[error("the stored plan cannot be read: {0}")]
    Unreadable(#[source] serde_json::Error),
}

/// What a driver wants next. The Upgrader puts the guards around it.
#[derive(Debug)]
pub enum Action {
    /// A write before the start write. Cleanup undoes it if the attempt never starts.
    Prepare(Box<dyn Effect>),
    /// Waits for the `Prepare` writes to take effect.
    AwaitPreparation(Wait),
    /// The write that starts the target's upgrade or rollback.
    Start(Box<dyn Effect>),
    /// The target's controller has not picked up the start write. Cleanup withdraws the write if the window closes
    /// first.
    AwaitPickup(TargetState),
    /// A later write that starts the upgrade of more of the target, and so waits for the window again.
    Advance(Box<dyn Effect>),
    /// Any other write of a started attempt, such as an eviction.
    Write(Box<dyn Effect>),
    /// An upgraded instance is ready, but has crashed before. The write waits until `fingerprint` has stayed the same
    /// for `faultyFor`.
    WriteWhenStable { write: Box<dyn Effect>, fingerprint: String, wait: Wait },
    /// Waits like `WriteWhenStable`, and is then guarded like `Advance`.
    AdvanceWhenStable { write: Box<dyn Effect>, fingerprint: String, wait: Wait },
    /// Runs a program that outlives the daemon. It is guarded like `Advance`, and replaces [`AttemptContext::launch`],
    /// from which the driver has to tell whether the program has run already.
    Launch(Program),
    /// The launched program is still running.
    AwaitProgram(Wait),
    /// The target's state cannot be read. The time since the last reading counts toward no deadline and no `stableFor`.
    AwaitReading(Wait),
    /// There is nothing to write, and the target is in this state.
    Report(TargetState),
    /// The target is gone, so there is no telling whether the start write has landed.
    TargetGone(Wait),
    /// The change is in a pull request, whose merge stands for the start write. No clock runs.
    Review { wait: Wait, effect: Option<ReviewEffect> },
    /// A person has turned the pull request down, so the attempt fails with its target unchanged.
    Declined(Wait),
}

/// A value outside the clusters, which a driver writes.
#[derive(Debug)]
pub struct SharedValue {
    /// Equal for two spellings of one place, apart from `document`.
    pub key: String,
    pub document: Option<DocumentChoice>,
    /// The value as messages name it.
    pub title: String,
}

/// A change to a pull request.
#[derive(Debug)]
pub enum ReviewEffect {
    /// A step toward the merge. It is guarded like a start write.
    Release(Box<dyn Effect>),
    /// A step that keeps the change from being merged. No gate holds it.
    Restrict(Box<dyn Effect>),
}

impl Action {
    /// Whether a driver asks for this action only after the start write has landed.
    pub fn implies_started(&self) -> bool {
        let is_before_start =
            matches!(self, Self::Prepare(_) | Self::AwaitPreparation(_) | Self::Review { .. } | Self::Start(_));
        !is_before_start && !matches!(self, Self::TargetGone(_) | Self::Declined(_))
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

    pub(super) fn done(instances: Vec<Instance>) -> Self {
        Self::Report(TargetState::Done { instances })
    }

    pub(super) fn faulty(reason: Reason, message: impl AsRef<str>) -> Self {
        Self::Report(TargetState::Faulty(Wait::new(reason, message)))
    }

    pub(super) fn gone(cause: impl Display) -> Self {
        Self::TargetGone(Wait::new(Reason::Invalid, cause.to_string()))
    }

    /// Reports that someone else has set `value` on the object called `title`.
    pub(super) fn reverted(manager: Option<String>, value: &str, title: &str) -> Self {
        let who = manager.map_or("someone else".into(), |manager| format!("field manager {manager}"));
        let message =
            format!("{who} set {value} on {title}; fleetup will not overwrite it, so change it at its source");
        Self::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, message)))
    }

    pub(super) fn working(message: impl AsRef<str>) -> Self {
        Self::Report(TargetState::Working(Wait::new(Reason::InProgress, message)))
    }
}

/// What a driver wants next at the end of an attempt.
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
