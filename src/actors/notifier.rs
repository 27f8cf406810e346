//! The Notifier runs one notification sender for each receiver. No upgrade ever waits for a notification.

use std::{rc::Rc, time::Duration};

use actix::{
    Actor, ActorContext, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, ResponseFuture, SpawnHandle,
    WrapFuture,
};
use futures::{FutureExt, future::select_all};
use jiff::Timestamp;
use tokio::sync::watch;

use super::Services;
use crate::{
    config::file::notifications::Receiver,
    domain::events::change::Change,
    notify::NotificationSender,
    store::{StoreError, writer::Committed},
};

const PRUNE_INTERVAL: Duration = Duration::from_secs(5);

/// The actor that delivers the notifications in the store's outbox.
pub struct Notifier {
    services: Rc<Services>,
    config: SetReceivers,
    /// Wakes the senders when a notification has been stored.
    outbox_changed: watch::Sender<()>,
    /// Set once the senders should stop batching.
    flush: watch::Sender<bool>,
    /// The task that runs all senders.
    delivery: Option<SpawnHandle>,
}

/// Gives the Notifier the receivers of the fleet file.
#[derive(Clone, Message)]
#[rtype("()")]
pub struct SetReceivers {
    pub receivers: Vec<Receiver>,
    /// When that fleet file came into force.
    pub since: Timestamp,
}

/// Sends batched notifications now. The reply is true if all notifications are delivered.
#[derive(Message)]
#[rtype("bool")]
pub struct FlushOutbox;

impl Notifier {
    pub async fn restore(
        services: Rc<Services>,
        config: SetReceivers,
        address: Addr<Self>,
    ) -> Result<Self, StoreError> {
        services.writer.subscribe(address.recipient()).await?;
        Ok(Self { services, config, outbox_changed: Default::default(), flush: Default::default(), delivery: None })
    }

    fn restart_delivery(&mut self, ctx: &mut Context<Self>) {
        let SetReceivers { receivers, since } = self.config.clone();
        let services = self.services.clone();
        let names: Vec<_> = receivers.iter().map(|receiver| receiver.name.clone()).collect();
        services.metrics.add_receivers(&names);
        let sender = |receiver| {
            NotificationSender {
                receiver,
                page_url: services.page_url.clone(),
                writer: services.writer.clone(),
                metrics: services.metrics.clone(),
                outbox_changed: self.outbox_changed.subscribe(),
                flush: self.flush.subscribe(),
            }
            .run()
            .boxed_local()
        };
        let senders: Vec<_> = receivers.into_iter().map(sender).collect();
        let delivery = async move {
            match services.writer.with_store(move |store| store.set_receivers(names, since).boxed()).await {
                Ok(()) => {
                    select_all(senders.into_iter().chain([prune_outbox_periodically(services).boxed_local()])).await.0
                }
                Err(error) => error,
            }
        };
        let delivery = ctx.spawn(delivery.into_actor(self).map(|error, _, ctx| {
            tracing::error!(%error, "cannot read the outbox of notifications; restarting the Notifier");
            ctx.stop();
        }));
        if let Some(previous) = self.delivery.replace(delivery) {
            ctx.cancel_future(previous);
        }
    }
}

/// Also updates the gauge of pending notifications. Returns only when the store fails.
async fn prune_outbox_periodically(services: Rc<Services>) -> StoreError {
    loop {
        match services.writer.with_store(|store| store.prune_outbox().boxed()).await {
            Ok(pending) => services.metrics.notifications_pending(pending),
            Err(error) => return error,
        }
        tokio::time::sleep(PRUNE_INTERVAL).await;
    }
}

impl Actor for Notifier {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.restart_delivery(ctx);
    }
}

impl Handler<SetReceivers> for Notifier {
    type Result = ();

    fn handle(&mut self, config: SetReceivers, ctx: &mut Context<Self>) {
        if config.receivers != self.config.receivers {
            self.config = config;
            self.restart_delivery(ctx);
        }
    }
}

impl Handler<Committed> for Notifier {
    type Result = ();

    fn handle(&mut self, Committed(changes): Committed, _: &mut Context<Self>) {
        fail::fail_point!("notifier");
        if changes.iter().any(|change| matches!(change, Change::Notification(_))) {
            self.outbox_changed.send_replace(());
        }
    }
}

impl Handler<FlushOutbox> for Notifier {
    type Result = ResponseFuture<bool>;

    fn handle(&mut self, _: FlushOutbox, _: &mut Context<Self>) -> Self::Result {
        self.flush.send_replace(true);
        let writer = self.services.writer.clone();
        Box::pin(async move {
            writer.with_store(|store| store.prune_outbox().boxed()).await.is_ok_and(|pending| pending == 0)
        })
    }
}
