//! Launches a driver's program, and collects its exit.

use std::time::Duration;

use tokio::{sync::oneshot::error::TryRecvError, time::timeout};

use super::{
    reporter::AttemptStopped,
    send::ActionOutcome,
    task::{AttemptTask, Flow, Interruption, WatchSession},
};
use crate::{
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait, one_line},
        upgrade::attempt::{AttemptReport, AttemptStage},
    },
    exec::{
        LaunchFiles, Program, ProgramPresence,
        limit::{self, ProgramPermit},
    },
};

/// How often a running program is polled. Neither its exit nor the API server's version can be watched.
const PROGRAM_POLL_INTERVAL: Duration = Duration::from_secs(2);

impl AttemptTask<'_> {
    /// Launches the program behind the same gates as an effect. The launch is stored first, so it never happens twice.
    pub async fn launch(
        &mut self,
        program: Program,
        session: &mut WatchSession,
    ) -> Result<ActionOutcome, Interruption> {
        if self.files().presence() == ProgramPresence::Orphaned {
            self.is_preflight_recent = false;
            let message =
                "the program of an earlier attempt is still running; end that program, or wait for it to exit";
            return Ok(self.await_program(Wait::new(Reason::Locked, message)));
        }
        let is_rollback = self.reporter.attempt.stage == AttemptStage::RollingBack;
        // After a restart or a hold, the results of preflight's checks may be old.
        if !is_rollback
            && !self.is_preflight_recent
            && let Some(outcome) = self.check_before(session).await?
        {
            return Ok(outcome);
        }
        let mut permit = None;
        if program.is_limited {
            permit = self.acquire_program_permit().await;
            if permit.is_none() {
                return Ok(ActionOutcome::Instead(Flow::Reread));
            }
        }
        let client = session.reader.client().clone();
        let kubeconfig = client
            .kubeconfig()
            .await
            .map_err(|error| Interruption::Unobservable(Wait::new(Reason::Unreachable, error.to_string())))?;
        let description = one_line(&format!("run {}", program.argv.join(" ")));
        self.reporter.report_and_commit(AttemptReport::WriteIntended(description)).await?;
        self.ensure_lease(&client).await?;
        if let Some(flow) = self.gate(if is_rollback { Activity::Write } else { Activity::Advance }).await? {
            // The next iteration withdraws the attempt.
            return Ok(ActionOutcome::Instead(if self.is_first_launch_after_hooks() { Flow::Reread } else { flow }));
        }
        if !self.lease.is_safe_to_write() {
            return Ok(ActionOutcome::Instead(Flow::Reread));
        }
        self.reporter.report_and_commit(AttemptReport::Launched { step: program.step.clone() }).await?;
        self.ensure_leader()?;
        self.program = Some(program.launch(self.files(), self.tag(), kubeconfig.to_string(), permit));
        Ok(ActionOutcome::Instead(Flow::Proceed))
    }

    /// Waits briefly for `max_programs` to allow another program. With `None`, the caller has to read the target and
    /// pass the gates again before the next try. The wait counts toward no deadline.
    pub async fn acquire_program_permit(&mut self) -> Option<ProgramPermit> {
        let permit = timeout(PROGRAM_POLL_INTERVAL, limit::acquire()).await.ok();
        if permit.is_none() {
            let max = limit::max_programs();
            let message = format!("{max} programs are running, which is the limit of the setting max_programs");
            self.is_preflight_recent = false;
            self.tracker.suspend();
            self.reporter.report_later(AttemptReport::Waiting(Wait::new(Reason::InProgress, message)));
            self.reporter.flush();
        }
        permit
    }

    /// Waits for a running program. The program has its own timeout, so the progress deadline is suspended.
    pub fn await_program(&mut self, wait: Wait) -> ActionOutcome {
        self.tracker.suspend();
        self.reporter.report_later(AttemptReport::Waiting(wait));
        ActionOutcome::Instead(Flow::Await(PROGRAM_POLL_INTERVAL))
    }

    fn files(&self) -> LaunchFiles {
        let id = &self.reporter.upgrade.id;
        let target = if self.spec.driver.driver().capabilities().whole_cluster { None } else { Some(&id.target) };
        LaunchFiles::new(self.store, &id.cluster, target)
    }

    /// Tells this launch apart from every other launch for the target.
    fn tag(&self) -> String {
        let attempt = &self.reporter.attempt;
        let direction = format!("{} {}", attempt.id, attempt.stage == AttemptStage::RollingBack);
        match attempt.launch.as_ref().and_then(|launch| launch.step.as_ref()) {
            Some(step) => format!("{direction} {step}"),
            None => direction,
        }
    }

    /// Removes the files of a program that an earlier daemon launched.
    pub fn remove_stale_program_files(&self) {
        if self.program.is_none() && self.reporter.attempt.launch.is_some() {
            self.files().abandon();
        }
    }

    /// Whether the attempt's program is still running.
    pub fn presence(&self) -> ProgramPresence {
        if self.program.is_some() {
            return ProgramPresence::Supervised;
        }
        if !self.has_unfinished_launch() {
            return ProgramPresence::Absent;
        }
        let files = self.files();
        // The locks are tested before the exit is read, because the shim writes the exit before it lets go of the
        // locks.
        let by_locks = files.presence();
        if files.exit(&self.tag()).is_some() {
            ProgramPresence::Supervised
        } else if self.writer.is_shared() && !files.has_tag(&self.tag()) {
            ProgramPresence::Unknown
        } else {
            by_locks
        }
    }

    fn has_unfinished_launch(&self) -> bool {
        self.reporter.attempt.launch.as_ref().is_some_and(|launch| launch.exit.is_none())
    }

    /// Stores the program's exit, if the program has exited.
    pub async fn collect_program_exit(&mut self) -> Result<(), AttemptStopped> {
        let exit = match self.program.as_mut().map(|receiver| receiver.try_recv()) {
            Some(Ok(exit)) => Some(exit),
            Some(Err(TryRecvError::Empty)) => None,
            // The shim has died with no result, so from here on only the files can tell.
            Some(Err(TryRecvError::Closed)) => {
                self.program = None;
                None
            }
            None if self.has_unfinished_launch() => self.files().exit(&self.tag()),
            None => None,
        };
        if let Some(exit) = exit {
            self.program = None;
            self.reporter.report_and_commit(AttemptReport::Exited(exit)).await?;
            self.files().remove();
        }
        Ok(())
    }
}
