//! `fleetup demo`: the daemon, as `run` starts it, on a simulated fleet in a temporary folder.

mod story;

use std::{fs, net::TcpListener, path::Path};

use anyhow::{Context, anyhow};

use self::story::{Part, Story};
use super::{
    Outcome,
    args::{DemoArgs, Output},
    logging, output,
    progress::Progress,
    render::{self, count},
    run::until_end,
    signals::Stop,
};
use crate::{
    config::{
        self,
        settings::{DEFAULT_LISTEN, LogFormat, Settings},
    },
    daemon::{Daemon, Prepared},
    domain::{outlook::Ending, status::Status},
    http::access,
    sim,
    store::journal::Journal,
};

/// A longer table would push the story off the screen.
const MAX_ROWS: u16 = 50;

pub async fn demo(mut settings: Settings, args: &DemoArgs) -> Outcome {
    let mut stop = Stop::listen_also_for_hangups()?;
    let interrupted = if args.once { Ending::Waiting } else { Ending::Done };
    let tokens = settings.tokens.iter().map(access::secret).collect::<Result<_, _>>().map_err(super::Failure::usage)?;
    let shows_progress = settings.log_format == LogFormat::Text;
    logging::init(settings.log_format, shows_progress);
    let story = Story::new(args.clusters.into());
    let size = count(args.clusters.into(), "cluster");
    output::note(format_args!("This is a simulation: {size} inside this process, upgraded by the real daemon."));
    output::note(story.told());

    let folder =
        tempfile::Builder::new().prefix("fleetup-demo-").tempdir().context("cannot make a temporary folder")?;
    let simulation = tokio::select! {
        simulation = sim::fleet::Fleet::start(story.blueprints()) => simulation?,
        () = stop.requested() => return Ok(interrupted),
    };
    simulation.write_kubeconfig(&folder.path().join("kubeconfig"))?;
    settings.fleet = folder.path().join("fleet.yaml");
    settings.set_state(folder.path().join("state"));
    fs::write(&settings.fleet, story.fleet_file())?;
    if settings.listen.to_string() == DEFAULT_LISTEN && TcpListener::bind(settings.listen).is_err() {
        settings.listen.set_port(0);
    }

    let prepared = Prepared::new(&settings, tokens).await?;
    output::note(things_to_try(&story, &prepared, &settings, folder.path()));
    let journal = prepared.journal.clone();
    let progress = if shows_progress { Some(Progress::follow(&journal).await?) } else { None };
    let daemon = prepared.start(&settings, config::load(&settings.fleet)?).await?;
    let outcome = tokio::select! {
        outcome = play(&story, &daemon, &journal, args) => outcome,
        () = stop.requested() => Ok(interrupted),
    };
    daemon.stop().await?;
    if let Some(progress) = progress {
        progress.finish().await;
    }
    outcome
}

fn things_to_try(story: &Story, prepared: &Prepared, settings: &Settings, folder: &Path) -> String {
    let (address, folder) = (prepared.address, folder.display());
    let cluster = story.who(Part::Crashes).or(story.who(Part::Minor)).unwrap_or_default();
    let daemon = match settings.listen.ip().is_loopback() {
        true => format!("--server {address}"),
        false => format!("--state {}", settings.state().display()),
    };
    format!(
        "\nMeanwhile, in another terminal:\n  \
         fleetup status --watch {daemon}\n  \
         fleetup why {cluster} {daemon}\n  \
         curl http://{address}/metrics\n  \
         kubectl --kubeconfig {folder}/kubeconfig --context {cluster} get pods -n shop\n  \
         $EDITOR {folder}/fleet.yaml\n"
    )
}

async fn play(story: &Story, daemon: &Daemon, journal: &Journal, args: &DemoArgs) -> Outcome {
    until_end(&daemon.supervisor.link, true, None).await;
    let status = Status::of(&journal.state(None).await?);
    if args.format.output == Output::Json || args.clusters <= MAX_ROWS {
        output::BARS
            .suspend(|| output::result(args.format.output, &status, |it| format!("\n{}\n", render::status(it))))?;
    }
    let next = "For your own clusters, run `fleetup init`.";
    match &story.surprises(&status)[..] {
        [] => output::note(format_args!("The story went as told. {next}")),
        surprises if args.once => return Err(anyhow!("the story did not go as told:\n{}", surprises.join("\n")).into()),
        _ => output::note(format_args!("The story took another turn. {next}")),
    }
    if !args.once {
        output::note("The daemon keeps running; Ctrl-C ends it and removes its files.");
        std::future::pending::<()>().await;
    }
    Ok(Ending::Done)
}
