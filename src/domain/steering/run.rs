//! The commands that change a run.

use jiff::Timestamp;

use super::{Command, Note};
use crate::domain::{
    events::state::State,
    run::{Direction, Run, RunEvent, RunPhase, RunRollback, RunState},
    types::{names::short_list, version::Version},
};

/// Each returns what to tell the person, or why it does not fit the run. The phase that it sets is for a store with no
/// daemon; Admission works out its own.
impl Command {
    /// The command's note, dated after the rollout's other commands.
    fn dated_note(&self, run: &Run, state: &State) -> Note {
        Note { at: state.next_steering_time(&run.rollout, self.note.at), ..self.note.clone() }
    }

    pub(super) fn pause(&self, run: &mut Run, state: &State) -> Result<String, String> {
        run.paused = Some(self.dated_note(run, state));
        if let Some(wait) = run.pause_since(Timestamp::MIN) {
            run.transition(RunEvent::Paused(wait));
        }
        Ok(format!("Rollout {} is paused.", run.rollout))
    }

    pub(super) fn resume(&self, run: &mut Run, state: &State) -> Result<String, String> {
        let name = run.rollout.clone();
        let lacked_guards = run.removed_guards.take().is_some();
        let was_paused = run.paused.take().is_some() || lacked_guards;
        let other_pause = state.fleet_hold().or(run.pause_since(Timestamp::MIN));
        if other_pause.is_none() {
            run.transition(RunEvent::Resumed);
        }
        let is_lifted = self.flags.accept_failures && matches!(run.state(), RunState::Forward(_));
        let halt = run.wait().filter(|_| run.phase() == RunPhase::Halted && !is_lifted);
        match other_pause.or(halt) {
            None if lacked_guards => Ok(format!("Rollout {name} goes on, without the guards that were removed.")),
            None => Ok(format!("Rollout {name} is not paused any more.")),
            Some(wait) if was_paused || is_lifted => Ok(format!("That is done, but: {}", wait.message)),
            Some(wait) => Err(format!("no command has paused rollout {name}: {}", wait.message)),
        }
    }

    pub(super) fn abort(&self, run: &mut Run, state: &State) -> Result<String, String> {
        run.transition(RunEvent::Aborted(self.dated_note(run, state)));
        let (number, name) = (run.number, &run.rollout);
        Ok(format!("Run {number} of {name} is aborted. Nothing more starts, and fleetup moves no further pod."))
    }

    pub(super) fn roll_back_run(&self, run: &mut Run, state: &State) -> Result<String, String> {
        let name = run.rollout.clone();
        // Giving it again, as with `--now`, keeps the version that the run goes back to.
        let earlier_to = match run.direction() {
            Direction::RollingBack(earlier) => earlier.to,
            Direction::Forward | Direction::Aborted(_) => None,
        };
        let to = self.flags.to.as_deref().map(Version::from).or(earlier_to);
        let upgrades = || state.upgrades_of(&name).filter(|upgrade| upgrade.run == run.number);
        if !run.listed || upgrades().all(|upgrade| upgrade.rollback_versions(to.as_ref()).is_none()) {
            return Err(match to {
                None => format!(
                    "no cluster in the fleet file has taken {} in this run, so none can go back; `--to VERSION` goes to an earlier one",
                    run.version
                ),
                Some(to) => {
                    let mut known: Vec<_> =
                        upgrades().flat_map(|it| &it.earlier_versions).map(Version::as_str).collect();
                    known.sort_unstable();
                    known.dedup();
                    format!("no target of {name} has to go back to {to}; they ran before: {}", short_list(known))
                }
            });
        }
        let note = self.dated_note(run, state);
        run.transition(RunEvent::RollbackRequested(RunRollback { note, to, ignores_schedule: self.flags.now }));
        let hours = if self.flags.now {
            ""
        } else {
            " Healthy clusters wait for their windows and freezes; `--now` lifts those."
        };
        Ok(format!("Rollout {name} is rolling back, the last wave first.{hours}"))
    }

    pub(super) fn approve(&self, run: &mut Run) -> Result<String, String> {
        if let Some(stop) = run.direction().stop_reason() {
            return Err(stop.message);
        }
        let (name, version) = (run.rollout.clone(), run.version.clone());
        let waiting = run.wait().map(|wait| format!("; {}", wait.message)).unwrap_or_default();
        let wave = run.waves.iter_mut().find(|wave| Some(wave.name.as_str()) == self.flags.wave.as_deref());
        let wave = wave.ok_or("there is no such wave")?;
        if !self.flags.without_canary {
            let lacks_canary = wave.hops.untried.is_some() || (wave.lacks_canary && !wave.waived);
            if !wave.needs_approval || (wave.approved && lacks_canary) {
                return Err(format!("wave {} needs no approval{waiting}", wave.name));
            }
            wave.approved = true;
            return Ok(format!("Wave {} of {name} is approved for {version}.", wave.name));
        }
        if let Some(stop) = wave.hops.untried.take() {
            let message =
                format!("Wave {} of {name} may enter the stop {stop}, which no earlier wave has tried.", wave.name);
            wave.hops.waived.push(stop);
            return Ok(message);
        }
        if !wave.lacks_canary && !wave.waived {
            return Err(format!(
                "wave {} does not wait as NoCanary, so --without-canary has nothing to lift",
                wave.name
            ));
        }
        wave.waived = true;
        Ok(format!("Wave {} of {name} may pass with no cluster on {version}.", wave.name))
    }
}
