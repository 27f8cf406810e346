//! The verbs that change single upgrades. Each returns an event for the upgrade's state machine.

use super::{Command, CommandStamp, Note, Verb};
use crate::domain::{
    types::{
        names::{ClusterName, RunNumber, short_list},
        version::Version,
        wait::Reason,
    },
    upgrade::{
        ActiveAttempt, Omission, OnVersionCause, Phase, RollbackRequest, SoakRole, Upgrade, UpgradeEvent, UpgradeState,
        attempt::{Attempt, AttemptStage},
    },
};

/// A command does not apply to an upgrade in its current state.
#[derive(Debug, thiserror::Error)]
#[error("{cluster} is {phase}, and {cause}")]
pub struct UpgradeConflict {
    cluster: ClusterName,
    phase: Phase,
    cause: ConflictCause,
}

/// The second half of the message of an [`UpgradeConflict`].
#[derive(Debug, thiserror::Error)]
enum ConflictCause {
    #[error("its context now points to a different cluster, which only `--cluster` accepts")]
    IdentityChanged,
    #[error("its attempt has to end first")]
    InFlight,
    #[error("its attempt has to end first; `pause` and then `abort` end the attempt")]
    InFlightAndPausable,
    #[error("its cluster went down while the target was unhealthy; wait for the cluster, or `skip` ends the attempt")]
    DownAfterProblem,
    #[error("its target has shown a problem, so the attempt has to fail or recover first")]
    InFlightWithProblem,
    #[error("has not joined this run yet")]
    InEarlierRun,
    #[error("has no failure to accept")]
    NoFailure,
    #[error("this command is for a whole run")]
    WholeRunVerb,
    #[error("only an upgrade that has not started, has failed, or is in an incident or unreachable can be skipped")]
    CannotSkip,
    #[error("needs --allow-unhealthy")]
    NeedsAllowUnhealthy,
    #[error("only an upgrade that has failed or was skipped can be retried")]
    CannotRetry,
    #[error("the store has no plan for its rollback; put the target back in the fleet file first")]
    NoRollbackPlan,
    #[error("the fleet file no longer has the target, so the target can roll back only to {0}")]
    UnlistedTarget(Version),
    #[error("its rollback is already waiting; `--now` lifts windows and freezes")]
    RollbackAlreadyWaiting,
    #[error(
        "run {0} has not upgraded this target, so there is nothing to roll back; `--to VERSION` goes to an earlier version"
    )]
    NotUpgraded(RunNumber),
    #[error("the target runs {0} already")]
    AlreadyOnVersion(Version),
    #[error("the target cannot roll back to {to}; the target ran these versions before: {}", short_list(.earlier))]
    UnknownVersion { to: Version, earlier: Vec<Version> },
}

impl ConflictCause {
    fn in_flight(upgrade: &Upgrade) -> Self {
        let is_stoppable =
            |attempt: &Attempt| attempt.policy.capabilities.pausable && attempt.stage == AttemptStage::Forward;
        if upgrade.active_attempt().is_some_and(ActiveAttempt::is_stuck_after_problem) {
            Self::DownAfterProblem
        } else if upgrade.has_open_problem() && !upgrade.listed {
            Self::InFlightWithProblem
        } else if upgrade.in_flight().is_some_and(is_stoppable) {
            Self::InFlightAndPausable
        } else {
            Self::InFlight
        }
    }
}

impl Command {
    /// The event that the command means for this upgrade.
    pub fn event_for(&self, upgrade: &Upgrade, stamp: CommandStamp) -> Result<UpgradeEvent, UpgradeConflict> {
        let ordered_note = || Note { at: stamp.at, ..self.note.clone() };
        let event = match self.verb {
            // With `skip`, a cluster that will never finish gives up its slot, whichever run its attempt belongs to.
            Verb::Skip if upgrade.is_overdue() => Ok(UpgradeEvent::Skipped(self.note.clone())),
            Verb::Skip if upgrade.is_held_unlisted() => Ok(UpgradeEvent::Skipped(self.note.clone())),
            Verb::Rollback if upgrade.is_held_unlisted() => self.roll_back_unlisted(upgrade, ordered_note()),
            // Here the management cluster has changed. A change of the cluster itself has been accepted before this.
            Verb::Retry if upgrade.waits_for(Reason::IdentityChanged) && upgrade.in_flight().is_none() => {
                if self.accepts_identity() {
                    Ok(UpgradeEvent::ClusterReplaced)
                } else {
                    Err(ConflictCause::IdentityChanged)
                }
            }
            _ if upgrade.run != stamp.run && upgrade.in_flight().is_some() => Err(ConflictCause::in_flight(upgrade)),
            _ if upgrade.run != stamp.run => Err(ConflictCause::InEarlierRun),
            Verb::Skip => self.skip(upgrade),
            Verb::Retry => self.retry(upgrade),
            Verb::Rollback => self.roll_back(upgrade, ordered_note()),
            Verb::Resume if upgrade.counts_as_failure() => Ok(UpgradeEvent::FailureAccepted),
            Verb::Resume => Err(ConflictCause::NoFailure),
            Verb::Pause | Verb::Approve | Verb::Abort => Err(ConflictCause::WholeRunVerb),
        };
        event.map_err(|cause| UpgradeConflict { cluster: upgrade.id.cluster.clone(), phase: upgrade.phase(), cause })
    }

