//! The targets that a driver's selector finds in a cluster.
//!
//! The fleet file gives a rollout with a target selector one member for each cluster. That member is a placeholder
//! while no match is known, and is then replaced by one member for each match. The matches are stored, so that every
//! actor derives the same members.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    fleet::{RolloutMembers, UpgradeSpec},
    rollout::{Member, RolloutSpec},
};
use crate::domain::{
    events::state::ClusterState,
    types::names::{ClusterName, RolloutName, TargetName, UpgradeId},
};

/// The targets that one rollout's selector has found in one cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SelectorMatches {
    /// The [`RolloutSpec::settings_hash`] under which the targets were found.
    pub settings: String,
    pub targets: Vec<TargetName>,
}

/// The selector matches of one cluster.
pub type MatchesByRollout = BTreeMap<RolloutName, SelectorMatches>;

/// One id for each target that the rollout's selector has matched in the cluster, or else `id` itself.
fn expand(id: &UpgradeId, rollout: &RolloutSpec, cluster: Option<&ClusterState>) -> Vec<UpgradeId> {
    if rollout.has_target_selector
        && let Some(matches) = cluster.and_then(|cluster| cluster.matches.get(&rollout.name))
        && rollout.has_identity(&matches.settings)
        && !matches.targets.is_empty()
    {
        return matches.targets.iter().map(|target| UpgradeId { target: target.clone(), ..id.clone() }).collect();
    }
    vec![id.clone()]
}

impl RolloutMembers {
    /// This rollout with each placeholder member replaced by one member for each match.
    pub fn expand_selectors(&self, clusters: &BTreeMap<ClusterName, Arc<ClusterState>>) -> Self {
        if !self.spec.has_target_selector {
            return self.clone();
        }
        let members = self.members.iter().flat_map(|member| {
            let ids = expand(&member.id, &self.spec, clusters.get(&member.id.cluster).map(Arc::as_ref));
            ids.into_iter().map(|id| Member { id, ..member.clone() })
        });
        Self { spec: self.spec.clone(), members: members.collect() }
    }
}

impl ClusterState {
    /// These specs with each placeholder replaced by one spec for each match in this cluster.
    pub fn expand_selectors(&self, specs: &[UpgradeSpec]) -> Vec<UpgradeSpec> {
        let mut expanded = Vec::new();
        for spec in specs {
            for id in expand(&spec.id, &spec.rollout, Some(self)) {
                expanded.push(spec.with_id(id));
            }
        }
        expanded
    }
}
