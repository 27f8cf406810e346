//! A run: one version of a rollout, across the fleet.

mod state;
mod wave;

use std::collections::BTreeSet;

use jiff::Timestamp;

pub use self::{
    state::{Direction, ForwardStatus, RollbackStatus, RunEvent, RunPhase, RunRollback, RunState},
    wave::{Probation, WaveHops, WavePhase, WaveState},
};
use super::{
    spec::rollout::{Capabilities, RolloutSpec},
    steering::Note,
    types::{
        names::{RolloutName, RunNumber},
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::Upgrade,
};

/// How many bad versions, and how many unfinished runs, a rollout remembers.
const REMEMBERED: usize = 100;

/// One version of a rollout, across the fleet.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub rollout: RolloutName,
    pub number: RunNumber,
    pub version: Version,
    pub driver: String,
    /// Those of its overrides, beside that.
    pub other_drivers: Vec<String>,
    pub capabilities: Capabilities,
    /// See [`RolloutSpec::settings_hash`].
    pub settings_hash: String,
    /// See [`RolloutSpec::run_key`].
    pub run_key: String,
    pub created_at: Timestamp,
    /// Whether the fleet file has this rollout.
    pub listed: bool,
    /// Since when the file has `paused: true`. Taking a paused rollout out of the file does not resume it.
    pub paused_in_file: Option<Timestamp>,
    /// It passes on to the next run.
    pub paused: Option<Note>,
    /// Set while a guard is gone from the fleet file, and nobody has said that it is meant to be.
    pub removed_guards: Option<RemovedGuards>,
    /// The rollout that has taken its pause, its abort and its bad versions over, since this one left the file.
    pub renamed_to: Option<RolloutName>,
    /// What the file exempts it from, and why.
    pub exempt: Option<String>,
    state: RunState,
    /// It has been `Completed`, whatever has happened since.
    pub has_completed: bool,
    pub waves: Vec<WaveState>,
    pub earlier: EarlierRuns,
}

/// The pause that follows when guards vanish.
#[derive(Clone, Debug, PartialEq)]
pub struct RemovedGuards {
    pub since: Timestamp,
    /// Names them, and the ways to go on.
    pub message: String,
}

/// What a rollout remembers of its earlier runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EarlierRuns {
    /// Those that ended while halted, or were rolled back.
    pub bad: Vec<BadRun>,
    /// Those that never completed.
    pub unfinished: Vec<RunNumber>,
}

/// A run whose version has shown itself bad.
#[derive(Clone, Debug, PartialEq)]
pub struct BadRun {
    pub number: RunNumber,
    pub version: Version,
    pub run_key: String,
}

impl Run {
    pub fn new(rules: &RolloutSpec, earlier: Option<&Self>, now: Timestamp) -> Self {
        let mut run = Self::first(rules.name.clone(), rules.version.clone(), now);
        run.driver.clone_from(&rules.policy.driver);
        run.capabilities = rules.policy.nature;
        run.settings_hash.clone_from(&rules.settings_hash);
        run.run_key.clone_from(&rules.run_key);
        let Some(earlier) = earlier else { return run };
        run.number = RunNumber(earlier.number.0 + 1);
        run.paused.clone_from(&earlier.paused);
        run.removed_guards.clone_from(&earlier.removed_guards);
        run.earlier = earlier.memory();
        run.halt_if_bad();
        run
    }

    fn halt_if_bad(&mut self) {
        if let Some(bad) = self.earlier.bad.iter().find(|bad| self.repeats(bad)) {
            let (version, number, name) = (&self.version, bad.number, &self.rollout);
            let message = format!(
                "version {version} was halted or rolled back in run {number}; to try it again: `fleetup retry {name} --all-clusters`"
            );
            self.state = RunState::FailedBefore(Wait::new(Reason::FailedBefore, message));
        }
    }

    /// Takes over what has stopped a rollout of the same targets, which has left the fleet file.
    pub fn inherit(&mut self, earlier: &Self) {
        self.paused = self.paused.take().or(earlier.paused.clone());
        self.earlier.bad.extend(earlier.memory().bad);
        if !matches!(self.state, RunState::Forward(_)) {
            return;
        }
        self.halt_if_bad();
        if let (RunState::Aborted { note, .. }, true) = (&earlier.state, earlier.version == self.version) {
            self.transition(RunEvent::Aborted(note.clone()));
        }
    }

    /// With nothing of the fleet file's yet.
    pub fn first(rollout: RolloutName, version: Version, now: Timestamp) -> Self {
        Self {
            rollout,
            number: RunNumber(1),
            version,
            driver: String::new(),
            other_drivers: Vec::new(),
            capabilities: Capabilities::default(),
            settings_hash: String::new(),
            run_key: String::new(),
            created_at: now,
            listed: true,
            paused_in_file: None,
            paused: None,
            removed_guards: None,
            renamed_to: None,
            exempt: None,
            state: RunState::Forward(ForwardStatus::Progressing(None)),
            has_completed: false,
            waves: Vec::new(),
            earlier: EarlierRuns::default(),
        }
    }

    /// For the store, which reads back what [`Self::transition`] has made.
    pub fn restored(self, state: RunState) -> Self {
        Self { state, ..self }
    }

    fn repeats(&self, bad: &BadRun) -> bool {
        bad.version.is_same(self.version.as_str()) && bad.run_key == self.run_key
    }

