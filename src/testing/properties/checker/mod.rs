//! The invariant checker, which panics when the daemon violates an invariant. The checker reads the world's true state
//! and the daemon's stored state, and calls none of the daemon's rules.

mod starts;
mod target_history;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

pub use self::target_history::ProbeOutcome;
use self::{
    starts::{check_slots, check_start, is_within_max_deferred},
    target_history::TargetHistory,
};
use super::{FaultCounts, world::World};
use crate::domain::{
    events::state::State,
    run::{RunPhase, WavePhase},
    schedule::time_after,
    spec::rollout::WaveSpec,
    types::{
        names::{RolloutName, UpgradeId},
        wait::Reason,
    },
    upgrade::Upgrade,
};

/// The checker's record of one wave of one rollout.
#[derive(Default)]
struct WaveHistory {
    members: Vec<UpgradeId>,
    /// No person steers a simulation, so no failure is ever accepted or retried.
    failed: BTreeSet<UpgradeId>,
    is_open: bool,
    has_begun_soak: bool,
    soaking_since: Option<Timestamp>,
    has_passed: bool,
}

/// Follows one simulation, and checks each start, probe, success, failure and review.
pub struct InvariantChecker {
    targets: BTreeMap<UpgradeId, TargetHistory>,
    waves: BTreeMap<RolloutName, Vec<WaveHistory>>,
    halted: BTreeSet<RolloutName>,
}

fn wave_index(world: &World, upgrade: &Upgrade) -> usize {
    world.rollout(&upgrade.id.rollout).waves.iter().position(|wave| wave.name == upgrade.wave).unwrap()
}

impl InvariantChecker {
    pub fn new(world: &World) -> Self {
        let mut waves = BTreeMap::new();
        for rollout in &world.spec.rollouts {
            let mut histories: Vec<_> = rollout.spec.waves.iter().map(|_| WaveHistory::default()).collect();
            for member in rollout.members.iter() {
                histories[member.wave.unwrap()].members.push(member.id.clone());
            }
            waves.insert(rollout.spec.name.clone(), histories);
        }
        Self { targets: BTreeMap::new(), waves, halted: BTreeSet::new() }
    }

    pub fn daemon_restarted(&mut self) {
        for target in self.targets.values_mut() {
            target.daemon_restarted();
        }
    }

