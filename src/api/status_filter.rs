//! Narrows the status to some rollouts, clusters and phases, and splits it into pages.

use std::{collections::HashSet, num::NonZeroUsize};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use strum::IntoEnumIterator;

use super::status::StatusOutline;
use crate::domain::{
    types::{names::ClusterName, selector::Selector},
    upgrade::Phase,
};

/// The part of the status that a caller wants. The default is all of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct StatusFilter {
    /// Only this rollout, and its clusters.
    pub rollout: Option<String>,
    /// Only this cluster.
    pub cluster: Option<String>,
    /// Only the clusters with these labels.
    #[param(value_type = Option<String>)]
    pub selector: Option<Selector>,
    /// Only the upgrades in these phases, which are separated by commas, and their clusters.
    #[serde(serialize_with = "join_phases", deserialize_with = "split_phases", skip_serializing_if = "Vec::is_empty")]
    #[param(value_type = Option<String>)]
    pub phase: Vec<Phase>,
    /// At most this many clusters, in the order of their names, with their upgrades.
    #[param(value_type = Option<usize>, minimum = 1)]
    pub limit: Option<NonZeroUsize>,
    /// The `next` of the previous page.
    pub after: Option<String>,
}

/// A phase by its name, in any case. The error lists the phases.
pub fn parse_phase(text: &str) -> Result<Phase, String> {
    let names = || Phase::iter().map(|phase| phase.to_string()).collect::<Vec<_>>().join(", ");
    let phase = Phase::iter().find(|phase| phase.to_string().eq_ignore_ascii_case(text));
    phase.ok_or_else(|| format!("the phases are {}", names()))
}

fn join_phases<S: Serializer>(phases: &[Phase], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&phases.iter().map(Phase::to_string).collect::<Vec<_>>().join(","))
}

fn split_phases<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Phase>, D::Error> {
    String::deserialize(deserializer)?
        .split_terminator(',')
        .map(|text| parse_phase(text).map_err(serde::de::Error::custom))
        .collect()
}

impl StatusFilter {
    pub fn apply(&self, outline: &mut StatusOutline) {
        let Self { rollout, cluster, selector, phase, limit, after } = self;
        let StatusOutline { status, clusters, upgrades } = outline;
        let mut rollouts: Vec<_> = status.rollouts.drain(..).zip(upgrades.drain(..)).collect();
        rollouts.retain(|(own, _)| rollout.as_deref().is_none_or(|wanted| wanted == own.name.as_str()));
        if !phase.is_empty() {
            for (_, upgrades) in &mut rollouts {
                upgrades.retain(|upgrade| phase.contains(&upgrade.phase()));
            }
        }

        let is_wanted = |name: &ClusterName| {
            cluster.as_deref().is_none_or(|wanted| wanted == name.as_str())
                && after.as_deref().is_none_or(|last| last < name.as_str())
        };
        clusters
            .retain(|own| is_wanted(&own.name) && selector.as_ref().is_none_or(|labels| labels.matches(&own.labels)));
        if rollout.is_some() || !phase.is_empty() {
            let with_upgrade: HashSet<_> =
                rollouts.iter().flat_map(|(_, upgrades)| upgrades).map(|upgrade| &upgrade.id.cluster).collect();
            clusters.retain(|own| with_upgrade.contains(&own.name));
        }
        if let Some(limit) = limit.map(NonZeroUsize::get).filter(|limit| *limit < clusters.len()) {
            clusters.truncate(limit);
            status.next = clusters.last().map(|last| last.name.clone());
        }
        // An upgrade may outlast its cluster's entry, so a page is a range of names.
        let is_in_page = |name: &ClusterName| is_wanted(name) && status.next.as_ref().is_none_or(|last| name <= last);
        let selected: Option<HashSet<_>> = selector.as_ref().map(|_| clusters.iter().map(|own| &own.name).collect());
        for (_, upgrades) in &mut rollouts {
            upgrades.retain(|upgrade| {
                let name = &upgrade.id.cluster;
                is_in_page(name) && selected.as_ref().is_none_or(|selected| selected.contains(name))
            });
        }
        if selector.is_some() || !phase.is_empty() {
            rollouts.retain(|(_, upgrades)| !upgrades.is_empty());
        }
        (status.rollouts, *upgrades) = rollouts.into_iter().unzip();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, json};

    use super::*;
    use crate::{
        api::status::Status,
        domain::events::state::ClusterState,
        testing::fixtures::{new_upgrade, upgrading},
    };

    /// The clusters of the upgrades that the filter leaves. The clusters `b` and `d` have left the fleet file.
    fn shown(filter: Value) -> String {
        let rollout = json!({
            "name": "cart", "run": 1, "version": "1.1.0", "driver": "statefulSet", "reversible": true,
            "phase": "Progressing", "reason": "", "message": "", "pinnedImages": [], "onBlockedVersion": [],
            "waves": [], "upgrades": [],
        });
        let status: Status = serde_json::from_value(json!({"clusters": [], "rollouts": [rollout]})).unwrap();
        let mut outline = StatusOutline {
            status,
            clusters: ["a", "c"].map(|name| Arc::new(ClusterState::new(name.into()))).into(),
            upgrades: vec![[new_upgrade("a"), upgrading("b"), new_upgrade("c"), upgrading("d")].map(Arc::new).into()],
        };
        serde_json::from_value::<StatusFilter>(filter).unwrap().apply(&mut outline);
        outline.upgrades.concat().iter().map(|upgrade| upgrade.id.cluster.as_str()).collect()
    }

    #[test]
    fn pages_and_filters_have_the_upgrades_of_clusters_that_left_the_fleet_file() {
        assert_eq!(shown(json!({"limit": 1})), "a");
        assert_eq!(shown(json!({"limit": 1, "after": "a"})), "bcd");
        assert_eq!(shown(json!({"phase": "Upgrading"})), "bd");
        assert_eq!(shown(json!({"cluster": "b"})), "b");
        assert_eq!(shown(json!({"selector": "!env"})), "ac");
    }
}
