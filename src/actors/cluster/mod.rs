//! The Cluster actor: one cluster's connection and upgrades, and the three children that work on them.

mod flight;
mod look;
mod results;

use std::{rc::Rc, sync::Arc, time::Duration};

use actix::{Actor, ActorFutureExt, Addr, Context, Handler, Message, ResponseActFuture, SpawnHandle};
use jiff::Timestamp;
use tokio::sync::OwnedSemaphorePermit;

pub use self::flight::{Clear, Fetch, Passage, Record};
use self::results::ResultWatch;
use super::{
    Child, Link, Services, Unsaved,
    admission::Admission,
    orders::Orders,
    scheduler::Scheduler,
    supervisor::{ClusterReady, Supervisor},
    upgrader::Upgrader,
    validator::Validator,
};
use crate::{
    domain::{
        agenda::Entry,
        backoff::Backoff,
        change::Change,
        docket::Docket,
        health::conditions,
        names::{ClusterName, UpgradeId},
        steering::{Command, Occasion},
    },
    k8s::connection::Connection,
    metrics::daemon::ActorKind,
    preflight::Component,
    store::StoreError,
    turnstile::Lane,
};

const FIRST_RETRY: Duration = Duration::from_millis(500);

pub struct Cluster {
    services: Rc<Services>,
    supervisor: Addr<Supervisor>,
    scheduler: Child<Scheduler>,
    validator: Child<Validator>,
    upgrader: Child<Upgrader>,
    docket: Docket,
    orders: Option<Arc<Orders>>,
    /// Those of the orders, with a selector's replaced by one for each match.
    entries: Arc<[Entry]>,
    connection: Option<Connection>,
    /// Without one, the connection rests between looks.
    kept: Option<OwnedSemaphorePermit>,
    components: Box<[(String, Component)]>,
    result_watch: Option<Box<ResultWatch>>,
    /// A look that waits for its place.
    queued: Option<(SpawnHandle, Lane)>,
    looking: Option<SpawnHandle>,
    look_again: Option<Lane>,
    /// How many more looks may be routine. A look that is cut short leaves none.
    routine_looks: u8,
    /// At the last look, one of its runs was aborted or going back.
    has_stopped_run: bool,
    /// Counts cancellations. A future that is ready may still run after it was cancelled.
    epoch: u64,
    next_look: Option<SpawnHandle>,
    retry: Backoff,
    /// It goes to the back of the line, so that one which keeps being withdrawn holds no other up.
    last_followed: Option<UpgradeId>,
}

#[derive(Message)]
#[rtype("()")]
pub struct Assign(pub Arc<Orders>);

/// Something may have changed: probe, inspect and decide.
#[derive(Message)]
#[rtype("()")]
pub struct Look(pub Lane);

/// A person's `retry`, `skip` or `rollback`. The answer is the upgrade's id, if that changed it.
#[derive(Message)]
#[rtype("Result<Option<UpgradeId>, Unsaved>")]
pub struct Direct {
    pub id: UpgradeId,
    pub occasion: Occasion,
    pub command: Command,
}

impl Cluster {
    pub async fn restore(
        name: ClusterName,
        services: Rc<Services>,
        supervisor: Addr<Supervisor>,
        admission: Link<Admission>,
        address: Addr<Self>,
    ) -> Result<Self, StoreError> {
        let docket = Docket::new(name.clone(), services.journal.state(Some(name)).await?);
        let (metrics, parent, shared) = (&services.metrics, address.clone(), services.clone());
        let validator = Child::spawn(ActorKind::Validator, metrics, async |_| Ok(Validator::default()));
        let checks = validator.link.clone();
        Ok(Self {
            scheduler: Child::spawn(ActorKind::Scheduler, metrics, async move |_| {
                Ok(Scheduler::new(parent.clone(), admission.clone()))
            }),
            validator,
            upgrader: Child::spawn(ActorKind::Upgrader, metrics, async move |_| {
                Ok(Upgrader::new(shared.clone(), address.clone(), checks.clone()))
            }),
            retry: Backoff::new(FIRST_RETRY, services.probe_interval),
            services,
            supervisor,
            docket,
            orders: None,
            entries: Arc::default(),
            connection: None,
            kept: None,
            components: Box::default(),
            result_watch: None,
            looking: None,
            queued: None,
            look_again: None,
            routine_looks: 0,
            has_stopped_run: false,
            epoch: 0,
            next_look: None,
            last_followed: None,
        })
    }

    /// Brings the records in line with the orders.
    fn enrol(&mut self, now: Timestamp) -> Vec<Change> {
        let Some(orders) = self.orders.clone() else { return Vec::new() };
        self.entries = self.docket.cluster().matched(&orders.entries).into();
        let mut changes = self.docket.enrol(&self.entries, now);
        let busy = self.docket.in_flight().next().is_some();
        changes.extend(self.docket.edit_cluster(now, |state| {
            state.listed = orders.cluster.is_some() || busy;
            if let Some(cluster) = &orders.cluster {
                state.labels.clone_from(&cluster.labels);
            }
        }));
        changes
    }

    /// A component's conditions follow from its last reading, and from the upgrades that it guards.
    fn update_health(&mut self, now: Timestamp) -> Vec<Change> {
        let health = self.components.iter().map(|(name, component)| {
            let failed = component.guards.iter().filter_map(|id| self.docket.get(id)).filter(|it| it.spends_budget());
            let failed: Vec<_> =
                failed.map(|it| format!("the upgrade of {} to {} failed", it.id.target, it.to)).collect();
            let before = self.docket.cluster().components.get(name).map(Vec::as_slice).unwrap_or_default();
            if component.is_pending {
                return (name.clone(), before.to_vec());
            }
            (name.clone(), conditions(&component.reading, &failed, before, now))
        });
        let health = health.filter(|(_, conditions)| !conditions.is_empty()).collect();
        self.docket.edit_cluster(now, |state| state.components = health)
    }
}

impl Actor for Cluster {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        self.supervisor.do_send(ClusterReady(self.docket.cluster().name.clone()));
    }
}

impl Handler<Assign> for Cluster {
    type Result = ();

    fn handle(&mut self, Assign(orders): Assign, ctx: &mut Context<Self>) {
        (self.orders, self.routine_looks) = (Some(orders), 0);
        let changes = self.enrol(Timestamp::now());
        self.services.save_later(changes, ctx);
        self.retry.reset();
        self.look_afresh(Lane::Usual, ctx);
    }
}

impl Handler<Look> for Cluster {
    type Result = ();

    fn handle(&mut self, Look(lane): Look, ctx: &mut Context<Self>) {
        self.look(lane, ctx);
    }
}

impl Handler<Direct> for Cluster {
    type Result = ResponseActFuture<Self, <Direct as Message>::Result>;

    fn handle(&mut self, Direct { id, occasion, command }: Direct, ctx: &mut Context<Self>) -> Self::Result {
        let mut applied = false;
        let mut changes =
            self.docket.edit(&id, Timestamp::now(), |upgrade| applied = command.apply(upgrade, occasion).is_ok());
        if applied {
            changes.insert(0, command.event(Some(occasion.run), Some(&id)));
            changes.extend(self.enrol(Timestamp::now()));
            self.retry.reset();
            self.look_afresh(Lane::Urgent, ctx);
        }
        Box::pin(self.services.save(changes).map(move |saved, _, _| saved.map(|()| applied.then_some(id))))
    }
}