    fn upgraded<'a>(&'a self, wave: &'a WaveHistory) -> impl Iterator<Item = (&'a UpgradeId, &'a TargetHistory)> {
        wave.members.iter().filter_map(|id| Some((id, self.targets.get(id).filter(|target| target.is_upgraded)?)))
    }

    /// Checks an upgrade that has started, or has resumed after a deferral.
    pub fn started(&mut self, world: &World, state: &State, upgrade: &Upgrade, now: Timestamp) {
        let id = &upgrade.id;
        check_start(world, state, upgrade, now);
        for rollout in world.rollout(&id.rollout).after.iter().map(|earlier| &earlier.name).chain([&id.rollout]) {
            for (wave, history) in world.rollout(rollout).waves.iter().zip(&self.waves[rollout]) {
                let max_failures = wave.max_failures.resolve(history.members.len());
                assert!(
                    history.failed.len() <= max_failures,
                    "{id:?} has started while a wave is over its maxFailures"
                );
                assert!(
                    !self.has_too_many_incidents(wave, history),
                    "{id:?} started while upgraded targets are unhealthy"
                );
            }
        }
        self.targets.entry(id.clone()).or_insert_with(|| TargetHistory::starting_from(&world.targets[id]));
    }

    /// Checks a rollback that has started.
    pub fn rollback_started(&self, world: &World, state: &State, upgrade: &Upgrade) {
        check_slots(world, state, upgrade);
    }

    fn has_too_many_incidents(&self, wave: &WaveSpec, history: &WaveHistory) -> bool {
        let tolerated = self.upgraded(history).count() / 10;
        let open: Vec<_> = self.upgraded(history).filter(|(_, target)| target.is_in_incident()).collect();
        if !history.is_open || history.has_passed {
            return open.len() > tolerated;
        }
        let failures_left = wave.max_failures.resolve(history.members.len()).saturating_sub(history.failed.len());
        let on_probation = open.iter().filter(|(_, target)| target.is_on_probation(history.has_begun_soak)).count();
        on_probation > failures_left || open.len() > failures_left + tolerated
    }

    /// Records that the Upgrader has read a target in flight.
    pub fn read_in_flight(&mut self, world: &World, id: &UpgradeId, outcome: ProbeOutcome, now: Timestamp) {
        if let Some(history) = self.targets.get_mut(id) {
            history.observe(&world.targets[id], outcome, world.rollout(&id.rollout), now);
        }
    }

    /// Checks an attempt that has ended in success.
    pub fn succeeded(&mut self, world: &World, id: &UpgradeId, now: Timestamp) {
        let workload = &world.targets[id];
        let is_broken =
            workload.fails_check(now) || workload.pods.iter().any(|pod| workload.is_crash_looping(pod, now));
        assert!(
            !is_broken && workload.pods.iter().all(|pod| pod.is_new),
            "{id:?} has succeeded, but is broken or has old pods"
        );
        self.targets.insert(id.clone(), TargetHistory::starting_from(workload).upgraded());
    }

    /// Checks a probe of a target with no attempt in flight. `upgrade` is the daemon's state after the probe.
    pub fn probed(
        &mut self,
        world: &World,
        upgrade: &Upgrade,
        outcome: ProbeOutcome,
        now: Timestamp,
        fault_counts: &mut FaultCounts,
    ) {
        let id = &upgrade.id;
        let Some(history) = self.targets.get_mut(id).filter(|target| target.is_upgraded) else {
            if upgrade.on_version().is_some() {
                self.targets.insert(id.clone(), TargetHistory::default().upgraded());
            }
            return self.check_failure(world, upgrade, fault_counts);
        };
        let spec = world.rollout(&id.rollout);
        let was_in_incident = history.last_fault.is_some();
        history.observe(&world.targets[id], outcome, spec, now);
        fault_counts.add_if("incidents", !was_in_incident && history.last_fault.is_some());
        let incident = upgrade.incident();
        assert!(history.has_shown_fault || incident.is_none(), "{id:?} is in an incident for mere churn: {incident:?}");
        if upgrade.on_version().is_none() {
            history.is_upgraded = false;
            return self.check_failure(world, upgrade, fault_counts);
        }

        assert!(
            history.last_fault.is_none() || upgrade.incident().is_some(),
            "{id:?} is shown as healthy, but is in an incident"
        );
        let wave = &self.waves[&id.rollout][wave_index(world, upgrade)];
        let is_on_probation = wave.is_open && !wave.has_passed && history.is_on_probation(wave.has_begun_soak);
        let has_lasted = history.faulty_since.is_some_and(|since| time_after(since, Duration::from_mins(10)) <= now);
        assert!(!(is_on_probation && has_lasted), "{id:?} has not been failed by an incident that lasts");
    }

    /// Checks that an upgrade has failed only if its target has shown a fault.
    pub fn check_failure(&mut self, world: &World, upgrade: &Upgrade, fault_counts: &mut FaultCounts) {
        let id = &upgrade.id;
        if !upgrade.has_failure() {
            return;
        }
        let wave = &mut self.waves.get_mut(&id.rollout).unwrap()[wave_index(world, upgrade)];
        if wave.failed.insert(id.clone()) {
            let has_cause = self.targets.get(id).is_some_and(|target| target.has_shown_fault);
            assert!(has_cause, "{id:?} has shown no fault, but has been failed: {:?}", upgrade.waits().next());
            fault_counts.add(if upgrade.in_flight().is_some() {
                "failures in flight"
            } else {
                "failures on probation"
            });
        }
    }

    /// Checks the runs and their waves after a review by Admission.
    pub fn reviewed(&mut self, world: &World, state: &State, now: Timestamp, fault_counts: &mut FaultCounts) {
        for (name, run) in &state.runs {
            let is_halted = run.phase() == RunPhase::Halted;
            assert!(is_halted || !self.halted.contains(name), "the halt of {name} has lifted by itself");
            fault_counts.add_if("halts", is_halted && self.halted.insert(name.clone()));
            for (index, wave) in world.rollout(name).waves.iter().enumerate() {
                let stored = run.waves.iter().find(|stored| stored.name == wave.name).unwrap();
                let history = &mut self.waves.get_mut(name).unwrap()[index];
                assert!(
                    is_halted || history.failed.len() <= wave.max_failures.resolve(history.members.len()),
                    "rollout {name} is over its maxFailures, but is not halted"
                );
                let is_soaking = stored.phase == WavePhase::Soaking;
                history.is_open = stored.opened_at.is_some();
                history.has_begun_soak |= is_soaking;
                history.soaking_since = (is_soaking && !is_halted).then(|| history.soaking_since.unwrap_or(now));
                if stored.passed && !history.has_passed {
                    self.check_passed_wave(world, wave, &self.waves[name][index], now);
                    self.waves.get_mut(name).unwrap()[index].has_passed = true;
                }
                self.check_stall(world, wave, &self.waves[name][index], now);
            }
        }
    }

    fn check_passed_wave(&self, world: &World, wave: &WaveSpec, history: &WaveHistory, now: Timestamp) {
        let name = &wave.name;
        let not_soaked: Vec<_> = self.upgraded(history).filter(|(_, target)| target.max_soaked < wave.soak).collect();
        for (id, target) in &not_soaked {
            assert!(target.may_be_left_out, "wave {name} has passed with {id:?} short of its soak");
        }
        let left_out: Vec<_> = not_soaked.iter().map(|(id, _)| *id).collect();
        assert!(
            is_within_max_deferred(world, wave, history.members.len(), &left_out, now),
            "more than maxDeferred targets are left out of the soak of wave {name}"
        );
        assert!(not_soaked.len() < self.upgraded(history).count(), "wave {name} has passed with no canary");
        let is_troubled = |(_, target): &(_, &TargetHistory)| {
            target.is_in_incident() && target.is_on_probation(history.has_begun_soak)
        };
        let failing_or_unhealthy = self.upgraded(history).filter(is_troubled).count();
        let max_failures = wave.max_failures.resolve(history.members.len());
        assert!(
            failing_or_unhealthy + history.failed.len() <= max_failures,
            "wave {name} has passed with a canary in an incident"
        );
    }

    fn check_stall(&self, world: &World, wave: &WaveSpec, history: &WaveHistory, now: Timestamp) {
        // The first probe begins the soak, the last probe ends the soak, and an incident takes some probes to end.
        let limit = wave.soak + 3 * (world.probe_interval + Duration::from_mins(3));
        let is_long_ago = |since: Option<Timestamp>| since.is_some_and(|since| time_after(since, limit) < now);
        let is_stalled = is_long_ago(history.soaking_since)
            && self.upgraded(history).all(|(_, target)| is_long_ago(target.healthy_since));
        assert!(
            !is_stalled,
            "wave {} is stalled: all its targets have been healthy for longer than its soak",
            wave.name
        );
    }
}

/// Checks the state at the end of a simulation. Every fault is over by then, so a run may wait only for a person.
pub fn check_final_state(state: &State) {
    for run in state.runs.values() {
        let run_reason = run.wait().map(|wait| wait.reason);
        let mut waits = state.upgrades_of(&run.rollout).flat_map(|upgrade| upgrade.waits());
        let needs_person = waits.any(|wait| wait.reason == Reason::WaitingForRollout)
            || matches!(run_reason, Some(Reason::Halted | Reason::NoCanary | Reason::WaitingForRollout));
        assert!(
            needs_person || matches!(run.phase(), RunPhase::Completed | RunPhase::Incomplete),
            "the run is stalled: {run:#?}"
        );
    }
    for upgrade in state.upgrades.values() {
        let id = &upgrade.id;
        assert!(!upgrade.phase().is_waiting() || upgrade.reason().is_some(), "{id:?} waits with no reason");
        assert!(upgrade.rollback().is_none() && !upgrade.needs_prompt_probe(), "{id:?} is stalled after its failure");
    }
}
