//! The end of an attempt: putting back what it changed, and staying with a failed target that still moves.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    attempt_loop::{Drive, Flow, Interruption, Sight},
    send::{AFTER_REFUSAL, Purpose, Sent},
};
use crate::{
    checks,
    domain::{
        health::PartTracker,
        reconcile::target_status::Survey,
        schedule::window::Span,
        types::wait::{Reason, Wait},
        upgrade::{
            attempt::{Ending, Kind, Outcome, Progress, Report, Stage},
            progress::{Ruling, Standing},
        },
    },
    drivers::{Chore, Goal, Observation, Step},
};

impl Drive<'_> {
    fn survey(&self, observation: &dyn Observation) -> Option<Survey> {
        observation.survey(&self.reporter.attempt.to, self.reporter.upgrade.last_move.as_ref()).ok()
    }

    pub async fn tidy(
        &mut self,
        observation: &dyn Observation,
        goal: &Goal<'_>,
        sight: &mut Sight,
    ) -> Result<Flow, Interruption> {
        let attempt = self.reporter.attempt.clone();
        let outcome = if let Stage::Tidying(outcome) = attempt.stage { Some(outcome) } else { None };
        let as_asked = matches!(
            (outcome, attempt.kind),
            (None | Some(Outcome::Succeeded), _) | (Some(Outcome::RolledBack), Kind::Revert)
        );
        let untouched = outcome == Some(Outcome::Failed) && !goal.landed && !attempt.prepared;
        let (from, to) = attempt.judged();
        if let Some(chore) = observation.tidy(&Goal { from, to, ..*goal }, !as_asked).filter(|_| !untouched) {
            let (standing, within) = match chore {
                Chore::Await(wait) => (Standing::Working(wait), AFTER_REFUSAL),
                Chore::Write(write) => match self.send(write, Purpose::Tidies, sight).await? {
                    Sent::Answered(standing, within) => (standing, within),
                    Sent::Instead(flow) => return Ok(flow),
                },
            };
            // Past the deadline the result stands, and the status names what is left in place.
            let ruling = self.referee.rule(standing, Progress::default(), true, self.began.elapsed());
            if let Ruling::Continue { wait, within: due } = ruling {
                self.reporter.note(Report::Waiting(wait));
                return Ok(if within.is_zero() { Flow::Proceed } else { Flow::Await(within.min(due)) });
            }
        } else if attempt.prepared && !sight.fresh {
            // The watches may not have shown yet what there is to put back.
            return Ok(Flow::Reread);
        }
        let Some(outcome) = outcome else {
            return Ok(Flow::End(Report::Withdrawn(Wait::new(Reason::InProgress, "what it had written is put back"))));
        };
        let survey = self.survey(observation);
        let is_moving = outcome == Outcome::Failed
            && !attempt.terms.nature.reversible
            && survey.as_ref().is_some_and(Survey::is_moving);
        let mut parts = PartTracker::default();
        if let Some(seen) = survey.as_ref().and_then(|survey| survey.parts.as_ref()) {
            parts.new_restarts(seen, 0, Timestamp::now());
        }
        let (running, held) = survey.map(|survey| (survey.running, survey.held.map(|held| held.message))).unzip();
        let span = Span { start: attempt.started_at, end: attempt.completed_at.unwrap_or_else(Timestamp::now) };
        let alerts = checks::alerts_during(&self.job.checks, span, &mut sight.reader).await;
        Ok(Flow::End(Report::Ended(Ending { running, held: held.flatten(), alerts, is_moving, parts })))
    }

    /// No deadline is left to miss, so this lasts until the target has stopped moving.
    pub async fn trail(&mut self, observation: &dyn Observation, step: Step) -> Result<Flow, Interruption> {
        if !self.survey(observation).is_some_and(|survey| survey.is_moving()) {
            self.reporter.record(Report::Reached).await?;
            return Ok(Flow::Proceed);
        }
        self.reporter.note(Report::StillMoving(match step {
            Step::Stand(Standing::Working(wait)) => wait,
            _ => Wait::new(Reason::InProgress, "it is still moving"),
        }));
        Ok(Flow::Await(Duration::MAX))
    }
}
