//! What people can tell a rollout to do. It needs only the stored state, so it works with no daemon too.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    attempt::Stage,
    change::{Change, Event, run_changes},
    legacy::Trust,
    names::{RolloutName, RunNumber, UpgradeId, some_of},
    run::{Course, Run, RunPhase},
    state::State,
    upgrade::{Phase, Retry, Upgrade},
    wait::{Reason, Wait, one_line},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Pause,
    Resume,
    Approve,
    Abort,
    Retry,
    Skip,
    Rollback,
}

/// A command's flags, and the JSON body of its route.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Flags {
    pub reason: Option<String>,
    pub version: Option<String>,
    pub wave: Option<String>,
    pub cluster: Option<String>,
    pub target: Option<String>,
    pub all_clusters: bool,
    pub allow_unhealthy: bool,
    /// Who says so, in their own words. The token's name is recorded beside it.
    pub by: Option<String>,
}

/// Who, when and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Note {
    pub by: String,
    pub at: Timestamp,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub verb: Verb,
    /// `None` for the whole fleet.
    pub rollout: Option<RolloutName>,
    pub flags: Flags,
    pub note: Note,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Unknown(String),
    /// It does not fit the present state.
    #[error("{0}")]
    Conflict(String),
}

/// A command, checked. `changes` are the run's; each of `upgrades` is then changed by its owner.
#[derive(Debug, Default)]
pub struct Steered {
    pub changes: Vec<Change>,
    pub upgrades: Vec<(UpgradeId, Occasion)>,
    pub message: String,
}

/// The run that a command was checked against, and its date among the rollout's other commands.
#[derive(Clone, Copy, Debug)]
pub struct Occasion {
    pub run: RunNumber,
    at: Timestamp,
}

/// The answer to a command.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Receipt {
    pub message: String,
    pub upgrades: Vec<UpgradeId>,
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "by {} at {:.0}", self.by, self.at)?;
        self.reason.iter().try_for_each(|reason| write!(f, " ({reason})"))
    }
}

impl Command {
    pub fn new(verb: Verb, rollout: Option<&str>, flags: Flags, by: &str, at: Timestamp) -> Self {
        let reason = flags.reason.as_deref().map(one_line).filter(|reason| !reason.is_empty());
        Self { verb, rollout: rollout.map(Into::into), flags, note: Note { by: one_line(by), at, reason } }
    }

    fn check_flags(&self) -> Result<(), Refusal> {
        let (Flags { version, wave, cluster, target, all_clusters, allow_unhealthy, .. }, verb) =
            (&self.flags, self.verb);
        let scopes = [wave.is_some(), cluster.is_some(), *all_clusters].into_iter().filter(|given| *given).count();
        let mistake = match verb {
            _ if self.rollout.is_none() && version.is_some() => "--version needs a rollout",
            _ if *allow_unhealthy && verb != Verb::Retry => "--allow-unhealthy is only for retry",
            _ if target.is_some() && cluster.is_none() => "--target needs --cluster",
            Verb::Pause | Verb::Resume | Verb::Abort if scopes > 0 => "this applies to a whole rollout",
            Verb::Approve if wave.is_none() || scopes > 1 => "give --wave, and no cluster",
            Verb::Retry | Verb::Skip | Verb::Rollback if scopes != 1 => {
                "give one of --cluster, --wave and --all-clusters"
            }
            _ => return Ok(()),
        };
        Err(Refusal::Usage(mistake.into()))
    }

    pub fn event(&self, run: Option<RunNumber>, upgrade: Option<&UpgradeId>) -> Change {
        let Flags { wave, allow_unhealthy, .. } = &self.flags;
        let wave = wave.as_ref().map(|wave| format!("wave {wave}, ")).unwrap_or_default();
        let all = if self.rollout.is_none() { "all rollouts, " } else { "" };
        let unhealthy = if *allow_unhealthy { "with --allow-unhealthy, " } else { "" };
        let reason = self.note.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        Change::Event(Event {
            rollout: self.rollout.clone(),
            run,
            cluster: upgrade.map(|id| id.cluster.clone()),
            target: upgrade.map(|id| id.target.clone()),
            by: Some(self.note.by.clone()),
            message: one_line(&format!("{all}{wave}{unhealthy}by {}{reason}", self.note.by)),
            ..Event::new(self.note.at, self.verb, None)
        })
    }

