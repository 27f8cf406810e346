//! One cluster's part of the state. Every method returns the changes that bring the store up to it.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    change::{Change, cluster_changes, upgrade_changes},
    names::{ClusterName, RunNumber, UpgradeId, WaveName},
    state::{ClusterState, State},
    upgrade::{Phase, Upgrade},
    version::Version,
    wait::Reason,
};

/// An upgrade that the fleet file asks for.
#[derive(Clone, Debug)]
pub struct Entry {
    pub id: UpgradeId,
    pub run: RunNumber,
    pub wave: WaveName,
    pub to: Version,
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

    /// One target moves at a time.
    pub fn in_flight(&self) -> Option<&Arc<Upgrade>> {
        self.upgrades.values().find(|upgrade| upgrade.in_flight().is_some())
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
                upgrade.cancel(Reason::Removed, "the fleet file no longer asks for it");
            }));
        }
        for entry in entries {
            changes.extend(self.enter(entry, now));
        }
        changes
    }

    fn enter(&mut self, entry: &Entry, now: Timestamp) -> Vec<Change> {
        let Entry { id, run, wave, to } = entry;
        if self.get(id).is_some_and(|upgrade| upgrade.run == *run || upgrade.in_flight().is_some()) {
            return self.edit(id, now, |upgrade| {
                (upgrade.listed, upgrade.wave) = (true, wave.clone());
                if upgrade.phase == Phase::Cancelled {
                    upgrade.enter(Phase::New, None);
                }
            });
        }
        let message = format!("run {run} asks for {to} instead");
        let mut changes = self.edit(id, now, |upgrade| upgrade.cancel(Reason::Superseded, &message));
        let earlier = self.get(id).map(Arc::as_ref);
        self.accept(Arc::new(Upgrade::new(id.clone(), *run, wave.clone(), to.clone(), earlier)));
        changes.extend(self.edit(id, now, |_| {}));
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::{
        attempt::Report,
        fixtures::{at, ended, id, state_of, upgrading},
    };

    fn run(number: u32) -> [Entry; 1] {
        [Entry { id: id("a"), run: RunNumber(number), wave: "all".into(), to: "3.0".into() }]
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
