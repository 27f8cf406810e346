//! A plan as a table with a timeline, and as Markdown.

use std::time::Duration;

use jiff::Timestamp;

use crate::{
    api::status::{RolloutStatus, Status, UpgradeStatus},
    cli::render::{count, heading, in_order, qualified_phase, table, warnings, waves, way},
    domain::{
        forecast::{DEFAULT_DURATION, UpgradeDurations},
        types::wait::{Wait, one_line},
    },
};

const HEADER: [&str; 9] = ["CLUSTER", "WAVE", "TARGET", "FROM", "TO", "STREAM", "START", "END", "NOW"];
const TIMELINE_WIDTH: usize = 32;

pub struct Plan<'a> {
    pub status: &'a Status,
    pub durations: &'a UpgradeDurations,
    pub now: Timestamp,
}

fn short(at: Option<Timestamp>) -> String {
    at.map_or("-".into(), |at| at.strftime("%a %Y-%m-%d %H:%M").to_string())
}

fn roughly(duration: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(duration.as_secs().max(1)))
}

fn cells(upgrade: &UpgradeStatus) -> [String; 9] {
    let reasons: Vec<_> = upgrade.blockers.iter().map(|wait| wait.reason.to_string()).collect();
    let moves = !upgrade.from.is_empty() && upgrade.from != upgrade.to.as_str();
    [
        upgrade.cluster.to_string(),
        upgrade.wave.to_string(),
        upgrade.target.to_string(),
        upgrade.from.clone(),
        way(upgrade),
        if moves { upgrade.stream.to_string() } else { String::new() },
        short(upgrade.expected_start),
        short(upgrade.expected_end),
        if reasons.is_empty() {
            qualified_phase(upgrade)
        } else {
            format!("{}: {}", qualified_phase(upgrade), reasons.join(", "))
        },
    ]
}

/// Each distinct blocker once, with the clusters that have it. A queue needs no explaining.
fn blockers(rollout: &RolloutStatus) -> Vec<(String, &Wait)> {
    let mut found: Vec<(Vec<&str>, &Wait)> = Vec::new();
    let mut index = std::collections::HashMap::new();
    for upgrade in in_order(rollout) {
        for wait in upgrade.blockers.iter().filter(|wait| !wait.reason.is_queued()) {
            let at = *index.entry(&wait.message).or_insert(found.len());
            found.extend((at == found.len()).then(|| (Vec::new(), wait)));
            found[at].0.push(upgrade.cluster.as_str());
        }
    }
    found.into_iter().map(|(clusters, wait)| (crate::domain::types::names::short_list(clusters), wait)).collect()
}

/// Nothing in it can be a link, a tag, a mention or the end of a cell.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '~' | '&' | '$' => format!("\\{c}"),
        '@' | '#' => format!("{c}\u{200b}"),
        _ => c.to_string(),
    };
    one_line(text).chars().map(escape).collect::<String>().replace("://", ":\u{200b}//")
}

impl Plan<'_> {
    fn summary(&self, rollout: &RolloutStatus) -> String {
        let takes = match (self.durations.assumed, self.durations.measured(&rollout.name, None)) {
            (Some(assumed), _) => format!("{} each, as given", roughly(assumed)),
            (None, Some(mean)) => format!("about {} each, going by the history", roughly(mean)),
            (None, None) => format!("{} each, a default that --assume-duration changes", roughly(DEFAULT_DURATION)),
        };
        let expected = rollout.upgrades.iter().filter_map(|upgrade| upgrade.expected_end);
        let undated = rollout.upgrades.iter().filter(|it| it.expected_end.is_none() && it.phase.is_waiting()).count();
        let undated = if undated == 0 {
            String::new()
        } else {
            format!(" {} cannot be given a date as things stand.", count(undated, "upgrade"))
        };
        match expected.clone().max() {
            Some(end) => format!("{}, ending by {end:.0}, at {takes}.{undated}", count(expected.count(), "upgrade")),
            None => format!("Nothing is expected to move.{undated}"),
        }
    }

    fn footer(&self) -> String {
        format!(
            "Times are UTC, from {:.0}. Approvals are taken to come at once, and present blockers to last.",
            self.now
        )
    }

    fn timeline(&self, upgrade: &UpgradeStatus, last: Timestamp) -> String {
        let Some((start, end)) = upgrade.expected_start.zip(upgrade.expected_end) else { return String::new() };
        let whole = last.duration_since(self.now).as_secs_f64().max(1.0);
        let column = |at: Timestamp| at.duration_since(self.now).as_secs_f64() / whole * TIMELINE_WIDTH as f64;
        let first = (column(start) as usize).min(TIMELINE_WIDTH - 1);
        let bar = first..(column(end).ceil() as usize).max(first + 1);
        (0..TIMELINE_WIDTH).map(|column| if bar.contains(&column) { '█' } else { '·' }).collect()
    }

    pub fn text(&self) -> String {
        let last = self.status.upgrades().filter_map(|(_, upgrade)| upgrade.expected_end).max().unwrap_or(self.now);
        let block = |rollout: &RolloutStatus| {
            let rows = in_order(rollout).into_iter().map(|upgrade| {
                let [cluster, wave, target, from, to, stream, start, end, now] = cells(upgrade);
                [cluster, wave, target, from, to, stream, start, end, self.timeline(upgrade, last), now]
            });
            let [cluster, wave, target, from, to, stream, start, end, now] = HEADER;
            let mut lines: Vec<_> = [heading(rollout)].into_iter().chain(waves(rollout)).collect();
            lines.push(table([cluster, wave, target, from, to, stream, start, end, "TIMELINE", now], rows));
            lines
                .extend(blockers(rollout).into_iter().map(|(clusters, wait)| one_line(&format!("{clusters}: {wait}"))));
            lines.extend(warnings(rollout));
            lines.push(self.summary(rollout));
            lines.join("\n")
        };
        self.status.rollouts.iter().map(block).chain([self.footer()]).collect::<Vec<_>>().join("\n\n")
    }

    pub fn markdown(&self) -> String {
        let row = |cells: [String; 9]| format!("| {} |", cells.map(|cell| escaped(&cell)).join(" | "));
        let block = |rollout: &RolloutStatus| {
            let mut lines = vec![
                format!("### {}", escaped(&heading(rollout))),
                String::new(),
                self.summary(rollout),
                String::new(),
            ];
            lines.extend(waves(rollout).into_iter().map(|line| escaped(&line) + "\n"));
            lines.extend([row(HEADER.map(String::from)), "|---".repeat(HEADER.len()) + "|"]);
            lines.extend(in_order(rollout).into_iter().map(|upgrade| row(cells(upgrade))).chain([String::new()]));
            let item = |(clusters, wait): (String, &Wait)| {
                format!("- **{}** on {}: {}", wait.reason, escaped(&clusters), escaped(&wait.message))
            };
            lines.extend(blockers(rollout).into_iter().map(item));
            lines.extend(warnings(rollout).map(|warning| format!("- {}", escaped(&warning))));
            lines.join("\n").trim_end().to_owned()
        };
        self.status.rollouts.iter().map(block).chain([self.footer()]).collect::<Vec<_>>().join("\n\n")
    }
}
