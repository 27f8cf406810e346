//! The Upgrader: how. It takes its cluster's attempts through to their end, whichever driver they use.

mod actions;
mod attempt_loop;
mod checks;
mod cleanup;
mod events;
mod guards;
mod launch;
mod lease;
mod reporter;
mod resume;
mod send;

use std::{collections::HashMap, rc::Rc, sync::Arc};

use actix::{Actor, ActorContext, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, WrapFuture};
use tracing::Instrument;

use super::{
    ActorRef, Services,
    admission::Admission,
    cluster::{ClusterActor, ListInFlight},
    validator::Validator,
};
use crate::{
    domain::{
        types::names::{RunNumber, UpgradeId},
        upgrade::Upgrade,
    },
    k8s::{connection::Connection, lease::TargetLease, read::Reader},
    preflight::upgrade_span,
};

/// The actors that an attempt talks to.
#[derive(Clone)]
pub struct UpgraderPeers {
    pub cluster: Addr<ClusterActor>,
    pub validator: ActorRef<Validator>,
    pub admission: ActorRef<Admission>,
}

pub struct Upgrader {
    services: Rc<Services>,
    peers: UpgraderPeers,
    /// The state in which each upgrade was last taken on, so that an order which is no newer is dropped.
    taken: HashMap<UpgradeId, (RunNumber, u32)>,
}

#[derive(Message)]
#[rtype("()")]
pub struct RunAttempt {
    pub upgrade: Arc<Upgrade>,
    pub connection: Option<Connection>,
    /// As preflight saw it. `None` when the attempt is resumed, and preflight is out of date.
    pub lease: Option<TargetLease>,
    /// What preflight has read, to be watched from there on.
    pub reader: Option<Reader>,
}

impl Upgrader {
    pub fn new(services: Rc<Services>, peers: UpgraderPeers) -> Self {
        Self { services, peers, taken: HashMap::new() }
    }
}

impl Actor for Upgrader {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.wait(self.peers.cluster.send(ListInFlight).into_actor(self).map(|flying, this, ctx| match flying {
            Ok(flying) => flying.into_iter().for_each(|follow| this.handle(follow, ctx)),
            Err(_) => ctx.stop(),
        }));
    }
}

impl Handler<RunAttempt> for Upgrader {
    type Result = ();

    fn handle(&mut self, follow: RunAttempt, ctx: &mut Context<Self>) {
        let (id, age) = (follow.upgrade.id.clone(), (follow.upgrade.run, follow.upgrade.revision));
        if self.taken.get(&id).is_some_and(|taken| *taken >= age) {
            return;
        }
        let (services, peers) = (self.services.clone(), self.peers.clone());
        let work = async move { Box::pin(attempt_loop::run_attempt(&services, peers, follow)).await }
            .instrument(upgrade_span(&id));
        self.taken.insert(id, age);
        ctx.spawn(work.into_actor(self).map(|ended, _, ctx| {
            if ended.is_err() {
                ctx.stop();
            }
        }));
    }
}
