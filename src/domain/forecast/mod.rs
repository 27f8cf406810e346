//! When each upgrade will start and end, from a simulation in which nothing new goes wrong.
//!
//! The forecast assumes that approvals come at once, and that a pause, a halt or a cluster's current blocker lasts.

pub mod completion;
mod durations;
pub mod simulation;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

pub use self::durations::{DEFAULT_DURATION, UpgradeDurations};
use self::simulation::Simulation;
use super::{
    admission::{Activity, Decision},
    events::state::State,
    reconcile::{
        preflight_result::PreflightResult,
        target_status::{TargetStatus, VersionPosition},
    },
    schedule::{time_after, window::Span},
    spec::fleet::FleetSpec,
    types::{
        names::{ClusterName, UpgradeId},
        wait::Reason,
    },
    upgrade::{
        SlotState, Upgrade, UpgradeEvent,
        attempt::{AttemptEnd, AttemptReport, AttemptStage},
    },
};

/// The expected start and end of each upgrade that is expected to end.
pub type Forecast = HashMap<UpgradeId, Span>;

/// The forecast ends after this time, because a later date would mean nothing.
const MAX_FORECAST_PERIOD: Duration = Duration::from_hours(24 * 366 * 2);

/// Returns the forecast, and the state that the fleet will be in at the end of the forecast.
pub fn forecast(
    state: State,
    fleet: &Arc<FleetSpec>,
    durations: &UpgradeDurations,
    start: Timestamp,
) -> (Forecast, State) {
    let mut run = ForecastRun::new(state, fleet, durations, start);
    run.run_until(time_after(start, MAX_FORECAST_PERIOD));
    let state = run.simulation.admission.into_state();
    let mut spans = run.spans;
    // An upgrade that will be held at a hop has no end to expect.
    spans.retain(|id, _| state.upgrades.get(id).is_none_or(|upgrade| !upgrade.is_waiting()));
    (spans, state)
}

/// Something that is scheduled to happen in the simulation.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum ForecastEvent {
    AttemptEnds(UpgradeId),
    Probe(ClusterName),
}

/// The probes that are due at one moment.
#[derive(Default)]
struct DueProbes {
    clusters: BTreeSet<ClusterName>,
    /// The upgrades that need a probe for themselves alone, by cluster.
    targets: BTreeMap<ClusterName, BTreeSet<UpgradeId>>,
}

impl DueProbes {
    fn add_target(&mut self, id: UpgradeId, simulation: &Simulation) {
        if simulation.has_many_targets(&id.cluster) {
            self.targets.entry(id.cluster.clone()).or_default().insert(id);
        } else {
            self.clusters.insert(id.cluster);
        }
    }
}

/// One computation of a forecast: a loop over scheduled events, on a virtual clock.
struct ForecastRun<'a> {
    simulation: Simulation,
    durations: &'a UpgradeDurations,
    now: Timestamp,
    events: BTreeSet<(Timestamp, ForecastEvent)>,
    /// The next probe of each cluster. A new probe replaces this entry, so that unwanted probes do not multiply.
    next_probes: HashMap<ClusterName, Timestamp>,
    /// The attempts that were in flight at the start, and that admission has not allowed to continue yet.
    held_attempts: Vec<Arc<Upgrade>>,
    /// Some rollout has `startWithin`. Nothing else changes an upgrade that has no slot, so only then do the clusters
    /// without a slot need probes.
    has_deadlines: bool,
    spans: Forecast,
}

impl<'a> ForecastRun<'a> {
    fn new(state: State, fleet: &Arc<FleetSpec>, durations: &'a UpgradeDurations, now: Timestamp) -> Self {
        let mut simulation = Simulation::new(state, fleet, "".into(), None, now);
        simulation.admission.assume_approvals();
        let in_flight = simulation.admission.state().upgrades.values().filter(|upgrade| upgrade.in_flight().is_some());
        let held_attempts = in_flight.filter(|upgrade| !upgrade.is_stuck() && !upgrade.is_overdue()).cloned().collect();
        let has_deadlines = fleet.rollouts.iter().any(|rollout| rollout.spec.start_within.is_some());
        let mut events = BTreeSet::new();
        if has_deadlines {
            for member in fleet.rollouts.iter().flat_map(|rollout| rollout.members.iter()) {
                events.insert((now, ForecastEvent::Probe(member.id.cluster.clone())));
            }
        }
        Self {
            simulation,
            durations,
            now,
            events,
            next_probes: HashMap::new(),
            held_attempts,
            has_deadlines,
            spans: Forecast::new(),
        }
    }

    fn run_until(&mut self, end: Timestamp) {
        while self.now < end {
            for upgrade in std::mem::take(&mut self.held_attempts) {
                if !self.try_continue(&upgrade) {
                    self.held_attempts.push(upgrade);
                }
            }
            let mut due = self.process_due_events();
            let wake = self.simulation.admission.review(self.now).wake;
            for id in wake.reserved {
                due.add_target(id, &self.simulation);
            }
            due.clusters.extend(wake.to_reconcile);
            if self.has_deadlines {
                due.clusters.extend(wake.to_refresh);
            }
            for cluster in &due.clusters {
                self.probe(cluster, None);
            }
            for (cluster, ids) in due.targets.iter().filter(|(cluster, _)| !due.clusters.contains(*cluster)) {
                self.probe(cluster, Some(ids));
            }
            if due.clusters.is_empty() && due.targets.is_empty() {
                let next_event = self.events.first().map(|(at, _)| *at);
                let Some(next) = next_event.into_iter().chain(self.simulation.admission.next_change()).min() else {
                    return;
                };
                self.now = next;
            }
        }
    }

