//! The Scheduler: when. It reads the clock and the calendar, asks Admission, and wakes its Cluster when a time comes.

use std::{sync::Arc, time::Duration};

use actix::{
    Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, MailboxError, Message, ResponseActFuture, SpawnHandle,
    WrapFuture, fut,
};
use jiff::Timestamp;

use super::{
    Link,
    admission::{Admission, Admit, Consult, GoOn, Verdict},
    cluster::{Cluster, Look},
};
use crate::{
    domain::{
        agenda::Entry,
        docket::Clearance,
        finding::Inquiry,
        ledger::{Activity, Leave, Soak},
        upgrade::Upgrade,
    },
    turnstile::Lane,
};

pub struct Scheduler {
    cluster: Addr<Cluster>,
    admission: Link<Admission>,
    alarm: Option<SpawnHandle>,
}

/// Answers each inquiry, and sets the alarm for the first answer that will change.
#[derive(Message)]
#[rtype("Result<Vec<Clearance>, MailboxError>")]
pub struct Consider(pub Vec<Inquiry>);

#[derive(Message)]
#[rtype("Result<Verdict, MailboxError>")]
pub struct Start(pub Entry, pub Admit);

/// The last question before a step.
#[derive(Message)]
#[rtype("Result<Leave, MailboxError>")]
pub enum Permit {
    /// Its write sets a target moving.
    Open(Inquiry),
    GoOn(Arc<Upgrade>, Activity),
}

impl Scheduler {
    pub fn new(cluster: Addr<Cluster>, admission: Link<Admission>) -> Self {
        Self { cluster, admission, alarm: None }
    }

    /// A sleeping machine makes it late, never early; the next probe sets it again.
    fn set_alarm(&mut self, delay: Option<Duration>, ctx: &mut Context<Self>) {
        let alarm = delay.map(|delay| ctx.run_later(delay, |this, _| this.cluster.do_send(Look(Lane::Usual))));
        if let Some(earlier) = std::mem::replace(&mut self.alarm, alarm) {
            ctx.cancel_future(earlier);
        }
    }

    fn clearance(&self, inquiry: Inquiry) -> impl Future<Output = Result<Clearance, MailboxError>> + use<> {
        let answer = self.admission.ask(Consult(inquiry.question.clone()));
        // The clock is read last, so that the answer is no older than it has to be.
        async move { Ok(inquiry.clearance(answer.await?, Timestamp::now())) }
    }
}

impl Actor for Scheduler {
    type Context = Context<Self>;
}

impl Handler<Consider> for Scheduler {
    type Result = ResponseActFuture<Self, <Consider as Message>::Result>;

    fn handle(&mut self, Consider(inquiries): Consider, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("scheduler");
        let minds_clock: Vec<_> = inquiries.iter().map(|inquiry| inquiry.minds_clock).collect();
        let answers = futures::future::try_join_all(inquiries.into_iter().map(|inquiry| self.clearance(inquiry)));
        Box::pin(answers.into_actor(self).map(move |answers, this, ctx| {
            let answers = answers?;
            let delays =
                answers.iter().zip(minds_clock).filter_map(|(Clearance { timing, answer }, minds_clock)| match answer
                    .soak
                {
                    Soak::Watch(pause) => Some(pause),
                    _ => timing
                        .changes_at
                        .filter(|_| minds_clock)
                        .map(|at| at.duration_since(Timestamp::now()).try_into().unwrap_or_default()),
                });
            this.set_alarm(delays.min(), ctx);
            Ok(answers)
        }))
    }
}

impl Handler<Start> for Scheduler {
    type Result = ResponseActFuture<Self, <Start as Message>::Result>;

    fn handle(&mut self, Start(entry, admit): Start, _: &mut Context<Self>) -> Self::Result {
        match entry.timing(admit.upgrade.errand(), admit.upgrade.stream(), None, Timestamp::now()).obstacle() {
            Some(_) => Box::pin(fut::ready(Ok(Verdict::Refused))),
            None => Box::pin(self.admission.ask(admit).into_actor(self)),
        }
    }
}

impl Handler<Permit> for Scheduler {
    type Result = ResponseActFuture<Self, <Permit as Message>::Result>;

    fn handle(&mut self, permit: Permit, _: &mut Context<Self>) -> Self::Result {
        match permit {
            Permit::Open(inquiry) => Box::pin(self.clearance(inquiry).into_actor(self).map(|clearance, _, _| {
                let Clearance { timing, answer } = clearance?;
                Ok(answer.gates.first().or(timing.obstacle()).cloned().map_or(Leave::Go, Leave::Hold))
            })),
            Permit::GoOn(upgrade, activity) => Box::pin(self.admission.ask(GoOn(upgrade, activity)).into_actor(self)),
        }
    }
}
