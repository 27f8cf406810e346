//! The actors' decisions with no actors: the same functions, in the same order, on a clock that the caller sets.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use crate::domain::{
    admission::Ledger,
    events::{change::Change, state::State},
    reconcile::{
        ClusterReconciler, Next, Probe,
        preflight_result::{Finding, Inquiry},
    },
    schedule::later,
    spec::fleet::{Agenda, Entry},
    types::names::{ClusterName, StoreId, UpgradeId},
    upgrade::{Upgrade, UpgradeEvent, attempt::Report},
};

pub struct Rehearsal {
    pub ledger: Ledger,
    clusters: BTreeMap<ClusterName, ClusterReconciler>,
    store: StoreId,
    probe_interval: Option<Duration>,
    attempts: u64,
    /// What the counters would have been given.
    pub results: u64,
}

/// What came of a probe of a cluster.
#[derive(Debug, Default)]
pub struct Looked {
    /// It has an attempt in flight now.
    pub began: Option<Arc<Upgrade>>,
    /// When an upgraded target wants another probe.
    pub watch: Option<Timestamp>,
    /// When the calendar next changes the answer to an upgrade that waits.
    pub clock_changes_at: Option<Timestamp>,
    /// When it will be too late for one of them to start.
    pub deadline: Option<Timestamp>,
}

impl Rehearsal {
    pub fn new(
        state: State,
        agenda: &Arc<Agenda>,
        store: StoreId,
        probe_interval: Option<Duration>,
        now: Timestamp,
    ) -> Self {
        let mut parts = BTreeMap::<ClusterName, (State, Vec<Entry>)>::new();
        for (id, upgrade) in &state.upgrades {
            parts.entry(id.cluster.clone()).or_default().0.upgrades.insert(id.clone(), upgrade.clone());
        }
        let mut ledger = Ledger::new(state);
        ledger.load(agenda.clone(), now);
        for entry in agenda.entries(&ledger.state().runs) {
            parts.entry(entry.id.cluster.clone()).or_default().1.push(entry);
        }
        let mut clusters = BTreeMap::new();
        for (name, (mut stored, entries)) in parts {
            stored.clusters.extend(ledger.state().clusters.get(&name).map(|cluster| (name.clone(), cluster.clone())));
            let mut reconciler = ClusterReconciler::new(name.clone(), stored);
            for change in reconciler.assign(entries.into(), now) {
                ledger.hear(&change, now);
            }
            clusters.insert(name, reconciler);
        }
        Self { ledger, clusters, store, probe_interval, attempts: 0, results: 0 }
    }

    pub fn upgrades_in(&self, cluster: &ClusterName) -> impl Iterator<Item = &Arc<Upgrade>> {
        self.clusters.get(cluster).into_iter().flat_map(ClusterReconciler::listed)
    }

    fn commit(&mut self, changes: &[Change], now: Timestamp) {
        for change in changes {
            self.ledger.hear(change, now);
            if let Change::Count(tally) = change
                && tally.kind.segment.is_none()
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

    pub fn report(&mut self, id: &UpgradeId, report: Report, now: Timestamp) {
        self.transition(id, UpgradeEvent::Reported(report), now);
    }

    /// `find` stands for the Validator. An upgrade for which it has nothing is left as it is.
    pub fn look(
        &mut self,
        cluster: &ClusterName,
        now: Timestamp,
        find: impl FnMut(&Upgrade) -> Option<Finding>,
    ) -> Looked {
        self.slow_look(cluster, Duration::ZERO, now, find)
    }

    /// The same for a probe that began `took` before `now`.
    pub fn slow_look(
        &mut self,
        cluster: &ClusterName,
        took: Duration,
        now: Timestamp,
        mut find: impl FnMut(&Upgrade) -> Option<Finding>,
    ) -> Looked {
        let Some(reconciler) = self.clusters.get_mut(cluster) else { return Looked::default() };
        let upgrades: Vec<_> = reconciler.listed().cloned().collect();
        let at_rest = upgrades.iter().filter(|upgrade| upgrade.in_flight().is_none());
        let findings: HashMap<_, _> =
            at_rest.filter_map(|upgrade| Some((upgrade.id.clone(), find(upgrade)?))).collect();
        let inquiries = Inquiry::of_all(reconciler.entries(), &upgrades, &findings).into_iter();
        let clearances: Vec<_> =
            inquiries.map(|it| it.clearance(self.ledger.consult(it.question.clone()), now)).collect();
        let waiting = reconciler.listed().zip(&clearances).filter(|(upgrade, _)| upgrade.is_waiting());
        let deadline = waiting.filter_map(|(_, clearance)| clearance.timing.deadline).min();

        let probe =
            Probe { findings: &findings, clearances, took, interval: self.probe_interval, store: &self.store, now };
        let reconciled = reconciler.reconcile(probe, || {
            self.attempts += 1;
            format!("rehearsed-{}", self.attempts).as_str().into()
        });
        for (id, sample) in &reconciled.samples {
            self.ledger.add_sample(id, *sample);
        }
        self.commit(&reconciled.changes, now);
        let began = match reconciled.next {
            Some(Next::Start(upgrade, changes)) if self.ledger.gates(&upgrade).is_empty() => {
                if let Some(reconciler) = self.clusters.get_mut(cluster) {
                    reconciler.accept(upgrade.clone());
                }
                self.commit(&changes, now);
                Some(upgrade)
            }
            Some(Next::Follow(upgrade)) => Some(upgrade),
            Some(Next::Start(..)) | None => None,
        };
        let watch =
            reconciled.read_within.into_iter().chain(reconciled.probe_within).min().map(|pause| later(now, pause));
        Looked { began, watch, clock_changes_at: reconciled.clock_changes_at, deadline }
    }
}
