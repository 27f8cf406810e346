//! Admission: the one place where a start is allowed, across all clusters and rollouts.

mod subscriptions;

use std::{
    collections::HashMap,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{
    Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, MessageResult, ResponseActFuture, fut,
};
use jiff::Timestamp;

pub use self::subscriptions::Subscribe;
use super::{
    Services,
    supervisor::{AdmissionReady, FleetFileBehind, FleetLoaded, Supervisor, WakeClusters},
};
use crate::{
    config::fleet::Fleet,
    domain::{
        admission::{Activity, AdmissionState, Decision, GateQuery, GateStatus, Review, SoakSample},
        events::change::Change,
        forecast::completion::{Completion, CompletionTracker},
        schedule::time_after,
        spec::{config_revision, rollout::DEFAULT_DEFER_AFTER},
        steering::{Command, CommandPlan, Refusal},
        types::{
            names::{AttemptId, RolloutName, UpgradeId},
            wait::{Reason, Wait},
        },
        upgrade::Upgrade,
    },
    store::{StoreError, writer::Committed},
};

/// Time alone opens windows, ends soaks and passes turns on.
const REVIEW_EVERY: Duration = Duration::from_millis(200);

/// More than a busy thread or a slewing clock explains.
const JUMP: Duration = Duration::from_secs(2);

pub struct Admission {
    services: Rc<Services>,
    supervisor: Addr<Supervisor>,
    ledger: AdmissionState,
    mandate: Option<DesiredState>,
    outlook: CompletionTracker,
    born: Instant,
    /// The last reading of both clocks.
    clocks: (Timestamp, Instant),
    behind: Option<config_revision::StaleRevision>,
    is_file_refused: bool,
    subscriptions: HashMap<AttemptId, Subscribe>,
}

/// What the daemon has been told to do.
#[derive(Clone, Message)]
#[rtype("()")]
pub struct DesiredState {
    pub fleet: Arc<Fleet>,
    /// Nothing more may start.
    pub stopping: bool,
}

/// Whether the files on disk could not be loaded when they were last read.
#[derive(Message)]
#[rtype("()")]
pub struct SetFleetFileInvalid(pub bool);

#[derive(Message)]
#[rtype("GateStatus")]
pub struct QueryGates(pub GateQuery);

/// What a probe has found of upgraded targets whose waves soak.
#[derive(Message)]
#[rtype("()")]
pub struct AddSamples(pub Vec<(UpgradeId, SoakSample)>);

/// Whether an attempt that has begun may go on.
#[derive(Message)]
#[rtype("Decision")]
pub struct DecideActivity(pub Arc<Upgrade>, pub Activity);

/// Stores a new attempt if its gates are open. The slot is that stored attempt.
#[derive(Message)]
#[rtype("AdmitResult")]
pub struct Admit {
    pub upgrade: Arc<Upgrade>,
    pub changes: Vec<Change>,
}

pub enum AdmitResult {
    Admitted,
    /// With the gates that are closed.
    Refused(Vec<Wait>),
    /// Only the store can tell whether the attempt is there.
    Unknown,
}

/// Checks a command, and stores what it changes in its run. `None` if that could not be stored.
#[derive(Message)]
#[rtype("Option<Result<CommandPlan, Refusal>>")]
pub struct ApplyCommand(pub Command);

/// `None` while something can still happen without a person.
#[derive(Message)]
#[rtype("Option<Completion>")]
pub struct CheckCompletion;

/// Whether this counts as a start, and so needs the fleet file to be in force.
fn sets_moving(upgrade: &Upgrade, activity: Activity) -> bool {
    activity == Activity::Advance || (activity != Activity::Watch && upgrade.is_parked())
}

impl Admission {
    pub async fn restore(
        services: Rc<Services>,
        supervisor: Addr<Supervisor>,
        address: Addr<Self>,
    ) -> Result<Self, StoreError> {
        let ledger = AdmissionState::new(services.writer.subscribe(address.recipient()).await?);
        Ok(Self {
            services,
            supervisor,
            ledger,
            mandate: None,
            outlook: CompletionTracker::default(),
            born: Instant::now(),
            clocks: (Timestamp::now(), Instant::now()),
            behind: None,
            is_file_refused: false,
            subscriptions: HashMap::new(),
        })
    }

    fn now(&mut self) -> Timestamp {
        let (now, steady) = (Timestamp::now(), Instant::now());
        let (then, earlier) = std::mem::replace(&mut self.clocks, (now, steady));
        let jump = now.duration_since(time_after(then, steady - earlier));
        if jump.unsigned_abs() > JUMP {
            tracing::warn!(seconds = jump.as_secs(), "the clock has jumped");
            self.ledger.handle_clock_jump(now);
        }
        now
    }

    /// What keeps anything at all from starting.
    fn closure(&mut self) -> Option<Wait> {
        let closure = match &self.mandate {
            None => Some(match self.behind {
                Some(behind) => Wait::new(Reason::FleetFileBehind, behind.message()),
                None => Wait::new(Reason::FleetFileStale, "the fleet file is being loaded"),
            }),
            Some(mandate) if mandate.stopping => {
                Some(Wait::new(Reason::Stopping, "--timeout has passed, so nothing more starts"))
            }
            // The edit that has not been read yet may be the one that pauses this rollout.
            Some(mandate) => {
                (self.is_file_refused || self.services.loader.path.stamp() != mandate.fleet.stamp).then(|| {
                    Wait::new(
                        Reason::FleetFileStale,
                        "the fleet file has changed and is not in force yet; try `fleetup check`",
                    )
                })
            }
        };
        self.ledger.starts_blocked = closure.is_some();
        closure
    }

    /// The answer to an attempt in flight, where the fleet file's freshness decides it and not the ledger.
    fn without_ledger(&self, upgrade: &Upgrade, activity: Activity, closure: Option<&Wait>) -> Option<Decision> {
        let (pause, sets_moving) = (self.ledger.pause_for(upgrade), sets_moving(upgrade, activity));
        if self.behind.is_some() {
            // With no file there are no windows to go by, so nothing more is set moving.
            let run = self.ledger.state().runs.get(&upgrade.id.rollout);
            let stop = run.and_then(|run| run.direction().stop_reason_for(upgrade));
            let closed = if sets_moving { stop.or(closure.cloned()) } else { None };
            return Some(pause.or(closed).map_or(Decision::Proceed, Decision::Hold));
        }
        let is_held = self.mandate.is_none() || (sets_moving && pause.is_none());
        closure.filter(|_| is_held).cloned().map(Decision::Hold)
    }

    fn regroup(&mut self, ctx: &mut Context<Self>) {
        let now = self.now();
        let changes = self.ledger.apply_selector_matches(now);
        self.services.save_later(changes, ctx);
        self.review(ctx);
    }

    fn review(&mut self, ctx: &mut Context<Self>) {
        let now = self.now();
        let Review { changes, wake } = self.ledger.review(now);
        self.services.save_later(changes, ctx);
        if !wake.to_reconcile.is_empty() || !wake.to_refresh.is_empty() {
            self.supervisor.do_send(WakeClusters(wake));
        }
    }
}

impl Actor for Admission {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.supervisor.do_send(AdmissionReady);
        ctx.run_interval(REVIEW_EVERY, |this, ctx| {
            this.closure();
            this.regroup(ctx);
            this.push_decisions();
        });
    }
}

