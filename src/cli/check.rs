//! `fleetup check`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::{CliError, CliResult, args::OutputFormat, output, render::count};
use crate::{
    config::{
        fleet::{Fleet, Rollout},
        known::LoadContext,
        settings::Settings,
    },
    domain::{
        forecast::completion::Completion,
        spec::fleet::GuardScope,
        types::{
            names::{ClusterName, Labels, RolloutName, WaveName, short_list},
            version::{Stream, Version},
        },
    },
};

/// The file as it was understood.
#[derive(Serialize)]
struct Summary<'a> {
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

/// Its counts are worked out for its size.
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
struct RolloutSummary<'a> {
    name: &'a RolloutName,
    version: &'a Version,
    driver: &'a str,
    paused: bool,
    rollback: &'static str,
    clusters: Vec<&'a ClusterName>,
    waves: Vec<WaveSummary<'a>>,
    checks: Vec<&'a str>,
    after: &'a [RolloutName],
    exempt: Option<&'a str>,
    overrides: Vec<OverrideSummary<'a>>,
}

#[derive(Serialize)]
struct OverrideSummary<'a> {
    version: &'a Version,
    driver: &'a str,
    clusters: Vec<&'a ClusterName>,
}

fn scope<'a>(fleet: &'a Fleet, name: &'a str, scope: &'a GuardScope) -> ScopeSummary<'a> {
    let clusters = fleet.clusters.iter().filter(|cluster| scope.selector.matches(&cluster.labels));
    ScopeSummary {
        name,
        selector: scope.selector.to_string(),
        clusters: clusters.map(|cluster| &cluster.name).collect(),
        rollouts: &scope.rollouts,
        streams: &scope.streams,
    }
}

fn waves(rollout: &Rollout) -> Vec<WaveSummary<'_>> {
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

pub async fn check(settings: &Settings, format: OutputFormat) -> CliResult {
    // A store on this machine knows which guards had clusters before discovery lost them.
    let state = settings.state();
    let in_force = if state.is_shared() { None } else { LoadContext::from_store(&state).await.in_force };
    let fleet =
        settings.loader().check(&LoadContext { in_force, ..LoadContext::default() }).map_err(CliError::usage)?;
    fleet.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
    let clusters = fleet.clusters.iter().map(|cluster| ClusterSummary {
        name: &cluster.name,
        context: &cluster.endpoint.context,
        labels: &cluster.labels,
    });
    let rollouts = fleet.rollouts.iter().map(|rollout| RolloutSummary {
        name: &rollout.spec.name,
        version: &rollout.spec.version,
        driver: &rollout.spec.policy.driver,
        overrides: rollout
            .overrides
            .iter()
            .enumerate()
            .map(|(index, (_, method))| OverrideSummary {
                version: &method.spec.version,
                driver: &method.spec.policy.driver,
                clusters: rollout.members.iter().filter(|it| it.variant == index).map(|it| &it.id.cluster).collect(),
            })
            .collect(),
        waves: waves(rollout),
        checks: rollout.default_method.checks.iter().map(|spec| spec.check().name()).collect(),
        after: &rollout.spec.after,
        exempt: rollout.spec.exempt.as_deref(),
        paused: rollout.spec.paused,
        rollback: if rollout.spec.policy.auto_rollback { "auto" } else { "manual" },
        clusters: rollout.members.iter().map(|member| &member.id.cluster).collect(),
    });
    let windows = fleet
        .summary
        .windows
        .iter()
        .map(|it| WindowSummary { scope: scope(&fleet, &it.name, &it.scope), keys: &it.keys });
    let freezes = fleet.summary.freezes.iter().map(|it| FreezeSummary {
        scope: scope(&fleet, &it.name, &it.scope),
        from: it.start,
        to: it.end,
    });
    let limits = fleet.summary.limits.iter().map(|it| LimitSummary {
        scope: scope(&fleet, &it.name, &it.scope),
        per: it.per.as_deref(),
        max_concurrent: it.max_concurrent.to_string(),
    });
    let summary = Summary {
        clusters: clusters.collect(),
        rollouts: rollouts.collect(),
        windows: windows.collect(),
        freezes: freezes.collect(),
        limits: limits.collect(),
        warnings: &fleet.warnings,
    };
    output::result(format, &summary, |Summary { clusters, rollouts, .. }| {
        let (file, sizes) =
            (settings.fleet.display(), [count(clusters.len(), "cluster"), count(rollouts.len(), "rollout")]);
        let lines =
            rollouts.iter().map(|RolloutSummary { name, version, driver, paused, clusters, overrides, .. }| {
                let others = overrides
                    .iter()
                    .map(|it| format!("\n    but {} to {} on {}", it.driver, it.version, short_list(&it.clusters)));
                let paused = if *paused { " (paused)" } else { "" };
                format!(
                    "\n  {name}{paused}: {driver} to {version} on {}{}",
                    short_list(clusters),
                    others.collect::<String>()
                )
            });
        format!("{file} is valid: {}{}", sizes.join(", "), lines.collect::<String>())
    })?;
    Ok(Completion::Done)
}
