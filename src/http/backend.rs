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
        leader_state::{Office, Term},
        supervisor::{Lookout, Overview, Steer},
    },
    domain::{events::change::Change, steering::Command},
    metrics::{daemon::DaemonMetrics, results::Results},
    store::{
        Location, Store, StoreError,
        commands::{self, Answer},
        readers::Readers,
    },
};

/// Actors answer from memory, so this is only ever reached while one is being rebuilt.
pub const PATIENCE: Duration = Duration::from_secs(5);

pub const MAX_STREAMS: usize = 64;

pub struct Backend {
    pub office: watch::Receiver<Office>,
    pub metrics: DaemonMetrics,
    pub access: Access,
    pub forecaster: Forecaster,
    pub streams: Arc<Semaphore>,
    readers: Readers,
}

impl Backend {
    pub fn new(office: watch::Receiver<Office>, location: Location, metrics: DaemonMetrics, access: Access) -> Self {
        let (readers, streams) = (Readers::new(location), Arc::new(Semaphore::new(MAX_STREAMS)));
        Self { office, metrics, access, forecaster: Forecaster::default(), streams, readers }
    }

    pub fn term(&self) -> Option<Term> {
        self.office.borrow().term().cloned()
    }

    pub async fn read<T>(&self, work: impl AsyncFnOnce(&mut Store) -> Result<T, StoreError>) -> Result<T, Error> {
        self.readers.with(work).await.map_err(unavailable)
    }

    pub async fn oversee(term: &Term) -> Result<Overview, Error> {
        let mut lookout = term.lookout.clone();
        let answer = async {
            loop {
                let current = lookout.borrow_and_update().clone();
                match OptionFuture::from(current.map(Lookout::overview)).await {
                    Some(Ok(overview)) => return overview,
                    _ => sleep(Duration::from_millis(50)).await,
                }
            }
        };
        timeout(PATIENCE, answer).await.map_err(|_| unavailable("an actor is being rebuilt"))
    }

    pub async fn overview(&self) -> Result<Overview, Error> {
        if let Some(term) = self.term() {
            return Self::oversee(&term).await;
        }
        let (state, totals) = self.read(async |store| Ok((store.state().await?, store.totals().await?))).await?;
        let (fleet, mut results) = (self.office.borrow().fleet.clone(), Results::default());
        totals.into_iter().for_each(|tally| results.apply(&Change::Count(tally)));
        let is_behind = !state.editions.is_at(&fleet.edition);
        Ok(Overview { state, results, fleet, is_behind, fleet_error: None })
    }

    pub async fn steer(&self, command: Command) -> Result<Answer, Error> {
        if let Some(term) = self.term() {
            let answer = timeout(2 * PATIENCE, term.supervisor.ask(Steer(command))).await;
            return Ok(answer.ok().and_then(Result::ok).flatten());
        }
        if !self.readers.is_shared() {
            return Err(unavailable(
                "the store takes no writes, so nothing moves; give the command again when it does",
            ));
        }
        let slip = self.read(async |store| store.submit(&command).await).await?;
        let answer = async {
            loop {
                match self.read(async |store| store.answer_to(&slip).await).await {
                    Ok(Some(answer)) => return answer,
                    Ok(None) | Err(_) => sleep(commands::POLL_EVERY).await,
                }
            }
        };
        Ok(timeout(commands::PATIENCE, answer).await.ok().flatten())
    }
}
