//! An HTTP client with a deadline, a limit on size and no redirects.

use std::{
    collections::HashMap,
    fs,
    path::Path,
    sync::{LazyLock, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, anyhow};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use reqwest::{
    Certificate, Client, Identity, Method, RequestBuilder, StatusCode, Url,
    header::{HeaderMap, RETRY_AFTER},
    redirect::Policy,
};
use secrecy::{ExposeSecret, SecretString};

use super::headers::{self, HeaderValue};
use crate::{
    domain::types::names::is_local,
    k8s::error::root_cause,
    schema::{
        secret,
        text::{Mistake, Text},
    },
    util::{file_stamp::Stamp, response_limit::AnswerLimit},
};

const MAX_MEBIBYTES: usize = 8;

pub const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Web<'a> {
    pub url: Text,
    /// What a cluster provides for its own services, unless the files below are given.
    pub cluster_token: Option<SecretString>,
    pub cluster_authority: Option<String>,
    pub headers: Vec<(String, HeaderValue)>,
    pub username: Option<&'a str>,
    /// The file and the variable.
    pub password: [Option<&'a str>; 2],
    /// What errors call it, if the whole URL is a secret.
    pub alias: Option<&'a str>,
    /// The file and the variable.
    pub token: [Option<&'a str>; 2],
    /// The files of the certificate, its key and the authorities.
    pub tls: [Option<&'a str>; 3],
    pub timeout: Duration,
}

pub struct Answer {
    pub status: StatusCode,
    pub body: Vec<u8>,
    pub retry_after: Option<Duration>,
}

/// The pause that an answer asks for, in seconds or as a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let until = DateTimeParser::new().parse_timestamp(text).ok()?;
    Some(until.duration_since(Timestamp::now()).try_into().unwrap_or_default())
}

/// All that a client is built from.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Recipe {
    tls: [Option<String>; 3],
    /// In PEM.
    authority: Option<String>,
    is_secure: bool,
    is_local: bool,
}

type Clients = HashMap<Recipe, (Vec<Stamp>, Client)>;

/// Loading the system's authorities takes too long to do for every look.
static CLIENTS: LazyLock<Mutex<Clients>> = LazyLock::new(Mutex::default);

impl Recipe {
    /// Blocks.
    fn client(self) -> anyhow::Result<Client> {
        let clients = || CLIENTS.lock().unwrap_or_else(PoisonError::into_inner);
        let stamps: Vec<_> = self.tls.iter().flatten().map(|file| Stamp::of(Path::new(file))).collect();
        if let Some((_, client)) = clients().get(&self).filter(|(seen, _)| *seen == stamps) {
            return Ok(client.clone());
        }
        let read = |file: &String| fs::read(file).with_context(|| format!("cannot read {file}"));
        // A redirect could carry the question to a login page that answers 200.
        let mut builder = Client::builder().redirect(Policy::none());
        if let [Some(certificate), Some(key), _] = &self.tls {
            let identity = Identity::from_pem(&[read(certificate)?, read(key)?].join(&b'\n'));
            builder = builder.identity(
                identity.map_err(|_| anyhow!("{certificate} and {key} are not a certificate and its key in PEM"))?,
            );
        }
        if let [.., Some(file)] = &self.tls {
            let authorities = Certificate::from_pem_bundle(&read(file)?).ok().filter(|found| !found.is_empty());
            builder = builder.tls_certs_only(authorities.with_context(|| format!("{file} has no certificate in PEM"))?);
        } else if let Some(pem) = &self.authority {
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(pem.as_bytes())?);
        } else if !self.is_secure {
            builder = builder.tls_certs_only([]);
        }
        let client = if self.is_local { builder.no_proxy() } else { builder }.build()?;
        clients().insert(self, (stamps, client.clone()));
        Ok(client)
    }
}

