//! Renders a plan as a table with a timeline, or as Markdown.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use jiff::Timestamp;

use super::hooks::hook_lines;
use crate::{
    api::status::{RolloutStatus, Status, UpgradeStatus},
    cli::render::{count, heading, qualified_phase, table, upgrade_path, upgrades_in_order, warnings, waves},
    domain::{
        forecast::DEFAULT_DURATION,
        types::{
            markdown::escape_markdown,
            names::{RolloutName, short_list},
            wait::{Wait, one_line},
        },
    },
};

const HEADER: [&str; 9] = ["CLUSTER", "WAVE", "TARGET", "FROM", "TO", "STREAM", "START", "END", "NOW"];
const TIMELINE_WIDTH: usize = 32;

/// A forecast status, with the assumptions that the forecast was made under.
pub struct PlanReport<'a> {
    pub status: &'a Status,
    pub assumed: Option<Duration>,
    pub mean_seconds: &'a BTreeMap<RolloutName, u64>,
    pub now: Timestamp,
}

fn short_time(at: Option<Timestamp>) -> String {
    at.map_or("-".into(), |at| at.strftime("%a %Y-%m-%d %H:%M").to_string())
}

fn whole_seconds(duration: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(duration.as_secs().max(1)))
}

fn cells(upgrade: &UpgradeStatus) -> [String; 9] {
    let reasons: Vec<_> = upgrade.blockers.iter().map(|wait| wait.reason.to_string()).collect();
    let changes_version = !upgrade.from.is_empty() && upgrade.from != upgrade.to.as_str();
    [
        upgrade.cluster.to_string(),
        upgrade.wave.to_string(),
        upgrade.target.to_string(),
        upgrade.from.clone(),
        upgrade_path(upgrade),
        if changes_version { upgrade.stream.to_string() } else { String::new() },
        short_time(upgrade.expected_start),
        short_time(upgrade.expected_end),
        if reasons.is_empty() {
            qualified_phase(upgrade)
        } else {
            format!("{}: {}", qualified_phase(upgrade), reasons.join(", "))
        },
    ]
}

/// Each distinct blocker, with the clusters that it applies to. Waits in a queue need no explanation, and are left out.
fn blockers(rollout: &RolloutStatus) -> Vec<(String, &Wait)> {
    let mut groups: Vec<(Vec<&str>, &Wait)> = Vec::new();
    let mut index_by_message = HashMap::new();
    for upgrade in upgrades_in_order(rollout) {
        for wait in upgrade.blockers.iter().filter(|wait| !wait.reason.is_queued()) {
            let index = *index_by_message.entry(&wait.message).or_insert(groups.len());
            if index == groups.len() {
                groups.push((Vec::new(), wait));
            }
            groups[index].0.push(upgrade.cluster.as_str());
        }
    }
    groups.into_iter().map(|(clusters, wait)| (short_list(clusters), wait)).collect()
}

/// Each distinct list of changes, with a heading that names its clusters.
fn changes(rollout: &RolloutStatus) -> Vec<(String, &[String])> {
    let mut groups: Vec<(Vec<&str>, &[String])> = Vec::new();
    for upgrade in upgrades_in_order(rollout).into_iter().filter(|upgrade| !upgrade.changes.is_empty()) {
        match groups.iter_mut().find(|(_, changes)| *changes == upgrade.changes) {
            Some((clusters, _)) => clusters.push(upgrade.cluster.as_str()),
            None => groups.push((vec![upgrade.cluster.as_str()], &upgrade.changes)),
        }
    }
    let heading = |clusters| format!("As rendered for {}, the upgrade would:", short_list(clusters));
    groups.into_iter().map(|(clusters, changes)| (heading(clusters), changes)).collect()
}

