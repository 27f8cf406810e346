//! Steering that does not come through the actors: rows for a shared store's leader, and commands with no daemon.

use std::{collections::HashMap, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    Store, StoreError,
    election::{CandidateKind, NOW},
    sql::Sql,
};
use crate::domain::{
    reconcile::ClusterReconciler,
    steering::{Command, CommandPlan, Receipt, Refusal},
};

/// Longer than a failover. A command that nobody has taken by then is never obeyed.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
pub const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// `None` if it is not known to be stored. Any command can be given again.
pub type CommandReply = Option<Result<Receipt, Refusal>>;

/// The id of a command's row.
#[derive(Clone)]
pub struct CommandId(String);

impl Store {
    /// Leaves a command for the leader. Anyone may.
    pub async fn submit_command(&mut self, command: &Command) -> Result<CommandId, StoreError> {
        let insert =
            Sql::new(format!("INSERT INTO commands VALUES ($1, {NOW} + {}, 0, $2, NULL)", COMMAND_TIMEOUT.as_millis()));
        let id = uuid::Uuid::new_v4().to_string();
        self.database.execute(insert.bind(&*id).bind(serde_json::to_string(command)?)).await.map(|_| CommandId(id))
    }

    /// `None` until the leader has answered.
    pub async fn command_reply(&mut self, CommandId(id): &CommandId) -> Result<Option<CommandReply>, StoreError> {
        let select = Sql::new("SELECT answer FROM commands WHERE id = $1").bind(&**id);
        Ok(self.database.value::<String>(select).await?.map(|answer| serde_json::from_str(&answer)).transpose()?)
    }

    /// The oldest command that waits. It is marked first, so that no later leader obeys it again.
    pub async fn take_command(&mut self) -> Result<Option<(CommandId, Command)>, StoreError> {
        let select =
            format!("SELECT id, body FROM commands WHERE taken = 0 AND expires > {NOW} ORDER BY expires LIMIT 1");
        let Some((id, body)) = self.database.rows::<(String, String)>(Sql::new(select)).await?.pop() else {
            return Ok(None);
        };
        let take = Sql::new("UPDATE commands SET taken = 1 WHERE id = $1").bind(&*id);
        self.write(vec![take, Sql::new(format!("DELETE FROM commands WHERE expires < {NOW} - 60000"))]).await?;
        match serde_json::from_str(&body) {
            Ok(command) => Ok(Some((CommandId(id), command))),
            Err(error) => {
                let refusal = Refusal::Usage(format!("the leader does not know this command; is it older? ({error})"));
                self.write_command_reply(CommandId(id), Some(Err(refusal))).await.map(|()| None)
            }
        }
    }

    pub async fn write_command_reply(
        &mut self,
        CommandId(id): CommandId,
        answer: CommandReply,
    ) -> Result<(), StoreError> {
        let update = Sql::new("UPDATE commands SET answer = $1 WHERE id = $2");
        self.write(vec![update.bind(serde_json::to_string(&answer)?).bind(id)]).await.map(drop)
    }

    /// For a leader whose actors do not run.
    pub async fn apply_command(&mut self, command: &Command) -> Result<Result<Receipt, Refusal>, StoreError> {
        let state = self.state().await?;
        let CommandPlan { mut changes, upgrades, message } = match command.plan(&state) {
            Ok(steered) => steered,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let mut reconcilers = HashMap::new();
        for (id, occasion) in &upgrades {
            let restore = || ClusterReconciler::new(id.cluster.clone(), state.for_cluster(&id.cluster));
            let reconciler = reconcilers.entry(&id.cluster).or_insert_with(restore);
            changes.extend(reconciler.steer(command, id, *occasion, command.note.at).unwrap_or_default());
        }
        self.commit(&[&changes]).await?.into_iter().collect::<Result<(), _>>()?;
        Ok(command.receipt(message, upgrades.into_iter().map(|(id, _)| id).collect()))
    }

    /// What was asked while nobody led, such as a pause, comes before anything is resumed.
    pub async fn apply_pending_commands(&mut self) -> Result<(), StoreError> {
        while self.database.is_shared()
            && let Some((slip, command)) = self.take_command().await?
        {
            let answer = self.apply_command(&command).await?;
            self.write_command_reply(slip, Some(answer)).await?;
        }
        Ok(())
    }

    /// For the CLI: the leader obeys it, and with no leader this store does.
    pub async fn steer(&mut self, command: &Command) -> Result<CommandReply, StoreError> {
        if !self.database.is_shared() {
            return self.apply_command(command).await.map(Some);
        }
        let (slip, began) = (self.submit_command(command).await?, Instant::now());
        while began.elapsed() < COMMAND_TIMEOUT {
            if self.try_acquire_leadership(CandidateKind::Cli).await? {
                self.apply_pending_commands().await?;
                self.resign().await?;
            }
            match self.command_reply(&slip).await? {
                Some(answer) => return Ok(answer),
                None => sleep(POLL_INTERVAL).await,
            }
        }
        Ok(None)
    }
}
