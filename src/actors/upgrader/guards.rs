//! What stands between a driver's wish and a write: gates, checks and second thoughts.

use std::time::Duration;

use tokio::time::Instant;

use super::drive::{Drive, Flow, Interruption, Sight};
use crate::{
    actors::cluster::Passage,
    checks::When,
    domain::{
        attempt::{Opening, Report, Stage},
        ledger::Activity,
        legacy::Legacy,
        wait::{Reason, Wait},
    },
    drivers::{Observation, Step},
};

/// Long enough for the fresh read that has to follow slow checks.
const CHECKS_HOLD: Duration = Duration::from_secs(15);

impl Drive<'_> {
    /// What a driver times, it may force; but not for a run that nobody wants any more.
    pub async fn is_called_off(&self, observation: &dyn Observation) -> Result<bool, Interruption> {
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
        sight: &mut Sight,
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
                None => self.recheck(sight).await.map(|(wait, _)| wait),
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
            || survey.saved != *attempt.saved
            || (has_failed && upgrade.retry.is_none() && upgrade.recalled.is_none());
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
        let wait = match self.reporter.ask(activity).await? {
            Passage::Open => return Ok(None),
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

    /// The checks of a start, for a write that comes long after preflight.
    pub async fn recheck(&mut self, sight: &mut Sight) -> Option<(Wait, bool)> {
        if self.reporter.attempt.repair || self.checked_at.is_some_and(|at| at.elapsed() < CHECKS_HOLD) {
            return None;
        }
        let failing = self.failing_check(When::Before, sight).await;
        self.checked_at = failing.is_none().then(Instant::now);
        failing
    }

    /// The first check that does not pass, and whether that is only because it cannot tell.
    pub async fn failing_check(&self, when: When, sight: &mut Sight) -> Option<(Wait, bool)> {
        for check in self.job.checks.iter().filter(|spec| spec.applies(when)).map(|spec| spec.check()) {
            let reading = check.read(&mut sight.reader).await;
            if let Some(wait) = reading.blocker(check.name()) {
                let is_unknown = reading.unknown.is_some() || wait.reason.is_unknown();
                return Some((wait, is_unknown));
            }
        }
        None
    }
}
