//! The CLI's client for the daemon's HTTP API.

use std::{
    net::{IpAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use reqwest::{Client, Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;

use super::saved_sign_in;
use crate::{
    api::{
        changes::{ChangesQuery, ClusterChanges},
        history::{History, HistoryQuery},
        inventory::Inventory,
        plan::{PlanRequest, ProposedPlan},
        report::ReportQuery,
        sign_in::{RevokeRequest, SignInOffer, SignOutReceipt},
        status::Status,
        status_filter::StatusFilter,
        summary::StatusSummary,
    },
    config::{access::Role, settings::Settings},
    domain::{
        steering::{Flags, Receipt, Refusal, Verb},
        types::{names::is_loopback_host, wait::one_line},
    },
    http::auth::CallerInfo,
    schema::secret,
    store::folder::StateFolder,
    util::http::root_cause,
};

/// Long enough for a command that was sent to a standby to wait out a failover.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(25);

const REPORT_TIMEOUT: Duration = Duration::from_hours(1);
const PLAN_TIMEOUT: Duration = Duration::from_mins(2);

/// A client for the daemon's HTTP API.
pub struct DaemonClient {
    pub url: Url,
    client: Client,
    pub token: Option<String>,
    /// Appended to the error when the daemon does not answer, or refuses the token.
    hint: String,
}

/// Whether the URL's host is this machine. An IP address is tested by binding to it, which works only for a local
/// address.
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
        let is_local = is_this_machine(&url);
        let mut client = Client::builder().timeout(REQUEST_TIMEOUT).redirect(reqwest::redirect::Policy::none());
        if is_local {
            client = client.no_proxy();
        }
        if url.scheme() == "http" {
            // A minimal container image has no root certificates to load, and plain HTTP needs none.
            client = client.tls_certs_only([]);
        } else if settings.server.is_none() && is_local {
            // The certificate is not verified: the address is this machine's own, while the certificate is for its DNS
            // name.
            client = client.tls_certs_only([]).tls_danger_accept_invalid_certs(true);
        } else if let Some(file) = &settings.ca_file {
            let pem = std::fs::read(file).with_context(|| format!("ca_file: cannot read {}", file.display()))?;
            client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?);
        }
        Ok(Self { url, client: client.build()?, token: None, hint })
    }

    /// A client that sends the token that the settings provide, if there is one.
    pub fn with_token(server: &str, settings: &Settings, hint: String) -> anyhow::Result<Self> {
        let mut client = Self::new(server, settings, hint)?;
        client.token = client.choose_token(settings)?;
        Ok(client)
    }

    /// Prefers `token_file`, then a sign-in, then an operator token from the settings, then any other, then the state
    /// folder's token.
    fn choose_token(&self, settings: &Settings) -> anyhow::Result<Option<String>> {
        let is_local = is_this_machine(&self.url);
        let sign_in = saved_sign_in::secret_for(&self.url);
        let token = match &settings.token_file {
            Some(file) => Some(secret::token_from_file(file)?),
            None if sign_in.is_some() => sign_in,
            // This machine's tokens go to a remote daemon only if the user has named both the server and the state
            // folder.
            None if is_local || settings.has_explicit_state() => {
                let mut tokens: Vec<_> = settings.tokens.iter().collect();
                tokens.sort_by_key(|token| (token.role != Role::Operator, !token.grant().covers_whole_fleet()));
                tokens
                    .iter()
                    .find_map(|token| token.secret().ok())
                    .or_else(|| secret::token_from_file(&settings.state().folder()?.token_path()).ok())
            }
            None => None,
        };
        if token.is_some() {
            self.check_safe_for_token(settings)?;
        }
        Ok(token)
    }

    pub fn check_safe_for_token(&self, settings: &Settings) -> anyhow::Result<()> {
        let is_local = is_this_machine(&self.url);
        let is_loopback =
            self.url.host_str().is_some_and(|host| is_loopback_host(host) || ["0.0.0.0", "[::]"].contains(&host));
        let is_safe = self.url.scheme() == "https" || is_loopback || (is_local && settings.behind_tls_proxy);
        anyhow::ensure!(
            is_safe,
            "{} is plain HTTP and not on loopback, so no token is sent to it; use https://, or a tunnel such as `kubectl port-forward`",
            self.url
        );
        Ok(())
    }

    /// A client without a token for the daemon at `server`, or else the daemon that holds the state folder, or else at
    /// `listen`.
    pub fn for_health_check(settings: &Settings) -> anyhow::Result<Self> {
        let url = settings.server.clone().or_else(|| settings.state().folder().and_then(StateFolder::daemon_url));
        Self::new(&url.unwrap_or_else(|| settings.url(settings.listen)), settings, String::new())
    }

    pub async fn check_ready(&self) -> anyhow::Result<()> {
        let url = &self.url;
        let response = self
            .client
            .get(url.join("readyz")?)
            .send()
            .await
            .map_err(|error| anyhow!("no daemon answers at {url} ({})", root_cause(&error)))?;
        anyhow::ensure!(response.status().is_success(), "{url} is not ready: {}", one_line(&response.text().await?));
        Ok(())
    }

    pub async fn status(&self, filter: &StatusFilter) -> anyhow::Result<Status> {
        Ok(self.fetch(self.request(Method::GET, &["status"]).query(&[("awaitForecast", true)]).query(filter)).await??)
    }

    pub async fn summary(&self) -> anyhow::Result<StatusSummary> {
        Ok(self.fetch(self.request(Method::GET, &["summary"])).await??)
    }

    pub async fn history(&self, query: &HistoryQuery) -> anyhow::Result<History> {
        Ok(self.fetch(self.request(Method::GET, &["history"]).query(query)).await??)
    }

    pub async fn changes(&self, query: &ChangesQuery) -> anyhow::Result<ClusterChanges> {
        Ok(self.fetch(self.request(Method::GET, &["changes"]).query(query)).await??)
    }

    /// Passes the report to `write` as it arrives.
    pub async fn report(
        &self,
        query: &ReportQuery,
        mut write: impl FnMut(&[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut response =
            self.send(self.request(Method::GET, &["report"]).query(query).timeout(REPORT_TIMEOUT)).await??;
        while let Some(chunk) = response.chunk().await.context("the report is incomplete")? {
            write(&chunk)?;
        }
        Ok(())
    }

    pub async fn sign_in_offer(&self) -> anyhow::Result<SignInOffer> {
        Ok(self.fetch(self.request(Method::GET, &["sign-in"])).await??)
    }

    pub async fn whoami(&self) -> anyhow::Result<CallerInfo> {
        Ok(self.fetch(self.request(Method::GET, &["whoami"])).await??)
    }

    pub async fn sign_out(&self) -> anyhow::Result<SignOutReceipt> {
        Ok(self.fetch(self.request(Method::POST, &["sign-out"])).await??)
    }

    pub async fn revoke(&self, person: &str) -> anyhow::Result<SignOutReceipt> {
        let request = RevokeRequest { person: person.to_owned() };
        Ok(self.fetch(self.request(Method::POST, &["revoke"]).json(&request)).await??)
    }

    pub async fn inventory(&self, selector: &str) -> anyhow::Result<Inventory> {
        Ok(self.fetch(self.request(Method::GET, &["inventory"]).query(&[("selector", selector)])).await??)
    }

    pub async fn plan(&self, request: &PlanRequest) -> anyhow::Result<Result<ProposedPlan, Refusal>> {
        self.fetch(self.request(Method::POST, &["plan"]).timeout(PLAN_TIMEOUT).json(request)).await
    }

    fn request(&self, method: Method, route: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(["api", "v1"]).extend(route);
        }
        let request = self.client.request(method, url);
        match &self.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }

    pub async fn steer(
        &self,
        verb: Verb,
        rollout: Option<&str>,
        flags: &Flags,
    ) -> anyhow::Result<Result<Receipt, Refusal>> {
        let verb = verb.to_string().to_lowercase();
        let route = match rollout {
            Some(name) => vec!["rollouts", name, &verb],
            None => vec![verb.as_str()],
        };
        self.fetch(self.request(Method::POST, &route).json(flags)).await
    }

    /// Sends a request and parses the JSON reply. The inner error is the daemon's refusal of a request that it has
    /// understood.
    async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<Result<T, Refusal>> {
        let url = &self.url;
        let unexpected = |error| anyhow!("{url} does not answer like fleetup: {}", one_line(&root_cause(&error)));
        match self.send(request).await? {
            Ok(response) => response.json().await.map(Ok).map_err(unexpected),
            Err(refusal) => Ok(Err(refusal)),
        }
    }

    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Result<Response, Refusal>> {
        let Self { url, hint, .. } = self;
        let unreachable = |error| anyhow!("no daemon answers at {url} ({}){hint}", root_cause(&error));
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        if status.is_success() {
            return Ok(Ok(response));
        }
        let body: serde_json::Value = response.json().await.unwrap_or_default();
        Ok(Err(match (status.as_u16(), body["error"].as_str().map(one_line)) {
            (400, Some(message)) => Refusal::Usage(message),
            (404, Some(message)) => Refusal::Unknown(message),
            (409, Some(message)) => Refusal::Conflict(message),
            (401, Some(message)) => bail!("{url} answers {status}: {message}{hint}"),
            (_, message) => {
                bail!("{url} answers {status}: {}", message.as_deref().unwrap_or("is it a fleetup daemon?"))
            }
        }))
    }
}
