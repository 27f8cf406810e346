//! The Cluster actor: one cluster's connection and upgrades, and the three children that work on them.

mod look;

use std::{collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use actix::{
    Actor, ActorFutureExt, Addr, Context, Handler, MailboxError, Message, ResponseActFuture, SpawnHandle, WrapFuture,
    fut,
};
use jiff::Timestamp;

use super::{
    Child, Link, Services,
    admission::Admission,
    orders::Orders,
    scheduler::{Permit, Scheduler},
    supervisor::{ClusterReady, Supervisor},
    upgrader::Upgrader,
    validator::{Component, Validator},
};
use crate::{
    domain::{
        attempt::Report,
        backoff::Backoff,
        change::Change,
        docket::Docket,
        health::conditions,
        names::{AttemptId, ClusterName, UpgradeId},
        upgrade::Upgrade,
        wait::{Reason, Wait},
    },
    k8s::{connection::Connection, lease::TargetLease},
    metrics::daemon::ActorKind,
    store::StoreError,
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
    connection: Option<Connection>,
    components: BTreeMap<String, Component>,
    looking: Option<SpawnHandle>,
    look_again: bool,
    next_look: Option<SpawnHandle>,
    retry: Backoff,
    /// Goes to the Upgrader once, with an attempt that has only just been made.
    lease: Option<TargetLease>,
    /// It goes to the back of the line, so that one which keeps being withdrawn holds no other up.
    last_followed: Option<UpgradeId>,
}

#[derive(Message)]
#[rtype("()")]
pub struct Assign(pub Arc<Orders>);

/// Something may have changed: probe, inspect and decide.
#[derive(Message)]
#[rtype("()")]
pub struct Look;

/// The Upgrader asks for the attempt in flight.
#[derive(Message)]
#[rtype("Option<Assignment>")]
pub struct Fetch;

pub struct Assignment {
    pub upgrade: Arc<Upgrade>,
    pub connection: Option<Connection>,
    /// As preflight saw it. `None` when the attempt is resumed, and preflight is out of date.
    pub lease: Option<TargetLease>,
}

/// The answer comes once the report is stored. It is false for an attempt that is no longer in flight.
#[derive(Message)]
#[rtype("bool")]
pub struct Record(pub AttemptId, pub Report);

/// Asks what forbids the attempt's next write.
#[derive(Message)]
#[rtype("Result<Option<Wait>, MailboxError>")]
pub struct Clear(pub AttemptId);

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
        Ok(Self {
            scheduler: Child::spawn(ActorKind::Scheduler, metrics, async move |_| {
                Ok(Scheduler::new(parent.clone(), admission.clone()))
            }),
            validator: Child::spawn(ActorKind::Validator, metrics, async |_| Ok(Validator::default())),
            upgrader: Child::spawn(ActorKind::Upgrader, metrics, async move |_| {
                Ok(Upgrader::new(shared.clone(), address.clone()))
            }),
            retry: Backoff::new(FIRST_RETRY, services.probe_interval),
            services,
            supervisor,
            docket,
            orders: None,
            connection: None,
            components: BTreeMap::new(),
            looking: None,
            look_again: false,
            next_look: None,
            lease: None,
            last_followed: None,
        })
    }

    fn flying(&self, attempt: &AttemptId) -> Option<Arc<Upgrade>> {
        self.docket.in_flight().filter(|upgrade| upgrade.in_flight().is_some_and(|it| it.id == *attempt)).cloned()
    }

    /// Brings the records in line with the orders.
    fn enrol(&mut self, now: Timestamp) -> Vec<Change> {
        let Some(orders) = self.orders.clone() else { return Vec::new() };
        let entries: Vec<_> = orders.tasks.iter().map(|task| task.entry.clone()).collect();
        let mut changes = self.docket.enrol(&entries, now);
        let busy = self.docket.in_flight().is_some();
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
            (name.clone(), conditions(&component.reading, &failed, before, now))
        });
        let health = health.collect();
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
        self.orders = Some(orders);
        let changes = self.enrol(Timestamp::now());
        self.services.save_later(changes, ctx);
        self.retry.reset();
        self.look_afresh(ctx);
    }
}

impl Handler<Look> for Cluster {
    type Result = ();

    fn handle(&mut self, _: Look, ctx: &mut Context<Self>) {
        self.look(ctx);
    }
}

impl Handler<Fetch> for Cluster {
    type Result = Option<Assignment>;

    fn handle(&mut self, _: Fetch, _: &mut Context<Self>) -> Self::Result {
        let upgrade = self.docket.in_flight()?.clone();
        Some(Assignment { upgrade, connection: self.connection.clone(), lease: self.lease.take() })
    }
}

impl Handler<Record> for Cluster {
    type Result = ResponseActFuture<Self, bool>;

    fn handle(&mut self, Record(attempt, report): Record, ctx: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("cluster");
        let Some(before) = self.flying(&attempt) else { return Box::pin(fut::ready(false)) };
        let now = Timestamp::now();
        let has_result = before.in_flight().is_some_and(|attempt| attempt.result.is_some());
        let may_repeat = has_result || matches!(report, Report::Withdrawn(_));
        let mut changes = self.docket.edit(&before.id, now, |upgrade| upgrade.apply(report, now));
        if !self.components.is_empty() {
            changes.extend(self.update_health(now));
        }
        if self.docket.in_flight().is_none() {
            changes.extend(self.enrol(now));
            self.cancel_look(ctx);
            if may_repeat {
                let pause = self.retry.next(fastrand::f64());
                self.look_in(pause, ctx);
            } else {
                self.retry.reset();
                self.look(ctx);
            }
        }
        Box::pin(self.services.save(changes).map(|saved, _, _| saved.is_ok()))
    }
}

impl Handler<Clear> for Cluster {
    type Result = ResponseActFuture<Self, <Clear as Message>::Result>;

    fn handle(&mut self, Clear(attempt): Clear, _: &mut Context<Self>) -> Self::Result {
        let Some(upgrade) = self.flying(&attempt) else { return Box::pin(fut::ready(Err(MailboxError::Closed))) };
        let task = self.orders.as_ref().and_then(|orders| orders.task(&upgrade.id));
        let permit = match task.filter(|task| task.entry.run == upgrade.run) {
            _ if upgrade.in_flight().is_some_and(|it| !it.is_starting()) => {
                Permit::Continue(upgrade.id.rollout.clone())
            }
            Some(task) => Permit::Open(task.clone()),
            None => {
                let wait = Wait::new(Reason::FleetFileStale, "the fleet file in force does not ask for this upgrade");
                return Box::pin(fut::ready(Ok(Some(wait))));
            }
        };
        Box::pin(self.scheduler.link.ask(permit).into_actor(self).map(|answer, _, _| answer?))
    }
}
