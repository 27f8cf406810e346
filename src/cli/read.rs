//! The commands that only read: `fleetup status`, `why`, `history` and `health`.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::anyhow;

use super::{
    CliError, CliResult,
    args::{HistoryArgs, OutputFormat},
    client::DaemonClient,
    output, render,
    source::DataSource,
};
use crate::{
    api::{history::HistoryQuery, status::Status},
    config::settings::Settings,
    domain::forecast::completion::Completion,
    schema::diagnostic::suggest,
};

const WATCH_INTERVAL: Duration = Duration::from_millis(500);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// One screen of `status --watch`.
#[derive(PartialEq)]
struct WatchFrame {
    /// Where the status comes from, or why it cannot be read.
    note: String,
    status: Option<Status>,
}

impl WatchFrame {
    fn print(&self, format: OutputFormat) -> io::Result<()> {
        if format == OutputFormat::Text && io::stdout().is_terminal() {
            output::print(CLEAR_SCREEN)?;
        }
        output::note(&self.note);
        let Some(status) = &self.status else { return Ok(()) };
        match format {
            OutputFormat::Text => output::print(render::status(status)),
            OutputFormat::Json => output::print(serde_json::to_string(status)?),
        }
    }
}

pub async fn status(settings: &Settings, watch: bool, format: OutputFormat) -> CliResult {
    let source = DataSource::find(settings)?;
    let first = source.status().await?;
    if !watch {
        output::note(&source);
        output::result(format, &first, render::status)?;
        return Ok(Completion::Done);
    }
    let mut shown = None;
    let mut next = WatchFrame { note: source.to_string(), status: Some(first) };
    loop {
        if shown.as_ref() != Some(&next) {
            next.print(format)?;
            shown = Some(next);
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
        // The source is looked up each time, because the daemon may stop, or restart at another address.
        let source = DataSource::find(settings)?;
        next = match source.status().await {
            Ok(status) => WatchFrame { note: source.to_string(), status: Some(status) },
            Err(error) => WatchFrame { note: format!("{error:#}; still trying"), status: None },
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
    status.clusters.retain(|candidate| candidate.name.as_str() == cluster);
    status.rollouts.retain_mut(|rollout| {
        rollout.upgrades.retain(|upgrade| upgrade.cluster.as_str() == cluster);
        !rollout.upgrades.is_empty() || rollout.version.as_str().is_empty()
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
    DaemonClient::for_health_check(settings).map_err(CliError::usage)?.check_ready().await?;
    output::print("ready")?;
    Ok(Completion::Done)
}
