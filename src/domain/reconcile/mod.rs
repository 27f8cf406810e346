//! One cluster's part of the state, and the one function that acts on a probe of it. The daemon, `plan`, the forecast
//! and the seeded model all call it. Every method returns the changes that bring the store up to date.

mod apply_spec;
mod decide;
mod observed_time;
mod pending;
pub mod preflight_result;
mod steer;
pub mod target_status;
#[cfg(test)]
mod tests;
mod unlisted;
mod upgraded;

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
    upgrade::{SlotState, Upgrade, UpgradeEvent},
};

/// What the clock and Admission say to one upgrade.
#[derive(Clone, Debug, Default)]
pub struct StartDecision {
    pub timing: ScheduleStatus,
    pub admission: GateStatus,
}

/// All that one probe of a cluster has brought.
pub struct ReconcileInput<'a> {
    /// An upgrade that has none is left as it is.
    pub preflights: &'a HashMap<UpgradeId, PreflightResult>,
    /// One for each entry.
    pub decisions: Vec<StartDecision>,
    /// From when the probe was due until now.
    pub took: Duration,
    /// The longest pause between two probes. `None` probes only when something is due.
    pub interval: Option<Duration>,
    pub store: &'a StoreId,
    pub now: Timestamp,
}

/// What follows from a probe.
#[derive(Debug, Default)]
pub struct ReconcileOutput {
    pub changes: Vec<Change>,
    /// One target of a cluster moves at a time.
    pub next: Option<NextAttempt>,
    /// For Admission's soak clocks.
    pub samples: Vec<(UpgradeId, SoakSample)>,
    /// An upgraded target has to be read whole within this time.
    pub read_within: Option<Duration>,
    /// A routine probe is due within this time, which is shorter than usual.
    pub probe_within: Option<Duration>,
    /// When a window, a freeze or `upgradeAt` next changes the answer to an upgrade that waits.
    pub schedule_changes_at: Option<Timestamp>,
}

/// The attempt that a probe leads to.
#[derive(Debug)]
pub enum NextAttempt {
    /// Admission has to allow and store these changes. Then [`ClusterReconciler::insert_stored`] the upgrade.
    Start(Arc<Upgrade>, Vec<Change>),
    /// It sets nothing moving, so it needs no admission, and is among the changes already.
    Follow(Arc<Upgrade>),
}

/// Keeps one cluster's upgrades in line with the fleet file and with what probes find.
#[derive(Debug)]
pub struct ClusterReconciler {
    cluster: ClusterState,
    is_stored: bool,
    upgrades: BTreeMap<UpgradeId, Arc<Upgrade>>,
    /// What the fleet file asks of this cluster. `None` until a file is in force.
    asked: Option<Arc<[UpgradeSpec]>>,
    /// The same, with a selector's entry replaced by one for each match.
    specs: Arc<[UpgradeSpec]>,
    timers: HashMap<UpgradeId, ObservedTime>,
    /// It goes to the back of the line, so that one which keeps being withdrawn holds no other up.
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
            asked: None,
            specs: Arc::default(),
            timers: HashMap::new(),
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

    /// The upgrade of each entry.
    pub fn listed(&self) -> impl Iterator<Item = &Arc<Upgrade>> {
        self.specs.iter().filter_map(|entry| self.get(&entry.id))
    }

    pub fn in_flight(&self) -> impl Iterator<Item = &Arc<Upgrade>> {
        self.upgrades.values().filter(|upgrade| upgrade.in_flight().is_some())
    }

