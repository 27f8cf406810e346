//! The arguments that several steering commands share.

use clap::Args;

use super::OutputArgs;

/// The flags of every steering command.
#[derive(Debug, Args)]
pub struct SteerArgs {
    /// The reason for the command, which is recorded in the history
    #[arg(long)]
    pub reason: Option<String>,
    /// Refuse the command unless the rollout is at this version
    #[arg(long)]
    pub version: Option<String>,
    #[command(flatten)]
    pub format: OutputArgs,
}

/// The arguments of `pause` and `resume`: one rollout, or all.
#[derive(Debug, Args)]
pub struct PauseArgs {
    /// The rollout's name in the fleet file
    #[arg(required_unless_present = "all")]
    pub rollout: Option<String>,
    /// Apply to every rollout and to automatic rollbacks (the kill switch)
    #[arg(long, conflicts_with = "rollout")]
    all: bool,
    #[command(flatten)]
    pub steer: SteerArgs,
}

/// The arguments that select the upgrades for `retry`, `skip` and `rollback`.
#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct UpgradeScopeArgs {
    /// The rollout's name in the fleet file
    pub rollout: String,
    /// Apply to this cluster
    #[arg(long, group = "which")]
    pub cluster: Option<String>,
    /// Apply only to this target of the cluster
    #[arg(long, requires = "cluster")]
    pub target: Option<String>,
    /// Apply to every cluster of this wave
    #[arg(long, group = "which")]
    pub wave: Option<String>,
    /// Apply to every cluster of the rollout
    #[arg(long, group = "which")]
    pub all_clusters: bool,
    #[command(flatten)]
    pub steer: SteerArgs,
}
