//! `fleetup check`.

use serde::Serialize;

use super::{Failure, Outcome, args::Output, output, render::count};
use crate::{
    config::{self, settings::Settings},
    domain::{
        names::{ClusterName, Labels, RolloutName, some_of},
        outlook::Ending,
        version::Version,
    },
};

/// The file as it was understood.
#[derive(Serialize)]
struct Summary<'a> {
    clusters: Vec<ClusterSummary<'a>>,
    rollouts: Vec<RolloutSummary<'a>>,
    warnings: &'a [String],
}

#[derive(Serialize)]
struct ClusterSummary<'a> {
    name: &'a ClusterName,
    context: &'a str,
    labels: &'a Labels,
}

#[derive(Serialize)]
struct RolloutSummary<'a> {
    name: &'a RolloutName,
    version: &'a Version,
    driver: &'a str,
    paused: bool,
    rollback: &'static str,
    clusters: Vec<&'a ClusterName>,
    overrides: Vec<OverrideSummary<'a>>,
}

#[derive(Serialize)]
struct OverrideSummary<'a> {
    version: &'a Version,
    driver: &'a str,
    clusters: Vec<&'a ClusterName>,
}

pub fn check(settings: &Settings, format: Output) -> Outcome {
    let fleet = config::load(&settings.fleet).map_err(Failure::usage)?;
    fleet.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
    let clusters = fleet.clusters.iter().map(|cluster| ClusterSummary {
        name: &cluster.name,
        context: &cluster.endpoint.context,
        labels: &cluster.labels,
    });
    let rollouts = fleet.rollouts.iter().map(|rollout| RolloutSummary {
        name: &rollout.rules.name,
        version: &rollout.rules.version,
        driver: &rollout.rules.terms.driver,
        overrides: rollout
            .overrides
            .iter()
            .enumerate()
            .map(|(index, (_, method))| OverrideSummary {
                version: &method.rules.version,
                driver: &method.rules.terms.driver,
                clusters: rollout.members.iter().filter(|it| it.variant == index).map(|it| &it.id.cluster).collect(),
            })
            .collect(),
        paused: rollout.rules.paused,
        rollback: if rollout.rules.terms.auto_rollback { "auto" } else { "manual" },
        clusters: rollout.members.iter().map(|member| &member.id.cluster).collect(),
    });
    let summary = Summary { clusters: clusters.collect(), rollouts: rollouts.collect(), warnings: &fleet.warnings };
    output::result(format, &summary, |Summary { clusters, rollouts, .. }| {
        let (file, sizes) =
            (settings.fleet.display(), [count(clusters.len(), "cluster"), count(rollouts.len(), "rollout")]);
        let lines =
            rollouts.iter().map(|RolloutSummary { name, version, driver, paused, clusters, overrides, .. }| {
                let others = overrides
                    .iter()
                    .map(|it| format!("\n    but {} to {} on {}", it.driver, it.version, some_of(&it.clusters)));
                let paused = if *paused { " (paused)" } else { "" };
                format!(
                    "\n  {name}{paused}: {driver} to {version} on {}{}",
                    some_of(clusters),
                    others.collect::<String>()
                )
            });
        format!("{file} is valid: {}{}", sizes.join(", "), lines.collect::<String>())
    })?;
    Ok(Ending::Done)
}
