//! One step of an attempt: what the driver asks for, with the guards around it.

use std::time::Duration;

use super::{
    attempt_loop::{Drive, Flow, Interruption, Sight},
    send::{Purpose, Sent},
};
use crate::{
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait},
        upgrade::{
            attempt::{Kind, Report, Stage},
            progress::{Ruling, Standing},
        },
    },
    drivers::{Effect, Goal, Observation, Step},
};

const SETTLING: Duration = Duration::from_secs(1);
/// How often a request that has not been taken up is held against the gates. The cluster is not asked.
const UNHEARD_POLL: Duration = Duration::from_millis(250);

impl Drive<'_> {
    pub async fn step(&mut self, observation: &dyn Observation, sight: &mut Sight) -> Result<Flow, Interruption> {
        let (attempt, id) = (self.reporter.attempt.clone(), self.reporter.upgrade.id.clone());
        let is_called_off = self.is_called_off(observation).await?;
        let mut goal = Goal::new(self.store, &id.rollout, self.reporter.upgrade.run, &attempt);
        goal.presence = self.presence();
        goal.hands_off |= is_called_off;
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
            Step::Stand(_) | Step::Preparing(_) | Step::Unheard(_) | Step::Running(_) => Some(Activity::Watch),
            _ if goal.hands_off => None,
            Step::Launch(_) if goal.back => Some(Activity::Write),
            Step::Release(_) | Step::Launch(_) => Some(Activity::Move),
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
        let ruling = self.referee.rule(standing, progress, sight.fresh, self.began.elapsed());
        if matches!(ruling, Ruling::Confirm | Ruling::Reached)
            && let Some(wait) = self.checks.awaited.take()
        {
            self.reporter.note(Report::Waiting(wait));
            return Ok(Flow::Await(Duration::MAX));
        }
        let verdict = match ruling {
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
        self.referee.track_pods(if goal.landed { observation.pods() } else { None });
        self.reporter.note(Report::State(observation.state()));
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
            Step::Unheard(standing) => return Ok(Sent::Answered(standing, UNHEARD_POLL)),
            Step::Stand(done @ Standing::Done { .. }) if !goal.back && self.reporter.attempt.kind == Kind::Upgrade => {
                return self.check_after(done, sight).await;
            }
            // A budget lags behind the pods, so right after a write of ours it blocks nothing yet.
            Step::Stand(Standing::Working(wait)) if wait.reason == Reason::DisruptionBudget => {
                match sight.sent.as_ref().filter(|sent| sent.at.elapsed() < SETTLING) {
                    Some(sent) => return Ok(Sent::Answered(sent.standing.clone(), SETTLING)),
                    None => Standing::Working(wait),
                }
            }
            Step::Stand(standing) => standing,
            Step::Running(wait) => return Ok(self.attend(wait)),
            _ if goal.hands_off => Standing::Lost(Wait::new(Reason::InProgress, "it has not finished after all")),
            Step::Wary { write, proof, wait } => {
                return match self.referee.probation(proof, self.began.elapsed()) {
                    Duration::ZERO => self.write(write, sight).await,
                    probation => Ok(Sent::Answered(Standing::Working(wait), probation)),
                };
            }
            Step::Launch(program) => return self.launch(program, sight).await,
            Step::Prepare(write) => return self.send(write, Purpose::Prepares, sight).await,
            Step::Open(write) => return self.send(write, Purpose::Opens, sight).await,
            Step::Release(write) => return self.release(write, sight).await,
            Step::Write(write) => return self.write(write, sight).await,
        };
        Ok(Sent::Answered(standing, Duration::MAX))
    }

    async fn release(&mut self, write: Box<dyn Effect>, sight: &mut Sight) -> Result<Sent, Interruption> {
        if !sight.has_sent(write.as_ref())
            && let Some(instead) = self.check_before(sight).await?
        {
            return Ok(instead);
        }
        self.send(write, Purpose::Releases, sight).await
    }

    async fn write(&mut self, write: Box<dyn Effect>, sight: &mut Sight) -> Result<Sent, Interruption> {
        match self.check_during(write.as_ref(), sight).await? {
            Some(instead) => Ok(instead),
            None => self.send(write, Purpose::Plain, sight).await,
        }
    }
}
