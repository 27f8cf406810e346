//! The JSON of `status --summary`, whose size does not depend on the number of clusters. Fields may be added, but never
//! renamed or removed.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::status::{RolloutStatus, StatusOutline, WaveStatus};
use crate::domain::{
    run::RunPhase,
    steering::Note,
    types::{
        names::{RolloutName, RunNumber},
        version::Version,
    },
};

/// The status, with counts in place of its clusters and upgrades.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct StatusSummary {
    pub clusters: usize,
    pub reachable_clusters: usize,
    pub rollouts: Vec<RunSummary>,
    /// Why the fleet file on disk is not the one in force.
    pub fleet_error: Option<String>,
    /// Set while the whole fleet is paused.
    pub paused: Option<Note>,
}

/// A rollout's current run, and the counts of its upgrades.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunSummary {
    pub name: RolloutName,
    pub run: RunNumber,
    pub version: Version,
    pub phase: RunPhase,
    pub reason: String,
    pub message: String,
    pub waves: Vec<WaveStatus>,
    /// How many upgrades are in each phase.
    pub upgrades: BTreeMap<String, usize>,
    /// How many upgraded targets are unhealthy now, whatever their phase.
    pub incidents: usize,
}

impl StatusSummary {
    pub fn of(StatusOutline { status, clusters, upgrades }: StatusOutline) -> Self {
        let mut rollouts = Vec::new();
        for (rollout, upgrades) in status.rollouts.into_iter().zip(upgrades) {
            let RolloutStatus { name, run, version, phase, reason, message, waves, .. } = rollout;
            let mut counts = HashMap::<_, usize>::new();
            for upgrade in &upgrades {
                *counts.entry(upgrade.phase()).or_default() += 1;
            }
            let incidents = upgrades.iter().filter(|upgrade| upgrade.incident().is_some()).count();
            let upgrades = counts.into_iter().map(|(phase, count)| (phase.to_string(), count)).collect();
            rollouts.push(RunSummary { name, run, version, phase, reason, message, waves, upgrades, incidents });
        }
        Self {
            clusters: clusters.len(),
            reachable_clusters: clusters.iter().filter(|cluster| cluster.reachable == Some(true)).count(),
            rollouts,
            fleet_error: status.fleet_error,
            paused: status.paused,
        }
    }
}
