//! The steering commands: through the daemon, or straight into the store when none runs.

use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;

use super::{Failure, Outcome, args::SteerArgs, output, source::Source};
use crate::{
    config::settings::Settings,
    domain::{
        change::upgrade_changes,
        outlook::Ending,
        steering::{Command, Flags, Receipt, Refusal, Steered, Verb},
        wait::one_line,
    },
    store::{Store, folder::StateFolder},
};

pub async fn steer(settings: &Settings, verb: Verb, rollout: Option<&str>, flags: Flags, args: SteerArgs) -> Outcome {
    let user =
        ["USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok().filter(|user| !user.is_empty()));
    let flags = Flags { reason: args.reason, version: args.version, by: user, ..flags };
    let receipt = match Source::find(settings)? {
        Source::Daemon(remote) => {
            let receipt = remote.steer(verb, rollout, &flags).await?;
            output::note(format_args!("Sent to the daemon at {}", remote.url));
            receipt
        }
        Source::Store(file) => {
            let by = flags.by.clone().unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()));
            let receipt = offline(
                &StateFolder::new(settings.state()),
                &Command::new(verb, rollout, flags, &by, Timestamp::now()),
            )
            .await?;
            output::note(format_args!("Written to the store {}: no daemon runs on it", file.display()));
            receipt
        }
    };
    let receipt = receipt.map_err(|refusal| match refusal {
        Refusal::Conflict(_) => Failure::from(refusal),
        Refusal::Usage(_) | Refusal::Unknown(_) => Failure::usage(refusal),
    })?;
    output::result(args.format.output, &receipt, |receipt| one_line(&receipt.message))?;
    Ok(Ending::Done)
}

async fn offline(folder: &StateFolder, command: &Command) -> anyhow::Result<Result<Receipt, Refusal>> {
    let _lock = folder.lock().await.context("a daemon is starting; give the command again")?;
    let mut store = Store::open(&folder.database()).await?;
    let state = store.state(None).await?;
    let Steered { mut changes, upgrades, message } = match command.plan(&state) {
        Ok(steered) => steered,
        Err(refusal) => return Ok(Err(refusal)),
    };
    for (id, run) in &upgrades {
        let before = &state.upgrades[id];
        let mut after = Arc::unwrap_or_clone(before.clone());
        command.apply(&mut after, *run).map_err(anyhow::Error::msg)?;
        changes.push(command.event(Some(*run), Some(id)));
        changes.extend(upgrade_changes(before, &mut after, command.note.at));
    }
    store.commit(&[&changes]).await?.into_iter().collect::<Result<(), _>>()?;
    store.close().await?;
    Ok(command.receipt(message, upgrades.into_iter().map(|(id, _)| id).collect()))
}
