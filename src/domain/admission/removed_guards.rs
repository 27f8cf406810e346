//! Records each edit of the fleet file, and pauses the rollouts from which an edit has removed a guard.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use super::AdmissionState;
use crate::domain::{
    events::change::{Change, Event},
    run::{RemovedGuards, Run},
    spec::{
        edit::{GuardBaselines, compare},
        fleet::FleetSpec,
    },
    types::names::RolloutName,
};

impl AdmissionState {
    /// Records the edit in the history. Returns the pause message of each rollout that lacks a guard, or `None` if the
    /// fleet is the same as the fleet in force.
    pub(super) fn record_edit(
        &mut self,
        fleet: &FleetSpec,
        now: Timestamp,
        changes: &mut Vec<Change>,
    ) -> Option<BTreeMap<RolloutName, String>> {
        let new = fleet.summary.as_ref()?;
        let old = self.state.baselines.in_force.clone();
        if old.as_ref().is_some_and(|old| Arc::ptr_eq(old, new)) {
            return None;
        }
        let mut baselines = GuardBaselines::clone(&self.state.baselines);
        if old.as_ref() == Some(new) {
            // Share the summary, so that memory holds one copy and the next load needs only the pointer comparison.
            baselines.in_force = Some(new.clone());
            self.state.baselines = Arc::new(baselines);
            return None;
        }
        if let Some(old) = old {
            let kind = if old.digest == new.digest { "Discovery" } else { "Edit" };
            let message = compare(&old, new, now).message();
            changes.push(Change::Event(Event { message, commit: fleet.commit.clone(), ..Event::new(now, kind, None) }));
        }
        let pause_messages = baselines.apply_edit(new, now);
        self.state.baselines = Arc::new(baselines);
        changes.push(Change::Baselines(self.state.baselines.clone()));
        Some(pause_messages)
    }

    /// Pauses the run with this message, or with `None` lifts the pause for removed guards.
    pub(super) fn update_guard_pause(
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
        let event = if run.removed_guards.is_some() {
            Event::new(now, "Pause", run.current_pause().as_ref())
        } else {
            let message = "the guards are back, or the fleet file lists them as removed on purpose".into();
            Event { message, ..Event::new(now, "Resume", None) }
        };
        changes.push(Event { by: Some("fleetup".into()), ..event }.for_run(run));
    }
}
