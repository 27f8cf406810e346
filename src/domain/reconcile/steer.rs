//! Applies a person's steering command to one upgrade.

use jiff::Timestamp;

use super::ClusterReconciler;
use crate::domain::{
    events::change::Change,
    steering::{Command, CommandStamp},
    types::names::UpgradeId,
};

impl ClusterReconciler {
    /// Returns `None` if the command no longer applies to the upgrade.
    pub fn steer(
        &mut self,
        command: &Command,
        id: &UpgradeId,
        stamp: CommandStamp,
        now: Timestamp,
    ) -> Option<Vec<Change>> {
        let mut changes = if command.accepts_identity() { self.accept_replacement(now) } else { Vec::new() };
        if let Ok(event) = command.event_for(self.get(id)?, stamp) {
            changes.extend(self.transition(id, event, now));
        } else if changes.is_empty() {
            return None;
        }
        changes.insert(0, command.event(Some(stamp.run), Some(id)));
        Some(changes)
    }
}
