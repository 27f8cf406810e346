//! Steering: the commands with which people pause, resume, approve, abort, retry, skip and roll back.
//!
//! [`Command::plan`] checks a command against the stored state and returns the changes to store. It needs nothing else,
//! so steering also works with no daemon.
//!
//! # Adding a verb
//! 1. Add the verb to [`Verb`]. The compiler then points at each `match` that has to handle the verb: its scope in
//!    `flags.rs`, its dispatch in `plan.rs` and `upgrade.rs`, [`Verb::waits_for_reload`] and [`Command::receipt`].
//! 2. Write its effect in `run.rs` if the verb changes a run, or in `upgrade.rs` if it changes single upgrades. A new
//!    kind of state change needs a `RunEvent` or an `UpgradeEvent`, and an arm in its `transition` function.
//! 3. Add any new flag to [`Flags`]. The compiler then points at `check_flags` and `widening_flags`.
//!
//! The compiler does not find the remaining places:
//!
//! 4. The subcommand in `src/cli/args/mod.rs`, and its arm in `dispatch` in `src/cli/mod.rs`.
//! 5. The OpenAPI text in `src/http/routes/steer.rs`, and any new flag in `src/api/schemas.rs`. The route itself
//!    accepts every [`Verb`].
//! 6. In `src/http/page`: `VERBS`, `DANGEROUS_VERBS`, `coversAll` and `send` in `steer.js`; `commands.js`; a call of
//!    `steerButton` in `grid.js` or `detail.js`; and `KINDS` in `events.js`.
//! 7. `docs/reference/steering.md`, and the table of transitions in `docs/architecture.md`.

mod flags;
mod plan;
mod run;
mod upgrade;

use std::{collections::BTreeSet, fmt};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::{
    flags::Flags,
    plan::{CommandPlan, CommandStamp},
};
use super::{
    events::change::{Change, Event},
    run::Person,
    types::{
        names::{RolloutName, RunNumber, UpgradeId, short_list},
        wait::one_line,
    },
};

/// The steering verbs.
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

impl Verb {
    /// Whether the verb waits for a reload in progress, because after an edit of the fleet file the user means the new
    /// run that the edit begins.
    pub fn waits_for_reload(self) -> bool {
        match self {
            Self::Retry | Self::Skip => true,
            Self::Pause | Self::Resume | Self::Approve | Self::Abort | Self::Rollback => false,
        }
    }
}

/// One steering command, from the CLI, the API or the web page.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub verb: Verb,
    /// `None` for `pause --all` and `resume --all`.
    pub rollout: Option<RolloutName>,
    pub flags: Flags,
    pub note: Note,
    /// Set if the command comes from someone who has signed in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub person: Option<Person>,
}

/// Who gave a command, when, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    pub by: String,
    pub at: Timestamp,
    pub reason: Option<String>,
}

/// The answer to a command that has been carried out.
#[derive(Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub message: String,
    /// The upgrades that the command has changed.
    pub upgrades: Vec<UpgradeId>,
}

/// The answer to a command that has changed nothing. A refusal travels through the store and over HTTP, so it holds
/// its cause as text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// The flags do not go with the verb, or with each other.
    #[error("{0}")]
    Usage(String),
    /// The command names a rollout, a wave or an upgrade that does not exist.
    #[error("{0}")]
    Unknown(String),
    /// The command does not apply to the current state.
    #[error("{0}")]
    Conflict(String),
    /// The caller may not give the command.
    #[error("{0}")]
    Forbidden(String),
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "by {} at {:.0}", self.by, self.at)?;
        if let Some(reason) = &self.reason {
            write!(f, " ({reason})")?;
        }
        Ok(())
    }
}

impl Command {
    pub fn new(verb: Verb, rollout: Option<&str>, flags: Flags, by: &str, at: Timestamp) -> Self {
        let reason = flags.reason.as_deref().map(one_line).filter(|reason| !reason.is_empty());
        Self {
            verb,
            rollout: rollout.map(Into::into),
            flags,
            note: Note { by: one_line(by), at, reason },
            person: None,
        }
    }

    /// Whether the command accepts that a context now points to a different cluster. Only `retry --cluster` does,
    /// because people retry many clusters at once for other reasons.
    pub fn accepts_identity(&self) -> bool {
        self.verb == Verb::Retry && self.flags.cluster.is_some()
    }

    /// The history event that records the command.
    pub fn event(&self, run: Option<RunNumber>, upgrade: Option<&UpgradeId>) -> Change {
        let mut details = Vec::new();
        if self.rollout.is_none() {
            details.push("all rollouts".to_owned());
        }
        if let Some(wave) = &self.flags.wave {
            details.push(format!("wave {wave}"));
        }
        for flag in self.flags.widening_flags() {
            details.push(format!("with {flag}"));
        }
        details.push(match &self.note.reason {
            Some(reason) => format!("by {}: {reason}", self.note.by),
            None => format!("by {}", self.note.by),
        });
        Change::Event(Event {
            rollout: self.rollout.clone(),
            run,
            cluster: upgrade.map(|id| id.cluster.clone()),
            target: upgrade.map(|id| id.target.clone()),
            by: Some(self.note.by.clone()),
            message: one_line(&details.join(", ")),
            ..Event::new(self.note.at, self.verb, None)
        })
    }

    /// The history event that records that the command was refused.
    pub fn refusal_event(&self, refusal: &Refusal) -> Event {
        let mut command = vec![self.verb.to_string().to_lowercase()];
        command.extend(self.flags.wave.as_ref().map(|wave| format!("--wave {wave}")));
        command.extend(self.flags.widening_flags());
        Event {
            rollout: self.rollout.as_ref().map(|name| one_line(name.as_str()).as_str().into()),
            cluster: self.flags.cluster.as_ref().map(|name| one_line(name).as_str().into()),
            by: Some(self.note.by.clone()),
            message: one_line(&format!("`{}` {}: {refusal}", command.join(" "), self.note)),
            ..Event::new(self.note.at, "Refused", None)
        }
    }

    /// The answer to the command, from [`CommandPlan::message`] and the upgrades that were in fact changed.
    pub fn receipt(&self, message: String, upgrades: Vec<UpgradeId>) -> Result<Receipt, Refusal> {
        if !message.is_empty() {
            return Ok(Receipt { message, upgrades });
        }
        if upgrades.is_empty() {
            return Err(Refusal::Conflict(
                "nothing was changed: the upgrade changed phase first; check `fleetup status`".into(),
            ));
        }
        let effect = match self.verb {
            Verb::Retry => "To be tried again",
            Verb::Skip => "Skipped",
            Verb::Rollback => "To be rolled back",
            Verb::Pause | Verb::Resume | Verb::Approve | Verb::Abort => "Changed",
        };
        let message =
            format!("{effect}: {}.", short_list(upgrades.iter().map(|id| &id.cluster).collect::<BTreeSet<_>>()));
        Ok(Receipt { message, upgrades })
    }
}
