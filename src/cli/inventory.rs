//! `fleetup inventory`: reads the clusters itself, or with `--server` asks a daemon.

use std::{collections::HashMap, fs, io, os::unix::fs::DirBuilderExt, sync::Arc};

use anyhow::anyhow;
use futures::StreamExt;
use jiff::Timestamp;

use super::{
    CliError, CliResult,
    args::{InventoryArgs, TableOutput},
    client::DaemonClient,
    logging, output, render,
};
use crate::{
    api::inventory::{Inventory, InventoryRecord},
    config::{fleet::Cluster, settings::Settings},
    domain::{forecast::completion::Completion, types::selector::Selector},
    inventory::{EarlierInventory, EndOfLifeDates, read_clusters},
    metrics::daemon::DaemonMetrics,
    store::{Store, folder::StateFolder},
};

pub async fn inventory(settings: &Settings, args: &InventoryArgs) -> CliResult {
    let selector = args.selector.as_deref().map(str::parse::<Selector>).transpose();
    let selector = selector.map_err(|error| CliError::usage(anyhow!("--selector: {error}")))?.unwrap_or_default();
    let inventory = match &settings.server {
        Some(server) => ask_daemon(server, settings, &selector).await?,
        None => read_fleet(settings, &selector).await?,
    };
    if inventory.clusters.is_empty() && args.selector.is_some() {
        return Err(CliError::usage(anyhow!("no cluster matches the selector {selector}")));
    }
    for warning in &inventory.warnings {
        output::note(format_args!("warning: {warning}"));
    }
    match args.output {
        TableOutput::Text => output::print(render::inventory(&inventory, Timestamp::now()))?,
        TableOutput::Json => output::print(serde_json::to_string_pretty(&inventory)?)?,
        TableOutput::Csv => drop(inventory.write_csv(io::stdout().lock())?),
    }
    Ok(Completion::Done)
}

async fn ask_daemon(server: &str, settings: &Settings, selector: &Selector) -> Result<Inventory, CliError> {
    let client = DaemonClient::with_token(server, settings, String::new()).map_err(CliError::usage)?;
    // The daemon holds each request for a while, so this loop is not a busy one.
    loop {
        let inventory = client.inventory(&selector.to_string()).await?;
        if !inventory.refreshing {
            return Ok(inventory);
        }
    }
}

async fn read_fleet(settings: &Settings, selector: &Selector) -> Result<Inventory, CliError> {
    let (fleet, _) = settings.discover_fleet().await.map_err(CliError::usage)?;
    logging::init(settings.log_format, true);
    let mut warnings: Vec<_> = fleet.warnings.clone();
    let mut dates = EndOfLifeDates::built_in();
    if let Some(url) = &fleet.end_of_life_url {
        warnings.extend(dates.refresh(url).await);
    }
    let location = settings.state();
    let mut earlier = EarlierInventory::default();
    earlier.add(location.folder().and_then(read_last_seen).unwrap_or_default());
    if let Ok(mut store) = Store::open_to_read(&location).await {
        earlier.add(store.inventory().await.unwrap_or_default());
    }

    let selected: Vec<_> = fleet.clusters.iter().filter(|cluster| selector.matches(&cluster.labels)).cloned().collect();
    let mut records = read_in_order(&selected, &mut earlier, &dates).await?;
    if let Some(folder) = location.folder() {
        records
            .extend(earlier.into_rest().filter(|record| fleet.summary.clusters.contains_key(&record.inventory.name)));
        if let Err(error) = write_last_seen(folder, &records) {
            warnings.push(format!("cannot remember what was seen in {}: {error}", folder.inventory_path().display()));
        }
    }
    let clusters = records.into_iter().take(selected.len()).map(|record| record.inventory).collect();
    Ok(Inventory { warnings, ..Inventory::new(clusters) })
}

/// One record for each cluster, in the order of `clusters`.
pub async fn read_in_order(
    clusters: &[Arc<Cluster>],
    earlier: &mut EarlierInventory,
    dates: &EndOfLifeDates,
) -> anyhow::Result<Vec<InventoryRecord>> {
    rlimit::increase_nofile_limit(u64::MAX).ok();
    let mut records: Vec<_> = read_clusters(clusters, earlier, dates, &DaemonMetrics::new()?).collect().await;
    let positions: HashMap<_, _> = clusters.iter().map(|cluster| &cluster.name).zip(0_usize..).collect();
    records.sort_by_key(|record| positions.get(&record.inventory.name).copied());
    Ok(records)
}

fn read_last_seen(folder: &StateFolder) -> Option<Vec<InventoryRecord>> {
    serde_json::from_slice(&fs::read(folder.inventory_path()).ok()?).ok()
}

fn write_last_seen(folder: &StateFolder, records: &[InventoryRecord]) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder.path())?;
    folder.write_private(&folder.inventory_path(), &serde_json::to_string(records)?)
}
