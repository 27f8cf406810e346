//! The command line.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};
use config::ConfigError;
use jiff::Timestamp;

use crate::{config::settings::Settings, schema::scalars::FromText, sim::Faults};

/// Upgrades fleets of Kubernetes clusters, and the workloads on them, safely and unattended.
#[derive(Debug, Parser)]
#[command(name = "fleetup", version)]
#[command(after_help = "Examples:\n  fleetup demo\n  fleetup init\n  fleetup run -f fleet.yaml\n\n\
    Exit codes: 0 done, 1 something failed, 2 bad usage or a bad file, 3 still waiting.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub flags: SettingFlags,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run the daemon
    #[command(after_help = "Examples:\n  fleetup run -f fleet.yaml\n  fleetup run --once --timeout 2h -o json")]
    Run(RunArgs),
    /// Watch the daemon upgrade a simulated fleet; it needs no cluster
    #[command(after_help = "Examples:\n  fleetup demo\n  fleetup demo --once --clusters 200")]
    Demo(DemoArgs),
    /// Write a fleet file for the clusters in your kubeconfig
    #[command(after_help = "Example:\n  fleetup init --kubeconfig ~/.kube/work -f fleet.yaml")]
    Init {
        /// [default: the files that kubectl reads]
        #[arg(long, value_name = "FILE")]
        kubeconfig: Option<PathBuf>,
    },
    /// Check a fleet file, without touching a cluster
    #[command(after_help = "Example:\n  fleetup check -f fleet.yaml")]
    Check(OutputArgs),
    /// Run preflight on every cluster, and forecast when each will start; it writes nothing
    #[command(
        after_help = "Examples:\n  fleetup plan\n  fleetup plan --now 2027-01-11T09:00:00Z --assume-duration 20m -o markdown"
    )]
    Plan(PlanArgs),
    /// Show where every upgrade stands
    #[command(after_help = "Example:\n  fleetup status --watch")]
    Status {
        /// Keep showing it as it changes
        #[arg(long, short)]
        watch: bool,
        #[command(flatten)]
        format: OutputArgs,
    },
    /// Say all that one cluster waits for
    #[command(after_help = "Example:\n  fleetup why prod-eu-1")]
    Why {
        cluster: String,
        #[command(flatten)]
        format: OutputArgs,
    },
    /// List attempts, versions seen and events
    #[command(after_help = "Example:\n  fleetup history --cluster prod-eu-1 --limit 20")]
    History(HistoryArgs),
    /// Let nothing more start, and stop upgrades before their next pod
    #[command(after_help = "Examples:\n  fleetup pause bookies --reason 'incident 4711'\n  fleetup pause --all")]
    Pause(PauseArgs),
    /// Lift a pause, or go on in spite of failures
    #[command(after_help = "Examples:\n  fleetup resume bookies\n  fleetup resume bookies --accept-failures")]
    Resume {
        #[command(flatten)]
        scope: PauseArgs,
        /// Also lift a halt: the run's failures so far no longer count against maxFailures
        #[arg(long, conflicts_with = "all")]
        accept_failures: bool,
    },
    /// Let a wave start, or pass with no canary
    #[command(after_help = "Example:\n  fleetup approve bookies --wave prod --version 4.17.1")]
    Approve {
        rollout: String,
        #[arg(long)]
        wave: String,
        /// Let the wave past NoCanary, though no cluster has proven the version
        #[arg(long)]
        without_canary: bool,
        #[command(flatten)]
        steer: SteerArgs,
    },
    /// End a run for good, and stop its upgrades before their next pod
    #[command(after_help = "Example:\n  fleetup abort bookies --reason 'withdrawn upstream'")]
    Abort {
        rollout: String,
        #[command(flatten)]
        steer: SteerArgs,
    },
    /// Try failed or skipped upgrades again, or a version that failed in an earlier run
    #[command(after_help = "Example:\n  fleetup retry bookies --cluster dev-1 --allow-unhealthy")]
    Retry {
        #[command(flatten)]
        scope: ScopeArgs,
        /// For one attempt, health is no condition, and unready pods are replaced first
        #[arg(long)]
        allow_unhealthy: bool,
    },
    /// Leave out upgrades that have not started, have failed, or are unhealthy or unreachable since
    #[command(after_help = "Example:\n  fleetup skip bookies --cluster lab-3 --reason 'being rebuilt'")]
    Skip(ScopeArgs),
    /// Take clusters back to the version that they had
    #[command(
        after_help = "Examples:\n  fleetup rollback bookies --all-clusters\n  fleetup rollback bookies --cluster dev-1 --to 4.16.0 --now"
    )]
    Rollback {
        #[command(flatten)]
        scope: ScopeArgs,
        /// Healthy clusters wait for no window or freeze either
        #[arg(long)]
        now: bool,
        /// Go to this version, which the target must have run before [default: the one before this run]
        #[arg(long, value_name = "VERSION")]
        to: Option<String>,
    },
    /// Print the least permissions that the fleet file needs in a cluster
    #[command(after_help = "Example:\n  fleetup rbac --cluster prod-1 | kubectl --context prod-1 apply -f -")]
    Rbac(RbacArgs),
    /// Back up the store, restore it, or move it to PostgreSQL
    #[command(subcommand)]
    #[command(
        after_help = "Examples:\n  fleetup state export backup.jsonl\n  fleetup state import backup.jsonl --state restored"
    )]
    State(StateCommand),
    /// How the daemon runs a `command` driver's program
    #[command(hide = true)]
    Attend { order: String },
    /// Exit with 0 if the daemon is ready; for a container's health check
    #[command(after_help = "Example:\n  fleetup health --listen 0.0.0.0:9480")]
    Health,
    /// Print the fleet file's JSON Schema
    #[command(after_help = "Example:\n  fleetup schema > .fleet.schema.json")]
    Schema,
    /// Print completions for a shell
    #[command(after_help = "Example:\n  source <(fleetup completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Serve simulated clusters over TLS, with no daemon
    #[command(after_help = "Example:\n  fleetup simulate --kubeconfig sim.yaml --faults '{\"crashing\": [\"2.0.0\"]}'")]
    Simulate(SimulateArgs),
}

