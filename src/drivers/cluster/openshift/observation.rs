//! One read of an OpenShift cluster, and what it says about the hop in hand.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;

use super::{
    NAME, OpenShiftDriver,
    acks::Gates,
    api::{ClusterOperator, ClusterVersion, Entry, Infrastructure, MachineConfigPool, Release},
    available_updates::{REFETCH, UNLISTED},
    capacity::Capacity,
    drains::Drains,
    pools::Pools,
    request::UNANSWERED,
    silences::Silences,
};
use crate::{
    domain::{
        health::{Part, PartState},
        types::{
            names::some_of,
            version::{Stream, Version},
        },
    },
    drivers::{
        Focus,
        common::{annotations::Marks, image},
    },
    k8s::{
        error::ApiError,
        read::{Filter, if_served},
    },
};

pub struct View {
    pub settings: OpenShiftDriver,
    pub to: Version,
    /// Where the last hop ends.
    pub end: Version,
    pub cluster: Arc<ClusterVersion>,
    pub marks: Marks<()>,
    pub operators: Vec<Arc<ClusterOperator>>,
    pub pools: Pools,
    pub gates: Gates,
    pub drains: Drains,
    pub capacity: Option<Capacity>,
    pub silences: Option<Silences>,
    /// A pinned release is not listed, and the channel is too new for that to mean anything.
    pub may_list_late: bool,
    pub unanswered_for: Duration,
}

impl View {
    /// The inner error says why this cluster cannot be driven.
    pub async fn read(settings: &OpenShiftDriver, context: &mut Focus<'_>) -> Result<Result<Self, String>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        // It may be slow to answer, so it comes before what a write rests on.
        let silences = if settings.silences { Some(Silences::read(reader).await) } else { None };
        let Some(cluster) = if_served(reader.get::<ClusterVersion>("", NAME).await)?.flatten() else {
            return Ok(Err("this is not an OpenShift cluster: it has no ClusterVersion named `version`".into()));
        };
        let marks = match Marks::read(&cluster.metadata) {
            Ok(marks) => marks,
            Err(why) => return Ok(Err(why)),
        };
        let (settings, to, end) = (settings.clone(), context.to.clone(), context.end.clone());
        let (operators, pools, gates, drains) = Default::default();
        let mut view = Self {
            settings,
            to,
            end,
            cluster,
            marks,
            operators,
            pools,
            gates,
            drains,
            capacity: None,
            silences,
            may_list_late: false,
            unanswered_for: context.flight.map(|stopwatches| stopwatches.lasted(UNANSWERED)).unwrap_or_default(),
        };
        // An attempt begins only after this has been asked, and the answer never changes.
        if context.flight.is_none() {
            let infrastructure = reader.fetch_fixed::<Infrastructure>("cluster").await?;
            if infrastructure.is_some_and(|it| it.status.control_plane_topology == "External") {
                return Ok(Err("its control plane is hosted; upgrade that from its management cluster".into()));
            }
        }
        view.may_list_late =
            view.is_unlisted() && context.flight.is_some_and(|stopwatches| stopwatches.lasted(UNLISTED) < REFETCH);
        view.operators = reader.list("", Filter::All).await?;
        view.pools = Pools::read(reader, view.is_accepted()).await?;
        let is_gated =
            view.cluster.status.conditions.if_false("Upgradeable").is_some() || !view.settings.acks.is_empty();
        if is_gated && !view.is_accepted() && view.stream() != Stream::Z {
            view.gates = Gates::read(reader, &view.current(), &view.settings.acks).await?;
        }
        if view.settings.capacity_reservation {
            view.capacity = Some(Capacity::read(reader).await?);
        }
        if let Some(stopwatches) = context.flight.filter(|_| view.is_accepted() && view.pools.any_rolling()) {
            view.drains = Drains::read(reader, &view.settings, stopwatches).await?;
        }
        Ok(Ok(view))
    }

    /// The pinned image is the last hop's.
    pub fn pinned(&self) -> Option<&str> {
        self.settings.image.as_deref().filter(|_| self.to == self.end)
    }

