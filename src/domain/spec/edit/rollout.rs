//! What an edit does to the guards that a rollout has itself.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{
    CheckSpecSummary, Consent, FleetSpecSummary, GuardCollector, MethodSpecSummary, RolloutSpecSummary, SettingSummary,
    WaveSpecSummary,
    pairs::{ClusterPair, ClusterPairs, RolloutPair, counterparts},
    summary::has_lost_part,
};
use crate::domain::types::names::{RolloutName, short_list};

pub(super) fn compare(
    old_fleet: &FleetSpecSummary,
    new_fleet: &FleetSpecSummary,
    rollout: &RolloutPair<'_>,
    clusters: &ClusterPairs<'_>,
    now: Timestamp,
    report: &mut GuardCollector<'_>,
) {
    let (name, new) = (rollout.name, rollout.new);
    let Some(old) = rollout.old.filter(|_| old_fleet.digest != new_fleet.digest) else { return };
    compare_settings(&old.settings, &new.settings, name.as_str(), &format!("rollout {name}"), report);
    compare_conditions(old, new, now, report);
    compare_order(old, new, old_fleet, new_fleet, report);
    compare_waves(old, new, report);
    let members = clusters.affected(rollout, false);
    let methods: BTreeSet<_> = members.iter().map(|it| (old.override_of(it.old), new.override_of(it.new))).collect();
    for (was, is) in methods {
        compare_methods(old.method(was), new.method(is), report);
    }
    find_wider_overrides(old, new, report);
    find_lost_labels(new_fleet, rollout, &clusters.affected(rollout, true), report);
}

/// `owner` is the name in the guard's id, and `title` names the rollout or the wave in messages.
fn compare_settings(
    old: &BTreeMap<String, SettingSummary>,
    new: &BTreeMap<String, SettingSummary>,
    owner: &str,
    title: &str,
    report: &mut GuardCollector<'_>,
) {
    for (key, was) in old {
        let Some(is) = new.get(key).filter(|is| is.text != was.text && is.strictness < was.strictness) else {
            continue;
        };
        let id = format!("{key}/{owner}");
        if is.is_written || !was.is_written {
            report.add(id, is.change_from(was, key, title), Consent::Given);
            continue;
        }
        let consent =
            if is.text.is_empty() { Consent::NeedsRemoved } else { Consent::NeedsLine(format!("{key}: {}", is.text)) };
        report.add(id, format!("`{key}: {}` is gone from {title}", was.text), consent);
    }
}

impl SettingSummary {
    pub(super) fn change_from(&self, old: &Self, key: &str, title: &str) -> String {
        let [was, is] = [old, self].map(|setting| if setting.text.is_empty() { "none" } else { &setting.text });
        format!("{title}: {key} changes from {was} to {is}")
    }
}

fn compare_conditions(
    old: &RolloutSpecSummary,
    new: &RolloutSpecSummary,
    now: Timestamp,
    report: &mut GuardCollector<'_>,
) {
    let name = report.rollout;
    if report.has_lost_part(&old.selector, &new.selector) {
        let text = format!("rollout {name} has lost its selector `{}`, or a part of it", old.selector);
        report.add(format!("selector/{name}"), text, Consent::NeedsRemoved);
    }
    if let (Some(from), None) = (&old.from, &new.from) {
        let text = format!("`from: {from}` is gone from rollout {name}");
        report.add(format!("from/{name}"), text, Consent::NeedsRemoved);
    }
    match (old.upgrade_at, new.upgrade_at) {
        (Some(was), None) if was > now => {
            let text = format!("`upgradeAt: {was:.0}` is gone from rollout {name}");
            report.add(format!("upgradeAt/{name}"), text, Consent::NeedsRemoved);
        }
        (Some(was), Some(is)) if was > now && is < was => {
            let text = format!("rollout {name}: upgradeAt changes from {was:.0} to {is:.0}");
            report.add(format!("upgradeAt/{name}"), text, Consent::Given);
        }
        _ => {}
    }
    if let Some(exempt) = new.exempt.as_ref().filter(|_| old.exempt != new.exempt) {
        report.add(format!("exempt/{name}"), format!("rollout {name} is {exempt}"), Consent::Given);
    }
    for waiver in new.waivers.iter().filter(|waiver| !old.waivers.contains(waiver)) {
        let finding = waiver["finding"].as_str().unwrap_or_default();
        let mut dropped = old.waivers.iter().filter(|earlier| !new.waivers.contains(earlier));
        let (text, consent) = if dropped.any(|earlier| has_lost_part(earlier, waiver)) {
            (format!("the waiver of {finding} in rollout {name} has lost a key"), Consent::NeedsRemoved)
        } else {
            (format!("rollout {name} waives {finding}"), Consent::Given)
        };
        report.add(format!("waive/{name}"), text, consent);
    }
}

fn compare_order(
    old: &RolloutSpecSummary,
    new: &RolloutSpecSummary,
    old_fleet: &FleetSpecSummary,
    new_fleet: &FleetSpecSummary,
    report: &mut GuardCollector<'_>,
) {
    let target =
        |fleet: &FleetSpecSummary, name: &RolloutName| fleet.rollouts.get(name).map(|it| it.own.target.clone());
    for other in old.after.iter().filter(|other| !new.after.contains(other)) {
        let is_renamed = !new_fleet.rollouts.contains_key(other)
            && new.after.iter().any(|name| target(new_fleet, name) == target(old_fleet, other));
        if !is_renamed {
            let text = format!("rollout {} no longer comes after {other}", report.rollout);
            report.add(format!("after/{other}"), text, Consent::NeedsRemoved);
        }
    }
}

