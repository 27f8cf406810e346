//! The commands that only read: `fleetup status`, `why`, `history` and `health`.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::anyhow;
use jiff::Timestamp;

use super::{
    CliError, CliResult,
    args::{HistoryArgs, OutputFormat, StatusArgs},
    client::DaemonClient,
    output, render,
    source::DataSource,
};
use crate::{
    api::{
        changes::{ChangesQuery, ClusterChange},
        history::HistoryQuery,
        status::Status,
        status_filter::StatusFilter,
    },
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

pub async fn status(settings: &Settings, args: &StatusArgs) -> CliResult {
    let format = args.format.output;
    let source = DataSource::find(settings)?;
    if args.summary {
        let summary = source.summary().await?;
        output::note(&source);
        output::result(format, &summary, render::summary)?;
        return Ok(Completion::Done);
    }
    let filter = StatusFilter {
        rollout: args.rollout.clone(),
        selector: args.selector.clone(),
        phase: args.phase.clone(),
        ..StatusFilter::default()
    };
    let first = source.status(&filter).await?;
    let is_filtered = filter.rollout.is_some() || filter.selector.is_some() || !filter.phase.is_empty();
    if is_filtered && first.rollouts.is_empty() {
        let summary = source.summary().await?;
        let known: Vec<_> = summary.rollouts.iter().map(|rollout| rollout.name.as_str()).collect();
        if let Some(rollout) = args.rollout.as_deref().filter(|rollout| !known.contains(rollout)) {
            return Err(CliError::usage(anyhow!("there is no rollout {rollout:?}; {}", suggest(rollout, &known))));
        }
        if !known.is_empty() && !args.watch && format == OutputFormat::Text {
            output::note(&source);
            output::print("No upgrade matches these filters.")?;
            return Ok(Completion::Done);
        }
    }
    if !args.watch {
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
        next = match source.status(&filter).await {
            Ok(status) => WatchFrame { note: source.to_string(), status: Some(status) },
            Err(error) => WatchFrame { note: format!("{error:#}; still trying"), status: None },
        };
    }
}

/// The JSON of `fleetup why`.
#[derive(serde::Serialize)]
struct WhyReport<'a> {
    #[serde(flatten)]
    status: &'a Status,
    changes: &'a [ClusterChange],
}

pub async fn why(settings: &Settings, cluster: &str, since: Option<Timestamp>, format: OutputFormat) -> CliResult {
    let source = DataSource::find(settings)?;
    let mut status =
        source.status(&StatusFilter { cluster: Some(cluster.to_owned()), ..StatusFilter::default() }).await?;
    if status.clusters.is_empty() {
        let all = source.status(&StatusFilter::default()).await?;
        let known: Vec<_> = all.clusters.iter().map(|cluster| cluster.name.as_str()).collect();
        return Err(CliError::usage(anyhow!("there is no cluster {cluster:?}; {}", suggest(cluster, &known))));
    }
    status.rollouts.retain(|rollout| !rollout.upgrades.is_empty() || rollout.version.as_str().is_empty());
    let changes = source.changes(&ChangesQuery { cluster: cluster.to_owned(), since }).await?;
    output::note(&source);
    let report = WhyReport { status: &status, changes: &changes.changes };
    output::result(format, &report, |_| format!("{}\n\n{}", render::why(&status), render::changes(&changes)))?;
    Ok(Completion::Done)
}

pub async fn history(settings: &Settings, args: HistoryArgs) -> CliResult {
    let HistoryArgs { cluster, rollout, since, until, limit, format } = args;
    if since.zip(until).is_some_and(|(since, until)| since >= until) {
        return Err(CliError::usage(anyhow!("--since has to be before --until")));
    }
    let limit = limit.or(since.map(|_| u32::MAX));
    let source = DataSource::find(settings)?;
    let history =
        source.history(&HistoryQuery { cluster, rollout, since, until, limit, ..HistoryQuery::default() }).await?;
    output::note(&source);
    output::result(format.output, &history, render::history)?;
    Ok(Completion::Done)
}

pub async fn health(settings: &Settings) -> CliResult {
    DaemonClient::for_health_check(settings).map_err(CliError::usage)?.check_ready().await?;
    output::print("ready")?;
    Ok(Completion::Done)
}
