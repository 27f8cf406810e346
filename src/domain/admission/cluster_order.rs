//! `after` with the scope `cluster`: a cluster waits until the earlier rollouts are done in that cluster.
//!
//! The gate is always computed from the current state. Its last value is kept too, to keep blocked members out of the
//! queues, and to wake a cluster when its gate changes.

use std::collections::{BTreeSet, HashMap};

use super::{
    AdmissionState,
    run_index::{RunIndex, set_membership},
};
use crate::domain::{
    run::{Direction, Run, RunPhase},
    spec::after::earlier_in_cluster,
    types::{
        names::{ClusterName, RolloutName},
        wait::{Reason, Wait},
    },
    upgrade::{Omission, OnVersionCause, SoakRole, Upgrade, UpgradeState},
};

/// One run's part in the order within each cluster. Empty for a run that neither waits nor is waited for.
#[derive(Debug, Default)]
pub struct ClusterOrder {
    /// See [`earlier_in_cluster`].
    pub earlier: Vec<RolloutName>,
    /// Whether another rollout has this rollout in its `earlier`.
    is_awaited: bool,
    /// The positions of the run's members in each cluster.
    positions: HashMap<ClusterName, Vec<usize>>,
    /// The gate of each blocked cluster, as of the last review.
    pub gates: HashMap<ClusterName, Wait>,
    /// For an awaited run: its facts as of the last review.
    facts: Option<RunFacts>,
}

/// Everything about an earlier run as a whole that the gates depend on.
#[derive(Debug, PartialEq)]
struct RunFacts {
    has_removed_guards: bool,
    doubt: Option<&'static str>,
    has_canary: bool,
    passed_soaks: usize,
}

impl RunIndex {
    fn positions_in(&self, cluster: &ClusterName) -> &[usize] {
        self.order.positions.get(cluster).map_or(&[], Vec::as_slice)
    }

    /// Why nothing more may be built on this run's version, in any cluster. The text follows the rollout's name.
    fn doubt(&self, run: &Run) -> Option<&'static str> {
        match run.direction() {
            Direction::Forward if run.phase() == RunPhase::Halted => Some("is halted"),
            Direction::Forward if self.incident_block.is_some() => Some("has upgraded targets that are unhealthy"),
            Direction::Forward => None,
            Direction::Aborted(_) => Some("has been aborted"),
            Direction::RollingBack(_) => Some("is being rolled back"),
        }
    }

    /// A run with no target on its version may have a mistyped version or selector.
    fn has_canary(&self, run: &Run) -> bool {
        self.waves.iter().any(|wave| !wave.on_version.is_empty()) || run.waves.iter().any(|wave| wave.passed)
    }

    fn facts(&self, run: &Run) -> RunFacts {
        RunFacts {
            has_removed_guards: run.removed_guards.is_some(),
            doubt: self.doubt(run),
            has_canary: self.has_canary(run),
            passed_soaks: run.waves.iter().filter(|wave| wave.passed && !wave.soak.is_zero()).count(),
        }
    }

    /// Why later rollouts have to wait for the member at `position`, whose stored upgrade is `upgrade`.
    fn reason_to_wait_for(&self, position: usize, upgrade: Option<&Upgrade>, run: &Run) -> Option<String> {
        let member = &self.members[position];
        let name = &self.spec.name;
        let target = &member.id.target;
        let version = &self.spec.for_member(member).version;
        let is_current = |upgrade: &&Upgrade| {
            upgrade.run == self.run && upgrade.to == *version && !self.unprobed.contains(&position)
        };
        let Some(upgrade) = upgrade.filter(is_current) else {
            return Some(format!("rollout {name} has yet to bring {target} to {version} in this cluster"));
        };
        if !upgrade.is_done_for_later_rollouts() {
            return Some(unfinished_message(upgrade));
        }
        let wave = self.wave_of(position);
        let Some(on_version) = upgrade.on_version() else {
            if self.waves[wave].missed.contains(&position) {
                return Some(format!("an unfinished run of rollout {name} has left {target} ahead of {version}"));
            }
            if self.has_canary(run) {
                return None;
            }
            return Some(format!("rollout {name} has nothing to do here, and has no target on {version} anywhere yet"));
        };
        if let Some(doubt) = self.doubt(run) {
            return Some(format!("rollout {name} {doubt}"));
        }
        // Another upgrade in the cluster would disturb the soak, and make a rollback after a failed soak harder.
        let soaking = run.waves.get(wave).filter(|state| !state.soak.is_zero() && !state.passed)?;
        if on_version.soak_role == SoakRole::Excused {
            return None;
        }
        Some(format!("this cluster's wave {} of rollout {name} has to finish its soak first", soaking.name))
    }
}

