//! The targets that a driver's selector finds in a cluster.
//!
//! The fleet file gives such a rollout one member for each cluster. It stands for the selector while nothing is known
//! to match, and gives way to one member for each match. The matches are stored, so everyone works out the same.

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SelectorMatches {
    /// The [`RolloutSpec::settings_hash`] that found them.
    pub settings: String,
    pub targets: Vec<TargetName>,
}

pub type MatchesByRollout = BTreeMap<RolloutName, SelectorMatches>;

fn expand(id: &UpgradeId, rules: &RolloutSpec, cluster: Option<&ClusterState>) -> Vec<UpgradeId> {
    let matches = cluster.and_then(|cluster| cluster.matches.get(&rules.name));
    match matches.filter(|it| rules.has_target_selector && rules.has_identity(&it.settings) && !it.targets.is_empty()) {
        Some(matches) => {
            matches.targets.iter().map(|target| UpgradeId { target: target.clone(), ..id.clone() }).collect()
        }
        None => vec![id.clone()],
    }
}

impl RolloutMembers {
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
    pub fn expand_selectors(&self, entries: &[UpgradeSpec]) -> Vec<UpgradeSpec> {
        let each = |entry: &UpgradeSpec| {
            expand(&entry.id, &entry.rollout, Some(self)).into_iter().map(|id| entry.with_id(id)).collect::<Vec<_>>()
        };
        entries.iter().flat_map(each).collect()
    }
}
