//! The Supervisor: it keeps the fleet file in force, and an actor alive for each cluster.

mod reload;
mod steer;

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, HashSet},
    rc::Rc,
    sync::Arc,
};

use actix::{
    Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, MailboxError, Message, ResponseActFuture, WrapFuture,
    fut,
};
use jiff::Timestamp;

use self::reload::Watch;
pub use self::{reload::Reload, steer::Steer};
use super::{
    Child, Services,
    admission::{Admission, Conclude, Mandate},
    cluster::{Assign, Cluster, Look},
    metrics::{FleetMetrics, Gather, ResultMetrics, Snapshot},
    notifier::{Enlist, Flush, Notifier},
    orders::Orders,
};
use crate::{
    config::fleet::Fleet,
    domain::{
        agenda::Agenda,
        names::{ClusterName, RolloutName},
        outlook::Ending,
        run::Run,
        state::State,
    },
    metrics::{daemon::ActorKind, results::Results},
    store::StoreError,
};

pub struct Supervisor {
    services: Rc<Services>,
    /// Outlives this actor, so that a broken file cannot be what a rebuilt one starts from.
    mandate: Rc<RefCell<Mandate>>,
    watch: Watch,
    admission: Child<Admission>,
    results: Child<ResultMetrics>,
    gauges: Child<FleetMetrics>,
    notifier: Child<Notifier>,
    clusters: HashMap<ClusterName, (Child<Cluster>, Arc<Orders>)>,
    /// Stored clusters, which have to be wound up if the file no longer lists them.
    inherited: Vec<ClusterName>,
    /// Whether the clusters' orders come from the present mandate.
    in_force: bool,
    /// Clusters that have not been looked at under their present orders.
    unseen: HashSet<ClusterName>,
}

#[derive(Message)]
#[rtype("()")]
pub(super) struct AdmissionReady;

/// Admission has stored the runs of this fleet.
#[derive(Message)]
#[rtype("()")]
pub(super) struct Loaded {
    pub fleet: Arc<Fleet>,
    pub runs: BTreeMap<RolloutName, Run>,
}

#[derive(Message)]
#[rtype("()")]
pub(super) struct Wake(pub Vec<ClusterName>);

#[derive(Message)]
#[rtype("()")]
pub(super) struct ClusterReady(pub ClusterName);

#[derive(Message)]
#[rtype("()")]
pub(super) struct Looked {
    pub cluster: ClusterName,
    pub orders: Arc<Orders>,
    pub idle: bool,
}

/// Lets attempts in flight finish, and nothing more start.
#[derive(Message)]
#[rtype("()")]
pub struct StopStarting;

/// True once the fleet file's runs are stored.
#[derive(Message)]
#[rtype("bool")]
pub struct IsReady;

/// How things ended, or `None` while something can still happen without a person.
#[derive(Message)]
#[rtype("Option<Ending>")]
pub struct HasEnded;

#[derive(Message)]
#[rtype("Result<Overview, MailboxError>")]
pub struct Oversee;

/// Sends notifications without further delay. True once none is left.
#[derive(Message)]
#[rtype("bool")]
pub struct HasNotified;

pub struct Overview {
    pub state: State,
    pub results: Results,
    pub agenda: Arc<Agenda>,
    pub fleet_error: Option<String>,
}

impl Supervisor {
    pub fn spawn(services: Services, fleet: Fleet) -> Child<Self> {
        let (metrics, services) = (services.metrics.clone(), Rc::new(services));
        let mandate = Rc::new(RefCell::new(Mandate { fleet: Arc::new(fleet), stopping: false }));
        metrics.reloaded(true);
        Child::spawn(ActorKind::Supervisor, &metrics, async move |address| {
            Self::restore(services.clone(), mandate.clone(), address).await
        })
    }

    async fn restore(
        services: Rc<Services>,
        mandate: Rc<RefCell<Mandate>>,
        address: Addr<Self>,
    ) -> Result<Self, StoreError> {
        let stored = services.journal.state(None).await?.clusters;
        let (metrics, shared) = (&services.metrics, services.clone());
        let (for_results, for_gauges) = (services.journal.clone(), services.journal.clone());
        let (for_notifier, in_force, born) = (services.clone(), mandate.clone(), Timestamp::now());
        let watch = Watch::new(mandate.borrow().fleet.stamp.clone());
        Ok(Self {
            admission: Child::spawn(ActorKind::Admission, metrics, async move |own| {
                Admission::restore(shared.clone(), address.clone(), own).await
            }),
            results: Child::spawn(ActorKind::ResultMetrics, metrics, async move |own| {
                ResultMetrics::restore(&for_results, own).await
            }),
            gauges: Child::spawn(ActorKind::FleetMetrics, metrics, async move |own| {
                FleetMetrics::restore(&for_gauges, own).await
            }),
            notifier: Child::spawn(ActorKind::Notifier, metrics, async move |own| {
                let receivers = in_force.borrow().fleet.receivers.clone();
                Notifier::restore(for_notifier.clone(), Enlist(receivers, born), own).await
            }),
            inherited: stored.into_values().filter(|it| it.listed).map(|it| it.name.clone()).collect(),
            services,
            mandate,
            watch,
            clusters: HashMap::new(),
            in_force: false,
            unseen: HashSet::new(),
        })
    }

