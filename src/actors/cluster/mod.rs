//! The cluster actor owns one cluster's connection and upgrades, and the Scheduler, Validator and Upgrader that work on
//! them.

mod check_results;
mod in_flight;
mod probe;
mod probe_plan;
mod probe_requests;
mod reconcile;
mod unlisted;

use std::{cell::Cell, rc::Rc, sync::Arc};

use actix::{Actor, ActorFutureExt, Addr, Context, Handler, Message, ResponseActFuture, SpawnHandle, fut};
use jiff::Timestamp;
use tokio::sync::OwnedSemaphorePermit;

use self::{check_results::CheckResultWatch, probe_plan::ProbePlan};
pub use self::{
    in_flight::{AttemptDecision, FindInFlight, ListInFlight, RecordReport, RequestDecision},
    probe::RunProbe,
    unlisted::ForgetUpgrades,
};
use super::{
    ActorRef, SaveFailed, Services, SupervisedActor,
    admission::Admission,
    assignments::Assignment,
    scheduler::{ResetBackoff, Scheduler},
    supervisor::{ClusterReady, Supervisor},
    upgrader::{Upgrader, UpgraderPeers},
    validator::Validator,
};
use crate::{
    domain::{
        events::change::Change,
        health::component_conditions,
        reconcile::ClusterReconciler,
        steering::{Command, CommandStamp},
        types::names::{ClusterName, UpgradeId},
    },
    k8s::connection::Connection,
    metrics::daemon::ActorKind,
    preflight::ComponentResult,
    store::StoreError,
    util::limiter::Priority,
};

/// The actor that probes and reconciles one cluster.
pub struct ClusterActor {
    services: Rc<Services>,
    supervisor: Addr<Supervisor>,
    scheduler: SupervisedActor<Scheduler>,
    validator: SupervisedActor<Validator>,
    upgrader: SupervisedActor<Upgrader>,
    admission: ActorRef<Admission>,
    reconciler: ClusterReconciler,
    assignment: Option<Arc<Assignment>>,
    connection: Option<Connection>,
    /// Allows the connection to stay open between probes. Without a permit, its sockets are closed after each probe.
    connection_permit: Option<OwnedSemaphorePermit>,
    /// The latest check results, by component name.
    components: Box<[(String, ComponentResult)]>,
    check_result_watch: Option<Box<CheckResultWatch>>,
    /// Set for a cluster with many targets. Without it, every probe covers every target.
    probe_plan: Option<Box<ProbePlan>>,
    running_probe: Option<SpawnHandle>,
    is_probing_unlisted: bool,
    /// A probe that was requested while another probe was running.
    pending_probe: Option<Priority>,
    /// How many more probes may be routine, which means that they skip unchanged targets. A cancelled probe leaves 0.
    routine_probes_left: u8,
    /// The last probe scheduled the next one for a specific time.
    has_timed_probe: bool,
    /// At the last probe, one of the cluster's runs was aborted or rolling back.
    has_stopped_run: bool,
    /// Incremented whenever a probe is cancelled, because a ready future may still run after its cancellation.
    generation: u64,
}

/// Gives the cluster its part of a newly loaded fleet file.
#[derive(Message)]
#[rtype("()")]
pub struct Assign(pub Arc<Assignment>);

/// Requests a probe, because the cluster's gates may have changed.
#[derive(Message)]
#[rtype("()")]
pub struct TriggerProbe(pub Priority);

/// Requests a probe for an upgrade whose turn has come.
#[derive(Message)]
#[rtype("()")]
pub struct SlotReserved(pub UpgradeId);

/// Applies `retry`, `skip` or `rollback` to one upgrade. The reply is the upgrade's id if the command changed it.
#[derive(Message)]
#[rtype("Result<Option<UpgradeId>, SaveFailed>")]
pub struct SteerUpgrade {
    pub id: UpgradeId,
    pub stamp: CommandStamp,
    pub command: Command,
}

