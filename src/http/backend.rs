//! Where answers come from: the actors while this daemon leads, and the store while it does not.

use std::{sync::Arc, time::Duration};

use actix_web::Error;
use futures::future::OptionFuture;
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

use super::{auth::Access, forecaster::Forecaster, unavailable};
use crate::{
    actors::{
        leader_state::{LeaderState, LeaderTerm},
        supervisor::{FleetSnapshot, StatusReader, Steer},
    },
    domain::{events::change::Change, steering::Command},
    metrics::{daemon::DaemonMetrics, results::ResultTotals},
    store::{
        Location, Store, StoreError,
        commands::{self, CommandReply},
        readers::ReaderPool,
    },
};

/// Actors answer from memory, so this is only ever reached while one is being rebuilt.
pub const PATIENCE: Duration = Duration::from_secs(5);

pub const MAX_STREAMS: usize = 64;

pub struct Backend {
    pub office: watch::Receiver<LeaderState>,
    pub metrics: DaemonMetrics,
    pub access: Access,
    pub forecaster: Forecaster,
    pub streams: Arc<Semaphore>,
    readers: ReaderPool,
}

impl Backend {
    pub fn new(
        office: watch::Receiver<LeaderState>,
        location: Location,
        metrics: DaemonMetrics,
        access: Access,
    ) -> Self {
        let (readers, streams) = (ReaderPool::new(location), Arc::new(Semaphore::new(MAX_STREAMS)));
        Self { office, metrics, access, forecaster: Forecaster::default(), streams, readers }
    }

    pub fn term(&self) -> Option<LeaderTerm> {
        self.office.borrow().term().cloned()
    }

    pub async fn read<T>(&self, work: impl AsyncFnOnce(&mut Store) -> Result<T, StoreError>) -> Result<T, Error> {
        self.readers.with_store(work).await.map_err(unavailable)
    }

    pub async fn oversee(term: &LeaderTerm) -> Result<FleetSnapshot, Error> {
        let mut lookout = term.status_reader.clone();
        let answer = async {
            loop {
                let current = lookout.borrow_and_update().clone();
                match OptionFuture::from(current.map(StatusReader::snapshot)).await {
                    Some(Ok(overview)) => return overview,
                    _ => sleep(Duration::from_millis(50)).await,
                }
            }
        };
        timeout(PATIENCE, answer).await.map_err(|_| unavailable("an actor is being rebuilt"))
    }

    pub async fn overview(&self) -> Result<FleetSnapshot, Error> {
        if let Some(term) = self.term() {
            return Self::oversee(&term).await;
        }
        let (state, totals) = self.read(async |store| Ok((store.state().await?, store.totals().await?))).await?;
        let (fleet, mut results) = (self.office.borrow().fleet.clone(), ResultTotals::default());
        totals.into_iter().for_each(|tally| results.apply(&Change::Count(tally)));
        let is_behind = !state.config_revisions.is_current(&fleet.revision);
        Ok(FleetSnapshot { state, results, fleet, is_behind, fleet_error: None })
    }

    pub async fn steer(&self, command: Command) -> Result<CommandReply, Error> {
        if let Some(term) = self.term() {
            let answer = timeout(2 * PATIENCE, term.supervisor.ask(Steer(command))).await;
            return Ok(answer.ok().and_then(Result::ok).flatten());
        }
        if !self.readers.is_shared() {
            return Err(unavailable(
                "the store takes no writes, so nothing moves; give the command again when it does",
            ));
        }
        let slip = self.read(async |store| store.submit_command(&command).await).await?;
        let answer = async {
            loop {
                match self.read(async |store| store.command_reply(&slip).await).await {
                    Ok(Some(answer)) => return answer,
                    Ok(None) | Err(_) => sleep(commands::POLL_INTERVAL).await,
                }
            }
        };
        Ok(timeout(commands::COMMAND_TIMEOUT, answer).await.ok().flatten())
    }
}
