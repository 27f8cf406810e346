//! `fleetup run`: starts the daemon, and runs until a signal, `--once` or `--timeout` ends it.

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

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn run(settings: &Settings, args: &RunArgs) -> CliResult {
    let exits_by_itself = args.once || args.timeout.is_some();
    if !exits_by_itself && args.format.output == OutputFormat::Json {
        let message = "-o json prints the status at the end, so it needs --once; for JSON logs use --log-format json";
        return Err(CliError::usage(anyhow::anyhow!(message)));
    }
    let mut stop = StopSignals::listen()?;
    let mut hangups = signals::listen_for_hangups()?;
    signals::ignore_file_size_signal()?;
    let shows_progress = args.once && settings.log_format == LogFormat::Text;
    let progress = shows_progress.then(ProgressDisplay::start);
    let start = async {
        let location = settings.state();
        // These run concurrently: each takes a second or two for a large fleet, and neither writes.
        let (fleet, verified) = tokio::join!(settings.load_fleet(), Store::verify(&location));
        let fleet = fleet.map_err(CliError::usage)?;
        let credentials = HttpCredentials::read(settings, false).map_err(CliError::usage)?;
        logging::init(settings.log_format, shows_progress);
        for warning in &fleet.warnings {
            tracing::warn!("{warning}");
        }
        verified.with_context(|| format!("cannot open {location}"))?;
        let prepared = PreparedDaemon::new(settings, credentials).await?;
        Ok::<_, CliError>(prepared.start(settings, fleet, progress.as_ref().map(ProgressDisplay::subscriber)).await?)
    };
    let daemon = tokio::select! {
        daemon = start => daemon?,
        () = stop.requested() => return Ok(if exits_by_itself { Completion::Waiting } else { Completion::Done }),
    };
    let reloads = async {
        while hangups.recv().await.is_some() {
            if let Some(term) = daemon.term() {
                term.supervisor.tell(Reload);
            }
        }
    };
    let completion = tokio::select! {
        error = daemon.fatal_error() => return Err(error.into()),
        completion = wait_for_completion(&daemon, args.once, args.timeout), if exits_by_itself => Some(completion),
        () = stop.requested() => None,
        () = reloads => None,
    };
    if completion.is_some() {
        tokio::select! { () = flush_notifications(&daemon) => {} () = stop.requested() => {} }
    }
    tracing::info!("stopping");
    let final_state = if exits_by_itself { Some(daemon.state().await) } else { None };
    daemon.stop().await?;
    if let Some(progress) = progress {
        progress.finish().await;
    }
    let Some(state) = final_state.transpose()? else { return Ok(Completion::Done) };
    // A failed write is ignored, so that the exit code reports the upgrades' result even if stdout is closed.
    output::result(args.format.output, &Status::of(&state), render::status).ok();
    Ok(completion.unwrap_or(Completion::Waiting))
}

/// Sends batched notifications now. Those that are not delivered in time stay in the outbox for the next start.
async fn flush_notifications(daemon: &Daemon) {
    let started_at = Instant::now();
    while let Some(term) = daemon.term()
        && started_at.elapsed() < FLUSH_TIMEOUT
        && term.supervisor.ask(FlushNotifications).await != Ok(true)
    {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Waits until no more progress is possible. Without `once`, that is checked only after `timeout` has passed.
pub async fn wait_for_completion(daemon: &Daemon, once: bool, timeout: Option<Duration>) -> Completion {
    let started_at = Instant::now();
    loop {
        let timed_out = timeout.is_some_and(|timeout| started_at.elapsed() >= timeout);
        let asked_at = Instant::now();
        match daemon.term() {
            None if timed_out => return Completion::Waiting,
            Some(term) if once || timed_out => {
                if timed_out {
                    term.supervisor.tell(StopStarting);
                }
                if let Ok(Some(completion)) = term.supervisor.ask(GetCompletion).await {
                    return completion;
                }
            }
            _ => {}
        }
        // Each check takes a pass over the whole fleet, so a large fleet is checked less often.
        tokio::time::sleep((asked_at.elapsed() * 20).clamp(POLL_INTERVAL, Duration::from_millis(500))).await;
    }
}
