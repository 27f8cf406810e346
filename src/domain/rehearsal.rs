//! The actors' decisions with no actors: the same functions, in the same order, on a clock that the caller sets.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{
    agenda::{Agenda, Entry},
    change::{Change, upgrade_changes},
    docket::{Case, Docket},
    finding::{Finding, Inquiry},
    ledger::{Ledger, Soak},
    names::{ClusterName, StoreId, UpgradeId},
    schedule::{Timing, later},
    settle::Next,
    state::State,
    upgrade::Upgrade,
};

pub struct Rehearsal {
    pub ledger: Ledger,
    clusters: BTreeMap<ClusterName, (Docket, Vec<Entry>)>,
    store: StoreId,
    attempts: u64,
    /// What the counters would have been given.
    pub results: u64,
}

/// What came of a look at a cluster.
#[derive(Debug, Default)]
pub struct Looked {
    /// It has an attempt in flight now.
    pub began: Option<Arc<Upgrade>>,
    /// When the soak wants another look.
    pub watch: Option<Timestamp>,
    /// What the clock says to each upgrade that waits.
    pub timings: Vec<Timing>,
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
        let mut ledger = Ledger::new(state, probe_interval);
        ledger.load(agenda.clone(), now);
        for entry in agenda.entries(&ledger.state().runs) {
            parts.entry(entry.id.cluster.clone()).or_default().1.push(entry);
        }
        let docket = |(name, (stored, entries)): (ClusterName, (State, Vec<Entry>))| {
            let entries =
                ledger.state().clusters.get(&name).map(|cluster| cluster.matched(&entries)).unwrap_or(entries);
            let mut docket = Docket::new(name.clone(), stored);
            docket.enrol(&entries, now).iter().for_each(|change| ledger.hear(change, now));
            (name, (docket, entries))
        };
        let clusters = parts.into_iter().map(docket).collect();
        Self { ledger, clusters, store, attempts: 0, results: 0 }
    }

    pub fn upgrades_in(&self, cluster: &ClusterName) -> impl Iterator<Item = &Arc<Upgrade>> {
        let found = self.clusters.get(cluster).into_iter();
        found.flat_map(|(docket, entries)| entries.iter().filter_map(|entry| docket.get(&entry.id)))
    }

    fn commit(&mut self, changes: &[Change], now: Timestamp) {
        changes.iter().for_each(|change| self.ledger.hear(change, now));
        self.results +=
            changes.iter().map(|it| if let Change::Count(tally) = it { tally.count } else { 0 }).sum::<u64>();
    }

    pub fn edit(&mut self, id: &UpgradeId, now: Timestamp, edit: impl FnOnce(&mut Upgrade)) {
        let Some((docket, entries)) = self.clusters.get_mut(&id.cluster) else { return };
        let mut changes = docket.edit(id, now, edit);
        if docket.get(id).is_some_and(|upgrade| upgrade.in_flight().is_none()) {
            changes.extend(docket.enrol(entries, now));
        }
        self.commit(&changes, now);
    }

    /// `find` stands for the Validator. An upgrade for which it has nothing is left as it is.
    pub fn look(
        &mut self,
        cluster: &ClusterName,
        now: Timestamp,
        mut find: impl FnMut(&Upgrade) -> Option<Finding>,
    ) -> Looked {
        let mut looked = Looked::default();
        let Some((docket, entries)) = self.clusters.get_mut(cluster) else { return looked };
        let upgrades: Vec<_> =
            entries.iter().filter_map(|entry| Some((entry, docket.get(&entry.id)?.clone()))).collect();
        let findings: Vec<_> =
            upgrades.iter().map(|(_, it)| it.in_flight().is_none().then(|| find(it)).flatten()).collect();
        let mut cases = Vec::new();
        for ((entry, upgrade), finding) in upgrades.iter().zip(&findings) {
            let inquiry = Inquiry::new(entry, upgrade, finding.as_ref());
            let clearance = inquiry.clearance(self.ledger.consult(inquiry.question.clone(), now), now);
            let watch = if let Soak::Watch(pause) = clearance.answer.soak { Some(later(now, pause)) } else { None };
            looked.watch = looked.watch.into_iter().chain(watch).min();
            looked.timings.extend(inquiry.minds_clock.then(|| clearance.timing.clone()));
            cases.push(Case { entry, finding: finding.as_ref(), clearance });
        }
        let (mut changes, next) = docket.decide(cases, &self.store, now, || {
            self.attempts += 1;
            format!("rehearsed-{}", self.attempts).as_str().into()
        });
        changes.drain(..).for_each(|change| self.ledger.hear(&change, now));
        let mut upgrade = match next {
            Next::Start(upgrade) if self.ledger.gates(&upgrade).is_empty() => *upgrade,
            Next::Follow(upgrade) => *upgrade,
            Next::Start(_) | Next::Rest => return looked,
        };
        if let Some(before) = docket.get(&upgrade.id) {
            changes = upgrade_changes(before, &mut upgrade, now);
        }
        docket.accept(looked.began.insert(Arc::new(upgrade)).clone());
        self.commit(&changes, now);
        looked
    }
}
