//! The data behind the API: it comes from the actors while this replica is the leader, and from the store otherwise.

use std::{sync::Arc, time::Duration};

use actix_web::{HttpResponse, ResponseError, http::StatusCode};
use futures::future::BoxFuture;
use jiff::Timestamp;
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

use super::{error::ErrorBody, forecaster::Forecaster};
use crate::{
    actors::{
        leader_state::{LeaderState, LeaderTerm},
        supervisor::{FleetSnapshot, Steer},
    },
    config::{Loader, fleet::Fleet},
    domain::{
        events::change::{Change, Event},
        steering::Command,
        types::wait::one_line,
    },
    metrics::results::ResultTotals,
    store::{
        Location, Store, StoreError,
        commands::{self, CommandReply},
        readers::ReaderPool,
        sign_ins::SignIn,
    },
};

/// Actors answer from memory, so this timeout is reached only while an actor is being restarted.
pub const ACTOR_TIMEOUT: Duration = Duration::from_secs(5);
const ACTOR_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The most event streams that may be open at once.
pub const MAX_STREAMS: usize = 64;
/// Each report keeps one of the few connections to the store busy.
const MAX_REPORTS: usize = 2;

/// Serves the API's data. Handlers get it from an extractor in [`super::auth`].
pub struct Backend {
    pub forecaster: Forecaster,
    pub stream_permits: Arc<Semaphore>,
    pub plan_permit: Arc<Semaphore>,
    pub report_permits: Arc<Semaphore>,
    pub loader: Loader,
    leader_state: watch::Receiver<LeaderState>,
    readers: ReaderPool,
}

/// Why the backend cannot serve a request at the moment. The status is always 503, and the client may retry.
#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("an actor of the daemon is restarting; try again in a few seconds")]
    ActorRestarting,
    #[error("the store accepts no writes, so no upgrade is running; repeat the command once the store has recovered")]
    StoreNotWritable,
}

impl ResponseError for BackendError {
    fn status_code(&self) -> StatusCode {
        StatusCode::SERVICE_UNAVAILABLE
    }

    fn error_response(&self) -> HttpResponse {
        HttpResponse::build(self.status_code()).json(ErrorBody::new(self))
    }
}

/// Reads the fleet's state from the leader's metrics actors, and retries while they are being restarted.
pub async fn snapshot_from_actors(term: &LeaderTerm) -> Result<FleetSnapshot, BackendError> {
    let read = async {
        loop {
            let reader = term.status_reader.borrow().clone();
            if let Some(reader) = reader
                && let Ok(snapshot) = reader.snapshot().await
            {
                return snapshot;
            }
            sleep(ACTOR_RETRY_INTERVAL).await;
        }
    };
    timeout(ACTOR_TIMEOUT, read).await.map_err(|_| BackendError::ActorRestarting)
}

impl Backend {
    pub fn new(leader_state: watch::Receiver<LeaderState>, location: Location, loader: Loader) -> Self {
        Self {
            forecaster: Forecaster::default(),
            stream_permits: Arc::new(Semaphore::new(MAX_STREAMS)),
            plan_permit: Arc::new(Semaphore::new(1)),
            report_permits: Arc::new(Semaphore::new(MAX_REPORTS)),
            loader,
            leader_state,
            readers: ReaderPool::new(location),
        }
    }

    pub fn term(&self) -> Option<LeaderTerm> {
        self.leader_state.borrow().term().cloned()
    }

    /// Runs `work` on a pooled connection to the store.
    pub async fn with_store<T>(
        &self,
        work: impl AsyncFnOnce(&mut Store) -> Result<T, StoreError>,
    ) -> Result<T, BackendError> {
        Ok(self.readers.with_store(work).await?)
    }

    pub async fn find_sign_in(&self, id: &str) -> Result<Option<SignIn>, BackendError> {
        self.with_store(async |store| store.sign_in(id, Timestamp::now()).await).await
    }

