//! Reads an OpenShift cluster, and tells how far the current hop has got.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;

use super::{
    CLUSTER_VERSION_NAME, OpenShiftDriver,
    acks::AdminGates,
    api::{ClusterOperator, ClusterVersion, Infrastructure, MachineConfigPool, OpenShiftRelease, UpdateHistory},
    available_updates::{UNLISTED_TIMER, UPDATE_LIST_WAIT},
    capacity::SpareCapacity,
    drains::Drains,
    pools::Pools,
    request::UNANSWERED_TIMER,
    silences::Silences,
};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        types::{
            names::short_list,
            version::{Stream, Version},
        },
    },
    drivers::{
        ObserveContext,
        common::{annotations::Annotations, error::ObserveError, image, owners::field_manager},
    },
    k8s::read::{Filter, if_served},
};

/// Why the driver cannot upgrade a cluster.
#[derive(Debug, thiserror::Error)]
enum OpenShiftError {
    #[error("this is not an OpenShift cluster: it has no ClusterVersion named `version`")]
    NoClusterVersion,
    #[error("the cluster's control plane is hosted; upgrade the control plane from its management cluster")]
    HostedControlPlane,
}

/// One read of an OpenShift cluster, for one hop of an upgrade.
pub struct OpenShiftObservation {
    pub settings: OpenShiftDriver,
    /// The version of this hop.
    pub to: Version,
    /// The version of the last hop.
    pub final_version: Version,
    pub cluster: Arc<ClusterVersion>,
    pub annotations: Annotations<()>,
    pub operators: Vec<Arc<ClusterOperator>>,
    pub pools: Pools,
    pub gates: AdminGates,
    pub drains: Drains,
    /// `None` without the setting `capacityReservation`.
    pub capacity: Option<SpareCapacity>,
    /// `None` without the setting `silences`.
    pub silences: Option<Silences>,
    /// Whether the pinned release is not listed, but the cluster may not have fetched the new channel's updates yet.
    pub is_awaiting_update_list: bool,
    /// How long the cluster-version operator has not answered the request.
    pub unanswered_for: Duration,
}

impl OpenShiftObservation {
    pub async fn read(settings: &OpenShiftDriver, context: &mut ObserveContext<'_>) -> Result<Self, ObserveError> {
        let reader = &mut *context.clients.kubernetes;
        // Alertmanager may answer slowly, so it is read before the objects that a write is decided on.
        let silences = if settings.silences { Some(Silences::read(reader).await) } else { None };
        let Some(cluster) = if_served(reader.get::<ClusterVersion>("", CLUSTER_VERSION_NAME).await)?.flatten() else {
            return Err(ObserveError::invalid(OpenShiftError::NoClusterVersion));
        };
        let mut observation = Self {
            settings: settings.clone(),
            to: context.to.clone(),
            final_version: context.final_version.clone(),
            annotations: Annotations::parse(&cluster.metadata).map_err(ObserveError::invalid)?,
            cluster,
            operators: Vec::new(),
            pools: Pools::default(),
            gates: AdminGates::default(),
            drains: Drains::default(),
            capacity: None,
            silences,
            is_awaiting_update_list: false,
            unanswered_for: context.timers.map(|timers| timers.duration_of(UNANSWERED_TIMER)).unwrap_or_default(),
        };
        // The topology never changes, and was checked before an attempt began, so an attempt does not read it again.
        if context.timers.is_none() {
            let infrastructure = reader.fetch_fixed::<Infrastructure>("cluster").await?;
            if infrastructure.is_some_and(|infrastructure| infrastructure.status.control_plane_topology == "External") {
                return Err(ObserveError::invalid(OpenShiftError::HostedControlPlane));
            }
        }
        observation.is_awaiting_update_list = observation.is_unlisted()
            && context.timers.is_some_and(|timers| timers.duration_of(UNLISTED_TIMER) < UPDATE_LIST_WAIT);
        observation.operators = reader.list("", Filter::All).await?;
        observation.pools = Pools::read(reader, observation.is_accepted()).await?;
        let may_have_gates =
            observation.cluster.status.conditions.if_false("Upgradeable").is_some() || !settings.acks.is_empty();
        if may_have_gates && !observation.is_accepted() && !observation.is_patch_upgrade() {
            observation.gates = AdminGates::read(reader, &observation.current_version(), &settings.acks).await?;
        }
        if settings.capacity_reservation {
            observation.capacity = Some(SpareCapacity::read(reader).await?);
        }
        if let Some(timers) = context.timers
            && observation.is_accepted()
            && observation.pools.is_any_rolling()
        {
            observation.drains = Drains::read(reader, settings, timers).await?;
        }
        Ok(observation)
    }

    /// The setting `image`, which applies only to the last hop.
    pub fn pinned_image(&self) -> Option<&str> {
        if self.to == self.final_version { self.settings.image.as_deref() } else { None }
    }

    /// Whether a release is this hop's release. Images are compared by digest, because a mirror has another name.
    fn is_wanted_release(&self, version: &str, release_image: &str) -> bool {
        match self.pinned_image().and_then(image::digest).zip(image::digest(release_image)) {
            Some((wanted, found)) => wanted == found && (version.is_empty() || version == self.to.as_str()),
            None => version == self.to.as_str(),
        }
    }

