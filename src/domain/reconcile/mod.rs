//! One cluster's share of the state, and [`ClusterReconciler::reconcile`], which acts on a probe of that cluster. The
//! daemon, `plan`, the forecast and the seeded model all call that one function. Every method that changes state
//! returns the changes that have to be stored.

mod apply_spec;
mod decide;
mod identity;
mod observed_time;
mod orphan;
pub mod preflight_result;
mod probe_timing;
mod start;
mod steer;
pub mod target_status;
#[cfg(test)]
mod tests;
mod unlisted;
mod upgraded_health;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

pub use self::decide::{DecisionContext, NextAction, decide};
use self::{observed_time::ObservedTime, preflight_result::PreflightResult};
use super::{
    admission::{GateStatus, SoakSample},
    events::{
        change::{Change, cluster_changes, upgrade_changes},
        state::{ClusterState, State},
    },
    schedule::ScheduleStatus,
    spec::fleet::UpgradeSpec,
    types::{
        names::{AttemptId, ClusterName, StoreId, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{SlotState, Upgrade, UpgradeEvent, orphan::OrphanState},
};

/// Whether the schedule and Admission allow one upgrade to start.
#[derive(Clone, Debug, Default)]
pub struct StartDecision {
    pub timing: ScheduleStatus,
    pub admission: GateStatus,
}

/// The results of one probe of a cluster.
pub struct ReconcileInput<'a> {
    /// An upgrade without a preflight result is left unchanged.
    pub preflights: &'a HashMap<UpgradeId, PreflightResult>,
    /// One decision for each of [`ClusterReconciler::specs`], in the same order.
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
    /// At most one attempt, because only one target of a cluster is upgraded at a time.
    pub next: Option<NextAttempt>,
    /// Samples for Admission's soak clocks.
    pub samples: Vec<(UpgradeId, SoakSample)>,
    /// An upgraded target has to be read in full within this time.
    pub read_within: Option<Duration>,
    /// A routine probe is due within this time, which is shorter than usual.
    pub probe_within: Option<Duration>,
    /// When a window, a freeze or `upgradeAt` next changes the decision for a waiting upgrade.
    pub schedule_changes_at: Option<Timestamp>,
}

/// The attempt that a probe leads to.
#[derive(Debug)]
pub enum NextAttempt {
    /// Admission has to allow and store these changes. Then pass the upgrade to [`ClusterReconciler::insert_stored`].
    Start(Arc<Upgrade>, Vec<Change>),
    /// The attempt starts no version change, so it needs no admission and is among the changes already.
    Follow(Arc<Upgrade>),
}

/// Keeps one cluster's upgrades in line with the fleet file and with the results of probes.
#[derive(Debug)]
pub struct ClusterReconciler {
    cluster: ClusterState,
    /// Whether the store has a row for `cluster`.
    is_stored: bool,
    upgrades: BTreeMap<UpgradeId, Arc<Upgrade>>,
    /// The upgrades that the fleet file asks for in this cluster. `None` until a fleet file is in force.
    requested: Option<Arc<[UpgradeSpec]>>,
    /// The requested upgrades, with each selector placeholder replaced by one spec for each match.
    specs: Arc<[UpgradeSpec]>,
    observed_times: HashMap<UpgradeId, ObservedTime>,
    /// This upgrade is considered last, so that an attempt which keeps being withdrawn does not block the others.
    last_started: Option<UpgradeId>,
}

fn earliest<T: Ord>(known: Option<T>, other: Option<T>) -> Option<T> {
    known.into_iter().chain(other).min()
}

impl ClusterReconciler {
    pub fn new(name: ClusterName, mut stored: State) -> Self {
        let cluster = stored.clusters.remove(&name).map(Arc::unwrap_or_clone);
        Self {
            is_stored: cluster.is_some(),
            cluster: cluster.unwrap_or_else(|| ClusterState::new(name)),
            upgrades: stored.upgrades,
            requested: None,
            specs: Arc::default(),
            observed_times: HashMap::new(),
            last_started: None,
        }
    }

    pub fn cluster(&self) -> &ClusterState {
        &self.cluster
    }

    pub fn specs(&self) -> &Arc<[UpgradeSpec]> {
        &self.specs
    }

    pub fn get(&self, id: &UpgradeId) -> Option<&Arc<Upgrade>> {
        self.upgrades.get(id)
    }

    /// The upgrade of each spec.
    pub fn listed(&self) -> impl Iterator<Item = &Arc<Upgrade>> {
        self.specs.iter().filter_map(|spec| self.get(&spec.id))
    }

    pub fn in_flight(&self) -> impl Iterator<Item = &Arc<Upgrade>> {
        self.upgrades.values().filter(|upgrade| upgrade.in_flight().is_some())
    }

    /// Updates every upgrade from the results of one probe, and picks at most one attempt to begin.
    pub fn reconcile(&mut self, input: ReconcileInput<'_>, mut new_id: impl FnMut() -> AttemptId) -> ReconcileOutput {
        let ReconcileInput { preflights, decisions, took, interval, store, now } = input;
        let active_upgrade = self.in_flight().find(|upgrade| !upgrade.has_released_slots());
        let is_draining = active_upgrade
            .and_then(|upgrade| upgrade.in_flight())
            .is_some_and(|attempt| attempt.policy.capabilities.whole_cluster);
        let mut busy_with = active_upgrade.map(|upgrade| upgrade.id.clone());
        let mut output = ReconcileOutput::default();
        let mut has_new_problem = false;
        let mut earlier_rollouts = Vec::new();

        let specs = self.specs.clone();
        let mut cases: Vec<_> = specs.iter().zip(decisions).collect();
        cases.sort_by_key(|(spec, _)| Some(&spec.id) == self.last_started.as_ref());
        for (spec, StartDecision { timing, mut admission }) in cases {
            let Some(before) = self.get(&spec.id).cloned() else { continue };

            // While one target of the cluster is being upgraded, the others wait for that upgrade instead of for a
            // slot.
            let busy = busy_with.as_ref().map(|UpgradeId { rollout, target, .. }| {
                Wait::new(
                    Reason::ClusterBusy,
                    format!("rollout {rollout} is changing the version of {target} in this cluster"),
                )
            });
            if let Some(busy) = &busy {
                admission.gates.retain(|gate| !gate.reason.is_queued());
                admission.gates.push(busy.clone());
            }
            if before.is_waiting() {
                output.schedule_changes_at = earliest(output.schedule_changes_at, timing.changes_at);
            }

            let mut observed_time = self.observed_times.remove(&spec.id).unwrap_or_default();
            let elapsed = observed_time.since_last_probe(took, now);
            let mut upgrade = Upgrade::clone(&before);
            observed_time.count_stuck_time(&mut upgrade, elapsed, spec.rollout.defer_after);
            let mut action = NextAction::None;
            if upgrade.in_flight().is_some() {
                if admission.defer && upgrade.is_stuck() {
                    upgrade.transition(UpgradeEvent::SlotChanged(SlotState::Deferred), now);
                }
            } else if let Some(preflight) = preflights.get(&spec.id) {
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
                    if let Some(sample) = sample {
                        output.samples.push((spec.id.clone(), sample));
                    }
                }
                if upgrade.on_version().is_some() {
                    let next_probe = probe_timing::next_probe(&upgrade, &observed_time, context, interval);
                    output.read_within = earliest(output.read_within, next_probe.read_within);
                    output.probe_within = earliest(output.probe_within, next_probe.probe_within);
                }
            }
            if upgrade.on_version().is_some() || upgrade.is_stuck() {
                self.observed_times.insert(spec.id.clone(), observed_time);
            }
            if let (NextAction::Follow(_), Some(busy)) = (&action, &busy) {
                upgrade.transition(UpgradeEvent::Blocked { waits: vec![busy.clone()], defer: false }, now);
            }
            has_new_problem |= (upgrade.counts_as_failure() && !before.counts_as_failure())
                || (upgrade.incident().is_some() && before.incident().is_none());
            output.changes.extend(self.replace(upgrade, now));

            if busy.is_none() && action != NextAction::None {
                // Neither a rollback nor the end of another store's attempt waits for an earlier rollout.
                if let NextAction::Start(started) = &action
                    && started.rollback().is_none()
                    && started.orphan != Some(OrphanState::Finishing)
                {
                    earlier_rollouts = admission.earlier_in_cluster;
                }
                output.next = self.begin_attempt(&spec.id, action, &mut output.changes, now);
                busy_with = Some(spec.id.clone());
            }
        }
        // Admission may not know yet what this probe, or the probe before, has found out about an earlier rollout.
        has_new_problem |= self
            .listed()
            .any(|upgrade| earlier_rollouts.contains(&upgrade.id.rollout) && !upgrade.is_done_for_later_rollouts());
        // The decisions were made before this probe found the new problem, so a start needs new decisions.
        if has_new_problem && matches!(output.next, Some(NextAttempt::Start(..))) {
            output.next = None;
            output.probe_within = Some(Duration::ZERO);
        }
        let delay = earliest(earliest(output.read_within, output.probe_within), interval);
        for observed_time in self.observed_times.values_mut() {
            observed_time.expect_next_within(delay);
        }
        output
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
            NextAction::Start(mut upgrade) => {
                let changes = upgrade_changes(self.get(id)?, &mut upgrade, now);
                Some(NextAttempt::Start(Arc::new(*upgrade), changes))
            }
            NextAction::Follow(upgrade) => {
                changes.extend(self.replace(*upgrade, now));
                self.get(id).cloned().map(NextAttempt::Follow)
            }
        }
    }

    /// Inserts an upgrade that Admission has stored.
    pub fn insert_stored(&mut self, upgrade: Arc<Upgrade>) {
        self.upgrades.insert(upgrade.id.clone(), upgrade);
    }

    /// Applies an event to an upgrade. If the event ends an attempt, the target joins any newer run that was waiting
    /// for that end.
    pub fn transition(&mut self, id: &UpgradeId, event: UpgradeEvent, now: Timestamp) -> Vec<Change> {
        let mut changes = self.edit(id, now, |upgrade| upgrade.transition(event, now));
        if self.get(id).is_some_and(|upgrade| upgrade.in_flight().is_none()) {
            changes.extend(self.sync_upgrades(now));
        }
        changes
    }

    pub fn edit_cluster(&mut self, now: Timestamp, edit: impl FnOnce(&mut ClusterState)) -> Vec<Change> {
        let before = self.cluster.clone();
        edit(&mut self.cluster);
        let stored = self.is_stored.then_some(&before);
        self.is_stored = true;
        cluster_changes(stored, &self.cluster, now)
    }

    fn edit(&mut self, id: &UpgradeId, now: Timestamp, edit: impl FnOnce(&mut Upgrade)) -> Vec<Change> {
        let Some(before) = self.upgrades.get(id) else { return Vec::new() };
        let mut after = Upgrade::clone(before);
        edit(&mut after);
        if after.on_version().is_none() && !after.is_stuck() {
            self.observed_times.remove(id);
        }
        self.replace(after, now)
    }

    /// Replaces an upgrade with its new value, and returns the changes to store.
    fn replace(&mut self, mut after: Upgrade, now: Timestamp) -> Vec<Change> {
        let Some(before) = self.upgrades.get_mut(&after.id) else { return Vec::new() };
        let changes = upgrade_changes(before, &mut after, now);
        if !changes.is_empty() {
            *before = Arc::new(after);
        }
        changes
    }
}
