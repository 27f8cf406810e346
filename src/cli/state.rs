//! `fleetup state export` and `fleetup state import`: back up and restore the store.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, IsTerminal},
    path::Path,
};

use anyhow::{Context, anyhow};

use super::{CliError, CliResult, output, source};
use crate::{
    config::settings::Settings,
    domain::forecast::completion::Completion,
    store::{
        Location, Store,
        backup::{ImportError, ImportSummary},
        election::CandidateKind,
    },
};

fn is_stdio(file: &Path) -> bool {
    file == Path::new("-")
}

fn store_location(settings: &Settings) -> Result<Location, CliError> {
    if settings.server.is_some() && !settings.has_explicit_state() {
        return Err(CliError::usage(anyhow!(
            "`fleetup state` works on the store itself, and not through --server; give --state"
        )));
    }
    Ok(settings.state())
}

pub async fn export(settings: &Settings, file: &Path) -> CliResult {
    if is_stdio(file) && io::stdout().is_terminal() {
        return Err(CliError::usage(anyhow!("name a file to write, or redirect the output")));
    }
    if !is_stdio(file) && file.exists() {
        return Err(CliError::usage(anyhow!("{} exists, and is never overwritten; name a new file", file.display())));
    }
    let location = store_location(settings)?;
    let mut store = source::open_to_read(&location).await?;
    let rows = if is_stdio(file) {
        // Unlike with other output, a closed pipe is a failure here, because the backup would be incomplete.
        store
            .export(&mut BufWriter::new(io::stdout()))
            .await
            .map_err(|error| anyhow!("the export is incomplete: {error}"))?
    } else {
        let write = async {
            let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
            let temporary = tempfile::NamedTempFile::new_in(folder)?;
            let rows = store.export(&mut BufWriter::new(temporary.as_file())).await?;
            temporary.as_file().sync_all()?;
            temporary.persist_noclobber(file)?;
            File::open(folder)?.sync_all()?;
            anyhow::Ok(rows)
        };
        write.await.with_context(|| format!("cannot export to {}", file.display()))?
    };
    output::note(format_args!("Exported {rows} rows of {location}."));
    Ok(Completion::Done)
}

pub async fn import(settings: &Settings, file: &Path) -> CliResult {
    let input: Box<dyn BufRead> = if is_stdio(file) {
        Box::new(io::stdin().lock())
    } else {
        let opened = File::open(file).with_context(|| format!("cannot read {}", file.display()));
        Box::new(BufReader::new(opened.map_err(CliError::usage)?))
    };
    let location = store_location(settings)?;
    let _lock = location.lock().await?;
    let mut store = Store::verify_and_open(&location).await.with_context(|| format!("cannot open {location}"))?;
    if !store.try_acquire_leadership(CandidateKind::Cli).await? {
        return Err(
            anyhow!("a daemon runs on {location}, or did within the last 10 s; import into a new database").into()
        );
    }
    let imported = store.import(input, jiff::Timestamp::now()).await;
    let closed = store.close().await;
    let ImportSummary { rows, is_paused } = imported.map_err(|error| {
        let is_invalid_file = matches!(error, ImportError::Invalid(_));
        let error = anyhow!(error).context(format!("nothing was imported into {location}"));
        if is_invalid_file { CliError::Usage(error) } else { CliError::Other(error) }
    })?;
    closed?;
    output::note(format_args!(
        "Imported {rows} rows into {location}. Do not start a daemon on the store that they came from."
    ));
    if is_paused {
        output::note(
            "The export is not recent, so everything is paused. Check `fleetup status`, then run `fleetup resume --all`.",
        );
    }
    Ok(Completion::Done)
}