    pub fn reconcile(&mut self, probe: ReconcileInput<'_>, mut new_id: impl FnMut() -> AttemptId) -> ReconcileOutput {
        let ReconcileInput { preflights: findings, decisions: clearances, took, interval, store, now } = probe;
        let moving = self.in_flight().find(|upgrade| !upgrade.is_parked());
        let is_draining =
            moving.and_then(|upgrade| upgrade.in_flight()).is_some_and(|it| it.policy.nature.whole_cluster);
        let mut busy_with = moving.map(|upgrade| upgrade.id.clone());
        let mut reconciled = ReconcileOutput::default();
        let mut has_bad_news = false;

        let entries = self.specs.clone();
        let mut cases: Vec<_> = entries.iter().zip(clearances).collect();
        cases.sort_by_key(|(entry, _)| Some(&entry.id) == self.last_started.as_ref());
        for (entry, StartDecision { timing, admission: mut answer }) in cases {
            let Some(before) = self.get(&entry.id).cloned() else { continue };
            let busy = busy_with.as_ref().map(|UpgradeId { rollout, target, .. }| {
                Wait::new(Reason::ClusterBusy, format!("rollout {rollout} is moving {target} in this cluster"))
            });
            if let Some(busy) = &busy {
                answer.gates.retain(|gate| !gate.reason.is_queued());
                answer.gates.push(busy.clone());
            }
            if before.is_waiting() {
                reconciled.schedule_changes_at = earliest(reconciled.schedule_changes_at, timing.changes_at);
            }

            let mut timer = self.timers.remove(&entry.id).unwrap_or_default();
            let elapsed = timer.lap(took, now);
            let mut upgrade = Upgrade::clone(&before);
            timer.count_stuck_time(&mut upgrade, elapsed, entry.rollout.defer_after);
            let mut action = NextAction::None;
            if upgrade.in_flight().is_some() {
                if answer.defer && upgrade.is_stuck() {
                    upgrade.transition(UpgradeEvent::SlotChanged(SlotState::Deferred), now);
                }
            } else if let Some(finding) = findings.get(&entry.id) {
                let situation = DecisionContext {
                    rollout: &entry.rollout,
                    preflight: finding,
                    timing: &timing,
                    admission: &answer,
                    store,
                    now,
                };
                action = decide(&mut upgrade, situation, &mut new_id);
                if before.arrived().is_some() && upgrade.arrived().is_some() {
                    let observed = upgraded::observe(&mut upgrade, &mut timer, situation, elapsed, is_draining);
                    reconciled.samples.extend(observed.sample.map(|sample| (entry.id.clone(), sample)));
                }
                if upgrade.arrived().is_some() {
                    let pace = upgraded::pace(&upgrade, &timer, situation, interval);
                    reconciled.read_within = earliest(reconciled.read_within, pace.read_within);
                    reconciled.probe_within = earliest(reconciled.probe_within, pace.probe_within);
                }
            }
            if upgrade.arrived().is_some() || upgrade.is_stuck() {
                self.timers.insert(entry.id.clone(), timer);
            }
            if let (NextAction::Follow(_), Some(busy)) = (&action, &busy) {
                upgrade.transition(UpgradeEvent::Blocked { waits: vec![busy.clone()], defer: false }, now);
            }
            has_bad_news |= (upgrade.counts_as_failure() && !before.counts_as_failure())
                || (upgrade.incident().is_some() && before.incident().is_none());
            reconciled.changes.extend(self.replace(upgrade, now));

            if busy.is_none() && action != NextAction::None {
                reconciled.next = self.begin(&entry.id, action, &mut reconciled.changes, now);
                busy_with = Some(entry.id.clone());
            }
        }
        // The clearances are older than what this probe has found, so a start needs new ones.
        if has_bad_news && matches!(reconciled.next, Some(NextAttempt::Start(..))) {
            reconciled.next = None;
            reconciled.probe_within = Some(Duration::ZERO);
        }
        let pause = earliest(earliest(reconciled.read_within, reconciled.probe_within), interval);
        for timer in self.timers.values_mut() {
            timer.expect_next_within(pause);
        }
        reconciled
    }

    fn begin(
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

    /// Takes an upgrade that Admission has stored.
    pub fn insert_stored(&mut self, upgrade: Arc<Upgrade>) {
        self.upgrades.insert(upgrade.id.clone(), upgrade);
    }

    /// If the event ends an attempt, the target joins the run that has been waiting for that.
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
        cluster_changes(std::mem::replace(&mut self.is_stored, true).then_some(&before), &self.cluster, now)
    }

    fn edit(&mut self, id: &UpgradeId, now: Timestamp, edit: impl FnOnce(&mut Upgrade)) -> Vec<Change> {
        let Some(before) = self.upgrades.get(id) else { return Vec::new() };
        let mut after = Upgrade::clone(before);
        edit(&mut after);
        if after.arrived().is_none() && !after.is_stuck() {
            self.timers.remove(id);
        }
        self.replace(after, now)
    }

    fn replace(&mut self, mut after: Upgrade, now: Timestamp) -> Vec<Change> {
        let Some(before) = self.upgrades.get_mut(&after.id) else { return Vec::new() };
        let changes = upgrade_changes(before, &mut after, now);
        if !changes.is_empty() {
            *before = Arc::new(after);
        }
        changes
    }
}
