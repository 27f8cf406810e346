//! `fleetup diff`: what an edit of the fleet file changes. It reads nothing that the files name.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use jiff::Timestamp;
use serde::Serialize;

use super::{
    CliError, CliResult,
    args::{DiffArgs, PlanOutput},
    output,
};
use crate::{
    config::{
        fleet::Fleet, fleet_files::FleetPath, load_context::LoadContext, proposed::read_proposed, settings::Settings,
    },
    domain::{
        forecast::completion::Completion,
        spec::edit::{Consent, GuardBaselines, compare},
        types::{markdown::escape_markdown, names::RolloutName, wait::one_line},
    },
};

/// The JSON of `fleetup diff`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct EditReport {
    weakened: Vec<WeakenedGuardReport>,
    /// The changes that weaken no guard.
    changes: Vec<String>,
    /// The rollouts that the daemon would pause, each with its message.
    pauses: BTreeMap<RolloutName, String>,
    warnings: Vec<String>,
}

/// A guard that restricts one rollout less than before.
#[derive(Serialize)]
struct WeakenedGuardReport {
    rollout: RolloutName,
    /// Its name in `removed`.
    guard: String,
    message: String,
    /// The new file says that this is intended.
    confirmed: bool,
}

pub async fn diff(settings: &Settings, args: &DiffArgs) -> CliResult {
    let context = LoadContext { in_force: None, ..LoadContext::from_store(&settings.state()).await };
    let load = |path: &Path, context: &LoadContext| {
        let files = read_proposed(&FleetPath { path: path.to_owned(), is_recursive: settings.recursive });
        let fleet = settings.loader().load_proposed(&files.map_err(CliError::usage)?, context);
        fleet.map_err(|errors| CliError::usage(anyhow::anyhow!("in {}:\n{errors}", path.display())))
    };
    let old = load(&args.old, &context)?;
    let new = load(&args.new, &LoadContext { in_force: Some(old.summary.clone()), ..context })?;
    let report = EditReport::new(&old, &new, Timestamp::now());
    output::print(match args.output {
        PlanOutput::Text => report.render(|title| format!("{title}:"), |line| format!("  {}", one_line(line))),
        PlanOutput::Markdown => {
            report.render(|title| format!("### {title}\n"), |line| format!("- {}", escape_markdown(line)))
        }
        PlanOutput::Json => serde_json::to_string_pretty(&report)?,
    })?;
    Ok(Completion::Done)
}

/// A line for each rollout in which clusters that stay in their wave start in another order.
fn reordered_rollouts(old: &Fleet, new: &Fleet) -> Vec<String> {
    let mut lines = Vec::new();
    for rollout in &new.rollouts {
        let Some(earlier) = old.rollout(&rollout.spec.name) else { continue };
        let positions: HashMap<_, _> = earlier
            .members
            .iter()
            .zip(0..)
            .map(|(member, position)| ((member.wave, &member.id.cluster), position))
            .collect();
        let is_in_order = |wave| {
            let members = rollout.members.iter().filter(|member| member.wave == Some(wave));
            members.filter_map(|member| positions.get(&(member.wave, &member.id.cluster))).is_sorted()
        };
        if !(0..rollout.spec.waves.len()).all(is_in_order) {
            lines.push(format!("rollout {}: the clusters start in another order", rollout.spec.name));
        }
    }
    lines
}

impl EditReport {
    fn new(old: &Fleet, new: &Fleet, now: Timestamp) -> Self {
        let mut baselines = GuardBaselines::default();
        baselines.apply_edit(&old.summary, now);
        let diff = compare(&old.summary, &new.summary, now);
        let weakened = diff.weakened.into_iter().map(|guard| WeakenedGuardReport {
            rollout: guard.rollout,
            guard: guard.id,
            message: guard.text,
            confirmed: guard.consent == Consent::Given,
        });
        Self {
            weakened: weakened.collect(),
            changes: [diff.changes, reordered_rollouts(old, new)].concat(),
            pauses: baselines.apply_edit(&new.summary, now),
            warnings: new.warnings.clone(),
        }
    }

    fn render(&self, heading: fn(&str) -> String, item: fn(&str) -> String) -> String {
        let mut weakened = Vec::new();
        for WeakenedGuardReport { message, confirmed, .. } in &self.weakened {
            let line = format!("{message} ({})", if *confirmed { "confirmed" } else { "not confirmed" });
            if !weakened.contains(&line) {
                weakened.push(line);
            }
        }
        let pauses = self.pauses.iter().map(|(rollout, message)| format!("{rollout}: {message}")).collect();
        let sections = [
            ("Weakened guards", &weakened),
            ("The daemon would pause these rollouts", &pauses),
            ("Changes", &self.changes),
            ("Warnings", &self.warnings),
        ];
        let mut blocks = Vec::new();
        for (title, lines) in sections.into_iter().filter(|(_, lines)| !lines.is_empty()) {
            blocks.push(
                [heading(title)].into_iter().chain(lines.iter().map(|line| item(line))).collect::<Vec<_>>().join("\n"),
            );
        }
        if self.weakened.is_empty() && self.changes.is_empty() {
            blocks.insert(0, "The two fleets mean the same.".to_owned());
        } else if self.pauses.is_empty() {
            blocks.push("The daemon would pause no rollout.".to_owned());
        }
        blocks.join("\n\n")
    }
}
