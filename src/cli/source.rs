//! Where reading commands get their answers: a daemon, or the store when none runs.

use std::{
    fmt,
    net::{IpAddr, TcpStream, UdpSocket},
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use reqwest::{Client, Method, RequestBuilder, Url};
use serde::de::DeserializeOwned;

use super::CliError;
use crate::{
    api::{
        history::{History, HistoryQuery},
        status::Status,
    },
    config::settings::{DEFAULT_LISTEN, Role, Settings},
    domain::{
        steering::{Flags, Receipt, Refusal, Verb},
        types::{names::is_loopback_host, wait::one_line},
    },
    schema::secret,
    store::{Location, Store, folder::StateFolder},
    util::http::root_cause,
};

/// A command to a standby may have to wait out a failover.
const DEADLINE: Duration = Duration::from_secs(25);
const CONNECT_DEADLINE: Duration = Duration::from_secs(2);

pub enum DataSource {
    Daemon(DaemonClient),
    Store(Location),
}

pub struct DaemonClient {
    pub url: Url,
    client: Client,
    token: Option<String>,
    /// What to add when it does not answer, or refuses the token.
    hint: String,
}

impl fmt::Display for DataSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Daemon(remote) => write!(f, "From the daemon at {}", remote.url),
            Self::Store(shared) if shared.is_shared() => write!(f, "From the store {shared}, and not from a daemon"),
            Self::Store(file) => write!(f, "From the store {file}, as last written: no daemon runs on it"),
        }
    }
}

/// Whether the user means the daemon at `listen`, though the state folder has a store or another daemon.
fn means_listen(settings: &Settings, holder: Option<&str>, is_steering: bool) -> bool {
    let address = Settings::local_address(settings.listen);
    if address.port() == 0 || holder.is_some_and(|url| url.ends_with(&format!("://{address}"))) {
        return false;
    }
    let is_listening = || TcpStream::connect_timeout(&address, CONNECT_DEADLINE).is_ok();
    match (settings.has_listen_flag, settings.has_explicit_state()) {
        (true, false) => true,
        (true, true) => is_listening(),
        (false, true) => false,
        // A command must not land in a store that was left in this folder while a daemon with another one runs on.
        (false, false) => {
            let is_chosen = settings.listen.to_string() != DEFAULT_LISTEN;
            (is_chosen || (is_steering && holder.is_none())) && is_listening()
        }
    }
}

impl DataSource {
    pub fn find(settings: &Settings) -> Result<Self, CliError> {
        Self::choose(settings, false)
    }

    pub fn find_to_steer(settings: &Settings) -> Result<Self, CliError> {
        Self::choose(settings, true)
    }

    fn choose(settings: &Settings, is_steering: bool) -> Result<Self, CliError> {
        let (server, hint) = match (&settings.server, settings.state()) {
            (Some(server), _) => (server.clone(), String::new()),
            (None, Location::Folder(folder)) => {
                let (path, holder) = (folder.path().display(), folder.daemon_url());
                let has_store = folder.database_path().exists();
                let means_listen = means_listen(settings, holder.as_deref(), is_steering);
                match holder {
                    _ if means_listen && has_store => (
                        settings.url(settings.listen),
                        format!("; to use the store in {path} instead, give only --state {path}"),
                    ),
                    Some(url) => (url, String::new()),
                    None if has_store => return Ok(Self::Store(Location::Folder(folder))),
                    None if settings.has_explicit_state() && !means_listen => {
                        return Err(anyhow!("there is no store in {path}").into());
                    }
                    None => (
                        settings.url(settings.listen),
                        format!("; there is no store in {path}, so give --server or --state"),
                    ),
                }
            }
            (None, shared) => return Ok(Self::Store(shared)),
        };
        let mut remote = DaemonClient::new(&server, settings, hint).map_err(CliError::usage)?;
        remote.token = remote.token_for(settings).map_err(CliError::usage)?;
        Ok(Self::Daemon(remote))
    }

    pub async fn status(&self) -> anyhow::Result<Status> {
        match self {
            Self::Daemon(remote) => {
                Ok(remote.fetch(remote.request(Method::GET, &["status"]).query(&[("awaitForecast", true)])).await??)
            }
            Self::Store(file) => Ok(Status::of(&read(file).await?.state().await?)),
        }
    }

    pub async fn history(&self, query: &HistoryQuery) -> anyhow::Result<History> {
        match self {
            Self::Daemon(remote) => Ok(remote.fetch(remote.request(Method::GET, &["history"]).query(query)).await??),
            Self::Store(file) => Ok(read(file).await?.history(query).await?),
        }
    }
}

pub async fn read(location: &Location) -> anyhow::Result<Store> {
    Store::open_to_read(location).await.with_context(|| format!("cannot open {location}"))
}

/// Only an address of this machine can be bound.
fn is_this_machine(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    is_loopback_host(host)
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| UdpSocket::bind((ip, 0)).is_ok())
}

