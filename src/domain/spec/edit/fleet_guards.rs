//! Finds the fleet-wide guards that an edit weakens: freezes, limits, windows and discovery.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{
    Consent, FleetSpecSummary, FreezeSpecSummary, GuardCollector, LimitSpecSummary, WindowSpecSummary,
    pairs::{ClusterPair, ClusterPairs, RolloutPair},
    summary::is_truncated,
};
use crate::domain::{
    spec::fleet::GuardScope,
    types::{int_or_percent::IntOrPercent, names::short_list},
};

/// A window that loses any of these keys is open for longer, or at other times.
const NARROWING_KEYS: [&str; 3] = ["days", "timezone", "minRemaining"];

/// Adds to `guards` each fleet-wide guard that restricts this rollout less than before.
pub(super) fn compare(
    old: &FleetSpecSummary,
    new: &FleetSpecSummary,
    rollout: &RolloutPair<'_>,
    clusters: &ClusterPairs<'_>,
    now: Timestamp,
    guards: &mut GuardCollector<'_>,
) {
    // The file is unchanged, so the difference comes from discovery. Relabelling a cluster in its hub is not an edit.
    if old.digest == new.digest {
        return;
    }
    for freeze in old.freezes.iter().filter(|freeze| freeze.end > now) {
        let covered = covered_clusters(&freeze.scope, rollout, clusters, new.freezes.contains(freeze));
        compare_freeze(freeze, new, rollout, covered, now, guards);
    }
    for limit in &old.limits {
        let covered = covered_clusters(&limit.scope, rollout, clusters, new.limits.contains(limit));
        compare_limit(limit, old, new, rollout, covered, guards);
    }
    let members = clusters.affected(rollout, old.windows == new.windows);
    find_lost_windows(old, new, rollout, &members, guards);
    for window in &new.windows {
        if let Some(earlier) = old.windows.iter().find(|earlier| earlier.name == window.name) {
            compare_window(earlier, window, rollout, &members, guards);
        }
    }
    for (kind, keys) in new.discovery.iter().filter(|entry| !old.discovery.contains(entry)) {
        let mut dropped = old.discovery.iter().filter(|entry| !new.discovery.contains(entry));
        if dropped.any(|(old_kind, old_keys)| old_kind == kind && is_truncated(old_keys, keys)) {
            let text = format!("the discovery by {kind} has lost a key, and may find more clusters");
            guards.add(format!("discovery/{kind}"), text, Consent::NeedsRemoved);
        }
    }
}

/// The rollout's clusters that a guard applied to, and for which the edit may have changed that guard.
fn covered_clusters<'a>(
    scope: &GuardScope,
    rollout: &RolloutPair<'_>,
    clusters: &'a ClusterPairs<'a>,
    is_unchanged: bool,
) -> Vec<&'a ClusterPair<'a>> {
    let mut covered = clusters.affected(rollout, is_unchanged);
    covered.retain(|cluster| scope.selects(rollout.old_name, cluster.old));
    covered
}

/// Whether the scope `new` covers the cluster in every stream that the scope `old` covered.
fn still_covers(old: &GuardScope, new: &GuardScope, rollout: &RolloutPair<'_>, cluster: &ClusterPair<'_>) -> bool {
    let has_streams =
        new.streams.is_empty() || (!old.streams.is_empty() && old.streams.iter().all(|stream| new.covers(*stream)));
    has_streams && new.selects(rollout.name, cluster.new)
}

