//! Admission: which upgrades may start, which upgrade is next, and which phase each run and wave is in.
//!
//! [`AdmissionState`] is derived from the fleet file and the store, so a restart loses only the running clocks.
//! A *member* is a target that a rollout selects. A *gate* is a [`Wait`](super::types::wait::Wait) that blocks a start.
//!
//! | Question | Module |
//! |---|---|
//! | May this upgrade start? | `gates`; windows and freezes are in [`super::schedule`] |
//! | May this attempt in flight continue? | `in_flight` |
//! | Which upgrade gets a free slot? | `queue`, `slots` |
//! | When does a wave open and pass? | `waves`, and `hops` for a rollout with `via` |
//! | Why does an override's version wait for a canary? | `override_versions` |
//! | Why has a soak paused or restarted? | `soak` |
//! | When does a wave go on without a cluster? | `deferral` |
//! | Why is a run held, halted or complete? | `run_status`, `incidents`, `rollout_order`, `conflicts` |
//! | Which earlier rollout does a cluster wait for? | `rollout_order`, and `cluster_order` for the scope `cluster` |
//! | Why does a run wait for an image? | `pinned_images` |
//! | When does `follow` start the next run, and what does `blocked` stop? | `follow`, `blocked` |
//! | What does an edit of the fleet file do? | `load`, `removed_guards`, `renames` |
//! | How do stored upgrades get here? | `apply_changes`, `run_index` |

mod apply_changes;
mod blocked;
mod cluster_order;
#[cfg(test)]
mod cluster_order_tests;
mod conflicts;
mod deferral;
mod follow;
mod gates;
mod hops;
mod in_flight;
mod incidents;
mod load;
mod override_versions;
mod pinned_images;
mod queue;
mod removed_guards;
mod renames;
mod review;
mod rollout_order;
mod run_index;
mod run_status;
mod slots;
mod soak;
#[cfg(test)]
mod tests;
mod waves;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use self::{
    conflicts::TargetWriters, rollout_order::has_passed_all_waves, run_index::RunIndex, slots::Slots,
    waves::ReviewContext,
};
pub use self::{
    gates::{GateQuery, GateStatus},
    in_flight::{Activity, Decision},
    review::{ReviewMember, ReviewStatus},
    soak::SoakSample,
};
use super::{
    events::{
        change::{Change, run_changes},
        state::State,
    },
    follow::UpdateGraph,
    run::Run,
    schedule::time_after,
    spec::fleet::FleetSpec,
    types::{
        names::{ClusterName, RolloutName, SourceId, UpgradeId},
        wait::Reason,
    },
};

/// How long starts wait for the first probe of every member, because a first probe may reveal a failure.
const INITIAL_SYNC_TIMEOUT: Duration = Duration::from_secs(5);

/// Everything that admission decides from: the stored state, the fleet spec, and indexes over both.
#[derive(Debug, Default)]
pub struct AdmissionState {
    state: State,
    fleet: Arc<FleetSpec>,
    /// One index for each rollout of the fleet file, in the order in which the rollouts get slots.
    indexes: Vec<RunIndex>,
    slots: Slots,
    writers: TargetWriters,
    /// The upgrades that a person has skipped, and that the fleet file no longer lists.
    unlisted_skips: BTreeSet<UpgradeId>,
    /// The clusters whose gates [`Self::update_cluster_order`] has to update.
    order_outdated: BTreeSet<ClusterName>,
    /// Set while starts wait for the first probe of every member.
    initial_sync_deadline: Option<Timestamp>,
    /// Some member has never been probed, so its target may turn out to be the target of another member too.
    has_new_members: bool,
    /// A selector has matched other targets than `indexes` has.
    has_new_matches: bool,
    /// While this is set, no slot is reserved for any upgrade.
    pub starts_blocked: bool,
    /// For each attempt that its run or the fleet file no longer wants: since when its cluster has been unreachable.
    unreachable_since: HashMap<UpgradeId, Timestamp>,
    /// The sources whose latest read by this process has succeeded, each with its update graph if it has one.
    current_sources: HashMap<SourceId, Option<Arc<UpdateGraph>>>,
    follows_reviewed_at: Option<Timestamp>,
    /// The next [`Self::review`] returns these clusters.
    wake: ClustersToWake,
    /// The next [`Self::review`] returns these changes.
    unsaved_changes: Vec<Change>,
}

/// The result of [`AdmissionState::review`]: changes to store, and clusters to wake.
#[derive(Debug, Default)]
pub struct Review {
    pub changes: Vec<Change>,
    pub wake: ClustersToWake,
}

/// The clusters that need a probe because a decision about them has changed.
#[derive(Debug, Default)]
pub struct ClustersToWake {
    /// Slots have been reserved for these upgrades, which may start.
    pub reserved: BTreeSet<UpgradeId>,
    /// These clusters have something else to do, such as to begin a soak.
    pub to_reconcile: BTreeSet<ClusterName>,
    /// These clusters only have to update the reason for which they wait.
    pub to_refresh: BTreeSet<ClusterName>,
}

