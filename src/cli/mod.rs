//! The command line. Results go to stdout; progress, notes and logs go to stderr.

mod args;
mod check;
mod choices;
mod client;
mod demo;
mod diff;
mod init;
mod inventory;
mod logging;
mod login;
mod output;
mod plan;
mod progress;
mod rbac;
mod read;
mod render;
mod report;
mod run;
mod saved_sign_in;
mod signals;
mod simulate;
mod source;
mod state;
mod steer;

use std::{io, process::ExitCode};

use clap::{CommandFactory, Parser};
use config::ConfigError;

use self::args::{Cli, CliCommand, SettingFlags, StateCommand, UpgradeScopeArgs};
use crate::{
    config::settings::Settings,
    domain::{
        forecast::completion::Completion,
        steering::{Flags, Verb},
    },
};

/// Why a command failed, which decides the exit code.
enum CliError {
    /// Bad usage or an invalid file: exit code 2.
    Usage(anyhow::Error),
    /// Any other failure: exit code 1.
    Other(anyhow::Error),
}

impl CliError {
    fn usage(error: impl Into<anyhow::Error>) -> Self {
        Self::Usage(error.into())
    }
}

impl<E: Into<anyhow::Error>> From<E> for CliError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

/// How a command ended. Each variant of `Completion` and of [`CliError`] has its exit code in [`main`].
type CliResult = Result<Completion, CliError>;

/// Parses the command line, runs the command, and returns its exit code.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    // Only test builds have fail points.
    let _scenario = fail::has_failpoints().then(fail::FailScenario::setup);
    crate::util::tls::install_crypto_provider();
    let system = actix::System::new();
    let result = system.block_on(dispatch(cli));
    // The runtime is leaked, because dropping it would wait for a file read that may hang on a dead mount.
    std::mem::forget(system);
    crate::clients::git::remove_clones();

    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    let (code, error) = match result {
        Ok(Completion::Done) => (0, None),
        Ok(Completion::Failed) => (1, None),
        Ok(Completion::Waiting) => (3, None),
        Err(CliError::Other(error)) if error.downcast_ref().is_some_and(is_closed_pipe) => (0, None),
        Err(CliError::Other(error)) => (1, Some(error)),
        Err(CliError::Usage(error)) => (2, Some(error)),
    };
    if let Some(error) = error {
        for line in format!("{error:#}").lines() {
            output::note(format_args!("error: {line}"));
        }
    }
    ExitCode::from(code)
}

fn load_settings(flags: &SettingFlags) -> Result<Settings, CliError> {
    let settings = flags.load().map_err(|error| match error {
        ConfigError::At { error, origin, key: Some(key) } => {
            let origin = origin.map(|origin| format!(" in {origin}")).unwrap_or_default();
            CliError::usage(anyhow::anyhow!("the setting `{key}`{origin}: {error}"))
        }
        other => CliError::usage(anyhow::anyhow!("settings: {other}")),
    })?;
    let client_secret = settings.oidc.as_ref().and_then(|oidc| oidc.client_secret_env.clone());
    crate::exec::withhold_variables(
        settings.tokens.iter().filter_map(|token| token.env.clone()).chain(client_secret).collect(),
    );
    crate::exec::limit::set_max_programs(settings.max_programs);
    Ok(settings)
}

async fn dispatch(Cli { command, flags }: Cli) -> CliResult {
    let settings = || load_settings(&flags);
    let steer_upgrades =
        async |verb, UpgradeScopeArgs { rollout, cluster, target, wave, all_clusters, steer }, options| {
            let flags = Flags { cluster, target, wave, all_clusters, ..options };
            steer::steer(&settings()?, verb, Some(&rollout), flags, steer).await
        };
    match command {
        // Only the flag counts, because a `server` in the settings is there for the steering commands.
        CliCommand::Plan(args) => match &flags.server {
            Some(server) => plan::plan_on_server(server, &settings()?, &args).await,
            None => plan::plan(&settings()?, &args).await,
        },
        CliCommand::Diff(args) => diff::diff(&settings()?, &args).await,
        CliCommand::Pause(args) => {
            steer::steer(&settings()?, Verb::Pause, args.rollout.as_deref(), Flags::default(), args.steer).await
        }
        CliCommand::Resume { scope, accept_failures } => {
            let flags = Flags { accept_failures, ..Flags::default() };
            steer::steer(&settings()?, Verb::Resume, scope.rollout.as_deref(), flags, scope.steer).await
        }
        CliCommand::Abort { rollout, steer } => {
            steer::steer(&settings()?, Verb::Abort, Some(&rollout), Flags::default(), steer).await
        }
        CliCommand::Approve { rollout, wave, without_canary, steer } => {
            let flags = Flags { wave: Some(wave), without_canary, ..Flags::default() };
            steer::steer(&settings()?, Verb::Approve, Some(&rollout), flags, steer).await
        }
        CliCommand::Retry { scope, allow_unhealthy } => {
            steer_upgrades(Verb::Retry, scope, Flags { allow_unhealthy, ..Flags::default() }).await
        }
        CliCommand::Skip(scope) => steer_upgrades(Verb::Skip, scope, Flags::default()).await,
        CliCommand::Rollback { scope, now, to } => {
            steer_upgrades(Verb::Rollback, scope, Flags { now, to, ..Flags::default() }).await
        }
        CliCommand::Run(args) => run::run(&settings()?, &args).await,
        CliCommand::Demo(_) if flags.has_fleet_or_state() => {
            Err(CliError::usage(anyhow::anyhow!("the demo has its own fleet file and state; leave out -f and --state")))
        }
        CliCommand::Demo(args) => demo::demo(settings()?, &args).await,
        CliCommand::Init { kubeconfig, from_inventory } => {
            init::init(&settings()?, kubeconfig.as_deref(), from_inventory).await
        }
        CliCommand::Inventory(args) => inventory::inventory(&settings()?, &args).await,
        CliCommand::Rbac(args) => rbac::rbac(&settings()?, &args).await,
        CliCommand::State(StateCommand::Export { file }) => state::export(&settings()?, &file).await,
        CliCommand::State(StateCommand::Import { file }) => state::import(&settings()?, &file).await,
        CliCommand::Shim { request } => {
            crate::exec::shim::attend(&request)?;
            Ok(Completion::Done)
        }
        CliCommand::Health => read::health(&settings()?).await,
        CliCommand::Schema => {
            output::print(init::schema())?;
            Ok(Completion::Done)
        }
        CliCommand::Completions { shell } => {
            // clap panics when a write fails, so the script is written to a buffer first.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fleetup", &mut script);
            output::print(String::from_utf8_lossy(&script))?;
            Ok(Completion::Done)
        }
        CliCommand::Simulate(args) => simulate::simulate(args).await,
        CliCommand::Check(format) => check::check(&settings()?, format.output).await,
        CliCommand::Status(args) => read::status(&settings()?, &args).await,
        CliCommand::Why { cluster, since, format } => read::why(&settings()?, &cluster, since, format.output).await,
        CliCommand::Report(args) => report::report(&settings()?, args).await,
        CliCommand::Login { no_browser } => login::login(&settings()?, no_browser).await,
        CliCommand::Logout { person } => login::logout(&settings()?, person.as_deref()).await,
        CliCommand::History(args) => read::history(&settings()?, args).await,
    }
}