/// Says what has become of an earlier rollout's upgrade that is not done.
fn unfinished_message(upgrade: &Upgrade) -> String {
    let name = &upgrade.id.rollout;
    let target = &upgrade.id.target;
    let version = &upgrade.to;
    let retry = format!("`fleetup retry {name} --cluster {}`", upgrade.id.cluster);
    match upgrade.state() {
        UpgradeState::OnVersion(on_version) if on_version.is_at_hop => {}
        UpgradeState::OnVersion(on_version)
            if on_version.how == OnVersionCause::Late && upgrade.counts_as_failure() =>
        {
            return format!("rollout {name} has upgraded {target} only after its deadline; {retry} verifies it");
        }
        UpgradeState::OnVersion(on_version) => {
            let state = if on_version.health.incident.is_some() { "unhealthy" } else { "not known to be healthy" };
            let cause = on_version.waits.first().map_or("", |wait| &wait.message);
            return format!("rollout {name} has {target} on {version}, but it is {state}: {cause}");
        }
        UpgradeState::Omitted { reason: Omission::Cancelled | Omission::Removed, .. } => {
            return format!("rollout {name} was stopped before it had upgraded {target} to {version} in this cluster");
        }
        UpgradeState::Omitted { .. } | UpgradeState::Failed(_) => {
            let phase = upgrade.phase();
            return format!("rollout {name} has left {target} as {phase} in this cluster; to try it again: {retry}");
        }
        UpgradeState::InFlight(_) | UpgradeState::RollbackWaiting { .. } if upgrade.has_failure() => {
            return format!("rollout {name} has failed on {target} in this cluster, or is rolling it back");
        }
        UpgradeState::Waiting(_) | UpgradeState::InFlight(_) | UpgradeState::RollbackWaiting { .. } => {}
    }
    format!("rollout {name} has yet to bring {target} to {version} in this cluster")
}

impl AdmissionState {
    /// Works out which rollouts wait for which. Call this once every rollout has its index.
    pub(super) fn index_cluster_order(&mut self) {
        let after_of =
            |name: &RolloutName| self.run_index(name).map(|index| index.spec.after.clone()).unwrap_or_default();
        let all_earlier: Vec<_> =
            self.indexes.iter().map(|index| earlier_in_cluster(&index.spec.name, after_of)).collect();
        let awaited: BTreeSet<_> = all_earlier.iter().flatten().cloned().collect();
        for (index, earlier) in self.indexes.iter_mut().zip(all_earlier) {
            let order = &mut index.order;
            order.is_awaited = awaited.contains(&index.spec.name);
            order.earlier = earlier;
            if order.is_awaited || !order.earlier.is_empty() {
                for (position, member) in index.members.iter().enumerate() {
                    order.positions.entry(member.id.cluster.clone()).or_default().push(position);
                }
            }
            order.gates.retain(|cluster, _| !order.earlier.is_empty() && order.positions.contains_key(cluster));
        }
    }

    /// Notes that the gates in the upgrade's cluster may have changed.
    pub(super) fn outdate_cluster_order(&mut self, upgrade: &Upgrade) {
        if self.run_index(&upgrade.id.rollout).is_some_and(|index| !index.order.positions.is_empty()) {
            self.order_outdated.insert(upgrade.id.cluster.clone());
        }
    }

    /// The gate of a run's members in `cluster`, for the first earlier rollout that is not done there.
    pub(super) fn cluster_order_gate(&self, index: &RunIndex, cluster: &ClusterName) -> Option<Wait> {
        let message = index.order.earlier.iter().find_map(|name| self.reason_to_wait_in(name, cluster))?;
        Some(Wait::new(Reason::WaitingForRollout, message))
    }

