//! The Upgrader: how. It takes its cluster's attempt through to the end, whichever driver that uses.

mod drive;
mod milestones;
mod reporter;
mod steps;

use std::rc::Rc;

use actix::{Actor, ActorContext, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, WrapFuture};
use tracing::Instrument;

use self::reporter::Dismissed;
use super::{
    Services,
    cluster::{Cluster, Fetch},
};

pub struct Upgrader {
    services: Rc<Services>,
    cluster: Addr<Cluster>,
}

/// There may be an attempt to follow. The Cluster is asked which, so a stale or repeated one does no harm.
#[derive(Message)]
#[rtype("()")]
pub struct Follow;

impl Upgrader {
    pub fn new(services: Rc<Services>, cluster: Addr<Cluster>) -> Self {
        Self { services, cluster }
    }
}

impl Actor for Upgrader {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.notify(Follow);
    }
}

impl Handler<Follow> for Upgrader {
    type Result = ();

    fn handle(&mut self, _: Follow, ctx: &mut Context<Self>) {
        let (services, cluster) = (self.services.clone(), self.cluster.clone());
        let work = async move {
            let Some(assignment) = cluster.send(Fetch).await? else { return Ok(()) };
            let span = super::span(&assignment.upgrade.id);
            Box::pin(drive::drive(&services, cluster, assignment)).instrument(span).await
        };
        // The mailbox is held, so two attempts never run side by side.
        ctx.wait(work.into_actor(self).map(|ended: Result<(), Dismissed>, _, ctx| {
            if ended.is_err() {
                ctx.stop();
            }
        }));
    }
}
