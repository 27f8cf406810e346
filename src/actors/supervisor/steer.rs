//! Applies a steering command: first in Admission, which owns runs, then in the cluster actors, which own upgrades.

use actix::{ActorFutureExt, Context, Handler, Message, ResponseActFuture, WrapFuture, fut};
use futures::future::join_all;

use super::Supervisor;
use crate::{
    actors::{admission::ApplyCommand, cluster::SteerUpgrade},
    config::watch::POLL_INTERVAL,
    domain::steering::{Command, CommandPlan, Receipt, Refusal},
};

/// How many poll intervals a command waits for an edited fleet file to be loaded and its clusters to be probed.
const MAX_RELOAD_POLLS: u32 = 16;

/// Applies a steering command. The reply is `None` if some of the command may not be stored; a command is safe to
/// repeat.
#[derive(Message)]
#[rtype("Option<Result<Receipt, Refusal>>")]
pub struct Steer(pub Command);

impl Handler<Steer> for Supervisor {
    type Result = ResponseActFuture<Self, <Steer as Message>::Result>;

    fn handle(&mut self, Steer(command): Steer, _: &mut Context<Self>) -> Self::Result {
        let waits_for_reload = command.verb.waits_for_reload() && self.is_reloading();
        self.steer(command, if waits_for_reload { MAX_RELOAD_POLLS } else { 0 })
    }
}

impl Supervisor {
    fn steer(&mut self, command: Command, polls_left: u32) -> ResponseActFuture<Self, <Steer as Message>::Result> {
        if polls_left > 0 && (self.is_reloading() || !self.unprobed.is_empty()) {
            let delay = tokio::time::sleep(POLL_INTERVAL).into_actor(self);
            return Box::pin(delay.then(move |(), this, _| this.steer(command, polls_left - 1)));
        }
        let applied = self.admission.actor_ref.ask(ApplyCommand(command.clone())).into_actor(self);
        Box::pin(applied.then(|applied, this, ctx| match applied {
            Ok(Some(Ok(plan))) => this.steer_upgrades(command, plan, ctx),
            Ok(Some(Err(refusal))) => Box::pin(fut::ready(Some(Err(refusal)))),
            Ok(None) | Err(_) => Box::pin(fut::ready(None)),
        }))
    }

    /// Sends the command to the cluster of each upgrade in `plan`, and builds the receipt from their replies.
    fn steer_upgrades(
        &mut self,
        command: Command,
        plan: CommandPlan,
        ctx: &Context<Self>,
    ) -> ResponseActFuture<Self, <Steer as Message>::Result> {
        let mut replies = Vec::new();
        for (id, stamp) in &plan.upgrades {
            // A cluster that has left the fleet file gets an actor again for this command.
            if !self.clusters.contains_key(&id.cluster) {
                let assignment = if self.stale_revision.is_none() { Some(Default::default()) } else { None };
                self.assign(id.cluster.clone(), assignment, ctx);
            }
            if let Some(cluster) = self.clusters.get(&id.cluster) {
                replies.push(cluster.actor.actor_ref.ask(SteerUpgrade {
                    id: id.clone(),
                    stamp: *stamp,
                    command: command.clone(),
                }));
            }
        }
        let receipt = async move {
            let mut changed = Vec::new();
            for reply in join_all(replies).await {
                let Ok(Ok(changed_id)) = reply else { return None };
                changed.extend(changed_id);
            }
            Some(command.receipt(plan.message, changed))
        };
        Box::pin(receipt.into_actor(self))
    }
}
