//! One cluster's part of the state. Every method returns the changes that bring the store up to it.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    agenda::Entry,
    change::{Change, cluster_changes, upgrade_changes},
    finding::Finding,
    ledger::Answer,
    matches::MatchesByRollout,
    names::{AttemptId, ClusterName, StoreId, UpgradeId},
    schedule::Timing,
    settle::{Next, Situation, settle},
    state::{ClusterState, State},
    upgrade::{Phase, Upgrade},
    wait::{Reason, Wait},
};

/// What the clock and Admission say to one upgrade.
#[derive(Clone, Debug, Default)]
pub struct Clearance {
    pub timing: Timing,
    pub answer: Answer,
}

/// One upgrade's part in a look at its cluster. One that is in flight has no finding.
pub struct Case<'a> {
    pub entry: &'a Entry,
    pub finding: Option<&'a Finding>,
    pub clearance: Clearance,
}

#[derive(Debug)]
pub struct Docket {
    cluster: ClusterState,
    is_stored: bool,
    upgrades: BTreeMap<UpgradeId, Arc<Upgrade>>,
}

impl Docket {
    pub fn new(name: ClusterName, mut stored: State) -> Self {
        let cluster = stored.clusters.remove(&name).map(Arc::unwrap_or_clone);
        Self {
            is_stored: cluster.is_some(),
            cluster: cluster.unwrap_or_else(|| ClusterState::new(name)),
            upgrades: stored.upgrades,
        }
    }

    pub fn cluster(&self) -> &ClusterState {
        &self.cluster
    }

    pub fn get(&self, id: &UpgradeId) -> Option<&Arc<Upgrade>> {
        self.upgrades.get(id)
    }

    pub fn in_flight(&self) -> impl Iterator<Item = &Arc<Upgrade>> {
        self.upgrades.values().filter(|upgrade| upgrade.in_flight().is_some())
    }

