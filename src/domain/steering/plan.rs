//! Checks a command against the stored state, and hands the command to the code of its verb.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Command, Flags, Refusal, Verb};
use crate::domain::{
    events::{
        change::{Change, run_changes},
        state::State,
    },
    run::{Direction, Run, RunState},
    spec::edit::GuardBaselines,
    types::names::{RolloutName, RunNumber, UpgradeId, short_list},
    upgrade::{Upgrade, orphan::OrphanPause},
};

/// The effects of a command that has been checked.
#[derive(Debug, Default)]
pub struct CommandPlan {
    /// The changes to the run or to the whole fleet.
    pub changes: Vec<Change>,
    /// The upgrades to change. The reconciler of each upgrade's cluster does that, with [`Command::event_for`].
    pub upgrades: Vec<(UpgradeId, CommandStamp)>,
    /// The answer for the person. Empty if the command changes only single upgrades.
    pub message: String,
}

/// The run that a command was checked against, and the command's time among the rollout's other commands.
#[derive(Clone, Copy, Debug)]
pub struct CommandStamp {
    pub run: RunNumber,
    pub(super) at: Timestamp,
}

impl Command {
    /// Works out the effects of the command, or why the command is refused. Nothing is changed yet.
    pub fn plan(&self, state: &State) -> Result<CommandPlan, Refusal> {
        self.check_flags()?;
        let Some(name) = &self.rollout else { return self.plan_for_fleet(state) };
        let before = self.find_run(name, state)?;
        if self.verb == Verb::Rollback && !before.capabilities.reversible {
            let driver = before.drivers().join("` or `");
            let message = format!(
                "the driver `{driver}` cannot roll back as rollout {name} sets it up; `abort` stops the rest of the run"
            );
            return Err(Refusal::Conflict(message));
        }

        if self.verb == Verb::Rollback {
            self.refuse_blocked_rollback(state, before)?;
        }
        let mut run = before.clone();
        let mut message = match self.verb {
            Verb::Pause => self.pause(&mut run, state),
            Verb::Resume => self.resume(&mut run, state)?,
            Verb::Abort => self.abort(&mut run, state),
            Verb::Approve => self.approve(&mut run)?,
            Verb::Rollback if self.flags.all_clusters && run.listed => self.roll_back_run(&mut run, state)?,
            Verb::Retry if matches!(run.state(), RunState::FailedBefore(_)) => self.retry_run(&mut run),
            Verb::Retry | Verb::Skip | Verb::Rollback => {
                return Ok(CommandPlan { upgrades: self.select_upgrades(state, before)?, ..CommandPlan::default() });
            }
        };

        // `resume --accept-failures` and the `retry` of a whole run change single upgrades too.
        let mut upgrades = Vec::new();
        if self.flags.accept_failures {
            let Ok(failed) = self.select_upgrades(state, before) else {
                let message = format!("run {} of {name} has no failure to accept; give a plain `resume`", run.number);
                return Err(Refusal::Conflict(message));
            };
            message = format!("Failures accepted: {}. {message}", short_list(failed.iter().map(|(id, _)| &id.cluster)));
            upgrades = failed;
        } else if self.verb == Verb::Retry {
            upgrades = self.select_upgrades(state, before).unwrap_or_default();
        }

        let mut changes = vec![self.event(Some(run.number), None)];
        if before.removed_guards.is_some() && run.removed_guards.is_none() {
            let mut baselines = GuardBaselines::clone(&state.baselines);
            baselines.accept_removed_guards(name);
            changes.push(Change::Baselines(Arc::new(baselines)));
        }
        changes.extend(run_changes(Some(before), &run, self.note.at));
        Ok(CommandPlan { changes, upgrades, message })
    }

    /// A rollback goes to a blocked version only if `--to` names it, since that may be the lesser evil.
    fn refuse_blocked_rollback(&self, state: &State, run: &Run) -> Result<(), Refusal> {
        let is_named_earlier = matches!(run.direction(), Direction::RollingBack(earlier) if earlier.to.is_some());
        if self.flags.to.is_some() || is_named_earlier {
            return Ok(());
        }
        let upgrades = state.upgrades_of(&run.rollout).filter(|upgrade| self.names(upgrade));
        for upgrade in upgrades.filter(|upgrade| upgrade.rollback().is_none()) {
            if let Some((_, to)) = upgrade.rollback_versions(None).filter(|(_, to)| state.is_blocked(&run.rollout, to))
            {
                return Err(Refusal::Conflict(format!(
                    "{} would go back to {to}, which is blocked; name another version with `--to`, or give `--to {to}`",
                    upgrade.id.cluster
                )));
            }
        }
        Ok(())
    }

    /// Plans a command that names no rollout.
    fn plan_for_fleet(&self, state: &State) -> Result<CommandPlan, Refusal> {
        match self.verb {
            Verb::Pause => Ok(self.pause_all()),
            Verb::Resume => Ok(self.resume_all(state)),
            Verb::Approve | Verb::Abort | Verb::Retry | Verb::Skip | Verb::Rollback => {
                Err(Refusal::Usage(format!("`{}` needs the name of a rollout", self.verb.to_string().to_lowercase())))
            }
        }
    }

    fn pause_all(&self) -> CommandPlan {
        CommandPlan {
            changes: vec![Change::PauseAll(Some(self.note.clone())), self.event(None, None)],
            upgrades: Vec::new(),
            message: "Everything is paused, automatic rollbacks too.".to_owned(),
        }
    }

