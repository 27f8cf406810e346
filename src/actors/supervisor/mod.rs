//! The Supervisor loads and reloads the fleet file, and keeps an actor running for each cluster.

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

use self::reload::HubPolling;
pub use self::{
    prune::Prune,
    reload::{Reload, VersionsChosen},
    status_reader::{FleetSnapshot, StatusReader},
    steer::Steer,
};
use super::{
    Services, SupervisedActor,
    admission::{Admission, CheckCompletion, DesiredState},
    assignments::Assignment,
    cluster::{Assign, ClusterActor, SlotReserved, TriggerProbe},
    metrics::{FleetMetrics, ResultMetrics},
    notifier::{FlushOutbox, Notifier, SetReceivers},
};
use crate::{
    config::{
        fleet::Fleet,
        watch::{self, FleetWatcher},
    },
    discovery::cache::DiscoveryCache,
    domain::{
        admission,
        follow::Choices,
        forecast::completion::Completion,
        run::Run,
        spec::config_revision,
        types::names::{ClusterName, RolloutName},
    },
    metrics::daemon::ActorKind,
    store::StoreError,
    util::limiter::Priority,
};

/// The root actor, which owns all other actors.
pub struct Supervisor {
    services: Rc<Services>,
    desired_state: Rc<RefCell<DesiredState>>,
    watcher: FleetWatcher,
    /// The fleet file is being loaded.
    is_loading: bool,
    hubs: HubPolling,
    /// Set from Admission's [`VersionsChosen`] until a fleet with those choices has been built.
    new_choices: Option<Choices>,
    stored_discovery_cache: Option<Arc<DiscoveryCache>>,
    admission: SupervisedActor<Admission>,
    result_metrics: SupervisedActor<ResultMetrics>,
    fleet_metrics: SupervisedActor<FleetMetrics>,
    /// Started once a fleet file is in force. The cell holds the receivers that a restarted Notifier begins with.
    notifier: Option<(SupervisedActor<Notifier>, Rc<RefCell<SetReceivers>>)>,
    desired_state_sent_at: Timestamp,
    clusters: HashMap<ClusterName, ManagedCluster>,
    /// The clusters that the store listed at the start. Those that have left the fleet file need an actor to unlist
    /// them.
    stored_clusters: Vec<ClusterName>,
    /// Whether the clusters' assignments come from the current desired state.
    is_in_force: bool,
    /// Set while the fleet file is older than the one that was last in force.
    stale_revision: Option<config_revision::StaleRevision>,
    /// Clusters that have not been probed under their current assignment.
    unprobed: HashSet<ClusterName>,
}

/// A cluster's actor and its assignment.
struct ManagedCluster {
    actor: SupervisedActor<ClusterActor>,
    /// With `None`, the actor only follows its attempts in flight.
    assignment: Option<Arc<Assignment>>,
}

/// Admission has started or restarted, and needs the desired state.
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

/// Admission has refused the fleet file, because it is older than the one that was last in force.
#[derive(Message)]
#[rtype("()")]
pub(super) struct FleetFileBehind {
    pub stale_revision: config_revision::StaleRevision,
    /// The clusters that have attempts in flight.
    pub busy_clusters: Vec<ClusterName>,
}

/// Admission asks for probes of the clusters whose gates have changed.
#[derive(Message)]
#[rtype("()")]
pub(super) struct WakeClusters(pub admission::ClustersToWake);

/// A cluster's actor has started or restarted, and needs its assignment.
#[derive(Message)]
#[rtype("()")]
pub(super) struct ClusterReady(pub ClusterName);

/// A cluster has been probed under `assignment`, and the results are stored.
#[derive(Message)]
#[rtype("()")]
pub(super) struct ProbeFinished {
    pub cluster: ClusterName,
    pub assignment: Arc<Assignment>,
    /// The cluster has no attempt in flight and no held target.
    pub is_idle: bool,
}

/// Lets attempts in flight finish, and starts no new attempt.
#[derive(Message)]
#[rtype("()")]
pub struct StopStarting;

/// Asks whether the fleet file's runs are stored.
#[derive(Message)]
#[rtype("bool")]
pub struct IsReady;

/// Asks for the overall result. The reply is `None` while progress is still possible without a person.
#[derive(Message)]
#[rtype("Option<Completion>")]
pub struct GetCompletion;

/// Sends batched notifications now. The reply is true once all notifications are delivered.
#[derive(Message)]
#[rtype("bool")]
pub struct FlushNotifications;

impl Supervisor {
    pub fn spawn(services: Services, desired_state: Rc<RefCell<DesiredState>>) -> SupervisedActor<Self> {
        let metrics = services.metrics.clone();
        let services = Rc::new(services);
        SupervisedActor::spawn(ActorKind::Supervisor, &metrics, async move |address| {
            Self::restore(services.clone(), desired_state.clone(), address).await
        })
    }