    fn reason_to_wait_in(&self, name: &RolloutName, cluster: &ClusterName) -> Option<String> {
        let earlier = self.run_index(name)?;
        let run = self.state.runs.get(name)?;
        // In both cases the fleet file may not say what its author meant, about this cluster or any other.
        if run.removed_guards.is_some() {
            return Some(format!("rollout {name} is paused, because it has lost a guard"));
        }
        if earlier.members.is_empty() {
            return Some(format!("rollout {name} selects no cluster; check its selector"));
        }
        earlier.positions_in(cluster).iter().find_map(|&position| {
            let upgrade = self.state.upgrades.get(&earlier.members[position].id);
            earlier.reason_to_wait_for(position, upgrade.map(AsRef::as_ref), run)
        })
    }

    /// Whether a later rollout would start in this upgrade's cluster if this upgrade let it.
    pub fn is_awaited_in_cluster(&self, upgrade: &Upgrade) -> bool {
        let mut later = self.indexes.iter().filter(|index| index.order.earlier.contains(&upgrade.id.rollout));
        later.any(|index| {
            index.positions_in(&upgrade.id.cluster).iter().any(|&position| {
                let stored = self.state.upgrades.get(&index.members[position].id);
                index.waves[index.wave_of(position)].gates.is_empty() && stored.is_some_and(|later| later.is_waiting())
            })
        })
    }

    /// Whether one of the upgrade's `holds` is a wait for an earlier rollout that the upgrade does not show yet. Its
    /// cluster has then been woken.
    pub fn has_new_cluster_gate(&self, upgrade: &Upgrade, holds: &[Wait]) -> bool {
        let gate = self.run_index(&upgrade.id.rollout).and_then(|index| index.order.gates.get(&upgrade.id.cluster));
        upgrade.is_waiting() && gate.is_some_and(|gate| holds.contains(gate) && !upgrade.current_waits().contains(gate))
    }

    /// Updates the kept gates of the clusters in which something has changed. Returns whether there was such a cluster.
    pub(super) fn update_cluster_order(&mut self) -> bool {
        let mut has_new_facts = false;
        for index in self.indexes.iter_mut().filter(|index| index.order.is_awaited) {
            let facts = self.state.runs.get(&index.spec.name).map(|run| index.facts(run));
            has_new_facts |= index.order.facts != facts;
            index.order.facts = facts;
        }
        if has_new_facts {
            self.order_outdated.extend(self.indexes.iter().flat_map(|index| index.order.positions.keys()).cloned());
        }
        let outdated = std::mem::take(&mut self.order_outdated);
        for rollout in 0..self.indexes.len() {
            if !self.indexes[rollout].order.earlier.is_empty() {
                for cluster in &outdated {
                    self.update_cluster_gate(rollout, cluster);
                }
            }
        }
        !outdated.is_empty()
    }

    fn update_cluster_gate(&mut self, rollout: usize, cluster: &ClusterName) {
        let positions = self.indexes[rollout].positions_in(cluster).to_vec();
        if positions.is_empty() {
            return;
        }
        let gate = self.cluster_order_gate(&self.indexes[rollout], cluster);
        let index = &mut self.indexes[rollout];
        let old_gate = match &gate {
            Some(gate) => index.order.gates.insert(cluster.clone(), gate.clone()),
            None => index.order.gates.remove(cluster),
        };
        for position in positions {
            let stored = self.state.upgrades.get(&index.members[position].id);
            let wave = index.wave_of(position);
            let wave = &mut index.waves[wave];
            let is_unfinished = wave.unfinished.contains(&position);
            if old_gate != gate && (is_unfinished || wave.to_catch_up.contains(&position)) {
                self.wake.to_refresh.insert(cluster.clone());
            }
            let is_idle = stored.is_none_or(|upgrade| upgrade.in_flight().is_none() && upgrade.rollback().is_none());
            set_membership(&mut wave.waiting_for_rollout, &position, gate.is_some() && is_unfinished && is_idle);
            index.set_queue(position, index.queue_keys.get(&position).cloned());
        }
    }
}

impl RunIndex {
    /// Set while every unfinished member of the wave waits for an earlier rollout in its cluster.
    pub(super) fn cluster_order_wait(&self, wave: usize) -> Option<Wait> {
        let members = &self.waves[wave];
        if members.unfinished.is_empty() || members.waiting_for_rollout.len() < members.unfinished.len() {
            return None;
        }
        let message = format!(
            "each remaining cluster of wave {} waits for an earlier rollout in that cluster; see `fleetup why CLUSTER`",
            self.spec.waves[wave].name
        );
        Some(Wait::new(Reason::WaitingForRollout, message))
    }
}
