//! Starts and stops the daemon: the store, the HTTP server, and the leader election that starts the actors.

mod election;
mod inventory;
mod leader_tasks;
mod store_thread;

use std::{net::TcpListener, rc::Rc, sync::Arc, time::Duration};

use actix::Recipient;
use actix_web::dev::ServerHandle;
use anyhow::{Context, ensure};
use tokio::{sync::watch, task::JoinHandle};

use self::{election::Election, store_thread::StoreThread};
use crate::{
    actors::leader_state::{LeaderState, LeaderTerm, ReplicaRole},
    config::{fleet::Fleet, settings::Settings},
    domain::events::state::State,
    http::{self, Backend, Monitoring, auth::AccessControl},
    metrics::daemon::DaemonMetrics,
    store::{Location, Store, StoreError, folder::FolderLock, writer::Committed},
};

/// Leaves one second for the rest of the shutdown, so that the daemon stops within 5 s.
const STOP_TIMEOUT: Duration = Duration::from_secs(4);

/// A daemon that holds the state folder and the port, and has not contacted any cluster yet.
pub struct PreparedDaemon {
    pub url: String,
    store: Store,
    store_thread: StoreThread,
    tls: Option<rustls::ServerConfig>,
    listener: TcpListener,
    access: AccessControl,
    lock: Option<FolderLock>,
}

/// A running daemon.
pub struct Daemon {
    leader_state: watch::Receiver<LeaderState>,
    location: Location,
    election_task: JoinHandle<()>,
    server: ServerHandle,
    _lock: Option<FolderLock>,
}

/// The tokens and the certificate of the HTTP server. An error in loading them is a usage error.
pub struct HttpCredentials {
    access: AccessControl,
    tls: Option<rustls::ServerConfig>,
}

impl HttpCredentials {
    pub fn read(settings: &Settings, is_demo: bool) -> anyhow::Result<Self> {
        ensure!(
            !settings.tokens.is_empty() || !settings.state().is_shared(),
            "with PostgreSQL, every daemon has to know the same tokens; list them under `tokens` in the settings file"
        );
        Ok(Self {
            access: AccessControl::new(settings, is_demo)?,
            tls: settings.tls.as_ref().map(http::tls::server_config).transpose()?,
        })
    }
}

impl PreparedDaemon {
    pub async fn new(
        settings: &Settings,
        HttpCredentials { mut access, tls }: HttpCredentials,
    ) -> anyhow::Result<Self> {
        // Each Kubernetes watch needs a connection, and so a file descriptor.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!(%error, "cannot raise the limit on open files");
        }
        let location = settings.state();
        let lock = location.lock().await?;
        let listener = TcpListener::bind(settings.listen)
            .with_context(|| format!("cannot listen on {}; choose another address with --listen", settings.listen))?;
        let url = settings.url(listener.local_addr()?);
        let store_thread = StoreThread::start();
        let store = store_thread.open(location.clone()).await.with_context(|| format!("cannot open {location}"))?;
        if let Some(folder) = location.folder() {
            access.add_local_token(folder)?;
            folder.write_daemon_url(&url).with_context(|| format!("cannot write to {}", folder.path().display()))?;
        }
        Ok(Self { url, store, store_thread, tls, listener, access, lock })
    }

    /// Starts the election and the HTTP server. `subscriber` receives the state at the start of each term, and then
    /// every commit.
    pub async fn start(
        self,
        settings: &Settings,
        fleet: Fleet,
        subscriber: Option<Recipient<Committed>>,
    ) -> anyhow::Result<Daemon> {
        let Self { url, store, store_thread, tls, listener, access, lock } = self;
        let clusters = fleet.clusters.len();
        let rollouts = fleet.rollouts.len();
        let metrics = DaemonMetrics::new()?;
        let (state_sender, mut leader_state) =
            watch::channel(LeaderState { role: ReplicaRole::Starting, fleet: Arc::new(fleet) });
        let election =
            Election::new(Rc::new(settings.clone()), metrics.clone(), state_sender, subscriber, store_thread);
        let election_task = actix::spawn(election.run(store));
        // Requests queue until the first role is known, so that the first scrape already has every rollout's counters.
        leader_state.wait_for(|state| !matches!(state.role, ReplicaRole::Starting)).await?;
        let backend = Backend::new(leader_state.clone(), settings.state(), settings.loader());
        let monitoring = Monitoring::new(leader_state.clone(), metrics);
        let server = http::serve(listener, tls, backend, access, monitoring)?;
        let handle = server.handle();
        actix::spawn(server);
        tracing::info!(%url, clusters, rollouts, version = env!("CARGO_PKG_VERSION"), "running");
        Ok(Daemon { leader_state, location: settings.state(), election_task, server: handle, _lock: lock })
    }
}

impl Daemon {
    /// The current term, or `None` while this replica is not the leader.
    pub fn term(&self) -> Option<LeaderTerm> {
        self.leader_state.borrow().term().cloned()
    }

    pub async fn state(&self) -> Result<State, StoreError> {
        match self.term() {
            Some(term) => term.writer.state(None).await,
            None => Store::open_to_read(&self.location).await?.state().await,
        }
    }

    /// Waits until the daemon cannot continue, for example because the store is damaged, and returns the cause.
    pub async fn fatal_error(&self) -> anyhow::Error {
        let mut leader_state = self.leader_state.clone();
        loop {
            if let ReplicaRole::StoreUnavailable(error) = &leader_state.borrow_and_update().role
                && !error.is_retryable()
            {
                return anyhow::Error::from(error.clone()).context(format!("cannot use {}", self.location));
            }
            if leader_state.changed().await.is_err() {
                return anyhow::anyhow!(
                    "the leader election has stopped because of a bug in fleetup; please report it"
                );
            }
        }
    }

    /// Stops the daemon. Attempts in flight keep their Leases, and the next leader resumes them.
    pub async fn stop(self) -> anyhow::Result<()> {
        let term = self.term();
        self.election_task.abort();
        let stopped = tokio::time::timeout(STOP_TIMEOUT, async {
            self.server.stop(false).await;
            match term {
                Some(term) => term.writer.close().await,
                None => Ok(()),
            }
        });
        Ok(stopped.await.context("the store did not close in time")??)
    }
}
