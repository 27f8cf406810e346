//! What an edit of the fleet file does to runs, beside starting new ones: removed guards, and renamed rollouts.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::AdmissionState;
use crate::domain::{
    events::change::{Change, Event},
    run::{RemovedGuards, Run},
    spec::{
        edit::{GuardBaselines, compare},
        fleet::{FleetSpec, RolloutMembers},
    },
    types::names::RolloutName,
};

impl AdmissionState {
    /// Records the edit, and returns why rollouts are paused for their guards. `None` if the fleet is the one in force.
    pub(super) fn take_edit(
        &mut self,
        agenda: &FleetSpec,
        now: Timestamp,
        changes: &mut Vec<Change>,
    ) -> Option<BTreeMap<RolloutName, String>> {
        let new = agenda.summary.as_ref()?;
        let old = self.state.baselines.in_force.clone();
        if old.as_ref().is_some_and(|old| Arc::ptr_eq(old, new)) {
            return None;
        }
        let mut baselines = GuardBaselines::clone(&self.state.baselines);
        if old.as_ref() == Some(new) {
            // From now on the test above is enough, and the fleet is in memory once.
            baselines.in_force = Some(new.clone());
            self.state.baselines = Arc::new(baselines);
            return None;
        }
        if let Some(old) = old {
            let kind = if old.digest == new.digest { "Discovery" } else { "Edit" };
            let message = compare(&old, new, now).message();
            changes.push(Change::Event(Event { message, ..Event::new(now, kind, None) }));
        }
        let removed = baselines.apply_edit(new, now);
        self.state.baselines = Arc::new(baselines);
        changes.push(Change::Baselines(self.state.baselines.clone()));
        Some(removed)
    }

    pub(super) fn pause_for_guards(
        &self,
        run: &mut Run,
        message: Option<String>,
        now: Timestamp,
        changes: &mut Vec<Change>,
    ) {
        if run.removed_guards.as_ref().map(|guards| &guards.message) == message.as_ref() {
            return;
        }
        let since = self.state.next_steering_time(&run.rollout, now);
        run.removed_guards = message.map(|message| RemovedGuards { since, message });
        let event = match &run.removed_guards {
            Some(_) => Event::new(now, "Pause", run.pause_since(Timestamp::MIN).as_ref()),
            None => {
                let message = "the guards are back, or the fleet file says that they are meant to go".into();
                Event { message, ..Event::new(now, "Resume", None) }
            }
        };
        changes.push(Event { by: Some("fleetup".into()), ..event }.of_run(run));
    }

    /// The runs of rollouts that have left the file, and whose targets this one has taken over.
    pub(super) fn predecessors<'a>(
        &self,
        roster: &RolloutMembers,
        agenda: &FleetSpec,
        stored: &'a BTreeMap<RolloutName, Run>,
    ) -> Vec<&'a Run> {
        let is_new = stored.get(&roster.spec.name).is_none_or(|run| !run.listed);
        let has_left = |run: &Run| agenda.rollouts.iter().all(|it| it.spec.name != run.rollout);
        // A rename can also take two edits: one that adds the new name, and one that drops the old.
        let is_candidate = |run: &Run| is_new || (run.listed && run.version == roster.spec.version);
        let mut found: Vec<_> =
            stored.values().filter(|run| run.renamed_to.is_none() && has_left(run) && is_candidate(run)).collect();
        if found.is_empty() {
            return found;
        }
        let members: HashSet<_> = roster.members.iter().map(|it| (&it.id.cluster, &it.id.target)).collect();
        let targets: HashSet<_> = roster.members.iter().map(|it| &it.id.target).collect();
        let is_in_fleet = |cluster| agenda.summary.as_ref().is_none_or(|it| it.clusters.contains_key(cluster));
        found.retain(|run| {
            self.state.upgrades_of(&run.rollout).any(|upgrade| {
                let (cluster, target) = (&upgrade.id.cluster, &upgrade.id.target);
                // Its cluster may have been renamed in the same edit.
                let is_member = |it: &&_| members.contains(&(cluster, *it)) || !is_in_fleet(cluster);
                targets.iter().copied().filter(|it| it.includes(target)).any(|it| is_member(&it))
            })
        });
        found
    }
}
