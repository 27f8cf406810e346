//! Restarts an actor that has panicked or stopped. actix's own supervisor does not restart an actor that panics.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use actix::{Actor, Addr, Context, Handler, MailboxError, Message};
use futures::FutureExt;
use prometheus::IntGauge;
use tokio::task::JoinHandle;

use crate::{
    metrics::daemon::{ActorKind, DaemonMetrics},
    store::StoreError,
    util::backoff::Backoff,
};

const RESTART_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));

/// An actor that has run for this long is restarted with the shortest delay again.
const RESET_BACKOFF_AFTER: Duration = Duration::from_secs(60);

/// The address of a supervised actor, valid across restarts. Messages sent during a restart wait for the new actor.
pub struct ActorRef<A: Actor>(Arc<Mutex<Addr<A>>>);

impl<A: Actor> Clone for ActorRef<A> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<A: Actor<Context = Context<A>>> ActorRef<A> {
    fn address(&self) -> MutexGuard<'_, Addr<A>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends a message without waiting for a reply.
    pub fn tell<M>(&self, message: M)
    where
        A: Handler<M>,
        M: Message<Result: Send> + Send + 'static,
    {
        self.address().do_send(message);
    }

    /// Sends a message and returns the reply. An error means that the actor died, before or after it took the message.
    pub fn ask<M>(&self, message: M) -> impl Future<Output = Result<M::Result, MailboxError>> + use<A, M>
    where
        A: Handler<M>,
        M: Message<Result: Send> + Send + 'static,
    {
        self.address().send(message)
    }
}

/// Counts one actor in the gauge of running actors until the guard is dropped.
struct ActorCountGuard(IntGauge);

impl ActorCountGuard {
    fn new(gauge: IntGauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for ActorCountGuard {
    fn drop(&mut self) {
        self.0.dec();
    }
}

/// The owner of a supervised actor. Dropping this handle ends the actor, with all its futures and children.
pub struct SupervisedActor<A: Actor> {
    pub actor_ref: ActorRef<A>,
    task: JoinHandle<()>,
}

impl<A: Actor> Drop for SupervisedActor<A> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl<A: Actor<Context = Context<A>>> SupervisedActor<A> {
    /// Starts an actor. `build` creates the actor for a given address, and is called again after each panic or stop.
    pub fn spawn(
        kind: ActorKind,
        metrics: &DaemonMetrics,
        build: impl AsyncFn(Addr<A>) -> Result<A, StoreError> + 'static,
    ) -> Self {
        let metrics = metrics.clone();
        // Each large value is boxed, or the task would keep room for all of them, four times for every cluster.
        let new_context = || Box::new(Context::new());
        let mut context = new_context();
        let actor_ref = ActorRef(Arc::new(Mutex::new(actix::AsyncContext::address(&*context))));
        let own_ref = actor_ref.clone();
        let task = actix::spawn(async move {
            let _counted = ActorCountGuard::new(metrics.actors());
            let mut backoff = RESTART_BACKOFF;
            loop {
                let started_at = Instant::now();
                let address = own_ref.address().clone();
                let restore = Box::pin(async {
                    let actor = build(address).await?;
                    Ok::<_, StoreError>(Box::pin(context.into_future(actor)))
                });
                let run = async {
                    match restore.await {
                        Ok(actor) => actor.await,
                        Err(error) => tracing::error!(actor = %kind, %error, "cannot restore an actor from the store"),
                    }
                };
                // Catching the panic is safe: no part of the old actor is used again, so broken state cannot be
                // observed.
                let panicked = AssertUnwindSafe(run).catch_unwind().await.is_err();
                context = new_context();
                *own_ref.address() = actix::AsyncContext::address(&*context);
                if started_at.elapsed() > RESET_BACKOFF_AFTER {
                    backoff.reset();
                }
                let delay = backoff.next(fastrand::f64());
                metrics.actor_restarted(kind);
                tracing::warn!(actor = %kind, panicked, pause = ?delay, "rebuilding an actor from the store");
                Box::pin(tokio::time::sleep(delay)).await;
            }
        });
        Self { actor_ref, task }
    }
}
