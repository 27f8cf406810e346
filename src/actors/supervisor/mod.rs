//! The Supervisor: it keeps the fleet file in force, and an actor alive for each cluster.

mod prune;
mod reload;
mod status_reader;
mod steer;

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, HashSet},
    rc::Rc,
    sync::Arc,
};

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, ResponseActFuture, WrapFuture, fut};
use jiff::Timestamp;
use tokio::sync::oneshot;

use self::reload::Hubs;
pub use self::{
    prune::Prune,
    reload::Reload,
    status_reader::{FleetSnapshot, StatusReader},
    steer::Steer,
};
use super::{
    Services, SupervisedActor,
    admission::{Admission, CheckCompletion, DesiredState},
    assignments::Assignment,
    cluster::{Assign, ClusterActor, TriggerProbe},
    metrics::{FleetMetrics, ResultMetrics},
    notifier::{FlushOutbox, Notifier, SetReceivers},
};
use crate::{
    config::{
        fleet::Fleet,
        known::DiscoveryCache,
        watch::{self, FleetWatcher},
    },
    domain::{
        admission,
        forecast::completion::Completion,
        run::Run,
        spec::config_revision,
        types::names::{ClusterName, RolloutName},
    },
    metrics::daemon::ActorKind,
    store::StoreError,
    util::limiter::Priority,
};

pub struct Supervisor {
    services: Rc<Services>,
    mandate: Rc<RefCell<DesiredState>>,
    watch: FleetWatcher,
    is_reading: bool,
    hubs: Hubs,
    stored_listings: Option<Arc<DiscoveryCache>>,
    admission: SupervisedActor<Admission>,
    results: SupervisedActor<ResultMetrics>,
    gauges: SupervisedActor<FleetMetrics>,
    /// It starts once a file is in force, and is told of that file's receivers.
    notifier: Option<(SupervisedActor<Notifier>, Rc<RefCell<SetReceivers>>)>,
    handed_down_at: Timestamp,
    /// One with no orders follows its attempts in flight, and does nothing else.
    clusters: HashMap<ClusterName, (SupervisedActor<ClusterActor>, Option<Arc<Assignment>>)>,
    /// Stored clusters, which have to be wound up if the file no longer lists them.
    inherited: Vec<ClusterName>,
    /// Whether the clusters' orders come from the present mandate.
    in_force: bool,
    behind: Option<config_revision::StaleRevision>,
    /// Clusters that have not been looked at under their present orders.
    unseen: HashSet<ClusterName>,
}

#[derive(Message)]
#[rtype("()")]
pub(super) struct AdmissionReady;

/// Admission has stored the runs of this fleet.
#[derive(Message)]
#[rtype("()")]
pub(super) struct FleetLoaded {
    pub fleet: Arc<Fleet>,
    pub runs: BTreeMap<RolloutName, Run>,
}

/// Admission has refused the fleet file, as older than the one that was last in force. These clusters have work in flight.
#[derive(Message)]
#[rtype("()")]
pub(super) struct FleetFileBehind(pub config_revision::StaleRevision, pub Vec<ClusterName>);

#[derive(Message)]
#[rtype("()")]
pub(super) struct WakeClusters(pub admission::ClustersToWake);

#[derive(Message)]
#[rtype("()")]
pub(super) struct ClusterReady(pub ClusterName);

#[derive(Message)]
#[rtype("()")]
pub(super) struct ProbeFinished {
    pub cluster: ClusterName,
    pub orders: Arc<Assignment>,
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
#[rtype("Option<Completion>")]
pub struct GetCompletion;

/// Sends notifications without further delay. True once none is left.
#[derive(Message)]
#[rtype("bool")]
pub struct FlushNotifications;

impl Supervisor {
    pub fn spawn(services: Services, mandate: Rc<RefCell<DesiredState>>) -> SupervisedActor<Self> {
        let (metrics, services) = (services.metrics.clone(), Rc::new(services));
        SupervisedActor::spawn(ActorKind::Supervisor, &metrics, async move |address| {
            Self::restore(services.clone(), mandate.clone(), address).await
        })
    }

    async fn restore(
        services: Rc<Services>,
        mandate: Rc<RefCell<DesiredState>>,
        address: Addr<Self>,
    ) -> Result<Self, StoreError> {
        let stored = services.writer.state(None).await?.clusters;
        let (metrics, shared) = (&services.metrics, services.clone());
        let (journal, counted) = (services.writer.clone(), metrics.clone());
        let (spawned, children) = oneshot::channel();
        services.metrics_thread.spawn_fn(move || {
            let other = journal.clone();
            let results = async move |own| ResultMetrics::restore(&journal, own).await;
            let gauges = async move |own| FleetMetrics::restore(&other, own).await;
            let results = SupervisedActor::spawn(ActorKind::ResultMetrics, &counted, results);
            spawned.send((results, SupervisedActor::spawn(ActorKind::FleetMetrics, &counted, gauges))).ok();
        });
        let (results, gauges) = children.await.map_err(|_| StoreError::Unavailable)?;
        let watch = FleetWatcher::new(&services.loader.path, &mandate.borrow().fleet, services.probe_interval);
        Ok(Self {
            admission: SupervisedActor::spawn(ActorKind::Admission, metrics, async move |own| {
                Admission::restore(shared.clone(), address.clone(), own).await
            }),
            results,
            gauges,
            notifier: None,
            inherited: stored.into_values().filter(|it| it.listed).map(|it| it.name.clone()).collect(),
            services,
            mandate,
            watch,
            clusters: HashMap::new(),
            in_force: false,
            behind: None,
            hubs: Hubs::default(),
            stored_listings: None,
            is_reading: false,
            handed_down_at: Timestamp::now(),
            unseen: HashSet::new(),
        })
    }

