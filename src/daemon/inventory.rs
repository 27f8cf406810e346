//! The leader reads the inventory when the API is asked for it, and at each `inventory_interval`.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep},
};

use crate::{
    actors::leader_state::{InventoryProgress, LeaderTerm},
    api::inventory::Inventory,
    config::{fleet::Fleet, settings::Settings},
    inventory::{EarlierInventory, EndOfLifeDates, read_clusters},
    metrics::{self, daemon::DaemonMetrics},
    store::{Location, Store, StoreError, writer::StoreWriter},
};

/// The most clusters in one write, so that no commit of an upgrade waits long.
const MAX_CLUSTERS_PER_WRITE: usize = 16;
const END_OF_LIFE_REFRESH_INTERVAL: Duration = Duration::from_hours(24);

pub async fn keep_inventory(
    term: &LeaderTerm,
    progress: watch::Sender<InventoryProgress>,
    settings: &Settings,
    metrics: &DaemonMetrics,
) -> Infallible {
    let mut dates = EndOfLifeDates::built_in();
    let mut refreshed: Option<(String, Instant)> = None;
    if settings.inventory_interval.is_none() {
        term.inventory_request.notified().await;
    }
    loop {
        let fleet = term.status_reader.borrow().as_ref().map(|reader| reader.fleet());
        if let Some(fleet) = fleet {
            progress.send_modify(|progress| progress.is_running = true);
            let mut warnings = Vec::new();
            if let Some(url) = &fleet.end_of_life_url
                && refreshed
                    .as_ref()
                    .is_none_or(|(last, at)| last != url || at.elapsed() >= END_OF_LIFE_REFRESH_INTERVAL)
            {
                warnings.extend(dates.refresh(url).await);
                refreshed = warnings.is_empty().then(|| (url.clone(), Instant::now()));
            }
            let reading = InventoryReading {
                fleet,
                dates: dates.clone(),
                location: settings.state(),
                writer: term.writer.clone(),
                metrics: metrics.clone(),
            };
            let families = reading.run_on_own_thread().await.unwrap_or_else(|error| {
                warnings.push(format!("the inventory could not be read: {error}"));
                progress.borrow().metrics.clone()
            });
            for warning in &warnings {
                tracing::warn!("{warning}");
            }
            let finished_at = Some(Instant::now());
            progress.send_replace(InventoryProgress { is_running: false, finished_at, warnings, metrics: families });
        }
        tokio::select! {
            () = term.inventory_request.notified() => {}
            () = sleep(settings.inventory_interval.unwrap_or_default()), if settings.inventory_interval.is_some() => {}
        }
    }
}

/// One reading of all clusters.
struct InventoryReading {
    fleet: Arc<Fleet>,
    dates: EndOfLifeDates,
    location: Location,
    writer: StoreWriter,
    metrics: DaemonMetrics,
}

impl InventoryReading {
    /// Parsing every workload of a fleet takes a while, and must not delay the actors. Returns the new metrics.
    async fn run_on_own_thread(self) -> anyhow::Result<Vec<metrics::encoder::Family>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (mut sender, receiver) = oneshot::channel();
        let read = async move {
            // The receiver is dropped when the leader's term ends.
            let result = tokio::select! { result = self.run() => result, () = sender.closed() => return };
            sender.send(result.map(|inventory| metrics::inventory::families(&inventory))).ok();
        };
        std::thread::Builder::new().name("inventory".into()).spawn(move || runtime.block_on(read))?;
        Ok(receiver.await??)
    }

    async fn run(self) -> Result<Inventory, StoreError> {
        let mut earlier = EarlierInventory::default();
        let mut store = Store::open_to_read(&self.location).await?;
        earlier.add(store.inventory().await?);
        store.close().await?;
        let mut clusters = Vec::new();
        {
            let records = read_clusters(&self.fleet.clusters, &mut earlier, &self.dates, &self.metrics);
            let mut batches = pin!(records.ready_chunks(MAX_CLUSTERS_PER_WRITE));
            while let Some(batch) = batches.next().await {
                clusters.extend(batch.iter().map(|record| record.inventory.clone()));
                self.writer.with_store(|store| store.write_inventory(batch).boxed()).await?;
            }
        }
        let gone: Vec<_> = earlier.into_rest().map(|record| record.inventory.name).collect();
        self.writer.with_store(|store| store.forget_inventory(gone).boxed()).await?;
        Ok(Inventory::new(clusters))
    }
}
