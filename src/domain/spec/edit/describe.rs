//! Describes the changes of an edit. Changes that weaken a guard are described where they are found.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde_json::Value;

use super::{
    FleetSpecSummary, MethodSpecSummary, RolloutSpecSummary, SettingSummary, WeakenedGuard, follow_guards, hook_guards,
    pairs::{ClusterPairs, RolloutPair},
    rollout_guards::{check_counterparts, wave_counterparts},
};
use crate::domain::types::names::{Labels, short_list};

/// One line for each change that is not among the `weakened` guards.
pub(super) fn describe_changes(
    old: &FleetSpecSummary,
    new: &FleetSpecSummary,
    rollouts: &[RolloutPair<'_>],
    clusters: &ClusterPairs<'_>,
    weakened: &[WeakenedGuard],
) -> Vec<String> {
    let mut lines = Vec::new();
    for rollout in rollouts {
        match rollout.old {
            Some(earlier) => describe_rollout(earlier, rollout, clusters, &mut lines),
            None => lines.push(format!("rollout {} is added, with {}", rollout.name, rollout.new.own.version_text())),
        }
    }
    for name in old.rollouts.keys().filter(|name| rollouts.iter().all(|pair| pair.old_name != *name)) {
        lines.push(format!("rollout {name} is retired"));
    }
    describe_clusters(old, new, clusters, &mut lines);
    describe_list("freeze", &old.freezes, &new.freezes, |guard| &guard.name, weakened, &mut lines);
    describe_list("window", &old.windows, &new.windows, |guard| &guard.name, weakened, &mut lines);
    for window in &new.windows {
        if !old.windows.iter().any(|earlier| earlier.name == window.name && earlier.keys == window.keys) {
            let keys: Vec<_> = window.keys.iter().map(|(key, value)| format!("{key}: {value}")).collect();
            lines.push(format!("window {} now has {}", window.name, keys.join(", ")));
        }
    }
    describe_list("limit", &old.limits, &new.limits, |guard| &guard.name, weakened, &mut lines);
    let old_receivers = Vec::from_iter(old.receivers.clone());
    let new_receivers = Vec::from_iter(new.receivers.clone());
    describe_list("receiver", &old_receivers, &new_receivers, |(name, _)| name, weakened, &mut lines);
    if old.discovery != new.discovery {
        lines.push("the discovery has changed".into());
    }
    lines
}

fn describe_list<T: PartialEq>(
    noun: &str,
    old: &[T],
    new: &[T],
    name: fn(&T) -> &String,
    weakened: &[WeakenedGuard],
    lines: &mut Vec<String>,
) {
    for item in new.iter().filter(|item| !old.contains(item)) {
        let is_known = old.iter().any(|other| name(other) == name(item) && !new.contains(other));
        lines.push(format!("{noun} {} {}", name(item), if is_known { "has changed" } else { "is added" }));
    }
    for item in old.iter().filter(|item| new.iter().all(|other| name(other) != name(item))) {
        let id = format!("{noun}/{}", name(item));
        if weakened.iter().all(|guard| guard.id != id) {
            lines.push(format!("{noun} {} is removed", name(item)));
        }
    }
}

fn describe_clusters(
    old: &FleetSpecSummary,
    new: &FleetSpecSummary,
    clusters: &ClusterPairs<'_>,
    lines: &mut Vec<String>,
) {
    let kept: HashSet<_> = clusters.all.iter().flat_map(|cluster| [cluster.old_name, cluster.name]).collect();
    let own_labels = |labels: &Labels| Labels::from_iter(labels.clone().into_iter().filter(|(key, _)| key != "name"));
    let relabelled = clusters.relabelled().filter(|cluster| own_labels(cluster.old) != own_labels(cluster.new));
    let moved = clusters
        .all
        .iter()
        .filter(|cluster| old.clusters[cluster.old_name].address != new.clusters[cluster.name].address);
    let renamed = clusters.all.iter().filter(|cluster| cluster.old_name != cluster.name);
    let groups: [(&str, Vec<_>); 5] = [
        ("added", new.clusters.keys().filter(|name| !kept.contains(name)).map(ToString::to_string).collect()),
        ("retired", old.clusters.keys().filter(|name| !kept.contains(name)).map(ToString::to_string).collect()),
        ("renamed", renamed.map(|cluster| format!("{} to {}", cluster.old_name, cluster.name)).collect()),
        ("with other labels", relabelled.map(|cluster| cluster.name.to_string()).collect()),
        ("with another context or kubeconfig", moved.map(|cluster| cluster.name.to_string()).collect()),
    ];
    for (change, names) in groups.into_iter().filter(|(_, names)| !names.is_empty()) {
        lines.push(format!("clusters {change}: {}", short_list(names)));
    }
}

fn describe_rollout(
    old: &RolloutSpecSummary,
    pair: &RolloutPair<'_>,
    clusters: &ClusterPairs<'_>,
    lines: &mut Vec<String>,
) {
    let new = pair.new;
    let title = format!("rollout {}", pair.name);
    if pair.old_name != pair.name {
        lines.push(format!("rollout {} is renamed to {}", pair.old_name, pair.name));
    }
    describe_method(&old.own, &new.own, &title, lines);
    let [old_values, new_values] = [old, new].map(|rollout| {
        [
            ("selector", rollout.selector.to_string()),
            ("from", rollout.from.as_ref().map(ToString::to_string).unwrap_or_default()),
            ("upgradeAt", rollout.upgrade_at.map(|at| format!("{at:.0}")).unwrap_or_default()),
            ("after", short_list(rollout.earlier_rollouts())),
        ]
    });
    for ((key, before), (_, after)) in old_values.iter().zip(&new_values).filter(|(before, after)| before != after) {
        let [before, after] = [before, after].map(|text| if text.is_empty() { "none" } else { text });
        lines.push(format!("{title}: {key} changes from {before} to {after}"));
    }
    describe_settings(&old.settings, &new.settings, &title, lines);
    follow_guards::describe_blocked(old, new, &title, lines);
    if old.exempt.is_some() && new.exempt.is_none() {
        lines.push(format!("{title} is no longer exempt"));
    }
    if old.waivers.len() > new.waivers.len() {
        lines.push(format!("{title} has fewer waivers"));
    }
    for (selector, method) in &new.overrides {
        let title = format!("the override for {selector} of {title}");
        match old.overrides.iter().find(|(other, _)| other == selector) {
            Some((_, earlier)) => describe_method(earlier, method, &title, lines),
            None => lines.push(format!("{title} is added, with {}", method.version_text())),
        }
    }
    for (selector, _) in old.overrides.iter().filter(|(own, _)| new.overrides.iter().all(|(other, _)| other != own)) {
        lines.push(format!("the override for {selector} of {title} is removed"));
    }
    describe_waves(old, pair, clusters, lines);
}

pub(super) fn describe_settings(
    old: &BTreeMap<String, SettingSummary>,
    new: &BTreeMap<String, SettingSummary>,
    title: &str,
    lines: &mut Vec<String>,
) {
    for (key, after) in new {
        if let Some(before) =
            old.get(key).filter(|before| before.text != after.text && before.strictness <= after.strictness)
        {
            lines.push(after.change_from(before, key, title));
        }
    }
}

/// The paths below `path` at which the two values differ.
fn changed_keys(path: &str, old: &Value, new: &Value) -> Vec<String> {
    let Some((old_map, new_map)) = old.as_object().zip(new.as_object()) else {
        return if old == new { Vec::new() } else { vec![path.to_owned()] };
    };
    let keys: BTreeSet<_> = old_map.keys().chain(new_map.keys()).collect();
    keys.into_iter().flat_map(|key| changed_keys(&format!("{path}.{key}"), &old[key], &new[key])).collect()
}

fn describe_method(old: &MethodSpecSummary, new: &MethodSpecSummary, title: &str, lines: &mut Vec<String>) {
    follow_guards::describe(old, new, title, lines);
    if old.via != new.via {
        lines.push(format!("{title}: via changes from {} to {}", short_list(&old.via), short_list(&new.via)));
    }
    if old.driver != new.driver {
        // Values are left out, because a program's arguments may hold a secret.
        let keys = changed_keys("driver", &old.driver, &new.driver).join(", ");
        lines.push(format!("{title}: the driver's settings have changed: {keys}"));
    }
    hook_guards::describe(old, new, title, lines);
    let counterparts = check_counterparts(old, new);
    for (index, check) in new.checks.iter().enumerate() {
        let name = &check.name;
        match counterparts.iter().position(|counterpart| *counterpart == Some(index)).map(|index| &old.checks[index]) {
            None => lines.push(format!("{title}: check {name} is added")),
            Some(before) if before.name != *name => {
                lines.push(format!("{title}: check {} is renamed to {name}", before.name))
            }
            Some(before) if before != check => lines.push(format!("{title}: check {name} has changed")),
            Some(_) => {}
        }
    }
}

fn describe_waves(
    old: &RolloutSpecSummary,
    pair: &RolloutPair<'_>,
    clusters: &ClusterPairs<'_>,
    lines: &mut Vec<String>,
) {
    let RolloutPair { new, name, .. } = *pair;
    let counterparts = wave_counterparts(old, new);
    for (index, wave) in new.waves.iter().enumerate() {
        let title = format!("wave {} of rollout {name}", wave.name);
        let Some(before) =
            counterparts.iter().position(|counterpart| *counterpart == Some(index)).map(|index| &old.waves[index])
        else {
            lines.push(format!("{title} is added"));
            continue;
        };
        if before.name != wave.name {
            lines.push(format!("wave {} of rollout {name} is renamed to {}", before.name, wave.name));
        }
        describe_settings(&before.settings, &wave.settings, &title, lines);
    }
    if !counterparts.iter().flatten().is_sorted() {
        lines.push(format!("the waves of rollout {name} are in another order"));
    }
    let mut moves = BTreeMap::<_, BTreeSet<_>>::new();
    for cluster in clusters.affected(pair, false).into_iter().filter(|cluster| old.selector.matches(cluster.old)) {
        if let (Some(before), Some(after)) = (old.wave_of(cluster.old), new.wave_of(cluster.new))
            && counterparts[before] != Some(after)
        {
            moves.entry((before, after)).or_default().insert(cluster.name);
        }
    }
    for ((before, after), moved) in moves {
        let before = &old.waves[before].name;
        let after = &new.waves[after].name;
        lines.push(format!("rollout {name}: from wave {before} to wave {after}: {}", short_list(moved)));
    }
}