    fn hand_down(&mut self) {
        (self.in_force, self.handed_down_at) = (false, Timestamp::now());
        self.admission.actor_ref.tell(self.mandate.borrow().clone());
    }

    fn enlist(&mut self, fleet: &Fleet) {
        let enlist = SetReceivers(fleet.receivers.clone(), self.handed_down_at);
        if let Some((notifier, latest)) = &self.notifier {
            latest.replace(enlist.clone());
            return notifier.actor_ref.tell(enlist);
        }
        let latest = Rc::new(RefCell::new(enlist));
        let (services, shared) = (self.services.clone(), latest.clone());
        let notifier = SupervisedActor::spawn(ActorKind::Notifier, &self.services.metrics, async move |own| {
            let enlist = shared.borrow().clone();
            Notifier::restore(services.clone(), enlist, own).await
        });
        self.notifier = Some((notifier, latest));
    }

    fn assign(&mut self, name: ClusterName, orders: Option<Arc<Assignment>>, ctx: &Context<Self>) {
        self.unseen.extend(orders.is_some().then(|| name.clone()));
        if let Some((child, current)) = self.clusters.get_mut(&name) {
            current.clone_from(&orders);
            return orders.into_iter().for_each(|orders| child.actor_ref.tell(Assign(orders)));
        }
        let (own, services) = (name.clone(), self.services.clone());
        let (supervisor, admission) = (ctx.address(), self.admission.actor_ref.clone());
        let child = SupervisedActor::spawn(ActorKind::Cluster, &self.services.metrics, async move |address| {
            ClusterActor::restore(own.clone(), services.clone(), supervisor.clone(), admission.clone(), address).await
        });
        self.clusters.insert(name, (child, orders));
    }
}

impl Actor for Supervisor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.publish();
        self.poll_files(ctx);
        ctx.run_interval(watch::POLL_INTERVAL, Self::poll_files);
    }
}

impl Handler<AdmissionReady> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: AdmissionReady, _: &mut Context<Self>) {
        self.publish();
        self.hand_down();
    }
}

impl Handler<FleetLoaded> for Supervisor {
    type Result = ();

    fn handle(&mut self, FleetLoaded { fleet, runs }: FleetLoaded, ctx: &mut Context<Self>) {
        let mut orders = Assignment::for_all_clusters(&fleet, &runs);
        for name in self.clusters.keys().cloned().chain(self.inherited.drain(..)) {
            orders.entry(name).or_default();
        }
        orders.into_iter().for_each(|(name, orders)| self.assign(name, Some(orders), ctx));
        self.enlist(&fleet);
        self.store_listings(&fleet, ctx);
        self.in_force = Arc::ptr_eq(&fleet, &self.mandate.borrow().fleet);
        self.behind = None;
        self.publish();
    }
}

impl Handler<FleetFileBehind> for Supervisor {
    type Result = ();

    fn handle(&mut self, FleetFileBehind(behind, busy): FleetFileBehind, ctx: &mut Context<Self>) {
        self.behind = Some(behind);
        self.publish();
        busy.into_iter().for_each(|name| self.assign(name, None, ctx));
    }
}

impl Handler<ClusterReady> for Supervisor {
    type Result = ();

    fn handle(&mut self, ClusterReady(name): ClusterReady, _: &mut Context<Self>) {
        if let Some((child, Some(orders))) = self.clusters.get(&name) {
            child.actor_ref.tell(Assign(orders.clone()));
            self.unseen.insert(name);
        }
    }
}

impl Handler<WakeClusters> for Supervisor {
    type Result = ();

    fn handle(&mut self, WakeClusters(wake): WakeClusters, _: &mut Context<Self>) {
        fail::fail_point!("supervisor");
        let called = wake.to_reconcile.iter().map(|name| (name, Priority::Urgent));
        for (name, lane) in
            called.chain(wake.to_refresh.difference(&wake.to_reconcile).map(|name| (name, Priority::Normal)))
        {
            self.clusters.get(name).into_iter().for_each(|(child, _)| child.actor_ref.tell(TriggerProbe(lane)));
        }
    }
}

impl Handler<ProbeFinished> for Supervisor {
    type Result = ();

    fn handle(&mut self, ProbeFinished { cluster, orders, idle }: ProbeFinished, _: &mut Context<Self>) {
        if self
            .clusters
            .get(&cluster)
            .is_some_and(|(_, current)| current.as_ref().is_some_and(|it| Arc::ptr_eq(it, &orders)))
        {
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
        self.in_force || self.behind.is_some() || !self.clusters.is_empty()
    }
}

impl Handler<GetCompletion> for Supervisor {
    type Result = ResponseActFuture<Self, Option<Completion>>;

    fn handle(&mut self, _: GetCompletion, _: &mut Context<Self>) -> Self::Result {
        // What the store says about a cluster is hearsay until it has been looked at.
        if !(self.in_force || self.behind.is_some()) || !self.unseen.is_empty() || self.is_discovering() {
            return Box::pin(fut::ready(None));
        }
        Box::pin(self.admission.actor_ref.ask(CheckCompletion).into_actor(self).map(|ending, _, _| ending.ok()?))
    }
}

impl Handler<FlushNotifications> for Supervisor {
    type Result = ResponseActFuture<Self, bool>;

    fn handle(&mut self, _: FlushNotifications, _: &mut Context<Self>) -> Self::Result {
        let Some((notifier, _)) = &self.notifier else { return Box::pin(fut::ready(true)) };
        Box::pin(notifier.actor_ref.ask(FlushOutbox).into_actor(self).map(|done, _, _| done == Ok(true)))
    }
}
