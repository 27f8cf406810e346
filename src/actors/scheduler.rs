//! The Scheduler decides when its cluster is probed, and whether windows and freezes allow a start.
//!
//! It owns the cluster's probe timer, backoff and position in the probe queue.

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

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);

/// The actor that schedules one cluster's probes and starts.
pub struct Scheduler {
    services: Rc<Services>,
    cluster: Addr<ClusterActor>,
    admission: ActorRef<Admission>,
    next_probe: NextProbe,
    /// Incremented whenever `next_probe` is cancelled, because a ready future may still run after its cancellation.
    generation: u64,
    backoff: Backoff,
    /// This Scheduler replaces one that died. The timer died too, so a probe is queued at the start.
    is_replacement: bool,
}

/// The state of the cluster's next probe.
enum NextProbe {
    /// The cluster actor is probing, and will schedule the next probe afterwards.
    Unscheduled,
    Timer(SpawnHandle),
    /// The probe is due, and waits for a permit from the probe limiter.
    Queued(SpawnHandle, Priority),
}

/// Queues a probe now.
#[derive(Message)]
#[rtype("()")]
pub struct RequestProbe(pub Priority);

/// Sets the timer for the next probe, unless a probe is already queued. The reply is the delay until the probe.
#[derive(Message)]
#[rtype("Duration")]
pub struct ScheduleProbe {
    /// An upgrade waits for something that only polling can detect, so probes back off from a short delay.
    pub is_blocked: bool,
    /// The longest acceptable delay.
    pub within: Option<Duration>,
    pub priority: Priority,
}

/// Resets the backoff after the cluster's state has changed, so that the next delay is short again.
#[derive(Message)]
#[rtype("()")]
pub struct ResetBackoff;

/// Decides each start request from Admission's gates and the upgrade's schedule.
#[derive(Message)]
#[rtype("Result<Vec<StartDecision>, MailboxError>")]
pub struct DecideStarts(pub Vec<StartRequest>);

/// Checks the schedule once more and, if it allows the start, forwards [`Admit`] to Admission.
#[derive(Message)]
#[rtype("Result<AdmitResult, MailboxError>")]
pub struct RequestStart(pub UpgradeSpec, pub Admit);

/// Checks gates and schedule a last time, just before the write that starts changing the target.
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
        let backoff = Backoff::new(FIRST_RETRY_DELAY, services.probe_interval);
        Self {
            services,
            cluster,
            admission,
            next_probe: NextProbe::Unscheduled,
            generation: 0,
            backoff,
            is_replacement,
        }
    }

    fn cancel(&mut self, ctx: &mut Context<Self>) {
        if let NextProbe::Timer(handle) | NextProbe::Queued(handle, _) = self.next_probe {
            ctx.cancel_future(handle);
        }
        self.next_probe = NextProbe::Unscheduled;
        self.generation += 1;
    }

    fn enqueue(&mut self, priority: Priority, ctx: &mut Context<Self>) {
        // A queued probe keeps its position, unless the new request makes the probe urgent.
        if let NextProbe::Queued(_, queued) = self.next_probe
            && (queued == Priority::Urgent || priority != Priority::Urgent)
        {
            return;
        }
        self.cancel(ctx);
        let generation = self.generation;
        let due_at = Instant::now();
        let queued = self.services.probe_limiter.acquire(priority).into_actor(self).map(move |permit, this, _| {
            if this.generation == generation {
                this.next_probe = NextProbe::Unscheduled;
                this.cluster.do_send(RunProbe { permit, priority, due_at });
            }
        });
        self.next_probe = NextProbe::Queued(ctx.spawn(queued), priority);
    }

    fn decide_starts(
        &self,
        requests: Vec<StartRequest>,
    ) -> impl Future<Output = Result<Vec<StartDecision>, MailboxError>> + use<> {
        let gates = self.admission.ask(QueryGates(requests.iter().map(|request| request.query.clone()).collect()));
        async move {
            let gates = gates.await?;
            // The clock is read after Admission replies, so that the decisions are as fresh as possible.
            let now = Timestamp::now();
            Ok(requests.iter().zip(gates).map(|(request, gates)| request.decision(gates, now)).collect())
        }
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

    fn handle(&mut self, RequestProbe(priority): RequestProbe, ctx: &mut Context<Self>) {
        self.enqueue(priority, ctx);
    }
}

impl Handler<ScheduleProbe> for Scheduler {
    type Result = MessageResult<ScheduleProbe>;

    fn handle(
        &mut self,
        ScheduleProbe { is_blocked, within, priority }: ScheduleProbe,
        ctx: &mut Context<Self>,
    ) -> Self::Result {
        if matches!(self.next_probe, NextProbe::Queued(..)) {
            return MessageResult(Duration::ZERO);
        }
        let default_delay = if is_blocked {
            self.backoff.next(fastrand::f64())
        } else {
            // The jitter of 5% keeps the clusters' probes from falling into step.
            self.services.probe_interval.mul_f64(0.95 + fastrand::f64() / 10.0)
        };
        // A sleeping machine makes the timer late, never early.
        let delay = within.map_or(default_delay, |within| within.min(default_delay));
        self.cancel(ctx);
        let generation = self.generation;
        self.next_probe = NextProbe::Timer(ctx.run_later(delay, move |this, ctx| {
            if this.generation == generation {
                this.enqueue(priority, ctx);
            }
        }));
        MessageResult(delay)
    }
}

impl Handler<ResetBackoff> for Scheduler {
    type Result = ();

    fn handle(&mut self, _: ResetBackoff, _: &mut Context<Self>) {
        self.backoff.reset();
    }
}

impl Handler<DecideStarts> for Scheduler {
    type Result = ResponseActFuture<Self, <DecideStarts as Message>::Result>;

    fn handle(&mut self, DecideStarts(requests): DecideStarts, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("scheduler");
        Box::pin(self.decide_starts(requests).into_actor(self))
    }
}

impl Handler<RequestStart> for Scheduler {
    type Result = ResponseActFuture<Self, <RequestStart as Message>::Result>;

    fn handle(&mut self, RequestStart(spec, admit): RequestStart, _: &mut Context<Self>) -> Self::Result {
        match spec.timing(admit.upgrade.operation(), admit.upgrade.stream(), None, Timestamp::now()).blocker() {
            Some(wait) => Box::pin(fut::ready(Ok(AdmitResult::Refused(vec![wait.clone()])))),
            None => Box::pin(self.admission.ask(admit).into_actor(self)),
        }
    }
}

impl Handler<DecideFirstWrite> for Scheduler {
    type Result = ResponseActFuture<Self, <DecideFirstWrite as Message>::Result>;

    fn handle(&mut self, DecideFirstWrite(request): DecideFirstWrite, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.decide_starts(vec![request]).into_actor(self).map(|decisions, _, _| {
            let StartDecision { timing, admission, .. } = decisions?.pop().ok_or(MailboxError::Closed)?;
            Ok(match admission.gates.first().or(timing.blocker()) {
                Some(wait) => Decision::Hold(wait.clone()),
                None => Decision::Proceed,
            })
        }))
    }
}
