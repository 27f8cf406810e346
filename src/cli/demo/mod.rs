//! `fleetup demo`: runs the real daemon against a simulated fleet, with its files in a temporary folder.

mod scenario;

use std::{fs, net::TcpListener, path::Path, time::Duration};

use anyhow::{Context, anyhow};
use jiff::Timestamp;

use self::scenario::{DemoScenario, ExpectedResult};
use super::{
    CliResult,
    args::DemoArgs,
    logging, output,
    progress::ProgressDisplay,
    render::{self, count},
    run::wait_for_completion,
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

/// With more clusters, only totals are printed: the table would push the scenario's events off the screen.
const MAX_TABLE_ROWS: u16 = 50;
const INVENTORY_INTERVAL: Duration = Duration::from_secs(30);
const RELEASE_INTERVAL: Duration = Duration::from_secs(20);

pub async fn demo(mut settings: Settings, args: &DemoArgs) -> CliResult {
    let mut stop = StopSignals::listen_including_hangup()?;
    let interrupted = if args.once { Completion::Waiting } else { Completion::Done };
    let shows_progress = settings.log_format == LogFormat::Text;
    logging::init(settings.log_format, shows_progress);
    let scenario = DemoScenario::new(args.clusters.into());
    let size = count(args.clusters.into(), "cluster");
    output::note(format_args!("This is a simulation: {size} inside this process, upgraded by the real daemon."));
    output::note(scenario.description());

    let folder =
        tempfile::Builder::new().prefix("fleetup-demo-").tempdir().context("cannot make a temporary folder")?;
    let simulation = tokio::select! {
        simulation = sim::fleet::SimFleet::start(scenario.cluster_specs()) => simulation?,
        () = stop.requested() => return Ok(interrupted),
    };
    simulation.write_kubeconfig(&folder.path().join("kubeconfig"))?;
    settings.fleet = folder.path().join("fleet.yaml");
    settings.set_state(&folder.path().join("state"));
    let credentials = HttpCredentials::read(&settings, true).map_err(super::CliError::usage)?;
    fs::write(&settings.fleet, scenario.fleet_file(Timestamp::now()))?;
    let releases = folder.path().join("cart-releases.sh");
    fs::write(&releases, scenario::releases_script(0))?;
    settings.inventory_interval.get_or_insert(INVENTORY_INTERVAL);
    if settings.listen.to_string() == DEFAULT_LISTEN && TcpListener::bind(settings.listen).is_err() {
        settings.listen.set_port(0);
    }

    let prepared = PreparedDaemon::new(&settings, credentials).await?;
    let hints = things_to_try(&scenario, &prepared, &settings, folder.path());
    output::note(&hints);
    let progress = shows_progress.then(ProgressDisplay::start);
    let subscriber = progress.as_ref().map(ProgressDisplay::subscriber);
    let daemon = prepared.start(&settings, settings.load_fleet().await?, subscriber).await?;
    let result = tokio::select! {
        result = run_scenario(&scenario, &daemon, args, &hints, &releases) => result,
        () = stop.requested() => Ok(interrupted),
    };
    daemon.stop().await?;
    if let Some(progress) = progress {
        progress.finish().await;
    }
    result
}

fn things_to_try(scenario: &DemoScenario, prepared: &PreparedDaemon, settings: &Settings, folder: &Path) -> String {
    let url = &prepared.url;
    let folder = folder.display();
    let state = format!("{folder}/state");
    let token =
        if settings.tokens.is_empty() { format!(" (to steer, use the token in {state}/token)") } else { String::new() };
    let cluster = scenario
        .cluster_with(ExpectedResult::Crashes)
        .or(scenario.cluster_with(ExpectedResult::Minor))
        .unwrap_or_default();
    format!(
        "\nWatch it at {url}/{token}\nTo try on the simulated fleet, in another terminal:\n  \
         fleetup status --watch --state {state}\n  \
         fleetup why {cluster} --state {state}\n  \
         fleetup plan -f {folder}/fleet.yaml --state {state}\n  \
         fleetup inventory --server {url}\n  \
         curl {url}/metrics\n  \
         kubectl --kubeconfig {folder}/kubeconfig --context {cluster} -n shop describe pod cart-2\n"
    )
}

async fn wait_until_approval_is_due(daemon: &Daemon) -> anyhow::Result<()> {
    let is_due =
        |wave: &WaveState| wave.phase == WavePhase::WaitingForApproval && wave.needs_approval && !wave.approved;
    while !daemon.state().await?.runs.values().any(|run| run.is_active() && run.waves.iter().any(is_due)) {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

/// Gives the approval that a person would give, and returns the status once the rollouts have ended.
async fn follow_and_approve(daemon: &Daemon) -> anyhow::Result<Status> {
    loop {
        // The approval must not wait for the other rollouts to end.
        let has_ended = tokio::select! {
            _ = wait_for_completion(daemon, true, None) => true,
            due = wait_until_approval_is_due(daemon) => {
                due?;
                false
            }
        };
        let status = Status::of(&daemon.state().await?);
        if has_ended && status.rollouts.iter().all(|rollout| rollout.reason != Reason::WaitingForApproval.to_string()) {
            return Ok(status);
        }
        output::note(
            "The canaries of cart stayed healthy. The demo now approves for you: fleetup approve cart --wave prod",
        );
        tokio::time::sleep(Duration::from_secs(2)).await;
        let flags =
            Flags { wave: Some("prod".into()), reason: Some("the canaries stayed healthy".into()), ..Flags::default() };
        let approve = Command::new(Verb::Approve, Some("cart"), flags, "the demo", Timestamp::now());
        let Some(term) = daemon.term() else { continue };
        if !matches!(term.supervisor.ask(Steer(approve)).await, Ok(Some(Ok(_)))) {
            return Ok(status);
        }
    }
}

/// Publishes one new version of `cart` after another in `file`, and follows each rollout.
async fn keep_releasing(daemon: &Daemon, file: &Path) -> anyhow::Result<()> {
    for release in 1.. {
        tokio::time::sleep(RELEASE_INTERVAL).await;
        let version = scenario::version(release);
        output::note(format_args!("The demo releases cart {version}."));
        // The daemon may be running the script, so the file is replaced as a whole.
        let draft = file.with_extension("new");
        fs::write(&draft, scenario::releases_script(release))?;
        fs::rename(&draft, file)?;
        while daemon.state().await?.runs.get("cart").is_none_or(|run| run.version.as_str() != version) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        follow_and_approve(daemon).await?;
    }
    Ok(())
}

async fn run_scenario(
    scenario: &DemoScenario,
    daemon: &Daemon,
    args: &DemoArgs,
    hints: &str,
    file: &Path,
) -> CliResult {
    let status = follow_and_approve(daemon).await?;
    let text = |status: &Status| match args.clusters {
        ..=MAX_TABLE_ROWS => format!("\n{}\n", render::status(status)),
        _ => {
            let totals = status.rollouts.iter().map(|rollout| format!("{}: {}", rollout.name, render::totals(rollout)));
            totals.collect::<Vec<_>>().join("\n")
        }
    };
    // A failed write is ignored, so that the exit code reports the scenario's result even if stdout is closed.
    output::PROGRESS_BARS.suspend(|| output::result(args.format.output, &status, text)).ok();
    let next = "For your own clusters, run `fleetup init`.";
    match &scenario.unexpected_results(&status)[..] {
        [] => output::note(format_args!("The scenario ended as expected. {next}")),
        unexpected_results if args.once => {
            return Err(anyhow!("the scenario did not end as expected:\n{}", unexpected_results.join("\n")).into());
        }
        _ => output::note(format_args!("The scenario ended differently than described. {next}")),
    }
    if !args.once {
        output::note(format_args!("{hints}The daemon keeps running; Ctrl-C stops it and removes its files."));
        if args.keep_releasing {
            keep_releasing(daemon, file).await?;
        }
        std::future::pending::<()>().await;
    }
    Ok(Completion::Done)
}