    /// What the next run has to know, if this one ends now.
    fn memory(&self) -> EarlierRuns {
        let mut memory = self.earlier.clone();
        if self.state.shows_bad_version() && !memory.bad.iter().any(|bad| self.repeats(bad)) {
            memory.bad.push(BadRun {
                number: self.number,
                version: self.version.clone(),
                run_key: self.run_key.clone(),
            });
        }
        if !self.has_completed {
            memory.unfinished.push(self.number);
        }
        memory.bad.drain(..memory.bad.len().saturating_sub(REMEMBERED));
        memory.unfinished.drain(..memory.unfinished.len().saturating_sub(REMEMBERED));
        memory
    }

    pub fn transition(&mut self, event: RunEvent) {
        if matches!(event, RunEvent::Retried) {
            let bad = std::mem::take(&mut self.earlier.bad);
            self.earlier.bad = bad.into_iter().filter(|bad| !self.repeats(bad)).collect();
        }
        let state = std::mem::replace(&mut self.state, RunState::Superseded);
        self.state = state::transition(state, event);
        self.has_completed |= self.phase() == RunPhase::Completed;
    }

    pub fn state(&self) -> &RunState {
        &self.state
    }

    pub fn phase(&self) -> RunPhase {
        self.state.phase()
    }

    pub fn wait(&self) -> Option<Wait> {
        self.state.wait()
    }

    pub fn direction(&self) -> Direction {
        self.state.direction()
    }

    /// Takes the file's present rules, and keeps what each wave has been through.
    pub fn apply_spec(&mut self, rules: &RolloutSpec, now: Timestamp) {
        self.listed = true;
        self.renamed_to = None;
        self.driver.clone_from(&rules.policy.driver);
        self.exempt.clone_from(&rules.exempt);
        self.capabilities = rules.policy.nature;
        let drivers: BTreeSet<_> = rules.variants.iter().map(|variant| &variant.policy.driver).collect();
        self.other_drivers = drivers.into_iter().filter(|driver| **driver != self.driver).cloned().collect();
        self.paused_in_file = rules.paused.then(|| self.paused_in_file.unwrap_or(now));
        // Other settings may mean another target, which no canary has tried and nobody has approved.
        if !rules.has_identity(&self.settings_hash) {
            self.waves.clear();
        }
        self.settings_hash.clone_from(&rules.settings_hash);
        let waves = rules.waves.iter().map(|wave| {
            let known = self.waves.iter().find(|known| known.name == wave.name).cloned();
            let known = known.unwrap_or_else(|| WaveState::new(wave.name.clone()));
            WaveState { needs_approval: wave.approval, soak: wave.soak, ..known }
        });
        self.waves = waves.collect();
    }

    pub fn drivers(&self) -> Vec<&str> {
        [&self.driver].into_iter().chain(&self.other_drivers).map(String::as_str).collect()
    }

    pub fn is_active(&self) -> bool {
        matches!(self.phase(), RunPhase::Progressing | RunPhase::Paused | RunPhase::Halted)
    }

    /// The dates of its pauses, and of its abort or rollback.
    pub fn steered_at(&self) -> impl Iterator<Item = Timestamp> {
        let turned = match self.direction() {
            Direction::Forward => None,
            Direction::Aborted(note) | Direction::RollingBack(RunRollback { note, .. }) => Some(note.at),
        };
        let removed_at = self.removed_guards.as_ref().map(|guards| guards.since);
        [turned, self.paused.as_ref().map(|note| note.at), self.paused_in_file, removed_at].into_iter().flatten()
    }

    /// The pause that took effect after `since`, if there is one.
    pub fn pause_since(&self, since: Timestamp) -> Option<Wait> {
        if let Some(guards) = self.removed_guards.as_ref().filter(|guards| guards.since >= since) {
            return Some(Wait::new(Reason::GuardRemoved, &guards.message));
        }
        let message = match (&self.paused, self.paused_in_file) {
            (Some(note), _) if note.at >= since => {
                format!("paused {note}; go on with `fleetup resume {}`", self.rollout)
            }
            (_, Some(at)) if at >= since && self.listed => "the fleet file has `paused: true`".into(),
            (_, Some(at)) if at >= since => {
                "its rollout was paused when it left the fleet file; put it back to resume".into()
            }
            _ => return None,
        };
        Some(Wait::new(Reason::Paused, message))
    }

    /// The pause that holds this upgrade. People pause first and roll back then, so only a later pause holds a
    /// rollback, and none holds an automatic one.
    pub fn pause_for(&self, upgrade: &Upgrade) -> Option<Wait> {
        match upgrade.rollback() {
            None => self.pause_since(Timestamp::MIN),
            Some(rollback) if rollback.is_automatic() => None,
            Some(rollback) => self.pause_since(rollback.note.at),
        }
    }
}

impl Direction {
    /// Why this upgrade may not start or go on. Only a later abort stops a rollback, and only a person's.
    pub fn stop_reason_for(&self, upgrade: &Upgrade) -> Option<Wait> {
        let Some(rollback) = upgrade.rollback() else { return self.stop_reason() };
        let is_aborted_since = matches!(self, Self::Aborted(note) if note.at > rollback.note.at);
        if is_aborted_since && !rollback.is_automatic() { self.stop_reason() } else { None }
    }
}
