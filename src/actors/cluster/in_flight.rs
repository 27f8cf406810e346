//! The Cluster's side of an attempt in flight: its reports, and its leave to go on.

use std::{sync::Arc, time::Duration};

use actix::{
    ActorFutureExt, Context, Handler, MailboxError, Message, MessageResult, ResponseActFuture, WrapFuture, fut,
};
use futures::FutureExt;
use jiff::Timestamp;

use super::Cluster;
use crate::{
    actors::{
        admission::GoOn,
        scheduler::{MayOpen, ResetBackoff},
        upgrader::Follow,
    },
    domain::{
        admission::{Activity, Leave},
        events::change::Change,
        health::Reading,
        reconcile::preflight_result::Inquiry,
        spec::fleet::Entry,
        types::{
            names::{AttemptId, UpgradeId},
            wait::Wait,
        },
        upgrade::{SlotState, Upgrade, UpgradeEvent, attempt::Report},
    },
    util::limiter::Lane,
};

/// An Upgrader that has just started asks for the attempts in flight.
#[derive(Message)]
#[rtype("Vec<Follow>")]
pub struct Fetch;

/// The answer comes once the report is stored. It is false for an attempt that is no longer in flight.
#[derive(Message)]
#[rtype("bool")]
pub struct Record(pub AttemptId, pub Report);

/// Asks whether the attempt may take its next step.
#[derive(Message)]
#[rtype("Result<Passage, MailboxError>")]
pub struct Clear(pub AttemptId, pub Activity);

#[derive(Clone, PartialEq)]
pub enum Passage {
    Open,
    Held(Wait),
    /// The attempt has been ended, and must write nothing more.
    Over,
}

impl Cluster {
    fn flying(&self, attempt: &AttemptId) -> Option<Arc<Upgrade>> {
        self.reconciler.in_flight().find(|upgrade| upgrade.in_flight().is_some_and(|it| it.id == *attempt)).cloned()
    }

    /// Whether a probe would find no more than the fresh read that has just ended this upgrade well.
    fn is_at_rest_after(&self, id: &UpgradeId) -> bool {
        let is_settled = |entry: &Entry| {
            self.reconciler.get(&entry.id).is_some_and(|it| {
                let has_alerts = it.last_result.as_ref().is_none_or(|last| last.alerts.is_some());
                let is_plain = !entry.rules.selects && !entry.rules.terms.nature.whole_cluster;
                is_plain && it.is_proven() && entry.rules.has_identity(&it.settings) && has_alerts
            })
        };
        let is_well = self.reconciler.cluster().reachable == Some(true)
            && self.components.iter().all(|(_, it)| !it.is_pending && it.reading == Reading::default());
        let is_asked = self.probing.is_some() || self.has_timed_probe || self.has_stopped_run;
        let entries = self.reconciler.entries();
        is_well && !is_asked && entries.iter().any(|entry| entry.id == *id) && entries.iter().all(is_settled)
    }

    /// Moves an upgrade in flight on, and does what follows if that ends its attempt.
    fn transition(&mut self, before: &Upgrade, event: UpgradeEvent, ctx: &mut Context<Self>) -> Vec<Change> {
        let now = Timestamp::now();
        let mut changes = self.reconciler.transition(&before.id, event, now);
        if !self.components.is_empty() {
            changes.extend(self.update_health(now));
        }
        let Some(after) = self.reconciler.get(&before.id).filter(|after| after.in_flight().is_none()) else {
            return changes;
        };
        // One that was withdrawn, or only taken up again, may come straight back.
        let is_withdrawn = after.run == before.run && after.attempt().is_none();
        let may_repeat = is_withdrawn || before.in_flight().is_some_and(|attempt| attempt.result.is_some());
        changes.extend(self.record_listing(now));
        if self.is_at_rest_after(&before.id) {
            let first_pause = before.in_flight().and_then(|attempt| attempt.terms.pause_after_success(Duration::ZERO));
            self.scheduler.link.tell(ResetBackoff);
            self.plan_probe(false, first_pause, ctx);
        } else if may_repeat {
            self.cancel_probe(ctx);
            self.plan_probe(true, None, ctx);
        } else {
            self.scheduler.link.tell(ResetBackoff);
            self.probe_afresh(Lane::Urgent, ctx);
        }
        changes
    }

    fn take_leave(&mut self, attempt: &AttemptId, leave: Leave, ctx: &mut Context<Self>) -> (Passage, Vec<Change>) {
        let Some(upgrade) = self.flying(attempt) else { return (Passage::Over, Vec::new()) };
        match leave {
            Leave::Go => (Passage::Open, Vec::new()),
            Leave::Hold(wait) => (Passage::Held(wait), Vec::new()),
            Leave::Resume => {
                (Passage::Open, self.transition(&upgrade, UpgradeEvent::SlotChanged(SlotState::Held), ctx))
            }
            Leave::Park(wait) => {
                // Its other targets are free to move now.
                self.request_probe(Lane::Urgent);
                (Passage::Held(wait), self.transition(&upgrade, UpgradeEvent::SlotChanged(SlotState::Parked), ctx))
            }
            Leave::Abandon(why) => (Passage::Over, self.transition(&upgrade, UpgradeEvent::Abandoned(why), ctx)),
        }
    }
}

impl Handler<Fetch> for Cluster {
    type Result = MessageResult<Fetch>;

    fn handle(&mut self, _: Fetch, _: &mut Context<Self>) -> Self::Result {
        let follow = |upgrade: &Arc<Upgrade>| Follow {
            upgrade: upgrade.clone(),
            connection: self.connection.clone(),
            lease: None,
            reader: None,
        };
        MessageResult(self.reconciler.in_flight().map(follow).collect())
    }
}

impl Handler<Record> for Cluster {
    type Result = ResponseActFuture<Self, bool>;

    fn handle(&mut self, Record(attempt, report): Record, ctx: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("cluster");
        let Some(before) = self.flying(&attempt) else { return Box::pin(fut::ready(false)) };
        let changes = self.transition(&before, UpgradeEvent::Reported(report), ctx);
        Box::pin(self.services.save(changes).map(|saved, _, _| saved.is_ok()))
    }
}

impl Handler<Clear> for Cluster {
    type Result = ResponseActFuture<Self, <Clear as Message>::Result>;

    fn handle(&mut self, Clear(attempt, activity): Clear, _: &mut Context<Self>) -> Self::Result {
        let Some(upgrade) = self.flying(&attempt) else { return Box::pin(fut::ready(Ok(Passage::Over))) };
        let is_opening =
            activity == Activity::Write && upgrade.in_flight().is_some_and(|attempt| attempt.is_starting());
        let leave = if is_opening {
            let mut entries = self.reconciler.entries().iter();
            let Some(entry) = entries.find(|entry| entry.id == upgrade.id && entry.run == upgrade.run) else {
                return Box::pin(fut::ready(Ok(Passage::Held(Wait::unasked()))));
            };
            self.scheduler.link.ask(MayOpen(Inquiry::new(entry, &upgrade, None))).map(Result::flatten).left_future()
        } else {
            self.admission.ask(GoOn(upgrade, activity)).right_future()
        };
        Box::pin(leave.into_actor(self).map(move |leave, this, ctx| {
            let (passage, changes) = this.take_leave(&attempt, leave?, ctx);
            this.services.save_later(changes, ctx);
            Ok(passage)
        }))
    }
}
