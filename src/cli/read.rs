//! `fleetup status`, `why`, `history` and `health`.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::anyhow;

use super::{
    CliError, CliResult,
    args::{HistoryArgs, OutputFormat},
    output, render,
    source::{DaemonClient, DataSource},
};
use crate::{
    api::history::HistoryQuery, config::settings::Settings, domain::forecast::completion::Completion,
    schema::diagnostic::suggest,
};

const WATCH_EVERY: Duration = Duration::from_millis(500);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub async fn status(settings: &Settings, watch: bool, format: OutputFormat) -> CliResult {
    let source = DataSource::find(settings)?;
    let first = source.status().await?;
    if !watch {
        output::note(&source);
        output::result(format, &first, render::status)?;
        return Ok(Completion::Done);
    }
    let (mut shown, mut next) = (None, (source.to_string(), Some(first)));
    loop {
        if shown.as_ref() != Some(&next) {
            if format == OutputFormat::Text && io::stdout().is_terminal() {
                output::print(CLEAR_SCREEN)?;
            }
            output::note(&next.0);
            match (&next.1, format) {
                (Some(status), OutputFormat::Text) => output::print(render::status(status))?,
                (Some(status), OutputFormat::Json) => output::print(serde_json::to_string(status)?)?,
                (None, _) => {}
            }
            shown = Some(next);
        }
        tokio::time::sleep(WATCH_EVERY).await;
        // The daemon may stop, or start again somewhere else.
        let source = DataSource::find(settings)?;
        next = match source.status().await {
            Ok(status) => (source.to_string(), Some(status)),
            Err(error) => (format!("{error:#}; still trying"), None),
        };
    }
}

pub async fn why(settings: &Settings, cluster: &str, format: OutputFormat) -> CliResult {
    let source = DataSource::find(settings)?;
    let mut status = source.status().await?;
    let known: Vec<_> = status.clusters.iter().map(|cluster| cluster.name.as_str()).collect();
    if !known.contains(&cluster) {
        return Err(CliError::usage(anyhow!("there is no cluster {cluster:?}; {}", suggest(cluster, &known))));
    }
    status.clusters.retain(|it| it.name.as_str() == cluster);
    status.rollouts.retain_mut(|rollout| {
        rollout.upgrades.retain(|upgrade| upgrade.cluster.as_str() == cluster);
        !rollout.upgrades.is_empty()
    });
    output::note(&source);
    output::result(format, &status, render::why)?;
    Ok(Completion::Done)
}

pub async fn history(settings: &Settings, HistoryArgs { cluster, rollout, limit, format }: HistoryArgs) -> CliResult {
    let source = DataSource::find(settings)?;
    let history = source.history(&HistoryQuery { cluster, rollout, limit, ..HistoryQuery::default() }).await?;
    output::note(&source);
    output::result(format.output, &history, render::history)?;
    Ok(Completion::Done)
}

pub async fn health(settings: &Settings) -> CliResult {
    DaemonClient::to_probe(settings).map_err(CliError::usage)?.readiness().await?;
    output::print("ready")?;
    Ok(Completion::Done)
}