#[derive(Debug, Subcommand)]
pub enum StateCommand {
    /// Write all of the store; a daemon may be running
    #[command(after_help = "Example:\n  fleetup state export | gzip > backup.jsonl.gz")]
    Export {
        /// A new file, or - for stdout
        #[arg(default_value = "-")]
        file: PathBuf,
    },
    /// Fill a new store from an export
    #[command(after_help = "Example:\n  fleetup state import backup.jsonl --state postgres://fleetup@db/fleetup")]
    Import {
        /// The export, or - for stdin
        #[arg(default_value = "-")]
        file: PathBuf,
    },
}

#[derive(Debug, Args)]
pub struct SteerArgs {
    /// Why, for the history
    #[arg(long)]
    pub reason: Option<String>,
    /// Refuse unless the rollout is at this version
    #[arg(long)]
    pub version: Option<String>,
    #[command(flatten)]
    pub format: OutputArgs,
}

#[derive(Debug, Args)]
pub struct PauseArgs {
    #[arg(required_unless_present = "all")]
    pub rollout: Option<String>,
    /// The kill switch: every rollout, and automatic rollbacks too
    #[arg(long, conflicts_with = "rollout")]
    all: bool,
    #[command(flatten)]
    pub steer: SteerArgs,
}

#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct ScopeArgs {
    pub rollout: String,
    /// One cluster
    #[arg(long, group = "which")]
    pub cluster: Option<String>,
    /// One target of that cluster
    #[arg(long, requires = "cluster")]
    pub target: Option<String>,
    /// Every cluster of one wave
    #[arg(long, group = "which")]
    pub wave: Option<String>,
    /// Every cluster
    #[arg(long, group = "which")]
    pub all_clusters: bool,
    #[command(flatten)]
    pub steer: SteerArgs,
}

