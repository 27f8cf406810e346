//! Admission is the only actor that allows an upgrade to start, across all clusters and rollouts.
//!
//! The rules are in `domain/admission`. This actor feeds them the clock and the commits, and stores their decisions.

mod digests;
mod sources;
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
use self::{digests::DigestLookups, sources::SourcePolling};
use super::{
    SaveFailed, Services,
    supervisor::{AdmissionReady, FleetFileBehind, FleetLoaded, Supervisor, VersionsChosen, WakeClusters},
};
use crate::{
    config::fleet::Fleet,
    domain::{
        admission::{
            Activity, AdmissionState, Decision, GateQuery, GateStatus, Review, ReviewMember, ReviewStatus, SoakSample,
        },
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
    sources::FollowedSource,
    store::{StoreError, writer::Committed},
};

/// How often the gates are evaluated without a commit: time alone opens windows, ends soaks and expires reservations.
const REVIEW_INTERVAL: Duration = Duration::from_millis(200);

/// A larger gap between wall clock and monotonic clock is a jump: no busy thread or slewing clock explains it.
const MAX_CLOCK_DRIFT: Duration = Duration::from_secs(2);

/// The actor that owns the runs, and admits attempts.
pub struct Admission {
    services: Rc<Services>,
    supervisor: Addr<Supervisor>,
    admission_state: AdmissionState,
    /// `None` until a fleet file has been accepted.
    desired_state: Option<DesiredState>,
    completion: CompletionTracker,
    started_at: Instant,
    /// The last reading of the wall clock and the monotonic clock.
    clocks: (Timestamp, Instant),
    /// Set while the fleet file is older than the one that was last in force.
    stale_revision: Option<config_revision::StaleRevision>,
    is_fleet_file_invalid: bool,
    subscriptions: HashMap<AttemptId, Subscribe>,
    digest_lookups: DigestLookups,
    sources: SourcePolling,
}

/// The fleet that the daemon should work towards.
#[derive(Clone, Message)]
#[rtype("()")]
pub struct DesiredState {
    pub fleet: Arc<Fleet>,
    /// `--timeout` has passed, so no new attempt may start.
    pub stopping: bool,
}

/// Tells Admission whether the last load of the fleet file failed.
#[derive(Message)]
#[rtype("()")]
pub struct SetFleetFileInvalid(pub bool);

/// Asks which gates keep each of these upgrades from starting.
#[derive(Message)]
#[rtype("Vec<GateStatus>")]
pub struct QueryGates(pub Vec<GateQuery>);

/// Reports the health that a probe has observed on upgraded targets whose waves are soaking.
#[derive(Message)]
#[rtype("()")]
pub struct AddSamples(pub Vec<(UpgradeId, SoakSample)>);

/// Asks whether an attempt in flight may perform an activity.
#[derive(Message)]
#[rtype("Decision")]
pub struct DecideActivity(pub Arc<Upgrade>, pub Activity);

/// Asks about the pull request that an attempt shares with these members.
#[derive(Message)]
#[rtype("ReviewStatus")]
pub struct QueryReview(pub Box<Upgrade>, pub Vec<ReviewMember>);

/// Stores a new attempt if its gates are open. The stored attempt is what occupies the concurrency slot.
#[derive(Message)]
#[rtype("AdmitResult")]
pub struct Admit {
    pub upgrade: Arc<Upgrade>,
    pub changes: Vec<Change>,
}

/// The reply to [`Admit`].
pub enum AdmitResult {
    Admitted,
    /// These gates are closed.
    Refused(Vec<Wait>),
    /// The commit failed, so only the store can tell whether the attempt exists.
    Unknown,
}

/// Validates a steering command, and stores its changes to the run. The reply is `None` if the commit failed.
#[derive(Message)]
#[rtype("Option<Result<CommandPlan, Refusal>>")]
pub struct ApplyCommand(pub Command);

/// Asks for the overall result. The reply is `None` while progress is still possible without a person.
#[derive(Message)]
#[rtype("Option<Completion>")]
pub struct CheckCompletion;

/// Whether the activity counts as a start, and so needs the fleet file to be in force.
fn counts_as_start(upgrade: &Upgrade, activity: Activity) -> bool {
    activity == Activity::Advance || (activity != Activity::Watch && upgrade.has_released_slots())
}

impl Admission {
    pub async fn restore(
        services: Rc<Services>,
        supervisor: Addr<Supervisor>,
        address: Addr<Self>,
    ) -> Result<Self, StoreError> {
        let admission_state = AdmissionState::new(services.writer.subscribe(address.recipient()).await?);
        Ok(Self {
            services,
            supervisor,
            admission_state,
            desired_state: None,
            completion: CompletionTracker::default(),
            started_at: Instant::now(),
            clocks: (Timestamp::now(), Instant::now()),
            stale_revision: None,
            is_fleet_file_invalid: false,
            subscriptions: HashMap::new(),
            digest_lookups: DigestLookups::default(),
            sources: SourcePolling::default(),
        })
    }

    /// Reads the wall clock, and handles a jump since the last reading.
    fn now(&mut self) -> Timestamp {
        let now = Timestamp::now();
        let monotonic = Instant::now();
        let (last_wall, last_monotonic) = std::mem::replace(&mut self.clocks, (now, monotonic));
        let jump = now.duration_since(time_after(last_wall, monotonic - last_monotonic));
        if jump.unsigned_abs() > MAX_CLOCK_DRIFT {
            tracing::warn!(seconds = jump.as_secs(), "the clock has jumped");
            self.admission_state.handle_clock_jump(now);
        }
        now
    }

    /// Returns the reason why no upgrade at all may start, and records in the admission state whether there is one.
    fn update_global_blocker(&mut self) -> Option<Wait> {
        let blocker = self.global_blocker();
        self.admission_state.starts_blocked = blocker.is_some();
        blocker
    }

    fn global_blocker(&self) -> Option<Wait> {
        let Some(desired_state) = &self.desired_state else {
            return Some(match self.stale_revision {
                Some(stale_revision) => Wait::new(Reason::FleetFileBehind, stale_revision.message()),
                None => Wait::new(Reason::FleetFileStale, "the fleet file is being loaded"),
            });
        };
        if desired_state.stopping {
            return Some(Wait::new(Reason::Stopping, "--timeout has passed, so nothing more starts"));
        }
        // An edit that has not been loaded yet may pause a rollout, so nothing starts until the edit is in force.
        if self.is_fleet_file_invalid || self.services.loader.path.stamp() != desired_state.fleet.stamp {
            let message = "the fleet file has changed and is not in force yet; try `fleetup check`";
            return Some(Wait::new(Reason::FleetFileStale, message));
        }
        None
    }

    /// Decides for an attempt in flight when the fleet file is missing or stale. `None` leaves it to the usual rules.
    fn decide_from_fleet_file(
        &self,
        upgrade: &Upgrade,
        activity: Activity,
        global_blocker: Option<&Wait>,
    ) -> Option<Decision> {
        let pause = self.admission_state.pause_for(upgrade);
        let is_start = counts_as_start(upgrade, activity);
        if self.stale_revision.is_some() {
            // Without a fleet file the windows are unknown, so nothing that counts as a start may proceed.
            let run = self.admission_state.state().runs.get(&upgrade.id.rollout);
            let stop = run.and_then(|run| run.direction().stop_reason_for(upgrade));
            let blocker = if is_start { stop.or(global_blocker.cloned()) } else { None };
            return Some(pause.or(blocker).map_or(Decision::Proceed, Decision::Hold));
        }
        let is_held = self.desired_state.is_none() || (is_start && pause.is_none());
        if is_held { global_blocker.cloned().map(Decision::Hold) } else { None }
    }

    fn apply_matches_and_review(&mut self, ctx: &mut Context<Self>) {
        let now = self.now();
        let changes = self.admission_state.apply_selector_matches(now);
        self.services.save_later(changes, ctx);
        self.review(ctx);
    }

    /// Evaluates the gates, stores the resulting changes, and wakes the clusters that they affect.
    fn review(&mut self, ctx: &mut Context<Self>) {
        let now = self.now();
        let Review { changes, wake } = self.admission_state.review(now);
        self.services.save_later(changes, ctx);
        if !wake.is_empty() {
            self.supervisor.do_send(WakeClusters(wake));
        }
        self.announce_choices();
    }
}

impl Actor for Admission {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.supervisor.do_send(AdmissionReady);
        ctx.run_interval(REVIEW_INTERVAL, |this, ctx| {
            this.update_global_blocker();
            this.apply_matches_and_review(ctx);
            this.push_decisions();
        });
    }
}

