//! Requests to an HTTP endpoint that the fleet file describes: its URL, credentials and TLS files.

use std::{
    collections::HashMap,
    fs, io,
    path::Path,
    sync::{LazyLock, Mutex, PoisonError},
    time::Duration,
};

use reqwest::{Certificate, Client, Identity, Method, RequestBuilder, Url};
use secrecy::{ExposeSecret, SecretString};

use super::headers::{self, HeaderValue};
use crate::{
    domain::types::names::is_loopback_host,
    schema::{
        secret,
        text::{FieldError, Text},
    },
    util::{
        file_stamp::FileStamp,
        http::{self, HttpResponse, RequestError},
        response_limit::ResponseLimit,
    },
};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// A URL, with the credentials and the timeout for requests to it.
#[derive(Default)]
pub struct HttpEndpoint<'a> {
    pub url: Text,
    /// The cluster's token and CA, for the cluster's own services. The credentials and files below take precedence.
    pub cluster_token: Option<SecretString>,
    pub cluster_authority: Option<String>,
    pub headers: Vec<(String, HeaderValue)>,
    pub username: Option<&'a str>,
    /// The file and the environment variable that may hold the password.
    pub password: [Option<&'a str>; 2],
    /// The endpoint's name in errors, if the whole URL is a secret.
    pub alias: Option<&'a str>,
    /// The file and the environment variable that may hold the token.
    pub token: [Option<&'a str>; 2],
    /// The files of the certificate, its key and the authorities.
    pub tls: [Option<&'a str>; 3],
    pub timeout: Duration,
    /// Replaces the usual limits on a response with one on its size alone.
    pub max_mebibytes: Option<usize>,
}

/// A failed request to an endpoint.
#[derive(Debug, thiserror::Error)]
#[error("{endpoint}: {cause}")]
pub struct HttpError {
    /// See [`HttpEndpoint::display_name`].
    endpoint: String,
    cause: HttpErrorCause,
}

/// The step of a request that failed.
#[derive(Debug, thiserror::Error)]
enum HttpErrorCause {
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Url(#[from] url::ParseError),
    #[error("cannot read {file}: {cause}")]
    ReadFile { file: String, cause: io::Error },
    #[error("{certificate} and {key} are not a certificate and its key in PEM")]
    ClientCertificate { certificate: String, key: String },
    #[error("{0} has no certificate in PEM")]
    Authority(String),
    #[error(transparent)]
    Secret(#[from] secret::SecretError),
    #[error(transparent)]
    Header(#[from] headers::HeaderError),
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
}

/// The settings that a reqwest client is built from, and cached by.
#[derive(Clone, PartialEq, Eq, Hash)]
struct HttpClientKey {
    tls: [Option<String>; 3],
    /// In PEM.
    authority: Option<String>,
    is_secure: bool,
    is_local: bool,
}

type HttpClientCache = HashMap<HttpClientKey, (Vec<FileStamp>, Client)>;

/// Clients are cached, because loading the system's CAs takes too long to do for every probe.
static CLIENTS: LazyLock<Mutex<HttpClientCache>> = LazyLock::new(Mutex::default);

impl HttpClientKey {
    /// The cached client, or a new one if its TLS files have changed. Blocks on file reads.
    fn client(self) -> Result<Client, HttpErrorCause> {
        let clients = || CLIENTS.lock().unwrap_or_else(PoisonError::into_inner);
        let stamps: Vec<_> = self.tls.iter().flatten().map(|file| FileStamp::of(Path::new(file))).collect();
        if let Some((_, client)) = clients().get(&self).filter(|(seen, _)| *seen == stamps) {
            return Ok(client.clone());
        }
        let read =
            |file: &String| fs::read(file).map_err(|cause| HttpErrorCause::ReadFile { file: file.clone(), cause });
        let mut builder = http::client_builder(self.is_local);
        if let [Some(certificate), Some(key), _] = &self.tls {
            let identity = Identity::from_pem(&[read(certificate)?, read(key)?].join(&b'\n'));
            builder = builder.identity(identity.map_err(|_| HttpErrorCause::ClientCertificate {
                certificate: certificate.clone(),
                key: key.clone(),
            })?);
        }
        if let [.., Some(file)] = &self.tls {
            let authorities = Certificate::from_pem_bundle(&read(file)?).ok().filter(|found| !found.is_empty());
            builder = builder.tls_certs_only(authorities.ok_or_else(|| HttpErrorCause::Authority(file.clone()))?);
        } else if let Some(pem) = &self.authority {
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(pem.as_bytes()).map_err(RequestError::from)?);
        } else if !self.is_secure {
            builder = builder.tls_certs_only([]);
        }
        let client = builder.build().map_err(RequestError::from)?;
        clients().insert(self, (stamps, client.clone()));
        Ok(client)
    }
}

impl HttpEndpoint<'_> {
    pub fn new(url: &str) -> Self {
        Self { url: url.to_owned().into(), timeout: DEFAULT_TIMEOUT, ..Self::default() }
    }

    pub fn validate(&self) -> Result<(), FieldError> {
        // A template may stand for a host, a port or a path.
        let url = Url::parse(&self.url.sample_with("1")).or_else(|_| Url::parse(&self.url.sample())).ok();
        match (url.filter(|url| matches!(url.scheme(), "http" | "https")), self.token, self.tls) {
            (None, ..) => Err(FieldError::at("url", "this is not a URL that starts with http:// or https://")),
            (Some(url), ..) if url.password().is_some() || !url.username().is_empty() => Err(FieldError::at(
                "url",
                "a user or password does not belong in the URL; use `username` and passwordFile",
            )),
            (_, [Some(_), Some(_)], _) => Err(FieldError::at("tokenEnv", "give tokenFile or tokenEnv, not both")),
            (_, _, [Some(_), None, _] | [None, Some(_), _]) => {
                Err(FieldError::at("certFile", "certFile and keyFile go together"))
            }
            _ if self.timeout.is_zero() => {
                Err(FieldError::at("timeout", "a timeout of 0 leaves no time for an answer"))
            }
            _ => self.validate_authorization(),
        }
    }

    fn validate_authorization(&self) -> Result<(), FieldError> {
        headers::validate(&self.headers)?;
        let has_header = self.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        let has_token = self.token != [None, None];
        match (self.username, self.password) {
            (_, [Some(_), Some(_)]) => Err(FieldError::at("passwordEnv", "give passwordFile or passwordEnv, not both")),
            (Some(name), _) if name.contains(':') => {
                Err(FieldError::at("username", "basic authentication allows no colon in a username"))
            }
            (Some(_), [None, None]) => Err(FieldError::at("username", "this needs passwordFile or passwordEnv")),
            (None, [Some(_), _]) => Err(FieldError::at("passwordFile", "this needs a `username`")),
            (None, [_, Some(_)]) => Err(FieldError::at("passwordEnv", "this needs a `username`")),
            (Some(_), _) if has_token => Err(FieldError::at("username", "give a token or a username, not both")),
            (user, _) if has_header && (has_token || user.is_some()) => {
                Err(FieldError::at("headers", "the header Authorization leaves no room for a token or a username"))
            }
            _ => Ok(()),
        }
    }

    /// Whether the endpoint has credentials of its own, in place of the cluster's token.
    pub fn has_credentials(&self) -> bool {
        let has_header = self.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        has_header || self.token != [None, None] || self.username.is_some()
    }

    /// The URL with no query, which may hold a secret.
    pub fn display_name(&self) -> &str {
        self.alias.or(self.url.split('?').next()).unwrap_or_default()
    }

    /// Sends a GET. `path` is appended to the URL's path.
    pub async fn get(&self, path: &[&str], query: &[(&str, &str)]) -> Result<HttpResponse, HttpError> {
        self.send(Method::GET, path, |request| request.query(query)).await
    }

    /// Sends a request. `finish` adds the query or the body.
    pub async fn send(
        &self,
        method: Method,
        path: &[&str],
        finish: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<HttpResponse, HttpError> {
        let response = tokio::time::timeout(self.timeout, self.try_send(method, path, finish)).await;
        let response = response.unwrap_or(Err(RequestError::Timeout(self.timeout).into()));
        response.map_err(|cause| HttpError { endpoint: self.display_name().to_owned(), cause })
    }

    async fn try_send(
        &self,
        method: Method,
        path: &[&str],
        finish: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<HttpResponse, HttpErrorCause> {
        let mut url = Url::parse(&self.url)?;
        if !path.is_empty() {
            url.path_segments_mut()
                .map_err(|()| url::ParseError::RelativeUrlWithCannotBeABaseBase)?
                .pop_if_empty()
                .extend(path);
        }
        let key = HttpClientKey {
            tls: self.tls.map(|file| file.map(String::from)),
            authority: self.cluster_authority.clone(),
            is_secure: url.scheme() == "https",
            is_local: url.host_str().is_some_and(is_loopback_host),
        };
        let [token, password] =
            [self.token, self.password].map(|sources| sources.map(|source| source.map(String::from)));
        let headers = self.headers.clone();
        let prepare = move || {
            let token = secret::token_from_file_or_env(token[0].as_deref(), token[1].as_deref())?;
            let password = secret::line_from_file_or_env(password[0].as_deref(), password[1].as_deref())?;
            Ok::<_, HttpErrorCause>((key.client()?, token, password, headers::read(&headers)?))
        };
        let (client, token, password, headers) = tokio::task::spawn_blocking(prepare).await??;
        let mut request = client.request(method, url).headers(headers);
        if let Some(username) = self.username {
            request = request.basic_auth(username, password);
        } else if let Some(token) = token {
            request = request.bearer_auth(token);
        } else if let Some(token) = &self.cluster_token
            && !self.has_credentials()
        {
            request = request.bearer_auth(token.expose_secret());
        }
        Ok(match self.max_mebibytes {
            Some(limit) => http::send_with_limit(finish(request), ResponseLimit::of_bytes(limit)).await?,
            None => http::send(finish(request)).await?,
        })
    }
}