    pub fn plan(&self, state: &State) -> Result<Steered, Refusal> {
        self.check_flags()?;
        let Some(name) = &self.rollout else {
            let paused = (self.verb == Verb::Pause).then(|| self.note.clone());
            let message = if paused.is_some() {
                "Everything is paused, automatic rollbacks too."
            } else {
                "The pause of everything is lifted."
            };
            let vouches = paused.is_none() && matches!(state.trust, Trust::Withheld(_));
            let mut changes = vec![Change::PauseAll(paused), self.event(None, None)];
            changes.extend(vouches.then_some(Change::Trust(Trust::Given)));
            return Ok(Steered { changes, upgrades: Vec::new(), message: message.into() });
        };
        let unknown = || {
            Refusal::Unknown(format!(
                "there is no rollout {:?}; there are: {}",
                name.as_str(),
                some_of(state.runs.keys())
            ))
        };
        let before = state.runs.get(name).ok_or_else(unknown)?;
        if let Some(version) = self.flags.version.as_ref().filter(|version| *version != before.version.as_str()) {
            return Err(Refusal::Conflict(format!("rollout {name} is at version {}, not {version:?}", before.version)));
        }
        if let Some(wave) =
            self.flags.wave.as_ref().filter(|wave| before.waves.iter().all(|it| it.name.as_str() != *wave))
        {
            let known = some_of(before.waves.iter().map(|wave| &wave.name));
            return Err(Refusal::Unknown(format!("rollout {name} has no wave {wave:?}; it has: {known}")));
        }

        if self.verb == Verb::Rollback && !before.nature.reversible {
            let driver = before.drivers().join(" or ");
            return Err(Refusal::Conflict(format!(
                "the driver {driver} cannot roll back; `abort` stops the rest of {name}"
            )));
        }
        let mut run = before.clone();
        let message = match self.verb {
            Verb::Retry | Verb::Skip => return self.plan_upgrades(state, before),
            Verb::Rollback if !self.flags.all_clusters => return self.plan_upgrades(state, before),
            _ => self.steer_run(&mut run, state).map_err(Refusal::Conflict)?,
        };
        let mut changes = vec![self.event(Some(run.number), None)];
        changes.extend(run_changes(Some(before), &run, self.note.at));
        Ok(Steered { changes, upgrades: Vec::new(), message })
    }

    /// The phase that it sets is for a store with no daemon; Admission works out its own.
    fn steer_run(&self, run: &mut Run, state: &State) -> Result<String, String> {
        let name = run.rollout.clone();
        let note = Note { at: state.after_steering(&name, self.note.at), ..self.note.clone() };
        match self.verb {
            Verb::Pause => {
                run.paused = Some(note);
                if run.phase == RunPhase::Progressing {
                    (run.phase, run.wait) = (RunPhase::Paused, run.pause(Timestamp::MIN));
                }
                Ok(format!("Rollout {name} is paused."))
            }
            Verb::Resume => {
                let was_paused = run.paused.take().is_some();
                let other = state.fleet_hold().or(run.pause(Timestamp::MIN));
                if run.phase == RunPhase::Paused && other.is_none() {
                    (run.phase, run.wait) = (RunPhase::Progressing, None);
                }
                match other.or(run.wait.clone().filter(|_| run.phase == RunPhase::Halted)) {
                    None => Ok(format!("Rollout {name} is not paused any more.")),
                    Some(wait) if was_paused => Ok(format!("That pause is lifted, but: {}", wait.message)),
                    Some(wait) => Err(format!("no command has paused rollout {name}: {}", wait.message)),
                }
            }
            Verb::Rollback => {
                if !run.listed || !state.upgrades_of(&name).any(|it| it.run == run.number && it.has_moved()) {
                    return Err(format!(
                        "no cluster in the fleet file has taken {} in this run, so none can go back",
                        run.version
                    ));
                }
                (run.course, run.phase, run.wait) = (Course::Back(note), RunPhase::RollingBack, None);
                Ok(format!("Rollout {name} is rolling back, the last wave first."))
            }
            Verb::Abort => {
                (run.course, run.phase) = (Course::Aborted(note), RunPhase::Aborted);
                run.wait = run.course.stop();
                Ok(format!("Run {} of {name} is aborted. What is moving now is followed to its end.", run.number))
            }
            _ => {
                run.course.stop().map_or(Ok(()), |stop| Err(stop.message))?;
                let waiting = run.wait.as_ref().map(|wait| format!("; {}", wait.message)).unwrap_or_default();
                let wave = run.waves.iter_mut().find(|wave| Some(wave.name.as_str()) == self.flags.wave.as_deref());
                let wave = wave.ok_or("there is no such wave")?;
                if let Some(stop) = wave.stops.untried.take() {
                    let message = format!(
                        "Wave {} of {name} may enter the stop {stop}, which no earlier wave has tried.",
                        wave.name
                    );
                    wave.stops.waived.push(stop);
                    return Ok(message);
                } else if wave.wait.as_ref().is_some_and(|wait| wait.reason == Reason::NoCanary) {
                    wave.waived = true;
                } else if wave.needs_approval {
                    wave.approved = true;
                } else if !wave.waived {
                    return Err(format!("wave {} needs no approval{waiting}", wave.name));
                }
                Ok(format!("Wave {} of {name} is approved for {}.", wave.name, run.version))
            }
        }
    }

