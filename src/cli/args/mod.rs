//! The command line's subcommands and flags. The doc comments on variants and fields are the `--help` texts.
//!
//! To add a steering verb, follow the list in `src/domain/steering/mod.rs`.

mod read;
mod settings;
mod steer;

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum};
use jiff::Timestamp;

pub use self::{
    read::{HistoryArgs, ReportArgs, StatusArgs},
    settings::SettingFlags,
    steer::{PauseArgs, SteerArgs, UpgradeScopeArgs},
};
use crate::{api::period::parse_bound, schema::scalars::FromText, sim::Faults};

const AFTER_HELP: &str = "Examples:\n  fleetup demo\n  fleetup init\n  fleetup run -f fleet.yaml\n\n\
    Exit codes: 0 done, 1 something failed, 2 bad usage or a bad file, 3 still waiting.";

/// Upgrades fleets of Kubernetes clusters, and the workloads on them, safely and unattended.
#[derive(Debug, Parser)]
#[command(name = "fleetup", version, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: CliCommand,
    #[command(flatten)]
    pub flags: SettingFlags,
}

/// The subcommands.
#[derive(Debug, Subcommand)]
pub enum CliCommand {
    /// Run the daemon
    #[command(after_help = "Examples:\n  fleetup run -f fleet.yaml\n  fleetup run --once --timeout 2h -o json")]
    Run(RunArgs),
    /// Watch the daemon upgrade a simulated fleet; no real cluster is needed
    #[command(after_help = "Examples:\n  fleetup demo\n  fleetup demo --once --clusters 200")]
    Demo(DemoArgs),
    /// Write a fleet file for the clusters in your kubeconfig
    #[command(after_help = "Example:\n  fleetup init --kubeconfig ~/.kube/work -f fleet.yaml")]
    Init {
        /// The kubeconfig to read [default: the files that kubectl reads]
        #[arg(long, value_name = "FILE")]
        kubeconfig: Option<PathBuf>,
        /// Read the clusters, and write a paused rollout for each workload that is found
        #[arg(long)]
        from_inventory: bool,
    },
    /// List what runs in each cluster, and when its Kubernetes goes out of support; this only reads
    #[command(after_help = "Examples:\n  fleetup inventory\n  fleetup inventory -l env=prod -o csv > fleet.csv")]
    Inventory(InventoryArgs),
    /// Validate a fleet file, without contacting any cluster
    #[command(after_help = "Example:\n  fleetup check -f fleet.yaml")]
    Check(OutputArgs),
    /// Run preflight on every cluster and forecast the upgrades, without changing anything
    #[command(
        after_help = "Examples:\n  fleetup plan\n  fleetup plan --now 2027-01-11T09:00:00Z --assume-duration 20m -o markdown"
    )]
    Plan(PlanArgs),
    /// Say what an edit of the fleet file changes, with weakened guards first; this contacts nothing
    #[command(after_help = "Example:\n  fleetup diff main/fleet.yaml fleet.yaml -o markdown")]
    Diff(DiffArgs),
    /// Show the phase of every upgrade
    #[command(
        after_help = "Examples:\n  fleetup status --watch\n  fleetup status --rollout cart -l env=prod --phase Failed"
    )]
    Status(StatusArgs),
    /// Explain what one cluster is waiting for, what was lately changed in it, and how to undo that
    #[command(after_help = "Example:\n  fleetup why prod-eu-1")]
    Why {
        /// The cluster's name in the fleet file
        cluster: String,
        /// List the changes since this time, date or age, such as 6h [default: 24h]
        #[arg(long, value_name = "TIME", value_parser = parse_bound)]
        since: Option<Timestamp>,
        #[command(flatten)]
        format: OutputArgs,
    },
    /// List attempts, observed versions and events
    #[command(after_help = "Example:\n  fleetup history --cluster prod-eu-1 --limit 20")]
    History(HistoryArgs),
    /// For an auditor: each attempt with its window and approvals, and all steering, edits and refused commands
    #[command(after_help = "Example:\n  fleetup report --since 2026-10-01 --until 2027-01-01 -o csv > q4.csv")]
    Report(ReportArgs),
    /// Sign in to a daemon through the browser
    #[command(after_help = "Example:\n  fleetup login --server https://fleetup.example.com")]
    Login {
        /// Only print the URL to open
        #[arg(long)]
        no_browser: bool,
    },
    /// End your sign-in, or all sign-ins of another person
    #[command(after_help = "Examples:\n  fleetup logout\n  fleetup logout --person 00u1abcd")]
    Logout {
        /// The name or the subject of the person; this needs the role operator with no scope
        #[arg(long, value_name = "NAME")]
        person: Option<String>,
    },
    /// Start no more upgrades, and stop running upgrades before their next pod
    #[command(after_help = "Examples:\n  fleetup pause bookies --reason 'incident 4711'\n  fleetup pause --all")]
    Pause(PauseArgs),
    /// Lift a pause, or continue a run that failures have halted
    #[command(after_help = "Examples:\n  fleetup resume bookies\n  fleetup resume bookies --accept-failures")]
    Resume {
        #[command(flatten)]
        scope: PauseArgs,
        /// Also lift a halt: the run's failures so far no longer count against maxFailures
        #[arg(long, conflicts_with = "all")]
        accept_failures: bool,
    },
    /// Approve a wave, or let it start without a canary
    #[command(after_help = "Example:\n  fleetup approve bookies --wave prod --version 4.17.1")]
    Approve {
        /// The rollout's name in the fleet file
        rollout: String,
        /// The wave to approve
        #[arg(long)]
        wave: String,
        /// Let the wave start despite NoCanary, although no cluster has run the version yet
        #[arg(long)]
        without_canary: bool,
        #[command(flatten)]
        steer: SteerArgs,
    },
    /// End a run permanently, and stop its upgrades before their next pod
    #[command(after_help = "Example:\n  fleetup abort bookies --reason 'withdrawn upstream'")]
    Abort {
        /// The rollout's name in the fleet file
        rollout: String,
        #[command(flatten)]
        steer: SteerArgs,
    },
    /// Retry failed or skipped upgrades, or a version that failed in an earlier run
    #[command(after_help = "Example:\n  fleetup retry bookies --cluster dev-1 --allow-unhealthy")]
    Retry {
        #[command(flatten)]
        scope: UpgradeScopeArgs,
        /// For one attempt, start even if the target is unhealthy, and replace unready pods first
        #[arg(long)]
        allow_unhealthy: bool,
    },
    /// Skip pending or failed upgrades, or excuse unhealthy or unreachable upgraded targets
    #[command(after_help = "Example:\n  fleetup skip bookies --cluster lab-3 --reason 'being rebuilt'")]
    Skip(UpgradeScopeArgs),
    /// Roll clusters back to their previous version
    #[command(
        after_help = "Examples:\n  fleetup rollback bookies --all-clusters\n  fleetup rollback bookies --cluster dev-1 --to 4.16.0 --now"
    )]
    Rollback {
        #[command(flatten)]
        scope: UpgradeScopeArgs,
        /// Also roll healthy clusters back at once, outside windows and during freezes
        #[arg(long)]
        now: bool,
        /// Roll back to this version, which the target must have run before [default: the version before this run]
        #[arg(long, value_name = "VERSION")]
        to: Option<String>,
    },
    /// Print the minimal RBAC manifests that the fleet file needs in a cluster
    #[command(after_help = "Example:\n  fleetup rbac --cluster prod-1 | kubectl --context prod-1 apply -f -")]
    Rbac(RbacArgs),
    /// Back up the store, restore it, or move it to PostgreSQL
    #[command(subcommand)]
    #[command(
        after_help = "Examples:\n  fleetup state export backup.jsonl\n  fleetup state import backup.jsonl --state restored"
    )]
    State(StateCommand),
    /// Internal: the shim through which the daemon runs a `command` driver's program
    #[command(name = "attend", hide = true)]
    Shim {
        #[arg(value_name = "ORDER")]
        request: String,
    },
    /// Exit with 0 if the daemon is ready; meant for a container's health check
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

