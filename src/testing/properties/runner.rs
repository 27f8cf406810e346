//! Plays a world as the actors would, on a virtual clock.
//!
//! The daemon probes each cluster at every interval. Here a probe is left out if it would find the same as the last one
//! while no clock runs, which is what makes weeks cheap.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::{
    FaultCounts,
    judge::{Judge, Shown},
    upgrader::Upgrader,
    world::{Kind, World, beginning, seconds},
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

/// A check's result is good for a start for this long, and for as long again as the probe takes.
const RECENT: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Restart,
    /// An Upgrader reads its target.
    Step(UpgradeId),
    /// A probe comes back.
    Probe(ClusterName),
}

pub struct Play<'a> {
    pub world: World,
    pub fleet: Simulation,
    pub judge: Judge,
    pub fired: &'a mut FaultCounts,
    pub now: Timestamp,
    pub tasks: BTreeSet<(Timestamp, Task)>,
    pub upgraders: BTreeMap<UpgradeId, Upgrader>,
    pub starts: Forecast,
    /// When each cluster's next probe comes back.
    probes: BTreeMap<ClusterName, Timestamp>,
    /// When the run of a target's check ends, or has ended.
    pub checks: BTreeMap<UpgradeId, Timestamp>,
}

fn start_daemon(world: &World, state: State, now: Timestamp) -> Simulation {
    Simulation::new(state, &world.agenda, "ours".into(), Some(world.probe_interval), now)
}

impl<'a> Play<'a> {
    /// Plays until nothing more can happen, or to the end of the world.
    pub fn through(world: World, fired: &'a mut FaultCounts) -> Self {
        let mut play = Self {
            fleet: start_daemon(&world, State::default(), beginning()),
            judge: Judge::new(&world),
            tasks: world.restarts.iter().map(|at| (*at, Task::Restart)).collect(),
            world,
            fired,
            now: beginning(),
            upgraders: BTreeMap::new(),
            starts: Forecast::new(),
            probes: BTreeMap::new(),
            checks: BTreeMap::new(),
        };
        play.probe_all();
        play.run();
        let unfinished =
            play.state().upgrades.values().filter(|it| it.in_flight().is_some_and(|it| it.result.is_none()));
        let ended = play.starts.len() - unfinished.count();
        assert_eq!(play.fleet.results, ended as u64, "a result is lost, or counted twice");
        play
    }

    pub fn state(&self) -> &State {
        self.fleet.admission.state()
    }

    fn run(&mut self) {
        let mut rounds_at_once = 0;
        let mut moments = 0;
        let mut review_at = None;
        let mut has_news = false;
        loop {
            while let Some(task) = self.take_due(|task| !matches!(task, Task::Probe(_))) {
                match task {
                    Task::Step(id) => has_news |= self.step(&id),
                    _ => self.restart(),
                }
            }
            if has_news || review_at.is_some_and(|at| at <= self.now) {
                self.review();
                review_at = self.fleet.admission.next_change();
            }
            has_news = self.probe_due();
            let is_complete = || self.state().runs.values().all(|run| run.phase() == RunPhase::Completed);
            if self.world.kind == Kind::Fortnight && is_complete() {
                return;
            }

            let next = self.tasks.first().map(|(at, _)| *at).into_iter().chain(review_at).min();
            if has_news || next.is_some_and(|next| next <= self.now) {
                rounds_at_once += 1;
                assert!(rounds_at_once < 1000, "it does not come to rest");
                continue;
            }
            let Some(next) = next.filter(|next| *next < self.world.end) else { return };
            self.now = next;
            rounds_at_once = 0;
            moments += 1;
            assert!(moments < 50_000 || self.world.kind == Kind::Fortnight, "it does not come to rest");
        }
    }

    fn take_due(&mut self, is_wanted: fn(&Task) -> bool) -> Option<Task> {
        let due = self.tasks.iter().take_while(|(at, _)| *at <= self.now).find(|(_, task)| is_wanted(task))?.clone();
        self.tasks.remove(&due);
        Some(due.1)
    }

    fn review(&mut self) {
        let wake = self.fleet.admission.review(self.now).wake;
        self.judge.reviewed(&self.world, self.fleet.admission.state(), self.now, self.fired);
        for cluster in wake.to_reconcile.iter().chain(&wake.to_refresh) {
            self.request_probe(cluster, self.now);
        }
    }

    fn restart(&mut self) {
        self.fired.add("restarts of the daemon");
        self.fired.add_if("restarts of the daemon with an attempt in flight", !self.upgraders.is_empty());
        self.now = time_after(self.now, seconds(&mut self.world.rng, 1, 120));
        let results = self.fleet.results;
        self.fleet = start_daemon(&self.world, self.state().clone(), self.now);
        self.fleet.results = results;
        self.upgraders.values_mut().for_each(Upgrader::restart);
        self.checks.clear();
        self.judge.daemon_restarted();
        self.probe_all();
    }

    fn probe_all(&mut self) {
        self.tasks.retain(|(_, task)| !matches!(task, Task::Probe(_)));
        self.probes.clear();
        for cluster in self.world.clusters.keys().cloned().collect::<Vec<_>>() {
            self.request_probe(&cluster, self.now);
        }
    }

    /// Has a probe begin at `at`, unless one begins sooner.
    pub fn request_probe(&mut self, cluster: &ClusterName, at: Timestamp) {
        let back_at = time_after(at, self.world.clusters[cluster].probe_takes);
        if self.probes.get(cluster).is_some_and(|planned| *planned <= back_at) {
            return;
        }
        if let Some(planned) = self.probes.insert(cluster.clone(), back_at) {
            self.tasks.remove(&(planned, Task::Probe(cluster.clone())));
        }
        self.tasks.insert((back_at, Task::Probe(cluster.clone())));
    }