impl Web<'_> {
    pub fn to(url: &str) -> Self {
        Self { url: url.to_owned().into(), timeout: TIMEOUT, ..Self::default() }
    }

    pub fn validate(&self) -> Result<(), Mistake> {
        // A template may stand for a host, a port or a path.
        let url = Url::parse(&self.url.sample_with("1")).or_else(|_| Url::parse(&self.url.sample())).ok();
        match (url.filter(|url| matches!(url.scheme(), "http" | "https")), self.token, self.tls) {
            (None, ..) => Err(Mistake::at("url", "this is not a URL that starts with http:// or https://")),
            (Some(url), ..) if url.password().is_some() || !url.username().is_empty() => Err(Mistake::at(
                "url",
                "a user or password does not belong in the URL; use `username` and passwordFile",
            )),
            (_, [Some(_), Some(_)], _) => Err(Mistake::at("tokenEnv", "give tokenFile or tokenEnv, not both")),
            (_, _, [Some(_), None, _] | [None, Some(_), _]) => {
                Err(Mistake::at("certFile", "certFile and keyFile go together"))
            }
            _ if self.timeout.is_zero() => Err(Mistake::at("timeout", "0 leaves no time for an answer")),
            _ => self.validate_authorization(),
        }
    }

    fn validate_authorization(&self) -> Result<(), Mistake> {
        headers::validate(&self.headers)?;
        let has_header = self.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        let has_token = self.token != [None, None];
        match (self.username, self.password) {
            (_, [Some(_), Some(_)]) => Err(Mistake::at("passwordEnv", "give passwordFile or passwordEnv, not both")),
            (Some(name), _) if name.contains(':') => {
                Err(Mistake::at("username", "basic authentication allows no colon in it"))
            }
            (Some(_), [None, None]) => Err(Mistake::at("username", "this needs passwordFile or passwordEnv")),
            (None, [Some(_), _]) => Err(Mistake::at("passwordFile", "this needs a `username`")),
            (None, [_, Some(_)]) => Err(Mistake::at("passwordEnv", "this needs a `username`")),
            (Some(_), _) if has_token => Err(Mistake::at("username", "give a token or a username, not both")),
            (user, _) if has_header && (has_token || user.is_some()) => {
                Err(Mistake::at("headers", "the header Authorization leaves no room for a token or a username"))
            }
            _ => Ok(()),
        }
    }

    /// Whether it has credentials of its own, in place of the cluster's token.
    pub fn has_credentials(&self) -> bool {
        let has_header = self.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        has_header || self.token != [None, None] || self.username.is_some()
    }

    /// The URL with no query, which may hold a secret.
    pub fn shown(&self) -> &str {
        self.alias.or(self.url.split('?').next()).unwrap_or_default()
    }

    /// `path` is added to the URL's own.
    pub async fn get(&self, path: &[&str], query: &[(&str, &str)]) -> Result<Answer, String> {
        self.send(Method::GET, path, |request| request.query(query)).await
    }

    /// `finish` adds the query or the body.
    pub async fn send(
        &self,
        method: Method,
        path: &[&str],
        finish: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Answer, String> {
        let answer = tokio::time::timeout(self.timeout, self.try_send(method, path, finish)).await;
        let answer =
            answer.unwrap_or_else(|_| Err(anyhow!("no answer within {}", humantime::format_duration(self.timeout))));
        answer.map_err(|error| match error.downcast::<reqwest::Error>() {
            Ok(error) => format!("{}: {}", self.shown(), root_cause(&error.without_url())),
            Err(other) => format!("{}: {other:#}", self.shown()),
        })
    }

    async fn try_send(
        &self,
        method: Method,
        path: &[&str],
        finish: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> anyhow::Result<Answer> {
        let mut url = Url::parse(&self.url)?;
        if !path.is_empty() {
            url.path_segments_mut().map_err(|()| anyhow!("it has no path"))?.pop_if_empty().extend(path);
        }
        let recipe = Recipe {
            tls: self.tls.map(|file| file.map(String::from)),
            authority: self.cluster_authority.clone(),
            is_secure: url.scheme() == "https",
            is_local: url.host_str().is_some_and(is_local),
        };
        let [token, password] = [self.token, self.password].map(|sources| sources.map(|it| it.map(String::from)));
        let headers = self.headers.clone();
        let prepare = move || {
            let token = secret::from_either(token[0].as_deref(), token[1].as_deref())?;
            let password = secret::line_from_either(password[0].as_deref(), password[1].as_deref())?;
            anyhow::Ok((recipe.client()?, token, password, headers::read(&headers)?))
        };
        let (client, token, password, headers) = tokio::task::spawn_blocking(prepare).await??;
        let mut request = client.request(method, url).headers(headers);
        if let Some(username) = self.username {
            request = request.basic_auth(username, password);
        } else if let Some(token) = token {
            request = request.bearer_auth(token);
        } else if let Some(token) = self.cluster_token.as_ref().filter(|_| !self.has_credentials()) {
            request = request.bearer_auth(token.expose_secret());
        }
        let (mut response, mut body) = (finish(request).send().await?, Vec::new());
        let mut limit = AnswerLimit::new(MAX_MEBIBYTES, false);
        while let Some(chunk) = response.chunk().await? {
            limit.take(&chunk)?;
            body.extend_from_slice(&chunk);
        }
        Ok(Answer { status: response.status(), body, retry_after: retry_after(response.headers()) })
    }
}
