//! Runs the daemon's rules against a world, as the actors would, on a virtual clock.
//!
//! The daemon probes each cluster at every interval. Here a probe is left out if it would find the same as the last
//! probe while no clock runs. That makes simulated weeks cheap.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::{
    FaultCounts,
    checker::{InvariantChecker, ProbeOutcome},
    defects::Defect,
    upgrader::ModelUpgrader,
    world::{World, WorldKind, seconds, start_time},
};
use crate::domain::{
    events::state::State,
    forecast::{
        Forecast,
        simulation::{SimulatedProbe, Simulation},
    },
    reconcile::preflight_result::PreflightResult,
    run::{Probation, RunPhase},
    schedule::time_after,
    spec::rollout::DEFAULT_DEFER_AFTER,
    types::{
        names::{ClusterName, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::Upgrade,
};

/// A check's result is valid for a start for this long, plus the time that the probe takes.
const CHECK_RESULT_TTL: Duration = Duration::from_secs(30);

/// Something that is scheduled on the virtual clock.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum RunnerTask {
    /// The daemon restarts.
    Restart,
    /// An Upgrader reads its target.
    Step(UpgradeId),
    /// A probe returns.
    Probe(ClusterName),
}

/// One simulation of one world, with the invariant checker watching.
pub struct WorldRunner<'a> {
    pub world: World,
    pub daemon: Simulation,
    /// Set only to show that the checker reports a daemon that misbehaves.
    defect: Option<Defect>,
    pub checker: InvariantChecker,
    pub fault_counts: &'a mut FaultCounts,
    pub now: Timestamp,
    pub tasks: BTreeSet<(Timestamp, RunnerTask)>,
    pub upgraders: BTreeMap<UpgradeId, ModelUpgrader>,
    /// When each upgrade has started, and when it would end in a faultless world.
    pub starts: Forecast,
    /// When each cluster's next probe returns.
    probes: BTreeMap<ClusterName, Timestamp>,
    /// When the latest run of each target's check ends, or has ended.
    pub checks: BTreeMap<UpgradeId, Timestamp>,
}

fn start_daemon(world: &World, defect: Option<Defect>, state: State, now: Timestamp) -> Simulation {
    let spec = defect.map_or_else(|| world.spec.clone(), |defect| defect.daemon_spec(&world.spec));
    Simulation::new(state, &spec, "ours".into(), Some(world.probe_interval), now)
}

impl<'a> WorldRunner<'a> {
    /// Simulates until nothing more can happen, or until the world's end time. Panics if an invariant is violated.
    pub fn run(world: World, defect: Option<Defect>, fault_counts: &'a mut FaultCounts) -> Self {
        let mut runner = Self {
            daemon: start_daemon(&world, defect, State::default(), start_time()),
            checker: InvariantChecker::new(&world),
            tasks: world.restarts.iter().map(|at| (*at, RunnerTask::Restart)).collect(),
            world,
            defect,
            fault_counts,
            now: start_time(),
            upgraders: BTreeMap::new(),
            starts: Forecast::new(),
            probes: BTreeMap::new(),
            checks: BTreeMap::new(),
        };
        runner.probe_all();
        runner.run_tasks();
        let attempts = runner.state().upgrades.values().filter_map(|upgrade| upgrade.in_flight());
        let unfinished = attempts.filter(|attempt| attempt.result.is_none());
        let ended = runner.starts.len() - unfinished.count();
        assert_eq!(runner.daemon.result_count, ended as u64, "a result is lost, or counted twice");
        runner
    }

    pub fn state(&self) -> &State {
        self.daemon.admission.state()
    }

    fn run_tasks(&mut self) {
        let mut rounds_without_time = 0;
        let mut clock_advances = 0;
        let mut review_at = None;
        let mut needs_review = false;
        loop {
            while let Some(task) = self.take_due(|task| !matches!(task, RunnerTask::Probe(_))) {
                match task {
                    RunnerTask::Step(id) => {
                        // Admission reviews each commit before it lets an attempt resume.
                        if needs_review && self.state().upgrades[&id].has_released_slots() {
                            self.review();
                        }
                        needs_review |= self.step(&id);
                    }
                    _ => self.restart(),
                }
            }
            if needs_review || review_at.is_some_and(|at| at <= self.now) {
                self.review();
                review_at = self.daemon.admission.next_change();
            }
            needs_review = self.run_due_probes();
            let is_complete = || self.state().runs.values().all(|run| run.phase() == RunPhase::Completed);
            if self.world.kind == WorldKind::Fortnight && is_complete() {
                return;
            }

            let next = self.tasks.first().map(|(at, _)| *at).into_iter().chain(review_at).min();
            if needs_review || next.is_some_and(|next| next <= self.now) {
                rounds_without_time += 1;
                assert!(rounds_without_time < 1000, "the daemon keeps acting while no time passes");
                continue;
            }
            let Some(next) = next.filter(|next| *next < self.world.end) else { return };
            self.now = next;
            rounds_without_time = 0;
            clock_advances += 1;
            assert!(
                clock_advances < 50_000 || self.world.kind == WorldKind::Fortnight,
                "the daemon never becomes idle"
            );
        }
    }

