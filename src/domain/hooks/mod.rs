//! The state of an attempt's hooks, and the rules for which hook runs when.

pub mod template;
#[cfg(test)]
mod tests;
pub mod withdrawal;

use std::{fmt, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    types::wait::{Reason, Wait},
    upgrade::{attempt::CapturedOutput, closing::AttemptEnding},
};

/// When in an attempt a hook runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum HookMoment {
    /// Before the first write to the target.
    Before,
    /// Once the target has been healthy on the version for `stableFor`.
    After,
    /// At the end of the attempt, whatever its result.
    Finally,
}

/// One hook of an attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hook {
    pub name: String,
    pub moment: HookMoment,
    pub state: HookState,
}

/// How far a hook has come. Each state is stored before its effect, so that no hook starts twice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HookState {
    Pending,
    /// The hook's Job has been asked for since this time, and may or may not exist.
    Creating(Timestamp),
    /// The hook has been running since this time.
    Running(Timestamp),
    Ended(Box<HookEnd>),
}

/// How a hook has ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HookEnd {
    /// `HookFailed` or `OutcomeUnknown`. `None` if the hook succeeded.
    pub failure: Option<Wait>,
    /// A program's stdout, or the log of a Job's pod.
    pub output: CapturedOutput,
    /// The end of a program's stderr.
    pub stderr: String,
    pub took: Duration,
}

/// The hooks of one attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AttemptHooks {
    /// In the order in which the hooks run.
    pub list: Vec<Hook>,
    /// The attempt is a rollback, which no hook can stop or fail.
    pub is_advisory: bool,
    /// See [`withdrawal::max_hold`].
    pub max_hold: Duration,
    /// Set while the attempt is closing.
    pub ending: Option<Box<AttemptEnding>>,
}

/// The kind of attempt, as far as it decides which hooks run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookOccasion {
    /// An upgrade that fleetup starts or tries again.
    Upgrade,
    /// Someone else has begun the upgrade, so it is too late for `before`.
    AdoptedUpgrade,
    /// A rollback or a revert of a healthy target.
    PlannedRollback,
    /// A rollback or a revert that must not wait for anything.
    UrgentRollback,
}

impl HookOccasion {
    pub fn runs(self, moment: HookMoment) -> bool {
        match self {
            Self::Upgrade | Self::PlannedRollback => true,
            Self::AdoptedUpgrade => moment != HookMoment::Before,
            Self::UrgentRollback => moment == HookMoment::Finally,
        }
    }
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} hook {}", self.moment, self.name)
    }
}

impl Hook {
    pub fn pending(name: &str, moment: HookMoment) -> Self {
        Self { name: name.to_owned(), moment, state: HookState::Pending }
    }

    pub fn end(&self) -> Option<&HookEnd> {
        if let HookState::Ended(end) = &self.state { Some(end) } else { None }
    }

    pub fn failure(&self) -> Option<&Wait> {
        self.end()?.failure.as_ref()
    }

    /// Since when the hook has been in progress, if it is.
    pub fn started_at(&self) -> Option<Timestamp> {
        match self.state {
            HookState::Creating(at) | HookState::Running(at) => Some(at),
            HookState::Pending | HookState::Ended(_) => None,
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, HookState::Running(_))
    }

    /// The end of a hook that has failed without printing anything.
    pub fn failed(&self, cause: impl fmt::Display) -> HookEnd {
        let failure = Wait::new(Reason::HookFailed, format!("{self} failed: {cause}"));
        HookEnd { failure: Some(failure), ..HookEnd::default() }
    }

    /// The end of a hook that may have done all of its work, some of it, or none.
    pub fn lost(&self, cause: impl fmt::Display) -> HookEnd {
        let advice = match self.moment {
            HookMoment::Before | HookMoment::After => "check what it did; `fleetup retry` runs the hooks again",
            HookMoment::Finally => "check what it did",
        };
        let failure = Wait::new(Reason::OutcomeUnknown, format!("the outcome of {self} is lost: {cause}; {advice}"));
        HookEnd { failure: Some(failure), ..HookEnd::default() }
    }

    /// The end of a hook that has exited, with the cause of its `failure` if it has failed. A hook also fails if a
    /// later hook needs its output and could get only a part of it.
    pub fn exited(&self, failure: Option<String>, mut end: HookEnd, is_output_needed: bool) -> HookEnd {
        let cause = match (failure, &end.output.gap) {
            (Some(failure), _) => {
                let last_line = [&end.stderr, &end.output.text].into_iter().find_map(|text| text.trim().lines().last());
                Some(last_line.map_or(failure.clone(), |line| format!("{failure}: {line}")))
            }
            (None, Some(gap)) if is_output_needed => Some(format!("a later hook needs its output, but {gap}")),
            (None, _) => None,
        };
        end.failure = cause.and_then(|cause| self.failed(cause).failure);
        end
    }
}

impl AttemptHooks {
    /// Picks the hooks that run on this occasion.
    pub fn new(all: &[Hook], occasion: HookOccasion, defer_after: Duration) -> Self {
        let list: Vec<_> = all.iter().filter(|hook| occasion.runs(hook.moment)).cloned().collect();
        if list.is_empty() {
            return Self::default();
        }
        let is_advisory = matches!(occasion, HookOccasion::PlannedRollback | HookOccasion::UrgentRollback);
        Self { list, is_advisory, max_hold: withdrawal::max_hold(defer_after), ending: None }
    }

    fn at(&self, moment: HookMoment) -> impl Iterator<Item = &Hook> {
        self.list.iter().filter(move |hook| hook.moment == moment)
    }

    /// The first hook of this moment that has not ended.
    pub fn next(&self, moment: HookMoment) -> Option<&Hook> {
        self.at(moment).find(|hook| hook.end().is_none())
    }

    /// The hook that has started and not ended. There is at most one.
    pub fn in_progress(&self) -> Option<&Hook> {
        self.list.iter().find(|hook| hook.started_at().is_some())
    }

    pub fn has_begun(&self, moment: HookMoment) -> bool {
        self.at(moment).any(|hook| hook.state != HookState::Pending)
    }

    pub fn has_failed(&self, moment: HookMoment) -> bool {
        !self.is_advisory && self.at(moment).any(|hook| hook.failure().is_some())
    }

    /// Whether every hook of this moment has succeeded, or has ended and need not succeed.
    pub fn has_passed(&self, moment: HookMoment) -> bool {
        self.next(moment).is_none() && !self.has_failed(moment)
    }

    pub fn failures(&self) -> impl Iterator<Item = &Wait> {
        self.list.iter().filter_map(Hook::failure)
    }

    /// The failures that did not fail the attempt, as messages.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let advisory = self.list.iter().filter(|hook| self.is_advisory || hook.moment == HookMoment::Finally);
        advisory.filter_map(Hook::failure).map(|failure| failure.message.clone())
    }

    /// The value of `{{ hooks.NAME.output }}`. It is empty if the hook has not run, and never a fragment.
    pub fn output_of(&self, name: &str) -> &str {
        match self.list.iter().find(|hook| hook.name == name).and_then(Hook::end) {
            Some(HookEnd { output: CapturedOutput { text, gap: None }, .. }) => text,
            Some(_) | None => "",
        }
    }

    /// How long the hooks of this moment have run.
    pub fn took(&self, moment: HookMoment) -> Duration {
        self.at(moment).filter_map(Hook::end).map(|end| end.took).fold(Duration::ZERO, Duration::saturating_add)
    }
}