    fn plan_upgrades(&self, state: &State, run: &Run) -> Result<Steered, Refusal> {
        if let Some(stop) = run.course.stop().filter(|_| self.verb == Verb::Retry) {
            return Err(Refusal::Conflict(format!("{}; a change of version starts a new one", stop.message)));
        }
        let Flags { wave, cluster, target, .. } = &self.flags;
        let fits = |wanted: &Option<String>, found: &str| wanted.as_ref().is_none_or(|wanted| wanted == found);
        let all = || {
            state.upgrades_of(&run.rollout).filter(|it| it.listed || (self.verb == Verb::Skip && it.spends_budget()))
        };
        let named = all().filter(|it| {
            fits(wave, it.wave.as_str()) && fits(cluster, it.id.cluster.as_str()) && fits(target, it.id.target.as_str())
        });
        let occasion = Occasion { run: run.number, at: state.after_steering(&run.rollout, self.note.at) };
        let (mut upgrades, mut refusal) = (Vec::new(), None);
        for upgrade in named {
            match self.apply(&mut Upgrade::clone(upgrade), occasion) {
                Ok(()) => upgrades.push((upgrade.id.clone(), occasion)),
                Err(why) => drop(refusal.get_or_insert(why)),
            }
        }
        match refusal {
            _ if !upgrades.is_empty() => Ok(Steered { upgrades, ..Steered::default() }),
            Some(why) => Err(Refusal::Conflict(format!("nothing was changed: {why}"))),
            None => {
                let known = some_of(all().map(|it| format!("{} ({})", it.id.cluster, it.id.target)));
                Err(Refusal::Unknown(format!("rollout {} has no such upgrade; it has: {known}", run.rollout)))
            }
        }
    }

    /// For `retry`, `skip` and `rollback`. On an error the upgrade is as it was.
    pub fn apply(&self, upgrade: &mut Upgrade, Occasion { run, at }: Occasion) -> Result<(), String> {
        let (phase, repair) = (upgrade.phase, self.flags.allow_unhealthy);
        let refuse = |why: &str| Err(format!("{} is {phase}, and {why}", upgrade.id.cluster));
        let is_pending = upgrade.is_waiting() && upgrade.recalled.is_none();
        match self.verb {
            // This is how a cluster that will never finish gives up its slot.
            Verb::Skip if upgrade.is_overdue() => {
                upgrade.attempt.iter_mut().for_each(|attempt| attempt.stage = Stage::Ended);
                upgrade.enter(Phase::Skipped, [Wait::new(Reason::Skipped, format!("skipped {}", self.note))]);
            }
            _ if upgrade.in_flight().is_some() && !upgrade.is_overdue() => {
                let can_stop = upgrade.in_flight().is_some_and(|attempt| attempt.terms.nature.pausable);
                let way = if can_stop { "; `pause` and then `abort` end it" } else { "" };
                return refuse(&format!("its attempt has to end first{way}"));
            }
            _ if upgrade.run != run => return refuse("has not joined this run yet"),
            Verb::Skip if upgrade.is_waiting() || !upgrade.listed => {
                (upgrade.recalled, upgrade.owed) = (None, None);
                upgrade.enter(Phase::Skipped, [Wait::new(Reason::Skipped, format!("skipped {}", self.note))]);
            }
            Verb::Skip => return refuse("only an upgrade that has not started can be skipped"),
            Verb::Retry if phase == Phase::RollbackFailed && !repair => return refuse("needs --allow-unhealthy"),
            Verb::Retry if upgrade.has_failed() || phase == Phase::Skipped || (is_pending && repair) => {
                (upgrade.retry, upgrade.owed) = (Some(if repair { Retry::Repair } else { Retry::Plain }), None);
                upgrade.start_over([Wait::new(Reason::InProgress, format!("retried {}", self.note))]);
            }
            Verb::Retry => return refuse("only what has failed or was skipped can be retried"),
            _ if upgrade.has_moved() && upgrade.recalled.is_none() => upgrade.recall(Note { at, ..self.note.clone() }),
            _ => return refuse("there is no move of this run to take back"),
        }
        Ok(())
    }

    pub fn receipt(&self, message: String, upgrades: Vec<UpgradeId>) -> Result<Receipt, Refusal> {
        let clusters = some_of(upgrades.iter().map(|id| &id.cluster));
        let message = match self.verb {
            _ if !message.is_empty() => message,
            _ if upgrades.is_empty() => {
                return Err(Refusal::Conflict("nothing was changed: the upgrade moved on meanwhile".into()));
            }
            Verb::Retry => format!("To be tried again: {clusters}."),
            Verb::Skip => format!("Skipped: {clusters}."),
            _ => format!("To be rolled back: {clusters}."),
        };
        Ok(Receipt { message, upgrades })
    }
}
