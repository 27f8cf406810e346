//! Whether an upgrade may start: the gates of its wave, its own gates, and its slots.

use jiff::Timestamp;

use super::{AdmissionState, run_index::RunIndex, slots::WAITING_FOR_SLOT, soak::SoakClock};
use crate::domain::{
    run::{Direction, Probation, Run, RunPhase, WaveState},
    schedule::Operation,
    types::{
        names::{RolloutName, RunNumber, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{
        Omission, Upgrade,
        grounds::StartGrounds,
        orphan::{OrphanPause, OrphanState},
    },
};

/// Asks admission for the [`GateStatus`] of one upgrade.
#[derive(Clone, Debug)]
pub struct GateQuery {
    pub id: UpgradeId,
    pub run: RunNumber,
    pub operation: Operation,
}

/// Everything that the reconciler needs to know from admission about one upgrade.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GateStatus {
    /// The reasons why the upgrade may not start. Empty if the upgrade may start.
    pub gates: Vec<Wait>,
    /// When the upgrade's wave opened, or left its last hop. `startWithin` counts from this time.
    pub opened_at: Option<Timestamp>,
    pub direction: Direction,
    /// The upgrade is to be deferred, if it is still stuck.
    pub defer: bool,
    /// The upgrade waits at a hop that its wave has passed.
    pub may_leave_hop: bool,
    pub probation: Probation,
    /// Set while the wave soaks and this target counts in the soak.
    pub soak: Option<SoakClock>,
    /// More clusters are about to take the version, so a fault of this target has to be noticed quickly.
    pub has_queued_upgrades: bool,
    /// Set if a person has skipped this target under an earlier name of its cluster or rollout.
    pub inherited_skip: Option<Wait>,
    /// The rollouts that this upgrade waits for within its cluster.
    pub earlier_in_cluster: Vec<RolloutName>,
    /// A later rollout waits for this upgrade within its cluster, and so needs to know the target's health.
    pub is_awaited_in_cluster: bool,
    /// The version that fleetup last gave the target is blocked, or has halted an earlier run.
    pub has_bad_version: bool,
    /// Other clusters read the same value in Git.
    pub shares_value: bool,
    /// What admission knows of the grounds for a start.
    pub grounds: StartGrounds,
}

impl AdmissionState {
    /// The index of the run and the member's position there. `None` if the fleet file does not ask for the upgrade in
    /// that run.
    pub(super) fn find_member(&self, id: &UpgradeId, run: RunNumber) -> Option<(&RunIndex, usize)> {
        let index = self.run_index(&id.rollout).filter(|index| index.run == run)?;
        Some((index, *index.positions.get(id)?))
    }

    pub fn query_gates(&self, query: GateQuery) -> GateStatus {
        let GateQuery { id, run, operation } = query;
        let Some((index, position)) = self.find_member(&id, run) else {
            return GateStatus { gates: vec![self.non_member_gate(&id, run)], ..GateStatus::default() };
        };
        let upgrade =
            self.state.upgrades.get(&id).filter(|upgrade| upgrade.run == run && upgrade.operation() == operation);
        let gates = match upgrade {
            Some(upgrade) => self.start_gates(upgrade),
            // Admission has not received this state of the upgrade yet, so no slot can be reserved for it.
            None => {
                let mut gates = self.holds(&id, run, operation).unwrap_or_default();
                gates.push(Wait::new(Reason::WaitingForSlot, WAITING_FOR_SLOT));
                gates
            }
        };

        let run = &self.state.runs[&id.rollout];
        let wave = index.wave_of(position);
        let wave_index = &index.waves[wave];
        let wave_state = run.waves.get(wave);
        let next_hop = upgrade
            .map_or(0, |upgrade| upgrade.path.hop_index(&index.spec.via) + usize::from(upgrade.is_waiting_at_hop()));
        let mut opened_at = if next_hop <= wave_index.current_hop { opened_at(index, wave, wave_state) } else { None };
        if !index.order.earlier.is_empty() {
            opened_at = opened_in_cluster_at(opened_at, upgrade.map(AsRef::as_ref), &gates);
        }
        let soak = match wave_state {
            Some(state) if wave_index.is_soaking => wave_index.clocks().read(&id, state.soak),
            Some(_) | None => None,
        };
        GateStatus {
            gates,
            opened_at,
            direction: run.direction(),
            defer: wave_index.deferred.contains(&position),
            may_leave_hop: upgrade.is_some_and(|upgrade| upgrade.is_waiting_at_hop() && self.may_leave_hop(upgrade)),
            probation: wave_state.map(WaveState::probation).unwrap_or_default(),
            soak,
            has_queued_upgrades: run.phase() == RunPhase::Progressing && !index.queue_keys.is_empty(),
            inherited_skip: upgrade.and_then(|upgrade| self.inherited_skip(upgrade)),
            earlier_in_cluster: index.order.earlier.clone(),
            is_awaited_in_cluster: upgrade.is_some_and(|upgrade| self.is_awaited_in_cluster(upgrade)),
            has_bad_version: self.is_set_to_bad_version(index, &id),
            shares_value: index.spec.value_group(&id.cluster).is_some(),
            grounds: self.start_grounds(run, wave),
        }
    }

    fn start_grounds(&self, run: &Run, wave: usize) -> StartGrounds {
        let mut approvals = Vec::new();
        for state in run.waves.iter().take(wave + 1) {
            let counted = state.approvers.counted(&state.approvals);
            approvals.extend(counted.map(|approval| (state.name.clone(), approval.note.clone())));
        }
        StartGrounds {
            wave: run.waves.get(wave).map(|state| state.name.clone()),
            approvals,
            exemption: run.exempt.clone(),
            commit: self.fleet.commit.clone(),
            ..StartGrounds::default()
        }
    }

    fn non_member_gate(&self, id: &UpgradeId, run: RunNumber) -> Wait {
        if self.run_index(&id.rollout).is_some_and(|index| index.run == run && index.spec.has_target_selector) {
            Wait::new(Reason::InProgress, "the driver's selector has just matched this target")
        } else {
            Wait::not_in_fleet_file()
        }
    }

    /// Every gate of the upgrade, slots included. A listed upgrade has no gate only if slots are reserved for it,
    /// or if its attempt is already stored.
    pub fn start_gates(&self, upgrade: &Upgrade) -> Vec<Wait> {
        let id = &upgrade.id;
        let Some(mut gates) = self.holds(id, upgrade.run, upgrade.operation()) else {
            return vec![Wait::not_in_fleet_file()];
        };
        if self.orphan_holds(upgrade).is_some() {
            return gates;
        }
        // An upgrade that the fleet file does not list is in no queue, so it never gets a reservation.
        let has_turn = !upgrade.listed
            || self.slots.is_reserved(id)
            || self.state.upgrades.get(id).is_some_and(|stored| stored.in_flight().is_some());
        if let Some(gate) = self.slot_gate(upgrade) {
            gates.push(gate);
        } else if !has_turn {
            gates.push(Wait::new(Reason::WaitingForSlot, WAITING_FOR_SLOT));
        }
        gates
    }

    /// Every gate of the upgrade except slots. `None` if the fleet file does not ask for the upgrade.
    pub fn holds(&self, id: &UpgradeId, run: RunNumber, operation: Operation) -> Option<Vec<Wait>> {
        let upgrade = self.state.upgrades.get(id);
        let Some((index, position)) = self.find_member(id, run) else {
            let is_unlisted_rollback =
                upgrade.is_some_and(|upgrade| upgrade.is_held_unlisted() && upgrade.rollback().is_some());
            return is_unlisted_rollback.then(|| self.state.kill_switch().into_iter().collect());
        };
        if let Some(holds) = upgrade.and_then(|upgrade| self.orphan_holds(upgrade)) {
            return Some(holds);
        }
        let wave = &index.waves[index.wave_of(position)];
        let mut holds = match operation {
            Operation::Upgrade => wave.gates.clone(),
            Operation::ManualRollback => wave.rollback_gate.iter().cloned().collect(),
            Operation::UrgentRollback => Vec::new(),
        };
        // A member that lacks an image has a blocker of its own, which says more than the gate.
        if index.awaiting_image.contains(&position) {
            holds.retain(|hold| hold.reason != Reason::WaitingForImage);
        }
        match upgrade.and_then(|upgrade| self.member_gate(index, upgrade)) {
            Some(gate) if gate.reason == Reason::Conflict => holds.insert(0, gate),
            Some(gate) if holds.iter().all(|hold| hold.reason != gate.reason) => holds.push(gate),
            Some(_) | None => {}
        }
        Some(holds)
    }

    /// The gate that blocks only this member, and not its whole wave.
    pub(super) fn member_gate(&self, index: &RunIndex, upgrade: &Upgrade) -> Option<Wait> {
        let id = &upgrade.id;
        if upgrade.rollback().is_some() {
            let run = self.state.runs.get(&id.rollout)?;
            return run
                .direction()
                .stop_reason_for(upgrade)
                .or_else(|| self.state.kill_switch())
                .or_else(|| run.pause_for(upgrade));
        }
        if let Some(conflict) = self.conflict(upgrade) {
            return Some(conflict);
        }
        if let Some(wait) = self.shared_value_gate(index, upgrade) {
            return Some(wait);
        }
        if let Some(wait) = self.wait_for_rollouts_in(&id.cluster, &index.spec.after) {
            return Some(wait);
        }
        if let Some(wait) = self.cluster_order_gate(index, &id.cluster) {
            return Some(wait);
        }
        // The next hop is unknown until the target has been read, and while the target waits at a hop.
        if upgrade.from.is_none() || upgrade.is_waiting_at_hop() {
            return None;
        }
        let position = *index.positions.get(id)?;
        let wave = &index.waves[index.wave_of(position)];
        wave.hop_gate(upgrade.path.hop_index(&index.spec.via), index.members[position].variant).cloned()
    }

    /// A commit would also upgrade the other clusters that read the same value, so each of them has to be ready.
    fn shared_value_gate(&self, index: &RunIndex, upgrade: &Upgrade) -> Option<Wait> {
        let UpgradeId { rollout, cluster, .. } = &upgrade.id;
        let group = index.spec.value_group(cluster)?;
        let mut others =
            group.iter().filter(|other| *other != cluster).flat_map(|other| self.state.upgrades_in(rollout, other));
        others.find_map(|other| if other.run == upgrade.run { wait_for_other_reader(other) } else { None })
    }

    /// The gates of an upgrade that finishes another store's work, and `None` for any other upgrade. That work has been
    /// admitted once already, so only a person's command holds it.
    fn orphan_holds(&self, upgrade: &Upgrade) -> Option<Vec<Wait>> {
        if upgrade.orphan != Some(OrphanState::Finishing) || !matches!(self.state.trust, OrphanPause::Paused(_)) {
            return None;
        }
        let run = self.state.runs.get(&upgrade.id.rollout)?;
        let holds = [run.direction().stop_reason_for(upgrade), self.state.kill_switch(), run.current_pause()];
        Some(holds.into_iter().flatten().collect())
    }
}

/// Why a commit must not move this upgrade's cluster now, for the other clusters that read the same value.
fn wait_for_other_reader(other: &Upgrade) -> Option<Wait> {
    let (reason, problem) = if other.omission() == Some(Omission::Skipped) {
        (Reason::Conflict, "is skipped; skip this cluster too, or retry that one".to_owned())
    } else if !other.is_waiting() || other.is_waiting_at_hop() || other.rollback().is_some() {
        return None;
    } else if other.waits_for(Reason::WaitingForRollout) {
        (Reason::WaitingForWave, "waits for an earlier rollout".to_owned())
    } else if other.waits_for(Reason::CheckRunning) {
        (Reason::WaitingForSlot, "has a check that is still running".to_owned())
    } else if other.is_ready() {
        return None;
    } else {
        match other.reason().filter(|reason| *reason != Reason::InProgress) {
            Some(reason) => (Reason::WaitingForRecovery, format!("waits as {reason}")),
            None => (Reason::WaitingForSlot, "has yet to be read".to_owned()),
        }
    };
    Some(Wait::new(reason, format!("{} reads the same value in Git, and {problem}", other.id.cluster)))
}

/// The time from which `startWithin` counts for the members of a wave.
fn opened_at(index: &RunIndex, wave: usize, state: Option<&WaveState>) -> Option<Timestamp> {
    if let Some(left_hop_at) = state.and_then(|state| state.hops.left_at) {
        return Some(left_hop_at);
    }
    // A wave that waits for nothing has always been open, so a daemon that starts after the deadline has missed it.
    let was_always_open = wave == 0 && index.spec.after.is_empty() && !index.spec.waves[0].approval;
    if was_always_open && index.spec.upgrade_at.is_some() {
        return index.spec.upgrade_at;
    }
    state?.opened_at
}

/// `startWithin` does not count while an earlier rollout holds the cluster, and starts again once the cluster is free.
fn opened_in_cluster_at(
    wave_opened_at: Option<Timestamp>,
    upgrade: Option<&Upgrade>,
    gates: &[Wait],
) -> Option<Timestamp> {
    let upgrade = upgrade?;
    let is_held = gates.iter().chain(upgrade.current_waits()).any(|wait| wait.reason == Reason::WaitingForRollout);
    if is_held { None } else { Some(wave_opened_at?).max(upgrade.released_at) }
}
