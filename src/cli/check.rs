//! `fleetup check`: validates the fleet file, and prints how it was understood.

use std::{collections::BTreeMap, path::Path};

use jiff::Timestamp;
use serde::Serialize;

use super::{CliError, CliResult, args::OutputFormat, output, render::count};
use crate::{
    config::{
        fleet::{Fleet, Rollout},
        load_context::LoadContext,
        settings::Settings,
    },
    domain::{
        forecast::completion::Completion,
        spec::{
            after::{AfterScope, names_with_scope},
            fleet::GuardScope,
        },
        types::{
            names::{ClusterName, Labels, RolloutName, WaveName, short_list},
            version::{Stream, Version, VersionRange},
        },
    },
};

/// The JSON output: the fleet file as it was understood.
#[derive(Serialize)]
struct CheckOutput<'a> {
    clusters: Vec<ClusterSummary<'a>>,
    rollouts: Vec<RolloutSummary<'a>>,
    windows: Vec<WindowSummary<'a>>,
    freezes: Vec<FreezeSummary<'a>>,
    limits: Vec<LimitSummary<'a>>,
    warnings: &'a [String],
}

/// What a window, a freeze or a limit applies to. An empty `rollouts` or `streams` means all.
#[derive(Serialize)]
struct ScopeSummary<'a> {
    name: &'a str,
    selector: String,
    clusters: Vec<&'a ClusterName>,
    rollouts: &'a [RolloutName],
    streams: &'a [Stream],
}

#[derive(Serialize)]
struct WindowSummary<'a> {
    #[serde(flatten)]
    scope: ScopeSummary<'a>,
    #[serde(flatten)]
    keys: &'a BTreeMap<String, String>,
}

#[derive(Serialize)]
struct FreezeSummary<'a> {
    #[serde(flatten)]
    scope: ScopeSummary<'a>,
    from: Timestamp,
    to: Timestamp,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct LimitSummary<'a> {
    #[serde(flatten)]
    scope: ScopeSummary<'a>,
    per: Option<&'a str>,
    max_concurrent: String,
}

/// A wave, with its percentages resolved against its number of clusters.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WaveSummary<'a> {
    name: &'a WaveName,
    clusters: Vec<&'a ClusterName>,
    approval: bool,
    soak_seconds: f64,
    max_concurrent: usize,
    max_failures: usize,
    max_deferred: usize,
}

#[derive(Serialize)]
struct ClusterSummary<'a> {
    name: &'a ClusterName,
    context: &'a str,
    labels: &'a Labels,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RolloutSummary<'a> {
    name: &'a RolloutName,
    /// Empty with `follow`.
    version: &'a Version,
    #[serde(skip_serializing_if = "Option::is_none")]
    follow: Option<String>,
    blocked: &'a [VersionRange],
    driver: &'a str,
    paused: bool,
    rollback: &'static str,
    clusters: Vec<&'a ClusterName>,
    waves: Vec<WaveSummary<'a>>,
    checks: Vec<&'a str>,
    after: Vec<&'a RolloutName>,
    /// The items of `after` whose scope is `cluster`.
    after_in_cluster: Vec<&'a RolloutName>,
    exempt: Option<&'a str>,
    overrides: Vec<OverrideSummary<'a>>,
}

#[derive(Serialize)]
struct OverrideSummary<'a> {
    version: &'a Version,
    #[serde(skip_serializing_if = "Option::is_none")]
    follow: Option<String>,
    driver: &'a str,
    clusters: Vec<&'a ClusterName>,
}

fn scope_summary<'a>(fleet: &'a Fleet, name: &'a str, scope: &'a GuardScope) -> ScopeSummary<'a> {
    let clusters = fleet.clusters.iter().filter(|cluster| scope.selector.matches(&cluster.labels));
    ScopeSummary {
        name,
        selector: scope.selector.to_string(),
        clusters: clusters.map(|cluster| &cluster.name).collect(),
        rollouts: &scope.rollouts,
        streams: &scope.streams,
    }
}

fn wave_summaries(rollout: &Rollout) -> Vec<WaveSummary<'_>> {
    let waves = rollout.spec.waves.iter().enumerate().map(|(index, wave)| {
        let members = rollout.members.iter().filter(|member| member.wave == Some(index));
        let clusters: Vec<_> = members.map(|member| &member.id.cluster).collect();
        WaveSummary {
            name: &wave.name,
            approval: wave.approval,
            soak_seconds: wave.soak.as_secs_f64(),
            max_concurrent: wave.max_concurrent.resolve(clusters.len()).max(1),
            max_failures: wave.max_failures.resolve(clusters.len()),
            max_deferred: wave.max_deferred.resolve(clusters.len()),
            clusters,
        }
    });
    waves.collect()
}

