//! Gauges for the state of clusters, upgrades and runs.

use std::collections::{HashMap, HashSet};

use strum::IntoEnumIterator;

use super::encoder::{Exposition, Family, unix_seconds};
use crate::domain::{events::state::State, health::ConditionStatus, upgrade::Phase};

pub fn write(state: &State, exposition: &mut Exposition) {
    exposition.add(clusters(state));
    exposition.add(upgrades(state));
    exposition.add(runs(state));
    exposition.add(sources(state));
}

fn clusters(state: &State) -> [Family; 2] {
    let mut up = Family::gauge("cluster_up", &["cluster"], "1 if the last probe reached the cluster.");
    let mut health =
        Family::gauge("health_condition", &["cluster", "component", "condition"], "1 if the condition is true.");
    for cluster in state.clusters.values().filter(|cluster| cluster.listed) {
        let name = cluster.name.as_str();
        if let Some(reachable) = cluster.reachable {
            up.set(&[name], reachable);
        }
        for (component, conditions) in &cluster.components {
            for condition in conditions {
                health.set(&[name, component, &condition.kind.to_string()], condition.status == ConditionStatus::True);
            }
        }
    }
    [up, health]
}

fn upgrades(state: &State) -> [Family; 8] {
    let gauge = |name, more: &[&'static str], help| {
        Family::gauge(name, &[&["cluster", "rollout", "target"], more].concat(), help)
    };
    let mut phase = gauge("upgrade_phase", &["phase", "reason"], "1, with the upgrade's phase and its reason.");
    let mut result = gauge(
        "upgrade_result",
        &["preceding_version", "version", "stream", "alerts"],
        "The target's latest attempt: 1 if it was clean.",
    );
    let mut start = gauge("upgrade_start_timestamp_seconds", &[], "When the attempt in flight started.");
    let mut progress = gauge("upgrade_progress_ratio", &[], "How far the attempt in flight has come.");
    let mut drains = gauge("node_drain_stalled", &["node"], "1, with a node whose drain does not end.");
    let mut invalid = gauge("validation_failed", &[], "1 if preflight keeps the upgrade from starting.");
    let mut version = gauge("version_info", &["version"], "1, with the version that the target runs.");
    let mut incident =
        gauge("upgrade_incident_start_timestamp_seconds", &["excused"], "Since when an upgraded target is unhealthy.");
    for upgrade in state.upgrades.values().filter(|upgrade| upgrade.is_shown()) {
        let id = [upgrade.id.cluster.as_str(), upgrade.id.rollout.as_str(), upgrade.id.target.as_str()];
        let reason = upgrade.reason().map(|reason| reason.to_string()).unwrap_or_default();
        phase.set(&[&id[..], &[&upgrade.phase().to_string(), &reason]].concat(), 1);
        // A target that was found on the version has no attempt either, but its incident is not a failed preflight.
        let has_not_started = upgrade.attempt().is_none() && upgrade.on_version().is_none();
        invalid.set(&id, has_not_started && upgrade.waits().any(|wait| wait.reason.fails_validation()));
        if let Some(since) = upgrade.incident().map(|incident| incident.since) {
            let excused = if upgrade.has_counted_incident() { "false" } else { "true" };
            incident.set(&[&id[..], &[excused]].concat(), unix_seconds(since));
        }
        // A success whose alerts could not be read is not known to be clean.
        if let Some(last) = upgrade.last_result.as_ref().filter(|last| !last.succeeded || last.alerts.is_some()) {
            let stream = last.from.stream_to(&last.to).to_string();
            let alerts = last.alerts.as_deref().unwrap_or_default().join(",");
            result.set(
                &[&id[..], &[last.from.as_str(), last.to.as_str(), &stream, &alerts]].concat(),
                last.succeeded && alerts.is_empty(),
            );
        }
        if let Some(attempt) = upgrade.in_flight() {
            start.set(&id, unix_seconds(attempt.started_at));
            progress.set(&id, attempt.progress.ratio());
            for node in &attempt.steps.stalled_drains {
                drains.set(&[&id[..], &[node.as_str()]].concat(), 1);
            }
        }
        if let Some(running) = &upgrade.running {
            version.set(&[&id[..], &[running.as_str()]].concat(), 1);
        }
    }
    [phase, result, start, progress, drains, invalid, version, incident]
}

fn runs(state: &State) -> [Family; 4] {
    let mut phase =
        Family::gauge("rollout_phase", &["rollout", "phase"], "1, with the phase of the rollout's latest run.");
    let mut reason =
        Family::gauge("rollout_reason", &["rollout", "reason"], "1, with the reason of the latest run, if it has one.");
    let mut upgrades = Family::gauge("rollout_upgrades", &["rollout", "wave", "phase"], "Upgrades in each phase.");
    let mut soak =
        Family::gauge("wave_soak_remaining_seconds", &["rollout", "wave"], "Healthy time that the wave still needs.");
    for run in state.runs.values().filter(|run| run.listed) {
        for wave in &run.waves {
            soak.set(&[run.rollout.as_str(), wave.name.as_str()], wave.soak_remaining().as_secs_f64());
        }
        phase.set(&[run.rollout.as_str(), &run.phase().to_string()], 1);
        if let Some(wait) = run.wait() {
            reason.set(&[run.rollout.as_str(), &wait.reason.to_string()], 1);
        }
        let mut counts = HashMap::<_, u32>::new();
        for upgrade in state.upgrades_of(&run.rollout).filter(|upgrade| upgrade.is_shown()) {
            *counts.entry((&upgrade.wave, upgrade.phase())).or_default() += 1;
        }
        for wave in &run.waves {
            for phase in Phase::iter() {
                let count = counts.get(&(&wave.name, phase)).copied().unwrap_or(0);
                upgrades.set(&[run.rollout.as_str(), wave.name.as_str(), &phase.to_string()], count);
            }
        }
    }
    [phase, reason, upgrades, soak]
}

fn sources(state: &State) -> [Family; 3] {
    let gauge = |name, help| Family::gauge(name, &["rollout", "source"], help);
    let mut up = gauge("source_up", "1 if the latest read of the release source has succeeded.");
    let mut read_at = gauge("source_last_success_timestamp_seconds", "When the source was last read, or 0 if never.");
    let mut interval = gauge("source_interval_seconds", "How often the source is to be read.");
    let mut written = HashSet::new();
    for run in state.runs.values().filter(|run| run.listed) {
        for follow in &run.follows {
            let labels = [run.rollout.as_str(), follow.source_name.as_str()];
            let Some(source) = state.sources.get(&follow.source).filter(|_| written.insert(labels)) else { continue };
            up.set(&labels, source.error.is_none());
            read_at.set(&labels, source.read_at.map_or(0.0, unix_seconds));
            interval.set(&labels, follow.every.as_secs_f64());
        }
    }
    [up, read_at, interval]
}