    fn resume_all(&self, state: &State) -> CommandPlan {
        let mut changes = vec![Change::PauseAll(None), self.event(None, None)];
        if matches!(state.trust, OrphanPause::Paused(_)) {
            changes.push(Change::Trust(OrphanPause::Resumed));
        }
        let mut message = "The fleet-wide pause is lifted.".to_owned();
        let paused_runs: Vec<_> =
            state.runs.values().filter(|run| run.listed && run.current_pause().is_some()).collect();
        if !paused_runs.is_empty() {
            let still_paused = short_list(paused_runs.iter().map(|run| &run.rollout));
            message.push_str(&format!(" These rollouts have a pause of their own: {still_paused}."));
        }
        CommandPlan { changes, upgrades: Vec::new(), message }
    }

    /// The rollout's latest run, provided that the run has the version and the wave that the flags name.
    fn find_run<'a>(&self, name: &RolloutName, state: &'a State) -> Result<&'a Run, Refusal> {
        let Some(run) = state.runs.get(name) else {
            let known = short_list(state.runs.keys());
            return Err(Refusal::Unknown(format!("there is no rollout {:?}; there are: {known}", name.as_str())));
        };
        if let Some(version) = &self.flags.version
            && version != run.version.as_str()
        {
            return Err(Refusal::Conflict(format!("rollout {name} is at version {}, not {version:?}", run.version)));
        }
        if let Some(wave) = &self.flags.wave
            && run.waves.iter().all(|known| known.name.as_str() != wave)
        {
            let known = short_list(run.waves.iter().map(|wave| &wave.name));
            return Err(Refusal::Unknown(format!("rollout {name} has no wave {wave:?}; it has: {known}")));
        }
        Ok(run)
    }

    /// The upgrades that the flags name and that the command applies to. The command is refused if there are none.
    fn select_upgrades(&self, state: &State, run: &Run) -> Result<Vec<(UpgradeId, CommandStamp)>, Refusal> {
        let name = &run.rollout;
        if self.verb == Verb::Retry
            && let Some(stop) = run.direction().stop_reason()
        {
            return Err(Refusal::Conflict(format!("{}; a change of version starts a new run", stop.message)));
        }
        let steerable = || state.upgrades_of(name).filter(|upgrade| self.can_reach(upgrade));
        let stamp = CommandStamp { run: run.number, at: state.next_steering_time(name, self.note.at) };
        let mut upgrades = Vec::new();
        let mut first_refusal = None;
        for upgrade in steerable().filter(|upgrade| self.names(upgrade)) {
            let cluster = state.clusters.get(&upgrade.id.cluster);
            let accepts_replacement =
                self.accepts_identity() && cluster.is_some_and(|cluster| cluster.identities.replacement.is_some());
            match self.event_for(upgrade, stamp) {
                Err(refusal) if !accepts_replacement => first_refusal = first_refusal.or(Some(refusal)),
                Ok(_) | Err(_) => upgrades.push((upgrade.id.clone(), stamp)),
            }
        }

        if !upgrades.is_empty() {
            return Ok(upgrades);
        }
        if let Some(refusal) = first_refusal {
            return Err(Refusal::Conflict(format!("nothing was changed: {refusal}")));
        }
        if !run.listed {
            return Err(Refusal::Conflict(format!(
                "rollout {name} has left the fleet file, and fleetup holds no such target for it; put the rollout back first"
            )));
        }
        let known = short_list(steerable().map(|upgrade| format!("{} ({})", upgrade.id.cluster, upgrade.id.target)));
        Err(Refusal::Unknown(format!("rollout {name} has no such upgrade; it has: {known}")))
    }

    /// A verb reaches every upgrade that the fleet file lists, and some verbs reach certain unlisted upgrades too.
    fn can_reach(&self, upgrade: &Upgrade) -> bool {
        let releases_held_change = matches!(self.verb, Verb::Skip | Verb::Rollback) && upgrade.is_held_unlisted();
        // The failure of a cluster that has left the fleet file still halts the run.
        let clears_failure = matches!(self.verb, Verb::Skip | Verb::Resume) && upgrade.counts_as_failure();
        let excuses_problem = self.verb == Verb::Skip && upgrade.has_open_problem();
        upgrade.listed || releases_held_change || clears_failure || excuses_problem
    }

    /// Whether the upgrade matches `--wave`, `--cluster` and `--target`.
    fn names(&self, upgrade: &Upgrade) -> bool {
        let Flags { wave, cluster, target, .. } = &self.flags;
        let matches = |flag: &Option<String>, actual: &str| flag.as_ref().is_none_or(|wanted| wanted == actual);
        matches(wave, upgrade.wave.as_str())
            && matches(cluster, upgrade.id.cluster.as_str())
            && matches(target, upgrade.id.target.as_str())
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;
    use crate::testing::fixtures::note;

    #[test]
    fn only_resume_lifts_the_pause_of_the_whole_fleet() {
        for verb in Verb::iter() {
            let command = Command { verb, rollout: None, flags: Flags::default(), note: note(), person: None };
            let changes = command.plan(&State::default()).map(|plan| plan.changes).unwrap_or_default();
            let lifts_pause = changes.iter().any(|change| matches!(change, Change::PauseAll(None)));
            assert_eq!(lifts_pause, verb == Verb::Resume, "{verb}");
        }
    }

    #[test]
    fn resuming_the_fleet_lists_no_rollouts_if_none_is_paused() {
        let command =
            Command { verb: Verb::Resume, rollout: None, flags: Flags::default(), note: note(), person: None };
        assert_eq!(command.plan(&State::default()).unwrap().message, "The fleet-wide pause is lifted.");
    }
}