/// The subcommands of `fleetup state`.
#[derive(Debug, Subcommand)]
pub enum StateCommand {
    /// Export the whole store; this is safe while a daemon is running
    #[command(after_help = "Example:\n  fleetup state export | gzip > backup.jsonl.gz")]
    Export {
        /// The file to create, or - for stdout
        #[arg(default_value = "-")]
        file: PathBuf,
    },
    /// Import an export into a new, empty store
    #[command(after_help = "Example:\n  fleetup state import backup.jsonl --state postgres://fleetup@db/fleetup")]
    Import {
        /// The file to import, or - for stdin
        #[arg(default_value = "-")]
        file: PathBuf,
    },
}

/// The arguments of `fleetup plan`.
#[derive(Debug, Args)]
pub struct PlanArgs {
    /// Forecast from this time, such as 2027-01-12T22:00:00Z
    #[arg(long, value_name = "TIME", value_parser = Timestamp::from_text)]
    pub now: Option<Timestamp>,
    /// How long one upgrade takes [default: the mean in the history, or else 10m]
    #[arg(long, value_name = "DURATION", value_parser = Duration::from_text)]
    pub assume_duration: Option<Duration>,
    /// Use credentials that cannot write: test neither permissions nor evictions
    #[arg(long)]
    pub read_only: bool,
    /// How to print the plan
    #[arg(long, short, value_enum, default_value_t)]
    pub output: PlanOutput,
}

