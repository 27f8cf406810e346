//! What the checks mean for an attempt. The Validator runs them, so nothing here waits for a slow one.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::{
    attempt_loop::{AttemptTask, Flow, Interruption, WatchSession},
    send::ActionOutcome,
};
use crate::{
    actors::{
        ActorRef,
        validator::{CheckResults, ReadChecks, Validator},
    },
    checks::{
        When,
        runner::{ResultSignal, running_wait},
    },
    domain::{
        types::{
            stopwatch::ConditionTimers,
            wait::{Reason, Wait},
        },
        upgrade::{
            attempt::{AttemptKind, AttemptReport, AttemptStage},
            progress::TargetState,
        },
    },
    drivers::Effect,
};

/// Beyond the time that reading the target takes, how long a check may go without a run before its result is void.
const MAX_CHECK_PAUSE: Duration = Duration::from_secs(15);

pub struct AttemptChecks {
    validator: ActorRef<Validator>,
    /// It lasts for as long as one step after another asks the same question.
    request: Option<CheckRequest>,
    /// Set by the step that has asked.
    wakeup: Option<CheckWakeup>,
    /// The check that success still has to wait for, though `stableFor` runs.
    pub awaited: Option<Wait>,
}

struct CheckRequest {
    when: When,
    /// The write that it is asked for, if each needs runs of its own.
    subject: String,
    since: Instant,
    /// For how long each check, by its name, has not passed.
    not_passed_for: ConditionTimers,
}

pub struct CheckWakeup {
    signal: ResultSignal,
    next_run_at: Option<Instant>,
}

/// The first check of each kind that does not pass.
#[derive(Default)]
pub struct CheckProblems {
    failing: Option<Wait>,
    unknown: Option<Wait>,
    /// The one that has not passed for longest, with that time.
    progressing: Option<(Wait, Duration)>,
    awaited: Option<Wait>,
}

impl AttemptChecks {
    pub fn new(validator: ActorRef<Validator>) -> Self {
        Self { validator, request: None, wakeup: None, awaited: None }
    }

    pub fn begin_step(&mut self) {
        self.wakeup = None;
        self.awaited = None;
    }

    /// After a step that did not ask, the target has been in another state, so the next question needs new runs.
    pub fn end_step(&mut self) -> Option<CheckWakeup> {
        if self.wakeup.is_none() {
            self.request = None;
        }
        self.wakeup.take()
    }

    /// The time until the next question will not count.
    pub fn suspend(&mut self) {
        if let Some(question) = &mut self.request {
            question.not_passed_for.suspend();
        }
    }
}

/// Ends when a result has arrived, or a run is due.
pub async fn wait_for_wakeup(wake: Option<CheckWakeup>) {
    match wake {
        None => std::future::pending().await,
        Some(CheckWakeup { signal, next_run_at: None }) => signal.any_result().await,
        Some(CheckWakeup { signal, next_run_at: Some(at) }) => tokio::select! {
            () = signal.any_result() => {}
            () = sleep_until(at) => {}
        },
    }
}

