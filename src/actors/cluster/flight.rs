//! The Cluster's side of an attempt in flight: its reports, and its leave to go on.

use std::sync::Arc;

use actix::{
    ActorFutureExt, Context, Handler, MailboxError, Message, MessageResult, ResponseActFuture, WrapFuture, fut,
};
use jiff::Timestamp;

use super::Cluster;
use crate::{
    actors::{scheduler::Permit, upgrader::Follow},
    domain::{
        agenda::Entry,
        attempt::Report,
        change::Change,
        finding::Inquiry,
        health::Reading,
        ledger::{Activity, Leave},
        names::{AttemptId, UpgradeId},
        upgrade::Upgrade,
        wait::Wait,
    },
    turnstile::Lane,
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
        self.docket.in_flight().find(|upgrade| upgrade.in_flight().is_some_and(|it| it.id == *attempt)).cloned()
    }

    /// Whether a look would find no more than the fresh read that has just ended this upgrade well.
    fn is_at_rest_after(&self, id: &UpgradeId) -> bool {
        let is_settled = |entry: &Entry| {
            self.docket.get(&entry.id).is_some_and(|it| {
                let has_alerts = it.last_result.as_ref().is_none_or(|last| last.alerts.is_some());
                let is_plain = !entry.rules.selects && !entry.rules.terms.nature.whole_cluster;
                is_plain && it.is_proven() && it.owed.is_none() && it.settings == entry.rules.settings && has_alerts
            })
        };
        let is_well = self.docket.cluster().reachable == Some(true)
            && self.components.iter().all(|(_, it)| !it.is_pending && it.reading == Reading::default());
        let is_asked = self.queued.is_some() || self.looking.is_some() || self.has_stopped_run;
        is_well && !is_asked && self.entries.iter().any(|entry| entry.id == *id) && self.entries.iter().all(is_settled)
    }

    /// Edits an upgrade in flight, and does what follows if that ends its attempt.
    fn steer_attempt(
        &mut self,
        before: &Upgrade,
        ctx: &mut Context<Self>,
        edit: impl FnOnce(&mut Upgrade, Timestamp),
    ) -> Vec<Change> {
        let now = Timestamp::now();
        let mut changes = self.docket.edit(&before.id, now, |upgrade| edit(upgrade, now));
        if !self.components.is_empty() {
            changes.extend(self.update_health(now));
        }
        let Some(after) = self.docket.get(&before.id).filter(|after| after.in_flight().is_none()) else {
            return changes;
        };
        // One that was withdrawn, or only looked at again, may come straight back.
        let may_repeat = after.attempt.is_none() || before.in_flight().is_some_and(|attempt| attempt.result.is_some());
        changes.extend(self.enrol(now));
        if self.is_at_rest_after(&before.id) {
            self.retry.reset();
            self.look_in(self.probe_pause(), ctx);
            return changes;
        }
        self.cancel_look(ctx);
        if may_repeat {
            let pause = self.retry.next(fastrand::f64());
            self.look_in(pause, ctx);
        } else {
            self.retry.reset();
            self.look(Lane::Urgent, ctx);
        }
        changes
    }

    fn take_leave(&mut self, attempt: &AttemptId, leave: Leave, ctx: &mut Context<Self>) -> (Passage, Vec<Change>) {
        let Some(upgrade) = self.flying(attempt) else { return (Passage::Over, Vec::new()) };
        match leave {
            Leave::Go => (Passage::Open, Vec::new()),
            Leave::Hold(wait) => (Passage::Held(wait), Vec::new()),
            Leave::Resume => (Passage::Open, self.steer_attempt(&upgrade, ctx, |upgrade, _| upgrade.park(false))),
            Leave::Park(wait) => {
                // Its other targets are free to move now.
                self.look(Lane::Urgent, ctx);
                (Passage::Held(wait), self.steer_attempt(&upgrade, ctx, |upgrade, _| upgrade.park(true)))
            }
            Leave::Abandon(why) => {
                (Passage::Over, self.steer_attempt(&upgrade, ctx, |upgrade, now| upgrade.abandon(why, now)))
            }
        }
    }
}

impl Handler<Fetch> for Cluster {
    type Result = MessageResult<Fetch>;

    fn handle(&mut self, _: Fetch, ctx: &mut Context<Self>) -> Self::Result {
        // It may have finished meanwhile, so what it last waited for says nothing.
        let overdue: Vec<_> = self.docket.in_flight().filter(|it| it.is_overdue()).map(|it| it.id.clone()).collect();
        for id in overdue {
            let changes = self.docket.edit(&id, Timestamp::now(), |upgrade| upgrade.waits.truncate(1));
            self.services.save_later(changes, ctx);
        }
        let follow = |upgrade: &Arc<Upgrade>| Follow {
            upgrade: upgrade.clone(),
            connection: self.connection.clone(),
            lease: None,
            reader: None,
        };
        MessageResult(self.docket.in_flight().map(follow).collect())
    }
}

impl Handler<Record> for Cluster {
    type Result = ResponseActFuture<Self, bool>;

    fn handle(&mut self, Record(attempt, report): Record, ctx: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("cluster");
        let Some(before) = self.flying(&attempt) else { return Box::pin(fut::ready(false)) };
        let changes = self.steer_attempt(&before, ctx, |upgrade, now| upgrade.apply(report, now));
        Box::pin(self.services.save(changes).map(|saved, _, _| saved.is_ok()))
    }
}

impl Handler<Clear> for Cluster {
    type Result = ResponseActFuture<Self, <Clear as Message>::Result>;

    fn handle(&mut self, Clear(attempt, activity): Clear, _: &mut Context<Self>) -> Self::Result {
        let Some(upgrade) = self.flying(&attempt) else { return Box::pin(fut::ready(Ok(Passage::Over))) };
        let permit = match self.entries.iter().find(|entry| entry.id == upgrade.id && entry.run == upgrade.run) {
            _ if activity != Activity::Write || upgrade.in_flight().is_some_and(|it| !it.is_starting()) => {
                Permit::GoOn(upgrade, activity)
            }
            Some(entry) => Permit::Open(Inquiry::new(entry, &upgrade, None)),
            None => return Box::pin(fut::ready(Ok(Passage::Held(Wait::unasked())))),
        };
        Box::pin(self.scheduler.link.ask(permit).into_actor(self).map(move |leave, this, ctx| {
            let (passage, changes) = this.take_leave(&attempt, leave??, ctx);
            this.services.save_later(changes, ctx);
            Ok(passage)
        }))
    }
}
