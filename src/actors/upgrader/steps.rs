//! One step of an attempt: what the driver asks for, with the guards around it.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    drive::{Drive, Flow, Interruption, Sight},
    send::{AFTER_REFUSAL, Effect, Sent},
};
use crate::{
    actors::cluster::Passage,
    checks::When,
    domain::{
        attempt::{Kind, Opening, Report, Stage},
        ledger::Activity,
        referee::{Ruling, Standing},
        wait::{Reason, Wait},
    },
    drivers::{Goal, Observation, Step},
};

const SETTLING: Duration = Duration::from_secs(1);
/// Long enough for the fresh read that has to follow slow checks.
const CHECKS_HOLD: Duration = Duration::from_secs(15);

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
            hands_off: matches!(attempt.stage, Stage::Overdue | Stage::Recheck),
        };
        if matches!(attempt.stage, Stage::Tidying(_) | Stage::Withdrawing) {
            return self.tidy(observation, &goal, sight).await;
        }
        let (step, progress) = observation.next(&goal);
        self.reporter.note(Report::Progressed(progress));
        self.keep_pace(observation, &goal);
        if attempt.stage == Stage::Overdue {
            return self.trail(observation, step).await;
        }
        if !goal.landed && step.shows_opening() {
            self.reporter.record(Report::Landed).await?;
            return Ok(Flow::Proceed);
        }
        if let Some(flow) = self.second_thoughts(observation, &step, sight).await? {
            return Ok(flow);
        }
        let activity = match step {
            // A fault is noted whatever holds the attempt, so that its rollback is not held by a rollout's pause.
            Step::Gone(_) | Step::Stand(Standing::Faulty(_) | Standing::Lost(_)) => None,
            Step::Stand(_) | Step::Preparing(_) | Step::Unheard(_) => Some(Activity::Watch),
            _ if goal.hands_off => None,
            Step::Release(_) => Some(Activity::Move),
            Step::Prepare(_) | Step::Open(_) | Step::Write(_) | Step::Wary { .. } => Some(Activity::Write),
        };
        if let Some(activity) = activity
            && let Some(flow) = self.gate(activity).await?
        {
            return Ok(flow);
        }
        let (standing, within) = match self.act(step, &goal, sight).await? {
            Sent::Answered(standing, within) => (standing, within),
            Sent::Instead(flow) => return Ok(flow),
        };
        let verdict = match self.referee.rule(standing, progress, sight.fresh, self.began.elapsed()) {
            Ruling::Continue { wait, within: due } => {
                self.reporter.note(Report::Waiting(wait));
                return Ok(Flow::Await(within.min(due)));
            }
            Ruling::Confirm => return Ok(Flow::Reread),
            Ruling::Reached => Report::Reached,
            // What the preparations did not clear is a matter for preflight, and no failure.
            Ruling::Fault(wait) => match self.reporter.attempt.is_starting().then(|| self.doubt(observation)).flatten()
            {
                Some(doubt) => return Ok(self.withdraw(doubt)),
                None => Report::Fault(wait),
            },
            Ruling::Lost(wait) => Report::Lost(wait),
        };
        self.reporter.record(verdict).await?;
        self.reset_clocks();
        Ok(Flow::Proceed)
    }

    fn keep_pace(&mut self, observation: &dyn Observation, goal: &Goal<'_>) {
        self.referee.track(observation.lap());
        self.reporter.note(Report::Detailed(observation.detail(goal)));
        let attempt = &self.reporter.attempt;
        if let Some(segment) = attempt.detail.segment.filter(|segment| self.segment.replace(*segment) != Some(*segment))
        {
            self.referee.begin_segment(self.job.driver.driver().deadline(segment, attempt.terms.progress_deadline));
        }
    }

    /// Takes the step, and says how the target stands for it.
    async fn act(&mut self, step: Step, goal: &Goal<'_>, sight: &mut Sight) -> Result<Sent, Interruption> {
        let standing = match step {
            Step::Gone(wait) => Standing::Lost(wait),
            Step::Preparing(wait) => Standing::Working(wait),
            Step::Unheard(why) => Standing::Stale(why),
            Step::Stand(done @ Standing::Done { .. }) if !goal.back && self.reporter.attempt.kind == Kind::Upgrade => {
                match self.failing_check(When::After, sight).await {
                    Some((wait, true)) => return Err(Interruption::Blind(wait)),
                    Some((wait, false)) => return Ok(Sent::Answered(Standing::Working(wait), AFTER_REFUSAL)),
                    None => done,
                }
            }
            // A budget lags behind the pods, so right after a write of ours it blocks nothing yet.
            Step::Stand(Standing::Working(wait)) if wait.reason == Reason::DisruptionBudget => {
                match sight.sent.as_ref().filter(|sent| sent.at.elapsed() < SETTLING) {
                    Some(sent) => return Ok(Sent::Answered(sent.standing.clone(), SETTLING)),
                    None => Standing::Working(wait),
                }
            }
            Step::Stand(standing) => standing,
            _ if goal.hands_off => Standing::Lost(Wait::new(Reason::InProgress, "it has not finished after all")),
            Step::Wary { write, proof, wait } => {
                return match self.referee.probation(proof, self.began.elapsed()) {
                    Duration::ZERO => self.send(write, Effect::Plain, sight).await,
                    probation => Ok(Sent::Answered(Standing::Working(wait), probation)),
                };
            }
            Step::Prepare(write) => return self.send(write, Effect::Prepares, sight).await,
            Step::Open(write) => return self.send(write, Effect::Opens, sight).await,
            Step::Release(write) => return self.send(write, Effect::Releases, sight).await,
            Step::Write(write) => return self.send(write, Effect::Plain, sight).await,
        };
        Ok(Sent::Answered(standing, Duration::MAX))
    }

    /// Takes the attempt back if its target has not set out yet, and should not.
    async fn second_thoughts(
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
                None if !attempt.repair && self.checked_at.is_none_or(|at| at.elapsed() > CHECKS_HOLD) => {
                    let failing = self.failing_check(When::Before, sight).await;
                    self.checked_at = failing.is_none().then(Instant::now);
                    failing.map(|(wait, _)| wait)
                }
                doubt => doubt,
            },
            _ => self.doubt(observation),
        };
        Ok(doubt.map(|wait| if sight.fresh { self.withdraw(wait) } else { Flow::Reread }))
    }

    /// Why the plan that was admitted should not be opened after all.
    fn doubt(&self, observation: &dyn Observation) -> Option<Wait> {
        let (upgrade, attempt) = (&self.reporter.upgrade, &self.reporter.attempt);
        let survey = match observation.survey(&attempt.to, upgrade.last_move.as_ref()) {
            Ok(survey) => survey,
            Err(wait) => return Some(wait),
        };
        let changed = survey.uid != attempt.target_uid || survey.saved != attempt.saved;
        let again = (changed || !(self.may_open || attempt.prepared))
            .then(|| Wait::new(Reason::InProgress, "nothing was written, and preflight has to be run again"));
        survey.blockers.into_iter().chain(survey.unhealthy.filter(|_| !attempt.repair)).chain(again).next()
    }

    fn withdraw(&self, why: Wait) -> Flow {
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
        self.referee.suspend();
        self.stopwatches.suspend();
        self.reporter.note(Report::Waiting(wait.clone()));
        Ok(Some(Flow::Held(activity, wait)))
    }

    /// The first check that does not pass, and whether that is only because it cannot tell.
    async fn failing_check(&self, when: When, sight: &mut Sight) -> Option<(Wait, bool)> {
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
