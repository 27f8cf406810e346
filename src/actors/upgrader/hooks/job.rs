//! Creates a hook's Job, at most once, and follows it to its end.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::poll_interval;
use crate::{
    actors::upgrader::{reporter::AttemptStopped, task::AttemptTask},
    domain::{
        hooks::{Hook, HookEnd, HookMoment, HookState},
        schedule::time_after,
        types::wait::{Reason, Wait},
        upgrade::attempt::CapturedOutput,
    },
    hooks::job::{HookJob, JobState, KEEP_FINISHED_FOR},
    k8s::{client::Client, error::ErrorKind},
};

/// The time that the job controller gets, after the timeout, to stop the pods and to report that.
const CONTROLLER_MARGIN: Duration = Duration::from_mins(1);
/// The time between two reads of a Job, at least.
const MIN_READ_INTERVAL: Duration = Duration::from_millis(500);

impl AttemptTask<'_> {
    pub(super) async fn create_hook_job(
        &mut self,
        hook: &Hook,
        job: &HookJob,
        timeout: Duration,
    ) -> Result<(), AttemptStopped> {
        // The Job's time to live also runs while no daemon does, so only the wall clock can tell.
        if hook.started_at().is_some_and(|at| Timestamp::now() >= time_after(at, KEEP_FINISHED_FOR)) {
            let cause = format!("{} may have run and been deleted while fleetup could not see it", job.title());
            return self.end_hook(hook, hook.lost(cause)).await;
        }
        let client = match self.hook_client().await? {
            Ok(client) => client,
            Err(wait) => return self.retry_creation(hook, &wait, hook.started_at().is_some(), timeout).await,
        };
        if hook.state == HookState::Pending {
            self.record_hook(hook, HookState::Creating(Timestamp::now())).await?;
        }
        self.ensure_leader()?;
        // A conflict means that an earlier request has created the Job.
        if let Err(error) = job.creation().send(&client).await {
            match error.kind {
                ErrorKind::Conflict => {}
                ErrorKind::Unavailable | ErrorKind::Unauthorized | ErrorKind::WebhookDown => {
                    let may_exist = error.kind == ErrorKind::Unavailable;
                    return self.retry_creation(hook, &error.wait(), may_exist, timeout).await;
                }
                ErrorKind::Refused | ErrorKind::Forbidden | ErrorKind::NotFound | ErrorKind::DisruptionBudget => {
                    return self.end_hook(hook, hook.failed(error)).await;
                }
            }
        }
        self.record_hook(hook, HookState::Running(Timestamp::now())).await
    }

    /// Leaves the Job to be created at the next try, unless that has failed for the hook's whole timeout.
    async fn retry_creation(
        &mut self,
        hook: &Hook,
        wait: &Wait,
        may_exist: bool,
        timeout: Duration,
    ) -> Result<(), AttemptStopped> {
        if self.note_obstacle(&wait.message) < timeout && wait.reason != Reason::IdentityChanged {
            return Ok(());
        }
        self.end_hook(hook, if may_exist { hook.lost(&wait.message) } else { hook.failed(&wait.message) }).await
    }

    pub(super) async fn collect_hook_job(
        &mut self,
        hook: &Hook,
        job: &HookJob,
        timeout: Duration,
    ) -> Result<(), AttemptStopped> {
        let now = Instant::now();
        if self.hooks.current.next_read_at.is_some_and(|at| now < at) {
            return Ok(());
        }
        self.hooks.current.next_read_at = Some(now + poll_interval(hook).max(MIN_READ_INTERVAL));
        let is_overdue = self.hooks.current.is_overdue(hook, timeout + CONTROLLER_MARGIN);
        let followed = match self.hook_client().await? {
            Ok(client) => self.follow_hook_job(hook, job, is_overdue, &client).await,
            Err(wait) => Err(wait),
        };
        match followed {
            Ok(Some(state)) => self.record_hook(hook, state).await,
            Ok(None) => Ok(()),
            // One failed read loses nothing, even long after the timeout.
            Err(wait) if self.note_obstacle(&wait.message) >= CONTROLLER_MARGIN && is_overdue => {
                self.end_hook(hook, hook.lost(&wait.message)).await
            }
            Err(_) => Ok(()),
        }
    }

    /// Reads the Job, and returns the hook's next state if that has changed.
    async fn follow_hook_job(
        &mut self,
        hook: &Hook,
        job: &HookJob,
        is_overdue: bool,
        client: &Client,
    ) -> Result<Option<HookState>, Wait> {
        let end = match job.state(client).await.map_err(|error| error.wait())? {
            JobState::Missing if hook.is_running() => hook.lost(format!("{} has been deleted", job.title())),
            JobState::Missing if self.reporter.attempt.is_closing() && hook.moment != HookMoment::Finally => {
                hook.failed(format!("the attempt ended before {} could be created", job.title()))
            }
            JobState::Missing => return Ok(None),
            JobState::Active(_) if !hook.is_running() => return Ok(Some(HookState::Running(Timestamp::now()))),
            // A suspended Job has no deadline, and a Job that is left behind could run at any time.
            JobState::Active(found) if is_overdue && self.writer.is_leader() => {
                job.delete(&found, client).await.map_err(|error| error.wait())?;
                hook.failed(format!("{} did not end within the hook's timeout, and was deleted", job.title()))
            }
            JobState::Active(found) => {
                let obstacle = job.obstacle(&found, client).await.map(|obstacle| format!("; {obstacle}"));
                self.hooks.current.detail = Some(job.title() + &obstacle.unwrap_or_default());
                return Ok(None);
            }
            JobState::Finished { job: found, failure, took } => {
                let is_needed = self.spec.hooks.is_output_needed(&hook.name);
                let output = match job.output(&found, client).await {
                    Ok(output) => output,
                    Err(error) => {
                        let is_worth_waiting = is_needed && error.kind == ErrorKind::Unavailable;
                        if is_worth_waiting && self.note_obstacle(&error.to_string()) < CONTROLLER_MARGIN {
                            return Ok(None);
                        }
                        CapturedOutput::missing(&format!("fleetup {error}"))
                    }
                };
                hook.exited(failure, HookEnd { output, took, ..HookEnd::default() }, is_needed)
            }
        };
        Ok(Some(HookState::Ended(Box::new(end))))
    }
}
