//! The verbs that change a whole run. Each returns the answer for the person who gave the command.
//!
//! The phase that a verb sets here matters only in a store with no daemon, because admission works the phase out anew.

use super::{Command, Note, Refusal};
use crate::domain::{
    events::state::State,
    run::{Approval, Direction, Run, RunEvent, RunPhase, RunRollback, RunState, WaveState},
    types::{
        names::{RolloutName, WaveName, short_list},
        version::Version,
        wait::Wait,
    },
};

/// Why a command does not apply to a run.
#[derive(Debug, thiserror::Error)]
pub(super) enum RunConflict {
    #[error("rollout {rollout} is not paused by `fleetup pause`: {}", .wait.message)]
    NotPaused { rollout: RolloutName, wait: Wait },
    #[error(
        "no cluster in the fleet file has been upgraded to {0} in this run, so there is nothing to roll back; `--to VERSION` goes to an earlier version"
    )]
    NothingUpgraded(Version),
    #[error("no target of {rollout} can roll back to {to}; the targets ran these versions before: {}", short_list(.earlier))]
    NoTargetForVersion { rollout: RolloutName, to: Version, earlier: Vec<String> },
    /// The run has been aborted or rolled back.
    #[error("rollout {rollout} has ended: {}; a change of version starts a new run", .wait.message)]
    Stopped { rollout: RolloutName, wait: Wait },
    #[error("rollout {0} has no version to approve yet; `fleetup status` says what `follow` waits for")]
    NoVersion(RolloutName),
    #[error("there is no such wave")]
    UnknownWave,
    #[error("wave {wave} needs no approval{}", .run_wait.as_ref().map(|wait| format!("; {}", wait.message)).unwrap_or_default())]
    NeedsNoApproval { wave: WaveName, run_wait: Option<Wait> },
    #[error("wave {0} is not blocked by NoCanary; leave out --without-canary")]
    HasCanary(WaveName),
    #[error("wave {wave} takes approvals only from {approvers}; {advice}")]
    NotAnApprover { wave: WaveName, approvers: String, advice: &'static str },
}

impl From<RunConflict> for Refusal {
    fn from(conflict: RunConflict) -> Self {
        match conflict {
            RunConflict::NotAnApprover { .. } => Self::Forbidden(conflict.to_string()),
            _ => Self::Conflict(conflict.to_string()),
        }
    }
}

impl Command {
    /// The command's note, with a time that is after the rollout's other commands.
    fn ordered_note(&self, run: &Run, state: &State) -> Note {
        Note { at: state.next_steering_time(&run.rollout, self.note.at), ..self.note.clone() }
    }

    pub(super) fn pause(&self, run: &mut Run, state: &State) -> String {
        run.paused = Some(self.ordered_note(run, state));
        if let Some(pause) = run.current_pause() {
            run.transition(RunEvent::Paused(pause));
        }
        format!("Rollout {} is paused.", run.rollout)
    }

    pub(super) fn resume(&self, run: &mut Run, state: &State) -> Result<String, RunConflict> {
        let lacked_guards = run.removed_guards.take().is_some();
        let was_paused = run.paused.take().is_some() || lacked_guards;
        let other_pause = state.fleet_pause().or_else(|| run.current_pause());
        if other_pause.is_none() {
            run.transition(RunEvent::Resumed);
        }
        let lifts_halt = self.flags.accept_failures && matches!(run.state(), RunState::Forward(_));
        let halt = if run.phase() == RunPhase::Halted && !lifts_halt { run.wait() } else { None };
        let name = &run.rollout;
        // A person who has both paused and aborted lifts one at a time.
        if run.direction() != Direction::Forward
            && !run.follows.is_empty()
            && !was_paused
            && !self.flags.accept_failures
        {
            run.may_follow_on = true;
            return Ok(format!("Rollout {name} takes the next later version from its source. This run stays ended."));
        }
        if let Direction::Aborted(_) = run.direction()
            && let Some(wait) = run.direction().stop_reason()
            && !was_paused
            && !self.flags.accept_failures
        {
            return Err(RunConflict::Stopped { rollout: name.clone(), wait });
        }
        match other_pause.or(halt) {
            None if lacked_guards => Ok(format!("Rollout {name} goes on, without the guards that were removed.")),
            None if was_paused => Ok(format!("Rollout {name} is not paused any more.")),
            None => Ok(format!("Rollout {name} is not paused.")),
            Some(wait) if was_paused || lifts_halt => {
                Ok(format!("Rollout {name} is resumed, but still cannot go on: {}", wait.message))
            }
            Some(wait) => Err(RunConflict::NotPaused { rollout: name.clone(), wait }),
        }
    }

    pub(super) fn abort(&self, run: &mut Run, state: &State) -> String {
        run.transition(RunEvent::Aborted(self.ordered_note(run, state)));
        let Run { number, rollout, .. } = run;
        let mut message =
            format!("Run {number} of {rollout} is aborted. Nothing more starts, and fleetup replaces no more pods.");
        if !run.follows.is_empty() {
            message.push_str(&format!(" No later version is taken until `fleetup resume {rollout}`."));
        }
        message
    }

