//! `fleetup demo`: the daemon, as `run` starts it, on a simulated fleet in a temporary folder.

mod scenario;

use std::{fs, net::TcpListener, path::Path, time::Duration};

use anyhow::{Context, anyhow};
use jiff::Timestamp;

use self::scenario::{Part, Story};
use super::{
    CliResult,
    args::DemoArgs,
    logging, output,
    progress::ProgressDisplay,
    render::{self, count},
    run::until_end,
    signals::StopSignals,
};
use crate::{
    actors::supervisor::Steer,
    api::status::Status,
    config::settings::{DEFAULT_LISTEN, LogFormat, Settings},
    daemon::{Daemon, HttpCredentials, PreparedDaemon},
    domain::{
        forecast::completion::Completion,
        run::{WavePhase, WaveState},
        steering::{Command, Flags, Verb},
        types::wait::Reason,
    },
    sim,
};

/// A longer table would push the story off the screen.
const MAX_ROWS: u16 = 50;
const BETWEEN_RELEASES: Duration = Duration::from_secs(20);

pub async fn demo(mut settings: Settings, args: &DemoArgs) -> CliResult {
    let mut stop = StopSignals::listen_also_for_hangups()?;
    let interrupted = if args.once { Completion::Waiting } else { Completion::Done };
    let shows_progress = settings.log_format == LogFormat::Text;
    logging::init(settings.log_format, shows_progress);
    let story = Story::new(args.clusters.into());
    let size = count(args.clusters.into(), "cluster");
    output::note(format_args!("This is a simulation: {size} inside this process, upgraded by the real daemon."));
    output::note(story.told());

    let folder =
        tempfile::Builder::new().prefix("fleetup-demo-").tempdir().context("cannot make a temporary folder")?;
    let simulation = tokio::select! {
        simulation = sim::fleet::SimFleet::start(story.blueprints()) => simulation?,
        () = stop.requested() => return Ok(interrupted),
    };
    simulation.write_kubeconfig(&folder.path().join("kubeconfig"))?;
    settings.fleet = folder.path().join("fleet.yaml");
    settings.set_state(&folder.path().join("state"));
    let keys = HttpCredentials::read(&settings, true).map_err(super::CliError::usage)?;
    fs::write(&settings.fleet, story.fleet_file(0, Timestamp::now()))?;
    if settings.listen.to_string() == DEFAULT_LISTEN && TcpListener::bind(settings.listen).is_err() {
        settings.listen.set_port(0);
    }

    let prepared = PreparedDaemon::new(&settings, keys).await?;
    let hints = things_to_try(&story, &prepared, &settings, folder.path());
    output::note(&hints);
    let progress = shows_progress.then(ProgressDisplay::start);
    let audience = progress.as_ref().map(ProgressDisplay::audience);
    let daemon = prepared.start(&settings, settings.load_fleet().await?, audience).await?;
    let outcome = tokio::select! {
        outcome = play(&story, &daemon, args, &hints, &settings.fleet) => outcome,
        () = stop.requested() => Ok(interrupted),
    };
    daemon.stop().await?;
    if let Some(progress) = progress {
        progress.finish().await;
    }
    outcome
}

fn things_to_try(story: &Story, prepared: &PreparedDaemon, settings: &Settings, folder: &Path) -> String {
    let (url, folder, state) = (&prepared.url, folder.display(), format!("{}/state", folder.display()));
    let token =
        if settings.tokens.is_empty() { format!(" (to steer, use the token in {state}/token)") } else { String::new() };
    let cluster = story.who(Part::Crashes).or(story.who(Part::Minor)).unwrap_or_default();
    format!(
        "\nWatch it at {url}/{token}\nTo try on the simulated fleet, in another terminal:\n  \
         fleetup status --watch --state {state}\n  \
         fleetup why {cluster} --state {state}\n  \
         fleetup plan -f {folder}/fleet.yaml --state {state}\n  \
         curl {url}/metrics\n  \
         kubectl --kubeconfig {folder}/kubeconfig --context {cluster} -n shop describe pod cart-2\n"
    )
}

async fn until_approval_is_due(daemon: &Daemon) -> anyhow::Result<()> {
    let is_due =
        |wave: &WaveState| wave.phase == WavePhase::WaitingForApproval && wave.needs_approval && !wave.approved;
    while !daemon.state().await?.runs.values().any(|run| run.is_active() && run.waves.iter().any(is_due)) {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

/// Plays the person who gives the approval, and returns how things ended.
async fn follow(daemon: &Daemon) -> anyhow::Result<Status> {
    loop {
        // The approval must not wait for the other rollouts to end.
        let has_ended = tokio::select! {
            _ = until_end(daemon, true, None) => true,
            due = until_approval_is_due(daemon) => {
                due?;
                false
            }
        };
        let status = Status::of(&daemon.state().await?);
        if has_ended && status.rollouts.iter().all(|rollout| rollout.reason != Reason::WaitingForApproval.to_string()) {
            return Ok(status);
        }
        output::note("The canaries of cart have held. The demo now plays you: fleetup approve cart --wave prod");
        tokio::time::sleep(Duration::from_secs(2)).await;
        let flags =
            Flags { wave: Some("prod".into()), reason: Some("the canaries have held".into()), ..Flags::default() };
        let approve = Command::new(Verb::Approve, Some("cart"), flags, "the demo", Timestamp::now());
        let Some(term) = daemon.term() else { continue };
        if !matches!(term.supervisor.ask(Steer(approve)).await, Ok(Some(Ok(_)))) {
            return Ok(status);
        }
    }
}

async fn play(story: &Story, daemon: &Daemon, args: &DemoArgs, hints: &str, file: &Path) -> CliResult {
    let status = follow(daemon).await?;
    let text = |status: &Status| match args.clusters {
        ..=MAX_ROWS => format!("\n{}\n", render::status(status)),
        _ => {
            let totals = status.rollouts.iter().map(|rollout| format!("{}: {}", rollout.name, render::totals(rollout)));
            totals.collect::<Vec<_>>().join("\n")
        }
    };
    // The verdict does not depend on anyone reading this.
    output::BARS.suspend(|| output::result(args.format.output, &status, text)).ok();
    let next = "For your own clusters, run `fleetup init`.";
    match &story.surprises(&status)[..] {
        [] => output::note(format_args!("The story went as told. {next}")),
        surprises if args.once => return Err(anyhow!("the story did not go as told:\n{}", surprises.join("\n")).into()),
        _ => output::note(format_args!("The story took another turn. {next}")),
    }
    if !args.once {
        output::note(format_args!("{hints}The daemon keeps running; Ctrl-C ends it and removes its files."));
        for release in (1..).take_while(|_| args.keep_releasing) {
            tokio::time::sleep(BETWEEN_RELEASES).await;
            output::note(format_args!("The demo releases cart {}.", scenario::version(release)));
            fs::write(file, story.fleet_file(release, Timestamp::now()))?;
            while daemon
                .state()
                .await?
                .runs
                .get("cart")
                .is_none_or(|run| run.version.as_str() != scenario::version(release))
            {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            follow(daemon).await?;
        }
        std::future::pending::<()>().await;
    }
    Ok(Completion::Done)
}
