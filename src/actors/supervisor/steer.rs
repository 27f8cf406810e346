//! Takes a steering command to Admission, which owns runs, and on to the Clusters, which own upgrades.

use actix::{ActorFutureExt, Context, Handler, Message, ResponseActFuture, WrapFuture};
use futures::future::join_all;

use super::Supervisor;
use crate::{
    actors::{admission::Obey, cluster::Direct},
    domain::steering::{Command, Receipt, Refusal, Steered},
};

/// `None` if it is not known to be stored, or not all of it. Any command can be given again.
#[derive(Message)]
#[rtype("Option<Result<Receipt, Refusal>>")]
pub struct Steer(pub Command);

impl Handler<Steer> for Supervisor {
    type Result = ResponseActFuture<Self, <Steer as Message>::Result>;

    fn handle(&mut self, Steer(command): Steer, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.admission.link.ask(Obey(command.clone())).into_actor(self).then(|obeyed, this, _| {
            let obeyed = obeyed.ok().flatten();
            let upgrades = obeyed.iter().flatten().flat_map(|steered| &steered.upgrades);
            let directed = upgrades.filter_map(|(id, run)| {
                let (child, _) = this.clusters.get(&id.cluster)?;
                Some(child.link.ask(Direct { id: id.clone(), run: *run, command: command.clone() }))
            });
            let directed = join_all(directed.collect::<Vec<_>>());
            let receipt = async move {
                let changed = directed.await.into_iter().map(|it| it.ok()?.ok()).collect::<Option<Vec<_>>>()?;
                let changed = changed.into_iter().flatten().collect();
                Some(obeyed?.and_then(|Steered { message, .. }| command.receipt(message, changed)))
            };
            receipt.into_actor(this)
        }))
    }
}
