//! One probe of a cluster: reach it, have it inspected, ask the Scheduler, and reconcile.

use std::{sync::Arc, time::Duration};

use actix::{ActorContext, ActorFutureExt, AsyncContext, Context, Handler, MailboxError, Message, WrapFuture};
use jiff::Timestamp;
use tokio::time::Instant;

use super::ClusterActor;
use crate::{
    actors::{
        admission::{AddSamples, Admit, AdmitResult},
        assignments::Assignment,
        scheduler::{DecideStarts, RequestProbe, RequestStart, ResetBackoff, ScheduleProbe},
        supervisor::ProbeFinished,
        upgrader::RunAttempt,
        validator::RunPreflight,
    },
    domain::{
        events::change::Change,
        reconcile::{NextAttempt, ReconcileInput, ReconcileOutput, StartDecision, preflight_result::StartRequest},
        run::Direction,
        types::{
            cluster_identity::{ClusterIdentity, IdentityHistory},
            names::UpgradeId,
            wait::{Reason, Wait},
        },
        upgrade::Upgrade,
    },
    k8s::connection::Connection,
    preflight::{
        PreflightReport, PreflightRequest,
        identity::{ConnectResult, MAX_IDENTITY_AGE, connect},
    },
    util::limiter::{Permit, Priority},
};

/// Between two probes that read everything.
const ROUTINE_PROBES: u8 = 9;
/// A Lease is taken only after it has been seen to stand still.
const LOCKED_POLL: Duration = Duration::from_secs(5);
/// A connection is kept for a probe that is due sooner than this.
const SOON: Duration = Duration::from_secs(15);

/// The Scheduler has found the probe a place.
#[derive(Message)]
#[rtype("()")]
pub struct RunProbe {
    pub ticket: Permit,
    pub lane: Priority,
    pub due_at: Instant,
}

struct ProbeResult {
    connection: Connection,
    server_version: Result<String, Wait>,
    identity: Option<ClusterIdentity>,
    /// For a new entry: what was known of its context under another name.
    inherited: Option<IdentityHistory>,
    /// It is another cluster than before, and may take that one's place with no person's word.
    is_new_cluster: bool,
    inspection: PreflightReport,
    /// One for each entry.
    clearances: Vec<StartDecision>,
}

impl Handler<RunProbe> for ClusterActor {
    type Result = ();

    fn handle(&mut self, probe: RunProbe, ctx: &mut Context<Self>) {
        if self.probing.is_some() {
            self.request_probe(probe.lane);
        } else {
            self.run_probe(probe, ctx);
        }
    }
}

impl ClusterActor {
    pub(super) fn cancel_probe(&mut self, ctx: &mut Context<Self>) {
        if let Some(probing) = self.probing.take() {
            ctx.cancel_future(probing);
        }
        self.probe_again = None;
        self.epoch += 1;
    }

    /// What a probe under way would find is out of date.
    pub(super) fn probe_afresh(&mut self, lane: Priority, ctx: &mut Context<Self>) {
        self.cancel_probe(ctx);
        self.request_probe(lane);
    }

    fn usual_lane(&self) -> Priority {
        if self.reconciler.cluster().reachable == Some(false) { Priority::FailedBefore } else { Priority::Normal }
    }

    pub(super) fn request_probe(&mut self, lane: Priority) {
        if self.probing.is_some() {
            if self.probe_again != Some(Priority::Urgent) {
                self.probe_again = Some(lane);
            }
            return;
        }
        self.scheduler.actor_ref.tell(RequestProbe(if lane == Priority::Urgent { lane } else { self.usual_lane() }));
        if self.kept.is_none() && lane != Priority::Urgent {
            self.rest_connection();
        }
    }

    pub(super) fn plan_probe(&mut self, is_blocked: bool, within: Option<Duration>, ctx: &mut Context<Self>) {
        let planned = self.scheduler.actor_ref.ask(ScheduleProbe { is_blocked, within, lane: self.usual_lane() });
        ctx.spawn(planned.into_actor(self).map(|pause, this, _| {
            let is_soon = pause.is_ok_and(|pause| pause < SOON) || this.reconciler.in_flight().next().is_some();
            let place = this.kept.take().or_else(|| this.services.kept_connections.clone().try_acquire_owned().ok());
            this.kept = place.filter(|_| is_soon);
            if this.kept.is_none() {
                this.rest_connection();
            }
        }));
    }

