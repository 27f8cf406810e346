//! The arguments of the commands that read the status and the history.

use clap::Args;
use jiff::Timestamp;

use super::{OutputArgs, TableOutput};
use crate::{
    api::{period::parse_bound, status_filter::parse_phase},
    domain::{types::selector::Selector, upgrade::Phase},
};

/// The arguments of `fleetup status`.
#[derive(Debug, Args)]
pub struct StatusArgs {
    /// Print the status again whenever it changes
    #[arg(long, short)]
    pub watch: bool,
    /// Show only each rollout's run and the counts of its upgrades
    #[arg(long, conflicts_with_all = ["watch", "rollout", "selector", "phase"])]
    pub summary: bool,
    /// Show only this rollout
    #[arg(long)]
    pub rollout: Option<String>,
    /// Show only the clusters with these labels, such as env=prod
    #[arg(long, short = 'l', value_name = "SELECTOR")]
    pub selector: Option<Selector>,
    /// Show only the upgrades in these phases, such as Failed,RolledBack
    #[arg(long, value_delimiter = ',', value_parser = parse_phase)]
    pub phase: Vec<Phase>,
    #[command(flatten)]
    pub format: OutputArgs,
}

/// The arguments of `fleetup history`.
#[derive(Debug, Args)]
pub struct HistoryArgs {
    /// Show only this cluster
    #[arg(long)]
    pub cluster: Option<String>,
    /// Show only this rollout
    #[arg(long)]
    pub rollout: Option<String>,
    /// Show nothing from before this time, date in UTC, or age such as 6h
    #[arg(long, value_name = "TIME", value_parser = parse_bound)]
    pub since: Option<Timestamp>,
    /// Show only what came before this time, date or age
    #[arg(long, value_name = "TIME", value_parser = parse_bound)]
    pub until: Option<Timestamp>,
    /// How many of the latest attempts, versions and events to show [default: 50, or 10000 with --since]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub limit: Option<u32>,
    #[command(flatten)]
    pub format: OutputArgs,
}

/// The arguments of `fleetup report`.
#[derive(Debug, Args)]
pub struct ReportArgs {
    /// The start of the period: RFC 3339, a date in UTC, or an age such as 90d
    #[arg(long, value_name = "TIME", value_parser = parse_bound)]
    pub since: Timestamp,
    /// The period ends before this time, so a date is not itself included [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_bound)]
    pub until: Option<Timestamp>,
    /// Report only on this rollout
    #[arg(long)]
    pub rollout: Option<String>,
    /// Report only on this cluster
    #[arg(long)]
    pub cluster: Option<String>,
    /// How to print the report
    #[arg(long, short, value_enum, default_value_t)]
    pub output: TableOutput,
}
