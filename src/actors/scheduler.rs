//! The Scheduler: when. It reads the clock, asks Admission, and wakes its Cluster when a time comes.

use std::collections::HashMap;

use actix::{
    Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, MailboxError, Message, ResponseActFuture, SpawnHandle,
    WrapFuture, fut,
};
use jiff::Timestamp;

use super::{
    Link,
    admission::{Admission, Admit, Gates, Holds, Verdict},
    cluster::{Cluster, Look},
    orders::Task,
};
use crate::domain::{
    names::{RolloutName, UpgradeId},
    schedule::Timing,
    wait::Wait,
};

pub struct Scheduler {
    cluster: Addr<Cluster>,
    admission: Link<Admission>,
    alarm: Option<SpawnHandle>,
}

/// What the clock and Admission say about one start.
#[derive(Debug, Default)]
pub struct Clearance {
    pub timing: Timing,
    pub gates: Vec<Wait>,
}

/// Answers for each task, and sets the alarm for the first answer that will change.
#[derive(Message)]
#[rtype("Result<HashMap<UpgradeId, Clearance>, MailboxError>")]
pub struct Consider(pub Vec<Task>);

#[derive(Message)]
#[rtype("Result<Verdict, MailboxError>")]
pub struct Start(pub Task, pub Admit);

/// The last question before a write. The answer is what forbids it.
#[derive(Message)]
#[rtype("Result<Option<Wait>, MailboxError>")]
pub enum Permit {
    /// The write sets a target moving.
    Open(Task),
    Continue(RolloutName),
}

impl Scheduler {
    pub fn new(cluster: Addr<Cluster>, admission: Link<Admission>) -> Self {
        Self { cluster, admission, alarm: None }
    }

    /// A sleeping machine makes it late, never early; the next probe sets it again.
    fn set_alarm(&mut self, at: Option<Timestamp>, ctx: &mut Context<Self>) {
        if let Some(alarm) = self.alarm.take() {
            ctx.cancel_future(alarm);
        }
        self.alarm = at.map(|at| {
            let delay = at.duration_since(Timestamp::now()).try_into().unwrap_or_default();
            ctx.run_later(delay, |this, _| this.cluster.do_send(Look))
        });
    }

    fn clearance(&self, task: Task) -> impl Future<Output = Result<Clearance, MailboxError>> + use<> {
        let gates = self.admission.ask(Gates(task.entry.id.clone(), task.entry.run));
        // The clock is read last, so that the answer is no older than it has to be.
        async move { Ok(Clearance { gates: gates.await?, timing: task.timing(Timestamp::now()) }) }
    }
}

impl Clearance {
    fn obstacle(self) -> Option<Wait> {
        self.gates.into_iter().chain(self.timing.waits).chain(self.timing.breach).next()
    }
}

impl Actor for Scheduler {
    type Context = Context<Self>;
}

impl Handler<Consider> for Scheduler {
    type Result = ResponseActFuture<Self, <Consider as Message>::Result>;

    fn handle(&mut self, Consider(tasks): Consider, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("scheduler");
        let ids: Vec<_> = tasks.iter().map(|task| task.entry.id.clone()).collect();
        let answers = futures::future::try_join_all(tasks.into_iter().map(|task| self.clearance(task)));
        Box::pin(answers.into_actor(self).map(|answers, this, ctx| {
            let answers = answers?;
            this.set_alarm(answers.iter().filter_map(|answer| answer.timing.changes_at).min(), ctx);
            Ok(ids.into_iter().zip(answers).collect())
        }))
    }
}

impl Handler<Start> for Scheduler {
    type Result = ResponseActFuture<Self, <Start as Message>::Result>;

    fn handle(&mut self, Start(task, admit): Start, _: &mut Context<Self>) -> Self::Result {
        match (Clearance { timing: task.timing(Timestamp::now()), gates: Vec::new() }).obstacle() {
            Some(_) => Box::pin(fut::ready(Ok(Verdict::Refused))),
            None => Box::pin(self.admission.ask(admit).into_actor(self)),
        }
    }
}

impl Handler<Permit> for Scheduler {
    type Result = ResponseActFuture<Self, <Permit as Message>::Result>;

    fn handle(&mut self, permit: Permit, _: &mut Context<Self>) -> Self::Result {
        match permit {
            Permit::Open(task) => {
                Box::pin(self.clearance(task).into_actor(self).map(|clearance, _, _| Ok(clearance?.obstacle())))
            }
            Permit::Continue(rollout) => Box::pin(self.admission.ask(Holds(rollout)).into_actor(self)),
        }
    }
}
