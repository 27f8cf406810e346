//! The text of `fleetup why`.

use super::{
    format_time, join_nonempty, or_empty,
    rollout::{heading_with, is_rollback_waiting, phase_with_progress, pinned_images, upgrade_path, waves},
    status::fleet_error,
    table,
};
use crate::{
    api::status::{ClusterStatus, RolloutStatus, Status, UpgradeStatus},
    domain::{
        health::ConditionStatus,
        spec::rollout::DEFAULT_WAVE_NAME,
        types::wait::{Reason, one_line},
        upgrade::Phase,
    },
};

fn cluster_blocks(cluster: &ClusterStatus) -> Vec<String> {
    let state = if cluster.reachable {
        format!("is reachable, on Kubernetes {}", cluster.kubernetes_version.as_deref().unwrap_or_default())
    } else {
        format!("is unreachable: {}", cluster.message)
    };
    let labels: Vec<_> = cluster.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let mut blocks = vec![join_nonempty([&format!("Cluster {} {state}", cluster.name), &labels.join(", ")], "\n  ")];
    blocks.extend(cluster.components.iter().map(|component| {
        let rows = component.conditions.iter().map(|condition| {
            let detail = if condition.status == ConditionStatus::False {
                String::new()
            } else {
                join_nonempty([&condition.reason, &condition.message], ": ")
            };
            [
                condition.kind.to_string(),
                condition.status.to_string(),
                format_time(condition.last_transition_time),
                detail,
            ]
        });
        format!("Component {}\n{}", one_line(&component.name), table(["CONDITION", "STATUS", "SINCE", "REASON"], rows))
    }));
    blocks
}

/// The qualifiers of [`qualified_phase`](super::qualified_phase), as full sentences.
fn remarks(upgrade: &UpgradeStatus) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(incident) = &upgrade.incident {
        lines.push(format!("In an incident since {}", format_time(incident.since)));
    }
    if upgrade.excused {
        lines.push("Excused: the wave's soak continues without this target".into());
    }
    if is_rollback_waiting(upgrade) {
        lines.push("The rollback has not started".into());
        if upgrade.blockers.iter().any(|wait| matches!(wait.reason, Reason::OutsideWindow | Reason::Frozen)) {
            lines.push("`fleetup rollback --now` lifts windows and freezes".into());
        }
    }
    if upgrade.counts_as_failure {
        let late = if upgrade.phase == Phase::Upgraded { ", since it finished after its deadline" } else { "" };
        lines.push(format!("The upgrade counts against maxFailures{late}"));
    }
    lines
}

fn upgrade_details(rollout: &RolloutStatus, upgrade: &UpgradeStatus) -> String {
    let running = upgrade.running.as_ref().map(|version| format!("it runs {version}"));
    let mut lines = vec![
        heading_with(rollout, ""),
        join_nonempty([&format!("{} is {}", upgrade.target, phase_with_progress(upgrade)), &or_empty(running)], "; "),
    ];
    if let Some(at) = upgrade.started_at {
        lines.push(format!("Started at {}, from {} to {}", format_time(at), upgrade.from, upgrade_path(upgrade)));
    }
    if let Some(at) = upgrade.completed_at {
        lines.push(format!("Ended at {}", format_time(at)));
    }
    if let Some(start) = upgrade.expected_start
        && let Some(end) = upgrade.expected_end
    {
        lines.push(format!("Expected from {} to {}", format_time(start), format_time(end)));
    }
    if let Some(alerts) = &upgrade.alerts
        && !alerts.is_empty()
    {
        lines.push(format!("Alerts that fired meanwhile: {}", alerts.join(", ")));
    }
    if upgrade.wave.as_str() != DEFAULT_WAVE_NAME
        && let Some(waves) = waves(rollout).first()
    {
        lines.push(format!("The target is in wave {}. {waves}", upgrade.wave));
    }
    lines.extend(pinned_images(rollout));
    lines.extend(remarks(upgrade));
    lines.extend(upgrade.blockers.iter().map(ToString::to_string));
    if !upgrade.hooks.is_empty() {
        let hooks: Vec<_> =
            upgrade.hooks.iter().map(|hook| format!("{} {} ({})", hook.when, hook.name, hook.state)).collect();
        lines.push(format!("Hooks: {}", hooks.join(", ")));
    }
    if let Some(held) = &upgrade.held {
        lines.push(format!("Held: {held}"));
    }
    if let Some(state) = &upgrade.state {
        lines.push(format!("State: {state}"));
    }
    lines.extend(upgrade.warnings.iter().map(|warning| format!("Warning: {warning}")));
    lines.iter().map(|line| one_line(line)).collect::<Vec<_>>().join("\n  ")
}

/// The output of `fleetup why`, for a status that has been narrowed to one cluster.
pub fn why(status: &Status) -> String {
    let mut blocks: Vec<_> = status.clusters.iter().flat_map(cluster_blocks).collect();
    blocks.extend(status.upgrades().map(|(rollout, upgrade)| upgrade_details(rollout, upgrade)));
    for rollout in status.rollouts.iter().filter(|rollout| rollout.upgrades.is_empty()) {
        let message = one_line(&rollout.message);
        blocks.push(format!("Rollout {} selects its clusters once it has a version: {message}", rollout.name));
    }
    blocks.extend(fleet_error(status.fleet_error.as_deref()));
    if status.rollouts.is_empty() {
        blocks.push("No rollout selects this cluster.".into());
    }
    blocks.join("\n\n")
}
