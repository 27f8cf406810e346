//! What stands between a driver's wish and a write: gates and second thoughts.

use super::attempt_loop::{AttemptTask, Flow, Interruption, WatchSession};
use crate::{
    actors::cluster::AttemptDecision,
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait},
        upgrade::{
            attempt::{AttemptReport, AttemptStage, OpeningWrite},
            orphan::OrphanState,
        },
    },
    drivers::{Action, Observation},
};

impl AttemptTask<'_> {
    /// What a driver times, it may force; but not for a run that nobody wants any more.
    pub async fn is_cancelled(&mut self, observation: &dyn Observation) -> Result<bool, Interruption> {
        if self.reporter.attempt.is_starting() || observation.timed_conditions().is_empty() {
            return Ok(false);
        }
        let passage = self.reporter.request_decision(Activity::Advance).await?;
        Ok(matches!(passage, AttemptDecision::Hold(wait) if matches!(wait.reason, Reason::Aborted | Reason::Removed)))
    }

    /// Takes the attempt back if its target has not set out yet, and should not.
    pub async fn withdraw_if_blocked(
        &mut self,
        observation: &dyn Observation,
        step: &Action,
        sight: &WatchSession,
    ) -> Result<Option<Flow>, Interruption> {
        let attempt = self.reporter.attempt.clone();
        let doubt = match step {
            // A request that nobody has picked up could start at any hour.
            Action::AwaitPickup(_) if attempt.stage == AttemptStage::Forward && !attempt.adopted => {
                match self.reporter.request_decision(Activity::Advance).await? {
                    AttemptDecision::Hold(wait) if wait.reason != Reason::FleetFileStale => Some(wait),
                    _ => None,
                }
            }
            _ if !attempt.is_starting() => None,
            Action::AwaitPreparation(_) if attempt.prepared => None,
            // Preparations take long enough for preflight's checks to be out of date.
            Action::Start(_) if attempt.prepared => match self.start_blocker(observation) {
                None => return self.check_before_start(sight).await,
                doubt => doubt,
            },
            _ => self.start_blocker(observation),
        };
        Ok(doubt.map(|wait| if sight.is_fresh { self.withdraw(wait) } else { Flow::Reread }))
    }

    /// Why the plan that was admitted should not be opened after all.
    pub fn start_blocker(&self, observation: &dyn Observation) -> Option<Wait> {
        let (upgrade, attempt) = (&self.reporter.upgrade, &self.reporter.attempt);
        let survey = match observation.status(&attempt.to, upgrade.last_change.as_ref()) {
            Ok(survey) => survey,
            Err(wait) => return Some(wait),
        };
        // Another store may have tried this version since preflight, and put all else back as it was.
        let has_failed = !survey.has_arrived()
            && survey
                .failure_annotation
                .as_ref()
                .is_some_and(|mark| mark.version == attempt.to && mark.store != *self.store);
        let changed = survey.uid != attempt.target_uid
            || (survey.saved_plan != *attempt.saved_plan && survey.rollback_plan.as_ref() != Some(&attempt.saved_plan))
            || (has_failed && upgrade.retry().is_none() && upgrade.rollback().is_none());
        let again = (changed || !(self.is_preflight_recent || attempt.prepared))
            .then(|| Wait::new(Reason::InProgress, "nothing was written, and preflight has to be run again"));
        let needs_health = !attempt.repair && upgrade.orphan != Some(OrphanState::Finishing);
        survey.blockers.into_iter().chain(survey.unhealthy.filter(|_| needs_health)).chain(again).next()
    }

    pub fn withdraw(&self, why: Wait) -> Flow {
        let attempt = &self.reporter.attempt;
        let has_written = attempt.prepared || attempt.opening_write == OpeningWrite::Landed;
        Flow::End(if has_written { AttemptReport::Withdrawing(why) } else { AttemptReport::Withdrawn(why) })
    }

    /// Asks the Scheduler, and returns what to do instead if the answer is no.
    pub async fn gate(&mut self, activity: Activity) -> Result<Option<Flow>, Interruption> {
        let activity =
            if self.reporter.attempt.is_starting() { activity } else { self.continuity.activity_after_gap(activity) };
        let wait = match self.reporter.request_decision(activity).await? {
            AttemptDecision::Proceed => {
                self.continuity.note_allowed(activity);
                return Ok(None);
            }
            AttemptDecision::Ended => return Err(Interruption::Ended),
            AttemptDecision::Hold(wait) => wait,
        };
        if self.reporter.attempt.is_starting() {
            return Ok(Some(self.withdraw(wait)));
        }
        if activity == Activity::Advance && matches!(wait.reason, Reason::Aborted | Reason::Removed) {
            self.reporter.record(AttemptReport::ChangedExternally(wait)).await?;
            return Ok(Some(Flow::Proceed));
        }
        self.is_preflight_recent = false;
        self.tracker.suspend();
        self.timers.suspend();
        self.reporter.note(AttemptReport::Waiting(wait.clone()));
        Ok(Some(Flow::Hold(activity, wait)))
    }
}
