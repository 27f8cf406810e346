//! The daemon's actors. They exchange typed messages, and each can be rebuilt from the store after a crash.
//!
//! - `supervisor` loads the fleet file, and starts and restarts the other actors.
//! - `admission` decides which upgrades may start, across all clusters.
//! - `cluster` owns one cluster's upgrades. Its children are `scheduler` (when to probe and start), `validator`
//!   (preflight and checks) and `upgrader` (runs attempts).
//! - `metrics` and `notifier` follow the commits to the store.

mod admission;
mod assignments;
mod cluster;
pub mod leader_state;
mod metrics;
mod notifier;
mod restart;
mod scheduler;
pub mod supervisor;
mod upgrader;
mod validator;

use std::{sync::Arc, time::Duration};

use actix::{Actor, ActorContext, ActorFutureExt, ArbiterHandle, Context, ResponseActFuture};
use tokio::sync::{Semaphore, watch};

use self::supervisor::StatusReader;
pub use self::{
    admission::DesiredState,
    restart::{ActorRef, SupervisedActor},
};
use crate::{
    config::{Loader, settings::Settings},
    domain::events::change::{Change, Event},
    metrics::daemon::DaemonMetrics,
    store::{StoreError, writer::StoreWriter},
    util::limiter::ConcurrencyLimiter,
};

/// The limit for each priority. It is also the limit on connections that stay open between probes.
const MAX_CONCURRENT_PROBES: usize = 96;

/// The store, metrics and settings that all actors of one leader term share.
pub struct Services {
    pub writer: StoreWriter,
    pub metrics: DaemonMetrics,
    pub loader: Loader,
    pub probe_interval: Duration,
    pub page_url: Option<url::Url>,
    /// The metrics actors run here, so that a scrape does not wait for the busy main thread.
    metrics_thread: ArbiterHandle,
    /// Where the Supervisor publishes the handle through which HTTP reads the status.
    pub status_reader: watch::Sender<Option<StatusReader>>,
    /// Bounds the connections and the memory that concurrent probes use.
    probe_limiter: ConcurrencyLimiter,
    /// Permits for clusters that keep their connection open until a probe that is due soon.
    kept_connections: Arc<Semaphore>,
}

/// A commit is not known to be stored. The actor that made it stops, and is rebuilt from the store.
#[derive(Debug)]
pub struct SaveFailed;

impl Services {
    pub fn new(
        writer: StoreWriter,
        metrics: DaemonMetrics,
        settings: &Settings,
        metrics_thread: ArbiterHandle,
    ) -> Self {
        Self {
            writer,
            metrics,
            loader: settings.loader(),
            probe_interval: settings.probe_interval,
            page_url: settings.page_url(),
            metrics_thread,
            status_reader: watch::Sender::new(None),
            probe_limiter: ConcurrencyLimiter::new(MAX_CONCURRENT_PROBES, Duration::from_secs(2)),
            kept_connections: Arc::new(Semaphore::new(MAX_CONCURRENT_PROBES)),
        }
    }

    /// Queues the commit at once. Spawn or return the future: it logs the events, and stops the actor on failure.
    fn save<A>(&self, changes: Vec<Change>) -> ResponseActFuture<A, Result<(), SaveFailed>>
    where
        A: Actor<Context = Context<A>>,
    {
        let mut events = Vec::new();
        for change in &changes {
            if let Change::Event(event) = change {
                events.push(event.clone());
            }
        }
        let commit = actix::fut::wrap_future::<_, A>(self.writer.commit(changes));
        Box::pin(commit.map(move |result, _, ctx: &mut Context<A>| match result {
            Ok(()) => {
                for event in &events {
                    log_event(event);
                }
                Ok(())
            }
            Err(error) => {
                // `Unavailable` means that the leader term has ended, which the election logs once, with the cause.
                if !matches!(error, StoreError::Unavailable) {
                    tracing::error!(%error, "cannot store a change; restarting the actor that made it");
                }
                ctx.stop();
                Err(SaveFailed)
            }
        }))
    }

    /// Like [`Self::save`], for callers that do not wait for the commit.
    fn save_later<A>(&self, changes: Vec<Change>, ctx: &mut Context<A>)
    where
        A: Actor<Context = Context<A>>,
    {
        if !changes.is_empty() {
            actix::AsyncContext::spawn(ctx, self.save(changes).map(|_, _, _| ()));
        }
    }
}

fn log_event(event: &Event) {
    let _span = tracing::error_span!(
        parent: None,
        "fleet",
        cluster = event.cluster.as_ref().map(|name| name.as_str()),
        rollout = event.rollout.as_ref().map(|name| name.as_str()),
        target = event.target.as_ref().map(|name| name.as_str()),
    )
    .entered();
    let kind = event.kind.as_str();
    let reason = if event.reason.is_empty() { None } else { Some(event.reason.as_str()) };
    if event.is_problem() {
        tracing::warn!(target: "fleetup::events", kind, reason, "{}", event.message);
    } else {
        tracing::info!(target: "fleetup::events", kind, reason, "{}", event.message);
    }
}
