//! Reconciles a cluster after a probe: runs the pure `ClusterReconciler`, stores its changes, and starts attempts.

use std::{sync::Arc, time::Duration};

use actix::{ActorContext, ActorFutureExt, AsyncContext, Context, WrapFuture};
use jiff::Timestamp;
use tokio::time::Instant;

use super::{ClusterActor, probe::ProbeResult};
use crate::{
    actors::{
        admission::{AddSamples, Admit, AdmitResult},
        assignments::Assignment,
        scheduler::{RequestStart, ResetBackoff},
        supervisor::ProbeFinished,
        upgrader::RunAttempt,
    },
    domain::{
        events::change::Change,
        reconcile::{NextAttempt, ReconcileInput, ReconcileOutput},
        run::Direction,
        types::{names::UpgradeId, wait::Reason},
    },
    preflight::PreflightReport,
    util::limiter::Priority,
};

/// What a reconcile requires of the next probe.
pub(super) struct NextProbeNeeds {
    /// The next probe must read every target in full.
    pub is_full_read: bool,
    /// The longest delay until the next probe, if the usual interval may be too long.
    pub within: Option<Duration>,
}

impl ClusterActor {
    /// Applies the result of a probe, stores the changes, and starts or resumes an attempt.
    pub(super) fn reconcile(
        &mut self,
        assignment: Arc<Assignment>,
        result: ProbeResult,
        due_at: Instant,
        ctx: &mut Context<Self>,
    ) -> NextProbeNeeds {
        let ProbeResult {
            connection,
            server_version,
            identity,
            inherited_identities,
            is_new_cluster,
            preflight,
            decisions,
        } = result;
        let PreflightReport { results: preflights, mut leases, components, matches, reader, signal } = preflight;
        let now = Timestamp::now();
        self.connection = Some(connection);
        self.components = components.into_iter().collect();
        self.has_stopped_run = decisions.iter().any(|decision| decision.admission.direction != Direction::Forward);
        if self.reconciler.cluster().reachable != Some(server_version.is_ok()) {
            self.scheduler.actor_ref.tell(ResetBackoff);
        }
        let hub_object_uid = assignment.cluster.as_ref().and_then(|cluster| cluster.hub_object_uid());
        let mut changes = Vec::new();
        if let Some(identities) = inherited_identities {
            changes.extend(self.reconciler.inherit_identities(identities, now));
        }
        changes.extend(self.reconciler.record_probe(server_version, identity, hub_object_uid, is_new_cluster, now));
        if is_new_cluster {
            self.pending_probe.get_or_insert(Priority::Normal);
            self.services.save_later(changes, ctx);
            return NextProbeNeeds { is_full_read: true, within: None };
        }
        let probed_specs = self.reconciler.specs().clone();
        let is_gone = |id: &UpgradeId| {
            preflights.get(id).is_some_and(|preflight| {
                preflight.status.is_none() && preflight.blockers.iter().any(|wait| wait.reason == Reason::Invalid)
            })
        };
        changes.extend(self.reconciler.apply_selector_matches(matches, is_gone, now));
        changes.extend(self.update_listing(now));
        // A selector matches other targets than before, so the decisions no longer line up with the specs.
        if !self.reconciler.specs().iter().map(|spec| &spec.id).eq(probed_specs.iter().map(|spec| &spec.id)) {
            self.pending_probe.get_or_insert(Priority::Normal);
            self.services.save_later(changes, ctx);
            return NextProbeNeeds { is_full_read: true, within: None };
        }

        let input = ReconcileInput {
            preflights: &preflights,
            decisions,
            took: due_at.elapsed(),
            interval: Some(self.services.probe_interval),
            store: self.services.writer.id(),
            now,
        };
        let output = self.reconciler.reconcile(input, || uuid::Uuid::new_v4().to_string().as_str().into());
        let ReconcileOutput {
            changes: reconciled_changes,
            next,
            samples,
            read_within,
            probe_within,
            schedule_changes_at,
        } = output;
        if !samples.is_empty() {
            self.admission.tell(AddSamples(samples));
        }
        if reconciled_changes
            .iter()
            .any(|change| matches!(change, Change::Upgrade(upgrade) if upgrade.needs_prompt_probe()))
        {
            self.scheduler.actor_ref.tell(ResetBackoff);
        }
        changes.extend(reconciled_changes);
        changes.extend(self.update_health(now));
        self.watch_check_results(signal, &preflights, ctx);
        let connection = self.connection.clone();
        match next {
            Some(NextAttempt::Start(upgrade, start_changes)) => {
                self.services.save_later(changes, ctx);
                let lease = leases.remove(&upgrade.id);
                self.start_attempt(assignment, RunAttempt { upgrade, connection, lease, reader }, start_changes, ctx);
            }
            Some(NextAttempt::Follow(upgrade)) => {
                let lease = leases.remove(&upgrade.id);
                self.upgrader.actor_ref.tell(RunAttempt { upgrade, connection, lease, reader });
                self.report_probe(assignment, changes, ctx);
            }
            None => self.report_probe(assignment, changes, ctx),
        }
        let until_change = schedule_changes_at.map(|at| at.duration_since(now).try_into().unwrap_or_default());
        let within = [read_within, probe_within, until_change].into_iter().flatten().min();
        NextProbeNeeds { is_full_read: read_within.is_some(), within }
    }

    /// Asks Admission, through the Scheduler, to store a new attempt, and then hands the attempt to the Upgrader.
    ///
    /// The actor takes no other message until Admission has replied, so the upgrade cannot change meanwhile.
    fn start_attempt(
        &mut self,
        assignment: Arc<Assignment>,
        run_attempt: RunAttempt,
        changes: Vec<Change>,
        ctx: &mut Context<Self>,
    ) {
        let upgrade = run_attempt.upgrade.clone();
        let Some(spec) = self.reconciler.specs().iter().find(|spec| spec.id == upgrade.id) else { return };
        let result = self.scheduler.actor_ref.ask(RequestStart(spec.clone(), Admit { upgrade, changes }));
        ctx.wait(result.into_actor(self).map(move |result, this, ctx| match result.flatten() {
            Ok(AdmitResult::Admitted) => {
                this.reconciler.insert_stored(run_attempt.upgrade.clone());
                this.upgrader.actor_ref.tell(run_attempt);
                this.report_probe(assignment, Vec::new(), ctx);
            }
            Ok(AdmitResult::Refused(_)) => this.restart_probe(Priority::Urgent, ctx),
            Ok(AdmitResult::Unknown) | Err(_) => ctx.stop(),
        }));
    }

    /// Stores `changes`, and then tells the Supervisor that the probe has finished.
    pub(super) fn report_probe(&mut self, assignment: Arc<Assignment>, changes: Vec<Change>, ctx: &mut Context<Self>) {
        ctx.spawn(self.services.save(changes).map(|saved, this: &mut Self, _| {
            if saved.is_ok() {
                let cluster = this.reconciler.cluster().name.clone();
                this.supervisor.do_send(ProbeFinished { cluster, assignment, is_idle: !this.has_work() });
            }
        }));
    }
}