    fn hand_down(&mut self) {
        self.in_force = false;
        self.notifier.link.tell(Enlist(self.mandate.borrow().fleet.receivers.clone(), Timestamp::now()));
        self.admission.link.tell(self.mandate.borrow().clone());
    }

    fn assign(&mut self, name: ClusterName, orders: Arc<Orders>, ctx: &Context<Self>) {
        self.unseen.insert(name.clone());
        if let Some((child, current)) = self.clusters.get_mut(&name) {
            *current = orders.clone();
            return child.link.tell(Assign(orders));
        }
        let (own, services) = (name.clone(), self.services.clone());
        let (supervisor, admission) = (ctx.address(), self.admission.link.clone());
        let child = Child::spawn(ActorKind::Cluster, &self.services.metrics, async move |address| {
            Cluster::restore(own.clone(), services.clone(), supervisor.clone(), admission.clone(), address).await
        });
        self.clusters.insert(name, (child, orders));
    }
}

impl Actor for Supervisor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(reload::POLL_EVERY, Self::poll_files);
    }
}

impl Handler<AdmissionReady> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: AdmissionReady, _: &mut Context<Self>) {
        self.hand_down();
    }
}

impl Handler<Loaded> for Supervisor {
    type Result = ();

    fn handle(&mut self, Loaded { fleet, runs }: Loaded, ctx: &mut Context<Self>) {
        let mut orders = Orders::of(&fleet, &runs);
        for name in self.clusters.keys().cloned().chain(self.inherited.drain(..)) {
            orders.entry(name).or_default();
        }
        orders.into_iter().for_each(|(name, orders)| self.assign(name, orders, ctx));
        self.in_force = Arc::ptr_eq(&fleet, &self.mandate.borrow().fleet);
    }
}

impl Handler<ClusterReady> for Supervisor {
    type Result = ();

    fn handle(&mut self, ClusterReady(name): ClusterReady, _: &mut Context<Self>) {
        if let Some((child, orders)) = self.clusters.get(&name) {
            child.link.tell(Assign(orders.clone()));
            self.unseen.insert(name);
        }
    }
}

impl Handler<Wake> for Supervisor {
    type Result = ();

    fn handle(&mut self, Wake(names): Wake, _: &mut Context<Self>) {
        fail::fail_point!("supervisor");
        names.iter().filter_map(|name| self.clusters.get(name)).for_each(|(child, _)| child.link.tell(Look));
    }
}

impl Handler<Looked> for Supervisor {
    type Result = ();

    fn handle(&mut self, Looked { cluster, orders, idle }: Looked, _: &mut Context<Self>) {
        if self.clusters.get(&cluster).is_some_and(|(_, current)| Arc::ptr_eq(current, &orders)) {
            self.unseen.remove(&cluster);
            if idle && orders.cluster.is_none() {
                self.clusters.remove(&cluster);
            }
        }
    }
}

impl Handler<StopStarting> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: StopStarting, _: &mut Context<Self>) {
        let was_stopping = std::mem::replace(&mut self.mandate.borrow_mut().stopping, true);
        if !was_stopping {
            tracing::info!("--timeout has passed: finishing what is in flight");
            self.hand_down();
        }
    }
}

impl Handler<IsReady> for Supervisor {
    type Result = bool;

    fn handle(&mut self, _: IsReady, _: &mut Context<Self>) -> bool {
        self.in_force || !self.clusters.is_empty()
    }
}

impl Handler<HasEnded> for Supervisor {
    type Result = ResponseActFuture<Self, Option<Ending>>;

    fn handle(&mut self, _: HasEnded, _: &mut Context<Self>) -> Self::Result {
        // What the store says about a cluster is hearsay until it has been looked at.
        if !self.in_force || !self.unseen.is_empty() {
            return Box::pin(fut::ready(None));
        }
        Box::pin(self.admission.link.ask(Conclude).into_actor(self).map(|ending, _, _| ending.ok()?))
    }
}

impl Handler<Oversee> for Supervisor {
    type Result = ResponseActFuture<Self, <Oversee as Message>::Result>;

    fn handle(&mut self, _: Oversee, _: &mut Context<Self>) -> Self::Result {
        let (state, results) = (self.gauges.link.ask(Snapshot), self.results.link.ask(Gather));
        let (fleet_error, agenda) = (self.watch.error.clone(), self.mandate.borrow().fleet.agenda.clone());
        Box::pin(
            async { Ok(Overview { state: state.await?, results: results.await?, agenda, fleet_error }) }
                .into_actor(self),
        )
    }
}

impl Handler<HasNotified> for Supervisor {
    type Result = ResponseActFuture<Self, bool>;

    fn handle(&mut self, _: HasNotified, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.notifier.link.ask(Flush).into_actor(self).map(|done, _, _| done == Ok(true)))
    }
}
