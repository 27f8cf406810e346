//! One probe of a cluster: connect, run preflight in the Validator, and ask the Scheduler which upgrades may start.
//!
//! `reconcile.rs` applies the result.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use actix::{ActorFutureExt, AsyncContext, Context, Handler, MailboxError, Message, WrapFuture};
use tokio::time::Instant;

use super::{
    ClusterActor,
    probe_plan::{ProbePlan, ProbeScope},
    reconcile::NextProbeNeeds,
};
use crate::{
    actors::{assignments::Assignment, scheduler::DecideStarts, validator::RunPreflight},
    domain::{
        reconcile::{StartDecision, preflight_result::StartRequest},
        spec::fleet::UpgradeSpec,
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

/// How many routine probes may run between two probes that read every target in full.
const MAX_ROUTINE_PROBES: u8 = 9;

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
    /// The probe has covered only some of the cluster's upgrades.
    pub is_partial: bool,
    /// One decision for each upgrade that the probe has covered.
    pub decisions: Vec<StartDecision>,
}

impl Handler<RunProbe> for ClusterActor {
    type Result = ();

    fn handle(&mut self, probe: RunProbe, ctx: &mut Context<Self>) {
        if self.running_probe.is_some() {
            self.queue_probe(probe.priority);
        } else {
            self.run_probe(probe, ctx);
        }
    }
}

impl ClusterActor {
    /// The stored version of the API server, if this probe can skip the request for the version.
    fn known_server_version(
        &self,
        specs: &[UpgradeSpec],
        upgrades: &[Arc<Upgrade>],
        priority: Priority,
        is_partial: bool,
    ) -> Option<String> {
        // An Upgrader that reaches the cluster renews its Lease, which already shows that the cluster is reachable.
        let is_being_reached =
            |upgrade: &Arc<Upgrade>| upgrade.in_flight().is_some() && !upgrade.waits_for(Reason::Unreachable);
        // The reads of a partial probe, or of one just before a start, show that too. Only an upgrade of the whole
        // cluster needs the version.
        let is_about_to_start = priority == Priority::Urgent && upgrades.iter().any(|upgrade| upgrade.is_ready());
        let has_no_cluster_upgrade = specs.iter().all(|spec| !spec.rollout.policy.capabilities.whole_cluster);
        let state = self.reconciler.cluster();
        let is_known = (has_no_cluster_upgrade && (is_about_to_start || is_partial))
            || (!upgrades.is_empty() && upgrades.iter().all(is_being_reached));
        if is_known && state.reachable == Some(true) { state.kubernetes_version.clone() } else { None }
    }

    /// Gives the cluster a plan for as long as it has many targets, and returns whether any target is due.
    fn is_probe_due(&mut self) -> bool {
        if !self.reconciler.has_many_targets() {
            self.probe_plan = None;
            return true;
        }
        let now = Instant::now();
        let plan = self.probe_plan.get_or_insert_with(|| Box::new(ProbePlan::new(self.services.probe_interval, now)));
        if self.reconciler.cluster().reachable != Some(true) {
            plan.request_complete(now);
        }
        plan.is_due(now)
    }

    /// The targets of the probe that begins now, in a cluster with many. `awaiting` wait for a check's result.
    fn begin_scope(&mut self, assignment: &Assignment, awaiting: &BTreeSet<UpgradeId>) -> Option<ProbeScope> {
        let plan = self.probe_plan.as_mut()?;
        for id in awaiting {
            plan.request(id.clone());
        }
        let mut scope = plan.begin(Instant::now());
        let Some(only) = &mut scope.only else { return Some(scope) };
        // A start relies on the health of the earlier rollouts in its cluster, so their targets are read with it.
        let is_waiting = |id: &&UpgradeId| self.reconciler.get(id).is_some_and(|upgrade| upgrade.is_waiting());
        for rollout in scope.may_start.iter().filter(is_waiting).map(|id| &id.rollout).collect::<BTreeSet<_>>() {
            let named = assignment.earlier_specs(rollout).filter(|spec| !spec.rollout.has_target_selector);
            only.extend(named.map(|spec| spec.id.clone()));
        }
        Some(scope)
    }

    fn run_probe(&mut self, RunProbe { permit, priority, due_at }: RunProbe, ctx: &mut Context<Self>) {
        let Some(assignment) = self.assignment.clone() else { return };
        self.probe_unlisted(ctx);
        let Some(cluster) = assignment.cluster.clone() else { return self.report_probe(assignment, Vec::new(), ctx) };
        if !self.is_probe_due() {
            return self.plan_next_probe(None, ctx);
        }
        let context = self.take_probe_context(ctx);
        let scope = self.begin_scope(&assignment, &context.awaiting);
        let only = scope.as_ref().and_then(|scope| scope.only.as_ref());
        let is_partial = only.is_some();
        let (specs, upgrades) = self.reconciler.covered_by(only);
        let (mut connection, known_version) = match &self.connection {
            Some(connection) if *connection.endpoint() == cluster.endpoint => {
                (connection.clone(), self.known_server_version(&specs, &upgrades, priority, is_partial))
            }
            _ => (Connection::new(cluster.endpoint.clone(), self.services.metrics.clone()), None),
        };
        let validator = self.validator.actor_ref.clone();
        let scheduler = self.scheduler.actor_ref.clone();
        let rollouts = assignment.rollouts.clone();

        // The count stays at 0 unless this probe completes and reads every target.
        let routine_probes_left = if is_partial { 1 } else { std::mem::take(&mut self.routine_probes_left) };
        let needs_full_read = scope.as_ref().map_or(priority != Priority::Normal, |scope| scope.needs_full_read);
        let is_routine = routine_probes_left > 0 && !needs_full_read;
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
                is_partial,
                may_start: scope.map(|scope| scope.may_start),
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
                is_partial,
                decisions,
            })
        };
        let generation = self.generation;
        let probe = permit.run(Box::pin(probe)).into_actor(self).map(move |result, this, ctx| {
            if this.generation != generation {
                return;
            }
            this.running_probe = None;
            let Ok(result) = result else {
                this.cancel_probe(ctx);
                return this.schedule_probe(true, None, ctx);
            };
            let has_read_all =
                result.preflight.results.values().all(|target| target.status.is_some() || target.is_unchanged);
            let NextProbeNeeds { is_full_read, within } = this.reconcile(assignment, result, due_at, ctx);
            this.has_timed_probe = within.is_some();
            if has_read_all && !is_full_read && !is_partial {
                this.routine_probes_left = if is_routine { routine_probes_left - 1 } else { MAX_ROUTINE_PROBES };
            }
            this.plan_next_probe(within, ctx);
        });
        self.running_probe = Some(ctx.spawn(probe));
    }
}
