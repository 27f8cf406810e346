//! The Scheduler: when. It owns its cluster's timer, backoff and place in the queue of probes, and reads the calendar.

use std::{rc::Rc, time::Duration};

use actix::{
    Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, MailboxError, Message, MessageResult,
    ResponseActFuture, SpawnHandle, WrapFuture, fut,
};
use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    ActorRef, Services,
    admission::{Admission, Admit, AdmitResult, QueryGates},
    cluster::{ClusterActor, RunProbe},
};
use crate::{
    domain::{
        admission::Decision,
        reconcile::{StartDecision, preflight_result::StartRequest},
        spec::fleet::UpgradeSpec,
    },
    util::{backoff::Backoff, limiter::Priority},
};

const FIRST_RETRY: Duration = Duration::from_millis(500);

pub struct Scheduler {
    services: Rc<Services>,
    cluster: Addr<ClusterActor>,
    admission: ActorRef<Admission>,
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
    Queued(SpawnHandle, Priority),
}

/// Queues a probe now.
#[derive(Message)]
#[rtype("()")]
pub struct RequestProbe(pub Priority);

/// Sets the timer for the next probe, unless one is queued. The answer is the pause until then.
#[derive(Message)]
#[rtype("Duration")]
pub struct ScheduleProbe {
    /// Something is in the way whose end nobody announces, so probes back off from a short pause.
    pub is_blocked: bool,
    pub within: Option<Duration>,
    pub lane: Priority,
}

/// Something has changed, so the next pause is a short one again.
#[derive(Message)]
#[rtype("()")]
pub struct ResetBackoff;

/// Answers each inquiry, by Admission and the calendar.
#[derive(Message)]
#[rtype("Result<Vec<StartDecision>, MailboxError>")]
pub struct DecideStarts(pub Vec<StartRequest>);

#[derive(Message)]
#[rtype("Result<AdmitResult, MailboxError>")]
pub struct RequestStart(pub UpgradeSpec, pub Admit);

/// The last question before the write that sets a target moving.
#[derive(Message)]
#[rtype("Result<Decision, MailboxError>")]
pub struct DecideFirstWrite(pub StartRequest);

impl Scheduler {
    pub fn new(
        services: Rc<Services>,
        cluster: Addr<ClusterActor>,
        admission: ActorRef<Admission>,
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

    fn enqueue(&mut self, lane: Priority, ctx: &mut Context<Self>) {
        if matches!(self.next, NextProbe::Queued(_, queued) if queued == Priority::Urgent || lane != Priority::Urgent) {
            return;
        }
        self.cancel(ctx);
        let (epoch, due_at) = (self.epoch, Instant::now());
        let queued = self.services.probe_limiter.acquire(lane).into_actor(self).map(move |ticket, this, _| {
            if this.epoch == epoch {
                this.next = NextProbe::Unplanned;
                this.cluster.do_send(RunProbe { ticket, lane, due_at });
            }
        });
        self.next = NextProbe::Queued(ctx.spawn(queued), lane);
    }

    fn clearance(&self, inquiry: StartRequest) -> impl Future<Output = Result<StartDecision, MailboxError>> + use<> {
        let answer = self.admission.ask(QueryGates(inquiry.query.clone()));
        // The clock is read last, so that the answer is no older than it has to be.
        async move { Ok(inquiry.decision(answer.await?, Timestamp::now())) }
    }
}

impl Actor for Scheduler {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if self.is_replacement {
            self.enqueue(Priority::Normal, ctx);
        }
    }
}

impl Handler<RequestProbe> for Scheduler {
    type Result = ();

    fn handle(&mut self, RequestProbe(lane): RequestProbe, ctx: &mut Context<Self>) {
        self.enqueue(lane, ctx);
    }
}

impl Handler<ScheduleProbe> for Scheduler {
    type Result = MessageResult<ScheduleProbe>;

    fn handle(
        &mut self,
        ScheduleProbe { is_blocked, within, lane }: ScheduleProbe,
        ctx: &mut Context<Self>,
    ) -> Self::Result {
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

impl Handler<DecideStarts> for Scheduler {
    type Result = ResponseActFuture<Self, <DecideStarts as Message>::Result>;

    fn handle(&mut self, DecideStarts(inquiries): DecideStarts, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("scheduler");
        let answers = futures::future::try_join_all(inquiries.into_iter().map(|inquiry| self.clearance(inquiry)));
        Box::pin(answers.into_actor(self))
    }
}

impl Handler<RequestStart> for Scheduler {
    type Result = ResponseActFuture<Self, <RequestStart as Message>::Result>;

    fn handle(&mut self, RequestStart(entry, admit): RequestStart, _: &mut Context<Self>) -> Self::Result {
        match entry.timing(admit.upgrade.operation(), admit.upgrade.stream(), None, Timestamp::now()).blocker() {
            Some(wait) => Box::pin(fut::ready(Ok(AdmitResult::Refused(vec![wait.clone()])))),
            None => Box::pin(self.admission.ask(admit).into_actor(self)),
        }
    }
}

impl Handler<DecideFirstWrite> for Scheduler {
    type Result = ResponseActFuture<Self, <DecideFirstWrite as Message>::Result>;

    fn handle(&mut self, DecideFirstWrite(inquiry): DecideFirstWrite, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.clearance(inquiry).into_actor(self).map(|clearance, _, _| {
            let StartDecision { timing, admission: answer } = clearance?;
            Ok(answer.gates.first().or(timing.blocker()).cloned().map_or(Decision::Proceed, Decision::Hold))
        }))
    }
}
