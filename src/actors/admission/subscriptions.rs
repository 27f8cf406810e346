//! Admission tells attempts in flight when its answer to them has changed, so none has to keep asking.

use actix::{Context, Handler, Message};
use tokio::sync::oneshot;

use super::Admission;
use crate::{
    actors::cluster::AttemptDecision,
    domain::{
        admission::{Activity, Decision},
        types::names::{AttemptId, UpgradeId},
    },
};

/// `notify` is called once the answer is no longer `known`. It takes the place of the attempt's last subscription.
#[derive(Message)]
#[rtype("()")]
pub struct Subscribe {
    pub upgrade: UpgradeId,
    pub attempt: AttemptId,
    pub activity: Activity,
    pub known: AttemptDecision,
    pub notify: oneshot::Sender<()>,
}

impl Handler<Subscribe> for Admission {
    type Result = ();

    fn handle(&mut self, subscription: Subscribe, _: &mut Context<Self>) {
        self.subscriptions.insert(subscription.attempt.clone(), subscription);
    }
}

impl Admission {
    pub(super) fn push_decisions(&mut self) {
        if self.subscriptions.is_empty() {
            return;
        }
        let (closure, now) = (self.closure(), self.now());
        for (attempt, subscription) in std::mem::take(&mut self.subscriptions) {
            let Subscribe { upgrade, activity, known, .. } = &subscription;
            let upgrade = self.ledger.state().upgrades.get(upgrade).cloned();
            let upgrade = upgrade.filter(|upgrade| upgrade.in_flight().is_some_and(|flying| flying.id == attempt));
            let leave = upgrade.map(|upgrade| {
                let outside = self.without_ledger(&upgrade, *activity, closure.as_ref());
                outside.unwrap_or_else(|| self.ledger.preview_decision(&upgrade, *activity, now))
            });
            let still_holds = match (leave, known) {
                (Some(Decision::Proceed), AttemptDecision::Proceed) => true,
                (Some(Decision::Hold(wait)), AttemptDecision::Hold(known)) => wait == *known,
                _ => false,
            };
            if !still_holds {
                subscription.notify.send(()).ok();
            } else if !subscription.notify.is_closed() {
                self.subscriptions.insert(attempt, subscription);
            }
        }
    }
}