    /// Acts on a look. One target moves at a time, so at most one is returned to start or to follow.
    pub fn decide<'a>(
        &mut self,
        cases: impl IntoIterator<Item = Case<'a>>,
        store: &StoreId,
        now: Timestamp,
        mut new_id: impl FnMut() -> AttemptId,
    ) -> (Vec<Change>, Next) {
        let moving = self.in_flight().find(|upgrade| upgrade.in_flight().is_some_and(|attempt| !attempt.parked));
        let (mut busy_with, mut changes, mut chosen) =
            (moving.map(|upgrade| upgrade.id.clone()), Vec::new(), Next::Rest);
        for Case { entry, finding, clearance: Clearance { timing, mut answer } } in cases {
            let busy = busy_with.as_ref().map(|UpgradeId { rollout, target, .. }| {
                Wait::new(Reason::ClusterBusy, format!("rollout {rollout} is moving {target} in this cluster"))
            });
            if let Some(busy) = &busy {
                answer.gates.retain(|gate| !gate.reason.is_queue());
                answer.gates.push(busy.clone());
            }
            let mut next = Next::Rest;
            changes.extend(self.edit(&entry.id, now, |upgrade| {
                match finding.filter(|it| upgrade.in_flight().is_none() && !it.is_unchanged) {
                    Some(finding) => {
                        let situation =
                            Situation { rules: &entry.rules, finding, timing: &timing, answer: &answer, store, now };
                        match (settle(upgrade, situation, &mut new_id), busy) {
                            (settled, None) => next = settled,
                            (Next::Follow(_), Some(busy)) if upgrade.is_waiting() => upgrade.start_over([busy]),
                            _ => {}
                        }
                    }
                    None if answer.defer && upgrade.is_stuck() => {
                        upgrade.park(true);
                        upgrade.phase = Phase::Deferred;
                    }
                    None => {}
                }
            }));
            if next != Next::Rest {
                (busy_with, chosen) = (Some(entry.id.clone()), next);
            }
        }
        (changes, chosen)
    }

    /// Takes what selectors have found. One that could not be read keeps its last matches, and a run keeps the targets
    /// that it has touched for as long as they exist: an upgrade may change the very label that found them.
    pub fn rematch(
        &mut self,
        entries: &[Entry],
        mut found: MatchesByRollout,
        is_gone: impl Fn(&UpgradeId) -> bool,
        now: Timestamp,
    ) -> Vec<Change> {
        for entry in entries.iter().filter(|entry| entry.rules.selects && !entry.id.target.stands_for_selector()) {
            let is_touched = |it: &Arc<Upgrade>| {
                it.in_flight().is_some() || (it.run == entry.run && (it.has_moved() || it.spends_budget()))
            };
            let is_kept = self.get(&entry.id).is_some_and(is_touched) && !is_gone(&entry.id);
            if let Some(matches) =
                found.get_mut(&entry.id.rollout).filter(|it| is_kept && !it.targets.contains(&entry.id.target))
            {
                matches.targets.push(entry.id.target.clone());
            }
        }
        found.values_mut().for_each(|matches| matches.targets.sort());
        self.edit_cluster(now, |state| {
            state
                .matches
                .retain(|name, _| entries.iter().any(|entry| entry.rules.selects && entry.id.rollout == *name));
            state.matches.extend(found);
        })
    }

    pub fn edit_cluster(&mut self, now: Timestamp, edit: impl FnOnce(&mut ClusterState)) -> Vec<Change> {
        let before = self.cluster.clone();
        edit(&mut self.cluster);
        cluster_changes(std::mem::replace(&mut self.is_stored, true).then_some(&before), &self.cluster, now)
    }

    pub fn edit(&mut self, id: &UpgradeId, now: Timestamp, edit: impl FnOnce(&mut Upgrade)) -> Vec<Change> {
        let Some(before) = self.upgrades.get_mut(id) else { return Vec::new() };
        let mut after = Upgrade::clone(before);
        edit(&mut after);
        let changes = upgrade_changes(before, &mut after, now);
        *before = Arc::new(after);
        changes
    }

    /// Takes an upgrade that Admission has stored.
    pub fn accept(&mut self, upgrade: Arc<Upgrade>) {
        self.upgrades.insert(upgrade.id.clone(), upgrade);
    }

    /// Follows the fleet file. An attempt in flight keeps its run, and the next run waits for its end.
    pub fn enrol(&mut self, entries: &[Entry], now: Timestamp) -> Vec<Change> {
        let wanted: HashSet<_> = entries.iter().map(|entry| &entry.id).collect();
        let dropped: Vec<_> = self.upgrades.keys().filter(|id| !wanted.contains(id)).cloned().collect();
        let mut changes = Vec::new();
        for id in dropped {
            changes.extend(self.edit(&id, now, |upgrade| {
                upgrade.listed = false;
                // A person's rollback, and the halt that goes with it, outlast a gap in the file.
                if upgrade.recalled.is_none() && !upgrade.id.target.stands_for_selector() {
                    upgrade.cancel(Wait::removed());
                }
            }));
        }
        for entry in entries {
            changes.extend(self.enter(entry, now));
        }
        changes
    }

    fn enter(&mut self, entry: &Entry, now: Timestamp) -> Vec<Change> {
        let (Entry { id, run, wave, .. }, to) = (entry, &entry.rules.version);
        if self.get(id).is_some_and(|upgrade| upgrade.run == *run || upgrade.in_flight().is_some()) {
            return self.edit(id, now, |upgrade| {
                // Its labels have changed, and with them the override that selects it.
                let is_settled = upgrade.spends_budget() || upgrade.reason() == Some(Reason::Skipped);
                if upgrade.run == *run && upgrade.to != *to && upgrade.in_flight().is_none() && !is_settled {
                    let fresh = Upgrade::new(id.clone(), *run, wave.clone(), to.clone(), Some(upgrade));
                    *upgrade = Upgrade { revision: upgrade.revision, ..fresh };
                    upgrade.ladder.ahead.clone_from(&entry.rules.via);
                }
                (upgrade.listed, upgrade.wave) = (true, wave.clone());
                if upgrade.reason() == Some(Reason::Removed) {
                    upgrade.enter(Phase::New, None);
                }
            });
        }
        let mut changes = self.edit(id, now, |upgrade| upgrade.cancel(Wait::superseded(*run, to)));
        let earlier = self.get(id).map(Arc::as_ref);
        let mut upgrade = Upgrade::new(id.clone(), *run, wave.clone(), to.clone(), earlier);
        upgrade.ladder.ahead.clone_from(&entry.rules.via);
        self.accept(Arc::new(upgrade));
        changes.extend(self.edit(id, now, |_| {}));
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::{
        attempt::Report,
        fixtures::{agenda, at, ended, id, rules, state_of, upgrading},
        names::RunNumber,
        run::Run,
    };

    fn run(number: u32) -> Vec<Entry> {
        let run = Run { number: RunNumber(number), ..Run::new(&rules("3.0"), None, at(0)) };
        agenda(rules("3.0"), &["a"]).entries(&[(run.rollout.clone(), run)].into()).collect()
    }

    fn standing(docket: &Docket) -> (u32, Phase, bool) {
        let upgrade = docket.get(&id("a")).unwrap();
        (upgrade.run.0, upgrade.phase, upgrade.listed)
    }

    #[test]
    fn a_new_run_waits_for_the_attempt_in_flight() {
        let mut docket = Docket::new("a".into(), state_of(vec![upgrading("a")]));
        docket.enrol(&run(2), at(0));
        assert_eq!(standing(&docket), (1, Phase::Upgrading, true));
        for report in [Report::Landed, Report::Reached, ended()] {
            docket.edit(&id("a"), at(1), |upgrade| upgrade.apply(report, at(1)));
        }
        docket.enrol(&run(2), at(2));
        assert_eq!(standing(&docket), (2, Phase::New, true));
        assert!(docket.get(&id("a")).unwrap().last_move.is_some());
    }

    #[test]
    fn an_upgrade_that_is_listed_again_starts_over() {
        let mut docket = Docket::new("a".into(), State::default());
        docket.enrol(&run(1), at(0));
        assert_eq!(docket.enrol(&run(1), at(1)), []);
        docket.enrol(&[], at(2));
        assert_eq!(standing(&docket), (1, Phase::Cancelled, false));
        docket.enrol(&run(1), at(3));
        assert_eq!(standing(&docket), (1, Phase::New, true));
    }
}
