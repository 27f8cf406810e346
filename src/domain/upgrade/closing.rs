//! The last stage of an attempt that has hooks. Every way to end an attempt leads through here, so `finally` always
//! runs: the end is stored, the attempt stays in flight until its hooks are done, and the end is applied then.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Upgrade,
    attempt::{Attempt, AttemptEnd, AttemptOutcome, AttemptReport, AttemptStage, StartWrite},
    enter, in_flight,
    state::{ActiveAttempt, UpgradeState},
};
use crate::domain::{
    hooks::{HookMoment, withdrawal::HookWithdrawal},
    types::wait::{Reason, Wait},
};

/// How an attempt ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AttemptEnding {
    /// The attempt has its outcome, and has cleaned up.
    Finished(AttemptOutcome, AttemptEnd),
    Withdrawn(Wait),
    Abandoned(Wait),
    ClusterReplaced,
}

impl AttemptEnding {
    /// The value of `{{ result }}`. An attempt that did not get to an outcome has failed to change the version.
    fn result(&self) -> AttemptOutcome {
        match self {
            Self::Finished(outcome, _) => *outcome,
            Self::Withdrawn(_) | Self::Abandoned(_) | Self::ClusterReplaced => AttemptOutcome::Failed,
        }
    }
}

impl Attempt {
    pub fn is_closing(&self) -> bool {
        matches!(self.stage, AttemptStage::Closing(_))
    }

    /// Whether the attempt may have had an effect, by a write or by a hook.
    fn has_begun(&self) -> bool {
        self.start_write != StartWrite::Unsent || self.last_write.is_some() || self.hooks.has_begun(HookMoment::Before)
    }

    fn must_wait_for_hooks(&self) -> bool {
        self.hooks.in_progress().is_some() || (self.has_begun() && self.hooks.next(HookMoment::Finally).is_some())
    }

    /// A closing attempt is done with its target. Its task may not know that yet, if the attempt was ended from outside.
    pub fn accepts(&self, report: &AttemptReport) -> bool {
        !self.is_closing()
            || matches!(report, AttemptReport::Waiting(_) | AttemptReport::Hook(..) | AttemptReport::Closed)
    }
}

/// Ends the attempt, at once or after its hooks.
pub(super) fn end(
    upgrade: &mut Upgrade,
    mut active: Box<ActiveAttempt>,
    ending: AttemptEnding,
    now: Timestamp,
) -> UpgradeState {
    let attempt = &mut active.attempt;
    if attempt.is_closing() {
        // An outcome says nothing about the cluster that has taken this cluster's place.
        if ending == AttemptEnding::ClusterReplaced {
            attempt.hooks.ending = Some(Box::new(ending));
        }
        return UpgradeState::InFlight(active);
    }
    if !attempt.must_wait_for_hooks() {
        return apply(upgrade, active, ending, now);
    }
    attempt.stage = AttemptStage::Closing(ending.result());
    attempt.checkpoint = None;
    attempt.hooks.ending = Some(Box::new(ending));
    active.wait = Some(Wait::new(Reason::InProgress, "the attempt is over, and its last hooks are running"));
    UpgradeState::InFlight(active)
}

/// Ends a closing attempt, whose hooks are done.
pub(super) fn close(upgrade: &mut Upgrade, mut active: Box<ActiveAttempt>, now: Timestamp) -> UpgradeState {
    match active.attempt.hooks.ending.take() {
        Some(ending) => apply(upgrade, active, *ending, now),
        None => UpgradeState::InFlight(active),
    }
}

fn apply(upgrade: &mut Upgrade, active: Box<ActiveAttempt>, ending: AttemptEnding, now: Timestamp) -> UpgradeState {
    match ending {
        AttemptEnding::Finished(outcome, end) => in_flight::end_attempt(upgrade, *active, outcome, end, now),
        AttemptEnding::Withdrawn(wait) => {
            let hooks = &active.attempt.hooks;
            if hooks.has_begun(HookMoment::Before) || hooks.has_begun(HookMoment::Finally) {
                let withdrawal = HookWithdrawal::new(upgrade.hook_withdrawal.as_deref(), hooks, wait.clone(), now);
                upgrade.hook_withdrawal = Some(Box::new(withdrawal));
            }
            in_flight::withdraw(upgrade, active.origin, wait)
        }
        AttemptEnding::Abandoned(cause) => in_flight::abandon(upgrade, *active, cause, now),
        AttemptEnding::ClusterReplaced => enter::cluster_replaced(upgrade, UpgradeState::InFlight(active), now),
    }
}
