//! Panics when a promise is broken. It goes by the world's truth and the daemon's stored state, and calls none of the
//! daemon's rules.

mod record;
mod starts;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

pub use self::record::Shown;
use self::{
    record::Record,
    starts::{judge_slots, judge_start},
};
use super::{FaultCounts, world::World};
use crate::domain::{
    events::state::State,
    run::{RunPhase, WavePhase},
    schedule::time_after,
    spec::rollout::{RolloutSpec, WaveSpec},
    types::names::{RolloutName, UpgradeId},
    upgrade::Upgrade,
};

/// One wave of one rollout.
#[derive(Default)]
struct WaveRecord {
    members: Vec<UpgradeId>,
    /// Nobody is here to forgive a failure, so none ever leaves this.
    failed: BTreeSet<UpgradeId>,
    is_open: bool,
    has_begun_soak: bool,
    soaking_since: Option<Timestamp>,
    has_passed: bool,
}

pub struct Judge {
    targets: BTreeMap<UpgradeId, Record>,
    waves: BTreeMap<RolloutName, Vec<WaveRecord>>,
    halted: BTreeSet<RolloutName>,
}

fn rules<'a>(world: &'a World, rollout: &RolloutName) -> &'a RolloutSpec {
    &world.agenda.rollouts.iter().find(|it| it.spec.name == *rollout).unwrap().spec
}

fn wave_index(world: &World, upgrade: &Upgrade) -> usize {
    rules(world, &upgrade.id.rollout).waves.iter().position(|wave| wave.name == upgrade.wave).unwrap()
}

impl Judge {
    pub fn new(world: &World) -> Self {
        let mut waves = BTreeMap::new();
        for roster in &world.agenda.rollouts {
            let mut records: Vec<_> = roster.spec.waves.iter().map(|_| WaveRecord::default()).collect();
            for member in roster.members.iter() {
                records[member.wave.unwrap()].members.push(member.id.clone());
            }
            waves.insert(roster.spec.name.clone(), records);
        }
        Self { targets: BTreeMap::new(), waves, halted: BTreeSet::new() }
    }

    pub fn daemon_restarted(&mut self) {
        self.targets.values_mut().for_each(Record::daemon_restarted);
    }

