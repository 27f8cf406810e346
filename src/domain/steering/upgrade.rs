//! The commands that change single upgrades.

use super::{Command, CommandStamp, Note, Verb};
use crate::domain::{
    types::{names::short_list, version::Version, wait::Reason},
    upgrade::{
        Arrival, Omission, Phase, RollbackRequest, SoakRole, Upgrade, UpgradeEvent, UpgradeState, attempt::AttemptStage,
    },
};

impl Command {
    /// What the command does to this upgrade, or why it does not fit.
    pub fn event_for(&self, upgrade: &Upgrade, CommandStamp { run, at }: CommandStamp) -> Result<UpgradeEvent, String> {
        let event = match self.verb {
            // This is how a cluster that will never finish gives up its slot, in whichever run.
            Verb::Skip if upgrade.is_overdue() => Ok(UpgradeEvent::Skipped(self.note.clone())),
            Verb::Skip if upgrade.is_held_unlisted() => Ok(UpgradeEvent::Skipped(self.note.clone())),
            Verb::Rollback if upgrade.is_held_unlisted() => {
                self.roll_back_unlisted(upgrade, Note { at, ..self.note.clone() })
            }
            // It is the management cluster that has changed. A change of the cluster itself has been accepted by now.
            Verb::Retry if upgrade.waits_for(Reason::IdentityChanged) && upgrade.in_flight().is_none() => {
                if self.accepts_identity() {
                    Ok(UpgradeEvent::ClusterReplaced)
                } else {
                    Err("leads to another cluster than before, which only `--cluster` accepts".to_owned())
                }
            }
            _ if upgrade.run != run && upgrade.in_flight().is_some() => Err(has_to_end(upgrade)),
            _ if upgrade.run != run => Err("has not joined this run yet".to_owned()),
            Verb::Skip => self.skip(upgrade),
            Verb::Retry => self.retry(upgrade),
            Verb::Rollback => self.roll_back(upgrade, Note { at, ..self.note.clone() }),
            Verb::Resume if upgrade.counts_as_failure() => Ok(UpgradeEvent::FailureAccepted),
            Verb::Resume => Err("has no failure to accept".to_owned()),
            Verb::Pause | Verb::Approve | Verb::Abort => Err("this command is for a whole run".to_owned()),
        };
        event.map_err(|why| format!("{} is {}, and {why}", upgrade.id.cluster, upgrade.phase()))
    }

    fn skip(&self, upgrade: &Upgrade) -> Result<UpgradeEvent, String> {
        let fits = match upgrade.state() {
            UpgradeState::InFlight(_) => return Err(has_to_end(upgrade)),
            UpgradeState::Waiting(_) | UpgradeState::RollbackWaiting { .. } | UpgradeState::Failed(_) => true,
            UpgradeState::Arrived(arrived) => {
                let is_troubled = !arrived.waits.is_empty() && arrived.soak_role != SoakRole::Excused;
                is_troubled || upgrade.counts_as_failure()
            }
            UpgradeState::Omitted { .. } => false,
        };
        if !fits {
            return Err(
                "only an upgrade that has not started, has failed, or is in an incident or out of reach can be skipped"
                    .into(),
            );
        }
        Ok(UpgradeEvent::Skipped(self.note.clone()))
    }

    fn retry(&self, upgrade: &Upgrade) -> Result<UpgradeEvent, String> {
        let repair = self.flags.allow_unhealthy;
        let fits = match upgrade.state() {
            UpgradeState::InFlight(_) if upgrade.is_overdue() => true,
            UpgradeState::InFlight(_) => return Err(has_to_end(upgrade)),
            UpgradeState::Failed(_) if upgrade.phase() == Phase::RollbackFailed && !repair => {
                return Err("needs --allow-unhealthy".into());
            }
            UpgradeState::Failed(_) => true,
            UpgradeState::Omitted { reason: why, .. } => !matches!(why, Omission::Cancelled | Omission::Removed),
            UpgradeState::Waiting(_) => repair,
            UpgradeState::Arrived(arrived) => arrived.how == Arrival::Late || arrived.soak_role != SoakRole::Counted,
            UpgradeState::RollbackWaiting { .. } => false,
        };
        if !fits {
            return Err("only what has failed or was skipped can be retried".into());
        }
        Ok(UpgradeEvent::Retried { repair, note: self.note.clone() })
    }

    fn roll_back_unlisted(&self, upgrade: &Upgrade, note: Note) -> Result<UpgradeEvent, String> {
        let attempt =
            upgrade.holding_attempt().ok_or("its undo is not in the store; put it back in the fleet file first")?;
        let (from, to) = (attempt.to.clone(), attempt.from.clone());
        if self.flags.to.as_ref().is_some_and(|wanted| wanted != to.as_str()) {
            return Err(format!("the fleet file no longer has it, so it can go back only to {to}"));
        }
        Ok(UpgradeEvent::RollbackRequested(Box::new(RollbackRequest { note, from, to, is_urgent: true, cause: None })))
    }

    fn roll_back(&self, upgrade: &Upgrade, note: Note) -> Result<UpgradeEvent, String> {
        if let Some(attempt) = upgrade.in_flight() {
            // An attempt that only cleans up ends in a moment, and one that fleetup moves pod by pod can be stopped.
            let is_ending = matches!(attempt.stage, AttemptStage::Tidying(_) | AttemptStage::Recheck);
            let can_stop = attempt.policy.nature.pausable && attempt.stage == AttemptStage::Forward;
            if upgrade.rollback().is_some() || !(is_ending || can_stop) {
                return Err(has_to_end(upgrade));
            }
        }
        let to = self.flags.to.as_deref().map(Version::from);
        if upgrade.rollback().is_some() && !self.flags.now && to.is_none() {
            return Err("its rollback waits already; `--now` lifts windows and freezes".into());
        }
        match (upgrade.rollback_request(note, to.as_ref(), self.flags.now), to) {
            (Some(rollback), _) => Ok(UpgradeEvent::RollbackRequested(rollback)),
            (None, None) => {
                Err("there is no move of this run to take back; `--to VERSION` goes to an earlier version".into())
            }
            (None, Some(to)) if upgrade.running.as_ref() == Some(&to) => Err(format!("it runs {to} already")),
            (None, Some(to)) => Err(format!(
                "{to} is no version to go back to; it ran before: {}",
                short_list(&upgrade.earlier_versions)
            )),
        }
    }
}

fn has_to_end(upgrade: &Upgrade) -> String {
    let can_stop = upgrade.in_flight().is_some_and(|attempt| attempt.policy.nature.pausable);
    let way = if can_stop { "; `pause` and then `abort` end it" } else { "" };
    format!("its attempt has to end first{way}")
}
