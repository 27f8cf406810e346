//! `fleetup report`.

use std::io::{self, Write};

use anyhow::anyhow;
use jiff::Timestamp;

use super::{
    CliError, CliResult,
    args::{ReportArgs, TableOutput},
    output, render,
    source::{DataSource, open_to_read},
};
use crate::{
    api::report::{Report, ReportFormat, ReportQuery},
    config::settings::Settings,
    domain::forecast::completion::Completion,
    store::{
        history::EVERYTHING,
        report::{ReportCursor, ReportEncoder},
    },
};

/// A table is laid out in memory. This is about 50,000 attempts.
const MAX_TABLE_BYTES: usize = 32 << 20;

pub async fn report(settings: &Settings, args: ReportArgs) -> CliResult {
    let ReportArgs { since, until, rollout, cluster, output: format } = args;
    let until = until.unwrap_or_else(Timestamp::now);
    if since >= until {
        return Err(CliError::usage(anyhow!("--since has to be before --until, which defaults to now")));
    }
    let mut query = ReportQuery { since, until: Some(until), rollout, cluster, format: ReportFormat::Json };
    let source = DataSource::find(settings)?;
    output::note(&source);
    if matches!(format, TableOutput::Csv) {
        query.format = ReportFormat::Csv;
    }
    if !matches!(format, TableOutput::Text) {
        read(&source, query, |bytes| Ok(io::stdout().write_all(bytes)?)).await?;
        return Ok(Completion::Done);
    }
    let mut json = Vec::new();
    let collect = |bytes: &[u8]| {
        json.extend_from_slice(bytes);
        anyhow::ensure!(json.len() <= MAX_TABLE_BYTES, "the report is too long for a table; give -o csv or -o json");
        Ok(())
    };
    read(&source, query, collect).await?;
    output::print(render::report(&serde_json::from_slice::<Report>(&json)?))?;
    Ok(Completion::Done)
}

async fn read(
    source: &DataSource,
    query: ReportQuery,
    mut write: impl FnMut(&[u8]) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut store = match source {
        DataSource::Daemon(client) => return client.report(&query, write).await,
        DataSource::Store(location) => open_to_read(location).await?,
    };
    let mut encoder = ReportEncoder::new(query.format);
    let mut cursor = ReportCursor::new(query, Timestamp::now());
    while let Some(batch) = cursor.next(&mut store, EVERYTHING).await? {
        write(&encoder.encode(Some(&batch))?)?;
    }
    write(&encoder.encode(None)?)
}