    async fn restore(
        services: Rc<Services>,
        desired_state: Rc<RefCell<DesiredState>>,
        address: Addr<Self>,
    ) -> Result<Self, StoreError> {
        let stored = services.writer.state(None).await?.clusters;
        let (result_metrics, fleet_metrics) = spawn_metrics_actors(&services).await?;
        let watcher = FleetWatcher::new(&services.loader.path, &desired_state.borrow().fleet, services.probe_interval);
        let admission_services = services.clone();
        let admission =
            SupervisedActor::spawn(ActorKind::Admission, &services.metrics, async move |admission_address| {
                Admission::restore(admission_services.clone(), address.clone(), admission_address).await
            });
        Ok(Self {
            admission,
            result_metrics,
            fleet_metrics,
            notifier: None,
            stored_clusters: stored
                .into_values()
                .filter(|cluster| cluster.listed)
                .map(|cluster| cluster.name.clone())
                .collect(),
            services,
            desired_state,
            watcher,
            clusters: HashMap::new(),
            is_in_force: false,
            stale_revision: None,
            hubs: HubPolling::default(),
            new_choices: None,
            stored_discovery_cache: None,
            is_loading: false,
            desired_state_sent_at: Timestamp::now(),
            unprobed: HashSet::new(),
        })
    }

    /// Sends the desired state to Admission, which answers with [`FleetLoaded`], [`FleetFileBehind`] or
    /// [`VersionsChosen`].
    fn send_desired_state(&mut self) {
        self.is_in_force = false;
        self.desired_state_sent_at = Timestamp::now();
        self.admission.actor_ref.tell(self.desired_state.borrow().clone());
    }

    /// Gives the Notifier the fleet's receivers, and starts the Notifier if it is not running.
    fn update_notifier(&mut self, fleet: &Fleet) {
        let config = SetReceivers { receivers: fleet.receivers.clone(), since: self.desired_state_sent_at };
        if let Some((notifier, latest_config)) = &self.notifier {
            latest_config.replace(config.clone());
            notifier.actor_ref.tell(config);
            return;
        }
        let latest_config = Rc::new(RefCell::new(config));
        let services = self.services.clone();
        let shared_config = latest_config.clone();
        let notifier = SupervisedActor::spawn(ActorKind::Notifier, &self.services.metrics, async move |address| {
            let config = shared_config.borrow().clone();
            Notifier::restore(services.clone(), config, address).await
        });
        self.notifier = Some((notifier, latest_config));
    }

    /// Gives a cluster its assignment, and starts the cluster's actor if there is none.
    fn assign(&mut self, name: ClusterName, assignment: Option<Arc<Assignment>>, ctx: &Context<Self>) {
        if assignment.is_some() {
            self.unprobed.insert(name.clone());
        }
        if let Some(cluster) = self.clusters.get_mut(&name) {
            cluster.assignment.clone_from(&assignment);
            if let Some(assignment) = assignment {
                cluster.actor.actor_ref.tell(Assign(assignment));
            }
            return;
        }
        let actor_name = name.clone();
        let services = self.services.clone();
        let supervisor = ctx.address();
        let admission = self.admission.actor_ref.clone();
        let actor = SupervisedActor::spawn(ActorKind::Cluster, &self.services.metrics, async move |address| {
            ClusterActor::restore(actor_name.clone(), services.clone(), supervisor.clone(), admission.clone(), address)
                .await
        });
        self.clusters.insert(name, ManagedCluster { actor, assignment });
    }

    fn trigger_probe(&self, name: &ClusterName, priority: Priority) {
        if let Some(cluster) = self.clusters.get(name) {
            cluster.actor.actor_ref.tell(TriggerProbe(priority));
        }
    }
}

/// Starts both metrics actors on the metrics thread.
async fn spawn_metrics_actors(
    services: &Services,
) -> Result<(SupervisedActor<ResultMetrics>, SupervisedActor<FleetMetrics>), StoreError> {
    let results_writer = services.writer.clone();
    let fleet_writer = services.writer.clone();
    let metrics = services.metrics.clone();
    let (sender, receiver) = oneshot::channel();
    services.metrics_thread.spawn_fn(move || {
        let result_metrics = SupervisedActor::spawn(ActorKind::ResultMetrics, &metrics, async move |address| {
            ResultMetrics::restore(&results_writer, address).await
        });
        let fleet_metrics = SupervisedActor::spawn(ActorKind::FleetMetrics, &metrics, async move |address| {
            FleetMetrics::restore(&fleet_writer, address).await
        });
        sender.send((result_metrics, fleet_metrics)).ok();
    });
    receiver.await.map_err(|_| StoreError::Unavailable)
}

impl Actor for Supervisor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.publish_status();
        self.poll_files(ctx);
        ctx.run_interval(watch::POLL_INTERVAL, Self::poll_files);
    }
}

