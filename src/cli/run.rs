//! `fleetup run`.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Failure, Outcome,
    args::{Output, RunArgs},
    logging, output,
    progress::Progress,
    render,
    signals::{self, Stop},
};
use crate::{
    actors::{
        Link,
        supervisor::{HasEnded, HasNotified, Reload, StopStarting, Supervisor},
    },
    config::settings::{LogFormat, Settings},
    daemon::{Keys, Prepared},
    domain::{outlook::Ending, status::Status},
};

const POLL_EVERY: Duration = Duration::from_millis(100);
const LAST_NOTIFICATIONS: Duration = Duration::from_secs(10);

pub async fn run(settings: &Settings, args: &RunArgs) -> Outcome {
    let ends = args.once || args.timeout.is_some();
    if !ends && args.format.output == Output::Json {
        let message = "-o json prints the status at the end, so it needs --once; for JSON logs use --log-format json";
        return Err(Failure::usage(anyhow::anyhow!(message)));
    }
    let (mut stop, mut hangups) = (Stop::listen()?, signals::hangups()?);
    let fleet = settings.load_fleet().await.map_err(Failure::usage)?;
    let keys = Keys::read(settings).map_err(Failure::usage)?;
    let shows_progress = args.once && settings.log_format == LogFormat::Text;
    logging::init(settings.log_format, shows_progress);
    fleet.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

    let prepared = Prepared::new(settings, keys).await?;
    let journal = prepared.journal.clone();
    let progress = if shows_progress { Some(Progress::follow(&journal).await?) } else { None };
    let daemon = prepared.start(settings, fleet).await?;
    let supervisor = daemon.supervisor.link.clone();
    let reloads = async {
        while hangups.recv().await.is_some() {
            supervisor.tell(Reload);
        }
    };
    let ending = tokio::select! {
        ending = until_end(&supervisor, args.once, args.timeout), if ends => Some(ending),
        () = stop.requested() => None,
        () = reloads => None,
    };
    if ending.is_some() {
        tokio::select! { () = notify(&supervisor) => {} () = stop.requested() => {} }
    }
    tracing::info!("stopping");
    let status = if ends { Some(journal.state(None).await) } else { None };
    daemon.stop().await?;
    if let Some(progress) = progress {
        progress.finish().await;
    }
    let Some(state) = status.transpose()? else { return Ok(Ending::Done) };
    // The exit code says how the upgrades went, whether or not anyone reads this.
    output::result(args.format.output, &Status::of(&state), render::status).ok();
    Ok(ending.unwrap_or(Ending::Waiting))
}

/// What cannot be delivered in time stays in the outbox, for the next run.
async fn notify(supervisor: &Link<Supervisor>) {
    let began = Instant::now();
    while supervisor.ask(HasNotified).await != Ok(true) && began.elapsed() < LAST_NOTIFICATIONS {
        tokio::time::sleep(POLL_EVERY).await;
    }
}

pub async fn until_end(supervisor: &Link<Supervisor>, once: bool, timeout: Option<Duration>) -> Ending {
    let began = Instant::now();
    loop {
        let timed_out = timeout.is_some_and(|timeout| began.elapsed() >= timeout);
        if timed_out {
            supervisor.tell(StopStarting);
        }
        if (once || timed_out)
            && let Ok(Some(ending)) = supervisor.ask(HasEnded).await
        {
            return ending;
        }
        tokio::time::sleep(POLL_EVERY).await;
    }
}