impl DaemonClient {
    fn new(server: &str, settings: &Settings, hint: String) -> anyhow::Result<Self> {
        let scheme = if server.contains("://") { "" } else { "http://" };
        let url = Url::parse(&format!("{scheme}{}/", server.trim_end_matches('/'))).ok();
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https") && url.password().is_none());
        let url = url.context("`server` must be a URL such as http://127.0.0.1:9480, with no password in it")?;
        let is_here = is_this_machine(&url);
        let mut client = Client::builder().timeout(DEADLINE).redirect(reqwest::redirect::Policy::none());
        if is_here {
            client = client.no_proxy();
        }
        if url.scheme() == "http" {
            // A bare image has no root certificates to load.
            client = client.tls_certs_only([]);
        } else if settings.server.is_none() && is_here {
            // The address is this machine's own, and the certificate is for its name.
            client = client.tls_certs_only([]).tls_danger_accept_invalid_certs(true);
        } else if let Some(file) = &settings.ca_file {
            let pem = std::fs::read(file).with_context(|| format!("ca_file: cannot read {}", file.display()))?;
            client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?);
        }
        Ok(Self { url, client: client.build()?, token: None, hint })
    }

    fn token_for(&self, settings: &Settings) -> anyhow::Result<Option<String>> {
        let is_here = is_this_machine(&self.url);
        let token = match &settings.token_file {
            Some(file) => Some(secret::token_from_file(file)?),
            // This machine's tokens are not offered to another unless the user has named both.
            None if is_here || settings.has_explicit_state() => {
                let mut tokens: Vec<_> = settings.tokens.iter().collect();
                tokens.sort_by_key(|token| token.role != Role::Operator);
                tokens
                    .iter()
                    .find_map(|token| token.secret().ok())
                    .or_else(|| secret::token_from_file(&settings.state().folder()?.token_path()).ok())
            }
            None => None,
        };
        let is_loopback =
            self.url.host_str().is_some_and(|host| is_loopback_host(host) || ["0.0.0.0", "[::]"].contains(&host));
        let is_safe = self.url.scheme() == "https" || is_loopback || (is_here && settings.behind_tls_proxy);
        anyhow::ensure!(
            token.is_none() || is_safe,
            "{} is plain HTTP and not on loopback, so no token is sent to it; use https://, or a tunnel such as `kubectl port-forward`",
            self.url
        );
        Ok(token)
    }

    /// The daemon at `server`, or else the one on the state folder, or else the one at `listen`.
    pub fn to_probe(settings: &Settings) -> anyhow::Result<Self> {
        let url = settings.server.clone().or_else(|| settings.state().folder().and_then(StateFolder::daemon_url));
        Self::new(&url.unwrap_or_else(|| settings.url(settings.listen)), settings, String::new())
    }

    pub async fn readiness(&self) -> anyhow::Result<()> {
        let url = &self.url;
        let answer = self
            .client
            .get(url.join("readyz")?)
            .send()
            .await
            .map_err(|error| anyhow!("no daemon answers at {url} ({})", root_cause(&error)))?;
        anyhow::ensure!(answer.status().is_success(), "{url} is not ready: {}", one_line(&answer.text().await?));
        Ok(())
    }

    fn request(&self, method: Method, route: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(["api", "v1"]).extend(route);
        }
        self.token.iter().fold(self.client.request(method, url), RequestBuilder::bearer_auth)
    }

    pub async fn steer(
        &self,
        verb: Verb,
        rollout: Option<&str>,
        flags: &Flags,
    ) -> anyhow::Result<Result<Receipt, Refusal>> {
        let verb = verb.to_string().to_lowercase();
        let route = rollout.map_or_else(|| vec![verb.as_str()], |name| vec!["rollouts", name, &verb]);
        self.fetch(self.request(Method::POST, &route).json(flags)).await
    }

    async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<Result<T, Refusal>> {
        let Self { url, hint, .. } = self;
        let silent = |error| anyhow!("no daemon answers at {url} ({}){hint}", root_cause(&error));
        let response = request.send().await.map_err(silent)?;
        let code = response.status();
        if code.is_success() {
            let strange = |error| anyhow!("{url} does not answer like fleetup: {}", one_line(&root_cause(&error)));
            return response.json().await.map(Ok).map_err(strange);
        }
        let body: serde_json::Value = response.json().await.unwrap_or_default();
        Ok(Err(match (code.as_u16(), body["error"].as_str().map(one_line)) {
            (400, Some(message)) => Refusal::Usage(message),
            (404, Some(message)) => Refusal::Unknown(message),
            (409, Some(message)) => Refusal::Conflict(message),
            (401, Some(message)) => bail!("{url} answers {code}: {message}{hint}"),
            (_, message) => bail!("{url} answers {code}: {}", message.as_deref().unwrap_or("is it a fleetup daemon?")),
        }))
    }
}
