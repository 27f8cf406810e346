//! One step of an attempt: what the driver asks for, with the guards around it.

use std::time::Duration;

use super::drive::{Drive, Flow, Interruption, REREAD_EVERY, Sight};
use crate::{
    actors::cluster::Passage,
    checks::{self, When},
    domain::{
        attempt::{Kind, Opening, Outcome, Progress, Report, Stage},
        ledger::Activity,
        referee::{Referee, Ruling, Standing},
        wait::{Reason, Wait},
        window::Span,
    },
    drivers::{Goal, Observation, Step},
    k8s::{error::ErrorKind, write::Write},
};

/// No write rests on an older observation, however long the disk or the process stood still.
const STALE_AFTER: Duration = Duration::from_secs(2);

const AFTER_CONFLICT: Duration = Duration::from_millis(250);
const SETTLING: Duration = Duration::from_secs(1);
const AFTER_REFUSAL: Duration = Duration::from_secs(2);

enum Sent {
    /// How the target stands for it, and when to try again.
    Answered(Standing, Duration),
    HeldBack(Flow),
}

impl Drive<'_> {
    pub async fn step(&mut self, observation: &dyn Observation, sight: &mut Sight) -> Result<Flow, Interruption> {
        let (attempt, id) = (self.reporter.attempt.clone(), self.reporter.upgrade.id.clone());
        let goal = Goal {
            store: self.store,
            rollout: &id.rollout,
            run: self.reporter.upgrade.run,
            attempt: &attempt.id,
            started_at: attempt.started_at,
            target_uid: &attempt.target_uid,
            from: &attempt.from,
            to: &attempt.to,
            saved: &attempt.saved,
            back: attempt.stage == Stage::Back,
            landed: attempt.opening == Opening::Landed,
            repair: attempt.repair,
        };
        if let Stage::Tidying(outcome) = attempt.stage {
            return self.tidy(observation, &goal, outcome, sight).await;
        }

        let (step, progress) = observation.next(&goal);
        self.referee.track(observation.lap());
        self.reporter.note(Report::Progressed(progress));
        if !goal.landed && !matches!(step, Step::Open(_) | Step::Gone(_)) {
            self.reporter.record(Report::Landed).await?;
            return Ok(Flow::Proceed);
        }
        if attempt.is_starting()
            && let Some(wait) = self.doubt(observation)
        {
            return Ok(if sight.fresh { Flow::End(Report::Withdrawn(wait)) } else { Flow::Reread });
        }
        let activity = match step {
            // A fault is noted whatever holds the attempt, so that its rollback is not held by a rollout's pause.
            Step::Gone(_) | Step::Stand(Standing::Faulty(_) | Standing::Lost(_)) => None,
            Step::Open(_) | Step::Write(_) | Step::Wary { .. } => Some(Activity::Write),
            Step::Stand(_) => Some(Activity::Watch),
        };
        if let Some(activity) = activity
            && let Some(flow) = self.gate(activity).await?
        {
            return Ok(flow);
        }

        let probation = match &step {
            Step::Wary { proof, .. } => self.referee.probation(proof.clone(), self.began.elapsed()),
            _ => Duration::ZERO,
        };
        let (standing, within) = match step {
            Step::Open(_) | Step::Write(_) | Step::Wary { .. } if attempt.stage == Stage::Recheck => {
                (Standing::Lost(Wait::new(Reason::InProgress, "it has not finished after all")), REREAD_EVERY)
            }
            Step::Wary { wait, .. } if !probation.is_zero() => (Standing::Working(wait), probation),
            Step::Open(write) | Step::Write(write) | Step::Wary { write, .. } => match self.send(write, sight).await? {
                Sent::Answered(standing, within) => (standing, within),
                Sent::HeldBack(flow) => return Ok(flow),
            },
            Step::Gone(wait) => (Standing::Lost(wait), REREAD_EVERY),
            Step::Stand(done @ Standing::Done { .. }) if !goal.back && attempt.kind == Kind::Upgrade => self
                .failing_check(sight)
                .await?
                .map_or((done, REREAD_EVERY), |wait| (Standing::Working(wait), AFTER_REFUSAL)),
            // A budget lags behind the pods, so right after a write of ours it blocks nothing yet.
            Step::Stand(Standing::Working(wait)) if wait.reason == Reason::DisruptionBudget => {
                sight.sent.as_ref().map_or((Standing::Working(wait), REREAD_EVERY), |(_, standing, within)| {
                    (standing.clone(), SETTLING.min(*within))
                })
            }
            Step::Stand(standing) => (standing, REREAD_EVERY),
        };
        let verdict = match self.referee.rule(standing, progress, sight.fresh, self.began.elapsed()) {
            Ruling::Continue { wait, within: due } => {
                self.reporter.note(Report::Waiting(wait));
                return Ok(Flow::Await(within.min(due)));
            }
            Ruling::Confirm => return Ok(Flow::Reread),
            Ruling::Reached => Report::Reached,
            Ruling::Fault(wait) => Report::Fault(wait),
            Ruling::Lost(wait) => Report::Lost(wait),
        };
        self.reporter.record(verdict).await?;
        self.referee = Referee::new(attempt.terms.clone());
        Ok(Flow::Proceed)
    }

    /// Why the plan that was admitted should not be opened after all.
    fn doubt(&self, observation: &dyn Observation) -> Option<Wait> {
        let (upgrade, attempt) = (&self.reporter.upgrade, &self.reporter.attempt);
        let survey = match observation.survey(&attempt.to, upgrade.last_move.as_ref()) {
            Ok(survey) => survey,
            Err(wait) => return Some(wait),
        };
        let changed = survey.uid != attempt.target_uid || survey.saved != attempt.saved;
        let again = (changed || !self.may_open)
            .then(|| Wait::new(Reason::InProgress, "nothing was written, and preflight has to be run again"));
        survey.blockers.into_iter().chain(survey.unhealthy.filter(|_| !attempt.repair)).chain(again).next()
    }

    /// Asks the Scheduler, and returns what to do instead if the answer is no.
    async fn gate(&mut self, activity: Activity) -> Result<Option<Flow>, Interruption> {
        let wait = match self.reporter.ask(activity).await? {
            Passage::Open => return Ok(None),
            Passage::Over => return Err(Interruption::Over),
            Passage::Held(wait) => wait,
        };
        if self.reporter.attempt.is_starting() {
            return Ok(Some(Flow::End(Report::Withdrawn(wait))));
        }
        self.referee.suspend();
        self.reporter.note(Report::Waiting(wait.clone()));
        Ok(Some(Flow::Held(activity, wait)))
    }

    async fn failing_check(&self, sight: &mut Sight) -> Result<Option<Wait>, Interruption> {
        for check in self.job.checks.iter().filter(|spec| spec.applies(When::After)).map(|spec| spec.check()) {
            let reading = check.read(&mut sight.reader).await;
            match reading.blocker(check.name()) {
                Some(wait) if reading.unknown.is_some() || wait.reason.is_unknown() => {
                    return Err(Interruption::Blind(wait));
                }
                Some(wait) => return Ok(Some(wait)),
                None => {}
            }
        }
        Ok(None)
    }

    async fn send(&mut self, write: Write, sight: &mut Sight) -> Result<Sent, Interruption> {
        if let Some((_, standing, within)) = sight.sent.as_ref().filter(|(sent, ..)| *sent == write) {
            return Ok(Sent::Answered(standing.clone(), *within));
        }
        let client = sight.reader.client().clone();
        self.reporter.record(Report::Intent(write.description.clone())).await?;
        fail::fail_point!("upgrader");
        // Time has passed on the disk, so Lease, gates and observation are all checked once more.
        self.hold_lease(&client).await?;
        if let Some(flow) = self.gate(Activity::Write).await? {
            return Ok(Sent::HeldBack(flow));
        }
        if sight.seen_at.elapsed() > STALE_AFTER {
            return Ok(Sent::HeldBack(Flow::Reread));
        }

        let attempt = self.reporter.attempt.clone();
        let opens = attempt.opening != Opening::Landed && matches!(attempt.stage, Stage::Forward | Stage::Back);
        let working = Standing::Working(Wait::new(Reason::InProgress, &write.description));
        let (standing, within) = match write.send(&client).await {
            Ok(()) => {
                sight.fresh = false;
                if opens {
                    self.reporter.record(Report::Landed).await?;
                }
                (working, REREAD_EVERY)
            }
            Err(error) => match error.kind {
                ErrorKind::Unavailable | ErrorKind::Unauthorized => return Err(error.into()),
                ErrorKind::Conflict | ErrorKind::NotFound => (working, AFTER_CONFLICT),
                ErrorKind::Refused | ErrorKind::Forbidden if opens => {
                    (Standing::Faulty(Wait::new(Reason::Refused, error.to_string())), AFTER_REFUSAL)
                }
                ErrorKind::Refused | ErrorKind::Forbidden | ErrorKind::DisruptionBudget => {
                    (Standing::Working(error.wait()), AFTER_REFUSAL)
                }
            },
        };
        sight.sent = Some((write, standing.clone(), within));
        Ok(Sent::Answered(standing, within))
    }

    async fn tidy(
        &mut self,
        observation: &dyn Observation,
        goal: &Goal<'_>,
        outcome: Outcome,
        sight: &mut Sight,
    ) -> Result<Flow, Interruption> {
        let attempt = self.reporter.attempt.clone();
        let as_asked = outcome == Outcome::Succeeded || (outcome, attempt.kind) == (Outcome::RolledBack, Kind::Revert);
        let untouched = outcome == Outcome::Failed && !goal.landed;
        let (from, to) = attempt.judged();
        if let Some(write) = observation.tidy(&Goal { from, to, ..*goal }, !as_asked).filter(|_| !untouched) {
            let (standing, within) = match self.send(write, sight).await? {
                Sent::Answered(standing, within) => (standing, within),
                Sent::HeldBack(flow) => return Ok(flow),
            };
            // Past the deadline the result stands, and the status names what is left in place.
            let ruling = self.referee.rule(standing, Progress::default(), true, self.began.elapsed());
            if let Ruling::Continue { wait, within: due } = ruling {
                self.reporter.note(Report::Waiting(wait));
                return Ok(Flow::Await(within.min(due)));
            }
        }
        let survey = observation.survey(&attempt.to, self.reporter.upgrade.last_move.as_ref()).ok();
        let (running, held) = survey.map(|survey| (survey.running, survey.held.map(|held| held.message))).unzip();
        let span = Span { start: attempt.started_at, end: attempt.completed_at.unwrap_or_else(jiff::Timestamp::now) };
        let alerts = checks::alerts_during(&self.job.checks, span).await;
        Ok(Flow::End(Report::Ended { running, held: held.flatten(), alerts }))
    }
}