    fn upgraded<'a>(&'a self, wave: &'a WaveRecord) -> impl Iterator<Item = (&'a UpgradeId, &'a Record)> {
        wave.members.iter().filter_map(|id| Some((id, self.targets.get(id).filter(|it| it.is_upgraded)?)))
    }

    /// An upgrade has been set moving, or goes on after it was left behind.
    pub fn started(&mut self, world: &World, state: &State, upgrade: &Upgrade, now: Timestamp) {
        let id = &upgrade.id;
        judge_start(world, state, upgrade, now);
        for rollout in rules(world, &id.rollout).after.iter().chain([&id.rollout]) {
            for (wave, record) in rules(world, rollout).waves.iter().zip(&self.waves[rollout]) {
                let budget = wave.max_failures.resolve(record.members.len());
                assert!(record.failed.len() <= budget, "{id:?} is past a spent budget");
                assert!(
                    !self.has_too_many_incidents(wave, record),
                    "{id:?} started while upgraded targets are unhealthy"
                );
            }
        }
        self.targets.entry(id.clone()).or_insert_with(|| Record::starting_from(&world.targets[id]));
    }

    pub fn started_back(&self, world: &World, state: &State, upgrade: &Upgrade) {
        judge_slots(world, state, upgrade);
    }

    fn has_too_many_incidents(&self, wave: &WaveSpec, record: &WaveRecord) -> bool {
        let tolerated = self.upgraded(record).count() / 10;
        let open: Vec<_> = self.upgraded(record).filter(|(_, it)| it.is_in_incident()).collect();
        if !record.is_open || record.has_passed {
            return open.len() > tolerated;
        }
        let budget_left = wave.max_failures.resolve(record.members.len()).saturating_sub(record.failed.len());
        let on_probation = open.iter().filter(|(_, it)| it.is_on_probation(record.has_begun_soak)).count();
        on_probation > budget_left || open.len() > budget_left + tolerated
    }

    /// The Upgrader has read a target in flight.
    pub fn read(&mut self, world: &World, id: &UpgradeId, shown: Shown, now: Timestamp) {
        if let Some(record) = self.targets.get_mut(id) {
            record.observe(&world.targets[id], shown, rules(world, &id.rollout), now);
        }
    }

    /// An attempt has ended in success.
    pub fn succeeded(&mut self, world: &World, id: &UpgradeId, now: Timestamp) {
        let workload = &world.targets[id];
        let is_broken =
            workload.fails_check(now) || workload.pods.iter().any(|pod| workload.is_crash_looping(pod, now));
        assert!(!is_broken && workload.pods.iter().all(|pod| pod.is_new), "{id:?} is a wrong success");
        self.targets.insert(id.clone(), Record::starting_from(workload).upgraded());
    }

    /// A probe has shown this of a target that was at rest, and `upgrade` is what the daemon has made of it.
    pub fn probed(&mut self, world: &World, upgrade: &Upgrade, shown: Shown, now: Timestamp, fired: &mut FaultCounts) {
        let id = &upgrade.id;
        let Some(record) = self.targets.get_mut(id).filter(|it| it.is_upgraded) else {
            if upgrade.arrived().is_some() {
                self.targets.insert(id.clone(), Record::default().upgraded());
            }
            return self.check_failure(world, upgrade, fired);
        };
        let rules = rules(world, &id.rollout);
        let was_in_incident = record.last_fault.is_some();
        record.observe(&world.targets[id], shown, rules, now);
        fired.add_if("incidents", !was_in_incident && record.last_fault.is_some());
        let incident = upgrade.incident();
        assert!(record.has_shown_fault || incident.is_none(), "{id:?} is in an incident for mere churn: {incident:?}");
        if upgrade.arrived().is_none() {
            record.is_upgraded = false;
            return self.check_failure(world, upgrade, fired);
        }

        assert!(record.last_fault.is_none() || upgrade.incident().is_some(), "{id:?} is shown as healthy, and is not");
        let wave = &self.waves[&id.rollout][wave_index(world, upgrade)];
        let is_on_probation = wave.is_open && !wave.has_passed && record.is_on_probation(wave.has_begun_soak);
        let has_lasted = record.faulty_since.is_some_and(|since| time_after(since, Duration::from_mins(10)) <= now);
        assert!(!(is_on_probation && has_lasted), "{id:?} has not been failed by an incident that lasts");
    }

    pub fn check_failure(&mut self, world: &World, upgrade: &Upgrade, fired: &mut FaultCounts) {
        let id = &upgrade.id;
        if !upgrade.has_failure() {
            return;
        }
        let wave = &mut self.waves.get_mut(&id.rollout).unwrap()[wave_index(world, upgrade)];
        if wave.failed.insert(id.clone()) {
            let has_cause = self.targets.get(id).is_some_and(|it| it.has_shown_fault);
            assert!(has_cause, "{id:?} is good, and has been failed: {:?}", upgrade.waits().next());
            fired.add(if upgrade.in_flight().is_some() { "failures in flight" } else { "failures on probation" });
        }
    }

    /// Admission has moved the runs on.
    pub fn reviewed(&mut self, world: &World, state: &State, now: Timestamp, fired: &mut FaultCounts) {
        for (name, run) in &state.runs {
            let is_halted = run.phase() == RunPhase::Halted;
            assert!(is_halted || !self.halted.contains(name), "the halt of {name} has lifted by itself");
            fired.add_if("halts", is_halted && self.halted.insert(name.clone()));
            for (index, (wave, stored)) in rules(world, name).waves.iter().zip(&run.waves).enumerate() {
                let record = &mut self.waves.get_mut(name).unwrap()[index];
                assert!(
                    is_halted || record.failed.len() <= wave.max_failures.resolve(record.members.len()),
                    "the halt of {name} is missing or has lifted by itself"
                );
                let is_soaking = stored.phase == WavePhase::Soaking;
                record.is_open = stored.opened_at.is_some();
                record.has_begun_soak |= is_soaking;
                record.soaking_since = (is_soaking && !is_halted).then(|| record.soaking_since.unwrap_or(now));
                if stored.passed && !record.has_passed {
                    self.check_pass(wave, &self.waves[name][index]);
                    self.waves.get_mut(name).unwrap()[index].has_passed = true;
                }
                self.check_stall(world, wave, &self.waves[name][index], now);
            }
        }
    }

    fn check_pass(&self, wave: &WaveSpec, record: &WaveRecord) {
        let name = &wave.name;
        let short: Vec<_> = self.upgraded(record).filter(|(_, it)| it.credit < wave.soak).collect();
        for (id, target) in &short {
            assert!(target.may_be_left_out, "wave {name} has passed with {id:?} short of its soak");
        }
        assert!(short.len() <= wave.max_deferred.resolve(record.members.len()), "too many are left out of wave {name}");
        assert!(short.len() < self.upgraded(record).count(), "wave {name} has passed with no canary");
        let is_troubled = |(_, it): &(_, &Record)| it.is_in_incident() && it.is_on_probation(record.has_begun_soak);
        let troubled = self.upgraded(record).filter(is_troubled).count();
        let budget = wave.max_failures.resolve(record.members.len());
        assert!(troubled + record.failed.len() <= budget, "wave {name} has passed with a canary in an incident");
    }

    fn check_stall(&self, world: &World, wave: &WaveSpec, record: &WaveRecord, now: Timestamp) {
        // The first probe begins the soak, the last ends it, and an incident takes some to end.
        let limit = wave.soak + 3 * (world.probe_interval + Duration::from_mins(3));
        let is_long_ago = |since: Option<Timestamp>| since.is_some_and(|since| time_after(since, limit) < now);
        let is_stalled =
            is_long_ago(record.soaking_since) && self.upgraded(record).all(|(_, it)| is_long_ago(it.well_since));
        assert!(!is_stalled, "wave {} is stalled: all have been well for longer than its soak", wave.name);
    }
}