    /// Images are compared by digest, since a mirror has another name.
    fn is_wanted(&self, version: &str, found: &str) -> bool {
        match self.pinned().and_then(image::digest).zip(image::digest(found)) {
            Some((wanted, found)) => wanted == found && (version.is_empty() || version == self.to.as_str()),
            None => version == self.to.as_str(),
        }
    }

    /// What the spec asks for, if the operator has not accepted it.
    pub fn request(&self) -> Option<&Release> {
        let accepted = &self.cluster.status.desired;
        self.cluster.spec.desired_update.as_ref().filter(|asked| {
            let differs = |asked: &str, accepted: &str| !asked.is_empty() && asked != accepted;
            differs(&asked.version, &accepted.version) || differs(&asked.image, &accepted.image)
        })
    }

    pub fn is_requested(&self) -> bool {
        self.request().is_some_and(|asked| self.is_wanted(&asked.version, &asked.image))
    }

    pub fn is_accepted(&self) -> bool {
        let desired = &self.cluster.status.desired;
        desired.version == self.to.as_str() && self.is_wanted(&desired.version, &desired.image)
    }

    /// This hop's entry. An older one of the same version is another upgrade's.
    pub fn entry(&self) -> Option<&Entry> {
        self.cluster
            .status
            .history
            .first()
            .filter(|entry| self.is_accepted() && self.is_wanted(&entry.version, &entry.image))
    }

    pub fn is_control_plane_done(&self) -> bool {
        self.entry().is_some_and(Entry::is_completed)
    }

    /// No release is asked for or on its way.
    pub fn is_steady(&self) -> bool {
        self.request().is_none() && self.cluster.status.history.first().is_some_and(Entry::is_completed)
    }

    fn completed(&self) -> impl Iterator<Item = Version> {
        let entries =
            self.cluster.status.history.iter().filter(|entry| entry.is_completed() && !entry.version.is_empty());
        entries.map(|entry| entry.version.as_str().into())
    }

    /// The last release that the control plane had in full.
    pub fn current(&self) -> Version {
        self.completed().next().unwrap_or_else(|| self.cluster.status.desired.version.as_str().into())
    }

    /// The release that this hop leaves.
    pub fn previous(&self) -> Version {
        self.completed().find(|version| !self.is_accepted() || *version != self.to).unwrap_or_else(|| self.current())
    }

    pub fn stream(&self) -> Stream {
        self.current().stream_to(&self.to)
    }

    /// Whether the workers sit this hop out.
    pub fn keeps_pools_paused(&self) -> bool {
        self.settings.control_plane_only && self.to != self.end
    }

    /// Those that this hop has to move.
    pub fn pools_due(&self) -> impl Iterator<Item = &MachineConfigPool> {
        self.pools.iter().filter(|pool| !(self.keeps_pools_paused() && pool.spec.paused && !pool.is_control_plane()))
    }

    pub fn pools_behind(&self) -> impl Iterator<Item = &MachineConfigPool> {
        self.pools_due().filter(|pool| !self.pools.has_release(pool, &self.to))
    }

    /// What the cluster reports to be wrong with it.
    pub fn trouble(&self) -> Option<String> {
        let ailment = |operator: &Arc<ClusterOperator>| {
            let conditions = &operator.status.conditions;
            let state = if conditions.is_true("Degraded") { "degraded" } else { "not available" };
            (conditions.is_true("Degraded") || !conditions.is_true("Available"))
                .then(|| format!("{} is {state}", operator.name_any()))
        };
        let operators: Vec<_> = self.operators.iter().filter_map(ailment).collect();
        let operators = (!operators.is_empty()).then(|| format!("of its operators, {}", some_of(operators)));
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
    pub fn parts(&self) -> Vec<Part> {
        let invalid =
            self.cluster.status.conditions.if_true("Invalid").map(|it| format!("the ClusterVersion has {it}"));
        let own = self.trouble().or(invalid).map_or(PartState::Ready, PartState::Failing);
        let mut parts = vec![Part::named("the ClusterVersion", own)];
        for pool in self.pools_due().filter(|pool| !pool.spec.paused) {
            let state = if pool.is_settled() { PartState::Ready } else { PartState::Starting(pool.summary()) };
            parts.push(Part::named(format!("pool {}", pool.name_any()), state));
        }
        parts
    }
}
