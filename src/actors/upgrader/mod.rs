//! The Upgrader actor runs one cluster's attempts to their end, whichever driver they use.
//!
//! Each attempt is one task. `attempt_loop` observes the target, and `actions` asks the driver for the next action.
//! `gates` and `checks` may hold the action back, and otherwise `send` or `launch` performs it. `reporter` sends the
//! progress to the cluster's actor to be stored, `lease` keeps the target's Lease, and `hooks` runs the hooks.

mod actions;
mod attempt_loop;
mod checks;
mod cleanup;
mod continuity;
mod events;
mod gates;
mod hooks;
mod launch;
mod lease;
mod reporter;
mod review;
mod send;
mod stopwatch;
mod task;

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

/// Spawns a task for each attempt of one cluster.
pub struct Upgrader {
    services: Rc<Services>,
    peers: UpgraderPeers,
    /// The run and revision at which each upgrade's task was last started. A request that is no newer is a duplicate.
    latest_started: HashMap<UpgradeId, (RunNumber, u32)>,
}

/// Tells the Upgrader to start or resume the attempt that this upgrade has in flight.
#[derive(Message)]
#[rtype("()")]
pub struct RunAttempt {
    pub upgrade: Arc<Upgrade>,
    pub connection: Option<Connection>,
    /// The target's Lease as preflight saw it. `None` when the attempt is resumed, and preflight is out of date.
    pub lease: Option<TargetLease>,
    /// The lists that preflight has read, so that the watches can start from them.
    pub reader: Option<Reader>,
}

impl Upgrader {
    pub fn new(services: Rc<Services>, peers: UpgraderPeers) -> Self {
        Self { services, peers, latest_started: HashMap::new() }
    }
}

impl Actor for Upgrader {
    type Context = Context<Self>;

    /// Resumes the attempts that are in flight.
    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.wait(self.peers.cluster.send(ListInFlight).into_actor(self).map(|requests, this, ctx| match requests {
            Ok(requests) => {
                for request in requests {
                    this.handle(request, ctx);
                }
            }
            Err(_) => ctx.stop(),
        }));
    }
}

impl Handler<RunAttempt> for Upgrader {
    type Result = ();

    fn handle(&mut self, request: RunAttempt, ctx: &mut Context<Self>) {
        let id = request.upgrade.id.clone();
        let revision = (request.upgrade.run, request.upgrade.revision);
        if self.latest_started.get(&id).is_some_and(|started| *started >= revision) {
            return;
        }
        let services = self.services.clone();
        let peers = self.peers.clone();
        let attempt = async move { Box::pin(attempt_loop::run_attempt(&services, peers, request)).await }
            .instrument(upgrade_span(&id));
        self.latest_started.insert(id, revision);
        ctx.spawn(attempt.into_actor(self).map(|result, _, ctx| {
            if result.is_err() {
                ctx.stop();
            }
        }));
    }
}