    fn skip(&self, upgrade: &Upgrade) -> Result<UpgradeEvent, ConflictCause> {
        let can_skip = match upgrade.state() {
            UpgradeState::InFlight(active) if active.is_stuck_after_problem() => true,
            UpgradeState::InFlight(_) => return Err(ConflictCause::in_flight(upgrade)),
            UpgradeState::Waiting(_) | UpgradeState::RollbackWaiting { .. } | UpgradeState::Failed(_) => true,
            UpgradeState::OnVersion(on_version) => {
                let has_unexcused_wait = !on_version.waits.is_empty() && on_version.soak_role != SoakRole::Excused;
                has_unexcused_wait || upgrade.counts_as_failure()
            }
            UpgradeState::Omitted { .. } => false,
        };
        if !can_skip {
            return Err(ConflictCause::CannotSkip);
        }
        Ok(UpgradeEvent::Skipped(self.note.clone()))
    }

    fn retry(&self, upgrade: &Upgrade) -> Result<UpgradeEvent, ConflictCause> {
        let allow_unhealthy = self.flags.allow_unhealthy;
        let can_retry = match upgrade.state() {
            UpgradeState::InFlight(_) if upgrade.is_overdue() => true,
            UpgradeState::InFlight(_) => return Err(ConflictCause::in_flight(upgrade)),
            UpgradeState::Failed(_) if upgrade.phase() == Phase::RollbackFailed && !allow_unhealthy => {
                return Err(ConflictCause::NeedsAllowUnhealthy);
            }
            UpgradeState::Failed(_) => true,
            UpgradeState::Omitted { reason, .. } => !matches!(reason, Omission::Cancelled | Omission::Removed),
            UpgradeState::Waiting(_) => allow_unhealthy || upgrade.waits_for(Reason::HookBackOff),
            UpgradeState::OnVersion(on_version) => {
                on_version.how == OnVersionCause::Late || on_version.soak_role != SoakRole::Counted
            }
            UpgradeState::RollbackWaiting { .. } => false,
        };
        if !can_retry {
            return Err(ConflictCause::CannotRetry);
        }
        Ok(UpgradeEvent::Retried { repair: allow_unhealthy, note: self.note.clone() })
    }

    /// Undoes the change that fleetup still holds in place on a target that has left the fleet file.
    fn roll_back_unlisted(&self, upgrade: &Upgrade, note: Note) -> Result<UpgradeEvent, ConflictCause> {
        let attempt = upgrade.holding_attempt().ok_or(ConflictCause::NoRollbackPlan)?;
        let from = attempt.to.clone();
        let to = attempt.from.clone();
        if self.flags.to.as_ref().is_some_and(|wanted| wanted != to.as_str()) {
            return Err(ConflictCause::UnlistedTarget(to));
        }
        Ok(UpgradeEvent::RollbackRequested(Box::new(RollbackRequest {
            note,
            from,
            to,
            ignores_schedule: true,
            cause: None,
        })))
    }

    fn roll_back(&self, upgrade: &Upgrade, note: Note) -> Result<UpgradeEvent, ConflictCause> {
        if let Some(attempt) = upgrade.in_flight() {
            // An attempt that only cleans up ends in a moment, and an attempt that goes pod by pod can be stopped.
            let is_ending =
                matches!(attempt.stage, AttemptStage::CleaningUp(_) | AttemptStage::Recheck | AttemptStage::Closing(_));
            let can_stop = attempt.policy.capabilities.pausable && attempt.stage == AttemptStage::Forward;
            if upgrade.rollback().is_some() || !(is_ending || can_stop) {
                return Err(ConflictCause::in_flight(upgrade));
            }
        }
        let to = self.flags.to.as_deref().map(Version::from);
        if upgrade.rollback().is_some() && !self.flags.now && to.is_none() {
            return Err(ConflictCause::RollbackAlreadyWaiting);
        }
        if let Some(request) = upgrade.rollback_request(note, to.as_ref(), self.flags.now) {
            return Ok(UpgradeEvent::RollbackRequested(request));
        }
        Err(match to {
            None => ConflictCause::NotUpgraded(upgrade.run),
            Some(to) if upgrade.running.as_ref() == Some(&to) => ConflictCause::AlreadyOnVersion(to),
            Some(to) => ConflictCause::UnknownVersion { to, earlier: upgrade.earlier_versions.clone() },
        })
    }
}
