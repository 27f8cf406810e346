//! `fleetup run`.

use std::time::Duration;

use anyhow::Context;
use tokio::time::Instant;

use super::{
    CliError, CliResult,
    args::{OutputFormat, RunArgs},
    logging, output,
    progress::ProgressDisplay,
    render,
    signals::{self, StopSignals},
};
use crate::{
    actors::supervisor::{FlushNotifications, GetCompletion, Reload, StopStarting},
    api::status::Status,
    config::settings::{LogFormat, Settings},
    daemon::{Daemon, HttpCredentials, PreparedDaemon},
    domain::forecast::completion::Completion,
    store::Store,
};

const POLL_EVERY: Duration = Duration::from_millis(20);
const LAST_NOTIFICATIONS: Duration = Duration::from_secs(10);

pub async fn run(settings: &Settings, args: &RunArgs) -> CliResult {
    let ends = args.once || args.timeout.is_some();
    if !ends && args.format.output == OutputFormat::Json {
        let message = "-o json prints the status at the end, so it needs --once; for JSON logs use --log-format json";
        return Err(CliError::usage(anyhow::anyhow!(message)));
    }
    let (mut stop, mut hangups) = (StopSignals::listen()?, signals::hangups()?);
    signals::survive_full_files()?;
    let shows_progress = args.once && settings.log_format == LogFormat::Text;
    let progress = shows_progress.then(ProgressDisplay::start);
    let start = async {
        let location = settings.state();
        // Each takes a second or two for a large fleet, and neither writes.
        let (fleet, verified) = tokio::join!(settings.load_fleet(), Store::verify(&location));
        let fleet = fleet.map_err(CliError::usage)?;
        let keys = HttpCredentials::read(settings, false).map_err(CliError::usage)?;
        logging::init(settings.log_format, shows_progress);
        fleet.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        verified.with_context(|| format!("cannot open {location}"))?;
        let prepared = PreparedDaemon::new(settings, keys).await?;
        Ok::<_, CliError>(prepared.start(settings, fleet, progress.as_ref().map(ProgressDisplay::audience)).await?)
    };
    let daemon = tokio::select! {
        daemon = start => daemon?,
        () = stop.requested() => return Ok(if ends { Completion::Waiting } else { Completion::Done }),
    };
    let reloads = async {
        while hangups.recv().await.is_some() {
            daemon.term().iter().for_each(|term| term.supervisor.tell(Reload));
        }
    };
    let ending = tokio::select! {
        error = daemon.failure() => return Err(error.into()),
        ending = until_end(&daemon, args.once, args.timeout), if ends => Some(ending),
        () = stop.requested() => None,
        () = reloads => None,
    };
    if ending.is_some() {
        tokio::select! { () = notify(&daemon) => {} () = stop.requested() => {} }
    }
    tracing::info!("stopping");
    let status = if ends { Some(daemon.state().await) } else { None };
    daemon.stop().await?;
    if let Some(progress) = progress {
        progress.finish().await;
    }
    let Some(state) = status.transpose()? else { return Ok(Completion::Done) };
    // The exit code says how the upgrades went, whether or not anyone reads this.
    output::result(args.format.output, &Status::of(&state), render::status).ok();
    Ok(ending.unwrap_or(Completion::Waiting))
}

/// What cannot be delivered in time stays in the outbox, for the next run.
async fn notify(daemon: &Daemon) {
    let began = Instant::now();
    while let Some(term) = daemon.term().filter(|_| began.elapsed() < LAST_NOTIFICATIONS)
        && term.supervisor.ask(FlushNotifications).await != Ok(true)
    {
        tokio::time::sleep(POLL_EVERY).await;
    }
}

pub async fn until_end(daemon: &Daemon, once: bool, timeout: Option<Duration>) -> Completion {
    let began = Instant::now();
    loop {
        let (timed_out, asked) = (timeout.is_some_and(|timeout| began.elapsed() >= timeout), Instant::now());
        match daemon.term() {
            None if timed_out => return Completion::Waiting,
            Some(term) if once || timed_out => {
                if timed_out {
                    term.supervisor.tell(StopStarting);
                }
                if let Ok(Some(ending)) = term.supervisor.ask(GetCompletion).await {
                    return ending;
                }
            }
            _ => {}
        }
        // The answer takes a pass over the fleet, so a large one is asked less often.
        tokio::time::sleep((asked.elapsed() * 20).clamp(POLL_EVERY, Duration::from_millis(500))).await;
    }
}
