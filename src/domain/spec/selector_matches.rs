//! The targets that a driver's selector finds in a cluster.
//!
//! The fleet file gives such a rollout one member for each cluster. It stands for the selector while nothing is known
//! to match, and gives way to one member for each match. The matches are stored, so everyone works out the same.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    fleet::{Entry, Roster},
    rollout::{Member, Rules},
};
use crate::domain::{
    events::state::ClusterState,
    types::names::{ClusterName, RolloutName, TargetName, UpgradeId},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Matches {
    /// The [`Rules::settings`] that found them.
    pub settings: String,
    pub targets: Vec<TargetName>,
}

pub type MatchesByRollout = BTreeMap<RolloutName, Matches>;

fn expand(id: &UpgradeId, rules: &Rules, cluster: Option<&ClusterState>) -> Vec<UpgradeId> {
    let matches = cluster.and_then(|cluster| cluster.matches.get(&rules.name));
    match matches.filter(|it| rules.selects && rules.has_identity(&it.settings) && !it.targets.is_empty()) {
        Some(matches) => {
            matches.targets.iter().map(|target| UpgradeId { target: target.clone(), ..id.clone() }).collect()
        }
        None => vec![id.clone()],
    }
}

impl Roster {
    pub fn matched(&self, clusters: &BTreeMap<ClusterName, Arc<ClusterState>>) -> Self {
        if !self.rules.selects {
            return self.clone();
        }
        let members = self.members.iter().flat_map(|member| {
            let ids = expand(&member.id, &self.rules, clusters.get(&member.id.cluster).map(Arc::as_ref));
            ids.into_iter().map(|id| Member { id, ..member.clone() })
        });
        Self { rules: self.rules.clone(), members: members.collect() }
    }
}

impl ClusterState {
    pub fn matched(&self, entries: &[Entry]) -> Vec<Entry> {
        let each = |entry: &Entry| {
            expand(&entry.id, &entry.rules, Some(self)).into_iter().map(|id| entry.with_id(id)).collect::<Vec<_>>()
        };
        entries.iter().flat_map(each).collect()
    }
}
