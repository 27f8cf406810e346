//! The Scheduler: when. It owns its cluster's timer, backoff and place in the queue of probes, and reads the calendar.

use std::{rc::Rc, time::Duration};

use actix::{
    Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, MailboxError, Message, MessageResult,
    ResponseActFuture, SpawnHandle, WrapFuture, fut,
};
use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    Link, Services,
    admission::{Admission, Admit, Consult, Verdict},
    cluster::{Cluster, RunProbe},
};
use crate::{
    domain::{
        admission::Leave,
        reconcile::{Clearance, preflight_result::Inquiry},
        spec::fleet::Entry,
    },
    util::{backoff::Backoff, limiter::Lane},
};

const FIRST_RETRY: Duration = Duration::from_millis(500);

pub struct Scheduler {
    services: Rc<Services>,
    cluster: Addr<Cluster>,
    admission: Link<Admission>,
    next: NextProbe,
    /// Counts the changes of `next`. A future that is ready may still run after it was cancelled.
    epoch: u64,
    retries: Backoff,
    /// It takes the place of one that died with its timer.
    is_replacement: bool,
}

enum NextProbe {
    /// The Cluster is probing, and will say when the next is due.
    Unplanned,
    Timer(SpawnHandle),
    Queued(SpawnHandle, Lane),
}

/// Queues a probe now.
#[derive(Message)]
#[rtype("()")]
pub struct RequestProbe(pub Lane);

/// Sets the timer for the next probe, unless one is queued. The answer is the pause until then.
#[derive(Message)]
#[rtype("Duration")]
pub struct PlanProbe {
    /// Something is in the way whose end nobody announces, so probes back off from a short pause.
    pub is_blocked: bool,
    pub within: Option<Duration>,
    pub lane: Lane,
}

/// Something has changed, so the next pause is a short one again.
#[derive(Message)]
#[rtype("()")]
pub struct ResetBackoff;

/// Answers each inquiry, by Admission and the calendar.
#[derive(Message)]
#[rtype("Result<Vec<Clearance>, MailboxError>")]
pub struct Consider(pub Vec<Inquiry>);

#[derive(Message)]
#[rtype("Result<Verdict, MailboxError>")]
pub struct Start(pub Entry, pub Admit);

/// The last question before the write that sets a target moving.
#[derive(Message)]
#[rtype("Result<Leave, MailboxError>")]
pub struct MayOpen(pub Inquiry);

impl Scheduler {
    pub fn new(
        services: Rc<Services>,
        cluster: Addr<Cluster>,
        admission: Link<Admission>,
        is_replacement: bool,
    ) -> Self {
        let retries = Backoff::new(FIRST_RETRY, services.probe_interval);
        Self { services, cluster, admission, next: NextProbe::Unplanned, epoch: 0, retries, is_replacement }
    }

    fn cancel(&mut self, ctx: &mut Context<Self>) {
        if let NextProbe::Timer(handle) | NextProbe::Queued(handle, _) = self.next {
            ctx.cancel_future(handle);
        }
        self.next = NextProbe::Unplanned;
        self.epoch += 1;
    }

    fn enqueue(&mut self, lane: Lane, ctx: &mut Context<Self>) {
        if matches!(self.next, NextProbe::Queued(_, queued) if queued == Lane::Urgent || lane != Lane::Urgent) {
            return;
        }
        self.cancel(ctx);
        let (epoch, due_at) = (self.epoch, Instant::now());
        let queued = self.services.looks.enter(lane).into_actor(self).map(move |ticket, this, _| {
            if this.epoch == epoch {
                this.next = NextProbe::Unplanned;
                this.cluster.do_send(RunProbe { ticket, lane, due_at });
            }
        });
        self.next = NextProbe::Queued(ctx.spawn(queued), lane);
    }

    fn clearance(&self, inquiry: Inquiry) -> impl Future<Output = Result<Clearance, MailboxError>> + use<> {
        let answer = self.admission.ask(Consult(inquiry.question.clone()));
        // The clock is read last, so that the answer is no older than it has to be.
        async move { Ok(inquiry.clearance(answer.await?, Timestamp::now())) }
    }
}

impl Actor for Scheduler {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if self.is_replacement {
            self.enqueue(Lane::Usual, ctx);
        }
    }
}

impl Handler<RequestProbe> for Scheduler {
    type Result = ();

    fn handle(&mut self, RequestProbe(lane): RequestProbe, ctx: &mut Context<Self>) {
        self.enqueue(lane, ctx);
    }
}

impl Handler<PlanProbe> for Scheduler {
    type Result = MessageResult<PlanProbe>;

    fn handle(&mut self, PlanProbe { is_blocked, within, lane }: PlanProbe, ctx: &mut Context<Self>) -> Self::Result {
        if matches!(self.next, NextProbe::Queued(..)) {
            return MessageResult(Duration::ZERO);
        }
        let usual = if is_blocked {
            self.retries.next(fastrand::f64())
        } else {
            self.services.probe_interval.mul_f64(0.95 + fastrand::f64() / 10.0)
        };
        // A sleeping machine makes the timer late, never early.
        let pause = within.map_or(usual, |within| within.min(usual));
        self.cancel(ctx);
        let epoch = self.epoch;
        self.next = NextProbe::Timer(ctx.run_later(pause, move |this, ctx| {
            if this.epoch == epoch {
                this.enqueue(lane, ctx);
            }
        }));
        MessageResult(pause)
    }
}

impl Handler<ResetBackoff> for Scheduler {
    type Result = ();

    fn handle(&mut self, _: ResetBackoff, _: &mut Context<Self>) {
        self.retries.reset();
    }
}

impl Handler<Consider> for Scheduler {
    type Result = ResponseActFuture<Self, <Consider as Message>::Result>;

    fn handle(&mut self, Consider(inquiries): Consider, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("scheduler");
        let answers = futures::future::try_join_all(inquiries.into_iter().map(|inquiry| self.clearance(inquiry)));
        Box::pin(answers.into_actor(self))
    }
}

impl Handler<Start> for Scheduler {
    type Result = ResponseActFuture<Self, <Start as Message>::Result>;

    fn handle(&mut self, Start(entry, admit): Start, _: &mut Context<Self>) -> Self::Result {
        match entry.timing(admit.upgrade.errand(), admit.upgrade.stream(), None, Timestamp::now()).obstacle() {
            Some(wait) => Box::pin(fut::ready(Ok(Verdict::Refused(vec![wait.clone()])))),
            None => Box::pin(self.admission.ask(admit).into_actor(self)),
        }
    }
}

impl Handler<MayOpen> for Scheduler {
    type Result = ResponseActFuture<Self, <MayOpen as Message>::Result>;

    fn handle(&mut self, MayOpen(inquiry): MayOpen, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.clearance(inquiry).into_actor(self).map(|clearance, _, _| {
            let Clearance { timing, answer } = clearance?;
            Ok(answer.gates.first().or(timing.obstacle()).cloned().map_or(Leave::Go, Leave::Hold))
        }))
    }
}
