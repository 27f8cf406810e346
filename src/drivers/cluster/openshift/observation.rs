//! One read of an OpenShift cluster, and what it says about the hop in hand.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;

use super::{
    NAME, OpenShiftDriver,
    acks::AdminGates,
    api::{ClusterOperator, ClusterVersion, Entry, Infrastructure, MachineConfigPool, Release},
    available_updates::{REFETCH, UNLISTED},
    capacity::SpareCapacity,
    drains::Drains,
    pools::Pools,
    request::UNANSWERED,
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
        common::{annotations::Annotations, image},
    },
    k8s::{
        error::ApiError,
        read::{Filter, if_served},
    },
};

pub struct OpenShiftObservation {
    pub settings: OpenShiftDriver,
    pub to: Version,
    /// Where the last hop ends.
    pub final_version: Version,
    pub cluster: Arc<ClusterVersion>,
    pub annotations: Annotations<()>,
    pub operators: Vec<Arc<ClusterOperator>>,
    pub pools: Pools,
    pub gates: AdminGates,
    pub drains: Drains,
    pub capacity: Option<SpareCapacity>,
    pub silences: Option<Silences>,
    /// A pinned release is not listed, and the channel is too new for that to mean anything.
    pub may_list_late: bool,
    pub unanswered_for: Duration,
}