impl Handler<DesiredState> for Admission {
    type Result = ();

    fn handle(&mut self, mandate: DesiredState, ctx: &mut Context<Self>) {
        let (fleet, now, state) = (mandate.fleet.clone(), self.now(), self.ledger.state());
        // To load an older file would be to roll the fleet back. A change that this leader sees happen is meant, though.
        let is_new_leader = self.services.writer.is_shared() && self.mandate.is_none();
        self.behind = if is_new_leader { state.config_revisions.staleness(&fleet.revision, now) } else { None };
        if let Some(behind) = self.behind {
            tracing::error!("{}", behind.message());
            let busy = state.upgrades.values().filter(|upgrade| upgrade.in_flight().is_some());
            return self
                .supervisor
                .do_send(FleetFileBehind(behind, busy.map(|upgrade| upgrade.id.cluster.clone()).collect()));
        }
        if is_new_leader {
            let journal = self.services.writer.clone();
            // If it fails, so does the journal, and with that the term.
            ctx.spawn(fut::wrap_future(async move {
                drop(journal.with_store(|store| Box::pin(store.mark_leader_current())).await)
            }));
        }
        let mut changes: Vec<_> = state
            .config_revisions
            .with_revision(&fleet.revision, now)
            .map(Change::ConfigRevisions)
            .into_iter()
            .collect();
        self.ledger.apply_steering(&changes, now);
        changes.extend(self.ledger.load_spec(fleet.spec.clone(), now));
        self.mandate = Some(mandate);
        self.closure();
        // A run is stored before any cluster hears of it.
        ctx.wait(self.services.save(changes).map(move |saved, this: &mut Self, _| {
            if saved.is_ok() {
                this.supervisor.do_send(FleetLoaded { fleet, runs: this.ledger.state().runs.clone() });
            }
        }));
    }
}