impl Handler<AdmissionReady> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: AdmissionReady, _: &mut Context<Self>) {
        self.publish_status();
        self.send_desired_state();
    }
}

impl Handler<FleetLoaded> for Supervisor {
    type Result = ();

    fn handle(&mut self, FleetLoaded { fleet, runs }: FleetLoaded, ctx: &mut Context<Self>) {
        let mut assignments = Assignment::for_all_clusters(&fleet, &runs);
        for name in self.clusters.keys().cloned().chain(self.stored_clusters.drain(..)) {
            // A cluster that has left the fleet file gets an empty assignment.
            assignments.entry(name).or_default();
        }
        for (name, assignment) in assignments {
            self.assign(name, Some(assignment), ctx);
        }
        self.update_notifier(&fleet);
        self.store_discovery_cache(&fleet, ctx);
        self.is_in_force = Arc::ptr_eq(&fleet, &self.desired_state.borrow().fleet);
        self.stale_revision = None;
        self.publish_status();
    }
}

impl Handler<FleetFileBehind> for Supervisor {
    type Result = ();

    fn handle(&mut self, FleetFileBehind { stale_revision, busy_clusters }: FleetFileBehind, ctx: &mut Context<Self>) {
        self.stale_revision = Some(stale_revision);
        self.publish_status();
        for name in busy_clusters {
            self.assign(name, None, ctx);
        }
    }
}

impl Handler<ClusterReady> for Supervisor {
    type Result = ();

    fn handle(&mut self, ClusterReady(name): ClusterReady, _: &mut Context<Self>) {
        if let Some(ManagedCluster { actor, assignment: Some(assignment) }) = self.clusters.get(&name) {
            actor.actor_ref.tell(Assign(assignment.clone()));
            self.unprobed.insert(name);
        }
    }
}

impl Handler<WakeClusters> for Supervisor {
    type Result = ();

    fn handle(&mut self, WakeClusters(wake): WakeClusters, _: &mut Context<Self>) {
        fail::fail_point!("supervisor");
        for id in wake.reserved {
            if let Some(cluster) = self.clusters.get(&id.cluster) {
                cluster.actor.actor_ref.tell(SlotReserved(id));
            }
        }
        for name in &wake.to_reconcile {
            self.trigger_probe(name, Priority::Urgent);
        }
        for name in wake.to_refresh.difference(&wake.to_reconcile) {
            self.trigger_probe(name, Priority::Normal);
        }
    }
}

impl Handler<ProbeFinished> for Supervisor {
    type Result = ();

    fn handle(&mut self, ProbeFinished { cluster, assignment, is_idle }: ProbeFinished, _: &mut Context<Self>) {
        let current = self.clusters.get(&cluster).and_then(|managed| managed.assignment.as_ref());
        if current.is_some_and(|current| Arc::ptr_eq(current, &assignment)) {
            self.unprobed.remove(&cluster);
            if is_idle && assignment.cluster.is_none() {
                self.clusters.remove(&cluster);
            }
        }
    }
}

impl Handler<StopStarting> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: StopStarting, _: &mut Context<Self>) {
        let was_stopping = std::mem::replace(&mut self.desired_state.borrow_mut().stopping, true);
        if !was_stopping {
            tracing::info!("--timeout has passed: finishing the attempts in flight, and starting no more");
            self.send_desired_state();
        }
    }
}

impl Handler<IsReady> for Supervisor {
    type Result = bool;

    fn handle(&mut self, _: IsReady, _: &mut Context<Self>) -> bool {
        let cannot_apply_choices = self.new_choices.is_some() && self.watcher.error.is_some();
        self.is_in_force || self.stale_revision.is_some() || !self.clusters.is_empty() || cannot_apply_choices
    }
}

impl Handler<GetCompletion> for Supervisor {
    type Result = ResponseActFuture<Self, Option<Completion>>;

    fn handle(&mut self, _: GetCompletion, _: &mut Context<Self>) -> Self::Result {
        // The stored state of a cluster may be out of date until the cluster has been probed.
        if !(self.is_in_force || self.stale_revision.is_some()) || !self.unprobed.is_empty() || self.is_discovering() {
            return Box::pin(fut::ready(None));
        }
        Box::pin(
            self.admission.actor_ref.ask(CheckCompletion).into_actor(self).map(|completion, _, _| completion.ok()?),
        )
    }
}

impl Handler<FlushNotifications> for Supervisor {
    type Result = ResponseActFuture<Self, bool>;

    fn handle(&mut self, _: FlushNotifications, _: &mut Context<Self>) -> Self::Result {
        let Some((notifier, _)) = &self.notifier else { return Box::pin(fut::ready(true)) };
        Box::pin(notifier.actor_ref.ask(FlushOutbox).into_actor(self).map(|done, _, _| done == Ok(true)))
    }
}
