//! A fleet without actors or I/O, on a clock that the caller sets. It calls the same functions as the daemon, in the
//! same order. The forecast, `plan` and the property tests run on it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use crate::domain::{
    admission::AdmissionState,
    events::{change::Change, state::State},
    reconcile::{
        ClusterReconciler, NextAttempt, ReconcileInput,
        preflight_result::{PreflightResult, StartRequest},
    },
    schedule::time_after,
    spec::fleet::{FleetSpec, UpgradeSpec},
    types::names::{ClusterName, StoreId, UpgradeId},
    upgrade::{Upgrade, UpgradeEvent, attempt::AttemptReport},
};

/// Admission, and a reconciler for each cluster.
pub struct Simulation {
    pub admission: AdmissionState,
    clusters: BTreeMap<ClusterName, ClusterReconciler>,
    store: StoreId,
    probe_interval: Option<Duration>,
    attempt_count: u64,
    /// How many results of attempts the metrics would have counted.
    pub result_count: u64,
}

/// The outcome of one simulated probe of a cluster.
#[derive(Debug, Default)]
pub struct SimulatedProbe {
    /// The upgrades whose attempts this probe has started.
    pub started: Vec<Arc<Upgrade>>,
    /// When an upgraded target needs another probe.
    pub next_probe_at: Option<Timestamp>,
    /// When a window, a freeze or `upgradeAt` next changes for a waiting upgrade.
    pub schedule_changes_at: Option<Timestamp>,
    /// The earliest `startWithin` deadline of a waiting upgrade.
    pub deadline: Option<Timestamp>,
}

impl Simulation {
    pub fn new(
        state: State,
        fleet: &Arc<FleetSpec>,
        store: StoreId,
        probe_interval: Option<Duration>,
        now: Timestamp,
    ) -> Self {
        let mut by_cluster = BTreeMap::<ClusterName, (State, Vec<UpgradeSpec>)>::new();
        for (id, upgrade) in &state.upgrades {
            let (stored, _) = by_cluster.entry(id.cluster.clone()).or_default();
            stored.upgrades.insert(id.clone(), upgrade.clone());
        }
        let mut admission = AdmissionState::new(state);
        admission.load_spec(fleet.clone(), now);
        for spec in fleet.upgrade_specs(&admission.state().runs) {
            let (_, specs) = by_cluster.entry(spec.id.cluster.clone()).or_default();
            specs.push(spec);
        }
        let mut clusters = BTreeMap::new();
        for (name, (mut stored, specs)) in by_cluster {
            if let Some(cluster) = admission.state().clusters.get(&name) {
                stored.clusters.insert(name.clone(), cluster.clone());
            }
            let mut reconciler = ClusterReconciler::new(name.clone(), stored);
            for change in reconciler.apply_spec(specs.into(), now) {
                admission.apply_committed(&change, now);
            }
            clusters.insert(name, reconciler);
        }
        Self { admission, clusters, store, probe_interval, attempt_count: 0, result_count: 0 }
    }

    pub fn upgrades_in(&self, cluster: &ClusterName) -> impl Iterator<Item = &Arc<Upgrade>> {
        self.clusters.get(cluster).into_iter().flat_map(ClusterReconciler::listed)
    }

    /// See [`ClusterReconciler::has_many_targets`].
    pub fn has_many_targets(&self, cluster: &ClusterName) -> bool {
        self.clusters.get(cluster).is_some_and(ClusterReconciler::has_many_targets)
    }

    fn commit(&mut self, changes: &[Change], now: Timestamp) {
        for change in changes {
            self.admission.apply_committed(change, now);
            if let Change::Count(counted) = change
                && counted.kind.step.is_none()
            {
                self.result_count += counted.count;
            }
        }
    }

    pub fn transition(&mut self, id: &UpgradeId, event: UpgradeEvent, now: Timestamp) {
        let Some(reconciler) = self.clusters.get_mut(&id.cluster) else { return };
        let changes = reconciler.transition(id, event, now);
        self.commit(&changes, now);
    }

    pub fn report(&mut self, id: &UpgradeId, report: AttemptReport, now: Timestamp) {
        self.transition(id, UpgradeEvent::Reported(report), now);
    }

    /// Probes a cluster. `preflight` stands in for the Validator, and an upgrade with no result is left unchanged.
    pub fn probe(
        &mut self,
        cluster: &ClusterName,
        now: Timestamp,
        preflight: impl FnMut(&Upgrade) -> Option<PreflightResult>,
    ) -> SimulatedProbe {
        self.slow_probe(cluster, Duration::ZERO, now, preflight)
    }

    /// Like [`Self::probe`], for a probe that began `took` before `now`.
    pub fn slow_probe(
        &mut self,
        cluster: &ClusterName,
        took: Duration,
        now: Timestamp,
        preflight: impl FnMut(&Upgrade) -> Option<PreflightResult>,
    ) -> SimulatedProbe {
        self.probe_targets(cluster, None, took, now, preflight)
    }

    /// Like [`Self::slow_probe`], for a probe that covers `only` these upgrades.
    pub fn probe_targets(
        &mut self,
        cluster: &ClusterName,
        only: Option<&BTreeSet<UpgradeId>>,
        took: Duration,
        now: Timestamp,
        mut preflight: impl FnMut(&Upgrade) -> Option<PreflightResult>,
    ) -> SimulatedProbe {
        let Some(reconciler) = self.clusters.get_mut(cluster) else { return SimulatedProbe::default() };
        let (specs, upgrades) = reconciler.covered_by(only);
        let not_in_flight = upgrades.iter().filter(|upgrade| upgrade.in_flight().is_none());
        let preflights: HashMap<_, _> =
            not_in_flight.filter_map(|upgrade| Some((upgrade.id.clone(), preflight(upgrade)?))).collect();
        let requests = StartRequest::for_all(&specs, &upgrades, &preflights);
        let decisions: Vec<_> = requests
            .iter()
            .map(|request| request.decision(self.admission.query_gates(request.query.clone()), now))
            .collect();
        let waiting = upgrades.iter().zip(&decisions).filter(|(upgrade, _)| upgrade.is_waiting());
        let deadline = waiting.filter_map(|(_, decision)| decision.timing.deadline).min();

        let input = ReconcileInput {
            preflights: &preflights,
            decisions,
            took,
            interval: self.probe_interval,
            store: &self.store,
            now,
        };
        let output = reconciler.reconcile(input, || {
            self.attempt_count += 1;
            format!("simulated-{}", self.attempt_count).as_str().into()
        });
        for (id, sample) in &output.samples {
            self.admission.add_soak_sample(id, *sample);
        }
        self.commit(&output.changes, now);
        let next_probe_at = output.probe_delay().map(|delay| time_after(now, delay));
        let mut started = Vec::new();
        for attempt in output.attempts {
            match attempt {
                NextAttempt::Start(upgrade, changes) if self.admission.start_gates(&upgrade).is_empty() => {
                    if let Some(reconciler) = self.clusters.get_mut(cluster) {
                        reconciler.insert_stored(upgrade.clone());
                    }
                    self.commit(&changes, now);
                    started.push(upgrade);
                }
                NextAttempt::Follow(upgrade) => started.push(upgrade),
                NextAttempt::Start(..) => {}
            }
        }
        SimulatedProbe { started, next_probe_at, schedule_changes_at: output.schedule_changes_at, deadline }
    }
}
