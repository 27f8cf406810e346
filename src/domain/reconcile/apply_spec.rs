//! Bringing a cluster's records in line with what the fleet file asks of it.

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;

use super::ClusterReconciler;
use crate::domain::{
    events::change::Change,
    spec::{fleet::UpgradeSpec, selector_matches::MatchesByRollout},
    types::{names::UpgradeId, wait::Wait},
    upgrade::{Omission, Upgrade, UpgradeEvent},
};

impl ClusterReconciler {
    pub fn apply_spec(&mut self, asked: Arc<[UpgradeSpec]>, now: Timestamp) -> Vec<Change> {
        self.asked = Some(asked);
        self.sync_upgrades(now)
    }

    /// Takes what selectors have found. One that could not be read keeps its last matches, and a run keeps the targets
    /// that it has touched for as long as they exist: an upgrade may change the very label that found them.
    pub fn apply_selector_matches(
        &mut self,
        mut found: MatchesByRollout,
        is_gone: impl Fn(&UpgradeId) -> bool,
        now: Timestamp,
    ) -> Vec<Change> {
        let entries = self.specs.clone();
        for entry in entries
            .iter()
            .filter(|entry| entry.rollout.has_target_selector && !entry.id.target.is_selector_placeholder())
        {
            let is_touched = |it: &Arc<Upgrade>| {
                it.in_flight().is_some() || (it.run == entry.run && (it.has_changed_version() || it.has_failure()))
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
            state.matches.retain(|name, _| {
                entries.iter().any(|entry| entry.rollout.has_target_selector && entry.id.rollout == *name)
            });
            state.matches.extend(found);
        });
        changes.extend(self.sync_upgrades(now));
        changes
    }

    /// An attempt in flight keeps its run, and the next run waits for its end.
    pub(super) fn sync_upgrades(&mut self, now: Timestamp) -> Vec<Change> {
        let Some(asked) = &self.asked else { return Vec::new() };
        let has_selector = asked.iter().any(|entry| entry.rollout.has_target_selector);
        self.specs = if has_selector { self.cluster.expand_selectors(asked).into() } else { asked.clone() };
        let entries = self.specs.clone();
        let wanted: HashSet<_> = entries.iter().map(|entry| &entry.id).collect();
        let dropped: Vec<_> = self.upgrades.keys().filter(|id| !wanted.contains(id)).cloned().collect();
        let mut changes = Vec::new();
        for id in dropped {
            self.timers.remove(&id);
            changes.extend(self.edit(&id, now, |upgrade| {
                upgrade.listed = false;
                upgrade.unlisted_at.get_or_insert(now);
                // A rollback, and the halt that goes with it, outlast a gap in the file.
                if upgrade.is_waiting() && upgrade.rollback().is_none() && !id.target.is_selector_placeholder() {
                    upgrade.transition(UpgradeEvent::Omitted(Omission::Removed, vec![Wait::removed()]), now);
                }
            }));
        }
        for entry in entries.iter() {
            changes.extend(self.enter(entry, now));
        }
        changes
    }

    fn enter(&mut self, entry: &UpgradeSpec, now: Timestamp) -> Vec<Change> {
        let (UpgradeSpec { id, run, wave, .. }, to) = (entry, &entry.rollout.version);
        let fresh = |earlier: Option<&Upgrade>| {
            let mut upgrade = Upgrade::new(id.clone(), *run, wave.clone(), to.clone(), earlier);
            upgrade.path.remaining.clone_from(&entry.rollout.via);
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
        self.insert_stored(Arc::new(fresh(self.get(id).map(Arc::as_ref))));
        changes.extend(self.edit(id, now, |_| {}));
        changes
    }
}