    fn take_due(&mut self, is_wanted: fn(&RunnerTask) -> bool) -> Option<RunnerTask> {
        let due = self.tasks.iter().take_while(|(at, _)| *at <= self.now).find(|(_, task)| is_wanted(task))?.clone();
        self.tasks.remove(&due);
        let (_, task) = due;
        Some(task)
    }

    fn review(&mut self) {
        let wake = self.daemon.admission.review(self.now).wake;
        self.checker.reviewed(&self.world, self.daemon.admission.state(), self.now, self.fault_counts);
        for cluster in wake.with_work().into_iter().chain(&wake.to_refresh) {
            self.request_probe(cluster, self.now);
        }
    }

    fn restart(&mut self) {
        self.fault_counts.add("restarts of the daemon");
        self.fault_counts.add_if("restarts of the daemon with an attempt in flight", !self.upgraders.is_empty());
        self.now = time_after(self.now, seconds(&mut self.world.rng, 1, 120));
        let results = self.daemon.result_count;
        self.daemon = start_daemon(&self.world, self.defect, self.state().clone(), self.now);
        self.daemon.result_count = results;
        for upgrader in self.upgraders.values_mut() {
            upgrader.restart();
        }
        self.checks.clear();
        self.checker.daemon_restarted();
        self.probe_all();
    }

    fn probe_all(&mut self) {
        self.tasks.retain(|(_, task)| !matches!(task, RunnerTask::Probe(_)));
        self.probes.clear();
        for cluster in self.world.clusters.keys().cloned().collect::<Vec<_>>() {
            self.request_probe(&cluster, self.now);
        }
    }

    /// Schedules a probe that begins at `at`, unless another probe begins sooner.
    pub fn request_probe(&mut self, cluster: &ClusterName, at: Timestamp) {
        let returns_at = time_after(at, self.world.clusters[cluster].probe_duration);
        if self.probes.get(cluster).is_some_and(|planned| *planned <= returns_at) {
            return;
        }
        if let Some(planned) = self.probes.insert(cluster.clone(), returns_at) {
            self.tasks.remove(&(planned, RunnerTask::Probe(cluster.clone())));
        }
        self.tasks.insert((returns_at, RunnerTask::Probe(cluster.clone())));
    }

    /// Runs the probes that are due, and returns whether there were any. The checker gets their outcomes after the
    /// starts of the same moment, as Admission does.
    fn run_due_probes(&mut self) -> bool {
        let mut clusters = BTreeSet::new();
        while let Some(RunnerTask::Probe(cluster)) = self.take_due(|task| matches!(task, RunnerTask::Probe(_))) {
            self.probes.remove(&cluster);
            clusters.insert(cluster);
        }
        let outcomes: Vec<_> = clusters.iter().flat_map(|cluster| self.probe(cluster)).collect();
        for (id, outcome) in outcomes {
            self.checker.probed(
                &self.world,
                &self.daemon.admission.state().upgrades[&id],
                outcome,
                self.now,
                self.fault_counts,
            );
        }
        !clusters.is_empty()
    }

