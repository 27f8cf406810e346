//! The text of `fleetup status`.

use super::{
    count, format_time, join_nonempty,
    on_call::needs_person,
    or_empty,
    rollout::{
        heading, is_rollback_waiting, phase_with_progress, totals, upgrade_path, upgrades_in_order, warnings, waves,
    },
    table,
};
use crate::{
    api::{
        status::{RolloutStatus, Status, UpgradeStatus},
        summary::{RunSummary, StatusSummary},
    },
    domain::{steering::Note, types::wait::one_line},
};

/// The reason why the fleet file on disk is not in force, if there is one.
pub fn fleet_error(error: Option<&str>) -> Option<String> {
    let lines = error?.lines().map(|line| format!("\n  {}", one_line(line)));
    Some(format!("The fleet file on disk has not been loaded:{}", lines.collect::<String>()))
}

fn fleet_pause(note: &Note) -> String {
    one_line(&format!("Everything is paused {note}"))
}

fn reason_cell(upgrade: &UpgradeStatus) -> String {
    if let Some(incident) = &upgrade.incident {
        return format!("{} since {}: {}", upgrade.reason, format_time(incident.since), upgrade.message);
    }
    // All blockers are shown, because the first may be the failure that caused the rollback, and not what it waits for.
    if is_rollback_waiting(upgrade) {
        return upgrade.blockers.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ");
    }
    join_nonempty([&upgrade.reason, &upgrade.message], ": ")
}

fn rollout_block(rollout: &RolloutStatus) -> String {
    let upgrades = &rollout.upgrades;
    let rows = upgrades_in_order(rollout).into_iter().map(|upgrade| {
        let changes_version = !upgrade.from.is_empty() && upgrade.from != upgrade.to.as_str();
        [
            upgrade.cluster.to_string(),
            upgrade.wave.to_string(),
            upgrade.target.to_string(),
            phase_with_progress(upgrade),
            upgrade.from.clone(),
            upgrade_path(upgrade),
            or_empty(changes_version.then_some(upgrade.stream)),
            if upgrade.progress.is_none() { or_empty(upgrade.expected_start.map(format_time)) } else { String::new() },
            reason_cell(upgrade),
        ]
    });
    let mut lines = [vec![heading(rollout)], waves(rollout)].concat();
    if !upgrades.is_empty() {
        lines.extend([
            table(["CLUSTER", "WAVE", "TARGET", "PHASE", "FROM", "TO", "STREAM", "EXPECTED", "REASON"], rows),
            totals(rollout),
        ]);
    }
    for upgrade in upgrades {
        if let Some(held) = &upgrade.held {
            lines.push(one_line(&format!("Held in {}: {held}", upgrade.cluster)));
        }
    }
    lines.extend(warnings(rollout));
    lines.join("\n")
}

/// The output of `fleetup status`.
pub fn status(status: &Status) -> String {
    let unreachable: Vec<_> = status.clusters.iter().filter(|cluster| !cluster.reachable).collect();
    let total = count(status.clusters.len(), "cluster");
    let mut clusters = format!("{total}, {} reachable", status.clusters.len() - unreachable.len());
    for cluster in &unreachable {
        clusters += &format!("\n  {}", join_nonempty([cluster.name.as_str(), &cluster.message], ": "));
    }
    let blocks = fleet_error(status.fleet_error.as_deref())
        .into_iter()
        .chain(status.paused.as_ref().map(fleet_pause))
        .chain(needs_person(status))
        .chain(status.rollouts.iter().map(rollout_block))
        .chain([clusters]);
    blocks.collect::<Vec<_>>().join("\n\n")
}

fn summary_row(rollout: &RunSummary) -> [String; 5] {
    let mut counts: Vec<_> = rollout.upgrades.iter().map(|(phase, count)| format!("{count} {phase}")).collect();
    if rollout.incidents > 0 {
        counts.push(format!("{} of them unhealthy", rollout.incidents));
    }
    let RunSummary { name, version, phase, reason, message, .. } = rollout;
    [
        name.to_string(),
        version.to_string(),
        phase.to_string(),
        counts.join(", "),
        join_nonempty([reason, message], ": "),
    ]
}

/// The output of `fleetup status --summary`.
pub fn summary(summary: &StatusSummary) -> String {
    let mut blocks: Vec<_> = fleet_error(summary.fleet_error.as_deref()).into_iter().collect();
    blocks.extend(summary.paused.as_ref().map(fleet_pause));
    blocks.push(table(["ROLLOUT", "VERSION", "PHASE", "UPGRADES", "REASON"], summary.rollouts.iter().map(summary_row)));
    blocks.push(format!("{}, {} reachable", count(summary.clusters, "cluster"), summary.reachable_clusters));
    blocks.join("\n\n")
}
