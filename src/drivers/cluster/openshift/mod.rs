//! The driver `openshift`.
//!
//! The cluster upgrades itself once its ClusterVersion requests a release. So the driver checks the cluster, makes the
//! request, and follows the control plane and every pool of nodes. It never forces an upgrade, and cannot roll back.

mod acks;
mod api;
mod available_updates;
mod capacity;
mod cleanup;
mod drains;
mod next;
mod observation;
mod pools;
mod progress;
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
        Action, AttemptContext, CleanupAction, Driver, Observation, ObserveContext, TargetObject,
        common::{error::into_observation, image},
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::{
        scalars::{Parsed, or_empty},
        text::{FieldError, Text},
    },
};

const CONFIG_GROUP: &str = "config.openshift.io";
const MACHINE_CONFIG_GROUP: &str = "machineconfiguration.openshift.io";
/// The name of a cluster's only ClusterVersion.
const CLUSTER_VERSION_NAME: &str = "version";
/// The key under which the annotation `fleetup.io/failed` records a failed version.
const FAILURE_KEY: &str = "release";

/// The settings of the driver `openshift`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct OpenShiftDriver {
    /// The update channel to switch to before the upgrade. Default: the cluster's current channel.
    channel: Option<Text>,
    /// The release image, by digest. With an image, the channel does not have to offer the version.
    image: Option<Text>,
    /// The admin gates to acknowledge, by key.
    #[serde(deserialize_with = "or_empty")]
    acks: Vec<Text>,
    /// The risks of a conditional update to accept, by name.
    #[serde(deserialize_with = "or_empty")]
    accept_risks: Vec<Text>,
    /// Keeps the worker pools paused through the hops of `via`, so that workers reboot only once.
    #[serde(deserialize_with = "or_empty")]
    control_plane_only: bool,
    /// The longest time without progress in the control plane. Default: progressDeadline.
    control_plane_deadline: Option<Parsed<Duration>>,
    /// The longest time without another worker being upgraded. Default: progressDeadline.
    workers_deadline: Option<Parsed<Duration>>,
    /// Silences the platform's warnings in the cluster's Alertmanager during the upgrade.
    #[serde(deserialize_with = "or_empty")]
    silences: bool,
    /// Alerts, by name, that are also silenced while the control plane is upgraded.
    #[serde(deserialize_with = "or_empty")]
    silence_alerts: Vec<Text>,
    /// Adds a spare worker for each MachineSet of workers, and removes it afterwards.
    #[serde(deserialize_with = "or_empty")]
    capacity_reservation: bool,
    /// How long a node's drain may last before it is reported as stalled. Default: 45m.
    drain_stalled_after: Option<Parsed<Duration>>,
    /// Deletes the pods that block a worker's drain for this long, ignoring their disruption budgets. Default: never.
    force_drain_after: Option<Parsed<Duration>>,
    /// Namespaces whose pods `forceDrainAfter` never deletes. `*` matches any text.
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
        if let Some(channel) = &self.channel {
            channel.validate_name("channel")?;
        }
        let is_hash = |hash: &str| hash.len() == 64 && hash.chars().all(|c| c.is_ascii_hexdigit());
        let is_pinned = |text: &str| {
            image::is_repository(image::repository(text))
                && image::digest(text).and_then(|digest| digest.strip_prefix("sha256:")).is_some_and(is_hash)
        };
        if self.image.as_ref().is_some_and(|text| !is_pinned(&text.sample())) {
            return Err(FieldError::at(
                "image",
                "signatures are checked by digest, so write the image as REPOSITORY@sha256:…",
            ));
        }
        let durations = [
            ("controlPlaneDeadline", self.control_plane_deadline),
            ("workersDeadline", self.workers_deadline),
            ("drainStalledAfter", self.drain_stalled_after),
            ("forceDrainAfter", self.force_drain_after),
        ];
        if let Some((key, _)) = durations.into_iter().find(|(_, duration)| *duration == Some(Parsed(Duration::ZERO))) {
            return Err(FieldError::at(key, "the duration must be longer than 0; raise it, or remove the key"));
        }
        if !self.silences && !self.silence_alerts.is_empty() {
            return Err(FieldError::at("silenceAlerts", "`silenceAlerts` needs `silences: true`"));
        }
        if self.force_drain_after.is_none() && !self.force_drain_except.is_empty() {
            return Err(FieldError::at("forceDrainExcept", "`forceDrainExcept` needs `forceDrainAfter`"));
        }
        for pattern in &self.force_drain_except {
            Text::from(pattern.replace('*', "x")).validate_name("forceDrainExcept")?;
        }
        Ok(())
    }

    fn target(&self) -> TargetObject {
        TargetObject {
            api_version: "config.openshift.io/v1".into(),
            kind: "ClusterVersion".into(),
            namespace: String::new(),
            name: CLUSTER_VERSION_NAME.into(),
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
            force_drain_after,
            force_drain_except,
        } = self;
        json!({
            "channel": channel, "image": image, "controlPlaneOnly": control_plane_only,
            "forceDrain": force_drain_after.is_some(), "forceDrainExcept": force_drain_except,
        })
    }

    fn permissions(&self) -> Vec<Permission> {
        let watch = |group, resource| Permission::for_verbs(&["list", "watch"], group, resource, "");
        let mut permissions = [
            Permission::for_verbs(&["list", "watch", "patch"], CONFIG_GROUP, "clusterversions", ""),
            Permission::for_verbs(&["get"], CONFIG_GROUP, "infrastructures", ""),
            watch(CONFIG_GROUP, "clusteroperators"),
            watch(MACHINE_CONFIG_GROUP, "machineconfigpools"),
            watch(MACHINE_CONFIG_GROUP, "machineconfigs"),
            watch("", "nodes"),
            acks::permissions(!self.acks.is_empty()),
        ]
        .concat();
        if self.control_plane_only {
            permissions.extend(Permission::for_verbs(&["patch"], MACHINE_CONFIG_GROUP, "machineconfigpools", ""));
        }
        if self.silences {
            permissions.extend(openshift_route::permissions(openshift_route::ALERTMANAGER));
        }
        if self.capacity_reservation {
            permissions.extend(capacity::permissions());
        }
        if self.force_drain_after.is_some() {
            permissions.extend(drains::permissions());
        }
        permissions
    }

    /// The cluster itself gives its slowest operator this long.
    fn default_deadline(&self) -> Duration {
        Duration::from_mins(90)
    }

    fn step_deadline(&self, step: Step, rollout_deadline: Duration) -> Duration {
        match step {
            Step::Preparation => rollout_deadline.min(Duration::from_mins(30)),
            // The longer a request stays pending, the further outside its window the upgrade may start.
            Step::Request => rollout_deadline.min(Duration::from_mins(15)),
            Step::ControlPlane => self.control_plane_deadline.map_or(rollout_deadline, |Parsed(deadline)| deadline),
            Step::Workers => self.workers_deadline.map_or(rollout_deadline, |Parsed(deadline)| deadline),
            Step::Rollout | Step::Verification | Step::AfterSuccess => rollout_deadline,
        }
    }

    fn respects_disruption_budgets(&self) -> bool {
        self.force_drain_after.is_none()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: false, pausable: false, whole_cluster: true }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        into_observation(OpenShiftObservation::read(self, context).await)
    }
}

impl Observation for OpenShiftObservation {
    fn status(&self, _: &Version, _: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        Ok(self.target_status())
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        (self.next_action(context), self.progress())
    }

    fn step_progress(&self, _: &AttemptContext<'_>) -> StepProgress {
        self.step_with_durations()
    }

    fn timed_conditions(&self) -> Vec<String> {
        let mut timers = self.drains.nodes.clone();
        if self.is_unlisted() {
            timers.push(available_updates::UNLISTED_TIMER.to_owned());
        }
        if matches!(self.request_state(), Some(RequestState::Unanswered | RequestState::Overdue)) {
            timers.push(request::UNANSWERED_TIMER.to_owned());
        }
        timers
    }

    fn warnings(&self) -> Vec<String> {
        self.reverted_upgrade_warning().into_iter().collect()
    }

    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        self.next_cleanup(context, failed)
    }
}