impl Handler<DesiredState> for Admission {
    type Result = ();

    fn handle(&mut self, desired_state: DesiredState, ctx: &mut Context<Self>) {
        let fleet = desired_state.fleet.clone();
        let now = self.now();
        let state = self.admission_state.state();
        // A new leader refuses an older fleet file, which would roll the fleet back. A revert that a running leader
        // sees happen is deliberate, and is accepted.
        let is_new_leader = self.services.writer.is_shared() && self.desired_state.is_none();
        self.stale_revision = if is_new_leader { state.config_revisions.staleness(&fleet.revision, now) } else { None };
        if let Some(stale_revision) = self.stale_revision {
            tracing::error!("{}", stale_revision.message());
            let in_flight = state.upgrades.values().filter(|upgrade| upgrade.in_flight().is_some());
            let busy_clusters = in_flight.map(|upgrade| upgrade.id.cluster.clone()).collect();
            self.supervisor.do_send(FleetFileBehind { stale_revision, busy_clusters });
            return;
        }
        // The choices may have changed while the fleet was being built, or this replica may never have known them.
        let choices = state.choices_for(&fleet.spec);
        if choices != fleet.spec.choices() {
            self.supervisor.do_send(VersionsChosen(choices));
            return;
        }
        if is_new_leader {
            let writer = self.services.writer.clone();
            // The error needs no handling here: a failed write ends the store writer, and with it the leader term.
            ctx.spawn(fut::wrap_future(async move {
                writer.with_store(|store| Box::pin(store.mark_leader_current())).await.ok();
            }));
        }
        let mut changes = Vec::new();
        if let Some(revisions) = state.config_revisions.with_revision(&fleet.revision, now) {
            changes.push(Change::ConfigRevisions(revisions));
        }
        self.admission_state.apply_steering(&changes, now);
        changes.extend(self.admission_state.load_spec(fleet.spec.clone(), now));
        self.desired_state = Some(desired_state);
        self.poll_sources(&fleet.sources, ctx);
        self.update_global_blocker();
        // The runs must be stored before any cluster receives its assignment.
        ctx.wait(self.services.save(changes).map(move |saved, this: &mut Self, _| {
            if saved.is_ok() {
                this.supervisor.do_send(FleetLoaded { fleet, runs: this.admission_state.state().runs.clone() });
            }
        }));
    }
}

