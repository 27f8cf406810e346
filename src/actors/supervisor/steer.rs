//! Takes a steering command to Admission, which owns runs, and on to the Clusters, which own upgrades.

use actix::{ActorFutureExt, Context, Handler, Message, ResponseActFuture, WrapFuture};
use futures::future::join_all;

use super::Supervisor;
use crate::{
    actors::{admission::ApplyCommand, cluster::SteerUpgrade},
    config::watch::POLL_INTERVAL,
    domain::steering::{Command, CommandPlan, Receipt, Refusal, Verb},
};

/// Time enough for a file to come to rest, and for its clusters to be looked at.
const RELOAD_POLLS: u32 = 16;

/// `None` if it is not known to be stored, or not all of it. Any command can be given again.
#[derive(Message)]
#[rtype("Option<Result<Receipt, Refusal>>")]
pub struct Steer(pub Command);

impl Handler<Steer> for Supervisor {
    type Result = ResponseActFuture<Self, <Steer as Message>::Result>;

    fn handle(&mut self, Steer(command): Steer, _: &mut Context<Self>) -> Self::Result {
        // After an edit, a person means the run that the edit begins.
        let waits = matches!(command.verb, Verb::Retry | Verb::Skip) && self.is_reloading();
        self.steer(command, if waits { RELOAD_POLLS } else { 0 })
    }
}

impl Supervisor {
    fn steer(&mut self, command: Command, polls: u32) -> ResponseActFuture<Self, <Steer as Message>::Result> {
        if polls > 0 && (self.is_reloading() || !self.unseen.is_empty()) {
            return Box::pin(
                tokio::time::sleep(POLL_INTERVAL)
                    .into_actor(self)
                    .then(move |(), this, _| this.steer(command, polls - 1)),
            );
        }
        Box::pin(self.admission.actor_ref.ask(ApplyCommand(command.clone())).into_actor(self).then(
            |obeyed, this, ctx| {
                let obeyed = obeyed.ok().flatten();
                let upgrades = obeyed.iter().flatten().flat_map(|steered| &steered.upgrades);
                let directed = upgrades.filter_map(|(id, occasion)| {
                    // A cluster that has left the file gets its actor back for this.
                    if !this.clusters.contains_key(&id.cluster) {
                        this.assign(id.cluster.clone(), this.behind.is_none().then(Default::default), ctx);
                    }
                    Some(this.clusters.get(&id.cluster)?.0.actor_ref.ask(SteerUpgrade {
                        id: id.clone(),
                        occasion: *occasion,
                        command: command.clone(),
                    }))
                });
                let directed = join_all(directed.collect::<Vec<_>>());
                let receipt = async move {
                    let changed = directed.await.into_iter().map(|it| it.ok()?.ok()).collect::<Option<Vec<_>>>()?;
                    let changed = changed.into_iter().flatten().collect();
                    Some(obeyed?.and_then(|CommandPlan { message, .. }| command.receipt(message, changed)))
                };
                receipt.into_actor(this)
            },
        ))
    }
}
