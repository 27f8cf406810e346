//! Admission: the one place where a start is allowed, across all clusters and rollouts.

use std::{
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{
    Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, MessageResult, ResponseActFuture, fut,
};
use jiff::Timestamp;

use super::{
    Services,
    supervisor::{AdmissionReady, Loaded, Supervisor, Wake},
};
use crate::{
    config::{fleet::Fleet, stamp::FleetStamp},
    domain::{
        change::Change,
        ledger::Ledger,
        names::{RolloutName, RunNumber, UpgradeId},
        outlook::{Ending, Outlook},
        upgrade::Upgrade,
        wait::{Reason, Wait},
    },
    store::{StoreError, journal::Committed},
};

/// How often turns that were not taken are passed on.
const REVIEW_EVERY: Duration = Duration::from_millis(500);

pub struct Admission {
    services: Rc<Services>,
    supervisor: Addr<Supervisor>,
    ledger: Ledger,
    mandate: Option<Mandate>,
    outlook: Outlook,
    born: Instant,
}

/// What the daemon has been told to do.
#[derive(Clone, Message)]
#[rtype("()")]
pub struct Mandate {
    pub fleet: Arc<Fleet>,
    /// Nothing more may start.
    pub stopping: bool,
}

/// What holds an upgrade's start back.
#[derive(Message)]
#[rtype("Vec<Wait>")]
pub struct Gates(pub UpgradeId, pub RunNumber);

/// What holds back the next step of an upgrade that has begun.
#[derive(Message)]
#[rtype("Option<Wait>")]
pub struct Holds(pub RolloutName);

/// Stores a new attempt if its gates are open. The slot is that stored attempt.
#[derive(Message)]
#[rtype("Verdict")]
pub struct Admit {
    pub upgrade: Arc<Upgrade>,
    pub changes: Vec<Change>,
}

pub enum Verdict {
    Admitted,
    Refused,
    /// Only the store can tell whether the attempt is there.
    Unknown,
}

/// `None` while something can still happen without a person.
#[derive(Message)]
#[rtype("Option<Ending>")]
pub struct Conclude;

fn starting_up() -> Wait {
    Wait::new(Reason::FleetFileStale, "the fleet file is being loaded")
}

impl Admission {
    pub async fn restore(
        services: Rc<Services>,
        supervisor: Addr<Supervisor>,
        address: Addr<Self>,
    ) -> Result<Self, StoreError> {
        let ledger = Ledger::new(services.journal.follow(address.recipient()).await?.0);
        Ok(Self { services, supervisor, ledger, mandate: None, outlook: Outlook::default(), born: Instant::now() })
    }

    fn gates(&self, id: &UpgradeId, run: RunNumber) -> Vec<Wait> {
        let Some(Mandate { fleet, stopping }) = &self.mandate else { return vec![starting_up()] };
        let stopping = stopping.then(|| Wait::new(Reason::Stopping, "--timeout has passed, so nothing more starts"));
        // The edit that has not been read yet may be the one that pauses this rollout.
        let stale = (FleetStamp::of(&self.services.fleet_path) != fleet.stamp).then(|| {
            Wait::new(Reason::FleetFileStale, "the fleet file has changed and is not in force yet; try `fleetup check`")
        });
        stopping.into_iter().chain(stale).chain(self.ledger.gates(id, run)).collect()
    }

    fn review(&mut self, ctx: &mut Context<Self>) {
        let review = self.ledger.review(Timestamp::now());
        self.services.save_later(review.changes, ctx);
        if !review.wake.is_empty() {
            self.supervisor.do_send(Wake(review.wake));
        }
    }
}

impl Actor for Admission {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.supervisor.do_send(AdmissionReady);
        ctx.run_interval(REVIEW_EVERY, Self::review);
    }
}

impl Handler<Mandate> for Admission {
    type Result = ();

    fn handle(&mut self, mandate: Mandate, ctx: &mut Context<Self>) {
        let fleet = mandate.fleet.clone();
        let rollouts = fleet.rollouts.iter().map(|rollout| (rollout.rules.clone(), rollout.members.clone()));
        let changes = self.ledger.load(rollouts.collect(), Timestamp::now());
        self.mandate = Some(mandate);
        // A run is stored before any cluster hears of it.
        ctx.wait(self.services.save(changes).map(move |saved, this: &mut Self, _| {
            if saved.is_ok() {
                this.supervisor.do_send(Loaded { fleet, runs: this.ledger.state().runs.clone() });
            }
        }));
    }
}

impl Handler<Committed> for Admission {
    type Result = ();

    fn handle(&mut self, Committed(changes): Committed, ctx: &mut Context<Self>) {
        for change in changes.iter() {
            if let Change::Upgrade(upgrade) = change {
                self.ledger.record(upgrade.clone());
            }
        }
        self.review(ctx);
    }
}

impl Handler<Gates> for Admission {
    type Result = MessageResult<Gates>;

    fn handle(&mut self, Gates(id, run): Gates, _: &mut Context<Self>) -> Self::Result {
        self.ledger.heard_from(&id);
        MessageResult(self.gates(&id, run))
    }
}

impl Handler<Holds> for Admission {
    type Result = Option<Wait>;

    fn handle(&mut self, Holds(rollout): Holds, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("admission");
        if self.mandate.is_some() { self.ledger.pause(&rollout) } else { Some(starting_up()) }
    }
}

impl Handler<Admit> for Admission {
    type Result = ResponseActFuture<Self, Verdict>;

    fn handle(&mut self, Admit { upgrade, changes }: Admit, _: &mut Context<Self>) -> Self::Result {
        if !self.gates(&upgrade.id, upgrade.run).is_empty() {
            return Box::pin(fut::ready(Verdict::Refused));
        }
        self.ledger.record(upgrade);
        Box::pin(self.services.save(changes).map(|saved, _, _| saved.map_or(Verdict::Unknown, |()| Verdict::Admitted)))
    }
}

impl Handler<Conclude> for Admission {
    type Result = Option<Ending>;

    fn handle(&mut self, _: Conclude, _: &mut Context<Self>) -> Self::Result {
        let rollouts = &self.mandate.as_ref()?.fleet.rollouts;
        let patience = |name: &RolloutName| {
            let rollout = rollouts.iter().find(|rollout| rollout.rules.name == *name);
            rollout.map_or(crate::config::DEFER_AFTER, |rollout| rollout.rules.defer_after)
        };
        self.outlook.ending(self.ledger.state(), patience, self.born.elapsed())
    }
}
