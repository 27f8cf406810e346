//! Finds the guards of a single rollout that an edit weakens: its settings, conditions, waves, checks and overrides.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{
    CheckSpecSummary, Consent, FleetSpecSummary, GuardCollector, MethodSpecSummary, RolloutSpecSummary, SettingSummary,
    WaveSpecSummary, follow_guards, hook_guards,
    pairs::{ClusterPair, ClusterPairs, RolloutPair, counterparts},
    summary::is_truncated,
};
use crate::domain::{
    spec::after::earlier_in_cluster,
    types::names::{RolloutName, short_list},
};

/// Adds to `guards` each guard of this rollout that is weaker than before.
pub(super) fn compare(
    old_fleet: &FleetSpecSummary,
    new_fleet: &FleetSpecSummary,
    rollout: &RolloutPair<'_>,
    clusters: &ClusterPairs<'_>,
    now: Timestamp,
    guards: &mut GuardCollector<'_>,
) {
    let RolloutPair { name, old: Some(old), new, .. } = *rollout else { return };
    if old_fleet.digest == new_fleet.digest {
        return;
    }
    compare_settings(&old.settings, &new.settings, name.as_str(), &format!("rollout {name}"), guards);
    compare_conditions(old, new, now, guards);
    compare_after(old, new, old_fleet, new_fleet, guards);
    compare_waves(old, new, guards);
    follow_guards::compare_blocked(old, new, guards);
    let members = clusters.affected(rollout, false);
    find_lost_approvers(old, new, &members, guards);
    let methods: BTreeSet<_> =
        members.iter().map(|cluster| (old.override_of(cluster.old), new.override_of(cluster.new))).collect();
    for (before, after) in methods {
        compare_methods(old.method(before), new.method(after), guards);
    }
    find_wider_overrides(old, new, guards);
    find_lost_labels(new_fleet, rollout, &clusters.affected(rollout, true), guards);
}

/// `owner` is the name in the guard's id, and `title` names the rollout or the wave in messages.
pub(super) fn compare_settings(
    old: &BTreeMap<String, SettingSummary>,
    new: &BTreeMap<String, SettingSummary>,
    owner: &str,
    title: &str,
    guards: &mut GuardCollector<'_>,
) {
    for (key, before) in old {
        let Some(after) =
            new.get(key).filter(|after| after.text != before.text && after.strictness < before.strictness)
        else {
            continue;
        };
        let id = format!("{key}/{owner}");
        if after.is_written || !before.is_written {
            guards.add(id, after.change_from(before, key, title), Consent::Given);
            continue;
        }
        let consent = if after.text.is_empty() {
            Consent::NeedsRemoved
        } else {
            Consent::NeedsLine(format!("{key}: {}", after.text))
        };
        guards.add(id, format!("`{key}: {}` is gone from {title}", before.text), consent);
    }
}

impl SettingSummary {
    pub(super) fn change_from(&self, old: &Self, key: &str, title: &str) -> String {
        let [before, after] = [old, self].map(|setting| if setting.text.is_empty() { "none" } else { &setting.text });
        format!("{title}: {key} changes from {before} to {after}")
    }
}

/// Compares the keys that decide which targets are upgraded and when: `selector`, `from`, `upgradeAt`, `exempt` and
/// `waive`.
fn compare_conditions(
    old: &RolloutSpecSummary,
    new: &RolloutSpecSummary,
    now: Timestamp,
    guards: &mut GuardCollector<'_>,
) {
    let name = guards.rollout;
    if guards.is_truncated_selector(&old.selector, &new.selector) {
        let text = format!("rollout {name} has lost its selector `{}`, or a part of it", old.selector);
        guards.add(format!("selector/{name}"), text, Consent::NeedsRemoved);
    }
    if let (Some(from), None) = (&old.from, &new.from) {
        let text = format!("`from: {from}` is gone from rollout {name}");
        guards.add(format!("from/{name}"), text, Consent::NeedsRemoved);
    }
    match (old.upgrade_at, new.upgrade_at) {
        (Some(before), None) if before > now => {
            let text = format!("`upgradeAt: {before:.0}` is gone from rollout {name}");
            guards.add(format!("upgradeAt/{name}"), text, Consent::NeedsRemoved);
        }
        (Some(before), Some(after)) if before > now && after < before => {
            let text = format!("rollout {name}: upgradeAt changes from {before:.0} to {after:.0}");
            guards.add(format!("upgradeAt/{name}"), text, Consent::Given);
        }
        _ => {}
    }
    if let Some(exempt) = &new.exempt
        && old.exempt != new.exempt
    {
        guards.add(format!("exempt/{name}"), format!("rollout {name} is {exempt}"), Consent::Given);
    }
    for waiver in new.waivers.iter().filter(|waiver| !old.waivers.contains(waiver)) {
        let finding = waiver["finding"].as_str().unwrap_or_default();
        let mut dropped = old.waivers.iter().filter(|earlier| !new.waivers.contains(earlier));
        let (text, consent) = if dropped.any(|earlier| is_truncated(earlier, waiver)) {
            (format!("the waiver of {finding} in rollout {name} has lost a key"), Consent::NeedsRemoved)
        } else {
            (format!("rollout {name} waives {finding}"), Consent::Given)
        };
        guards.add(format!("waive/{name}"), text, consent);
    }
}