impl ClusterActor {
    pub async fn restore(
        name: ClusterName,
        services: Rc<Services>,
        supervisor: Addr<Supervisor>,
        admission: ActorRef<Admission>,
        address: Addr<Self>,
    ) -> Result<Self, StoreError> {
        let reconciler = ClusterReconciler::new(name.clone(), services.writer.state(Some(name)).await?);
        let metrics = &services.metrics;
        let validator = SupervisedActor::spawn(ActorKind::Validator, metrics, async |_| Ok(Validator::default()));
        let scheduler = {
            let services = services.clone();
            let cluster = address.clone();
            let admission = admission.clone();
            let has_started = Cell::new(false);
            SupervisedActor::spawn(ActorKind::Scheduler, metrics, async move |_| {
                let is_replacement = has_started.replace(true);
                Ok(Scheduler::new(services.clone(), cluster.clone(), admission.clone(), is_replacement))
            })
        };
        let upgrader = {
            let services = services.clone();
            let peers = UpgraderPeers {
                cluster: address,
                validator: validator.actor_ref.clone(),
                admission: admission.clone(),
            };
            SupervisedActor::spawn(ActorKind::Upgrader, metrics, async move |_| {
                Ok(Upgrader::new(services.clone(), peers.clone()))
            })
        };
        Ok(Self {
            services,
            supervisor,
            scheduler,
            validator,
            upgrader,
            admission,
            reconciler,
            assignment: None,
            connection: None,
            connection_permit: None,
            components: Box::default(),
            check_result_watch: None,
            probe_plan: None,
            running_probe: None,
            is_probing_unlisted: false,
            pending_probe: None,
            routine_probes_left: 0,
            has_timed_probe: false,
            has_stopped_run: false,
            generation: 0,
        })
    }

    /// Whether an attempt is in flight, or a target that has left the fleet file is still held.
    fn has_work(&self) -> bool {
        self.reconciler.in_flight().chain(self.reconciler.held_unlisted()).next().is_some()
    }

    /// Updates the cluster's record from its assignment. A cluster that has left the fleet file stays listed while it
    /// has work.
    fn update_listing(&mut self, now: Timestamp) -> Vec<Change> {
        let Some(assignment) = &self.assignment else { return Vec::new() };
        let is_busy = self.has_work();
        self.reconciler.edit_cluster(now, |state| {
            state.listed = assignment.cluster.is_some() || is_busy;
            if let Some(cluster) = &assignment.cluster {
                state.labels.clone_from(&cluster.labels);
                state.address = cluster.endpoint.address();
            }
        })
    }

    /// Recomputes each component's conditions from its last check result and from the upgrades that use the component.
    fn update_health(&mut self, now: Timestamp) -> Vec<Change> {
        let conditions = self.components.iter().map(|(name, component)| {
            let previous = self.reconciler.cluster().components.get(name.as_str()).map(Box::as_ref).unwrap_or_default();
            if component.is_pending {
                return (name.clone(), previous.to_vec());
            }
            let failures: Vec<_> = component
                .used_by
                .iter()
                .filter_map(|id| self.reconciler.get(id))
                .filter(|upgrade| upgrade.has_failure() && !upgrade.is_on_final_version())
                .map(|upgrade| format!("the upgrade of {} to {} failed", upgrade.id.target, upgrade.to))
                .collect();
            (name.clone(), component_conditions(&component.reading, &failures, previous, now))
        });
        let known = conditions.filter(|(_, conditions)| !conditions.is_empty());
        let components = known.map(|(name, conditions)| (name.into(), conditions.into())).collect();
        self.reconciler.edit_cluster(now, |state| state.components = components)
    }
}

impl Actor for ClusterActor {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        self.supervisor.do_send(ClusterReady(self.reconciler.cluster().name.clone()));
    }
}

impl Handler<Assign> for ClusterActor {
    type Result = ();

    fn handle(&mut self, Assign(assignment): Assign, ctx: &mut Context<Self>) {
        let now = Timestamp::now();
        let mut changes = self.reconciler.apply_spec(assignment.specs.clone(), now);
        self.assignment = Some(assignment);
        self.routine_probes_left = 0;
        changes.extend(self.update_listing(now));
        self.services.save_later(changes, ctx);
        self.scheduler.actor_ref.tell(ResetBackoff);
        self.restart_probe(Priority::Normal, ctx);
    }
}

impl Handler<TriggerProbe> for ClusterActor {
    type Result = ();

    fn handle(&mut self, TriggerProbe(priority): TriggerProbe, _: &mut Context<Self>) {
        self.request_probe(priority);
    }
}

impl Handler<SlotReserved> for ClusterActor {
    type Result = ();

    fn handle(&mut self, SlotReserved(id): SlotReserved, _: &mut Context<Self>) {
        self.count_start(&id.rollout);
        self.request_target_probe(id);
    }
}

impl Handler<SteerUpgrade> for ClusterActor {
    type Result = ResponseActFuture<Self, <SteerUpgrade as Message>::Result>;

    fn handle(&mut self, SteerUpgrade { id, stamp, command }: SteerUpgrade, ctx: &mut Context<Self>) -> Self::Result {
        let now = Timestamp::now();
        let Some(mut changes) = self.reconciler.steer(&command, &id, stamp, now) else {
            return Box::pin(fut::ready(Ok(None)));
        };
        changes.extend(self.update_listing(now));
        self.scheduler.actor_ref.tell(ResetBackoff);
        self.cancel_probe(ctx);
        self.request_target_probe(id.clone());
        Box::pin(self.services.save(changes).map(move |saved, _, _| saved.map(|()| Some(id))))
    }
}