fn cluster_names(clusters: &[&ClusterPair<'_>]) -> String {
    short_list(clusters.iter().map(|cluster| cluster.name))
}

/// `uncovered` starts as the clusters that the old freeze covered, and loses each cluster that a new freeze covers.
fn compare_freeze(
    freeze: &FreezeSpecSummary,
    new: &FleetSpecSummary,
    rollout: &RolloutPair<'_>,
    mut uncovered: Vec<&ClusterPair<'_>>,
    now: Timestamp,
    guards: &mut GuardCollector<'_>,
) {
    for other in new.freezes.iter().filter(|other| other.start <= freeze.start.max(now) && other.end >= freeze.end) {
        uncovered.retain(|cluster| !still_covers(&freeze.scope, &other.scope, rollout, cluster));
    }
    if uncovered.is_empty() {
        return;
    }
    let name = &freeze.name;
    let (text, consent) = match new.freezes.iter().find(|other| other.name == *name) {
        None => (format!("freeze {name} is gone, and was to last until {:.0}", freeze.end), Consent::NeedsRemoved),
        Some(same) if uncovered.iter().any(|cluster| !still_covers(&freeze.scope, &same.scope, rollout, cluster)) => (
            format!("freeze {name} no longer holds all upgrades of {}", cluster_names(&uncovered)),
            Consent::NeedsRemoved,
        ),
        // The entry has been reused for next year's freeze while this year's freeze still lasts.
        Some(same) if freeze.start <= now && same.start > now => {
            (format!("freeze {name} had begun, and now begins only at {:.0}", same.start), Consent::NeedsRemoved)
        }
        Some(same) if freeze.has_timezone && !same.has_timezone => {
            (format!("freeze {name} has lost its timezone"), Consent::NeedsLine("timezone: UTC".into()))
        }
        Some(same) => {
            (format!("freeze {name} now lasts only from {:.0} to {:.0}", same.start, same.end), Consent::Given)
        }
    };
    guards.add(format!("freeze/{name}"), text, consent);
}

fn is_as_strict(new: &LimitSpecSummary, old: &LimitSpecSummary) -> bool {
    match (new.max_concurrent, old.max_concurrent) {
        (IntOrPercent::Count(count), IntOrPercent::Count(earlier)) => {
            count <= earlier && (new.per == old.per || new.per.is_none())
        }
        (IntOrPercent::Percent(share), IntOrPercent::Percent(earlier)) => share <= earlier && new.per == old.per,
        _ => false,
    }
}

/// `uncovered` starts as the clusters that the old limit covered, and loses each cluster that an equally strict new
/// limit covers.
fn compare_limit(
    limit: &LimitSpecSummary,
    old: &FleetSpecSummary,
    new: &FleetSpecSummary,
    rollout: &RolloutPair<'_>,
    mut uncovered: Vec<&ClusterPair<'_>>,
    guards: &mut GuardCollector<'_>,
) {
    for other in new.limits.iter().filter(|other| is_as_strict(other, limit)) {
        uncovered.retain(|cluster| !still_covers(&limit.scope, &other.scope, rollout, cluster));
    }
    if uncovered.is_empty() {
        return;
    }
    let mut edited = new.limits.iter().filter(|other| !old.limits.contains(other));
    let successor = edited.find(|other| {
        let has_lost_per = limit.per.is_some() && other.per.is_none();
        let is_alike = other.name == limit.name || other.scope == limit.scope;
        is_alike
            && !has_lost_per
            && uncovered.iter().all(|cluster| still_covers(&limit.scope, &other.scope, rollout, cluster))
    });
    let name = &limit.name;
    let old_limit = limit.text();
    let (text, consent) = match successor {
        Some(successor) => (format!("limit {name} changes from {old_limit} to {}", successor.text()), Consent::Given),
        None => {
            (format!("limit {name} ({old_limit}) no longer holds {}", cluster_names(&uncovered)), Consent::NeedsRemoved)
        }
    };
    guards.add(format!("limit/{name}"), text, consent);
}

/// Finds the windows whose loss leaves some of `members` without any window.
fn find_lost_windows(
    old: &FleetSpecSummary,
    new: &FleetSpecSummary,
    rollout: &RolloutPair<'_>,
    members: &[&ClusterPair<'_>],
    guards: &mut GuardCollector<'_>,
) {
    let is_always_open = |window: &WindowSpecSummary| window.keys.get("always").is_some_and(|value| value == "true");
    for window in new.windows.iter().filter(|window| is_always_open(window) && !old.windows.is_empty()) {
        let was_always_open = |cluster: &ClusterPair<'_>| {
            old.windows.iter().any(|old| is_always_open(old) && old.scope.selects(rollout.old_name, cluster.old))
        };
        let selected = members.iter().copied().filter(|cluster| window.scope.selects(rollout.name, cluster.new));
        let opened: Vec<_> = selected.filter(|cluster| !was_always_open(cluster)).collect();
        if !opened.is_empty() {
            let text = format!("window {} lets upgrades start at any time in {}", window.name, cluster_names(&opened));
            guards.add(format!("window/{}", window.name), text, Consent::Given);
        }
    }

    let mut lost = BTreeSet::new();
    let mut left_without = Vec::new();
    for cluster in members {
        if new.windows.iter().any(|window| window.scope.selects(rollout.name, cluster.new)) {
            continue;
        }
        let mut old_windows: Vec<_> =
            old.windows.iter().filter(|window| window.scope.selects(rollout.old_name, cluster.old)).collect();
        // The cluster had no window, which blocked its upgrades. In a fleet without windows nothing blocks them.
        if old_windows.is_empty() && new.windows.is_empty() {
            old_windows.extend(&old.windows);
        }
        if !old_windows.is_empty() {
            lost.extend(old_windows.iter().map(|window| &window.name));
            left_without.push(*cluster);
        }
    }
    for name in lost {
        let text = if new.windows.is_empty() {
            format!("window {name} is gone, and with no windows upgrades start at any time")
        } else {
            format!("without window {name}, there is no window for {}", cluster_names(&left_without))
        };
        guards.add(format!("window/{name}"), text, Consent::NeedsRemoved);
    }
}

fn compare_window(
    old: &WindowSpecSummary,
    new: &WindowSpecSummary,
    rollout: &RolloutPair<'_>,
    members: &[&ClusterPair<'_>],
    guards: &mut GuardCollector<'_>,
) {
    let members: Vec<_> = members.iter().filter(|cluster| new.scope.selects(rollout.name, cluster.new)).collect();
    if members.is_empty() {
        return;
    }
    // A window that is rewritten in another form does not use `days`, so a missing key is no loss.
    let is_same_form = old.keys.contains_key("from") == new.keys.contains_key("from");
    let is_lost = |key: &&str| is_same_form && old.keys.contains_key(*key) && !new.keys.contains_key(*key);
    let mut lost: Vec<_> = NARROWING_KEYS.into_iter().filter(is_lost).collect();
    if !old.scope.streams.is_empty() && new.scope.streams.is_empty() {
        lost.push("streams");
    }
    if members.iter().any(|cluster| !old.scope.selects(rollout.old_name, cluster.old)) {
        if guards.is_truncated_selector(&old.scope.selector, &new.scope.selector) {
            lost.push("selector");
        }
        if !old.scope.rollouts.is_empty() && new.scope.rollouts.is_empty() {
            lost.push("rollouts");
        }
    }
    if !lost.is_empty() {
        let text = format!("window {} has lost its {}", new.name, lost.join(" and "));
        guards.add(format!("window/{}", new.name), text, Consent::NeedsRemoved);
    }
}
