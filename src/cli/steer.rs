//! The steering commands: through the daemon, or through the store.

use anyhow::Context;
use jiff::Timestamp;

use super::{
    CliError, CliResult,
    args::SteerArgs,
    output,
    source::{self, DataSource},
};
use crate::{
    config::settings::Settings,
    domain::{
        forecast::completion::Completion,
        steering::{Command, Flags, Receipt, Refusal, Verb},
        types::wait::one_line,
    },
    store::{Location, Store},
};

pub async fn steer(settings: &Settings, verb: Verb, rollout: Option<&str>, flags: Flags, args: SteerArgs) -> CliResult {
    let user =
        ["USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok().filter(|user| !user.is_empty()));
    let flags = Flags { reason: args.reason, version: args.version, by: user, ..flags };
    let receipt = match DataSource::find_to_steer(settings)? {
        DataSource::Daemon(remote) => {
            let receipt = remote.steer(verb, rollout, &flags).await?;
            output::note(format_args!("Sent to the daemon at {}", remote.url));
            receipt
        }
        DataSource::Store(file) => {
            let by = flags.by.clone().unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()));
            let receipt = through_store(&file, &Command::new(verb, rollout, flags, &by, Timestamp::now())).await?;
            if receipt.is_ok() {
                let alone = if file.is_shared() { "" } else { ": no daemon runs on it" };
                output::note(format_args!("Written to the store {file}{alone}"));
            }
            receipt
        }
    };
    let receipt = receipt.map_err(|refusal| match refusal {
        Refusal::Conflict(_) => CliError::from(refusal),
        Refusal::Usage(_) | Refusal::Unknown(_) => CliError::usage(refusal),
    })?;
    output::result(args.format.output, &receipt, |receipt| one_line(&receipt.message))?;
    Ok(Completion::Done)
}

async fn through_store(location: &Location, command: &Command) -> anyhow::Result<Result<Receipt, Refusal>> {
    let _lock = location.lock().await.context("a daemon is starting; give the command again")?;
    // A slip in the address must not create a store.
    source::read(location).await?.close().await?;
    let mut store = Store::verify_and_open(location).await.with_context(|| format!("cannot open {location}"))?;
    let answer = store.steer(command).await?;
    store.close().await?;
    answer.context("the command may not have been stored; look at the status, and give it again")
}