#[derive(Debug, Args)]
pub struct PlanArgs {
    /// Forecast from this time, such as 2027-01-12T22:00:00Z
    #[arg(long, value_name = "TIME", value_parser = Timestamp::from_text)]
    pub now: Option<Timestamp>,
    /// How long one upgrade takes [default: as in the history, else 10m]
    #[arg(long, value_name = "DURATION", value_parser = Duration::from_text)]
    pub assume_duration: Option<Duration>,
    /// How to print the plan
    #[arg(long, short, value_enum, default_value_t)]
    pub output: PlanOutput,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum PlanOutput {
    #[default]
    #[value(alias = "table")]
    Text,
    Json,
    Markdown,
}

#[derive(Debug, Args)]
pub struct RbacArgs {
    /// The cluster to print them for; needed if not all need the same
    #[arg(long)]
    pub cluster: Option<String>,
    /// The ServiceAccount to create and grant them to
    #[arg(long, value_name = "NAMESPACE:NAME", default_value = "kube-system:fleetup")]
    pub service_account: String,
    /// Grant them to this user instead
    #[arg(long, conflicts_with = "service_account")]
    pub user: Option<String>,
}

#[derive(Debug, Args)]
pub struct DemoArgs {
    /// How many clusters to simulate
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub clusters: u16,
    /// After the story, release one version after another
    #[arg(long, conflicts_with = "once")]
    pub keep_releasing: bool,
    /// End with the story: exit 0 if it went as told
    #[arg(long)]
    pub once: bool,
    #[command(flatten)]
    pub format: OutputArgs,
}

#[derive(Debug, Args)]
pub struct SimulateArgs {
    /// The kubeconfig to write. It must not exist, and is removed at the end
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: PathBuf,
    /// How many clusters to simulate
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub clusters: u16,
    /// What is wrong with every cluster at the start
    #[arg(long, value_name = "JSON", default_value = "{}")]
    pub faults: Faults,
    /// Makes each an OpenShift cluster on 4.18.10, too
    #[arg(long)]
    pub openshift: bool,
}

#[derive(Debug, Args)]
pub struct RunArgs {
    /// Show progress, and end when nothing more can happen without a person
    #[arg(long)]
    pub once: bool,
    /// After this long start nothing more, finish what is in flight, and end
    #[arg(long, value_name = "DURATION", value_parser = Duration::from_text)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub format: OutputArgs,
}

#[derive(Debug, Args)]
pub struct HistoryArgs {
    /// Only this cluster
    #[arg(long)]
    pub cluster: Option<String>,
    /// Only this rollout
    #[arg(long)]
    pub rollout: Option<String>,
    /// The latest so many of each kind [default: 50]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub limit: Option<u32>,
    #[command(flatten)]
    pub format: OutputArgs,
}

#[derive(Clone, Copy, Debug, Args)]
pub struct OutputArgs {
    /// How to print the result
    #[arg(long, short, value_enum, default_value_t)]
    pub output: OutputFormat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum OutputFormat {
    #[default]
    #[value(alias = "table")]
    Text,
    Json,
}

/// Each is also a key of the settings file, and a `FLEETUP_*` variable.
#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Settings (also FLEETUP_* variables)")]
pub struct SettingFlags {
    /// A TOML file of settings
    #[arg(long, global = true, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// The fleet file, or a folder of them [default: fleet.yaml]
    #[arg(long, short, global = true, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    fleet: Option<String>,
    /// Also read the subfolders of that folder, except those that start with . or _
    #[arg(long, global = true)]
    recursive: bool,
    /// The store: a folder, or a postgres:// URL [default: .fleetup]
    #[arg(long, global = true, value_name = "FOLDER|URL", value_hint = ValueHint::DirPath)]
    state: Option<String>,
    /// How long history is kept [default: 90d]
    #[arg(long, global = true, value_name = "DURATION")]
    retention: Option<String>,
    /// Where the daemon serves metrics and its API [default: 127.0.0.1:9480]
    #[arg(long, global = true, value_name = "ADDRESS")]
    listen: Option<String>,
    /// Take tokens over plain HTTP from any address, since a proxy in front ends TLS
    #[arg(long, global = true)]
    behind_tls_proxy: bool,
    /// How often an idle cluster is looked at [default: 60s]
    #[arg(long, global = true, value_name = "DURATION")]
    probe_interval: Option<String>,
    /// How to write logs [default: text]
    #[arg(long, global = true, value_parser = ["text", "json"], value_name = "FORMAT")]
    log_format: Option<String>,
    /// The daemon to ask, and no other
    #[arg(long, global = true, value_name = "URL")]
    server: Option<String>,
    /// A file with the token to ask it with
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    token_file: Option<String>,
    /// The only authorities to trust for --server, in PEM
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    ca_file: Option<String>,
}

impl SettingFlags {
    pub fn name_files(&self) -> bool {
        self.fleet.is_some() || self.state.is_some()
    }

    pub fn load(&self) -> Result<Settings, ConfigError> {
        let [recursive, behind_tls_proxy] =
            [self.recursive, self.behind_tls_proxy].map(|is_given| is_given.then(|| "true".to_owned()));
        let flags = [
            ("fleet", &self.fleet),
            ("recursive", &recursive),
            ("behind_tls_proxy", &behind_tls_proxy),
            ("state", &self.state),
            ("retention", &self.retention),
            ("listen", &self.listen),
            ("probe_interval", &self.probe_interval),
            ("log_format", &self.log_format),
            ("server", &self.server),
            ("token_file", &self.token_file),
            ("ca_file", &self.ca_file),
        ];
        Settings::load(self.settings.as_deref(), &flags.map(|(key, value)| (key, value.as_deref())))
    }
}