    /// Lets a run start although its version was halted, rolled back or left unhealthy in an earlier run.
    pub(super) fn retry_run(&self, run: &mut Run) -> String {
        run.transition(RunEvent::Retried);
        format!("Version {} of {} is tried again, from the first wave.", run.version, run.rollout)
    }

    pub(super) fn roll_back_run(&self, run: &mut Run, state: &State) -> Result<String, RunConflict> {
        let name = run.rollout.clone();
        // A repeated `rollback`, for example with `--now`, keeps the version that the first one named.
        let earlier_to = match run.direction() {
            Direction::RollingBack(earlier) => earlier.to,
            Direction::Forward | Direction::Aborted(_) => None,
        };
        let to = self.flags.to.as_deref().map(Version::from).or(earlier_to);
        let upgrades = || state.upgrades_of(&name).filter(|upgrade| upgrade.run == run.number);
        if !run.listed || upgrades().all(|upgrade| upgrade.rollback_versions(to.as_ref()).is_none()) {
            let Some(to) = to else { return Err(RunConflict::NothingUpgraded(run.version.clone())) };
            let versions = upgrades().flat_map(|upgrade| &upgrade.earlier_versions);
            let mut earlier: Vec<_> = versions.map(|version| version.as_str().to_owned()).collect();
            earlier.sort_unstable();
            earlier.dedup();
            return Err(RunConflict::NoTargetForVersion { rollout: name, to, earlier });
        }
        let note = self.ordered_note(run, state);
        run.transition(RunEvent::RollbackRequested(RunRollback { note, to, ignores_schedule: self.flags.now }));
        let mut message = format!("Rollout {name} is rolling back, the last wave first.");
        if !self.flags.now {
            message.push_str(" Healthy clusters wait for their windows and freezes; `--now` lifts those.");
        }
        Ok(message)
    }

    /// A repeated approval counts once.
    fn add_approval(&self, wave: &mut WaveState) -> Result<(), RunConflict> {
        if !wave.approvers.accepts(self.person.as_ref()) {
            let approvers = wave.approvers.describe(&[]);
            let advice = if self.person.is_some() {
                "you were in no such group when you signed in"
            } else {
                "to sign in: `fleetup login`"
            };
            return Err(RunConflict::NotAnApprover { wave: wave.name.clone(), approvers, advice });
        }
        let is_own = |earlier: &Approval| match (&earlier.person, &self.person) {
            (Some(earlier), Some(own)) => earlier.id == own.id,
            (None, None) => earlier.note.by == self.note.by,
            _ => false,
        };
        // Of a person's groups, which may be hundreds, only those in the rule are stored.
        let mut person = self.person.clone();
        if let Some(person) = &mut person {
            person.groups.retain(|group| wave.approvers.groups.contains(group));
        }
        let approval = Approval { note: self.note.clone(), person };
        match wave.approvals.iter().position(is_own) {
            Some(position) => wave.approvals[position] = approval,
            None => wave.approvals.push(approval),
        }
        wave.approved = wave.approvers.missing(&wave.approvals) == 0;
        Ok(())
    }

    pub(super) fn approve(&self, run: &mut Run) -> Result<String, RunConflict> {
        if let Some(stop) = run.direction().stop_reason() {
            return Err(RunConflict::Stopped { rollout: run.rollout.clone(), wait: stop });
        }
        if run.version.is_unchosen() {
            return Err(RunConflict::NoVersion(run.rollout.clone()));
        }
        let run_wait = run.wait();
        let Run { rollout: name, version, waves, .. } = run;
        let wave = waves.iter_mut().find(|wave| Some(wave.name.as_str()) == self.flags.wave.as_deref());
        let wave = wave.ok_or(RunConflict::UnknownWave)?;
        if !self.flags.without_canary {
            let lacks_canary = wave.hops.untried.is_some() || (wave.lacks_canary && !wave.approved_without_canary);
            if !wave.needs_approval || (wave.approved && lacks_canary) {
                return Err(RunConflict::NeedsNoApproval { wave: wave.name.clone(), run_wait });
            }
            self.add_approval(wave)?;
            if !wave.approved {
                let missing = wave.approvers.describe(&wave.approvals);
                return Ok(format!(
                    "Wave {} of {name} has your approval for {version}. It needs {missing}.",
                    wave.name
                ));
            }
            return Ok(format!("Wave {} of {name} is approved for {version}.", wave.name));
        }
        if let Some(hop) = wave.hops.untried.take() {
            let message =
                format!("Wave {} of {name} may upgrade to {hop}, which no earlier wave has tried.", wave.name);
            wave.hops.approved_without_canary.push(hop);
            return Ok(message);
        }
        if !wave.lacks_canary && !wave.approved_without_canary {
            return Err(RunConflict::HasCanary(wave.name.clone()));
        }
        wave.approved_without_canary = true;
        Ok(format!("Wave {} of {name} may pass with no cluster on {version}.", wave.name))
    }
}
