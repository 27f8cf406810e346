//! Admission notifies an attempt in flight when the decision for it changes, so that no attempt has to poll.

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

/// Subscribes an attempt to changes of its decision, replacing the attempt's previous subscription.
#[derive(Message)]
#[rtype("()")]
pub struct Subscribe {
    pub upgrade: UpgradeId,
    pub attempt: AttemptId,
    pub activity: Activity,
    /// The decision that the attempt has last received.
    pub known: AttemptDecision,
    /// Fires once the decision differs from `known`.
    pub notify: oneshot::Sender<()>,
}

impl Handler<Subscribe> for Admission {
    type Result = ();

    fn handle(&mut self, subscription: Subscribe, _: &mut Context<Self>) {
        self.subscriptions.insert(subscription.attempt.clone(), subscription);
    }
}

impl Admission {
    /// Notifies each subscriber whose decision has changed, and drops the subscriptions that nobody waits on.
    pub(super) fn push_decisions(&mut self) {
        if self.subscriptions.is_empty() {
            return;
        }
        let global_blocker = self.update_global_blocker();
        let now = self.now();
        for (attempt, subscription) in std::mem::take(&mut self.subscriptions) {
            let Subscribe { upgrade, activity, known, .. } = &subscription;
            let upgrade = self.admission_state.state().upgrades.get(upgrade).cloned();
            let upgrade = upgrade.filter(|upgrade| {
                upgrade.in_flight().is_some_and(|current| current.id == attempt && !current.is_closing())
            });
            let decision = upgrade.map(|upgrade| {
                self.decide_from_fleet_file(&upgrade, *activity, global_blocker.as_ref())
                    .unwrap_or_else(|| self.admission_state.preview_decision(&upgrade, *activity, now))
            });
            let is_unchanged = match (decision, known) {
                (Some(Decision::Proceed), AttemptDecision::Proceed) => true,
                (Some(Decision::Hold(wait)), AttemptDecision::Hold(known)) => wait == *known,
                _ => false,
            };
            if !is_unchanged {
                subscription.notify.send(()).ok();
            } else if !subscription.notify.is_closed() {
                self.subscriptions.insert(attempt, subscription);
            }
        }
    }
}