impl PlanReport<'_> {
    fn summary(&self, rollout: &RolloutStatus) -> String {
        let duration_basis =
            match (self.assumed, self.mean_seconds.get(&rollout.name).copied().map(Duration::from_secs)) {
                (Some(assumed), _) => format!("{} each, as given", whole_seconds(assumed)),
                (None, Some(mean)) => format!("about {} each, based on the history", whole_seconds(mean)),
                (None, None) => {
                    format!("{} each (a default; see --assume-duration)", whole_seconds(DEFAULT_DURATION))
                }
            };
        let expected = rollout.upgrades.iter().filter_map(|upgrade| upgrade.expected_end);
        let undated = rollout
            .upgrades
            .iter()
            .filter(|upgrade| upgrade.expected_end.is_none() && upgrade.phase.is_waiting())
            .count();
        let undated = if undated == 0 {
            String::new()
        } else {
            format!(" {} cannot be forecast because of current blockers.", count(undated, "upgrade"))
        };
        match expected.clone().max() {
            Some(end) => {
                format!("{}, ending by {end:.0}, at {duration_basis}.{undated}", count(expected.count(), "upgrade"))
            }
            None => format!("No upgrade is expected to start.{undated}"),
        }
    }

    fn footer(&self) -> String {
        format!(
            "Times are UTC, from {:.0}. The forecast assumes that approvals come at once, and that current blockers stay.",
            self.now
        )
    }

    fn timeline(&self, upgrade: &UpgradeStatus, last: Timestamp) -> String {
        let Some((start, end)) = upgrade.expected_start.zip(upgrade.expected_end) else { return String::new() };
        let total_seconds = last.duration_since(self.now).as_secs_f64().max(1.0);
        let column = |at: Timestamp| at.duration_since(self.now).as_secs_f64() / total_seconds * TIMELINE_WIDTH as f64;
        let first = (column(start) as usize).min(TIMELINE_WIDTH - 1);
        let bar = first..(column(end).ceil() as usize).max(first + 1);
        (0..TIMELINE_WIDTH).map(|column| if bar.contains(&column) { '█' } else { '·' }).collect()
    }

    pub fn text(&self) -> String {
        let last = self.status.upgrades().filter_map(|(_, upgrade)| upgrade.expected_end).max().unwrap_or(self.now);
        let block = |rollout: &RolloutStatus| {
            let rows = upgrades_in_order(rollout).into_iter().map(|upgrade| {
                let [cluster, wave, target, from, to, stream, start, end, now] = cells(upgrade);
                [cluster, wave, target, from, to, stream, start, end, self.timeline(upgrade, last), now]
            });
            let [cluster, wave, target, from, to, stream, start, end, now] = HEADER;
            let mut lines: Vec<_> = [heading(rollout)].into_iter().chain(waves(rollout)).collect();
            lines.push(table([cluster, wave, target, from, to, stream, start, end, "TIMELINE", now], rows));
            lines
                .extend(blockers(rollout).into_iter().map(|(clusters, wait)| one_line(&format!("{clusters}: {wait}"))));
            lines.extend(hook_lines(rollout));
            lines.extend(warnings(rollout));
            for (heading, changes) in changes(rollout) {
                lines.push(heading);
                lines.extend(changes.iter().map(|change| format!("  {}", one_line(change))));
            }
            lines.push(self.summary(rollout));
            lines.join("\n")
        };
        self.status.rollouts.iter().map(block).chain([self.footer()]).collect::<Vec<_>>().join("\n\n")
    }

    pub fn markdown(&self) -> String {
        let row = |cells: [String; 9]| format!("| {} |", cells.map(|cell| escape_markdown(&cell)).join(" | "));
        let block = |rollout: &RolloutStatus| {
            let mut lines = vec![
                format!("### {}", escape_markdown(&heading(rollout))),
                String::new(),
                self.summary(rollout),
                String::new(),
            ];
            lines.extend(waves(rollout).into_iter().map(|line| escape_markdown(&line) + "\n"));
            lines.extend([row(HEADER.map(String::from)), "|---".repeat(HEADER.len()) + "|"]);
            lines.extend(
                upgrades_in_order(rollout).into_iter().map(|upgrade| row(cells(upgrade))).chain([String::new()]),
            );
            let item = |(clusters, wait): (String, &Wait)| {
                format!("- **{}** on {}: {}", wait.reason, escape_markdown(&clusters), escape_markdown(&wait.message))
            };
            lines.extend(blockers(rollout).into_iter().map(item));
            lines.extend(hook_lines(rollout).iter().map(|line| format!("- {}", escape_markdown(line))));
            lines.extend(warnings(rollout).map(|warning| format!("- {}", escape_markdown(&warning))));
            for (heading, changes) in changes(rollout) {
                lines.push(format!("- {}", escape_markdown(&heading)));
                lines.extend(changes.iter().map(|change| format!("  - {}", escape_markdown(change))));
            }
            lines.join("\n").trim_end().to_owned()
        };
        self.status.rollouts.iter().map(block).chain([self.footer()]).collect::<Vec<_>>().join("\n\n")
    }
}
