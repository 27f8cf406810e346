//! One probe of a cluster: connect, run preflight in the Validator, and ask the Scheduler which upgrades may start.
//!
//! `reconcile.rs` applies the result.

use std::{sync::Arc, time::Duration};

use actix::{ActorFutureExt, AsyncContext, Context, Handler, MailboxError, Message, WrapFuture};
use tokio::time::Instant;

use super::{ClusterActor, reconcile::NextProbeNeeds};
use crate::{
    actors::{
        scheduler::{DecideStarts, RequestProbe, ScheduleProbe},
        validator::RunPreflight,
    },
    domain::{
        reconcile::{StartDecision, preflight_result::StartRequest},
        types::{
            cluster_identity::{ClusterIdentity, IdentityHistory},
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

/// How many routine probes may run between two probes that read every target in full.
const MAX_ROUTINE_PROBES: u8 = 9;
/// The probe interval while another holder has a target's Lease, which is taken over only after it is seen unchanged.
const LOCKED_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A connection stays open if the next probe is due within this time.
const KEEP_CONNECTION_FOR: Duration = Duration::from_secs(15);

/// Runs a probe, for which the Scheduler has obtained a permit.
#[derive(Message)]
#[rtype("()")]
pub struct RunProbe {
    pub permit: Permit,
    pub priority: Priority,
    pub due_at: Instant,
}

/// Everything that one probe has found.
pub(super) struct ProbeResult {
    pub connection: Connection,
    pub server_version: Result<String, Wait>,
    pub identity: Option<ClusterIdentity>,
    /// For a cluster that is new in the fleet file: the identities stored for its address under another name.
    pub inherited_identities: Option<IdentityHistory>,
    /// The address leads to a different cluster than before, which may replace the old one without a `retry`.
    pub is_new_cluster: bool,
    pub preflight: PreflightReport,
    /// One decision for each upgrade spec.
    pub decisions: Vec<StartDecision>,
}

impl Handler<RunProbe> for ClusterActor {
    type Result = ();

    fn handle(&mut self, probe: RunProbe, ctx: &mut Context<Self>) {
        if self.running_probe.is_some() {
            self.request_probe(probe.priority);
        } else {
            self.run_probe(probe, ctx);
        }
    }
}

impl ClusterActor {
    pub(super) fn cancel_probe(&mut self, ctx: &mut Context<Self>) {
        if let Some(running_probe) = self.running_probe.take() {
            ctx.cancel_future(running_probe);
        }
        self.pending_probe = None;
        self.generation += 1;
    }

    /// Cancels a running probe, whose results would be out of date, and requests a new probe.
    pub(super) fn restart_probe(&mut self, priority: Priority, ctx: &mut Context<Self>) {
        self.cancel_probe(ctx);
        self.request_probe(priority);
    }

    fn default_priority(&self) -> Priority {
        if self.reconciler.cluster().reachable == Some(false) { Priority::FailedBefore } else { Priority::Normal }
    }

    /// Queues a probe now, or as soon as the running probe has ended.
    pub(super) fn request_probe(&mut self, priority: Priority) {
        if self.running_probe.is_some() {
            if self.pending_probe != Some(Priority::Urgent) {
                self.pending_probe = Some(priority);
            }
            return;
        }
        let is_urgent = priority == Priority::Urgent;
        self.scheduler.actor_ref.tell(RequestProbe(if is_urgent { priority } else { self.default_priority() }));
        if self.connection_permit.is_none() && !is_urgent {
            self.close_idle_connection();
        }
    }

    /// Sets the timer for the next probe, and closes the connection unless it is needed again soon.
    pub(super) fn schedule_probe(&mut self, is_blocked: bool, within: Option<Duration>, ctx: &mut Context<Self>) {
        let scheduled =
            self.scheduler.actor_ref.ask(ScheduleProbe { is_blocked, within, priority: self.default_priority() });
        ctx.spawn(scheduled.into_actor(self).map(|delay, this, _| {
            let is_needed_soon =
                delay.is_ok_and(|delay| delay < KEEP_CONNECTION_FOR) || this.reconciler.in_flight().next().is_some();
            if !is_needed_soon {
                this.connection_permit = None;
            } else if this.connection_permit.is_none() {
                this.connection_permit = this.services.kept_connections.clone().try_acquire_owned().ok();
            }
            if this.connection_permit.is_none() {
                this.close_idle_connection();
            }
        }));
    }

    fn close_idle_connection(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.close_sockets();
        }
    }

    /// The stored version of the API server, if this probe can skip the request for the version.
    fn known_server_version(&self, upgrades: &[Arc<Upgrade>], priority: Priority) -> Option<String> {
        // An Upgrader that reaches the cluster renews its Lease, which already shows that the cluster is reachable.
        let is_being_reached =
            |upgrade: &Arc<Upgrade>| upgrade.in_flight().is_some() && !upgrade.waits_for(Reason::Unreachable);
        // The reads of a probe just before a start show that too, and only a whole-cluster upgrade needs the version.
        let is_about_to_start = priority == Priority::Urgent
            && upgrades.iter().any(|upgrade| upgrade.is_ready())
            && self.reconciler.specs().iter().all(|spec| !spec.rollout.policy.capabilities.whole_cluster);
        let state = self.reconciler.cluster();
        let is_known = is_about_to_start || (!upgrades.is_empty() && upgrades.iter().all(is_being_reached));
        if is_known && state.reachable == Some(true) { state.kubernetes_version.clone() } else { None }
    }

    fn run_probe(&mut self, RunProbe { permit, priority, due_at }: RunProbe, ctx: &mut Context<Self>) {
        let Some(assignment) = self.assignment.clone() else { return };
        self.probe_unlisted(ctx);
        let Some(cluster) = assignment.cluster.clone() else { return self.report_probe(assignment, Vec::new(), ctx) };
        let upgrades: Vec<_> = self.reconciler.listed().cloned().collect();
        let (mut connection, known_version) = match &self.connection {
            Some(connection) if *connection.endpoint() == cluster.endpoint => {
                (connection.clone(), self.known_server_version(&upgrades, priority))
            }
            _ => (Connection::new(cluster.endpoint.clone(), self.services.metrics.clone()), None),
        };
        let validator = self.validator.actor_ref.clone();
        let scheduler = self.scheduler.actor_ref.clone();
        let rollouts = assignment.rollouts.clone();
        let specs = self.reconciler.specs().clone();

        // The count stays at 0 unless this probe completes and reads every target.
        let routine_probes_left = std::mem::take(&mut self.routine_probes_left);
        let is_routine = routine_probes_left > 0 && priority == Priority::Normal;
        let context = self.take_probe_context(ctx);
        let may_start = upgrades.iter().any(|upgrade| upgrade.is_waiting());
        let are_all_in_flight = upgrades.iter().all(|upgrade| upgrade.in_flight().is_some());
        // The cluster's identity is read again before a start, and by a full probe of targets that are not in flight.
        let max_identity_age =
            if may_start || !(is_routine || are_all_in_flight) { MAX_IDENTITY_AGE } else { Duration::MAX };
        let identities = self.reconciler.cluster().identities.clone();
        let writer = self.services.writer.clone();
        let digests = Arc::new(self.admission.clone());
        let probe = async move {
            let inherited_identities = match identities.known {
                Some(_) => None,
                // A store error can be ignored here, because no upgrade starts without the store.
                None => writer.identities_at(cluster.endpoint.address()).await.ok().flatten(),
            };
            let identities = inherited_identities.clone().unwrap_or(identities);
            let ConnectResult { client, server_version, identity } =
                connect(&mut connection, &cluster, &identities, known_version, max_identity_age).await;
            let is_new_cluster = match &identity {
                Some(identity) if client.is_err() && cluster.may_be_replaced(&identities) => {
                    writer.state(None).await.is_ok_and(|state| !state.has_seen(identity))
                }
                _ => false,
            };
            let request = PreflightRequest {
                cluster,
                client,
                rollouts,
                upgrades: upgrades.clone(),
                is_routine,
                context,
                digests,
            };
            let preflight = validator.ask(RunPreflight(request)).await?;
            let requests = StartRequest::for_all(&specs, &upgrades, &preflight.results);
            let decisions = scheduler.ask(DecideStarts(requests)).await??;
            Ok::<_, MailboxError>(ProbeResult {
                connection,
                server_version,
                identity,
                inherited_identities,
                is_new_cluster,
                preflight,
                decisions,
            })
        };
        let generation = self.generation;
        let probe = permit.run(Box::pin(probe)).into_actor(self).map(move |result, this, ctx| {
            if this.generation != generation {
                return;
            }
            this.running_probe = None;
            let Ok(result) = result else { return this.schedule_probe(true, None, ctx) };
            let has_read_all =
                result.preflight.results.values().all(|target| target.status.is_some() || target.is_unchanged);
            let NextProbeNeeds { is_full_read, within } = this.reconcile(assignment, result, due_at, ctx);
            this.has_timed_probe = within.is_some();
            if has_read_all && !is_full_read {
                this.routine_probes_left = if is_routine { routine_probes_left - 1 } else { MAX_ROUTINE_PROBES };
            }
            match this.pending_probe.take() {
                Some(priority) => this.request_probe(priority),
                None => this.schedule_after_probe(within, ctx),
            }
        });
        self.running_probe = Some(ctx.spawn(probe));
    }

    fn schedule_after_probe(&mut self, within: Option<Duration>, ctx: &mut Context<Self>) {
        let needs_polling = |upgrade: &Arc<Upgrade>| {
            let has_follow_up = upgrade.failure().is_some_and(|failure| failure.follow_up.is_some());
            has_follow_up
                || (upgrade.is_waiting() && upgrade.current_waits().iter().any(|wait| wait.reason.needs_polling()))
        };
        let is_blocked =
            self.reconciler.listed().any(needs_polling) || self.reconciler.cluster().reachable != Some(true);
        let is_locked = self.reconciler.listed().any(|upgrade| upgrade.waits_for(Reason::Locked));
        let within = if is_locked {
            Some(within.map_or(LOCKED_POLL_INTERVAL, |within| within.min(LOCKED_POLL_INTERVAL)))
        } else {
            within
        };
        self.schedule_probe(is_blocked, within, ctx);
    }
}