impl Handler<SetFleetFileInvalid> for Admission {
    type Result = ();

    fn handle(&mut self, SetFleetFileInvalid(is_invalid): SetFleetFileInvalid, _: &mut Context<Self>) {
        self.is_fleet_file_invalid = is_invalid;
    }
}

impl Handler<Committed> for Admission {
    type Result = ();

    fn handle(&mut self, Committed(changes): Committed, ctx: &mut Context<Self>) {
        let now = self.now();
        for change in changes.iter() {
            self.admission_state.apply_committed(change, now);
        }
        self.review(ctx);
    }
}

impl Handler<QueryGates> for Admission {
    type Result = MessageResult<QueryGates>;

    fn handle(&mut self, QueryGates(queries): QueryGates, _: &mut Context<Self>) -> Self::Result {
        let global_blocker = self.update_global_blocker();
        let answer = |query| {
            let mut status = self.admission_state.query_gates(query);
            status.gates.splice(..0, global_blocker.clone());
            status
        };
        MessageResult(queries.into_iter().map(answer).collect())
    }
}

impl Handler<QueryReview> for Admission {
    type Result = MessageResult<QueryReview>;

    fn handle(&mut self, QueryReview(upgrade, members): QueryReview, _: &mut Context<Self>) -> Self::Result {
        let now = self.now();
        MessageResult(self.admission_state.review_status(&upgrade, &members, now))
    }
}

impl Handler<AddSamples> for Admission {
    type Result = ();

    fn handle(&mut self, AddSamples(samples): AddSamples, _: &mut Context<Self>) {
        for (id, sample) in samples {
            self.admission_state.add_soak_sample(&id, sample);
        }
    }
}

