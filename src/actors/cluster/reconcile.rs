//! Reconciles a cluster after a probe: runs the pure `ClusterReconciler`, stores its changes, and starts attempts.

use std::{collections::HashMap, sync::Arc, time::Duration};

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
        reconcile::{NextAttempt, ReconcileInput, ReconcileOutput, preflight_result::PreflightResult},
        run::Direction,
        spec::selector_matches::MatchesByRollout,
        types::{names::UpgradeId, wait::Reason},
        upgrade::Upgrade,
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
    /// Applies the result of a probe, stores the changes, and starts or resumes attempts.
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
            is_partial,
            decisions,
        } = result;
        let PreflightReport {
            results: preflights,
            mut leases,
            components,
            matches,
            mut reader,
            signal,
            needs_complete_probe,
        } = preflight;
        let now = Timestamp::now();
        self.connection = Some(connection);
        if !is_partial {
            self.components = components.into_iter().collect();
        }
        self.has_stopped_run = decisions.iter().any(|decision| decision.admission.direction != Direction::Forward);
        let is_reachability_new = self.reconciler.cluster().reachable != Some(server_version.is_ok());
        if is_reachability_new {
            self.scheduler.actor_ref.tell(ResetBackoff);
        }
        let hub_object_uid = assignment.cluster.as_ref().and_then(|cluster| cluster.hub_object_uid());
        let mut changes = Vec::new();
        if let Some(identities) = inherited_identities {
            changes.extend(self.reconciler.inherit_identities(identities, now));
        }
        changes.extend(self.reconciler.record_probe(server_version, identity, hub_object_uid, is_new_cluster, now));
        let has_other_targets =
            !is_new_cluster && !is_partial && self.apply_matches(matches, &preflights, &mut changes);
        // The decisions are about other targets than the cluster has now.
        if is_new_cluster || has_other_targets {
            self.probe_plan = None;
            self.pending_probe.get_or_insert(Priority::Normal);
            self.services.save_later(changes, ctx);
            return NextProbeNeeds { is_full_read: true, within: None };
        }

        let covered: Vec<_> = decisions.iter().map(|decision| decision.spec.id.clone()).collect();
        let input = ReconcileInput {
            preflights: &preflights,
            decisions,
            took: due_at.elapsed(),
            interval: Some(self.services.probe_interval),
            store: self.services.writer.id(),
            now,
        };
        let output = self.reconciler.reconcile(input, || uuid::Uuid::new_v4().to_string().as_str().into());
        let is_full_read = output.timings.values().any(|timing| timing.read_within.is_some());
        let until_change = output.schedule_changes_at.map(|at| at.duration_since(now).try_into().unwrap_or_default());
        let within = output.probe_delay().into_iter().chain(until_change).min();
        let ReconcileOutput { changes: reconciled_changes, attempts, to_probe_again, samples, timings, .. } = output;
        if !samples.is_empty() {
            self.admission.tell(AddSamples(samples));
        }
        let has_changed_upgrade = |is_wanted: fn(&Upgrade) -> bool| {
            reconciled_changes.iter().any(|change| matches!(change, Change::Upgrade(upgrade) if is_wanted(upgrade)))
        };
        if has_changed_upgrade(Upgrade::needs_prompt_probe) {
            self.scheduler.actor_ref.tell(ResetBackoff);
        }
        let needs_health_update = !is_partial || has_changed_upgrade(Upgrade::has_failure);
        changes.extend(reconciled_changes);
        if needs_health_update {
            changes.extend(self.update_health(now));
        }
        self.watch_check_results(signal, &preflights, ctx);
        self.set_target_timers(&covered, &timings);
        if let Some(plan) = &mut self.probe_plan {
            let is_unread =
                |preflight: &PreflightResult| preflight.blockers.iter().any(|wait| wait.reason == Reason::Unreachable);
            if is_partial && (needs_complete_probe || is_reachability_new || preflights.values().any(is_unread)) {
                plan.request_complete_after_rest();
            }
            if let Some(at) = until_change.and_then(|delay| Instant::now().checked_add(delay)) {
                plan.request_complete(at);
            }
            for id in to_probe_again {
                plan.request(id);
            }
        }

        let mut starts = Vec::new();
        for attempt in attempts {
            let mut run_attempt = |upgrade: Arc<Upgrade>| RunAttempt {
                lease: leases.remove(&upgrade.id),
                upgrade,
                connection: self.connection.clone(),
                reader: reader.take(),
            };
            match attempt {
                NextAttempt::Start(upgrade, start_changes) => starts.push((run_attempt(upgrade), start_changes)),
                NextAttempt::Follow(upgrade) => self.upgrader.actor_ref.tell(run_attempt(upgrade)),
            }
        }
        if starts.is_empty() {
            self.report_probe(assignment, changes, ctx);
        } else {
            self.services.save_later(changes, ctx);
            for (run_attempt, start_changes) in starts {
                self.start_attempt(assignment.clone(), run_attempt, start_changes, ctx);
            }
        }
        NextProbeNeeds { is_full_read, within }
    }

    /// Records what the selectors match. Returns whether the cluster now has other targets than the probe has read.
    fn apply_matches(
        &mut self,
        matches: MatchesByRollout,
        preflights: &HashMap<UpgradeId, PreflightResult>,
        changes: &mut Vec<Change>,
    ) -> bool {
        let now = Timestamp::now();
        let probed_specs = self.reconciler.specs().clone();
        let is_gone = |id: &UpgradeId| {
            preflights.get(id).is_some_and(|preflight| {
                preflight.status.is_none() && preflight.blockers.iter().any(|wait| wait.reason == Reason::Invalid)
            })
        };
        changes.extend(self.reconciler.apply_selector_matches(matches, is_gone, now));
        changes.extend(self.update_listing(now));
        !self.reconciler.specs().iter().map(|spec| &spec.id).eq(probed_specs.iter().map(|spec| &spec.id))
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
            Ok(AdmitResult::Refused(_)) => {
                this.cancel_probe(ctx);
                this.request_target_probe(run_attempt.upgrade.id.clone());
            }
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