impl OpenShiftObservation {
    /// The inner error says why this cluster cannot be driven.
    pub async fn read(
        settings: &OpenShiftDriver,
        context: &mut ObserveContext<'_>,
    ) -> Result<Result<Self, String>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        // It may be slow to answer, so it comes before what a write rests on.
        let silences = if settings.silences { Some(Silences::read(reader).await) } else { None };
        let Some(cluster) = if_served(reader.get::<ClusterVersion>("", NAME).await)?.flatten() else {
            return Ok(Err("this is not an OpenShift cluster: it has no ClusterVersion named `version`".into()));
        };
        let marks = match Annotations::read(&cluster.metadata) {
            Ok(marks) => marks,
            Err(why) => return Ok(Err(why)),
        };
        let (settings, to, end) = (settings.clone(), context.to.clone(), context.final_version.clone());
        let (operators, pools, gates, drains) = Default::default();
        let mut view = Self {
            settings,
            to,
            final_version: end,
            cluster,
            annotations: marks,
            operators,
            pools,
            gates,
            drains,
            capacity: None,
            silences,
            may_list_late: false,
            unanswered_for: context.timers.map(|stopwatches| stopwatches.duration_of(UNANSWERED)).unwrap_or_default(),
        };
        // An attempt begins only after this has been asked, and the answer never changes.
        if context.timers.is_none() {
            let infrastructure = reader.fetch_fixed::<Infrastructure>("cluster").await?;
            if infrastructure.is_some_and(|it| it.status.control_plane_topology == "External") {
                return Ok(Err("its control plane is hosted; upgrade that from its management cluster".into()));
            }
        }
        view.may_list_late =
            view.is_unlisted() && context.timers.is_some_and(|stopwatches| stopwatches.duration_of(UNLISTED) < REFETCH);
        view.operators = reader.list("", Filter::All).await?;
        view.pools = Pools::read(reader, view.is_accepted()).await?;
        let is_gated =
            view.cluster.status.conditions.if_false("Upgradeable").is_some() || !view.settings.acks.is_empty();
        if is_gated && !view.is_accepted() && view.stream() != Stream::Z {
            view.gates = AdminGates::read(reader, &view.current_version(), &view.settings.acks).await?;
        }
        if view.settings.capacity_reservation {
            view.capacity = Some(SpareCapacity::read(reader).await?);
        }
        if let Some(stopwatches) = context.timers.filter(|_| view.is_accepted() && view.pools.any_rolling()) {
            view.drains = Drains::read(reader, &view.settings, stopwatches).await?;
        }
        Ok(Ok(view))
    }

    /// The pinned image is the last hop's.
    pub fn pinned_image(&self) -> Option<&str> {
        self.settings.image.as_deref().filter(|_| self.to == self.final_version)
    }

    /// Images are compared by digest, since a mirror has another name.
    fn is_wanted(&self, version: &str, found: &str) -> bool {
        match self.pinned_image().and_then(image::digest).zip(image::digest(found)) {
            Some((wanted, found)) => wanted == found && (version.is_empty() || version == self.to.as_str()),
            None => version == self.to.as_str(),
        }
    }

    /// What the spec asks for, if the operator has not accepted it.
    pub fn pending_request(&self) -> Option<&Release> {
        let accepted = &self.cluster.status.desired;
        self.cluster.spec.desired_update.as_ref().filter(|asked| {
            let differs = |asked: &str, accepted: &str| !asked.is_empty() && asked != accepted;
            differs(&asked.version, &accepted.version) || differs(&asked.image, &accepted.image)
        })
    }

    pub fn is_requested(&self) -> bool {
        self.pending_request().is_some_and(|asked| self.is_wanted(&asked.version, &asked.image))
    }

    pub fn is_accepted(&self) -> bool {
        let desired = &self.cluster.status.desired;
        desired.version == self.to.as_str() && self.is_wanted(&desired.version, &desired.image)
    }

    /// This hop's entry. An older one of the same version is another upgrade's.
    pub fn history_entry(&self) -> Option<&Entry> {
        self.cluster
            .status
            .history
            .first()
            .filter(|entry| self.is_accepted() && self.is_wanted(&entry.version, &entry.image))
    }

    pub fn is_control_plane_done(&self) -> bool {
        self.history_entry().is_some_and(Entry::is_completed)
    }

    /// No release is asked for or on its way.
    pub fn is_steady(&self) -> bool {
        self.pending_request().is_none() && self.cluster.status.history.first().is_some_and(Entry::is_completed)
    }

    fn completed(&self) -> impl Iterator<Item = Version> {
        let entries =
            self.cluster.status.history.iter().filter(|entry| entry.is_completed() && !entry.version.is_empty());
        entries.map(|entry| entry.version.as_str().into())
    }

    /// The last release that the control plane had in full.
    pub fn current_version(&self) -> Version {
        self.completed().next().unwrap_or_else(|| self.cluster.status.desired.version.as_str().into())
    }

    /// The release that this hop leaves.
    pub fn previous_version(&self) -> Version {
        self.completed()
            .find(|version| !self.is_accepted() || *version != self.to)
            .unwrap_or_else(|| self.current_version())
    }

    pub fn stream(&self) -> Stream {
        self.current_version().stream_to(&self.to)
    }

    /// Whether the workers sit this hop out.
    pub fn keeps_pools_paused(&self) -> bool {
        self.settings.control_plane_only && self.to != self.final_version
    }

    /// Those that this hop has to move.
    pub fn pools_to_upgrade(&self) -> impl Iterator<Item = &MachineConfigPool> {
        self.pools.iter().filter(|pool| !(self.keeps_pools_paused() && pool.spec.paused && !pool.is_control_plane()))
    }

    pub fn outdated_pools(&self) -> impl Iterator<Item = &MachineConfigPool> {
        self.pools_to_upgrade().filter(|pool| !self.pools.has_release(pool, &self.to))
    }

    /// What the cluster reports to be wrong with it.
    pub fn reported_problem(&self) -> Option<String> {
        let ailment = |operator: &Arc<ClusterOperator>| {
            let conditions = &operator.status.conditions;
            let state = if conditions.is_true("Degraded") { "degraded" } else { "not available" };
            (conditions.is_true("Degraded") || !conditions.is_true("Available"))
                .then(|| format!("{} is {state}", operator.name_any()))
        };
        let operators: Vec<_> = self.operators.iter().filter_map(ailment).collect();
        let operators = (!operators.is_empty()).then(|| format!("of its operators, {}", short_list(operators)));
        let failing = self
            .cluster
            .status
            .conditions
            .if_true("Failing")
            .map(|failing| format!("the ClusterVersion has {failing}"));
        let all: Vec<_> = operators
            .into_iter()
            .chain(failing)
            .chain(self.pools.iter().find_map(MachineConfigPool::degradation))
            .collect();
        (!all.is_empty()).then(|| all.join("; "))
    }

    /// The cluster's own report, and each pool. A pool is unsettled while a node joins, leaves or reboots.
    pub fn instances(&self) -> Vec<Instance> {
        let invalid =
            self.cluster.status.conditions.if_true("Invalid").map(|it| format!("the ClusterVersion has {it}"));
        let own = self.reported_problem().or(invalid).map_or(InstanceState::Ready, InstanceState::Failing);
        let mut parts = vec![Instance::named("the ClusterVersion", own)];
        for pool in self.pools_to_upgrade().filter(|pool| !pool.spec.paused) {
            let state = if pool.is_settled() { InstanceState::Ready } else { InstanceState::Starting(pool.summary()) };
            parts.push(Instance::named(format!("pool {}", pool.name_any()), state));
        }
        parts
    }
}