pub(super) fn wave_counterparts(old: &RolloutSpecSummary, new: &RolloutSpecSummary) -> Vec<Option<usize>> {
    let tests: [fn(&WaveSpecSummary, &WaveSpecSummary) -> bool; 2] =
        [|a, b| a.name == b.name, |a, b| a.selector == b.selector];
    counterparts(&old.waves, &new.waves, &tests)
}

fn compare_waves(old: &RolloutSpecSummary, new: &RolloutSpecSummary, report: &mut GuardCollector<'_>) {
    let rollout = report.rollout;
    for (was, counterpart) in old.waves.iter().zip(wave_counterparts(old, new)) {
        let Some(is) = counterpart.map(|index| &new.waves[index]) else {
            let text = format!("wave {} is gone from rollout {rollout}", was.name);
            report.add(format!("wave/{}", was.name), text, Consent::NeedsRemoved);
            continue;
        };
        let title = format!("wave {} of rollout {rollout}", is.name);
        if report.has_lost_part(&was.selector, &is.selector) {
            let text = format!("{title} has lost its selector `{}`, or a part of it", was.selector);
            report.add(format!("wave/{}", is.name), text, Consent::NeedsRemoved);
        }
        compare_settings(&was.settings, &is.settings, is.name.as_str(), &title, report);
    }
}

pub(super) fn check_counterparts(old: &MethodSpecSummary, new: &MethodSpecSummary) -> Vec<Option<usize>> {
    let tests: [fn(&CheckSpecSummary, &CheckSpecSummary) -> bool; 2] =
        [|a, b| a.settings == b.settings, |a, b| a.name == b.name];
    counterparts(&old.checks, &new.checks, &tests)
}

/// Some cluster was moved by `old`, and is now moved by `new`.
fn compare_methods(old: &MethodSpecSummary, new: &MethodSpecSummary, report: &mut GuardCollector<'_>) {
    let rollout = report.rollout;
    for (was, counterpart) in old.checks.iter().zip(check_counterparts(old, new)) {
        let (name, id) = (&was.name, format!("check/{}", was.name));
        match counterpart.map(|index| &new.checks[index]) {
            None => {
                let consent = if new.says_no_checks { Consent::Given } else { Consent::NeedsRemoved };
                report.add(id, format!("check {name} is gone from rollout {rollout}"), consent);
            }
            Some(is) if has_lost_part(&was.settings, &is.settings) => {
                let text = format!("check {name} of rollout {rollout} has lost a key or an item");
                report.add(id, text, Consent::NeedsRemoved);
            }
            Some(_) => {}
        }
    }
    let differences = [("version", old.version != new.version), ("driver", old.driver != new.driver)];
    for (key, differs) in differences {
        if differs && old.own_keys.contains(key) && !new.own_keys.contains(key) {
            let text = format!("clusters of rollout {rollout} have lost the {key} that an override gave them");
            report.add(format!("override/{rollout}"), text, Consent::NeedsRemoved);
        }
    }
    if has_lost_part(&old.driver, &new.driver) {
        let text = format!("the driver of rollout {rollout} has lost a key or an item");
        report.add(format!("driver/{rollout}"), text, Consent::NeedsRemoved);
    }
    // Another version has stops of its own.
    let lost_stops: Vec<_> = old.via.iter().filter(|stop| !new.via.contains(stop)).collect();
    if old.version == new.version && !lost_stops.is_empty() && new.via.iter().all(|stop| old.via.contains(stop)) {
        let text = format!("rollout {rollout} no longer stops at {}", short_list(lost_stops));
        report.add(format!("via/{rollout}"), text, Consent::NeedsRemoved);
    }
}

fn find_wider_overrides(old: &RolloutSpecSummary, new: &RolloutSpecSummary, report: &mut GuardCollector<'_>) {
    for ((was, _), (is, _)) in old.overrides.iter().zip(&new.overrides) {
        if report.has_lost_part(was, is) && new.overrides.iter().all(|(other, _)| other != was) {
            let text = format!("an override of rollout {} has lost a part of its selector `{was}`", report.rollout);
            report.add(format!("override/{}", report.rollout), text, Consent::NeedsRemoved);
        }
    }
}

/// A label that is lost can bring a cluster into a rollout, another wave, a window or another group of a limit.
fn find_lost_labels(
    fleet: &FleetSpecSummary,
    rollout: &RolloutPair<'_>,
    relabelled: &[&ClusterPair<'_>],
    report: &mut GuardCollector<'_>,
) {
    let mut lost = BTreeMap::<_, Vec<_>>::new();
    for cluster in relabelled {
        let mut complete = cluster.old.clone();
        complete.extend(cluster.new.clone());
        let gains_window = fleet.windows.iter().any(|window| {
            window.scope.selects(rollout.name, cluster.new) && !window.scope.selects(rollout.name, &complete)
        });
        let is_less_guarded = !rollout.new.selector.matches(&complete)
            || rollout.new.wave_of(cluster.new).is_some_and(|wave| Some(wave) != rollout.new.wave_of(&complete))
            || rollout.new.override_of(cluster.new) != rollout.new.override_of(&complete)
            || gains_window;
        for key in cluster.old.keys().filter(|key| !cluster.new.contains_key(*key)) {
            if is_less_guarded || fleet.limits.iter().any(|limit| limit.per.as_ref() == Some(key)) {
                lost.entry(key).or_default().push(cluster.name);
            }
        }
    }
    for (key, clusters) in lost {
        let text = format!("the label {key} is gone from {}", short_list(clusters));
        report.add(format!("label/{key}"), text, Consent::NeedsRemoved);
    }
}
