//! The daemon's actors. They exchange typed messages, and keep nothing that is not in the store.

mod admission;
mod assignments;
mod child;
mod cluster;
pub mod leader_state;
mod metrics;
mod notifier;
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
    child::{ActorRef, SupervisedActor},
};
use crate::{
    config::{Loader, settings::Settings},
    domain::events::change::{Change, Event},
    metrics::daemon::DaemonMetrics,
    store::{StoreError, writer::StoreWriter},
    util::limiter::ConcurrencyLimiter,
};

const LOOKS_AT_ONCE: usize = 96;

/// What every actor may use.
pub struct Services {
    pub writer: StoreWriter,
    pub metrics: DaemonMetrics,
    pub loader: Loader,
    pub probe_interval: Duration,
    /// For the metrics actors.
    metrics_thread: ArbiterHandle,
    pub status_reader: watch::Sender<Option<StatusReader>>,
    /// Bounds the connections, and the memory, of looks at many clusters at once.
    probe_limiter: ConcurrencyLimiter,
    /// For clusters that keep their connection until a look that is due soon.
    kept_connections: Arc<Semaphore>,
}

/// The change is not known to be stored, so its actor stops, to be rebuilt from what is.
#[derive(Debug)]
pub struct SaveFailed;

impl Services {
    pub fn new(journal: StoreWriter, metrics: DaemonMetrics, settings: &Settings, quiet_thread: ArbiterHandle) -> Self {
        Self {
            writer: journal,
            metrics,
            loader: settings.loader(),
            probe_interval: settings.probe_interval,
            metrics_thread: quiet_thread,
            status_reader: watch::Sender::new(None),
            probe_limiter: ConcurrencyLimiter::new(LOOKS_AT_ONCE, Duration::from_secs(2)),
            kept_connections: Arc::new(Semaphore::new(LOOKS_AT_ONCE)),
        }
    }

    /// Queues the commit at once. Spawn or return the future.
    fn save<A>(&self, changes: Vec<Change>) -> ResponseActFuture<A, Result<(), SaveFailed>>
    where
        A: Actor<Context = Context<A>>,
    {
        let events =
            changes.iter().filter_map(|change| if let Change::Event(event) = change { Some(event) } else { None });
        let events: Vec<_> = events.cloned().collect();
        let commit = actix::fut::wrap_future::<_, A>(self.writer.commit(changes));
        Box::pin(commit.map(move |result, _, ctx: &mut Context<A>| match result {
            Ok(()) => {
                events.iter().for_each(log);
                Ok(())
            }
            Err(error) => {
                // The end of a term is logged once, with its cause.
                if !matches!(error, StoreError::Unavailable) {
                    tracing::error!(%error, "a change was not stored");
                }
                ctx.stop();
                Err(SaveFailed)
            }
        }))
    }

    fn save_later<A>(&self, changes: Vec<Change>, ctx: &mut Context<A>)
    where
        A: Actor<Context = Context<A>>,
    {
        if !changes.is_empty() {
            actix::AsyncContext::spawn(ctx, self.save(changes).map(|_, _, _| ()));
        }
    }
}

fn log(event: &Event) {
    let _span = tracing::error_span!(
        parent: None,
        "fleet",
        cluster = event.cluster.as_ref().map(|name| name.as_str()),
        rollout = event.rollout.as_ref().map(|name| name.as_str()),
        target = event.target.as_ref().map(|name| name.as_str()),
    )
    .entered();
    let (kind, reason) = (event.kind.as_str(), Some(event.reason.as_str()).filter(|reason| !reason.is_empty()));
    if event.is_problem() {
        tracing::warn!(target: "fleetup::events", kind, reason, "{}", event.message);
    } else {
        tracing::info!(target: "fleetup::events", kind, reason, "{}", event.message);
    }
}
