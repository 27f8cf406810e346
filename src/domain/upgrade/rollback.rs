//! Which version an upgrade can be rolled back to, and the request for a manual rollback.

use super::{Omission, Phase, RollbackRequest, Upgrade};
use crate::domain::{steering::Note, types::version::Version};

impl Upgrade {
    /// The `(from, to)` versions of a rollback. The rollback goes to `wanted` if the target ran that version before.
    /// Without `wanted`, it undoes this run's last version change.
    pub fn rollback_versions<'a>(&'a self, wanted: Option<&Version>) -> Option<(&'a Version, &'a Version)> {
        let own_change = self.last_change.as_ref().filter(|last| last.run == self.run);
        let Some(wanted) = wanted else { return own_change.map(|last| (&last.to, &last.from)) };
        // While an upgrade is half done, `running` is still the older version.
        let half_done = self.last_change.as_ref().filter(|last| self.running.as_ref() == Some(&last.from));
        let from = own_change.or(half_done).map(|last| &last.to).or(self.running.as_ref())?;
        let to = self.earlier_versions.iter().find(|known| *known == wanted)?;
        (from != to).then_some((from, to))
    }

    /// Builds a person's rollback request. `None` if there is no version to go back to. Without `wanted`, a rollback
    /// that already waits keeps its versions.
    pub fn rollback_request(
        &self,
        note: Note,
        wanted: Option<&Version>,
        ignores_schedule: bool,
    ) -> Option<Box<RollbackRequest>> {
        let waiting = self.rollback();
        let (from, to) = match (waiting, wanted) {
            (Some(waiting), None) => (&waiting.from, &waiting.to),
            (None, _) | (_, Some(_)) => self.rollback_versions(wanted)?,
        };
        let already_ignores_schedule = waiting.is_some_and(|rollback| rollback.ignores_schedule);
        let ignores_schedule =
            ignores_schedule || already_ignores_schedule || self.failure().is_some() || self.incident().is_some();
        Some(Box::new(RollbackRequest { note, from: from.clone(), to: to.clone(), ignores_schedule, cause: None }))
    }

    /// Whether a rollback of the whole run has yet to roll back this target.
    pub fn needs_rollback(&self, wanted: Option<&Version>) -> bool {
        let is_given_up = self.phase() == Phase::RollbackFailed || self.omission() == Some(Omission::Skipped);
        self.rollback_versions(wanted).is_some() && !is_given_up
    }
}
