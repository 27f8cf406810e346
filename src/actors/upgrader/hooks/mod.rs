//! Runs an attempt's hooks, one at a time. `moments` says when each hook starts, and `program` and `job` start a hook
//! and collect its end.

mod job;
mod moments;
mod program;

use std::time::Duration;

use jiff::Timestamp;
use tokio::{sync::oneshot, time::Instant};

use super::{
    reporter::AttemptStopped,
    stopwatch::Stopwatch,
    task::{AttemptTask, Interruption},
};
use crate::{
    domain::{
        hooks::{Hook, HookEnd, HookMoment, HookState, template::HookValues, withdrawal::WaitClock},
        types::{
            template::TemplateValues,
            wait::{Reason, Wait},
        },
        upgrade::{
            attempt::{AttemptOutcome, AttemptReport, AttemptStage, ProgramExit},
            closing::AttemptEnding,
        },
    },
    hooks::HookAction,
    k8s::client::Client,
};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
pub const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// What an attempt's task knows about its hooks, besides their stored state.
#[derive(Default)]
pub struct HookRunner {
    current: CurrentHook,
    /// How long the start has been held since the `before` hooks began.
    hold: WaitClock,
}

/// What the task knows about the hook whose turn it is.
#[derive(Default)]
struct CurrentHook {
    /// Receives the exit of a program that this task has launched.
    program: Option<oneshot::Receiver<ProgramExit>>,
    /// Says more than that the hook is running, or why it is not.
    detail: Option<String>,
    /// How long the hook could not be started, or its Job could not be read.
    obstacle: WaitClock,
    /// The Job is not read again before this time, however often the target changes.
    next_read_at: Option<Instant>,
    stopwatch: Stopwatch,
}

impl CurrentHook {
    /// Whether `allowed` has certainly passed since the hook started.
    fn is_overdue(&mut self, hook: &Hook, allowed: Duration) -> bool {
        hook.started_at().is_some_and(|at| self.stopwatch.elapsed(at) >= allowed)
    }
}

/// A hook cannot be watched. Most end quickly, so the polls begin close together.
fn poll_interval(hook: &Hook) -> Duration {
    let HookState::Running(since) = hook.state else { return MAX_POLL_INTERVAL };
    let age: Duration = Timestamp::now().duration_since(since).try_into().unwrap_or_default();
    (age / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
}

impl AttemptTask<'_> {
    /// Starts a hook, or fails it if it cannot start. The hook stays as it is if it is worth another try.
    async fn start_hook(&mut self, hook: &Hook) -> Result<(), AttemptStopped> {
        let Some(spec) = self.spec.hooks.get(&hook.name) else {
            return self.end_hook(hook, hook.failed("its settings are missing from the stored attempt")).await;
        };
        match &spec.action {
            HookAction::Program { argv, folder } => match spec.program(argv, folder, self.hook_values()) {
                Ok(program) => self.launch_hook_program(hook, program).await,
                Err(error) => self.end_hook(hook, hook.failed(error)).await,
            },
            HookAction::Job(manifest) => {
                match manifest.render(&hook.name, &self.reporter.attempt.id, spec.timeout, self.hook_values()) {
                    Ok(job) => self.create_hook_job(hook, &job, spec.timeout).await,
                    Err(error) => self.end_hook(hook, hook.failed(error)).await,
                }
            }
        }
    }

    /// Stores the end of the hook in progress, if it has ended. A Job is read only with `may_read_cluster`.
    pub async fn collect_hook(&mut self, may_read_cluster: bool) -> Result<(), AttemptStopped> {
        let Some(hook) = self.reporter.attempt.hooks.in_progress().cloned() else { return Ok(()) };
        let Some(spec) = self.spec.hooks.get(&hook.name) else {
            return self.end_hook(&hook, hook.lost("its settings are missing from the stored attempt")).await;
        };
        match &spec.action {
            HookAction::Program { .. } => self.collect_hook_program(&hook, spec.timeout).await,
            HookAction::Job(_) if !may_read_cluster => Ok(()),
            HookAction::Job(manifest) => {
                match manifest.render(&hook.name, &self.reporter.attempt.id, spec.timeout, self.hook_values()) {
                    Ok(job) => self.collect_hook_job(&hook, &job, spec.timeout).await,
                    Err(error) => self.end_hook(&hook, hook.lost(error)).await,
                }
            }
        }
    }

    /// The time until the hook in progress has to be collected again.
    pub fn until_hook_poll(&self) -> Duration {
        self.reporter.attempt.hooks.in_progress().map_or(Duration::MAX, poll_interval)
    }

    fn hook_values(&self) -> HookValues<'_> {
        let attempt = &self.reporter.attempt;
        let target = TemplateValues {
            cluster: &self.reporter.upgrade.id.cluster,
            labels: &self.spec.hooks.labels,
            from: Some(&attempt.from),
            to: &attempt.to,
        };
        let result = if let AttemptStage::Closing(result) = attempt.stage { result } else { AttemptOutcome::Failed };
        HookValues { target, hooks: &attempt.hooks, result }
    }

    /// A client for the cluster that the attempt began in.
    async fn hook_client(&mut self) -> Result<Result<Client, Wait>, AttemptStopped> {
        if self.reporter.attempt.hooks.ending.as_deref() == Some(&AttemptEnding::ClusterReplaced) {
            return Ok(Err(Wait::new(Reason::IdentityChanged, "the cluster has been replaced by another cluster")));
        }
        match self.client().await {
            Ok(client) => Ok(Ok(client)),
            Err(Interruption::Unobservable(wait)) => Ok(Err(wait)),
            Err(Interruption::Ended | Interruption::Stopped) => Err(AttemptStopped),
        }
    }

    /// Stores a hook's new state.
    async fn record_hook(&mut self, hook: &Hook, state: HookState) -> Result<(), AttemptStopped> {
        let stage = self.reporter.attempt.stage;
        self.reporter.report_and_commit(AttemptReport::Hook(hook.name.clone(), state)).await?;
        self.hooks.current = CurrentHook::default();
        if self.reporter.attempt.stage != stage {
            self.reset_clocks();
        } else if hook.moment == HookMoment::After && stage == AttemptStage::Forward {
            self.tracker.restart_stability();
        }
        Ok(())
    }

    async fn end_hook(&mut self, hook: &Hook, end: HookEnd) -> Result<(), AttemptStopped> {
        self.record_hook(hook, HookState::Ended(Box::new(end))).await
    }

    /// Records what keeps the hook from getting on, and returns for how long something has.
    fn note_obstacle(&mut self, cause: &str) -> Duration {
        self.hooks.current.detail = Some(cause.to_owned());
        self.hooks.current.obstacle.tick(self.began_at.elapsed())
    }

    /// Shows that the attempt waits for this hook. The hook has its own timeout, so the attempt's clocks stop.
    fn report_hook_wait(&mut self, hook: &Hook) {
        let mut message = format!("{hook} {}", if hook.is_running() { "is running" } else { "waits to start" });
        if let Some(detail) = &self.hooks.current.detail {
            message = format!("{message}: {detail}");
        }
        self.tracker.suspend();
        self.timers.suspend();
        self.reporter.report_later(AttemptReport::Waiting(Wait::new(Reason::InProgress, message)));
        self.reporter.flush();
    }
}
