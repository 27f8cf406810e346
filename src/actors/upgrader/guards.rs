//! What stands between a driver's wish and a write: gates and second thoughts.

use super::attempt_loop::{Drive, Flow, Interruption, Sight};
use crate::{
    actors::cluster::Passage,
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait},
        upgrade::{
            attempt::{Opening, Report, Stage},
            orphan::Legacy,
        },
    },
    drivers::{Observation, Step},
};

impl Drive<'_> {
    /// What a driver times, it may force; but not for a run that nobody wants any more.
    pub async fn is_called_off(&mut self, observation: &dyn Observation) -> Result<bool, Interruption> {
        if self.reporter.attempt.is_starting() || observation.to_time().is_empty() {
            return Ok(false);
        }
        let passage = self.reporter.ask(Activity::Move).await?;
        Ok(matches!(passage, Passage::Held(wait) if matches!(wait.reason, Reason::Aborted | Reason::Removed)))
    }

    /// Takes the attempt back if its target has not set out yet, and should not.
    pub async fn second_thoughts(
        &mut self,
        observation: &dyn Observation,
        step: &Step,
        sight: &Sight,
    ) -> Result<Option<Flow>, Interruption> {
        let attempt = self.reporter.attempt.clone();
        let doubt = match step {
            // A request that nobody has picked up could start at any hour.
            Step::Unheard(_) if attempt.stage == Stage::Forward && !attempt.adopted => {
                match self.reporter.ask(Activity::Move).await? {
                    Passage::Held(wait) if wait.reason != Reason::FleetFileStale => Some(wait),
                    _ => None,
                }
            }
            _ if !attempt.is_starting() => None,
            Step::Preparing(_) if attempt.prepared => None,
            // Preparations take long enough for preflight's checks to be out of date.
            Step::Open(_) if attempt.prepared => match self.doubt(observation) {
                None => return self.check_opening(sight).await,
                doubt => doubt,
            },
            _ => self.doubt(observation),
        };
        Ok(doubt.map(|wait| if sight.fresh { self.withdraw(wait) } else { Flow::Reread }))
    }

    /// Why the plan that was admitted should not be opened after all.
    pub fn doubt(&self, observation: &dyn Observation) -> Option<Wait> {
        let (upgrade, attempt) = (&self.reporter.upgrade, &self.reporter.attempt);
        let survey = match observation.survey(&attempt.to, upgrade.last_move.as_ref()) {
            Ok(survey) => survey,
            Err(wait) => return Some(wait),
        };
        // Another store may have tried this version since preflight, and put all else back as it was.
        let has_failed = !survey.has_arrived()
            && survey.failed.as_ref().is_some_and(|mark| mark.version == attempt.to && mark.store != *self.store);
        let changed = survey.uid != attempt.target_uid
            || (survey.saved != *attempt.saved && survey.undo.as_ref() != Some(&attempt.saved))
            || (has_failed && upgrade.retry().is_none() && upgrade.rollback().is_none());
        let again = (changed || !(self.may_open || attempt.prepared))
            .then(|| Wait::new(Reason::InProgress, "nothing was written, and preflight has to be run again"));
        let needs_health = !attempt.repair && upgrade.legacy != Some(Legacy::Finishing);
        survey.blockers.into_iter().chain(survey.unhealthy.filter(|_| needs_health)).chain(again).next()
    }

    pub fn withdraw(&self, why: Wait) -> Flow {
        let attempt = &self.reporter.attempt;
        let has_written = attempt.prepared || attempt.opening == Opening::Landed;
        Flow::End(if has_written { Report::Withdrawing(why) } else { Report::Withdrawn(why) })
    }

    /// Asks the Scheduler, and returns what to do instead if the answer is no.
    pub async fn gate(&mut self, activity: Activity) -> Result<Option<Flow>, Interruption> {
        let activity = if self.reporter.attempt.is_starting() { activity } else { self.continuity.widen(activity) };
        let wait = match self.reporter.ask(activity).await? {
            Passage::Open => {
                self.continuity.note_allowed(activity);
                return Ok(None);
            }
            Passage::Over => return Err(Interruption::Over),
            Passage::Held(wait) => wait,
        };
        if self.reporter.attempt.is_starting() {
            return Ok(Some(self.withdraw(wait)));
        }
        if activity == Activity::Move && matches!(wait.reason, Reason::Aborted | Reason::Removed) {
            self.reporter.record(Report::Lost(wait)).await?;
            return Ok(Some(Flow::Proceed));
        }
        self.may_open = false;
        self.referee.suspend();
        self.stopwatches.suspend();
        self.reporter.note(Report::Waiting(wait.clone()));
        Ok(Some(Flow::Held(activity, wait)))
    }
}
