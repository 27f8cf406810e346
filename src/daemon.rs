//! Starts and stops the whole: the state folder, the store, the actors and the HTTP server.

use std::{net::TcpListener, time::Duration};

use actix_web::dev::ServerHandle;
use anyhow::Context;

use crate::{
    actors::{
        Child, Services,
        supervisor::{IsReady, Supervisor},
    },
    config::{fleet::Fleet, settings::Settings},
    http::{
        self, Backend,
        access::{Access, Token},
    },
    metrics::daemon::DaemonMetrics,
    store::{
        Store,
        folder::{FolderLock, StateFolder},
        journal::Journal,
    },
};

/// With the time to get there, a stop stays within 5 s.
const STOP_DEADLINE: Duration = Duration::from_secs(4);

/// It holds the state folder and the port, and has not yet touched a cluster.
pub struct Prepared {
    pub journal: Journal,
    pub url: String,
    tls: Option<rustls::ServerConfig>,
    listener: TcpListener,
    access: Access,
    lock: FolderLock,
}

pub struct Daemon {
    pub supervisor: Child<Supervisor>,
    journal: Journal,
    server: ServerHandle,
    _lock: FolderLock,
}

/// What the HTTP side needs from files and variables. A mistake in it is the user's.
pub struct Keys {
    tokens: Vec<Token>,
    tls: Option<rustls::ServerConfig>,
}

impl Keys {
    pub fn read(settings: &Settings) -> anyhow::Result<Self> {
        Ok(Self {
            tokens: Token::read_all(&settings.tokens)?,
            tls: settings.tls.as_ref().map(http::tls::server_config).transpose()?,
        })
    }
}

impl Prepared {
    pub async fn new(settings: &Settings, Keys { tokens, tls }: Keys) -> anyhow::Result<Self> {
        // Each cluster keeps a connection open, and each watch another.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!(%error, "the limit on open files cannot be raised");
        }
        let folder = StateFolder::new(settings.state());
        let lock = folder.lock().await?;
        let listener = TcpListener::bind(settings.listen)
            .with_context(|| format!("cannot listen on {}; choose another address with --listen", settings.listen))?;
        let url = settings.url(listener.local_addr()?);
        let access = Access::new(settings.listen, tokens, &folder)?;
        let store = Store::open(&folder.database()).await;
        let store = store.with_context(|| format!("cannot open {}", folder.database().display()))?;
        let (journal, writer) = Journal::new(store).await?;
        actix::spawn(writer);
        folder.announce(&url).with_context(|| format!("cannot write to {}", folder.path().display()))?;
        Ok(Self { journal, url, tls, listener, access, lock })
    }

    pub async fn start(self, settings: &Settings, fleet: Fleet) -> anyhow::Result<Daemon> {
        let Self { journal, url, tls, listener, access, lock } = self;
        let (clusters, rollouts) = (fleet.clusters.len(), fleet.rollouts.len());
        let metrics = DaemonMetrics::new()?;
        let services = Services {
            journal: journal.clone(),
            metrics: metrics.clone(),
            fleet_path: settings.fleet.clone(),
            exec_plugins: settings.exec_plugins.clone(),
            probe_interval: settings.probe_interval,
        };
        let supervisor = Supervisor::spawn(services, fleet);
        // Requests queue meanwhile, so that the first scrape already has every rollout's counters.
        while supervisor.link.ask(IsReady).await != Ok(true) {
            anyhow::ensure!(journal.is_healthy(), "the store does not take writes");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let backend = Backend {
            supervisor: supervisor.link.clone(),
            journal: journal.clone(),
            metrics,
            access,
            database: StateFolder::new(settings.state()).database(),
            forecast: Default::default(),
        };
        let server = http::serve(listener, tls, backend)?;
        let handle = server.handle();
        actix::spawn(server);
        tracing::info!(%url, clusters, rollouts, version = env!("CARGO_PKG_VERSION"), "running");
        Ok(Daemon { supervisor, journal, server: handle, _lock: lock })
    }
}

impl Daemon {
    /// Attempts in flight are left as they are, Leases included: the next start resumes them.
    pub async fn stop(self) -> anyhow::Result<()> {
        drop(self.supervisor);
        let stopped = tokio::time::timeout(STOP_DEADLINE, async {
            self.server.stop(false).await;
            self.journal.close().await
        });
        Ok(stopped.await.context("the store did not close in time")??)
    }
}
