//! Upgrades that the fleet file no longer asks for: targets that still have a temporary change by fleetup, and records
//! that can be dropped.

use std::sync::Arc;

use jiff::Timestamp;

use super::ClusterReconciler;
use crate::domain::{
    events::change::{Change, next_revision},
    types::names::UpgradeId,
    upgrade::{Upgrade, UpgradeEvent},
};

impl ClusterReconciler {
    pub fn held_unlisted(&self) -> impl Iterator<Item = &Arc<Upgrade>> {
        self.upgrades.values().filter(|upgrade| upgrade.is_held_unlisted())
    }

    /// Records whether a read of the target found a temporary change, unless the upgrade has changed since `seen`.
    pub fn record_held(&mut self, seen: &Upgrade, held: Option<String>, now: Timestamp) -> Vec<Change> {
        self.edit(&seen.id, now, |upgrade| {
            if (upgrade.run, upgrade.revision) == (seen.run, seen.revision) {
                upgrade.held = held;
            }
        })
    }

    /// Starts the waiting rollback of an unlisted target, and returns the upgrade with its attempt in flight. There is
    /// no rollout spec to read the target with, so the attempt that made the change is resumed, as for an automatic
    /// rollback.
    pub fn next_unlisted_rollback(&self, now: Timestamp) -> Option<(Arc<Upgrade>, Vec<Change>)> {
        let waiting = self.held_unlisted().find(|upgrade| upgrade.rollback().is_some())?;
        let mut attempt = waiting.holding_attempt()?.clone();
        attempt.begin_rollback();
        let mut started = Upgrade::clone(waiting);
        started.transition(UpgradeEvent::Started(Box::new(attempt)), now);
        next_revision(waiting, started, now)
    }

    /// Drops the records with these ids, except those that are shown again.
    pub fn forget(&mut self, mut ids: Vec<UpgradeId>) -> Vec<Change> {
        ids.retain(|id| self.upgrades.get(id).is_some_and(|upgrade| !upgrade.is_shown()));
        for id in &ids {
            self.upgrades.remove(id);
        }
        ids.into_iter().map(Change::ForgetUpgrade).collect()
    }
}
