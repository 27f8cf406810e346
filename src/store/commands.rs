//! Steering commands that do not reach the actors directly.
//!
//! A standby replica or the CLI queues a command in the table `commands`, and the leader applies it and writes a reply.
//! When no daemon runs, the CLI applies the command to the store itself.

use std::{collections::HashMap, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    Store, StoreError,
    election::{CandidateKind, NOW_MILLIS},
    statement::Statement,
};
use crate::domain::{
    events::change::{Change, Event},
    reconcile::ClusterReconciler,
    steering::{Command, CommandPlan, Receipt, Refusal},
};

/// Longer than a failover. A command that no leader has taken by then is never applied.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);

/// How often the leader checks for commands, and a sender for its reply.
pub const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// How long a command's row is kept after it expires.
const EXPIRED_COMMAND_RETENTION: Duration = Duration::from_secs(60);

/// The result of a command, or `None` if it is unknown whether the command was stored. Any command is safe to repeat.
pub type CommandReply = Option<Result<Receipt, Refusal>>;

/// The id of a command's row.
#[derive(Clone)]
pub struct CommandId(String);

/// A row of the table `commands` that only asks for an event to be recorded.
#[derive(serde::Serialize, serde::Deserialize)]
struct QueuedEvent {
    event: Event,
}

impl Store {
    /// Queues a command for the leader. This connection need not be the leader.
    pub async fn submit_command(&mut self, command: &Command) -> Result<CommandId, StoreError> {
        self.enqueue(serde_json::to_string(command)?).await
    }

    /// Queues an event for the leader to add to the history.
    pub async fn submit_event(&mut self, event: Event) -> Result<(), StoreError> {
        self.enqueue(serde_json::to_string(&QueuedEvent { event })?).await.map(drop)
    }

    async fn enqueue(&mut self, body: String) -> Result<CommandId, StoreError> {
        let id = uuid::Uuid::new_v4().to_string();
        let timeout = COMMAND_TIMEOUT.as_millis();
        let insert = Statement::new(format!("INSERT INTO commands VALUES ($1, {NOW_MILLIS} + {timeout}, 0, $2, NULL)"));
        self.database.execute(insert.bind(id.as_str()).bind(body)).await?;
        Ok(CommandId(id))
    }

    /// Returns `None` until the leader has replied to the command.
    pub async fn command_reply(&mut self, id: &CommandId) -> Result<Option<CommandReply>, StoreError> {
        let select = Statement::new("SELECT answer FROM commands WHERE id = $1").bind(id.0.as_str());
        let Some(reply) = self.database.fetch_scalar::<String>(select).await? else { return Ok(None) };
        Ok(Some(serde_json::from_str(&reply)?))
    }

    /// Returns the oldest pending command. It is marked as taken first, so that no later leader applies it again.
    pub async fn take_command(&mut self) -> Result<Option<(CommandId, Command)>, StoreError> {
        while let Some((id, body)) = self.take_row().await? {
            if let Ok(QueuedEvent { event }) = serde_json::from_str(&body) {
                self.commit(&[&[Change::Event(event)]]).await?;
                continue;
            }
            match serde_json::from_str(&body) {
                Ok(command) => return Ok(Some((id, command))),
                Err(error) => {
                    let message =
                        format!("the leader does not know this command, and may be an older fleetup ({error})");
                    self.write_command_reply(id, Some(Err(Refusal::Usage(message)))).await?;
                }
            }
        }
        Ok(None)
    }

    async fn take_row(&mut self) -> Result<Option<(CommandId, String)>, StoreError> {
        let select = format!(
            "SELECT id, body FROM commands WHERE taken = 0 AND expires > {NOW_MILLIS} ORDER BY expires LIMIT 1"
        );
        let Some((id, body)) = self.database.fetch_all::<(String, String)>(Statement::new(select)).await?.pop() else {
            return Ok(None);
        };
        let mark_taken = Statement::new("UPDATE commands SET taken = 1 WHERE id = $1").bind(id.as_str());
        let retention = EXPIRED_COMMAND_RETENTION.as_millis();
        let delete_expired = Statement::new(format!("DELETE FROM commands WHERE expires < {NOW_MILLIS} - {retention}"));
        self.write(vec![mark_taken, delete_expired]).await?;
        Ok(Some((CommandId(id), body)))
    }

    pub async fn write_command_reply(&mut self, id: CommandId, reply: CommandReply) -> Result<(), StoreError> {
        let update = Statement::new("UPDATE commands SET answer = $1 WHERE id = $2");
        self.write(vec![update.bind(serde_json::to_string(&reply)?).bind(id.0)]).await?;
        Ok(())
    }

    /// Applies a command directly to the store. This is for a leader whose actors are not running.
    pub async fn apply_command(&mut self, command: &Command) -> Result<Result<Receipt, Refusal>, StoreError> {
        let state = self.state().await?;
        let CommandPlan { mut changes, upgrades, message } = match command.plan(&state) {
            Ok(plan) => plan,
            Err(refusal) => {
                self.commit(&[&[Change::Event(command.refusal_event(&refusal))]]).await?;
                return Ok(Err(refusal));
            }
        };
        let mut reconcilers = HashMap::new();
        for (id, stamp) in &upgrades {
            let restore = || ClusterReconciler::new(id.cluster.clone(), state.for_cluster(&id.cluster));
            let reconciler = reconcilers.entry(&id.cluster).or_insert_with(restore);
            changes.extend(reconciler.steer(command, id, *stamp, command.note.at).unwrap_or_default());
        }
        for result in self.commit(&[&changes]).await? {
            result?;
        }
        Ok(command.receipt(message, upgrades.into_iter().map(|(id, _)| id).collect()))
    }

    /// Applies the commands that were queued while there was no leader.
    ///
    /// A new leader calls this first, so that a pause takes effect before any upgrade resumes.
    pub async fn apply_pending_commands(&mut self) -> Result<(), StoreError> {
        if !self.database.is_shared() {
            return Ok(());
        }
        while let Some((id, command)) = self.take_command().await? {
            let result = self.apply_command(&command).await?;
            self.write_command_reply(id, Some(result)).await?;
        }
        Ok(())
    }

    /// Runs a command for the CLI. The leader applies it, and if there is no leader, this connection does.
    pub async fn steer(&mut self, command: &Command) -> Result<CommandReply, StoreError> {
        if !self.database.is_shared() {
            return self.apply_command(command).await.map(Some);
        }
        let id = self.submit_command(command).await?;
        let submitted_at = Instant::now();
        while submitted_at.elapsed() < COMMAND_TIMEOUT {
            if self.try_acquire_leadership(CandidateKind::Cli).await? {
                self.apply_pending_commands().await?;
                self.resign().await?;
            }
            if let Some(reply) = self.command_reply(&id).await? {
                return Ok(reply);
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(None)
    }
}
