//! Applies the rollout's checks to an attempt. The Validator runs the checks, so nothing here waits for a slow check.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::{
    send::ActionOutcome,
    task::{AttemptTask, Flow, Interruption, WatchSession},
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
            condition_timers::ConditionTimers,
            wait::{Reason, Wait},
        },
        upgrade::{
            attempt::{AttemptKind, AttemptReport, AttemptStage},
            progress::TargetState,
        },
    },
    drivers::Effect,
};

/// How long a check may go without a run before its result no longer counts. The time to read the target is added.
const MAX_CHECK_PAUSE: Duration = Duration::from_secs(15);

/// What an attempt has asked the Validator about its checks.
pub struct AttemptChecks {
    validator: ActorRef<Validator>,
    /// The current request. It lasts for as long as consecutive iterations ask for the same checks.
    request: Option<CheckRequest>,
    /// Set by an iteration that has asked for checks.
    wakeup: Option<CheckWakeup>,
    /// The check that success still has to wait for. `stableFor` runs meanwhile.
    pub awaited: Option<Wait>,
}

/// A request for the checks of one moment. Only runs that started after `since` count.
struct CheckRequest {
    when: When,
    /// The description of the write that the checks gate, if each write needs its own runs.
    subject: String,
    since: Instant,
    /// How long each check, by name, has gone without passing.
    not_passed_for: ConditionTimers,
}

/// Tells the attempt loop when to ask for the checks again.
pub struct CheckWakeup {
    signal: ResultSignal,
    next_run_at: Option<Instant>,
}

/// The first check that is failing, unknown, progressing, or still running.
#[derive(Default)]
pub struct CheckProblems {
    failing: Option<Wait>,
    unknown: Option<Wait>,
    /// The progressing check that has gone longest without passing, with that time.
    progressing: Option<(Wait, Duration)>,
    awaited: Option<Wait>,
}

impl AttemptChecks {
    pub fn new(validator: ActorRef<Validator>) -> Self {
        Self { validator, request: None, wakeup: None, awaited: None }
    }

    pub fn begin_iteration(&mut self) {
        self.wakeup = None;
        self.awaited = None;
    }

    /// If this iteration asked for no checks, the target has been in another state, so the next request needs new runs.
    pub fn end_iteration(&mut self) -> Option<CheckWakeup> {
        if self.wakeup.is_none() {
            self.request = None;
        }
        self.wakeup.take()
    }

    /// Stops counting how long checks have gone without passing, until the next request.
    pub fn suspend(&mut self) {
        if let Some(request) = &mut self.request {
            request.not_passed_for.suspend();
        }
    }
}