/// Finds the rollouts that are gone from `after`, or whose scope is narrower. Renaming such a rollout is no loss.
fn compare_after(
    old: &RolloutSpecSummary,
    new: &RolloutSpecSummary,
    old_fleet: &FleetSpecSummary,
    new_fleet: &FleetSpecSummary,
    guards: &mut GuardCollector<'_>,
) {
    let target = |fleet: &FleetSpecSummary, name: &RolloutName| {
        fleet.rollouts.get(name).map(|rollout| rollout.own.target.clone())
    };
    let rollout = guards.rollout;
    for other in &old.after {
        let is_new_name = |name: &&RolloutName| {
            !new_fleet.rollouts.contains_key(other) && target(new_fleet, name) == target(old_fleet, other)
        };
        let id = format!("after/{other}");
        match new.after.iter().find(|name| *name == other).or_else(|| new.after.iter().find(is_new_name)) {
            None => guards.add(id, format!("rollout {rollout} no longer comes after {other}"), Consent::NeedsRemoved),
            // An item that loses its `scope` has the scope `fleet`, so a truncated file cannot make this change.
            Some(name) if new.after_in_cluster.contains(name) && !old.after_in_cluster.contains(other) => {
                let text =
                    format!("rollout {rollout} now waits for {name} in each cluster, and not in the whole fleet");
                guards.add(id, text, Consent::Given);
            }
            Some(_) => {}
        }
    }
}

pub(super) fn wave_counterparts(old: &RolloutSpecSummary, new: &RolloutSpecSummary) -> Vec<Option<usize>> {
    let tests: [fn(&WaveSpecSummary, &WaveSpecSummary) -> bool; 2] =
        [|a, b| a.name == b.name, |a, b| a.selector == b.selector];
    counterparts(&old.waves, &new.waves, &tests)
}

