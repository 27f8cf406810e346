//! A rollout's `after`: the rollouts that it waits for, in the whole fleet or in each cluster by itself.

use std::{collections::BTreeSet, fmt};

use crate::domain::types::names::RolloutName;

/// One item of a rollout's `after`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EarlierRollout {
    pub name: RolloutName,
    pub scope: AfterScope,
}

/// Where an earlier rollout has to be done before a cluster starts the later rollout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "camelCase", ascii_case_insensitive)]
pub enum AfterScope {
    /// The earlier rollout has passed its last wave, and is done in the cluster.
    #[default]
    Fleet,
    /// The earlier rollout is done in the cluster.
    Cluster,
}

impl fmt::Display for EarlierRollout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scope {
            AfterScope::Fleet => self.name.fmt(f),
            AfterScope::Cluster => write!(f, "{} (in each cluster)", self.name),
        }
    }
}

/// The names of the items that have this scope.
pub fn names_with_scope(after: &[EarlierRollout], scope: AfterScope) -> impl Iterator<Item = &RolloutName> {
    after.iter().filter(move |earlier| earlier.scope == scope).map(|earlier| &earlier.name)
}

/// The rollouts that `rollout` waits for cluster by cluster: each rollout that a chain of `after` leads to, if some item
/// of the chain has the scope `cluster`. `after_of` gives the items of a rollout.
///
/// The whole chain counts, because a rollout in its middle may have nothing to do in some cluster.
pub fn earlier_in_cluster(
    rollout: &RolloutName,
    after_of: impl Fn(&RolloutName) -> Vec<EarlierRollout>,
) -> Vec<RolloutName> {
    let mut visited = BTreeSet::new();
    let mut found = Vec::new();
    let mut to_visit = vec![(rollout.clone(), false)];
    while let Some((later, is_per_cluster)) = to_visit.pop() {
        for EarlierRollout { name, scope } in after_of(&later) {
            let is_per_cluster = is_per_cluster || scope == AfterScope::Cluster;
            if !visited.insert((name.clone(), is_per_cluster)) {
                continue;
            }
            if is_per_cluster {
                found.push(name.clone());
            }
            to_visit.push((name, is_per_cluster));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::{AfterScope::*, *};

    #[test]
    fn a_chain_counts_from_its_first_item_with_the_scope_cluster() {
        let chain = [("app", "mesh", Fleet), ("mesh", "certs", Cluster), ("certs", "crds", Fleet)];
        let after_of = |rollout: &RolloutName| {
            let items = chain.iter().filter(|(later, ..)| rollout.as_str() == *later);
            items.map(|(_, name, scope)| EarlierRollout { name: (*name).into(), scope: *scope }).collect()
        };
        assert_eq!(earlier_in_cluster(&"app".into(), after_of), ["certs", "crds"].map(RolloutName::from));
        assert!(earlier_in_cluster(&"certs".into(), after_of).is_empty());
    }
}
