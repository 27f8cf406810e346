//! Keeps a child actor alive. actix's own Supervisor does not restart an actor that panics.

use std::{
    panic::AssertUnwindSafe,
    time::{Duration, Instant},
};

use actix::{Actor, Addr, Context, Handler, MailboxError, Message};
use futures::FutureExt;
use prometheus::IntGauge;
use tokio::{sync::watch, task::JoinHandle};

use crate::{
    metrics::daemon::{ActorKind, DaemonMetrics},
    store::StoreError,
    util::backoff::Backoff,
};

const RESTARTS: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));

/// After living this long, an actor's earlier deaths are forgotten.
const SETTLED: Duration = Duration::from_secs(60);

/// The address of whichever incarnation is current. Messages sent between two wait for the next.
pub struct ActorRef<A: Actor>(watch::Receiver<Addr<A>>);

impl<A: Actor> Clone for ActorRef<A> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<A: Actor<Context = Context<A>>> ActorRef<A> {
    pub fn tell<M>(&self, message: M)
    where
        A: Handler<M>,
        M: Message<Result: Send> + Send + 'static,
    {
        self.0.borrow().do_send(message);
    }

    /// An error means that the actor died, before or after it took the message.
    pub fn ask<M>(&self, message: M) -> impl Future<Output = Result<M::Result, MailboxError>> + use<A, M>
    where
        A: Handler<M>,
        M: Message<Result: Send> + Send + 'static,
    {
        self.0.borrow().send(message)
    }
}

/// Counts for as long as its task lives.
struct Alive(IntGauge);

impl Alive {
    fn new(gauge: IntGauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Alive {
    fn drop(&mut self) {
        self.0.dec();
    }
}

/// Dropping it ends the actor, with all its futures and children.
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
    /// `build` makes the actor for an address, and does so again whenever it has panicked or stopped.
    pub fn spawn(
        kind: ActorKind,
        metrics: &DaemonMetrics,
        build: impl AsyncFn(Addr<A>) -> Result<A, StoreError> + 'static,
    ) -> Self {
        let metrics = metrics.clone();
        let mut context = Context::new();
        let (publish, link) = watch::channel(actix::AsyncContext::address(&context));
        let task = actix::spawn(async move {
            let _alive = Alive::new(metrics.actors());
            let mut backoff = RESTARTS;
            loop {
                let (born, address) = (Instant::now(), publish.borrow().clone());
                let life = async {
                    match Box::pin(build(address)).await {
                        Ok(actor) => context.into_future(actor).await,
                        Err(error) => tracing::error!(actor = %kind, %error, "an actor cannot be built"),
                    }
                };
                // Nothing of the old actor is used again, so no broken state can be seen.
                let panicked = AssertUnwindSafe(life).catch_unwind().await.is_err();
                context = Context::new();
                publish.send_replace(actix::AsyncContext::address(&context));
                if born.elapsed() > SETTLED {
                    backoff.reset();
                }
                let pause = backoff.next(fastrand::f64());
                metrics.actor_restarted(kind);
                tracing::warn!(actor = %kind, panicked, ?pause, "rebuilding an actor from the store");
                tokio::time::sleep(pause).await;
            }
        });
        Self { actor_ref: ActorRef(link), task }
    }
}
