//! The daemon's metrics about itself.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use prometheus::{Gauge, HistogramOpts, HistogramVec, IntCounterVec, IntGauge, Opts, Registry, core::Collector};
use strum::IntoEnumIterator;
use tokio::runtime::Handle;

use super::encoder::{Exposition, Family, unix_seconds};

/// The values of the label `actor`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ActorKind {
    Supervisor,
    Cluster,
    Scheduler,
    Validator,
    Upgrader,
    Admission,
    ResultMetrics,
    FleetMetrics,
    Notifier,
}

const VERBS: [&str; 8] = ["get", "list", "create", "update", "patch", "delete", "evict", "dry_run_evict"];
const OUTCOMES: [&str; 3] = ["ok", "refused", "unavailable"];

/// A handle to the daemon's own metrics. Every actor and connection has a copy.
#[derive(Clone)]
pub struct DaemonMetrics(Arc<Collectors>);

struct Collectors {
    registry: Registry,
    restarts: IntCounterVec,
    requests: IntCounterVec,
    latency: HistogramVec,
    reload_succeeded: IntGauge,
    reloaded_at: Gauge,
    notifications: IntCounterVec,
    pending: IntGauge,
    actors: IntGauge,
    tasks: IntGauge,
    runtime: Option<Handle>,
}

impl DaemonMetrics {
    pub fn new() -> prometheus::Result<Self> {
        fn add<C: Collector + Clone + 'static>(
            registry: &Registry,
            collector: prometheus::Result<C>,
        ) -> prometheus::Result<C> {
            collector.and_then(|collector| registry.register(Box::new(collector.clone())).map(|()| collector))
        }
        let registry = Registry::new();
        #[cfg(target_os = "linux")]
        registry.register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))?;
        let build = Opts::new("fleetup_build_info", "The version of fleetup.")
            .const_label("version", env!("CARGO_PKG_VERSION"));
        add(&registry, IntGauge::with_opts(build))?.set(1);
        let restarts = Opts::new("fleetup_actor_restarts_total", "Actors rebuilt after a panic or a refused commit.");
        let requests = Opts::new("fleetup_api_requests_total", "Requests to clusters, not counting watches.");
        let latency = HistogramOpts::new("fleetup_api_request_duration_seconds", "Time until a cluster answered.");
        let notifications =
            Opts::new("fleetup_notifications_total", "Notifications delivered or dropped, and deliveries that failed.");
        let metrics = Collectors {
            restarts: add(&registry, IntCounterVec::new(restarts, &["actor"]))?,
            requests: add(&registry, IntCounterVec::new(requests, &["verb", "outcome"]))?,
            latency: add(&registry, HistogramVec::new(latency, &["verb"]))?,
            reload_succeeded: add(
                &registry,
                IntGauge::new("fleetup_last_reload_successful", "1 if the fleet file was valid when last read."),
            )?,
            notifications: add(&registry, IntCounterVec::new(notifications, &["receiver", "outcome"]))?,
            pending: add(
                &registry,
                IntGauge::new(
                    "fleetup_notifications_pending",
                    "Notifications that some receiver has not yet received.",
                ),
            )?,
            reloaded_at: add(
                &registry,
                Gauge::new("fleetup_last_reload_success_timestamp_seconds", "When a valid fleet file was last read."),
            )?,
            actors: add(&registry, IntGauge::new("fleetup_actors", "Actors that are alive."))?,
            tasks: add(
                &registry,
                IntGauge::new("fleetup_tasks", "Tasks other than actors: clients and their connections."),
            )?,
            runtime: Handle::try_current().ok(),
            registry,
        };
        // A counter that first appears at 1 is invisible to `increase()`, so every series starts at 0.
        for actor in ActorKind::iter() {
            metrics.restarts.with_label_values(&[<&str>::from(actor)]);
        }
        for verb in VERBS {
            for outcome in OUTCOMES {
                metrics.requests.with_label_values(&[verb, outcome]);
            }
        }
        Ok(Self(Arc::new(metrics)))
    }

    pub fn actors(&self) -> IntGauge {
        self.0.actors.clone()
    }

    pub fn actor_restarted(&self, actor: ActorKind) {
        self.0.restarts.with_label_values(&[<&str>::from(actor)]).inc();
    }

    pub fn api_request(&self, verb: &str, outcome: &str, took: Duration) {
        self.0.requests.with_label_values(&[verb, outcome]).inc();
        self.0.latency.with_label_values(&[verb]).observe(took.as_secs_f64());
    }

    pub fn reloaded(&self, succeeded: bool) {
        self.0.reload_succeeded.set(succeeded.into());
        if succeeded {
            self.0.reloaded_at.set(unix_seconds(Timestamp::now()));
        }
    }

    pub fn add_receivers(&self, names: &[String]) {
        for name in names {
            for outcome in ["delivered", "failed", "dropped"] {
                self.notified(name, outcome, 0);
            }
        }
    }

    pub fn notified(&self, receiver: &str, outcome: &str, count: usize) {
        self.0.notifications.with_label_values(&[receiver, outcome]).inc_by(count as u64);
    }

    pub fn notifications_pending(&self, count: i64) {
        self.0.pending.set(count);
    }

    pub fn write(&self, exposition: &mut Exposition) {
        let tasks = self.0.runtime.as_ref().map_or(0, |runtime| runtime.metrics().num_alive_tasks());
        self.0.tasks.set(tasks.try_into().unwrap_or(i64::MAX));
        exposition.add_gathered(&self.0.registry.gather());
    }
}

/// Writes whether this replica is the leader, can use its store, and has the latest fleet file.
pub fn write_leader_state(exposition: &mut Exposition, is_leader: bool, has_store: bool, is_behind: bool) {
    for (name, help, value) in [
        ("leader", "1 if this daemon is the leader, and so exports the fleet's series.", is_leader),
        ("store_up", "1 if the store can be used.", has_store),
        ("fleet_file_behind", "1 if this daemon's fleet file is older than the one last in force.", is_behind),
    ] {
        let mut gauge = Family::gauge(name, &[], help);
        gauge.set(&[], value);
        exposition.add([gauge]);
    }
}