impl ClustersToWake {
    pub fn is_empty(&self) -> bool {
        self.reserved.is_empty() && self.to_reconcile.is_empty() && self.to_refresh.is_empty()
    }

    /// The clusters that have an upgrade to start, or something else to do.
    pub fn with_work(&self) -> BTreeSet<&ClusterName> {
        self.reserved.iter().map(|id| &id.cluster).chain(&self.to_reconcile).collect()
    }
}

impl AdmissionState {
    pub fn new(state: State) -> Self {
        Self { state, ..Self::default() }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn into_state(self) -> State {
        self.state
    }

    fn run_index(&self, rollout: &RolloutName) -> Option<&RunIndex> {
        self.indexes.iter().find(|index| index.spec.name == *rollout)
    }

    fn run_index_mut(&mut self, rollout: &RolloutName) -> Option<&mut RunIndex> {
        self.indexes.iter_mut().find(|index| index.spec.name == *rollout)
    }

    /// Advances every run, defers the members that have been stuck for too long, and reserves the free slots.
    pub fn review(&mut self, now: Timestamp) -> Review {
        let before = self.state.runs.clone();
        self.advance_runs(now);
        self.defer_stuck_members(now);
        self.review_follows(now);
        self.reserve_slots(now);
        let mut changes = std::mem::take(&mut self.unsaved_changes);
        for run in self.state.runs.values() {
            changes.extend(run_changes(before.get(&run.rollout), run, now));
        }
        Review { changes, wake: std::mem::take(&mut self.wake) }
    }

    /// The next time at which a review will decide something new, if nothing else happens before.
    pub fn next_change(&self) -> Option<Timestamp> {
        [self.next_queue_opening(), self.next_deferral(), self.initial_sync_deadline].into_iter().flatten().min()
    }

    /// A run that advances may unblock a run that comes `after` it, so this repeats until no run changes.
    fn advance_runs(&mut self, now: Timestamp) {
        for _ in 0..=self.indexes.len() {
            let mut has_changed = false;
            for rollout in 0..self.indexes.len() {
                has_changed |= self.advance_run(rollout, now);
            }
            has_changed |= self.update_cluster_order();
            if !has_changed {
                break;
            }
        }
    }

    /// Advances the run of `self.indexes[rollout]`. Returns whether the runs need another pass.
    fn advance_run(&mut self, rollout: usize, now: Timestamp) -> bool {
        let spec = &self.indexes[rollout].spec;
        let is_discovering = spec.pending_discovery.as_ref().is_some_and(|wait| wait.reason == Reason::InProgress);
        let lacks_version = spec.follows.iter().any(|follow| follow.in_force.is_none());
        let context = ReviewContext {
            fleet_pause: self.state.fleet_pause(),
            earlier_rollout: self.wait_for_rollouts(&spec.after),
            blocked: self.blocked_halt(&self.indexes[rollout]),
            is_awaited: self.is_awaited(&spec.name),
            may_lack_members: (self.has_new_matches && spec.has_target_selector) || is_discovering || lacks_version,
        };
        let Some(run) = self.state.runs.get_mut(&spec.name) else { return false };
        let index = &mut self.indexes[rollout];
        let progress = |run: &Run, index: &RunIndex| {
            // A wave that passes ends its probation, and its incidents then count by another rule.
            let passed_waves = run.waves.iter().filter(|wave| wave.passed).count();
            (has_passed_all_waves(run), passed_waves, index.incident_block.is_some())
        };
        let before = progress(run, index);
        index.review(run, context, now, &mut self.wake);
        before != progress(run, index)
    }

    /// Whether every member has been probed by now, or the initial sync has run out of time.
    fn is_initial_sync_ending(&self, now: Timestamp) -> bool {
        self.initial_sync_deadline
            .is_some_and(|deadline| deadline <= now || self.indexes.iter().all(|index| index.unprobed.is_empty()))
    }

    /// Restarts the timeout of the initial sync, if the initial sync is still running.
    fn extend_initial_sync(&mut self, now: Timestamp) {
        if let Some(deadline) = &mut self.initial_sync_deadline {
            *deadline = time_after(now, INITIAL_SYNC_TIMEOUT);
        }
    }

    /// Call this when the wall clock has been set. The jump must not count as elapsed time, and every timer is wrong.
    pub fn handle_clock_jump(&mut self, now: Timestamp) {
        self.extend_initial_sync(now);
        self.unreachable_since.clear();
        self.slots.renew_all_reservations(now);
        for index in &mut self.indexes {
            for wave in &mut index.waves {
                for since in wave.stuck_since.values_mut() {
                    *since = now;
                }
                wave.clocks_mut().pause();
            }
            self.wake.to_refresh.extend(index.members.iter().map(|member| member.id.cluster.clone()));
        }
    }

    /// Approves every wave, for a forecast. A forecast sees every cluster at once, so this ends the initial sync too.
    pub fn assume_approvals(&mut self) {
        self.initial_sync_deadline = None;
        for wave in self.state.runs.values_mut().flat_map(|run| &mut run.waves) {
            wave.approved = true;
        }
    }
}
