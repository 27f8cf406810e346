//! The Notifier: a courier for each receiver. No upgrade ever waits for it.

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

const SWEEP_EVERY: Duration = Duration::from_secs(5);

pub struct Notifier {
    services: Rc<Services>,
    enlisted: SetReceivers,
    news: watch::Sender<()>,
    hurry: watch::Sender<bool>,
    work: Option<SpawnHandle>,
}

/// The receivers of the fleet file, and since when it has been in force.
#[derive(Clone, Message)]
#[rtype("()")]
pub struct SetReceivers(pub Vec<Receiver>, pub Timestamp);

/// Sends at once what waits for company, and answers whether all is delivered.
#[derive(Message)]
#[rtype("bool")]
pub struct FlushOutbox;

impl Notifier {
    pub async fn restore(
        services: Rc<Services>,
        enlisted: SetReceivers,
        address: Addr<Self>,
    ) -> Result<Self, StoreError> {
        services.writer.subscribe(address.recipient()).await?;
        Ok(Self { services, enlisted, news: Default::default(), hurry: Default::default(), work: None })
    }

    fn start_work(&mut self, ctx: &mut Context<Self>) {
        let (SetReceivers(receivers, since), services) = (self.enlisted.clone(), self.services.clone());
        let names: Vec<_> = receivers.iter().map(|receiver| receiver.name.clone()).collect();
        services.metrics.add_receivers(&names);
        let courier = |receiver| {
            let (journal, metrics) = (services.writer.clone(), services.metrics.clone());
            NotificationSender {
                receiver,
                writer: journal,
                metrics,
                outbox_changed: self.news.subscribe(),
                flush: self.hurry.subscribe(),
            }
            .run()
            .boxed_local()
        };
        let couriers: Vec<_> = receivers.into_iter().map(courier).collect();
        let work = async move {
            match services.writer.with_store(move |store| store.set_receivers(names, since).boxed()).await {
                Ok(()) => select_all(couriers.into_iter().chain([sweep(services).boxed_local()])).await.0,
                Err(error) => error,
            }
        };
        let work = ctx.spawn(work.into_actor(self).map(|error, _, ctx| {
            tracing::error!(%error, "the outbox cannot be read");
            ctx.stop();
        }));
        self.work.replace(work).into_iter().for_each(|earlier| _ = ctx.cancel_future(earlier));
    }
}

async fn sweep(services: Rc<Services>) -> StoreError {
    loop {
        match services.writer.with_store(|store| store.prune_outbox().boxed()).await {
            Ok(pending) => services.metrics.notifications_pending(pending),
            Err(error) => return error,
        }
        tokio::time::sleep(SWEEP_EVERY).await;
    }
}

impl Actor for Notifier {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.start_work(ctx);
    }
}

impl Handler<SetReceivers> for Notifier {
    type Result = ();

    fn handle(&mut self, enlisted: SetReceivers, ctx: &mut Context<Self>) {
        if enlisted.0 != self.enlisted.0 {
            self.enlisted = enlisted;
            self.start_work(ctx);
        }
    }
}

impl Handler<Committed> for Notifier {
    type Result = ();

    fn handle(&mut self, Committed(changes): Committed, _: &mut Context<Self>) {
        fail::fail_point!("notifier");
        if changes.iter().any(|change| matches!(change, Change::Notification(_))) {
            self.news.send_replace(());
        }
    }
}

impl Handler<FlushOutbox> for Notifier {
    type Result = ResponseFuture<bool>;

    fn handle(&mut self, _: FlushOutbox, _: &mut Context<Self>) -> Self::Result {
        self.hurry.send_replace(true);
        let journal = self.services.writer.clone();
        Box::pin(async move {
            journal.with_store(|store| store.prune_outbox().boxed()).await.is_ok_and(|pending| pending == 0)
        })
    }
}
