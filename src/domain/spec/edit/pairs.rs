//! Pairs the clusters, rollouts, waves and checks of two fleets, even if they have been renamed.

use std::collections::HashMap;

use super::{FleetSpecSummary, RolloutSpecSummary};
use crate::domain::types::names::{ClusterName, Labels, RolloutName};

/// A cluster that both fleets have, with its old and new labels.
pub(super) struct ClusterPair<'a> {
    pub old_name: &'a ClusterName,
    pub name: &'a ClusterName,
    pub old: &'a Labels,
    pub new: &'a Labels,
}

/// All clusters that both fleets have.
pub(super) struct ClusterPairs<'a> {
    pub all: Vec<ClusterPair<'a>>,
    /// The indexes into `all` of the clusters whose labels have changed.
    relabelled: Vec<usize>,
}

impl<'a> ClusterPairs<'a> {
    pub fn of(old: &'a FleetSpecSummary, new: &'a FleetSpecSummary) -> Self {
        let dropped = old.clusters.iter().filter(|(name, _)| !new.clusters.contains_key(*name));
        let dropped: HashMap<_, _> = dropped.map(|(name, cluster)| (&cluster.address, (name, cluster))).collect();
        let mut all = Vec::new();
        for (name, cluster) in &new.clusters {
            let earlier = old.clusters.get_key_value(name).or(dropped.get(&cluster.address).copied());
            if let Some((old_name, earlier)) = earlier {
                all.push(ClusterPair { old_name, name, old: &earlier.labels, new: &cluster.labels });
            }
        }
        let relabelled = (0..all.len()).filter(|index| all[*index].old != all[*index].new).collect();
        Self { all, relabelled }
    }

    pub fn relabelled(&self) -> impl Iterator<Item = &ClusterPair<'a>> {
        self.relabelled.iter().map(|index| &self.all[*index])
    }

    /// The rollout's clusters for which the effect of a guard may have changed. If the guard itself is unchanged, those
    /// are only the clusters whose labels have changed.
    pub fn affected(&self, rollout: &RolloutPair<'_>, is_unchanged: bool) -> Vec<&ClusterPair<'a>> {
        let is_member = |cluster: &&ClusterPair<'a>| rollout.new.selector.matches(cluster.new);
        if is_unchanged && rollout.name == rollout.old_name {
            self.relabelled().filter(is_member).collect()
        } else {
            self.all.iter().filter(is_member).collect()
        }
    }
}

/// A rollout of the new fleet, paired with its counterpart in the old fleet.
pub(super) struct RolloutPair<'a> {
    /// The same as `name` for a rollout that is new.
    pub old_name: &'a RolloutName,
    pub name: &'a RolloutName,
    pub old: Option<&'a RolloutSpecSummary>,
    pub new: &'a RolloutSpecSummary,
}

impl<'a> RolloutPair<'a> {
    pub fn all(old: &'a FleetSpecSummary, new: &'a FleetSpecSummary) -> Vec<Self> {
        let dropped: Vec<_> = old.rollouts.iter().filter(|(name, _)| !new.rollouts.contains_key(*name)).collect();
        let mut pairs = Vec::new();
        for (name, rollout) in &new.rollouts {
            let same_target = dropped.iter().filter(|(_, candidate)| candidate.own.target == rollout.own.target);
            let likeness =
                |candidate: &RolloutSpecSummary| (candidate.selector == rollout.selector, candidate.own == rollout.own);
            let renamed = same_target.max_by_key(|(_, candidate)| likeness(candidate)).copied();
            let earlier = old.rollouts.get_key_value(name).or(renamed);
            pairs.push(Self {
                old_name: earlier.map_or(name, |(name, _)| name),
                name,
                old: earlier.map(|(_, candidate)| candidate),
                new: rollout,
            });
        }
        pairs
    }
}

/// For each item of `old`, the index of its counterpart in `new`. Each test pairs the items that the earlier tests have
/// left unpaired.
pub(super) fn counterparts<T>(old: &[T], new: &[T], tests: &[fn(&T, &T) -> bool]) -> Vec<Option<usize>> {
    let mut found = vec![None; old.len()];
    for is_same in tests {
        for (index, item) in old.iter().enumerate() {
            if found[index].is_none() {
                found[index] =
                    (0..new.len()).find(|other| !found.contains(&Some(*other)) && is_same(item, &new[*other]));
            }
        }
    }
    found
}
