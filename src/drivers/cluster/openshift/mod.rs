//! Driver `openshift`.
//!
//! The cluster upgrades itself once its ClusterVersion asks for a release. So this checks first, asks, and follows the
//! control plane and every pool of nodes. It never forces an upgrade, and there is no way back.

mod acks;
mod api;
mod available_updates;
mod capacity;
mod cleanup;
mod drains;
mod next;
mod observation;
mod pools;
mod request;
mod silences;
mod status;

use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::{observation::OpenShiftObservation, request::RequestState};
use crate::{
    clients::openshift_route,
    domain::{
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{
            step::{Step, StepProgress},
            version::Version,
            wait::Wait,
        },
        upgrade::{VersionChange, attempt::Progress},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, Observation, ObserveContext, TargetObject, common::image,
        or_invalid,
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::{
        scalars::{Parsed, or_empty},
        text::{FieldError, Text},
    },
};

const CONFIG: &str = "config.openshift.io";
const MACHINE_CONFIG: &str = "machineconfiguration.openshift.io";
/// The one ClusterVersion of a cluster.
const NAME: &str = "version";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct OpenShiftDriver {
    /// The update channel to move to first. Default: the cluster's own.
    channel: Option<Text>,
    /// The release image, by digest. With it, the version need not be offered.
    image: Option<Text>,
    /// The admin gates to acknowledge, by key.
    #[serde(deserialize_with = "or_empty")]
    acks: Vec<Text>,
    /// The risks of a conditional update to accept, by name.
    #[serde(deserialize_with = "or_empty")]
    accept_risks: Vec<Text>,
    /// Keeps the worker pools paused through the stops of `via`, so that workers reboot once.
    #[serde(deserialize_with = "or_empty")]
    control_plane_only: bool,
    /// The longest time without progress in the control plane. Default: progressDeadline.
    control_plane_deadline: Option<Parsed<Duration>>,
    /// The longest time without one more worker done. Default: progressDeadline.
    workers_deadline: Option<Parsed<Duration>>,
    /// Silences the platform's warnings in the cluster's Alertmanager during the upgrade.
    #[serde(deserialize_with = "or_empty")]
    silences: bool,
    /// Alerts, by name, that are also silenced while the control plane moves.
    #[serde(deserialize_with = "or_empty")]
    silence_alerts: Vec<Text>,
    /// Adds a spare worker for each MachineSet of workers, and removes it afterwards.
    #[serde(deserialize_with = "or_empty")]
    capacity_reservation: bool,
    /// When a node's drain is reported as stalled. Default: 45m.
    drain_stalled_after: Option<Parsed<Duration>>,
    /// Deletes the pods that block a worker's drain for this long, past their disruption budgets. Default: never.
    force_drain_after: Option<Parsed<Duration>>,
    /// Namespaces whose pods are never deleted. `*` matches any text.
    #[serde(deserialize_with = "or_empty")]
    force_drain_except: Vec<Text>,
}

#[async_trait(?Send)]
impl Driver for OpenShiftDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        let release = to.as_str().split('-').next().unwrap_or_default();
        if release.split('.').count() != 3 || release.split('.').any(|number| number.parse::<u32>().is_err()) {
            return Err(FieldError::in_version(format!(
                "{to} is not an OpenShift release; write it in full, as in 4.19.5"
            )));
        }
        self.channel.iter().try_for_each(|channel| channel.validate_name("channel"))?;
        let is_hash = |hash: &str| hash.len() == 64 && hash.chars().all(|c| c.is_ascii_hexdigit());
        let is_pinned = |text: &str| {
            image::is_repository(image::repository(text))
                && image::digest(text).and_then(|it| it.strip_prefix("sha256:")).is_some_and(is_hash)
        };
        if self.image.as_ref().is_some_and(|text| !is_pinned(&text.sample())) {
            return Err(FieldError::at(
                "image",
                "signatures are checked by digest, so write it as REPOSITORY@sha256:…",
            ));
        }
        let times = [
            ("controlPlaneDeadline", self.control_plane_deadline),
            ("workersDeadline", self.workers_deadline),
            ("drainStalledAfter", self.drain_stalled_after),
            ("forceDrainAfter", self.force_drain_after),
        ];
        if let Some((key, _)) = times.into_iter().find(|(_, time)| *time == Some(Parsed(Duration::ZERO))) {
            return Err(FieldError::at(key, "0 leaves no time at all; give a longer one, or take the key out"));
        }
        if !self.silences && !self.silence_alerts.is_empty() {
            return Err(FieldError::at("silenceAlerts", "this needs `silences: true`"));
        }
        if self.force_drain_after.is_none() && !self.force_drain_except.is_empty() {
            return Err(FieldError::at("forceDrainExcept", "this needs `forceDrainAfter`"));
        }
        self.force_drain_except
            .iter()
            .try_for_each(|pattern| Text::from(pattern.replace('*', "x")).validate_name("forceDrainExcept"))
    }

    fn target(&self) -> TargetObject {
        TargetObject {
            api_version: "config.openshift.io/v1".into(),
            kind: "ClusterVersion".into(),
            namespace: String::new(),
            name: NAME.into(),
        }
    }

    fn identity(&self) -> Value {
        let Self {
            channel,
            image,
            control_plane_only,
            acks: _,
            accept_risks: _,
            control_plane_deadline: _,
            workers_deadline: _,
            silences: _,
            silence_alerts: _,
            capacity_reservation: _,
            drain_stalled_after: _,
            force_drain_after: _,
            force_drain_except: _,
        } = self;
        json!({"channel": channel, "image": image, "controlPlaneOnly": control_plane_only})
    }

    fn permissions(&self) -> Vec<Permission> {
        let follow = |group, resource| Permission::for_verbs(&["list", "watch"], group, resource, "");
        let always = [
            Permission::for_verbs(&["list", "watch", "patch"], CONFIG, "clusterversions", ""),
            Permission::for_verbs(&["get"], CONFIG, "infrastructures", ""),
            follow(CONFIG, "clusteroperators"),
            follow(MACHINE_CONFIG, "machineconfigpools"),
            follow(MACHINE_CONFIG, "machineconfigs"),
            follow("", "nodes"),
            acks::permissions(!self.acks.is_empty()),
        ];
        let optional = [
            (self.control_plane_only, Permission::for_verbs(&["patch"], MACHINE_CONFIG, "machineconfigpools", "")),
            (self.silences, openshift_route::permissions(openshift_route::ALERTMANAGER)),
            (self.capacity_reservation, capacity::permissions()),
            (self.force_drain_after.is_some(), drains::permissions()),
        ];
        always
            .into_iter()
            .chain(optional.into_iter().filter_map(|(is_on, needed)| is_on.then_some(needed)))
            .flatten()
            .collect()
    }

    /// The cluster itself gives its slowest operator this long.
    fn default_deadline(&self) -> Duration {
        Duration::from_mins(90)
    }

    fn step_deadline(&self, segment: Step, usual: Duration) -> Duration {
        match segment {
            Step::Preparation => usual.min(Duration::from_mins(30)),
            // The longer a request stands, the further from its window it may start.
            Step::Request => usual.min(Duration::from_mins(15)),
            Step::ControlPlane => self.control_plane_deadline.map_or(usual, |Parsed(own)| own),
            Step::Workers => self.workers_deadline.map_or(usual, |Parsed(own)| own),
            Step::Rollout | Step::Verification | Step::AfterSuccess => usual,
        }
    }

    fn respects_disruption_budgets(&self) -> bool {
        self.force_drain_after.is_none()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: false, pausable: false, whole_cluster: true }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        Ok(or_invalid(OpenShiftObservation::read(self, context).await?))
    }
}

impl Observation for OpenShiftObservation {
    fn status(&self, _: &Version, _: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        Ok(status::survey(self))
    }

    fn next(&self, goal: &AttemptContext<'_>) -> (Action, Progress) {
        (next::next(self, goal), next::progress(self))
    }

    fn step_progress(&self, _: &AttemptContext<'_>) -> StepProgress {
        next::detail(self)
    }

    fn timed_conditions(&self) -> Vec<String> {
        let is_unanswered = matches!(self.request_state(), Some(RequestState::Unanswered | RequestState::Overdue));
        let waits =
            [self.is_unlisted().then_some(available_updates::UNLISTED), is_unanswered.then_some(request::UNANSWERED)];
        self.drains.nodes.iter().cloned().chain(waits.into_iter().flatten().map(String::from)).collect()
    }

    fn warnings(&self) -> Vec<String> {
        self.reverted_upgrade_warning().into_iter().collect()
    }

    fn cleanup(&self, goal: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        cleanup::tidy(self, goal, failed)
    }
}
