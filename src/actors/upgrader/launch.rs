//! Running a driver's program, at most once in each direction.

use std::time::Duration;

use tokio::sync::oneshot::error::TryRecvError;

use super::{
    attempt_loop::{Drive, Flow, Interruption, Sight},
    reporter::Dismissed,
    send::Sent,
};
use crate::{
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait, one_line},
        upgrade::attempt::{Launch, Report, Stage},
    },
    exec::{Files, Presence, Program},
};

/// Neither a program's end nor the server's version can be watched.
const LOOK_EVERY: Duration = Duration::from_secs(2);

impl Drive<'_> {
    pub async fn launch(&mut self, program: Program, sight: &mut Sight) -> Result<Sent, Interruption> {
        if self.files().presence() == Presence::Orphaned {
            self.may_open = false;
            let message = "the program of an earlier attempt is still running; end it, or wait for it";
            return Ok(self.attend(Wait::new(Reason::Locked, message)));
        }
        let is_back = self.reporter.attempt.stage == Stage::Back;
        // After a restart or a hold, preflight's checks may be long ago.
        if !is_back
            && !self.may_open
            && let Some(instead) = self.check_before(sight).await?
        {
            return Ok(instead);
        }
        let client = sight.reader.client().clone();
        let kubeconfig = client
            .kubeconfig()
            .await
            .map_err(|error| Interruption::Blind(Wait::new(Reason::Unreachable, error.to_string())))?;
        let description = one_line(&format!("run {}", program.argv.join(" ")));
        self.reporter.record(Report::Intent(description)).await?;
        self.hold_lease(&client).await?;
        if let Some(flow) = self.gate(if is_back { Activity::Write } else { Activity::Move }).await? {
            return Ok(Sent::Instead(flow));
        }
        if !self.lease.covers_a_write() {
            return Ok(Sent::Instead(Flow::Reread));
        }
        self.reporter.record(Report::Launched).await?;
        self.ensure_lead()?;
        self.program = Some(program.launch(self.files(), self.tag(), kubeconfig.to_string()));
        Ok(Sent::Instead(Flow::Proceed))
    }

    /// The program has a time-out of its own, so no deadline runs beside it.
    pub fn attend(&mut self, wait: Wait) -> Sent {
        self.referee.suspend();
        self.reporter.note(Report::Waiting(wait));
        Sent::Instead(Flow::Await(LOOK_EVERY))
    }

    fn files(&self) -> Files {
        let id = &self.reporter.upgrade.id;
        let target = if self.job.driver.driver().nature().whole_cluster { None } else { Some(&id.target) };
        Files::of(self.store, &id.cluster, target)
    }

    /// Tells this launch from every other in the cluster.
    fn tag(&self) -> String {
        format!("{} {}", self.reporter.attempt.id, self.reporter.attempt.stage == Stage::Back)
    }

    /// Removes the files of a program that an earlier daemon launched.
    pub fn clean_up(&self) {
        if self.program.is_none() && self.reporter.attempt.launch.is_some() {
            self.files().abandon();
        }
    }

    pub fn presence(&self) -> Presence {
        match (&self.program, &self.reporter.attempt.launch) {
            (Some(_), _) => Presence::Attended,
            // In this order: the verdict is written before the locks are let go.
            (None, Some(Launch { exit: None, .. })) => match self.files().presence() {
                _ if self.files().exit(&self.tag()).is_some() => Presence::Attended,
                _ if self.journal.is_shared() && !self.files().are_of(&self.tag()) => Presence::Unknown,
                presence => presence,
            },
            (None, _) => Presence::Absent,
        }
    }

    /// Stores how the program has ended, if it has.
    pub async fn collect(&mut self) -> Result<(), Dismissed> {
        let exit = match (&mut self.program, &self.reporter.attempt.launch) {
            (Some(program), _) => match program.try_recv() {
                Err(TryRecvError::Closed) => self.program.take().and(None),
                received => received.ok(),
            },
            (None, Some(Launch { exit: None, .. })) => self.files().exit(&self.tag()),
            (None, _) => None,
        };
        let Some(exit) = exit else { return Ok(()) };
        self.program = None;
        self.reporter.record(Report::Exited(exit)).await.map(|()| self.files().remove())
    }
}
