//! The actors' decisions with no actors: the same functions, in the same order, on a clock that the caller sets.

use std::{
    collections::{BTreeMap, HashMap},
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

pub struct Simulation {
    pub admission: AdmissionState,
    clusters: BTreeMap<ClusterName, ClusterReconciler>,
    store: StoreId,
    probe_interval: Option<Duration>,
    attempts: u64,
    /// What the counters would have been given.
    pub results: u64,
}

/// What came of a probe of a cluster.
#[derive(Debug, Default)]
pub struct SimulatedProbe {
    /// It has an attempt in flight now.
    pub started: Option<Arc<Upgrade>>,
    /// When an upgraded target wants another probe.
    pub next_probe_at: Option<Timestamp>,
    /// When the calendar next changes the answer to an upgrade that waits.
    pub clock_changes_at: Option<Timestamp>,
    /// When it will be too late for one of them to start.
    pub deadline: Option<Timestamp>,
}

impl Simulation {
    pub fn new(
        state: State,
        agenda: &Arc<FleetSpec>,
        store: StoreId,
        probe_interval: Option<Duration>,
        now: Timestamp,
    ) -> Self {
        let mut parts = BTreeMap::<ClusterName, (State, Vec<UpgradeSpec>)>::new();
        for (id, upgrade) in &state.upgrades {
            parts.entry(id.cluster.clone()).or_default().0.upgrades.insert(id.clone(), upgrade.clone());
        }
        let mut ledger = AdmissionState::new(state);
        ledger.load_spec(agenda.clone(), now);
        for entry in agenda.upgrade_specs(&ledger.state().runs) {
            parts.entry(entry.id.cluster.clone()).or_default().1.push(entry);
        }
        let mut clusters = BTreeMap::new();
        for (name, (mut stored, entries)) in parts {
            stored.clusters.extend(ledger.state().clusters.get(&name).map(|cluster| (name.clone(), cluster.clone())));
            let mut reconciler = ClusterReconciler::new(name.clone(), stored);
            for change in reconciler.apply_spec(entries.into(), now) {
                ledger.apply_committed(&change, now);
            }
            clusters.insert(name, reconciler);
        }
        Self { admission: ledger, clusters, store, probe_interval, attempts: 0, results: 0 }
    }

    pub fn upgrades_in(&self, cluster: &ClusterName) -> impl Iterator<Item = &Arc<Upgrade>> {
        self.clusters.get(cluster).into_iter().flat_map(ClusterReconciler::listed)
    }

    fn commit(&mut self, changes: &[Change], now: Timestamp) {
        for change in changes {
            self.admission.apply_committed(change, now);
            if let Change::Count(tally) = change
                && tally.kind.step.is_none()
            {
                self.results += tally.count;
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

    /// `find` stands for the Validator. An upgrade for which it has nothing is left as it is.
    pub fn probe(
        &mut self,
        cluster: &ClusterName,
        now: Timestamp,
        find: impl FnMut(&Upgrade) -> Option<PreflightResult>,
    ) -> SimulatedProbe {
        self.slow_probe(cluster, Duration::ZERO, now, find)
    }

    /// The same for a probe that began `took` before `now`.
    pub fn slow_probe(
        &mut self,
        cluster: &ClusterName,
        took: Duration,
        now: Timestamp,
        mut find: impl FnMut(&Upgrade) -> Option<PreflightResult>,
    ) -> SimulatedProbe {
        let Some(reconciler) = self.clusters.get_mut(cluster) else { return SimulatedProbe::default() };
        let upgrades: Vec<_> = reconciler.listed().cloned().collect();
        let at_rest = upgrades.iter().filter(|upgrade| upgrade.in_flight().is_none());
        let findings: HashMap<_, _> =
            at_rest.filter_map(|upgrade| Some((upgrade.id.clone(), find(upgrade)?))).collect();
        let inquiries = StartRequest::for_all(reconciler.specs(), &upgrades, &findings).into_iter();
        let clearances: Vec<_> =
            inquiries.map(|it| it.decision(self.admission.query_gates(it.query.clone()), now)).collect();
        let waiting = reconciler.listed().zip(&clearances).filter(|(upgrade, _)| upgrade.is_waiting());
        let deadline = waiting.filter_map(|(_, clearance)| clearance.timing.deadline).min();

        let probe = ReconcileInput {
            preflights: &findings,
            decisions: clearances,
            took,
            interval: self.probe_interval,
            store: &self.store,
            now,
        };
        let reconciled = reconciler.reconcile(probe, || {
            self.attempts += 1;
            format!("rehearsed-{}", self.attempts).as_str().into()
        });
        for (id, sample) in &reconciled.samples {
            self.admission.add_soak_sample(id, *sample);
        }
        self.commit(&reconciled.changes, now);
        let began = match reconciled.next {
            Some(NextAttempt::Start(upgrade, changes)) if self.admission.start_gates(&upgrade).is_empty() => {
                if let Some(reconciler) = self.clusters.get_mut(cluster) {
                    reconciler.insert_stored(upgrade.clone());
                }
                self.commit(&changes, now);
                Some(upgrade)
            }
            Some(NextAttempt::Follow(upgrade)) => Some(upgrade),
            Some(NextAttempt::Start(..)) | None => None,
        };
        let watch =
            reconciled.read_within.into_iter().chain(reconciled.probe_within).min().map(|pause| time_after(now, pause));
        SimulatedProbe {
            started: began,
            next_probe_at: watch,
            clock_changes_at: reconciled.schedule_changes_at,
            deadline,
        }
    }
}