    /// Returns whether there were any. The judge hears of them after the starts of this same moment, as Admission does.
    fn probe_due(&mut self) -> bool {
        let mut clusters = BTreeSet::new();
        while let Some(Task::Probe(cluster)) = self.take_due(|task| matches!(task, Task::Probe(_))) {
            self.probes.remove(&cluster);
            clusters.insert(cluster);
        }
        let seen: Vec<_> = clusters.iter().flat_map(|cluster| self.probe(cluster)).collect();
        for (id, shown) in seen {
            self.judge.probed(&self.world, &self.fleet.admission.state().upgrades[&id], shown, self.now, self.fired);
        }
        !clusters.is_empty()
    }

    fn probe(&mut self, name: &ClusterName) -> Vec<(UpgradeId, Shown)> {
        let now = self.now;
        let cluster = &self.world.clusters[name];
        let is_down = cluster.down_until(now).is_some();
        self.fired.add("probes");
        self.fired.add_if("probes cut off by an outage", is_down);
        self.fired.add_if("probes that take over 30 s", cluster.probe_takes > Duration::from_secs(30));

        let mut seen = Vec::new();
        let mut looked = self.fleet.slow_probe(name, cluster.probe_takes, now, |upgrade| {
            let id = &upgrade.id;
            let workload = self.world.targets.get_mut(id)?;
            workload.advance(now, self.fired);
            if is_down {
                seen.push((id.clone(), Shown::Unreachable));
                return Some(PreflightResult {
                    blockers: vec![Wait::new(Reason::Unreachable, "")],
                    ..PreflightResult::default()
                });
            }
            // The check of an upgraded target runs in the background, so only its first result is awaited.
            let check_ends = self.checks.entry(id.clone()).or_insert(time_after(now, cluster.check_takes));
            if upgrade.is_waiting() && time_after(*check_ends, RECENT + cluster.probe_takes) < now {
                *check_ends = time_after(now, cluster.check_takes);
            }
            let mut finding = PreflightResult {
                status: Some(workload.survey(upgrade.next_version(), now)),
                ..PreflightResult::default()
            };
            let shown = if now < *check_ends {
                self.fired.add("probes that find a check still running");
                finding.awaited_check = Some(Wait::new(Reason::CheckRunning, "running"));
                Shown::CheckRunning
            } else if cluster.is_sick(now) || workload.fails_check(now) {
                self.fired.add("probes that find a check failing");
                finding.unhealthy.push(Wait::new(Reason::Unhealthy, "failing"));
                Shown::CheckFails
            } else {
                Shown::CheckPasses
            };
            seen.push((id.clone(), shown));
            Some(finding)
        });
        if let Some(upgrade) = looked.started.take() {
            self.begin(&upgrade);
        }
        if let Some(at) = self.next_probe(name, &looked) {
            self.request_probe(name, at);
        }
        seen
    }

    /// The first of the daemon's next probes that can change anything.
    fn next_probe(&self, name: &ClusterName, looked: &SimulatedProbe) -> Option<Timestamp> {
        let now = self.now;
        let cluster = &self.world.clusters[name];
        let down_until = cluster.down_until(now);
        let interval = self.world.probe_interval;
        let mut changes = vec![down_until.or(cluster.next_change(now))];
        let mut alarms = vec![looked.deadline];
        let mut has_running_clock = false;
        for upgrade in self.fleet.upgrades_in(name) {
            has_running_clock |= self.has_running_clock(upgrade, down_until.is_some());
            // Only a person or Admission lifts a hold, and Admission would tell.
            if upgrade.is_waiting() && !upgrade.current_waits().iter().any(|wait| wait.reason.is_run_hold()) {
                alarms.push(looked.clock_changes_at);
            }
            let may_finish_late =
                upgrade.failure().is_some_and(|it| it.cause.reason == Reason::ProgressDeadlineExceeded);
            if down_until.is_some() || !(upgrade.is_waiting() || upgrade.arrived().is_some() || may_finish_late) {
                continue;
            }
            changes.push(self.world.targets[&upgrade.id].next_change(now));
            let check_ends = self.checks.get(&upgrade.id).copied().filter(|end| now < *end);
            let is_owed = upgrade.is_waiting() && upgrade.waits_for(Reason::InProgress);
            if is_owed || !upgrade.is_waiting() || upgrade.waits_for(Reason::CheckRunning) {
                alarms.push(check_ends.or(is_owed.then_some(now)));
            }
        }
        if down_until.is_none() || has_running_clock {
            alarms.push(looked.next_probe_at);
        }
        let change = if has_running_clock { Some(now) } else { changes.into_iter().flatten().min() };
        if let Some(change) = change {
            let intervals = change.duration_since(now).as_secs().max(1).unsigned_abs().div_ceil(interval.as_secs());
            alarms.push(Some(time_after(now, interval * intervals as u32)));
        }
        alarms.into_iter().flatten().min()
    }

    /// Whether each probe counts time for it, or has something to do, though the target stays as it is.
    fn has_running_clock(&self, upgrade: &Upgrade, is_down: bool) -> bool {
        if upgrade.is_stuck() || upgrade.is_upgraded_and_unreachable() {
            return upgrade.stuck_for < DEFAULT_DEFER_AFTER;
        }
        let is_recent = upgrade.arrived().is_some_and(|it| !it.health.has_passed_probation());
        let waves = &self.state().runs[&upgrade.id.rollout].waves;
        let counts_its_hour = waves.iter().any(|it| it.name == upgrade.wave && it.probation() == Probation::Recent);
        !is_down && (upgrade.needs_prompt_probe() || (is_recent && counts_its_hour))
    }
}
