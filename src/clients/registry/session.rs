//! Requests about one repository: the choice of HTTPS or HTTP, redirects, and which server gets which authorization.

use std::{
    collections::{HashMap, HashSet},
    sync::LazyLock,
    time::Duration,
};

use regex::Regex;
use reqwest::{
    Method, RequestBuilder, StatusCode, Url,
    header::{ACCEPT, LOCATION, USER_AGENT},
};
use url::Origin;

use super::{
    auth::{self, RegistryAuthorization},
    challenge::Challenge,
    credentials::{self, RegistryLogin},
    error::RegistryError,
};
use crate::{
    clients::{HttpEndpoint, HttpError, HttpResponse},
    domain::types::{image_digests::DOCKER_HUB, names::is_loopback_host},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// The most redirects and challenges that one request may meet.
const MAX_STEPS: usize = 10;
const DOCKER_HUB_API_HOST: &str = "registry-1.docker.io";

/// A series of requests about one repository, which share what the first has learned.
pub struct RegistrySession {
    registry: String,
    /// The repository's path in the registry.
    repository: String,
    /// `SCHEME://HOST/v2/REPOSITORY`.
    base: Url,
    /// The registry is on this machine, and has not answered over HTTPS yet.
    may_try_plain_http: bool,
    /// An authorization is sent only to the server that asked for it.
    authorizations: HashMap<Origin, RegistryAuthorization>,
}

impl RegistrySession {
    /// The names come from a cluster's pod template, and so are checked before they become a URL.
    pub fn new(registry: &str, repository: &str) -> Result<Self, RegistryError> {
        static NAME: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^([a-z0-9][a-z0-9.-]{0,252}|\[[0-9a-f:]{2,39}\])(:[0-9]{1,5})?(/[a-z0-9][a-z0-9._-]*)+$")
                .expect("the pattern is a constant")
        });
        if !NAME.is_match(&format!("{registry}/{repository}")) {
            return Err(RegistryError::InvalidName);
        }
        let host = if registry == DOCKER_HUB { DOCKER_HUB_API_HOST } else { registry };
        let base = Url::parse(&format!("https://{host}/v2/{repository}")).map_err(|_| RegistryError::InvalidName)?;
        Ok(Self {
            registry: registry.to_owned(),
            repository: repository.to_owned(),
            may_try_plain_http: is_loopback(&base),
            base,
            authorizations: HashMap::new(),
        })
    }

    /// Requests `path` below the repository, and returns a successful response.
    pub async fn request(
        &mut self,
        method: Method,
        path: &[&str],
        query: Option<&str>,
        accept: &str,
    ) -> Result<HttpResponse, RegistryError> {
        let (mut url, mut response) = self.send_first(&method, path, query, accept).await?;
        // A token from an earlier request may have expired, so each request may answer one challenge of each server.
        let mut answered = HashSet::new();
        for _ in 0..MAX_STEPS {
            match response.status {
                status if status.is_success() => return Ok(response),
                StatusCode::NOT_FOUND => return Err(RegistryError::NotFound),
                StatusCode::UNAUTHORIZED if answered.insert(url.origin()) => {
                    let authorization = self.answer_challenge(&url, &response).await?;
                    self.authorizations.insert(url.origin(), authorization);
                }
                status if status.is_redirection() => url = self.redirect_target(&url, &response)?,
                _ => {
                    let sent = self.authorizations.get(&url.origin());
                    return Err(auth::rejection(&url, &response, sent.and_then(RegistryAuthorization::source)));
                }
            }
            response = self.send_to(&url, &method, accept).await?;
        }
        Err(RegistryError::TooManyRedirects)
    }

    /// Like Docker, tries HTTPS first, and then plain HTTP for a registry on this machine.
    async fn send_first(
        &mut self,
        method: &Method,
        path: &[&str],
        query: Option<&str>,
        accept: &str,
    ) -> Result<(Url, HttpResponse), RegistryError> {
        let may_try_plain_http = std::mem::take(&mut self.may_try_plain_http);
        let mut url = self.base.clone();
        url.path_segments_mut().map_err(|()| RegistryError::InvalidName)?.extend(path);
        url.set_query(query);
        let https_error = match self.send_to(&url, method, accept).await {
            Ok(response) => return Ok((url, response)),
            Err(error) => error,
        };
        if may_try_plain_http
            && url.set_scheme("http").is_ok()
            && let Ok(response) = self.send_to(&url, method, accept).await
            // An HTTPS server answers plain HTTP with 400, which would hide the problem with its certificate.
            && response.status != StatusCode::BAD_REQUEST
            && self.base.set_scheme("http").is_ok()
        {
            return Ok((url, response));
        }
        Err(https_error.into())
    }

    async fn send_to(&self, url: &Url, method: &Method, accept: &str) -> Result<HttpResponse, HttpError> {
        let authorization = self.authorizations.get(&url.origin());
        send(method.clone(), url, |request| match authorization {
            Some(authorization) => authorization.add_to(request.header(ACCEPT, accept)),
            None => request.header(ACCEPT, accept),
        })
        .await
    }

    async fn answer_challenge(
        &self,
        url: &Url,
        response: &HttpResponse,
    ) -> Result<RegistryAuthorization, RegistryError> {
        let challenge = Challenge::from_headers(&response.headers)
            .ok_or_else(|| RegistryError::UnsupportedChallenge { server: server_name(url) })?;
        // A server that the registry redirects to gets none of the registry's credentials.
        let is_registry = url.origin() == self.base.origin();
        let login = if is_registry { credentials::find(&self.registry).await? } else { None };
        match challenge {
            Challenge::Basic => match login {
                Some(RegistryLogin { secret, source }) => Ok(RegistryAuthorization::Basic { secret, source }),
                None => Err(auth::rejection(url, response, None)),
            },
            Challenge::Bearer { realm, service, scope } => {
                let realm = self.checked_url("token service", url, &realm)?;
                let scope = scope.unwrap_or_else(|| format!("repository:{}:pull", self.repository));
                auth::fetch_token(&realm, service.as_deref(), &scope, login).await
            }
        }
    }

    fn redirect_target(&self, url: &Url, response: &HttpResponse) -> Result<Url, RegistryError> {
        match response.headers.get(LOCATION).and_then(|location| location.to_str().ok()) {
            Some(location) => self.checked_url("redirect target", url, location),
            None => Err(auth::rejection(url, response, None)),
        }
    }

    /// A URL that the server at `from` has named. It may use plain HTTP only if everything stays on this machine.
    fn checked_url(&self, role: &'static str, from: &Url, text: &str) -> Result<Url, RegistryError> {
        let url = from.join(text).map_err(|_| RegistryError::InvalidUrl(role))?;
        let is_local = is_loopback(&self.base) && is_loopback(from) && is_loopback(&url);
        if url.scheme() == "https" || (url.scheme() == "http" && is_local) {
            Ok(url)
        } else {
            Err(RegistryError::InsecureUrl { role, server: server_name(&url) })
        }
    }
}