impl Handler<SetFleetFileInvalid> for Admission {
    type Result = ();

    fn handle(&mut self, SetFleetFileInvalid(is_refused): SetFleetFileInvalid, _: &mut Context<Self>) {
        self.is_file_refused = is_refused;
    }
}

impl Handler<Committed> for Admission {
    type Result = ();

    fn handle(&mut self, Committed(changes): Committed, ctx: &mut Context<Self>) {
        let now = self.now();
        changes.iter().for_each(|change| self.ledger.apply_committed(change, now));
        self.review(ctx);
    }
}

impl Handler<QueryGates> for Admission {
    type Result = MessageResult<QueryGates>;

    fn handle(&mut self, QueryGates(question): QueryGates, _: &mut Context<Self>) -> Self::Result {
        let closure = self.closure();
        let mut answer = self.ledger.query_gates(question);
        answer.gates.splice(..0, closure);
        MessageResult(answer)
    }
}

impl Handler<AddSamples> for Admission {
    type Result = ();

    fn handle(&mut self, AddSamples(samples): AddSamples, _: &mut Context<Self>) {
        for (id, sample) in samples {
            self.ledger.add_soak_sample(&id, sample);
        }
    }
}

impl Handler<DecideActivity> for Admission {
    type Result = MessageResult<DecideActivity>;

    fn handle(&mut self, DecideActivity(upgrade, activity): DecideActivity, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("admission");
        let now = self.now();
        let needs_file = sets_moving(&upgrade, activity) || self.mandate.is_none();
        let closure = if needs_file { self.closure() } else { None };
        let outside = self.without_ledger(&upgrade, activity, closure.as_ref());
        MessageResult(outside.unwrap_or_else(|| self.ledger.decide_activity(&upgrade, activity, now)))
    }
}

impl Handler<Admit> for Admission {
    type Result = ResponseActFuture<Self, AdmitResult>;

    fn handle(&mut self, Admit { upgrade, changes }: Admit, _: &mut Context<Self>) -> Self::Result {
        let gates: Vec<_> = self.closure().into_iter().chain(self.ledger.start_gates(&upgrade)).collect();
        if !gates.is_empty() {
            return Box::pin(fut::ready(AdmitResult::Refused(gates)));
        }
        let now = self.now();
        self.ledger.record_upgrade(upgrade, now);
        Box::pin(
            self.services
                .save(changes)
                .map(|saved, _, _| saved.map_or(AdmitResult::Unknown, |()| AdmitResult::Admitted)),
        )
    }
}

impl Handler<ApplyCommand> for Admission {
    type Result = ResponseActFuture<Self, <ApplyCommand as Message>::Result>;

    fn handle(&mut self, ApplyCommand(command): ApplyCommand, ctx: &mut Context<Self>) -> Self::Result {
        let mut steered = match command.plan(self.ledger.state()) {
            Ok(steered) => steered,
            Err(refusal) => return Box::pin(fut::ready(Some(Err(refusal)))),
        };
        let now = self.now();
        self.ledger.apply_steering(&steered.changes, now);
        let stored = self.services.save(std::mem::take(&mut steered.changes));
        // The gates close now, not at the next tick, and the answer waits until the status shows it.
        self.review(ctx);
        self.push_decisions();
        let shown = self.services.save(Vec::new());
        Box::pin(stored.then(|stored, _, _| shown.map(move |shown, _, _| stored.and(shown).ok().map(|()| Ok(steered)))))
    }
}

impl Handler<CheckCompletion> for Admission {
    type Result = Option<Completion>;

    fn handle(&mut self, _: CheckCompletion, ctx: &mut Context<Self>) -> Self::Result {
        self.regroup(ctx);
        if self.behind.is_some() {
            let moves = |it: &Arc<Upgrade>| {
                it.in_flight().is_some() && it.current_waits().iter().all(|wait| !wait.reason.is_gate())
            };
            return (!self.ledger.state().upgrades.values().any(moves)).then_some(Completion::Waiting);
        }
        let DesiredState { fleet, stopping } = self.mandate.as_ref()?;
        let patience =
            |name: &RolloutName| fleet.rollout(name).map_or(DEFAULT_DEFER_AFTER, |rollout| rollout.spec.defer_after);
        self.outlook.check(&self.ledger, *stopping, patience, self.born.elapsed())
    }
}