    /// The fleet in force, or on a standby its own copy.
    pub async fn fleet(&self) -> Result<Arc<Fleet>, BackendError> {
        match self.term() {
            Some(term) => Ok(snapshot_from_actors(&term).await?.fleet),
            None => Ok(self.leader_state.borrow().fleet.clone()),
        }
    }

    pub async fn snapshot(&self) -> Result<FleetSnapshot, BackendError> {
        if let Some(term) = self.term() {
            return snapshot_from_actors(&term).await;
        }
        let (state, totals) = self.with_store(async |store| Ok((store.state().await?, store.totals().await?))).await?;
        let mut results = ResultTotals::default();
        for count in totals {
            results.apply(&Change::Count(count));
        }
        let fleet = self.leader_state.borrow().fleet.clone();
        let is_behind = !state.config_revisions.is_current(&fleet.revision)
            || state.choices_for(&fleet.spec) != fleet.spec.choices();
        Ok(FleetSnapshot { state, results, fleet, is_behind, fleet_error: None })
    }

    /// A standby leaves the command in the shared store, and waits for the leader's reply.
    async fn steer_through_store(&self, command: Command) -> Result<CommandReply, BackendError> {
        let id = self.with_store(async |store| store.submit_command(&command).await).await?;
        let reply = async {
            loop {
                match self.with_store(async |store| store.command_reply(&id).await).await {
                    Ok(Some(reply)) => return reply,
                    Ok(None) | Err(_) => sleep(commands::POLL_INTERVAL).await,
                }
            }
        };
        Ok(timeout(commands::COMMAND_TIMEOUT, reply).await.ok().flatten())
    }
}

/// These methods write. Only [`super::auth`] calls them, after it has checked the caller's grants.
impl Backend {
    pub(super) async fn steer(&self, command: Command) -> Result<CommandReply, BackendError> {
        match self.term() {
            Some(term) => match timeout(2 * ACTOR_TIMEOUT, term.supervisor.ask(Steer(command))).await {
                Ok(Ok(reply)) => Ok(reply),
                Ok(Err(_)) | Err(_) => Ok(None),
            },
            None if self.readers.is_shared() => self.steer_through_store(command).await,
            None => Err(BackendError::StoreNotWritable),
        }
    }

    /// Adds an event to the history. A standby leaves that to the leader.
    pub(super) async fn record(&self, event: Event) -> Result<(), BackendError> {
        match self.term() {
            Some(term) => Ok(term.writer.commit(vec![Change::Event(event)]).await?),
            None if self.readers.is_shared() => self.with_store(async |store| store.submit_event(event).await).await,
            None => Err(BackendError::StoreNotWritable),
        }
    }

    /// Runs a write that needs no leadership. Of the connections to SQLite, only the leader's can write.
    async fn write<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut Store) -> BoxFuture<'a, Result<T, StoreError>> + Send + 'static,
    ) -> Result<T, BackendError> {
        if self.readers.is_shared() {
            return self.with_store(async |store| work(store).await).await;
        }
        Ok(self.term().ok_or(BackendError::StoreNotWritable)?.writer.with_store(work).await?)
    }

    pub(super) async fn add_sign_in(&self, id: String, sign_in: SignIn) -> Result<(), BackendError> {
        self.write(|store| Box::pin(async move { store.add_sign_in(&id, &sign_in, Timestamp::now()).await })).await
    }

    pub(super) async fn delete_sign_in(&self, id: String) -> Result<(), BackendError> {
        self.write(|store| Box::pin(async move { store.delete_sign_in(&id).await })).await
    }

    pub(super) async fn revoke_sign_ins(&self, person: &str, by: &str) -> Result<usize, BackendError> {
        let name = person.to_owned();
        let ended = self.write(|store| Box::pin(async move { store.delete_sign_ins_of(&name).await })).await?;
        if ended == 0 {
            return Ok(0);
        }
        let message = one_line(&format!("the sign-ins of {person} ({ended}), by {by}"));
        self.record(Event { message, by: Some(by.to_owned()), ..Event::new(Timestamp::now(), "Revoke", None) }).await?;
        Ok(ended)
    }
}
