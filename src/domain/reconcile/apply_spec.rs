//! Bringing a cluster's records in line with what the fleet file asks of it.

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;

use super::ClusterReconciler;
use crate::domain::{
    events::change::Change,
    spec::{fleet::Entry, selector_matches::MatchesByRollout},
    types::{names::UpgradeId, wait::Wait},
    upgrade::{Omission, Upgrade, UpgradeEvent},
};

impl ClusterReconciler {
    pub fn assign(&mut self, asked: Arc<[Entry]>, now: Timestamp) -> Vec<Change> {
        self.asked = Some(asked);
        self.enrol(now)
    }

    /// Takes what selectors have found. One that could not be read keeps its last matches, and a run keeps the targets
    /// that it has touched for as long as they exist: an upgrade may change the very label that found them.
    pub fn rematch(
        &mut self,
        mut found: MatchesByRollout,
        is_gone: impl Fn(&UpgradeId) -> bool,
        now: Timestamp,
    ) -> Vec<Change> {
        let entries = self.entries.clone();
        for entry in entries.iter().filter(|entry| entry.rules.selects && !entry.id.target.stands_for_selector()) {
            let is_touched = |it: &Arc<Upgrade>| {
                it.in_flight().is_some() || (it.run == entry.run && (it.has_moved() || it.has_failure()))
            };
            let is_kept = self.get(&entry.id).is_some_and(is_touched) && !is_gone(&entry.id);
            if let Some(matches) = found.get_mut(&entry.id.rollout)
                && is_kept
                && !matches.targets.contains(&entry.id.target)
            {
                matches.targets.push(entry.id.target.clone());
            }
        }
        for matches in found.values_mut() {
            matches.targets.sort();
        }
        let mut changes = self.edit_cluster(now, |state| {
            state
                .matches
                .retain(|name, _| entries.iter().any(|entry| entry.rules.selects && entry.id.rollout == *name));
            state.matches.extend(found);
        });
        changes.extend(self.enrol(now));
        changes
    }

    /// An attempt in flight keeps its run, and the next run waits for its end.
    pub(super) fn enrol(&mut self, now: Timestamp) -> Vec<Change> {
        let Some(asked) = &self.asked else { return Vec::new() };
        let has_selector = asked.iter().any(|entry| entry.rules.selects);
        self.entries = if has_selector { self.cluster.matched(asked).into() } else { asked.clone() };
        let entries = self.entries.clone();
        let wanted: HashSet<_> = entries.iter().map(|entry| &entry.id).collect();
        let dropped: Vec<_> = self.upgrades.keys().filter(|id| !wanted.contains(id)).cloned().collect();
        let mut changes = Vec::new();
        for id in dropped {
            self.timers.remove(&id);
            changes.extend(self.edit(&id, now, |upgrade| {
                upgrade.listed = false;
                upgrade.unlisted_at.get_or_insert(now);
                // A rollback, and the halt that goes with it, outlast a gap in the file.
                if upgrade.is_waiting() && upgrade.rollback().is_none() && !id.target.stands_for_selector() {
                    upgrade.transition(UpgradeEvent::Omitted(Omission::Removed, vec![Wait::removed()]), now);
                }
            }));
        }
        for entry in entries.iter() {
            changes.extend(self.enter(entry, now));
        }
        changes
    }

    fn enter(&mut self, entry: &Entry, now: Timestamp) -> Vec<Change> {
        let (Entry { id, run, wave, .. }, to) = (entry, &entry.rules.version);
        let fresh = |earlier: Option<&Upgrade>| {
            let mut upgrade = Upgrade::new(id.clone(), *run, wave.clone(), to.clone(), earlier);
            upgrade.ladder.ahead.clone_from(&entry.rules.via);
            upgrade
        };
        if self.get(id).is_some_and(|upgrade| upgrade.run == *run || upgrade.in_flight().is_some()) {
            return self.edit(id, now, |upgrade| {
                // Its labels have changed, and with them the override that selects it.
                let is_settled = upgrade.has_failure() || upgrade.omission() == Some(Omission::Skipped);
                if upgrade.run == *run && upgrade.to != *to && upgrade.in_flight().is_none() && !is_settled {
                    *upgrade = fresh(Some(upgrade));
                }
                upgrade.listed = true;
                upgrade.unlisted_at = None;
                upgrade.wave = wave.clone();
                upgrade.transition(UpgradeEvent::Relisted, now);
            });
        }
        let mut changes = self.edit(id, now, |upgrade| {
            if upgrade.is_waiting() {
                upgrade.transition(UpgradeEvent::Omitted(Omission::Cancelled, vec![Wait::superseded(*run, to)]), now);
            }
        });
        self.accept(Arc::new(fresh(self.get(id).map(Arc::as_ref))));
        changes.extend(self.edit(id, now, |_| {}));
        changes
    }
}
