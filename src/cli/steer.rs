//! Sends a steering command to the daemon, or writes it to the store if no daemon runs.
//!
//! The verbs and their rules are in `domain/steering/mod.rs`, and the route is in `http/routes/steer.rs`.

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
        DataSource::Daemon(client) => {
            let receipt = client.steer(verb, rollout, &flags).await?;
            output::note(format_args!("Sent to the daemon at {}", client.url));
            receipt
        }
        DataSource::Store(location) => {
            let by = flags.by.clone().unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()));
            let receipt =
                steer_through_store(&location, &Command::new(verb, rollout, flags, &by, Timestamp::now())).await?;
            if receipt.is_ok() {
                let remark = if location.is_shared() { "" } else { ": no daemon runs on it" };
                output::note(format_args!("Written to the store {location}{remark}"));
            }
            receipt
        }
    };
    let receipt = receipt.map_err(|refusal| match refusal {
        Refusal::Conflict(_) | Refusal::Forbidden(_) => CliError::from(refusal),
        Refusal::Usage(_) | Refusal::Unknown(_) => CliError::usage(refusal),
    })?;
    output::result(args.format.output, &receipt, |receipt| one_line(&receipt.message))?;
    Ok(Completion::Done)
}

async fn steer_through_store(location: &Location, command: &Command) -> anyhow::Result<Result<Receipt, Refusal>> {
    let _lock = location.lock().await.context("a daemon is starting; repeat the command in a moment")?;
    // Opening read-only fails if the store does not exist, so a mistyped address does not create a store.
    source::open_to_read(location).await?.close().await?;
    let mut store = Store::verify_and_open(location).await.with_context(|| format!("cannot open {location}"))?;
    let reply = store.steer(command).await?;
    store.close().await?;
    reply.context("the command may not have been stored; check the status, and repeat the command")
}
