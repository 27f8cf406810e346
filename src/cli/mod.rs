//! The commands. Results go to stdout; progress, notes and logs go to stderr.

mod args;
mod check;
mod demo;
mod init;
mod logging;
mod output;
mod plan;
mod progress;
mod rbac;
mod read;
mod render;
mod run;
mod signals;
mod simulate;
mod source;
mod state;
mod steer;

use std::{io, process::ExitCode};

use clap::{CommandFactory, Parser};
use config::ConfigError;

use self::args::{Cli, Command, ScopeArgs, SettingFlags, StateCommand};
use crate::{
    config::settings::Settings,
    domain::{
        forecast::completion::Completion,
        steering::{Flags, Verb},
    },
};

enum CliError {
    /// Bad usage or a bad file.
    Usage(anyhow::Error),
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

type CliResult = Result<Completion, CliError>;

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    // Only test builds have fail points.
    let _scenario = fail::has_failpoints().then(fail::FailScenario::setup);
    crate::util::tls::install_crypto_provider();
    let system = actix::System::new();
    let outcome = system.block_on(dispatch(cli));
    // Dropping the runtime would wait for any read that hangs on a dead mount.
    std::mem::forget(system);

    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    let (code, error) = match outcome {
        Ok(Completion::Done) => (0, None),
        Ok(Completion::Failed) => (1, None),
        Ok(Completion::Waiting) => (3, None),
        Err(CliError::Other(error)) if error.downcast_ref().is_some_and(is_closed_pipe) => (0, None),
        Err(CliError::Other(error)) => (1, Some(error)),
        Err(CliError::Usage(error)) => (2, Some(error)),
    };
    if let Some(error) = error {
        format!("{error:#}").lines().for_each(|line| output::note(format_args!("error: {line}")));
    }
    ExitCode::from(code)
}

fn settings(flags: &SettingFlags) -> Result<Settings, CliError> {
    let settings = flags.load().map_err(|error| match error {
        ConfigError::At { error, origin, key: Some(key) } => {
            let origin = origin.map(|origin| format!(" in {origin}")).unwrap_or_default();
            CliError::usage(anyhow::anyhow!("the setting `{key}`{origin}: {error}"))
        }
        other => CliError::usage(anyhow::anyhow!("settings: {other}")),
    })?;
    crate::exec::withhold_variables(settings.tokens.iter().filter_map(|token| token.env.clone()).collect());
    Ok(settings)
}

async fn dispatch(Cli { command, flags }: Cli) -> CliResult {
    let settings = || settings(&flags);
    let scoped = async |verb, ScopeArgs { rollout, cluster, target, wave, all_clusters, steer }, options| {
        let flags = Flags { cluster, target, wave, all_clusters, ..options };
        steer::steer(&settings()?, verb, Some(&rollout), flags, steer).await
    };
    match command {
        Command::Plan(args) => plan::plan(&settings()?, &args).await,
        Command::Pause(args) => {
            steer::steer(&settings()?, Verb::Pause, args.rollout.as_deref(), Flags::default(), args.steer).await
        }
        Command::Resume { scope, accept_failures } => {
            let flags = Flags { accept_failures, ..Flags::default() };
            steer::steer(&settings()?, Verb::Resume, scope.rollout.as_deref(), flags, scope.steer).await
        }
        Command::Abort { rollout, steer } => {
            steer::steer(&settings()?, Verb::Abort, Some(&rollout), Flags::default(), steer).await
        }
        Command::Approve { rollout, wave, without_canary, steer } => {
            let flags = Flags { wave: Some(wave), without_canary, ..Flags::default() };
            steer::steer(&settings()?, Verb::Approve, Some(&rollout), flags, steer).await
        }
        Command::Retry { scope, allow_unhealthy } => {
            scoped(Verb::Retry, scope, Flags { allow_unhealthy, ..Flags::default() }).await
        }
        Command::Skip(scope) => scoped(Verb::Skip, scope, Flags::default()).await,
        Command::Rollback { scope, now, to } => {
            scoped(Verb::Rollback, scope, Flags { now, to, ..Flags::default() }).await
        }
        Command::Run(args) => run::run(&settings()?, &args).await,
        Command::Demo(_) if flags.name_files() => {
            Err(CliError::usage(anyhow::anyhow!("the demo has its own fleet file and state; leave out -f and --state")))
        }
        Command::Demo(args) => demo::demo(settings()?, &args).await,
        Command::Init { kubeconfig } => init::init(&settings()?, kubeconfig.as_deref()),
        Command::Rbac(args) => rbac::rbac(&settings()?, &args).await,
        Command::State(StateCommand::Export { file }) => state::export(&settings()?, &file).await,
        Command::State(StateCommand::Import { file }) => state::import(&settings()?, &file).await,
        Command::Attend { order } => crate::exec::shim::attend(&order).map(|()| Ok(Completion::Done))?,
        Command::Health => read::health(&settings()?).await,
        Command::Schema => output::print(init::schema()).map(|()| Ok(Completion::Done))?,
        Command::Completions { shell } => {
            // clap panics when it cannot write, so it gets a buffer.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fleetup", &mut script);
            output::print(String::from_utf8_lossy(&script)).map(|()| Ok(Completion::Done))?
        }
        Command::Simulate(args) => simulate::simulate(args).await,
        Command::Check(format) => check::check(&settings()?, format.output).await,
        Command::Status { watch, format } => read::status(&settings()?, watch, format.output).await,
        Command::Why { cluster, format } => read::why(&settings()?, &cluster, format.output).await,
        Command::History(args) => read::history(&settings()?, args).await,
    }
}
