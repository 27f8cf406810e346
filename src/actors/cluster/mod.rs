//! The Cluster actor: one cluster's connection and upgrades, and the three children that work on them.

mod in_flight;
mod probe;
mod results;
mod unlisted;

use std::{cell::Cell, rc::Rc, sync::Arc};

use actix::{Actor, ActorFutureExt, Addr, Context, Handler, Message, ResponseActFuture, SpawnHandle, fut};
use jiff::Timestamp;
use tokio::sync::OwnedSemaphorePermit;

use self::results::ResultWatch;
pub use self::{
    in_flight::{AttemptDecision, ListInFlight, RecordReport, RequestDecision},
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

pub struct ClusterActor {
    services: Rc<Services>,
    supervisor: Addr<Supervisor>,
    scheduler: SupervisedActor<Scheduler>,
    validator: SupervisedActor<Validator>,
    upgrader: SupervisedActor<Upgrader>,
    admission: ActorRef<Admission>,
    reconciler: ClusterReconciler,
    orders: Option<Arc<Assignment>>,
    connection: Option<Connection>,
    /// Without one, the connection rests between looks.
    kept: Option<OwnedSemaphorePermit>,
    components: Box<[(String, ComponentResult)]>,
    result_watch: Option<Box<ResultWatch>>,
    probing: Option<SpawnHandle>,
    is_probing_unlisted: bool,
    /// Asked for while a probe was under way.
    probe_again: Option<Priority>,
    /// How many more probes may be routine. One that is cut short leaves none.
    routine_probes: u8,
    /// The last probe has asked for the next at a time of its own.
    has_timed_probe: bool,
    /// At the last probe, one of its runs was aborted or going back.
    has_stopped_run: bool,
    /// Counts cancellations. A future that is ready may still run after it was cancelled.
    epoch: u64,
}

#[derive(Message)]
#[rtype("()")]
pub struct Assign(pub Arc<Assignment>);

/// Something may have changed: probe, inspect and decide.
#[derive(Message)]
#[rtype("()")]
pub struct TriggerProbe(pub Priority);

/// A person's `retry`, `skip` or `rollback`. The answer is the upgrade's id, if that changed it.
#[derive(Message)]
#[rtype("Result<Option<UpgradeId>, SaveFailed>")]
pub struct SteerUpgrade {
    pub id: UpgradeId,
    pub occasion: CommandStamp,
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
            let (services, cluster, admission) = (services.clone(), address.clone(), admission.clone());
            let has_lived = Cell::new(false);
            SupervisedActor::spawn(ActorKind::Scheduler, metrics, async move |_| {
                Ok(Scheduler::new(services.clone(), cluster.clone(), admission.clone(), has_lived.replace(true)))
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
            orders: None,
            connection: None,
            kept: None,
            components: Box::default(),
            result_watch: None,
            probing: None,
            is_probing_unlisted: false,
            probe_again: None,
            routine_probes: 0,
            has_timed_probe: false,
            has_stopped_run: false,
            epoch: 0,
        })
    }

    /// An attempt is in flight, or a target that the fleet file no longer has is still held.
    fn has_work(&self) -> bool {
        self.reconciler.in_flight().chain(self.reconciler.held_unlisted()).next().is_some()
    }

    /// A cluster that has left the fleet file stays listed for as long as it has work.
    fn record_listing(&mut self, now: Timestamp) -> Vec<Change> {
        let Some(orders) = &self.orders else { return Vec::new() };
        let is_busy = self.has_work();
        self.reconciler.edit_cluster(now, |state| {
            state.listed = orders.cluster.is_some() || is_busy;
            if let Some(cluster) = &orders.cluster {
                state.labels.clone_from(&cluster.labels);
                state.address = cluster.endpoint.address();
            }
        })
    }

    /// A component's conditions follow from its last reading, and from the upgrades that it guards.
    fn update_health(&mut self, now: Timestamp) -> Vec<Change> {
        let health = self.components.iter().map(|(name, component)| {
            let failed = component
                .used_by
                .iter()
                .filter_map(|id| self.reconciler.get(id))
                .filter(|it| it.has_failure() && !it.is_on_final_version());
            let failed: Vec<_> =
                failed.map(|it| format!("the upgrade of {} to {} failed", it.id.target, it.to)).collect();
            let before = self.reconciler.cluster().components.get(name).map(Vec::as_slice).unwrap_or_default();
            if component.is_pending {
                return (name.clone(), before.to_vec());
            }
            (name.clone(), component_conditions(&component.reading, &failed, before, now))
        });
        let health = health.filter(|(_, conditions)| !conditions.is_empty()).collect();
        self.reconciler.edit_cluster(now, |state| state.components = health)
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

    fn handle(&mut self, Assign(orders): Assign, ctx: &mut Context<Self>) {
        let now = Timestamp::now();
        let mut changes = self.reconciler.apply_spec(orders.entries.clone(), now);
        self.orders = Some(orders);
        self.routine_probes = 0;
        changes.extend(self.record_listing(now));
        self.services.save_later(changes, ctx);
        self.scheduler.actor_ref.tell(ResetBackoff);
        self.probe_afresh(Priority::Normal, ctx);
    }
}

impl Handler<TriggerProbe> for ClusterActor {
    type Result = ();

    fn handle(&mut self, TriggerProbe(lane): TriggerProbe, _: &mut Context<Self>) {
        self.request_probe(lane);
    }
}

impl Handler<SteerUpgrade> for ClusterActor {
    type Result = ResponseActFuture<Self, <SteerUpgrade as Message>::Result>;

    fn handle(
        &mut self,
        SteerUpgrade { id, occasion, command }: SteerUpgrade,
        ctx: &mut Context<Self>,
    ) -> Self::Result {
        let now = Timestamp::now();
        let Some(mut changes) = self.reconciler.steer(&command, &id, occasion, now) else {
            return Box::pin(fut::ready(Ok(None)));
        };
        changes.extend(self.record_listing(now));
        self.scheduler.actor_ref.tell(ResetBackoff);
        self.probe_afresh(Priority::Urgent, ctx);
        Box::pin(self.services.save(changes).map(move |saved, _, _| saved.map(|()| Some(id))))
    }
}
