//! What people can tell a rollout to do. It needs only the stored state, so it works with no daemon too.

mod run;
mod upgrade;

use std::{fmt, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    events::{
        change::{Change, Event, run_changes},
        state::State,
    },
    run::{Run, RunEvent, RunState},
    spec::edit::GuardBaselines,
    types::{
        names::{RolloutName, RunNumber, UpgradeId, short_list},
        wait::one_line,
    },
    upgrade::{Upgrade, orphan::StoreTrust},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Flags {
    pub reason: Option<String>,
    pub version: Option<String>,
    pub wave: Option<String>,
    pub cluster: Option<String>,
    pub target: Option<String>,
    pub all_clusters: bool,
    pub allow_unhealthy: bool,
    /// For `resume`: the run's failures so far no longer count against `maxFailures`.
    pub accept_failures: bool,
    /// For `approve`: lets a wave past `NoCanary`.
    pub without_canary: bool,
    /// For `rollback`: healthy targets wait for no window or freeze either.
    pub now: bool,
    /// For `rollback`: a version that the target ran before.
    pub to: Option<String>,
    /// Who says so, in their own words. The token's name is recorded beside it.
    pub by: Option<String>,
}

/// Who, when and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
pub struct CommandPlan {
    pub changes: Vec<Change>,
    pub upgrades: Vec<(UpgradeId, CommandStamp)>,
    pub message: String,
}

/// The run that a command was checked against, and its date among the rollout's other commands.
#[derive(Clone, Copy, Debug)]
pub struct CommandStamp {
    pub run: RunNumber,
    at: Timestamp,
}

/// The answer to a command.
#[derive(Debug, Serialize, Deserialize)]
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

    /// Another cluster is accepted only by name: a `retry` of many is given for other reasons.
    pub fn accepts_identity(&self) -> bool {
        self.verb == Verb::Retry && self.flags.cluster.is_some()
    }

    fn check_flags(&self) -> Result<(), Refusal> {
        let (flags, verb) = (&self.flags, self.verb);
        let scopes = [flags.wave.is_some(), flags.cluster.is_some(), flags.all_clusters];
        let scopes = scopes.into_iter().filter(|is_given| *is_given).count();
        let (fits_scope, scope_mistake) = match verb {
            Verb::Pause | Verb::Resume | Verb::Abort => (scopes == 0, "this applies to a whole rollout"),
            Verb::Approve => (flags.wave.is_some() && scopes == 1, "give --wave, and no cluster"),
            Verb::Retry | Verb::Skip | Verb::Rollback => {
                (scopes == 1, "give one of --cluster, --wave and --all-clusters")
            }
        };
        let mistakes = [
            (self.rollout.is_none() && flags.version.is_some(), "--version needs a rollout"),
            (self.rollout.is_none() && flags.accept_failures, "--accept-failures needs a rollout"),
            (flags.allow_unhealthy && verb != Verb::Retry, "--allow-unhealthy is only for retry"),
            (flags.accept_failures && verb != Verb::Resume, "--accept-failures is only for resume"),
            (flags.without_canary && verb != Verb::Approve, "--without-canary is only for approve"),
            ((flags.now || flags.to.is_some()) && verb != Verb::Rollback, "--now and --to are only for rollback"),
            (flags.target.is_some() && flags.cluster.is_none(), "--target needs --cluster"),
            (!fits_scope, scope_mistake),
        ];
        match mistakes.into_iter().find(|(is_made, _)| *is_made) {
            Some((_, mistake)) => Err(Refusal::Usage(mistake.into())),
            None => Ok(()),
        }
    }

    /// The flags that widen what the command does, for the history.
    fn options(&self) -> String {
        let flags = &self.flags;
        let switches = [
            (flags.allow_unhealthy, "--allow-unhealthy"),
            (flags.accept_failures, "--accept-failures"),
            (flags.without_canary, "--without-canary"),
            (flags.now, "--now"),
        ];
        let given = switches.into_iter().filter(|(is_given, _)| *is_given).map(|(_, name)| name.to_owned());
        given.chain(flags.to.as_ref().map(|to| format!("--to {to}"))).map(|option| format!("with {option}, ")).collect()
    }

    pub fn event(&self, run: Option<RunNumber>, upgrade: Option<&UpgradeId>) -> Change {
        let wave = self.flags.wave.as_ref().map(|wave| format!("wave {wave}, ")).unwrap_or_default();
        let all = if self.rollout.is_none() { "all rollouts, " } else { "" };
        let options = self.options();
        let reason = self.note.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        Change::Event(Event {
            rollout: self.rollout.clone(),
            run,
            cluster: upgrade.map(|id| id.cluster.clone()),
            target: upgrade.map(|id| id.target.clone()),
            by: Some(self.note.by.clone()),
            message: one_line(&format!("{all}{wave}{options}by {}{reason}", self.note.by)),
            ..Event::new(self.note.at, self.verb, None)
        })
    }

    pub fn plan(&self, state: &State) -> Result<CommandPlan, Refusal> {
        self.check_flags()?;
        let Some(name) = &self.rollout else {
            let paused = (self.verb == Verb::Pause).then(|| self.note.clone());
            let mut message = match paused {
                Some(_) => "Everything is paused, automatic rollbacks too.".to_owned(),
                None => "The pause of everything is lifted.".to_owned(),
            };
            let is_paused = |run: &&Run| run.listed && run.pause_since(Timestamp::MIN).is_some();
            let still_paused = short_list(state.runs.values().filter(is_paused).map(|run| &run.rollout));
            if paused.is_none() && !still_paused.is_empty() {
                message.push_str(&format!(" These rollouts have a pause of their own: {still_paused}."));
            }
            let vouches = paused.is_none() && matches!(state.trust, StoreTrust::Withheld(_));
            let mut changes = vec![Change::PauseAll(paused), self.event(None, None)];
            changes.extend(vouches.then_some(Change::Trust(StoreTrust::Given)));
            return Ok(CommandPlan { changes, upgrades: Vec::new(), message });
        };
        let unknown = || {
            Refusal::Unknown(format!(
                "there is no rollout {:?}; there are: {}",
                name.as_str(),
                short_list(state.runs.keys())
            ))
        };
        let before = state.runs.get(name).ok_or_else(unknown)?;
        if let Some(version) = self.flags.version.as_ref().filter(|version| *version != before.version.as_str()) {
            return Err(Refusal::Conflict(format!("rollout {name} is at version {}, not {version:?}", before.version)));
        }
        if let Some(wave) =
            self.flags.wave.as_ref().filter(|wave| before.waves.iter().all(|it| it.name.as_str() != *wave))
        {
            let known = short_list(before.waves.iter().map(|wave| &wave.name));
            return Err(Refusal::Unknown(format!("rollout {name} has no wave {wave:?}; it has: {known}")));
        }

        if self.verb == Verb::Rollback && !before.capabilities.reversible {
            let driver = before.drivers().join(" or ");
            return Err(Refusal::Conflict(format!(
                "the driver {driver} cannot roll back; `abort` stops the rest of {name}"
            )));
        }
        let mut run = before.clone();
        let message = match self.verb {
            Verb::Pause => self.pause(&mut run, state),
            Verb::Resume => self.resume(&mut run, state),
            Verb::Abort => self.abort(&mut run, state),
            Verb::Approve => self.approve(&mut run),
            Verb::Rollback if self.flags.all_clusters && run.listed => self.roll_back_run(&mut run, state),
            Verb::Retry if matches!(run.state(), RunState::FailedBefore(_)) => {
                run.transition(RunEvent::Retried);
                Ok(format!("Version {} of {name} is tried again, from the first wave.", run.version))
            }
            Verb::Retry | Verb::Skip | Verb::Rollback => {
                return Ok(CommandPlan { upgrades: self.plan_upgrades(state, before)?, ..CommandPlan::default() });
            }
        };
        let mut message = message.map_err(Refusal::Conflict)?;
        let mut upgrades = Vec::new();
        if self.flags.accept_failures {
            upgrades = self.plan_upgrades(state, before).map_err(|_| {
                Refusal::Conflict(format!(
                    "run {} of {name} has no failure to accept; give a plain `resume`",
                    run.number
                ))
            })?;
            message =
                format!("Failures accepted: {}. {message}", short_list(upgrades.iter().map(|(id, _)| &id.cluster)));
        } else if self.verb == Verb::Retry {
            upgrades = self.plan_upgrades(state, before).unwrap_or_default();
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

    /// The upgrades that the command names and fits.
    fn plan_upgrades(&self, state: &State, run: &Run) -> Result<Vec<(UpgradeId, CommandStamp)>, Refusal> {
        if let Some(stop) = run.direction().stop_reason().filter(|_| self.verb == Verb::Retry) {
            return Err(Refusal::Conflict(format!("{}; a change of version starts a new one", stop.message)));
        }
        let Flags { wave, cluster, target, .. } = &self.flags;
        let fits = |wanted: &Option<String>, found: &str| wanted.as_ref().is_none_or(|wanted| wanted == found);
        // The failure of a cluster that has left the file still halts the run.
        let clears_failures = matches!(self.verb, Verb::Skip | Verb::Resume);
        let is_known = |upgrade: &Upgrade| {
            let is_held = upgrade.is_held_unlisted() && matches!(self.verb, Verb::Skip | Verb::Rollback);
            upgrade.listed || is_held || (clears_failures && upgrade.counts_as_failure())
        };
        let all = || state.upgrades_of(&run.rollout).filter(|upgrade| is_known(upgrade));
        let named = all().filter(|it| {
            fits(wave, it.wave.as_str()) && fits(cluster, it.id.cluster.as_str()) && fits(target, it.id.target.as_str())
        });
        let occasion = CommandStamp { run: run.number, at: state.next_steering_time(&run.rollout, self.note.at) };
        let (mut upgrades, mut refusal) = (Vec::new(), None);
        for upgrade in named {
            let cluster = state.clusters.get(&upgrade.id.cluster);
            let is_replaced = cluster.is_some_and(|cluster| cluster.identities.replacement.is_some());
            match self.event_for(upgrade, occasion) {
                Err(_) if is_replaced && self.accepts_identity() => upgrades.push((upgrade.id.clone(), occasion)),
                Ok(_) => upgrades.push((upgrade.id.clone(), occasion)),
                Err(why) => refusal = refusal.or(Some(why)),
            }
        }
        if !upgrades.is_empty() {
            return Ok(upgrades);
        }
        if let Some(why) = refusal {
            return Err(Refusal::Conflict(format!("nothing was changed: {why}")));
        }
        if !run.listed {
            let name = &run.rollout;
            return Err(Refusal::Conflict(format!(
                "rollout {name} has left the fleet file, and fleetup holds no such target for it; put the rollout back first"
            )));
        }
        let known = short_list(all().map(|it| format!("{} ({})", it.id.cluster, it.id.target)));
        Err(Refusal::Unknown(format!("rollout {} has no such upgrade; it has: {known}", run.rollout)))
    }

    pub fn receipt(&self, message: String, upgrades: Vec<UpgradeId>) -> Result<Receipt, Refusal> {
        if !message.is_empty() {
            return Ok(Receipt { message, upgrades });
        }
        if upgrades.is_empty() {
            return Err(Refusal::Conflict("nothing was changed: the upgrade moved on meanwhile".into()));
        }
        let done = match self.verb {
            Verb::Retry => "To be tried again",
            Verb::Skip => "Skipped",
            Verb::Rollback => "To be rolled back",
            Verb::Pause | Verb::Resume | Verb::Approve | Verb::Abort => "Changed",
        };
        let message = format!("{done}: {}.", short_list(upgrades.iter().map(|id| &id.cluster)));
        Ok(Receipt { message, upgrades })
    }
}
