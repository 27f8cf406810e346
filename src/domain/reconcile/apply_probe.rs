//! [`ClusterReconciler::reconcile`], which acts on a probe of a cluster. The daemon, `plan`, the forecast and the seeded
//! model all call that one function.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{
    ClusterReconciler, DecisionContext, NextAction, ProbeTiming, decide, preflight_result::PreflightResult,
    probe_timing, upgraded_health,
};
use crate::domain::{
    admission::{GateStatus, SoakSample},
    events::change::{Change, next_revision},
    schedule::ScheduleStatus,
    spec::fleet::UpgradeSpec,
    types::{
        names::{AttemptId, StoreId, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{SlotState, Upgrade, UpgradeEvent, orphan::OrphanState},
};

/// Whether the schedule and Admission allow one upgrade to start.
#[derive(Clone, Debug)]
pub struct StartDecision {
    pub spec: UpgradeSpec,
    pub timing: ScheduleStatus,
    pub admission: GateStatus,
}

/// The results of one probe of a cluster.
pub struct ReconcileInput<'a> {
    /// An upgrade without a preflight result is left unchanged.
    pub preflights: &'a HashMap<UpgradeId, PreflightResult>,
    /// One decision for each upgrade that the probe covers.
    pub decisions: Vec<StartDecision>,
    /// The time from when the probe was due until now.
    pub took: Duration,
    /// The longest delay between two probes. With `None`, the cluster is probed only when something is due.
    pub interval: Option<Duration>,
    pub store: &'a StoreId,
    pub now: Timestamp,
}

/// The changes and the follow-up work that result from one probe.
#[derive(Debug, Default)]
pub struct ReconcileOutput {
    pub changes: Vec<Change>,
    /// As many attempts as `maxConcurrentPerCluster` leaves room for.
    pub attempts: Vec<NextAttempt>,
    /// Upgrades that may be able to start, and need another probe at once to tell.
    pub to_probe_again: Vec<UpgradeId>,
    /// Samples for Admission's soak clocks.
    pub samples: Vec<(UpgradeId, SoakSample)>,
    /// The upgraded targets that need a probe sooner than usual.
    pub timings: HashMap<UpgradeId, ProbeTiming>,
    /// When a window, a freeze or `upgradeAt` next changes the decision for a waiting upgrade.
    pub schedule_changes_at: Option<Timestamp>,
}

/// An attempt that a probe leads to.
#[derive(Debug)]
pub enum NextAttempt {
    /// Admission has to allow and store these changes. Then pass the upgrade to [`ClusterReconciler::insert_stored`].
    Start(Arc<Upgrade>, Vec<Change>),
    /// The attempt starts no version change, so it needs no admission and is among the changes already.
    Follow(Arc<Upgrade>),
}

/// The attempts that have a slot in the cluster, each with its `maxConcurrentPerCluster`.
struct ClusterSlots {
    attempts: Vec<(UpgradeId, usize)>,
    /// Naming the target that is moving would rewrite every waiting upgrade whenever the next target starts.
    has_many_targets: bool,
}

impl ClusterSlots {
    /// Set if the cluster has no slot for an attempt with this `maxConcurrentPerCluster`.
    fn wait(&self, own_size: usize) -> Option<Wait> {
        let size = self.attempts.iter().map(|(_, size)| *size).fold(own_size, usize::min);
        let (UpgradeId { rollout, target, .. }, _) = self.attempts.first().filter(|_| self.attempts.len() >= size)?;
        if self.has_many_targets {
            return Some(Wait::cluster_busy());
        }
        let message = format!("rollout {rollout} is changing the version of {target} in this cluster");
        Some(Wait::new(Reason::ClusterBusy, message))
    }
}

impl ReconcileOutput {
    /// The longest delay until the next probe of any target, if the usual interval may be too long.
    pub fn probe_delay(&self) -> Option<Duration> {
        if !self.to_probe_again.is_empty() {
            return Some(Duration::ZERO);
        }
        self.timings.values().filter_map(|timing| timing.delay()).min()
    }

    fn postpone_starts(&mut self) {
        self.attempts.retain(|attempt| {
            let NextAttempt::Start(upgrade, _) = attempt else { return true };
            self.to_probe_again.push(upgrade.id.clone());
            false
        });
    }
}

fn is_queued(upgrade: &Upgrade) -> bool {
    upgrade.is_ready() && upgrade.current_waits().iter().all(|wait| wait.reason.is_queued())
}

impl ClusterReconciler {
    /// Updates the upgrades that a probe covers from its results, and picks the attempts to begin.
    pub fn reconcile(&mut self, input: ReconcileInput<'_>, mut new_id: impl FnMut() -> AttemptId) -> ReconcileOutput {
        let ReconcileInput { preflights, mut decisions, took, interval, store, now } = input;
        let is_draining =
            self.in_flight().any(|upgrade| !upgrade.has_released_slots() && upgrade.is_upgrading_cluster());
        let mut slots = self.cluster_slots();
        let mut output = ReconcileOutput::default();
        let mut has_new_problem = false;
        let mut earlier_rollouts = Vec::new();

        decisions.sort_by_key(|decision| Some(&decision.spec.id) == self.last_started.as_ref());
        for StartDecision { spec, timing, mut admission } in decisions {
            let Some(before) = self.get(&spec.id).cloned() else { continue };
            let preflight = preflights.get(&spec.id);
            let is_status_only = preflight.is_some_and(|preflight| preflight.is_status_only);

            // While the cluster is full, its other upgrades wait for the cluster instead of for a slot.
            let busy = slots.wait(spec.rollout.max_concurrent_per_cluster);
            if let Some(busy) = &busy {
                admission.gates.retain(|gate| !gate.reason.is_queued());
                admission.gates.push(busy.clone());
            }
            // Which slot a queued upgrade lacks changes at every start, and is not worth a write for each of thousands.
            let lacks_only_slot =
                !admission.gates.is_empty() && admission.gates.iter().all(|gate| gate.reason.is_queued());
            if is_status_only && lacks_only_slot && is_queued(&before) {
                admission.gates = before.current_waits().to_vec();
            }
            if before.is_waiting() {
                output.schedule_changes_at = output.schedule_changes_at.into_iter().chain(timing.changes_at).min();
            }

            let mut observed_time = self.observed_times.remove(&spec.id).unwrap_or_default();
            let elapsed = observed_time.since_last_probe(took, now);
            let mut upgrade = Upgrade::clone(&before);
            super::apply_spec::update_wave(&mut upgrade, &spec);
            observed_time.count_stuck_time(&mut upgrade, elapsed, spec.rollout.defer_after);
            let mut action = NextAction::None;
            let mut next_probe = ProbeTiming::default();
            if upgrade.in_flight().is_some() {
                if admission.defer && upgrade.is_stuck() && !upgrade.is_unreachable_after_problem() {
                    upgrade.transition(UpgradeEvent::SlotChanged(SlotState::Deferred), now);
                }
            } else if let Some(preflight) = preflight {
                let context = DecisionContext {
                    rollout: &spec.rollout,
                    preflight,
                    timing: &timing,
                    admission: &admission,
                    store,
                    now,
                };
                action = decide(&mut upgrade, context, &mut new_id);
                if before.on_version().is_some() && upgrade.on_version().is_some() {
                    let sample =
                        upgraded_health::observe(&mut upgrade, &mut observed_time, context, elapsed, is_draining);
                    output.samples.extend(sample.map(|sample| (spec.id.clone(), sample)));
                }
                next_probe = probe_timing::next_probe(&upgrade, &observed_time, context, interval);
            }
            if next_probe.delay().is_some() {
                output.timings.insert(spec.id.clone(), next_probe);
            }
            if upgrade.on_version().is_some() || upgrade.is_stuck() {
                observed_time.expect_next_within(next_probe.delay().into_iter().chain(interval).min());
                self.observed_times.insert(spec.id.clone(), observed_time);
            }
            if let (NextAction::Follow(_), Some(busy)) = (&action, &busy) {
                upgrade.transition(UpgradeEvent::Blocked { waits: vec![busy.clone()], defer: false }, now);
            }
            has_new_problem |= (upgrade.counts_as_failure() && !before.counts_as_failure())
                || (upgrade.incident().is_some() && before.incident().is_none());
            output.changes.extend(self.replace(upgrade, now));

            if busy.is_some() || action == NextAction::None {
                continue;
            }
            if is_status_only {
                output.to_probe_again.push(spec.id);
                continue;
            }
            // Neither a rollback nor the end of another store's attempt waits for an earlier rollout.
            if let NextAction::Start(started) = &action
                && started.rollback().is_none()
                && started.orphan != Some(OrphanState::Finishing)
            {
                earlier_rollouts.extend(admission.earlier_in_cluster);
            }
            output.attempts.extend(self.begin_attempt(&spec.id, action, &mut output.changes, now));
            slots.attempts.push((spec.id, spec.rollout.max_concurrent_per_cluster));
        }
        // Admission may not know yet what this probe, or the probe before, has found out about an earlier rollout.
        let earlier_specs = self.specs.iter().filter(|spec| earlier_rollouts.contains(&spec.id.rollout));
        has_new_problem |=
            earlier_specs.filter_map(|spec| self.get(&spec.id)).any(|upgrade| !upgrade.is_done_for_later_rollouts());
        // The decisions were made before this probe found the new problem, so a start needs new decisions.
        if has_new_problem {
            output.postpone_starts();
        }
        output
    }

    fn cluster_slots(&self) -> ClusterSlots {
        let with_size = |upgrade: &Arc<Upgrade>| {
            let mut requested = self.requested.iter().flat_map(|specs| specs.iter());
            let spec = requested.find(|spec| spec.id.rollout == upgrade.id.rollout);
            (upgrade.id.clone(), upgrade.max_concurrent_in_cluster(spec.map(|spec| spec.rollout.as_ref())))
        };
        let attempts = self.in_flight().filter(|upgrade| !upgrade.has_released_slots()).map(with_size).collect();
        ClusterSlots { attempts, has_many_targets: self.has_many_targets() }
    }

    fn begin_attempt(
        &mut self,
        id: &UpgradeId,
        action: NextAction,
        changes: &mut Vec<Change>,
        now: Timestamp,
    ) -> Option<NextAttempt> {
        self.last_started = Some(id.clone());
        match action {
            NextAction::None => None,
            NextAction::Start(upgrade) => {
                let (upgrade, changes) = next_revision(self.get(id)?, *upgrade, now)?;
                Some(NextAttempt::Start(upgrade, changes))
            }
            NextAction::Follow(upgrade) => {
                changes.extend(self.replace(*upgrade, now));
                self.get(id).cloned().map(NextAttempt::Follow)
            }
        }
    }
}