    fn probe(&mut self, name: &ClusterName) -> Vec<(UpgradeId, ProbeOutcome)> {
        let now = self.now;
        let cluster = &self.world.clusters[name];
        let is_down = cluster.down_until(now).is_some();
        self.fault_counts.add("probes");
        self.fault_counts.add_if("probes cut off by an outage", is_down);
        self.fault_counts.add_if("probes that take over 30 s", cluster.probe_duration > Duration::from_secs(30));

        let mut outcomes = Vec::new();
        let before_probe = self.defect.map(|_| Defect::snapshot(&self.daemon, name));
        let reported_duration =
            self.defect.map_or(cluster.probe_duration, |defect| defect.reported_probe_duration(cluster.probe_duration));
        let mut probe = self.daemon.slow_probe(name, reported_duration, now, |upgrade| {
            let id = &upgrade.id;
            let workload = self.world.targets.get_mut(id)?;
            workload.advance(now, self.fault_counts);
            if is_down {
                outcomes.push((id.clone(), ProbeOutcome::Unreachable));
                return Some(PreflightResult {
                    blockers: vec![Wait::new(Reason::Unreachable, "")],
                    ..PreflightResult::default()
                });
            }
            // The check of an upgraded target runs in the background, so only its first result is awaited.
            let check_ends = self.checks.entry(id.clone()).or_insert(time_after(now, cluster.check_duration));
            if upgrade.is_waiting() && time_after(*check_ends, CHECK_RESULT_TTL + cluster.probe_duration) < now {
                *check_ends = time_after(now, cluster.check_duration);
            }
            let mut preflight = PreflightResult {
                status: Some(workload.status(upgrade.next_version(), now)),
                ..PreflightResult::default()
            };
            let outcome = if now < *check_ends {
                self.fault_counts.add("probes that find a check still running");
                preflight.awaited_check = Some(Wait::new(Reason::CheckRunning, "running"));
                ProbeOutcome::CheckRunning
            } else if cluster.fails_checks(now) || workload.fails_check(now) {
                self.fault_counts.add("probes that find a check failing");
                preflight.unhealthy.push(Wait::new(Reason::Unhealthy, "failing"));
                ProbeOutcome::CheckFails
            } else {
                ProbeOutcome::CheckPasses
            };
            outcomes.push((id.clone(), outcome));
            if let Some(defect) = self.defect {
                defect.alter_preflight(upgrade, &mut preflight);
            }
            Some(preflight)
        });
        if let Some((defect, before)) = self.defect.zip(before_probe) {
            defect.after_probe(&mut self.daemon, &self.world.spec, &before, now);
        }
        for upgrade in std::mem::take(&mut probe.started) {
            self.begin(&upgrade);
        }
        if let Some(at) = self.next_probe(name, &probe) {
            self.request_probe(name, at);
        }
        outcomes
    }

    /// The first of the daemon's next probes that can change anything.
    fn next_probe(&self, name: &ClusterName, probe: &SimulatedProbe) -> Option<Timestamp> {
        let now = self.now;
        let cluster = &self.world.clusters[name];
        let down_until = cluster.down_until(now);
        let interval = self.world.probe_interval;
        let mut changes = vec![down_until.or(cluster.next_change(now))];
        let mut probe_times = vec![probe.deadline];
        let mut has_running_clock = false;
        for upgrade in self.daemon.upgrades_in(name) {
            has_running_clock |= self.has_running_clock(upgrade, down_until.is_some());
            // Only a person or Admission lifts a hold of the run, and Admission then wakes the cluster.
            if upgrade.is_waiting() && !upgrade.current_waits().iter().any(|wait| wait.reason.blocks_whole_run()) {
                probe_times.push(probe.schedule_changes_at);
            }
            let may_finish_late =
                upgrade.failure().is_some_and(|failure| failure.cause.reason == Reason::ProgressDeadlineExceeded);
            if down_until.is_some() || !(upgrade.is_waiting() || upgrade.on_version().is_some() || may_finish_late) {
                continue;
            }
            changes.push(self.world.targets[&upgrade.id].next_change(now));
            let check_ends = self.checks.get(&upgrade.id).copied().filter(|end| now < *end);
            let awaits_probe = upgrade.is_waiting() && upgrade.waits_for(Reason::InProgress);
            if awaits_probe || !upgrade.is_waiting() || upgrade.waits_for(Reason::CheckRunning) {
                probe_times.push(check_ends.or(awaits_probe.then_some(now)));
            }
        }
        if down_until.is_none() || has_running_clock {
            probe_times.push(probe.next_probe_at);
        }
        let change = if has_running_clock { Some(now) } else { changes.into_iter().flatten().min() };
        if let Some(change) = change {
            let intervals = change.duration_since(now).as_secs().max(1).unsigned_abs().div_ceil(interval.as_secs());
            probe_times.push(Some(time_after(now, interval * intervals as u32)));
        }
        probe_times.into_iter().flatten().min()
    }

    /// Whether each probe counts time for the upgrade, or has something to do, even if the target does not change.
    fn has_running_clock(&self, upgrade: &Upgrade, is_down: bool) -> bool {
        if upgrade.is_stuck() || upgrade.is_upgraded_and_unreachable() {
            return upgrade.stuck_for < DEFAULT_DEFER_AFTER;
        }
        let is_recent = upgrade.on_version().is_some_and(|on_version| !on_version.health.has_passed_probation());
        let waves = &self.state().runs[&upgrade.id.rollout].waves;
        let counts_probation_time =
            waves.iter().any(|wave| wave.name == upgrade.wave && wave.probation() == Probation::Recent);
        !is_down && (upgrade.needs_prompt_probe() || (is_recent && counts_probation_time))
    }
}
