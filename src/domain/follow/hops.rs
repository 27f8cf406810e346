//! Finds the hops for an upgrade of Kubernetes or OpenShift.
//!
//! All clusters of a run share one list of hops, and each cluster takes the hops above its own version.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use crate::domain::types::version::Version;

/// Where the hops of a `follow` come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HopRule {
    /// Only from `via`.
    Written,
    /// From the source's update graph, or else one for each minor version.
    Calculated,
}

/// The updates that OpenShift recommends without conditions.
#[derive(Debug, Default, PartialEq)]
pub struct UpdateGraph {
    /// For each version, the versions that it may be updated to.
    targets: HashMap<String, HashSet<String>>,
}

impl UpdateGraph {
    pub fn add_edge(&mut self, from: &str, to: &str) {
        self.targets.entry(from.to_owned()).or_default().insert(to.to_owned());
    }

    fn has_edge(&self, from: &Version, to: &Version) -> bool {
        self.targets.get(from.as_str()).is_some_and(|targets| targets.contains(to.as_str()))
    }

    /// The versions that have to move to reach `to`. One with no update at all must not hold the others back.
    fn starts<'a>(&self, running: &'a [Version], to: &Version) -> Vec<&'a Version> {
        running.iter().filter(|start| to.is_after(start) && self.targets.contains_key(start.as_str())).collect()
    }

    /// Whether every step that a cluster would take through `via` to `to` is an edge.
    pub(super) fn leads_all(&self, running: &[Version], via: &[Version], to: &Version) -> bool {
        let starts = self.starts(running, to);
        if starts.is_empty() {
            let is_needed = running.is_empty() || running.iter().all(|start| to.is_after(start));
            let is_any_target = || self.targets.values().any(|targets| targets.contains(to.as_str()));
            return !is_needed || (running.is_empty() && is_any_target());
        }
        starts.into_iter().all(|start| {
            let path: Vec<_> =
                [start].into_iter().chain(via.iter().filter(|hop| hop.is_after(start))).chain([to]).collect();
            path.windows(2).all(|step| self.has_edge(step[0], step[1]))
        })
    }
}

/// The fewest hops that lead every version in `running` to `to`, and of those the highest. `usable` is newest first.
pub(super) fn hops_in_graph(
    graph: &UpdateGraph,
    running: &[Version],
    to: &Version,
    usable: &[Version],
) -> Option<Vec<Version>> {
    let starts = graph.starts(running, to);
    if starts.is_empty() {
        return None;
    }
    // A breadth-first search backwards from `to`. Each path in the queue starts at its lowest hop.
    let mut visited = HashSet::new();
    let mut paths = VecDeque::from([vec![to]]);
    while let Some(path) = paths.pop_front() {
        let lowest = path[0];
        let stranded: Vec<_> =
            starts.iter().filter(|start| !graph.has_edge(start, lowest) && lowest.is_after(start)).collect();
        if stranded.is_empty() {
            return Some(path[..path.len() - 1].iter().copied().cloned().collect());
        }
        for hop in usable.iter().filter(|hop| graph.has_edge(hop, lowest)) {
            if !visited.contains(hop.as_str()) && stranded.iter().all(|start| !start.is_after(hop)) {
                visited.insert(hop.as_str());
                paths.push_back([&[hop], path.as_slice()].concat());
            }
        }
    }
    None
}

/// One hop for each minor version between the lowest of `running` and `to`, and for each minor version in `kept`.
/// Each hop is the first version of its minor version in `preferred`. A minor version with none gets no hop.
pub(super) fn hops_by_minor(
    running: &[Version],
    to: &Version,
    kept: &[Version],
    preferred: &[Version],
) -> Vec<Version> {
    let lowest = running.iter().filter_map(Version::major_minor).min();
    let kept: BTreeSet<_> = kept.iter().filter_map(Version::major_minor).collect();
    let mut hops = BTreeMap::new();
    for version in preferred {
        let Some(minor) = version.major_minor() else { continue };
        let is_between = lowest.is_some_and(|lowest| lowest < minor) && Some(minor) < to.major_minor();
        if (is_between || kept.contains(&minor)) && to.is_after(version) {
            hops.entry(minor).or_insert(version);
        }
    }
    hops.into_values().cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn versions(text: &str) -> Vec<Version> {
        text.split_whitespace().map(Version::from).collect()
    }

    fn route(edges: &str, running: &str, to: &str, usable: &str) -> Option<Vec<Version>> {
        let mut graph = UpdateGraph::default();
        for (from, to) in edges.split(' ').filter_map(|edge| edge.split_once('>')) {
            graph.add_edge(from, to);
        }
        let hops = hops_in_graph(&graph, &versions(running), &to.into(), &versions(usable))?;
        assert!(graph.leads_all(&versions(running), &hops, &to.into()));
        Some(hops)
    }

    #[test]
    fn the_shortest_path_wins_and_then_the_highest_hop() {
        let edges = "4.18.1>4.19.2 4.18.1>4.19.3 4.18.1>4.18.9 4.18.9>4.19.4 4.19.2>4.20.1 4.19.3>4.20.1 4.19.4>4.20.1";
        assert_eq!(route(edges, "4.18.1", "4.20.1", "4.19.4 4.19.3 4.19.2 4.18.9"), Some(versions("4.19.3")));
        assert_eq!(route(edges, "4.18.1", "4.20.1", "4.19.4 4.18.9"), Some(versions("4.18.9 4.19.4")));
        assert_eq!(route(edges, "4.18.1", "4.20.1", "4.18.9"), None);
        assert_eq!(route(edges, "4.19.2", "4.20.1", "4.19.4"), Some(Vec::new()));
    }

    #[test]
    fn one_path_serves_clusters_on_different_versions() {
        let edges = "4.18.1>4.19.2 4.18.1>4.19.3 4.19.1>4.19.2 4.19.2>4.20.1 4.19.3>4.20.1";
        // 4.17.0 has no update at all.
        assert_eq!(route(edges, "4.17.0 4.18.1 4.19.1 4.20.1", "4.20.1", "4.19.3 4.19.2"), Some(versions("4.19.2")));
    }

    #[test]
    fn each_minor_version_on_the_way_gets_one_hop() {
        let preferred = versions("1.34.2 1.33.7 1.33.6 1.32.9 1.31.5");
        let hops = |running, kept| hops_by_minor(&versions(running), &"1.34.2".into(), &versions(kept), &preferred);
        assert_eq!(hops("v1.31.2-eks-1 1.33.0", ""), versions("1.32.9 1.33.7"));
        assert_eq!(hops("1.33.0", ""), []);
        assert_eq!(hops("1.34.2", "1.33.7"), versions("1.33.7"));
    }
}