fn rollout_summary(rollout: &Rollout) -> RolloutSummary<'_> {
    let follow = |variant: usize| {
        let follow = rollout.spec.follows.iter().find(|follow| follow.variants.contains(&variant))?;
        Some(format!("{} of {}", follow.filter.range, follow.source_name))
    };
    let overrides = rollout.overrides.iter().enumerate().map(|(index, (_, method))| {
        let members = rollout.members.iter().filter(|member| member.variant == index);
        OverrideSummary {
            version: &method.spec.version,
            follow: follow(index),
            driver: &method.spec.policy.driver,
            clusters: members.map(|member| &member.id.cluster).collect(),
        }
    });
    RolloutSummary {
        name: &rollout.spec.name,
        version: &rollout.spec.version,
        follow: follow(rollout.overrides.len()),
        blocked: &rollout.spec.blocked,
        driver: &rollout.spec.policy.driver,
        overrides: overrides.collect(),
        waves: wave_summaries(rollout),
        checks: rollout.default_method.checks.iter().map(|spec| spec.check().name()).collect(),
        after: rollout.spec.after.iter().map(|earlier| &earlier.name).collect(),
        after_in_cluster: names_with_scope(&rollout.spec.after, AfterScope::Cluster).collect(),
        exempt: rollout.spec.exempt.as_deref(),
        paused: rollout.spec.paused,
        rollback: if rollout.spec.policy.auto_rollback { "auto" } else { "manual" },
        clusters: rollout.members.iter().map(|member| &member.id.cluster).collect(),
    }
}

fn summarize(fleet: &Fleet) -> CheckOutput<'_> {
    let clusters = fleet.clusters.iter().map(|cluster| ClusterSummary {
        name: &cluster.name,
        context: &cluster.endpoint.context,
        labels: &cluster.labels,
    });
    let windows = fleet
        .summary
        .windows
        .iter()
        .map(|window| WindowSummary { scope: scope_summary(fleet, &window.name, &window.scope), keys: &window.keys });
    let freezes = fleet.summary.freezes.iter().map(|freeze| FreezeSummary {
        scope: scope_summary(fleet, &freeze.name, &freeze.scope),
        from: freeze.start,
        to: freeze.end,
    });
    let limits = fleet.summary.limits.iter().map(|limit| LimitSummary {
        scope: scope_summary(fleet, &limit.name, &limit.scope),
        per: limit.per.as_deref(),
        max_concurrent: limit.max_concurrent.to_string(),
    });
    CheckOutput {
        clusters: clusters.collect(),
        rollouts: fleet.rollouts.iter().map(|rollout| rollout_summary(rollout)).collect(),
        windows: windows.collect(),
        freezes: freezes.collect(),
        limits: limits.collect(),
        warnings: &fleet.warnings,
    }
}

fn to_text(fleet_path: &Path, CheckOutput { clusters, rollouts, .. }: &CheckOutput) -> String {
    let mut lines = vec![format!(
        "{} is valid: {}, {}",
        fleet_path.display(),
        count(clusters.len(), "cluster"),
        count(rollouts.len(), "rollout")
    )];
    for RolloutSummary { name, version, follow, driver, paused, clusters, overrides, .. } in rollouts {
        let version = follow.as_deref().unwrap_or(version.as_str());
        let paused = if *paused { " (paused)" } else { "" };
        lines.push(format!("  {name}{paused}: {driver} to {version} on {}", short_list(clusters)));
        for OverrideSummary { version, follow, driver, clusters } in overrides {
            let version = follow.as_deref().unwrap_or(version.as_str());
            lines.push(format!("    but {driver} to {version} on {}", short_list(clusters)));
        }
    }
    lines.join("\n")
}

pub async fn check(settings: &Settings, format: OutputFormat) -> CliResult {
    // A local store knows which guards selected clusters before discovery lost those clusters.
    let state = settings.state();
    let in_force = if state.is_shared() { None } else { LoadContext::from_store(&state).await.in_force };
    let fleet =
        settings.loader().check(&LoadContext { in_force, ..LoadContext::default() }).map_err(CliError::usage)?;
    for warning in &fleet.warnings {
        output::note(format_args!("warning: {warning}"));
    }
    output::result(format, &summarize(&fleet), |summary| to_text(&settings.fleet, summary))?;
    Ok(Completion::Done)
}
