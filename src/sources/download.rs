//! GET requests to a source: its credentials, its redirects, and its rate limit.

use std::{path::Path, time::Duration};

use reqwest::{
    Method, StatusCode, Url,
    header::{ACCEPT, ETAG, IF_NONE_MATCH, LOCATION, USER_AGENT},
};
use serde::Serialize;

use super::error::SourceError;
use crate::{
    clients::{HttpEndpoint, HttpResponse},
    schema::paths::PathResolver,
    util::http::rate_limit_reset,
};

const REQUEST_TIMEOUT: Duration = Duration::from_mins(2);
const MAX_REDIRECTS: usize = 10;

/// Where a source's credentials are. They are read anew for each request.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct SourceCredentials {
    pub token_file: Option<String>,
    pub token_env: Option<String>,
    pub username: Option<String>,
    pub password_file: Option<String>,
    pub password_env: Option<String>,
    pub ca_file: Option<String>,
}

impl SourceCredentials {
    pub fn resolve_paths(&mut self, resolve: &PathResolver<'_>) {
        for file in [&mut self.token_file, &mut self.password_file, &mut self.ca_file].into_iter().flatten() {
            *file = resolve(Path::new(file)).to_string_lossy().into_owned();
        }
    }

    pub fn endpoint(&self, url: &str) -> HttpEndpoint<'_> {
        HttpEndpoint {
            token: [self.token_file.as_deref(), self.token_env.as_deref()],
            username: self.username.as_deref(),
            password: [self.password_file.as_deref(), self.password_env.as_deref()],
            tls: [None, None, self.ca_file.as_deref()],
            ..HttpEndpoint::new(url)
        }
    }
}

/// Requests to one source.
pub struct Download<'a> {
    /// The URL in the fleet file. Only its server gets the credentials.
    pub url: Url,
    pub credentials: &'a SourceCredentials,
    pub accept: &'static str,
    pub max_mebibytes: usize,
}

impl<'a> Download<'a> {
    pub fn new(url: &str, credentials: &'a SourceCredentials) -> Result<Self, SourceError> {
        let url = Url::parse(url).map_err(|_| SourceError::Malformed("from a valid URL"))?;
        Ok(Self { url, credentials, accept: "*/*", max_mebibytes: 32 })
    }

    /// Returns a successful response, or with `etag` perhaps `304 Not Modified`.
    pub async fn get(&self, url: &Url, etag: Option<&str>) -> Result<HttpResponse, SourceError> {
        Ok(self.get_until(url, etag, |_| false).await?.1)
    }

    /// Like [`Self::get`], but does not follow a redirect to a URL for which `is_answer` holds, and returns that URL.
    pub(super) async fn get_until(
        &self,
        url: &Url,
        etag: Option<&str>,
        is_answer: fn(&Url) -> bool,
    ) -> Result<(Option<Url>, HttpResponse), SourceError> {
        let mut url = url.clone();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&url, etag).await?;
            let status = response.status;
            if status.is_success() || (status == StatusCode::NOT_MODIFIED && etag.is_some()) {
                return Ok((None, response));
            }
            let Some(location) = response.headers.get(LOCATION).filter(|_| status.is_redirection()) else {
                let retry_after = response.retry_after.or_else(|| rate_limit_reset(&response.headers));
                return Err(SourceError::Status { server: url.authority().to_owned(), status, retry_after });
            };
            url = self.linked_url(&url, location.to_str().unwrap_or_default())?;
            if is_answer(&url) {
                return Ok((Some(url), response));
            }
        }
        Err(SourceError::Redirect)
    }

    /// A URL that the server at `from` has named.
    pub(super) fn linked_url(&self, from: &Url, text: &str) -> Result<Url, SourceError> {
        let url = from.join(text).map_err(|_| SourceError::Redirect)?;
        let is_allowed = url.scheme() == "https" || (url.scheme() == "http" && from.scheme() == "http");
        if is_allowed && url.username().is_empty() && url.password().is_none() {
            Ok(url)
        } else {
            Err(SourceError::Redirect)
        }
    }

    async fn send(&self, url: &Url, etag: Option<&str>) -> Result<HttpResponse, SourceError> {
        let is_own_server = url.origin() == self.url.origin();
        let endpoint = HttpEndpoint {
            alias: Some(url.authority()),
            timeout: REQUEST_TIMEOUT,
            max_mebibytes: Some(self.max_mebibytes),
            ..if is_own_server { self.credentials.endpoint(url.as_str()) } else { HttpEndpoint::new(url.as_str()) }
        };
        let send = endpoint.send(Method::GET, &[], |request| {
            let request = request.header(ACCEPT, self.accept);
            let request = request.header(USER_AGENT, concat!("fleetup/", env!("CARGO_PKG_VERSION")));
            match etag {
                Some(etag) => request.header(IF_NONE_MATCH, etag),
                None => request,
            }
        });
        Ok(send.await?)
    }
}

pub(super) fn etag_of(response: &HttpResponse) -> Option<String> {
    Some(response.headers.get(ETAG)?.to_str().ok()?.to_owned())
}