    /// The release that the spec requests, if the cluster-version operator has not accepted it.
    pub fn pending_request(&self) -> Option<&OpenShiftRelease> {
        let accepted = &self.cluster.status.desired;
        self.cluster.spec.desired_update.as_ref().filter(|requested| {
            let differs = |requested: &str, accepted: &str| !requested.is_empty() && requested != accepted;
            differs(&requested.version, &accepted.version) || differs(&requested.image, &accepted.image)
        })
    }

    /// The field manager that last set the request.
    pub fn request_manager(&self) -> Option<String> {
        field_manager(&self.cluster.metadata, &["f:spec", "f:desiredUpdate"])
    }

    /// Whether the pending request is for this hop's release.
    pub fn is_requested(&self) -> bool {
        self.pending_request().is_some_and(|requested| self.is_wanted_release(&requested.version, &requested.image))
    }

    /// Whether the cluster-version operator has accepted this hop's release.
    pub fn is_accepted(&self) -> bool {
        let desired = &self.cluster.status.desired;
        desired.version == self.to.as_str() && self.is_wanted_release(&desired.version, &desired.image)
    }

    /// This hop's entry in the history. Only the newest entry counts: an older entry belongs to another upgrade.
    pub fn history_entry(&self) -> Option<&UpdateHistory> {
        let newest = self.cluster.status.history.first()?;
        (self.is_accepted() && self.is_wanted_release(&newest.version, &newest.image)).then_some(newest)
    }

    pub fn is_control_plane_done(&self) -> bool {
        self.history_entry().is_some_and(UpdateHistory::is_completed)
    }

    /// Whether no release is requested or being applied.
    pub fn is_steady(&self) -> bool {
        self.pending_request().is_none() && self.cluster.status.history.first().is_some_and(UpdateHistory::is_completed)
    }

    /// The versions of the completed upgrades, newest first.
    fn completed_versions(&self) -> impl Iterator<Item = Version> {
        let entries =
            self.cluster.status.history.iter().filter(|entry| entry.is_completed() && !entry.version.is_empty());
        entries.map(|entry| entry.version.as_str().into())
    }

    /// The last release that the control plane completed.
    pub fn current_version(&self) -> Version {
        self.completed_versions().next().unwrap_or_else(|| self.cluster.status.desired.version.as_str().into())
    }

    /// The release that this hop starts from.
    pub fn previous_version(&self) -> Version {
        self.completed_versions()
            .find(|version| !self.is_accepted() || *version != self.to)
            .unwrap_or_else(|| self.current_version())
    }

    /// Whether this hop stays within the current minor version (a z-stream upgrade).
    pub fn is_patch_upgrade(&self) -> bool {
        self.current_version().stream_to(&self.to) == Stream::Z
    }

    /// Whether `controlPlaneOnly` makes the workers skip this hop.
    pub fn keeps_pools_paused(&self) -> bool {
        self.settings.control_plane_only && self.to != self.final_version
    }

    /// The pools that this hop has to upgrade.
    pub fn pools_to_upgrade(&self) -> impl Iterator<Item = &MachineConfigPool> {
        self.pools.iter().filter(|pool| !(self.keeps_pools_paused() && pool.spec.paused && !pool.is_control_plane()))
    }

    /// The pools that this hop has to upgrade, and whose nodes do not all have the release yet.
    pub fn outdated_pools(&self) -> impl Iterator<Item = &MachineConfigPool> {
        self.pools_to_upgrade().filter(|pool| !self.pools.has_release(pool, &self.to))
    }

    /// The unhealthy operators, the condition `Failing` and the first degraded pool, as one message.
    pub fn reported_problem(&self) -> Option<String> {
        let mut unhealthy_operators = Vec::new();
        for operator in &self.operators {
            if operator.status.conditions.is_true("Degraded") {
                unhealthy_operators.push(format!("{} is degraded", operator.name_any()));
            } else if !operator.status.conditions.is_true("Available") {
                unhealthy_operators.push(format!("{} is not available", operator.name_any()));
            }
        }
        let mut problems = Vec::new();
        if !unhealthy_operators.is_empty() {
            problems.push(format!("unhealthy operators: {}", short_list(unhealthy_operators)));
        }
        if let Some(failing) = self.cluster.status.conditions.if_true("Failing") {
            problems.push(format!("the ClusterVersion has {failing}"));
        }
        problems.extend(self.pools.iter().find_map(MachineConfigPool::degraded_reason));
        (!problems.is_empty()).then(|| problems.join("; "))
    }

    /// A reported problem, or else the ClusterVersion's condition `Invalid`.
    pub fn unhealthy_reason(&self) -> Option<String> {
        let invalid = self.cluster.status.conditions.if_true("Invalid");
        self.reported_problem().or(invalid.map(|condition| format!("the ClusterVersion has {condition}")))
    }

    /// One instance for the ClusterVersion, and one for each pool. A pool counts as starting while a node joins,
    /// leaves or reboots.
    pub fn instances(&self) -> Vec<Instance> {
        let cluster_state = self.unhealthy_reason().map_or(InstanceState::Ready, InstanceState::Failing);
        let mut instances = vec![Instance::named("the ClusterVersion", cluster_state)];
        for pool in self.pools_to_upgrade().filter(|pool| !pool.spec.paused) {
            let state = if pool.is_settled() { InstanceState::Ready } else { InstanceState::Starting(pool.summary()) };
            instances.push(Instance::named(format!("pool {}", pool.name_any()), state));
        }
        instances
    }
}
