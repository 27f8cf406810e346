//! Chooses where a command reads and writes: a running daemon, or the store itself if no daemon runs.

use std::{fmt, net::TcpStream, time::Duration};

use anyhow::{Context, anyhow};
use jiff::Timestamp;

use super::{CliError, client::DaemonClient};
use crate::{
    api::{
        changes::{ChangesQuery, ClusterChanges},
        history::{History, HistoryQuery},
        status::{Status, StatusOutline},
        status_filter::StatusFilter,
        summary::StatusSummary,
    },
    config::settings::{DEFAULT_LISTEN, Settings},
    domain::forecast::Forecast,
    store::{Location, Store, history::EVERYTHING},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Where a command gets its data, and where a steering command goes.
pub enum DataSource {
    Daemon(DaemonClient),
    Store(Location),
}

impl fmt::Display for DataSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Daemon(client) => write!(f, "From the daemon at {}", client.url),
            Self::Store(location) if location.is_shared() => {
                write!(f, "From the store {location}, and not from a daemon")
            }
            Self::Store(location) => write!(f, "From the store {location}, as last written: no daemon runs on it"),
        }
    }
}

/// Whether the user means the daemon at `listen`, rather than the state folder's store or the daemon that holds that
/// folder.
fn prefers_listen_address(settings: &Settings, folder_daemon: Option<&str>, is_steering: bool) -> bool {
    let address = Settings::local_address(settings.listen);
    if address.port() == 0 || folder_daemon.is_some_and(|url| url.ends_with(&format!("://{address}"))) {
        return false;
    }
    let is_listening = || TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).is_ok();
    match (settings.has_listen_flag, settings.has_explicit_state()) {
        (true, false) => true,
        (true, true) => is_listening(),
        (false, true) => false,
        // A steering command must not go to a leftover store in this folder while a daemon runs on a different store.
        (false, false) => {
            let is_custom_address = settings.listen.to_string() != DEFAULT_LISTEN;
            (is_custom_address || (is_steering && folder_daemon.is_none())) && is_listening()
        }
    }
}

impl DataSource {
    /// The source for a command that only reads.
    pub fn find(settings: &Settings) -> Result<Self, CliError> {
        Self::choose(settings, false)
    }

    /// The destination for a steering command.
    pub fn find_to_steer(settings: &Settings) -> Result<Self, CliError> {
        Self::choose(settings, true)
    }

    fn choose(settings: &Settings, is_steering: bool) -> Result<Self, CliError> {
        let (server, hint) = match (&settings.server, settings.state()) {
            (Some(server), _) => (server.clone(), String::new()),
            (None, Location::Folder(folder)) => {
                let path = folder.path().display();
                let folder_daemon = folder.daemon_url();
                let has_store = folder.database_path().exists();
                let prefers_listen_address = prefers_listen_address(settings, folder_daemon.as_deref(), is_steering);
                match folder_daemon {
                    _ if prefers_listen_address && has_store => (
                        settings.url(settings.listen),
                        format!("; to use the store in {path} instead, give only --state {path}"),
                    ),
                    Some(url) => (url, String::new()),
                    None if has_store => return Ok(Self::Store(Location::Folder(folder))),
                    None if settings.has_explicit_state() && !prefers_listen_address => {
                        return Err(anyhow!("there is no store in {path}").into());
                    }
                    None => (
                        settings.url(settings.listen),
                        format!("; there is no store in {path}, so give --server or --state"),
                    ),
                }
            }
            (None, location) => return Ok(Self::Store(location)),
        };
        Ok(Self::Daemon(DaemonClient::with_token(&server, settings, hint).map_err(CliError::usage)?))
    }

    pub async fn status(&self, filter: &StatusFilter) -> anyhow::Result<Status> {
        let mut outline = match self {
            Self::Daemon(client) => return client.status(filter).await,
            Self::Store(location) => StatusOutline::of(&open_to_read(location).await?.state().await?),
        };
        filter.apply(&mut outline);
        Ok(Status::from_outline(outline, &Forecast::new()))
    }

    pub async fn summary(&self) -> anyhow::Result<StatusSummary> {
        match self {
            Self::Daemon(client) => client.summary().await,
            Self::Store(location) => {
                Ok(StatusSummary::of(StatusOutline::of(&open_to_read(location).await?.state().await?)))
            }
        }
    }

    pub async fn history(&self, query: &HistoryQuery) -> anyhow::Result<History> {
        match self {
            Self::Daemon(client) => client.history(query).await,
            Self::Store(location) => Ok(open_to_read(location).await?.history(query, EVERYTHING).await?),
        }
    }

    pub async fn changes(&self, query: &ChangesQuery) -> anyhow::Result<ClusterChanges> {
        let mut store = match self {
            Self::Daemon(client) => return client.changes(query).await,
            Self::Store(location) => open_to_read(location).await?,
        };
        let now = Timestamp::now();
        let query = query.history_query(now);
        let attempts = store.history(&query, EVERYTHING).await?.attempts;
        Ok(ClusterChanges::of(&query, attempts, &store.state().await?, now))
    }
}

/// Opens an existing store read-only.
pub async fn open_to_read(location: &Location) -> anyhow::Result<Store> {
    Store::open_to_read(location).await.with_context(|| format!("cannot open {location}"))
}
