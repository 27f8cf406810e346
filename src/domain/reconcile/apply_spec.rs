//! Creates, updates and unlists a cluster's upgrades to match the fleet spec.

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;

use super::ClusterReconciler;
use crate::domain::{
    events::change::Change,
    spec::{fleet::UpgradeSpec, selector_matches::MatchesByRollout},
    types::{names::UpgradeId, wait::Wait},
    upgrade::{Omission, Upgrade, UpgradeEvent},
};

/// Moves the upgrade to the wave of its spec. A failure or an open problem stays with the wave that it arose in, so
/// that a new label does not move it to a wave with a larger `maxFailures`.
pub(super) fn update_wave(upgrade: &mut Upgrade, spec: &UpgradeSpec) {
    if upgrade.wave == spec.wave {
        return;
    }
    let has_problem = upgrade.counts_as_failure() || upgrade.has_open_problem();
    if !has_problem || spec.rollout.waves.iter().all(|wave| wave.name != upgrade.wave) {
        upgrade.wave = spec.wave.clone();
    }
}

impl ClusterReconciler {
    /// Takes the upgrades that the fleet file asks for in this cluster.
    pub fn apply_spec(&mut self, requested: Arc<[UpgradeSpec]>, now: Timestamp) -> Vec<Change> {
        self.requested = Some(requested);
        self.sync_upgrades(now)
    }

    /// Records the targets that selectors have found. A selector that could not be read keeps its last matches. A run
    /// keeps the targets that it has touched for as long as they exist, because an upgrade may change the very label
    /// that matched. A failed target stays even if it is gone, because its failure counts until a person has dealt with
    /// it. So does a target in an incident, until its probe has decided whether it has failed.
    pub fn apply_selector_matches(
        &mut self,
        mut found: MatchesByRollout,
        is_gone: impl Fn(&UpgradeId) -> bool,
        now: Timestamp,
    ) -> Vec<Change> {
        for matches in found.values_mut() {
            matches.targets.sort();
        }
        let specs = self.specs.clone();
        for spec in
            specs.iter().filter(|spec| spec.rollout.has_target_selector && !spec.id.target.is_selector_placeholder())
        {
            let is_kept = self.get(&spec.id).is_some_and(|upgrade| {
                let is_in_run = upgrade.run == spec.run;
                let is_touched = upgrade.in_flight().is_some() || (is_in_run && upgrade.has_changed_version());
                let has_problem = upgrade.has_failure() || upgrade.has_counted_incident();
                (is_touched && !is_gone(&spec.id)) || (is_in_run && has_problem)
            });
            if let Some(matches) = found.get_mut(&spec.id.rollout)
                && is_kept
                && let Err(index) = matches.targets.binary_search(&spec.id.target)
            {
                matches.targets.insert(index, spec.id.target.clone());
            }
        }
        let mut changes = self.edit_cluster(now, |state| {
            state.matches.retain(|name, _| {
                specs.iter().any(|spec| spec.rollout.has_target_selector && spec.id.rollout == *name)
            });
            state.matches.extend(found);
        });
        changes.extend(self.sync_upgrades(now));
        changes
    }

    /// Makes the upgrades match the specs. An attempt in flight keeps its run, and the next run waits for that attempt
    /// to end.
    pub(super) fn sync_upgrades(&mut self, now: Timestamp) -> Vec<Change> {
        let Some(requested) = &self.requested else { return Vec::new() };
        let has_selector = requested.iter().any(|spec| spec.rollout.has_target_selector);
        self.specs = if has_selector { self.cluster.expand_selectors(requested).into() } else { requested.clone() };
        let specs = self.specs.clone();
        let wanted: HashSet<_> = specs.iter().map(|spec| &spec.id).collect();
        let dropped: Vec<_> = self.upgrades.keys().filter(|id| !wanted.contains(id)).cloned().collect();
        let mut changes = Vec::new();
        for id in dropped {
            self.observed_times.remove(&id);
            changes.extend(self.edit(&id, now, |upgrade| {
                upgrade.listed = false;
                upgrade.unlisted_at.get_or_insert(now);
                // A rollback or an open problem stops the run, and must survive a fleet file that leaves the target out.
                let stops_run = upgrade.rollback().is_some() || upgrade.has_open_problem();
                if upgrade.is_waiting() && !stops_run && !id.target.is_selector_placeholder() {
                    upgrade.transition(UpgradeEvent::Omitted(Omission::Removed, vec![Wait::removed()]), now);
                }
            }));
        }
        for spec in specs.iter() {
            changes.extend(self.sync_upgrade(spec, now));
        }
        changes
    }

    /// Updates the upgrade of this spec, or replaces it with a new upgrade if a new run has begun.
    pub(super) fn sync_upgrade(&mut self, spec: &UpgradeSpec, now: Timestamp) -> Vec<Change> {
        let UpgradeSpec { id, run, wave, .. } = spec;
        let to = &spec.rollout.version;
        let new_upgrade = |earlier: Option<&Upgrade>| {
            let mut upgrade = Upgrade::new(id.clone(), *run, wave.clone(), to.clone(), earlier);
            upgrade.path.remaining.clone_from(&spec.rollout.via);
            upgrade
        };
        if self.get(id).is_some_and(|upgrade| upgrade.run == *run || upgrade.in_flight().is_some()) {
            return self.edit(id, now, |upgrade| {
                // Within a run, the wanted version changes when new labels put the cluster under another override.
                let is_final = upgrade.has_failure() || upgrade.omission() == Some(Omission::Skipped);
                if upgrade.run == *run && upgrade.to != *to && upgrade.in_flight().is_none() && !is_final {
                    *upgrade = new_upgrade(Some(upgrade));
                }
                upgrade.listed = true;
                upgrade.unlisted_at = None;
                update_wave(upgrade, spec);
                upgrade.transition(UpgradeEvent::Relisted, now);
            });
        }
        let mut changes = self.edit(id, now, |upgrade| {
            if upgrade.is_waiting() {
                upgrade.transition(UpgradeEvent::Omitted(Omission::Cancelled, vec![Wait::superseded(*run, to)]), now);
            }
        });
        self.insert_stored(Arc::new(new_upgrade(self.get(id).map(Arc::as_ref))));
        // The empty edit yields the changes that store the new upgrade.
        changes.extend(self.edit(id, now, |_| {}));
        changes
    }
}
