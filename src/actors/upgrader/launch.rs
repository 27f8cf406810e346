//! Running a driver's program, at most once in each direction.

use std::time::Duration;

use tokio::sync::oneshot::error::TryRecvError;

use super::{
    attempt_loop::{AttemptTask, Flow, Interruption, WatchSession},
    reporter::AttemptStopped,
    send::ActionOutcome,
};
use crate::{
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait, one_line},
        upgrade::attempt::{AttemptReport, AttemptStage, ProgramLaunch},
    },
    exec::{LaunchFiles, Program, ProgramPresence},
};

/// Neither a program's end nor the server's version can be watched.
const PROGRAM_POLL_INTERVAL: Duration = Duration::from_secs(2);

impl AttemptTask<'_> {
    pub async fn launch(&mut self, program: Program, sight: &mut WatchSession) -> Result<ActionOutcome, Interruption> {
        if self.files().presence() == ProgramPresence::Orphaned {
            self.is_preflight_recent = false;
            let message = "the program of an earlier attempt is still running; end it, or wait for it";
            return Ok(self.await_program(Wait::new(Reason::Locked, message)));
        }
        let is_back = self.reporter.attempt.stage == AttemptStage::Back;
        // After a restart or a hold, preflight's checks may be long ago.
        if !is_back
            && !self.is_preflight_recent
            && let Some(instead) = self.check_before(sight).await?
        {
            return Ok(instead);
        }
        let client = sight.reader.client().clone();
        let kubeconfig = client
            .kubeconfig()
            .await
            .map_err(|error| Interruption::Unobservable(Wait::new(Reason::Unreachable, error.to_string())))?;
        let description = one_line(&format!("run {}", program.argv.join(" ")));
        self.reporter.record(AttemptReport::WriteIntended(description)).await?;
        self.hold_lease(&client).await?;
        if let Some(flow) = self.gate(if is_back { Activity::Write } else { Activity::Advance }).await? {
            return Ok(ActionOutcome::Instead(flow));
        }
        if !self.lease.covers_a_write() {
            return Ok(ActionOutcome::Instead(Flow::Reread));
        }
        self.reporter.record(AttemptReport::Launched).await?;
        self.ensure_leader()?;
        self.program = Some(program.launch(self.files(), self.tag(), kubeconfig.to_string()));
        Ok(ActionOutcome::Instead(Flow::Proceed))
    }

    /// The program has a time-out of its own, so no deadline runs beside it.
    pub fn await_program(&mut self, wait: Wait) -> ActionOutcome {
        self.tracker.suspend();
        self.reporter.note(AttemptReport::Waiting(wait));
        ActionOutcome::Instead(Flow::Await(PROGRAM_POLL_INTERVAL))
    }

    fn files(&self) -> LaunchFiles {
        let id = &self.reporter.upgrade.id;
        let target = if self.spec.driver.driver().capabilities().whole_cluster { None } else { Some(&id.target) };
        LaunchFiles::new(self.store, &id.cluster, target)
    }

    /// Tells this launch from every other in the cluster.
    fn tag(&self) -> String {
        format!("{} {}", self.reporter.attempt.id, self.reporter.attempt.stage == AttemptStage::Back)
    }

    /// Removes the files of a program that an earlier daemon launched.
    pub fn remove_stale_program_files(&self) {
        if self.program.is_none() && self.reporter.attempt.launch.is_some() {
            self.files().abandon();
        }
    }

    pub fn presence(&self) -> ProgramPresence {
        match (&self.program, &self.reporter.attempt.launch) {
            (Some(_), _) => ProgramPresence::Supervised,
            // In this order: the verdict is written before the locks are let go.
            (None, Some(ProgramLaunch { exit: None, .. })) => match self.files().presence() {
                _ if self.files().exit(&self.tag()).is_some() => ProgramPresence::Supervised,
                _ if self.writer.is_shared() && !self.files().has_tag(&self.tag()) => ProgramPresence::Unknown,
                presence => presence,
            },
            (None, _) => ProgramPresence::Absent,
        }
    }

    /// Stores how the program has ended, if it has.
    pub async fn collect_program_exit(&mut self) -> Result<(), AttemptStopped> {
        let exit = match (&mut self.program, &self.reporter.attempt.launch) {
            (Some(program), _) => match program.try_recv() {
                Err(TryRecvError::Closed) => self.program.take().and(None),
                received => received.ok(),
            },
            (None, Some(ProgramLaunch { exit: None, .. })) => self.files().exit(&self.tag()),
            (None, _) => None,
        };
        let Some(exit) = exit else { return Ok(()) };
        self.program = None;
        self.reporter.record(AttemptReport::Exited(exit)).await.map(|()| self.files().remove())
    }
}
