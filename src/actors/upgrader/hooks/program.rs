//! Launches a hook's program, and collects its exit, also after a restart of the daemon.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::{sync::oneshot::error::TryRecvError, time::timeout};

use super::MAX_POLL_INTERVAL;
use crate::{
    actors::upgrader::{reporter::AttemptStopped, task::AttemptTask},
    domain::{
        hooks::{Hook, HookEnd, HookMoment, HookState},
        types::wait::Reason,
        upgrade::attempt::ProgramExit,
    },
    exec::{LaunchFiles, Program, ProgramPresence, limit},
    hooks::GRACE_PERIOD,
};

/// The time that the shim gets to record the end of a program that it has killed.
const SHIM_MARGIN: Duration = Duration::from_secs(5);

/// A kubeconfig that no client accepts. With an empty one, a program in a pod would use the daemon's own cluster.
fn unusable_kubeconfig() -> Value {
    json!({"apiVersion": "v1", "kind": "Config", "current-context": "the-cluster-is-unavailable"})
}

impl AttemptTask<'_> {
    pub(super) async fn launch_hook_program(&mut self, hook: &Hook, program: Program) -> Result<(), AttemptStopped> {
        let files = self.hook_files(hook);
        if files.presence() == ProgramPresence::Orphaned {
            let cause = "its program from an earlier attempt is still running; end that program";
            if self.note_obstacle(cause) < program.timeout {
                return Ok(());
            }
            return self.end_hook(hook, hook.failed(cause)).await;
        }
        let kubeconfig = match self.hook_kubeconfig().await? {
            Some(kubeconfig) => kubeconfig,
            // A ticket has to be closed even if the cluster is gone.
            None if hook.moment == HookMoment::Finally => unusable_kubeconfig(),
            None => {
                let cause = "the cluster's kubeconfig cannot be read, or leads to another cluster";
                if self.note_obstacle(cause) < program.timeout {
                    return Ok(());
                }
                return self.end_hook(hook, hook.failed(cause)).await;
            }
        };
        // The wait is short, because the gates have to be passed again before the next try.
        let Ok(permit) = timeout(MAX_POLL_INTERVAL, limit::acquire()).await else {
            let max = limit::max_programs();
            self.hooks.current.detail =
                Some(format!("{max} programs are running, which is the limit of the setting max_programs"));
            return Ok(());
        };
        self.record_hook(hook, HookState::Running(Timestamp::now())).await?;
        self.ensure_leader()?;
        let tag = self.reporter.attempt.id.to_string();
        self.hooks.current.program = Some(program.launch(files, tag, kubeconfig.to_string(), Some(permit)));
        Ok(())
    }

    pub(super) async fn collect_hook_program(&mut self, hook: &Hook, timeout: Duration) -> Result<(), AttemptStopped> {
        let is_overdue = self.hooks.current.is_overdue(hook, timeout + GRACE_PERIOD + SHIM_MARGIN);
        match self.hooks.current.program.as_mut().map(|receiver| receiver.try_recv()) {
            Some(Ok(exit)) => return self.record_hook_exit(hook, exit).await,
            Some(Err(TryRecvError::Empty)) => return Ok(()),
            // The shim has died, or an earlier daemon launched the program, so only the files can tell.
            Some(Err(TryRecvError::Closed)) | None => self.hooks.current.program = None,
        }
        let files = self.hook_files(hook);
        let tag = self.reporter.attempt.id.to_string();
        // The locks are tested first, because the shim writes the exit before it lets go of them.
        let is_locked = files.presence() == ProgramPresence::Orphaned;
        if let Some(exit) = files.exit(&tag) {
            return self.record_hook_exit(hook, exit).await;
        }
        let cause = if self.writer.is_shared() && !files.has_tag(&tag) {
            if !is_overdue {
                self.hooks.current.detail =
                    Some("it was launched on another machine, and may run until its timeout".into());
                return Ok(());
            }
            "it was launched on another machine"
        } else if !is_locked {
            "it has ended, and no exit code was recorded"
        } else if is_overdue {
            "it is still running after its timeout, and nothing records its exit code"
        } else {
            return Ok(());
        };
        self.end_hook(hook, hook.lost(cause)).await?;
        files.abandon();
        Ok(())
    }

    async fn record_hook_exit(&mut self, hook: &Hook, exit: ProgramExit) -> Result<(), AttemptStopped> {
        let files = self.hook_files(hook);
        let exited_at = files.exited_at().unwrap_or_else(Timestamp::now);
        let took = hook.started_at().and_then(|at| exited_at.duration_since(at).try_into().ok()).unwrap_or_default();
        let end = HookEnd { failure: None, output: exit.stdout.unwrap_or_default(), stderr: exit.output, took };
        self.end_hook(hook, hook.exited(exit.failure, end, self.spec.hooks.is_output_needed(&hook.name))).await?;
        files.remove();
        Ok(())
    }

    /// The files are named for the hook and not for the attempt, so that the next attempt finds a program that is left.
    fn hook_files(&self, hook: &Hook) -> LaunchFiles {
        LaunchFiles::for_hook(self.store, &self.reporter.upgrade.id, &hook.name)
    }

    /// The kubeconfig of the cluster that the attempt began in. A cluster that does not answer cannot show its identity,
    /// so its address has to do.
    async fn hook_kubeconfig(&mut self) -> Result<Option<Value>, AttemptStopped> {
        match self.hook_client().await? {
            Ok(client) => return Ok(client.kubeconfig().await.ok()),
            Err(wait) if wait.reason == Reason::IdentityChanged => return Ok(None),
            Err(_) => {}
        }
        let Ok(client) = self.connection.client().await else { return Ok(None) };
        let is_same_server = self.spec.identity.as_ref().is_none_or(|identity| client.has_server_of(identity));
        Ok(if is_same_server { client.kubeconfig().await.ok() } else { None })
    }
}
