//! A run: one version of a rollout, across the fleet. Its state machine is in `state.rs`.

mod approval;
mod earlier;
mod pause;
mod state;
mod wave;

use std::collections::BTreeSet;

use jiff::Timestamp;

pub use self::{
    approval::{Approval, ApproverRule, Person},
    earlier::{BadRun, EarlierRuns},
    pause::RemovedGuards,
    state::{Direction, ForwardStatus, RollbackStatus, RunEvent, RunPhase, RunRollback, RunState},
    wave::{Probation, WaveHops, WavePhase, WaveState},
};
use super::{
    follow::FollowState,
    spec::rollout::{Capabilities, RolloutSpec},
    steering::Note,
    types::{
        image_digests::ImageDigests,
        names::{RolloutName, RunNumber},
        version::Version,
        wait::Wait,
    },
};

/// One version of a rollout, across the fleet.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub rollout: RolloutName,
    pub number: RunNumber,
    pub version: Version,
    /// With overrides, all versions of the run. Otherwise empty.
    pub versions: Vec<Version>,
    /// Those of `versions` that have failed on a target, or all if a run with no failure is rolled back.
    pub failed_versions: Vec<Version>,
    pub driver: String,
    /// The drivers of the rollout's overrides, other than `driver`.
    pub other_drivers: Vec<String>,
    pub capabilities: Capabilities,
    /// See [`RolloutSpec::settings_hash`].
    pub settings_hash: String,
    /// See [`RolloutSpec::run_key`].
    pub run_key: String,
    pub created_at: Timestamp,
    /// The commit of the fleet file when the run began.
    pub commit: Option<String>,
    /// Whether the fleet file has this rollout.
    pub listed: bool,
    /// Since when the fleet file has `paused: true`. A paused rollout that leaves the file stays paused.
    pub paused_in_file: Option<Timestamp>,
    /// Set by `fleetup pause`. The next run of the rollout inherits the pause.
    pub paused: Option<Note>,
    /// Set while a guard is gone from the fleet file, and no person has confirmed the removal.
    pub removed_guards: Option<RemovedGuards>,
    /// Set once this rollout has left the fleet file, and another has inherited its pause, abort and bad versions.
    pub renamed_to: Option<RolloutName>,
    /// The guards that the fleet file exempts this run from, and why, as text for people.
    pub exempt: Option<String>,
    /// The digests that `pin: true` has looked up for this run.
    pub digests: ImageDigests,
    /// One item for each `follow` of the rollout.
    pub follows: Vec<FollowState>,
    /// Set while `blocked` covers one of the run's versions.
    pub blocked: Option<Wait>,
    /// After the run's abort or rollback, `resume` has allowed `follow` to start the next run.
    pub may_follow_on: bool,
    state: RunState,
    /// The run was halted when a person aborted it or rolled it back.
    pub was_halted: bool,
    /// A wave has more targets that are unhealthy on the version than could fail without a halt. A later run does not
    /// know these targets, so a run that ends this way marks its version as bad.
    pub has_open_problems: bool,
    /// The run has been `Completed` at some time, even if its phase has changed since.
    pub has_completed: bool,
    pub waves: Vec<WaveState>,
    pub earlier: EarlierRuns,
}

impl Run {
    /// The run that follows `earlier`, or the rollout's first run. [`Self::apply_spec`] gives the run its waves.
    pub fn new(spec: &RolloutSpec, earlier: Option<&Self>, now: Timestamp) -> Self {
        let mut run = Self::first(spec.name.clone(), spec.version.clone(), now);
        run.driver.clone_from(&spec.policy.driver);
        run.capabilities = spec.policy.capabilities;
        run.settings_hash.clone_from(&spec.settings_hash);
        run.run_key.clone_from(&spec.run_key);
        run.versions = spec.variant_versions();
        let Some(earlier) = earlier else {
            // The run 0 carries a rollout's status and pauses until `follow` has chosen a version.
            run.number = RunNumber(if spec.awaits_first_version() { 0 } else { 1 });
            return run;
        };
        run.number = RunNumber(earlier.number.0 + 1);
        run.follows.clone_from(&earlier.follows);
        run.paused.clone_from(&earlier.paused);
        run.removed_guards.clone_from(&earlier.removed_guards);
        run.earlier = earlier.earlier_runs_for_next();
        run.halt_if_version_is_bad();
        run
    }