impl Handler<DecideActivity> for Admission {
    type Result = MessageResult<DecideActivity>;

    fn handle(&mut self, DecideActivity(upgrade, activity): DecideActivity, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("admission");
        let now = self.now();
        let needs_fleet_file = counts_as_start(&upgrade, activity) || self.desired_state.is_none();
        let global_blocker = if needs_fleet_file { self.update_global_blocker() } else { None };
        let decision = self.decide_from_fleet_file(&upgrade, activity, global_blocker.as_ref());
        MessageResult(decision.unwrap_or_else(|| self.admission_state.decide_activity(&upgrade, activity, now)))
    }
}

impl Handler<Admit> for Admission {
    type Result = ResponseActFuture<Self, AdmitResult>;

    fn handle(&mut self, Admit { upgrade, changes }: Admit, _: &mut Context<Self>) -> Self::Result {
        let gates: Vec<_> =
            self.update_global_blocker().into_iter().chain(self.admission_state.start_gates(&upgrade)).collect();
        if !gates.is_empty() {
            return Box::pin(fut::ready(AdmitResult::Refused(gates)));
        }
        let now = self.now();
        self.admission_state.record_upgrade(upgrade, now);
        Box::pin(self.services.save(changes).map(|saved, _, _| match saved {
            Ok(()) => AdmitResult::Admitted,
            Err(SaveFailed) => AdmitResult::Unknown,
        }))
    }
}

impl Handler<ApplyCommand> for Admission {
    type Result = ResponseActFuture<Self, <ApplyCommand as Message>::Result>;

    fn handle(&mut self, ApplyCommand(command): ApplyCommand, ctx: &mut Context<Self>) -> Self::Result {
        let mut plan = match command.plan(self.admission_state.state()) {
            Ok(plan) => plan,
            Err(refusal) => {
                let recorded = self.services.save(vec![Change::Event(command.refusal_event(&refusal))]);
                return Box::pin(recorded.map(|_, _, _| Some(Err(refusal))));
            }
        };
        let now = self.now();
        self.admission_state.apply_steering(&plan.changes, now);
        let stored = self.services.save(std::mem::take(&mut plan.changes));
        // Close the gates now, not at the next tick. The empty commit below waits for the review's commit, so that the
        // status shows the command's effect by the time of the reply.
        self.review(ctx);
        self.push_decisions();
        let reviewed = self.services.save(Vec::new());
        Box::pin(stored.then(|stored, _, _| {
            reviewed.map(move |reviewed, _, _| if stored.is_ok() && reviewed.is_ok() { Some(Ok(plan)) } else { None })
        }))
    }
}

impl Handler<CheckCompletion> for Admission {
    type Result = Option<Completion>;

    fn handle(&mut self, _: CheckCompletion, ctx: &mut Context<Self>) -> Self::Result {
        self.admission_state.outdate_follows();
        self.apply_matches_and_review(ctx);
        if self.stale_revision.is_some() {
            let is_progressing = |upgrade: &Arc<Upgrade>| {
                upgrade.in_flight().is_some() && upgrade.current_waits().iter().all(|wait| !wait.reason.is_gate())
            };
            let has_progress = self.admission_state.state().upgrades.values().any(is_progressing);
            return if has_progress { None } else { Some(Completion::Waiting) };
        }
        let DesiredState { fleet, stopping } = self.desired_state.as_ref()?;
        let defer_after =
            |name: &RolloutName| fleet.rollout(name).map_or(DEFAULT_DEFER_AFTER, |rollout| rollout.spec.defer_after);
        let has_new_choices = self.admission_state.has_new_choices() && !self.is_fleet_file_invalid;
        if !stopping && (self.sources.has_pending_first_read() || has_new_choices) {
            return None;
        }
        let completion =
            self.completion.check(&self.admission_state, *stopping, defer_after, self.started_at.elapsed())?;
        // A fleet whose source cannot be read is not known to be current.
        let sources = &self.admission_state.state().sources;
        let is_unread = |source: &FollowedSource| sources.get(&source.id).is_none_or(|read| read.error.is_some());
        Some(if fleet.sources.iter().any(is_unread) { completion.max(Completion::Waiting) } else { completion })
    }
}