/// Returns when a result has arrived, or a run is due.
pub async fn wait_for_wakeup(wakeup: Option<CheckWakeup>) {
    match wakeup {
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
        session: &WatchSession,
    ) -> Result<CheckProblems, Interruption> {
        let specs: Vec<_> = self.spec.checks.iter().filter(|spec| spec.applies_at(when)).cloned().collect();
        let mut problems = CheckProblems::default();
        if specs.is_empty() {
            return Ok(problems);
        }
        self.checks.request.take_if(|request| request.when != when || request.subject != subject);
        let request = self.checks.request.get_or_insert_with(|| CheckRequest {
            when,
            subject: subject.to_owned(),
            since: Instant::now(),
            not_passed_for: ConditionTimers::default(),
        });
        // Success is decided on a fresh read of the target, and a quick check can be just as fresh.
        let is_for_success = when == When::After && session.is_fresh;
        let message = ReadChecks {
            client: session.reader.client().clone(),
            specs: specs.clone(),
            since: request.since,
            max_pause: MAX_CHECK_PAUSE + 2 * session.read_took,
            refresh_before: is_for_success.then(|| session.reader.created_at().into()),
            watch_in: (!is_for_success).then(|| session.check_watches.handle()),
        };
        let Ok(CheckResults { results, signal, next_run_at }) = self.checks.validator.ask(message).await else {
            return Err(Interruption::Unobservable(Wait::new(Reason::CheckUnknown, "the checks are being restarted")));
        };
        self.checks.wakeup = Some(CheckWakeup { signal, next_run_at });

        request.not_passed_for.advance(self.began_at.elapsed());
        let mut not_passing = Vec::new();
        for (spec, result) in specs.iter().zip(results) {
            let name = spec.check().name();
            let Some(reading) = result.map(|result| result.reading) else {
                problems.awaited.get_or_insert_with(|| running_wait(spec));
                continue;
            };
            let Some(wait) = reading.wait_for_component(name) else { continue };
            not_passing.push(name.to_owned());
            // fleetup's own eviction makes a status stale for a moment, so between evictions that is not unknown.
            if reading.unknown.is_some() || (wait.reason.is_unknown() && when != When::During) {
                problems.unknown.get_or_insert(wait);
            } else if !reading.failing.is_empty() {
                problems.failing.get_or_insert(wait);
            } else {
                let lasted = request.not_passed_for.duration_of(name);
                if problems.progressing.as_ref().is_none_or(|(_, longest)| lasted > *longest) {
                    problems.progressing = Some((wait, lasted));
                }
            }
        }
        request.not_passed_for.set_active(not_passing);
        Ok(problems)
    }

    /// Waits for the next result, with the clocks stopped.
    fn await_result(&mut self, wait: Wait) -> Flow {
        self.tracker.suspend();
        self.reporter.report_later(AttemptReport::Waiting(wait));
        Flow::Await(Duration::MAX)
    }

    /// What to do instead of a write. `None` if the checks pass.
    fn hold_for(&mut self, problems: CheckProblems) -> Result<Option<ActionOutcome>, Interruption> {
        if let Some(wait) = problems.failing.or(problems.progressing.map(|(wait, _)| wait)) {
            return Ok(Some(ActionOutcome::State(TargetState::Working(wait), Duration::MAX)));
        }
        if let Some(wait) = problems.unknown {
            return Err(Interruption::Unobservable(wait));
        }
        Ok(problems.awaited.map(|wait| ActionOutcome::Instead(self.await_result(wait))))
    }

    /// Returns the first problem of the `before` checks, and the wait for a check that has no result yet.
    pub async fn read_checks_before_start(
        &mut self,
        session: &WatchSession,
    ) -> Result<(Option<Wait>, Option<Wait>), Interruption> {
        if self.reporter.attempt.repair {
            return Ok((None, None));
        }
        let CheckProblems { failing, unknown, progressing, awaited } =
            self.read_checks(When::Before, "", session).await?;
        Ok((failing.or(unknown).or(progressing.map(|(wait, _)| wait)), awaited))
    }

    /// The `before` checks, for a start write that follows preparations. Any problem withdraws the attempt.
    pub async fn check_before_start(&mut self, session: &WatchSession) -> Result<Option<Flow>, Interruption> {
        let (problem, awaited) = self.read_checks_before_start(session).await?;
        Ok(match problem {
            Some(wait) if session.is_fresh => Some(self.withdraw(wait)),
            Some(_) => Some(Flow::Reread),
            None => awaited.map(|wait| self.await_result(wait)),
        })
    }

    /// The `before` checks, for an action that upgrades more of the target long after preflight.
    pub async fn check_before(&mut self, session: &WatchSession) -> Result<Option<ActionOutcome>, Interruption> {
        if self.reporter.attempt.repair {
            return Ok(None);
        }
        let problems = self.read_checks(When::Before, "", session).await?;
        self.hold_for(problems)
    }

    /// The `during` checks, for an eviction or for an app's next workload. A driver asks for either only once the
    /// previous pod is ready, so the runs that count started after that.
    pub async fn check_during(
        &mut self,
        effect: &dyn Effect,
        session: &WatchSession,
    ) -> Result<Option<ActionOutcome>, Interruption> {
        let attempt = &self.reporter.attempt;
        let is_forward =
            attempt.stage == AttemptStage::Forward && attempt.kind == AttemptKind::Upgrade && !attempt.repair;
        if !is_forward || !self.spec.driver.driver().capabilities().pausable || session.has_sent(effect) {
            return Ok(None);
        }
        let problems = self.read_checks(When::During, effect.description(), session).await?;
        self.hold_for(CheckProblems { progressing: None, ..problems })
    }

    /// The `after` checks, for a target that its driver reports as done.
    pub async fn check_after(
        &mut self,
        done: TargetState,
        session: &WatchSession,
    ) -> Result<ActionOutcome, Interruption> {
        let CheckProblems { failing, unknown, progressing, awaited } =
            self.read_checks(When::After, "", session).await?;
        if let Some(outcome) = self.hold_for(CheckProblems { failing, unknown, ..CheckProblems::default() })? {
            return Ok(outcome);
        }
        let Some((wait, lasted)) = progressing else {
            self.checks.awaited = awaited;
            return Ok(ActionOutcome::State(done, Duration::MAX));
        };
        // A progressing check pauses `stableFor` and the deadline. It has its own clock, in case it never passes.
        let deadline = self.reporter.attempt.policy.progress_deadline;
        if lasted < deadline {
            return Ok(ActionOutcome::Instead(self.await_result(Wait::new(Reason::Stabilizing, wait.message))));
        }
        if !session.is_fresh {
            return Ok(ActionOutcome::Instead(Flow::Reread));
        }
        let message = format!("no progress for {}: {}", humantime::format_duration(deadline), wait.message);
        self.reporter
            .report_and_commit(AttemptReport::Fault(Wait::new(Reason::ProgressDeadlineExceeded, message)))
            .await?;
        self.reset_clocks();
        Ok(ActionOutcome::Instead(Flow::Proceed))
    }
}