    /// Schedules the end of an attempt in flight. Returns false if admission holds the attempt.
    fn try_continue(&mut self, upgrade: &Upgrade) -> bool {
        let decision = self.simulation.admission.decide_activity(upgrade, Activity::Write, self.now);
        if !matches!(decision, Decision::Proceed | Decision::Resume) {
            return false;
        }
        let Some(attempt) = upgrade.in_flight() else { return false };
        let duration = self.durations.expected(upgrade);
        let remaining = duration.mul_f64(1.0 - attempt.progress.ratio().min(1.0));
        let end = time_after(attempt.started_at, duration).max(time_after(self.now, remaining));
        self.simulation.transition(&upgrade.id, UpgradeEvent::SlotChanged(SlotState::AllSlots), self.now);
        self.spans.insert(upgrade.id.clone(), Span { start: attempt.started_at, end });
        self.events.insert((end, ForecastEvent::AttemptEnds(upgrade.id.clone())));
        true
    }

    fn process_due_events(&mut self) -> DueProbes {
        let mut due = DueProbes::default();
        while self.events.first().is_some_and(|(at, _)| *at <= self.now)
            && let Some((_, event)) = self.events.pop_first()
        {
            match event {
                ForecastEvent::AttemptEnds(id) => {
                    self.succeed(&id);
                    due.add_target(id, &self.simulation);
                }
                ForecastEvent::Probe(cluster) => {
                    due.clusters.insert(cluster);
                }
            }
        }
        due
    }

    fn succeed(&mut self, id: &UpgradeId) {
        let attempt = self.simulation.admission.state().upgrades.get(id).and_then(|upgrade| upgrade.in_flight());
        if attempt.is_some_and(|attempt| !matches!(attempt.stage, AttemptStage::CleaningUp(_))) {
            self.simulation.report(id, AttemptReport::WriteApplied, self.now);
            self.simulation.report(id, AttemptReport::Succeeded, self.now);
        }
        self.simulation.report(id, AttemptReport::Ended(AttemptEnd::default()), self.now);
        self.simulation.report(id, AttemptReport::Closed, self.now);
    }

    /// Probes a cluster, or `only` some of its targets. Schedules its next probe, and the ends of the attempts that start.
    fn probe(&mut self, cluster: &ClusterName, only: Option<&BTreeSet<UpgradeId>>) {
        let now = self.now;
        let probe = self.simulation.probe_targets(cluster, only, Duration::ZERO, now, unchanged_preflight);
        let planned = self.next_probes.remove(cluster);
        if let Some(planned) = planned {
            self.events.remove(&(planned, ForecastEvent::Probe(cluster.clone())));
        }

        let upgrades: Vec<_> = match only {
            Some(ids) => ids.iter().filter_map(|id| self.simulation.admission.state().upgrades.get(id)).collect(),
            None => self.simulation.upgrades_in(cluster).collect(),
        };
        let needs_probe_now = upgrades
            .iter()
            .any(|upgrade| upgrade.waits_for(Reason::InProgress) && upgrade.is_waiting() && upgrade.from.is_some());
        // A probe of an upgraded target is of use only if it brings a soak further.
        let is_soaking = upgrades.iter().any(|upgrade| self.simulation.admission.is_soak_clock_running(&upgrade.id));
        let soak_probe_at = if is_soaking { probe.next_probe_at } else { None };
        let for_other_targets = planned.filter(|_| only.is_some());
        let times = [needs_probe_now.then_some(now), probe.deadline, soak_probe_at, for_other_targets];
        if let Some(at) = times.into_iter().flatten().min() {
            self.events.insert((at, ForecastEvent::Probe(cluster.clone())));
            self.next_probes.insert(cluster.clone(), at);
        }

        for upgrade in probe.started {
            let end = time_after(now, self.durations.expected(&upgrade));
            // An upgrade with several hops keeps the start of its first hop.
            self.spans.entry(upgrade.id.clone()).or_insert(Span { start: now, end }).end = end;
            self.events.insert((end, ForecastEvent::AttemptEnds(upgrade.id.clone())));
        }
    }
}

/// The result that a preflight would have if the target stayed as it was last seen.
fn unchanged_preflight(upgrade: &Upgrade) -> Option<PreflightResult> {
    if !upgrade.is_waiting() && !upgrade.is_on_final_version() {
        return upgrade.has_changed_version().then(PreflightResult::default);
    }
    let waits = upgrade.current_waits().iter();
    let blockers: Vec<_> =
        waits.filter(|wait| !wait.reason.is_gate() && wait.reason != Reason::InProgress).cloned().collect();
    if !blockers.is_empty() {
        return upgrade.is_waiting().then(|| PreflightResult { blockers, ..PreflightResult::default() });
    }
    let status = if upgrade.is_on_final_version() || upgrade.is_waiting_at_hop() {
        TargetStatus::healthy(VersionPosition::OnVersion, upgrade.hop_version())
    } else if let Some(rollback) = upgrade.rollback() {
        TargetStatus::healthy(VersionPosition::OtherVersion, &rollback.from)
    } else {
        TargetStatus::healthy(VersionPosition::OtherVersion, upgrade.from.as_ref()?)
    };
    Some(PreflightResult {
        // The real preflight has passed, so if the upgrade goes to an earlier version, that is allowed.
        status: Some(TargetStatus { is_previous_version: true, ..status }),
        remaining_hops: upgrade.path.remaining.clone(),
        fingerprint: upgrade.fingerprint.clone(),
        driver_state: upgrade.driver_state.clone(),
        ..PreflightResult::default()
    })
}