/// Finds the clusters that move to a wave which needs fewer approvers, or other ones.
fn find_lost_approvers(
    old: &RolloutSpecSummary,
    new: &RolloutSpecSummary,
    members: &[&ClusterPair<'_>],
    guards: &mut GuardCollector<'_>,
) {
    let counterparts = wave_counterparts(old, new);
    let mut moves = BTreeMap::<_, Vec<_>>::new();
    for cluster in members.iter().filter(|cluster| old.selector.matches(cluster.old)) {
        if let Some((before, after)) = old.wave_of(cluster.old).zip(new.wave_of(cluster.new))
            && counterparts[before].is_some_and(|counterpart| counterpart != after)
        {
            moves.entry((before, after)).or_default().push(cluster.name);
        }
    }
    for ((before, after), moved) in moves {
        let (before, after) = (&old.waves[before], &new.waves[after]);
        let settings = |key| before.settings.get(key).zip(after.settings.get(key));
        let needs_fewer = settings("approval").is_some_and(|(old, new)| new.strictness < old.strictness);
        if needs_fewer || settings("groups").is_some_and(|(old, new)| !old.text.is_empty() && new.text != old.text) {
            let (rollout, wave) = (guards.rollout, &before.name);
            let text = format!("rollout {rollout}: the approval of wave {wave} no longer holds {}", short_list(moved));
            guards.add(format!("clusters/{wave}"), text, Consent::Given);
        }
    }
}

fn compare_waves(old: &RolloutSpecSummary, new: &RolloutSpecSummary, guards: &mut GuardCollector<'_>) {
    let rollout = guards.rollout;
    for (before, counterpart) in old.waves.iter().zip(wave_counterparts(old, new)) {
        let Some(after) = counterpart.map(|index| &new.waves[index]) else {
            let text = format!("wave {} is gone from rollout {rollout}", before.name);
            guards.add(format!("wave/{}", before.name), text, Consent::NeedsRemoved);
            continue;
        };
        let title = format!("wave {} of rollout {rollout}", after.name);
        if guards.is_truncated_selector(&before.selector, &after.selector) {
            let text = format!("{title} has lost its selector `{}`, or a part of it", before.selector);
            guards.add(format!("wave/{}", after.name), text, Consent::NeedsRemoved);
        }
        compare_settings(&before.settings, &after.settings, after.name.as_str(), &title, guards);
    }
}

pub(super) fn check_counterparts(old: &MethodSpecSummary, new: &MethodSpecSummary) -> Vec<Option<usize>> {
    let tests: [fn(&CheckSpecSummary, &CheckSpecSummary) -> bool; 2] =
        [|a, b| a.settings == b.settings, |a, b| a.name == b.name];
    counterparts(&old.checks, &new.checks, &tests)
}

/// Compares the old and the new upgrade method of at least one cluster.
fn compare_methods(old: &MethodSpecSummary, new: &MethodSpecSummary, guards: &mut GuardCollector<'_>) {
    let rollout = guards.rollout;
    for (before, counterpart) in old.checks.iter().zip(check_counterparts(old, new)) {
        let name = &before.name;
        let id = format!("check/{name}");
        match counterpart.map(|index| &new.checks[index]) {
            None => {
                let consent = if new.says_no_checks { Consent::Given } else { Consent::NeedsRemoved };
                guards.add(id, format!("check {name} is gone from rollout {rollout}"), consent);
            }
            Some(after) if is_truncated(&before.settings, &after.settings) => {
                let text = format!("check {name} of rollout {rollout} has lost a key or an item");
                guards.add(id, text, Consent::NeedsRemoved);
            }
            Some(_) => {}
        }
    }
    hook_guards::compare(old, new, guards);
    follow_guards::compare(old, new, guards);
    let differences = [("version", old.version_text() != new.version_text()), ("driver", old.driver != new.driver)];
    for (key, differs) in differences {
        if differs && old.own_keys.contains(key) && !new.own_keys.contains(key) {
            let text = format!("clusters of rollout {rollout} have lost the {key} that an override gave them");
            guards.add(format!("override/{rollout}"), text, Consent::NeedsRemoved);
        }
    }
    if is_truncated(&old.driver, &new.driver) {
        let text = format!("the driver of rollout {rollout} has lost a key or an item");
        guards.add(format!("driver/{rollout}"), text, Consent::NeedsRemoved);
    }
    // A rollout to another version has its own hops, so a different `via` is no loss.
    let lost_hops: Vec<_> = old.via.iter().filter(|hop| !new.via.contains(hop)).collect();
    if old.version == new.version && !lost_hops.is_empty() && new.via.iter().all(|hop| old.via.contains(hop)) {
        let text = format!("rollout {rollout} no longer stops at {}", short_list(lost_hops));
        guards.add(format!("via/{rollout}"), text, Consent::NeedsRemoved);
    }
}

fn find_wider_overrides(old: &RolloutSpecSummary, new: &RolloutSpecSummary, guards: &mut GuardCollector<'_>) {
    for ((before, _), (after, _)) in old.overrides.iter().zip(&new.overrides) {
        if guards.is_truncated_selector(before, after) && new.overrides.iter().all(|(other, _)| other != before) {
            let text = format!("an override of rollout {} has lost a part of its selector `{before}`", guards.rollout);
            guards.add(format!("override/{}", guards.rollout), text, Consent::NeedsRemoved);
        }
    }
}

/// Losing a label can move a cluster into a rollout, another wave, a window, or another group of a limit. It can also
/// move the cluster out of an earlier rollout that the cluster was waiting for.
fn find_lost_labels(
    fleet: &FleetSpecSummary,
    rollout: &RolloutPair<'_>,
    relabelled: &[&ClusterPair<'_>],
    guards: &mut GuardCollector<'_>,
) {
    let after_of =
        |name: &RolloutName| fleet.rollouts.get(name).map(RolloutSpecSummary::earlier_rollouts).unwrap_or_default();
    let earlier_rollouts = earlier_in_cluster(rollout.name, after_of);
    let mut lost = BTreeMap::<_, Vec<_>>::new();
    for cluster in relabelled {
        let mut with_lost_labels = cluster.old.clone();
        with_lost_labels.extend(cluster.new.clone());
        let gains_window = fleet.windows.iter().any(|window| {
            window.scope.selects(rollout.name, cluster.new) && !window.scope.selects(rollout.name, &with_lost_labels)
        });
        let leaves_earlier_rollout = earlier_rollouts
            .iter()
            .filter_map(|name| fleet.rollouts.get(name))
            .any(|earlier| earlier.selector.matches(&with_lost_labels) && !earlier.selector.matches(cluster.new));
        let is_less_guarded = !rollout.new.selector.matches(&with_lost_labels)
            || rollout
                .new
                .wave_of(cluster.new)
                .is_some_and(|wave| Some(wave) != rollout.new.wave_of(&with_lost_labels))
            || rollout.new.override_of(cluster.new) != rollout.new.override_of(&with_lost_labels)
            || gains_window
            || leaves_earlier_rollout;
        for key in cluster.old.keys().filter(|key| !cluster.new.contains_key(*key)) {
            if is_less_guarded || fleet.limits.iter().any(|limit| limit.per.as_ref() == Some(key)) {
                lost.entry(key).or_default().push(cluster.name);
            }
        }
    }
    for (key, clusters) in lost {
        let text = format!("the label {key} is gone from {}", short_list(clusters));
        guards.add(format!("label/{key}"), text, Consent::NeedsRemoved);
    }
}