/// Sends one request, and follows no redirect. `finish` adds the headers, the query or the body.
pub(super) async fn send(
    method: Method,
    url: &Url,
    finish: impl FnOnce(RequestBuilder) -> RequestBuilder,
) -> Result<HttpResponse, HttpError> {
    let server = server_name(url);
    let endpoint = HttpEndpoint { alias: Some(&server), timeout: REQUEST_TIMEOUT, ..HttpEndpoint::new(url.as_str()) };
    let user_agent = concat!("fleetup/", env!("CARGO_PKG_VERSION"));
    endpoint.send(method, &[], |request| finish(request.header(USER_AGENT, user_agent))).await
}

/// The URL's host and port. The rest of a URL that a server has named may hold a signature.
pub(super) fn server_name(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))
}

fn is_loopback(url: &Url) -> bool {
    url.host_str().is_some_and(is_loopback_host)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn session(registry: &str) -> RegistrySession {
        RegistrySession::new(registry, "shop/cart").unwrap()
    }

    #[test]
    fn docker_hub_is_served_by_another_host() {
        assert_eq!(session("docker.io").base.as_str(), "https://registry-1.docker.io/v2/shop/cart");
    }

    #[test]
    fn only_a_registry_on_this_machine_may_use_plain_http() {
        for registry in ["localhost", "localhost:5000", "127.0.0.1:5000", "127.8.9.1", "[::1]:5000"] {
            assert!(session(registry).may_try_plain_http, "{registry}");
        }
        for registry in ["registry.test", "localhost.registry.test", "127.0.0.1.registry.test", "192.0.2.1:5000"] {
            assert!(!session(registry).may_try_plain_http, "{registry}");
        }
    }

    #[test]
    fn a_token_service_or_a_redirect_needs_https_unless_all_is_on_this_machine() {
        for (registry, url, is_allowed) in [
            ("registry.test", "https://auth.test/token", true),
            ("registry.test", "/token", true),
            ("registry.test", "http://registry.test/token", false),
            ("registry.test", "http://127.0.0.1:5001/token", false),
            ("registry.test", "file:///token", false),
            ("localhost:5000", "http://127.0.0.1:5001/token", true),
            ("localhost:5000", "http://auth.test/token", false),
        ] {
            let session = session(registry);
            assert_eq!(session.checked_url("token service", &session.base, url).is_ok(), is_allowed, "{url}");
        }
    }

    #[test]
    fn a_name_cannot_change_the_shape_of_the_url() {
        for (registry, repository) in [
            ("registry.test", "../cart"),
            ("registry.test", "cart?x=1"),
            ("registry.test", "shop//cart"),
            ("registry.test", "Cart"),
            ("user@registry.test", "cart"),
            ("registry.test:99999", "cart"),
        ] {
            assert!(matches!(RegistrySession::new(registry, repository), Err(RegistryError::InvalidName)));
        }
    }
}