    /// A run with the number 1, and with none of the fleet file's settings yet.
    pub fn first(rollout: RolloutName, version: Version, now: Timestamp) -> Self {
        Self {
            rollout,
            number: RunNumber(1),
            version,
            versions: Vec::new(),
            failed_versions: Vec::new(),
            driver: String::new(),
            other_drivers: Vec::new(),
            capabilities: Capabilities::default(),
            settings_hash: String::new(),
            run_key: String::new(),
            created_at: now,
            commit: None,
            listed: true,
            paused_in_file: None,
            paused: None,
            removed_guards: None,
            renamed_to: None,
            exempt: None,
            digests: ImageDigests::default(),
            follows: Vec::new(),
            blocked: None,
            may_follow_on: false,
            was_halted: false,
            has_open_problems: false,
            state: RunState::Forward(ForwardStatus::Progressing(None)),
            has_completed: false,
            waves: Vec::new(),
            earlier: EarlierRuns::default(),
        }
    }

    /// Sets the state with no transition. Only the store calls this, to read back a state that it has saved.
    pub fn restored(self, state: RunState) -> Self {
        Self { state, ..self }
    }

    pub fn transition(&mut self, event: RunEvent) {
        if matches!(event, RunEvent::Retried) {
            self.forget_that_version_is_bad();
        }
        if matches!(event, RunEvent::Aborted(_) | RunEvent::RollbackRequested(_)) {
            self.may_follow_on = false;
            self.was_halted |= self.phase() == RunPhase::Halted;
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

    /// Applies the rollout's current spec. Each wave keeps its approval and its soak, unless the driver's identity has
    /// changed.
    pub fn apply_spec(&mut self, spec: &RolloutSpec, now: Timestamp) {
        self.listed = true;
        self.renamed_to = None;
        self.versions = spec.variant_versions();
        self.driver.clone_from(&spec.policy.driver);
        self.exempt.clone_from(&spec.exempt);
        self.capabilities = spec.policy.capabilities;
        let drivers: BTreeSet<_> = spec.variants.iter().map(|variant| &variant.policy.driver).collect();
        self.other_drivers = drivers.into_iter().filter(|driver| **driver != self.driver).cloned().collect();
        let follows = spec.follows.iter();
        self.follows =
            follows.map(|follow| FollowState::new(follow, follow.state_among(&self.follows, &spec.follows))).collect();
        self.paused_in_file = spec.paused.then(|| self.paused_in_file.unwrap_or(now));
        // Another identity may mean another target, which no canary has tried and no person has approved.
        if !spec.has_identity(&self.settings_hash) {
            self.waves.clear();
        }
        self.settings_hash.clone_from(&spec.settings_hash);
        let waves = spec.waves.iter().map(|wave| {
            let known = self.waves.iter().find(|known| known.name == wave.name).cloned();
            let mut known = known.unwrap_or_else(|| WaveState::new(wave.name.clone()));
            if known.approvers != wave.approvers {
                known.approvers = wave.approvers.clone();
                known.approved = known.approvers.missing(&known.approvals) == 0;
            }
            WaveState { needs_approval: wave.approval, soak: wave.soak, ..known }
        });
        self.waves = waves.collect();
    }

    pub fn drivers(&self) -> Vec<&str> {
        [&self.driver].into_iter().chain(&self.other_drivers).map(String::as_str).collect()
    }

    /// Whether the run is progressing, paused or halted.
    pub fn is_active(&self) -> bool {
        matches!(self.phase(), RunPhase::Progressing | RunPhase::Paused | RunPhase::Halted)
    }
}