impl AttemptTask<'_> {
    async fn read_checks(
        &mut self,
        when: When,
        subject: &str,
        sight: &WatchSession,
    ) -> Result<CheckProblems, Interruption> {
        let specs: Vec<_> = self.spec.checks.iter().filter(|spec| spec.applies(when)).cloned().collect();
        let mut problems = CheckProblems::default();
        if specs.is_empty() {
            return Ok(problems);
        }
        self.checks.request.take_if(|question| question.when != when || question.subject != subject);
        let question = self.checks.request.get_or_insert_with(|| CheckRequest {
            when,
            subject: subject.to_owned(),
            since: Instant::now(),
            not_passed_for: ConditionTimers::default(),
        });
        // A verdict follows a fresh read of the target, and a quick check can be as fresh.
        let is_for_verdict = when == When::After && sight.is_fresh;
        let request = ReadChecks {
            client: sight.reader.client().clone(),
            specs: specs.clone(),
            since: question.since,
            max_pause: MAX_CHECK_PAUSE + 2 * sight.read_took,
            refresh_before: is_for_verdict.then(|| sight.reader.created_at().into()),
            watch_in: (!is_for_verdict).then(|| sight.check_watches.handle()),
        };
        let Ok(CheckResults { results, signal, next_run_at }) = self.checks.validator.ask(request).await else {
            return Err(Interruption::Unobservable(Wait::new(
                Reason::CheckUnknown,
                "the checks are being started again",
            )));
        };
        self.checks.wakeup = Some(CheckWakeup { signal, next_run_at });

        question.not_passed_for.advance(self.began.elapsed());
        let mut not_passing = Vec::new();
        for (spec, result) in specs.iter().zip(results) {
            let name = spec.check().name();
            let Some(reading) = result.map(|result| result.reading) else {
                problems.awaited.get_or_insert_with(|| running_wait(spec));
                continue;
            };
            let Some(wait) = reading.wait_for_component(name) else { continue };
            not_passing.push(name.to_owned());
            // Our own eviction makes a status stale for a moment.
            if reading.unknown.is_some() || (wait.reason.is_unknown() && when != When::During) {
                problems.unknown.get_or_insert(wait);
            } else if !reading.failing.is_empty() {
                problems.failing.get_or_insert(wait);
            } else {
                let lasted = question.not_passed_for.duration_of(name);
                if problems.progressing.as_ref().is_none_or(|(_, longest)| lasted > *longest) {
                    problems.progressing = Some((wait, lasted));
                }
            }
        }
        question.not_passed_for.set_active(not_passing);
        Ok(problems)
    }

    /// Waits for the next result, with the clocks stopped.
    fn await_result(&mut self, wait: Wait) -> Flow {
        self.tracker.suspend();
        self.reporter.note(AttemptReport::Waiting(wait));
        Flow::Await(Duration::MAX)
    }

    /// What to do in place of a write, unless there is no problem.
    fn hold_for(&mut self, problems: CheckProblems) -> Result<Option<ActionOutcome>, Interruption> {
        if let Some(wait) = problems.failing.or(problems.progressing.map(|(wait, _)| wait)) {
            return Ok(Some(ActionOutcome::State(TargetState::Working(wait), Duration::MAX)));
        }
        if let Some(wait) = problems.unknown {
            return Err(Interruption::Unobservable(wait));
        }
        Ok(problems.awaited.map(|wait| ActionOutcome::Instead(self.await_result(wait))))
    }

    /// The checks of a start, for an opening write that follows preparations. A problem takes the attempt back.
    pub async fn check_before_start(&mut self, sight: &WatchSession) -> Result<Option<Flow>, Interruption> {
        if self.reporter.attempt.repair {
            return Ok(None);
        }
        let CheckProblems { failing, unknown, progressing, awaited } =
            self.read_checks(When::Before, "", sight).await?;
        Ok(match failing.or(unknown).or(progressing.map(|(wait, _)| wait)) {
            Some(wait) if sight.is_fresh => Some(self.withdraw(wait)),
            Some(_) => Some(Flow::Reread),
            None => awaited.map(|wait| self.await_result(wait)),
        })
    }

    /// The checks of a start, for a step that sets more of the target moving long after preflight.
    pub async fn check_before(&mut self, sight: &WatchSession) -> Result<Option<ActionOutcome>, Interruption> {
        if self.reporter.attempt.repair {
            return Ok(None);
        }
        let problems = self.read_checks(When::Before, "", sight).await?;
        self.hold_for(problems)
    }

    /// A driver asks for an eviction only once the last pod is ready, so the runs that count started after that.
    pub async fn check_during(
        &mut self,
        write: &dyn Effect,
        sight: &WatchSession,
    ) -> Result<Option<ActionOutcome>, Interruption> {
        let attempt = &self.reporter.attempt;
        let is_forward =
            attempt.stage == AttemptStage::Forward && attempt.kind == AttemptKind::Upgrade && !attempt.repair;
        let is_eviction = write.as_kubernetes_write().is_some_and(|write| write.is_eviction());
        if !is_forward || !is_eviction || !self.spec.driver.driver().capabilities().pausable || sight.has_sent(write) {
            return Ok(None);
        }
        let problems = self.read_checks(When::During, write.description(), sight).await?;
        self.hold_for(CheckProblems { progressing: None, ..problems })
    }

    /// How a target stands that its driver finds `done`.
    pub async fn check_after(
        &mut self,
        done: TargetState,
        sight: &WatchSession,
    ) -> Result<ActionOutcome, Interruption> {
        let CheckProblems { failing, unknown, progressing, awaited } = self.read_checks(When::After, "", sight).await?;
        if let Some(instead) = self.hold_for(CheckProblems { failing, unknown, ..CheckProblems::default() })? {
            return Ok(instead);
        }
        let Some((wait, lasted)) = progressing else {
            self.checks.awaited = awaited;
            return Ok(ActionOutcome::State(done, Duration::MAX));
        };
        // Churn pauses `stableFor` and the deadline. It has a clock of its own, in case it never ends.
        let deadline = self.reporter.attempt.policy.progress_deadline;
        if lasted < deadline {
            return Ok(ActionOutcome::Instead(self.await_result(Wait::new(Reason::Stabilizing, wait.message))));
        }
        if !sight.is_fresh {
            return Ok(ActionOutcome::Instead(Flow::Reread));
        }
        let message = format!("no progress for {}: {}", humantime::format_duration(deadline), wait.message);
        self.reporter.record(AttemptReport::Fault(Wait::new(Reason::ProgressDeadlineExceeded, message))).await?;
        self.reset_clocks();
        Ok(ActionOutcome::Instead(Flow::Proceed))
    }
}