    fn rest_connection(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.close_sockets();
        }
    }

    /// The server's version, if this probe need not ask for it.
    fn known_version(&self, upgrades: &[Arc<Upgrade>], lane: Priority) -> Option<String> {
        // An Upgrader that reaches the cluster renews its Lease, which is as good as a probe.
        let is_followed = |it: &Arc<Upgrade>| it.in_flight().is_some() && !it.waits_for(Reason::Unreachable);
        // So are the reads of a probe that comes before a start, where the server's version does not matter.
        let is_called = lane == Priority::Urgent
            && upgrades.iter().any(|it| it.is_ready())
            && self.reconciler.specs().iter().all(|entry| !entry.rollout.policy.nature.whole_cluster);
        let state = self.reconciler.cluster();
        let is_known = is_called || (!upgrades.is_empty() && upgrades.iter().all(is_followed));
        if is_known && state.reachable == Some(true) { state.kubernetes_version.clone() } else { None }
    }

    fn run_probe(&mut self, RunProbe { ticket, lane, due_at }: RunProbe, ctx: &mut Context<Self>) {
        let Some(orders) = self.orders.clone() else { return };
        self.probe_unlisted(ctx);
        let Some(cluster) = orders.cluster.clone() else { return self.report_probe(orders, Vec::new(), ctx) };
        let upgrades: Vec<_> = self.reconciler.listed().cloned().collect();
        let kept = self.connection.clone().filter(|connection| *connection.endpoint() == cluster.endpoint);
        let known = kept.as_ref().and_then(|_| self.known_version(&upgrades, lane));
        let mut connection =
            kept.unwrap_or_else(|| Connection::new(cluster.endpoint.clone(), self.services.metrics.clone()));
        let (validator, scheduler) = (self.validator.actor_ref.clone(), self.scheduler.actor_ref.clone());
        let (rollouts, entries) = (orders.rollouts.clone(), self.reconciler.specs().clone());

        let routine_probes =
            std::mem::take(&mut self.routine_probes).checked_sub(1).filter(|_| lane == Priority::Normal);
        let occasion = self.take_occasion(ctx);
        let is_routine = routine_probes.is_some();
        let may_start = upgrades.iter().any(|upgrade| upgrade.is_waiting());
        let is_followed = upgrades.iter().all(|upgrade| upgrade.in_flight().is_some());
        let max_age = if may_start || !(is_routine || is_followed) { MAX_IDENTITY_AGE } else { Duration::MAX };
        let (identities, journal) = (self.reconciler.cluster().identities.clone(), self.services.writer.clone());
        let work = async move {
            let inherited = match identities.known {
                Some(_) => None,
                // Without the store, nothing starts anyway.
                None => journal.identities_at(cluster.endpoint.address()).await.ok().flatten(),
            };
            let identities = inherited.clone().unwrap_or(identities);
            let ConnectResult { client, server_version, identity } =
                connect(&mut connection, &cluster, &identities, known, max_age).await;
            let is_new_cluster =
                match identity.as_ref().filter(|_| client.is_err() && cluster.may_be_replaced(&identities)) {
                    Some(identity) => journal.state(None).await.is_ok_and(|state| !state.has_seen(identity)),
                    None => false,
                };
            let brief =
                PreflightRequest { cluster, client, rollouts, upgrades: upgrades.clone(), is_routine, occasion };
            let inspection = validator.ask(RunPreflight(brief)).await?;
            let inquiries = StartRequest::for_all(&entries, &upgrades, &inspection.results);
            let clearances = scheduler.ask(DecideStarts(inquiries)).await??;
            Ok::<_, MailboxError>(ProbeResult {
                connection,
                server_version,
                identity,
                inherited,
                is_new_cluster,
                inspection,
                clearances,
            })
        };
        let epoch = self.epoch;
        self.probing = Some(ctx.spawn(ticket.run(Box::pin(work)).into_actor(self).map(move |result, this, ctx| {
            if this.epoch != epoch {
                return;
            }
            this.probing = None;
            let Ok(result) = result else { return this.plan_probe(true, None, ctx) };
            let has_read_all = result.inspection.results.values().all(|it| it.status.is_some() || it.is_unchanged);
            let (must_read, within) = this.reconcile(orders, result, due_at, ctx);
            this.has_timed_probe = within.is_some();
            if has_read_all && !must_read {
                this.routine_probes = routine_probes.unwrap_or(ROUTINE_PROBES);
            }
            match this.probe_again.take() {
                Some(lane) => this.request_probe(lane),
                None => this.plan_after_probe(within, ctx),
            }
        })));
    }

    fn plan_after_probe(&mut self, within: Option<Duration>, ctx: &mut Context<Self>) {
        let is_blocked = |it: &Arc<Upgrade>| {
            let has_follow_up = it.failure().is_some_and(|failure| failure.follow_up.is_some());
            has_follow_up || (it.is_waiting() && it.current_waits().iter().any(|wait| wait.reason.needs_polling()))
        };
        let is_blocked = self.reconciler.listed().any(is_blocked) || self.reconciler.cluster().reachable != Some(true);
        let is_locked = self.reconciler.listed().any(|upgrade| upgrade.waits_for(Reason::Locked));
        self.plan_probe(is_blocked, within.into_iter().chain(is_locked.then_some(LOCKED_POLL)).min(), ctx);
    }

    /// Returns whether the next probe has to read every target whole, and when it is due if that is sooner than usual.
    fn reconcile(
        &mut self,
        orders: Arc<Assignment>,
        result: ProbeResult,
        due_at: Instant,
        ctx: &mut Context<Self>,
    ) -> (bool, Option<Duration>) {
        let ProbeResult { connection, server_version, identity, inherited, is_new_cluster, inspection, clearances } =
            result;
        let PreflightReport { results: findings, mut leases, components, matches, reader, signal } = inspection;
        let now = Timestamp::now();
        self.connection = Some(connection);
        self.components = components.into_iter().collect();
        self.has_stopped_run = clearances.iter().any(|it| it.admission.direction != Direction::Forward);
        if self.reconciler.cluster().reachable != Some(server_version.is_ok()) {
            self.scheduler.actor_ref.tell(ResetBackoff);
        }
        let hub_object = orders.cluster.as_ref().and_then(|cluster| cluster.hub_object_uid());
        let mut changes =
            inherited.map(|identities| self.reconciler.inherit_identities(identities, now)).unwrap_or_default();
        changes.extend(self.reconciler.record_probe(server_version, identity, hub_object, is_new_cluster, now));
        if is_new_cluster {
            self.probe_again.get_or_insert(Priority::Normal);
            self.services.save_later(changes, ctx);
            return (true, None);
        }
        let asked_about = self.reconciler.specs().clone();
        let is_gone = |id: &UpgradeId| {
            let finding = findings.get(id).filter(|finding| finding.status.is_none());
            finding.is_some_and(|finding| finding.blockers.iter().any(|wait| wait.reason == Reason::Invalid))
        };
        changes.extend(self.reconciler.apply_selector_matches(matches, is_gone, now));
        changes.extend(self.record_listing(now));
        if !self.reconciler.specs().iter().map(|entry| &entry.id).eq(asked_about.iter().map(|entry| &entry.id)) {
            self.probe_again.get_or_insert(Priority::Normal);
            self.services.save_later(changes, ctx);
            return (true, None);
        }

        let (interval, store) = (Some(self.services.probe_interval), self.services.writer.id());
        let probe = ReconcileInput {
            preflights: &findings,
            decisions: clearances,
            took: due_at.elapsed(),
            interval,
            store,
            now,
        };
        let reconciled = self.reconciler.reconcile(probe, || uuid::Uuid::new_v4().to_string().as_str().into());
        let ReconcileOutput {
            changes: decided,
            next,
            samples,
            read_within,
            probe_within,
            schedule_changes_at: clock_changes_at,
        } = reconciled;
        if !samples.is_empty() {
            self.admission.tell(AddSamples(samples));
        }
        if decided.iter().any(|change| matches!(change, Change::Upgrade(it) if it.needs_prompt_probe())) {
            self.scheduler.actor_ref.tell(ResetBackoff);
        }
        changes.extend(decided);
        changes.extend(self.update_health(now));
        self.watch_results(signal, &findings, ctx);
        let connection = self.connection.clone();
        match next {
            Some(NextAttempt::Start(upgrade, start)) => {
                self.services.save_later(changes, ctx);
                self.start(
                    orders,
                    RunAttempt { lease: leases.remove(&upgrade.id), upgrade, connection, reader },
                    start,
                    ctx,
                );
            }
            Some(NextAttempt::Follow(upgrade)) => {
                self.upgrader.actor_ref.tell(RunAttempt {
                    lease: leases.remove(&upgrade.id),
                    upgrade,
                    connection,
                    reader,
                });
                self.report_probe(orders, changes, ctx);
            }
            None => self.report_probe(orders, changes, ctx),
        }
        let until_change = clock_changes_at.map(|at| at.duration_since(now).try_into().unwrap_or_default());
        (read_within.is_some(), [read_within, probe_within, until_change].into_iter().flatten().min())
    }

    /// No other message is taken until Admission has answered, so the upgrade cannot change meanwhile.
    fn start(&mut self, orders: Arc<Assignment>, follow: RunAttempt, changes: Vec<Change>, ctx: &mut Context<Self>) {
        let upgrade = follow.upgrade.clone();
        let Some(entry) = self.reconciler.specs().iter().find(|entry| entry.id == upgrade.id) else { return };
        let verdict = self.scheduler.actor_ref.ask(RequestStart(entry.clone(), Admit { upgrade, changes }));
        ctx.wait(verdict.into_actor(self).map(move |verdict, this, ctx| match verdict.flatten() {
            Ok(AdmitResult::Admitted) => {
                this.reconciler.insert_stored(follow.upgrade.clone());
                this.upgrader.actor_ref.tell(follow);
                this.report_probe(orders, Vec::new(), ctx);
            }
            Ok(AdmitResult::Refused(_)) => this.probe_afresh(Priority::Urgent, ctx),
            Ok(AdmitResult::Unknown) | Err(_) => ctx.stop(),
        }));
    }

    /// Tells the Supervisor, once all that the probe found is stored.
    fn report_probe(&mut self, orders: Arc<Assignment>, changes: Vec<Change>, ctx: &mut Context<Self>) {
        ctx.spawn(self.services.save(changes).map(|saved, this: &mut Self, _| {
            if saved.is_ok() {
                let (cluster, idle) = (this.reconciler.cluster().name.clone(), !this.has_work());
                this.supervisor.do_send(ProbeFinished { cluster, orders, idle });
            }
        }));
    }
}