/// The arguments of `fleetup diff`.
#[derive(Debug, Args)]
pub struct DiffArgs {
    /// The fleet file, or folder, before the edit
    pub old: PathBuf,
    /// The fleet file, or folder, after the edit
    pub new: PathBuf,
    /// How to print the changes
    #[arg(long, short, value_enum, default_value_t)]
    pub output: PlanOutput,
}

/// The output formats of `fleetup plan` and `fleetup diff`.
#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum PlanOutput {
    #[default]
    #[value(alias = "table")]
    Text,
    Json,
    Markdown,
}

/// The arguments of `fleetup inventory`.
#[derive(Debug, Args)]
pub struct InventoryArgs {
    /// List only the clusters with these labels, such as env=prod
    #[arg(long, short = 'l', value_name = "SELECTOR")]
    pub selector: Option<String>,
    /// How to print the inventory
    #[arg(long, short, value_enum, default_value_t)]
    pub output: TableOutput,
}

/// The output formats of commands whose result is a table.
#[derive(Clone, Copy, Debug, Default, ValueEnum)]
pub enum TableOutput {
    #[default]
    #[value(alias = "table")]
    Text,
    Json,
    Csv,
}

/// The arguments of `fleetup rbac`.
#[derive(Debug, Args)]
pub struct RbacArgs {
    /// The cluster to print the manifests for; required if clusters need different permissions
    #[arg(long)]
    pub cluster: Option<String>,
    /// The ServiceAccount to create and grant the permissions to; with --read-only, kube-system:fleetup-read-only
    #[arg(long, value_name = "NAMESPACE:NAME", default_value = "kube-system:fleetup")]
    #[arg(default_value_if("read_only", "true", "kube-system:fleetup-read-only"))]
    pub service_account: String,
    /// Grant the permissions to this user instead of a ServiceAccount
    #[arg(long, conflicts_with = "service_account")]
    pub user: Option<String>,
    /// Print the role that `fleetup inventory` needs, in place of the rollouts' roles; this needs no fleet file
    #[arg(long, conflicts_with = "cluster")]
    pub inventory: bool,
    /// Print only the permissions that `fleetup plan --read-only` needs
    #[arg(long, conflicts_with = "inventory")]
    pub read_only: bool,
    /// Let the inventory list Helm releases. This exposes EVERY Secret in the cluster to these credentials
    #[arg(long, requires = "inventory")]
    pub read_all_secrets: bool,
}

/// The arguments of `fleetup demo`.
#[derive(Debug, Args)]
pub struct DemoArgs {
    /// How many clusters to simulate
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub clusters: u16,
    /// After the scenario has ended, keep releasing new versions
    #[arg(long, conflicts_with = "once")]
    pub keep_releasing: bool,
    /// Exit when the scenario has ended, with 0 if it ended as expected
    #[arg(long)]
    pub once: bool,
    #[command(flatten)]
    pub format: OutputArgs,
}

/// The arguments of `fleetup simulate`.
#[derive(Debug, Args)]
pub struct SimulateArgs {
    /// The kubeconfig to write; the file must not exist, and is removed on exit
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: PathBuf,
    /// How many clusters to simulate
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub clusters: u16,
    /// The faults that every cluster starts with
    #[arg(long, value_name = "JSON", default_value = "{}")]
    pub faults: Faults,
    /// Also make each cluster an OpenShift cluster on 4.18.10
    #[arg(long)]
    pub openshift: bool,
}

/// The arguments of `fleetup run`.
#[derive(Debug, Args)]
pub struct RunArgs {
    /// Show progress, and exit when no more progress is possible without a person
    #[arg(long)]
    pub once: bool,
    /// After this long, start no more upgrades, finish those in flight, and exit
    #[arg(long, value_name = "DURATION", value_parser = Duration::from_text)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub format: OutputArgs,
}

/// The `--output` flag.
#[derive(Clone, Copy, Debug, Args)]
pub struct OutputArgs {
    /// How to print the result
    #[arg(long, short, value_enum, default_value_t)]
    pub output: OutputFormat,
}

/// The output formats of most commands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum OutputFormat {
    #[default]
    #[value(alias = "table")]
    Text,
    Json,
}
