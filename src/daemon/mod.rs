//! Starts and stops the whole: the state folder, the HTTP server, and the bid for the lead that brings the actors to life.

mod election;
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
    http::{
        self, Backend,
        auth::{Access, Token},
    },
    metrics::daemon::DaemonMetrics,
    store::{Location, Store, StoreError, folder::FolderLock, writer::Committed},
};

/// With the time to get there, a stop stays within 5 s.
const STOP_DEADLINE: Duration = Duration::from_secs(4);

/// It holds the state folder and the port, and has not yet touched a cluster.
pub struct PreparedDaemon {
    pub url: String,
    store: Store,
    scribe: StoreThread,
    tls: Option<rustls::ServerConfig>,
    listener: TcpListener,
    access: Access,
    lock: Option<FolderLock>,
}

pub struct Daemon {
    office: watch::Receiver<LeaderState>,
    location: Location,
    candidacy: JoinHandle<()>,
    server: ServerHandle,
    _lock: Option<FolderLock>,
}

/// What the HTTP side needs from files and variables. A mistake in it is the user's.
pub struct HttpCredentials {
    tokens: Vec<Token>,
    tls: Option<rustls::ServerConfig>,
}

impl HttpCredentials {
    pub fn read(settings: &Settings, is_demo: bool) -> anyhow::Result<Self> {
        ensure!(
            !settings.tokens.is_empty() || !settings.state().is_shared(),
            "with PostgreSQL, every daemon has to know the same tokens; list them under `tokens` in the settings file"
        );
        Ok(Self {
            tokens: Token::read_all(&settings.tokens, is_demo)?,
            tls: settings.tls.as_ref().map(http::tls::server_config).transpose()?,
        })
    }
}

impl PreparedDaemon {
    pub async fn new(settings: &Settings, HttpCredentials { tokens, tls }: HttpCredentials) -> anyhow::Result<Self> {
        // Each watch needs a connection of its own.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!(%error, "the limit on open files cannot be raised");
        }
        let location = settings.state();
        let lock = location.lock().await?;
        let listener = TcpListener::bind(settings.listen)
            .with_context(|| format!("cannot listen on {}; choose another address with --listen", settings.listen))?;
        let url = settings.url(listener.local_addr()?);
        let scribe = StoreThread::start();
        let store = scribe.open(location.clone()).await.with_context(|| format!("cannot open {location}"))?;
        let access = Access::new(settings, tokens, location.folder())?;
        if let Some(folder) = location.folder() {
            folder.write_daemon_url(&url).with_context(|| format!("cannot write to {}", folder.path().display()))?;
        }
        Ok(Self { url, store, scribe, tls, listener, access, lock })
    }

    /// `audience` is shown the state whenever this daemon comes to lead, and then each commit.
    pub async fn start(
        self,
        settings: &Settings,
        fleet: Fleet,
        audience: Option<Recipient<Committed>>,
    ) -> anyhow::Result<Daemon> {
        let Self { url, store, scribe, tls, listener, access, lock } = self;
        let (clusters, rollouts, metrics) = (fleet.clusters.len(), fleet.rollouts.len(), DaemonMetrics::new()?);
        let (publish, mut office) = watch::channel(LeaderState { role: ReplicaRole::Starting, fleet: Arc::new(fleet) });
        let candidate = Election::new(Rc::new(settings.clone()), metrics.clone(), publish, audience, scribe);
        let candidacy = actix::spawn(candidate.run(store));
        // Requests queue meanwhile, so that the first scrape already has every rollout's counters.
        office.wait_for(|office| !matches!(office.role, ReplicaRole::Starting)).await?;
        let server = http::serve(listener, tls, Backend::new(office.clone(), settings.state(), metrics, access))?;
        let handle = server.handle();
        actix::spawn(server);
        tracing::info!(%url, clusters, rollouts, version = env!("CARGO_PKG_VERSION"), "running");
        Ok(Daemon { office, location: settings.state(), candidacy, server: handle, _lock: lock })
    }
}

impl Daemon {
    /// `None` while it does not lead.
    pub fn term(&self) -> Option<LeaderTerm> {
        self.office.borrow().term().cloned()
    }

    pub async fn state(&self) -> Result<State, StoreError> {
        match self.term() {
            Some(term) => term.writer.state(None).await,
            None => Store::open_to_read(&self.location).await?.state().await,
        }
    }

    /// Ends if the store turns out to be one that must not be used.
    pub async fn failure(&self) -> anyhow::Error {
        let mut office = self.office.clone();
        loop {
            if let ReplicaRole::StoreUnavailable(error) = &office.borrow_and_update().role
                && error.is_lasting()
            {
                return anyhow::Error::from(error.clone()).context(format!("cannot use {}", self.location));
            }
            if office.changed().await.is_err() {
                return anyhow::anyhow!("the daemon has stopped on a bug");
            }
        }
    }

    /// Attempts in flight are left as they are, Leases included: the next leader resumes them.
    pub async fn stop(self) -> anyhow::Result<()> {
        let term = self.term();
        self.candidacy.abort();
        let stopped = tokio::time::timeout(STOP_DEADLINE, async {
            self.server.stop(false).await;
            match term {
                Some(term) => term.writer.close().await,
                None => Ok(()),
            }
        });
        Ok(stopped.await.context("the store did not close in time")??)
    }
}
